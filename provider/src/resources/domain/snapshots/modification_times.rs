//! Detects by modification times whether a file has been written since the provider last saw it.
//!
//! `virsh blockcommit` writes into the file of an external snapshot, and leaves that snapshot's metadata as it was.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use super::disks::Chain;
use super::files;
use super::tree::SnapshotTree;
use crate::libvirt::Host;

/// The time of each of `paths`, or an empty string for a missing file and for a device, whose time is unreliable.
pub fn read_mtimes<'a>(host: &Host, paths: impl IntoIterator<Item = &'a String>) -> Result<BTreeMap<String, String>> {
    let read_mtime = |path: &String| {
        let file = if path.starts_with("/dev/") { None } else { files::read_file_status(host, path)? };
        let mtime = file.and_then(|file| file.timestamps).map(|timestamps| timestamps.get_mtime().to_owned());
        Ok((path.clone(), mtime.unwrap_or_default()))
    };
    paths.into_iter().map(read_mtime).collect()
}

/// Removes the times of the unmodified layers from the journal, since the provider itself may now write to those.
pub fn forget_unmodified_layers(tree: &mut SnapshotTree) -> Result<()> {
    let actual = read_mtimes(tree.host, tree.journal.layer_mtimes.keys())?;
    tree.update_journal(|journal| journal.layer_mtimes.retain(|path, mtime| actual[path] != *mtime))
}

/// Stores the time of each external snapshot's layer that has none.
pub fn record_layers(tree: &mut SnapshotTree) -> Result<()> {
    let mut disks = Vec::new();
    for snapshot in tree.snapshots.iter().filter(|snapshot| !snapshot.is_internal()) {
        disks.extend(snapshot.list_disks(tree.host)?);
    }
    let mut mtimes = read_mtimes(tree.host, disks.iter().map(|disk| &disk.path))?;
    mtimes.retain(|_, mtime| !mtime.is_empty());
    let is_needed =
        |path: &String| disks.iter().any(|disk| Chain::from_disk(&disk.element).find_layer_index(path).is_some());
    tree.update_journal(|journal| {
        mtimes.extend(std::mem::take(&mut journal.layer_mtimes).into_iter().filter(|(path, _)| is_needed(path)));
        journal.layer_mtimes = mtimes;
    })
}

/// Fails if a layer of `chain` has been written outside Pulumi.
pub fn require_unmodified_chain(tree: &SnapshotTree, chain: &Chain) -> Result<()> {
    let recorded = &tree.journal.layer_mtimes;
    let actual = read_mtimes(tree.host, recorded.keys().filter(|path| chain.find_layer_index(path).is_some()))?;
    let Some((path, _)) = actual.iter().find(|(path, mtime)| recorded[*path] != **mtime) else { return Ok(()) };
    bail!(
        "`{path}` was modified outside Pulumi, as by `virsh blockcommit`, so it no longer has the snapshot's data; restore \
         the disk from a backup. If only its timestamp has changed, run `{}` on the host",
        shell_words::join(["touch", "-m", "-d", &format!("@{}", recorded[path]), path])
    )
}
