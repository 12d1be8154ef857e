//! Classifies which changes can be applied to a running guest, and why the others require a restart.

use anyhow::Result;
use property_schema::{Change, ChangeImpact, InputDiff, Int, PropertyObject, PropertyType};
use pulumi_provider::{DiffKind, Path, PathSegment, Value};

use super::{HOTPLUG_DEVICES, find_device, find_device_with_same_source, is_bridged, list_devices};
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::{Host, NetworkHandle, ObjectHandle};
use crate::resources::domain::disks::DomainDisk;
use crate::resources::domain::display::DomainGraphics;
use crate::resources::domain::guest_os::DomainGuestOs;
use crate::resources::domain::interfaces::DomainNetworkInterface as Interface;
use crate::resources::domain::{Domain, disks, interfaces, machine, size};
use crate::resources::network::EffectivePort;
use crate::types::{Mac, Size};
use crate::xml::Element;

const HOTPLUG_LISTS: [&str; 2] = [Domain::KEYS.disks, Domain::KEYS.network_interfaces];
/// The interface models that use a PCIe port. Other models need a PCIe-to-PCI bridge.
const PCIE_INTERFACE_MODELS: [&str; 4] = ["virtio", "virtio-non-transitional", "e1000e", "igb"];

/// Whether `change` adds a device to `list` or removes one.
pub fn is_hotplug(change: &Change, list: &str) -> bool {
    change.path.get_root_key() == list && change.path.as_segments().len() <= 2 && change.kind != DiffKind::Update
}

/// Whether `change` is within one of the `fields` of a list item.
fn is_in_item_fields(change: &Change, fields: &[&str]) -> bool {
    matches!(change.path.as_segments(), [_, PathSegment::Index(_), PathSegment::Field(name), ..] if fields.contains(&name.as_str()))
}

/// Whether `change` alters a device's address or identity.
fn is_device_move(change: &Change) -> bool {
    is_in_item_fields(
        change,
        &[DomainDisk::KEYS.target, DomainDisk::KEYS.bus, DomainDisk::KEYS.device, Interface::KEYS.mac],
    )
}

/// Whether `change` connects an interface to another network or bridge.
pub fn is_source_change(change: &Change) -> bool {
    change.path.get_root_key() == Domain::KEYS.network_interfaces
        && is_in_item_fields(
            change,
            &[Interface::KEYS.network_id, Interface::KEYS.network_name, Interface::KEYS.bridge],
        )
}

/// Whether `diff` connects the interface with `mac` to another network or bridge without a restart.
pub fn has_live_source_change(diff: &InputDiff, mac: &str) -> bool {
    let has_mac = |item: Path| {
        item.with_field(Interface::KEYS.mac).get_value(&diff.to).and_then(Mac::from_value)
            == Mac::from_value(&mac.into())
    };
    diff.iter_changes_with_impact(ChangeImpact::Live)
        .filter(|change| is_source_change(change))
        .filter_map(|change| get_item_path(&change.path))
        .any(has_mac)
}

/// `network` is the interface's new network, or `None` for a host bridge.
fn find_source_change_restart_reason(
    host: &Host,
    mac: Option<&Value>,
    network: Option<&str>,
    live: &Element,
    persistent: &Element,
) -> Result<Option<&'static str>> {
    let network = network.map_or(Ok(None), |id| NetworkHandle::find_by_uuid_or_name(host, id))?;
    let network = network.as_ref().map(ObjectHandle::get_live_xml).transpose()?.flatten();
    let has_mac = |nic: &&Element| interfaces::get_mac(nic) == mac.and_then(Mac::from_value);
    let [running, persistent] =
        [live, persistent].map(|definition| list_devices(definition, "interface").into_iter().find(has_mac));
    Ok(match running.zip(persistent) {
        _ if network.as_ref().is_some_and(|network| !network.has_path("bridge")) => Some("that network has no bridge"),
        Some((running, _)) if !is_bridged(running) => Some("the interface is not on a bridge now"),
        Some((running, persistent)) => {
            EffectivePort::new(running, None).find_incompatibility(&EffectivePort::new(persistent, network.as_ref()))
        }
        None => Some("the running guest does not have the interface yet"),
    })
}

