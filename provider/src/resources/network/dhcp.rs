//! A network's DHCP service.

use std::fmt::{self, Display};
use std::net::IpAddr;

use property_schema::{PropertyType, Scalar, ValidationErrors};
use pulumi_provider::Path;

use super::Network;
use crate::types::{BootFile, DurationValue, Hostname, Mac, Subnet, TftpRoot};

/// libvirt rejects a range with more addresses.
const MAX_RANGE_SIZE: u128 = 65535;

/// The DHCP server. It can serve one subnet per address family.
#[derive(Default, PropertyType)]
pub struct NetworkDhcp {
    /// Whether DHCP is enabled. Disabling it removes all ranges and reservations.
    #[property(live, xml = "@enabled", default = "true")]
    pub enabled: Option<bool>,
    /// The dynamic address ranges. With an empty list, only guests with a reservation get an address.
    #[property(live, xml = "range", unset = "each subnet's addresses except the hypervisor's own, up to 65535")]
    pub ranges: Option<Vec<NetworkDhcpRange>>,
    /// Static reservations. Reservations that other programs or tools added to the network are preserved.
    #[property(live, shared, xml = "host")]
    pub hosts: Option<Vec<NetworkDhcpHost>>,
    /// The lease duration: at least `2m`, or `0s` for leases that never expire.
    #[property(live, xml = "@leaseTime", unset = "an hour")]
    lease_time: Option<LeaseTime>,
    /// The file name or URL for network (PXE) boot.
    #[property(restart, anchor, xml = "bootp/@file")]
    boot_file: Option<BootFile>,
    /// A directory of the hypervisor to serve over TFTP, such as the one with `bootFile`.
    #[property(restart, anchor, xml = "tftp/@root")]
    tftp_root: Option<TftpRoot>,
}

/// A range of dynamic DHCP addresses.
#[derive(Clone, Copy, Debug, PartialEq, PropertyType)]
pub struct NetworkDhcpRange {
    /// The first address.
    #[property(live, key, xml = "@start")]
    pub start: IpAddr,
    /// The last address.
    #[property(live, key, xml = "@end")]
    pub end: IpAddr,
}

/// A static DHCP reservation.
#[derive(PropertyType)]
pub struct NetworkDhcpHost {
    /// The guest's MAC address. DHCPv6 does not use it, and requires `hostname`.
    #[property(live, key, xml = "@mac")]
    pub mac: Option<Mac>,
    /// The address.
    #[property(live, key, xml = "@ip")]
    pub ip: IpAddr,
    /// The hostname assigned to the guest. Without `mac`, it identifies the guest.
    #[property(live, xml = "@name")]
    pub hostname: Option<Hostname>,
}

pub struct LeaseTime(DurationValue);

impl Scalar for LeaseTime {
    fn parse(text: &str) -> Result<Self, String> {
        match DurationValue::parse(text)? {
            duration if duration.0.subsec_nanos() == 0 && !(1..120).contains(&duration.0.as_secs()) => {
                Ok(Self(duration))
            }
            _ => Err("must be whole seconds and at least `2m`, or `0s` for leases that never expire".into()),
        }
    }
}

impl Display for LeaseTime {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl NetworkDhcpRange {
    /// The default range: the larger part of `subnet` above or below the hypervisor's address.
    pub fn from_subnet(subnet: Subnet) -> Option<Self> {
        let host_offset = subnet.get_offset(subnet.0.addr());
        let last = subnet.get_offset(subnet.0.broadcast()).checked_sub(subnet.0.addr().is_ipv4().into())?;
        let (start, end) = match last.saturating_sub(host_offset) >= host_offset.saturating_sub(1).min(MAX_RANGE_SIZE) {
            true => (host_offset.checked_add(1)?, last),
            false => (1, host_offset - 1),
        };
        // For IPv6, libvirt also requires `start` and `end` to differ only in their last two bytes.
        let end = end.min(start | MAX_RANGE_SIZE);
        Some(Self { start: subnet.get_address_at(start)?, end: subnet.get_address_at(end)? }).filter(|_| start <= end)
    }

