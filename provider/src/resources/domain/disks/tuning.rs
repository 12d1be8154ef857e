//! Disk I/O settings: cache mode, I/O backend, discard and throttling.

use property_schema::{Int, PropertyType, ValidationErrors};
use pulumi_provider::Path;

use super::DomainDisk;
use crate::types::Bytes;

/// How the hypervisor's page cache is used.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum DomainDiskCache {
    /// The page cache is bypassed. This is usual for block devices and for migration.
    None,
    /// Reads and writes are cached, and the guest's flush requests are honoured.
    Writeback,
    /// Reads are cached, and each write is flushed.
    Writethrough,
    /// The page cache is bypassed, and each write is flushed.
    Directsync,
    /// Flushes are ignored, so a crash of the hypervisor can corrupt the disk.
    Unsafe,
}

/// QEMU's asynchronous I/O backend.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum DomainDiskIo {
    /// A thread pool.
    Threads,
    /// Linux native AIO, which requires the `cache` mode `none` or `directsync`.
    Native,
    /// io_uring.
    #[property(text = "io_uring")]
    IoUring,
}

/// How discard (TRIM) requests are handled.
#[derive(Clone, Copy, PropertyType)]
pub enum DomainDiskDiscard {
    /// Discarded blocks are deallocated on the hypervisor.
    Unmap,
    /// Discard requests are ignored.
    Ignore,
}

/// I/O throttling limits. A total limit cannot be combined with the read or write limit of the same unit.
#[derive(PropertyType)]
pub struct DomainDiskIoTune {
    /// The maximum bytes read and written per second, such as `100MiB`.
    #[property(live, xml = "total_bytes_sec")]
    total_bytes_sec: Option<Bytes>,
    /// The maximum bytes read per second.
    #[property(live, xml = "read_bytes_sec")]
    read_bytes_sec: Option<Bytes>,
    /// The maximum bytes written per second.
    #[property(live, xml = "write_bytes_sec")]
    write_bytes_sec: Option<Bytes>,
    /// The maximum read and write operations per second (IOPS).
    #[property(live, xml = "total_iops_sec")]
    total_iops_sec: Option<Int<1, 2_147_483_647>>,
    /// The maximum read operations per second.
    #[property(live, xml = "read_iops_sec")]
    read_iops_sec: Option<Int<1, 2_147_483_647>>,
    /// The maximum write operations per second.
    #[property(live, xml = "write_iops_sec")]
    write_iops_sec: Option<Int<1, 2_147_483_647>>,
}

pub fn validate_inputs(
    disk: &DomainDisk,
    path: &Path,
    is_unknown: impl Fn(Path) -> bool,
    errors: &mut ValidationErrors,
) {
    let is_direct = matches!(disk.cache, Some(DomainDiskCache::None | DomainDiskCache::Directsync));
    if disk.io == Some(DomainDiskIo::Native) && !is_direct && !is_unknown(path.with_field(DomainDisk::KEYS.cache)) {
        errors.add_error(
            path.with_field(DomainDisk::KEYS.io),
            "can be `native` only with the `cache` mode `none` or `directsync`; set that",
        );
    }
    let Some(limits) = &disk.io_tune else { return };
    let bytes = [limits.total_bytes_sec, limits.read_bytes_sec, limits.write_bytes_sec].map(|limit| limit.is_some());
    let requests = [limits.total_iops_sec, limits.read_iops_sec, limits.write_iops_sec].map(|limit| limit.is_some());
    for (input, [total, read, write]) in
        [(DomainDiskIoTune::KEYS.total_bytes_sec, bytes), (DomainDiskIoTune::KEYS.total_iops_sec, requests)]
    {
        if total && (read || write) {
            let reason = "cannot be set together with the separate limits for reads and writes; remove it or them";
            errors.add_error(path.with_field(DomainDisk::KEYS.io_tune).with_field(input), reason);
        }
    }
}
