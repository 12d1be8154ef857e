//! Volume uploads. A transfer's data packets share one `tracing` span.

use std::io;
use std::iter::Peekable;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use virt::stream::Stream;
use virt::sys;

use super::call::{call_libvirt, trace_call};
use super::error::{LibvirtResultExt, check_return_code};
use super::free_space::SpaceBudget;
use super::versions::UPLOAD_HANGS_ON_HOLES;
use super::{Host, VolumeHandle};
use crate::image::extents;
use crate::image::extents::{DEVICE_ALIGNMENT, Extent, ZEROS};

impl VolumeHandle {
    pub fn upload_bytes(&self, host: &Host, content: &[u8], occupied_bytes: u64) -> Result<u64> {
        self.upload_extents(host, &mut extents::from_reader(content), occupied_bytes)
    }

    /// Writes `content` from the volume's start, and returns its length.
    ///
    /// Zeros are sent as holes. In a file, a hole does not overwrite existing data, so the first `occupied_bytes`,
    /// which may contain data, are always written.
    pub fn upload_extents(
        &self,
        host: &Host,
        content: &mut dyn Iterator<Item = io::Result<Extent>>,
        occupied_bytes: u64,
    ) -> Result<u64> {
        if UPLOAD_HANGS_ON_HOLES.contains(host.get_daemon_version()?) && self.is_file()? {
            return self.upload_in_segments(host, content, occupied_bytes);
        }
        self.with_upload_stream(host, 0, |writer| writer.send_extents(content, occupied_bytes))
    }

    fn is_file(&self) -> Result<bool> {
        Ok(self.get_xml()?.is_some_and(|volume| volume.get_attribute("type") == Some("file")))
    }

    /// Writes a sparse file without hole messages: each long hole ends the stream, and the next one starts after it.
    fn upload_in_segments(
        &self,
        host: &Host,
        content: &mut dyn Iterator<Item = io::Result<Extent>>,
        occupied_bytes: u64,
    ) -> Result<u64> {
        let (mut content, mut offset, mut stream_count) = (content.peekable(), 0, 0);
        loop {
            let min_hole = get_min_skipped_hole(stream_count);
            let (position, skipped_length) = self.with_upload_stream(host, offset, |writer| {
                writer.send_until_hole(&mut content, min_hole, occupied_bytes)?;
                if writer.pending_hole_length < min_hole {
                    writer.send_hole_and_data(&[])?;
                }
                Ok((writer.position, writer.pending_hole_length))
            })?;
            if content.peek().is_none() {
                if skipped_length > 0 {
                    // The last byte sets the file's length.
                    self.with_upload_stream(host, position - 1, |writer| writer.send_hole_and_data(&[0]))?;
                }
                return Ok(position);
            }
            (offset, stream_count) = (position, stream_count + 1);
        }
    }

    /// Writes `content` to a device of `capacity` bytes, and returns the aligned ranges that the caller must zero: long
    /// holes, and everything after the last data. The daemon would write a hole byte for byte, without interruption.
    pub fn upload_to_device(
        &self,
        host: &Host,
        content: &mut dyn Iterator<Item = io::Result<Extent>>,
        capacity: u64,
    ) -> Result<Vec<Range<u64>>> {
        /// Each skipped hole costs another stream, at whose end libvirt refreshes the pool.
        const MIN_SKIPPED_HOLE: u64 = 128 << 20;
        let (mut content, mut skipped, mut offset, mut position) = (content.peekable(), Vec::new(), 0, 0);
        loop {
            let written_end = self.with_upload_stream(host, offset, |writer| {
                writer.skip_zeros(position - offset, 0)?;
                writer.send_until_hole(&mut content, MIN_SKIPPED_HOLE, 0)?;
                position = writer.position;
                let data_end = position - writer.pending_hole_length;
                let written_end = data_end.next_multiple_of(DEVICE_ALIGNMENT).min(capacity);
                writer.pending_hole_length = written_end.saturating_sub(data_end);
                writer.send_hole_and_data(&[]).map(|()| written_end)
            })?;
            if content.peek().is_none() {
                skipped.push(written_end..capacity);
                return Ok(skipped);
            }
            offset = position - position % DEVICE_ALIGNMENT;
            skipped.push(written_end..offset);
        }
    }

