//! What a Domain's own operations do about its snapshots.

use anyhow::Result;
use property_schema::ValidationErrors;

use super::tree::SnapshotTree;
use super::{deletion, planned, released_layers, revert_plan};
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::Host;
use crate::resources::domain::Domain;
use crate::resources::domain::disks::drift::has_source_change;
use crate::storage::snapshot_journal::Journal;
use crate::storage::snapshot_names::{is_snapshot_file, parse_undo_name};
use crate::xml::Element;

pub fn register_domain_update(host: &Host, update: &ResourceUpdate<Domain>) {
    if !update.diff.changes.is_empty() {
        planned::add_changed_domain(host, &update.id);
    }
}

/// Rejects detaching a disk that a DomainSnapshot has, which could then be neither reverted nor deleted.
pub fn validate_disk_changes(
    host: &Host,
    update: &ResourceUpdate<Domain>,
    persistent: &Element,
    errors: &mut ValidationErrors,
) -> Result<()> {
    if !update.diff.has_change_at(Domain::KEYS.disks) || Journal::from_definition(persistent)?.snapshots.is_empty() {
        return Ok(());
    }
    let Some(tree) = SnapshotTree::find_by_id(host, &update.id)? else { return Ok(()) };
    let mut disks = tree.list_disks()?;
    disks.retain(|disk| has_source_change(update, &disk.target));
    let is_managed = |name: &str| !disks.is_empty() && tree.journal.snapshots.contains_key(name);
    for snapshot in tree.snapshots.iter().filter(|snapshot| is_managed(snapshot.get_name())) {
        for saved in snapshot.list_disks(host)? {
            let Some(index) = revert_plan::find_present_disk(&tree, snapshot, &saved, &disks)? else { continue };
            let reason = format!(
                "the disk `{}` is part of the snapshot `{}`, so it can be neither removed nor replaced. Delete that \
                 DomainSnapshot in a run before this change, or undo the change",
                disks[index].target,
                snapshot.get_name()
            );
            errors.add_error(Domain::KEYS.disks, reason);
            return Ok(());
        }
    }
    Ok(())
}

pub fn has_unmerged_layers(persistent: &Element) -> Result<bool> {
    Ok(Journal::from_definition(persistent)?.has_unmerged_layers())
}

/// Finishes the merges that were interrupted or deferred. The caller holds the lock of the domain `id`.
pub fn merge_released_layers(host: &Host, id: &str) -> Result<()> {
    SnapshotTree::modify_locked_domain(host, id, released_layers::collect_layers).map(drop)
}

/// Deletes the DomainSnapshots that a stopped domain still has before it is undefined, so that its Volumes have its data.
pub fn prepare_for_undefine(host: &Host, persistent: &Element) -> Result<()> {
    if Journal::from_definition(persistent)?.is_empty() {
        return Ok(());
    }
    let delete_managed = |tree: &mut SnapshotTree| {
        let mut names = Vec::new();
        for snapshot in &tree.snapshots {
            let name = snapshot.get_name();
            // Another tool's snapshot inside an overlay would prevent the merge of that overlay.
            let is_in_overlay =
                snapshot.is_internal() && snapshot.list_disks(host)?.iter().any(|disk| is_snapshot_file(&disk.path));
            if is_in_overlay || tree.journal.snapshots.contains_key(name) || parse_undo_name(name).is_some() {
                names.push(name.to_owned());
            }
        }
        deletion::delete_named_snapshots(tree, &names)?;
        released_layers::release_unreferenced_layers(tree)?;
        released_layers::collect_layers(tree)
    };
    SnapshotTree::modify_domain(host, persistent.get_value("uuid").unwrap_or_default(), delete_managed).map(drop)
}
