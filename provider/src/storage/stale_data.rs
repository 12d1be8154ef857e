//! Keeps the data of deleted volumes, in the added range of a manually extended device, from guests and copies.

use anyhow::{Result, bail};

use super::lookup::ResolvedVolume;
use super::record::VolumeRecord;
use super::usage::{StorageReference, UsageGraph, VolumeUsers};
use super::{access, pool_constraints};
use crate::image::{DiskFormat, Progress};
use crate::libvirt::{CopyDomain, Host};
use crate::types::Size;

/// The name of a running guest that can write to all `capacity` bytes of the device that `users` use.
pub fn find_guest_with_full_access<'a>(users: &VolumeUsers<'a>, capacity: u64) -> Result<Option<&'a str>> {
    for (domain, disk) in users.references.iter().filter(|(_, disk)| disk.is_live_writer()) {
        if domain.handle.get_disk_capacity(disk.get_target())? >= capacity {
            return Ok(Some(&domain.name));
        }
    }
    Ok(None)
}

/// Like [`ResolvedVolume::reject_stale_extension`], for a `disk` that need not be a volume.
pub fn reject_stale_disk(host: &Host, disk: &StorageReference) -> Result<()> {
    // In any other format the disk does not span the device.
    let spans_device = disk.location.starts_with("/dev/") && disk.format.as_deref().is_none_or(|name| name == "raw");
    let volume = if spans_device { ResolvedVolume::find_by_path(host, &disk.location)? } else { None };
    volume.map_or(Ok(()), |volume| volume.reject_stale_extension(host))
}

impl ResolvedVolume {
    /// Fails if the device has grown beyond its recorded size, and the added range has data that no guest can access
    /// yet. It precedes each operation that opens the device anew.
    pub fn reject_stale_extension(&self, host: &Host) -> Result<()> {
        let recorded_bytes = self.record.as_ref().filter(|record| record.format == DiskFormat::Raw);
        let stored_bytes = host.get_managed_volume(self.get_key()).and_then(|managed| managed.exposed_bytes);
        let Some(exposed_bytes) = recorded_bytes.map(|record| record.raw_bytes).max(stored_bytes) else {
            return Ok(());
        };
        if self.secret.is_some()
            || self.is_created_in_this_run(host)
            || !pool_constraints::has_stale_data(host, &self.pool)?
        {
            return Ok(());
        }
        // libvirt reads the size of a device only in a refresh of its pool.
        self.pool.refresh_pool(host)?;
        let Some(volume) = Self::find_by_key(host, self.get_key())? else { return Ok(()) };
        let capacity = volume.get_capacity("raw");
        if capacity <= exposed_bytes {
            return Ok(());
        }
        let graph = UsageGraph::load_without_files(host)?;
        if find_guest_with_full_access(&graph.find_volume_users(host, &volume)?, capacity)?.is_none() {
            volume.require_zeros_from(host, exposed_bytes, "start that guest with `virsh start`, and raise `size`")?;
        }
        volume.record_exposed_size(host)
    }

    /// Fails if the device has non-zero data from `offset` on. `advice` says how to keep a guest's own data.
    pub fn require_zeros_from(&self, host: &Host, offset: u64, advice: &str) -> Result<()> {
        let (capacity, progress) = (self.get_capacity("raw"), Progress::new(host.context, "reading the added range"));
        let show_progress = |bytes_read| {
            progress.report_bytes(bytes_read, Some(capacity - offset));
            Ok(())
        };
        let disk = access::build_volume_disk(&self.handle, "raw")?.with_value("shareable", "");
        if !CopyDomain::open_disk(host, disk)?.is_range_zero(offset..capacity, show_progress)? {
            bail!(
                "`{}` was extended, and the added range contains data or is unreadable, and may be that of a deleted \
                 volume. If no guest has ever run with more than {} of this device, erase the rest on the hypervisor \
                 with `{}` and run again. Otherwise it may be the guest's own data: {advice}",
                self.get_path(),
                Size::from_bytes(offset),
                pool_constraints::format_zero_command(self, offset)
            );
        }
        Ok(())
    }

    /// Records that all of the device's current capacity may be exposed to guests.
    pub fn record_exposed_size(&self, host: &Host) -> Result<()> {
        let raw_bytes = self.get_capacity("raw");
        VolumeRecord::update_record(host, self.get_path(), |record| {
            let record = record.filter(|record| record.format == DiskFormat::Raw && record.raw_bytes < raw_bytes)?;
            Some(VolumeRecord { raw_bytes, ..record })
        })
    }
}
