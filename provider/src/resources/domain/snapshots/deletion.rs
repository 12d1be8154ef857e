//! Deletes a snapshot without changing what the guest sees.

use anyhow::Result;

use super::internal::{self, ImageSet};
use super::snapshot::{INCOMPLETE_DESCRIPTION, Snapshot};
use super::tree::SnapshotTree;
use super::{DomainSnapshot, external, machine_state, planned, released_layers};
use crate::libvirt::directory;
use crate::storage::snapshot_names::parse_undo_name;

/// Deletes what a failed or interrupted create or delete has left.
pub fn delete_incomplete_snapshots(tree: &mut SnapshotTree) -> Result<()> {
    tree.reload_domain()?;
    let names = tree.list_incomplete_names()?;
    delete_named_snapshots(tree, &names)?;
    released_layers::collect_layers(tree)
}

/// Deletes the undo snapshots of the snapshot `name`, except `kept_names` and those that a resource has imported.
pub fn delete_undo_snapshots(tree: &mut SnapshotTree, name: &str, kept_names: &[String]) -> Result<()> {
    let kept_names: Vec<_> = kept_names.iter().chain(tree.journal.snapshots.keys()).cloned().collect();
    let (host, domain_id) = (tree.host, tree.get_id()?);
    delete_snapshots(tree, |snapshot| {
        let other = snapshot.get_name();
        parse_undo_name(other) == Some(name)
            && kept_names.iter().all(|kept| kept != other)
            && planned::find_other_manager(host, &format!("{domain_id}/{other}")).is_none()
    })
}

impl DomainSnapshot {
    pub(super) fn delete_with_undo_snapshots(&self, tree: &mut SnapshotTree, name: &str) -> Result<()> {
        let snapshot = tree.find_snapshot(name);
        if snapshot.is_some_and(|snapshot| !self.is_same_snapshot(snapshot)) {
            tree.host.context.log_warning("another snapshot has its name now, and was not deleted");
            return Ok(());
        }
        if snapshot.is_some_and(|snapshot| !snapshot.is_internal()) {
            tree.reject_managed_save()?;
        }
        tree.require_writable_images()?;
        let kept_names = tree.list_unreported_undo_names(name, self.revert_id.as_ref());
        if !kept_names.is_empty() {
            let warning = describe_unreported_revert(&kept_names);
            tree.host
                .context
                .log_warning(&format!("{warning}. That is kept until it is imported and deleted, or its Domain is"));
        }
        delete_undo_snapshots(tree, name, &kept_names)?;
        tree.update_journal(|journal| drop(journal.deleted_snapshots.replace(name.to_owned())))?;
        delete_snapshots(tree, |snapshot| snapshot.get_name() == name)?;
        released_layers::release_unreferenced_layers(tree)?;
        released_layers::collect_layers(tree)?;
        tree.update_journal(|journal| {
            journal.deleted_snapshots.remove(name);
            journal.snapshots.remove(name);
        })
    }
}

pub fn describe_unreported_revert(undo_names: &[String]) -> String {
    let names = undo_names.join("`, `");
    format!("an unfinished run may have reverted the guest's disks, and the snapshot `{names}` has what they held")
}

pub fn delete_named_snapshots(tree: &mut SnapshotTree, names: &[String]) -> Result<()> {
    delete_snapshots(tree, |snapshot| names.iter().any(|name| name == snapshot.get_name()))
}

/// The layers of external snapshots are only released, for [`released_layers::collect_layers`].
fn delete_snapshots(tree: &mut SnapshotTree, is_selected: impl Fn(&Snapshot) -> bool) -> Result<()> {
    while let Some(snapshot) = tree.snapshots.iter().rfind(|snapshot| is_selected(snapshot)).cloned() {
        delete_snapshot(tree, snapshot)?;
    }
    Ok(())
}

fn delete_snapshot(tree: &mut SnapshotTree, mut snapshot: Snapshot) -> Result<()> {
    let (name, mut disks) = (snapshot.get_name().to_owned(), snapshot.list_disks(tree.host)?);
    let mut images = None;
    if snapshot.is_internal() {
        disks.extend(snapshot.get_persistent_definition().and_then(internal::find_qcow2_nvram));
        let (live_disks, mut existing) = (tree.list_live_disks()?, Vec::new());
        for disk in disks.drain(..) {
            let exists =
                live_disks.contains(&disk) || directory::check_file_exists(tree.host, &disk.path)? != Some(false);
            existing.extend(exists.then_some(disk));
        }
        images = Some(ImageSet::open_disks(tree, &existing)?);
    }
    if snapshot.is_complete() {
        snapshot.set_description(Some(INCOMPLETE_DESCRIPTION));
        tree.redefine_snapshot(&snapshot)?;
    }
    if let Some(images) = images {
        let _permit = tree.host.acquire_snapshot_permit()?;
        images.delete_snapshot(&name)?;
    } else {
        detach_children(tree, &snapshot)?;
    }
    machine_state::delete_files(tree, &snapshot)?;
    tree.update_journal(|journal| {
        journal.released_layers.extend(disks.into_iter().map(|disk| disk.path));
        journal.revert.take_if(|revert| revert.snapshot == name);
        journal.snapshots.remove(&name);
    })?;
    tree.domain.undefine_snapshot(&name)?;
    tree.reload_domain()?;
    if snapshot.is_internal() { Ok(()) } else { external::repair_current_snapshot(tree) }
}

/// Otherwise libvirt 9.0 would edit the disks of the children of `snapshot` as if it had merged the layers.
fn detach_children(tree: &SnapshotTree, snapshot: &Snapshot) -> Result<()> {
    for child in tree.snapshots.iter().filter(|other| other.get_parent_name() == Some(snapshot.get_name())) {
        let mut child = child.clone();
        child.0.remove_path("parent");
        snapshot.get_parent_name().into_iter().for_each(|parent| child.0.set_value("parent/name", parent));
        tree.redefine_snapshot(&child)?;
    }
    Ok(())
}
