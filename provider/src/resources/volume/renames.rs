//! Protects the data of a Volume that was renamed without an alias, which the engine treats as a create and a delete.
//!
//! A run that adds a Volume writes its start time into the records of the host's other Volumes that it declares. So a
//! Volume that is newer than that time was added while the program lacked this one, and may be its rename.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;
use pulumi_provider::get_resource_name;

use super::declarations;
use crate::libvirt::{Host, VolumeHandle, get_or_try_init, parallel};
use crate::storage::lookup::ResolvedVolume;
use crate::storage::record::{Ownership, VolumeRecord, get_stack_and_project};

/// The creation metadata in the state of a Volume.
#[derive(Clone, Copy)]
pub struct Origin {
    pub is_clone: bool,
    /// The start time of the run that added it to the stack.
    pub managed_since: u64,
}

struct RunStart(u64);

impl Default for RunStart {
    fn default() -> Self {
        Self(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64)
    }
}

/// In milliseconds since the epoch.
pub fn get_run_start(host: &Host) -> u64 {
    host.get_run_cache::<RunStart>().0
}

/// The volumes of one host that this run declares.
#[derive(Default)]
struct DeclaredVolumes {
    has_new_volume: bool,
    seen_paths: HashSet<String>,
    unmarked_paths: Vec<String>,
}

/// Keyed by host URI.
#[derive(Default)]
struct DeclaredVolumesByHost(Mutex<HashMap<String, DeclaredVolumes>>);

/// `managed_since` of each Volume in the state, by URN.
#[derive(Default)]
struct StoredTimes(Mutex<HashMap<String, u64>>);

/// The engine deletes only after its last create, so a host's records are read once.
#[derive(Default)]
struct HostRecords(Mutex<Option<Records>>);

type Records = Arc<Vec<(String, VolumeRecord)>>;

/// `managed_since` for the volume that this request creates. A replacement is no new Volume, and so keeps its time.
pub fn get_managed_since(host: &Host) -> u64 {
    let stored = host.get_run_cache::<StoredTimes>().0.lock().get(host.context.urn()).copied();
    stored.unwrap_or_else(|| get_run_start(host))
}

/// Records that the program still declares the volume at `path`. It writes only after a create, and so never in a
/// preview.
pub fn add_declared_volume(host: &Host, path: &str, managed_since: u64) {
    host.get_run_cache::<StoredTimes>().0.lock().insert(host.context.urn().to_owned(), managed_since);
    mark_declared_volumes(host, path, false);
}

pub fn add_new_volume(host: &Host, path: &str) {
    mark_declared_volumes(host, path, true);
}

fn mark_declared_volumes(host: &Host, path: &str, is_new: bool) {
    declarations::publish_declaration(path);
    let unmarked_paths = {
        let by_host = host.get_run_cache::<DeclaredVolumesByHost>();
        let mut by_host = by_host.0.lock();
        let volumes = by_host.entry(host.uri.to_string()).or_default();
        volumes.has_new_volume |= is_new;
        if volumes.seen_paths.insert(path.to_owned()) && !is_new {
            volumes.unmarked_paths.push(path.to_owned());
        }
        if volumes.has_new_volume { std::mem::take(&mut volumes.unmarked_paths) } else { Vec::new() }
    };
    // A missing mark can only cause a delete to be rejected, so an error does not fail the current resource.
    let _ = parallel::map(host, &unmarked_paths, |path| Ok(mark_as_declared(host, path).is_ok()));
}

fn mark_as_declared(host: &Host, path: &str) -> Result<()> {
    let Some(managed) = host.get_managed_volume(path) else { return Ok(()) };
    if managed.identity.is_none()
        && let Some(volume) = ResolvedVolume::find_by_path(host, path)?.filter(|volume| volume.record.is_none())
    {
        volume.record_first_use(host, &volume.get_verified_format(host)?)?;
    }
    let is_own =
        |record: &VolumeRecord| record.get_ownership(&managed.urn, managed.identity.as_deref()) == Ownership::Owned;
    VolumeRecord::update_record(host, path, |record| {
        record.filter(is_own).map(|record| VolumeRecord { declared_at: get_run_start(host), successor: None, ..record })
    })
}

