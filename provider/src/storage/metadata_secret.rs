//! libvirt secrets without a value, whose description stores metadata of a volume or a domain.

use anyhow::Result;
use uuid::Uuid;

use crate::libvirt::{Host, SecretHandle};
use crate::xml::Element;

pub fn build_definition(uuid: Uuid, description: &str) -> Element {
    Element::new("secret").with_value("uuid", uuid).with_value("description", description)
}

/// The definition of a secret with the volume usage `usage_name`, from which its UUID is derived.
pub fn build_volume_metadata(usage_name: &str, description: &str) -> Element {
    let secret = build_definition(SecretHandle::derive_uuid(usage_name), description);
    secret.with_value("usage/@type", "volume").with_value("usage/volume", usage_name)
}

/// `None` also if the host's secret driver is unavailable.
pub fn find_secret(host: &Host, uuid: Uuid) -> Result<Option<SecretHandle>> {
    Ok(SecretHandle::ignore_if_unavailable(host, SecretHandle::find_by_uuid(host, uuid))?.flatten())
}

/// Succeeds if the secret does not exist.
pub fn delete_secret(host: &Host, uuid: Uuid) -> Result<()> {
    find_secret(host, uuid)?.as_ref().map_or(Ok(()), SecretHandle::undefine_secret)
}
