//! Seed images: a few files in an ISO 9660 file system. The build is reproducible.

use std::io::Cursor;

use anyhow::{Context, Result};
use hadris_iso::joliet::JolietLevel;
use hadris_iso::read::{IsoReader, PathSeparator};
use hadris_iso::write::options::{CreationFeatures, IsoFormatOptions};
use hadris_iso::write::{InputEntry, InputTree, IsoImageWriter};

const SECTOR_SIZE: usize = 2048;
const FIRST_DESCRIPTOR_OFFSET: usize = 16 * SECTOR_SIZE;

pub fn build_iso(label: &str, files: &[(&str, &str)]) -> Result<Vec<u8>> {
    let entries = files.iter().map(|(name, content)| InputEntry::file(*name, content.as_bytes()));
    let options = IsoFormatOptions {
        volume_name: label.to_owned(),
        system_id: None,
        volume_set_id: None,
        publisher_id: None,
        preparer_id: None,
        application_id: None,
        sector_size: SECTOR_SIZE,
        features: CreationFeatures::joliet(JolietLevel::Level3),
        path_separator: PathSeparator::ForwardSlash,
        strict_charset: false,
    };
    let tree = InputTree::new(PathSeparator::ForwardSlash, entries.collect());
    let mut image = IsoImageWriter::create(Cursor::new(Vec::new()), tree, options)?.into_inner();
    reset_timestamps(&mut image);
    Ok(image)
}

/// Sets every timestamp to a constant. The writer uses the current time, and has no option to override it.
fn reset_timestamps(image: &mut [u8]) {
    const ROOT_RECORD: usize = 156;
    const TERMINATOR: u8 = 255;
    let reset_record_timestamp =
        |image: &mut [u8], offset: usize| image[offset + 18..offset + 25].copy_from_slice(&[100, 1, 1, 0, 0, 0, 0]);
    let mut descriptor = FIRST_DESCRIPTOR_OFFSET;
    while image[descriptor] != TERMINATOR {
        // The creation and modification timestamps.
        image[descriptor + 813..descriptor + 847].copy_from_slice(&b"2000010100000000\0".repeat(2));
        reset_record_timestamp(image, descriptor + ROOT_RECORD);
        // The directory records of a seed fit in one sector, and a zero length terminates them.
        let mut record = read_u32_le(image, descriptor + ROOT_RECORD + 2).unwrap_or_default() * SECTOR_SIZE;
        while image[record] != 0 {
            reset_record_timestamp(image, record);
            record += usize::from(image[record]);
        }
        descriptor += SECTOR_SIZE;
    }
}

fn read_u32_le(image: &[u8], offset: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*image.get(offset..)?.first_chunk()?) as usize)
}

/// The length of the file system that starts with `header`, if it is ISO 9660 and has the volume label `label`.
pub fn get_iso_length(header: &[u8], label: &str) -> Option<u64> {
    let descriptor = header.get(FIRST_DESCRIPTOR_OFFSET..FIRST_DESCRIPTOR_OFFSET + SECTOR_SIZE)?;
    let has_label = descriptor[40..72].trim_ascii_end().eq_ignore_ascii_case(label.as_bytes());
    (descriptor.starts_with(b"\x01CD001") && has_label).then_some((read_u32_le(descriptor, 80)? * SECTOR_SIZE) as u64)
}

/// Returns the content of the file `name`, or `None` if `image` has no such file.
pub fn read_file(image: &[u8], name: &str) -> Result<Option<String>> {
    let mut reader = IsoReader::open(Cursor::new(image)).context("it is not an ISO 9660 image")?;
    let Some(entry) = reader.find_path(name)? else { return Ok(None) };
    let mut file = reader.open_file(&entry)?;
    let (mut content, mut chunk) = (Vec::new(), [0; SECTOR_SIZE]);
    while let length @ 1.. = file.read_chunk(&mut chunk)? {
        content.extend_from_slice(&chunk[..length]);
    }
    // An update of another file rewrites this one, so the decoding must be lossless.
    Ok(Some(String::from_utf8(content)?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use pulumi_provider::testing::create_seeded_config;

    proptest! {
        #![proptest_config(create_seeded_config())]

        #[test]
        fn corrupt_image_is_read_within_bounds(
            corruptions in prop::collection::vec((16..28_usize, 0..256_usize, any::<u8>()), 1..24),
        ) {
            let mut image = build_iso("cidata", &[("user-data", "text"), ("meta-data", "")]).unwrap();
            let size = image.len();
            corruptions.iter().for_each(|(sector, offset, byte)| image[(sector * SECTOR_SIZE + offset) % size] = *byte);
            prop_assert!(get_iso_length(&image, "cidata").is_none_or(|length| length % SECTOR_SIZE as u64 == 0));
            prop_assert!(read_file(&image, "user-data").ok().flatten().is_none_or(|text| text.len() <= size));
        }
    }

    #[test]
    fn build_is_reproducible_and_round_trips() {
        let long_text = "é\n".repeat(5000);
        let files = [("user-data", long_text.as_str()), ("meta-data", ""), ("network-config", "version: 2")];
        let image = build_iso("cidata", &files).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(1100));
        assert!(image == build_iso("cidata", &files).unwrap());

        assert_eq!(get_iso_length(&image, "CIDATA"), Some(image.len() as u64));
        assert_eq!(get_iso_length(&image, "other"), None);
        for (name, content) in files {
            assert_eq!(read_file(&image, name).unwrap().as_deref(), Some(content));
        }
        assert_eq!(read_file(&image, "vendor-data").unwrap(), None);
    }
}
