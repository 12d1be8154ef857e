//! A partition, logical volume or LUN that was extended manually, since libvirt has no API for that.

use anyhow::{Context, Result};

use super::{Volume, resize};
use crate::image::{DiskFormat, Progress};
use crate::libvirt::Host;
use crate::storage::lookup::ResolvedVolume;
use crate::storage::usage::{DefinitionKind, StorageReference, UpperLayer, UsageGraph, VolumeUsers};
use crate::storage::{pool_constraints, stale_data, usage};
use crate::types::Size;

/// Exposes the new capacity of `volume` to its guests. It has been extended from `previous` to at least `size`.
pub fn expose_added_range(host: &Host, volume: &ResolvedVolume, previous: &Volume, size: Size) -> Result<()> {
    let _lock = usage::lock_volumes(host, [(volume.get_path(), true)])?;
    let graph = UsageGraph::load_graph(host, &[])?;
    let users = graph.find_volume_users(host, volume)?;
    let layer = graph.find_snapshot_layer(host, &users)?;
    // In any other format, or with a LUKS header, the disk does not span the device.
    let spans_device = |disk: &StorageReference| disk.format.as_deref() == Some("raw") && volume.secret.is_none();
    let is_raw =
        previous.format == Some(DiskFormat::Raw) && users.references.iter().all(|(_, disk)| spans_device(disk));
    if is_raw && pool_constraints::has_stale_data(host, &volume.pool)? {
        let offset = zero_unexposed_range(host, volume, previous, || find_visible_capacity(&users, layer.as_ref()))?;
        ensure_no_stale_data(host, volume, &users, offset)?;
        volume.record_exposed_size(host)?;
    }
    if let Some(layer) = layer {
        let is_smaller = resize::get_layer_capacity(&layer)? < size.to_bytes();
        return if is_smaller { resize::resize_layer(host, &layer, size.to_bytes()) } else { Ok(()) };
    }
    for (domain, disk) in &users.references {
        if disk.is_live_writer() && spans_device(disk) {
            domain.handle.resize_disk(disk.get_target(), volume.get_capacity("raw"))?;
        }
    }
    Ok(())
}

/// The size beyond which no guest can have written to a device. QEMU keeps the size that a device had when it was
/// opened, so that is known while the device's sole guest runs, and below the external snapshot `layer`.
fn find_visible_capacity(users: &VolumeUsers, layer: Option<&UpperLayer>) -> Result<Option<u64>> {
    if let Some(layer) = layer {
        let is_writer = |disk: &StorageReference| disk.is_writable && !matches!(disk.kind, DefinitionKind::Snapshot(_));
        let has_writer = users.references.iter().any(|(_, disk)| is_writer(disk));
        return (!has_writer).then(|| resize::get_layer_capacity(layer)).transpose();
    }
    let Some((domain, disk)) = users.references.iter().find(|(_, disk)| disk.kind == DefinitionKind::Live) else {
        return Ok(None);
    };
    let is_sole_user = users.references.iter().all(|(other, reference)| {
        let is_same_disk = other.uuid == domain.uuid && reference.target == disk.target;
        is_same_disk && reference.is_top_layer && reference.is_writable && !reference.is_shareable
    });
    let target = disk.target.as_deref().filter(|_| is_sole_user);
    target.map(|target| domain.handle.get_disk_capacity(target)).transpose()
}

/// Zeroes the range of `volume` that no guest has had access to. The guest's image lock excludes another QEMU, so the
/// daemon writes. Returns the offset from which the added range is not zeroed.
fn zero_unexposed_range(
    host: &Host,
    volume: &ResolvedVolume,
    previous: &Volume,
    find_visible_capacity: impl Fn() -> Result<Option<u64>>,
) -> Result<u64> {
    /// The daemon cannot be interrupted within one stream.
    const STREAM_BYTES: u64 = 256 << 20;
    let (capacity, progress) = (volume.get_capacity("raw"), Progress::new(host.context, "zeroing"));
    let visible_capacity = find_visible_capacity()?;
    let previous_capacity = previous.exposed_bytes.unwrap_or(previous.capacity_bytes);
    let mut offset = visible_capacity.unwrap_or(previous_capacity).max(previous.size.map_or(0, Size::to_bytes));
    let start = offset;
    // A guest that restarts meanwhile sees the whole device.
    while offset < capacity && visible_capacity.is_some() && find_visible_capacity()? == visible_capacity {
        progress.report_bytes(offset - start, Some(capacity - start));
        let end = capacity.min(offset + STREAM_BYTES);
        host.context.check_cancellation()?;
        volume.handle.zero_device_range(host, offset..end)?;
        offset = end;
    }
    // A guest that has started since the extension sees all of the added range.
    Ok(if start == capacity { previous_capacity } else { offset })
}

/// Fails if `volume` has non-zero data from `offset` on that no running guest can access yet. That data may belong to a
/// deleted volume or to a guest.
fn ensure_no_stale_data(host: &Host, volume: &ResolvedVolume, users: &VolumeUsers, offset: u64) -> Result<()> {
    let capacity = volume.get_capacity("raw");
    if offset >= capacity {
        return Ok(());
    }
    if let Some(name) = stale_data::find_guest_with_full_access(users, capacity)? {
        host.context.log_warning(&format!(
            "the guest `{name}` has started since the extension, so the range from byte {offset} on was not zeroed. \
             Unless you zeroed it when you extended the device, it may contain the data of a deleted volume"
        ));
        return Ok(());
    }
    volume.require_zeros_from(host, offset, "run again after `virsh start`, or leave `size` as it was").context("size")
}
