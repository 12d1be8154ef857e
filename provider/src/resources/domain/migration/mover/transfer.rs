//! The steps that take a domain to another host, live or offline.

use anyhow::{Result, anyhow, ensure};

use super::DomainMover;
use super::disk_copies::DiskCopy;
use crate::framework::lifecycle::DefinedObject;
use crate::libvirt::migration::location::IncomingMarker;
use crate::libvirt::migration::{MigrationRequest, can_keep_holes};
use crate::libvirt::{CopyDepth, DomainHandle, ObjectHandle, directory};
use crate::resources::domain::migration::live::{self, LiveMigration};
use crate::resources::domain::migration::recovery;
use crate::resources::domain::migration::relocation::Method;
use crate::resources::domain::migration::settings::DomainMigration;
use crate::resources::domain::{firmware, power};
use crate::resources::volume::moves::copy::{self, VolumeReader};
use crate::storage::backing_chain;
use crate::storage::moves::sharing::is_shared_file;
use crate::xml::Element;

impl DomainMover<'_> {
    /// Observes both hosts after `result`. An error does not count if the guest has arrived nevertheless.
    fn conclude_migration(&mut self, result: Result<()>) -> Result<()> {
        let restored = self.reload_relocation().and_then(|()| self.restore_single_copy());
        match (result, restored) {
            (_, Ok(())) if self.relocation.method == Method::OnHost => Ok(()),
            (Err(error), Ok(())) => {
                Err(error.context(format!("the guest stays on {}", self.relocation.get_source_host().uri)))
            }
            (Err(error), Err(_)) => Err(error.context("the migration was interrupted; run again to finish it")),
            (Ok(()), restored) => restored.and(Err(anyhow!("the guest has not arrived; run again"))),
        }
    }

    fn build_marker(&self) -> Result<IncomingMarker> {
        let should_resume = self.relocation.method == Method::Live && !self.relocation.is_paused_by_user();
        Ok(IncomingMarker { is_committed: false, should_resume, autostart: self.get_autostart()? })
    }

    /// Copies the NVRAM, and returns the persistent definition with its path. A live migration carries the variables
    /// too, but writes them to the file only when the guest resumes.
    fn copy_nvram(&self) -> Result<Element> {
        let relocation = &self.relocation;
        let (source, destination, mut persistent) =
            (relocation.get_source_host(), relocation.destination, relocation.persistent.clone());
        firmware::pin_nvram_path(source, &relocation.domain.handle, &mut persistent)?;
        if let Some(path) = firmware::get_nvram_path(&persistent).filter(|path| directory::is_listable(path))
            && !is_shared_file((source, path), (destination, path))?
            && let Some(variables) = directory::read_file(source, path, firmware::MAX_NVRAM_BYTES)?
        {
            ensure!(
                firmware::is_generated_path(path) || directory::check_file_exists(destination, path)? == Some(false),
                "its NVRAM `{path}` would overwrite a file of {}; delete or move that",
                destination.uri
            );
            directory::write_file(destination, path, &variables)?;
        }
        Ok(persistent)
    }

    fn build_persistent_definition(&self, persistent: &Element, marker: &IncomingMarker) -> Result<Element> {
        let mut definition = self.relocation.relocate_definition(persistent, &self.update.current)?;
        marker.add_to_definition(&mut definition);
        backing_chain::grant_domain_access(self.relocation.destination, &mut definition)?;
        Ok(definition)
    }

    pub fn migrate_live(&mut self) -> Result<()> {
        let (relocation, default_settings) = (&self.relocation, DomainMigration::default());
        let (source, destination, domain) =
            (relocation.get_source_host(), relocation.destination, &relocation.domain.handle);
        let permits = live::acquire_permits(source, destination)?;
        let (copies, settings) =
            (self.prepare_copies(|_| true)?, self.update.desired.migration.as_ref().unwrap_or(&default_settings));
        let mut live = relocation.relocate_definition(&domain.get_migratable_xml()?, &self.update.current)?;
        let marker = self.build_marker()?;
        marker.add_to_definition(&mut live);
        backing_chain::grant_running_guest_access(destination, &mut live)?;
        let mut sparse_disks = Vec::new();
        for disk in live.find_all_mut("devices/disk") {
            let target = disk.get_value("target/@dev").unwrap_or_default().to_owned();
            let is_new_file = copies.iter().any(|copy| copy.target == target && copy.destination.is_file());
            if is_new_file && disk.get_value("driver/@type") == Some("raw") {
                // Without `discard`, QEMU would allocate every zero that it receives.
                disk.set_value("driver/@discard", "unmap");
                sparse_disks.extend(can_keep_holes(source, destination)?.then_some(target));
            }
        }
        // One depth applies to all disks. A copy of the top layer skips unallocated clusters, which only a new file has as zeros.
        let needs_whole_chain = |copy: &DiskCopy| {
            let is_flattened = copy.source.get_backing_path().is_some()
                && copy::get_copy_depth(&copy.destination) == CopyDepth::WholeChain;
            let is_raw = relocation
                .persistent
                .find_disk(&copy.target)
                .is_some_and(|disk| disk.get_value("driver/@type") == Some("raw"));
            is_flattened || (!copy.destination.is_file() && !is_raw)
        };
        let request = MigrationRequest {
            live,
            persistent: self.build_persistent_definition(&self.copy_nvram()?, &marker)?,
            copied_disks: copies.iter().map(|copy| copy.target.clone()).collect(),
            sparse_disks,
            depth: if copies.iter().any(needs_whole_chain) { CopyDepth::WholeChain } else { CopyDepth::TopLayer },
            uses_tls: settings.uses_tls(),
            uri: settings.get_uri(destination),
            mebibytes_per_second: settings.bandwidth.map(|size| size.to_bytes().div_ceil(1 << 20)),
        };
        let result = LiveMigration { source, destination, domain, request, marker, settings }.migrate_guest();
        drop(permits);
        self.conclude_migration(result)
    }

    pub fn shut_down_guest(&mut self) -> Result<()> {
        let (host, handle) = (self.relocation.get_source_host(), &self.relocation.domain.handle);
        power::shut_down_for_restart(host, handle, self.update.desired.shutdown_timeout)?;
        self.reload_relocation()
    }

    /// Starts the guest if it was shut down for a migration that has failed. While the source has its definition, the
    /// destination's has never run.
    fn start_on_source(&self) -> Result<()> {
        let Some(origin) = &self.relocation.origin else { return Ok(()) };
        let Some(domain) = DefinedObject::<DomainHandle>::find_by_id(origin, &self.update.id)? else { return Ok(()) };
        if DomainHandle::is_start_pending(&domain.persistent_xml) && !domain.handle.was_running_at_lookup() {
            domain.handle.start_object()?;
            domain.handle.set_start_pending(false)?;
        }
        Ok(())
    }

    pub fn migrate_offline(&mut self) -> Result<()> {
        let result = self.copy_and_redefine_domain();
        self.conclude_migration(result).map_err(|error| match self.start_on_source() {
            Ok(()) => error,
            Err(start_error) => anyhow!("{error:#}\nThe guest was not started again: {start_error:#}"),
        })
    }

    fn copy_and_redefine_domain(&self) -> Result<()> {
        let relocation = &self.relocation;
        let (source, destination, domain) =
            (relocation.get_source_host(), relocation.destination, &relocation.domain.handle);
        let _permits = live::acquire_permits(source, destination)?;
        let copies = self.prepare_copies(|_| true)?;
        // Their image locks keep the guest from starting until it is undefined.
        let readers =
            copies.iter().map(|copy| VolumeReader::open_volume(source, &copy.source)).collect::<Result<Vec<_>>>()?;
        for (reader, copy) in readers.iter().zip(&copies) {
            reader.copy_to_volume(destination, &copy.destination)?;
        }
        let (persistent, marker) = (self.copy_nvram()?, self.build_marker()?);
        DomainHandle::define_xml(destination, &self.build_persistent_definition(&persistent, &marker)?)?;
        ensure!(!domain.is_running()?, "the guest was started during the migration; run again");
        recovery::undefine_moved_domain(source, domain, &persistent, destination)
    }
}
