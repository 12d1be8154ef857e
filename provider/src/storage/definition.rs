//! The XML definition of a new volume.

use crate::image::DiskFormat;
use crate::xml::Element;

/// The definition of a sparse volume of `capacity` bytes.
pub fn build_volume_definition(name: &str, format: DiskFormat, capacity: u64) -> Element {
    let volume =
        Element::new("volume").with_value("name", name).with_value("capacity", capacity).with_value("allocation", 0);
    let volume = volume.with_value("target/format/@type", format);
    // libvirt defaults to qcow2 version 2, which does not support discard.
    if format == DiskFormat::Qcow2 { volume.with_value("target/compat", "1.1") } else { volume }
}
