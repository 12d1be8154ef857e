//! Keeps the data of a volume from before its last move, when the resource moves back to that volume's name.
//!
//! The engine either has yet to delete that volume, or has left it under `retainOnDelete`, and does not say which. So
//! the data gets another name, where only the engine's delete of the old state removes it. libvirt has no rename.

use anyhow::{Context, Result, ensure};

use super::copy::copy_on_host;
use super::{get_copied_bytes, require_free_space};
use crate::image::DiskFormat;
use crate::libvirt::{CopyDepth, CopyDomain, Host, OBJECT_NOT_FOUND, ObjectHandle};
use crate::resources::volume::ownership::StoredVolume;
use crate::storage::definition::build_volume_definition;
use crate::storage::lookup::ResolvedVolume;
use crate::storage::pool_type::PoolType;
use crate::storage::record::{Ownership, VolumeRecord};
use crate::storage::usage::normalize_path;
use crate::storage::{access, keyring, pool_constraints};
use crate::xml::Element;

/// The name and the path of the copy of the volume at `path` that had `identity`.
fn derive_location(path: &str, identity: &str) -> (String, String) {
    let (directory, name) = path.rsplit_once('/').unwrap_or_default();
    let name = format!("old-{identity:.8}-{name}");
    (name.clone(), format!("{directory}/{name}"))
}

fn build_copy_definition(host: &Host, volume: &ResolvedVolume, name: &str, length: u64) -> Result<Element> {
    // libvirt names a partition by its number.
    ensure!(
        pool_constraints::get_pool_type(host, &volume.pool)? != Some(PoolType::Disk),
        "a partition has no other name"
    );
    pool_constraints::adapt_definition(host, &volume.pool, &build_volume_definition(name, DiskFormat::Raw, length))
}

/// Refuses in a preview what [`create_old_copy`] would fail at.
pub(super) fn check_old_copy(host: &Host, volume: &ResolvedVolume) -> Result<()> {
    let (name, _) = derive_location(volume.get_path(), volume.get_identity().unwrap_or_default());
    // `create_old_copy` deletes an incomplete copy first.
    let incomplete = ResolvedVolume::from_handle(host, volume.pool.find_volume(&name)?)?;
    let required_bytes = get_copied_bytes(volume).saturating_sub(incomplete.as_ref().map_or(0, get_copied_bytes));
    build_copy_definition(host, volume, &name, volume.get_capacity("raw"))
        .and_then(|_| require_free_space(host, &volume.pool, required_bytes))
        .map_err(|error| explain_failed_copy(host, volume, error))
}

/// Copies the bytes of `volume` to a new volume of its pool, whose record has the same identity.
pub(super) fn create_old_copy(host: &Host, volume: &ResolvedVolume) -> Result<()> {
    let record = volume.record.clone().context(OBJECT_NOT_FOUND)?;
    let (name, path) = derive_location(volume.get_path(), &record.identity);
    let delete_copy = || volume.pool.find_volume(&name)?.map_or(Ok(()), |copy| copy.delete_volume(host));
    let write_copy = || {
        let copier = CopyDomain::open_disk(host, access::build_volume_disk(&volume.handle, "raw")?)?;
        let length = copier.get_capacity()?;
        let definition = build_copy_definition(host, volume, &name, length)?;
        // A killed run may have left an incomplete copy.
        delete_copy()?;
        VolumeRecord { moved_from: None, moved_to: None, content: None, ..record }
            .write_required_record(host, &path)?;
        keyring::set_volume_secret(host, &path, volume.secret)?;
        let copy = volume.pool.create_volume(&definition, false)?;
        copy_on_host(host, &copier, &access::build_slice_disk(&copy, length)?, CopyDepth::WholeChain)
    };
    if let Err(error) = write_copy() {
        // If this fails too, the record remains, by which the next run finds the copy.
        let _ = delete_copy()
            .and_then(|()| keyring::set_volume_secret(host, &path, None))
            .and_then(|()| VolumeRecord::delete_record(host, &path));
        return Err(explain_failed_copy(host, volume, error));
    }
    host.context.log_info(&format!(
        "its data from before the last move is now `{path}`, which stays only under `retainOnDelete`"
    ));
    Ok(())
}

fn explain_failed_copy(host: &Host, volume: &ResolvedVolume, error: anyhow::Error) -> anyhow::Error {
    anyhow::anyhow!(
        "`{}` has this volume's data from before its last move, which cannot be copied to another name in the pool \
         `{}`: {error:#}\nTo discard that data, run `{}`",
        volume.get_path(),
        volume.pool.get_name().unwrap_or_default(),
        host.format_virsh_command(&["vol-delete", volume.get_key()])
    )
}

impl StoredVolume<'_> {
    /// The name and the path of the copy that a move back to this volume's name has made of it.
    pub(in crate::resources::volume) fn find_old_copy(&self, host: &Host) -> Result<Option<(String, String)>> {
        let candidates = match self.identity {
            Some(identity) => vec![normalize_path(&derive_location(self.path, identity).1)],
            // The state of the first release has no identity to derive the name from.
            None => VolumeRecord::list_paths(host)?,
        };
        let suffix = format!("-{}", self.name);
        for path in candidates.iter().filter(|path| path.ends_with(&suffix)) {
            let Some(record) = VolumeRecord::read_record(host, path)? else { continue };
            let (name, expected_path) = derive_location(self.path, &record.identity);
            if *path == normalize_path(&expected_path) && self.get_ownership(host, Some(&record)) == Ownership::Owned {
                return Ok(Some((name, expected_path)));
            }
        }
        Ok(None)
    }

    pub(in crate::resources::volume) fn delete_old_copy(&self, host: &Host) -> Result<()> {
        let Some((name, path)) = self.find_old_copy(host)? else { return Ok(()) };
        StoredVolume { id: &path, name: &name, path: &path, is_stateful: false, ..*self }.delete_volume(host, false)
    }
}
