//! Decides whether two volumes have the same content, without reading them if their records say so.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::sharing;
use crate::image::Progress;
use crate::image::extents::ExtentHasher;
use crate::libvirt::{Host, parallel};
use crate::storage::lookup::ResolvedVolume;
use crate::storage::record::VolumeRecord;
use crate::storage::usage;

/// Files with the same `id` have the same content, as long as each has its `mtime`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ContentId {
    pub id: String,
    pub mtime: String,
}

/// A volume with its host.
pub type HostVolume<'a> = (&'a Host<'a>, &'a ResolvedVolume);

impl ResolvedVolume {
    fn get_content_id(&self) -> Option<&str> {
        let content = self.record.as_ref()?.content.as_ref()?;
        (Some(content.mtime.as_str()) == self.get_mtime()).then_some(&content.id)
    }

    /// Whether this file, which a move has copied, has been written since.
    pub fn is_modified_since_copy(&self) -> bool {
        self.is_file() && self.get_content_id().is_none()
    }

    /// Records that the file had the content `id` when it was looked up.
    pub fn record_content_id(&self, host: &Host, id: &str) -> Result<()> {
        let Some(mtime) = self.get_mtime().filter(|_| self.get_content_id() != Some(id)) else { return Ok(()) };
        let content = Some(ContentId { id: id.to_owned(), mtime: mtime.to_owned() });
        VolumeRecord::update_record(host, self.get_path(), |record| Some(VolumeRecord { content, ..record? }))
    }

    pub fn get_backing_path(&self) -> Option<String> {
        let is_raw = self.record.as_ref().is_some_and(|record| record.format == crate::image::DiskFormat::Raw);
        self.definition.get_value("backingStore/path").filter(|_| !is_raw).map(usage::normalize_path)
    }
}

/// Records that `copy` has the content of `original`.
pub fn record_same_content((original_host, original): HostVolume, (copy_host, copy): HostVolume) -> Result<()> {
    let id = original.get_content_id().map_or_else(|| Uuid::new_v4().to_string(), str::to_owned);
    original.record_content_id(original_host, &id)?;
    copy.record_content_id(copy_host, &id)
}

/// Whether the volumes have the same content. `None` if only reading them would tell.
pub fn compare_metadata((first_host, first): HostVolume, (second_host, second): HostVolume) -> Result<Option<bool>> {
    let is_recorded = first.get_content_id().is_some() && first.get_content_id() == second.get_content_id();
    if is_recorded || sharing::is_shared_location((first_host, first.get_path()), (second_host, second.get_path()))? {
        return Ok(Some(true));
    }
    Ok((first.get_capacity("raw") != second.get_capacity("raw")).then_some(false))
}

/// Compares the volumes and their backing chains, through the client if necessary, and records a match.
pub fn has_same_content(first: HostVolume, second: HostVolume) -> Result<bool> {
    // The guests of one base image move concurrently, and the first comparison serves the others.
    let _lock = usage::lock_volumes(second.0, [(format!("{} compared", second.1.get_path()).as_str(), true)])?;
    let reload = |(host, volume): HostVolume| ResolvedVolume::find_by_key(host, volume.get_key());
    let (Some(first_volume), Some(second_volume)) = (reload(first)?, reload(second)?) else { return Ok(false) };
    let (first, second) = ((first.0, &first_volume), (second.0, &second_volume));
    if let Some(is_same) = compare_metadata(first, second)? {
        return Ok(is_same);
    }
    let compute_digest = |(host, volume): HostVolume| {
        let length = volume.get_capacity("raw");
        let (mut hasher, progress) = (ExtentHasher::default(), Progress::new(host.context, "comparing the images"));
        volume.handle.download_extents(host, length, &mut |extent| {
            progress.report_bytes(hasher.hash_extent(&extent), Some(length));
            Ok(())
        })?;
        Ok(hasher.into_digest())
    };
    let (first_digest, second_digest) = parallel::join(first.0, || compute_digest(first), || compute_digest(second))?;
    if first_digest != second_digest {
        return Ok(false);
    }
    if let Some((first_base, second_base)) = first.1.get_backing_path().zip(second.1.get_backing_path()) {
        let bases = (
            ResolvedVolume::find_by_path(first.0, &first_base)?,
            ResolvedVolume::find_by_path(second.0, &second_base)?,
        );
        let (Some(first_base), Some(second_base)) = bases else { return Ok(false) };
        if !has_same_content((first.0, &first_base), (second.0, &second_base))? {
            return Ok(false);
        }
    }
    record_same_content(first, second).map(|()| true)
}
