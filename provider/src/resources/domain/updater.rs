//! Implements the steps of a domain's update.

use anyhow::{Context, Result, bail, ensure};
use property_schema::{ChangeImpact, PropertyObject};
use pulumi_provider::Path;

use super::addresses::AddressWaiter;
use super::disks::writers::Phase;
use super::interfaces::DomainNetworkInterface;
use super::pending_changes::{LiveChanges, PendingChanges};
use super::reservations::Reservations;
use super::{Domain, definition, disks, firmware, interfaces, live, power, snapshots, start_checks};
use crate::framework::driver::Operation;
use crate::framework::extra_xml::Definition;
use crate::framework::lifecycle::DefinedObject;
use crate::framework::resource::ResourceUpdate;
use crate::framework::restart::RestartPolicy;
use crate::framework::transition::Transition;
use crate::libvirt::{DomainHandle, Host, OBJECT_NOT_FOUND, ObjectHandle};
use crate::storage::backing_chain;
use crate::storage::usage::{self, VolumeLock};

pub struct DomainUpdater<'a> {
    host: &'a Host<'a>,
    operation: &'a Operation<'a>,
    update: &'a ResourceUpdate<Domain>,
    transition: Transition,
    /// The handle, and the persistent definition before the update.
    pub domain: DefinedObject<DomainHandle>,
    previous_pending: PendingChanges,
    pending: PendingChanges,
    // `build_definition` sets the following fields.
    definition: Definition,
    pub reservations: Reservations,
    address_waiter: Option<AddressWaiter<'a>>,
    volume_lock: Option<VolumeLock>,
    domain_lock: Option<VolumeLock>,
}

impl<'a> DomainUpdater<'a> {
    pub fn new(
        operation: &'a Operation,
        update: &'a ResourceUpdate<Domain>,
        domain: DefinedObject<DomainHandle>,
        transition: Transition,
        domain_lock: VolumeLock,
    ) -> Result<Self> {
        let pending = if domain.handle.was_running_at_lookup() {
            PendingChanges::from_domain(&domain.handle)?
        } else {
            Default::default()
        };
        Ok(Self {
            host: operation.host,
            operation,
            update,
            transition,
            previous_pending: PendingChanges::default(),
            pending,
            definition: domain.persistent_xml.clone().into(),
            domain,
            reservations: Reservations::new(),
            address_waiter: None,
            volume_lock: None,
            domain_lock: Some(domain_lock),
        })
    }

    pub fn has_pending_live_changes(&self) -> bool {
        self.pending.live.is_some()
    }

    pub fn get_previous_name(&self) -> &str {
        self.domain.persistent_xml.get_value("name").unwrap_or_default()
    }

    /// A failed live change is reverted in the persistent definition, so the definition is reloaded.
    pub fn resume_live_changes(&mut self) -> Result<()> {
        self.apply_live_changes()?;
        self.domain = DefinedObject::get_by_id(self.host, &self.update.id)?;
        Ok(())
    }

