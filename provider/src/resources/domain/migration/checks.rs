//! Refuses a move that would fail or lose something, before anything is modified.

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;

use super::compatibility::{OFFLINE_ADVICE, has_tls_certificates, require_compatible_cpu, require_machine_type};
use super::relocation::{DiskRelocation, Method, NewSource, Relocation};
use crate::framework::driver::moves::is_planned_object;
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::migration::location::RunState;
use crate::libvirt::{DomainHandle, ObjectHandle};
use crate::resources::domain::disks::writers::Phase;
use crate::resources::domain::pending_changes::PendingChanges;
use crate::resources::domain::{Domain, disks, firmware, start_checks};
use crate::resources::network::Network;
use crate::storage::access;
use crate::storage::lookup::ResolvedVolume;
use crate::storage::moves::content;
use crate::storage::moves::sharing::is_shared_location;
use crate::storage::usage::{DELETE_SNAPSHOTS_ADVICE, UsageGraph, list_backing_files, normalize_path};
use crate::xml::Element;

pub fn check_relocation(relocation: &Relocation, update: &ResourceUpdate<Domain>) -> Result<()> {
    let domain = &relocation.domain;
    let copies_disks = relocation.disks.iter().any(|disk| disk.copied_bytes.is_some());
    if relocation.method == Method::OnHost && !copies_disks {
        return Ok(());
    }
    ensure!(
        domain.is_active() || !domain.handle.has_managed_save()?,
        "the guest's saved memory cannot move. Start the guest first, or discard it with `virsh managedsave-remove`"
    );
    relocation.disks.iter().try_for_each(|disk| check_live_disk(relocation, disk))?;
    if relocation.method == Method::OnHost {
        return Ok(());
    }
    ensure!(domain.state != RunState::ShutOffByMigration, start_checks::MIGRATED_ERROR);
    check_portability(relocation)?;
    // The leftover QEMU of an interrupted run hides shared files. The check is repeated after its removal.
    for disk in relocation.disks.iter().filter(|disk| disk.copied_bytes.is_none() && relocation.stale_copy.is_none()) {
        check_uncopied_disk(relocation, disk, |old, new| Ok(content::compare_metadata(old, new)? != Some(false)))?;
    }
    check_destination(relocation, update)?;
    if relocation.method == Method::Live { check_live_migration(relocation, update) } else { Ok(()) }
}

/// The running guest must have the disk that the persistent definition has.
fn check_live_disk(relocation: &Relocation, disk: &DiskRelocation) -> Result<()> {
    let Some(live) = &relocation.live else { return Ok(()) };
    let is_same_source = |live_disk: &Element| {
        live_disk.has_path("source/@volume")
            || disks::get_disk_location(live_disk).map(|path| normalize_path(&path)).as_ref() == Some(&disk.location)
    };
    ensure!(
        live.find_disk(&disk.target).is_some_and(is_same_source),
        "the running guest's disk `{}` differs from its persistent definition; restart the guest first",
        disk.target
    );
    Ok(())
}

/// Refuses what no migration carries.
fn check_portability(relocation: &Relocation) -> Result<()> {
    let (host, handle) = (relocation.get_source_host(), &relocation.domain.handle);
    ensure!(
        handle.list_snapshots(|_| true)?.is_empty(),
        "its snapshots cannot follow it; {DELETE_SNAPSHOTS_ADVICE}, or undo the change"
    );
    ensure!(
        !handle.has_checkpoints(host)?,
        "its backup checkpoints cannot follow it; delete them with `virsh checkpoint-delete`, or undo the change"
    );
    for definition in relocation.live.iter().chain([&relocation.persistent]) {
        let host_devices = [
            "devices/hostdev",
            "devices/interface[@type=hostdev]",
            "devices/memory[@model=nvdimm]",
            "devices/tpm/backend[@type=passthrough]",
        ];
        ensure!(
            !host_devices.iter().any(|xpath| definition.has_path(xpath)),
            "it has a device of its present host; remove `hostDevices` or that device in a run before the migration"
        );
    }
    if let Some(live) = &relocation.live {
        let has_target = |disk: &&Element| {
            relocation.persistent.find_disk(disk.get_value("target/@dev").unwrap_or_default()).is_some()
        };
        let live_disks = live.find_all("devices/disk");
        ensure!(
            live_disks.iter().all(has_target) && PendingChanges::from_domain(handle)?.live.is_none(),
            "the running guest's devices differ from its persistent definition; restart the guest first"
        );
    }
    let has_tpm = relocation.persistent.has_path("devices/tpm");
    ensure!(
        !has_tpm || !relocation.persistent.has_path("devices/filesystem"),
        "its TPM needs a live migration, which `filesystems` prevent; remove those in a run before the migration"
    );
    ensure!(
        relocation.method == Method::Live || !has_tpm,
        "only a live migration carries the TPM's state. Start the guest, and leave `migration.live` unset"
    );
    Ok(())
}

