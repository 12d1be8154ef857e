//! The parts of a snapshot beside its disks: the memory image and the copy of the NVRAM.

use anyhow::Result;

use super::disks::Chain;
use super::snapshot::Snapshot;
use super::tree::SnapshotTree;
use super::{files, internal, suspension};
use crate::libvirt::{Host, directory};
use crate::resources::domain::firmware;
use crate::storage::backing_chain;
use crate::xml::Element;

fn get_domain_id(snapshot: &Snapshot) -> &str {
    snapshot.0.get_value("domain/uuid").unwrap_or_default()
}

/// The path that the memory image of `snapshot` has if there is one. An internal snapshot's is beside its first disk.
pub fn get_memory_path(host: &Host, snapshot: &Snapshot) -> Result<Option<String>> {
    if !snapshot.is_internal() {
        return Ok(snapshot.0.get_value("memory/@file").map(str::to_owned));
    }
    let disk = snapshot.list_disks(host)?.into_iter().next().filter(|disk| disk.is_file());
    Ok(disk
        .map(|disk| files::derive_path(files::get_directory(&disk.path), get_domain_id(snapshot), snapshot, "memory")))
}

pub fn find_memory_image(host: &Host, snapshot: &Snapshot) -> Result<Option<String>> {
    let Some(path) = get_memory_path(host, snapshot)? else { return Ok(None) };
    Ok(directory::check_file_exists(host, &path)?.unwrap_or(!snapshot.is_internal()).then_some(path))
}

pub fn has_memory(host: &Host, snapshot: &Snapshot) -> Result<bool> {
    Ok(snapshot.has_internal_memory() || find_memory_image(host, snapshot)?.is_some())
}

/// Whether a guest with the persistent `definition` can run from the memory of a snapshot that had `previous`.
pub fn has_same_hardware(previous: &Element, definition: &Element) -> bool {
    let reduce_definition = |definition: &Element| {
        let mut definition = definition.clone();
        definition
            .remove_children(|child| ["metadata", "title", "description", "readableFiles"].contains(&&*child.name));
        // The caller has matched the writable disks, whose layers a snapshot changes.
        for disk in definition.find_all_mut("devices/disk").into_iter().filter(|disk| !disk.has_path("readonly")) {
            Chain(vec![Element::default()]).write_to_disk(disk);
        }
        definition.name.clear();
        definition
    };
    reduce_definition(previous).is_equivalent(&reduce_definition(definition))
}

/// Runs the stopped guest from the memory image at `path`, on the disks of its persistent definition.
pub fn restore_memory(tree: &SnapshotTree, path: &str) -> Result<()> {
    let (mut definition, disks) = (tree.host.read_memory_definition(path)?, tree.list_disks()?);
    definition.remove_path(suspension::MARKER_XPATH);
    for saved_disk in definition.find_all_mut("devices/disk") {
        let disk = disks.iter().find(|disk| saved_disk.get_value("target/@dev") == Some(&disk.target));
        disk.into_iter().for_each(|disk| Chain::from_disk(&disk.element).write_to_disk(saved_disk));
    }
    backing_chain::grant_running_guest_access(tree.host, &mut definition)?;
    tree.host.context.report_status(|| "restoring the guest's memory".into());
    tree.host.restore_memory(path, &definition)
}

/// The paths of the guest's NVRAM and of its copy for `snapshot`. `None` if it has none, or `snapshot` is stored in it.
fn get_nvram_paths(tree: &SnapshotTree, snapshot: &Snapshot) -> Result<Option<(String, String)>> {
    let mut definition = tree.persistent.clone();
    firmware::pin_nvram_path(tree.host, &tree.domain, &mut definition)?;
    let is_copied = !snapshot.is_internal() || internal::find_qcow2_nvram(&definition).is_none();
    let path = firmware::get_nvram_path(&definition).filter(|path| is_copied && directory::is_listable(path));
    Ok(path.map(|path| (path.to_owned(), derive_nvram_copy_path(path, snapshot))))
}

fn derive_nvram_copy_path(nvram_path: &str, snapshot: &Snapshot) -> String {
    files::derive_path(files::get_directory(nvram_path), get_domain_id(snapshot), snapshot, "nvram")
}

fn copy_nvram_file(host: &Host, source: &str, destination: &str) -> Result<()> {
    let variables = directory::read_file(host, source, firmware::MAX_NVRAM_BYTES)?;
    variables.map_or(Ok(()), |variables| directory::write_file(host, destination, &variables))
}

/// An upgrade can revoke the old boot loader in the UEFI variables, so the old disks need the old variables.
pub fn save_nvram(tree: &SnapshotTree, snapshot: &Snapshot) -> Result<()> {
    get_nvram_paths(tree, snapshot)?.map_or(Ok(()), |(nvram, copy)| copy_nvram_file(tree.host, &nvram, &copy))
}

/// Keeps the present variables if `snapshot` has no copy, or had other firmware.
pub fn restore_nvram(tree: &SnapshotTree, snapshot: &Snapshot) -> Result<()> {
    let previous = snapshot.get_persistent_definition().cloned().unwrap_or_default();
    let has_same_firmware = ["os/loader", "os/firmware"].into_iter().all(|xpath| {
        match (previous.find_all(xpath).pop(), tree.persistent.find_all(xpath).pop()) {
            (Some(old), Some(new)) => old.is_equivalent(new),
            (old, new) => old == new,
        }
    });
    let paths = get_nvram_paths(tree, snapshot)?.filter(|_| has_same_firmware);
    paths.map_or(Ok(()), |(nvram, copy)| copy_nvram_file(tree.host, &copy, &nvram))
}

/// Deletes the memory image and the NVRAM copy of `snapshot`.
pub fn delete_files(tree: &SnapshotTree, snapshot: &Snapshot) -> Result<()> {
    let previous_nvram = snapshot.get_persistent_definition().and_then(firmware::get_nvram_path);
    let nvram_copy = match previous_nvram.filter(|path| directory::is_listable(path)) {
        Some(path) => Some(derive_nvram_copy_path(path, snapshot)),
        None => get_nvram_paths(tree, snapshot)?.map(|(_, copy)| copy),
    };
    find_memory_image(tree.host, snapshot)?
        .iter()
        .chain(&nvram_copy)
        .try_for_each(|path| files::delete_file(tree.host, path))
}