/// Adjusts the declared change impacts to what the `live` definition supports.
pub fn classify_changes(
    host: &Host,
    update: &mut ResourceUpdate<Domain>,
    live: &Element,
    persistent: &Element,
) -> Result<()> {
    let hotplug_reasons = find_hotplug_restart_reasons(update, live, persistent);
    let (vcpu_reason, memory_reason) =
        (find_vcpu_restart_reason(update, live), find_memory_restart_reason(update, live));
    let (kind, _, key) = HOTPLUG_DEVICES[0];
    let is_ambiguous = |disk: &Element| {
        find_device(live, disk, key).is_some() && find_device_with_same_source(live, disk, key).is_none()
    };
    let has_other_disks = list_devices(persistent, kind).into_iter().any(is_ambiguous);
    let desired_inputs = update.diff.to.clone();
    let list_items = |predicate: fn(&Change) -> bool| -> Vec<_> {
        update
            .diff
            .changes
            .iter()
            .filter(|change| predicate(change))
            .map(|change| get_item_path(&change.path))
            .collect()
    };
    let (moved, retagged) = (
        list_items(is_device_move),
        list_items(|change| {
            is_in_item_fields(change, &[Interface::KEYS.vlan, Interface::KEYS.virtual_port, Interface::KEYS.port_group])
        }),
    );
    for change in update.diff.changes.iter_mut().filter(|change| change.impact != ChangeImpact::Free) {
        let item = get_item_path(&change.path);
        let get_field = |name: &str| item.as_ref().and_then(|item| item.with_field(name).get_value(&desired_inputs));
        let (input, keys) = (change.path.get_root_key(), Domain::KEYS);
        let restart_reason = match change.path.as_segments() {
            _ if [keys.vcpu, keys.memory].contains(&input) && desired_inputs.get(input) == Some(&Value::Unknown) => {
                change.set_impact(
                    ChangeImpact::Live,
                    "not known yet; above the maximum that the guest started with, it needs a restart",
                );
                None
            }
            _ if input == keys.vcpu => vcpu_reason.clone(),
            _ if input == keys.memory => memory_reason.clone(),
            _ if input == keys.cloud_init_disk_id => {
                let has_drive =
                    |definition: &Element| definition.find_all("devices/disk").into_iter().any(disks::is_seed_drive);
                (!has_drive(live) || !has_drive(persistent)).then(|| "it adds a drive".to_owned())
            }
            [_, PathSegment::Field(name)] if input == keys.graphics && name == DomainGraphics::KEYS.password => {
                let keeps_password = live.has_path("devices/graphics/@passwd") && change.kind != DiffKind::Delete;
                (!keeps_password).then(|| "the server asks for a password only if it starts with one".to_owned())
            }
            _ if input == keys.disks && has_other_disks => {
                Some("the running guest's disks differ from its persistent definition".to_owned())
            }
            _ if HOTPLUG_LISTS.contains(&input) && is_hotplug(change, input) => {
                hotplug_reasons[usize::from(input != keys.disks)].clone()
            }
            _ if moved.contains(&item) => {
                (change.impact == ChangeImpact::Live).then(|| "another change moves the device".to_owned())
            }
            _ if disks::is_source_path(&change.path) => {
                if get_field(DomainDisk::KEYS.device) == Some(&"cdrom".into()) {
                    change.set_impact(ChangeImpact::Live, "it changes the drive's medium");
                }
                None
            }
            _ if is_source_change(change) && change.path.get_value(&desired_inputs) == Some(&Value::Unknown) => {
                let reason = "not known yet; it needs a restart if that network has no bridge, or another VLAN";
                change.set_impact(ChangeImpact::Live, reason);
                None
            }
            _ if is_source_change(change) && retagged.contains(&item) => Some("its port changes too".to_owned()),
            _ if is_source_change(change) => {
                let network = get_field(Interface::KEYS.network_id)
                    .or(get_field(Interface::KEYS.network_name))
                    .and_then(Value::as_text);
                find_source_change_restart_reason(host, get_field(Interface::KEYS.mac), network, live, persistent)?
                    .map(str::to_owned)
            }
            _ => None,
        };
        if let Some(reason) = restart_reason {
            change.set_impact(ChangeImpact::Restart, &reason);
        }
    }
    Ok(())
}

