//! Disk images, in one streaming pass: fetch, verify, decompress, detect the format. Also seed images.

mod cache;
mod checksum;
mod decompress;
mod download;
pub mod extents;
mod fetch;
mod format;
mod http;
mod progress;
pub mod qcow2;
mod ranges;
pub mod seed;
mod source;

use std::io::{self, Cursor, Read};
use std::path::PathBuf;
use std::sync::mpsc::sync_channel;
use std::time::Duration;

use anyhow::{Context, Result};
use cache::Cache;
pub use checksum::{Checksum, ExpectedDigest, MAX_CHECKSUM_FILE_SIZE, read_checksum_file};
pub use decompress::Compression;
use extents::Extent;
pub use fetch::Headers;
use fetch::SourceReader;
pub use format::{DiskFormat, HEADER_LENGTH, detect_format, has_external_file, is_qcow2, read_sole_backing_name};
pub use http::{DowngradePolicy, parse_header_name};
use parking_lot::Mutex;
pub use progress::Progress;
use pulumi_provider::RequestContext;
pub use source::Source;

use crate::types::Size;

static SETTINGS: Mutex<DownloadSettings> = Mutex::new(DownloadSettings { cache: None, idle_timeout: Duration::ZERO });

/// The provider's settings for downloads.
#[derive(Clone)]
pub struct DownloadSettings {
    cache: Option<Cache>,
    /// The maximum time to wait for the server's next bytes.
    pub idle_timeout: Duration,
}

impl DownloadSettings {
    pub fn set_global(cache_directory: Option<PathBuf>, cache_limit: u64, idle_timeout: Duration) {
        let directory = cache_directory.or_else(|| Some(dirs::cache_dir()?.join("pulumi-libvirt")));
        *SETTINGS.lock() =
            Self { cache: directory.map(|directory| Cache { directory, limit: cache_limit }), idle_timeout };
    }

    pub fn get_global() -> Self {
        SETTINGS.lock().clone()
    }
}

/// An open image whose header has been parsed.
pub struct Image<'a> {
    pub format: DiskFormat,
    /// The virtual size in bytes, if it is known before the end of the stream.
    pub capacity: Option<u64>,
    /// Its qcow2 tables are in an order in which streaming does not detect every truncation.
    pub needs_length_check: bool,
    extents: Box<dyn Iterator<Item = io::Result<Extent>> + Send + 'a>,
}

impl<'a> Image<'a> {
    /// Passes the image to `consume`, which must clean up if it fails. `detect_format` returns the format and the
    /// virtual size from the header.
    ///
    /// A cache entry is verified while it is read. If it is corrupt, `consume` is called again with a new download.
    pub fn fetch_with(
        context: &'a RequestContext,
        source: &Source,
        headers: &Headers,
        checksum: Option<&Checksum>,
        detect_format: impl Fn(&[u8]) -> Result<(DiskFormat, Option<u64>)>,
        consume: impl Fn(Self) -> Result<()>,
    ) -> Result<()> {
        let no_headers = Headers::new();
        let read_checksums = |checksum_file: &Source| {
            read_checksum_file(
                context,
                checksum_file,
                if checksum_file.has_same_origin(source) { headers } else { &no_headers },
            )
        };
        let expected = checksum.map(|checksum| checksum.resolve_digest(source, read_checksums)).transpose()?;
        let open_reader = || SourceReader::open_image(context, source, headers, expected.as_ref());
        let consume_reader =
            |source_reader| consume(Self::from_reader(context, source, source_reader, &detect_format)?);
        let source_reader = open_reader()?;
        let slot = source_reader.get_cache_slot();
        match consume_reader(source_reader) {
            Err(_)
                if context.get_partial_state().is_none()
                    && slot.is_some_and(|slot| slot.remove_if_corrupt(context)) =>
            {
                consume_reader(open_reader()?)
            }
            result => result,
        }
    }

