//! Lists on a host what a clone in progress may leave there: a guest's block copy, staging files and a partial volume.
//!
//! A block copy runs until it is ended, also after the plugin is killed. The next clone of the same stack removes all
//! of that, under whatever name. Pulumi runs a stack once at a time, whereas another stack's clone may be in progress.

use anyhow::{Result, bail};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::libvirt::{Host, ObjectHandle, PoolHandle, SecretHandle, VolumeHandle};
use crate::resources::volume::{declarations, staging};
use crate::storage::record::{VolumeRecord, get_stack_and_project};
use crate::storage::{access, incomplete_marker, metadata_secret, usage};
use crate::xml::Element;

/// Appended to an entry's random id, it forms the usage name of its metadata secret.
const USAGE_SUFFIX: &str = "/pulumi-clone";

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Journal {
    /// The URN of the clone.
    owner: String,
    /// The id of the plugin process.
    run: String,
    /// The pool's UUID and the name of the new volume, if that is on this host.
    volume: Option<(String, String)>,
    /// The names for a block copy, for a transfer to another host, and for one from there.
    staging_files: [String; 3],
}

struct RunId(String);

impl Default for RunId {
    fn default() -> Self {
        let id = Uuid::new_v4().to_string();
        // Each provider resource of a stack has its own process.
        declarations::publish_declaration(&id);
        Self(id)
    }
}

/// Held during a cleanup, so that no clone of this run finds a block copy that is about to be ended.
#[derive(Default)]
struct CleanupLock(Mutex<()>);

/// Removes what the interrupted clones of this stack have left on `host`. Call it without any volume's lock.
pub fn remove_abandoned_copies(host: &Host) -> Result<()> {
    let (lock, run) = (host.get_cache::<CleanupLock>()?, host.get_run_cache::<RunId>());
    let _guard = lock.0.lock();
    let secrets = SecretHandle::list_by_usage_name(host, |name| name.ends_with(USAGE_SUFFIX));
    for secret in SecretHandle::ignore_if_unavailable(host, secrets)?.into_iter().flatten() {
        let description = secret.definition.get_value("description").unwrap_or_default();
        let Ok(journal) = serde_json::from_str::<Journal>(description) else { continue };
        if get_stack_and_project(&journal.owner) != get_stack_and_project(host.context.urn())
            || journal.run == run.0
            || declarations::is_declared_in_other_process(&journal.run)
        {
            continue;
        }
        match journal.remove_leftovers(host, true).and_then(|()| secret.undefine_secret()) {
            Err(error) if !host.was_connection_lost() => {
                host.context.log_warning(&format!("cannot remove what an interrupted clone has left: {error:#}"));
            }
            result => result?,
        }
    }
    Ok(())
}

/// Calls [`remove_abandoned_copies`] if the `live` definition has a block copy, which would block other jobs. Returns
/// whether it has, and so may have changed.
pub fn end_abandoned_backups(host: &Host, live: Option<&Element>) -> Result<bool> {
    let has_block_copy = live.is_some_and(|live| live.has_path("devices/disk/mirror[@job=copy]"));
    if has_block_copy { remove_abandoned_copies(host).map(|()| true) } else { Ok(false) }
}

impl Journal {
    /// Calls `copy` while `host` has a journal for it. `volume` is the pool and the name of the volume that it creates.
    pub fn run_copy(
        host: &Host,
        volume: Option<(&PoolHandle, &str)>,
        copy: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        remove_abandoned_copies(host)?;
        let mut staging_files = [(); 3].map(|()| staging::format_name(&Uuid::new_v4().to_string()));
        if let Some((pool, name)) = volume {
            staging_files[2] = staging::derive_name(pool, name)?;
        }
        let journal = Self {
            owner: host.context.urn().to_owned(),
            run: host.get_run_cache::<RunId>().0.clone(),
            volume: volume
                .map(|(pool, name)| pool.get_uuid().map(|id| (id.to_string(), name.to_owned())))
                .transpose()?,
            staging_files,
        };
        let usage_name = format!("/{}{USAGE_SUFFIX}", Uuid::new_v4());
        let definition = metadata_secret::build_volume_metadata(&usage_name, &serde_json::to_string(&journal)?);
        SecretHandle::ignore_if_unavailable(host, SecretHandle::define_secret(host, definition))?;
        let result = copy(&journal);
        // `copy` cleans up unless it has lost its connection. If a new one fails too, the journal stays for the next run.
        if !host.was_connection_lost() || journal.remove_leftovers(host, false).is_ok() {
            let _ = metadata_secret::delete_secret(host, SecretHandle::derive_uuid(&usage_name));
        }
        result
    }

    pub fn get_mirror_file_name(&self) -> &str {
        &self.staging_files[0]
    }

    pub fn get_transfer_file_name(&self) -> &str {
        &self.staging_files[1]
    }

    fn remove_leftovers(&self, host: &Host, is_abandoned: bool) -> Result<()> {
        for name in &self.staging_files {
            staging::delete_leftover(host, name, |file| release_volume(host, file))?;
        }
        let Some((pool_id, name)) = &self.volume else { return Ok(()) };
        let Some(pool) = PoolHandle::find_by_uuid_or_name(host, pool_id)? else { return Ok(()) };
        let _lock = is_abandoned.then(|| usage::lock_volumes(host, [(name.as_str(), true)])).transpose()?;
        // Without its marker, the volume is complete or was never created.
        let Some(marker) = incomplete_marker::find_marker(host, &pool, name)? else { return Ok(()) };
        if let Some(volume) = pool.find_volume(name)? {
            let path = volume.get_path()?;
            let record = VolumeRecord::read_record(host, &path)?;
            let is_recreated = host.get_managed_volume(&path).is_some_and(|managed| managed.is_created_in_this_run);
            if record.is_some_and(|record| record.owner != self.owner) || (is_abandoned && is_recreated) {
                return Ok(());
            }
            release_volume(host, &volume)?;
            volume.delete_volume(host)?;
            VolumeRecord::delete_record(host, &path)?;
            usage::remove_file(host, &path)?;
        }
        marker.undefine_secret()
    }
}

/// Ends a guest's block copy to `volume`. Fails if a guest has it as a disk, as after a manual pivot.
fn release_volume(host: &Host, volume: &VolumeHandle) -> Result<()> {
    let disk = access::build_volume_disk(volume, "raw")?;
    let location = disk.find_all("source").pop().and_then(access::get_source_location);
    let is_volume = |source: &_| access::get_source_location(source) == location;
    let mut users = Vec::new();
    for guest in usage::find_guests(host, usage::DomainFilter::Defined, |definition| {
        definition.find_descendants("source").any(is_volume)
    })? {
        if guest.handle.is_copy_domain() {
            continue;
        }
        guest.handle.cancel_copy_to(&disk)?;
        usage::invalidate_domain(host, guest.handle.get_uuid()?)?;
        let definitions = [guest.handle.get_live_xml()?, guest.handle.get_persistent_xml()?];
        if definitions.iter().flatten().any(|definition| definition.find_descendants("source").any(is_volume)) {
            users.push(guest);
        }
    }
    match usage::format_guest_names(&users) {
        Some(guests) => bail!("`{}` is in use by {guests}", volume.get_path()?),
        None => Ok(()),
    }
}
