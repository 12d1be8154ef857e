//! A domain with all of its snapshots, as each operation loads it.

use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use uuid::Uuid;

use super::disks::{self, Disk};
use super::snapshot::Snapshot;
use super::{deletion, merge, modification_times, suspension};
use crate::libvirt::{DomainHandle, Host, OBJECT_NOT_FOUND, ObjectHandle, parallel};
use crate::resources::volume;
use crate::storage::backing_chain;
use crate::storage::snapshot_journal::Journal;
use crate::storage::snapshot_names::parse_undo_name;
use crate::storage::usage;
use crate::xml::Element;

pub struct SnapshotTree<'a> {
    pub host: &'a Host<'a>,
    pub domain: DomainHandle,
    pub persistent: Element,
    /// `None` if the guest is stopped.
    pub live: Option<Element>,
    /// From the oldest to the newest.
    pub snapshots: Vec<Snapshot>,
    pub current_name: Option<String>,
    pub journal: Journal,
}

impl<'a> SnapshotTree<'a> {
    /// Loads the domain `id` for reading only.
    pub fn find_by_id(host: &'a Host, id: &str) -> Result<Option<Self>> {
        let Some(domain) = DomainHandle::find_by_uuid_or_name(host, id)? else { return Ok(None) };
        let read_definitions = || {
            let read_live = || if domain.was_running_at_lookup() { domain.get_live_xml() } else { Ok(None) };
            host.join_if_high_latency(|| domain.get_persistent_xml(), read_live)
        };
        let read_snapshots = || {
            host.join_if_high_latency(
                || Snapshot::list_snapshots(&domain, |_| true),
                || domain.get_current_snapshot_name(),
            )
        };
        let ((persistent, live), (snapshots, current_name)) = parallel::join(host, read_definitions, read_snapshots)?;
        let Some(persistent) = persistent else { return Ok(None) };
        let journal = Journal::from_definition(&persistent)?;
        Ok(Some(Self { host, domain, persistent, live, snapshots, current_name, journal }))
    }

    /// Applies `modify` to the domain `id` under its lock. `None` if it does not exist.
    pub fn modify_domain<T>(
        host: &'a Host,
        id: &str,
        modify: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(domain) = DomainHandle::find_by_uuid_or_name(host, id)? else { return Ok(None) };
        let _lock = usage::lock_domain(host, domain.get_uuid()?)?;
        Self::modify_locked_domain(host, id, modify)
    }

    /// Like [`Self::modify_domain`], for a caller that holds the domain's lock.
    pub fn modify_locked_domain<T>(
        host: &'a Host,
        id: &str,
        modify: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(mut tree) = Self::find_by_id(host, id)? else { return Ok(None) };
        let result = tree.recover_interrupted_run().and_then(|()| modify(&mut tree));
        // A failure may have left the tree outdated.
        let reloaded = if result.is_err() { tree.reload_domain() } else { Ok(()) };
        let recorded = reloaded.and_then(|()| modification_times::record_layers(&mut tree));
        usage::invalidate_domain(host, tree.get_uuid()?)?;
        result.and_then(|value| recorded.map(|()| Some(value)))
    }

    fn recover_interrupted_run(&mut self) -> Result<()> {
        if volume::end_abandoned_backups(self.host, self.live.as_ref())? {
            self.reload_domain()?;
        }
        suspension::end_leftover_suspension(self)?;
        modification_times::forget_unmodified_layers(self)?;
        merge::settle_interrupted_merge(self)?;
        if self.list_incomplete_names()?.is_empty() { Ok(()) } else { deletion::delete_incomplete_snapshots(self) }
    }

    pub fn reload_domain(&mut self) -> Result<()> {
        *self = Self::find_by_id(self.host, &self.get_id()?)?.context(OBJECT_NOT_FOUND)?;
        Ok(())
    }

    pub fn require_writable_images(&self) -> Result<()> {
        self.live.as_ref().map_or(Ok(()), |_| self.domain.require_writable_images(self.host))
    }

    pub fn reject_managed_save(&self) -> Result<()> {
        ensure!(
            self.live.is_some() || !self.domain.has_managed_save()?,
            "the guest's memory is saved, and it would resume with other disks than it had. Start the guest first, \
             or discard the memory with `virsh managedsave-remove`"
        );
        Ok(())
    }

    pub fn get_uuid(&self) -> Result<Uuid> {
        self.domain.get_uuid()
    }

    pub fn get_id(&self) -> Result<String> {
        Ok(self.domain.get_uuid()?.to_string())
    }

    pub fn get_domain_name(&self) -> &str {
        self.persistent.get_value("name").unwrap_or_default()
    }

