//! Reads and writes volumes without libvirt stream support, through a staging file that the host's QEMU copies.

use anyhow::{Context, Result};

use super::staging::StagingFile;
use crate::image::DiskFormat;
use crate::libvirt::{CopyDomain, Host, OBJECT_NOT_FOUND, PoolHandle, VolumeHandle, is_permission_error};
use crate::storage::access;
use crate::storage::lookup::ResolvedVolume;
use crate::storage::pool_type::PoolType;
use crate::storage::usage::FileInfo;
use crate::storage::{pool_constraints, root_squash};
use crate::xml::Element;

const SECTOR_SIZE: u64 = 512;

/// Whether libvirt can upload to and download from the volumes of this type of pool.
fn supports_streams(host: &Host, pool: &PoolHandle) -> Result<bool> {
    Ok(!matches!(pool_constraints::get_pool_type(host, pool)?, Some(PoolType::Rbd | PoolType::IscsiDirect)))
}

/// Whether an image can be uploaded directly to a volume of `pool`, without a staging file.
pub fn supports_direct_upload(host: &Host, pool: &PoolHandle) -> Result<bool> {
    Ok(supports_streams(host, pool)? && !root_squash::is_root_squashed(host, pool)?)
}

/// Writes a seed at offset 0 of the raw `volume`, which may already contain `occupied_bytes`.
pub fn write_seed(host: &Host, volume: &VolumeHandle, content: Vec<u8>, occupied_bytes: u64) -> Result<()> {
    // The key of a file or a device is its path, which saves a call.
    if !volume.get_key()?.starts_with('/') && !supports_streams(host, &volume.get_pool()?)? {
        return write_through_staging_file(host, volume, content);
    }
    // With `anonuid`, an export that squashes root accepts the upload.
    match volume.upload_bytes(host, &content, occupied_bytes) {
        Err(error) if is_permission_error(&error) && root_squash::is_root_squashed(host, &volume.get_pool()?)? => {
            let (pool, remedy) = (
                volume.get_pool()?,
                "So QEMU writes the file, which it cannot while a running guest has it in a drive; stop that guest",
            );
            write_through_staging_file(host, volume, content)
                .map_err(|error| root_squash::add_advice(host, &pool, error, remedy))
        }
        result => result.map(drop),
    }
}

fn write_through_staging_file(host: &Host, volume: &VolumeHandle, mut content: Vec<u8>) -> Result<()> {
    // QEMU copies whole sectors. Every seed ends in the byte with which it may be padded.
    let length = (content.len() as u64).next_multiple_of(SECTOR_SIZE);
    content.resize(length.try_into()?, content.last().copied().unwrap_or_default());
    let staging_file =
        StagingFile::create_for_volume(host, &volume.get_pool()?, &volume.get_name()?, DiskFormat::Raw, 0)?;
    staging_file.volume.upload_bytes(host, &content, 0)?;
    let definition = volume.get_xml()?.context(OBJECT_NOT_FOUND)?;
    if definition.get_attribute("type") == Some("file")
        && FileInfo::from_definition(&definition).physical_bytes < length
    {
        CopyDomain::resize_disk(host, access::build_volume_disk(volume, "raw")?, length)?;
    }
    copy_disk(host, access::build_volume_disk(&staging_file.volume, "raw")?, &access::build_slice_disk(volume, length)?)
}

fn copy_disk(host: &Host, source: Element, target: &Element) -> Result<()> {
    CopyDomain::open_disk(host, source)?.copy_disk_to(target, |_, _| Ok(()))
}

impl ResolvedVolume {
    /// The first `length` bytes, or all of them if the volume has fewer.
    pub fn read_first_bytes(&self, host: &Host, length: u64) -> Result<Vec<u8>> {
        if self.is_file() || supports_streams(host, &self.pool)? {
            return self.handle.download_header(host, length);
        }
        let copied_length = length.next_multiple_of(SECTOR_SIZE).min(self.get_capacity("raw"));
        // Other reads, and a write, may stage the same volume concurrently.
        let unique_name = uuid::Uuid::new_v4().to_string();
        let staging_file =
            StagingFile::create_for_volume(host, &self.pool, &unique_name, DiskFormat::Raw, copied_length)?;
        let source = access::build_slice_disk(&self.handle, copied_length)?;
        copy_disk(host, source, &access::build_volume_disk(&staging_file.volume, "raw")?)?;
        staging_file.volume.download_header(host, length)
    }
}
