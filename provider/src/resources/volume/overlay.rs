//! Creates a volume from `baseVolumeId`.

use anyhow::{Result, bail, ensure};

use super::builder::VolumeBuilder;
use super::{Volume, creation};
use crate::image::DiskFormat;
use crate::storage::lookup::ResolvedVolume;
use crate::storage::usage;
use crate::storage::usage::{DefinitionKind, FileInfo, UsageGraph};

impl VolumeBuilder<'_> {
    pub(super) fn create_overlay(&self, key: &str) -> Result<()> {
        let host = self.operation.host;
        let base = ResolvedVolume::resolve_reference(host, key, Volume::KEYS.base_volume_id)?;
        ensure!(
            !base.is_encrypted(host)?,
            "`baseVolumeId`: an encrypted volume cannot be a backing file; use an unencrypted one, \
             and set `encryption` here"
        );
        ensure!(
            base.is_file() || base.is_block_device(),
            "`baseVolumeId`: a backing file must be a file or a device of the hypervisor; put the \
             image into a file-based pool"
        );
        let _lock = usage::lock_volumes(host, [(base.get_path(), false)])?;
        let graph = UsageGraph::load_for_volume(host, &base)?;
        let users = graph.find_volume_users(host, &base)?;
        let writers = users.describe_guests(|domain, disk| {
            disk.is_writable && !matches!(disk.kind, DefinitionKind::Snapshot(_)) && !domain.handle.is_copy_domain()
        });
        if let Some(guests) = writers {
            bail!(
                "`baseVolumeId`: `{key}` is a writable disk of {guests}, and a write to it would corrupt the overlay. \
                 Detach it there or make it `readOnly`, or copy it with `cloneFrom` while the guest is stopped"
            );
        }
        base.require_current_data(host, &graph, &users)?;
        base.reject_stale_extension(host)?;
        let format = base.get_verified_format(host)?;
        base.record_first_use(host, &format)?;
        let overlay =
            self.prepare_definition(DiskFormat::Qcow2, self.resolve_size(base.get_capacity(&format), "base")?);
        let overlay =
            overlay.with_value("backingStore/path", base.get_path()).with_value("backingStore/format/@type", format);
        let path = creation::create_empty_volume(self.operation, self.pool, &overlay)?;
        usage::add_overlay(host, FileInfo::from_definition(&overlay.with_value("target/path", path)))
    }
}
