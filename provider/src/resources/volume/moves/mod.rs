//! Moves a Volume to another host, pool, name or format. `storage::moves` describes the records.

pub mod copy;
mod creation;
pub mod deletion;
mod endpoints;
pub mod imports;
mod old_copy;
pub mod placeholder;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use endpoints::{Destination, MoveSource, require_declared_base};
use property_schema::{Change, ChangeImpact, ValidationErrors};
use pulumi_provider::{DiffKind, Value};

use super::Volume;
use crate::framework::driver::moves::find_predecessor;
use crate::framework::resource::{Resource, ResourceUpdate};
use crate::image::DiskFormat;
use crate::libvirt::migration::can_keep_holes;
use crate::libvirt::migration::location::DomainCopy;
use crate::libvirt::versions::QEMU_ALLOCATES_ZEROS;
use crate::libvirt::{Host, ObjectHandle, PoolHandle, directory};
use crate::storage::lookup::ResolvedVolume;
use crate::storage::moves::content::HostVolume;
use crate::storage::moves::planned::{PlannedMove, add_planned_move, list_planned_moves};
use crate::storage::moves::{MoveOrigin, content};
use crate::storage::record::VolumeRecord;
use crate::storage::usage::FileInfo;
use crate::storage::{pool_constraints, volume_ids};
use crate::types::HostUri;
use crate::xml::Element;

const LOCATION_INPUTS: [&str; 4] = [Volume::KEYS.host, Volume::KEYS.pool, Volume::KEYS.name, Volume::KEYS.format];

/// Whether `update` replaces the volume only to relocate its content.
fn is_move(host: &Host, update: &ResourceUpdate<Volume>) -> Result<bool> {
    let changes: Vec<_> = update.diff.iter_changes_with_impact(ChangeImpact::Replace).collect();
    let (changes_host, current) = (update.host_change.is_some(), &update.current);
    let has_base_moved =
        has_reference_moved(host, update, Volume::KEYS.base_volume_id, current.base_volume_id.as_deref())?;
    let has_original_moved = has_original_moved(host, update)?;
    let changes_location = changes.iter().any(|change| LOCATION_INPUTS.contains(&change.path.get_root_key()));
    let follows_location = |change: &&Change| match change.path.get_root_key() {
        // The new base is compared with the old one. Without one, the copy includes the old base's data.
        key if key == Volume::KEYS.base_volume_id => {
            let is_flattened = change.kind == DiffKind::Delete && (changes_host || !update.desired.disposable);
            is_flattened || (change.kind == DiffKind::Update && (changes_host || has_base_moved))
        }
        key if key == Volume::KEYS.clone_from => has_original_moved,
        // A Secret gets another id on another host.
        key if key == Volume::KEYS.encryption => changes_host && change.kind == DiffKind::Update,
        key if key == Volume::KEYS.host => changes_host,
        key => LOCATION_INPUTS.contains(&key),
    };
    let is_relocated = changes_location || (has_base_moved && !update.has_explicit_name);
    Ok(is_relocated && changes.iter().all(follows_location) && !update.current.is_incomplete)
}

/// Whether `cloneFrom` gets another value, and the volume that it has named is moving.
pub fn has_original_moved(host: &Host, update: &ResourceUpdate<Volume>) -> Result<bool> {
    let key = Volume::KEYS.clone_from;
    let is_updated =
        update.diff.changes.iter().any(|change| change.path.get_root_key() == key && change.kind == DiffKind::Update);
    let Some(reference) = update.current.clone_from.as_ref().filter(|_| is_updated && !update.current.is_incomplete)
    else {
        return Ok(false);
    };
    // The original's host may be gone for good.
    let Ok((other_host, id)) = super::clone_source::split_reference(host, reference) else { return Ok(false) };
    has_reference_moved(other_host.as_ref().unwrap_or(host), update, key, Some(id))
}

/// Whether the input `key` changes, and the volume `old_id` that it has named is moving.
fn has_reference_moved(host: &Host, update: &ResourceUpdate<Volume>, key: &str, old_id: Option<&str>) -> Result<bool> {
    let Some(old_id) = old_id.filter(|_| update.diff.has_change_at(key)) else { return Ok(false) };
    let Some(old_volume) = volume_ids::find_matching_volumes(host, old_id)?.pop() else { return Ok(false) };
    let is_planned = |planned: &PlannedMove| planned.origin == host.uri && planned.origin_path == old_volume.get_path();
    Ok(old_volume.find_successor(host)?.is_some() || !list_planned_moves(host, is_planned).is_empty())
}

