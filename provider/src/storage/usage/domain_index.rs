//! The storage that the domains of a host refer to, in every definition that they can run with.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use uuid::Uuid;

use super::{ScanAge, normalize_path};
use crate::libvirt::{DomainHandle, Host, ObjectHandle, PoolHandle, parallel};
use crate::storage::attachments::Attachment;
use crate::storage::snapshot_journal::Journal;
use crate::storage::{access, attachments};
use crate::xml::Element;

#[derive(Clone, PartialEq)]
pub enum DefinitionKind {
    Live,
    /// Includes the definition in a managed save.
    Persistent,
    Snapshot(String),
}

/// One file, device or network disk in one definition.
pub struct StorageReference {
    pub kind: DefinitionKind,
    /// A normalized path, a URL, or `pool/name` for a volume of a pool that is not file-based.
    pub location: String,
    /// The disk's target device. `None` for other files, such as a kernel or NVRAM.
    pub target: Option<String>,
    pub format: Option<String>,
    /// False for a backing file.
    pub is_top_layer: bool,
    pub is_writable: bool,
    pub is_shareable: bool,
}

impl StorageReference {
    /// The target device, or an empty string for a file that is not a disk.
    pub fn get_target(&self) -> &str {
        self.target.as_deref().unwrap_or_default()
    }

    /// Whether a running guest has it as a writable disk.
    pub fn is_live_writer(&self) -> bool {
        self.kind == DefinitionKind::Live && self.is_writable
    }

    /// Whether it is a writable raw disk, whose guest can write any image header.
    pub fn is_raw_writer(&self) -> bool {
        self.is_writable && self.format.as_deref() == Some("raw")
    }
}

pub struct DomainUsage {
    pub handle: DomainHandle,
    pub uuid: Uuid,
    pub name: String,
    pub references: Vec<StorageReference>,
    attachments: Vec<Attachment>,
}

impl DomainUsage {
    /// The attachments in the domain's metadata, or else those in this run's state.
    pub fn list_attachments(&self, host: &Host) -> Vec<Attachment> {
        match self.attachments.is_empty() {
            true => attachments::get_stored_attachments(host, self.uuid),
            false => self.attachments.clone(),
        }
    }
}

#[derive(Default)]
struct DomainCache {
    /// Locked during a scan, so that concurrent requests share it.
    index: Mutex<DomainIndex>,
    invalidated: Mutex<HashSet<Uuid>>,
}

#[derive(Default)]
struct DomainIndex {
    domains: HashMap<Uuid, Arc<DomainUsage>>,
    age: ScanAge,
}

/// Makes the next query reread the domain `uuid`, after this process has changed it.
pub fn invalidate_domain(host: &Host, uuid: Uuid) -> Result<()> {
    host.get_cache::<DomainCache>()?.invalidated.lock().insert(uuid);
    Ok(())
}

/// Until the index expires, only the domains that are new, started, stopped or invalidated are read.
pub fn load_domains(host: &Host) -> Result<Vec<Arc<DomainUsage>>> {
    let (cache, handles) = (host.get_cache::<DomainCache>()?, DomainHandle::list_domains(host, false)?);
    let mut index = cache.index.lock();
    let is_expired = index.age.reset_if_expired();
    let invalidated = std::mem::take(&mut *cache.invalidated.lock());
    index.domains.retain(|uuid, _| !is_expired && !invalidated.contains(uuid));

    let (mut domains, mut outdated) = (Vec::new(), Vec::new());
    for handle in handles {
        match index.domains.get(&handle.get_uuid()?) {
            Some(cached) if cached.handle.get_runtime_id() == handle.get_runtime_id() => domains.push(cached.clone()),
            _ => outdated.push(handle),
        }
    }
    let read_outdated = || read_domains(host, outdated);
    for domain in
        if is_expired { index.age.measure_scan(read_outdated) } else { read_outdated() }?.into_iter().map(Arc::new)
    {
        index.domains.insert(domain.uuid, domain.clone());
        domains.push(domain);
    }
    Ok(domains)
}

