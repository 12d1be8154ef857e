//! Settings that pools, volumes and disks share.

use std::fmt::{self, Display};
use std::net::IpAddr;

use anyhow::{Result, ensure};
use property_schema::{Int, PropertyType, Scalar};
use uuid::Uuid;

use crate::libvirt::{Host, SecretHandle};
use crate::types::{HostUri, Hostname, define_validated_string};
use crate::xml::Element;

/// The address of a storage server, as seen from the hypervisor.
#[derive(PropertyType)]
pub struct StorageHost {
    /// Its DNS name or IP address.
    #[property(part, key, xml = "@name")]
    name: ServerName,
    /// Its TCP port.
    #[property(part, xml = "@port", unset = "the protocol's default port")]
    port: Option<Int<1, 65535>>,
}

/// The credentials for a storage server: CHAP for iSCSI, or a Ceph user.
#[derive(PropertyType)]
pub struct StorageAuth {
    /// The username. For Ceph, omit the `client.` prefix.
    #[property(part, xml = "@username")]
    username: String,
    /// The id of the Secret with the password or the key.
    #[property(part, xml = "secret/@uuid", resets = "secret")]
    secret_id: SecretId,
}

/// The mode, owner and group of a file or a directory on the hypervisor.
#[derive(PropertyType)]
pub struct StoragePermissions {
    /// The permission bits in octal, such as `0640`.
    #[property(part, keep, xml = "mode", unset = "`0711` for a new directory, and `0600` for a volume")]
    mode: Option<FileMode>,
    /// The owner's numeric user id (UID) on the hypervisor.
    #[property(part, keep, xml = "owner", unset = "that of libvirt's daemon")]
    owner: Option<Int<0, 2_147_483_647>>,
    /// The numeric group id (GID) on the hypervisor.
    #[property(part, keep, xml = "group", unset = "that of libvirt's daemon")]
    group: Option<Int<0, 2_147_483_647>>,
}

impl StoragePermissions {
    pub fn has_owner_or_group(&self) -> bool {
        self.owner.is_some() || self.group.is_some()
    }

    pub fn is_read_only(&self) -> bool {
        self.mode.as_ref().is_some_and(|FileMode(bits)| bits & 0o222 == 0)
    }
}

define_validated_string!(
    ServerName,
    |name| name.parse::<IpAddr>().is_ok() || Hostname::parse(name).is_ok(),
    "must be a DNS name or an IP address, without a scheme or a port"
);

struct FileMode(u16);

impl Scalar for FileMode {
    fn parse(text: &str) -> Result<Self, String> {
        let bits = u16::from_str_radix(text, 8).ok().filter(|bits| *bits <= 0o777 && text.len() >= 3);
        bits.map(Self).ok_or_else(|| "must be permission bits in octal and in quotes, such as `\"0640\"`".into())
    }
}

impl Display for FileMode {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:04o}", self.0)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct SecretId(pub Uuid);

impl Scalar for SecretId {
    fn parse(text: &str) -> Result<Self, String> {
        // The host prefix is ignored: UUIDs do not collide, and `require_secret` checks that this host has the secret.
        let (_, id) = HostUri::split_qualified_id(text)?;
        id.parse().map(Self).map_err(|_| {
            "must be the UUID of a secret; pass a Secret's `id`, and give `Secret.get` the UUID, not the usage".into()
        })
    }
}

impl Display for SecretId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl SecretId {
    /// Fails unless the secret exists and has `usage_type`. libvirt itself fails only when it needs the value.
    pub fn require_secret(self, host: &Host, usage_type: &str) -> Result<SecretHandle> {
        let Some(secret) = SecretHandle::find_by_uuid(host, self.0)? else {
            anyhow::bail!("`secretId`: {} has no secret `{self}`; pass the `id` of a Secret of that host", host.uri);
        };
        let actual_type = secret.get_usage().map_or(usage_type, |(actual_type, _)| actual_type);
        ensure!(
            actual_type == usage_type,
            "`secretId`: that secret is for `{actual_type}`; pass one whose `usage.type` is `{usage_type}`"
        );
        Ok(secret)
    }
}

/// Removes an `<auth>` without a username from a patched `source`, or else validates its secret against `usage_type`.
/// Returns whether an `<auth>` remains.
pub fn normalize_auth(host: &Host, source: &mut Element, usage_type: &str) -> Result<bool> {
    if !source.has_path("auth/@username") {
        source.remove_path("auth");
        return Ok(false);
    }
    if let Some(id) = source.get_value("auth/secret/@uuid").and_then(|id| SecretId::parse(id).ok()) {
        id.require_secret(host, usage_type)?;
    }
    Ok(true)
}

/// Adds the UUID to a secret that `source` references by usage name, as other tools do.
pub fn resolve_secret_uuid(host: &Host, source: &mut Element, usage_type: &str) -> Result<()> {
    if let Some(usage) = source.get_value("auth/secret/@usage")
        && let Some(secret) = SecretHandle::find_by_usage(host, usage_type, usage)?
    {
        source.set_value("auth/secret/@uuid", secret.get_uuid());
    }
    Ok(())
}
