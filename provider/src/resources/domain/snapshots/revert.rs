//! Reverts a domain's disks to a snapshot, exactly once for each revert id.
//!
//! The call that switches the disks also stores the id in the journal. A later run that finds it there only finishes
//! the remaining steps.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};

use super::disks::Disk;
use super::external::{self, Overlay};
use super::internal::{self, ImageSet};
use super::modification_times::read_mtimes;
use super::revert_plan::RevertPlan;
use super::snapshot::Snapshot;
use super::tree::SnapshotTree;
use super::{DomainSnapshot, creation, deletion, files, machine_state, released_layers};
use crate::libvirt::migration::location::RunState;
use crate::libvirt::{CopyDomain, DomainHandle, OBJECT_NOT_FOUND, ObjectHandle, RevertedState};
use crate::resources::domain::disks::writers::Phase;
use crate::resources::domain::{power, start_checks};
use crate::storage::snapshot_journal::{Journal, PendingRevert};
use crate::storage::snapshot_names::generate_undo_name;

/// Whether the revert `id` to the snapshot `name` has switched the disks.
pub fn is_revert_applied(tree: &SnapshotTree, name: &str, id: &str) -> bool {
    // libvirt stores the definition before it loads internal memory, and changes the current snapshot only after that.
    let has_failed = tree.find_snapshot(name).is_some_and(Snapshot::is_internal)
        && tree
            .journal
            .revert
            .as_ref()
            .is_some_and(|revert| revert.id == id && revert.undo_names.last() == tree.current_name.as_ref());
    tree.journal.snapshots.get(name).is_some_and(|last_id| last_id.as_deref() == Some(id)) && !has_failed
}

fn find_unfinished_revert<'t>(tree: &'t SnapshotTree, name: &str) -> Option<&'t PendingRevert> {
    tree.journal.revert.as_ref().filter(|revert| revert.snapshot == name)
}

/// Whether no disk has been written since `revert` was stored.
fn has_unmodified_disks(tree: &SnapshotTree, revert: &PendingRevert) -> Result<bool> {
    Ok(revert.mtimes.values().all(|mtime| !mtime.is_empty())
        && read_mtimes(tree.host, revert.mtimes.keys())? == revert.mtimes)
}

fn mark_as_applied(journal: &mut Journal, revert: PendingRevert) {
    journal.snapshots.insert(revert.snapshot.clone(), Some(revert.id.clone()));
    journal.revert = Some(revert);
}

impl DomainSnapshot {
    /// `stored_id` is that of the last revert in the state.
    pub(super) fn revert_domain(
        &self,
        tree: &mut SnapshotTree,
        name: &str,
        id: &str,
        stored_id: Option<&String>,
    ) -> Result<()> {
        let is_first_attempt = !is_revert_applied(tree, name, id);
        if is_first_attempt {
            RevertPlan::from_tree(tree, name, Phase::Apply)?;
            self.stop_guest(tree)?;
            self.revert_disks(tree, name, id, stored_id).map_err(|error| {
                match if tree.host.was_connection_lost() { Ok(()) } else { restart_unreverted_guest(tree, name, id) } {
                    Ok(()) => error,
                    Err(restart_error) => anyhow!("{error:#}\nThe guest was not started again: {restart_error:#}"),
                }
            })?;
        } else {
            tree.host.context.log_warning(ALREADY_APPLIED_WARNING);
        }
        let undo_names = find_unfinished_revert(tree, name).map(|revert| revert.undo_names.join("`, `"));
        finish_revert(tree, name, is_first_attempt).map_err(|error| match undo_names {
            Some(names) => anyhow!(
                "{error:#}\nThe disks are reverted, and the snapshot `{names}` has what they held. Run again with the same \
                 `revertTrigger` to finish"
            ),
            None => error,
        })
    }

    fn stop_guest(&self, tree: &mut SnapshotTree) -> Result<()> {
        let Some(live) = &tree.live else { return Ok(()) };
        start_checks::validate_start(tree.host, &tree.persistent, Some(live), Phase::Apply)?;
        tree.domain.set_start_pending(true)?;
        power::stop_domain(tree.host, &tree.domain, self.shutdown_timeout).map_err(|error| {
            anyhow!("{error:#}\nNothing is reverted, and the guest may still shut down. Run again, or start it with `virsh start`")
        })?;
        tree.reload_domain()
    }