/// The bulk statistics call would omit NVRAM, snapshots, formats and a running guest's persistent definition.
fn read_domains(host: &Host, handles: Vec<DomainHandle>) -> Result<Vec<DomainUsage>> {
    if handles.is_empty() {
        return Ok(Vec::new());
    }
    let read_current = |handle: &DomainHandle| {
        let (live, persistent) =
            (if handle.was_running_at_lookup() { handle.get_live_xml()? } else { None }, handle.get_persistent_xml()?);
        let mut references = Vec::new();
        for (kind, definition) in [(DefinitionKind::Live, &live), (DefinitionKind::Persistent, &persistent)] {
            if let Some(definition) = definition {
                references.extend(list_references(host, definition, &kind)?);
            }
        }
        Ok((references, persistent.as_ref().map(attachments::read_attachments).unwrap_or_default()))
    };
    let (current, mut stored) = parallel::join(
        host,
        || parallel::map(host, &handles, read_current),
        || read_stored_definitions(host, &handles),
    )?;
    let build_usage = |(handle, (mut references, attachments)): (DomainHandle, (Vec<_>, _))| {
        let uuid = handle.get_uuid()?;
        references.extend(stored.remove(&uuid).unwrap_or_default());
        Ok(DomainUsage { uuid, name: handle.get_name()?, handle, references, attachments })
    };
    handles.into_iter().zip(current).map(build_usage).collect()
}

/// Whether the definition `snapshot` has the data of the disk `target`.
pub fn is_disk_captured(snapshot: &Element, target: &str) -> bool {
    matches!(snapshot.get_value(&format!("disks/disk[@name={target}]/@snapshot")), Some("internal" | "external"))
}

/// The references in the snapshots and managed saves of `handles`.
fn read_stored_definitions(host: &Host, handles: &[DomainHandle]) -> Result<HashMap<Uuid, Vec<StorageReference>>> {
    let list_uuids =
        |handles: Vec<DomainHandle>| handles.iter().map(ObjectHandle::get_uuid).collect::<Result<HashSet<_>>>();
    let (with_snapshots, with_managed_save) = host.join_if_high_latency(
        || list_uuids(DomainHandle::list_with_snapshots(host)?),
        || list_uuids(DomainHandle::list_with_managed_save(host)?),
    )?;
    let mut selected = Vec::new();
    for handle in handles {
        let uuid = handle.get_uuid()?;
        if with_snapshots.contains(&uuid) || with_managed_save.contains(&uuid) {
            selected.push((uuid, handle));
        }
    }
    let read_references = |(uuid, handle): &(Uuid, &DomainHandle)| {
        let mut references = Vec::new();
        let (snapshots, persistent) =
            host.join_if_high_latency(|| handle.list_snapshots(|_| true), || handle.get_persistent_xml())?;
        let journal = Journal::from_definition(&persistent.unwrap_or_default()).unwrap_or_default();
        for snapshot in snapshots {
            let name = snapshot.get_value("name").unwrap_or_default();
            // The provider's revert keeps the present definition, so it needs only the disks that were captured.
            let is_needed = |reference: &StorageReference| {
                !journal.is_managed(name) || is_disk_captured(&snapshot, reference.get_target())
            };
            let definitions = ["domain", "inactiveDomain"].into_iter().flat_map(|name| snapshot.find_all(name));
            for definition in definitions.chain(snapshot.find_all("disks")) {
                let kind = DefinitionKind::Snapshot(name.to_owned());
                references.extend(list_references(host, definition, &kind)?.into_iter().filter(is_needed));
            }
        }
        if with_managed_save.contains(uuid)
            && let Some(definition) = handle.get_managed_save_definition()?
        {
            references.extend(list_references(host, &definition, &DefinitionKind::Persistent)?);
        }
        Ok((*uuid, references))
    };
    Ok(parallel::map(host, &selected, read_references)?.into_iter().collect())
}

