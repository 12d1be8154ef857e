//! A sequential reader of a remote file. It resumes after failures, and fails if the file's version changes.

use std::io::{self, Read};

use anyhow::{Result, anyhow};
use bytes::{Buf, Bytes};
use pulumi_provider::RequestContext;
use reqwest::{Response, StatusCode, header};
use xxhash_rust::xxh3::Xxh3;

use super::cache::Cache;
use super::http::{FileVersion, RemoteFile, RequestError, RetryCounter, get_header};
use super::ranges::RangeDownloader;

const FILE_CHANGED_MESSAGE: &str = "the file changed on its server during the download; run again to get the new one";

pub struct Download<'a> {
    context: &'a RequestContext,
    remote: RemoteFile,
    pub version: FileVersion,
    /// The response has no `Cache-Control: no-store`.
    pub is_cacheable: bool,
    body: Option<Response>,
    ranges: Option<RangeDownloader>,
    received: RunningHash,
    /// The prefix of a `body` that restarted at offset 0. It must match `received`.
    repeated: Option<RunningHash>,
    retries: RetryCounter,
    unread: Bytes,
}

#[derive(Default)]
struct RunningHash {
    length: u64,
    hash: Xxh3,
}

impl RunningHash {
    fn hash_bytes(&mut self, bytes: &[u8]) {
        self.length += bytes.len() as u64;
        self.hash.update(bytes);
    }
}

impl<'a> Download<'a> {
    /// `None` if the server still has `cached_version`.
    pub fn start_if_modified(
        context: &'a RequestContext,
        remote: &RemoteFile,
        cached_version: Option<&FileVersion>,
        cache: Option<&Cache>,
    ) -> Result<Option<Self>> {
        // A date is compared locally instead, since a server responds 304 for a file that was rolled back.
        let etag =
            cached_version.and_then(|version| version.validator.clone()).filter(|validator| validator.starts_with('"'));
        let mut conditions = Vec::from_iter(etag.map(|etag| (header::IF_NONE_MATCH, etag)));
        let mut retries = RetryCounter::default();
        let (body, version) = loop {
            let response = match context.block_on(remote.send_get(&remote.url, &conditions))? {
                Ok(response) => response,
                Err(failure) => {
                    retries.wait_before_retry(context, failure)?;
                    continue;
                }
            };
            let version = FileVersion::from_response(&response);
            match response.status() {
                StatusCode::OK if cached_version == Some(&version) => return Ok(None),
                StatusCode::OK => break (response, version),
                StatusCode::NOT_MODIFIED if !conditions.is_empty() => match cached_version {
                    Some(cached) if cached.url_hash == version.url_hash => return Ok(None),
                    _ => conditions.clear(),
                },
                _ => retries.wait_before_retry(context, RequestError::from_response(&response))?,
            }
        };
        Ok(Some(Self {
            context,
            remote: remote.clone(),
            is_cacheable: !get_header(&body, header::CACHE_CONTROL)
                .is_some_and(|directives| directives.contains("no-store")),
            ranges: RangeDownloader::from_response(remote, &body, &version, || cache?.create_temp_file()),
            version,
            body: Some(body),
            received: RunningHash::default(),
            repeated: None,
            retries,
            unread: Bytes::new(),
        }))
    }

    /// The XXH3 of the bytes received.
    pub fn get_hash(&self) -> u128 {
        self.received.hash.digest128()
    }

    /// Returns the next chunk, which can be empty, or `None` at the end of the file.
    async fn read_chunk(&mut self) -> Result<Option<Bytes>, RequestError> {
        let position = self.received.length;
        if self.repeated.is_none() && self.version.length == Some(position) {
            return Ok(None);
        }
        if let Some(ranges) = &mut self.ranges
            && ranges.has_reached(position)
        {
            match ranges.read_chunk(position, self.body.is_some()).await {
                Some(chunk) => {
                    self.body = None;
                    return Ok(Some(chunk));
                }
                None => self.ranges = None,
            }
        }
        let mut body = match self.body.take() {
            Some(body) => body,
            None => self.resume_request(position).await?,
        };
        let Some(chunk) = self.remote.read_chunk(&mut body).await? else {
            return match self.version.length {
                None if self.repeated.is_none() => Ok(None),
                _ => Err(RequestError::new_transient(anyhow!("the server sent an incomplete response"))),
            };
        };
        self.body = Some(body);
        self.strip_repeated_prefix(chunk).map(Some)
    }

    /// Requests the original URL, since its redirect target may have expired.
    async fn resume_request(&mut self, position: u64) -> Result<Response, RequestError> {
        self.repeated = None;
        let mut response =
            self.remote.send_get(&self.remote.url, &self.version.build_range_headers(position, None)).await?;
        if self.version.is_continued_by(&response, position) {
            return Ok(response);
        }
        if response.status() != StatusCode::OK {
            response = self.remote.send_get(&self.remote.url, &[]).await?;
        }
        if response.status() != StatusCode::OK {
            return Err(RequestError::from_response(&response));
        }
        let version = FileVersion::from_response(&response);
        if version.length.is_some_and(|length| length < position) {
            return Err(RequestError::new_permanent(anyhow!(FILE_CHANGED_MESSAGE)));
        }
        self.repeated = Some(RunningHash::default());
        // Range requests stay disabled for a new version, which may not start with the bytes already received.
        self.version =
            FileVersion { validator: version.validator.clone().filter(|_| version == self.version), ..version };
        Ok(response)
    }

    fn strip_repeated_prefix(&mut self, mut chunk: Bytes) -> Result<Bytes, RequestError> {
        let Some(repeated) = &mut self.repeated else { return Ok(chunk) };
        let overlap_length = (self.received.length - repeated.length).min(chunk.len() as u64);
        repeated.hash_bytes(&chunk.split_to(overlap_length as usize));
        if repeated.length == self.received.length {
            if repeated.hash.digest128() != self.get_hash() {
                return Err(RequestError::new_permanent(anyhow!(FILE_CHANGED_MESSAGE)));
            }
            self.repeated = None;
        }
        Ok(chunk)
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let context = self.context;
        while self.unread.is_empty() {
            match context.block_on(self.read_chunk()).map_err(io::Error::other)? {
                Ok(None) => return Ok(0),
                Ok(Some(chunk)) if chunk.is_empty() => {}
                Ok(Some(chunk)) => {
                    self.received.hash_bytes(&chunk);
                    (self.unread, self.retries) = (chunk, RetryCounter::default());
                }
                Err(failure) => {
                    (self.body, self.ranges) = (None, None);
                    self.retries
                        .wait_before_retry(context, failure)
                        .map_err(|error| io::Error::other(format!("{error:#}")))?;
                }
            }
        }
        (&mut self.unread).reader().read(buffer)
    }
}
