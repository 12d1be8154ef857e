//! The names of the files that snapshots add to a host, and access to files that need not be in a pool.

use std::path::Path;

use anyhow::Result;

use super::snapshot::Snapshot;
use crate::libvirt::{Host, ObjectHandle, PoolHandle, SecretHandle, VolumeHandle, directory};
use crate::storage::root_squash;
use crate::storage::snapshot_names::{build_path, generate_token};
use crate::storage::usage::{self, FileInfo};

pub fn get_directory(path: &str) -> &str {
    path.rsplit_once('/').unwrap_or_default().0
}

/// Under AppArmor, libvirt reads the header of a file with this extension in any directory.
pub fn generate_overlay_path(directory: &str, base_path: &str) -> String {
    build_path(directory, base_path, &generate_token(), "qcow2")
}

/// The path of the memory image that belongs with the overlay at `overlay_path`.
pub fn get_memory_path(overlay_path: &str) -> String {
    Path::new(overlay_path).with_extension("memory").display().to_string()
}

/// The path in `directory` of the file of `snapshot` with this `extension`. libvirt's metadata has no field for it.
pub fn derive_path(directory: &str, domain_id: &str, snapshot: &Snapshot, extension: &str) -> String {
    let digest = SecretHandle::derive_uuid(&format!("{}/{}", snapshot.get_timestamp(), snapshot.get_name()));
    build_path(directory, domain_id, &digest.to_string()[..8], extension)
}

/// The present size and timestamps of the file or device at `path`.
pub fn read_file_status(host: &Host, path: &str) -> Result<Option<FileInfo>> {
    match VolumeHandle::find_by_path(host, path)? {
        Some(volume) => Ok(volume.get_xml()?.as_ref().map(FileInfo::from_definition)),
        None => usage::read_file_info(host, path),
    }
}

/// Succeeds if the file at `path` does not exist.
pub fn delete_file(host: &Host, path: &str) -> Result<()> {
    // Only the export's own pool deletes files as QEMU's user.
    if let Some(pool) = PoolHandle::find_by_file_path(host, path)?
        && pool.is_running()?
        && root_squash::is_root_squashed(host, &pool)?
    {
        pool.force_refresh_pool(host)?;
    }
    match VolumeHandle::find_by_path(host, path)? {
        Some(volume) => volume.delete_volume(host)?,
        None => directory::delete_file(host, path)?,
    }
    usage::remove_file(host, path)
}
