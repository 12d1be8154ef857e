//! NFS exports with `root_squash`, which deny access to libvirt's daemon and grant it only to QEMU's user.

use std::collections::HashMap;

use anyhow::{Error, Result, anyhow};
use parking_lot::Mutex;
use uuid::Uuid;

use super::access;
use super::definition::build_volume_definition;
use super::lookup::ResolvedVolume;
use crate::image::DiskFormat;
use crate::libvirt::{Host, ObjectHandle, PoolHandle, is_permission_error};
use crate::xml::Element;

/// The result of this run's probe of each pool.
#[derive(Default)]
struct ProbeCache(Mutex<HashMap<Uuid, bool>>);

/// Whether `pool` is on an NFS export that squashes root. libvirt does not report that, so an empty file is created.
pub fn is_root_squashed(host: &Host, pool: &PoolHandle) -> Result<bool> {
    let pool_xml = pool.get_cached_xml(host)?;
    let is_nfs = matches!(pool_xml.get_value("source/format/@type"), Some("nfs" | "auto"));
    if pool_xml.get_attribute("type") != Some("netfs") || !is_nfs {
        return Ok(false);
    }
    let (cache, uuid) = (host.get_cache::<ProbeCache>()?, pool.get_uuid()?);
    let mut results = cache.0.lock();
    if let Some(is_squashed) = results.get(&uuid) {
        return Ok(*is_squashed);
    }
    // libvirt fails to create a raw file whose owner it cannot change to root.
    let probe = build_volume_definition(&format!("pulumi-probe-{}", Uuid::new_v4()), DiskFormat::Raw, 0);
    let is_squashed = match pool.create_volume(&probe, false) {
        Ok(volume) => volume.delete_volume(host).map(|()| false)?,
        Err(error) if is_permission_error(&error) => true,
        Err(error) => return Err(error),
    };
    results.insert(uuid, is_squashed);
    Ok(is_squashed)
}

/// Sets QEMU's user as the owner of the new `volume`, unless its `permissions` set an owner or are world-writable.
pub fn set_qemu_owner(host: &Host, pool: &PoolHandle, volume: &mut Element) -> Result<()> {
    if !volume.has_path("target/permissions/owner")
        && !access::has_world_permission(volume, access::WRITE)
        && is_root_squashed(host, pool)?
        && let Some((user, group)) = host.get_qemu_ids()?
    {
        volume.set_value("target/permissions/owner", user);
        if !volume.has_path("target/permissions/group") {
            volume.set_value("target/permissions/group", group);
        }
    }
    Ok(())
}

/// Adds a remedy to the `error` of creating `volume` in `pool`, if `root_squash` can have caused it.
pub fn explain_failed_create(host: &Host, pool: &PoolHandle, volume: &Element, error: Error) -> Error {
    let base =
        volume.get_value("backingStore/path").and_then(|path| ResolvedVolume::find_by_path(host, path).ok().flatten());
    match base.filter(|base| !access::has_world_permission(&base.definition, access::READ)) {
        Some(base) if is_permission_error(&error) => {
            let remedy = "So libvirt can read only a world-readable backing file: create it with \
                `permissions.mode` `0644`, or run `chmod o+r` on it as its owner";
            add_advice(host, &base.pool, error, remedy)
        }
        // A failure of `qemu-img` has no `errno`.
        _ if is_permission_error(&error) || volume.get_value("target/format/@type") == Some("qcow2") => {
            add_advice(host, pool, error, "So QEMU's user must be able to write to the exported directory")
        }
        _ => error,
    }
}

/// Adds `remedy` and the export's settings to `error`, if `pool` squashes root.
pub fn add_advice(host: &Host, pool: &PoolHandle, error: Error, remedy: &str) -> Error {
    let is_squashed = !host.was_connection_lost() && is_root_squashed(host, pool).unwrap_or(false);
    let Some(Ok(Some((user, group)))) = is_squashed.then(|| host.get_qemu_ids()) else { return error };
    anyhow!(
        "{error:#}\nThe NFS export of the pool `{}` has `root_squash`. {remedy}. With the export options \
         `anonuid={user},anongid={group}`, libvirt has the permissions of QEMU's user. The NFS client caches a denial, \
         so restart the pool after you change them",
        pool.get_name().unwrap_or_default()
    )
}