/// Keeps a clone that has left the program, such as the oldest backup, until the run has created its successor.
pub fn reject_delete_after_failed_create(host: &Host) -> Result<()> {
    match host.find_pending_create().filter(|_| !host.is_resource_declared(host.context.urn())) {
        Some(urn) => bail!(
            "it is a clone, and was not deleted, since this run has not created `{}`, which may be the next backup. Fix \
             that first, or remove that resource from the program",
            get_resource_name(&urn)
        ),
        None => Ok(()),
    }
}

/// Fails if the stack has, or may still create, a volume that could be `volume` under a new resource name.
pub fn ensure_not_renamed(host: &Host, volume: &ResolvedVolume, origin: Origin, delete_command: &str) -> Result<()> {
    if host.is_resource_declared(host.context.urn()) {
        return Ok(());
    }
    let aliases = format!("the option `aliases: [{{name: \"{}\"}}]`", host.context.get_resource_name());
    let deletion_advice = format!("To delete it intentionally, run `{delete_command}` and run again");
    if let Some(urn) = host.find_pending_create() {
        bail!(
            "it contains data and was not deleted, since this run has not created `{}`, and so may be a failed rename. If \
             the Volume was renamed, give it {aliases}. {deletion_advice}",
            get_resource_name(&urn)
        );
    }
    let records = match get_or_try_init(&host.get_cache::<HostRecords>()?.0, || {
        VolumeRecord::list_records(host).map(Arc::new)
    }) {
        Err(error) if host.was_connection_lost() => return Err(error),
        Err(error) if host.has_declared_resources() => bail!(
            "it contains data and was not deleted, since only the volumes' records distinguish a rename from a removal: {error:#}\n\
             Enable libvirt's secret driver. If the Volume was renamed, undo that, and rename it with {aliases}. \
             {deletion_advice}"
        ),
        records => records.unwrap_or_default(),
    };
    for (path, record) in records.iter().filter(|(_, record)| record.owner != host.context.urn()) {
        let is_undo = record.successor.as_deref() == Some(host.context.urn()) && is_declared(host, path);
        if !(is_undo || may_be_successor(host, volume, origin, path, record))
            || VolumeHandle::find_by_path(host, path)?.is_none()
        {
            continue;
        }
        let name = get_resource_name(&record.owner);
        ensure!(
            !is_undo,
            "it was not deleted, since a guest may have written to it while it replaced the Volume `{name}`. To keep that data, \
             declare this Volume again beside `{name}`. {deletion_advice}"
        );
        // Stores the successor, since a later run may be unable to infer it.
        VolumeRecord::update_record(host, volume.get_path(), |own_record| {
            own_record
                .or_else(|| volume.build_probed_record(host))
                .map(|own_record| VolumeRecord { successor: Some(record.owner.clone()), ..own_record })
        })?;
        bail!(
            "it contains data and was not deleted: the Volume `{name}` was added by a run that did not declare this one to the provider, as in a rename of the resource. To restore this data, undo the rename and run `pulumi up`. Then \
             rename it with {aliases}. {deletion_advice}"
        );
    }
    Ok(())
}

fn may_be_successor(host: &Host, volume: &ResolvedVolume, origin: Origin, path: &str, record: &VolumeRecord) -> bool {
    let own_record = volume.record.as_ref();
    // These two conditions do not depend on the clients' clocks.
    let is_known_successor = own_record.is_some_and(|own_record| own_record.successor.as_ref() == Some(&record.owner))
        || record.managed_since == get_run_start(host);
    let is_newer =
        record.managed_since > origin.managed_since.max(own_record.map_or(0, |own_record| own_record.declared_at));
    get_stack_and_project(&record.owner) == get_stack_and_project(host.context.urn())
        && (is_known_successor || (is_newer && is_declared(host, path)))
}

/// False in a destroy.
fn is_declared(host: &Host, path: &str) -> bool {
    host.is_volume_declared(path) || declarations::is_declared_in_other_process(path)
}
