//! Detects truncated qcow2 files on the host. Only their headers and tables are transferred.

use anyhow::{Context, Result};

use crate::image::qcow2;
use crate::libvirt::{CopyDomain, Host, OBJECT_NOT_FOUND, VolumeHandle};
use crate::resources::volume::Volume;
use crate::storage::lookup::ResolvedVolume;
use crate::storage::{access, root_squash};
use crate::xml::Element;

/// Verifies each qcow2 file in the backing chain of `disk`, a live definition.
pub fn verify_chain(host: &Host, disk: &Element) -> Result<()> {
    for layer in access::list_layers(disk) {
        let is_qcow2 = access::get_layer_format(layer) == Some("qcow2");
        if let Some(path) = layer.get_value("source/@file").filter(|_| is_qcow2) {
            verify_file(host, path).with_context(|| format!("cannot copy `{path}`"))?;
        }
    }
    Ok(())
}

/// Verifies the backing file `key` at its first use, after which it has a record. The overlay's creation reports its
/// other errors.
pub fn verify_backing_file(host: &Host, key: &str) -> Result<()> {
    if host.get_managed_volume(key).is_some_and(|volume| volume.identity.is_some()) {
        return Ok(());
    }
    let base = ResolvedVolume::resolve_reference(host, key, Volume::KEYS.base_volume_id)?;
    if base.record.is_none() && base.is_file() && base.get_verified_format(host).is_ok_and(|format| format == "qcow2") {
        verify_volume(host, &base.handle).with_context(|| format!("`baseVolumeId`: cannot use `{key}`"))?;
    }
    Ok(())
}

pub fn verify_volume(host: &Host, volume: &VolumeHandle) -> Result<()> {
    let definition = volume.get_xml()?.context(OBJECT_NOT_FOUND)?;
    // Each download would start a separate QEMU process.
    if !access::has_world_permission(&definition, access::READ)
        && root_squash::is_root_squashed(host, &volume.get_pool()?)?
    {
        return verify_through_qemu(host, &volume.get_path()?);
    }
    let length = definition.get_value("physical").context("libvirt does not report the length of the file")?.parse()?;
    qcow2::verify_length(length, |range| volume.download_range(host, range))
}

fn verify_file(host: &Host, path: &str) -> Result<()> {
    match VolumeHandle::find_by_path(host, path)? {
        Some(volume) => verify_volume(host, &volume),
        None => verify_through_qemu(host, path),
    }
}

fn verify_through_qemu(host: &Host, path: &str) -> Result<()> {
    let reader = CopyDomain::open_disk(host, access::build_raw_disk(path))?;
    qcow2::verify_length(reader.get_file_length()?, |range| {
        host.context.check_cancellation().and_then(|()| reader.read_range(range))
    })
}