    /// Also checks the new definition, locks its new volumes, and writes the volumes' records.
    pub fn build_definition(&mut self) -> Result<()> {
        let (host, update, DefinedObject { handle, persistent_xml: persistent }) =
            (self.host, self.update, &self.domain);
        self.definition = definition::patch_definition(host, persistent, update)?;
        let xml = &mut self.definition.xml;
        if update.diff.has_change_at(Domain::KEYS.name) {
            firmware::pin_nvram_path(host, handle, xml)?;
        }
        self.volume_lock = Some(disks::writers::validate_new_disks(host, persistent, xml, Phase::Apply)?);
        if self.transition == Transition::Restart {
            start_checks::validate_start(host, xml, handle.get_live_xml()?.as_ref(), Phase::Apply)?;
        } else if self.transition == Transition::StayRunning && update.desired.restart_policy != RestartPolicy::Defer {
            interfaces::require_new_host_interfaces(host, persistent, xml)?;
        }
        disks::records::record_first_use(host, &[xml, persistent])?;
        disks::records::record_detached_layers(host, update.current.list_disks(), persistent, xml)?;
        let find_unmanaged_hostname = |index, mac| {
            let path = Path::from(Domain::KEYS.network_interfaces)
                .with_index(index)
                .with_field(DomainNetworkInterface::KEYS.hostname);
            let interface = update.current.list_interfaces().iter().find(|interface| interface.mac == Some(mac))?;
            interface.hostname.clone().filter(|_| update.diff.changes.iter().all(|change| change.path != path))
        };
        if update.diff.has_change_at(Domain::KEYS.network_interfaces) {
            self.reservations = Reservations::from_state(host, &update.current)?.with_desired(
                host,
                &update.desired,
                xml,
                find_unmanaged_hostname,
            )?;
        }
        self.address_waiter = Some(AddressWaiter::from_interfaces(host, &update.desired, xml)?);
        Ok(())
    }

    /// Records in a running domain's metadata which changes of the new definition are pending.
    pub fn write_marker(&mut self) -> Result<()> {
        self.previous_pending = self.pending.clone();
        let pending = &mut self.pending;
        pending.needs_restart |= self.update.diff.has_impact(ChangeImpact::Restart) || pending.live.is_some();
        pending.live = LiveChanges::from_update(self.update, &self.domain.persistent_xml)
            .filter(|_| self.transition != Transition::Restart);
        if !self.previous_pending.has_changes() {
            pending.detached_paths = pending.has_changes().then(Vec::new);
        }
        let [old_files, new_files] =
            [&self.domain.persistent_xml, &self.definition.xml].map(disks::list_writable_files);
        let removed = old_files.into_iter().filter(|(old, _)| new_files.iter().all(|(new, _)| new != old));
        if let Some(paths) = &mut pending.detached_paths {
            paths.extend(removed.map(|(path, _)| path));
        }
        if self.pending != self.previous_pending { self.pending.write_marker(&self.domain.handle) } else { Ok(()) }
    }

    pub fn restore_marker(&mut self) -> Result<()> {
        let is_written = self.pending != self.previous_pending && self.domain.handle.is_running()?;
        if is_written { self.previous_pending.write_marker(&self.domain.handle) } else { Ok(()) }
    }

    pub fn restore_old_reservations(&mut self) -> Result<()> {
        self.reservations.restore_old_entries();
        Ok(())
    }

    pub fn remove_new_reservations(&mut self) -> Result<()> {
        self.reservations.remove_new_entries();
        Ok(())
    }

    pub fn define_domain(&mut self) -> Result<()> {
        self.definition.define_object::<DomainHandle>(self.operation)?;
        self.invalidate_usage()
    }

    pub fn restore_definition(&mut self) -> Result<()> {
        DomainHandle::define_xml(self.host, &self.domain.persistent_xml).map(drop)
    }

    fn invalidate_usage(&self) -> Result<()> {
        usage::invalidate_domain(self.host, self.domain.handle.get_uuid()?)
    }

    /// A change that the guest rejects requires a restart instead.
    pub fn apply_live_changes(&mut self) -> Result<()> {
        let (desired, pending) = (&self.update.desired, &mut self.pending);
        let Some(changes) = pending.live.take() else { return Ok(()) };
        let outcome = live::apply_live_changes(self.host, &self.domain.handle, &changes, desired.shutdown_timeout)?;
        pending.was_rejected |= !outcome.rejections.is_empty();
        pending.needs_restart |= pending.was_rejected;
        pending.write_marker(&self.domain.handle)?;
        outcome.failure.map_or(Ok(()), Err)?;
        if outcome.rejections.is_empty() {
            return Ok(());
        }
        let rejection = format!("the running guest did not accept {}", outcome.rejections.join(" and "));
        match desired.restart_policy {
            RestartPolicy::Restart => self.host.context.log_warning(&format!("{rejection}, so it is restarted")),
            RestartPolicy::Defer => {
                self.host.context.log_warning(&format!("{rejection}, so the change is deferred to its next start"))
            }
            RestartPolicy::Fail => {
                bail!("{rejection}. The change is saved; restart the guest, or set `restartPolicy` to `restart`")
            }
        }
        Ok(())
    }

