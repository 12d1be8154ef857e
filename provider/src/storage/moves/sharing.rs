//! Recognizes storage that two hosts share. Equal names prove nothing, so without evidence it is not shared.

use anyhow::Result;

use crate::libvirt::{Host, PoolHandle};
use crate::storage::lookup::ResolvedVolume;
use crate::storage::usage::{self, DefinitionKind, UsageGraph};

/// The prefixes of the device paths that contain a globally unique id.
const UNIQUE_DEVICE_PREFIXES: [&str; 4] =
    ["/dev/disk/by-id/wwn-", "/dev/disk/by-id/scsi-3", "/dev/disk/by-id/dm-uuid-", "/dev/disk/by-path/ip-"];

/// A path or a URL, with its host.
pub type Location<'a> = (&'a Host<'a>, &'a str);

/// Whether a write to one location is a write to the other.
pub fn is_shared_location((first_host, first): Location, (second_host, second): Location) -> Result<bool> {
    if first_host.get_identity()? == second_host.get_identity()? {
        return Ok(first == second);
    }
    if !first.starts_with('/') || UNIQUE_DEVICE_PREFIXES.iter().any(|prefix| first.starts_with(prefix)) {
        return Ok(first == second && !has_host_local_server(first));
    }
    if first.starts_with("/dev/") {
        // The key of a logical volume is its UUID, and that of a LUN its serial number.
        let find_key = |host, path| {
            let volume = ResolvedVolume::find_by_path(host, path)?;
            anyhow::Ok(volume.map(|volume| volume.get_key().to_owned()).filter(|key| !key.starts_with('/')))
        };
        let key = find_key(first_host, first)?;
        return Ok(key.is_some() && key == find_key(second_host, second)?);
    }
    let export = find_export_location(first_host, first)?;
    if export.is_some() && export == find_export_location(second_host, second)? {
        return Ok(true);
    }
    is_shared_file((first_host, first), (second_host, second))
}

/// Whether the server in `location` is another one for each host.
fn has_host_local_server(location: &str) -> bool {
    ["://localhost", "://127.", "://::1", ":///", "ip-127."].iter().any(|pattern| location.contains(pattern))
}

/// The URL of the file at `path`, if it is in a running `netfs` pool.
fn find_export_location(host: &Host, path: &str) -> Result<Option<String>> {
    let (Some(pool), Some((_, name))) = (PoolHandle::find_by_file_path(host, path)?, path.rsplit_once('/')) else {
        return Ok(None);
    };
    let (definition, is_listed) = (pool.get_cached_xml(host)?, ResolvedVolume::find_by_path(host, path)?.is_some());
    let export = definition.get_value("source/host/@name").zip(definition.get_value("source/dir/@path"));
    let location = export.map(|(server, directory)| format!("nfs://{server}{directory}/{name}"));
    Ok(location.filter(|location| is_listed && !has_host_local_server(location)))
}

/// No copy has the `ctime` of its original. A file that a guest keeps writing is recognized by QEMU's image lock.
pub fn is_shared_file((first_host, first): Location, (second_host, second): Location) -> Result<bool> {
    let read_timestamps = |host, path| anyhow::Ok(usage::read_file_info(host, path)?.and_then(|file| file.timestamps));
    let before = read_timestamps(first_host, first)?;
    let (Some(_), Some(other)) = (&before, read_timestamps(second_host, second)?) else { return Ok(false) };
    let after = read_timestamps(first_host, first)?;
    if [&before, &after].contains(&&Some(other)) {
        return Ok(true);
    }
    let has_live_user = |host, path| {
        let graph = UsageGraph::load_without_files(host)?;
        let users = graph.find_location_users(host, path)?;
        anyhow::Ok(users.references.iter().any(|(_, disk)| disk.kind == DefinitionKind::Live))
    };
    Ok(before != after
        && has_live_user(first_host, first)?
        && !has_live_user(second_host, second)?
        && usage::is_locked_by_qemu(second_host, second, false)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_and_socket_servers_are_host_local() {
        let locations = [
            "iscsi://127.0.0.1/iqn/1",
            "nbd:///run/nbd.sock/",
            "/dev/disk/by-path/ip-127.0.0.1:3260-iscsi-iqn-lun-1",
            "rbd://10.0.0.1/vms/web",
        ];
        assert_eq!(locations.map(has_host_local_server), [true, true, true, false]);
    }
}