    pub fn find_snapshot(&self, name: &str) -> Option<&Snapshot> {
        self.snapshots.iter().find(|snapshot| snapshot.get_name() == name)
    }

    pub fn list_unreported_undo_names(&self, name: &str, stored_id: Option<&String>) -> Vec<String> {
        self.journal.list_unreported_undo_names(name, stored_id, self.snapshots.iter().map(Snapshot::get_name))
    }

    /// The names of the incomplete snapshots. That includes an external undo snapshot whose revert has ended before it
    /// switched the disks, since the guest still writes to its files.
    pub fn list_incomplete_names(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for snapshot in &self.snapshots {
            let name = snapshot.get_name();
            let is_external_undo = !snapshot.is_internal()
                && parse_undo_name(name).is_some()
                && !self.journal.snapshots.contains_key(name);
            let has_present_disks = || {
                let present_disks = self.list_disks()?;
                anyhow::Ok(snapshot.list_disks(self.host)?.iter().all(|disk| present_disks.contains(disk)))
            };
            if !snapshot.is_complete() || (is_external_undo && has_present_disks()?) {
                names.push(name.to_owned());
            }
        }
        Ok(names)
    }

    /// The writable disks of the persistent definition.
    pub fn list_disks(&self) -> Result<Vec<Disk>> {
        disks::list_writable_disks(self.host, &self.persistent)
    }

    /// Empty if the guest is stopped.
    pub fn list_live_disks(&self) -> Result<Vec<Disk>> {
        self.live.as_ref().map_or(Ok(Vec::new()), |live| disks::list_writable_disks(self.host, live))
    }

    /// The metadata of a new snapshot of the domain as it is now. `captured_disks` are the children of its `<disks>`.
    pub fn build_snapshot(
        &self,
        name: &str,
        description: Option<&str>,
        captured_disks: Vec<Element>,
    ) -> Result<Snapshot> {
        let timestamp = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
        let element = Element::new("domainsnapshot").with_value("name", name).with_value("state", "shutoff");
        let mut snapshot = Snapshot(element.with_value("creationTime", timestamp));
        snapshot.set_description(description);
        self.current_name.iter().for_each(|parent| snapshot.0.set_value("parent/name", parent));
        // libvirt lets an internal snapshot omit only a disk that `<domain>` excludes, and reverts to `<inactiveDomain>`.
        let mut definition = self.persistent.clone();
        for disk in definition.find_all_mut("devices/disk") {
            if captured_disks.iter().all(|entry| entry.get_attribute("name") != disk.get_value("target/@dev")) {
                disk.set_attribute("snapshot", "no");
            }
        }
        snapshot.0.append_child(build_disk_list(&definition, captured_disks));
        snapshot.0.append_child(definition);
        snapshot.set_persistent_definition(self.persistent.clone());
        Ok(snapshot)
    }

    /// Stores the metadata of a snapshot that exists, without changing which one is current.
    pub fn redefine_snapshot(&self, snapshot: &Snapshot) -> Result<()> {
        self.domain.define_snapshot(&snapshot.0, self.current_name.as_deref() == Some(snapshot.get_name()))
    }

    pub fn update_journal(&mut self, modify: impl FnOnce(&mut Journal)) -> Result<()> {
        let previous = self.journal.clone();
        modify(&mut self.journal);
        self.journal.add_to_definition(&mut self.persistent)?;
        if self.journal == previous { Ok(()) } else { self.journal.write_metadata(&self.domain) }
    }

    /// Stores `definition` and the modified journal atomically.
    pub fn define_domain(&mut self, mut definition: Element, modify: impl FnOnce(&mut Journal)) -> Result<()> {
        let mut journal = self.journal.clone();
        modify(&mut journal);
        journal.add_to_definition(&mut definition)?;
        backing_chain::grant_domain_access(self.host, &mut definition)?;
        DomainHandle::define_xml(self.host, &definition)?;
        self.reload_domain()
    }
}

/// The `<disks>` of a snapshot of `definition`, which excludes every disk but `captured_disks`.
pub fn build_disk_list(definition: &Element, captured_disks: Vec<Element>) -> Element {
    let mut list = Element::new("disks");
    for target in definition.find_all("devices/disk").into_iter().filter_map(|disk| disk.get_value("target/@dev")) {
        let captured = captured_disks.iter().find(|disk| disk.get_attribute("name") == Some(target)).cloned();
        list.append_child(captured.unwrap_or_else(|| build_disk_entry(target, "no")));
    }
    list
}

/// A child of a snapshot's `<disks>`. `kind` is `internal`, `external` or `no`.
pub fn build_disk_entry(target: &str, kind: &str) -> Element {
    Element::new("disk").with_value("@name", target).with_value("@snapshot", kind)
}
