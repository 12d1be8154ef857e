//! Deletes a resource's own volume, unless something depends on it.

use anyhow::{Result, anyhow, bail, ensure};

use super::ownership::{StoredVolume, describe_other_owner};
use super::{moves, renames};
use crate::libvirt::{Host, ManagedVolume, ObjectHandle, PoolHandle, parallel};
use crate::storage::lookup::ResolvedVolume;
use crate::storage::record::{Ownership, VolumeRecord};
use crate::storage::usage::{DefinitionKind, DomainFilter, FileInfo, UsageGraph};
use crate::storage::{incomplete_marker, keyring, pool_constraints, usage};

/// The maximum allocation of an empty qcow2 file.
const EMPTY_QCOW2_BYTES: u64 = 256 << 10;

impl StoredVolume<'_> {
    /// If `may_be_incomplete`, the volume's incomplete marker is deleted too.
    pub fn delete_volume(&self, host: &Host, may_be_incomplete: bool) -> Result<()> {
        let _lock = usage::lock_volumes(host, [(self.path, true)])?;
        // A failure to load the graph does not matter if the volume no longer exists.
        let find_volume = || ResolvedVolume::find_by_id(host, self.id, self.pool_id)?.require_available();
        let (volume, graph) = parallel::join(host, find_volume, || Ok(UsageGraph::load_graph(host, &[])))?;
        let record = match &volume {
            Some(volume) => volume.record.clone(),
            None => VolumeRecord::read_record(host, self.path)?,
        };
        let ownership = self.get_ownership(host, record.as_ref());
        let is_unmoved = record
            .as_ref()
            .map_or(volume.is_some(), |record| ownership == Ownership::Owned && record.moved_to.is_none());
        if !is_unmoved {
            self.delete_old_copy(host)?;
        }
        if ownership == Ownership::Foreign {
            // After a reverted move, that is this resource's new volume.
            let is_reverted =
                |volume: &&ResolvedVolume| volume.get_move_origin().is_some() && host.is_volume_declared(self.path);
            volume
                .iter()
                .filter(|volume| !is_reverted(volume))
                .for_each(|volume| host.context.log_warning(&describe_other_owner(volume)));
            return Ok(());
        }
        // A resource that this run has replaced under an alias had this volume under its new URN.
        let is_current =
            |managed: &ManagedVolume| managed.is_created_in_this_run || !host.is_resource_created(&managed.urn);
        let other_manager = host
            .get_managed_volume(self.path)
            .filter(is_current)
            .map(|managed| managed.urn)
            .filter(|urn| urn != host.context.urn());
        if let Some(urn) = other_manager.filter(|_| host.is_volume_declared(self.path)) {
            host.context.log_warning(&format!("`{}` was not deleted, since `{urn}` has imported it", self.path));
            return Ok(());
        }
        let keeps_file =
            volume.as_ref().map_or(Ok(false), |volume| moves::deletion::prepare_for_delete(host, volume))?;
        if let Some(volume) = volume.as_ref().filter(|_| !keeps_file) {
            let graph =
                if volume.get_detached_layer().is_some() { UsageGraph::load_for_volume(host, volume) } else { graph };
            self.check_deletion(host, volume, &graph?)?;
            volume.handle.delete_volume(host)?;
        }
        let path = volume.as_ref().map_or(self.path, ResolvedVolume::get_path);
        let has_own_record = record.is_some() && ownership == Ownership::Owned;
        let delete_record = || if has_own_record { VolumeRecord::delete_record(host, path) } else { Ok(()) };
        // libvirt's probe of the header can be outdated, so it does not show whether there is a keyring entry.
        host.join_if_high_latency(delete_record, || keyring::set_volume_secret(host, path, None))?;
        usage::remove_file(host, path)?;
        let pool = if may_be_incomplete { PoolHandle::find_by_uuid_or_name(host, self.pool_id)? } else { None };
        pool.map_or(Ok(()), |pool| incomplete_marker::delete_marker(host, &pool, self.name))
    }

    fn check_deletion(&self, host: &Host, volume: &ResolvedVolume, graph: &UsageGraph) -> Result<()> {
        pool_constraints::require_deletable_volumes(host, &volume.pool)?;
        if self.identity.is_some() && volume.record.is_none() {
            // A record that cannot be read now may be another stack's.
            VolumeRecord::find_secret(host, volume.get_path())?;
        }
        self.require_uncontested_ownership(host, volume)?;
        let delete_command = host.format_virsh_command(&["vol-delete", volume.get_key()]);
        ensure!(
            !volume.is_replaced,
            "`{}` was replaced outside Pulumi by another file, so it was not deleted. Delete it with \
             `{delete_command}` and run again, or keep it with `pulumi state delete {}`",
            volume.get_path(),
            shell_words::quote(host.context.urn())
        );

        let users = graph.find_volume_users(host, volume)?;
        usage::reject_delete_if_in_use(users.describe_guests(|_, reference| match reference.kind {
            DefinitionKind::Live => true,
            DefinitionKind::Persistent => self.blocking_guests == DomainFilter::Defined,
            DefinitionKind::Snapshot(_) => false,
        }))?;
        usage::reject_delete_if_in_use(users.describe_overlays()).map_err(|error| {
            anyhow!("{error}. For a new image, undo the change and declare a second Volume beside this one")
        })?;
        // This precedes the snapshot check, whose error would advise deleting the snapshots.
        if let Some(origin) = self.origin.filter(|_| self.is_stateful && !self.is_reproducible(volume)) {
            renames::ensure_not_renamed(host, volume, origin, &delete_command)?;
        }
        usage::reject_delete_if_in_use(users.describe_snapshots())?;
        graph.require_complete_scan(&format!(", or delete the volume yourself with `{delete_command}`"))?;
        if volume.is_file() {
            usage::reject_delete_if_in_use(usage::find_users_on_other_hosts(host, graph, volume)?)?;
            self.check_image_lock(host, volume, &delete_command)?;
        } else if let Some(guest) = graph.describe_alias_users(host, volume)? {
            bail!(
                "it is in use by {guest}, judging by that device's name and size, so it was not deleted. Detach it \
                 there. If that is another device, delete the volume with `{delete_command}` and run again"
            );
        }
        Ok(())
    }

    /// Whether recreating `volume` yields the same content. The source of a clone may have changed.
    fn is_reproducible(&self, volume: &ResolvedVolume) -> bool {
        let is_clone = self.origin.is_some_and(|origin| origin.is_clone);
        !is_clone && self.initial_mtime.is_some() && self.initial_mtime == volume.get_mtime()
    }

    fn check_image_lock(&self, host: &Host, volume: &ResolvedVolume, delete_command: &str) -> Result<()> {
        let empty_bytes = if volume.get_probed_format() == "qcow2" { EMPTY_QCOW2_BYTES } else { 0 };
        let has_data = FileInfo::from_definition(&volume.definition).allocated_bytes > empty_bytes;
        let may_be_local = volume.pool.get_cached_xml(host)?.get_attribute("type") == Some("dir");
        // The probe starts QEMU, so it is skipped for a file without data that no other host is likely to mount.
        if self.origin.is_none() || (may_be_local && !has_data) {
            return Ok(());
        }
        // Making QEMU's user the temporary owner of root's file revokes no guest's access. Any other owner may be the
        // QEMU user of another host.
        let is_root = |field| volume.definition.get_value(&format!("target/permissions/{field}")) == Some("0");
        let may_change_owner = (is_root("owner") && is_root("group")) || (may_be_local && self.has_declared_owner);
        match usage::is_locked_by_qemu(host, volume.get_path(), may_change_owner) {
            Ok(is_locked) => {
                usage::reject_delete_if_in_use(is_locked.then(|| "a QEMU process of this or another host".to_owned()))
            }
            Err(error) if host.was_connection_lost() => Err(error),
            // An image in a directory that QEMU cannot access is a misconfiguration, which must not block a destroy.
            Err(_) if may_be_local && self.is_reproducible(volume) => Ok(()),
            Err(error) => bail!(
                "it was not deleted, since this host cannot tell whether a guest of another one has it open: {error:#}\n\
                 Give QEMU's user access to the file and its directory and run again, or delete the volume yourself with \
                 `{delete_command}`"
            ),
        }
    }
}
