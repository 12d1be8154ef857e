//! Chooses the kind of a new snapshot, and refuses what cannot work before anything is modified.

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use property_schema::Scalar;

use super::disks::Disk;
use super::external::Overlay;
use super::snapshot::Snapshot;
use super::tree::SnapshotTree;
use super::{DomainSnapshot, files, internal, suspension};
use crate::libvirt::migration::location::RunState;
use crate::libvirt::{ObjectHandle, PoolHandle, directory};
use crate::resources::domain::disks::writers::Phase;
use crate::resources::domain::pending_changes::PendingChanges;
use crate::storage::snapshot_names::is_snapshot_file;
use crate::storage::usage::format_names;
use crate::storage::{lookup, root_squash};
use crate::types::{ObjectId, Size};

pub enum SnapshotPlan {
    /// The disks, and a qcow2 NVRAM.
    Internal(Vec<Disk>),
    /// The overlays, and the reason why the snapshot cannot be internal.
    External(Vec<Overlay>, String),
}

/// The disks that a snapshot of the domain captures. Fails if their files cannot be captured or switched now.
pub fn list_capturable_disks(tree: &SnapshotTree) -> Result<Vec<Disk>> {
    let (mut disks, domain) = (tree.list_disks()?, &tree.domain);
    if let Some(live) = &tree.live {
        ensure!(domain.is_persistent()?, "the domain is transient; make it persistent with `virsh define`");
        let live_disks = tree.list_live_disks()?;
        ensure!(
            live_disks.len() == disks.len() && live_disks.iter().all(|disk| disks.contains(disk)),
            "the running guest's disks differ from its persistent definition; restart the guest first"
        );
        ensure!(
            !live.has_path("devices/disk/mirror") || tree.journal.merge.is_some(),
            "a block job is copying one of the guest's disks; finish it, or end it with `virsh blockjob --abort`"
        );
    }
    tree.reject_managed_save()?;
    disks.retain(|disk| !disk.is_excluded());
    ensure!(!disks.is_empty(), "the domain has no writable disk; add one to its `disks`");
    for Disk { target, path, element } in &disks {
        let reason = match element.has_path("shareable") {
            true => "is `shareable`, and other guests would not follow it",
            false if !path.starts_with('/') => "is a network disk, which only its own storage can snapshot",
            false if element.get_attribute("device") == Some("lun") => "is a LUN that the guest accesses directly",
            false => continue,
        };
        bail!(
            "the disk `{target}` {reason}. To leave it out of all snapshots, add `<domain><devices><disk \
             snapshot='no'><target dev='{target}'/></disk></devices></domain>` to the Domain's `extraXml`"
        );
    }
    Ok(disks)
}

/// Why libvirt could not revert `disk` to an internal snapshot, which it does with `qemu-img` as root.
pub fn find_internal_blocker(tree: &SnapshotTree, disk: &Disk, phase: Phase) -> Result<Option<String>> {
    // The probe creates a file.
    let is_root_squashed = || match PoolHandle::find_by_file_path(tree.host, &disk.path)? {
        Some(pool) if pool.is_running()? => root_squash::is_root_squashed(tree.host, &pool),
        _ => Ok(false),
    };
    let reason = if !disk.is_file() || disk.element.get_value("driver/@type") != Some("qcow2") {
        "is not a qcow2 file"
    } else if disk.get_encryption().is_some() {
        "is encrypted"
    } else if is_snapshot_file(&disk.path) {
        "has the overlay of an external snapshot"
    } else if phase == Phase::Apply && is_root_squashed()? {
        "is on an NFS export with `root_squash`"
    } else {
        return Ok(None);
    };
    Ok(Some(format!("the disk `{}` {reason}", disk.target)))
}

pub fn reject_checkpoints(tree: &SnapshotTree) -> Result<()> {
    ensure!(
        !tree.domain.has_checkpoints(tree.host)?,
        "the domain has backup checkpoints, and its next incremental backup would be wrong; delete them with `virsh \
         checkpoint-delete`"
    );
    Ok(())
}

fn format_snapshot_names<'a>(snapshots: impl Iterator<Item = &'a Snapshot>) -> Option<String> {
    format_names("snapshot", &snapshots.map(|snapshot| snapshot.get_name().to_owned()).collect::<Vec<_>>())
}

