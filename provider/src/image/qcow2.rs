//! Detection of truncated qcow2 files. QEMU reads zeros beyond the end of one, without an error.

use std::collections::BTreeMap;
use std::io;
use std::iter::from_fn;
use std::ops::Range;

use anyhow::{Result, ensure};
use bytesize::ByteSize;

use super::HEADER_LENGTH;
use super::extents::Extent;

const OFFSET_MASK: u64 = 0x00ff_ffff_ffff_fe00;
const COMPRESSED_FLAG: u64 = 1 << 62;
const ZERO_FLAG: u64 = 1;
/// Enough L1 entries for a virtual size of 128 TiB.
const MAX_L1_ENTRIES: u64 = 1 << 18;

/// The minimum file length that the L1 and L2 entries parsed so far require.
struct TableScanner {
    cluster_bits: u64,
    entry_length: u64,
    virtual_size: u64,
    l1_range: Range<u64>,
    /// The file offset of each L2 table, with its index in the L1 table.
    l2_tables: BTreeMap<u64, u64>,
    min_length: u64,
}

/// Decodes `bytes` as a big-endian unsigned integer.
pub fn decode_big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |value, byte| value << 8 | u64::from(*byte))
}

/// Replaces the backing file name in `header`, the start of an overlay.
pub fn set_backing_name(header: &mut [u8], name: &str) -> Result<()> {
    const MAX_NAME_LENGTH: usize = 1023;
    let read_field = |range| header.get(range).map_or(0, decode_big_endian) as usize;
    let (offset, old_length, cluster_bits) = (read_field(8..16), read_field(16..20), read_field(20..24));
    // QEMU writes the name last in the first cluster.
    let end = offset.saturating_add(old_length.max(name.len()));
    ensure!(
        offset > 0 && name.len() <= MAX_NAME_LENGTH && end <= header.len().min(1 << cluster_bits.min(21)),
        "the overlay's header has no space for the backing file `{name}`; give that a shorter path"
    );
    header[offset..end].fill(0);
    header[offset..offset + name.len()].copy_from_slice(name.as_bytes());
    header[16..20].copy_from_slice(&u32::try_from(name.len())?.to_be_bytes());
    Ok(())
}

impl TableScanner {
    fn from_header(header: &[u8]) -> Option<Self> {
        const EXTENDED_L2_ENTRIES: u64 = 1 << 4;
        let read_field = |offset: usize, length: usize| header.get(offset..offset + length).map(decode_big_endian);
        let (cluster_bits, l1_entry_count, l1_offset) =
            (read_field(20, 4)?, read_field(36, 4)?, read_field(40, 8)? & OFFSET_MASK);
        let entry_length = if read_field(4, 4)? >= 3 && read_field(72, 8)? & EXTENDED_L2_ENTRIES != 0 { 16 } else { 8 };
        let (l1_range, virtual_size) =
            (l1_offset..l1_offset + 8 * l1_entry_count.min(MAX_L1_ENTRIES), read_field(24, 8)?);
        let min_length = l1_range.end;
        let tables =
            Self { cluster_bits, entry_length, virtual_size, l1_range, l2_tables: BTreeMap::new(), min_length };
        (9..=21).contains(&cluster_bits).then_some(tables)
    }

