//! Downloads `source` with the hypervisor's QEMU, and verifies the result.

use std::time::Instant;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use url::Url;

use super::{CLIENT_DOWNLOAD_ADVICE, ImageInfo};
use crate::image;
use crate::image::{
    Compression, DiskFormat, DowngradePolicy, DownloadSettings, ExpectedDigest, Headers, Progress, Source,
};
use crate::libvirt::{BlockCopyError, CopyDomain, Host, VolumeHandle};
use crate::resources::volume::builder::VolumeBuilder;
use crate::resources::volume::clone::truncation;
use crate::resources::volume::staging::StagingFile;
use crate::storage::access;
use crate::types::DurationValue;
use crate::xml::Element;

/// Fails if the host's QEMU has no driver for the scheme of `url`. A host that has one does not contact the server.
pub fn check_curl_driver(host: &Host, url: &Url) -> Result<()> {
    let features = host.get_qemu_features()?;
    // libvirt can be configured to download with nbdkit instead, so only an attempt is conclusive.
    if !(if url.scheme() == "https" { features.has_https } else { features.has_http })
        && let Err(error) =
            CopyDomain::open_url(host, build_http_disk(url), None, DowngradePolicy::from_image_digest(None))
        && CopyDomain::is_missing_driver_error(&error)
    {
        bail!("download: {}", describe_missing_driver(url));
    }
    Ok(())
}

fn describe_missing_driver(url: &Url) -> String {
    format!(
        "the hypervisor's QEMU has no `{}` block driver. Install `qemu-block-extra` or `qemu-kvm-block-curl` there, or \
         {CLIENT_DOWNLOAD_ADVICE}",
        url.scheme()
    )
}

impl VolumeBuilder<'_> {
    pub(super) fn download_on_host(&self, url: &Url) -> Result<()> {
        let (source, read_checksums) =
            (Source::Url(url.clone()), |checksum_source: &Source| self.read_checksum_file(checksum_source));
        let expected = self
            .volume
            .checksum
            .as_ref()
            .map(|checksum| checksum.resolve_digest(&source, read_checksums))
            .transpose()?;
        self.download_image(url, expected.as_ref()).map_err(|error| describe_failure(url, &error))
    }

    fn download_image(&self, url: &Url, expected: Option<&ExpectedDigest>) -> Result<()> {
        let host = self.operation.host;
        let downgrade = match url.query() {
            // QEMU sends the URL as `Referer` after a redirect, and its query can be a signature.
            Some(_) => DowngradePolicy::Refuse(
                "the query of `source` would be sent unencrypted, so set `download` to `client`, with a `checksum`",
            ),
            None => DowngradePolicy::from_image_digest(expected),
        };
        let copier = open_url(host, url, None, downgrade)?;
        let length = copier.get_capacity()?;
        ensure!(length > 0, "it is empty");
        self.receive_image(DiskFormat::Raw, length, |volume| {
            let mut is_inspected = false;
            copy_to_volume(host, copier, volume, |done| {
                // An invalid header aborts the download early.
                if done > 0 && done < length && !std::mem::replace(&mut is_inspected, true) {
                    self.inspect_image(host, volume, length)?;
                }
                Ok(())
            })?;
            let image_info = self.inspect_image(host, volume, length)?;
            match expected {
                Some(expected) => verify_checksum(host, volume, length, expected)?,
                None => verify_unchanged(host, url, downgrade, volume, length)?,
            }
            if image_info.0 == DiskFormat::Qcow2 {
                truncation::verify_volume(host, volume)?;
                // libvirt lists the volume as raw until the next pool refresh.
                volume.get_pool()?.force_refresh_pool(host)?;
            }
            Ok(image_info)
        })
    }

    /// Validates the image in `volume`. Only its header is transferred to the client.
    fn inspect_image(&self, host: &Host, volume: &VolumeHandle, length: u64) -> Result<ImageInfo> {
        let header = volume.download_header(host, image::HEADER_LENGTH)?;
        if Compression::from_header(&header).is_some() {
            bail!(
                "it is compressed, and the host cannot decompress it; use the URL of an uncompressed image, or {CLIENT_DOWNLOAD_ADVICE}"
            );
        }
        let (format, capacity) = self.identify_image(&header)?;
        let capacity = capacity.unwrap_or(length);
        self.resolve_size(capacity, "image").map(|_| (format, capacity))
    }

    /// Tries the host first, since the client may have no route to the server. The client is the fallback, since only
    /// it supports credentials and servers without range requests.
    fn read_checksum_file(&self, checksum_source: &Source) -> Result<Vec<u8>> {
        let context = self.operation.host.context;
        let read_on_client = || image::read_checksum_file(context, checksum_source, &Headers::new());
        match checksum_source {
            Source::Url(url) if url.username().is_empty() && url.password().is_none() => {
                self.download_checksum_file(url).or_else(|host_error| {
                    context.check_cancellation()?;
                    read_on_client().map_err(|error| anyhow!("{error:#}\n{}", describe_failure(url, &host_error)))
                })
            }
            _ => read_on_client(),
        }
    }

    fn download_checksum_file(&self, url: &Url) -> Result<Vec<u8>> {
        let host = self.operation.host;
        let copier = open_url(host, url, None, DowngradePolicy::CHECKSUM_FILE)?;
        let length = copier.get_capacity()?;
        ensure!(
            (1..=image::MAX_CHECKSUM_FILE_SIZE).contains(&length),
            "a checksum file must be between 1 byte and 16 MiB"
        );
        let staging_file = StagingFile::new(self, DiskFormat::Raw, length)?;
        copy_to_volume(host, copier, &staging_file.volume, |_| Ok(()))?;
        let mut content = staging_file.volume.download_header(host, length)?;
        // QEMU pads the last sector with zeros. The last character of a little-endian UTF-16 file ends in one too.
        let code_unit_size = if content.starts_with(&[0xff, 0xfe]) { 2 } else { 1 };
        content.truncate(
            content.iter().rposition(|byte| *byte != 0).map_or(0, |index| (index + 1).next_multiple_of(code_unit_size)),
        );
        Ok(content)
    }
}