/// The storage that `definition` references. Each disk's layers are ordered from top to bottom.
pub fn list_references(host: &Host, definition: &Element, kind: &DefinitionKind) -> Result<Vec<StorageReference>> {
    let build_reference = |location: String| StorageReference {
        kind: kind.clone(),
        location,
        target: None,
        format: None,
        is_top_layer: true,
        is_writable: false,
        is_shareable: false,
    };
    let mut references = Vec::new();
    for disk in definition.find_all("devices/disk") {
        for (depth, layer) in access::list_layers(disk).enumerate() {
            let Some(source) = layer.find_all("source").pop() else { continue };
            let Some(location) = resolve_location(host, source)? else { continue };
            references.push(StorageReference {
                target: disk.get_value("target/@dev").map(str::to_owned),
                format: access::get_layer_format(layer).map(str::to_owned),
                is_top_layer: depth == 0,
                is_writable: depth == 0 && access::is_writable(disk),
                is_shareable: disk.has_path("shareable"),
                ..build_reference(location)
            });
        }
    }
    // Among these are block copy destinations, data files and a snapshot's new layers.
    let mut locations = Vec::new();
    for source in definition.find_descendants("source") {
        locations.extend(resolve_location(host, source)?);
    }
    let boot_files = ["kernel", "initrd", "loader", "nvram", "varstore/@path", "dtb"]
        .map(|name| definition.get_value(&format!("os/{name}")));
    let entries = definition.find_all("sysinfo/entry").into_iter().map(|entry| entry.get_attribute("file"));
    let nvdimms = definition.find_all("devices/memory/source/path").into_iter().map(|path| Some(path.get_text()));
    let arguments = definition
        .find_all("qemu:commandline/qemu:arg")
        .into_iter()
        .filter_map(|argument| argument.get_attribute("value"));
    let options = arguments.flat_map(|value| value.split(',')).map(|option| option.strip_prefix("file="));
    let paths = boot_files.into_iter().chain(entries).chain(nvdimms).chain(options).flatten();
    locations.extend(paths.filter(|path| path.starts_with('/')).map(normalize_location));
    locations.retain(|location| references.iter().all(|reference| reference.location != *location));
    references.extend(locations.into_iter().map(build_reference));
    Ok(references)
}

fn resolve_location(host: &Host, source: &Element) -> Result<Option<String>> {
    let Some((pool, name)) = source.get_attribute("pool").zip(source.get_attribute("volume")) else {
        return Ok(access::get_source_location(source).map(|location| normalize_location(&location)));
    };
    let directory = PoolHandle::find_by_name(host, pool)?.map(|pool| pool.get_directory(host)).transpose()?.flatten();
    Ok(Some(normalize_path(&format!("{}/{name}", directory.as_deref().unwrap_or(pool)))))
}

/// Normalizes a path, and converts `/dev/mapper/vg-lv` to `/dev/vg/lv`, under which a `logical` pool lists the device.
fn normalize_location(location: &str) -> String {
    let path = normalize_path(location);
    // The device mapper doubles a hyphen inside either name.
    let mapped_name = ["/dev/mapper/", "/dev/disk/by-id/dm-name-"].iter().find_map(|prefix| path.strip_prefix(prefix));
    let escaped = mapped_name.map(|name| name.replace("--", "\0"));
    match escaped.as_ref().and_then(|name| name.split_once('-')) {
        Some((group, volume)) => format!("/dev/{group}/{volume}").replace('\0', "-"),
        None => path,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_mapper_paths_normalize_to_logical_volume_paths() {
        let paths = ["/dev/mapper/vg--a-web--1", "/dev/mapper/mpatha", "/srv//a/../b"].map(normalize_location);
        assert_eq!(paths, ["/dev/vg-a/web-1", "/dev/mapper/mpatha", "/srv/b"]);
    }
}
