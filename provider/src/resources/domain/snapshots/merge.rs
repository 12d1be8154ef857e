//! Merges an overlay into its backing file, which then replaces it in every chain and snapshot.
//!
//! Until the commit is complete the overlay hides what it has written, so an interruption changes no visible data.

use anyhow::{Result, ensure};
use bytesize::ByteSize;

use super::disks::{self, Chain, Disk, build_layer};
use super::tree::SnapshotTree;
use super::{external, files, released_layers};
use crate::image::Progress;
use crate::libvirt::{BlockCommit, CopyDomain, Host, ObjectHandle, directory};
use crate::storage::snapshot_journal::{Journal, PendingMerge};
use crate::storage::{backing_chain, usage};

const FAILURE_MESSAGE: &str = "the merge failed, and no data was lost; check the pool's free space, and run again";

/// The paths of the layers of `disk`, from top to bottom, by their headers.
pub fn list_layer_paths(tree: &SnapshotTree, disk: &Disk) -> Result<Vec<String>> {
    let is_qcow2 = disk.element.get_value("driver/@type") == Some("qcow2");
    let backing_files = if is_qcow2 { usage::list_backing_files(tree.host, &disk.path)? } else { None };
    Ok([disk.path.clone()].into_iter().chain(backing_files.into_iter().flatten().map(|file| file.path)).collect())
}

/// The running guest's disk that has the layer at `path`.
fn find_live_disk(tree: &SnapshotTree, path: &str) -> Result<Option<Disk>> {
    Ok(tree
        .list_live_disks()?
        .into_iter()
        .find(|disk| Chain::from_disk(&disk.element).find_layer_index(path).is_some()))
}

/// Finishes an interrupted merge if its commit was complete, and else abandons it.
pub fn settle_interrupted_merge(tree: &mut SnapshotTree) -> Result<()> {
    end_interrupted_commit(tree)?;
    tree.journal.merge.clone().map_or(Ok(()), |merge| merge_layer(tree, &merge).map(drop))
}

fn end_interrupted_commit(tree: &mut SnapshotTree) -> Result<()> {
    let Some(merge) = tree.journal.merge.clone().filter(|merge| !merge.is_committed) else { return Ok(()) };
    if let Some(disk) = find_live_disk(tree, &merge.top)?
        && let Err(error) = tree.domain.cancel_block_job(&disk.target)
        && tree.domain.has_block_job(&disk.target)?
    {
        return Err(error);
    }
    tree.reload_domain()?;
    let mut is_committed = false;
    for disk in tree.list_disks()? {
        let paths = list_layer_paths(tree, &disk)?;
        is_committed |= paths.contains(&merge.base) && !paths.contains(&merge.top);
    }
    tree.update_journal(|journal| if is_committed { journal.mark_merge_as_committed() } else { journal.merge = None })
}

/// The layers from the file at `path` down, as a definition declares them, with their secrets.
fn find_chain(tree: &SnapshotTree, path: &str, format: &str) -> Chain {
    let saved = tree.snapshots.iter().filter_map(|snapshot| snapshot.get_persistent_definition());
    let mut disks =
        [&tree.persistent].into_iter().chain(saved).flat_map(|definition| definition.find_all("devices/disk"));
    let declared = disks.find_map(|disk| Chain::from_disk(disk).find_suffix(path));
    declared.unwrap_or_else(|| Chain(vec![build_layer(path, format, None)]))
}

/// Opens the overlay at `path` directly above `base`, whatever its header says.
fn open_overlay<'a>(tree: &SnapshotTree<'a>, path: &str, base: &Chain) -> Result<CopyDomain<'a>> {
    let overlay = find_chain(tree, path, "qcow2").0.remove(0);
    CopyDomain::open_chain(tree.host, base.clone().with_top_layer(overlay).to_disk())
}

/// A merge that fills the file system would stop the guests that write to it.
fn require_free_space(host: &Host, merge: &PendingMerge) -> Result<()> {
    let read_status = |path| files::read_file_status(host, path);
    let base = if directory::is_listable(&merge.base) { read_status(&merge.base)? } else { None };
    let Some((top, base)) = read_status(&merge.top)?.zip(base) else { return Ok(()) };
    let (max_growth, directory) = (
        top.allocated_bytes.min(top.capacity_bytes.saturating_sub(base.allocated_bytes)),
        files::get_directory(&merge.base),
    );
    let free_bytes = directory::query_free_bytes(host, directory)?.unwrap_or(u64::MAX);
    ensure!(
        free_bytes >= max_growth,
        "merging `{}` can take {} in `{directory}`, which has {} free; free up space there, and run again. To discard \
         the guest and that data instead, run `virsh destroy` and `virsh undefine --snapshots-metadata`, and delete that file",
        merge.top,
        ByteSize(max_growth),
        ByteSize(free_bytes)
    );
    Ok(())
}

