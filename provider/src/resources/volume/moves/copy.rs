//! Copies a volume that no guest is writing into an existing one: by QEMU on the same host, or else through the client.

use std::io;
use std::sync::mpsc::sync_channel;
use std::thread;

use anyhow::{Context, Result, ensure};

use crate::image::extents::{Extent, ExtentHasher};
use crate::image::{self, DiskFormat, Progress, qcow2};
use crate::libvirt::{CopyDepth, CopyDomain, Host, OBJECT_NOT_FOUND, VolumeHandle};
use crate::resources::volume::clone::truncation;
use crate::resources::volume::staging::StagingFile;
use crate::resources::volume::transfer;
use crate::storage::lookup::ResolvedVolume;
use crate::storage::usage::FileInfo;
use crate::storage::{access, backing_chain, pool_constraints};
use crate::xml::Element;

/// A volume that is open in QEMU, whose image lock keeps any guest from writing to it meanwhile.
pub struct VolumeReader<'a> {
    host: &'a Host<'a>,
    volume: &'a ResolvedVolume,
    format: String,
    copier: CopyDomain<'a>,
}

/// An overlay's backing file has the content of the source's.
pub fn get_copy_depth(destination: &ResolvedVolume) -> CopyDepth {
    let has_base = destination.record.as_ref().is_some_and(|record| record.backing_path.is_some());
    if has_base { CopyDepth::TopLayer } else { CopyDepth::WholeChain }
}

/// The format in which the provider created `destination`.
pub fn get_recorded_format(destination: &ResolvedVolume) -> Result<String> {
    Ok(destination.record.as_ref().context("the new volume has no record")?.format.to_string())
}

fn open_copier<'a>(host: &'a Host, mut disk: Element) -> Result<CopyDomain<'a>> {
    backing_chain::grant_block_copy_access(host, &mut disk)?;
    CopyDomain::open_disk(host, disk)
}

pub(super) fn copy_on_host(host: &Host, copier: &CopyDomain, destination: &Element, depth: CopyDepth) -> Result<()> {
    let progress = Progress::new(host.context, "copying on the host");
    copier.copy_layers_to(destination, depth, |copied_bytes, total_bytes| {
        progress.report_bytes(copied_bytes, Some(total_bytes));
        Ok(())
    })
}

/// QEMU copies only between disks of the same size, and a device may be larger than requested.
fn build_destination_disk(destination: &ResolvedVolume, capacity: u64) -> Result<Element> {
    match destination.is_file() {
        true => destination.build_disk(&get_recorded_format(destination)?),
        false => access::build_slice_disk(&destination.handle, capacity),
    }
}

impl<'a> VolumeReader<'a> {
    pub fn open_volume(host: &'a Host, volume: &'a ResolvedVolume) -> Result<Self> {
        Self::open_as_format(host, volume, volume.get_verified_format(host)?)
    }

    /// `format` must not come from a header that a guest could have written.
    pub fn open_as_format(host: &'a Host, volume: &'a ResolvedVolume, format: String) -> Result<Self> {
        let copier = open_copier(host, volume.build_disk(&format)?)?;
        Ok(Self { host, volume, format, copier })
    }

    pub fn copy_to_volume(&self, host: &Host, destination: &ResolvedVolume) -> Result<()> {
        let (capacity, depth) = (self.copier.get_capacity()?, get_copy_depth(destination));
        let (format, destination_disk) =
            (get_recorded_format(destination)?, build_destination_disk(destination, capacity)?);
        if host.get_identity()? == self.host.get_identity()? {
            truncation::verify_chain(host, &self.copier.get_disk()?)?;
            return copy_on_host(host, &self.copier, &destination_disk, depth);
        }
        // The file is sent unchanged if it can be, which preserves its internal snapshots and its encryption.
        let is_uploadable = transfer::supports_direct_upload(host, &destination.pool)?;
        let is_downloadable = transfer::supports_direct_upload(self.host, &self.volume.pool)?;
        let has_same_layout = format == self.format && self.read_base_format()? == read_base_format(destination);
        if is_downloadable && is_uploadable && has_same_layout {
            let source = (self.host, &self.volume.handle);
            let backing_path = destination.record.as_ref().and_then(|record| record.backing_path.as_deref());
            transfer_file(source, (host, &destination.handle), self.format == "qcow2", backing_path)?;
            return flush_volume(host, destination, &format);
        }
        ensure!(
            self.volume.secret.is_none(),
            "an encrypted volume moves to this pool or format only under a running guest; start its guest"
        );
        let create_staging_file = |host, volume: &ResolvedVolume| {
            StagingFile::create_for_volume(host, &volume.pool, &volume.handle.get_name()?, DiskFormat::Raw, capacity)
        };
        let source_copy = match is_downloadable && self.format == "raw" {
            true => None,
            false => Some(create_staging_file(self.host, self.volume)?),
        };
        if let Some(file) = &source_copy {
            truncation::verify_chain(self.host, &self.copier.get_disk()?)?;
            copy_on_host(
                self.host,
                &self.copier,
                &access::build_volume_disk(&file.volume, "raw")?,
                CopyDepth::WholeChain,
            )?;
        }
        let source = (self.host, source_copy.as_ref().map_or(&self.volume.handle, |file| &file.volume));
        if is_uploadable && format == "raw" {
            transfer_file(source, (host, &destination.handle), false, None)?;
            return flush_volume(host, destination, &format);
        }
        let file = StagingFile::create_for_volume(
            host,
            &destination.pool,
            &destination.handle.get_name()?,
            DiskFormat::Raw,
            capacity,
        )?;
        transfer_file(source, (host, &file.volume), false, None)?;
        let mut disk = access::build_volume_disk(&file.volume, "raw")?;
        if pool_constraints::has_stale_data(host, &destination.pool)? {
            disk.set_value("driver/@discard", "ignore");
        }
        copy_on_host(host, &CopyDomain::open_disk(host, disk)?, &destination_disk, CopyDepth::WholeChain)
    }

