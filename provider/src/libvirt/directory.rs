//! Lists any directory of the host through a transient pool.
//!
//! Refreshing the directory's own pool would stop that pool on a failure, wait for its volume builds, and make libvirt
//! forget its volumes' secrets.

use anyhow::{Error, Result, bail, ensure};
use uuid::Uuid;

use super::call::call_libvirt;
use super::error::IgnoreNotFound;
use super::retry::retry_immediately;
use super::{
    Host, LibvirtErrorKind, ObjectHandle, PoolHandle, RetryPolicy, VolumeHandle, get_errno, has_error_kind, parallel,
    retry_operation,
};
use crate::xml::Element;

pub(super) const POOL_NAME_PREFIX: &str = "pulumi-look-";

pub enum ListingResult<T> {
    Found(T),
    NotFound,
    /// libvirt may not read the directory, or its access control denies transient pools to this client.
    AccessDenied,
}

/// False for paths whose listing would open device nodes, such as a watchdog, or kernel files.
pub fn is_listable(path: &str) -> bool {
    let path = std::path::Path::new(path);
    let is_special = ["/dev", "/proc", "/sys"].iter().any(|root| path.starts_with(root));
    path.is_absolute() && (!is_special || path.starts_with("/dev/shm"))
}

/// Applies `convert` to the volume XML of each file in the directory at `path`. Symbolic links are followed.
pub fn list_files<T: Send>(
    host: &Host,
    path: &str,
    convert: impl Fn(&Element) -> T + Sync,
) -> Result<ListingResult<Vec<T>>> {
    // Callers list many directories in parallel, and most contain one guest's disks.
    const MAX_SEQUENTIAL_FILES: usize = 4;
    let read_file = |file: &VolumeHandle| Ok(file.get_xml()?.as_ref().map(&convert));
    with_transient_pool(host, path, |pool| {
        let files = pool.list_volumes()?;
        let converted = match files.len() {
            ..=MAX_SEQUENTIAL_FILES => files.iter().map(read_file).collect::<Result<_>>()?,
            _ => parallel::map(host, &files, read_file)?,
        };
        Ok(converted.into_iter().flatten().collect())
    })
}

/// Whether the file at `path` exists. `None` if libvirt cannot determine that.
pub fn check_file_exists(host: &Host, path: &str) -> Result<Option<bool>> {
    if !is_listable(path) {
        return Ok(None);
    }
    // The `errno` from opening a file as a directory shows whether it exists, even if only QEMU's user may read it.
    Ok(match start_transient_pool(host, path)? {
        Ok(pool) => stop_transient_pool(&pool).map(|_| Some(true))?,
        Err(libc::ENOTDIR) => Some(true),
        Err(libc::ENOENT) => Some(false),
        Err(_) => None,
    })
}

/// Applies `operation` to the transient pool of the parent directory of `path`, and to the file's name. `None` if that
/// directory does not exist.
fn with_parent_pool<T>(
    host: &Host,
    path: &str,
    operation: impl Fn(&PoolHandle, &str) -> Result<T>,
) -> Result<Option<T>> {
    let (parent, name) = path.rsplit_once('/').unwrap_or_default();
    match with_transient_pool(host, parent, |pool| operation(pool, name))? {
        ListingResult::Found(result) => Ok(Some(result)),
        ListingResult::NotFound => Ok(None),
        ListingResult::AccessDenied => bail!("libvirt on {} may not access `{parent}`", host.uri),
    }
}

/// The first `max_length` bytes of the file at `path`, which need not be in a pool. `None` if it does not exist.
pub fn read_file(host: &Host, path: &str, max_length: u64) -> Result<Option<Vec<u8>>> {
    let read = |pool: &PoolHandle, name: &str| {
        pool.find_volume(name)?.map(|file| file.download_header(host, max_length)).transpose()
    };
    Ok(with_parent_pool(host, path, read)?.flatten())
}

/// Replaces the file at `path` by one with `content`, which only its owner may read.
pub fn write_file(host: &Host, path: &str, content: &[u8]) -> Result<()> {
    let write = |pool: &PoolHandle, name: &str| {
        pool.find_volume(name)?.map_or(Ok(()), |file| file.delete_volume(host))?;
        let definition = Element::new("volume").with_value("name", name).with_value("capacity", 0);
        let file = pool.create_volume(&definition.with_value("target/permissions/mode", "0600"), false)?;
        file.upload_bytes(host, content, u64::MAX)
    };
    ensure!(with_parent_pool(host, path, write)?.is_some(), "the directory of `{path}` does not exist on {}", host.uri);
    Ok(())
}