    /// Parses the table entries in `data`, which is at the file offset `position`.
    fn scan_entries(&mut self, position: u64, data: &[u8]) {
        let (end, cluster_size) = (position + data.len() as u64, 1 << self.cluster_bits);
        let iter_entries = |table: Range<u64>, length: u64| {
            let [start, end] = [table.start, table.end].map(|offset| offset.clamp(position, end));
            let bytes = &data[(start - position) as usize..(end - position) as usize];
            bytes.chunks_exact(length as usize).zip(start.saturating_sub(table.start) / length..)
        };
        // Unaligned L2 tables, which QEMU rejects, could overlap and have each byte parsed thousands of times.
        let l2_offsets = iter_entries(self.l1_range.clone(), 8)
            .map(|(entry, index)| (decode_big_endian(entry) & OFFSET_MASK, index));
        self.l2_tables.extend(l2_offsets.filter(|(start, _)| *start > 0 && start % cluster_size == 0));
        let mut min_length = self.l2_tables.last_key_value().map_or(0, |(start, _)| start + cluster_size);
        for (start, l1_index) in self.l2_tables.range((position + 1).saturating_sub(cluster_size)..end) {
            for (entry, l2_index) in iter_entries(*start..start + cluster_size, self.entry_length) {
                let guest_offset = (l1_index * (cluster_size / self.entry_length) + l2_index) * cluster_size;
                min_length = min_length.max(self.get_data_end(entry, guest_offset));
            }
        }
        self.min_length = self.min_length.max(min_length);
    }

    /// The file length that the L2 `entry` for the cluster at `guest_offset` requires.
    fn get_data_end(&self, entry: &[u8], guest_offset: u64) -> u64 {
        let (descriptor, cluster_size) = (decode_big_endian(&entry[..8]), 1 << self.cluster_bits);
        if descriptor & COMPRESSED_FLAG != 0 {
            // The sector count is an upper bound. QEMU fails the read of a truncated compressed cluster.
            return (descriptor & ((1 << (70 - self.cluster_bits)) - 1)) + 1;
        }
        let data_length = match entry.get(12..16) {
            Some(allocation_bitmap) => {
                u64::from(64 - decode_big_endian(allocation_bitmap).leading_zeros()) * (cluster_size / 32)
            }
            None if descriptor & ZERO_FLAG != 0 => 0,
            None => cluster_size,
        };
        // The last cluster of the disk need not be stored beyond the virtual size.
        let data_length = data_length.min(self.virtual_size.saturating_sub(guest_offset));
        if descriptor & OFFSET_MASK == 0 || data_length == 0 { 0 } else { (descriptor & OFFSET_MASK) + data_length }
    }

    fn check_length(&self, length: u64) -> io::Result<()> {
        if length >= self.min_length {
            return Ok(());
        }
        let [length, missing] = [length, self.min_length - length].map(ByteSize);
        let reason =
            format!("the image is truncated: it has {length} and lacks {missing} or more; use a complete copy");
        Err(io::Error::other(reason))
    }
}

/// Fails if the tables of a qcow2 file of `length` bytes refer to data beyond its end. `read_range` is called only for
/// the header and the tables, with at most 2 MiB at a time.
pub fn verify_length(length: u64, mut read_range: impl FnMut(Range<u64>) -> Result<Vec<u8>>) -> Result<()> {
    let Some(mut tables) = TableScanner::from_header(&read_range(0..HEADER_LENGTH.min(length))?) else { return Ok(()) };
    let mut read_table = |tables: &mut TableScanner, range: Range<u64>| {
        tables.check_length(length)?;
        if !range.is_empty() {
            let data = read_range(range.clone())?;
            ensure!(data.len() as u64 == range.end - range.start, "the file shrank while it was read; run again");
            tables.scan_entries(range.start, &data);
        }
        Ok(())
    };
    let (l1_range, cluster_size) = (tables.l1_range.clone(), 1 << tables.cluster_bits);
    read_table(&mut tables, l1_range)?;
    for start in tables.l2_tables.keys().copied().collect::<Vec<_>>() {
        read_table(&mut tables, start..start + cluster_size)?;
    }
    Ok(tables.check_length(length)?)
}

/// Whether L2 tables may precede the L1 table, as in a resized image. [`detect_truncation`] cannot check those.
pub fn has_relocated_l1_table(header: &[u8]) -> bool {
    // The header, the refcount table and one refcount block come first.
    TableScanner::from_header(header).is_some_and(|tables| tables.l1_range.start > 3 << tables.cluster_bits)
}

