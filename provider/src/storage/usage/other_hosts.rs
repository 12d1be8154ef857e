//! Finds the users of a file that its own libvirt daemon cannot see: guests of other hosts that mount the same storage.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::Result;
use parking_lot::Mutex;

use super::file_index::{get_parent_directory, list_directory};
use super::{UsageGraph, normalize_path};
use crate::libvirt::{CopyDomain, Host, KnownMessage, PoolHandle, directory, parallel};
use crate::storage::access;
use crate::storage::lookup::ResolvedVolume;
use crate::types::HostUri;

/// The pairs of a directory and another host's URI that need no further query in this run.
#[derive(Default)]
struct SkippedHosts(Mutex<HashSet<(String, String)>>);

/// For a directory and another host's URI, whether that host mounts the directory too.
#[derive(Default)]
struct SharedDirectories(Mutex<HashMap<(String, String), bool>>);

/// The hosts that this run has connected to and that have the file at `path` in a pool. A destroy does not reveal
/// other hosts to this process in time, so the volume's state stores them.
pub fn find_sharing_hosts(host: &Host, path: &str) -> Result<Vec<HostUri>> {
    let mut others = host.list_other_hosts();
    others.retain(Host::has_connected);
    let Some((parent, name)) = path.rsplit_once('/').filter(|_| !others.is_empty()) else { return Ok(Vec::new()) };
    let read_timestamps = |host: &Host, parent: &str| -> Result<_> {
        let path = normalize_path(&format!("{parent}/{name}"));
        let files = match directory::check_file_exists(host, &path)? {
            Some(true) => list_directory(host, parent)?,
            _ => Vec::new(),
        };
        Ok(files.into_iter().find(|file| file.path == path).and_then(|file| file.timestamps))
    };
    let has_file = |other: &Host| -> Result<bool> {
        for pool in PoolHandle::list_pools(other)? {
            let timestamps = pool.get_directory(other)?.map_or(Ok(None), |path| read_timestamps(other, &path))?;
            if timestamps.is_some() && timestamps == read_timestamps(host, parent)? {
                return Ok(true);
            }
        }
        Ok(false)
    };
    let shared = host.get_cache::<SharedDirectories>()?;
    let get_uri_if_shared = |other: &Host| {
        let key = (parent.to_owned(), other.uri.to_string());
        let cached = shared.0.lock().get(&key).copied();
        // An error of another host does not fail this volume.
        let is_shared = cached.unwrap_or_else(|| has_file(other).unwrap_or(false));
        shared.0.lock().insert(key, is_shared);
        Ok(is_shared.then(|| other.uri.clone()))
    };
    Ok(parallel::map(host, &others, get_uri_if_shared)?.into_iter().flatten().collect())
}

/// Describes the users of `volume` on the other hosts known to this run. `graph` is that of the volume's own host.
pub fn find_users_on_other_hosts(host: &Host, graph: &UsageGraph, volume: &ResolvedVolume) -> Result<Option<String>> {
    let file = graph.get_volume_file_info(volume);
    let Some(directory) = get_parent_directory(&file.path) else { return Ok(None) };
    let skipped = host.get_cache::<SkippedHosts>()?;
    let get_key = |other: &Host| (directory.to_owned(), other.uri.to_string());
    let mut others = host.list_other_hosts();
    others.retain(|other| !skipped.0.lock().contains(&get_key(other)));
    let siblings = graph.files.get_directory_files(directory).iter().chain([&file]);
    let timestamps: HashSet<_> = siblings.filter_map(|file| file.timestamps.as_ref()).collect();

    let find_users = |other: &Host| {
        let skip_host = || skipped.0.lock().insert(get_key(other));
        match other.get_identity() {
            Ok(identity) if identity != host.get_identity()? => {}
            result => {
                if let (true, Err(error)) = (skip_host(), result) {
                    host.context.log_warning(&format!(
                        "stopped guests of {} were not checked for this volume: {error}",
                        other.uri
                    ));
                }
                return Ok(None);
            }
        }
        let graph = UsageGraph::load_graph(other, &[])?;
        if !graph
            .files
            .list_files()
            .any(|file| file.timestamps.as_ref().is_some_and(|times| timestamps.contains(times)))
        {
            skip_host();
            return Ok(None);
        }
        let links = graph.find_links(other, &file, &BTreeSet::new(), || Ok(volume.is_created_by_provider()))?;
        let users = graph.collect_users(other, links, BTreeSet::new())?;
        let described = users.describe_guests(|_, _| true).or(users.describe_overlays());
        Ok(described.map(|users| format!("{users} on {}", other.uri)))
    };
    Ok(parallel::map(host, &others, find_users)?.into_iter().flatten().next())
}

/// Whether any QEMU process has the file at `path` open. Image locks apply across the clients of a network file system.
/// Fails if this host's QEMU cannot open the file.
pub fn is_locked_by_qemu(host: &Host, path: &str, may_change_owner: bool) -> Result<bool> {
    let detect_lock_error = |result: Result<CopyDomain>| match result {
        Err(error) if KnownMessage::ImageLocked.matches_error(&error) => Ok(true),
        result => result.map(|_| false),
    };
    let disk = access::build_raw_disk(path);
    let mut writable_disk = disk.clone();
    if may_change_owner {
        writable_disk.remove_path("source/seclabel");
    }
    // A read-only open also conflicts with a writer's lock.
    detect_lock_error(CopyDomain::open_writable_disk(host, writable_disk)).or_else(|error| {
        if host.was_connection_lost() { Err(error) } else { detect_lock_error(CopyDomain::open_disk(host, disk)) }
    })
}
