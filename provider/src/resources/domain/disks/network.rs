//! Network disks, to which QEMU connects directly.

use anyhow::Result;
use property_schema::{PropertyType, ValidationErrors};
use pulumi_provider::Path;

use crate::libvirt::Host;
use crate::storage::settings;
use crate::storage::settings::{StorageAuth, StorageHost};
use crate::xml::Element;

/// A disk on a storage server.
#[derive(PropertyType)]
pub struct DomainDiskNetwork {
    #[property(part, xml = "@protocol")]
    protocol: DomainDiskProtocol,
    /// The name on the server: `IQN/LUN` for iSCSI, `pool/image` for RBD, the export for NBD, or the path for HTTP.
    #[property(part, xml = "@name", unset = "for NBD, the server's default export; the others need one")]
    name: Option<String>,
    /// The server, or for RBD the monitors.
    #[property(part, xml = "host", unset = "for RBD, those in the hypervisor's `ceph.conf`; the others need one")]
    hosts: Option<Vec<StorageHost>>,
    /// The credentials, for iSCSI and RBD.
    #[property(part, xml = "auth")]
    auth: Option<StorageAuth>,
    /// The initiator IQN with which QEMU logs in to an iSCSI target.
    #[property(part, xml = "initiator/iqn/@name", unset = "one that QEMU derives from the domain's UUID")]
    initiator: Option<String>,
}

/// The protocol of a network disk.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum DomainDiskProtocol {
    /// A LUN of an iSCSI target.
    Iscsi,
    /// An image in a Ceph cluster.
    Rbd,
    /// An export of a network block device server.
    Nbd,
    /// A file on an HTTP server that supports range requests. It is read-only.
    Http,
    /// As `http`, over TLS.
    Https,
}

use DomainDiskProtocol::{Http, Https, Iscsi, Nbd, Rbd};

impl DomainDiskNetwork {
    pub fn is_read_only(&self) -> bool {
        matches!(self.protocol, Http | Https)
    }

    pub fn validate_inputs(&self, path: &Path, is_unknown: impl Fn(Path) -> bool, errors: &mut ValidationErrors) {
        let (protocol, name) = (self.protocol, self.name.as_deref().unwrap_or_default());
        let parts = name.rsplit_once('/').filter(|(prefix, suffix)| !prefix.is_empty() && !suffix.is_empty());
        let name_error = match protocol {
            Iscsi if parts.is_none_or(|(_, lun)| lun.parse::<u16>().is_err()) => {
                Some("must be the target's IQN and the LUN, such as `iqn.2021-10.com.example:store/1`")
            }
            Rbd if parts.is_none() => Some("must be the Ceph pool and the image, such as `vms/web`"),
            Http | Https if name.is_empty() || name.contains("://") || name.contains('?') => {
                Some("must be the file's path on the server, such as `/images/install.iso`, without a query")
            }
            _ => None,
        };
        if let Some(name_error) = name_error.filter(|_| !is_unknown(path.with_field(Self::KEYS.name))) {
            errors.add_error(path.with_field(Self::KEYS.name), name_error);
        }
        if protocol != Rbd
            && self.hosts.as_ref().map_or(0, Vec::len) != 1
            && !is_unknown(path.with_field(Self::KEYS.hosts))
        {
            errors
                .add_error(path.with_field(Self::KEYS.hosts), format!("must have exactly one server for `{protocol}`"));
        }
        let unused = [
            (Self::KEYS.auth, self.auth.is_some() && matches!(protocol, Nbd | Http | Https)),
            (Self::KEYS.initiator, self.initiator.is_some() && protocol != Iscsi),
        ];
        for (input, _) in unused.into_iter().filter(|(_, is_unused)| *is_unused) {
            errors.add_error(path.with_field(input), format!("does nothing for `{protocol}`; remove it"));
        }
    }

    /// Whether it passes input validation. No input represents a server on a Unix socket.
    pub fn is_valid(&self) -> bool {
        let mut errors = ValidationErrors::default();
        self.validate_inputs(&Path::default(), |_| false, &mut errors);
        errors.0.is_empty()
    }
}

fn get_secret_usage(source: &Element) -> &'static str {
    if source.get_attribute("protocol") == Some("rbd") { "ceph" } else { "iscsi" }
}

pub fn annotate_secret_id(host: &Host, disk: &mut Element) -> Result<()> {
    disk.find_all_mut("source")
        .into_iter()
        .try_for_each(|source| settings::resolve_secret_uuid(host, source, get_secret_usage(source)))
}

/// Resolves the secret of each new `<auth>` element of `disk`.
pub fn resolve_auth(host: &Host, disk: &mut Element) -> Result<()> {
    for source in disk.find_all_mut("source").into_iter().filter(|source| !source.has_path("auth/secret/@type")) {
        let usage = get_secret_usage(source);
        if settings::normalize_auth(host, source, usage)? {
            source.set_value("auth/secret/@type", usage);
        }
    }
    Ok(())
}