pub fn validate_move(host: &Host, update: &ResourceUpdate<Volume>, errors: &mut ValidationErrors) -> Result<bool> {
    let keeps_path = update.has_explicit_name
        && ![Volume::KEYS.host, Volume::KEYS.pool, Volume::KEYS.name]
            .into_iter()
            .any(|input| update.diff.has_change_at(input));
    let volume = ResolvedVolume::find_by_id(host, &update.id, &update.current.pool_id)?.require_available()?;
    if !is_move(host, update)? || ((keeps_path || volume.is_none()) && update.desired.disposable) {
        return Ok(false);
    }
    let input = update.diff.iter_changes_with_impact(ChangeImpact::Replace).map(|change| change.path.clone()).next();
    let result = match keeps_path {
        true => Err(anyhow::anyhow!("converting the volume writes a new file beside it; change or remove `name` too")),
        false => check_move(host, update),
    };
    match result {
        Err(error) if host.was_connection_lost() => return Err(error),
        Err(error) => errors.add_error(input.unwrap_or_default(), format!("{error:#}")),
        Ok(()) => {}
    }
    Ok(true)
}

/// Refuses a move that would fail, as far as the destination exists yet, and reports it.
fn check_move(host: &Host, update: &ResourceUpdate<Volume>) -> Result<()> {
    let desired = &update.desired;
    ensure!(
        !update.diff.has_change_at(Volume::KEYS.size),
        "a volume cannot move and be resized in one run; change `size` before or after the move"
    );
    let source = MoveSource::from_state(host.get_other_host(host.uri.clone()), &update.current, &update.id)?;
    let destination_host = update.get_destination(host).unwrap_or_else(|| host.get_other_host(host.uri.clone()));
    let is_known = |input| update.diff.to.get(input) != Some(&Value::Unknown);
    let pool = match desired.pool.as_ref().or(update.current.pool.as_ref()).filter(|_| is_known(Volume::KEYS.pool)) {
        Some(pool) => PoolHandle::find_by_uuid_or_name(&destination_host, &pool.uuid_or_name)?,
        None => None,
    };
    let is_pool_missing = pool.is_none();
    let is_name_final = is_known(Volume::KEYS.name) && (update.has_explicit_name || Volume::changes_namespace(update));
    let (mut destination, mut copied_bytes) = (Destination::Vacant, get_copied_bytes(&source.volume));
    let mut allocation_warning = describe_full_allocation(&source, &destination_host, desired)?;
    let (base_id, mut needs_copy) = (update.diff.to.get(Volume::KEYS.base_volume_id), true);
    if let Some(pool) = pool.filter(|pool| pool.is_running().unwrap_or(false)) {
        desired.reject_file_only_inputs(&destination_host, &pool)?;
        if is_name_final {
            destination = Destination::from_name(&source, &destination_host, &pool, desired.get_volume_name())?;
        }
        needs_copy = match &destination {
            Destination::Original(volume) => !check_move_back(&source, (&destination_host, volume), desired, base_id)?,
            other => other.needs_copy(),
        };
        if needs_copy {
            let is_file = pool_constraints::is_file_based(&destination_host, &pool)?;
            allocation_warning = allocation_warning.filter(|_| is_file);
            if allocation_warning.is_some() || !is_file {
                copied_bytes = source.volume.get_capacity(&source.format);
            }
            let freed_bytes =
                if let Destination::Leftover(volume) = &destination { get_copied_bytes(volume) } else { 0 };
            require_free_space(&destination_host, &pool, copied_bytes.saturating_sub(freed_bytes))?;
        }
    }
    if let Some(volume) = destination.get_current_volume(&source).filter(|_| source.format != "raw") {
        require_declared_base(&destination_host, volume, base_id)?;
    }
    if let Some(id) = desired.base_volume_id.as_ref().filter(|_| needs_copy)
        && let Some(base) = volume_ids::find_matching_volumes(&destination_host, id)?.pop()
    {
        source.require_same_base(&base, |old_base| {
            Ok(content::compare_metadata((&source.host, old_base), (&destination_host, &base))? != Some(false))
        })?;
    }
    let (origin_host, origin) = source.get_origin(&destination);
    let method = match (&destination, &source.guest) {
        (Destination::Shared(_), _) => "the storage is shared, so nothing is copied".to_owned(),
        _ if !needs_copy => "the content is there already".to_owned(),
        (_, Some(_)) => format!("{} are copied when its guest moves", ByteSize(copied_bytes)),
        _ if update.host_change.is_some() => format!("{} are copied through this machine", ByteSize(copied_bytes)),
        _ => format!("{} are copied on the host", ByteSize(copied_bytes)),
    };
    let condition =
        if is_pool_missing && update.host_change.is_some() { ", unless the new pool has the same storage" } else { "" };
    host.context.log_info(&format!("moves with its content: {method}{condition}"));
    allocation_warning.filter(|_| needs_copy).iter().for_each(|warning| host.context.log_warning(warning));
    let planned = PlannedMove {
        origin: origin_host.uri.clone(),
        origin_path: origin.get_path().to_owned(),
        destination: destination_host.uri.clone(),
        guest: destination.get_guest(&source),
        existing_path: destination.get_existing_volume().map(|volume| volume.get_path().to_owned()),
        copied_bytes: needs_copy.then_some(copied_bytes),
    };
    add_planned_move(host, planned);
    Ok(())
}

