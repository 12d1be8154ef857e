//! Resolves and normalizes the forms of a volume id.
//!
//! The `id` of a resource from `.get()` is the argument that the program passed. So an input that takes a volume's id
//! accepts every import form, and two forms of the same volume compare equal.

use std::collections::BTreeSet;

use anyhow::Result;
use pulumi_provider::{Map, Value};

use super::lookup::ResolvedVolume;
use crate::libvirt::{Host, IgnoreNotFound, ObjectHandle, PoolHandle};
use crate::types::HostUri;

const VOLUME_ID_INPUTS: [&str; 5] = ["volumeId", "baseVolumeId", "cloudInitDiskId", "ignitionId", "combustionId"];

/// The volumes that match `id`. Only a name without a pool can match several.
pub fn find_matching_volumes(host: &Host, id: &str) -> Result<Vec<ResolvedVolume>> {
    let id = match HostUri::split_qualified_id(id) {
        Ok((None, id)) => id,
        // Paths and names are not unique across hosts.
        Ok((Some(uri), id)) if uri.clone().strip_password() == host.uri => id,
        _ => return Ok(Vec::new()),
    };
    if let Some(volume) = ResolvedVolume::find_by_key(host, id)? {
        return Ok(vec![volume]);
    }
    if id.starts_with('/') {
        if let Some(pool) = PoolHandle::find_by_file_path(host, id)?
            && pool.is_running()?
        {
            pool.refresh_pool(host)?;
        }
        return Ok(ResolvedVolume::find_by_path(host, id)?.into_iter().collect());
    }
    let (pool_name, name) = id.split_once('/').unwrap_or(("", id));
    let find_in_pool = |pool: &PoolHandle| {
        if pool.find_volume(name)?.is_none() {
            // A refresh error is ignored unless `id` names the pool.
            pool.refresh_pool(host).or_else(|error| {
                if pool_name.is_empty() && !host.was_connection_lost() { Ok(()) } else { Err(error) }
            })?;
        }
        ResolvedVolume::from_handle(host, pool.find_volume(name)?)
    };
    let mut volumes = Vec::new();
    for pool in PoolHandle::list_running_pools(host)? {
        if pool_name.is_empty() || pool.has_uuid_or_name(pool_name) {
            volumes.extend(find_in_pool(&pool).ignore_inactive()?.flatten());
        }
    }
    Ok(volumes)
}

/// Rewrites each volume id in `values` to the form that `desired` has. The host is queried only if the ids differ.
pub fn normalize_volume_ids(host: &Host, values: &mut Map, desired: &Map) -> Result<()> {
    let (current_ids, desired_ids) = (collect_volume_ids(values), collect_volume_ids(desired));
    let resolve_keys = |id| -> Result<BTreeSet<_>> {
        Ok(find_matching_volumes(host, id)?.iter().map(|volume| volume.get_key().to_owned()).collect())
    };
    for current_id in current_ids.difference(&desired_ids) {
        // Different paths are different volumes.
        for desired_id in desired_ids
            .difference(&current_ids)
            .filter(|desired_id| !(desired_id.starts_with('/') && current_id.starts_with('/')))
        {
            if !resolve_keys(desired_id)?.is_disjoint(&resolve_keys(current_id)?) {
                visit_volume_ids(values, &mut |id| {
                    if id == current_id {
                        desired_id.clone_into(id);
                    }
                });
                break;
            }
        }
    }
    Ok(())
}

fn collect_volume_ids(values: &Map) -> BTreeSet<String> {
    let mut volume_ids = BTreeSet::new();
    visit_volume_ids(&mut values.clone(), &mut |id| volume_ids.extend([id.clone()]));
    volume_ids
}

fn visit_volume_ids(values: &mut Map, visitor: &mut dyn FnMut(&mut String)) {
    for (name, value) in values {
        match value {
            Value::Text(id) if VOLUME_ID_INPUTS.contains(&name.as_str()) => visitor(id),
            Value::List(items) => items.iter_mut().for_each(|item| {
                if let Value::Object(fields) = item {
                    visit_volume_ids(fields, visitor);
                }
            }),
            _ => {}
        }
    }
}
