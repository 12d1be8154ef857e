//! Creates a volume from `source`, by an upload from the client or a download on the hypervisor.

mod host_download;

use anyhow::{Context, Result};
use property_schema::{PartialInputs, PropertyType, ValidationErrors};
use pulumi_provider::Path;

use super::builder::VolumeBuilder;
use super::clone::{CopySource, truncation};
use super::staging::StagingFile;
use super::{Volume, creation, transfer};
use crate::image;
use crate::image::extents::ExtentHasher;
use crate::image::{DiskFormat, Image, Source};
use crate::libvirt::{Host, OBJECT_NOT_FOUND, VolumeHandle};
use crate::storage::access;
use crate::storage::pool_constraints;
use crate::types::Size;

/// An upper bound on the header and tables of an empty qcow2 file, which an upload must overwrite completely.
const MAX_EMPTY_QCOW2_BYTES: u64 = 1 << 20;
const CLIENT_DOWNLOAD_ADVICE: &str = "set `download` to `client`";

/// Which machine downloads a URL.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum Download {
    /// The machine that runs Pulumi, which uploads the image to the hypervisor.
    Client,
    /// The hypervisor. The server must support range requests and need no headers, and the image cannot be
    /// compressed. With `checksum` the volume is read back to verify it; without, the hypervisor downloads it twice.
    Host,
}

/// The format and the virtual size of an image that has been written to a file.
type ImageInfo = (DiskFormat, u64);

pub fn validate_inputs(volume: &PartialInputs<Volume>, errors: &mut ValidationErrors) {
    let may_be_url = matches!(volume.source, Some(Source::Url(_))) || volume.is_unresolved(Volume::KEYS.source);
    for name in volume.headers.iter().flat_map(|headers| headers.keys()) {
        if let Err(reason) = image::parse_header_name(name) {
            errors.add_error(Path::from(Volume::KEYS.headers).with_field(name), reason);
        }
    }
    let has_headers = volume.headers.as_ref().is_some_and(|headers| !headers.is_empty());
    if has_headers && !may_be_url {
        errors
            .add_error(Volume::KEYS.headers, "applies only to an HTTP(S) request; set `source` to a URL, or remove it");
    }
    if volume.download != Some(Download::Host) {
        return;
    }
    if !may_be_url {
        errors.add_error(
            Volume::KEYS.download,
            "needs a URL as `source`; remove it, and use `cloneFrom` for a file on the hypervisor",
        );
    }
    if has_headers {
        errors.add_error(
            Volume::KEYS.headers,
            format!("cannot be sent in a download by the host; remove them, or {CLIENT_DOWNLOAD_ADVICE}"),
        );
    }
    if matches!(&volume.source, Some(Source::Url(url)) if !url.username().is_empty() || url.password().is_some()) {
        errors.add_error(
            Volume::KEYS.source,
            format!("has a user and password, which the host cannot send; {CLIENT_DOWNLOAD_ADVICE}"),
        );
    }
}

pub fn preview_create(host: &Host, volume: &Volume) -> Result<()> {
    match (&volume.source, volume.download) {
        // The host may not exist yet.
        (Some(Source::Url(url)), Some(Download::Host)) if host.ensure_connected().is_ok() => {
            host_download::check_curl_driver(host, url)
        }
        _ => Ok(()),
    }
}

impl VolumeBuilder<'_> {
    pub(super) fn create_from_source(&self, source: &Source) -> Result<()> {
        match (source, self.volume.download) {
            (Source::Url(url), Some(Download::Host)) => self.download_on_host(url),
            _ => self.upload_from_client(source),
        }
    }

    fn upload_from_client(&self, source: &Source) -> Result<()> {
        let (host, volume) = (self.operation.host, self.volume);
        let headers = volume.headers.clone().unwrap_or_default();
        let (checksum, identify_image) = (volume.checksum.as_ref(), |header: &[u8]| self.identify_image(header));
        Image::fetch_with(host.context, source, &headers, checksum, identify_image, |image| self.store_image(image))
    }

    fn store_image(&self, image: Image) -> Result<()> {
        let (host, volume) = (self.operation.host, self.volume);
        let image = image.with_size_limit(volume.size.map(Size::to_bytes));
        let Image { format, capacity, needs_length_check, .. } = image;
        let size = capacity.map(|capacity| self.resolve_size(capacity, "image")).transpose()?;
        if let Some(size) = size.filter(|_| format == DiskFormat::Raw)
            && self.has_stale_data()?
        {
            return self.create_and_write(format, size, |volume| {
                let definition = volume.get_xml()?.context(OBJECT_NOT_FOUND)?;
                let capacity = definition.get_value("capacity").context("the volume has no capacity")?.parse()?;
                let skipped_ranges =
                    image.stream_extents(|extents| volume.upload_to_device(host, extents, capacity))?;
                self.zero_ranges(volume, skipped_ranges)
            });
        }
        let upload_image = |volume: &VolumeHandle| {
            let occupied_bytes = if format == DiskFormat::Qcow2 { MAX_EMPTY_QCOW2_BYTES } else { 0 };
            let mut hasher = ExtentHasher::default();
            let length = image.stream_extents(|extents| {
                let mut extents =
                    extents.inspect(|extent| extent.iter().for_each(|extent| _ = hasher.hash_extent(extent)));
                volume.upload_extents(host, &mut extents, occupied_bytes)
            })?;
            self.operation.set_output(creation::IMAGE_DIGEST_KEY, format!("{format} {:x}", hasher.into_digest()));
            if needs_length_check {
                truncation::verify_volume(host, volume)?;
            }
            Ok((format, capacity.unwrap_or(length)))
        };
        match size {
            // A device is created at its final size.
            Some(size)
                if !self.is_file_based
                    && format == DiskFormat::Raw
                    && transfer::supports_direct_upload(host, self.pool)? =>
            {
                self.create_and_write(format, size, |volume| upload_image(volume).map(drop))
            }
            _ => self.receive_image(format, 0, upload_image),
        }
    }

    /// Calls `write_image` on a new file with the initial `format` and `length`: the volume itself, or a staging file
    /// that is then converted into the volume.
    fn receive_image(
        &self,
        format: DiskFormat,
        length: u64,
        write_image: impl FnOnce(&VolumeHandle) -> Result<ImageInfo>,
    ) -> Result<()> {
        if self.is_file_based && transfer::supports_direct_upload(self.operation.host, self.pool)? {
            return self.create_and_write(format, length, |volume| {
                let (format, capacity) = write_image(volume)?;
                self.operation.set_output(Volume::KEYS.format, format);
                self.resize_to_desired_size(volume, capacity, "image")
            });
        }
        // The pool's constraints are checked before the image is transferred.
        creation::reject_name_conflict(self.operation.host, self.pool, self.volume.get_volume_name())?;
        pool_constraints::adapt_definition(
            self.operation.host,
            self.pool,
            &self.volume.build_definition(DiskFormat::Raw, length),
        )?;
        let staging_file =
            StagingFile::new(self, format, length).context("cannot create a staging file to convert the image from")?;
        let (format, _) = write_image(&staging_file.volume)?;
        self.create_copy(
            CopySource::from_standalone_disk(access::build_volume_disk(&staging_file.volume, &format.to_string())?),
            "image",
        )
    }

    fn identify_image(&self, header: &[u8]) -> Result<(DiskFormat, Option<u64>)> {
        match image::detect_format(header, self.volume.format) {
            // A device accepts either format, and stores the image as raw.
            Err(_) if !self.is_file_based => image::detect_format(header, None),
            identified => identified,
        }
    }
}