fn describe_failure(url: &Url, error: &Error) -> Error {
    // QEMU's error includes the URL, whose query can be a signature.
    let query = url.query().map(|query| format!("?{query}"));
    let reason = query.iter().fold(format!("{error:#}"), |reason, query| reason.replace(query, ""));
    anyhow!("the host cannot download {}: {reason}", Source::Url(url.clone()).to_redacted_string())
}

fn open_url<'a>(
    host: &'a Host,
    url: &Url,
    local_copy: Option<Element>,
    downgrade: DowngradePolicy,
) -> Result<CopyDomain<'a>> {
    CopyDomain::open_url(host, build_http_disk(url), local_copy, downgrade).map_err(|error| match downgrade {
        DowngradePolicy::Refuse(advice) if CopyDomain::is_downgrade_error(&error) => {
            anyhow!("it redirects from HTTPS to HTTP; {advice}")
        }
        _ if CopyDomain::is_missing_driver_error(&error) => anyhow!(describe_missing_driver(url)),
        _ => anyhow!(
            "{error:#}\nThe hypervisor must reach the server without a proxy and have QEMU's curl driver \
             (`qemu-block-extra` or `qemu-kvm-block-curl`), and the server must support HEAD and range requests. \
             Otherwise {CLIENT_DOWNLOAD_ADVICE}"
        ),
    })
}

/// `on_progress` receives the count of bytes copied.
fn copy_to_volume(
    host: &Host,
    copier: CopyDomain,
    volume: &VolumeHandle,
    mut on_progress: impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    let mut report_progress = track_progress(host, "the host is downloading", copier.get_capacity()?);
    let on_copied = |done, _| report_progress(done).and_then(|()| on_progress(done));
    copier.copy_disk_to(&access::build_volume_disk(volume, "raw")?, on_copied).map_err(|error| match error.is::<BlockCopyError>() {
        true => anyhow!(
            "{error}\nThe server may have failed, changed the file, redirected from HTTPS to HTTP, or taken longer than \
             `connectTimeout` to send 4 MiB. Run again, or {CLIENT_DOWNLOAD_ADVICE}"
        ),
        false => error,
    })
}

/// Returns a callback that reports the transferred byte count, and fails if that does not increase within a timeout.
fn track_progress<'a>(host: &'a Host, activity: &'static str, length: u64) -> impl FnMut(u64) -> Result<()> + 'a {
    let (progress, mut last_count, mut last_change) = (Progress::new(host.context, activity), 0, Instant::now());
    // QEMU's own request timeout expires first, unless QEMU hangs.
    let timeout = DownloadSettings::get_global().idle_timeout.saturating_mul(3);
    move |done| {
        progress.report_bytes(done, Some(length));
        if done > last_count {
            (last_count, last_change) = (done, Instant::now());
        }
        ensure!(
            last_change.elapsed() < timeout,
            "it made no progress for {} (3 × `connectTimeout`); run again, or {CLIENT_DOWNLOAD_ADVICE}",
            DurationValue(timeout)
        );
        Ok(())
    }
}

/// libvirt has no call to hash a volume, so the client reads it back.
fn verify_checksum(host: &Host, volume: &VolumeHandle, length: u64, expected: &ExpectedDigest) -> Result<()> {
    let (progress, mut done) = (Progress::new(host.context, "verifying"), 0);
    expected.verify_padded(|consume| {
        volume.stream_content(host, length, &mut |bytes| {
            consume(bytes);
            done += bytes.len() as u64;
            progress.report_bytes(done, Some(length));
            Ok(())
        })
    })
}

/// Downloads the file again on the host and compares it with `volume`. QEMU reads in independent range requests and
/// ignores validators, so only a second pass shows that all ranges belong to one version.
fn verify_unchanged(
    host: &Host,
    url: &Url,
    downgrade: DowngradePolicy,
    volume: &VolumeHandle,
    length: u64,
) -> Result<()> {
    let copier = open_url(host, url, Some(access::build_volume_disk(volume, "raw")?), downgrade)?;
    ensure!(copier.get_capacity()? == length, "the file changed on its server during the download; run again");
    let result = copier.compare_disks(track_progress(host, "the host is verifying", length));
    host.context.check_cancellation()?;
    result.context(
        "the file changed on its server during the download, or could not be fetched again to rule that out. Run \
         again, or set `checksum`",
    )
}

/// A raw `<disk>` for `url`, since QEMU must not follow the references in an unverified header.
fn build_http_disk(url: &Url) -> Element {
    let path = percent_encoding::percent_decode_str(url.path()).decode_utf8_lossy();
    let mut source = Element::new("source")
        .with_value("@protocol", url.scheme())
        .with_value("@name", path.strip_prefix('/').unwrap_or(&path))
        .with_value("host/@name", url.host_str().unwrap_or_default().trim_matches(['[', ']']))
        .with_value("host/@port", url.port_or_known_default().unwrap_or_default())
        .with_value("timeout/@seconds", DownloadSettings::get_global().idle_timeout.as_secs().clamp(1, 10_000))
        // QEMU requests read-ahead data a second time.
        .with_value("readahead/@size", 512);
    if let Some(query) = url.query() {
        source.set_value("@query", query);
    }
    let mut disk = Element::new("disk").with_value("@type", "network").with_value("driver/@type", "raw");
    disk.append_child(source);
    disk
}
