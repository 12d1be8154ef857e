//! Content as extents of data and of zeros, so that zeros are neither read nor sent.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use xxhash_rust::xxh3::Xxh3;

/// The granularity of zero detection.
const BLOCK_SIZE: usize = 64 << 10;
/// The default length of a stream message. The daemon needs more time per byte for shorter messages.
const MESSAGE_LENGTH: usize = 16 * BLOCK_SIZE;
/// Concurrent readers divide this length between their messages, which bounds their total memory.
const TOTAL_MESSAGE_LENGTH: usize = 2 * MESSAGE_LENGTH;
/// A multiple of every device's block size.
pub const DEVICE_ALIGNMENT: u64 = 1 << 20;
pub static ZEROS: [u8; BLOCK_SIZE] = [0; BLOCK_SIZE];

#[derive(Debug, PartialEq)]
pub enum Extent {
    /// At most twice [`MESSAGE_LENGTH`] bytes.
    Data(Bytes),
    Zeros(u64),
}

impl Extent {
    pub fn get_length(&self) -> u64 {
        match self {
            Self::Data(data) => data.len() as u64,
            Self::Zeros(length) => *length,
        }
    }
}

pub fn is_all_zeros(bytes: &[u8]) -> bool {
    bytes.chunks(BLOCK_SIZE).all(|block| block == &ZEROS[..block.len()])
}

/// A digest of block-aligned extents. It does not depend on their boundaries, and takes no time for zeros.
#[derive(Default)]
pub struct ExtentHasher {
    hasher: Xxh3,
    position: u64,
}

impl ExtentHasher {
    /// Returns the count of bytes hashed so far.
    pub fn hash_extent(&mut self, extent: &Extent) -> u64 {
        if let Extent::Data(data) = extent {
            for (block, offset) in data.chunks(BLOCK_SIZE).zip((self.position..).step_by(BLOCK_SIZE)) {
                self.hasher.update([offset, block.len() as u64].map(u64::to_be_bytes).as_flattened());
                self.hasher.update(block);
            }
        }
        self.position += extent.get_length();
        self.position
    }

    pub fn into_digest(mut self) -> u128 {
        self.hasher.update(&self.position.to_be_bytes());
        self.hasher.digest128()
    }
}

pub fn from_reader(mut reader: impl Read) -> impl Iterator<Item = io::Result<Extent>> {
    flatten_batches(move |max_length| read_extents(&mut reader, max_length))
}

/// Skips the file's holes without reading them.
pub fn from_file(mut file: File, length: u64) -> impl Iterator<Item = io::Result<Extent>> {
    let mut position = 0;
    flatten_batches(move |max_length| {
        let data_offset = match seek(&file, SeekFrom::Data(position)) {
            Err(Errno::NXIO) => length,
            // Not every file system supports `SEEK_DATA`.
            result => result.unwrap_or(position).min(length),
        };
        let batch = match data_offset - position {
            0 => {
                file.seek(io::SeekFrom::Start(position))?;
                read_extents((&file).take(length - position), max_length)?
            }
            hole_length => vec![Extent::Zeros(hole_length)],
        };
        position += batch.iter().map(Extent::get_length).sum::<u64>();
        if batch.is_empty() && file.metadata()?.len() != length {
            return Err(io::Error::other("the file changed while it was read; run again when it is complete"));
        }
        Ok(batch)
    })
}

/// Returns the extents of the next message, or an empty list at the end of the input.
fn read_extents(mut reader: impl Read, max_length: usize) -> io::Result<Vec<Extent>> {
    // `read_to_end` would start each message with small reads.
    let (mut message, mut length) = (vec![0; max_length], 0);
    while length < max_length
        && let read_count @ 1.. = reader.read(&mut message[length..])?
    {
        length += read_count;
    }
    message.truncate(length);
    let zero_flags: Vec<_> = message.chunks(BLOCK_SIZE).map(is_all_zeros).collect();
    let mut message = Bytes::from(message);
    let runs = zero_flags.chunk_by(|a, b| a == b).map(|run| {
        let bytes = message.split_to(message.len().min(run.len() * BLOCK_SIZE));
        if run[0] { Extent::Zeros(bytes.len() as u64) } else { Extent::Data(bytes) }
    });
    Ok(runs.collect())
}

/// Yields the length of each message. Each live iterator counts as one concurrent reader.
fn generate_message_lengths() -> impl Iterator<Item = usize> {
    static READERS: LazyLock<Arc<()>> = LazyLock::new(Arc::default);
    // glibc's trim threshold is twice the largest block that it has freed. Without a periodic long message, the daemon
    // requests memory from the kernel for every message, and takes more than twice the time.
    const LONG_MESSAGE_INTERVAL: usize = 32;
    let readers = READERS.clone();
    (1..=LONG_MESSAGE_INTERVAL).cycle().map(move |number| {
        let length_per_reader = TOTAL_MESSAGE_LENGTH / (Arc::strong_count(&readers) - 1);
        let default_length = length_per_reader.next_multiple_of(BLOCK_SIZE).clamp(2 * BLOCK_SIZE, MESSAGE_LENGTH);
        if number == LONG_MESSAGE_INTERVAL { 2 * default_length } else { default_length }
    })
}

fn flatten_batches(
    mut read_batch: impl FnMut(usize) -> io::Result<Vec<Extent>>,
) -> impl Iterator<Item = io::Result<Extent>> {
    let batches = generate_message_lengths().map_while(move |max_length| match read_batch(max_length) {
        Ok(batch) if batch.is_empty() => None,
        Ok(batch) => Some(batch.into_iter().map(Ok).collect()),
        Err(error) => Some(vec![Err(error)]),
    });
    batches.flatten()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn zero_blocks_become_zero_extents() {
        let content = [&ZEROS[..], &[1; BLOCK_SIZE + 1], &ZEROS, &[0; 9]].concat();
        let extents = read_extents(&content[..], MESSAGE_LENGTH).unwrap();
        let data = Bytes::copy_from_slice(&content[BLOCK_SIZE..3 * BLOCK_SIZE]);
        assert_eq!(extents, [Extent::Zeros(BLOCK_SIZE as u64), Extent::Data(data), Extent::Zeros(10)]);
    }

    #[test]
    fn digest_depends_on_offsets_and_length_but_not_on_boundaries() {
        let compute_digest = |extents: &[Extent]| {
            let mut hasher = ExtentHasher::default();
            extents.iter().for_each(|extent| _ = hasher.hash_extent(extent));
            hasher.into_digest()
        };
        let data = |block_count| Extent::Data(vec![1; block_count * BLOCK_SIZE].into());
        let zeros = || Extent::Zeros(BLOCK_SIZE as u64);
        let expected = compute_digest(&[data(2), zeros()]);
        assert_eq!(compute_digest(&[data(1), data(1), zeros()]), expected);
        assert_ne!(compute_digest(&[data(1), zeros(), data(1)]), expected);
        assert_ne!(compute_digest(&[data(2)]), expected);
    }

    #[test]
    fn file_holes_are_skipped() {
        const LENGTH: u64 = 1 << 40;
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(b"middle", LENGTH / 2).unwrap();
        file.set_len(LENGTH).unwrap();
        let extents: Vec<_> = from_file(file, LENGTH).map(Result::unwrap).take(10).collect();
        assert_eq!(extents[0], Extent::Zeros(LENGTH / 2));
        assert!(matches!(&extents[1], Extent::Data(data) if data.starts_with(b"middle")));
        assert_eq!(extents.iter().map(Extent::get_length).sum::<u64>(), LENGTH);
    }
}