impl DomainSnapshot {
    pub(super) fn plan_snapshot(&self, tree: &SnapshotTree, phase: Phase) -> Result<SnapshotPlan> {
        let mut disks = list_capturable_disks(tree)?;
        let incomplete_names = tree.list_incomplete_names()?;
        let complete =
            tree.snapshots.iter().filter(|snapshot| incomplete_names.iter().all(|name| name != snapshot.get_name()));
        // A revert to an internal snapshot would modify the backing file of an external one, so they are never mixed.
        let (internal, external): (Vec<_>, Vec<_>) = complete.clone().partition(|snapshot| snapshot.is_internal());
        let mut blocker = format_snapshot_names(external.into_iter()).map(|names| format!("it follows {names}"));
        for disk in &disks {
            blocker = find_internal_blocker(tree, disk, phase)?.or(blocker);
        }
        let Some(reason) = blocker else {
            self.check_memory(tree, &disks, files::get_directory(&disks[0].path))?;
            if let Some(nvram) = internal::find_qcow2_nvram(&tree.persistent) {
                let exists = directory::check_file_exists(tree.host, &nvram.path)?;
                ensure!(exists != Some(false), "the guest has no NVRAM yet; start it once");
                disks.push(nvram);
            }
            return Ok(SnapshotPlan::Internal(disks));
        };
        if let Some(names) = format_snapshot_names(internal.into_iter()) {
            bail!(
                "the snapshot must be external, since {reason}, and a revert to {names} would then corrupt it; delete that first"
            );
        }
        match tree.live {
            Some(_) => tree.require_writable_images()?,
            None => reject_checkpoints(tree)?,
        }
        for snapshot in complete {
            if let Some(disk) = snapshot.list_disks(tree.host)?.iter().find(|saved| disks.contains(saved)) {
                bail!(
                    "the guest writes to `{}`, as after `virsh blockcommit`, so the snapshot `{}` has lost its data; delete that first",
                    disk.path,
                    snapshot.get_name()
                );
            }
        }
        let build_overlay =
            |disk: &Disk| Ok(Overlay::new(&disk.target, disk, &self.get_overlay_directory(tree, disk)?));
        let overlays = disks.iter().map(build_overlay).collect::<Result<Vec<_>>>()?;
        self.check_memory(tree, &disks, files::get_directory(&overlays[0].path))?;
        Ok(SnapshotPlan::External(overlays, reason))
    }

    /// The directory of `disk`, or for a device that of `pool`.
    pub(super) fn get_overlay_directory(&self, tree: &SnapshotTree, disk: &Disk) -> Result<String> {
        if disk.is_file() {
            return Ok(files::get_directory(&disk.path).to_owned());
        }
        let name = self.pool.as_ref().map_or("default".to_owned(), ObjectId::to_string);
        let directory = lookup::get_running_pool(tree.host, &name).and_then(|pool| pool.get_directory(tree.host));
        directory
            .and_then(|directory| {
                directory.with_context(|| format!("the pool `{name}` holds no files; set `pool` to one that does"))
            })
            .with_context(|| format!("the disk `{}` is a device, so its overlay needs a pool", disk.target))
    }

    /// `directory` takes the memory image.
    fn check_memory(&self, tree: &SnapshotTree, disks: &[Disk], directory: &str) -> Result<()> {
        if self.include_memory != Some(true) {
            return Ok(());
        }
        let refuse = |reason: &str| bail!("`includeMemory`: {reason}, or remove `includeMemory`");
        let Some(live) = &tree.live else { return refuse("the guest is stopped, and has no memory to save; start it") };
        // A paused guest's QEMU would keep its disks closed afterwards.
        if tree.domain.get_run_state()? != RunState::Running && !live.has_path(suspension::MARKER_XPATH) {
            return refuse("the guest is paused; resume it");
        }
        if PendingChanges::from_domain(&tree.domain)?.needs_restart {
            return refuse(
                "the guest has changes that wait for a restart, so its memory would not fit them; restart it",
            );
        }
        let host_devices = ["devices/hostdev", "devices/interface[@type=hostdev]", "devices/filesystem"];
        if host_devices.iter().any(|xpath| live.has_path(xpath)) {
            return refuse("QEMU cannot save the state of `hostDevices` or `filesystems`; remove those");
        }
        if disks.len() < tree.list_disks()?.len() {
            return refuse("the memory would not match a disk that has `snapshot='no'`; include that disk");
        }
        if disks.iter().any(|disk| disk.get_encryption().is_some()) {
            return refuse("the memory image would have data of an encrypted disk in plaintext; detach that disk");
        }
        let memory = Size::parse(&format!("{}KiB", live.get_value("memory").unwrap_or("0"))).map_or(0, Size::to_bytes);
        match directory::query_free_bytes(tree.host, directory)? {
            Some(free_bytes) if free_bytes < memory => refuse(&format!(
                "`{directory}` has {} free, and the memory can take {}; free some space",
                ByteSize(free_bytes),
                ByteSize(memory)
            )),
            _ => Ok(()),
        }
    }
}
