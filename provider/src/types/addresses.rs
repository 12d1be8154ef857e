//! Network addresses.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use property_schema::Scalar;
use uuid::Uuid;

/// A PCI device of the hypervisor: its domain, bus, slot and function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciAddress(pub [u32; 4]);

impl Scalar for PciAddress {
    fn parse(text: &str) -> Result<Self, String> {
        let parts: Option<Vec<_>> =
            text.trim().split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok()).collect();
        match parts.as_deref() {
            Some(&[domain, bus @ ..=0xff, slot @ ..=0x1f, function @ ..=7]) => Ok(Self([domain, bus, slot, function])),
            Some(&[bus @ ..=0xff, slot @ ..=0x1f, function @ ..=7]) => Ok(Self([0, bus, slot, function])),
            _ => Err("must be a PCI address as `lspci -D` prints it, such as `0000:03:10.0`".into()),
        }
    }
}

impl Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [domain, bus, slot, function] = self.0;
        write!(f, "{domain:04x}:{bus:02x}:{slot:02x}.{function:x}")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mac([u8; 6]);

impl Mac {
    /// A random address with QEMU's OUI, `52:54:00`.
    pub fn generate_random() -> Self {
        let [a, b, c, ..] = Uuid::new_v4().into_bytes();
        Self([0x52, 0x54, 0x00, a, b, c])
    }

    pub fn has_qemu_oui(self) -> bool {
        self.0.starts_with(&[0x52, 0x54, 0x00])
    }
}

impl Scalar for Mac {
    fn parse(text: &str) -> Result<Self, String> {
        let mut bytes = [0; 6];
        let pairs: Vec<_> = text.trim().split([':', '-']).collect();
        if pairs.len() != bytes.len() || hex::decode_to_slice(pairs.concat(), &mut bytes).is_err() {
            return Err("must be a MAC address such as `52:54:00:12:34:56`".into());
        }
        match bytes[0] {
            first if first & 1 == 1 => {
                Err("is a multicast address; make its first byte even, as in `52:54:00:…`".into())
            }
            _ => Ok(Self(bytes)),
        }
    }
}

impl Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

/// A subnet and the hypervisor's address in it, which defaults to the first host address: `10.17.0.0/24` equals
/// `10.17.0.1/24`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet(pub IpNet);

impl Subnet {
    pub fn contains_address(&self, address: IpAddr) -> bool {
        self.0.contains(&address)
    }

    pub fn is_ipv4(&self) -> bool {
        self.0.addr().is_ipv4()
    }

    pub fn overlaps_subnet(&self, other: &Self) -> bool {
        self.contains_address(other.0.network()) || other.contains_address(self.0.network())
    }

    /// The network address plus `offset`, or `None` if that is outside the subnet.
    pub fn get_address_at(&self, offset: u128) -> Option<IpAddr> {
        let address = match self.0.network() {
            IpAddr::V4(base) => Ipv4Addr::from_bits(base.to_bits().checked_add(offset.try_into().ok()?)?).into(),
            IpAddr::V6(base) => Ipv6Addr::from_bits(base.to_bits().checked_add(offset)?).into(),
        };
        self.contains_address(address).then_some(address)
    }

    /// The offset of `address` from the network address.
    pub fn get_offset(&self, address: IpAddr) -> u128 {
        let to_bits = |address| match address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        to_bits(address) & to_bits(self.0.hostmask())
    }
}

impl Scalar for Subnet {
    fn parse(text: &str) -> Result<Self, String> {
        let net: IpNet =
            text.trim().parse().map_err(|_| "must be a subnet such as `10.17.0.0/24` or `fd00:17::/64`")?;
        let first = Self(net).get_address_at(1).filter(|_| net.addr() == net.network());
        Ok(Self(IpNet::new_assert(first.unwrap_or(net.addr()), net.prefix_len())))
    }
}

impl Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.get_address_at(1) == Some(self.0.addr()) {
            true => self.0.trunc().fmt(f),
            false => self.0.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_address_defaults_to_first_address() {
        let get_host_address = |text| Subnet::parse(text).unwrap().0.addr().to_string();
        assert_eq!(get_host_address("10.17.0.0/24"), "10.17.0.1");
        assert_eq!(get_host_address("10.17.0.254/24"), "10.17.0.254");
        assert_eq!(get_host_address("FD00:17:0::/64"), "fd00:17::1");
        assert_eq!(Subnet::parse("10.17.0.1/24").unwrap().to_string(), "10.17.0.0/24");
    }

    #[test]
    fn mac_is_normalized_and_must_be_unicast() {
        assert_eq!(Mac::parse("52-54-00-AB-CD-EF").unwrap().to_string(), "52:54:00:ab:cd:ef");
        for invalid in ["52:54:00:ab:cd", "01:54:00:ab:cd:ef", "52:54:00:ab:cd:eg"] {
            assert!(Mac::parse(invalid).is_err(), "{invalid}");
        }
    }
}