    /// Makes the daemon write zeros over `range` of a device.
    pub fn zero_device_range(&self, host: &Host, range: Range<u64>) -> Result<()> {
        self.with_upload_stream(host, range.start, |writer| {
            writer.skip_zeros(range.end - range.start, 0)?;
            writer.send_hole_and_data(&[])
        })
    }

    /// Runs `send` with a stream that writes from `offset` on.
    fn with_upload_stream<T>(
        &self,
        host: &Host,
        offset: u64,
        send: impl FnOnce(&mut StreamWriter) -> Result<T>,
    ) -> Result<T> {
        let (connect, key) = (host.get_upload_connection()?, self.get_key()?);
        let can_send_holes = !UPLOAD_HANGS_ON_HOLES.contains(host.get_daemon_version()?);
        let budget = SpaceBudget::find_for_volume(host, &key)?;
        let volume =
            host.with_upload_lock(|| call_libvirt("look up the volume", || connect.lookup_storage_vol_by_key(&key)))?;
        let stream = Stream::new(&connect, 0).add_context("open a stream")?;
        let flags = sys::VIR_STORAGE_VOL_UPLOAD_SPARSE_STREAM;
        host.with_upload_lock(|| call_libvirt("start the upload", || volume.upload(&stream, offset, 0, flags)))?;
        let mut writer = StreamWriter {
            host,
            stream: &stream,
            position: offset,
            pending_hole_length: 0,
            can_send_holes,
            budget: budget.as_deref(),
            throughput: Throughput::default(),
        };
        let result = trace_call("upload the volume", || send(&mut writer));
        host.with_upload_lock(|| close_stream(stream, result))
    }
}

/// Each stream costs three round trips and a pool refresh, so the threshold doubles as their count grows.
fn get_min_skipped_hole(stream_count: u32) -> u64 {
    const STREAMS_PER_DOUBLING: u32 = 128;
    (1_u64 << 20).saturating_mul(2_u64.saturating_pow(stream_count / STREAMS_PER_DOUBLING))
}

/// The daemon keeps a stream's file open until the stream is finished or aborted.
pub(super) fn close_stream<T>(stream: Stream, result: Result<T>) -> Result<T> {
    match result {
        Ok(_) => call_libvirt("finish the transfer", || stream.finish())?,
        Err(_) => drop(call_libvirt("abort the transfer", || stream.abort())),
    }
    result
}

struct StreamWriter<'a> {
    host: &'a Host<'a>,
    stream: &'a Stream,
    position: u64,
    /// The length of the run of zeros before `position` that has not been sent yet.
    pending_hole_length: u64,
    /// If false, a hole is sent as zeros.
    can_send_holes: bool,
    budget: Option<&'a SpaceBudget>,
    throughput: Throughput,
}

/// The bytes sent since the last stall, and the time that they took.
#[derive(Default)]
struct Throughput {
    byte_count: usize,
    duration: Duration,
}

impl Throughput {
    /// Adds a sample. A stall resets the measurement.
    fn with_sample(&self, bytes: usize, time: Duration) -> Self {
        const STALL_THRESHOLD: Duration = Duration::from_secs(1);
        if time < STALL_THRESHOLD {
            Self { byte_count: self.byte_count + bytes, duration: self.duration + time }
        } else {
            Self::default()
        }
    }

    /// The daemon disconnects if no complete message arrives for 30 s, so large messages require a high throughput,
    /// measured over more bytes than the socket buffers can absorb.
    fn get_max_message_size(&self) -> usize {
        const SLOW_LINK_MESSAGE_SIZE: usize = 192 << 10;
        const MIN_SAMPLE_BYTES: usize = 16 << 20;
        const MIN_BYTES_PER_SECOND: f64 = (32 << 20) as f64;
        let is_fast = self.byte_count >= MIN_SAMPLE_BYTES
            && self.byte_count as f64 >= MIN_BYTES_PER_SECOND * self.duration.as_secs_f64();
        if is_fast { usize::MAX } else { SLOW_LINK_MESSAGE_SIZE }
    }
}