    fn from_reader(
        context: &'a RequestContext,
        source: &Source,
        source_reader: SourceReader<'a>,
        detect_format: impl FnOnce(&[u8]) -> Result<(DiskFormat, Option<u64>)>,
    ) -> Result<Self> {
        let (file, length) = (source_reader.clone_seekable_file()?, source_reader.length);
        let describe_failure = || format!("cannot use {}", source.to_redacted_string());
        let (compression, decompressed) =
            decompress::decompress_stream(source_reader).with_context(describe_failure)?;
        let (header, content) = peek_prefix(decompressed, HEADER_LENGTH).with_context(describe_failure)?;
        let (format, capacity) = detect_format(&header).with_context(describe_failure)?;
        let length = length.filter(|_| compression.is_none());
        let extents: Box<dyn Iterator<Item = _> + Send> = match file.zip(length) {
            Some((file, length)) => {
                let (progress, mut uploaded_bytes) = (Progress::new(context, "uploading"), 0);
                Box::new(extents::from_file(file, length).inspect(move |extent| {
                    uploaded_bytes += extent.as_ref().map_or(0, Extent::get_length);
                    progress.report_bytes(uploaded_bytes, Some(length));
                }))
            }
            None => Box::new(extents::from_reader(content)),
        };
        let extents =
            if format == DiskFormat::Qcow2 { Box::new(qcow2::detect_truncation(&header, extents)) } else { extents };
        let needs_length_check = format == DiskFormat::Qcow2 && qcow2::has_relocated_l1_table(&header);
        Ok(Self { format, capacity: capacity.or(length), needs_length_check, extents })
    }

    /// Makes content of unknown length fail as soon as it exceeds the maximum for a volume of `size` bytes. A small
    /// file can decompress to any length, and a stream can be infinite.
    pub fn with_size_limit(self, size: Option<u64>) -> Self {
        const DEFAULT_MAX_LENGTH: u64 = 256 << 30;
        let max_length = match (self.format, self.capacity) {
            (DiskFormat::Raw, Some(_)) => return self,
            (DiskFormat::Raw, None) => size.unwrap_or(DEFAULT_MAX_LENGTH),
            // Tables and snapshots add to the virtual size.
            (DiskFormat::Qcow2, _) => size.map_or(DEFAULT_MAX_LENGTH, |size| DEFAULT_MAX_LENGTH.max(2 * size)),
        };
        let mut total_length = 0;
        let extents = self.extents.map(move |extent| {
            total_length += extent.as_ref().map_or(0, Extent::get_length);
            if total_length <= max_length {
                return extent;
            }
            let max_length = Size::from_bytes(max_length);
            Err(io::Error::other(format!(
                "the image has more than {max_length}; if that is expected, set a larger `size`"
            )))
        });
        Self { extents: Box::new(extents), ..self }
    }

    /// Passes the decompressed extents to `send`, while another thread reads ahead. For a truncated or corrupt image,
    /// the last item is an error.
    pub fn stream_extents<T>(self, send: impl FnOnce(&mut dyn Iterator<Item = io::Result<Extent>>) -> T) -> T {
        const READ_AHEAD_COUNT: usize = 1;
        let (sender, receiver) = sync_channel(READ_AHEAD_COUNT);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                for extent in self.extents {
                    let is_last = extent.is_err();
                    if sender.send(extent).is_err() || is_last {
                        break;
                    }
                }
            });
            send(&mut receiver.into_iter())
        })
    }
}

/// Returns the first `length` bytes, and a reader that still yields them.
fn peek_prefix<R: Read>(mut reader: R, length: u64) -> io::Result<(Vec<u8>, impl Read)> {
    let mut prefix = Vec::new();
    reader.by_ref().take(length).read_to_end(&mut prefix)?;
    Ok((prefix.clone(), Cursor::new(prefix).chain(reader)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn infinite_image_fails_at_length_limit_derived_from_size() {
        let count_accepted_gibibytes = |format, size| {
            let extents = Box::new(std::iter::repeat_with(|| Ok(Extent::Zeros(1 << 30))));
            Image { format, capacity: None, needs_length_check: false, extents }
                .with_size_limit(size)
                .extents
                .take_while(Result::is_ok)
                .count()
        };
        let sizes = [None, Some(1 << 30), Some(1 << 40)];
        assert_eq!(sizes.map(|size| count_accepted_gibibytes(DiskFormat::Raw, size)), [256, 1, 1024]);
        assert_eq!(sizes.map(|size| count_accepted_gibibytes(DiskFormat::Qcow2, size)), [256, 256, 2048]);
    }
}
