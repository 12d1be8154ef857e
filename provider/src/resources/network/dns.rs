//! A network's DNS service.

use std::net::IpAddr;

use property_schema::{Int, PropertyType, ValidationErrors};
use pulumi_provider::Path;

use super::Network;
use crate::types::{Hostname, TxtValue, define_validated_string};

/// The DNS server. The hypervisor resolves the network's own names, and forwards other queries. Records that other
/// programs or tools added to the network are preserved.
#[derive(PropertyType)]
pub struct NetworkDns {
    /// Whether the hypervisor answers queries.
    #[property(restart, xml = "@enable", implied = "true")]
    pub enabled: Option<bool>,
    /// Whether queries for names in the network's `domain` are never forwarded.
    #[property(restart, xml = "@localOnly", implied = "false")]
    pub local_only: Option<bool>,
    /// The upstream DNS servers.
    #[property(restart, xml = "forwarder", unset = "the hypervisor's own resolvers")]
    forwarders: Option<Vec<NetworkDnsForwarder>>,
    /// Host (A and AAAA) records.
    #[property(live, shared, xml = "host")]
    hosts: Option<Vec<NetworkDnsHost>>,
    /// SRV records.
    #[property(live, shared, xml = "srv")]
    srvs: Option<Vec<NetworkDnsSrv>>,
    /// TXT records.
    #[property(live, shared, xml = "txt")]
    txts: Option<Vec<NetworkDnsTxt>>,
}

/// An upstream DNS server.
#[derive(PropertyType)]
pub struct NetworkDnsForwarder {
    /// The domain whose queries are forwarded to this server. Without `address`, they are not forwarded.
    #[property(restart, key, xml = "@domain", unset = "all domains")]
    domain: Option<Hostname>,
    /// The server's address.
    #[property(restart, key, xml = "@addr")]
    address: Option<IpAddr>,
}

/// The hostnames of one IP address.
#[derive(PropertyType)]
pub struct NetworkDnsHost {
    /// The address.
    #[property(live, key, xml = "@ip")]
    ip: IpAddr,
    /// The hostnames.
    #[property(live, xml = "hostname")]
    hostnames: Vec<Hostname>,
}

/// An SRV record.
#[derive(PropertyType)]
pub struct NetworkDnsSrv {
    /// The service, such as `ldap`, without an underscore.
    #[property(live, key, xml = "@service")]
    service: ServiceName,
    #[property(live, part_of_key, xml = "@protocol")]
    protocol: NetworkDnsProtocol,
    /// The domain that has the service.
    #[property(live, part_of_key, xml = "@domain", unset = "the network's `domain`")]
    domain: Option<Hostname>,
    /// The hostname of the server that provides the service.
    #[property(live, part_of_key, xml = "@target", unset = "none, which marks the service as unavailable")]
    target: Option<Hostname>,
    /// The port on `target`.
    #[property(live, xml = "@port", unset = "1")]
    port: Option<Int<1, 65535>>,
    /// Targets with lower numbers are tried first.
    #[property(live, xml = "@priority", implied = "0")]
    priority: Option<Int<0, 65535>>,
    /// The relative weight among targets of equal priority.
    #[property(live, xml = "@weight", implied = "0")]
    weight: Option<Int<0, 65535>>,
}

/// The protocol of a service.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum NetworkDnsProtocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
}

/// A TXT record.
#[derive(PropertyType)]
pub struct NetworkDnsTxt {
    /// The record name. libvirt allows one TXT record per name.
    #[property(live, key, xml = "@name")]
    name: Hostname,
    /// The text, of at most 700 bytes. Commas and quotes are literal.
    #[property(live, xml = "@value")]
    value: TxtValue,
}

define_validated_string!(
    ServiceName,
    |name| name.len() <= 62
        && !name.starts_with('_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)),
    "must be the name of a service, such as `ldap`, without the underscore in front"
);

pub const HOSTNAME_REQUIRED: &str = "is empty; give the address a name";
pub const TARGET_REQUIRED: &str = "is required with `port`, `priority` or `weight`; set it";

impl NetworkDns {
    pub fn validate_inputs(&self, is_unknown: impl Fn(Path) -> bool, errors: &mut ValidationErrors) {
        fn as_slice<T>(list: &Option<Vec<T>>) -> &[T] {
            list.as_deref().unwrap_or_default()
        }
        let (forwarders, hosts, srvs, txts) =
            (as_slice(&self.forwarders), as_slice(&self.hosts), as_slice(&self.srvs), as_slice(&self.txts));
        let dns_path = Path::from(Network::KEYS.dns);
        let is_used = forwarders.len() + hosts.len() + srvs.len() + txts.len() > 0 || self.local_only == Some(true);
        if self.enabled == Some(false) && is_used {
            errors.add_error(
                dns_path.with_field(Self::KEYS.enabled),
                "is false, so the rest of `dns` would do nothing; remove either",
            );
        }
        for (index, forwarder) in forwarders.iter().enumerate() {
            let path = dns_path.with_field(Self::KEYS.forwarders).with_index(index);
            let has_unknown_field = is_unknown(path.with_field(NetworkDnsForwarder::KEYS.address))
                || is_unknown(path.with_field(NetworkDnsForwarder::KEYS.domain));
            if forwarder.address.is_none() && forwarder.domain.is_none() && !has_unknown_field {
                errors.add_error(path, "is empty; set `address`, `domain` or both");
            }
        }
        for (index, _) in hosts.iter().enumerate().filter(|(_, host)| host.hostnames.is_empty()) {
            errors.add_error(
                dns_path.with_field(Self::KEYS.hosts).with_index(index).with_field(NetworkDnsHost::KEYS.hostnames),
                HOSTNAME_REQUIRED,
            );
        }
        for (index, srv) in srvs.iter().enumerate() {
            let path = dns_path.with_field(Self::KEYS.srvs).with_index(index).with_field(NetworkDnsSrv::KEYS.target);
            let has_details = srv.port.is_some() || srv.priority.is_some() || srv.weight.is_some();
            if srv.target.is_none() && has_details && !is_unknown(path.clone()) {
                errors.add_error(path, TARGET_REQUIRED);
            }
        }
        errors.reject_duplicates(
            dns_path.with_field(Self::KEYS.hosts),
            hosts,
            |host| Some(host.ip),
            "`ip`; put all its names into one",
        );
        errors.reject_duplicates(
            dns_path.with_field(Self::KEYS.txts),
            txts,
            |txt| Some(&txt.name),
            "`name`; libvirt keeps one text for each",
        );
        let key =
            |srv: &NetworkDnsSrv| Some((srv.service.clone(), srv.protocol, srv.domain.clone(), srv.target.clone()?));
        errors.reject_duplicates(dns_path.with_field(Self::KEYS.srvs), srvs, key, "service and `target`; remove one");
    }
}
