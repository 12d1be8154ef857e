//! Prepares the placeholder of a moved volume for the copy of its guest's disk.

use anyhow::{Context, Result};

use crate::image::DiskFormat;
use crate::libvirt::{Host, OBJECT_NOT_FOUND, PoolHandle};
use crate::storage::lookup::ResolvedVolume;
use crate::storage::moves::Placeholder;
use crate::storage::record::VolumeRecord;
use crate::xml::Element;

/// libvirt creates qcow2 files in multiples of 1 KiB, and resizes them in sectors.
pub(in crate::resources::volume) fn get_initial_capacity(format: DiskFormat, capacity: u64) -> u64 {
    if format == DiskFormat::Qcow2 { capacity - capacity % 1024 } else { capacity }
}

/// Resizes `volume` to `capacity`, if it is a smaller file.
pub(super) fn grow_file(host: &Host, volume: ResolvedVolume, capacity: u64) -> Result<ResolvedVolume> {
    let format = volume.get_format(host)?;
    if !volume.is_file() || volume.get_capacity(&format) >= capacity {
        return Ok(volume);
    }
    volume.resize_offline(host, &format, capacity)?;
    ResolvedVolume::find_by_key(host, volume.get_key())?.context(OBJECT_NOT_FOUND)
}

/// Creates the placeholder file at `path` again, if its record is all that an interrupted run has left.
pub fn restore_missing_file(host: &Host, path: &str) -> Result<()> {
    let placeholder = VolumeRecord::read_record(host, path)?.and_then(|record| record.moved_from?.placeholder);
    if let Some(placeholder) = placeholder
        && ResolvedVolume::find_by_id(host, path, "")?.require_available()?.is_none()
        && let Some(pool) = PoolHandle::find_by_file_path(host, path)?
    {
        pool.create_volume(&Element::parse(&placeholder.definition)?, false)?;
    }
    Ok(())
}

/// Returns the placeholder `volume` as an empty one of at least `capacity` bytes, and records that a copy starts.
/// `is_for_guest` if the guest will switch to it before the move is recorded as complete.
pub fn prepare_for_copy(
    host: &Host,
    volume: &ResolvedVolume,
    capacity: u64,
    is_for_guest: bool,
) -> Result<ResolvedVolume> {
    let path = volume.get_path();
    let is_dirty =
        volume.get_move_origin().and_then(|origin| origin.placeholder.as_ref()).is_some_and(|old| old.is_dirty);
    // A copy skips the holes of a file, and writes all of a device.
    if is_dirty && volume.is_file() {
        volume.handle.delete_volume(host)?;
        restore_missing_file(host, path)?;
    }
    update_placeholder(host, path, |placeholder| {
        (placeholder.is_dirty, placeholder.may_have_writes) = (true, is_for_guest)
    })?;
    grow_file(host, ResolvedVolume::find_by_key(host, volume.get_key())?.context(OBJECT_NOT_FOUND)?, capacity)
}

/// Records that the guest has not switched to the placeholder `volume`, also in `volume`'s copy of the record.
pub(super) fn mark_unwritten(host: &Host, volume: &mut ResolvedVolume) -> Result<()> {
    update_placeholder(host, volume.get_path(), |placeholder| placeholder.may_have_writes = false)?;
    volume.record = VolumeRecord::read_record(host, volume.get_path())?;
    Ok(())
}

fn update_placeholder(host: &Host, path: &str, modify: impl FnOnce(&mut Placeholder)) -> Result<()> {
    VolumeRecord::update_required_record(host, path, |record| {
        let mut record = record?;
        modify(record.moved_from.as_mut()?.placeholder.as_mut()?);
        Some(record)
    })
}
