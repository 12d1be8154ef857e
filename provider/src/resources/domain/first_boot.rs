//! The files that Ignition and Combustion read at a guest's first boot.
//!
//! Both read QEMU's firmware configuration device, fw_cfg. A file is passed through `<sysinfo>` rather than QEMU's
//! command line, so that libvirt grants QEMU access to it, also under SELinux and AppArmor. On architectures without
//! fw_cfg, Ignition reads a disk. In the normalized view, each file is one child of `<firstBoot>`.

use anyhow::{Result, ensure};
use property_schema::{PartialInputs, ValidationErrors};

use super::Domain;
use crate::libvirt::{Host, VolumeHandle};
use crate::resources::seeds::{Combustion, Ignition, Seed};
use crate::storage::lookup::ResolvedVolume;
use crate::xml::{Element, XPath};

const QEMU_ARGUMENTS_XPATH: &str = "qemu:commandline/qemu:arg";
/// The view's placeholder for a file on QEMU's command line. The arguments themselves are not moved.
const ARGUMENT_ELEMENT: &str = "argument";
const VIEW_ELEMENT: &str = "firstBoot";
const FW_CFG_XPATH: &str = "sysinfo[@type=fwcfg]";
/// Each tool's element in the view, and the name of its file in fw_cfg.
const FW_CFG_ENTRIES: [(&str, &str); 2] =
    [(IGNITION, "opt/com.coreos/config"), ("combustion", "opt/org.opensuse.combustion/script")];
/// Also the serial number by which Ignition finds its disk.
const IGNITION: &str = "ignition";

fn lacks_fw_cfg(arch: Option<&str>) -> bool {
    matches!(arch, Some("s390x" | "ppc64" | "ppc64le"))
}

const COMBUSTION_UNSUPPORTED: &str = "cannot reach a guest of this architecture, which has no fw_cfg device. Add to `disks` an \
    image that has the label `combustion` and the file `combustion/script`";

pub fn validate_inputs(domain: &PartialInputs<Domain>, errors: &mut ValidationErrors) {
    if domain.combustion_id.is_some() && lacks_fw_cfg(domain.arch.as_deref()) {
        errors.add_error(Domain::KEYS.combustion_id, COMBUSTION_UNSUPPORTED);
    }
}