    /// The format of the backing file that QEMU has opened.
    fn read_base_format(&self) -> Result<Option<String>> {
        Ok(self.copier.get_disk()?.get_value("backingStore/format/@type").map(str::to_owned))
    }
}

fn read_base_format(volume: &ResolvedVolume) -> Option<String> {
    volume.get_backing_path().and(volume.definition.get_value("backingStore/format/@type")).map(str::to_owned)
}

/// Also shows that QEMU can open the copy, with its backing file and its secret.
fn flush_volume(host: &Host, volume: &ResolvedVolume, format: &str) -> Result<()> {
    let mut disk = volume.build_disk(format)?;
    backing_chain::grant_block_copy_access(host, &mut disk)?;
    CopyDomain::flush_disk(host, disk).context("cannot open the copy")
}

type HostFile<'a> = (&'a Host<'a>, &'a VolumeHandle);

fn get_length(file: &VolumeHandle) -> Result<u64> {
    Ok(FileInfo::from_definition(&file.get_xml()?.context(OBJECT_NOT_FOUND)?).physical_bytes)
}

/// Sends the bytes of `source` to `destination`, and reads them back. An overlay gets `backing_path` as its backing file.
fn transfer_file(
    source: HostFile,
    (host, destination): HostFile,
    is_qcow2: bool,
    backing_path: Option<&str>,
) -> Result<()> {
    /// Lets the download run ahead of the upload.
    const QUEUED_EXTENT_COUNT: usize = 8;
    let (length, (sender, receiver)) = (get_length(source.1)?, sync_channel(QUEUED_EXTENT_COUNT));
    let (mut hasher, progress) = (ExtentHasher::default(), Progress::new(host.context, "copying between the hosts"));
    // The tables of an empty qcow2 file would remain in the source's holes.
    let occupied_bytes = if is_qcow2 { get_length(destination)? } else { 0 };
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut is_header = is_qcow2;
            let result = source.1.download_extents(source.0, length, &mut |extent| {
                let extent =
                    if std::mem::take(&mut is_header) { rewrite_header(extent, backing_path)? } else { extent };
                sender.send(Ok(extent)).ok().context("the upload has ended")
            });
            // This fails only after the upload has, which reports its own error.
            result.or_else(|error| sender.send(Err(io::Error::other(format!("{error:#}"))))).ok()
        });
        let mut extents = receiver.into_iter().inspect(|extent| {
            extent.iter().for_each(|extent| progress.report_bytes(hasher.hash_extent(extent), Some(length)))
        });
        destination.upload_extents(host, &mut extents, occupied_bytes)
    })
    .and_then(|sent_bytes| {
        ensure!(sent_bytes == length, "the volume has {length} bytes, and {sent_bytes} were read; run again");
        Ok(())
    })?;
    let (mut verifier, progress) = (ExtentHasher::default(), Progress::new(host.context, "verifying the copy"));
    destination.download_extents(host, length, &mut |extent| {
        progress.report_bytes(verifier.hash_extent(&extent), Some(length));
        Ok(())
    })?;
    ensure!(
        verifier.into_digest() == hasher.into_digest(),
        "the copy on {} differs from what was sent, and is not used; check that pool's storage and free space",
        host.uri
    );
    Ok(())
}

/// A header may name no file on the destination other than the verified `backing_path`.
fn rewrite_header(extent: Extent, backing_path: Option<&str>) -> Result<Extent> {
    let Extent::Data(header) = extent else { anyhow::bail!("the volume has no qcow2 header") };
    let is_overlay = backing_path.is_some() && image::read_sole_backing_name(&header).is_some();
    ensure!(
        is_overlay || !image::has_external_file(&header),
        "the volume's header refers to a file that would not move; flatten it with `qemu-img convert -O qcow2`"
    );
    let mut header = header.to_vec();
    backing_path.map_or(Ok(()), |path| qcow2::set_backing_name(&mut header, path))?;
    Ok(Extent::Data(header.into()))
}
