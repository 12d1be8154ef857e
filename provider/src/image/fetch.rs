//! A reader of a source's bytes, before decompression: from a local file, the cache or a server.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use pulumi_provider::RequestContext;
use url::Position;

use super::cache::{Cache, Entry, PartialEntry, Slot};
use super::checksum::{Digest, ExpectedDigest, Verifier};
use super::download::Download;
use super::http::{DowngradePolicy, HeaderText, RemoteFile, parse_header_name};
use super::{DownloadSettings, Progress, Source};

pub type Headers = BTreeMap<String, HeaderText>;

/// A truncated or corrupt file causes an error at the end of the stream, and is not cached.
pub struct SourceReader<'a> {
    origin: Origin<'a>,
    label: String,
    verifier: Option<Verifier>,
    partial_entry: Option<PartialEntry>,
    progress: Progress<'a>,
    bytes_read: u64,
    pub length: Option<u64>,
}

enum Origin<'a> {
    Local(File),
    Cached(Entry),
    Server(Box<Download<'a>>),
}

impl<'a> SourceReader<'a> {
    pub fn open_image(
        context: &'a RequestContext,
        source: &Source,
        headers: &Headers,
        expected: Option<&ExpectedDigest>,
    ) -> Result<Self> {
        let digest = expected.map(|expected| expected.digest.clone());
        Self::new(
            context,
            source,
            headers,
            digest,
            DowngradePolicy::from_image_digest(expected),
            DownloadSettings::get_global(),
        )
    }

    pub fn open_checksum_file(context: &'a RequestContext, source: &Source, headers: &Headers) -> Result<Self> {
        Self::new(
            context,
            source,
            headers,
            None,
            DowngradePolicy::CHECKSUM_FILE,
            DownloadSettings { cache: None, ..DownloadSettings::get_global() },
        )
    }

    fn new(
        context: &'a RequestContext,
        source: &Source,
        headers: &Headers,
        expected: Option<Digest>,
        downgrade: DowngradePolicy,
        DownloadSettings { cache, idle_timeout }: DownloadSettings,
    ) -> Result<Self> {
        let label = source.to_redacted_string();
        let (origin, length, partial_entry) = match source {
            Source::File(path) => {
                let file = File::open(path).with_context(|| {
                    format!(
                        "cannot open {label} on the machine that runs Pulumi (paths are relative to the program's \
                         directory, and `cloneFrom` takes a path on the hypervisor)"
                    )
                })?;
                let metadata = file.metadata()?;
                ensure!(!metadata.is_dir(), "{label} is a directory; use the path of a file in it");
                (Origin::Local(file), metadata.is_file().then_some(metadata.len()), None)
            }
            Source::Url(url) => {
                let headers =
                    headers.iter().filter_map(|(name, text)| Some((parse_header_name(name).ok()?, text.0.clone())));
                let remote = RemoteFile { url: url.clone(), headers: headers.collect(), idle_timeout, downgrade };
                open_remote_file(context, &remote, cache, expected.as_ref())
                    .with_context(|| format!("cannot download {label}"))?
            }
        };
        let activity = if matches!(origin, Origin::Server(_)) { "downloading" } else { "uploading" };
        let (verifier, progress) = (expected.map(Digest::into_verifier), Progress::new(context, activity));
        Ok(Self { origin, label, verifier, partial_entry, progress, bytes_read: 0, length })
    }

    /// The cache slot, if the source is read from the cache.
    pub fn get_cache_slot(&self) -> Option<Slot> {
        if let Origin::Cached(entry) = &self.origin { Some(entry.slot.clone()) } else { None }
    }

    /// A handle to the local file, unless it must be read sequentially.
    pub fn clone_seekable_file(&self) -> io::Result<Option<File>> {
        match &self.origin {
            Origin::Local(file) if self.verifier.is_none() && self.length.is_some() => file.try_clone().map(Some),
            _ => Ok(None),
        }
    }

    fn verify_and_commit(&mut self) -> io::Result<()> {
        self.verifier.as_ref().map_or(Ok(()), Verifier::verify_digest)?;
        if let (Some(partial_entry), Origin::Server(download)) = (self.partial_entry.take(), &self.origin)
            && (self.verifier.is_some() || download.version.is_verifiable())
        {
            partial_entry.commit_entry(&download.version, download.get_hash());
        }
        Ok(())
    }
}

/// A cache entry is used if it has the expected digest, or if the server confirms that it is current.
fn open_remote_file<'a>(
    context: &'a RequestContext,
    remote: &RemoteFile,
    cache: Option<Cache>,
    expected: Option<&Digest>,
) -> Result<(Origin<'a>, Option<u64>, Option<PartialEntry>)> {
    let use_entry = |entry: Entry| {
        let length = entry.version.length;
        (Origin::Cached(entry), length, None)
    };
    let cache_key = expected.map_or_else(|| build_cache_key(remote), |digest| digest.to_string().into());
    let slot = cache.as_ref().map(|cache| cache.get_slot(&cache_key));
    let open_entry = || slot.as_ref()?.open_entry();
    let (entry, partial_entry) = match (open_entry(), &slot) {
        (Some(entry), _) if expected.is_some() => return Ok(use_entry(entry)),
        (None, Some(slot)) => {
            let partial_entry = slot.lock_for_writing(context)?;
            // The previous lock holder may have written the entry.
            match open_entry() {
                Some(entry) if expected.is_some() => return Ok(use_entry(entry)),
                Some(entry) => (Some(entry), None),
                None => (None, partial_entry),
            }
        }
        (entry, _) => (entry, None),
    };
    let cached_version = entry.as_ref().map(|entry| &entry.version);
    let Some(download) = Download::start_if_modified(context, remote, cached_version, cache.as_ref())? else {
        return entry.map(use_entry).context("the server sent no content");
    };
    let length = download.version.length;
    let partial_entry = match slot {
        _ if !download.is_cacheable || (expected.is_none() && !download.version.is_verifiable()) => None,
        Some(slot) if entry.is_some() => slot.lock_for_writing(context)?,
        _ => partial_entry,
    };
    let partial_entry = partial_entry.and_then(|entry| entry.reserve_space(length.unwrap_or(0)));
    Ok((Origin::Server(Box::new(download)), length, partial_entry))
}

/// Headers are part of the key, since they can select a file. The password cannot, and the server checks it on each
/// use.
fn build_cache_key(remote: &RemoteFile) -> Vec<u8> {
    let url = &remote.url;
    let address = [url.scheme(), url.username(), &url[Position::BeforeHost..Position::AfterQuery]].map(str::as_bytes);
    let headers = remote.headers.iter().flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]);
    address.into_iter().chain(headers).collect::<Vec<_>>().join(&b'\n')
}

impl Read for SourceReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let result = match &mut self.origin {
            Origin::Local(file) => file.read(buffer),
            Origin::Cached(entry) => entry.read(buffer),
            Origin::Server(download) => download.read(buffer),
        };
        let length = result.map_err(|error| {
            io::Error::other(format!("reading {} stopped after {}: {error}", self.label, ByteSize(self.bytes_read)))
        })?;
        if length == 0 && !buffer.is_empty() {
            return self.verify_and_commit().map(|()| 0);
        }
        let bytes = &buffer[..length];
        self.verifier.iter_mut().for_each(|verifier| verifier.hash_bytes(bytes));
        self.partial_entry.take_if(|partial_entry| !partial_entry.append_bytes(bytes));
        self.bytes_read += length as u64;
        self.progress.report_bytes(self.bytes_read, self.length);
        Ok(length)
    }
}
