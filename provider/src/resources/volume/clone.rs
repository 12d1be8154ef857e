//! Creates a volume as a copy of a disk, which may be that of a running guest, and on another host.

pub mod journal;
pub mod preview;
pub mod reader;
mod remote;
mod space_guard;
pub mod truncation;

use anyhow::{Context, Result};
use journal::Journal;
use reader::DiskReader;

use super::builder::VolumeBuilder;
use super::clone_source::{self, CloneSource};
use super::creation;
use super::moves::placeholder::get_initial_capacity;
use super::staging::StagingFile;
use crate::image::DiskFormat;
use crate::libvirt::{CopyDomain, Host};
use crate::storage::access::{self, build_slice_disk};
use crate::storage::definition::build_volume_definition;
use crate::storage::pool_constraints;
use crate::storage::settings::SecretId;
use crate::xml::Element;

/// The source `<disk>` of a copy, with an explicit format.
pub struct CopySource(pub(super) Element);

impl CopySource {
    /// Declares an empty backing chain, so that QEMU ignores any backing file in the header.
    pub fn from_standalone_disk(disk: Element) -> Self {
        Self(disk.with_value("backingStore", ""))
    }
}

/// The format of a file, and the secret that encrypts it.
#[derive(Clone, Copy)]
struct FileLayout {
    format: DiskFormat,
    secret: Option<SecretId>,
}

/// A standalone copy of a disk, in a staging file.
struct StagedCopy<'a> {
    host: &'a Host<'a>,
    file: StagingFile<'a>,
    disk: Element,
}

impl<'a> StagedCopy<'a> {
    /// Copies the disk of `reader` to the new staging file `name` on its host.
    fn from_reader(reader: DiskReader<'a>, name: &str, FileLayout { format, secret }: FileLayout) -> Result<Self> {
        let (host, capacity) = (reader.host, reader.capacity);
        let initial_capacity = get_initial_capacity(DiskFormat::Qcow2, capacity);
        let mut definition = build_volume_definition(name, format, initial_capacity);
        if let Some(secret) = secret {
            definition.get_or_insert("target").append_child(access::build_luks_encryption(secret));
        }
        let file = StagingFile::from_definition(host, &definition).context("cannot create a staging file")?;
        let disk = access::build_encrypted_disk(&file.volume, format, secret)?;
        if initial_capacity < capacity {
            CopyDomain::resize_disk(host, disk.clone(), capacity)?;
        }
        reader.copy_to_disk(&disk)?;
        Ok(Self { host, file, disk })
    }

    fn open_reader(&self) -> Result<DiskReader<'a>> {
        DiskReader::open_disk(self.host, CopySource::from_standalone_disk(self.disk.clone()))
    }
}

impl VolumeBuilder<'_> {
    pub(super) fn create_clone(&self, reference: &str) -> Result<()> {
        let host = self.operation.host;
        let describe_source = || format!("`cloneFrom`: cannot use `{reference}`");
        let (other_host, id) = clone_source::split_reference(host, reference).with_context(describe_source)?;
        let resolve_source = |source_host| {
            let source = CloneSource::resolve_id(source_host, id).with_context(describe_source)?;
            clone_source::check_encryption(self.volume, source.secret.is_some(), other_host.is_some())?;
            anyhow::Ok(source)
        };
        Journal::run_copy(host, Some((self.pool, self.volume.get_volume_name())), |journal| match &other_host {
            None => self.clone_on_host(resolve_source(host)?, journal),
            Some(other_host) => Journal::run_copy(other_host, None, |source_journal| {
                self.clone_from_other_host(resolve_source(other_host)?, source_journal)
            }),
        })
    }

    fn clone_on_host(&self, source: CloneSource, journal: &Journal) -> Result<()> {
        let layout = FileLayout { format: self.choose_format(&source.disk), secret: self.get_secret() };
        let CloneSource { host, disk, guest, lock, .. } = source;
        let Some(guest) = guest else { return self.create_copy(disk, "original") };
        let reader = DiskReader::open_guest_disk(host, guest, disk)?;
        if !self.is_file_based || reader.keeps_holes(layout)? {
            return self.create_from_reader(&reader, layout.format, "original");
        }
        self.validate_destination(reader.capacity)?;
        let staging_layout = FileLayout { format: DiskFormat::Qcow2, ..layout };
        let staged = StagedCopy::from_reader(reader, journal.get_mirror_file_name(), staging_layout)?;
        drop(lock);
        self.create_from_reader(&staged.open_reader()?, layout.format, "original")
    }

    /// Fails before a copy to a staging file if the volume could not be created afterwards.
    fn validate_destination(&self, capacity: u64) -> Result<()> {
        let (host, size) = (self.operation.host, self.resolve_size(capacity, "original")?);
        creation::reject_name_conflict(host, self.pool, self.volume.get_volume_name())?;
        pool_constraints::adapt_definition(host, self.pool, &self.volume.build_definition(DiskFormat::Raw, size))?;
        Ok(())
    }

    fn choose_format(&self, source: &CopySource) -> DiskFormat {
        let format = self.volume.format.or(source.get_format());
        format.filter(|_| self.is_file_based).unwrap_or(DiskFormat::Raw)
    }

    /// Creates the volume as a flattened copy of `source`, which `source_label` names in errors.
    pub(super) fn create_copy(&self, source: CopySource, source_label: &str) -> Result<()> {
        let (format, CopySource(mut disk)) = (self.choose_format(&source), source);
        // With discards, QEMU first zeroes the whole target, which on a device can take long and shows no progress.
        if self.has_stale_data()? {
            disk.set_value("driver/@discard", "ignore");
        }
        self.create_from_reader(&DiskReader::open_disk(self.operation.host, CopySource(disk))?, format, source_label)
    }

    fn create_from_reader(&self, reader: &DiskReader, format: DiskFormat, source_label: &str) -> Result<()> {
        let (capacity, size) = (reader.capacity, self.resolve_size(reader.capacity, source_label)?);
        // QEMU copies only between disks of the same size.
        if format == DiskFormat::Raw && self.get_secret().is_none() {
            // It is created at its final size, since libvirt would resize it according to a header in its data.
            return self.create_and_write(format, size, |volume| {
                if self.has_stale_data()? {
                    self.zero_from_offset(volume, capacity)?;
                }
                reader.copy_to_disk(&build_slice_disk(volume, capacity)?)
            });
        }
        let initial_capacity = get_initial_capacity(DiskFormat::Qcow2, capacity);
        self.create_and_write(format, initial_capacity, |volume| {
            let disk = access::build_encrypted_disk(volume, format, self.get_secret())?;
            // libvirt's storage driver loses a volume's secret.
            let resize_volume = |bytes| match self.get_secret() {
                Some(_) => CopyDomain::resize_disk(self.operation.host, disk.clone(), bytes),
                None => self.resize_file(volume, bytes),
            };
            if initial_capacity < capacity {
                resize_volume(capacity)?;
            }
            reader.copy_to_disk(&disk)?;
            if size > capacity { resize_volume(size) } else { Ok(()) }
        })
    }

    fn get_secret(&self) -> Option<SecretId> {
        self.volume.encryption.as_ref().map(|encryption| encryption.secret_id)
    }
}
