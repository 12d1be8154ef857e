//! Applies the live changes of a new persistent definition to the running guest.

pub mod impact;

use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, ensure};

use super::pending_changes::LiveChanges;
use super::{Domain, disks, machine, size};
use crate::libvirt::{
    DomainHandle, EventSubscription, Host, OBJECT_NOT_FOUND, ObjectHandle, RetryPolicy, parallel, retry_operation,
};
use crate::resources::network;
use crate::types::{DurationValue, PciAddress};
use crate::xml::Element;

/// The hot-pluggable devices: element name, input, and the XPath of the identifying attribute.
const HOTPLUG_DEVICES: [(&str, &str, &str); 2] =
    [("disk", Domain::KEYS.disks, "target/@dev"), ("interface", Domain::KEYS.network_interfaces, "mac/@address")];
/// The child elements of an interface that can be updated live.
const LIVE_INTERFACE_ELEMENTS: [&str; 4] = ["source", "link", "bandwidth", "filterref"];

struct LiveUpdater<'a> {
    host: &'a Host<'a>,
    domain: &'a DomainHandle,
    changes: &'a LiveChanges,
    /// The timeout for each change that needs the guest's cooperation.
    guest_timeout: DurationValue,
    previous: &'a Element,
    live: Element,
    /// The new persistent definition, with failed changes reverted.
    persistent: Element,
    rejections: Vec<String>,
    failure: Option<Error>,
}

/// Returns the changes that the guest or libvirt rejected, which then require a restart. A failed change is reverted in
/// the persistent definition, so that it matches the live one and the next run retries.
pub fn apply_live_changes(
    host: &Host,
    domain: &DomainHandle,
    changes: &LiveChanges,
    guest_timeout: DurationValue,
) -> Result<LiveUpdateOutcome> {
    network::with_interface_lock(domain, || apply_changes_locked(host, domain, changes, guest_timeout))
}

fn apply_changes_locked(
    host: &Host,
    domain: &DomainHandle,
    changes: &LiveChanges,
    guest_timeout: DurationValue,
) -> Result<LiveUpdateOutcome> {
    let (live, persistent) = parallel::join(
        host,
        || domain.get_live_xml()?.context(OBJECT_NOT_FOUND),
        || domain.get_persistent_xml()?.context(OBJECT_NOT_FOUND),
    )?;
    let mut previous = changes.previous.clone();
    // The marker of an earlier run omits the graphics device, which has a password.
    if !previous.has_path("devices/graphics") {
        persistent
            .find_all("devices/graphics")
            .into_iter()
            .for_each(|graphics| previous.get_or_insert("devices").append_child(graphics.clone()));
    }
    let (previous, rejections) = (&previous, Vec::new());
    let mut updater =
        LiveUpdater { host, domain, changes, guest_timeout, previous, live, persistent, rejections, failure: None };
    updater.update_title_and_description();
    updater.detach_removed_devices()?;
    updater.resize_vcpus_and_memory()?;
    updater.update_devices();
    updater.attach_new_devices();
    // After a lost connection, a failed call may still have taken effect.
    if let Some(failure) = updater.failure.take_if(|_| host.was_connection_lost()) {
        return Err(failure);
    }
    if updater.failure.is_some() {
        DomainHandle::define_xml(host, &updater.persistent)?;
    }
    Ok(LiveUpdateOutcome { rejections: updater.rejections, failure: updater.failure })
}

#[derive(Default)]
pub struct LiveUpdateOutcome {
    pub rejections: Vec<String>,
    pub failure: Option<Error>,
}

fn list_devices<'a>(definition: &'a Element, kind: &str) -> Vec<&'a Element> {
    definition.find_all(&format!("devices/{kind}"))
}

fn find_device<'a>(definition: &'a Element, device: &Element, key_xpath: &str) -> Option<&'a Element> {
    list_devices(definition, &device.name)
        .into_iter()
        .find(|other| other.get_value(key_xpath) == device.get_value(key_xpath))
}

