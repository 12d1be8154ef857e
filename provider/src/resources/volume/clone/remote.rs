//! Clones a disk of another host, through the client.

use anyhow::{Context, Result, ensure};

use super::journal::Journal;
use super::reader::DiskReader;
use super::{FileLayout, StagedCopy};
use crate::image::DiskFormat;
use crate::libvirt::{CopyDomain, Host, OBJECT_NOT_FOUND, VolumeHandle};
use crate::resources::volume::builder::VolumeBuilder;
use crate::resources::volume::clone_source::CloneSource;
use crate::resources::volume::moves::copy::VolumeReader;
use crate::resources::volume::moves::placeholder::get_initial_capacity;
use crate::resources::volume::transfer;
use crate::storage::access;
use crate::storage::lookup::ResolvedVolume;
use crate::storage::record::VolumeRecord;

/// The new file `handle`, which has neither a keyring entry nor necessarily a record.
fn resolve_new_file(host: &Host, handle: &VolumeHandle, layout: FileLayout) -> Result<ResolvedVolume> {
    let mut volume = ResolvedVolume::find_by_key(host, &handle.get_key()?)?.context(OBJECT_NOT_FOUND)?;
    volume.secret = layout.secret;
    volume.record.get_or_insert_with(|| VolumeRecord::new(host.context.urn(), layout.format, true));
    Ok(volume)
}

impl VolumeBuilder<'_> {
    /// Sends the source's own file if it is standalone, idle and in the right format, and otherwise such a copy of it.
    /// `journal` is that of the source's host.
    pub(super) fn clone_from_other_host(&self, source: CloneSource, journal: &Journal) -> Result<()> {
        let CloneSource { host: source_host, disk, guest, volume, secret, lock } = source;
        let (format, source_format) = (self.choose_format(&disk), disk.get_format());
        let is_uploadable = transfer::supports_direct_upload(self.operation.host, self.pool)?;
        ensure!(
            is_uploadable || secret.is_none(),
            "libvirt cannot upload to this `pool`, and a staging file would not be encrypted. Clone the volume into a \
             directory pool of this host, and then from there"
        );
        let layout = FileLayout { format: if is_uploadable { format } else { DiskFormat::Raw }, secret };
        let mut reader = match guest {
            Some(guest) => DiskReader::open_guest_disk(source_host, guest, disk)?,
            None => DiskReader::open_disk(source_host, disk)?,
        };
        let capacity = reader.capacity;
        self.validate_destination(capacity)?;
        let send_file = |file: &ResolvedVolume| {
            let reader = VolumeReader::open_as_format(source_host, file, layout.format.to_string())?;
            self.receive_file(&reader, format, capacity)
        };
        if let Some(volume) = volume.filter(|_| source_format == Some(layout.format))
            && (layout.format == DiskFormat::Raw || volume.get_backing_path().is_none())
            && transfer::supports_direct_upload(source_host, &volume.pool)?
        {
            return send_file(&volume);
        }
        let (mut mirror, mut lock) = (None, Some(lock));
        // The transfer itself skips zeros, so only a raw file that would be allocated in full needs this step.
        if layout.format == DiskFormat::Raw && !reader.keeps_holes(layout)? {
            let mirror_layout = FileLayout { format: DiskFormat::Qcow2, ..layout };
            let staged = mirror.insert(StagedCopy::from_reader(reader, journal.get_mirror_file_name(), mirror_layout)?);
            lock = None;
            reader = staged.open_reader()?;
        }
        let staged = StagedCopy::from_reader(reader, journal.get_transfer_file_name(), layout)?;
        drop((mirror, lock));
        send_file(&resolve_new_file(source_host, &staged.file.volume, layout)?)
    }

    fn receive_file(&self, reader: &VolumeReader, format: DiskFormat, capacity: u64) -> Result<()> {
        let (host, size) = (self.operation.host, self.resolve_size(capacity, "original")?);
        let layout = FileLayout { format, secret: self.get_secret() };
        let initial_size = if self.is_file_based { get_initial_capacity(format, capacity) } else { size };
        self.create_and_write(format, initial_size, |volume| {
            let resize_volume = |bytes| {
                CopyDomain::resize_disk(host, access::build_encrypted_disk(volume, format, layout.secret)?, bytes)
            };
            if self.has_stale_data()? {
                self.zero_from_offset(volume, capacity)?;
            }
            if initial_size < capacity {
                resize_volume(capacity)?;
            }
            let result = reader.copy_to_volume(host, &resolve_new_file(host, volume, layout)?);
            match layout.secret {
                Some(_) => result.context("the copy, whose Secret must have the original's passphrase, failed")?,
                None => result?,
            }
            if self.is_file_based && size > capacity { resize_volume(size) } else { Ok(()) }
        })
    }
}
