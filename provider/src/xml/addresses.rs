//! Conversions between address types and their XML elements.

use std::net::IpAddr;

use ipnet::IpNet;

use super::Element;
use crate::types::{PciAddress, Subnet};

const PCI_ATTRIBUTES: [&str; 4] = ["domain", "bus", "slot", "function"];

impl PciAddress {
    /// Reads an `address` element. A missing or malformed attribute is 0.
    pub fn from_element(element: &Element) -> Self {
        let parse_attribute =
            |name| u32::from_str_radix(element.get_attribute(name)?.trim_start_matches("0x"), 16).ok();
        Self(PCI_ATTRIBUTES.map(|name| parse_attribute(name).unwrap_or_default()))
    }

    pub fn write_attributes(self, element: &mut Element) {
        PCI_ATTRIBUTES.iter().zip(self.0).for_each(|(name, part)| element.set_attribute(name, &format!("{part:#x}")));
    }
}

impl Subnet {
    /// Reads the subnet of an `ip` or a `route` element.
    pub fn from_element(element: &Element) -> Option<Self> {
        let address: IpAddr = element.get_attribute("address")?.parse().ok()?;
        let net = match (element.get_attribute("prefix"), element.get_attribute("netmask"), address) {
            (Some(prefix), ..) => IpNet::new(address, prefix.parse().ok()?),
            (_, Some(mask), _) => IpNet::with_netmask(address, mask.parse().ok()?),
            _ if address.is_unspecified() => IpNet::new(address, 0),
            (.., IpAddr::V6(_)) => IpNet::new(address, 64),
            // The classful prefix length.
            (.., IpAddr::V4(v4)) => IpNet::new(address, 8 * (v4.octets()[0].leading_ones().min(2) as u8 + 1)),
        };
        net.ok().map(Self)
    }
}
