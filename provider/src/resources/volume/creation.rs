//! Creates a volume and its record, and deletes both if the content cannot be written.

use anyhow::{Context, Result, bail};
use property_schema::PropertyType;

use super::{Volume, renames};
use crate::framework::driver::Operation;
use crate::framework::lifecycle::{create_name_conflict_error, format_import_command};
use crate::framework::resource::{ReplacementStrategy, ResourceUpdate};
use crate::image::DiskFormat;
use crate::libvirt::{
    Host, ManagedVolume, OBJECT_NOT_FOUND, ObjectHandle, PoolHandle, SecretHandle, VolumeHandle, parallel,
};
use crate::storage::moves::content::ContentId;
use crate::storage::record::VolumeRecord;
use crate::storage::usage::FileInfo;
use crate::storage::{incomplete_marker, pool_constraints, root_squash, usage};
use crate::types::Size;
use crate::xml::Element;

/// An attribute that requests schema validation of a new volume's definition. It is removed before the libvirt call.
pub(super) const VALIDATE_ATTRIBUTE: &str = "validate";

/// The digest of an uploaded image, as an output that passes it to the volume's record. No read reports it.
pub(super) const IMAGE_DIGEST_KEY: &str = "__imageDigest";

/// The replacement is created first, unless it has the same explicit name, pool and host as the existing volume.
pub fn choose_replacement_order<R>(update: &ResourceUpdate<R>) -> ReplacementStrategy {
    let location_inputs = [Volume::KEYS.name, Volume::KEYS.pool, Volume::KEYS.host];
    match update.has_explicit_name && !location_inputs.into_iter().any(|input| update.diff.has_change_at(input)) {
        true => ReplacementStrategy::DeleteFirst,
        false => ReplacementStrategy::CreateFirst,
    }
}

pub(super) fn reject_name_conflict(host: &Host, pool: &PoolHandle, name: &str) -> Result<()> {
    // libvirt's volume list may omit an existing file, or include a deleted one.
    pool.refresh_pool(host)?;
    let Some(existing) = pool.find_volume(name)? else { return Ok(()) };
    incomplete_marker::reject_incomplete_volume(host, pool, &existing)?;
    // Importing another resource's volume would let either of the two delete it.
    if let Some(record) =
        VolumeRecord::read_record(host, &existing.get_path()?)?.filter(|record| record.owner != host.context.urn())
    {
        bail!(
            "a volume named `{name}` already exists, and was not modified: it belongs to `{}`. If this resource is that one \
             under a new name, give it the option `aliases`. Choose another `name` otherwise, or if that resource no \
             longer manages the volume, adopt it with `{}`",
            record.owner,
            format_import_command(host, &existing.get_key()?)
        );
    }
    Err(create_name_conflict_error(host, "volume", name, &existing.get_key()?, Vec::new()))
}

/// Creates a volume that needs no content written, and returns its path.
pub fn create_empty_volume(operation: &Operation, pool: &PoolHandle, definition: &Element) -> Result<String> {
    let (host, name) = (operation.host, definition.get_value("name").unwrap_or_default());
    // A manually deleted incomplete volume of this name may have left its marker.
    let create_unmarked = || create_incomplete_volume(operation, pool, definition, || Ok(None));
    let (created, stale_marker) = match operation.has_random_name() {
        true => (create_unmarked()?, None),
        false => parallel::join(host, create_unmarked, || incomplete_marker::find_marker(host, pool, name))?,
    };
    stale_marker.as_ref().map_or(Ok(()), SecretHandle::undefine_secret)?;
    operation.set_output(Volume::KEYS.is_incomplete, false);
    Ok(created.path)
}

/// Creates a volume and calls `write_content` on it. If that fails, the volume is deleted.
pub fn create_volume_with_content(
    operation: &Operation,
    pool: &PoolHandle,
    definition: &Element,
    write_content: impl FnOnce(&VolumeHandle) -> Result<()>,
) -> Result<()> {
    let (host, name) = (operation.host, definition.get_value("name").unwrap_or_default());
    // An existing volume of this name must not get the marker.
    if !operation.has_random_name() && pool.find_volume(name)?.is_some() {
        reject_name_conflict(host, pool, name)?;
    }
    let mut created =
        create_incomplete_volume(operation, pool, definition, || incomplete_marker::create_marker(host, pool, name))?;
    let result = write_content(&created.handle).and_then(|()| created.update_record_from_content(operation));
    let delete_marker = || created.marker.as_ref().map_or(Ok(()), SecretHandle::undefine_secret);
    // If the delete fails, the following read finds the volume, and it is stored as incomplete.
    let delete_volume =
        || created.handle.delete_volume(host).and_then(|()| VolumeRecord::delete_record(host, &created.path));
    result.inspect_err(|_| {
        drop(delete_volume().and_then(|()| delete_marker()).map(|()| operation.clear_partial_state()))
    })?;
    delete_marker()?;
    operation.set_output(Volume::KEYS.is_incomplete, false);
    Ok(())
}

struct CreatedVolume {
    handle: VolumeHandle,
    path: String,
    record: VolumeRecord,
    marker: Option<SecretHandle>,
}

