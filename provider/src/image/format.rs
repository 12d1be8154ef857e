//! Detection of an image's format from its header.

use anyhow::{Result, bail, ensure};
use property_schema::PropertyType;

use crate::types::Size;

/// The format of a disk image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PropertyType)]
pub enum DiskFormat {
    /// QEMU's copy-on-write format, which is thin-provisioned and can have a backing file.
    #[property(text = "qcow2")]
    Qcow2,
    /// The disk's bytes, with no header or metadata.
    Raw,
}

/// The number of bytes that [`detect_format`] reads.
pub const HEADER_LENGTH: u64 = 512;

/// Formats that libvirt would detect in the pool, some of which can refer to other files.
const UNSUPPORTED_SIGNATURES: [(&str, usize, &[u8]); 9] = [
    ("VMDK", 0, b"KDMV"),
    ("VMDK", 0, b"COWD"),
    ("VMDK", 0, b"# Disk DescriptorFile"),
    ("VHDX", 0, b"vhdxfile"),
    ("VHD", 0, b"conectix"),
    ("VDI", 64, b"\x7f\x10\xda\xbe"),
    ("QED", 0, b"QED\0"),
    ("Parallels", 0, b"WithouFreSpacExt"),
    ("qcow version 1", 0, b"QFI\xfb\0\0\0\x01"),
];

/// File types that a wrong URL typically returns, and that no guest can boot.
const NON_IMAGE_SIGNATURES: [(&str, usize, &[u8]); 5] = [
    ("a web page", 0, b"<!doctype html"),
    ("a web page", 0, b"<html"),
    ("a zip archive", 0, b"PK\x03\x04"),
    ("a 7z archive", 0, b"7z\xbc\xaf\x27\x1c"),
    ("a tar archive", 257, b"ustar"),
];