/// The path of the list item that contains `path`.
fn get_item_path(path: &Path) -> Option<Path> {
    match path.as_segments() {
        [_, PathSegment::Index(index), ..] => Some(Path::from(path.get_root_key()).with_index(*index)),
        _ => None,
    }
}

fn find_vcpu_restart_reason(update: &ResourceUpdate<Domain>, live: &Element) -> Option<String> {
    let Int(count) = update.get_changed_input::<Int<1, 4096>>(Domain::KEYS.vcpu)?;
    let allocation = size::get_vcpu_allocation(live);
    let (current, maximum) = (allocation.current?, allocation.maximum?);
    let removable = live
        .find_all("vcpus/vcpu[@hotpluggable=yes]")
        .iter()
        .filter(|vcpu| vcpu.get_attribute("enabled") == Some("yes"))
        .count();
    if count > maximum {
        Some(format!("vcpu {count} is above maxVcpu {maximum}"))
    } else if count != current && !machine::is_x86(live.get_value("os/type/@arch")?) {
        Some("this architecture does not support vCPU hot-plug".to_owned())
    } else if count < current && live.get_attribute("type") != Some("kvm") {
        // QEMU 7.2 crashes at the next hot-plug.
        Some("an emulated guest cannot hot-unplug vCPUs safely".to_owned())
    } else {
        ((count as usize) + removable < current as usize)
            .then(|| "the guest started without `maxVcpu`, so its vCPUs cannot be hot-unplugged".to_owned())
    }
}

fn find_memory_restart_reason(update: &ResourceUpdate<Domain>, live: &Element) -> Option<String> {
    let (size, maximum) =
        (update.get_changed_input::<Size>(Domain::KEYS.memory)?, size::get_memory_allocation(live).maximum?);
    if size > maximum {
        return Some(format!("memory {size} is above maxMemory {maximum}"));
    }
    (live.get_value("devices/memballoon/@model").unwrap_or("none") == "none")
        .then(|| "the guest has no balloon device".to_owned())
}

