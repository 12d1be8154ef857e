//! A temporary file on the host, for an image that cannot be uploaded directly to its volume.

use anyhow::Result;
use sha2::{Digest, Sha256};

use super::builder::VolumeBuilder;
use crate::image::DiskFormat;
use crate::libvirt::{Host, IgnoreNotFound, ObjectHandle, PoolHandle, VolumeHandle};
use crate::storage::access;
use crate::storage::definition::build_volume_definition;
use crate::xml::Element;

const NAME_PREFIX: &str = "pulumi-staging-";

/// The file is deleted when this is dropped.
pub struct StagingFile<'a> {
    pub volume: VolumeHandle,
    staging_pool: StagingPool<'a>,
}

struct StagingPool<'a> {
    host: &'a Host<'a>,
    pool: PoolHandle,
    is_temporary: bool,
}

impl<'a> StagingFile<'a> {
    /// Its name is derived from that of the volume, so a retry deletes the file that a killed run has left.
    pub fn new(builder: &VolumeBuilder<'a>, format: DiskFormat, length: u64) -> Result<Self> {
        Self::create_for_volume(builder.operation.host, builder.pool, builder.volume.get_volume_name(), format, length)
    }

    /// Creates the staging file for the volume `volume_name` of `pool`.
    pub fn create_for_volume(
        host: &'a Host,
        pool: &PoolHandle,
        volume_name: &str,
        format: DiskFormat,
        length: u64,
    ) -> Result<Self> {
        Self::from_definition(host, &build_volume_definition(&derive_name(pool, volume_name)?, format, length))
    }

    /// `definition` has a name from [`format_name`].
    pub fn from_definition(host: &'a Host, definition: &Element) -> Result<Self> {
        let name = definition.get_value("name").unwrap_or_default();
        let staging_pool = StagingPool::select_pool(host, name)?;
        if let Some(stale_volume) = staging_pool.pool.find_volume(name)? {
            stale_volume.delete_volume(staging_pool.host)?;
        }
        Ok(Self { volume: staging_pool.pool.create_volume(definition, false)?, staging_pool })
    }
}

pub fn format_name(hash_input: &str) -> String {
    format!("{NAME_PREFIX}{}", hex::encode(&Sha256::digest(hash_input)[..8]))
}

/// The name of the staging file for the volume `volume_name` of `pool`.
pub fn derive_name(pool: &PoolHandle, volume_name: &str) -> Result<String> {
    Ok(format_name(&format!("{}/{volume_name}", pool.get_uuid()?)))
}

/// Deletes the staging file `name` from whichever pool has it, after `release` has succeeded for it.
pub fn delete_leftover(host: &Host, name: &str, release: impl Fn(&VolumeHandle) -> Result<()>) -> Result<()> {
    for pool in PoolHandle::list_running_pools(host)? {
        if let Some(file) = pool.find_volume(name).ignore_inactive()?.flatten() {
            release(&file).and_then(|()| file.delete_volume(host))?;
        }
    }
    drop(PoolHandle::find_by_name(host, name)?.map(|pool| StagingPool { host, pool, is_temporary: true }));
    Ok(())
}

impl<'a> StagingPool<'a> {
    /// The directory pool with the most free space among those that QEMU can access, or else a temporary pool.
    fn select_pool(host: &'a Host, name: &str) -> Result<Self> {
        if let Some(pool) = PoolHandle::find_by_name(host, name)? {
            return Self::start_temporary_pool(host, pool);
        }
        let mut candidates = Vec::new();
        for pool in PoolHandle::list_running_pools(host)? {
            if pool.get_live_xml()?.is_some_and(|pool| is_accessible_directory_pool(&pool))
                && !pool.get_name()?.starts_with(NAME_PREFIX)
                && let Some((_, free_bytes)) = pool.get_capacity_and_free_bytes().ignore_not_found()?
            {
                // Free space is compared in GiB, since pools on one file system differ by the time of their last refresh.
                candidates.push(((free_bytes >> 30, pool.get_name()? == "default"), pool));
            }
        }
        if let Some((_, pool)) = candidates.into_iter().max_by_key(|(rank, _)| *rank) {
            return Ok(Self { host, pool, is_temporary: false });
        }
        let pool = Element::new("pool").with_value("@type", "dir").with_value("name", name);
        // /var/tmp is world-writable, so the directory name must be unpredictable.
        let pool = pool.with_value("target/path", format!("/var/tmp/{NAME_PREFIX}{}", uuid::Uuid::new_v4()));
        Self::start_temporary_pool(host, PoolHandle::define_xml(host, &pool)?)
    }

    fn start_temporary_pool(host: &'a Host, pool: PoolHandle) -> Result<Self> {
        let staging_pool = Self { host, pool, is_temporary: true };
        if !staging_pool.pool.is_running()? {
            staging_pool.pool.start_object()?;
        }
        Ok(staging_pool)
    }
}

fn is_accessible_directory_pool(pool: &Element) -> bool {
    pool.get_value("@type") == Some("dir") && access::has_world_permission(pool, access::EXECUTE)
}

impl Drop for StagingFile<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.volume.delete_volume(self.staging_pool.host) {
            let key = self.volume.get_key().unwrap_or_default();
            self.staging_pool.host.context.log_warning(&format!("{error}; remove `{key}` with `virsh vol-delete`"));
        }
    }
}

impl Drop for StagingPool<'_> {
    fn drop(&mut self) {
        if self.is_temporary {
            let _ = (self.pool.force_stop_object(), self.pool.remove_directory(), self.pool.undefine_object(self.host));
        }
    }
}