    /// Saves the undo snapshot of the stopped guest, and switches its disks.
    fn revert_disks(&self, tree: &mut SnapshotTree, name: &str, id: &str, stored_id: Option<&String>) -> Result<()> {
        let plan = RevertPlan::from_tree(tree, name, Phase::Apply)?;
        let mut revert = PendingRevert {
            snapshot: name.to_owned(),
            id: id.to_owned(),
            undo_names: tree.list_unreported_undo_names(name, stored_id),
            capacities: tree.journal.revert.as_ref().map(|revert| revert.capacities.clone()).unwrap_or_default(),
            has_same_hardware: plan.has_same_hardware,
            mtimes: BTreeMap::new(),
        };
        for (disk, _) in &plan.reverted_disks {
            let capacity = revert.capacities.entry(disk.target.clone()).or_default();
            *capacity = tree.domain.get_disk_capacity(&disk.target)?.max(*capacity);
        }
        let undo_name = generate_undo_name(name);
        let description = format!("The state that Pulumi left in a revert to the snapshot {name}");
        let name_and_description = (&*undo_name, Some(&*description));
        if !plan.snapshot.is_internal() {
            revert.undo_names.push(undo_name.clone());
            return self.switch_overlays(tree, &plan, name_and_description, revert);
        }
        if !find_unfinished_revert(tree, name).map_or(Ok(false), |earlier| has_unmodified_disks(tree, earlier))? {
            save_internal_undo(tree, &plan, name_and_description)?;
            revert.undo_names.push(undo_name.clone());
        }
        revert_internal_snapshot(tree, &plan, revert)
    }

    fn switch_overlays(
        &self,
        tree: &mut SnapshotTree,
        plan: &RevertPlan,
        name_and_description: (&str, Option<&str>),
        mut revert: PendingRevert,
    ) -> Result<()> {
        let mut overlays = Vec::new();
        for (disk, saved) in &plan.reverted_disks {
            overlays.push(Overlay::new(&disk.target, saved, &self.get_overlay_directory(tree, disk)?));
        }
        // The undo snapshot has no overlay, and libvirt requires a name for one.
        let name_unused_overlay = |((disk, _), overlay): (&(Disk, Disk), &Overlay)| {
            Overlay::new(&disk.target, disk, files::get_directory(&overlay.path))
        };
        let unused_overlays: Vec<_> = plan.reverted_disks.iter().zip(&overlays).map(name_unused_overlay).collect();
        let definition = external::create_overlays(tree, &overlays)?;
        creation::create_external_metadata(tree, name_and_description, &unused_overlays, |_| Ok(()))?;
        revert.mtimes = read_mtimes(tree.host, overlays.iter().map(|overlay| &overlay.path))?;
        external::switch_to_overlays(tree, definition, &overlays, |journal| mark_as_applied(journal, revert))
    }
}

pub const ALREADY_APPLIED_WARNING: &str = "an interrupted run has reverted the disks for this `revertTrigger` already, so they \
    are not reverted again. To revert them again, change it once more";

/// Also shows that each disk has the snapshot, since libvirt would revert the others before it fails.
fn save_internal_undo(
    tree: &mut SnapshotTree,
    plan: &RevertPlan,
    name_and_description: (&str, Option<&str>),
) -> Result<()> {
    let mut disks: Vec<_> = plan.reverted_disks.iter().map(|(disk, _)| disk.clone()).collect();
    disks.extend(internal::find_qcow2_nvram(&tree.persistent));
    let images = ImageSet::open_disks(tree, &disks)?;
    ensure!(
        images
            .iter_snapshot_presence(plan.snapshot.get_name())
            .take(plan.reverted_disks.len())
            .all(|is_present| is_present),
        "a disk no longer has the snapshot's data, as after a restore of its file; nothing was reverted"
    );
    creation::create_internal_snapshot(tree, name_and_description, (&disks, images), |_, _, capture| capture())
}

fn revert_internal_snapshot(tree: &mut SnapshotTree, plan: &RevertPlan, mut revert: PendingRevert) -> Result<()> {
    let iter_paths = || plan.reverted_disks.iter().map(|(disk, _)| &disk.path);
    revert.mtimes = read_mtimes(tree.host, iter_paths())?;
    tree.update_journal(|journal| journal.revert = Some(revert.clone()))?;
    // libvirt makes `<inactiveDomain>` the persistent definition, so that keeps the present one and records the revert.
    let (mut snapshot, mut definition, mut journal) =
        (plan.snapshot.clone(), tree.persistent.clone(), tree.journal.clone());
    mark_as_applied(&mut journal, revert);
    journal.add_to_definition(&mut definition)?;
    snapshot.set_persistent_definition(definition);
    tree.redefine_snapshot(&snapshot)?;
    let state = match snapshot.has_internal_memory() {
        false => RevertedState::Stopped,
        true if plan.has_same_hardware && DomainHandle::is_start_pending(&tree.persistent) => RevertedState::Running,
        true => RevertedState::Paused,
    };
    external::require_stopped_guest(tree)?;
    let result = tree.domain.revert_to_snapshot(tree.host, snapshot.get_name(), state);
    result.and(tree.reload_domain().and_then(|()| tree.redefine_snapshot(&plan.snapshot)))?;
    tree.reload_domain()?;
    let mtimes = read_mtimes(tree.host, iter_paths())?;
    tree.update_journal(|journal| journal.revert.iter_mut().for_each(|revert| revert.mtimes.clone_from(&mtimes)))
}

