//! Derives a Volume's properties from its volume on the host.

use anyhow::{Context, Result};
use property_schema::PropertyType;

use super::moves::imports;
use super::settings::VolumeEncryption;
use super::{Volume, renames, resize};
use crate::image::DiskFormat;
use crate::libvirt::{Host, ObjectHandle, VolumeHandle};
use crate::storage::lookup::ResolvedVolume;
use crate::storage::usage;
use crate::types::{Name, Size};

impl Volume {
    /// `previous` is the state, which has what the host does not store.
    pub(super) fn from_resolved_volume(host: &Host, volume: &ResolvedVolume, previous: &Self) -> Result<Self> {
        // After a replacement, a state that differs from the record has the new file's format already.
        let is_current = |format: &DiskFormat| {
            volume.record.as_ref().is_none_or(|record| volume.is_replaced && record.format != *format)
        };
        let name = match previous.format.filter(is_current) {
            Some(format) => format.to_string(),
            None => volume.get_format(host)?,
        };
        let format = DiskFormat::from_value(&name.as_str().into()).with_context(|| {
            format!("it is a {name} image; convert it with `qemu-img convert -O qcow2`, and import the result")
        })?;
        let mut capacity_bytes = volume.get_capacity(&name);
        if previous.size > Some(Size::from_bytes(capacity_bytes)) {
            capacity_bytes = resize::find_snapshot_capacity(host, volume)?.unwrap_or(capacity_bytes);
        }
        let base = volume.definition.get_value("backingStore/path").filter(|_| format == DiskFormat::Qcow2);
        let base_volume_id = match base {
            Some(path) if previous.base_volume_id.as_deref() == Some(path) => Some(path.to_owned()),
            Some(path) => {
                let base = VolumeHandle::find_by_path(host, &usage::normalize_path(path))?;
                Some(base.map_or(Ok(path.to_owned()), |base| base.get_key())?)
            }
            None => None,
        };
        // The size of a partition or a logical volume is rounded up to whole cylinders or extents.
        let is_rounded = !volume.is_file() || previous.moved_capacity == Some(capacity_bytes);
        let rounded_up = previous.size.filter(|size| is_rounded && *size <= Size::from_bytes(capacity_bytes));
        let is_extended =
            rounded_up.is_some() && !volume.is_file() && (1..capacity_bytes).contains(&previous.capacity_bytes);
        // A moved volume has data that its inputs do not reproduce.
        let is_reproducible = volume.is_created_in_this_run(host) && previous.moved_capacity.is_none();
        if is_extended {
            let size = Size::from_bytes(capacity_bytes);
            host.context.log_warning(&format!(
                "it has grown to {size}; a running guest sees that once `size` is raised. Do that before \
                     you start a guest outside Pulumi, since the added range may contain the data of a deleted volume"
            ));
        }
        Ok(Self {
            host: None,
            name: Some(Name(volume.handle.get_name()?)),
            pool: Some(Name(volume.pool.get_name()?).into()),
            size: rounded_up.or(Some(Size::from_bytes(capacity_bytes))),
            format: Some(format),
            source: None,
            base_volume_id,
            clone_from: None,
            checksum: None,
            permissions: None,
            encryption: volume.secret.map(|secret_id| VolumeEncryption { secret_id }),
            extra_xml: None,
            is_locked: volume.has_luks_header() && volume.secret.is_none(),
            headers: None,
            path: volume.get_path().to_owned(),
            pool_id: volume.pool.get_uuid()?.to_string(),
            capacity_bytes,
            identity: previous.to_stored_volume(volume.get_key()).get_identity(host, volume),
            managed_since: previous.managed_since.or(previous.pool_id.is_empty().then(|| renames::get_run_start(host))),
            initial_mtime: previous
                .initial_mtime
                .clone()
                .or(volume.get_mtime().filter(|_| is_reproducible).map(str::to_owned)),
            exposed_bytes: previous.exposed_bytes.or(is_extended.then_some(previous.capacity_bytes)),
            sharing_hosts: previous.sharing_hosts.clone(),
            awaits_guest: volume.get_pending_origin().is_some(),
            lacks_import_mark: (previous.pool_id.is_empty() || previous.lacks_import_mark)
                && imports::lacks_import_mark(volume),
            ..*previous
        })
    }
}
