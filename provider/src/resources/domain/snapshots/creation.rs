//! Takes a snapshot.

use anyhow::{Context, Result, ensure};

use super::checks::SnapshotPlan;
use super::disks::Disk;
use super::external::{self, Overlay};
use super::internal::ImageSet;
use super::snapshot::{INCOMPLETE_DESCRIPTION, Snapshot};
use super::suspension::{Suspension, run_suspended};
use super::tree::{SnapshotTree, build_disk_entry, build_disk_list};
use super::{DomainSnapshot, deletion, files, machine_state};
use crate::libvirt::{DomainHandle, OBJECT_NOT_FOUND};
use crate::storage::snapshot_journal::Journal;
use crate::storage::snapshot_names::parse_undo_name;
use crate::storage::usage;
use crate::xml::Element;

/// Runs `capture`, which defines the snapshot `name` as incomplete, and then stores its `description`. Until then the
/// snapshot counts as absent, and the next operation on the domain deletes it.
fn create_snapshot_with(
    tree: &mut SnapshotTree,
    name: &str,
    description: Option<&str>,
    capture: impl FnOnce(&mut SnapshotTree) -> Result<()>,
) -> Result<()> {
    let result = capture(tree).and_then(|()| {
        tree.reload_domain()?;
        if parse_undo_name(name).is_none() {
            tree.update_journal(|journal| {
                journal.deleted_snapshots.remove(name);
                journal.snapshots.insert(name.to_owned(), None);
            })?;
        }
        let mut snapshot = tree.find_snapshot(name).context("another run has deleted the snapshot; run again")?.clone();
        machine_state::save_nvram(tree, &snapshot)?;
        // `virsh snapshot-revert` restores this definition, which must not bring back unfinished work.
        let mut definition = snapshot.get_persistent_definition().context(OBJECT_NOT_FOUND)?.clone();
        Journal { snapshots: tree.journal.snapshots.clone(), ..Journal::default() }
            .add_to_definition(&mut definition)?;
        DomainHandle::remove_start_marker(&mut definition);
        snapshot.set_persistent_definition(definition);
        snapshot.set_description(description);
        tree.redefine_snapshot(&snapshot)
    });
    result.inspect_err(|_| drop(deletion::delete_incomplete_snapshots(tree)))?;
    tree.reload_domain()
}

/// Captures `disks` in an internal snapshot. `run_capture` receives the snapshot and the call that captures them.
pub fn create_internal_snapshot(
    tree: &mut SnapshotTree,
    (name, description): (&str, Option<&str>),
    (disks, images): (&[Disk], ImageSet),
    run_capture: impl FnOnce(&SnapshotTree, &Snapshot, &dyn Fn() -> Result<()>) -> Result<()>,
) -> Result<()> {
    ensure!(
        !images.iter_snapshot_presence(name).any(|is_present| is_present),
        "a disk already has an internal snapshot named `{name}`, which libvirt does not list. Choose another `name`, or \
         delete that with `qemu-img snapshot -d` while the guest is stopped"
    );
    create_snapshot_with(tree, name, description, move |tree| {
        let entries = disks.iter().map(|disk| build_disk_entry(&disk.target, "internal")).collect();
        let snapshot = tree.build_snapshot(name, Some(INCOMPLETE_DESCRIPTION), entries)?;
        tree.domain.define_snapshot(&snapshot.0, true)?;
        let _permit = tree.host.acquire_snapshot_permit()?;
        run_capture(tree, &snapshot, &|| images.create_snapshot(name))
    })
}

/// Defines an external snapshot of a stopped guest's present files.
pub fn create_external_metadata(
    tree: &mut SnapshotTree,
    (name, description): (&str, Option<&str>),
    overlays: &[Overlay],
    switch_disks: impl FnOnce(&mut SnapshotTree) -> Result<()>,
) -> Result<()> {
    create_snapshot_with(tree, name, description, |tree| {
        let entries = overlays.iter().map(Overlay::build_entry).collect();
        tree.domain.define_snapshot(&tree.build_snapshot(name, Some(INCOMPLETE_DESCRIPTION), entries)?.0, true)?;
        switch_disks(tree)
    })
}