/// Yields the file's `extents`, then an error if its tables refer to data beyond them. `header` is the file's start.
pub fn detect_truncation<I: Iterator<Item = io::Result<Extent>>>(
    header: &[u8],
    mut extents: I,
) -> impl Iterator<Item = io::Result<Extent>> + use<I> {
    let (mut tables, mut length) = (TableScanner::from_header(header), 0);
    from_fn(move || {
        let Some(extent) = extents.next() else { return tables.take()?.check_length(length).err().map(Err) };
        if let (Some(tables), Ok(Extent::Data(data))) = (&mut tables, &extent) {
            tables.scan_entries(length, data);
        }
        length += extent.as_ref().map_or(0, Extent::get_length);
        Some(extent)
    })
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::super::extents;
    use super::*;

    fn is_complete(file: &[u8]) -> bool {
        let is_accepted = detect_truncation(file, extents::from_reader(file)).all(|extent| extent.is_ok());
        assert_eq!(verify_file(file).is_ok(), is_accepted);
        is_accepted
    }

    fn verify_file(file: &[u8]) -> Result<()> {
        verify_length(file.len() as u64, |range| Ok(file[range.start as usize..range.end as usize].to_vec()))
    }

    /// Clusters of 512 bytes: the header, the L1 table, one L2 table, and the data that `entry` refers to.
    fn build_image(entry: u64) -> Vec<u8> {
        let mut file = vec![0; 2048];
        for (offset, value) in [(16, 9), (24, 1024), (32, 1), (40, 512), (512, 1 << 63 | 1024), (1032, entry)] {
            file[offset..offset + 8].copy_from_slice(&u64::to_be_bytes(value));
        }
        file
    }

    #[test]
    fn file_that_ends_before_table_or_cluster_is_truncated() {
        for entry in [1 << 63 | 1536, COMPRESSED_FLAG | 1 << 61 | 1536] {
            let file = build_image(entry);
            assert_eq!([512, 1024, 1536, 2048].map(|length| is_complete(&file[..length])), [false, false, false, true]);
        }
    }

    #[test]
    fn the_last_cluster_must_be_complete_up_to_the_virtual_size() {
        let mut file = build_image(1536);
        assert!(!is_complete(&file[..2047]));
        file[24..32].copy_from_slice(&u64::to_be_bytes(612));
        assert_eq!([1635, 1636].map(|length| is_complete(&file[..length])), [false, true]);
    }

    #[test]
    fn backing_name_is_replaced_only_within_the_first_cluster() {
        let mut file = build_image(1536);
        assert!(set_backing_name(&mut file, "/base").is_err(), "the image is not an overlay");
        file[8..16].copy_from_slice(&u64::to_be_bytes(500));
        for name in ["/longer/base", "/base"] {
            set_backing_name(&mut file, name).unwrap();
            assert_eq!(super::super::read_sole_backing_name(&file), Some(name));
        }
        assert!(set_backing_name(&mut file, "/longest/base").is_err());
    }

    #[test]
    fn a_cluster_that_reads_as_zeros_need_not_be_stored() {
        assert!(is_complete(&build_image(1536 | ZERO_FLAG)[..1536]));
    }

    proptest! {
        #![proptest_config(pulumi_provider::testing::create_seeded_config())]

        #[test]
        fn corrupt_tables_do_not_drop_extents(corruptions in vec((0..2048_usize, any::<u8>()), 0..40)) {
            let mut file = build_image(1536);
            corruptions.into_iter().for_each(|(offset, byte)| file[offset] = byte);
            let yielded_length: u64 =
                detect_truncation(&file, extents::from_reader(&file[..])).flatten().map(|extent| extent.get_length()).sum();
            prop_assert_eq!(yielded_length, 2048);
            prop_assert!(verify_file(&file).err().is_none_or(|error| error.to_string().contains("truncated")));
        }
    }
}
