//! Parallel range requests for the next segments of a file. Mirrors limit the rate of each connection.
//!
//! Each request costs a round trip, so segments are large, and are buffered in a temporary file rather than in memory.
//! No request is retried here: after the first failure, the download continues over one connection.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use reqwest::{Response, header};
use rustix::buffer::spare_capacity;
use rustix::io::pread;
use tokio::runtime::Handle;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::timeout;
use url::Url;
use xxhash_rust::xxh3::xxh3_64;

use super::http::{FileVersion, RemoteFile, get_header};

const CONNECTION_COUNT: u64 = 4;
const MIN_SEGMENT_LENGTH: u64 = 2 << 20;
const MAX_SEGMENT_LENGTH: u64 = 16 << 20;
/// The timeout for the first segment. A server that handles one request at a time does not respond to a range request
/// while the initial response is open.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct RangeDownloader {
    transfer: Arc<Transfer>,
    segments: VecDeque<Segment>,
    /// The offset of the first segment that has not been requested.
    next_offset: u64,
    requested_count: u64,
}

struct Transfer {
    remote: RemoteFile,
    /// The URL after redirects.
    url: Url,
    version: FileVersion,
    length: u64,
    /// Has a region of `MAX_SEGMENT_LENGTH` bytes for each connection.
    buffer_file: File,
}

struct Segment {
    unread: Range<u64>,
    chunks: UnboundedReceiver<Chunk>,
}

/// A byte range of the buffer file.
struct Chunk {
    buffer_offset: u64,
    length: usize,
    /// A full or failing disk can lose a write that it has accepted.
    hash: u64,
}

impl RangeDownloader {
    /// `None` unless range requests are usable. `initial_response` is for the whole file, and supplies the first
    /// segment.
    pub fn from_response(
        remote: &RemoteFile,
        initial_response: &Response,
        version: &FileVersion,
        create_buffer_file: impl FnOnce() -> Option<File>,
    ) -> Option<Self> {
        let supports_ranges =
            version.is_verifiable() && get_header(initial_response, header::ACCEPT_RANGES) == Some("bytes");
        let length =
            version.length.filter(|length| supports_ranges && *length >= CONNECTION_COUNT * MIN_SEGMENT_LENGTH)?;
        let (remote, url, version) = (remote.clone(), initial_response.url().clone(), version.clone());
        let transfer = Arc::new(Transfer { remote, url, version, length, buffer_file: create_buffer_file()? });
        Some(Self { transfer, segments: VecDeque::new(), next_offset: MIN_SEGMENT_LENGTH, requested_count: 0 })
    }

    /// Whether the byte at `position` is in a requested segment. The first call starts the requests.
    pub fn has_reached(&mut self, position: u64) -> bool {
        self.request_segments();
        self.segments.front().is_some_and(|segment| segment.unread.start <= position)
    }

    /// Returns bytes starting at `position`, or `None` if a range request failed.
    pub async fn read_chunk(&mut self, position: u64, is_probe: bool) -> Option<Bytes> {
        loop {
            let segment = self.segments.front_mut()?;
            let chunk = segment.chunks.recv();
            let chunk = if is_probe { timeout(PROBE_TIMEOUT, chunk).await.ok()? } else { chunk.await }?;
            let mut bytes = chunk.read_bytes(&self.transfer.buffer_file)?;
            // The initial response may have been read beyond the start of the first segment.
            let overlap_length = (position - segment.unread.start).min(bytes.len() as u64);
            segment.unread.start += bytes.len() as u64;
            bytes.advance(overlap_length as usize);
            if segment.unread.is_empty() {
                self.segments.pop_front();
                self.request_segments();
            }
            if !bytes.is_empty() {
                return Some(bytes);
            }
        }
    }

