//! Reports in a preview what a clone copies, and refuses one that is certain to fail.
//!
//! Another resource of the same run may yet create the source or its host, or free up space, so those only warn.

use std::iter::successors;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use property_schema::PartialInputs;

use crate::framework::driver::moves::is_planned_object;
use crate::libvirt::{Host, ObjectHandle, PoolHandle, directory};
use crate::resources::volume::{Volume, clone_source, moves};
use crate::storage::lookup::ResolvedVolume;
use crate::storage::usage::{FileInfo, UsageGraph};
use crate::storage::{pool_constraints, volume_ids};
use crate::types::Size;

/// Bounds the walk of a backing chain, whose headers may form a cycle.
const MAX_CHAIN_LENGTH: usize = 200;

pub fn preview_clone(host: &Host, volume: &PartialInputs<Volume>, reference: &str) -> Result<()> {
    if host.ensure_connected().is_err() {
        return Ok(());
    }
    let warn = |reason: String| {
        host.context.log_warning(&format!("`cloneFrom` fails unless this run changes that first: {reason}"));
        Ok(())
    };
    let (other_host, id) = match clone_source::split_reference(host, reference) {
        Ok(parts) => parts,
        Err(error) => return warn(format!("{error:#}")),
    };
    let source_host = other_host.as_ref().unwrap_or(host);
    let candidates = volume_ids::find_matching_volumes(source_host, id)?;
    let [source] = &candidates[..] else {
        let is_planned = is_planned_object::<Volume>(source_host, id.rsplit('/').next().unwrap_or(id));
        let is_file = id.starts_with('/') && directory::check_file_exists(source_host, id)? != Some(false);
        let is_missing = candidates.is_empty() && !is_planned && !is_file;
        return if is_missing { warn(format!("{} has no volume `{id}`", source_host.uri)) } else { Ok(()) };
    };
    let format = source.get_verified_format(source_host)?;
    if !volume.is_unresolved(Volume::KEYS.encryption) {
        clone_source::check_encryption(volume, source.is_encrypted(source_host)?, other_host.is_some())?;
    }
    let graph = UsageGraph::load_for_volume(source_host, source)?;
    let users = graph.find_volume_users(source_host, source)?;
    let writer = match clone_source::find_writer(source_host, &graph, &users) {
        Ok(writer) => writer,
        Err(error) => return warn(format!("{error:#}")),
    };
    let top_path = writer.as_ref().map_or(source.get_path(), |writer| &writer.disk.location);
    let top_file = graph.get_file(top_path).filter(|_| top_path != source.get_path());
    let capacity = top_file.map_or(source.get_capacity(&format), |file| file.capacity_bytes);
    volume.resolve_size(capacity, "original")?;
    let copied_bytes = estimate_copied_bytes(&graph, source, top_file).min(capacity);
    let guest = writer.map(|writer| writer.domain).filter(|domain| domain.handle.was_running_at_lookup());
    if guest.is_some() || other_host.is_some() {
        let origin = guest.map(|guest| format!(" from the running guest `{}`, without a pause,", guest.name));
        let route = if other_host.is_some() { "through this machine" } else { "on the host" };
        let (bytes, origin) = (ByteSize(copied_bytes), origin.unwrap_or_default());
        host.context.log_info(&format!("up to {bytes} are copied{origin} {route}"));
    }
    let Some(pool) = find_running_pool(host, volume)? else { return Ok(()) };
    if pool_constraints::is_file_based(host, &pool)? {
        // The estimate includes allocated zeros, which the copy may skip.
        return moves::require_free_space(host, &pool, copied_bytes).or_else(|error| warn(format!("{error:#}")));
    }
    volume.reject_file_only_inputs(host, &pool)?;
    // A replacement under the same name frees the space of the old volume first.
    if pool.find_volume(volume.get_volume_name())?.is_none() && pool_constraints::has_stale_data(host, &pool)? {
        pool.refresh_pool(host)?;
        let size = volume.size.map_or(capacity, Size::to_bytes);
        moves::require_free_space(host, &pool, size).context("`cloneFrom`")?;
    }
    Ok(())
}

fn find_running_pool(host: &Host, volume: &PartialInputs<Volume>) -> Result<Option<PoolHandle>> {
    if volume.is_unresolved(Volume::KEYS.pool) {
        return Ok(None);
    }
    let name = volume.pool.as_ref().map_or("default", |pool| &pool.uuid_or_name);
    Ok(PoolHandle::list_running_pools(host)?.into_iter().find(|pool| pool.has_uuid_or_name(name)))
}

/// The allocation of the chain from `top_file`, an external snapshot's overlay, or else from `source`.
fn estimate_copied_bytes(graph: &UsageGraph, source: &ResolvedVolume, top_file: Option<&FileInfo>) -> u64 {
    let source_file = FileInfo::from_definition(&source.definition);
    let chain = successors(Some(top_file.unwrap_or(&source_file)), |file| {
        let path = &file.backing_file.as_ref()?.path;
        if *path == source_file.path { Some(&source_file) } else { graph.get_file(path) }
    });
    chain.take(MAX_CHAIN_LENGTH).map(|file| file.allocated_bytes).sum()
}
