//! Seeds in block pools. A block volume has a fixed capacity, and may contain the data of a deleted volume.

use anyhow::{Context, Result, ensure};

use crate::libvirt::{Host, OBJECT_NOT_FOUND, VolumeHandle};
use crate::resources::volume::transfer;
use crate::types::Size;

/// The capacity of a new volume for `length` bytes, with space for updates. LVM's default extent size is 4 MiB.
pub fn choose_capacity(length: usize) -> u64 {
    (2 * length as u64).next_multiple_of(4 << 20)
}

/// Fails if `image`, apart from its padding, exceeds `capacity`.
pub fn validate_capacity(image: &[u8], capacity: u64) -> Result<()> {
    ensure!(
        image.iter().skip(capacity.try_into()?).all(|byte| *byte == 0),
        "the documents no longer fit into the volume, which has {} and cannot be resized in this type of pool. Shorten \
         them, or change `name` to get a new volume",
        Size::from_bytes(capacity)
    );
    Ok(())
}

/// Writes `image`, and zeros up to the end of `volume`, whose size libvirt may have rounded up.
pub fn write_padded_image(host: &Host, volume: &VolumeHandle, mut image: Vec<u8>) -> Result<()> {
    let capacity = volume
        .get_xml()?
        .context(OBJECT_NOT_FOUND)?
        .get_value("capacity")
        .context("the volume has no capacity")?
        .parse()?;
    validate_capacity(&image, capacity)?;
    image.resize(capacity.try_into()?, 0);
    transfer::write_seed(host, volume, image, capacity)
}
