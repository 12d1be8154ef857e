//! Matches a snapshot to the domain's present disks, and refuses a revert that cannot work.

use anyhow::{Context, Result, bail, ensure};

use super::disks::{Chain, Disk};
use super::snapshot::{Snapshot, resembles_qcow2_id};
use super::tree::SnapshotTree;
use super::{checks, machine_state, merge, modification_times};
use crate::libvirt::{DomainHandle, OBJECT_NOT_FOUND, directory};
use crate::resources::domain::disks::writers::Phase;
use crate::storage::attachments::read_attachments;
use crate::storage::snapshot_journal::Journal;

pub struct RevertPlan {
    pub snapshot: Snapshot,
    /// Each disk that goes back, with the same disk as the snapshot has it.
    pub reverted_disks: Vec<(Disk, Disk)>,
    /// The disks that were added since.
    pub kept_disks: Vec<Disk>,
    pub has_same_hardware: bool,
}

/// The disk of `disks` that was `saved` when `snapshot` was taken.
pub fn find_present_disk(
    tree: &SnapshotTree,
    snapshot: &Snapshot,
    saved: &Disk,
    disks: &[Disk],
) -> Result<Option<usize>> {
    if snapshot.is_internal() {
        return Ok(disks.iter().position(|disk| disk.path == saved.path));
    }
    // Two disks can share a base image, but not a layer that the guest has written.
    let mut written_paths: Vec<_> = read_attachments(&tree.persistent).into_iter().map(|disk| disk.location).collect();
    written_paths.extend(tree.journal.released_layers.iter().cloned());
    for snapshot in &tree.snapshots {
        written_paths.extend(snapshot.list_disks(tree.host)?.into_iter().map(|disk| disk.path));
    }
    let mut saved_paths = merge::list_layer_paths(tree, saved)?;
    saved_paths.retain(|path| written_paths.contains(path));
    for (index, disk) in disks.iter().enumerate() {
        if merge::list_layer_paths(tree, disk)?.iter().any(|path| saved_paths.contains(path)) {
            return Ok(Some(index));
        }
    }
    Ok(None)
}

impl RevertPlan {
    pub fn from_tree(tree: &SnapshotTree, name: &str, phase: Phase) -> Result<Self> {
        let snapshot = tree.find_snapshot(name).filter(|snapshot| snapshot.is_complete()).context(OBJECT_NOT_FOUND)?;
        let (mut kept_disks, mut reverted_disks) = (checks::list_capturable_disks(tree)?, Vec::new());
        checks::reject_checkpoints(tree)?;
        ensure!(
            !snapshot.is_internal() || !resembles_qcow2_id(name),
            "its name is a number, so libvirt could revert to another snapshot that has that id. While the guest is stopped, \
             find its id with `qemu-img snapshot -l`, and pass that to `qemu-img snapshot -a`"
        );
        for saved in snapshot.list_disks(tree.host)? {
            let (target, path) = (&saved.target, &saved.path);
            ensure!(
                directory::check_file_exists(tree.host, path)? != Some(false),
                "`{path}` has the snapshot of the disk `{target}`, and no longer exists; restore that file"
            );
            let Some(index) = find_present_disk(tree, snapshot, &saved, &kept_disks)? else {
                bail!(
                    "the guest no longer writes to `{path}`, which was its disk `{target}`. Attach that again, or merge the \
                     external snapshots above it with `virsh blockcommit`"
                );
            };
            let disk = kept_disks.remove(index);
            if snapshot.is_internal() {
                if let Some(reason) = checks::find_internal_blocker(tree, &disk, phase)? {
                    bail!("libvirt cannot revert to an internal snapshot, since {reason}; use `qemu-img snapshot -a`");
                }
            } else {
                ensure!(
                    disk.path != saved.path,
                    "the guest has been writing to `{path}`, as after `virsh blockcommit`, so that no longer has the \
                     snapshot's data; restore the disk from a backup"
                );
                modification_times::require_unmodified_chain(tree, &Chain::from_disk(&saved.element))?;
            }
            reverted_disks.push((disk, saved));
        }
        ensure!(!reverted_disks.is_empty(), "the snapshot has no disk; revert to it with `virsh snapshot-revert`");
        let previous = snapshot.get_persistent_definition().context(OBJECT_NOT_FOUND)?;
        // An interrupted revert may have replaced that definition by the one that the domain had then.
        let is_replaced = Journal::from_definition(previous)?
            .revert
            .is_some_and(|revert| revert.snapshot == name && !revert.has_same_hardware);
        let has_same_hardware = !is_replaced
            && reverted_disks.len() == tree.list_disks()?.len()
            && reverted_disks.iter().all(|(disk, saved)| disk.target == saved.target)
            && machine_state::has_same_hardware(previous, &tree.persistent);
        Ok(Self { snapshot: snapshot.clone(), reverted_disks, kept_disks, has_same_hardware })
    }

    /// The preview's warning. `is_domain_changing` if the same run changes the Domain first.
    pub fn describe_revert(&self, tree: &SnapshotTree, is_domain_changing: bool) -> Result<String> {
        let format_targets =
            |disks: Vec<&Disk>| disks.iter().map(|disk| format!("`{}`", disk.target)).collect::<Vec<_>>().join(", ");
        let mut text = format!(
            "the guest `{}` goes back to {} on these disks: {}",
            tree.get_domain_name(),
            self.snapshot.format_creation_time(),
            format_targets(self.reverted_disks.iter().map(|(disk, _)| disk).collect())
        );
        if !self.kept_disks.is_empty() {
            text +=
                &format!(". Those added since stay as they are: {}", format_targets(self.kept_disks.iter().collect()));
        }
        let will_run = tree.live.is_some() || DomainHandle::is_start_pending(&tree.persistent);
        let has_memory = machine_state::has_memory(tree.host, &self.snapshot)?;
        text += match (will_run, has_memory) {
            (false, _) => ". It stays stopped",
            (true, false) => ". It is shut down, and boots again",
            (true, true) if !self.has_same_hardware => {
                ". It is shut down, and boots again: its saved memory does not fit its present definition"
            }
            (true, true) if is_domain_changing => {
                ". It is shut down, and resumes from its saved memory, or boots again if this run changes its devices"
            }
            (true, true) => ". It is shut down, and resumes from its saved memory",
        };
        if will_run && self.has_same_hardware && has_memory && tree.persistent.has_path("devices/tpm") {
            text += ". With the memory its TPM is reverted too, which cannot be undone";
        }
        Ok(text + ". Its present disks are first saved as `undoSnapshotName`, which replaces any earlier one")
    }
}
