//! The input `migration`.

use std::net::Ipv6Addr;

use property_schema::PropertyType;
use url::Url;

use crate::libvirt::Host;
use crate::types::{DurationValue, Hostname, Size, define_validated_string};

/// How a change of `host` moves the guest. Changing these settings alone does nothing.
#[derive(Default, PropertyType)]
pub struct DomainMigration {
    /// Whether a running guest keeps running. If false it is shut down, copied through the machine that runs Pulumi, and
    /// started, which needs no route between the hosts.
    #[property(free, unset = "true")]
    pub live: Option<bool>,
    #[property(free, unset = "`tls`")]
    pub transport: Option<DomainMigrationTransport>,
    /// The destination's host name or IP address, as the source reaches it. With `tls`, its certificate must match.
    #[property(free, unset = "the IP address in `host`, or else the host name that the destination reports")]
    address: Option<MigrationAddress>,
    /// The limit for a live migration, as a size per second, such as `100MiB`. It applies to the memory and to each disk.
    #[property(free, unset = "no limit")]
    pub bandwidth: Option<Size>,
    /// The longest time for which QEMU may pause the guest to send its last memory pages.
    #[property(free, unset = "`300ms`")]
    pub max_downtime: Option<DurationValue>,
    /// The timeout of a live migration, or of a running disk's move. When it expires, the guest keeps running where it was.
    #[property(free, unset = "15 minutes without progress")]
    pub timeout: Option<DurationValue>,
}

/// How a live migration sends the guest's memory and disks from one host to the other.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum DomainMigrationTransport {
    /// Encrypted, with QEMU's TLS certificates on both hosts.
    Tls,
    /// Unencrypted and unauthenticated, for a trusted network.
    Tcp,
}

define_validated_string!(
    MigrationAddress,
    |address| Hostname::parse(address).is_ok() || address.parse::<Ipv6Addr>().is_ok(),
    "must be a host name or an IP address, without a scheme or a port"
);

impl DomainMigration {
    /// libvirt's migration URI, or `None` for the host name that `destination` reports.
    pub fn get_uri(&self, destination: &Host) -> Option<String> {
        let uri_host = Url::parse(&destination.uri).ok().and_then(|url| Some(url.host_str()?.replace(['[', ']'], "")));
        let uri_address = uri_host.filter(|name| name.parse::<std::net::IpAddr>().is_ok_and(|ip| !ip.is_loopback()));
        let address = self.address.as_ref().map(ToString::to_string).or(uri_address)?;
        Some(if address.contains(':') { format!("tcp://[{address}]") } else { format!("tcp://{address}") })
    }

    pub fn uses_tls(&self) -> bool {
        self.transport != Some(DomainMigrationTransport::Tcp)
    }
}
