//! Pools and their volumes.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use parking_lot::Mutex;
use uuid::Uuid;
use virt::storage_pool::StoragePool;
use virt::storage_vol::StorageVol;
use virt::sys;

use super::call::call_libvirt;
use super::error::{IgnoreNotFound, LibvirtResultExt};
use super::host::get_or_try_init;
use super::object::{impl_common_methods, read_xml};
use super::retry::retry_immediately;
use super::{
    CopyDomain, Host, KnownMessage, LibvirtErrorKind, ObjectHandle, RetryPolicy, directory, has_error_kind,
    retry_operation,
};
use crate::image::DiskFormat;
use crate::xml::Element;

const FILE_BASED_TYPES: [&str; 3] = ["dir", "fs", "netfs"];

pub struct PoolHandle(pub(super) StoragePool);

pub struct VolumeHandle(pub(super) StorageVol);

/// The data in Pulumi's state about a volume that this run manages.
#[derive(Clone)]
pub struct ManagedVolume {
    pub urn: String,
    /// `None` if it comes from a header that a guest could have written.
    pub trusted_format: Option<DiskFormat>,
    pub identity: Option<String>,
    pub is_created_in_this_run: bool,
    /// The capacity that guests may access, which for a manually extended device is the one before the extension.
    pub exposed_bytes: Option<u64>,
}

type CachedPoolXml = Mutex<Option<Arc<Element>>>;

/// One run's cache of a host's pools and volumes.
#[derive(Default)]
pub(super) struct StorageCache {
    /// Whether each pool has been refreshed. Each has its own lock, since the refresh of a busy pool can block for
    /// long.
    refreshed_pools: Mutex<HashMap<Uuid, Arc<Mutex<bool>>>>,
    pool_definitions: Mutex<HashMap<Uuid, Arc<CachedPoolXml>>>,
    leaked_pools_stopped: OnceLock<()>,
    /// Keyed by both volume key and path.
    managed_volumes: Mutex<HashMap<String, ManagedVolume>>,
}

impl ObjectHandle for PoolHandle {
    impl_common_methods!(
        "pool", lookup_storage_pool_by_name, lookup_storage_pool_by_uuid,
        persistent: sys::VIR_STORAGE_XML_INACTIVE, live: 0
    );

    fn define_xml_with_validation(host: &Host, definition: &Element, validate: bool) -> Result<Self> {
        let flags = if validate { sys::VIR_STORAGE_POOL_DEFINE_VALIDATE } else { 0 };
        host.call_libvirt("define the pool", |connect| connect.define_storage_pool_xml(&definition.to_string(), flags))
            .map(Self)
    }

    fn start_object(&self) -> Result<()> {
        // Building a file-based pool only creates its directory. Building other types formats devices.
        let flags = if self.is_file_based()? { sys::VIR_STORAGE_POOL_CREATE_WITH_BUILD } else { 0 };
        call_libvirt("start the pool", || self.0.create(flags))
    }

    fn undefine_object(&self, _: &Host) -> Result<()> {
        call_libvirt("undefine the pool", || self.0.undefine()).ignore_not_found().map(drop)
    }
}

impl PoolHandle {
    pub fn list_pools(host: &Host) -> Result<Vec<Self>> {
        Self::list_with_flags(host, 0)
    }

    pub fn list_running_pools(host: &Host) -> Result<Vec<Self>> {
        Self::list_with_flags(host, sys::VIR_CONNECT_LIST_STORAGE_POOLS_ACTIVE)
    }

    fn list_with_flags(host: &Host, flags: u32) -> Result<Vec<Self>> {
        let pools = host.call_libvirt("list the pools", |connect| connect.list_all_storage_pools(flags))?;
        let mut pools: Vec<_> = pools.into_iter().map(Self).collect();
        host.get_storage_cache().leaked_pools_stopped.get_or_init(|| directory::stop_leaked_pools(&pools));
        pools.retain(|pool| !pool.get_name().is_ok_and(|name| name.starts_with(directory::POOL_NAME_PREFIX)));
        Ok(pools)
    }

    /// The pool whose target directory is the parent of `path`.
    pub fn find_by_file_path(host: &Host, path: &str) -> Result<Option<Self>> {
        let Some((directory, _)) = path.rsplit_once('/') else { return Ok(None) };
        for pool in Self::list_pools(host)? {
            // Block pools share their target directories.
            let has_directory =
                |pool: Element| pool.get_value("target/path") == Some(directory) && !directory.starts_with("/dev");
            if pool.get_live_xml()?.is_some_and(has_directory) {
                return Ok(Some(pool));
            }
        }
        Ok(None)
    }

