//! Converts between volume ids and disk `<source>` elements.

use anyhow::{Result, bail, ensure};

use super::{DomainDisk, find_by_target, network};
use crate::libvirt::{Host, ObjectHandle, PoolHandle, VolumeHandle, parallel};
use crate::resources::domain::Domain;
use crate::storage::lookup::ResolvedVolume;
use crate::storage::usage::normalize_path;
use crate::storage::{access, usage, volume_ids};
use crate::xml;
use crate::xml::Element;

pub fn get_disk_location(disk: &Element) -> Option<String> {
    access::get_source_location(disk.find_all("source").first()?)
}

/// Adds the volume id and the secret id to each disk of `view`.
pub fn annotate_volume_ids(host: &Host, view: &mut Element, previous: &Domain) -> Result<()> {
    // Known ids save a lookup, and a deleted volume is drift of its own resource. A file's path is its key.
    let disks =
        previous.disks.iter().flatten().filter_map(|disk| Some((disk.volume_id.as_deref()?, disk.get_location())));
    let known: Vec<_> = disks.chain(previous.cloud_init_disk_id.as_deref().map(|id| (id, None))).collect();
    for disk in view
        .get_or_insert("devices")
        .iter_children_mut()
        .filter(|device| ["disk", "seed"].contains(&device.name.as_str()))
    {
        network::annotate_secret_id(host, disk)?;
        hide_snapshot_layers(host, disk, previous.list_disks())?;
        let location = get_disk_location(disk);
        let is_match = |(id, previous_location): &&(&str, Option<String>)| {
            location.is_some() && [Some(*id), previous_location.as_deref()].contains(&location.as_deref())
        };
        let volume = match (
            known.iter().find(is_match),
            &location,
            disk.get_value("source/@pool").zip(disk.get_value("source/@volume")),
        ) {
            (Some((id, _)), ..) => Some((*id).to_owned()),
            (_, Some(path), _) if path.starts_with('/') => {
                VolumeHandle::find_by_path(host, path)?.map(|volume| volume.get_key()).transpose()?
            }
            (_, Some(_), _) => find_network_volume_id(
                host,
                disk,
                known.iter().filter(|(_, previous_location)| previous_location.is_none()).map(|(id, _)| *id),
            )?,
            (_, None, Some((pool, name))) => match PoolHandle::find_by_name(host, pool)? {
                Some(pool) if pool.is_running()? => {
                    pool.find_volume(name)?.map(|volume| volume.get_key()).transpose()?
                }
                _ => None,
            },
            (_, None, None) => None,
        };
        if let Some(key) = volume {
            disk.set_value("@volumeId", key);
        }
    }
    Ok(())
}

/// Replaces the source of `disk` by that of the `stored` disk with its target, if that is in its backing chain.
fn hide_snapshot_layers(host: &Host, disk: &mut Element, stored: &[DomainDisk]) -> Result<()> {
    let is_overlay = disk.get_attribute("device") != Some("cdrom") && disk.get_value("driver/@type") == Some("qcow2");
    let Some(top) = disk.get_value("source/@file").filter(|_| is_overlay).map(normalize_path) else { return Ok(()) };
    let is_stored =
        stored.iter().any(|candidate| candidate.get_location().is_some_and(|path| normalize_path(&path) == top));
    let declared = find_by_target(stored, disk.get_value("target/@dev")).filter(|_| !is_stored);
    let location = declared.map(|declared| declared.resolve_location(host)).transpose()?.flatten();
    let Some((declared, location)) = declared.zip(location).filter(|(_, location)| *location != top) else {
        return Ok(());
    };
    // An overlay that the provider attached in an interrupted run is not a snapshot.
    if usage::is_created_by_provider(host, &top)? {
        return Ok(());
    }
    let is_declared_layer =
        |layer: &Element| get_disk_location(layer).is_some_and(|path| normalize_path(&path) == location);
    let defined_layer = disk.find_descendants("backingStore").find(|layer| is_declared_layer(layer));
    let format = match defined_layer.map(|layer| layer.get_value("format/@type").map(str::to_owned)) {
        Some(format) => Some(format),
        None => match usage::list_backing_files(host, &top)? {
            Some(chain) => chain.into_iter().find(|file| file.path == location).map(|file| file.format),
            // A refresh while the storage is unmounted must not turn a snapshot into drift.
            None => Some(declared.format.map(|format| format.to_string())),
        },
    };
    let Some(format) = format else { return Ok(()) };
    let mut source = Element::new("source");
    let (kind, attribute) = if location.starts_with("/dev/") { ("block", "dev") } else { ("file", "file") };
    source.set_attribute(attribute, &declared.get_location().unwrap_or(location));
    disk.replace_children(|part| part.name == "source", vec![source]);
    disk.set_value("@type", kind);
    disk.set_value("driver/@type", format.as_deref().unwrap_or("raw"));
    Ok(())
}

