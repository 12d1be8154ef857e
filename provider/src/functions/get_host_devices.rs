use anyhow::Result;
use property_schema::{Int, PropertyType};

use super::Function;
use crate::libvirt::Host;
use crate::types::{HostUri, PciAddress};
use crate::xml::Element;

/// Lists a hypervisor's devices, with the addresses that `hostDevices`, `macvtap` and `forwardDevices` accept.
#[derive(PropertyType)]
pub struct GetHostDevices {
    /// The hypervisor to query: a libvirt URI, or `[user@]name[:port]` for SSH.
    #[property(argument, unset = "the provider's `uri`")]
    host: Option<HostUri>,
    #[property(argument, unset = "all of them")]
    kind: Option<HostDeviceKind>,
}

/// A kind of device.
#[derive(Clone, Copy, Default, PartialEq, PropertyType)]
pub enum HostDeviceKind {
    /// A PCI function, identified by its address.
    #[default]
    Pci,
    /// A USB device, identified by its vendor and product ids.
    Usb,
    /// A mediated device, identified by its UUID.
    Mdev,
    /// A network interface, identified by its name.
    Net,
}

#[derive(PropertyType)]
pub struct HostDevices {
    /// The devices, sorted by libvirt's name.
    #[property(output)]
    devices: Vec<HostDevice>,
}

/// A device of a hypervisor.
#[derive(PropertyType)]
pub struct HostDevice {
    /// libvirt's node device name.
    #[property(output)]
    name: String,
    #[property(output)]
    kind: HostDeviceKind,
    /// The device's identifier, such as `0000:03:00.0`, `046d:c52b` or `eth0`.
    #[property(output)]
    address: String,
    /// The vendor name.
    #[property(output)]
    vendor: Option<String>,
    /// The product name.
    #[property(output)]
    product: Option<String>,
    /// The host driver that is bound to the device.
    #[property(output)]
    driver: Option<String>,
    /// The IOMMU group. Devices in one group can be passed through only together.
    #[property(output)]
    iommu_group: Option<Int<0, 1_000_000>>,
}

fn parse_host_device(device: &Element) -> Option<HostDevice> {
    let capability = *device.find_all("capability").first()?;
    let get_hex_id = |xpath| capability.get_value(xpath).map(|id| id.trim_start_matches("0x"));
    let (kind, address) = match capability.get_attribute("type")? {
        "pci" => {
            let parts = ["domain", "bus", "slot", "function"].map(|part| capability.get_value(part)?.parse().ok());
            (HostDeviceKind::Pci, PciAddress([parts[0]?, parts[1]?, parts[2]?, parts[3]?]).to_string())
        }
        "usb_device" => (HostDeviceKind::Usb, format!("{}:{}", get_hex_id("vendor/@id")?, get_hex_id("product/@id")?)),
        "mdev" => (HostDeviceKind::Mdev, capability.get_value("uuid")?.to_owned()),
        "net" => (HostDeviceKind::Net, capability.get_value("interface")?.to_owned()),
        _ => return None,
    };
    let get_text =
        |element: &Element, xpath| element.get_value(xpath).filter(|text| !text.is_empty()).map(str::to_owned);
    Some(HostDevice {
        name: get_text(device, "name")?,
        kind,
        address,
        vendor: get_text(capability, "vendor"),
        product: get_text(capability, "product"),
        driver: get_text(device, "driver/name"),
        iommu_group: capability.get_value("iommuGroup/@number").and_then(|number| number.parse().ok()).map(Int),
    })
}

impl Function for GetHostDevices {
    type Output = HostDevices;

    fn query_host(&self, host: &Host) -> Result<HostDevices> {
        let mut devices: Vec<_> = host.list_node_devices()?.iter().filter_map(parse_host_device).collect();
        devices.retain(|device| self.kind.is_none_or(|kind| kind == device.kind));
        devices.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(HostDevices { devices })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_address_has_input_syntax() {
        let get_address = |kind: &str, capability: &str| {
            let xml = format!("<device><name>n</name><capability type='{kind}'>{capability}</capability></device>");
            parse_host_device(&Element::parse(&xml).unwrap()).map(|device| device.address)
        };
        let pci = "<domain>0</domain><bus>175</bus><slot>16</slot><function>1</function>";
        assert_eq!(get_address("pci", pci).unwrap(), "0000:af:10.1");
        assert_eq!(get_address("usb_device", "<product id='0xc52b'/><vendor id='0x046d'/>").unwrap(), "046d:c52b");
        assert_eq!(get_address("scsi_host", ""), None);
    }
}