/// Like [`find_device`], but also compares a disk's source: a deferred move may have reassigned its target.
fn find_device_with_same_source<'a>(definition: &'a Element, device: &Element, key_xpath: &str) -> Option<&'a Element> {
    let get_location =
        |disk: &Element| (disk.get_attribute("device") != Some("cdrom")).then(|| disks::get_disk_location(disk));
    find_device(definition, device, key_xpath)
        .filter(|other| device.name != "disk" || get_location(other) == get_location(device))
}

fn is_bridged(interface: &Element) -> bool {
    matches!(interface.get_attribute("type"), Some("network" | "bridge"))
}

/// Replaces the children of `target` called `name` with those of `source`.
fn copy_children(name: &str, source: &Element, target: &mut Element) {
    target.replace_children(|part| part.name == name, source.find_all(name).into_iter().cloned().collect());
}

fn has_different_children(name: &str, left: &Element, right: &Element) -> bool {
    let (left, right) = (left.find_all(name), right.find_all(name));
    left.len() != right.len() || left.iter().zip(right).any(|(left, right)| !left.is_equivalent(right))
}

/// Whether the address and target of `device` exist and are free in `live`. A deferred change may have created or freed
/// them only in the persistent definition.
fn is_address_available(live: &Element, device: &Element) -> bool {
    let is_conflicting = |disk: &Element| {
        let is_on_same_bus =
            device.has_path("address[@type=drive]") && disk.get_value("target/@bus") == device.get_value("target/@bus");
        disk.get_value("target/@dev") == device.get_value("target/@dev")
            || (is_on_same_bus && !has_different_children("address", disk, device))
    };
    let is_free = |address: PciAddress| {
        let mut buses =
            live.find_all("devices/controller[@type=pci]").into_iter().filter_map(|bus| bus.get_value("@index"));
        buses.any(|bus| bus.parse() == Ok(address.0[1])) && !machine::list_pci_addresses(live).contains(&address)
    };
    device.find_all("address[@type=pci]").into_iter().map(PciAddress::from_element).all(is_free)
        && !list_devices(live, "disk").into_iter().any(is_conflicting)
}