/// The one of `ids` that is the source of the network `disk`. libvirt cannot look up a volume by URL.
fn find_network_volume_id<'a>(
    host: &Host,
    disk: &Element,
    ids: impl Iterator<Item = &'a str>,
) -> Result<Option<String>> {
    for id in ids.filter(|id| !id.starts_with('/')) {
        for volume in volume_ids::find_matching_volumes(host, id)? {
            if volume.list_locations()?.contains(&get_disk_location(disk).unwrap_or_default()) {
                return Ok(Some(id.to_owned()));
            }
        }
    }
    Ok(None)
}

/// Completes the source, type and format of each disk that is new or has a new source.
pub fn resolve_disks(host: &Host, devices: &mut Element) -> Result<()> {
    let disks = parallel::map(host, &devices.find_all("disk"), |disk| resolve_disk(host, disk))?;
    devices.replace_children(|device| device.name == "disk", disks);
    Ok(())
}

/// The element of `disk` for a preview. `None` if its volume or its file's pool does not exist yet.
pub fn resolve_disk_for_preview(host: &Host, disk: &DomainDisk) -> Result<Option<Element>> {
    let mut element = xml::render_object(disk, Element::new("disk"));
    let find_volume = |id: &str| {
        volume_ids::find_matching_volumes(host, id).map(|mut volumes| volumes.pop().filter(|_| volumes.is_empty()))
    };
    match (element.remove_attribute("volumeId"), &disk.file) {
        (Some(id), _) => {
            find_volume(&id)?.map(|volume| volume.set_as_disk_source(host, &mut element).map(|()| element)).transpose()
        }
        (None, Some(path)) if disk.format.is_none() => match ResolvedVolume::find_by_path(host, path)? {
            Some(volume) => Ok(Some(element.with_value("driver/@type", volume.get_verified_format(host)?))),
            None => Ok(None),
        },
        _ => Ok(Some(element)),
    }
}

fn resolve_disk(host: &Host, disk: &Element) -> Result<Element> {
    let mut disk = disk.clone();
    if let Some(key) = disk.remove_attribute("volumeId") {
        let input =
            if super::is_seed_drive(&disk) { Domain::KEYS.cloud_init_disk_id } else { DomainDisk::KEYS.volume_id };
        let volume = ResolvedVolume::resolve_reference(host, &key, input)?;
        // Any ISO image is accepted, whatever created it. Its format is raw.
        ensure!(
            !super::is_seed_drive(&disk) || volume.get_format(host)? == "raw",
            "`{input}`: the volume `{key}` is not an ISO image; pass the `id` of a CloudInitDisk"
        );
        volume.set_as_disk_source(host, &mut disk)?;
    }
    network::resolve_auth(host, &mut disk)?;
    if !disk.has_path("driver/@type") {
        disk.set_value("driver/@type", detect_format(host, &disk)?);
    }
    if !disk.has_path("@type") {
        disk.set_value("@type", "file");
    }
    Ok(disk)
}

fn detect_format(host: &Host, disk: &Element) -> Result<String> {
    let Some(file) = disk.get_value("source/@file") else { return Ok("raw".to_owned()) };
    match ResolvedVolume::find_by_path(host, file)? {
        Some(volume) => volume.get_verified_format(host),
        None if disk.get_attribute("device") == Some("cdrom") => Ok("raw".to_owned()),
        None => bail!("`{file}` is in no pool, so libvirt cannot detect its format; set the disk's `format`"),
    }
}