    fn find_error(&self, subnet: &Subnet) -> Option<String> {
        let is_usable = |ip: IpAddr| ip.is_ipv6() || ![subnet.0.network(), subnet.0.broadcast()].contains(&ip);
        if !subnet.contains_address(self.end) || !is_usable(self.start) || !is_usable(self.end) {
            Some(format!("must lie between the first and the last address of {subnet}"))
        } else if self.start > self.end {
            Some("ends before it starts; swap `start` and `end`".into())
        } else if subnet.get_offset(self.end) - subnet.get_offset(self.start) > MAX_RANGE_SIZE {
            Some(format!("has more than {MAX_RANGE_SIZE} addresses; make it smaller"))
        } else {
            None
        }
    }
}

impl NetworkDhcpHost {
    pub fn is_valid_in(&self, subnets: &[Subnet]) -> bool {
        self.find_error().is_none()
            && subnets.iter().any(|subnet| subnet.contains_address(self.ip) && subnet.0.addr() != self.ip)
    }

    /// The key of an invalid field and the reason, regardless of the network.
    pub fn find_error(&self) -> Option<(&'static str, &'static str)> {
        match (self.ip, &self.mac, &self.hostname) {
            (IpAddr::V6(_), Some(_), _) => {
                Some((Self::KEYS.mac, "cannot identify a guest to DHCPv6; use `hostname` alone"))
            }
            (IpAddr::V6(_), _, None) => Some((Self::KEYS.hostname, "is required for an IPv6 address")),
            (_, None, None) => Some((Self::KEYS.mac, "is required, unless `hostname` identifies the guest")),
            (_, _, Some(name)) if !name.starts_with(|c: char| c.is_ascii_alphabetic()) => {
                Some((Self::KEYS.hostname, "must start with a letter, or dnsmasq does not parse it as a hostname"))
            }
            _ => None,
        }
    }
}

impl NetworkDhcp {
    /// `subnets` is `None` while they are unknown. `is_unknown` returns whether the value at a path is unknown.
    pub fn validate_inputs(
        &self,
        subnets: Option<&[Subnet]>,
        is_unknown: impl Fn(Path) -> bool,
        errors: &mut ValidationErrors,
    ) {
        let (ranges, hosts) = (self.ranges.as_deref().unwrap_or_default(), self.hosts.as_deref().unwrap_or_default());
        let dhcp_path = Path::from(Network::KEYS.dhcp);
        let [enabled_path, ranges_path, hosts_path] =
            [Self::KEYS.enabled, Self::KEYS.ranges, Self::KEYS.hosts].map(|key| dhcp_path.with_field(key));
        let has_no_ranges = self.ranges.as_ref().is_some_and(Vec::is_empty);
        if self.enabled == Some(false) {
            if !ranges.is_empty() || !hosts.is_empty() || self.lease_time.is_some() || self.boot_file.is_some() {
                errors.add_error(enabled_path, "is false, so the rest of `dhcp` would do nothing; remove either");
            }
            return;
        }
        if has_no_ranges && self.enabled.is_some() && hosts.is_empty() && !is_unknown(hosts_path.clone()) {
            errors.add_error(
                enabled_path.clone(),
                "cannot be true without `ranges` or `hosts`: DHCP starts with the first entry. Remove it",
            );
        }
        if has_no_ranges && self.lease_time.is_some() {
            errors.add_error(
                dhcp_path.with_field(Self::KEYS.lease_time),
                "belongs to the `ranges`, which are empty; add one, or remove it",
            );
        }
        for (index, host) in hosts.iter().enumerate() {
            let path = hosts_path.with_index(index);
            let is_known = !is_unknown(path.with_field(NetworkDhcpHost::KEYS.mac))
                && !is_unknown(path.with_field(NetworkDhcpHost::KEYS.hostname));
            if let Some((field, reason)) = host.find_error().filter(|_| is_known) {
                errors.add_error(path.with_field(field), reason);
            }
        }
        errors.reject_duplicates(hosts_path.clone(), hosts, |host| Some(host.ip), "`ip`; each must be unique");
        errors.reject_duplicates(hosts_path.clone(), hosts, |host| host.mac, "`mac`; a guest has one address");
        let get_hostname_key = |host: &NetworkDhcpHost| Some((host.hostname.clone()?, host.ip.is_ipv4()));
        errors.reject_duplicates(hosts_path.clone(), hosts, get_hostname_key, "`hostname`; each must be unique");
        errors.reject_duplicates(ranges_path.clone(), ranges, |range| Some(range.start), "`start`; remove one");

        let Some(subnets) = subnets else { return };
        if subnets.is_empty() && self.enabled == Some(true) {
            errors.add_error(enabled_path.clone(), "needs a subnet; set `addresses`");
        }
        if (self.boot_file.is_some() || self.tftp_root.is_some()) && !subnets.iter().any(Subnet::is_ipv4) {
            errors.add_error(
                Network::KEYS.addresses,
                "needs an IPv4 subnet for `dhcp.bootFile` and `dhcp.tftpRoot`; add one",
            );
        }
        let mut served: Vec<Subnet> = Vec::new();
        if self.ranges.is_none() && !is_unknown(ranges_path.clone()) && !is_unknown(enabled_path) {
            served.extend(subnets);
        }
        let starts =
            ranges.iter().enumerate().map(|(index, range)| (ranges_path.with_index(index), range.start, Some(range)));
        let ips = hosts
            .iter()
            .enumerate()
            .map(|(index, host)| (hosts_path.with_index(index).with_field(NetworkDhcpHost::KEYS.ip), host.ip, None));
        for (path, ip, range) in starts.chain(ips) {
            let Some(subnet) = subnets.iter().find(|subnet| subnet.contains_address(ip)) else {
                errors.add_error(path, "lies in none of the network's `addresses`; change either");
                continue;
            };
            served.push(*subnet);
            let is_host_address = range.is_none() && ip == subnet.0.addr();
            let host_address_error =
                is_host_address.then(|| "is the hypervisor's own address in the network; choose another".to_owned());
            if let Some(reason) = range.and_then(|range| range.find_error(subnet)).or(host_address_error) {
                errors.add_error(path, reason);
            }
        }
        if served.iter().any(|a| served.iter().any(|b| a != b && a.is_ipv4() == b.is_ipv4())) {
            let reason = "has two subnets of one family, and libvirt serves DHCP in only one. Keep `dhcp.ranges` and \
                `dhcp.hosts` within one of them, or set `dhcp.enabled` to false";
            errors.add_error(Network::KEYS.addresses, reason);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_range_excludes_host_address_and_respects_size_limit() {
        let format_default_range = |subnet| {
            NetworkDhcpRange::from_subnet(Subnet::parse(subnet).unwrap())
                .map(|range| format!("{} {}", range.start, range.end))
        };
        assert_eq!(format_default_range("10.1.0.0/24").unwrap(), "10.1.0.2 10.1.0.254");
        assert_eq!(format_default_range("10.1.0.254/24").unwrap(), "10.1.0.1 10.1.0.253");
        assert_eq!(format_default_range("10.0.0.0/8").unwrap(), "10.0.0.2 10.0.255.255");
        assert_eq!(format_default_range("10.1.0.0/30").unwrap(), "10.1.0.2 10.1.0.2");
        assert_eq!(format_default_range("fd00::/64").unwrap(), "fd00::2 fd00::ffff");
        assert_eq!(format_default_range("10.1.0.0/31"), None);
        assert_eq!(format_default_range("10.1.0.7/32"), None);
    }
}