impl CreatedVolume {
    fn write_record(&self, operation: &Operation) -> Result<()> {
        // A write whose response is lost may have succeeded.
        operation.set_output(Volume::KEYS.identity, self.record.identity.clone());
        let identity = self.record.write_record(operation.host, &self.path)?.then(|| self.record.identity.clone());
        operation.set_or_remove_output(Volume::KEYS.identity, identity.as_ref());
        let (urn, trusted_format) = (self.record.owner.clone(), Some(self.record.format));
        let managed =
            ManagedVolume { urn, trusted_format, identity, is_created_in_this_run: true, exposed_bytes: None };
        operation.host.set_managed_volume(&self.handle.get_key()?, &self.path, managed);
        Ok(())
    }

    /// An image's format and size may be known only after its transfer. A seed has no `format` output.
    fn update_record_from_content(&mut self, operation: &Operation) -> Result<()> {
        let Some(format) = operation.get_output(Volume::KEYS.format).and_then(|format| DiskFormat::from_value(&format))
        else {
            return Ok(());
        };
        let mut record = VolumeRecord { format, raw_bytes: 0, ..self.record.clone() };
        let digest = operation.get_output(IMAGE_DIGEST_KEY).and_then(|digest| String::from_value(&digest));
        if format == DiskFormat::Raw || digest.is_some() {
            let definition = self.handle.get_xml()?.context(OBJECT_NOT_FOUND)?;
            let file = FileInfo::from_definition(&definition);
            record.raw_bytes = if format == DiskFormat::Raw { file.physical_bytes } else { 0 };
            // The size is part of the content, and a conversion changes the format that overlays name.
            let size = operation.get_output(Volume::KEYS.size).and_then(|size| Size::from_value(&size));
            let id = digest.map(|digest| format!("{digest} {format} {}", size.map_or(0, Size::to_bytes)));
            let mtime = definition.get_value("target/timestamps/mtime").map(str::to_owned);
            record.content = id.zip(mtime).map(|(id, mtime)| ContentId { id, mtime });
        }
        if record == self.record {
            return Ok(());
        }
        self.record = record;
        self.write_record(operation)
    }
}

/// Calls `create_marker`, then creates the volume and its record. The state has the volume as incomplete.
fn create_incomplete_volume(
    operation: &Operation,
    pool: &PoolHandle,
    definition: &Element,
    create_marker: impl Fn() -> Result<Option<SecretHandle>>,
) -> Result<CreatedVolume> {
    let (host, name) = (operation.host, definition.get_value("name").unwrap_or_default());
    host.context.check_cancellation()?;
    operation.set_output(Volume::KEYS.pool_id, pool.get_uuid()?);
    operation.set_output(Volume::KEYS.is_incomplete, true);
    let try_create = || {
        let mut definition = pool_constraints::adapt_definition(host, pool, definition)?;
        let should_validate = definition.remove_attribute(VALIDATE_ATTRIBUTE).is_some();
        // Unless the name is random, a volume that exists after a call without a response may belong to someone else.
        if operation.has_random_name() {
            operation.record_partial_state(name);
        }
        let marker = create_marker()?;
        match pool.create_volume(&definition, should_validate) {
            Ok(volume) => Ok((volume, marker)),
            Err(error) if host.was_connection_lost() => Err(error),
            Err(error) => {
                marker.as_ref().map_or(Ok(()), SecretHandle::undefine_secret)?;
                operation.clear_partial_state();
                Err(root_squash::explain_failed_create(host, pool, &definition, error))
            }
        }
    };
    let (handle, marker) = try_create().or_else(|error| match host.was_connection_lost() {
        true => Err(error),
        false => reject_name_conflict(host, pool, name).and_then(|()| try_create()),
    })?;
    let key = handle.get_key()?;
    operation.record_partial_state(&key);
    let path = if pool.get_directory(host)?.is_some() { key } else { handle.get_path()? };
    operation.set_output(Volume::KEYS.path, path.clone());
    let is_qcow2 = definition.get_value("target/format/@type") == Some("qcow2");
    let mut record =
        VolumeRecord::new(host.context.urn(), if is_qcow2 { DiskFormat::Qcow2 } else { DiskFormat::Raw }, true);
    record.backing_path = definition.get_value("backingStore/path").map(usage::normalize_path);
    record.raw_bytes = match operation.get_output(Volume::KEYS.format) {
        // No guest writes a seed, so one with an image header is a different file, regardless of its size.
        None => u64::MAX,
        Some(_) if is_qcow2 => 0,
        Some(_) => definition.get_value("capacity").and_then(|bytes| bytes.parse().ok()).unwrap_or(0),
    };
    record.managed_since =
        operation.get_output(Volume::KEYS.managed_since).and_then(|time| u64::from_value(&time)).unwrap_or(0);
    let created = CreatedVolume { handle, path, record, marker };
    created.write_record(operation)?;
    if created.record.managed_since == renames::get_run_start(host) {
        renames::add_new_volume(host, &created.path);
    }
    Ok(created)
}