    /// The definition as this run first read it. Valid only for what is fixed for a UUID: type, path and devices.
    pub fn get_cached_xml(&self, host: &Host) -> Result<Arc<Element>> {
        let cache = host.get_storage_cache().pool_definitions.lock().entry(self.get_uuid()?).or_default().clone();
        get_or_try_init(&cache, || Ok(Arc::new(self.get_live_xml()?.unwrap_or_default())))
    }

    /// The `type` attribute of the pool's XML.
    fn get_pool_type(&self) -> Result<String> {
        Ok(self.get_live_xml()?.and_then(|mut pool| pool.remove_attribute("type")).unwrap_or_default())
    }

    pub fn is_file_based(&self) -> Result<bool> {
        Ok(FILE_BASED_TYPES.contains(&self.get_pool_type()?.as_str()))
    }

    /// Fails if `blkid` finds a signature on a source device.
    pub fn format_blank_devices(&self) -> Result<()> {
        // libvirt takes no flag for ZFS, where `zpool create` itself refuses a device that is in use.
        let flags = if self.get_pool_type()? == "zfs" { 0 } else { sys::VIR_STORAGE_POOL_BUILD_NO_OVERWRITE };
        call_libvirt("format the pool's device", || self.0.build(flags))
    }

    /// The capacity and the free space, in bytes.
    pub fn get_capacity_and_free_bytes(&self) -> Result<(u64, u64)> {
        call_libvirt("read the size of the pool", || self.0.info()).map(|info| (info.capacity, info.available))
    }

    /// Empty if the pool is not running.
    pub fn list_volumes(&self) -> Result<Vec<VolumeHandle>> {
        let volumes = call_libvirt("list the pool's volumes", || self.0.list_all_volumes(0)).ignore_inactive()?;
        Ok(volumes.into_iter().flatten().map(VolumeHandle).collect())
    }

    pub fn find_volume(&self, name: &str) -> Result<Option<VolumeHandle>> {
        Ok(call_libvirt("look up the volume", || self.0.lookup_storage_vol_by_name(name))
            .ignore_not_found()?
            .map(VolumeHandle))
    }

    pub fn create_volume(&self, definition: &Element, validate: bool) -> Result<VolumeHandle> {
        const MAX_ATTEMPTS: usize = 50;
        let xml = definition.to_string();
        let create = |flags| call_libvirt("create the volume", || StorageVol::create_xml(&self.0, &xml, flags));
        let mut flags = if validate { sys::VIR_STORAGE_VOL_CREATE_VALIDATE } else { 0 };
        // QEMU benchmarks the LUKS key derivation, and fails if that takes less than one clock tick.
        let is_retryable = |error: &Error| KnownMessage::LuksBenchmarkFailed.matches_error(error);
        let volume = retry_immediately(MAX_ATTEMPTS, is_retryable, || match create(flags) {
            // libvirt 9.0 validates and then rejects the flag. Before 8.10 it has no such flag.
            Err(error) if flags != 0 && has_error_kind(&error, LibvirtErrorKind::InvalidArgument) => {
                flags = 0;
                create(flags)
            }
            result => result,
        });
        volume.map(VolumeHandle)
    }

    /// Removes the empty directory of a stopped pool.
    pub fn remove_directory(&self) -> Result<()> {
        call_libvirt("remove the pool's directory", || self.0.delete(0))
    }

    /// Refreshes the pool even if this run already has, so that libvirt probes the formats after an external write.
    pub fn force_refresh_pool(&self, host: &Host) -> Result<()> {
        host.get_storage_cache().refreshed_pools.lock().remove(&self.get_uuid()?);
        self.refresh_pool(host)
    }

    /// Refreshes the pool, at most once per run, so that libvirt detects files created or deleted externally.
    pub fn refresh_pool(&self, host: &Host) -> Result<()> {
        const TIMEOUT: Duration = Duration::from_secs(60);
        const RETRY_DELAY: Duration = Duration::from_millis(20);
        let (uuid, start_time) = (self.get_uuid()?, Instant::now());
        let pool_lock = host.get_storage_cache().refreshed_pools.lock().entry(uuid).or_default().clone();
        let mut is_refreshed = pool_lock.lock();
        if *is_refreshed {
            return Ok(());
        }
        if let Some(path) = self.get_directory(host)? {
            // libvirt stops, and unmounts, a pool whose refresh fails.
            directory::require_directory_exists(host, &path)
                .with_context(|| format!("the pool `{}` cannot be refreshed", self.get_name().unwrap_or_default()))?;
        }
        let policy = RetryPolicy::from_delay(RETRY_DELAY).with_timeout(TIMEOUT.saturating_sub(start_time.elapsed()));
        // libvirt returns this code while a volume of the pool is being built.
        let is_busy = |error: &Error| has_error_kind(error, LibvirtErrorKind::InternalError);
        retry_operation(host.context, policy, is_busy, || call_libvirt("refresh the pool", || self.0.refresh(0)))?;
        *is_refreshed = true;
        Ok(())
    }

