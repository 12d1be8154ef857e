//! Creates a volume with the content that its inputs select: an image, a clone, an overlay or none.

mod zeroing;

use anyhow::{Context, Result, ensure};

use super::clone::truncation;
use super::{Volume, creation};
use crate::framework::driver::Operation;
use crate::image::DiskFormat;
use crate::libvirt::{CopyDomain, PoolHandle, VolumeHandle};
use crate::storage::access;
use crate::storage::{pool_constraints, root_squash};
use crate::types::Size;
use crate::xml::Element;

/// The context for creating one volume.
pub(super) struct VolumeBuilder<'a> {
    pub volume: &'a Volume,
    pub operation: &'a Operation<'a>,
    pub pool: &'a PoolHandle,
    /// The pool's volumes are files, which can have any format and are extended by writes.
    pub is_file_based: bool,
}

impl Volume {
    /// The `size` input, or else `capacity`. Fails if `size` is below the `capacity` of the source `source_label`.
    pub(super) fn resolve_size(&self, capacity: u64, source_label: &str) -> Result<u64> {
        let size = self.size.map_or(capacity, Size::to_bytes);
        let minimum = Size::from_bytes(capacity);
        ensure!(
            size >= capacity,
            "`size` is below that of the {source_label}; set it to {minimum} or more, or omit it"
        );
        Ok(size)
    }

    pub(super) fn create_with_content(&self, operation: &Operation, pool: &PoolHandle) -> Result<()> {
        let is_file_based = pool_constraints::is_file_based(operation.host, pool)?;
        let builder = VolumeBuilder { volume: self, operation, pool, is_file_based };
        match (&self.source, &self.clone_from, &self.base_volume_id) {
            (Some(source), ..) => builder.create_from_source(source),
            (_, Some(reference), _) => builder.create_clone(reference),
            (.., Some(base)) => {
                truncation::verify_backing_file(operation.host, base).and_then(|()| builder.create_overlay(base))
            }
            _ => {
                let size = self.size.context("`size` is required")?.to_bytes();
                let format = self.format.unwrap_or(pool_constraints::get_default_format(is_file_based));
                if builder.has_stale_data()? {
                    return builder.create_and_write(format, size, |volume| builder.zero_from_offset(volume, 0));
                }
                creation::create_empty_volume(operation, pool, &builder.prepare_definition(format, size)).map(drop)
            }
        }
    }
}

impl VolumeBuilder<'_> {
    /// Builds the definition of the new volume, and sets the `format` output.
    pub fn prepare_definition(&self, format: DiskFormat, capacity: u64) -> Element {
        self.operation.set_output(Volume::KEYS.format, format);
        self.volume.build_definition(format, capacity)
    }

    pub fn create_and_write(
        &self,
        format: DiskFormat,
        capacity: u64,
        write_content: impl FnOnce(&VolumeHandle) -> Result<()>,
    ) -> Result<()> {
        creation::create_volume_with_content(
            self.operation,
            self.pool,
            &self.prepare_definition(format, capacity),
            write_content,
        )
    }

    pub fn resolve_size(&self, capacity: u64, source_label: &str) -> Result<u64> {
        self.volume.resolve_size(capacity, source_label)
    }

    pub fn resize_to_desired_size(&self, volume: &VolumeHandle, capacity: u64, source_label: &str) -> Result<()> {
        match self.resolve_size(capacity, source_label)? {
            size if size > capacity => self.resize_file(volume, size),
            _ => Ok(()),
        }
    }

    /// Under `root_squash` only a qcow2 copy is resized after its creation, since every image is staged and copied there.
    pub fn resize_file(&self, volume: &VolumeHandle, bytes: u64) -> Result<()> {
        match root_squash::is_root_squashed(self.operation.host, self.pool)? {
            true => CopyDomain::resize_disk(self.operation.host, access::build_volume_disk(volume, "qcow2")?, bytes),
            false => volume.resize_volume(self.operation.host, bytes),
        }
    }
}
