//! Assigns each disk its bus, target name and drive address.

use std::collections::BTreeSet;

use property_schema::PropertyType;

use super::DomainDiskBus as Bus;
use crate::xml::Element;

pub fn infer_bus(target: &str) -> Bus {
    match target.get(..2) {
        Some("sd") => Bus::Scsi,
        Some("hd") => Bus::Ide,
        _ => Bus::Virtio,
    }
}

/// The bus of a disk that declares no `bus`. `target` is its declared target.
pub fn get_default_bus(machine: &str, is_windows: bool, is_cdrom: bool, target: Option<&str>) -> Bus {
    match (target.map(infer_bus), machine) {
        // Windows ships no driver for the virtio-scsi controller.
        (None | Some(Bus::Scsi), _) if is_windows => Bus::Sata,
        (Some(bus), _) => bus,
        _ if !is_cdrom => Bus::Virtio,
        (_, "q35") => Bus::Sata,
        (_, "pc") => Bus::Ide,
        _ => Bus::Scsi,
    }
}

fn get_target_prefix(bus: Bus) -> &'static str {
    match bus {
        Bus::Virtio => "vd",
        Bus::Ide => "hd",
        Bus::Scsi | Bus::Sata | Bus::Usb => "sd",
    }
}

/// `a` to `z`, then `aa`, `ab` and so on.
fn format_target_suffix(index: usize) -> String {
    let last = char::from(b'a' + (index % 26) as u8);
    (index / 26).checked_sub(1).map(format_target_suffix).unwrap_or_default() + &last.to_string()
}

/// Assigns a bus and a target to each disk without an address, that is, each new or moved disk. `declared_targets` are
/// set by the program. `reserved_disks` are added to the definition later.
pub fn assign_targets(
    devices: &mut Element,
    reserved_disks: &[&Element],
    machine: &str,
    is_windows: bool,
    declared_targets: &[&str],
) {
    for index in 0..devices.find_all("disk").len() {
        let disks = devices.find_all("disk");
        let disk = disks[index];
        let bus = disk.get_value("target/@bus").map(|bus| Bus::from_value(&bus.into()));
        // libvirt assigns the address on a bus that `DomainDiskBus` lacks.
        if disk.has_path("address") || bus == Some(None) {
            continue;
        }
        let target = disk.get_value("target/@dev");
        let is_declared =
            target.is_some_and(|target| declared_targets.contains(&target)) && !super::is_seed_drive(disk);
        let is_cdrom = disk.get_attribute("device") == Some("cdrom");
        let bus =
            bus.flatten().unwrap_or(get_default_bus(machine, is_windows, is_cdrom, target.filter(|_| is_declared)));
        let others = disks.iter().enumerate().filter(|(other, _)| *other != index).map(|(_, other)| other);
        let used: BTreeSet<_> =
            others.chain(reserved_disks).filter_map(|other| other.get_value("target/@dev")).collect();
        let is_available = |name: &String| name.starts_with(get_target_prefix(bus)) && !used.contains(name.as_str());
        let names = target
            .map(str::to_owned)
            .into_iter()
            .chain((0..).map(|number| format!("{}{}", get_target_prefix(bus), format_target_suffix(number))));
        let target = names.into_iter().find(|name| is_declared || is_available(name)).unwrap_or_default();

        let address = (bus == Bus::Scsi).then(|| allocate_scsi_address(devices, reserved_disks));
        let disk = devices.find_all_mut("disk").swap_remove(index);
        disk.set_value("target/@dev", target);
        disk.set_value("target/@bus", bus);
        address.into_iter().for_each(|address| disk.append_child(address));
    }
}

/// A free unit on a virtio-scsi controller, which is added if necessary. libvirt would add a legacy controller model.
fn allocate_scsi_address(devices: &mut Element, reserved_disks: &[&Element]) -> Element {
    let parse_number = |element: &Element, xpath| element.get_value(xpath).and_then(|text| text.parse::<u32>().ok());
    let controllers = devices.find_all("controller[@type=scsi]");
    let is_virtio =
        |controller: &&&Element| controller.get_attribute("model").is_some_and(|model| model.starts_with("virtio"));
    let index = match controllers.iter().find(is_virtio).and_then(|controller| parse_number(controller, "@index")) {
        Some(index) => index,
        None => {
            let index = controllers
                .iter()
                .filter_map(|controller| parse_number(controller, "@index"))
                .max()
                .map_or(0, |number| number + 1);
            let controller = Element::new("controller").with_value("@type", "scsi").with_value("@model", "virtio-scsi");
            devices.append_child(controller.with_value("@index", index));
            index
        }
    };
    let is_on_controller = |device: &&Element| {
        (device.get_value("target/@bus") == Some("scsi") || device.get_attribute("type") == Some("scsi"))
            && parse_number(device, "address/@controller") == Some(index)
    };
    let used: BTreeSet<_> = devices
        .iter_children()
        .chain(reserved_disks.iter().copied())
        .filter(is_on_controller)
        .filter_map(|device| parse_number(device, "address/@unit"))
        .collect();
    let unit = (0..).find(|unit| !used.contains(unit)).unwrap_or_default();
    Element::new("address").with_value("@type", "drive").with_value("@controller", index).with_value("@unit", unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_disks_get_free_targets_and_addressed_disks_keep_theirs() {
        let mut devices = Element::parse(
            "<devices><disk/><disk><target dev='vda' bus='virtio'/><address/></disk><disk><target dev='vdb'/></disk>\
             <disk device='cdrom'/><disk><target dev='vdz' bus='scsi'/></disk><disk><target dev='sdq'/></disk></devices>",
        )
        .unwrap();
        assign_targets(&mut devices, &[], "q35", false, &["vdb", "sdq"]);
        let describe = |disk: &Element| {
            ["target/@dev", "target/@bus", "address/@unit"].map(|xpath| disk.get_value(xpath).unwrap_or("-")).join(" ")
        };
        let assignments: Vec<_> = devices.find_all("disk").into_iter().map(describe).collect();
        assert_eq!(
            assignments,
            ["vdc virtio -", "vda virtio -", "vdb virtio -", "sda sata -", "sdb scsi 0", "sdq scsi 1"]
        );
        assert_eq!(devices.find_all("controller").len(), 1);
        assert_eq!([25, 26, 27, 702].map(format_target_suffix), ["z", "aa", "ab", "aaa"]);
    }

    #[test]
    fn new_disk_skips_target_and_unit_of_reserved_disk() {
        let reserved_disk =
            Element::parse("<disk><target dev='sda' bus='scsi'/><address controller='0' unit='0'/></disk>").unwrap();
        let mut devices = Element::new("devices").with_value("disk/target/@bus", "scsi");
        assign_targets(&mut devices, &[&reserved_disk], "q35", false, &[]);
        assert_eq!(
            ["disk/target/@dev", "disk/address/@unit"].map(|xpath| devices.get_value(xpath)),
            [Some("sdb"), Some("1")]
        );
    }
}
