//! Decides what happens to the files of deleted external snapshots.
//!
//! The layers of a disk form a tree, which a revert branches. A released layer is deleted if it has no overlay, and
//! merged with its overlay if it has one. With several it stays, until all but one are gone.

use std::collections::BTreeSet;

use anyhow::Result;

use super::disks::Chain;
use super::tree::SnapshotTree;
use super::{files, merge};
use crate::storage::record::VolumeRecord;
use crate::storage::snapshot_journal::PendingMerge;
use crate::storage::snapshot_names::is_snapshot_file;
use crate::storage::usage::{self, DefinitionKind, UsageGraph, VolumeUsers};

#[derive(PartialEq)]
enum LayerAction {
    Delete,
    /// It is gone, or in use again.
    Forget,
    Merge(PendingMerge),
    Keep,
}

/// A current scan of the host, which includes the directories of `paths`.
pub fn load_fresh_graph(tree: &SnapshotTree, paths: &[&str]) -> Result<UsageGraph> {
    usage::invalidate_domain(tree.host, tree.get_uuid()?)?;
    usage::expire_file_scan(tree.host)?;
    let graph = UsageGraph::load_graph(tree.host, paths)?;
    graph.require_complete_scan("").map(|()| graph)
}

/// Releases the layers of snapshots whose metadata was deleted outside Pulumi.
pub fn release_unreferenced_layers(tree: &mut SnapshotTree) -> Result<()> {
    let (host, uuid, mut known_paths) = (tree.host, tree.get_uuid()?, tree.journal.released_layers.clone());
    for snapshot in &tree.snapshots {
        known_paths.extend(snapshot.list_disks(host)?.into_iter().map(|disk| disk.path));
    }
    for disk in tree.list_disks()? {
        let paths = Chain::from_disk(&disk.element).list_paths();
        for (top, base) in paths.iter().zip(paths.iter().skip(1)) {
            if !is_snapshot_file(top) || known_paths.contains(base) {
                continue;
            }
            // After `virsh blockpull --base`, an overlay can be directly above a base image.
            let graph = load_fresh_graph(tree, &[base])?;
            let layer = graph.find_snapshot_layer(host, &graph.find_location_users(host, base)?)?;
            if is_snapshot_file(base) || layer.is_some_and(|layer| layer.domain.uuid == uuid) {
                tree.update_journal(|journal| drop(journal.released_layers.replace(base.clone())))?;
            }
        }
    }
    Ok(())
}

/// Deletes and merges the released layers as far as possible.
pub fn collect_layers(tree: &mut SnapshotTree) -> Result<()> {
    let mut deferred = BTreeSet::new();
    while tree.journal.merge.is_none() && !tree.journal.released_layers.is_subset(&deferred) {
        let paths: Vec<_> = tree.journal.released_layers.difference(&deferred).cloned().collect();
        let graph = load_fresh_graph(tree, &Vec::from_iter(paths.iter().map(String::as_str)))?;
        let mut actions = Vec::new();
        for path in paths {
            actions.push((choose_action(tree, &graph, &path)?, path));
        }
        // An unused overlay must be deleted before its backing file could be merged with it.
        let (removals, others): (Vec<_>, Vec<_>) =
            actions.into_iter().partition(|(action, _)| matches!(action, LayerAction::Delete | LayerAction::Forget));
        for (_, path) in removals.iter().filter(|(action, _)| *action == LayerAction::Delete) {
            files::delete_file(tree.host, path)?;
        }
        tree.update_journal(|journal| removals.iter().for_each(|(_, path)| drop(journal.released_layers.take(path))))?;
        if !removals.is_empty() {
            continue;
        }
        let Some((LayerAction::Merge(merge), path)) =
            others.into_iter().find(|(action, _)| *action != LayerAction::Keep)
        else {
            break;
        };
        if !merge::merge_layer(tree, &merge)? {
            deferred.insert(path);
        }
    }
    Ok(())
}

fn choose_action(tree: &SnapshotTree, graph: &UsageGraph, path: &str) -> Result<LayerAction> {
    let (host, uuid) = (tree.host, tree.get_uuid()?);
    let mut needed_disks = [tree.list_disks()?, tree.list_live_disks()?].concat();
    let mut internal_disks = Vec::new();
    for snapshot in &tree.snapshots {
        let disks = if snapshot.is_internal() { &mut internal_disks } else { &mut needed_disks };
        disks.extend(snapshot.list_disks(host)?);
    }
    if needed_disks.iter().any(|disk| disk.path == path) {
        return Ok(LayerAction::Forget);
    }
    let is_own = |users: &VolumeUsers| users.references.iter().any(|(domain, _)| domain.uuid == uuid);
    let is_shared = |users: &VolumeUsers| {
        users.references.iter().any(|(domain, _)| domain.uuid != uuid && !domain.handle.is_copy_domain())
    };
    // A file with a record is some resource's Volume.
    let is_removable = |path: &str, users: &VolumeUsers| {
        anyhow::Ok(
            !is_shared(users)
                && internal_disks.iter().all(|disk| disk.path != path)
                && VolumeRecord::read_record(host, path)?.is_none(),
        )
    };
    let users = graph.find_location_users(host, path)?;
    let [overlay] = Vec::from_iter(&users.overlays)[..] else {
        // Only a snapshot's `<disks>` may still name an unused overlay.
        let is_in_chain = users
            .references
            .iter()
            .any(|(_, reference)| reference.target.is_some() || !matches!(reference.kind, DefinitionKind::Snapshot(_)));
        if is_in_chain || !users.overlays.is_empty() {
            return Ok(LayerAction::Keep);
        }
        let base = graph.get_file(path).and_then(|file| file.backing_file.as_ref()).map(|base| &base.path);
        let is_above_snapshot = base.is_some_and(|base| {
            tree.journal.released_layers.contains(base) || needed_disks.iter().any(|disk| disk.path == *base)
        });
        let is_deleted = (is_snapshot_file(path) || is_above_snapshot) && is_removable(path, &users)?;
        return Ok(if is_deleted { LayerAction::Delete } else { LayerAction::Forget });
    };
    let overlay_users = graph.find_location_users(host, overlay)?;
    let format = graph.get_file(overlay).and_then(|file| file.backing_file.as_ref()?.format.clone());
    // Any other overlay is a linked clone.
    let is_layer = is_snapshot_file(overlay) || is_own(&overlay_users);
    Ok(match format {
        Some(base_format) if is_layer && !is_shared(&users) && is_removable(overlay, &overlay_users)? => {
            LayerAction::Merge(PendingMerge {
                top: overlay.clone(),
                base: path.to_owned(),
                base_format,
                is_committed: false,
            })
        }
        _ => LayerAction::Keep,
    })
}