/// The index of the `-fw_cfg` argument for `name`, and the file's path. Other tools pass the file on QEMU's command
/// line.
fn find_fw_cfg_argument<'a>(definition: &'a Element, name: &str) -> Option<(usize, &'a str)> {
    let arguments: Vec<_> = definition
        .find_all(QEMU_ARGUMENTS_XPATH)
        .into_iter()
        .map(|arg| arg.get_attribute("value").unwrap_or_default())
        .collect();
    let parse_path =
        |pair: &[&'a str]| pair[1].strip_prefix(&format!("name={name},file=")).filter(|_| pair[0] == "-fw_cfg");
    arguments.windows(2).enumerate().find_map(|(index, pair)| Some((index, parse_path(pair)?)))
}

pub fn normalize_xml(view: &mut Element) {
    let mut files = Vec::new();
    for (tool, name) in FW_CFG_ENTRIES {
        for sysinfo in view.find_all_mut(FW_CFG_XPATH) {
            files.extend(
                sysinfo
                    .remove_children(|entry| entry.get_attribute("name") == Some(name))
                    .into_iter()
                    .map(|entry| (tool, entry)),
            );
        }
    }
    for (tool, name) in FW_CFG_ENTRIES {
        files.extend(
            find_fw_cfg_argument(view, name)
                .map(|(_, path)| (tool, Element::new(ARGUMENT_ELEMENT).with_value("@file", path))),
        );
    }
    view.remove_children(|part| {
        part.name == "sysinfo" && part.get_attribute("type") == Some("fwcfg") && !part.has_path("entry")
    });
    if lacks_fw_cfg(view.get_value("os/type/@arch")) {
        let disks = view
            .get_or_insert("devices")
            .remove_children(|disk| disk.name == "disk" && disk.get_value("serial") == Some(IGNITION));
        files.extend(disks.into_iter().map(|disk| (IGNITION, disk)));
    }
    for (tool, element) in files {
        view.get_or_insert(VIEW_ELEMENT).get_or_insert(tool).append_child(element);
    }
}

/// Adds the volume id to each file of `view`.
pub fn annotate_volume_ids(host: &Host, view: &mut Element, previous: &Domain) -> Result<()> {
    for file in view.find_all_mut(VIEW_ELEMENT).into_iter().flat_map(Element::iter_children_mut) {
        let Some(path) = file
            .get_value("entry/@file")
            .or(file.get_value("argument/@file"))
            .or(file.get_value("disk/source/@file"))
            .map(str::to_owned)
        else {
            continue;
        };
        // A file's path is its key, and a deleted volume is drift of its own resource.
        let is_known = [&previous.ignition_id, &previous.combustion_id].into_iter().flatten().any(|id| *id == path);
        if is_known || VolumeHandle::find_by_path(host, &path)?.is_some() {
            file.set_value("@volumeId", path);
        }
    }
    Ok(())
}

/// Must run before `disks::denormalize_xml`, which assigns the address of a new Ignition disk.
pub fn denormalize_xml(host: &Host, view: &mut Element) -> Result<()> {
    resolve_seed_path::<Ignition>(host, view, IGNITION, Domain::KEYS.ignition_id)?;
    resolve_seed_path::<Combustion>(host, view, "combustion", Domain::KEYS.combustion_id)?;
    attach_seed_files(view)
}

/// Sets the volume's path on a file that is new or changed. `input` is the property with the volume's id.
fn resolve_seed_path<S: Seed>(host: &Host, view: &mut Element, tool: &str, input: &str) -> Result<()> {
    for file in view.find_all_mut(&format!("{VIEW_ELEMENT}/{tool}")) {
        let Some(key) = file.remove_attribute("volumeId") else { continue };
        let volume = ResolvedVolume::resolve_reference(host, &key, input)?;
        let is_seed = S::parse_image(host, &volume)?.is_some();
        ensure!(is_seed, "`{input}`: the volume `{key}` is no {}; pass the `id` of one", S::FORMAT_DESCRIPTION);
        file.set_value("@path", volume.get_path());
    }
    Ok(())
}

fn attach_seed_files(view: &mut Element) -> Result<()> {
    let uses_disk = lacks_fw_cfg(view.get_value("os/type/@arch"));
    let files = view.remove_children(|part| part.name == VIEW_ELEMENT).pop().unwrap_or_default();
    for (tool, name) in FW_CFG_ENTRIES {
        let file = files.find_all(tool).pop();
        if let Some((index, _)) =
            find_fw_cfg_argument(view, name).filter(|_| file.is_none_or(|file| file.has_path("@path")))
        {
            let mut arguments: Vec<_> = view.find_all(QEMU_ARGUMENTS_XPATH).into_iter().cloned().collect();
            arguments.drain(index..index + 2);
            XPath::parse(QEMU_ARGUMENTS_XPATH).replace_all(view, arguments);
        }
        let Some(file) = file else { continue };
        let mut attachment = file.iter_children().find(|attachment| attachment.name != ARGUMENT_ELEMENT).cloned();
        match file.get_attribute("path") {
            Some(path) if uses_disk => {
                ensure!(tool == IGNITION, "`{tool}Id` {COMBUSTION_UNSUPPORTED}");
                let disk = attachment.get_or_insert_with(build_ignition_disk);
                disk.remove_path("source");
                disk.set_value("@type", "file");
                disk.set_value("source/@file", path);
            }
            Some(path) => {
                // libvirt does not escape commas, so QEMU would parse the rest of the path as an option.
                ensure!(!path.contains(','), "`{tool}Id`: `{path}` has a comma; use a name and a pool without one");
                attachment = Some(Element::new("entry").with_value("@name", name).with_value("@file", path));
            }
            None => {}
        }
        if let Some(element) = attachment {
            view.get_or_insert(if element.name == "disk" { "devices" } else { FW_CFG_XPATH }).append_child(element);
        }
    }
    Ok(())
}

fn build_ignition_disk() -> Element {
    let disk =
        Element::new("disk").with_value("@device", "disk").with_value("driver/@type", "raw").with_value("readonly", "");
    // The last target, so that the declared disks keep their order.
    disk.with_value("target/@dev", "vdz").with_value("target/@bus", "virtio").with_value("serial", IGNITION)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ignition_is_a_hidden_disk_without_fw_cfg() {
        let mut view =
            Element::new("domain").with_value("os/type/@arch", "s390x").with_value("devices/disk/serial", "root");
        for path in ["/first.ign", "/second.ign"] {
            view.set_value("firstBoot/ignition/@path", path);
            attach_seed_files(&mut view).unwrap();
            let [_, disk] = view.find_all("devices/disk")[..] else { panic!("{view}") };
            let actual = ["source/@file", "serial", "target/@bus", "readonly"].map(|xpath| disk.get_value(xpath));
            assert_eq!(actual, [path, "ignition", "virtio", ""].map(Some));
            assert!(!view.has_path("sysinfo") && !view.has_path(VIEW_ELEMENT));

            normalize_xml(&mut view);
            assert_eq!(view.find_all("devices/disk").len(), 1);
            assert_eq!(view.get_value("firstBoot/ignition/disk/source/@file"), Some(path));
        }
        view.set_value("firstBoot/combustion/@path", "/script");
        assert!(attach_seed_files(&mut view).is_err());
    }
}