/// Returns false if the host allows the merge only while the guest is stopped.
pub fn merge_layer(tree: &mut SnapshotTree, merge: &PendingMerge) -> Result<bool> {
    let (host, base) = (tree.host, find_chain(tree, &merge.base, &merge.base_format));
    let progress = Progress::new(host.context, "merging the snapshot");
    let report_progress = |merged_bytes, total_bytes| {
        progress.report_bytes(merged_bytes, Some(total_bytes));
        Ok(())
    };
    let build_commit = |target, is_active| BlockCommit { target, top: &merge.top, base: &merge.base, is_active };
    if !merge.is_committed {
        require_free_space(host, merge)?;
    }
    tree.update_journal(|journal| journal.merge = Some(merge.clone()))?;
    // Its image lock keeps a stopped guest from starting until its definition has been switched.
    let mut copier = None;
    let live_disk = find_live_disk(tree, &merge.top)?;
    if let Some(disk) = &live_disk {
        let commit = build_commit(&disk.target, disk.path == merge.top);
        tree.require_writable_images()?;
        if let Err(error) = tree.domain.start_commit(&commit) {
            return defer_merge(tree, merge, error).map(|()| false);
        }
        tree.domain.finish_commit(host, &commit, report_progress)?;
        tree.reload_domain()?;
        ensure!(tree.live.is_some() && find_live_disk(tree, &merge.top)?.is_none(), FAILURE_MESSAGE);
    } else if !merge.is_committed {
        tree.reject_managed_save()?;
        // The commit also rewrites the header of the layer above, which a guest that starts afterwards would lock.
        let mut own_disks = Vec::new();
        for disk in tree.list_disks()?.into_iter().filter(|disk| disk.path != merge.top) {
            own_disks.extend(list_layer_paths(tree, &disk)?.contains(&merge.top).then_some(disk));
        }
        let opened = match own_disks.first() {
            Some(disk) => CopyDomain::open_chain(host, Chain::from_disk(&disk.element).to_disk())?,
            None => open_overlay(tree, &merge.top, &base)?,
        };
        let (handle, commit) =
            (copier.insert(opened).to_handle(), build_commit(CopyDomain::CHAIN_TARGET, own_disks.is_empty()));
        handle.start_commit(&commit)?;
        // After the pivot, it has the lock of the base, which the guest needs too.
        handle.finish_commit(host, &commit, report_progress)?;
        let has_pivoted = |disk: &_| Chain::from_disk(disk).find_layer_index(&merge.top).is_none();
        ensure!(
            handle.get_live_xml()?.is_some_and(|live| live.find_disk(commit.target).is_some_and(has_pivoted)),
            FAILURE_MESSAGE
        );
        tree.reload_domain()?;
    }
    let mut definition = tree.persistent.clone();
    disks::remove_layer(&mut definition, &merge.top, &base);
    tree.define_domain(definition, Journal::mark_merge_as_committed)?;
    drop(copier);
    replace_references(tree, merge, &base)?;
    files::delete_file(host, &merge.top)?;
    tree.update_journal(|journal| journal.merge = None)?;
    Ok(true)
}

/// Before libvirt 12.1, a guest's AppArmor profile denies writes to each file that was a backing file when it was
/// last generated: at the start, and after a block job or a hot-unplug.
fn defer_merge(tree: &mut SnapshotTree, merge: &PendingMerge, error: anyhow::Error) -> Result<()> {
    if tree.host.was_connection_lost() || !backing_chain::has_apparmor(tree.host)? {
        return Err(error);
    }
    tree.host.context.log_warning(&format!(
        "`{}` stays until Pulumi next stops or deletes the guest, since its AppArmor profile does not let it write to `{}`: {error:#}",
        merge.top, merge.base
    ));
    tree.update_journal(|journal| drop(journal.merge.take_if(|merge| !merge.is_committed)))
}

/// Points the other overlays and the snapshots that have the merged layer at its base.
fn replace_references(tree: &mut SnapshotTree, merge: &PendingMerge, base: &Chain) -> Result<()> {
    let list_overlays = |tree: &SnapshotTree| {
        anyhow::Ok(
            released_layers::load_fresh_graph(tree, &[&merge.top])?
                .find_location_users(tree.host, &merge.top)?
                .overlays,
        )
    };
    let overlays = list_overlays(tree)?;
    for path in &overlays {
        open_overlay(tree, path, base)?.to_handle().rewrite_backing_header(
            tree.host,
            CopyDomain::CHAIN_TARGET,
            &merge.base,
        )?;
    }
    ensure!(overlays.is_empty() || list_overlays(tree)?.is_empty(), FAILURE_MESSAGE);
    for previous in &tree.snapshots {
        let mut snapshot = previous.clone();
        for definition in snapshot.0.iter_children_mut() {
            disks::remove_layer(definition, &merge.top, base);
        }
        if snapshot != *previous {
            tree.redefine_snapshot(&snapshot)?;
        }
    }
    tree.reload_domain()?;
    external::repair_current_snapshot(tree)
}
