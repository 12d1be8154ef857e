//! Moves a seed to another host. It is generated anew there, unless that host already has its file.

use anyhow::Result;
use pulumi_provider::Map;

use super::get_stored_volume;
use crate::framework::driver::Operation;
use crate::framework::driver::moves::{find_current_location, find_predecessor};
use crate::image::DiskFormat;
use crate::libvirt::{Host, ObjectHandle, PoolHandle};
use crate::resources::volume::Volume;
use crate::resources::volume::ownership::StoredVolume;
use crate::storage::incomplete_marker;
use crate::storage::lookup::ResolvedVolume;
use crate::storage::moves::content::has_same_content;
use crate::storage::moves::sharing::is_shared_location;
use crate::storage::record::VolumeRecord;

/// The volume of the seed that this run moves, with its host.
fn find_old_seed<'a>(host: &Host<'a>) -> Result<Option<(Host<'a>, ResolvedVolume)>> {
    let Some(predecessor) = find_predecessor(host) else { return Ok(None) };
    let old_host = host.get_other_host(predecessor.host.clone());
    Ok(ResolvedVolume::find_by_key(&old_host, &predecessor.id)?.map(|volume| (old_host, volume)))
}

/// Seeds have no links in their records, but an earlier seed has the same owner as the `old_seed`.
fn is_own_seed(host: &Host, volume: &ResolvedVolume, old_seed: Option<&(Host, ResolvedVolume)>) -> bool {
    let old_owner = old_seed.and_then(|(_, old)| Some(&old.record.as_ref()?.owner));
    volume.record.as_ref().is_some_and(|record| record.has_requester_as_owner(host, old_owner == Some(&record.owner)))
}

/// Whether the volume `id` is the resource's seed from before its last move.
pub fn can_take_over(host: &Host, id: &str) -> Result<bool> {
    let Some(volume) = ResolvedVolume::find_by_key(host, id)? else { return Ok(false) };
    Ok(is_own_seed(host, &volume, find_old_seed(host)?.as_ref()))
}

/// In a move, takes the volume `name` if it is the predecessor's file or a copy of it, and deletes it if a killed run
/// has left it. Returns the volume if it was taken.
pub fn reuse_or_delete_existing_seed(
    operation: &Operation,
    pool: &PoolHandle,
    name: &str,
) -> Result<Option<ResolvedVolume>> {
    let host = operation.host;
    if find_predecessor(host).is_none() {
        return Ok(None);
    }
    pool.refresh_pool(host)?;
    let Some(volume) = ResolvedVolume::from_handle(host, pool.find_volume(name)?)? else { return Ok(None) };
    let (path, pool_id, old_seed) = (volume.get_path(), pool.get_uuid()?.to_string(), find_old_seed(host)?);
    let is_own = is_own_seed(host, &volume, old_seed.as_ref());
    // It is the old file as this machine mounts it, or a copy for a migration by hand.
    if let Some((old_host, old)) = old_seed.as_ref().filter(|_| is_own || volume.record.is_none())
        && old_host.get_identity()? != host.get_identity()?
        && has_same_content((old_host, old), (host, &volume))?
    {
        let record = VolumeRecord::new(host.context.urn(), DiskFormat::Raw, true);
        record.write_required_record(host, path)?;
        incomplete_marker::delete_marker(host, pool, name)?;
        operation.record_partial_state(volume.get_key());
        operation.set_output(Volume::KEYS.pool_id, pool_id);
        operation.set_output(Volume::KEYS.identity, record.identity);
        return Ok(Some(volume));
    }
    if is_own || (volume.get_capacity("raw") == 0 && incomplete_marker::find_marker(host, pool, name)?.is_some()) {
        let (values, identity) = (Map::new(), volume.get_identity());
        StoredVolume { pool_id: &pool_id, name, path, identity, ..get_stored_volume(&values, volume.get_key()) }
            .delete_volume(host, true)?;
    }
    Ok(None)
}

/// Whether the old seed at `path` is also the file of the seed that has replaced it.
pub fn is_shared_with_successor(host: &Host, old_id: &str, path: &str) -> Result<bool> {
    let Some((uri, id)) = find_current_location(host, old_id) else { return Ok(false) };
    let new_host = host.get_other_host(uri);
    let Some(successor) = ResolvedVolume::find_by_key(&new_host, &id)? else { return Ok(false) };
    Ok(new_host.get_identity()? != host.get_identity()?
        && is_shared_location((&new_host, successor.get_path()), (host, path))?)
}