impl LiveUpdater<'_> {
    fn has_live_change(&self, input: &str) -> bool {
        self.changes.inputs.iter().any(|other| other == input)
    }

    fn has_hotplug(&self, list: &str) -> bool {
        self.changes.hotplug_inputs.iter().any(|other| other == list)
    }

    /// `result` is `Ok(false)` for a rejected change. After an error, `revert` restores the previous value.
    fn record_rejection_or_revert(
        &mut self,
        description: &str,
        result: Result<bool>,
        revert: impl FnOnce(&Element, &mut Element),
    ) {
        match result {
            Ok(true) => {}
            Ok(false) => self.rejections.push(description.to_owned()),
            Err(error) => {
                revert(self.previous, &mut self.persistent);
                self.failure.get_or_insert(error.context(description.to_owned()));
            }
        }
    }

    /// Waits until `is_done` accepts the live definition or the timeout expires, and returns that definition.
    fn wait_for_guest(
        &self,
        watch: &mut EventSubscription,
        description: &str,
        is_done: impl Fn(&Element) -> bool,
    ) -> Result<Element> {
        let deadline = Instant::now() + self.guest_timeout.0;
        loop {
            let live = self.domain.get_live_xml()?.context(OBJECT_NOT_FOUND)?;
            self.host.context.report_status(|| format!("waiting for the guest to {description}"));
            if is_done(&live) || !watch.wait_for_event(self.host.context, deadline)? {
                return Ok(live);
            }
        }
    }

    fn update_title_and_description(&mut self) {
        type Setter = fn(&DomainHandle, Option<&str>) -> Result<()>;
        for (input, set) in [
            (Domain::KEYS.title, DomainHandle::set_live_title as Setter),
            (Domain::KEYS.description, DomainHandle::set_live_description),
        ] {
            if self.has_live_change(input) {
                let result = set(self.domain, self.persistent.get_value(input)).map(|()| true);
                self.record_rejection_or_revert(input, result, |previous, persistent| {
                    copy_children(input, previous, persistent)
                });
            }
        }
    }

    /// Requests the hot-unplug of all removed devices, and then waits for the guest to release them.
    fn detach_removed_devices(&mut self) -> Result<()> {
        let mut removed_devices = Vec::new();
        for (kind, _, key_xpath) in HOTPLUG_DEVICES.into_iter().filter(|(_, list, _)| self.has_hotplug(list)) {
            let removed = list_devices(self.previous, kind)
                .into_iter()
                .filter(|device| find_device(&self.persistent, device, key_xpath).is_none());
            // A seed drive on another bus is only ejected.
            let removed = removed
                .filter(|device| !disks::is_seed_drive(device) || device.get_value("target/@bus") == Some("scsi"));
            let attached = removed.filter_map(|device| find_device_with_same_source(&self.live, device, key_xpath));
            removed_devices.extend(attached.filter_map(|device| {
                Some((
                    format!("removing the {kind} {}", device.get_value(key_xpath)?),
                    device.get_value("alias/@name")?.to_owned(),
                ))
            }));
        }
        if removed_devices.is_empty() {
            return Ok(());
        }
        let mut watch = self.domain.subscribe_to_events()?;
        // A failed unplug request counts as rejected, like a device that the guest does not release.
        let requested: Vec<_> =
            removed_devices.iter().filter(|(_, alias)| self.domain.request_device_detach(alias).is_ok()).collect();
        let has_alias = |live: &Element, alias: &str| {
            live.find_descendants("alias").any(|other| other.get_attribute("name") == Some(alias))
        };
        let live = self.wait_for_guest(&mut watch, "release its devices", |live| {
            !requested.iter().any(|(_, alias)| has_alias(live, alias))
        })?;
        self.rejections.extend(
            removed_devices
                .into_iter()
                .filter(|(_, alias)| has_alias(&live, alias))
                .map(|(description, _)| description),
        );
        self.live = live;
        Ok(())
    }

    fn resize_vcpus_and_memory(&mut self) -> Result<()> {
        if let Some(count) =
            size::get_vcpu_allocation(&self.persistent).current.filter(|_| self.has_live_change(Domain::KEYS.vcpu))
        {
            // libvirt waits five seconds for each vCPU, and fails at the first timeout.
            let policy = RetryPolicy::from_delay(Duration::from_secs(1)).with_timeout(self.guest_timeout.0);
            let mut result = Ok(false);
            let try_set_vcpus = || {
                result = self.domain.set_live_vcpus(count);
                ensure!(!matches!(result, Ok(false)), "the guest has not accepted the vCPU count");
                Ok(())
            };
            // `result` has the outcome, unless the request was cancelled.
            retry_operation(self.host.context, policy, |_| true, try_set_vcpus)
                .or_else(|_| self.host.context.check_cancellation())?;
            self.record_rejection_or_revert(Domain::KEYS.vcpu, result, |previous, persistent| {
                ["vcpu", "vcpus"].iter().for_each(|part| copy_children(part, previous, persistent))
            });
        }
        if let Some(desired) =
            size::get_memory_allocation(&self.persistent).current.filter(|_| self.has_live_change(Domain::KEYS.memory))
        {
            let mut watch = self.domain.subscribe_to_events()?;
            // The balloon size is rounded to pages.
            let is_reached = |live: &Element| {
                size::get_memory_allocation(live)
                    .current
                    .is_some_and(|current| current.to_bytes().abs_diff(desired.to_bytes()) < 1 << 20)
            };
            let result = match self.domain.set_live_memory(desired.to_bytes()) {
                Ok(()) if self.is_balloon_inactive() => {
                    self.host.context.log_warning("the guest has all of `maxMemory` until a balloon driver runs in it");
                    Ok(true)
                }
                Ok(()) => Ok(is_reached(&self.wait_for_guest(&mut watch, "resize its memory", is_reached)?)),
                Err(error) => Err(error),
            };
            self.record_rejection_or_revert(Domain::KEYS.memory, result, |previous, persistent| {
                ["memory", "currentMemory"].iter().for_each(|part| copy_children(part, previous, persistent))
            });
        }
        Ok(())
    }

    /// Whether the guest never released the memory above `memory`, in which case a restart would not help.
    fn is_balloon_inactive(&self) -> bool {
        let [previous, live, persistent] =
            [self.previous, &self.live, &self.persistent].map(size::get_memory_allocation);
        previous.current < live.current
            && live.current == live.maximum
            && persistent.current < live.current
            && persistent.maximum == live.maximum
    }

    fn update_devices(&mut self) {
        let kinds = [
            HOTPLUG_DEVICES[0],
            HOTPLUG_DEVICES[1],
            ("disk", Domain::KEYS.cloud_init_disk_id, "target/@dev"),
            ("graphics", Domain::KEYS.graphics, "@type"),
        ];
        let mut updated_kinds = Vec::new();
        for (kind, _, key_xpath) in
            kinds.into_iter().filter(|(_, input, _)| self.has_live_change(input)).collect::<Vec<_>>()
        {
            if updated_kinds.contains(&kind) {
                continue;
            }
            updated_kinds.push(kind);
            for old in list_devices(self.previous, kind) {
                let Some(live_device) = find_device_with_same_source(&self.live, old, key_xpath) else { continue };
                // The seed drive stays attached, empty, until the next start.
                let ejected_drive = disks::is_seed_drive(old)
                    .then(|| Element::new(kind).with_value("@type", "file").with_value("@device", "cdrom"));
                let Some(new) =
                    find_device_with_same_source(&self.persistent, old, key_xpath).or(ejected_drive.as_ref())
                else {
                    continue;
                };
                let result = match kind {
                    "disk" => self.update_disk(old, new, live_device),
                    "interface" => self.update_interface(old, new, live_device),
                    _ => self.update_password(new, live_device),
                };
                self.record_rejection_or_revert(
                    &format!("changing the {kind} {}", old.get_value(key_xpath).unwrap_or_default()),
                    result,
                    |_, persistent| {
                        persistent.get_or_insert("devices").replace_children(
                            |other| other.name == kind && other.get_value(key_xpath) == old.get_value(key_xpath),
                            vec![old.clone()],
                        );
                    },
                );
            }
        }
    }

    fn update_disk(&self, old: &Element, new: &Element, live_device: &Element) -> Result<bool> {
        // The media change comes first, since libvirt accepts it only with the drive's current I/O limits.
        let is_drive = [old, new].iter().all(|disk| disk.get_attribute("device") == Some("cdrom"));
        if is_drive && has_different_children("source", old, new) {
            let mut drive = live_device.clone().with_value("@type", new.get_attribute("type").unwrap_or_default());
            drive.set_value("driver/@type", new.get_value("driver/@type").unwrap_or("raw"));
            ["source", "backingStore"].iter().for_each(|part| copy_children(part, new, &mut drive));
            if !self.domain.update_live_device(&drive)? {
                return Ok(false);
            }
        }
        if has_different_children("iotune", old, new) {
            let list_limits = |disk: &Element| {
                disk.find_all("iotune").into_iter().flat_map(Element::iter_children).cloned().collect::<Vec<_>>()
            };
            let cleared_limits = list_limits(old)
                .into_iter()
                .filter(|limit| !new.has_path(&format!("iotune/{}", limit.name)))
                .map(|limit| limit.with_value(".", 0));
            let limits: Vec<_> = cleared_limits
                .chain(list_limits(new))
                .filter_map(|limit| Some((limit.name.clone(), limit.get_text().parse().ok()?)))
                .collect();
            self.domain.set_disk_io_limits(live_device.get_value("target/@dev").unwrap_or_default(), &limits)?;
        }
        Ok(true)
    }

    fn update_interface(&self, old: &Element, new: &Element, live_device: &Element) -> Result<bool> {
        let has_source_change = self.changes.moved_macs.iter().any(|mac| new.get_value("mac/@address") == Some(mac));
        // A source change drops the bandwidth limits from the previous network's port group.
        let is_changed = |part: &&str| match *part {
            "source" => has_source_change,
            _ => has_different_children(part, old, new) || (has_source_change && ["bandwidth", "link"].contains(part)),
        };
        let parts: Vec<_> = LIVE_INTERFACE_ELEMENTS.into_iter().filter(is_changed).collect();
        if parts.is_empty() {
            return Ok(true);
        }
        let mut interface = network::strip_runtime_attributes(live_device);
        parts.iter().for_each(|part| copy_children(part, new, &mut interface));
        if has_source_change {
            interface.set_value("@type", new.get_attribute("type").unwrap_or_default());
        }
        let state = interface.get_value("link/@state").unwrap_or("up").to_owned();
        // A link down and up makes the guest request a new DHCP lease.
        if has_source_change
            && state == "up"
            && !self.domain.update_live_device(&interface.clone().with_value("link/@state", "down"))?
        {
            return Ok(false);
        }
        self.domain.update_live_device(&interface.with_value("link/@state", state))
    }

    fn update_password(&self, new: &Element, live_device: &Element) -> Result<bool> {
        let Some(password) = new.get_attribute("passwd") else { return Ok(true) };
        self.domain.update_live_device(&live_device.clone().with_value("@passwd", password))
    }

    fn try_attach_device(&self, device: &Element) -> Result<bool> {
        // A disk may depend on a controller that was rejected.
        if self.rejections.is_empty() && is_address_available(&self.live, device) {
            self.domain.attach_device(device)
        } else {
            Ok(false)
        }
    }

    /// Each device is attached at its address in the persistent definition, so that a restart does not change it.
    fn attach_new_devices(&mut self) {
        let persistent = self.persistent.clone();
        if self.has_hotplug(Domain::KEYS.disks) {
            let controllers = persistent.find_all("devices/controller[@type=scsi]").into_iter();
            let is_running = |new: &&Element| {
                self.live
                    .find_all("devices/controller[@type=scsi]")
                    .iter()
                    .any(|other| other.get_value("@index") == new.get_value("@index"))
            };
            for controller in controllers.filter(|new| !is_running(new)).collect::<Vec<_>>() {
                let result = self.try_attach_device(controller);
                self.record_rejection_or_revert("adding a SCSI controller", result, |_, _| {});
            }
        }
        for (kind, list, key_xpath) in HOTPLUG_DEVICES {
            // An interrupted run may already have attached it.
            let is_new = |device: &&Element| {
                find_device(self.previous, device, key_xpath).is_none()
                    && !disks::is_seed_drive(device)
                    && find_device(&self.live, device, key_xpath)
                        .is_none_or(|other| disks::get_disk_location(other) != disks::get_disk_location(device))
            };
            for device in list_devices(&persistent, kind)
                .into_iter()
                .filter(is_new)
                .filter(|_| self.has_hotplug(list))
                .collect::<Vec<_>>()
            {
                let result = self.try_attach_device(device);
                self.record_rejection_or_revert(
                    &format!("adding the {kind} {}", device.get_value(key_xpath).unwrap_or_default()),
                    result,
                    |_, persistent| {
                        persistent.get_or_insert("devices").remove_children(|other| other == device);
                    },
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hotplug_requires_an_existing_free_address() {
        let build_pci_device =
            |name: &str, bus: u8| Element::new(name).with_value("address/@type", "pci").with_value("address/@bus", bus);
        let drive = |target: &str, bus: &str, unit: u8| {
            let disk = Element::new("disk").with_value("target/@dev", target).with_value("target/@bus", bus);
            disk.with_value("address/@type", "drive").with_value("address/@unit", unit)
        };
        let build_port = |index: u8| Element::new("controller").with_value("@type", "pci").with_value("@index", index);
        let mut live = Element::new("domain");
        [build_port(1), build_port(2), build_pci_device("filesystem", 1), drive("sdz", "scsi", 0)]
            .into_iter()
            .for_each(|device| live.get_or_insert("devices").append_child(device));
        assert_eq!(
            [1, 2, 3].map(|bus| is_address_available(&live, &build_pci_device("interface", bus))),
            [false, true, false]
        );
        let drives =
            [drive("sdz", "scsi", 1), drive("sda", "scsi", 0), drive("sda", "scsi", 1), drive("sda", "sata", 0)];
        assert_eq!(drives.map(|disk| is_address_available(&live, &disk)), [false, false, true, true]);
    }
}