/// Checks a move to the location of `original`, the volume from before the last move. Returns whether the records show
/// that it becomes the new volume as it is.
fn check_move_back(
    source: &MoveSource,
    original: HostVolume,
    desired: &Volume,
    base_id: Option<&Value>,
) -> Result<bool> {
    let is_reused = match source.can_reuse(original, desired.format, base_id)? {
        true => content::compare_metadata((&source.host, &source.volume), original)?,
        false => Some(false),
    };
    if is_reused == Some(false) {
        old_copy::check_old_copy(original.0, original.1)?;
        original.0.context.log_info("its volume from before the last move is first copied to another name");
    }
    Ok(is_reused == Some(true))
}

/// The warning for a copy under the running guest that would allocate all of the new raw file.
fn describe_full_allocation(source: &MoveSource, destination: &Host, desired: &Volume) -> Result<Option<&'static str>> {
    let is_raw = desired.format.map_or(source.format == "raw", |format| format == DiskFormat::Raw);
    let Some(guest) = source.guest.as_ref().filter(|_| is_raw) else { return Ok(None) };
    let Some(domain) = DomainCopy::find_on_host(&source.host, guest)?.filter(DomainCopy::is_active) else {
        return Ok(None);
    };
    if !QEMU_ALLOCATES_ZEROS.contains(source.host.get_hypervisor_version()?) {
        return Ok(None);
    }
    if source.host.uri != destination.uri {
        return Ok((!can_keep_holes(&source.host, destination)?).then_some(
            "a live migration allocates the whole raw file unless both hosts have libvirt 10.9 or later. It stays sparse \
             with `format: \"qcow2\"`, or with the Domain's `migration.live: false`",
        ));
    }
    let live = domain.handle.get_live_xml()?.unwrap_or_default();
    let is_unmapping_disk = |disk: &&Element| {
        disk.get_value("driver/@discard") == Some("unmap")
            && ["source/@file", "source/@dev"]
                .iter()
                .any(|xpath| disk.get_value(xpath) == Some(source.volume.get_path()))
    };
    Ok((!live.find_all("devices/disk").iter().any(is_unmapping_disk)).then_some(
        "a move under the running guest allocates the whole raw file. It stays sparse with `format: \"qcow2\"`, if the \
         disk has `discard: \"unmap\"`, or if the guest is stopped",
    ))
}

/// The bytes that a copy of `volume` to a file transfers, without its backing files.
pub fn get_copied_bytes(volume: &ResolvedVolume) -> u64 {
    FileInfo::from_definition(&volume.definition).allocated_bytes
}

pub(super) fn require_free_space(host: &Host, pool: &PoolHandle, bytes: u64) -> Result<()> {
    let free_bytes = match pool.get_directory(host)? {
        Some(path) => directory::query_free_bytes(host, &path)?.unwrap_or(u64::MAX),
        None => pool.get_capacity_and_free_bytes()?.1,
    };
    ensure!(
        bytes <= free_bytes,
        "the volume needs {}, and the pool `{}` of {} has {} free; free up space there, or choose another `pool`",
        ByteSize(bytes),
        pool.get_name()?,
        host.uri,
        ByteSize(free_bytes)
    );
    Ok(())
}

/// Makes the guest of a move that an earlier run has left unfinished complete it, even if its Domain has no diff.
pub fn register_unfinished_move(host: &Host, path: &str) {
    // A new move supersedes it.
    if find_predecessor(host).is_some() {
        return;
    }
    // If the record cannot be read, the old volume's delete is refused, and the next run tries again.
    let record = VolumeRecord::read_record(host, path).ok().flatten();
    if let Some(MoveOrigin { host: origin, path, guest: guest @ Some(_), placeholder, .. }) =
        record.and_then(|record| record.moved_from)
    {
        let (origin, destination, copied_bytes) = (HostUri(origin), host.uri.clone(), placeholder.map(|_| 0));
        add_planned_move(
            host,
            PlannedMove { origin, origin_path: path, destination, existing_path: None, guest, copied_bytes },
        );
    }
}
