//! Resizes an existing volume, or the external snapshot that a guest writes instead of it.

use anyhow::{Context, Result, ensure};

use crate::libvirt::{CopyDomain, Host, OBJECT_NOT_FOUND, ObjectHandle};
use crate::storage::lookup::ResolvedVolume;
use crate::storage::pool_type::PoolType;
use crate::storage::record::VolumeRecord;
use crate::storage::usage::{DefinitionKind, UpperLayer, UsageGraph};
use crate::storage::{backing_chain, pool_constraints, usage};
use crate::types::Size;

pub fn format_shrink_error(capacity: u64) -> String {
    let current_size = Size::from_bytes(capacity);
    format!("a volume cannot shrink without losing data, and this one has {current_size}; set it to that or more")
}

/// The capacity of the external snapshot that a guest writes instead of `volume`, or wrote until its disk was detached.
pub(super) fn find_snapshot_capacity(host: &Host, volume: &ResolvedVolume) -> Result<Option<u64>> {
    let graph = UsageGraph::load_graph(host, &[])?;
    let layer = graph.find_snapshot_layer(host, &graph.find_volume_users(host, volume)?)?;
    // The same run can detach the disk at any time.
    if let Some(Ok(capacity)) = layer.as_ref().map(get_layer_capacity) {
        return Ok(Some(capacity));
    }
    let Some(path) = VolumeRecord::read_record(host, volume.get_path())?.and_then(|record| record.detached_layer)
    else {
        return layer.as_ref().map(get_layer_capacity).transpose();
    };
    let graph = UsageGraph::load_graph(host, &[&path])?;
    Ok(graph.get_file(&path).filter(|file| file.backing_file.is_some()).map(|file| file.capacity_bytes))
}

pub(super) fn get_layer_capacity(UpperLayer { domain, disk }: &UpperLayer) -> Result<u64> {
    domain.handle.get_disk_capacity(disk.get_target())
}

/// Why the volume `key` cannot be resized to `size`. `None` if it can.
pub fn find_resize_blocker(host: &Host, key: &str, size: Size) -> Result<Option<String>> {
    let Some(volume) = ResolvedVolume::find_by_key(host, key)? else { return Ok(None) };
    if let Some(reason) = find_image_conflict(host, &volume)? {
        return Ok(Some(reason));
    }
    let pool_type = pool_constraints::get_pool_type(host, &volume.pool)?;
    let Some((pool_type, method)) = pool_type.zip(pool_constraints::find_manual_resize_method(host, &volume.pool)?)
    else {
        return Ok(None);
    };
    // libvirt reads the size of a device only in a refresh of its pool.
    volume.pool.refresh_pool(host)?;
    let capacity = ResolvedVolume::find_by_key(host, key)?.map_or(0, |volume| volume.get_capacity("raw"));
    // Only immediately after the extension is it certain that a stopped guest has not written to the added range.
    let path = shell_words::quote(volume.get_path());
    let zero_command = pool_constraints::format_zero_command(&volume, capacity);
    let command = match pool_type {
        PoolType::Logical => {
            format!(" (`lvextend --size {}b {path} && {zero_command}`)", size.to_bytes().next_multiple_of(512))
        }
        PoolType::Disk => format!(", zero the added range immediately (`{zero_command}`)"),
        _ => String::new(),
    };
    Ok((capacity < size.to_bytes()).then(|| {
        format!(
            "libvirt cannot resize a volume in a pool of type `{pool_type}`. Undo the change, or resize it \
             {method}{command} and run again, which notifies a running guest of the new size"
        )
    }))
}

/// Why QEMU would refuse to resize the qcow2 file `volume`. Its image lock denies all writes to a file that QEMU reads.
fn find_image_conflict(host: &Host, volume: &ResolvedVolume) -> Result<Option<String>> {
    if !volume.is_file() || volume.get_format(host)? == "raw" {
        return Ok(None);
    }
    let graph = UsageGraph::load_graph(host, &[])?;
    let users = graph.find_volume_users(host, volume)?;
    let has_writer = users.describe_guests(|_, disk| disk.is_live_writer()).is_some();
    if graph.find_snapshot_layer(host, &users)?.is_some() {
        return Ok(None);
    }
    if let Some(snapshots) = users.describe_snapshots()
        && volume.definition.get_value("target/compat") == Some("0.10")
    {
        return Ok(Some(format!(
            "it is a qcow2 file of version 2, which cannot grow while it has {snapshots}. Delete that in an earlier run, or \
             upgrade the stopped guest's file with `qemu-img amend -o compat=1.1` and refresh its pool"
        )));
    }
    if has_writer {
        return Ok(None);
    }
    Ok(users.describe_guests(|_, disk| disk.kind == DefinitionKind::Live).map(|readers| {
        format!(
            "it cannot be resized while it is a read-only disk or a backing file of {readers}. Stop that first, or resize \
             the overlay instead of its backing file"
        )
    }))
}

pub fn resize_volume(host: &Host, volume: &ResolvedVolume, size: Size) -> Result<()> {
    // QEMU does not resize a disk during a block copy.
    super::clone::journal::remove_abandoned_copies(host)?;
    let _lock = usage::lock_volumes(host, [(volume.get_path(), true)])?;
    let (graph, format, bytes) =
        (UsageGraph::load_graph(host, &[])?, volume.get_verified_format(host)?, size.to_bytes());
    let users = graph.find_volume_users(host, volume)?;
    let snapshot = graph.find_snapshot_layer(host, &users)?;
    let capacity = snapshot.as_ref().map_or(Ok(volume.get_capacity(&format)), get_layer_capacity)?;
    ensure!(bytes >= capacity, "size: {}", format_shrink_error(capacity));
    if bytes == capacity {
        return Ok(());
    }
    if let Some(layer) = snapshot {
        return resize_layer(host, &layer, bytes);
    }
    // Without a domain's attachment metadata, an external snapshot is indistinguishable from a linked clone.
    let mut layers = graph.find_upper_layers(host, &users)?;
    let is_only_layer = layers.len() == 1;
    layers.retain(|layer| is_only_layer && layer.domain.list_attachments(host).is_empty());
    for UpperLayer { domain, disk } in layers.into_iter().chain(graph.find_pivoted_disks(host, &users)?) {
        host.context.log_warning(&format!(
            "the guest `{}` writes to `{}` instead, which keeps its size",
            domain.name, disk.location
        ));
    }
    // QEMU locks the file, and each of its guests should see the new size.
    let mut writers = users.references;
    writers.retain(|(_, disk)| disk.is_live_writer());
    for (domain, disk) in &writers {
        domain.handle.resize_disk(disk.get_target(), bytes)?;
    }
    if writers.is_empty() { volume.resize_offline(host, &format, bytes) } else { Ok(()) }
}

pub(super) fn resize_layer(host: &Host, UpperLayer { domain, disk }: &UpperLayer, bytes: u64) -> Result<()> {
    if domain.handle.was_running_at_lookup() {
        return domain.handle.resize_disk(disk.get_target(), bytes);
    }
    let definition = domain.handle.get_persistent_xml()?.unwrap_or_default();
    let disk = definition.find_disk(disk.get_target()).context(OBJECT_NOT_FOUND)?;
    CopyDomain::resize_disk(host, backing_chain::build_standalone_disk(host, disk)?, bytes)
}
