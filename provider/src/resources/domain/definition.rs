//! Builds a domain's XML definition from its inputs.
//!
//! Inputs map to a normalized view, in which the seed drive and the consoles are separate elements and ids are
//! attributes. Denormalizing converts the view back to libvirt's XML, and completes new or changed devices.

#[cfg(test)]
mod golden_tests;

use anyhow::Result;
use property_schema::{PartialInputs, PropertyObject, ValidationErrors};
use pulumi_provider::{Map, Value};

use super::{
    Domain, attachments, consoles, cpu, disks, display, filesystems, firmware, first_boot, guest_os, host_devices,
    interfaces, machine, platform, size,
};
use crate::framework::extra_xml;
use crate::framework::extra_xml::Definition;
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::Host;
use crate::storage::backing_chain;
use crate::xml;
use crate::xml::Element;

pub fn normalize_xml(definition: &Element) -> Element {
    let mut view = definition.clone();
    for normalize in [
        size::normalize_xml,
        firmware::normalize_xml,
        guest_os::normalize_xml,
        filesystems::normalize_xml,
        host_devices::normalize_xml,
    ] {
        normalize(&mut view);
    }
    interfaces::normalize_xml(view.get_or_insert("devices"));
    first_boot::normalize_xml(&mut view);
    disks::normalize_xml(view.get_or_insert("devices"));
    consoles::normalize_xml(view.get_or_insert("devices"));
    view
}

/// `previous` is the view before `desired` was applied. `extra_disks` has the persistent disks of `extraXml`.
fn denormalize_xml(
    host: &Host,
    previous: &Element,
    extra_disks: &[&Element],
    mut view: Element,
    desired: &Domain,
) -> Result<Element> {
    size::denormalize_xml(previous, &mut view, desired);
    cpu::denormalize_xml(previous, &mut view, desired);
    guest_os::denormalize_xml(&mut view);
    firmware::denormalize_xml(host, previous, &mut view, desired)?;
    display::denormalize_xml(previous, &mut view);
    filesystems::validate_host_support(host, previous, &view, desired)?;
    filesystems::denormalize_xml(&mut view);
    host_devices::denormalize_xml(&mut view);
    first_boot::denormalize_xml(host, &mut view)?;
    if previous.has_path("uuid") && machine::get_machine_family(previous) != machine::get_machine_family(&view) {
        machine::remove_chipset_devices(view.get_or_insert("devices"));
        disks::move_ide_disks_to_sata(view.get_or_insert("devices"), desired);
    }
    disks::denormalize_xml(host, extra_disks, &mut view, desired)?;
    // libvirt has a default for `name`, but its schema requires the attribute.
    for driver in view.find_all_mut("devices/disk/driver").into_iter().filter(|driver| !driver.has_path("@name")) {
        driver.set_value("@name", "qemu");
    }
    interfaces::denormalize_xml(host, view.get_or_insert("devices"), desired)?;
    consoles::denormalize_xml(view.get_or_insert("devices"));
    machine::add_pcie_ports(&mut view);
    Ok(view)
}

pub fn build_definition(host: &Host, domain: &Domain) -> Result<Definition> {
    platform::validate_new_watchdog(host, domain)?;
    let base_view = normalize_xml(&machine::build_base_definition(host, domain)?);
    let base = denormalize_xml(host, &base_view, &[], xml::render_object(domain, base_view.clone()), domain)?;
    let mut definition = Definition::new(&base, domain.extra_xml.as_ref());
    attachments::write_attachments(host, &Element::default(), None, &mut definition.xml)?;
    require_no_disk_override(&definition, domain)?;
    backing_chain::grant_domain_access(host, &mut definition.xml)?;
    Ok(definition)
}

fn read_inputs(definition: &Element) -> Map {
    let mut view = normalize_xml(definition);
    // libvirt always writes the unit, and a fragment need not.
    for size in view.iter_children_mut().filter(|element| ["memory", "currentMemory"].contains(&element.name.as_str()))
    {
        size.set_value("@unit", size.get_attribute("unit").unwrap_or("KiB").to_owned());
    }
    xml::read_map(Domain::SCHEMA, &view)
}

/// Rejects inputs that conflict with `extraXml`, as far as that is detectable without the host.
pub fn validate_extra_xml(domain: &PartialInputs<Domain>, errors: &mut ValidationErrors) {
    let build_base = |domain: &Domain| {
        let mut view = xml::render_object(domain, normalize_xml(&Element::new("domain")));
        for denormalize in [guest_os::denormalize_xml, filesystems::denormalize_xml, host_devices::denormalize_xml] {
            denormalize(&mut view);
        }
        consoles::denormalize_xml(view.get_or_insert("devices"));
        domain.firmware.iter().for_each(|firmware| view.set_value("os/@firmware", firmware));
        if domain.secure_boot == Some(true) {
            view.set_value(firmware::SECURE_BOOT_XPATH, "yes");
        }
        view
    };
    extra_xml::validate_no_overrides(&**domain, domain.extra_xml.as_ref(), build_base, read_inputs, errors);
}

/// `extraXml` can match a declared disk by its generated target.
fn require_no_disk_override(definition: &Definition, domain: &Domain) -> Result<()> {
    let mut declared = domain.to_map();
    declared.retain(|input, _| input == Domain::KEYS.disks);
    definition.ensure_no_overrides::<Domain>(declared, read_inputs)
}

pub fn patch_definition(host: &Host, persistent: &Element, update: &ResourceUpdate<Domain>) -> Result<Definition> {
    let extra_xml = (update.current.layer.as_ref(), update.desired.extra_xml.as_ref());
    let mut definition = Definition::from_edit(persistent, update, extra_xml, |base| {
        let mut previous = normalize_xml(base);
        platform::remove_implicit_watchdog(&mut previous, persistent, &update.current);
        let mut view = previous.clone();
        xml::patch_element(Domain::SCHEMA, &update.diff.from, &update.diff.to, &mut view);
        let mut extra_disks = persistent.find_all("devices/disk");
        extra_disks.retain(|disk| {
            base.find_all("devices/disk")
                .iter()
                .all(|base_disk| base_disk.get_value("target/@dev") != disk.get_value("target/@dev"))
        });
        // A manually detached disk keeps its target in the state until a refresh.
        let targets = update
            .diff
            .to
            .get(Domain::KEYS.disks)
            .map_or(&[][..], Value::as_items)
            .iter()
            .filter_map(|disk| disk.get_field(disks::DomainDisk::KEYS.target)?.as_text());
        let is_absent = |target: &&str| {
            view.find_all("devices/disk").iter().all(|disk| disk.get_value("target/@dev") != Some(target))
        };
        let absent: Vec<_> =
            targets.filter(is_absent).map(|target| Element::new("disk").with_value("target/@dev", target)).collect();
        extra_disks.extend(&absent);
        denormalize_xml(host, &previous, &extra_disks, view, &update.desired)
    })?;
    require_no_disk_override(&definition, &update.desired)?;
    // Runs after `extraXml` is merged, since that may have declared the SPICE server.
    display::remove_spice_devices(persistent, &mut definition.xml);
    backing_chain::grant_domain_access(host, &mut definition.xml)?;
    attachments::write_attachments(host, persistent, Some(update), &mut definition.xml)?;
    Ok(definition)
}