/// Returns the format, and the virtual size if the header has one.
pub fn detect_format(header: &[u8], declared: Option<DiskFormat>) -> Result<(DiskFormat, Option<u64>)> {
    ensure!(!header.is_empty(), "it is empty");
    let find_signature = |table: &[(&'static str, usize, &[u8])]| {
        let has_magic = |offset: usize, magic: &[u8]| {
            header.get(offset..offset + magic.len()).is_some_and(|bytes| bytes.eq_ignore_ascii_case(magic))
        };
        table.iter().find(|(_, offset, magic)| has_magic(*offset, magic)).map(|(name, ..)| *name)
    };
    if let Some(name) = find_signature(&UNSUPPORTED_SIGNATURES) {
        bail!("it is a {name} image; convert it with `qemu-img convert -O qcow2`");
    }
    if let Some(name) = find_signature(&NON_IMAGE_SIGNATURES).filter(|_| declared != Some(DiskFormat::Raw)) {
        bail!("it is {name}, not a disk image; set `format` to `raw` to store it anyway");
    }
    let (format, capacity) = match is_qcow2(header) {
        true => (DiskFormat::Qcow2, Some(read_qcow2_capacity(header)?)),
        false => (DiskFormat::Raw, None),
    };
    if let Some(declared) = declared.filter(|declared| *declared != format) {
        bail!("it is a {format} image, but `format` is `{declared}`; remove `format`, or convert the image");
    }
    Ok((format, capacity))
}

pub fn is_qcow2(header: &[u8]) -> bool {
    header.starts_with(b"QFI\xfb")
}

/// Reads a big-endian field of a qcow2 header. Returns 0 if the field is beyond the end of `header`.
fn read_field(header: &[u8], offset: usize, length: usize) -> u64 {
    header.get(offset..offset + length).map_or(0, super::qcow2::decode_big_endian)
}

/// Whether a qcow2 header names a backing file or a data file, which QEMU would open and expose to the guest.
pub fn has_external_file(header: &[u8]) -> bool {
    read_field(header, 8, 8) != 0 || has_data_file(header)
}

fn has_data_file(header: &[u8]) -> bool {
    const EXTERNAL_DATA_FILE: u64 = 1 << 2;
    read_field(header, 4, 4) >= 3 && read_field(header, 72, 8) & EXTERNAL_DATA_FILE != 0
}

/// The backing file name of a qcow2 header that has no data file, if `header` is long enough to contain it.
pub fn read_sole_backing_name(header: &[u8]) -> Option<&str> {
    let [offset, length] =
        [read_field(header, 8, 8), read_field(header, 16, 4)].map(|field| usize::try_from(field).ok());
    let name = header.get(offset?..)?.get(..length?).filter(|_| !has_data_file(header))?;
    std::str::from_utf8(name).ok()
}

fn read_qcow2_capacity(header: &[u8]) -> Result<u64> {
    ensure!(header.len() >= 80, "it ends inside its qcow2 header");
    let (capacity, encryption) = (read_field(header, 24, 8), read_field(header, 32, 4));
    ensure!(!has_external_file(header), "it refers to another file; flatten it with `qemu-img convert -O qcow2`");
    ensure!(encryption == 0, "it is encrypted; decrypt it with `qemu-img convert -O qcow2`");
    ensure!(capacity <= Size::MAX_BYTES, "its header is corrupt: it has a size above 8 PiB");
    Ok(capacity)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use pulumi_provider::testing::create_seeded_config;

    fn build_qcow2_header(modify: impl FnOnce(&mut [u8])) -> Vec<u8> {
        let mut header = b"QFI\xfb\0\0\0\x03".to_vec();
        header.resize(512, 0);
        header[24..32].copy_from_slice(&(40_u64 << 30).to_be_bytes());
        modify(&mut header);
        header
    }

    fn get_error_message(header: &[u8], declared: Option<DiskFormat>) -> String {
        detect_format(header, declared).unwrap_err().to_string()
    }

    #[test]
    fn format_is_detected_from_content() {
        assert_eq!(detect_format(&build_qcow2_header(|_| ()), None).unwrap(), (DiskFormat::Qcow2, Some(40 << 30)));
        assert_eq!(detect_format(&[0; 512], None).unwrap(), (DiskFormat::Raw, None));
        assert!(get_error_message(&build_qcow2_header(|_| ()), Some(DiskFormat::Raw)).contains("is a qcow2 image"));
    }

    #[test]
    fn image_that_refers_to_another_file_is_rejected() {
        assert!(get_error_message(&build_qcow2_header(|header| header[15] = 104), None).contains("another file"));
        assert!(get_error_message(&build_qcow2_header(|header| header[79] = 4), None).contains("another file"));
        assert!(get_error_message(b"KDMV\x01", Some(DiskFormat::Raw)).contains("VMDK"));
        assert!(get_error_message(b"QFI\xfb\0\0\0\x03", None).contains("ends inside"));
    }

    proptest! {
        #![proptest_config(create_seeded_config())]

        #[test]
        fn corrupt_header_is_accepted_only_if_complete_and_self_contained(
            corruptions in prop::collection::vec((0..104_usize, any::<u8>()), 0..6),
            length in 0..160_usize,
        ) {
            let header = build_qcow2_header(|bytes| corruptions.iter().for_each(|(index, byte)| bytes[*index] = *byte));
            let header = &header[..length];
            match detect_format(header, None) {
                Ok((DiskFormat::Qcow2, capacity)) => {
                    prop_assert_eq!(capacity.map(|bytes| bytes.to_be_bytes().to_vec()), Some(header[24..32].to_vec()));
                    prop_assert!(header[8..16] == [0; 8] && (header[4..8] != [0, 0, 0, 3] || header[79] & 4 == 0));
                    prop_assert!(capacity <= Some(Size::MAX_BYTES));
                }
                Ok((DiskFormat::Raw, _)) => prop_assert!(!header.starts_with(b"QFI\xfb")),
                Err(_) => prop_assert!(!corruptions.is_empty() || length < 80),
            }
        }
    }

    #[test]
    fn html_is_rejected_unless_format_is_raw() {
        assert!(get_error_message(b"<!DOCTYPE html>", None).contains("web page"));
        assert!(detect_format(b"<!DOCTYPE html>", Some(DiskFormat::Raw)).is_ok());
    }
}
