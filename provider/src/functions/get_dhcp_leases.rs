use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use property_schema::PropertyType;

use super::Function;
use crate::libvirt::{Host, NetworkHandle, ObjectHandle};
use crate::types::{HostUri, Mac, ObjectId};

/// Lists the DHCP leases of a network.
#[derive(PropertyType)]
pub struct GetDhcpLeases {
    /// The hypervisor to query: a libvirt URI, or `[user@]name[:port]` for SSH.
    #[property(argument, unset = "the provider's `uri`")]
    host: Option<HostUri>,
    /// The id of the network.
    #[property(argument, one_of = "network")]
    network_id: Option<ObjectId>,
    /// The name of the network.
    #[property(argument, one_of = "network")]
    network_name: Option<ObjectId>,
    /// The MAC address whose leases to list.
    #[property(argument, unset = "all")]
    mac: Option<Mac>,
}

#[derive(PropertyType)]
pub struct DhcpLeases {
    /// The unexpired leases, sorted by IP address.
    #[property(output)]
    leases: Vec<DhcpLease>,
}

/// A DHCP lease.
#[derive(PropertyType)]
pub struct DhcpLease {
    /// The leased IP address.
    #[property(output)]
    ip: String,
    /// The guest's MAC address. A DHCPv6 lease may have none.
    #[property(output)]
    mac: Option<Mac>,
    /// The guest's hostname, if it has one.
    #[property(output)]
    hostname: Option<String>,
    /// The expiry time, as in `2030-01-31T12:00:00Z`. Absent if the lease never expires.
    #[property(output)]
    expires: Option<String>,
}

impl Function for GetDhcpLeases {
    type Output = DhcpLeases;

    fn query_host(&self, host: &Host) -> Result<DhcpLeases> {
        let id = self.network_id.as_ref().or(self.network_name.as_ref()).context("set `networkId` or `networkName`")?;
        let network = NetworkHandle::resolve_reference(host, id)?;
        let mut leases = if network.is_running()? { network.list_leases(self.mac)? } else { Vec::new() };
        leases.sort_by_key(|lease| lease.ip);
        let leases = leases.into_iter().map(|lease| {
            let expiry = u64::try_from(lease.expiry_time).ok().filter(|seconds| *seconds > 0).map(Duration::from_secs);
            let expires = expiry.map(|expiry| humantime::format_rfc3339_seconds(UNIX_EPOCH + expiry).to_string());
            DhcpLease { ip: lease.ip.to_string(), mac: lease.mac, hostname: lease.hostname, expires }
        });
        Ok(DhcpLeases { leases: leases.collect() })
    }
}
