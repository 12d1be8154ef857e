//! Validates the preconditions of a start, before the guest is stopped or changed.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::disks::writers::Phase;
use super::pending_changes::PendingChanges;
use super::{Domain, disks, interfaces};
use crate::libvirt::{Host, NetworkHandle, ObjectHandle, directory, parallel};
use crate::storage::lookup::ResolvedVolume;
use crate::storage::usage::DefinitionKind;
use crate::storage::{stale_data, usage};
use crate::xml::Element;

pub const MIGRATED_ERROR: &str = "the domain was shut off here because it has migrated to another host, where it may still \
    run with the same MAC addresses and disks. Set `host` to that hypervisor, on its Volumes and seeds too, or set \
    `running` to false. If it no longer runs there, start it here with `virsh start`";

/// Fails if `definition` would not start. `live`, the live definition if any, provides the complete backing chains.
pub fn validate_start(host: &Host, definition: &Element, live: Option<&Element>, phase: Phase) -> Result<()> {
    let paths = list_required_files(host, definition, live)?;
    let check_file = |path: &String| {
        let exists = directory::check_file_exists(host, path)?;
        ensure!(exists != Some(false), "`{path}` does not exist; restore it, or remove it from the program");
        let is_managed = host.get_managed_volume(path).is_some_and(|volume| !volume.is_created_in_this_run);
        let volume = if is_managed { ResolvedVolume::find_by_path(host, path)? } else { None };
        volume.map_or(Ok(()), |volume| volume.reject_foreign_volume(host))
    };
    let check_interface = |interface: &&Element| {
        if let Some(name) = interface.get_value("source/@network") {
            let is_active =
                NetworkHandle::find_by_name(host, name)?.map_or(Ok(false), |network| network.is_running())?;
            ensure!(is_active, "the network `{name}` is not active; set its `running`, or run `virsh net-start`");
        }
        interfaces::require_host_interface(host, interface)
    };
    let interfaces = definition.find_all("devices/interface");
    let checked = parallel::join(
        host,
        || parallel::map(host, &paths, check_file),
        || parallel::map(host, &interfaces, check_interface),
    );
    let outcome = if live.is_some() {
        "the guest would not start again, so it was left running"
    } else {
        "cannot start the guest"
    };
    let check_devices = |_| if phase == Phase::Apply { reject_stale_disks(host, definition) } else { Ok(()) };
    checked.and_then(check_devices).map_err(|error| error.context(outcome))
}

fn reject_stale_disks(host: &Host, definition: &Element) -> Result<()> {
    let references = usage::list_references(host, definition, &DefinitionKind::Persistent)?;
    references.iter().try_for_each(|disk| stale_data::reject_stale_disk(host, disk))
}

fn list_required_files(host: &Host, definition: &Element, live: Option<&Element>) -> Result<Vec<String>> {
    let is_optional = |disk: &&Element| disk.get_value("source/@startupPolicy") == Some("optional");
    let optional: Vec<_> = definition.find_all("devices/disk").into_iter().filter(is_optional).collect();
    let mut disks = usage::list_references(host, definition, &DefinitionKind::Persistent)?;
    disks.retain(|disk| {
        disk.target.is_some()
            && optional.iter().all(|candidate| candidate.get_value("target/@dev") != disk.target.as_deref())
    });
    let mut paths: BTreeSet<_> = disks.iter().map(|disk| disk.location.clone()).collect();

    let mut is_kept = false;
    for layer in live.map_or(Ok(Vec::new()), |live| usage::list_references(host, live, &DefinitionKind::Live))? {
        match layer.is_top_layer {
            true => is_kept = paths.contains(&layer.location),
            false => paths.extend(is_kept.then_some(layer.location)),
        }
    }
    let boot_files = ["os/kernel", "os/initrd"].map(|xpath| definition.get_value(xpath));
    let entries = definition.find_all("sysinfo/entry").into_iter().map(|entry| entry.get_attribute("file"));
    let shares = definition.find_all("devices/filesystem").into_iter().map(|share| share.get_value("source/@dir"));
    paths.extend(boot_files.into_iter().chain(entries).chain(shares).flatten().map(str::to_owned));
    Ok(paths.into_iter().collect())
}

/// The error for a shutdown that would detach a writable file that neither `persistent` nor the program has. A disk
/// with a pending removal is exempt. `get_pending_changes` is called only if a live-only disk exists.
pub fn find_live_only_disk(
    host: &Host,
    (persistent, live): (&Element, &Element),
    desired: &Domain,
    get_pending_changes: impl FnOnce() -> Result<PendingChanges>,
) -> Result<Option<String>> {
    let mut live_only = disks::list_writable_files(live);
    let known = usage::list_references(host, persistent, &DefinitionKind::Persistent)?;
    live_only.retain(|(path, _)| !known.iter().any(|disk| disk.is_top_layer && disk.location == *path));
    if live_only.is_empty() {
        return Ok(None);
    }
    let pending_changes = get_pending_changes()?;
    live_only.retain(|(path, _)| !pending_changes.is_detach_pending(path));
    let declared = desired.list_disks().iter().map(|disk| disk.resolve_location(host)).collect::<Result<Vec<_>>>()?;
    let Some((path, disk)) = live_only.iter().find(|(path, _)| !declared.contains(&Some(path.clone()))) else {
        return Ok(None);
    };
    let [target, format] = ["target/@dev", "driver/@type"].map(|xpath| disk.get_value(xpath).unwrap_or_default());
    Ok(Some(format!(
        "only the running guest has `{path}` as its disk `{target}`, by a change outside Pulumi, so after a shutdown it \
         would lack what it has written there. To keep the file, declare it in `disks` as `{}`, in place of any other \
         disk with that target. Otherwise detach it with `virsh detach-disk --live`",
        serde_json::json!({ "target": target, "file": path, "format": format })
    )))
}
