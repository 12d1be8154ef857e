//! Implements the steps of a domain's move.

mod disk_copies;
mod transfer;

use anyhow::{Result, ensure};

use super::departure::Departure;
use super::recovery;
use super::relocation::{Method, Relocation};
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::{DomainHandle, Host, ObjectHandle, directory};
use crate::resources::domain::reservations::Reservations;
use crate::resources::domain::{Domain, disks, firmware};
use crate::resources::volume::end_abandoned_backups;
use crate::resources::volume::moves::placeholder;
use crate::storage::lookup::ResolvedVolume;
use crate::storage::moves::sharing::is_shared_file;
use crate::storage::usage::{self, UsageGraph};

pub struct DomainMover<'a> {
    relocation: Relocation<'a>,
    update: &'a ResourceUpdate<Domain>,
    reservations: Reservations,
}

impl<'a> DomainMover<'a> {
    pub fn new(relocation: Relocation<'a>, update: &'a ResourceUpdate<Domain>) -> Self {
        Self { relocation, update, reservations: Reservations::new() }
    }

    fn reload_relocation(&mut self) -> Result<()> {
        let destination = self.relocation.destination;
        for host in self.relocation.origin.iter().chain([destination]) {
            usage::invalidate_domain(host, self.relocation.domain.handle.get_uuid()?)?;
        }
        self.relocation = Relocation::from_update(destination, self.update)?;
        Ok(())
    }

    /// Removes the second copy and the block jobs that an interrupted run has left.
    pub fn recover_interrupted_move(&mut self) -> Result<()> {
        let (relocation, method) = (&self.relocation, self.relocation.method);
        self.restore_single_copy()?;
        end_abandoned_backups(relocation.get_source_host(), relocation.live.as_ref())?;
        for disk in relocation.live.iter().flat_map(|live| live.find_all("devices/disk")) {
            let mirror = disk.find_all("mirror").pop().and_then(disks::get_disk_location);
            let volume =
                mirror.map(|path| ResolvedVolume::find_by_path(relocation.get_source_host(), &path)).transpose()?;
            if volume.flatten().is_some_and(|volume| volume.get_pending_origin().is_some()) {
                relocation.domain.handle.cancel_block_job(disk.get_value("target/@dev").unwrap_or_default())?;
            }
        }
        // The marker of the guest's arrival on this host must not travel with it.
        if method != Method::OnHost && relocation.domain.marker.is_some() {
            self.finish_arrival()?;
        }
        for id in self.update.desired.list_disks().iter().filter_map(|disk| disk.get_written_volume_id()) {
            placeholder::restore_missing_file(relocation.destination, id)?;
        }
        self.reload_relocation()?;
        ensure!(self.relocation.method == method, "the guest was started, stopped or moved during this run; run again");
        Ok(())
    }

    fn restore_single_copy(&self) -> Result<()> {
        let Relocation { destination, origin, method, domain, stale_copy, .. } = &self.relocation;
        if !self.relocation.changes_host() {
            return Ok(());
        }
        let other_host = origin.as_ref().filter(|_| *method == Method::OnHost).unwrap_or(destination);
        recovery::restore_single_copy(
            (self.relocation.get_source_host(), domain),
            stale_copy.as_ref().map(|copy| (other_host, copy)),
        )
    }

    pub fn add_reservations(&mut self) -> Result<()> {
        let relocation = &self.relocation;
        let definition = relocation.relocate_definition(&relocation.persistent, &self.update.current)?;
        let declared = relocation.get_declared_interfaces()?;
        self.reservations =
            Reservations::new().with_desired(relocation.destination, &declared, &definition, |_, _| None)?;
        self.reservations.add_new_entries()
    }

    pub fn remove_new_reservations(&mut self) -> Result<()> {
        if DomainHandle::find_by_uuid_or_name(self.relocation.destination, &self.update.id)?.is_none() {
            self.reservations.remove_new_entries();
        }
        Ok(())
    }

    /// Whether the domain had `autostart` before a migration turned it off.
    fn get_autostart(&self) -> Result<bool> {
        let (host, domain) = (self.relocation.get_source_host(), &self.relocation.domain);
        Ok(domain.handle.get_autostart()?
            || domain.marker.as_ref().is_some_and(|marker| marker.autostart)
            || Departure::read_record(host, &self.update.id)?.is_some_and(|departure| departure.autostart))
    }

    pub fn record_departure(&mut self) -> Result<()> {
        let (relocation, autostart) = (&self.relocation, self.get_autostart()?);
        let departure = Departure { destination: relocation.destination.uri.to_string(), autostart };
        departure.write_record(relocation.get_source_host(), &self.update.id)?;
        if autostart { relocation.domain.handle.set_autostart(false) } else { Ok(()) }
    }

    /// Does nothing while the destination has a copy, which the next run needs the record to find.
    pub fn cancel_departure(&mut self) -> Result<()> {
        if DomainHandle::find_by_uuid_or_name(self.relocation.destination, &self.update.id)?.is_some() {
            return Ok(());
        }
        self.restore_autostart()?;
        Departure::delete_record(self.relocation.get_source_host(), &self.update.id)
    }

    fn restore_autostart(&self) -> Result<()> {
        if self.get_autostart()? { self.relocation.domain.handle.set_autostart(true) } else { Ok(()) }
    }

    /// Removes the guest's reservations and its NVRAM from the host that it has left.
    pub fn clean_up_source(&mut self) -> Result<()> {
        let Relocation { destination, origin, persistent, live, .. } = &self.relocation;
        if let Some(origin) = origin {
            Reservations::from_state(origin, &self.update.current)?.remove_old_entries()?;
            if let Some(path) = firmware::get_nvram_path(live.as_ref().unwrap_or(persistent)) {
                delete_old_nvram(origin, path, destination)?;
            }
        }
        self.finish_arrival()
    }

    fn finish_arrival(&self) -> Result<()> {
        let domain = &self.relocation.domain;
        self.restore_autostart()?;
        domain.marker.as_ref().map_or(Ok(()), |_| domain.handle.set_incoming_marker(None, domain.is_active()))
    }
}

fn delete_old_nvram(host: &Host, path: &str, destination: &Host) -> Result<()> {
    let graph = UsageGraph::load_without_files(host)?;
    let is_unused = graph.find_location_users(host, &usage::normalize_path(path))?.references.is_empty();
    let is_obsolete =
        is_unused && firmware::is_generated_path(path) && !is_shared_file((destination, path), (host, path))?;
    if is_obsolete { directory::delete_file(host, path) } else { Ok(()) }
}