    fn request_segments(&mut self) {
        // The initial response counts as a connection until the server has had time to detect that it is closed.
        let finished_count = self.requested_count - self.segments.len() as u64;
        let max_in_flight = CONNECTION_COUNT - u64::from(finished_count < CONNECTION_COUNT);
        while (self.segments.len() as u64) < max_in_flight && self.next_offset < self.transfer.length {
            let range = get_segment_range(self.next_offset, self.transfer.length);
            let (transfer, buffer_offset) =
                (self.transfer.clone(), self.requested_count % CONNECTION_COUNT * MAX_SEGMENT_LENGTH);
            let (sender, chunks) = unbounded_channel();
            self.segments.push_back(Segment { unread: range.clone(), chunks });
            (self.next_offset, self.requested_count) = (range.end, self.requested_count + 1);
            let fetch = async move {
                tokio::select! {
                    _ = transfer.fetch_range(range, buffer_offset, &sender) => {}
                    () = sender.closed() => {}
                }
            };
            // A slow disk must not block the runtime's threads. If the thread cannot be spawned, the segment fails.
            let runtime = Handle::current();
            let _ = std::thread::Builder::new().spawn(move || runtime.block_on(fetch));
        }
    }
}

impl Transfer {
    async fn fetch_range(
        &self,
        range: Range<u64>,
        mut buffer_offset: u64,
        chunks: &UnboundedSender<Chunk>,
    ) -> Option<()> {
        let response =
            self.remote.send_get(&self.url, &self.version.build_range_headers(range.start, Some(range.end))).await.ok();
        let mut response = response.filter(|response| self.version.is_continued_by(response, range.start))?;
        let end = buffer_offset + (range.end - range.start);
        while buffer_offset < end {
            let mut bytes = self.remote.read_chunk(&mut response).await.ok()??;
            bytes.truncate((end - buffer_offset) as usize);
            let chunk = Chunk::write_bytes(bytes, &self.buffer_file, buffer_offset)?;
            buffer_offset += chunk.length as u64;
            // The connection is reused for the next segment only if the response is read to its end.
            if buffer_offset == end {
                let _ = self.remote.read_chunk(&mut response).await;
            }
            chunks.send(chunk).ok()?;
        }
        Some(())
    }
}

impl Chunk {
    fn write_bytes(bytes: Bytes, buffer_file: &File, buffer_offset: u64) -> Option<Self> {
        buffer_file.write_all_at(&bytes, buffer_offset).ok()?;
        Some(Self { buffer_offset, length: bytes.len(), hash: xxh3_64(&bytes) })
    }

    fn read_bytes(&self, buffer_file: &File) -> Option<Bytes> {
        let mut bytes = Vec::with_capacity(self.length);
        pread(buffer_file, spare_capacity(&mut bytes), self.buffer_offset).ok()?;
        (xxh3_64(&bytes) == self.hash).then(|| bytes.into())
    }
}

/// Segments are short at the start, until all connections are in use, and at the end, so that all finish together.
fn get_segment_range(start: u64, length: u64) -> Range<u64> {
    let target_length = start.min(length - start) / CONNECTION_COUNT;
    start..length.min(start + target_length.clamp(MIN_SEGMENT_LENGTH, MAX_SEGMENT_LENGTH))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_file_needs_few_segments_within_max_length() {
        const LENGTH: u64 = (4 << 30) + 1;
        let get_next_segment =
            |segment: &Range<u64>| (segment.end < LENGTH).then(|| get_segment_range(segment.end, LENGTH));
        let segments: Vec<_> = std::iter::successors(Some(0..MIN_SEGMENT_LENGTH), get_next_segment).collect();
        assert!(segments.len() < 300, "{}", segments.len());
        assert!(segments.iter().all(|segment| (1..=MAX_SEGMENT_LENGTH).contains(&(segment.end - segment.start))));
        assert_eq!(segments.last().unwrap().end, LENGTH);
    }

    #[test]
    fn corrupt_buffer_file_is_detected() {
        let buffer_file = tempfile::tempfile().unwrap();
        let chunk = Chunk::write_bytes("image".into(), &buffer_file, 9).unwrap();
        assert_eq!(chunk.read_bytes(&buffer_file).unwrap(), "image");
        buffer_file.write_all_at(b"\0", 11).unwrap();
        assert_eq!(chunk.read_bytes(&buffer_file), None);
        buffer_file.set_len(0).unwrap();
        assert_eq!(chunk.read_bytes(&buffer_file), None);
    }
}
