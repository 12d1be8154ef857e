//! The usage graph of a host: which guests and overlays depend on a volume, under any of its paths.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::file_index::{FileIndex, FileInfo, get_parent_directory};
use super::{DefinitionKind, DomainUsage, StorageReference, format_names, load_domains};
use crate::image::DiskFormat;
use crate::libvirt::{Host, parallel};
use crate::storage::lookup::ResolvedVolume;
use crate::storage::record::VolumeRecord;

/// Smaller files can be created within one clock tick, and then have equal timestamps.
const MIN_DISTINCTIVE_BYTES: u64 = 1 << 20;

pub struct UsageGraph {
    pub domains: Vec<Arc<DomainUsage>>,
    pub(super) files: FileIndex,
}

#[derive(Default)]
pub struct VolumeUsers<'a> {
    /// Every path or URL that references the volume.
    pub locations: BTreeSet<String>,
    /// The `locations` that were inferred from timestamps.
    links: BTreeSet<String>,
    pub references: Vec<(&'a DomainUsage, &'a StorageReference)>,
    /// The paths of the overlays whose direct backing file is the volume.
    pub overlays: BTreeSet<String>,
    /// The command that deletes the record of the first overlay that is known only from its record.
    record_removal_command: Option<String>,
}

/// A guest's current writable disk that has a given volume in its backing chain, or was pivoted from it.
pub struct UpperLayer<'a> {
    pub domain: &'a DomainUsage,
    pub disk: &'a StorageReference,
}

impl VolumeUsers<'_> {
    /// Formats the names of the guests whose references match `predicate`, for a message.
    pub fn describe_guests(&self, predicate: impl Fn(&DomainUsage, &StorageReference) -> bool) -> Option<String> {
        let selected = self.references.iter().filter(|(domain, reference)| predicate(domain, reference));
        let (names, locations): (BTreeSet<_>, BTreeSet<_>) =
            selected.map(|(domain, reference)| (&domain.name, &reference.location)).unzip();
        let guests = format_names("guest", names)?;
        Some(match locations.first().filter(|_| locations.iter().all(|path| self.links.contains(*path))) {
            Some(link) => {
                format!("{guests} (as `{link}`, which has the same timestamps; if that is another file, `touch` it)")
            }
            None => guests,
        })
    }

    pub fn describe_snapshots(&self) -> Option<String> {
        let snapshots = self.references.iter().filter_map(|(domain, reference)| match &reference.kind {
            DefinitionKind::Snapshot(name) => Some(format!("{}/{name}", domain.name)),
            _ => None,
        });
        format_names("snapshot", &snapshots.collect::<BTreeSet<_>>())
    }

    pub fn describe_overlays(&self) -> Option<String> {
        let overlays = format_names("overlay", &self.overlays)?;
        Some(match &self.record_removal_command {
            Some(command) => format!(
                "{overlays} (by a record, since its storage may only be unmounted; if that file has been \
                 deleted, run `{command}`)"
            ),
            None => overlays,
        })
    }
}

impl UsageGraph {
    /// Loads the full graph. The directories of `extra_paths` are scanned too.
    pub fn load_graph(host: &Host, extra_paths: &[&str]) -> Result<Self> {
        // The pools' directories do not depend on the domains.
        let (domains, _) = parallel::join(host, || load_domains(host), || FileIndex::load_index(host, &[], &[]))?;
        Ok(Self { files: FileIndex::load_index(host, &domains, extra_paths)?, domains })
    }

    /// The graph without a scan of files. It is complete for a volume that this run has created.
    pub fn load_without_files(host: &Host) -> Result<Self> {
        Ok(Self { domains: load_domains(host)?, files: FileIndex::load_created_overlays(host)? })
    }

    /// Loads the smallest graph that is complete for `volume`.
    pub fn load_for_volume(host: &Host, volume: &ResolvedVolume) -> Result<Self> {
        match volume.is_created_in_this_run(host) {
            true => Self::load_without_files(host),
            false => Self::load_graph(host, &Vec::from_iter(volume.get_detached_layer())),
        }
    }

    /// Fails if an overlay could be missing from the graph. `advice` ends the message.
    pub fn require_complete_scan(&self, advice: &str) -> Result<()> {
        let Some((path, error)) = self.files.find_failed_directory() else { return Ok(()) };
        bail!(
            "cannot tell whether `{path}` has a file that needs this volume: {error}\nRemove that cause and run again{advice}"
        )
    }

    pub fn get_file(&self, path: &str) -> Option<&FileInfo> {
        self.files.get_file(path)
    }

    /// The scanned entry of `volume` if that is current, since libvirt reads a pool's headers only in a refresh.
    pub(super) fn get_volume_file_info(&self, volume: &ResolvedVolume) -> FileInfo {
        let file = FileInfo::from_definition(&volume.definition);
        let scanned = self.get_file(&file.path).filter(|scanned| scanned.timestamps == file.timestamps);
        scanned.cloned().unwrap_or(file)
    }

