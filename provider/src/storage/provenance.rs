//! Who created a volume, whether it has its guest's latest data, and the record updates that track both.

use anyhow::{Result, bail, ensure};
use property_schema::PropertyType;

use super::lookup::ResolvedVolume;
use super::record::{Ownership, VolumeRecord};
use super::snapshot_names::is_snapshot_file;
use super::usage::{UpperLayer, UsageGraph, VolumeUsers, normalize_path};
use crate::image::DiskFormat;
use crate::libvirt::{Host, directory};

impl ResolvedVolume {
    pub fn is_created_by_provider(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.is_created)
    }

    pub fn get_identity(&self) -> Option<&str> {
        self.record.as_ref().map(|record| record.identity.as_str())
    }

    pub fn is_created_in_this_run(&self, host: &Host) -> bool {
        host.get_managed_volume(self.get_key()).is_some_and(|managed| managed.is_created_in_this_run)
    }

    pub fn get_detached_layer(&self) -> Option<&str> {
        self.record.as_ref()?.detached_layer.as_deref()
    }

    /// Fails if this stack's state has an earlier volume at this path.
    pub fn reject_foreign_volume(&self, host: &Host) -> Result<()> {
        if let (Some(managed), Some(record)) = (host.get_managed_volume(self.get_key()), &self.record)
            && record.get_ownership(&managed.urn, managed.identity.as_deref()) == Ownership::Foreign
        {
            bail!(
                "this stack's volume `{}` has been deleted, and the one at that path belongs to `{}`. Run `pulumi \
                 refresh`, and give the Volume another `name`",
                self.get_path(),
                record.owner
            );
        }
        Ok(())
    }

    /// Fails if a clone or an overlay would lack what the volume's guest has written.
    pub fn require_current_data(&self, host: &Host, graph: &UsageGraph, users: &VolumeUsers) -> Result<()> {
        if let Some(UpperLayer { domain, disk }) = graph.find_snapshot_layer(host, users)? {
            ensure!(
                !is_snapshot_file(&disk.location),
                "`{}` lacks what the guest `{}` has written since a DomainSnapshot. Delete that in an earlier run, or \
                 use a Volume that has this one as its `cloneFrom`",
                self.get_path(),
                domain.name
            );
            // Without `--base`, the commit would write into a backing file that other guests share.
            let commit =
                ["blockcommit", &domain.name, disk.get_target(), "--base", self.get_path(), "--active", "--pivot"];
            bail!(
                "`{}` lacks what the guest `{}` has written to the external snapshot `{}`. Merge that first, while the \
                 guest runs, with `{}`",
                self.get_path(),
                domain.name,
                disk.location,
                host.format_virsh_command(&commit)
            );
        }
        self.reject_superseded_volume(host, graph, users, None)
    }

    /// Fails if a guest has written to another file instead of this volume. `users` are its users in `graph`. The
    /// domain `ignored_uuid` is skipped, since its own drift check covers it.
    pub fn reject_superseded_volume(
        &self,
        host: &Host,
        graph: &UsageGraph,
        users: &VolumeUsers,
        ignored_uuid: Option<&str>,
    ) -> Result<()> {
        let (path, pivots) = (self.get_path(), graph.find_pivoted_disks(host, users)?);
        if let Some(UpperLayer { domain, disk }) =
            pivots.iter().find(|pivot| Some(&*pivot.domain.uuid.to_string()) != ignored_uuid)
        {
            bail!(
                "`{path}` is outdated: after a change outside Pulumi, the guest `{}` writes to `{}` instead. Use that file. \
                 To use this volume anyway, first set that Domain's disk to its current file, and apply any other edit \
                 to it, such as of `title`",
                domain.name,
                disk.location
            );
        }
        let Some(layer) = self.get_detached_layer() else { return Ok(()) };
        let advice = match directory::check_file_exists(host, layer)? {
            Some(false) => return Ok(()),
            Some(true) => "delete or move that file".to_owned(),
            None => format!("run `{}`", VolumeRecord::format_removal_command(host, path)),
        };
        bail!(
            "`{path}` is outdated: after a change outside Pulumi, its guest wrote to `{layer}`. Use that file instead. To \
             roll back to this volume's older data, {advice}"
        )
    }

    /// Writes the record of a volume that this stack manages, if the record is missing or has a previous owner.
    /// `format` is the format in which the volume is being opened.
    pub fn record_first_use(&self, host: &Host, format: &str) -> Result<()> {
        let Some(managed) = host.get_managed_volume(self.get_key()) else { return Ok(()) };
        let record = match &self.record {
            None => {
                let recorded_format = managed.trusted_format.map_or(format.into(), |trusted| trusted.to_string());
                // A guest may have written the header of a volume that is opened as raw.
                self.build_adopted_record(&managed.urn, recorded_format).map(|record| VolumeRecord {
                    backing_path: record.backing_path.filter(|_| format != "raw"),
                    raw_bytes: managed.exposed_bytes.filter(|_| self.is_block_device()).unwrap_or(record.raw_bytes),
                    ..record
                })
            }
            Some(record) if record.owner != managed.urn && managed.identity.as_ref() == Some(&record.identity) => {
                Some(record.clone())
            }
            Some(_) => None,
        };
        let Some(record) = record else { return Ok(()) };
        let record = VolumeRecord { identity: managed.identity.unwrap_or(record.identity), ..record };
        VolumeRecord::update_record(host, self.get_path(), |current| {
            Some(VolumeRecord { owner: managed.urn, ..current.unwrap_or(record) })
        })
    }

    /// Records the file `layer` that a guest has written instead of this volume, or clears it for `None`.
    /// `format` is the format in which the guest opened the volume.
    pub fn record_detached_layer(&self, host: &Host, format: Option<DiskFormat>, layer: Option<&str>) -> Result<()> {
        let record = match &self.record {
            Some(record) => Some(record.clone()),
            None => self.build_requester_record(host, format)?,
        };
        VolumeRecord::update_record(host, self.get_path(), |current| {
            current.or(record).map(|record| VolumeRecord { detached_layer: layer.map(str::to_owned), ..record })
        })
    }

    /// `None` if the volume's format cannot be verified.
    pub fn build_probed_record(&self, host: &Host) -> Option<VolumeRecord> {
        self.build_requester_record(host, None).ok().flatten()
    }

    /// A record whose owner is the resource of this request. `format` defaults to the verified format.
    fn build_requester_record(&self, host: &Host, format: Option<DiskFormat>) -> Result<Option<VolumeRecord>> {
        let format = format.map_or_else(|| self.get_verified_format(host), |format| Ok(format.to_string()))?;
        Ok(self.build_adopted_record(host.context.urn(), format))
    }

    fn build_adopted_record(&self, owner: &str, format: String) -> Option<VolumeRecord> {
        let mut record = VolumeRecord::new(owner, DiskFormat::from_value(&format.as_str().into())?, false);
        match record.format {
            DiskFormat::Raw => record.raw_bytes = self.get_capacity("raw"),
            DiskFormat::Qcow2 => {
                record.backing_path = self.definition.get_value("backingStore/path").map(normalize_path)
            }
        }
        Some(record)
    }
}