/// Starts the guest after a failed revert, unless that has modified a disk.
fn restart_unreverted_guest(tree: &mut SnapshotTree, name: &str, id: &str) -> Result<()> {
    tree.reload_domain()?;
    ensure!(!is_revert_applied(tree, name, id), "its disks are reverted; run again to finish");
    if let Some(revert) = find_unfinished_revert(tree, name).filter(|revert| revert.id == id).cloned() {
        tree.update_journal(|journal| drop(journal.snapshots.insert(name.to_owned(), None)))?;
        ensure!(
            has_unmodified_disks(tree, &revert)?,
            "only some of its disks may be reverted. The snapshot `{}` has what they held; run again to finish",
            revert.undo_names.join("`, `")
        );
        tree.update_journal(|journal| drop(journal.revert.take_if(|revert| revert.undo_names.len() == 1)))?;
    }
    start_pending_guest(tree)?;
    deletion::delete_incomplete_snapshots(tree)
}

fn start_pending_guest(tree: &mut SnapshotTree) -> Result<()> {
    if !DomainHandle::is_start_pending(&tree.persistent) {
        return Ok(());
    }
    if tree.live.is_none() {
        tree.domain.start_object()?;
    }
    tree.domain.set_start_pending(false)?;
    tree.reload_domain()
}

/// The idempotent steps after the disks have been switched, by this run if `is_first_attempt`.
fn finish_revert(tree: &mut SnapshotTree, name: &str, is_first_attempt: bool) -> Result<()> {
    let Some(revert) = tree.journal.revert.clone().filter(|revert| revert.snapshot == name) else {
        return released_layers::collect_layers(tree);
    };
    let snapshot = tree.find_snapshot(name).context(OBJECT_NOT_FOUND)?.clone();
    if snapshot.has_internal_memory() && tree.domain.get_run_state()? == RunState::Paused {
        tree.domain.force_stop_object()?;
        tree.reload_domain()?;
    } else if !snapshot.is_internal() {
        external::set_current_snapshot(tree, name)?;
    }
    if tree.live.is_none() {
        machine_state::restore_nvram(tree, &snapshot)?;
        if revert.has_same_hardware && DomainHandle::is_start_pending(&tree.persistent) {
            resume_from_memory(tree, &snapshot, is_first_attempt || has_unmodified_disks(tree, &revert)?)?;
        }
    }
    restore_capacities(tree, &revert)?;
    start_pending_guest(tree)?;
    deletion::delete_undo_snapshots(tree, name, &revert.undo_names)?;
    if let [first, _, ..] = &revert.undo_names[..] {
        let warning =
            format!("an earlier attempt was not finished, so the state before that is kept too, as `{first}`");
        tree.host.context.log_warning(&warning);
    }
    tree.update_journal(|journal| journal.revert = None)?;
    released_layers::collect_layers(tree)
}

/// Leaves the guest stopped if the snapshot has no usable memory image.
fn resume_from_memory(tree: &mut SnapshotTree, snapshot: &Snapshot, has_unmodified_disks: bool) -> Result<()> {
    let Some(path) = machine_state::find_memory_image(tree.host, snapshot)? else { return Ok(()) };
    let result = match has_unmodified_disks {
        true => machine_state::restore_memory(tree, &path),
        false => Err(anyhow!("the guest may have run since an interrupted run reverted its disks")),
    };
    match result {
        Err(error) if tree.host.was_connection_lost() || tree.host.context.check_cancellation().is_err() => {
            return Err(error);
        }
        Err(error) => tree.host.context.log_warning(&format!("the guest boots without its saved memory: {error:#}")),
        Ok(()) => {}
    }
    tree.reload_domain()
}

/// A disk has the size that it had in the snapshot, and its Volume may have grown since.
fn restore_capacities(tree: &SnapshotTree, revert: &PendingRevert) -> Result<()> {
    for disk in tree.list_disks()? {
        let Some(&capacity) = revert.capacities.get(&disk.target) else { continue };
        match (tree.domain.get_disk_capacity(&disk.target)? < capacity, &tree.live) {
            (false, _) => {}
            (true, Some(_)) => tree.domain.resize_disk(&disk.target, capacity)?,
            (true, None) => CopyDomain::resize_disk(tree.host, disk.build_standalone_disk(tree.host)?, capacity)?,
        }
    }
    Ok(())
}
