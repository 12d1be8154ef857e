//! Creates the new volume of a move. A failure stores no state, and the next run recognizes what is left by the records.

use anyhow::{Context, Result, ensure};
use property_schema::{PropertyObject, PropertyType};
use pulumi_provider::Value;

use super::copy::VolumeReader;
use super::endpoints::{Destination, MoveSource, require_declared_base};
use super::{old_copy, placeholder};
use crate::framework::driver::Operation;
use crate::framework::driver::moves::Predecessor;
use crate::image::DiskFormat;
use crate::libvirt::{Host, ManagedVolume, OBJECT_NOT_FOUND, ObjectHandle, PoolHandle, VolumeHandle};
use crate::resources::volume::builder::VolumeBuilder;
use crate::resources::volume::{Volume, creation};
use crate::storage::lookup::{self, ResolvedVolume};
use crate::storage::moves::{MoveOrigin, MoveTarget, Placeholder, content};
use crate::storage::record::VolumeRecord;
use crate::storage::usage::{self, FileInfo, UsageGraph};
use crate::storage::{incomplete_marker, keyring, pool_constraints};
use crate::types::HostUri;

struct VolumeMover<'a> {
    builder: VolumeBuilder<'a>,
    host: &'a Host<'a>,
    source: MoveSource<'a>,
}

impl Volume {
    /// Returns the new volume's pool.
    pub fn create_from_move(&self, operation: &Operation, predecessor: &Predecessor) -> Result<PoolHandle> {
        operation.disable_partial_state();
        let (host, previous) = (operation.host, Self::from_map(&predecessor.outputs).context(OBJECT_NOT_FOUND)?);
        // An unset `pool` keeps its value, where a new volume has the default.
        let is_pool_set = operation.get_output(Self::KEYS.pool).is_some();
        let pool_id = if is_pool_set { &self.pool } else { &previous.pool };
        let pool = lookup::get_running_pool(host, &pool_id.as_ref().map(ToString::to_string).unwrap_or_default())?;
        let source = previous.resolve_move_source(host.get_other_host(predecessor.host.clone()), &predecessor.id)?;
        let is_file_based = pool_constraints::is_file_based(host, &pool)?;
        let mover = VolumeMover {
            builder: VolumeBuilder { volume: self, operation, pool: &pool, is_file_based },
            host,
            source,
        };
        self.create_with_settings(host, &pool, || mover.move_volume())?;
        Ok(pool)
    }

    /// Also writes what the source's record lacks.
    fn resolve_move_source<'a>(&self, host: Host<'a>, id: &str) -> Result<MoveSource<'a>> {
        let mut source = MoveSource::from_state(host, self, id)?;
        source.volume.record_first_use(&source.host, &source.format)?;
        source.volume.reject_stale_extension(&source.host)?;
        if source.unused_predecessor.is_none() && source.volume.get_pending_origin().is_some() {
            source.volume.complete_move(&source.host)?;
        }
        source.volume =
            ResolvedVolume::find_by_key(&source.host, source.volume.get_key())?.context(OBJECT_NOT_FOUND)?;
        ensure!(
            source.volume.record.is_some(),
            "a move needs libvirt's secret driver on {}; enable it",
            source.host.uri
        );
        Ok(source)
    }
}