    /// The directory of a file-based pool.
    pub fn get_directory(&self, host: &Host) -> Result<Option<String>> {
        let pool_xml = self.get_cached_xml(host)?;
        let is_file_based =
            pool_xml.get_attribute("type").is_some_and(|pool_type| FILE_BASED_TYPES.contains(&pool_type));
        Ok(pool_xml.get_value("target/path").filter(|_| is_file_based).map(str::to_owned))
    }
}

impl VolumeHandle {
    /// Only running pools are searched.
    pub fn find_by_key(host: &Host, key: &str) -> Result<Option<Self>> {
        Ok(host
            .call_libvirt("look up the volume", |connect| connect.lookup_storage_vol_by_key(key))
            .ignore_not_found()?
            .map(Self))
    }

    pub fn find_by_path(host: &Host, path: &str) -> Result<Option<Self>> {
        Ok(host
            .call_libvirt("look up the volume", |connect| connect.lookup_storage_vol_by_path(path))
            .ignore_not_found()?
            .map(Self))
    }

    pub fn get_key(&self) -> Result<String> {
        self.0.key().add_context("read the volume's key")
    }

    pub fn get_name(&self) -> Result<String> {
        self.0.name().add_context("read the volume's name")
    }

    pub fn get_path(&self) -> Result<String> {
        call_libvirt("read the volume's path", || self.0.path())
    }

    pub fn get_pool(&self) -> Result<PoolHandle> {
        call_libvirt("look up the volume's pool", || self.0.lookup_storage_pool()).map(PoolHandle)
    }

    /// `None` if the file no longer exists, even though libvirt still lists the volume.
    pub fn get_xml(&self) -> Result<Option<Element>> {
        read_xml("read the volume's XML", || self.0.xml_desc(0))
    }

    pub fn resize_volume(&self, host: &Host, bytes: u64) -> Result<()> {
        let Err(error) = call_libvirt("resize the volume", || self.0.resize(bytes, 0)) else { return Ok(()) };
        // libvirt treats a size below the file's allocation, which includes metadata and snapshots, as a shrink.
        let is_below_allocation =
            |volume: &Element| volume.get_value("allocation").and_then(|text| text.parse().ok()) > Some(bytes);
        let Some(volume) = self
            .get_xml()?
            .filter(|volume| volume.get_attribute("type") == Some("file") && is_below_allocation(volume))
        else {
            return Err(error);
        };
        let format = volume.get_value("target/format/@type").filter(|format| *format != "iso").unwrap_or("raw");
        let disk = Element::new("disk").with_value("@type", "file").with_value("driver/@type", format);
        CopyDomain::resize_disk(host, disk.with_value("source/@file", self.get_path()?), bytes)
    }

    /// Reads `range` of a file that only QEMU's user may open, as on an NFS export with `root_squash`.
    pub(super) fn read_range_through_qemu(&self, host: &Host, range: Range<u64>) -> Result<Vec<u8>> {
        const MAX_READ_BYTES: u64 = 4 << 20;
        let disk = Element::new("disk").with_value("@type", "file").with_value("driver/@type", "raw");
        let disk =
            disk.with_value("source/@file", self.get_path()?).with_value("source/seclabel[@model=dac]/@relabel", "no");
        let reader = CopyDomain::open_disk(host, disk).context("libvirt may not read the file, so QEMU must")?;
        let end = range.end.min(reader.get_file_length()?);
        let starts = (range.start..end).step_by(MAX_READ_BYTES as usize);
        let chunks = starts.map(|start| reader.read_range(start..end.min(start + MAX_READ_BYTES)));
        Ok(chunks.collect::<Result<Vec<_>>>()?.concat())
    }

    pub fn delete_volume(&self, _host: &Host) -> Result<()> {
        call_libvirt("delete the volume", || self.0.delete(0)).ignore_not_found().map(drop)
    }
}

/// A cache only: `--target` hides resources from this process, so every safety check must also work without an entry.
impl Host<'_> {
    pub fn set_managed_volume(&self, key: &str, path: &str, volume: ManagedVolume) {
        self.get_storage_cache().managed_volumes.lock().extend([key, path].map(|id| (id.to_owned(), volume.clone())));
    }

    pub fn get_managed_volume(&self, key_or_path: &str) -> Option<ManagedVolume> {
        self.get_storage_cache().managed_volumes.lock().get(key_or_path).cloned()
    }
}
