//! Rejects a new writable disk whose writes would corrupt another user's data, or modify outdated data.

use anyhow::{Result, bail, ensure};

use crate::image::DiskFormat;
use crate::libvirt::{Host, parallel};
use crate::storage::lookup::ResolvedVolume;
use crate::storage::snapshot_names::is_snapshot_file;
use crate::storage::usage::{DefinitionKind, DomainUsage, StorageReference, UsageGraph, VolumeLock};
use crate::storage::{stale_data, usage};
use crate::xml::Element;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// Other guests may still detach a disk in the same run, and no record is written.
    Preview,
    Apply,
}

/// Validates the disks that `definition` has and `previous` lacks. The returned lock must outlive the define call.
pub fn validate_new_disks(host: &Host, previous: &Element, definition: &Element, phase: Phase) -> Result<VolumeLock> {
    let list_disks = |definition| -> Result<Vec<_>> {
        let references = usage::list_references(host, definition, &DefinitionKind::Persistent)?;
        Ok(references.into_iter().filter(|disk| disk.is_top_layer && disk.target.is_some()).collect())
    };
    let (old_disks, disks) = (list_disks(previous)?, list_disks(definition)?);
    let count = |disks: &[StorageReference], disk: &StorageReference| {
        let is_equal =
            |other: &&StorageReference| other.location == disk.location && other.is_writable == disk.is_writable;
        disks.iter().filter(is_equal).filter(|other| other.format == disk.format || disk.format.is_none()).count()
    };
    let mut new_disks: Vec<_> = disks.iter().filter(|disk| count(&disks, disk) > count(&old_disks, disk)).collect();
    let lock = usage::lock_volumes(host, new_disks.iter().map(|disk| (disk.location.as_str(), disk.is_writable)))?;
    if phase == Phase::Apply {
        parallel::map(host, &new_disks, |disk| stale_data::reject_stale_disk(host, disk))?;
    }
    new_disks.retain(|disk| disk.is_writable);
    if new_disks.is_empty() {
        return Ok(lock);
    }
    // No overlay of a volume that this run has created can be older than the run.
    let is_new = |disk: &StorageReference| {
        host.get_managed_volume(&disk.location).is_some_and(|volume| volume.is_created_in_this_run)
    };
    let graph = match new_disks.iter().all(|disk| is_new(disk)) {
        true => UsageGraph::load_without_files(host)?,
        false => UsageGraph::load_graph(host, &Vec::from_iter(new_disks.iter().map(|disk| disk.location.as_str())))?,
    };
    parallel::map(host, &new_disks, |disk| {
        ensure!(
            disk.is_shareable || disks.iter().filter(|other| other.location == disk.location).count() == 1,
            "`{}` would be two of the guest's disks, and writes to one would corrupt the other. Remove one from the \
             program, or if one was attached outside Pulumi, run `pulumi up --refresh`",
            disk.location
        );
        let is_existing_path = disk.location.starts_with('/') && !is_new(disk);
        let volume = if is_existing_path { ResolvedVolume::find_by_path(host, &disk.location)? } else { None };
        validate_writable_disk(host, &graph, previous.get_value("uuid"), disk, volume.as_ref(), phase)
    })?;
    graph.require_complete_scan(", or set the disk's `readOnly`").map(|()| lock)
}

fn validate_writable_disk(
    host: &Host,
    graph: &UsageGraph,
    own_uuid: Option<&str>,
    disk: &StorageReference,
    volume: Option<&ResolvedVolume>,
    phase: Phase,
) -> Result<()> {
    let path = &disk.location;
    let users =
        volume.map_or_else(|| graph.find_location_users(host, path), |volume| graph.find_volume_users(host, volume))?;
    let is_own = |domain: &DomainUsage| Some(domain.uuid.to_string().as_str()) == own_uuid;
    let is_live = |reference: &StorageReference| reference.kind == DefinitionKind::Live;
    if users.describe_guests(|domain, other| is_own(domain) && is_live(other) && other.is_writable).is_some() {
        return Ok(());
    }
    if let Some(overlay) = users.overlays.iter().find(|overlay| is_snapshot_file(overlay)) {
        let reason = format!(
            "`{path}` lacks what its guest has written to `{overlay}` since a snapshot. Delete that DomainSnapshot first. If \
             its domain no longer exists, merge the data with `qemu-img commit` on the host, and then remove the overlay"
        );
        // A run that replaces the guest first deletes its snapshots, which merges their overlays.
        ensure!(phase == Phase::Preview, reason);
        host.context.log_warning(&format!("it will fail unless this run first deletes the snapshot: {reason}"));
        return Ok(());
    }
    let is_backing_file =
        |other: &StorageReference| !other.is_top_layer && !matches!(other.kind, DefinitionKind::Snapshot(_));
    let overlay_guests =
        users.describe_guests(|_, other| is_backing_file(other)).map(|guests| format!("a disk of {guests}"));
    if let Some(overlays) = users.describe_overlays().or(overlay_guests) {
        bail!(
            "`{path}` is the backing file of {overlays}, which a write to it would corrupt. Attach a Volume that has \
             it as its `baseVolumeId`, or set the disk's `readOnly`. If that overlay is an external snapshot with the \
             guest's latest data, attach it instead. If it is left over from a block commit, delete it"
        );
    }
    if let Some(guests) = users.describe_guests(|domain, other| {
        !is_own(domain) && is_live(other) && !disk.is_shareable && phase == Phase::Apply
    }) {
        bail!(
            "`{path}` is attached to {guests}, and a second writer would corrupt it. Detach it there first, or give \
             each guest a Volume that has it as its `baseVolumeId`. For a cluster file system, set `shareable` in \
             both. If this Domain replaces that guest, set its option `deleteBeforeReplace`"
        );
    }
    let Some(volume) = volume else { return Ok(()) };
    volume.reject_foreign_volume(host)?;
    volume.reject_incomplete_move()?;
    volume.reject_superseded_volume(host, graph, &users, own_uuid)?;
    let is_qcow2 =
        volume.record.as_ref().is_some_and(|record| record.format == DiskFormat::Qcow2) && !volume.is_replaced;
    ensure!(
        !is_qcow2 || disk.format.as_deref().map_or(phase == Phase::Preview, |format| format == "qcow2"),
        "`{path}` is a qcow2 volume, and a guest that writes to it in another format would destroy it. Set the disk's \
         `format` to `qcow2`"
    );
    match (phase, volume.get_detached_layer()) {
        (Phase::Preview, _) => Ok(()),
        (Phase::Apply, Some(_)) => volume.record_detached_layer(host, None, None),
        (Phase::Apply, None) => volume.record_first_use(host, disk.format.as_deref().unwrap_or("raw")),
    }
}
