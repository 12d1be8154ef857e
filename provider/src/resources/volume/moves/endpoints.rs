//! Finds where a moving volume's content is, and what its new location already has. Nothing here modifies a host.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use pulumi_provider::Value;

use super::copy::get_recorded_format;
use super::imports;
use crate::image::DiskFormat;
use crate::libvirt::migration::location::has_authoritative_copy;
use crate::libvirt::{DomainHandle, Host, OBJECT_NOT_FOUND, ObjectHandle, PoolHandle};
use crate::resources::volume::Volume;
use crate::resources::volume::ownership::is_placeholder;
use crate::storage::lookup::ResolvedVolume;
use crate::storage::moves::content::HostVolume;
use crate::storage::moves::sharing::is_shared_location;
use crate::storage::moves::{MoveOrigin, MoveTarget};
use crate::storage::record::Ownership;
use crate::storage::usage::{DELETE_SNAPSHOTS_ADVICE, DefinitionKind, UsageGraph, VolumeUsers, normalize_path};
use crate::storage::{incomplete_marker, volume_ids};

/// The volume that has the content.
pub struct MoveSource<'a> {
    pub host: Host<'a>,
    pub volume: ResolvedVolume,
    pub format: String,
    /// The UUID of the domain that writes it.
    pub guest: Option<String>,
    /// The volume in the state, if it is only the destination of an earlier move that its guest has not followed.
    pub unused_predecessor: Option<(Host<'a>, ResolvedVolume)>,
}

/// What the new location has.
pub enum Destination {
    Vacant,
    /// What a killed run has created for this move.
    Leftover(ResolvedVolume),
    /// The source itself: the move reverts one that has not happened.
    Source,
    /// The volume from before the last move, which the engine has yet to delete, or has retained.
    Original(ResolvedVolume),
    /// The source's file, as another host mounts it.
    Shared(ResolvedVolume),
    /// The disk of the guest with this UUID after a migration by hand, or with `None` one of its backing files.
    Migrated(ResolvedVolume, Option<String>),
}

fn list_writers(users: &VolumeUsers) -> BTreeSet<String> {
    let writers = users.references.iter().filter(|(domain, disk)| {
        disk.is_writable && !matches!(disk.kind, DefinitionKind::Snapshot(_)) && !domain.handle.is_copy_domain()
    });
    writers.map(|(domain, _)| domain.uuid.to_string()).collect()
}

/// Whether the guest of the pending move `origin` has taken `volume` as its disk, and may have written to it.
fn has_guest_arrived(host: &Host, volume: &ResolvedVolume, origin: &MoveOrigin) -> Result<bool> {
    let (guest, origin_host) = (origin.guest.as_deref().unwrap_or_default(), origin.get_host(host));
    let graph = UsageGraph::load_without_files(host)?;
    if !list_writers(&graph.find_volume_users(host, volume)?).contains(guest) {
        return Ok(false);
    }
    Ok(origin_host.get_identity()? == host.get_identity()? || !has_authoritative_copy(&origin_host, host, guest)?)
}

impl<'a> MoveSource<'a> {
    /// `stored` and `id` are the state of the Volume, whose host is `host`.
    pub fn from_state(host: Host<'a>, stored: &Volume, id: &str) -> Result<Self> {
        let stored_volume = stored.to_stored_volume(id);
        let volume = ResolvedVolume::find_by_id(&host, id, &stored.pool_id)?.require_available()?;
        let volume = volume
            .filter(|volume| stored_volume.get_ownership(&host, volume.record.as_ref()) != Ownership::Foreign)
            .context(OBJECT_NOT_FOUND)?;
        stored_volume.require_uncontested_ownership(&host, &volume)?;
        let lacks_content = |origin: &&MoveOrigin| origin.placeholder.is_some() || origin.is_borrowed;
        let Some(origin) = volume.get_pending_origin().filter(lacks_content).cloned() else {
            return Self::from_volume(host, volume, None);
        };
        if has_guest_arrived(&host, &volume, &origin)? {
            return Self::from_volume(host, volume, None);
        }
        let origin_host = origin.get_host(&host);
        let source = ResolvedVolume::find_by_id(&origin_host, &origin.path, "")?
            .require_available()?
            .filter(|source| source.is_origin_of(&volume));
        let source =
            source.with_context(|| format!("its content, `{}` on {}, no longer exists", origin.path, origin.host))?;
        let path = volume.get_path().to_owned();
        let source = Self::from_volume(origin_host, source, Some((host, volume)))?;
        // The guest may have switched to the copy before it was deleted or lost the disk.
        ensure!(
            source.guest == origin.guest || origin.placeholder.is_none_or(|placeholder| !placeholder.may_have_writes),
            "its guest lost the disk during a move, so either `{path}` or `{}` on {} has the last writes. Remove the \
             Volume from the state with `pulumi state delete`, and import the one that has them",
            origin.path,
            origin.host
        );
        Ok(source)
    }

