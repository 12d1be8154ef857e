//! The marker on a volume whose content is being written. It persists if the run is killed.
//!
//! libvirt can neither rename a volume nor store metadata on one. So the marker is a metadata secret whose UUID is
//! derived from the pool and the volume's name. A marked volume is rejected, but never deleted for that.

use anyhow::{Result, bail};
use uuid::Uuid;

use super::metadata_secret;
use crate::libvirt::{Host, ObjectHandle, PoolHandle, SecretHandle, VolumeHandle};

pub fn derive_marker_uuid(pool: &PoolHandle, name: &str) -> Result<Uuid> {
    Ok(SecretHandle::derive_uuid(&format!("pulumi-resource-libvirt/unfinished/{}/{name}", pool.get_uuid()?)))
}

pub fn create_marker(host: &Host, pool: &PoolHandle, name: &str) -> Result<Option<SecretHandle>> {
    let description = format!("Pulumi has not finished writing the volume {}/{name}", pool.get_name()?);
    let marker = metadata_secret::build_definition(derive_marker_uuid(pool, name)?, &description);
    SecretHandle::ignore_if_unavailable(host, SecretHandle::define_secret(host, marker))
}

pub fn find_marker(host: &Host, pool: &PoolHandle, name: &str) -> Result<Option<SecretHandle>> {
    metadata_secret::find_secret(host, derive_marker_uuid(pool, name)?)
}

pub fn delete_marker(host: &Host, pool: &PoolHandle, name: &str) -> Result<()> {
    metadata_secret::delete_secret(host, derive_marker_uuid(pool, name)?)
}

pub fn reject_incomplete_volume(host: &Host, pool: &PoolHandle, volume: &VolumeHandle) -> Result<()> {
    let Some(marker) = find_marker(host, pool, &volume.get_name()?)? else { return Ok(()) };
    let key = volume.get_key()?;
    bail!(
        "the volume `{key}` is partially written, by a run that is still in progress or was interrupted. If that run \
         has ended, delete the volume with `{}` and run again. If the volume is complete, remove its marker with `{}`",
        host.format_virsh_command(&["vol-delete", &key]),
        host.format_virsh_command(&["secret-undefine", marker.get_uuid()])
    )
}