impl StreamWriter<'_> {
    fn send_extents(
        &mut self,
        content: &mut dyn Iterator<Item = io::Result<Extent>>,
        occupied_bytes: u64,
    ) -> Result<u64> {
        for extent in content {
            self.send_extent(extent?, occupied_bytes)?;
        }
        self.send_hole_and_data(&[]).map(|()| self.position)
    }

    /// Stops at the end of `content`, or before data that follows a hole of at least `min_hole` bytes. The last hole is
    /// left unsent.
    fn send_until_hole(
        &mut self,
        content: &mut Peekable<impl Iterator<Item = io::Result<Extent>>>,
        min_hole: u64,
        occupied_bytes: u64,
    ) -> Result<()> {
        while let Some(extent) =
            content.next_if(|next| self.pending_hole_length < min_hole || !matches!(next, Ok(Extent::Data(_))))
        {
            self.send_extent(extent?, occupied_bytes)?;
        }
        Ok(())
    }

    fn send_extent(&mut self, extent: Extent, occupied_bytes: u64) -> Result<()> {
        self.host.context.check_cancellation()?;
        match extent {
            Extent::Data(data) => self.send_hole_and_data(&data),
            Extent::Zeros(length) => self.skip_zeros(length, occupied_bytes),
        }
    }

    fn skip_zeros(&mut self, length: u64, occupied_bytes: u64) -> Result<()> {
        let end = self.position + length;
        while self.position < end.min(occupied_bytes) {
            self.send_hole_and_data(&ZEROS[..(end - self.position).min(ZEROS.len() as u64) as usize])?;
        }
        self.pending_hole_length += end - self.position;
        self.position = end;
        Ok(())
    }

    /// Sends the pending hole, and then `data`.
    fn send_hole_and_data(&mut self, data: &[u8]) -> Result<()> {
        self.send_hole()?;
        self.position += data.len() as u64;
        self.send_bytes(data)
    }

    #[allow(unsafe_code, reason = "`virt` does not wrap sparse streams")]
    fn send_hole(&mut self) -> Result<()> {
        if self.pending_hole_length > 0 && self.can_send_holes {
            let length = std::mem::take(&mut self.pending_hole_length).try_into()?;
            // SAFETY: the stream outlives the call.
            let send_hole = || check_return_code(unsafe { sys::virStreamSendHole(self.stream.as_ptr(), length, 0) });
            self.host.with_upload_lock(send_hole).add_context("upload the volume")?;
        }
        while self.pending_hole_length > 0 {
            self.host.context.check_cancellation()?;
            let length = self.pending_hole_length.min(ZEROS.len() as u64);
            self.send_bytes(&ZEROS[..length as usize])?;
            self.pending_hole_length -= length;
        }
        Ok(())
    }

    fn send_bytes(&mut self, mut data: &[u8]) -> Result<()> {
        self.budget.map_or(Ok(()), |budget| budget.reserve_bytes(self.host, data.len() as u64))?;
        while !data.is_empty() {
            let message = &data[..data.len().min(self.throughput.get_max_message_size())];
            let (start_time, result) = self.host.with_upload_lock(|| (Instant::now(), self.stream.send(message)));
            let sent_bytes = result.add_context("upload the volume")?.unsigned_abs();
            self.throughput = self.throughput.with_sample(sent_bytes, start_time.elapsed());
            data = data.get(sent_bytes..).context("libvirt sent more than it was given")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn min_skipped_hole_doubles_every_128_streams() {
        assert_eq!(
            [0, 127, 128, 1280, u32::MAX].map(get_min_skipped_hole),
            [1 << 20, 1 << 20, 2 << 20, 1 << 30, u64::MAX]
        );
    }

    #[test]
    fn message_size_is_unlimited_only_after_sustained_high_throughput() {
        let is_unlimited = |throughput: Throughput| throughput.get_max_message_size() > 192 << 10;
        let measure = |mebibytes: usize, millis| {
            Throughput::default().with_sample(mebibytes << 20, Duration::from_millis(millis))
        };
        assert!(is_unlimited(measure(900, 900)));
        let stalled = measure(900, 900).with_sample(1 << 20, Duration::from_secs(2));
        assert_eq!([measure(0, 0), measure(8, 10), measure(20, 900), stalled].map(is_unlimited), [false; 4]);
    }
}