    fn from_volume(
        host: Host<'a>,
        volume: ResolvedVolume,
        unused_predecessor: Option<(Host<'a>, ResolvedVolume)>,
    ) -> Result<Self> {
        let graph = UsageGraph::load_graph(&host, &Vec::from_iter(volume.get_detached_layer()))?;
        let users = graph.find_volume_users(&host, &volume)?;
        if let Some(snapshots) = users.describe_snapshots() {
            bail!("{snapshots} cannot follow the volume; {DELETE_SNAPSHOTS_ADVICE}, or undo the change");
        }
        // After the pivot of an interrupted move, the guest's metadata still names the old volume.
        if volume.get_move_origin().is_none_or(|origin| origin.guest.is_none()) {
            volume.require_current_data(&host, &graph, &users)?;
        }
        let mut writers = list_writers(&users);
        ensure!(
            writers.len() < 2,
            "{} have it as a writable disk, and cannot all switch at one instant; detach it from all but one",
            users.describe_guests(|_, disk| disk.is_writable).unwrap_or_default()
        );
        let format = volume.get_verified_format(&host)?;
        Ok(Self { guest: writers.pop_first(), host, volume, format, unused_predecessor })
    }

    /// The old side of the link in the new volume's record.
    pub fn get_origin(&self, destination: &Destination) -> (&Host<'a>, &ResolvedVolume) {
        match (&self.unused_predecessor, destination) {
            (Some((host, volume)), Destination::Source) => (host, volume),
            _ => (&self.host, &self.volume),
        }
    }

    /// Whether `original` can be the new volume, if it has the source's content. `format` and `base_id` are the inputs.
    pub fn can_reuse(
        &self,
        (host, original): HostVolume,
        format: Option<DiskFormat>,
        base_id: Option<&Value>,
    ) -> Result<bool> {
        let format = format.map_or(self.format.clone(), |format| format.to_string());
        let has_format = !original.is_file() || get_recorded_format(original)? == format;
        Ok(self.guest.is_none() && has_format && has_declared_base(host, original, base_id)?)
    }

    /// Fails unless `is_same` accepts the source's backing file as equal to `base`.
    pub fn require_same_base(
        &self,
        base: &ResolvedVolume,
        is_same: impl FnOnce(&ResolvedVolume) -> Result<bool>,
    ) -> Result<()> {
        let path = self.volume.get_backing_path().context("the volume is not an overlay; remove `baseVolumeId`")?;
        let old_base = ResolvedVolume::find_by_id(&self.host, &path, "")?.require_available()?;
        let old_base =
            old_base.with_context(|| format!("its backing file `{path}` is in no pool; declare a Pool for it"))?;
        ensure!(
            is_same(&old_base)?,
            "the new base `{}` differs from the overlay's backing file `{path}`, so the guest would read wrong data. Move \
             that base too, or remove `baseVolumeId` to copy the whole disk",
            base.get_path()
        );
        Ok(())
    }
}

/// Whether the existing `volume` has the backing file `base_id`, which is unknown if it is not text.
fn has_declared_base(host: &Host, volume: &ResolvedVolume, base_id: Option<&Value>) -> Result<bool> {
    Ok(match (volume.get_backing_path(), base_id) {
        (Some(backing_path), Some(Value::Text(id))) => volume_ids::find_matching_volumes(host, id)?
            .pop()
            .is_none_or(|base| normalize_path(base.get_path()) == backing_path),
        (backing_path, base_id) => backing_path.is_some() == base_id.is_some(),
    })
}

/// Fails unless [`has_declared_base`]. Any other base would be a diff that replaces the volume.
pub fn require_declared_base(host: &Host, volume: &ResolvedVolume, base_id: Option<&Value>) -> Result<()> {
    if has_declared_base(host, volume, base_id)? {
        return Ok(());
    }
    let difference = match volume.get_backing_path() {
        Some(backing_path) => format!("with the backing file `{backing_path}`; set `baseVolumeId` to that"),
        None => "without a backing file, as after `virsh migrate --copy-storage-all`; remove `baseVolumeId`".to_owned(),
    };
    bail!("`{}` on {} is this volume {difference}", volume.get_path(), host.uri)
}

impl Destination {
    pub fn from_name(source: &MoveSource, host: &Host, pool: &PoolHandle, name: &str) -> Result<Self> {
        pool.refresh_pool(host)?;
        let Some(existing) = ResolvedVolume::from_handle(host, pool.find_volume(name)?)? else {
            return Ok(Self::Vacant);
        };
        let record = existing.record.as_ref();
        let is_origin = existing.is_origin_of(&source.volume);
        imports::reject_imported_volume(host, &existing)?;
        let is_own = record.is_some_and(|record| record.has_requester_as_owner(host, is_origin));
        let was_shared = is_origin && existing.get_move_target().is_some_and(|target| target.is_shared);
        if was_shared || is_shared_location((&source.host, source.volume.get_path()), (host, existing.get_path()))? {
            if host.get_identity()? == source.host.get_identity()? {
                ensure!(source.unused_predecessor.is_some(), "that is the volume's present location; undo the change");
                return Ok(Self::Source);
            }
            if record.is_none() || is_own || is_origin {
                return Ok(Self::Shared(existing));
            }
        } else if is_origin && is_own && is_placeholder(record) {
            return Ok(Self::Leftover(existing));
        } else if is_origin && is_own {
            ensure!(
                !existing.is_modified_since_move(),
                "`{}` is this volume from before its last move, and has been written since. Delete it with `{}`, or \
                 choose another `name`",
                existing.get_path(),
                host.format_virsh_command(&["vol-delete", existing.get_key()])
            );
            return Ok(Self::Original(existing));
        }
        let graph = UsageGraph::load_without_files(host)?;
        let users = graph.find_volume_users(host, &existing)?;
        let pool_id = pool.get_uuid()?.to_string();
        let target = source.volume.get_move_target().filter(|target| target.pool_id == pool_id && target.name == name);
        let is_target = target.is_some();
        // The state can be older than a complete move, as after `pulumi stack import`.
        let may_have_newer_data = |target: &MoveTarget| {
            target.is_complete && (target.guest.is_some() || target.is_imported || existing.is_modified_since_copy())
        };
        let is_borrowed = existing.get_move_origin().is_some_and(|origin| origin.is_borrowed);
        if target.is_some_and(|target| !may_have_newer_data(target))
            && users.references.is_empty()
            && ((is_own && !is_borrowed) || incomplete_marker::find_marker(host, pool, name)?.is_some())
        {
            return Ok(Self::Leftover(existing));
        }
        if record.is_none() || (is_own && is_target) {
            for (domain, disk) in users.references.iter().filter(|(_, disk)| disk.target.is_some()) {
                let (uuid, attachments) = (domain.uuid.to_string(), domain.list_attachments(host));
                let is_same_disk = source.guest.as_ref() == Some(&uuid)
                    || (source.guest.is_none()
                        && attachments.iter().any(|old| old.location == source.volume.get_path()));
                let is_base = source.guest.is_none() && !disk.is_top_layer && !attachments.is_empty();
                let has_left_source = || {
                    anyhow::Ok(
                        DomainHandle::find_by_uuid(&source.host, domain.uuid)?.is_none()
                            || has_authoritative_copy(host, &source.host, &uuid)?,
                    )
                };
                if ((disk.is_writable && is_same_disk) || is_base) && has_left_source()? {
                    let guest = disk.is_writable.then_some(uuid);
                    return Ok(Self::Migrated(existing, guest));
                }
            }
        }
        bail!(
            "the pool `{}` of {} has another volume named `{name}`, so this one cannot move there; change `name` too",
            pool.get_name()?,
            host.uri
        )
    }

    /// The volume at the new location, if it has the content already.
    pub fn get_current_volume<'a>(&'a self, source: &'a MoveSource) -> Option<&'a ResolvedVolume> {
        match self {
            Self::Source => Some(&source.volume),
            Self::Shared(volume) | Self::Migrated(volume, _) => Some(volume),
            Self::Vacant | Self::Leftover(_) | Self::Original(_) => None,
        }
    }

    pub fn get_existing_volume(&self) -> Option<&ResolvedVolume> {
        match self {
            Self::Leftover(volume) | Self::Original(volume) | Self::Shared(volume) | Self::Migrated(volume, _) => {
                Some(volume)
            }
            Self::Vacant | Self::Source => None,
        }
    }

    pub fn needs_copy(&self) -> bool {
        matches!(self, Self::Vacant | Self::Leftover(_) | Self::Original(_))
    }

    /// The UUID of the domain whose update completes the move.
    pub fn get_guest(&self, source: &MoveSource) -> Option<String> {
        match self {
            Self::Migrated(_, guest) => guest.clone(),
            _ => source.guest.clone(),
        }
    }
}
