//! The steps that copy a domain's disks into their placeholders on one host, and complete the volumes' moves.

use anyhow::{Context, Result, ensure};

use super::DomainMover;
use crate::image::Progress;
use crate::libvirt::{DomainHandle, OBJECT_NOT_FOUND, ObjectHandle};
use crate::resources::domain::disks;
use crate::resources::domain::migration::checks;
use crate::resources::domain::migration::deadline::Deadline;
use crate::resources::domain::migration::relocation::{DiskRelocation, Method};
use crate::resources::volume::moves::copy::{self, VolumeReader};
use crate::resources::volume::moves::placeholder;
use crate::storage::attachments::read_attachments;
use crate::storage::lookup::ResolvedVolume;
use crate::storage::moves::content;
use crate::storage::usage;
use crate::storage::{access, backing_chain};
use crate::types::Size;

/// A disk's old volume, and its empty new one.
pub(super) struct DiskCopy {
    pub target: String,
    pub source: ResolvedVolume,
    pub destination: ResolvedVolume,
}

impl DomainMover<'_> {
    /// Returns the copies, each with a destination of the source's size.
    pub(super) fn prepare_copies(&self, is_selected: impl Fn(&DiskRelocation) -> bool) -> Result<Vec<DiskCopy>> {
        let (relocation, mut copies) = (&self.relocation, Vec::new());
        let host = relocation.get_source_host();
        for disk in relocation.disks.iter().filter(|disk| is_selected(disk)) {
            let volume = disk.get_volume().filter(|_| disk.copied_bytes.is_some());
            let Some((volume, origin)) = volume.and_then(|volume| Some((volume, volume.get_pending_origin()?))) else {
                ensure!(
                    disk.get_new_location().is_some(),
                    "the new volume of the disk `{}` does not exist",
                    disk.target
                );
                if relocation.method != Method::OnHost {
                    checks::check_uncopied_disk(relocation, disk, content::has_same_content)?;
                }
                continue;
            };
            let source = ResolvedVolume::find_by_path(host, &origin.path)?.context(OBJECT_NOT_FOUND)?;
            let capacity = relocation.domain.handle.get_disk_capacity(&disk.target)?;
            let destination = placeholder::prepare_for_copy(relocation.destination, volume, capacity, true)?;
            let new_capacity = destination.get_capacity(&copy::get_recorded_format(&destination)?);
            ensure!(
                new_capacity >= capacity,
                "`{}` is smaller than the disk `{}`; undo the change, and make it again",
                destination.get_path(),
                disk.target
            );
            // QEMU mirrors only between disks of the same size, and a device's size is rounded up.
            if new_capacity > capacity && relocation.live.is_some() {
                ensure!(
                    source.is_file(),
                    "the disk `{}` has {}, and its new device {}, so it can move only while the guest is stopped",
                    disk.target,
                    Size::from_bytes(capacity),
                    Size::from_bytes(new_capacity)
                );
                relocation.domain.handle.resize_disk(&disk.target, new_capacity)?;
            }
            copies.push(DiskCopy { target: disk.target.clone(), source, destination });
        }
        Ok(copies)
    }

    /// Copies each disk that is not yet on its new volume, and completes the volumes' moves. The guest is on the
    /// destination.
    pub fn move_disks(&mut self) -> Result<()> {
        let (relocation, host) = (&self.relocation, self.relocation.destination);
        for disk in &relocation.disks {
            for copy in self.prepare_copies(|selected| selected.target == disk.target)? {
                self.copy_disk_on_host(&copy)?;
            }
            if access::is_writable(&disk.disk) {
                self.redefine_disk(&disk.target)?;
            }
            let pending = disk.get_volume().filter(|volume| {
                volume.get_pending_origin().is_some_and(|origin| origin.guest.as_ref() == Some(&self.update.id))
            });
            pending.map_or(Ok(()), |volume| volume.complete_move(host))?;
        }
        usage::invalidate_domain(host, relocation.domain.handle.get_uuid()?)
    }

    fn copy_disk_on_host(&self, DiskCopy { target, source, destination }: &DiskCopy) -> Result<()> {
        let (host, domain) = (self.relocation.destination, &self.relocation.domain.handle);
        if self.relocation.live.is_none() {
            let reader = VolumeReader::open_volume(host, source)?;
            reader.copy_to_volume(host, destination)?;
            // The reader's image lock keeps the guest from starting with the old volume until now.
            return self.redefine_disk(target);
        }
        let (disk, progress) = (
            destination.build_disk(&copy::get_recorded_format(destination)?)?,
            Progress::new(host.context, "moving the disk"),
        );
        let mut deadline = Deadline::new(self.update.desired.migration.as_ref());
        domain.pivot_disk(host, target, (&disk, copy::get_copy_depth(destination)), |copied_bytes, total_bytes| {
            progress.report_bytes(copied_bytes, Some(total_bytes));
            deadline.record_remaining_bytes(total_bytes.saturating_sub(copied_bytes));
            deadline.require_time_left()
        })?;
        let location = domain.get_live_xml()?.and_then(|live| disks::get_disk_location(live.find_disk(target)?));
        ensure!(location == disks::get_disk_location(&disk), "the guest did not switch to its new volume; run again");
        Ok(())
    }

    /// Gives the disk `target` its new source in the persistent definition and in the attachment metadata.
    fn redefine_disk(&self, target: &str) -> Result<()> {
        let (host, domain) = (self.relocation.destination, &self.relocation.domain.handle);
        let previous = domain.get_persistent_xml()?.context(OBJECT_NOT_FOUND)?;
        let mut definition = previous.clone();
        self.relocation.relocate_disks(&mut definition, |disk| disk.target == target)?;
        let list_sources = |definition| {
            (
                disks::list_writable_files(definition).into_iter().map(|(path, _)| path).collect::<Vec<_>>(),
                read_attachments(definition),
            )
        };
        if list_sources(&definition) != list_sources(&previous)
            || definition.find_disk(target).and_then(disks::get_disk_location)
                != previous.find_disk(target).and_then(disks::get_disk_location)
        {
            backing_chain::grant_domain_access(host, &mut definition)?;
            DomainHandle::define_xml(host, &definition)?;
        }
        Ok(())
    }
}