/// The request for an external snapshot of the running guest with the `live` definition.
fn build_request(name: &str, live: &Element, overlays: &[Overlay], memory_path: Option<&str>) -> Element {
    let mut request =
        Element::new("domainsnapshot").with_value("name", name).with_value("description", INCOMPLETE_DESCRIPTION);
    request.append_child(build_disk_list(live, overlays.iter().map(Overlay::build_entry).collect()));
    memory_path.into_iter().for_each(|path| request.set_value("memory[@snapshot=external]/@file", path));
    request
}

impl DomainSnapshot {
    pub(super) fn create_snapshot(&self, tree: &mut SnapshotTree, plan: SnapshotPlan) -> Result<()> {
        let name = self.get_name();
        let name_and_description = (name, self.description.as_deref());
        match (plan, tree.live.clone()) {
            (SnapshotPlan::Internal(disks), live) => {
                let images = ImageSet::open_disks(tree, &disks)?;
                create_internal_snapshot(tree, name_and_description, (&disks, images), |tree, snapshot, capture| {
                    match &live {
                        None => capture(),
                        Some(live) if self.include_memory == Some(true) => {
                            save_with_memory(tree, snapshot, live, capture)
                        }
                        Some(_) => self.run_quiesced(tree, capture),
                    }
                })
            }
            (SnapshotPlan::External(overlays, _), None) => {
                create_external_metadata(tree, name_and_description, &overlays, |tree| {
                    let definition = external::create_overlays(tree, &overlays)?;
                    external::switch_to_overlays(tree, definition, &overlays, |_| {})
                })
            }
            (SnapshotPlan::External(overlays, _), Some(live)) => {
                create_snapshot_with(tree, name, name_and_description.1, |tree| {
                    let memory_path =
                        (self.include_memory == Some(true)).then(|| files::get_memory_path(&overlays[0].path));
                    let request = build_request(name, &live, &overlays, memory_path.as_deref());
                    let _permit = tree.host.acquire_snapshot_permit()?;
                    let capture = || tree.domain.create_external_snapshot(&request, true);
                    let result = if memory_path.is_some() { capture() } else { self.run_quiesced(tree, &capture) };
                    usage::expire_file_scan(tree.host).and(result)
                })
            }
        }
    }

    /// Runs `capture` with the guest's file systems frozen, as `quiesce` selects.
    fn run_quiesced(&self, tree: &SnapshotTree, capture: &dyn Fn() -> Result<()>) -> Result<()> {
        if self.quiesce == Some(false) {
            return capture();
        }
        let skip_freeze = |error: anyhow::Error| {
            if tree.host.was_connection_lost() {
                return Err(error);
            }
            ensure!(
                self.quiesce.is_none(),
                "`quiesce`: {error:#}\nRun qemu-guest-agent in the guest, or remove `quiesce`"
            );
            let message =
                format!("the disks are captured as after a power failure, since nothing was frozen: {error:#}");
            tree.host.context.log_info(&message);
            Ok(())
        };
        match tree.domain.ping_agent() {
            Ok(()) => {
                run_suspended(tree, Suspension::Freeze, |frozen| frozen.or_else(skip_freeze).and_then(|()| capture()))
            }
            Err(error) => skip_freeze(error).and_then(|()| capture()),
        }
    }
}

/// libvirt's own internal snapshot with memory is refused for a raw NVRAM, and reverts the disks only with the memory.
fn save_with_memory(
    tree: &SnapshotTree,
    snapshot: &Snapshot,
    live: &Element,
    capture: &dyn Fn() -> Result<()>,
) -> Result<()> {
    let request =
        build_request(snapshot.get_name(), live, &[], machine_state::get_memory_path(tree.host, snapshot)?.as_deref());
    // In this order, since QEMU closes the disks for writing when it has saved the memory.
    let save = || {
        capture()?;
        tree.host.context.report_status(|| "saving the guest's memory".into());
        tree.domain.create_external_snapshot(&request, false)
    };
    run_suspended(tree, Suspension::Pause, |paused| paused.and_then(|()| save()))
}
