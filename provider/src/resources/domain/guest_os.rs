//! The defaults and settings that depend on `guestOs`.

use property_schema::PropertyType;

use super::Domain;
use super::firmware::DomainFirmware;
use crate::xml::Element;

/// The guest operating system. On an existing domain, a change affects only the clock, the Hyper-V enlightenments, and
/// the defaults of devices that are added later.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum DomainGuestOs {
    /// Any system with virtio drivers, and a clock in UTC.
    Linux,
    /// The hardware that the Windows 11 installer requires and has drivers for: UEFI with Secure Boot, a TPM, 2 vCPUs,
    /// 4 GiB of memory, SATA disks, e1000e interfaces and a VNC display on the hypervisor's loopback address. Also
    /// Hyper-V enlightenments, and a clock in local time.
    Windows,
}

pub fn is_windows(definition: &Element) -> bool {
    definition.has_path("features/hyperv")
}

/// The XPaths and values of the defaults of a new domain that differ for Windows.
pub fn list_default_settings(domain: &Domain) -> Vec<(&'static str, &'static str)> {
    if domain.guest_os != Some(DomainGuestOs::Windows) {
        return Vec::new();
    }
    let mut defaults = vec![("vcpu", "2"), ("currentMemory", "4194304"), ("memory", "4194304")];
    defaults.extend([("devices/tpm/backend/@type", "emulator"), ("devices/graphics/@type", "vnc")]);
    if domain.firmware != Some(DomainFirmware::Bios) {
        defaults.push(("os/@firmware", "efi"));
        if domain.machine.as_ref().is_none_or(|machine| machine.get_alias() != "pc") {
            defaults.push(("os/loader/@secure", "yes"));
        }
    }
    defaults
}

pub fn normalize_xml(view: &mut Element) {
    view.set_value("@guestOs", if is_windows(view) { DomainGuestOs::Windows } else { DomainGuestOs::Linux });
}

pub fn denormalize_xml(view: &mut Element) {
    let needs_windows = view.remove_attribute("guestOs").as_deref() == Some("windows");
    if needs_windows && !is_windows(view) {
        ["relaxed", "vapic", "spinlocks"]
            .iter()
            .for_each(|feature| view.set_value(&format!("features/hyperv/{feature}/@state"), "on"));
        view.set_value("features/hyperv/spinlocks/@retries", 8191);
        view.set_value("clock/@offset", "localtime");
        view.set_value("clock/timer[@name=hypervclock]/@present", "yes");
    } else if !needs_windows && is_windows(view) {
        ["features/hyperv", "clock/timer[@name=hypervclock]"].into_iter().for_each(|xpath| view.remove_path(xpath));
        view.set_value("clock/@offset", "utc");
    }

    // An existing interface has an address, and one with a declared `model` has a model.
    for interface in view
        .find_all_mut("devices/interface")
        .into_iter()
        .filter(|nic| !nic.has_path("model") && !nic.has_path("address"))
    {
        interface.set_value("model/@type", if needs_windows { "e1000e" } else { "virtio" });
    }
}
