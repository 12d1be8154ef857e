//! A disk that is open in QEMU, for a copy on its host: in a copy domain, or in the guest that writes it.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use property_schema::PropertyType;

use super::space_guard::SpaceGuard;
use super::{CopySource, FileLayout, truncation};
use crate::image::{DiskFormat, Progress};
use crate::libvirt::versions::QEMU_ALLOCATES_ZEROS;
use crate::libvirt::{CopyDomain, Host, ObjectHandle};
use crate::storage::access;
use crate::storage::usage::DomainUsage;
use crate::xml::Element;

pub struct DiskReader<'a> {
    pub host: &'a Host<'a>,
    pub capacity: u64,
    process: Process<'a>,
}

enum Process<'a> {
    Copier(CopyDomain<'a>),
    Guest { domain: Arc<DomainUsage>, target: String, disk: Element },
}

impl CopySource {
    pub fn get_format(&self) -> Option<DiskFormat> {
        DiskFormat::from_value(&self.0.get_value("driver/@type")?.into())
    }
}

impl<'a> DiskReader<'a> {
    /// Opens a disk that no guest writes.
    pub fn open_disk(host: &'a Host, CopySource(disk): CopySource) -> Result<Self> {
        let copier = CopyDomain::open_disk(host, disk)?;
        truncation::verify_chain(host, &copier.get_disk()?)?;
        Ok(Self { host, capacity: copier.get_capacity()?, process: Process::Copier(copier) })
    }

    /// `disk` is from the live definition of `domain`.
    pub fn open_guest_disk(host: &'a Host, domain: Arc<DomainUsage>, CopySource(disk): CopySource) -> Result<Self> {
        let target = disk.get_value("target/@dev").context("the guest's disk has no target")?.to_owned();
        ensure!(
            !domain.handle.has_block_job(&target)?,
            "the disk `{target}` of the guest `{}` has a block job or a backup of another tool or stack. Run again when \
             that has ended. If it is abandoned, end it with `{}`",
            domain.name,
            host.format_virsh_command(&["blockjob", &domain.name, &target, "--abort"])
        );
        domain.handle.require_writable_images(host)?;
        let capacity = domain.handle.get_disk_capacity(&target)?;
        Ok(Self { host, capacity, process: Process::Guest { domain, target, disk } })
    }

    /// Whether a copy to a new file of `layout` is as sparse as it can be. A guest's QEMU writes the copy with the
    /// `discard` and `detect_zeroes` settings of the disk.
    pub(super) fn keeps_holes(&self, layout: FileLayout) -> Result<bool> {
        let Process::Guest { disk, .. } = &self.process else { return Ok(true) };
        let finds_zeros = access::list_layers(disk).all(|layer| {
            layer.get_attribute("type") != Some("block") || access::get_layer_format(layer) != Some("raw")
        }) || disk.get_value("driver/@detect_zeroes").is_some_and(|mode| mode != "off");
        Ok(match layout.format {
            DiskFormat::Qcow2 => finds_zeros,
            // Encrypted zeros are data.
            DiskFormat::Raw if layout.secret.is_some() => true,
            DiskFormat::Raw => {
                finds_zeros
                    && (disk.get_value("driver/@discard") == Some("unmap")
                        || !QEMU_ALLOCATES_ZEROS.contains(self.host.get_hypervisor_version()?))
            }
        })
    }

    /// Copies the disk and its backing files to `destination`, a `<disk>` of the same size.
    pub fn copy_to_disk(&self, destination: &Element) -> Result<()> {
        let is_live = matches!(self.process, Process::Guest { .. });
        let activity = if is_live { "copying the running guest's disk" } else { "copying on the host" };
        let (progress, mut guard) = (Progress::new(self.host.context, activity), SpaceGuard::new(destination));
        let on_progress = |copied_bytes, total_bytes| {
            progress.report_bytes(copied_bytes, Some(total_bytes));
            if copied_bytes < total_bytes { guard.require_reserve(self.host) } else { Ok(()) }
        };
        match &self.process {
            Process::Copier(copier) => copier.copy_disk_to(destination, on_progress),
            Process::Guest { domain, target, .. } => domain
                .handle
                .back_up_disk(self.host, target, destination, on_progress)
                .map_err(|error| match domain.handle.is_running() {
                    Ok(false) => anyhow!("the guest has stopped during the copy; run again"),
                    _ => error,
                })
                .with_context(|| format!("cannot copy the disk `{target}` of the guest `{}`", domain.name)),
        }
    }
}