impl VolumeMover<'_> {
    fn move_volume(&self) -> Result<()> {
        let (host, source, name) = (self.host, &self.source, self.builder.volume.get_volume_name());
        let destination = Destination::from_name(source, host, self.builder.pool, name)?;
        if let Err(error) = self.delete_abandoned_copy() {
            host.context.log_warning(&format!("an earlier run may have left a copy of this volume: {error:#}"));
        }
        let has_same_content = |volume| content::has_same_content((&source.host, &source.volume), (host, volume));
        let base_id = self.builder.volume.base_volume_id.clone().map(Value::Text);
        let can_reuse = |volume| source.can_reuse((host, volume), self.builder.volume.format, base_id.as_ref());
        let existing = match &destination {
            // Other overlays may still use it as their backing file.
            Destination::Original(volume) if can_reuse(volume)? && has_same_content(volume)? => Some(volume),
            Destination::Original(volume) => delete_outdated_volume(host, volume, true).map(|()| None)?,
            Destination::Leftover(volume) => delete_outdated_volume(host, volume, false).map(|()| None)?,
            Destination::Migrated(volume, None) => {
                ensure!(
                    has_same_content(volume)?,
                    "`{}` on {} differs from this volume; change `name` too",
                    volume.get_path(),
                    host.uri
                );
                Some(volume)
            }
            _ => destination.get_current_volume(source),
        };
        if let Some(volume) = destination.get_current_volume(source).filter(|_| source.format != "raw") {
            require_declared_base(host, volume, base_id.as_ref())?;
        }
        let (origin_host, old_volume) = source.get_origin(&destination);
        let (guest, is_shared) = (destination.get_guest(source), matches!(destination, Destination::Shared(_)));
        let pool_id = self.builder.pool.get_uuid()?.to_string();
        let target = MoveTarget {
            host: host.uri.to_string(),
            pool_id,
            name: name.to_owned(),
            guest: guest.clone(),
            is_shared,
            is_complete: false,
            mtime: None,
            is_imported: false,
        };
        VolumeRecord::update_required_record(origin_host, old_volume.get_path(), |record| {
            Some(VolumeRecord { moved_to: Some(target), ..record? })
        })?;
        let origin = MoveOrigin {
            host: origin_host.uri.to_string(),
            path: old_volume.get_path().to_owned(),
            identity: old_volume.get_identity().unwrap_or_default().to_owned(),
            is_borrowed: is_shared || matches!(destination, Destination::Migrated(..)),
            guest,
            placeholder: None,
        };
        match existing {
            Some(volume) => self.take_over_volume(volume, origin)?,
            None => self.create_volume(origin).inspect_err(|_| self.unlink_missing_target(origin_host, old_volume))?,
        }
        let (volume, operation) = (self.get_new_volume()?, self.builder.operation);
        let origin = volume.get_move_origin();
        let origin =
            origin.with_context(|| format!("a move needs libvirt's secret driver on {}; enable it", host.uri))?;
        operation.set_output(Volume::KEYS.moved_capacity, volume.get_capacity(&self.choose_format()?.to_string()));
        operation.set_output(Volume::KEYS.awaits_guest, origin.guest.is_some());
        if origin.guest.is_some() { Ok(()) } else { volume.complete_move(host) }
    }

    fn get_new_volume(&self) -> Result<ResolvedVolume> {
        let handle = self.builder.pool.find_volume(self.builder.volume.get_volume_name())?;
        ResolvedVolume::from_handle(self.host, handle)?.context(OBJECT_NOT_FOUND)
    }

    fn choose_format(&self) -> Result<DiskFormat> {
        let source_format =
            DiskFormat::from_value(&self.source.format.as_str().into()).context("its format is not supported")?;
        Ok(if self.builder.is_file_based {
            self.builder.volume.format.unwrap_or(source_format)
        } else {
            DiskFormat::Raw
        })
    }

    /// Errors are ignored, since the link to a missing volume blocks nothing.
    fn unlink_missing_target(&self, old_host: &Host, old_volume: &ResolvedVolume) {
        if matches!(self.builder.pool.find_volume(self.builder.volume.get_volume_name()), Ok(None)) {
            let unlink = |record: Option<_>| Some(VolumeRecord { moved_to: None, ..record? });
            let _ = VolumeRecord::update_record(old_host, old_volume.get_path(), unlink);
        }
    }

    /// Deletes what a killed run has created at another location, such as under another generated name.
    fn delete_abandoned_copy(&self) -> Result<()> {
        let source = &self.source;
        let may_be_abandoned =
            |target: &&MoveTarget| source.unused_predecessor.is_none() && !(target.is_complete && target.is_imported);
        let Some(target) = source.volume.get_move_target().filter(may_be_abandoned) else { return Ok(()) };
        if target.pool_id == self.builder.pool.get_uuid()?.to_string()
            && target.name == self.builder.volume.get_volume_name()
        {
            return Ok(());
        }
        let host = self.host.get_other_host(HostUri(target.host.clone()));
        let Some(pool) = PoolHandle::find_by_uuid_or_name(&host, &target.pool_id)? else { return Ok(()) };
        match Destination::from_name(source, &host, &pool, &target.name)? {
            Destination::Leftover(volume) => delete_outdated_volume(&host, &volume, false),
            _ => Ok(()),
        }
    }

    /// The new identity makes the delete of an older state at this path skip the volume.
    fn take_over_volume(&self, volume: &ResolvedVolume, origin: MoveOrigin) -> Result<()> {
        let (host, operation, format) = (self.host, self.builder.operation, self.choose_format()?);
        let actual_format =
            volume.record.as_ref().map_or(self.source.format.clone(), |record| record.format.to_string());
        ensure!(
            actual_format == format.to_string(),
            "`{}` on {} is this volume in the format {actual_format}; set `format` to that, and convert it in another run",
            volume.get_path(),
            host.uri
        );
        let managed_since = operation.get_output(Volume::KEYS.managed_since).and_then(|time| u64::from_value(&time));
        let is_raw = format == DiskFormat::Raw;
        let record = VolumeRecord {
            backing_path: volume.get_backing_path().filter(|_| !is_raw),
            raw_bytes: if is_raw { volume.get_capacity("raw") } else { 0 },
            managed_since: managed_since.unwrap_or(0),
            content: volume.record.as_ref().and_then(|record| record.content.clone()),
            moved_from: Some(origin),
            ..VolumeRecord::new(host.context.urn(), format, true)
        };
        record.write_required_record(host, volume.get_path())?;
        operation.record_partial_state(volume.get_key());
        operation.set_output(Volume::KEYS.pool_id, volume.pool.get_uuid()?);
        operation.set_output(Volume::KEYS.identity, record.identity.clone());
        let managed = ManagedVolume {
            urn: record.owner,
            trusted_format: Some(format),
            identity: Some(record.identity),
            is_created_in_this_run: false,
            exposed_bytes: None,
        };
        host.set_managed_volume(volume.get_key(), volume.get_path(), managed);
        Ok(())
    }

    fn create_volume(&self, mut origin: MoveOrigin) -> Result<()> {
        let (host, source, builder, format) = (self.host, &self.source, &self.builder, self.choose_format()?);
        let capacity = source.volume.get_capacity(&source.format);
        let mut definition = builder.prepare_definition(format, placeholder::get_initial_capacity(format, capacity));
        if let Some(id) = &builder.volume.base_volume_id {
            let base = ResolvedVolume::resolve_reference(host, id, Volume::KEYS.base_volume_id)?;
            source.require_same_base(&base, |old_base| {
                content::has_same_content((&source.host, old_base), (host, &base))
            })?;
            definition.set_value("backingStore/path", base.get_path());
            definition.set_value("backingStore/format/@type", base.get_verified_format(host)?);
        }
        let write_content = |handle: &VolumeHandle| {
            if builder.has_stale_data()? {
                builder.zero_from_offset(handle, capacity)?;
            }
            if let Some(encryption) = &builder.volume.encryption {
                encryption.write_keyring_entry(host, &handle.get_path()?)?;
            }
            let volume = placeholder::grow_file(host, self.get_new_volume()?, capacity)?;
            if origin.guest.is_some() {
                return Ok(());
            }
            let _lock = usage::lock_volumes(&source.host, [(source.volume.get_path(), false)])?;
            VolumeReader::open_volume(&source.host, &source.volume)?.copy_to_volume(host, &volume)
        };
        creation::create_volume_with_content(builder.operation, builder.pool, &definition, write_content)?;
        let volume = self.get_new_volume()?;
        if volume.get_backing_path().is_some() {
            usage::add_overlay(host, FileInfo::from_definition(&volume.definition))?;
        }
        if origin.guest.is_some() {
            let mut definition = pool_constraints::adapt_definition(host, builder.pool, &definition)?;
            definition.remove_attribute(creation::VALIDATE_ATTRIBUTE);
            origin.placeholder =
                Some(Placeholder { definition: definition.to_string(), is_dirty: false, may_have_writes: false });
        } else {
            content::record_same_content((&source.host, &source.volume), (host, &volume))?;
        }
        VolumeRecord::update_required_record(host, volume.get_path(), |record| {
            Some(VolumeRecord { moved_from: Some(origin), ..record? })
        })
    }
}

fn delete_outdated_volume(host: &Host, volume: &ResolvedVolume, keeps_copy: bool) -> Result<()> {
    let (path, name) = (volume.get_path(), volume.handle.get_name()?);
    let _lock = usage::lock_volumes(host, [(path, true)])?;
    let graph = UsageGraph::load_graph(host, &[])?;
    let users = graph.find_volume_users(host, volume)?;
    let mut description = users.describe_guests(|_, _| true).or(users.describe_overlays());
    if description.is_none() && usage::is_locked_by_qemu(host, path, false)? {
        description = Some("a running QEMU".to_owned());
    }
    usage::reject_delete_if_in_use(description)
        .with_context(|| format!("`{path}` on {} is an outdated copy of this volume", host.uri))?;
    if keeps_copy {
        old_copy::create_old_copy(host, volume)?;
    }
    volume.handle.delete_volume(host)?;
    VolumeRecord::delete_record(host, path)?;
    keyring::set_volume_secret(host, path, None)?;
    incomplete_marker::delete_marker(host, &volume.pool, &name)?;
    usage::remove_file(host, path)
}
