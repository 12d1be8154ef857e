//! Zeroes the parts of a new volume that no image data covers, in pools that reuse storage without clearing it.

use std::ops::Range;

use anyhow::{Context, Result};

use super::VolumeBuilder;
use crate::image::Progress;
use crate::image::extents::DEVICE_ALIGNMENT;
use crate::libvirt::{CopyDomain, VolumeHandle};
use crate::storage::access;
use crate::storage::pool_constraints;

impl VolumeBuilder<'_> {
    pub fn has_stale_data(&self) -> Result<bool> {
        pool_constraints::has_stale_data(self.operation.host, self.pool)
    }

    /// Zeroes a device from `offset`, rounded down to the alignment, to its end.
    pub fn zero_from_offset(&self, volume: &VolumeHandle, offset: u64) -> Result<()> {
        self.zero_ranges(volume, std::iter::once(offset - offset % DEVICE_ALIGNMENT..u64::MAX))
    }

    /// Zeroes the parts of the aligned `ranges` that are within the device, whose size libvirt may have rounded up.
    pub fn zero_ranges(&self, volume: &VolumeHandle, ranges: impl IntoIterator<Item = Range<u64>>) -> Result<()> {
        const FAILURE: &str = "cannot zero the new volume, which may contain the data of a deleted one";
        let host = self.operation.host;
        let copier =
            CopyDomain::open_writable_disk(host, access::build_volume_disk(volume, "raw")?).context(FAILURE)?;
        let capacity = copier.get_capacity()?;
        let ranges = ranges.into_iter().map(|range| range.start..range.end.min(capacity));
        let ranges: Vec<_> = ranges.filter(|range| !range.is_empty()).collect();
        let total = ranges.iter().map(|range| range.end - range.start).sum();
        let (progress, mut zeroed) = (Progress::new(host.context, "zeroing"), 0);
        for range in ranges {
            let show_progress = |done| {
                progress.report_bytes(zeroed + done, Some(total));
                Ok(())
            };
            copier.zero_range(range.clone(), show_progress).context(FAILURE)?;
            zeroed += range.end - range.start;
        }
        Ok(())
    }
}