    pub fn find_volume_users(&self, host: &Host, volume: &ResolvedVolume) -> Result<VolumeUsers<'_>> {
        let file = self.get_volume_file_info(volume);
        let (locations, mut links) = (volume.list_locations()?, BTreeSet::new());
        // The file may have changed since the scan, whose entries are consistent with each other.
        for version in [self.get_file(&file.path), Some(&file)].into_iter().flatten() {
            links.extend(self.find_links(host, version, &locations, || Ok(volume.is_created_by_provider()))?);
        }
        self.collect_users(host, locations, links)
    }

    /// The users of a `location` that need not belong to a volume.
    pub fn find_location_users(&self, host: &Host, location: &str) -> Result<VolumeUsers<'_>> {
        let locations = BTreeSet::from([location.to_owned()]);
        let find_links = |file| self.find_links(host, file, &locations, || is_created_by_provider(host, location));
        let links = self.get_file(location).map(find_links).transpose()?.unwrap_or_default();
        self.collect_users(host, locations, links)
    }

    pub(super) fn collect_users(
        &self,
        host: &Host,
        mut locations: BTreeSet<String>,
        links: BTreeSet<String>,
    ) -> Result<VolumeUsers<'_>> {
        locations.extend(links.iter().cloned());
        let references = self.list_references().filter(|(_, reference)| locations.contains(&reference.location));
        let is_overlay =
            |file: &&FileInfo| file.backing_file.as_ref().is_some_and(|base| locations.contains(&base.path));
        let mut candidates: Vec<_> = self.files.list_files().filter(is_overlay).collect();
        // A linked directory lists the same overlays again, and a message should use the path in their pool.
        candidates.sort_by_key(|file| !self.is_in_pool(&file.path));
        let (mut overlays, mut seen) = (BTreeSet::new(), HashSet::new());
        for file in candidates {
            if seen.insert((Path::new(&file.path).file_name(), &file.timestamps))
                && !self.is_raw_file(host, &file.path)?
            {
                overlays.insert(file.path.clone());
            }
        }
        let mut record_removal_command = None;
        for (path, _) in self.files.list_unlisted_overlays().filter(|(_, base)| locations.contains(base)) {
            record_removal_command.get_or_insert_with(|| VolumeRecord::format_removal_command(host, path));
            overlays.insert(path.clone());
        }
        Ok(VolumeUsers { references: references.collect(), overlays, record_removal_command, locations, links })
    }

    fn is_in_pool(&self, path: &str) -> bool {
        get_parent_directory(path).is_some_and(|parent| self.files.pool_directories.contains(parent))
    }

    pub(super) fn list_references(&self) -> impl Iterator<Item = (&DomainUsage, &StorageReference)> {
        self.domains.iter().flat_map(|domain| domain.references.iter().map(move |reference| (&**domain, reference)))
    }

    /// Whether the file at `path` is raw, so that any header in it is guest data and references no real backing file.
    fn is_raw_file(&self, host: &Host, path: &str) -> Result<bool> {
        let declared: Vec<_> = self.list_references().filter(|(_, disk)| disk.location == path).collect();
        if declared.iter().any(|(_, disk)| disk.format.as_deref().is_some_and(|format| format != "raw")) {
            return Ok(false);
        }
        let physical_bytes = self.get_file(path).map_or(0, |file| file.physical_bytes);
        Ok(match VolumeRecord::read_record(host, path)? {
            Some(record) => record.format == DiskFormat::Raw && physical_bytes >= record.raw_bytes,
            None => declared.iter().any(|(domain, disk)| disk.is_writable && !domain.handle.is_copy_domain()),
        })
    }

    /// The paths in use, other than `known_paths`, that resolve to `file`, which may be on another host.
    pub(super) fn find_links(
        &self,
        host: &Host,
        file: &FileInfo,
        known_paths: &BTreeSet<String>,
        is_file_created_by_provider: impl Fn() -> Result<bool>,
    ) -> Result<BTreeSet<String>> {
        if file.timestamps.is_none() || get_parent_directory(&file.path).is_none() {
            return Ok(BTreeSet::new());
        }
        let list_backing_entries = || self.files.list_files().filter_map(|other| other.backing_file.as_ref());
        let is_in_use = |path: &str| {
            self.list_references().any(|(_, reference)| reference.location == path)
                || list_backing_entries().any(|base| base.path == path)
        };
        let has_same_stat = |other: &&FileInfo| {
            other.timestamps == file.timestamps
                && other.physical_bytes == file.physical_bytes
                && other.fingerprint == file.fingerprint
        };
        let mut links = BTreeSet::new();
        for other in self.files.list_files().filter(has_same_stat) {
            if known_paths.contains(&other.path) || !is_in_use(&other.path) {
                continue;
            }
            let has_same_name = Path::new(&other.path).file_name() == Path::new(&file.path).file_name();
            let is_link = match (is_file_created_by_provider()?, is_created_by_provider(host, &other.path)?) {
                (true, true) => false,
                (false, false) => {
                    has_same_name
                        || (file.allocated_bytes >= MIN_DISTINCTIVE_BYTES
                            && other.allocated_bytes == file.allocated_bytes)
                        || (self.is_in_pool(&other.path) != self.is_in_pool(&file.path))
                }
                _ => has_same_name || other.allocated_bytes == file.allocated_bytes,
            };
            links.extend(is_link.then(|| other.path.clone()));
        }
        // A relative path that passes through a linked directory normalizes to one that does not exist.
        let unlisted = list_backing_entries().filter(|base| base.timestamps == file.timestamps);
        links.extend(unlisted.filter(|base| self.get_file(&base.path).is_none()).map(|base| base.path.clone()));
        Ok(links)
    }

    /// The guests' current writable disks that have one of `users.locations` in their backing chain.
    pub fn find_upper_layers<'a>(&'a self, host: &Host, users: &VolumeUsers) -> Result<Vec<UpperLayer<'a>>> {
        let (mut layers, mut pending) = (HashSet::new(), Vec::from_iter(users.overlays.iter().cloned()));
        while let Some(path) = pending.pop() {
            let layer_users = self.find_location_users(host, &path)?;
            pending.extend(layer_users.overlays.into_iter().filter(|overlay| !layers.contains(overlay)));
            layers.extend(layer_users.locations);
        }
        let is_upper_layer = |(domain, disk): &(&DomainUsage, &StorageReference)| {
            let is_declared_base = |base: &StorageReference| {
                base.kind == disk.kind && base.target == disk.target && users.locations.contains(&base.location)
            };
            layers.contains(&disk.location)
                || domain.references.iter().filter(|reference| !reference.is_top_layer).any(is_declared_base)
        };
        let disks = self.list_current_writable_disks().filter(is_upper_layer);
        Ok(disks.map(|(domain, disk)| UpperLayer { domain, disk }).collect())
    }

    /// The top layer of the disk whose source was the volume until an external snapshot. Other overlays are linked clones.
    pub fn find_snapshot_layer<'a>(&'a self, host: &Host, users: &VolumeUsers) -> Result<Option<UpperLayer<'a>>> {
        let was_attached = |UpperLayer { domain, .. }: &UpperLayer| {
            let written = domain.references.iter().filter(|disk| disk.is_writable).map(|disk| &disk.location);
            let attachments = domain.list_attachments(host);
            attachments
                .iter()
                .map(|attached| &attached.location)
                .chain(written)
                .any(|path| users.locations.contains(path))
        };
        Ok(self.find_upper_layers(host, users)?.into_iter().find(was_attached))
    }

    /// The disks that the provider attached as the volume, and that a block copy or commit has pivoted to another file.
    pub fn find_pivoted_disks<'a>(&'a self, host: &Host, users: &VolumeUsers) -> Result<Vec<UpperLayer<'a>>> {
        let is_pivoted = |(domain, disk): &(&DomainUsage, &StorageReference)| {
            let attachments = domain.list_attachments(host);
            let attachment = attachments.iter().find(|attached| Some(&attached.target) == disk.target.as_ref());
            attachment.is_some_and(|attached| users.locations.contains(&attached.location))
                && !users.locations.contains(&disk.location)
                && attachments.iter().all(|attached| attached.location != disk.location)
        };
        let mut pivoted: Vec<_> = self.list_current_writable_disks().filter(is_pivoted).collect();
        if !pivoted.is_empty() {
            let layers = self.find_upper_layers(host, users)?;
            pivoted.retain(|(_, disk)| layers.iter().all(|layer| layer.disk.location != disk.location));
        }
        Ok(pivoted.into_iter().map(|(domain, disk)| UpperLayer { domain, disk }).collect())
    }

    /// The writable disks in the live definitions of running guests and the persistent definitions of stopped ones.
    fn list_current_writable_disks(&self) -> impl Iterator<Item = (&DomainUsage, &StorageReference)> {
        self.list_references().filter(|(domain, disk)| {
            let kind =
                if domain.handle.was_running_at_lookup() { DefinitionKind::Live } else { DefinitionKind::Persistent };
            disk.is_writable && disk.kind == kind
        })
    }
}

pub fn is_created_by_provider(host: &Host, path: &str) -> Result<bool> {
    Ok(VolumeRecord::read_record(host, path)?.is_some_and(|record| record.is_created))
}
