//! The machine type, PCIe ports, and the base definition of a new domain.

use anyhow::{Context, Result, ensure};
use property_schema::{PropertyType, Scalar};

use super::{Domain, cpu, guest_os};
use crate::libvirt::Host;
use crate::types::{PciAddress, SafeToken, define_string_newtype};
use crate::xml::Element;

/// libvirt leaves one PCIe port free, so a second hot-plug would fail.
const SPARE_PCIE_PORT_COUNT: usize = 8;
/// The channel of the guest agent.
pub const GUEST_AGENT_CHANNEL: &str = "org.qemu.guest_agent.0";

/// The virtualization type.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum DomainType {
    /// Hardware virtualization with KVM.
    Kvm,
    /// Software emulation (TCG), which is slow but works on any host.
    Qemu,
}

define_string_newtype!(MachineType);

impl MachineType {
    /// The unversioned alias, which selects the latest version of this machine type.
    pub fn get_alias(&self) -> &str {
        let is_version = |text: &str| text.contains('.');
        match self.rsplit_once('-').filter(|(_, version)| is_version(version)).map_or(&**self, |(family, _)| family) {
            "pc-q35" => "q35",
            "pc-i440fx" => "pc",
            // Ubuntu names its versions after its releases.
            name if name.starts_with("pc-q35-") => "q35",
            name if name.starts_with("pc-i440fx-") => "pc",
            name => name,
        }
    }
}

impl Scalar for MachineType {
    fn parse(text: &str) -> Result<Self, String> {
        SafeToken::parse(text).map(|SafeToken(name)| Self(name))
    }

    fn is_satisfied_by(&self, current: &Self) -> bool {
        self == current || **self == *current.get_alias()
    }
}

pub fn is_x86(arch: &str) -> bool {
    ["x86_64", "i686"].contains(&arch)
}

pub fn has_x86_arch(definition: &Element) -> bool {
    is_x86(definition.get_value("os/type/@arch").unwrap_or_default())
}

/// Whether the `<enum>` at `location` of the domain capabilities has `value`. True if this libvirt does not report it.
pub fn is_supported(capabilities: &Element, xpath: &str, value: &str) -> bool {
    !capabilities.has_path(xpath)
        || capabilities.find_all(&format!("{xpath}/value")).iter().any(|entry| entry.get_text() == value)
}

pub fn get_machine_family(definition: &Element) -> String {
    MachineType(definition.get_value("os/type/@machine").unwrap_or_default().to_owned()).get_alias().to_owned()
}

/// The definition of a new domain, before its inputs are applied.
pub fn build_base_definition(host: &Host, domain: &Domain) -> Result<Element> {
    let capabilities = host.get_capabilities()?;
    let arch = domain.arch.as_deref().or(capabilities.get_value("host/cpu/arch")).unwrap_or_default();
    let guest_arch = capabilities
        .find_all("guest/arch")
        .into_iter()
        .find(|guest_arch| guest_arch.get_attribute("name") == Some(arch));
    let guest_arch =
        guest_arch.with_context(|| format!("{} cannot run `{arch}` guests; install QEMU for that there", host.uri))?;
    let has_kvm = guest_arch.has_path("domain[@type=kvm]");
    let kind = domain.r#type.unwrap_or(if has_kvm { DomainType::Kvm } else { DomainType::Qemu });
    ensure!(has_kvm || kind != DomainType::Kvm, "{} offers no KVM for `{arch}`; enable it, or remove `type`", host.uri);

    let mut definition = Element::new("domain");
    let mut settings = vec![
        ("name", domain.name.as_deref().unwrap_or_default()),
        ("os/type", "hvm"),
        ("os/type/@arch", arch),
        ("os/boot[@dev=hd]/@dev", "hd"),
        ("os/boot[@dev=cdrom]/@dev", "cdrom"),
        ("vcpu", "1"),
        ("currentMemory", "1048576"),
        ("memory", "1048576"),
        ("clock/@offset", "utc"),
        ("devices/channel/@type", "unix"),
        ("devices/channel/target/@type", "virtio"),
        ("devices/channel/target/@name", GUEST_AGENT_CHANNEL),
        ("devices/memballoon/@model", "virtio"),
        ("devices/rng/@model", "virtio"),
        ("devices/rng/backend", "/dev/urandom"),
        ("devices/rng/backend/@model", "random"),
    ];
    if is_x86(arch) {
        // The boot loader of Debian's cloud images hangs without a display adapter.
        settings.extend([("os/type/@machine", "q35"), ("devices/video/model/@type", "vga")]);
        // Without ACPI, a guest detects neither PCIe devices nor shutdown requests.
        settings.extend([("features/acpi", ""), ("features/apic", "")]);
    } else if ["aarch64", "armv7l", "riscv64"].contains(&arch) {
        settings.push(("os/type/@machine", "virt"));
    }
    // On aarch64, only UEFI can boot from a disk.
    if arch == "aarch64" && domain.kernel.is_none() {
        settings.push(("os/@firmware", "efi"));
    }
    settings.extend(guest_os::list_default_settings(domain));
    for (xpath, value) in settings {
        definition.set_value(xpath, value);
    }
    definition.set_value("@type", kind);
    let mode = cpu::get_default_mode(&definition);
    Ok(definition.with_value("cpu/@mode", mode))
}