/// Succeeds if the file at `path` does not exist.
pub fn delete_file(host: &Host, path: &str) -> Result<()> {
    let delete =
        |pool: &PoolHandle, name: &str| pool.find_volume(name)?.map_or(Ok(()), |file| file.delete_volume(host));
    with_parent_pool(host, path, delete).map(drop)
}

/// The current free space of the file system at `path`. A pool reports the value from its last refresh.
pub fn query_free_bytes(host: &Host, path: &str) -> Result<Option<u64>> {
    Ok(match with_transient_pool(host, path, PoolHandle::get_capacity_and_free_bytes)? {
        // Some file systems report no size.
        ListingResult::Found((capacity, free_bytes)) => (capacity > 0).then_some(free_bytes),
        ListingResult::NotFound | ListingResult::AccessDenied => None,
    })
}

/// Fails where a refresh of a pool at `path` would.
pub(super) fn require_directory_exists(host: &Host, path: &str) -> Result<()> {
    match with_transient_pool(host, path, |_| Ok(()))? {
        ListingResult::NotFound => bail!("its directory `{path}` does not exist; mount or create it"),
        _ => Ok(()),
    }
}

/// Stops the transient pools in `pools`, leaked by a killed or disconnected run. A listing still in progress retries.
pub(super) fn stop_leaked_pools(pools: &[PoolHandle]) {
    let is_transient = |name: String| name.strip_prefix(POOL_NAME_PREFIX).is_some_and(|id| id.parse::<Uuid>().is_ok());
    for pool in pools.iter().filter(|pool| pool.get_name().is_ok_and(is_transient)) {
        let _ = stop_transient_pool(pool);
    }
}

#[derive(Debug, thiserror::Error)]
#[error("another run stopped the transient pool")]
struct PoolStoppedError;

fn with_transient_pool<T>(
    host: &Host,
    path: &str,
    read: impl Fn(&PoolHandle) -> Result<T>,
) -> Result<ListingResult<T>> {
    retry_operation(host.context, RetryPolicy::IMMEDIATE, Error::is::<PoolStoppedError>, || {
        let pool = match start_transient_pool(host, path)? {
            Ok(pool) => pool,
            Err(libc::ENOENT | libc::ENOTDIR) => return Ok(ListingResult::NotFound),
            Err(_) => return Ok(ListingResult::AccessDenied),
        };
        let result = read(&pool);
        // If another run has stopped the pool, `result` may be incomplete. Each run does that only once.
        ensure!(stop_transient_pool(&pool)?, PoolStoppedError);
        result.map(ListingResult::Found)
    })
}

/// False if [`stop_leaked_pools`] has stopped `pool` first.
fn stop_transient_pool(pool: &PoolHandle) -> Result<bool> {
    Ok(call_libvirt("stop the transient pool", || pool.0.destroy()).ignore_inactive()?.is_some())
}

/// The inner error is the `errno` of a directory that cannot be opened.
fn start_transient_pool(host: &Host, path: &str) -> Result<Result<PoolHandle, libc::c_int>> {
    const MAX_ATTEMPTS: usize = 32;
    let pool = Element::new("pool")
        .with_value("@type", "dir")
        .with_value("name", format!("{POOL_NAME_PREFIX}{}", Uuid::new_v4()));
    let (connect, mut target) = (host.get_connection()?, path.to_owned());
    // libvirt allows one pool per path string, so each attempt uses another equivalent path.
    let is_path_in_use = |error: &Error| has_error_kind(error, LibvirtErrorKind::OperationFailed);
    let result = retry_immediately(MAX_ATTEMPTS, is_path_in_use, || {
        target.push_str("/.");
        let xml = pool.clone().with_value("target/path", &target).to_string();
        call_libvirt("list the directory", || connect.create_storage_pool_xml(&xml, 0))
    });
    let error = match result {
        Ok(pool) => return Ok(Ok(PoolHandle(pool))),
        Err(error) if has_error_kind(&error, LibvirtErrorKind::AccessDenied) => return Ok(Err(libc::EACCES)),
        Err(error) => error,
    };
    // The `errno` of an error that names a directory entry does not apply to the directory.
    let is_entry_error = error.to_string().contains(&format!("{target}/"));
    match get_errno(&error) {
        Some(errno @ (libc::ENOENT | libc::ENOTDIR | libc::EACCES | libc::EPERM)) if !is_entry_error => Ok(Err(errno)),
        _ => Err(error),
    }
}