/// Fails unless the disk's new source is the same storage, or is read-only and equal according to `is_same`.
pub fn check_uncopied_disk(
    relocation: &Relocation,
    disk: &DiskRelocation,
    is_same: impl Fn(content::HostVolume, content::HostVolume) -> Result<bool>,
) -> Result<()> {
    let (host, destination) = (relocation.get_source_host(), relocation.destination);
    // A seed is generated anew on the destination.
    let is_seed = disks::is_seed_drive(&disk.disk);
    let Some(new_location) = disk.get_new_location().filter(|_| !is_seed) else { return Ok(()) };
    let (target, location) = (&disk.target, &disk.location);
    if access::is_writable(&disk.disk) {
        ensure!(
            is_shared_location((host, location), (destination, &new_location))?,
            "the disk `{target}` is `{location}`, which is neither storage that {} shares nor a Volume that moves there. \
             Give its Volume the same `host`; if it has none, import the file as one, and attach it by `volumeId`. \
             To detach it, do that in a separate run",
            destination.uri
        );
        // Each host resolves the backing files of a shared overlay by itself.
        if disk.disk.get_value("driver/@type") == Some("qcow2") && location.starts_with('/') {
            let (chain, new_chain) =
                (list_backing_files(host, location)?, list_backing_files(destination, &new_location)?);
            for (old, new) in chain.iter().flatten().zip(new_chain.iter().flatten()) {
                let volumes = ResolvedVolume::find_by_path(host, &old.path)?
                    .zip(ResolvedVolume::find_by_path(destination, &new.path)?);
                let is_equal = match &volumes {
                    Some((old, new)) => is_same((host, old), (destination, new))?,
                    None => is_shared_location((host, &old.path), (destination, &new.path))?,
                };
                ensure!(
                    is_equal,
                    "the backing file `{}` of the disk `{target}` is missing or differs on {}; put the same file there",
                    new.path,
                    destination.uri
                );
            }
        }
    } else if let (NewSource::Volume(new), Some(old)) =
        (&disk.new_source, ResolvedVolume::find_by_path(host, location)?)
    {
        ensure!(
            relocation.method != Method::Live || is_same((host, &old), (destination, new))?,
            "the read-only disk `{target}` has other content on {}; change the disk in a separate run",
            destination.uri
        );
    }
    Ok(())
}

fn check_destination(relocation: &Relocation, update: &ResourceUpdate<Domain>) -> Result<()> {
    let (host, persistent) = (relocation.destination, &relocation.persistent);
    let name = persistent.get_value("name").unwrap_or_default();
    let other = DomainHandle::find_by_name(host, name)?.filter(|other| !other.has_uuid_or_name(&update.id));
    ensure!(
        other.is_none(),
        "{} has another domain named `{name}`; change `name` in a run before the migration",
        host.uri
    );

    relocation.live.iter().chain([persistent]).try_for_each(|definition| require_machine_type(host, definition))?;
    // The leftover QEMU of an interrupted run already occupies the guest's memory.
    if relocation.domain.is_active() && relocation.stale_copy.is_none() {
        let (required_bytes, available_bytes) = (relocation.get_memory_bytes(), host.get_available_memory()?);
        // Huge pages are reserved, and count as used.
        ensure!(
            required_bytes <= available_bytes || persistent.has_path("memoryBacking/hugepages"),
            "the guest has {} of memory, and {} has {} available; free up memory there, or choose another `host`",
            ByteSize(required_bytes),
            host.uri,
            ByteSize(available_bytes)
        );
    }
    if let Some(path) = firmware::get_nvram_path(relocation.live.as_ref().unwrap_or(persistent)) {
        let graph = UsageGraph::load_without_files(host)?;
        let users = graph.find_location_users(host, &normalize_path(path))?;
        if let Some(guests) = users.describe_guests(|other, _| other.uuid.to_string() != update.id) {
            bail!(
                "its NVRAM `{path}` would overwrite that of {guests} on {}; delete or move that guest first",
                host.uri
            );
        }
    }
    let mut definition = relocation.relocate_definition(persistent, &update.current)?;
    let is_planned = |interface: &Element| {
        interface.get_value("source/@network").is_some_and(|name| is_planned_object::<Network>(host, name))
    };
    definition.get_or_insert("devices").remove_children(is_planned);
    start_checks::validate_start(host, &definition, None, Phase::Preview)
        .map_err(|error| anyhow::anyhow!("on {}, {}", host.uri, error.root_cause()))
}

fn check_live_migration(relocation: &Relocation, update: &ResourceUpdate<Domain>) -> Result<()> {
    let (source, destination) = (relocation.get_source_host(), relocation.destination);
    let definition = relocation.domain.handle.get_migratable_xml()?;
    ensure!(
        !definition.has_path("devices/filesystem"),
        "a guest with `filesystems` cannot migrate live; {OFFLINE_ADVICE}"
    );
    require_compatible_cpu(source, destination, &definition)?;
    // An explicit `tls` skips this, since `qemu.conf` can name another directory.
    if update.desired.migration.as_ref().is_none_or(|settings| settings.transport.is_none()) {
        for host in [source, destination] {
            ensure!(
                has_tls_certificates(host)?,
                "a live migration is encrypted by default, and {} has no QEMU certificates in `/etc/pki/qemu`. Install \
                 them on both hosts, or set `migration.transport` to `tls` if they are elsewhere. Otherwise set it to \
                 `tcp` for a trusted network, or {OFFLINE_ADVICE}",
                host.uri
            );
        }
    }
    Ok(())
}
