//! External snapshots: the disk's file keeps the snapshot's data, and the guest writes to a new overlay.

use anyhow::{Context, Result, ensure};

use super::disks::{Chain, Disk, build_layer};
use super::files;
use super::snapshot::Snapshot;
use super::tree::{SnapshotTree, build_disk_entry};
use crate::libvirt::{CopyDomain, OBJECT_NOT_FOUND, ObjectHandle, parallel};
use crate::storage::snapshot_journal::Journal;
use crate::storage::usage;
use crate::xml::Element;

/// A new file above the top layer of `base`, for the guest's disk `target`.
pub struct Overlay {
    pub target: String,
    pub path: String,
    base: Disk,
}

impl Overlay {
    /// `directory` takes the overlay, whose name is random.
    pub fn new(target: &str, base: &Disk, directory: &str) -> Self {
        Self {
            target: target.to_owned(),
            path: files::generate_overlay_path(directory, &base.path),
            base: base.clone(),
        }
    }

    /// Its entry in the `<disks>` of a snapshot. It is encrypted like its base.
    pub fn build_entry(&self) -> Element {
        build_overlay_entry(&self.target, &self.path, self.base.get_encryption())
    }

    /// QEMU creates the file, since libvirt's storage driver cannot under `root_squash` or outside pools.
    fn create_file(&self, tree: &SnapshotTree) -> Result<()> {
        let copier = CopyDomain::open_writable_disk(tree.host, self.base.build_standalone_disk(tree.host)?)?;
        let (mut request, disk) = (Element::new("domainsnapshot"), copier.get_disk()?);
        let entry = self.build_entry().with_value("@name", disk.get_value("target/@dev").unwrap_or_default());
        request.get_or_insert("disks").append_child(entry);
        copier.to_handle().create_external_snapshot(&request, false)
    }
}

fn build_overlay_entry(target: &str, path: &str, encryption: Option<&Element>) -> Element {
    let mut entry = build_disk_entry(target, "external");
    Chain(vec![build_layer(path, "qcow2", encryption)]).write_to_disk(&mut entry);
    entry
}

/// Creates `overlays` for a stopped guest, and returns its persistent definition with them. They stay in the journal,
/// as files to delete, until [`switch_to_overlays`].
pub fn create_overlays(tree: &mut SnapshotTree, overlays: &[Overlay]) -> Result<Element> {
    tree.update_journal(|journal| journal.released_layers.extend(overlays.iter().map(|overlay| overlay.path.clone())))?;
    parallel::map(tree.host, overlays, |overlay| overlay.create_file(tree))?;
    usage::expire_file_scan(tree.host)?;
    let mut definition = tree.persistent.clone();
    for disk in definition.find_all_mut("devices/disk") {
        let Some(overlay) = overlays.iter().find(|overlay| disk.get_value("target/@dev") == Some(&overlay.target))
        else {
            continue;
        };
        let layer = build_layer(&overlay.path, "qcow2", overlay.base.get_encryption());
        Chain::from_disk(&overlay.base.element).with_top_layer(layer).write_to_disk(disk);
    }
    Ok(definition)
}

pub fn require_stopped_guest(tree: &SnapshotTree) -> Result<()> {
    ensure!(!tree.domain.is_running()?, "the guest was started during this run; run again");
    Ok(())
}

/// Stores the `definition` of [`create_overlays`], together with what `modify` changes in the journal.
pub fn switch_to_overlays(
    tree: &mut SnapshotTree,
    definition: Element,
    overlays: &[Overlay],
    modify: impl FnOnce(&mut Journal),
) -> Result<()> {
    require_stopped_guest(tree)?;
    tree.define_domain(definition, |journal| {
        journal.released_layers.retain(|path| overlays.iter().all(|overlay| overlay.path != *path));
        modify(journal);
    })
}

/// Calls [`set_current_snapshot`] after a delete. libvirt 11.3 crashes in a revert if no snapshot is current.
pub fn repair_current_snapshot(tree: &mut SnapshotTree) -> Result<()> {
    let name = tree.current_name.as_deref().or(tree.snapshots.last().map(Snapshot::get_name)).map(str::to_owned);
    name.map_or(Ok(()), |name| set_current_snapshot(tree, &name))
}

/// Makes the external snapshot `name` the current one, with the guest's present files as its overlays. libvirt's own
/// revert deletes the files that the current snapshot names, so it must name no layer that another snapshot needs.
pub fn set_current_snapshot(tree: &mut SnapshotTree, name: &str) -> Result<()> {
    let previous = tree.find_snapshot(name).context(OBJECT_NOT_FOUND)?;
    let (mut snapshot, disks) = (previous.clone(), tree.list_disks()?);
    snapshot.0.remove_path("revertDisks");
    for entry in snapshot.0.find_all_mut("disks/disk[@snapshot=external]") {
        let disk = disks.iter().find(|disk| entry.get_attribute("name") == Some(&disk.target) && disk.is_file());
        if let Some(disk) = disk.filter(|disk| entry.get_value("source/@file") != Some(&disk.path)) {
            *entry = build_overlay_entry(&disk.target, &disk.path, disk.get_encryption());
        }
    }
    if snapshot == *previous && tree.current_name.as_deref() == Some(name) {
        return Ok(());
    }
    tree.domain.define_snapshot(&snapshot.0, true)?;
    tree.reload_domain()
}