    /// Returns whether rejected live changes require a restart now. Fails if that restart is unsafe.
    pub fn validate_fallback_restart(&self) -> Result<bool> {
        let (host, handle, desired) = (self.host, &self.domain.handle, &self.update.desired);
        if !self.pending.was_rejected || desired.restart_policy != RestartPolicy::Restart {
            return Ok(false);
        }
        let (live, persistent) = host.join_if_high_latency(
            || handle.get_live_xml()?.context(OBJECT_NOT_FOUND),
            || handle.get_persistent_xml()?.context(OBJECT_NOT_FOUND),
        )?;
        start_checks::validate_start(host, &persistent, Some(&live), Phase::Apply)?;
        match start_checks::find_live_only_disk(host, (&persistent, &live), desired, || Ok(self.pending.clone()))? {
            Some(reason) => bail!(reason),
            None => Ok(true),
        }
    }

    pub fn shut_down_for_restart(&mut self) -> Result<()> {
        self.operation.set_start_pending();
        power::shut_down_for_restart(self.host, &self.domain.handle, self.update.desired.shutdown_timeout)
    }

    pub fn stop_domain(&mut self) -> Result<()> {
        power::stop_domain(self.host, &self.domain.handle, self.update.desired.shutdown_timeout)
    }

    pub fn merge_snapshot_layers(&mut self) -> Result<()> {
        snapshots::domain_hooks::merge_released_layers(self.host, &self.update.id)
    }

    pub fn rename_domain(&mut self) -> Result<()> {
        self.domain.handle.rename_domain(self.update.desired.name.as_deref().unwrap_or_default())
    }

    pub fn start_domain(&mut self) -> Result<()> {
        self.address_waiter.as_mut().map_or(Ok(()), AddressWaiter::record_stale_leases)?;
        self.domain.handle.start_object()
    }

    pub fn check_and_start_domain(&mut self) -> Result<()> {
        let handle = &self.domain.handle;
        ensure!(!handle.is_shut_off_by_migration()?, start_checks::MIGRATED_ERROR);
        let definition = handle.get_persistent_xml()?.context(OBJECT_NOT_FOUND)?;
        start_checks::validate_start(self.host, &definition, None, Phase::Apply)?;
        backing_chain::grant_managed_save_access(self.host, handle)?;
        self.start_domain()
    }

    pub fn restore_running_domain(&mut self, is_renamed: bool) -> Result<()> {
        if is_renamed {
            self.domain.handle.rename_domain(self.get_previous_name())?;
        }
        DomainHandle::define_xml(self.host, &self.domain.persistent_xml)?.start_object()
    }

    /// A guest whose restart is deferred may lack its new interfaces.
    pub fn wait_for_addresses(&mut self, has_booted: bool) -> Result<()> {
        // The usage index lists the guest as a writer of its new disks only after the start or hot-plug.
        self.invalidate_usage()?;
        (self.volume_lock, self.domain_lock) = (None, None);
        let mut wait = self.address_waiter.take().filter(|_| has_booted || !self.pending.needs_restart);
        if let (Some(wait), Some(expected), false) =
            (&mut wait, Domain::from_map(&self.update.diff.expected), has_booted)
        {
            wait.skip_known_addresses(&expected);
        }
        wait.map_or(Ok(()), |wait| wait.wait_for_addresses(&self.domain.handle))
    }
}

impl Drop for DomainUpdater<'_> {
    fn drop(&mut self) {
        // A failed update may also have changed the disks. This fails only if no connection was ever opened.
        let _ = self.invalidate_usage();
    }
}
