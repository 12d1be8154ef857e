//! Host device passthrough: PCI, USB and mediated devices.

use property_schema::{PartialInputs, PropertyType, Scalar, ValidationErrors};
use pulumi_provider::Path;
use uuid::Uuid;

use super::Domain;
use crate::types::{PciAddress, define_string_newtype};
use crate::xml::Element;

/// The values of `<hostdev type>`. The view has an attribute of the same name for each.
const DEVICE_TYPES: [&str; 3] = ["pci", "usb", "mdev"];

/// A passthrough host device. The hypervisor cannot use it while the domain runs.
#[derive(PropertyType)]
pub struct DomainHostDevice {
    /// A PCI device, by its address on the hypervisor, such as `0000:03:00.0`.
    #[property(restart, key, one_of = "source", xml = "@pci", resets = "source")]
    pci: Option<PciAddress>,
    /// A USB device, by its vendor and product ids as `lsusb` prints them, such as `046d:c52b`.
    #[property(restart, key, one_of = "source", xml = "@usb", resets = "source")]
    usb: Option<UsbId>,
    /// A mediated device, such as a virtual GPU, by its UUID.
    #[property(restart, key, one_of = "source", xml = "@mdev", resets = "source")]
    mdev: Option<Uuid>,
    /// Whether the guest's firmware sees the option ROM of a PCI device.
    #[property(restart, xml = "rom/@bar=on|off", implied = "true")]
    rom: Option<bool>,
    /// The device's PCI address in the guest.
    #[property(
        restart,
        keep,
        generated,
        xml = "@guestAddress",
        resets = "address",
        unset = "a free address, chosen once"
    )]
    guest_address: Option<PciAddress>,
}

define_string_newtype!(UsbId);

impl Scalar for UsbId {
    fn parse(text: &str) -> Result<Self, String> {
        let parse_hex = |part: &str| u16::from_str_radix(part.trim_start_matches("0x"), 16).ok();
        let parts = text.trim().split_once(':').and_then(|(vendor, product)| parse_hex(vendor).zip(parse_hex(product)));
        let (vendor, product) =
            parts.ok_or("must be a vendor and a product as `lsusb` prints them, such as `046d:c52b`")?;
        Ok(Self(format!("{vendor:04x}:{product:04x}")))
    }
}

impl DomainHostDevice {
    fn get_source(&self) -> Option<String> {
        let texts = [
            self.pci.map(|address| address.to_string()),
            self.usb.as_ref().map(UsbId::to_string),
            self.mdev.map(String::from),
        ];
        texts.into_iter().flatten().next()
    }
}

pub fn validate_inputs(domain: &PartialInputs<Domain>, errors: &mut ValidationErrors) {
    let devices = domain.host_devices.as_deref().unwrap_or_default();
    errors.reject_duplicates(Domain::KEYS.host_devices, devices, DomainHostDevice::get_source, "device; remove one");
    for (index, device) in devices.iter().enumerate() {
        let path = Path::from(Domain::KEYS.host_devices).with_index(index);
        let source_keys = [DomainHostDevice::KEYS.pci, DomainHostDevice::KEYS.usb, DomainHostDevice::KEYS.mdev];
        if device.get_source().is_none() && !source_keys.iter().any(|key| domain.is_unresolved(path.with_field(key))) {
            errors.add_error(path.clone(), "names no device; set `pci`, `usb` or `mdev`");
        }
        if device.rom.is_some() && (device.usb.is_some() || device.mdev.is_some()) {
            errors.add_error(path.with_field(DomainHostDevice::KEYS.rom), "is only for a `pci` device; remove it");
        }
        if device.guest_address.is_some() && device.usb.is_some() {
            errors.add_error(
                path.with_field(DomainHostDevice::KEYS.guest_address),
                "is not for a `usb` device; remove it",
            );
        }
    }
}

pub fn normalize_xml(view: &mut Element) {
    for device in view.find_all_mut("devices/hostdev") {
        let usb = device.get_value("source/vendor/@id").zip(device.get_value("source/product/@id"));
        let format_pci_address = |xpath| {
            device.find_all(xpath).first().copied().map(PciAddress::from_element).map(|address| address.to_string())
        };
        let kind = device.get_attribute("type").unwrap_or_default().to_owned();
        let source = match kind.as_str() {
            "pci" => format_pci_address("source/address"),
            "usb" => usb.map(|(vendor, product)| format!("{vendor}:{product}")),
            "mdev" => device.get_value("source/address/@uuid").map(str::to_owned),
            _ => None,
        };
        let attributes = [(kind.as_str(), source), ("guestAddress", format_pci_address("address[@type=pci]"))];
        attributes.iter().for_each(|(name, value)| value.iter().for_each(|value| device.set_attribute(name, value)));
    }
}

pub fn denormalize_xml(view: &mut Element) {
    for device in view.find_all_mut("devices/hostdev") {
        let old_kind = device.get_attribute("type").map(str::to_owned);
        let sources: Vec<_> =
            DEVICE_TYPES.iter().filter_map(|kind| Some((*kind, device.remove_attribute(kind)?))).collect();
        // After a change of type, the attribute of the previous type is still present.
        let selected = sources.into_iter().max_by_key(|(kind, _)| old_kind.as_deref() != Some(kind));
        let mut guest_address = device.remove_attribute("guestAddress");
        if let Some((kind, source)) = selected.filter(|_| !device.has_path("source")) {
            if old_kind.is_some_and(|old| old != kind) {
                guest_address.take_if(|_| device.has_path("address"));
                ["address", "driver", "@model", "@managed", "@display"]
                    .into_iter()
                    .for_each(|xpath| device.remove_path(xpath));
            }
            device.set_value("@mode", "subsystem");
            device.set_value("@type", kind);
            match (kind, PciAddress::parse(&source), source.split_once(':')) {
                ("pci", Ok(address), _) => {
                    device.set_value("@managed", "yes");
                    address.write_attributes(device.get_or_insert("source/address"));
                }
                ("usb", _, Some((vendor, product))) => {
                    device.set_value("source/vendor/@id", format!("0x{vendor}"));
                    device.set_value("source/product/@id", format!("0x{product}"));
                }
                _ => {
                    device.set_value("@model", "vfio-pci");
                    device.set_value("source/address/@uuid", &source);
                }
            }
        }
        if let Some(Ok(address)) =
            guest_address.filter(|_| !device.has_path("address")).as_deref().map(PciAddress::parse)
        {
            address.write_attributes(device.get_or_insert("address[@type=pci]"));
        }
    }
}

/// Leaves `hostDevices` unmanaged if the inputs cannot represent one of its devices.
pub fn remove_default_inputs(domain: &mut Domain) {
    domain.host_devices.take_if(|devices| devices.iter().any(|device| device.get_source().is_none()));
}