/// The PCI addresses of the devices of `definition`.
pub fn list_pci_addresses(definition: &Element) -> Vec<PciAddress> {
    let devices = definition.find_all("devices").into_iter().flat_map(Element::iter_children);
    devices.flat_map(|device| device.find_all("address[@type=pci]")).map(PciAddress::from_element).collect()
}

/// The number of unused PCIe root ports. `None` for a machine type that hot-plugs without them.
pub fn count_free_pcie_ports(definition: &Element) -> Option<usize> {
    if !["q35", "virt"].contains(&get_machine_family(definition).as_str()) {
        return None;
    }
    let used_buses: Vec<_> = list_pci_addresses(definition).iter().map(|address| address.0[1]).collect();
    let is_free = |port: &&Element| {
        port.get_attribute("index").and_then(|index| index.parse().ok()).is_none_or(|bus| !used_buses.contains(&bus))
    };
    Some(definition.find_all("devices/controller[@model=pcie-root-port]").into_iter().filter(is_free).count())
}

/// If too few PCIe root ports are free for the devices without an address, adds the missing and the spare ones.
pub fn add_pcie_ports(definition: &mut Element) {
    let Some(free_count) = count_free_pcie_ports(definition) else { return };
    let devices = definition.get_or_insert("devices");
    let needs_port = |device: &&Element| match device.name.as_str() {
        "disk" => device.get_value("target/@bus") == Some("virtio"),
        "controller" => matches!(device.get_attribute("type"), Some("scsi" | "usb" | "virtio-serial")),
        "hostdev" => matches!(device.get_attribute("type"), Some("pci" | "mdev")),
        name => ["interface", "filesystem", "memballoon", "rng"].contains(&name),
    };
    let mut required_ports = devices
        .iter_children()
        .filter(needs_port)
        .filter(|device| !device.has_path("address") && device.get_attribute("model") != Some("none"))
        .count();
    if !devices.has_path("controller[@model=pcie-root]") {
        devices.append_child(Element::new("controller").with_value("@type", "pci").with_value("@model", "pcie-root"));
        // libvirt adds a USB and a serial controller.
        required_ports += 2;
    }
    if required_ports > free_count {
        let port = Element::new("controller").with_value("@type", "pci").with_value("@model", "pcie-root-port");
        std::iter::repeat_n(port, required_ports - free_count + SPARE_PCIE_PORT_COUNT)
            .for_each(|port| devices.append_child(port));
    }
}

/// Removes the devices and PCI addresses of the previous machine family. libvirt adds those of the new one.
pub fn remove_chipset_devices(devices: &mut Element) {
    devices.remove_children(|device| match device.name.as_str() {
        "controller" => matches!(device.get_attribute("type"), Some("pci" | "ide" | "sata" | "fdc")),
        "watchdog" => device.get_attribute("model") == Some("itco"),
        _ => false,
    });
    for device in devices.iter_children_mut() {
        device.remove_children(|part| part.name == "address" && part.get_attribute("type") == Some("pci"));
    }
}

pub fn remove_default_inputs(domain: &mut Domain) {
    domain.r#type.take_if(|kind| *kind == DomainType::Kvm);
    domain.arch.take_if(|arch| arch == "x86_64");
    let alias = domain.machine.as_ref().map(|machine| MachineType(machine.get_alias().to_owned()));
    domain.machine = alias.filter(|alias| !["q35", "virt"].contains(&&**alias));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn machine_alias_covers_every_version() {
        let covers =
            |desired: &str, current: &str| MachineType(desired.into()).is_satisfied_by(&MachineType(current.into()));
        for (desired, current) in
            [("q35", "pc-q35-7.2"), ("pc", "pc-i440fx-rhel7.6.0"), ("q35", "pc-q35-noble"), ("virt", "virt-7.2")]
        {
            assert!(covers(desired, current), "{desired} {current}");
        }
        assert!(!covers("pc", "pc-q35-7.2"));
        assert!(!covers("pc-q35-7.1", "pc-q35-7.2"));
    }
}
