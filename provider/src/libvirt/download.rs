//! Volume downloads. A transfer's data packets share one `tracing` span.

use std::ops::Range;

use anyhow::Result;
use virt::stream::Stream;
use virt::sys;

use super::call::{call_libvirt, trace_call};
use super::error::LibvirtResultExt;
use super::upload::close_stream;
use super::{Host, VolumeHandle, is_permission_error};
use crate::image::extents::{self, Extent};

/// libvirt's client buffers whatever the daemon sends, so the length of a stream bounds the memory.
const STREAM_BYTES: u64 = 16 << 20;
/// The limit to which the length doubles within a hole, where each stream costs only its round trips.
const MAX_HOLE_STREAM_BYTES: u64 = 256 << 20;

type Consumer<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

impl VolumeHandle {
    /// The volume's first `length` bytes, or all of them if it has fewer.
    pub fn download_header(&self, host: &Host, length: u64) -> Result<Vec<u8>> {
        self.download_range(host, 0..length)
    }

    pub fn download_range(&self, host: &Host, range: Range<u64>) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        let mut append = |bytes: &[u8]| {
            content.extend_from_slice(bytes);
            Ok(())
        };
        match self.stream_range(host, range.clone(), 0, &mut append) {
            Err(error) if is_permission_error(&error) => self.read_range_through_qemu(host, range),
            result => result.map(|()| content),
        }
    }

    /// Passes the first `length` bytes of a volume to `consume`, in order. A file's holes are not transferred.
    pub fn stream_content(&self, host: &Host, length: u64, consume: Consumer) -> Result<()> {
        let (mut start, mut stream_bytes) = (0, STREAM_BYTES);
        while start < length {
            let (end, mut is_hole) = (length.min(start + stream_bytes), true);
            self.stream_range(host, start..end, sys::VIR_STORAGE_VOL_DOWNLOAD_SPARSE_STREAM, &mut |bytes| {
                is_hole = is_hole && extents::is_all_zeros(bytes);
                consume(bytes)
            })?;
            (start, stream_bytes) =
                (end, if is_hole { MAX_HOLE_STREAM_BYTES.min(2 * stream_bytes) } else { STREAM_BYTES });
        }
        Ok(())
    }

    /// Like [`Self::stream_content`], in extents that are aligned to the granularity of zero detection.
    pub fn download_extents(
        &self,
        host: &Host,
        length: u64,
        consume: &mut dyn FnMut(Extent) -> Result<()>,
    ) -> Result<()> {
        const BATCH_BYTES: usize = 1 << 20;
        let mut pending = Vec::new();
        let mut consume_batch = |batch: &[u8]| extents::from_reader(batch).try_for_each(|extent| consume(extent?));
        self.stream_content(host, length, &mut |bytes| {
            pending.extend_from_slice(bytes);
            if pending.len() >= BATCH_BYTES {
                consume_batch(&pending[..BATCH_BYTES])?;
                pending.drain(..BATCH_BYTES);
            }
            Ok(())
        })?;
        consume_batch(&pending)
    }

    fn stream_range(&self, host: &Host, range: Range<u64>, flags: u32, consume: Consumer) -> Result<()> {
        let stream = Stream::new(&self.0.connect().add_context("open a stream")?, 0).add_context("open a stream")?;
        call_libvirt("start the download", || self.0.download(&stream, range.start, range.end - range.start, flags))?;
        let result = trace_call("download the volume", || receive_stream(host, &stream, consume));
        close_stream(stream, result)
    }
}

/// libvirt's client expands the holes of a sparse stream to zeros.
fn receive_stream(host: &Host, stream: &Stream, consume: Consumer) -> Result<()> {
    let mut message = vec![0; 256 << 10];
    loop {
        host.context.check_cancellation()?;
        match stream.recv(&mut message).add_context("download the volume")?.unsigned_abs() {
            0 => return Ok(()),
            received => consume(&message[..received])?,
        }
    }
}