/// For each of [`HOTPLUG_LISTS`], the reason why its devices cannot be hot-plugged or hot-unplugged. Devices are
/// identified by comparing definitions, so if one requires a restart, its whole list does.
fn find_hotplug_restart_reasons(
    update: &ResourceUpdate<Domain>,
    live: &Element,
    persistent: &Element,
) -> [Option<String>; 2] {
    let (diff, current) = (&update.diff, update.current.to_map());
    let [new_disks, new_nics] = HOTPLUG_LISTS.map(|list| {
        let is_addition = |change: &&Change| is_hotplug(change, list) && change.kind == DiffKind::Add;
        diff.changes
            .iter()
            .filter(is_addition)
            .filter_map(|change| get_item_path(&change.path)?.get_value(&diff.to))
            .collect::<Vec<_>>()
    });
    // A previously unmanaged list also loses the devices that the program does not declare.
    let [old_disks, old_nics] = [(HOTPLUG_LISTS[0], DomainDisk::KEYS.target), (HOTPLUG_LISTS[1], Interface::KEYS.mac)]
        .map(|(list, key)| {
            let (Some(current), Some(Value::List(desired))) = (current.get(list), diff.to.get(list)) else {
                return Vec::new();
            };
            current
                .as_items()
                .iter()
                .filter(|old| desired.iter().all(|new| new.get_field(key) != old.get_field(key)))
                .collect()
        });

    let (family, is_windows) = (
        machine::get_machine_family(live),
        update.desired.guest_os.or(update.current.guest_os) == Some(DomainGuestOs::Windows),
    );
    let count_on_buses = |buses: &[&str], disk_inputs: &[&Value]| {
        let get_bus = |disk: &&Value| {
            let get_text = |name| disk.get_field(name).and_then(Value::as_text);
            let default = disks::get_default_bus(
                &family,
                is_windows,
                get_text(DomainDisk::KEYS.device) == Some("cdrom"),
                get_text(DomainDisk::KEYS.target),
            );
            get_text(DomainDisk::KEYS.bus).map_or_else(|| default.to_string(), str::to_owned)
        };
        disk_inputs.iter().map(get_bus).filter(|bus| buses.contains(&bus.as_str())).count()
    };
    let adds_scsi = count_on_buses(&["scsi"], &new_disks) > 0;
    let needs_controller = adds_scsi && !live.has_path("devices/controller[@model=virtio-scsi]");
    let required_ports = count_on_buses(&["virtio"], &new_disks) + new_nics.len() + usize::from(needs_controller);
    let free_ports = machine::count_free_pcie_ports(live)
        .map(|free_ports| free_ports + count_on_buses(&["virtio"], &old_disks) + old_nics.len());

    // The addresses and targets of new devices are allocated from the persistent definition.
    let count_pci_buses = |definition: &Element| definition.find_all("devices/controller[@type=pci]").len();
    let addresses = machine::list_pci_addresses(persistent);
    let has_address_conflict = required_ports > 0
        && (count_pci_buses(live) < count_pci_buses(persistent)
            || machine::list_pci_addresses(live).iter().any(|address| !addresses.contains(address)));
    let (kind, _, key) = HOTPLUG_DEVICES[0];
    let mut live_only_disks =
        list_devices(live, kind).into_iter().filter(|disk| find_device(persistent, disk, key).is_none());
    let has_target_conflict =
        !new_disks.is_empty() && live_only_disks.any(|disk| adds_scsi || !disks::is_seed_drive(disk));

    let is_empty = |disk: &&Value| {
        disk.get_field(DomainDisk::KEYS.device) == Some(&"cdrom".into())
            && disks::SOURCE_KEYS.iter().all(|source| disk.get_field(source).is_none())
    };
    let is_legacy_pci = |nic: &&Value| {
        nic.get_field(Interface::KEYS.model)
            .and_then(Value::as_text)
            .is_some_and(|model| !PCIE_INTERFACE_MODELS.contains(&model))
    };
    let has_bridge = ["pcie-to-pci-bridge", "pci-bridge"]
        .iter()
        .any(|model| live.has_path(&format!("devices/controller[@model={model}]")));
    HOTPLUG_LISTS.map(|list| {
        let is_disks = list == Domain::KEYS.disks;
        let has_move = diff.changes.iter().any(|change| change.path.get_root_key() == list && is_device_move(change));
        let restart_reasons = [
            (free_ports.is_some_and(|free_ports| required_ports > free_ports), "the guest has too few free PCIe ports"),
            (
                has_move || diff.has_change_at(Domain::KEYS.extra_xml) || diff.has_change_at(Domain::KEYS.machine),
                "another change moves the machine's devices",
            ),
            (
                is_disks
                    && count_on_buses(&["sata", "ide"], &new_disks) + count_on_buses(&["sata", "ide"], &old_disks) > 0,
                "SATA and IDE devices do not support hot-plug",
            ),
            (is_disks && new_disks.iter().any(is_empty), "an empty drive cannot be hot-plugged"),
            (
                !is_disks && free_ports.is_some() && !has_bridge && new_nics.iter().any(is_legacy_pci),
                "the guest has no slot for a model older than PCIe",
            ),
            (
                has_address_conflict || (is_disks && has_target_conflict),
                "the running guest's devices differ from its persistent definition",
            ),
        ];
        restart_reasons.into_iter().find(|(applies, _)| *applies).map(|(_, reason)| reason.to_owned())
    })
}
