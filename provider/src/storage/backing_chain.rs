//! Grants a guest under AppArmor read access to the backing files of its overlays.
//!
//! `virt-aa-helper` generates a domain's profile, and adds a backing file only if its own profile allows reading both
//! that file and the overlay. The others are added as [`readable_files`]. A `<backingStore>` in the disk itself would
//! override the qcow2 header, and expose wrong data once the overlay is flattened or recreated outside libvirt.

use std::collections::BTreeSet;
use std::iter::successors;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::format::HEADER_BYTES;
use super::lookup::ResolvedVolume;
use super::usage::{DefinitionKind, FileInfo, normalize_path};
use super::{access, pool_constraints, usage};
use crate::image;
use crate::image::DiskFormat;
use crate::libvirt::{DomainHandle, Host, ObjectHandle, readable_files};
use crate::storage::pool_type::PoolType;
use crate::xml::Element;

/// The common pool paths that libvirt's stock profile for `virt-aa-helper` allows.
const AA_HELPER_DIRECTORIES: [&str; 5] = ["/var/lib/libvirt/images/", "/media/", "/mnt/", "/opt/", "/srv/"];
const AA_HELPER_SUFFIXES: [&str; 4] = [".qcow2", ".qcow", ".img", ".raw"];
/// libvirt's limit.
const MAX_CHAIN_LENGTH: usize = 200;

struct BackingLayer {
    path: String,
    format: String,
}

pub fn has_apparmor(host: &Host) -> Result<bool> {
    Ok(host.get_capabilities()?.find_all("host/secmodel/model").iter().any(|model| model.get_text() == "apparmor"))
}

/// Whether root may be unable to read `volume`, as under `root_squash`.
fn may_be_unreadable_by_root(host: &Host, volume: &ResolvedVolume) -> Result<bool> {
    let is_remote = pool_constraints::get_pool_type(host, &volume.pool)? == Some(PoolType::Netfs);
    Ok(is_remote && !access::has_world_permission(&volume.definition, access::READ))
}

fn is_readable_by_aa_helper(host: &Host, path: &str) -> Result<bool> {
    let is_allowed = AA_HELPER_DIRECTORIES.iter().any(|directory| path.starts_with(directory))
        || (AA_HELPER_SUFFIXES.iter().any(|suffix| path.ends_with(suffix)) && !path.starts_with("/dev/"));
    Ok(is_allowed
        && !ResolvedVolume::find_by_path(host, path)?
            .map_or(Ok(false), |volume| may_be_unreadable_by_root(host, &volume))?)
}

/// The backing files of the qcow2 file at `path`, from top to bottom. `None` if a header cannot be read or verified.
fn read_verified_chain(host: &Host, path: &str) -> Result<Option<Vec<BackingLayer>>> {
    let (mut chain, mut path) = (Vec::new(), path.to_owned());
    while chain.len() < MAX_CHAIN_LENGTH {
        let layer = match read_backing_layer(host, &path) {
            Ok(Some(layer)) => layer,
            Ok(None) => return Ok(Some(chain)),
            Err(error) if host.was_connection_lost() || host.context.check_cancellation().is_err() => {
                return Err(error);
            }
            Err(_) => break,
        };
        let is_raw = layer.format == "raw";
        path.clone_from(&layer.path);
        chain.push(layer);
        if is_raw {
            return Ok(Some(chain));
        }
    }
    Ok(None)
}

/// The backing file of the file at `path`, which a disk or a verified header declares to be qcow2.
fn read_backing_layer(host: &Host, path: &str) -> Result<Option<BackingLayer>> {
    let split_backing_file = |file: FileInfo| file.backing_file.map(|backing| (Some(backing.path), backing.format));
    let backing_file = match ResolvedVolume::find_by_path(host, path)? {
        Some(volume) => {
            let is_raw = volume.record.as_ref().is_some_and(|record| record.format == DiskFormat::Raw);
            ensure!(volume.is_file() && !is_raw, "`{path}` is a raw volume");
            volume.verify_declared_format(host, "qcow2")?;
            if volume.is_created_in_this_run(host) || may_be_unreadable_by_root(host, &volume)? {
                split_backing_file(FileInfo::from_definition(&volume.definition))
            } else {
                // libvirt's own probe dates from the pool's last refresh.
                let header = volume.handle.download_header(host, HEADER_BYTES)?;
                ensure!(image::is_qcow2(&header), "`{path}` has no qcow2 header");
                let name = image::read_sole_backing_name(&header).map(str::to_owned);
                image::has_external_file(&header).then(|| (name, read_backing_format(&header)))
            }
        }
        None => {
            let writes_raw =
                |disk: &usage::StorageReference| disk.is_raw_writer() && disk.location == normalize_path(path);
            let has_raw_writer =
                usage::load_domains(host)?.iter().any(|domain| domain.references.iter().any(writes_raw));
            ensure!(!has_raw_writer, "a guest can have written the header of `{path}`");
            split_backing_file(usage::read_file_info(host, path)?.context("the file is not listed")?)
        }
    };
    let Some((name, format)) = backing_file else { return Ok(None) };
    // QEMU parses a relative name with a colon as a URL.
    let name =
        name.filter(|name| name.starts_with('/') || !name.contains(':')).context("the backing file is remote")?;
    let format = format.filter(|format| ["raw", "qcow2"].contains(&format.as_str())).context("unsupported format")?;
    // `..` is kept, since it may follow a symbolic link.
    Ok(Some(BackingLayer { path: Path::new(path).with_file_name("").join(name).display().to_string(), format }))
}

/// The value of the backing format extension of a qcow2 header.
fn read_backing_format(header: &[u8]) -> Option<String> {
    const BACKING_FORMAT: usize = 0xe279_2aca;
    const VERSION_2_LENGTH: usize = 72;
    let read_field = |offset: usize| Some(u32::from_be_bytes(*header.get(offset..)?.first_chunk()?) as usize);
    let first_offset = if read_field(4)? >= 3 { read_field(100)? } else { VERSION_2_LENGTH };
    let extensions =
        successors(Some(first_offset), |offset| Some(offset + 8 + read_field(offset + 4)?.next_multiple_of(8)));
    let offset = extensions
        .take_while(|offset| read_field(*offset).is_some_and(|extension_type| extension_type != 0))
        .find(|offset| read_field(*offset) == Some(BACKING_FORMAT))?;
    String::from_utf8(header.get(offset + 8..)?.get(..read_field(offset + 4)?)?.to_vec()).ok()
}

/// The backing files of `disk` that `virt-aa-helper` would omit. `None` if its chain cannot be verified.
fn list_omitted_files(host: &Host, disk: &Element) -> Result<Option<Vec<String>>> {
    Ok(list_omitted_layers(host, disk)?.map(|layers| layers.into_iter().map(|layer| layer.path).collect()))
}

fn list_omitted_layers(host: &Host, disk: &Element) -> Result<Option<Vec<BackingLayer>>> {
    // libvirt reads headers starting at the last layer in the XML, as after an external snapshot.
    let last_layer = disk.find_descendants("backingStore").last().unwrap_or(disk);
    let is_qcow2 = access::get_layer_format(last_layer) == Some("qcow2");
    let Some(path) = last_layer.get_value("source/@file").filter(|_| is_qcow2).map(normalize_path) else {
        return Ok(Some(Vec::new()));
    };
    let Some(chain) = read_verified_chain(host, &path)? else { return Ok(None) };
    // `virt-aa-helper` reads no header of a disk with a `<backingStore>`.
    let mut is_omitted = chain.is_empty() || disk.has_path("backingStore");
    for path in chain.iter().map(|layer| &layer.path).chain([&path]) {
        is_omitted = is_omitted || !is_readable_by_aa_helper(host, path)?;
    }
    Ok(Some(if is_omitted { chain } else { Vec::new() }))
}

/// Grants the QEMU of a block copy read access to the backing files of `disk`.
pub fn grant_block_copy_access(host: &Host, disk: &mut Element) -> Result<()> {
    if has_apparmor(host)? {
        let paths = list_omitted_files(host, disk)?;
        readable_files::set_paths(disk, paths.unwrap_or_default());
    }
    Ok(())
}

/// A guest's `disk` with only its layers, for a copy domain.
pub fn build_standalone_disk(host: &Host, disk: &Element) -> Result<Element> {
    let mut disk = disk.clone();
    disk.remove_children(|child| !["driver", "source", "backingStore", "encryption"].contains(&child.name.as_str()));
    disk.remove_attribute("model");
    ["driver/@iothread", "driver/iothreads", "driver/@copy_on_read"]
        .into_iter()
        .for_each(|xpath| disk.remove_path(xpath));
    grant_block_copy_access(host, &mut disk).map(|()| disk)
}

/// Grants the QEMU of the domain `definition` read access to the current backing files of its disks.
pub fn grant_domain_access(host: &Host, definition: &mut Element) -> Result<()> {
    let mut paths = BTreeSet::new();
    if has_apparmor(host)? {
        let disks = definition.find_all("devices/disk");
        for disk in &disks {
            paths.extend(list_omitted_files(host, disk)?.unwrap_or_else(|| readable_files::list_paths(definition)));
        }
        // The profile denies writes to each of these files, even if a disk allows them.
        for source in disks.iter().filter_map(|disk| disk.get_value("source/@file").or(disk.get_value("source/@dev"))) {
            paths.remove(source);
        }
    }
    readable_files::set_paths(definition, paths);
    Ok(())
}

/// Adds the backing files to the managed save of `domain`, if it has one, just before it resumes. The definition in a
/// managed save lacks the placeholder disk of [`readable_files`], and no disk can be added to it.
pub fn grant_managed_save_access(host: &Host, domain: &DomainHandle) -> Result<()> {
    if !has_apparmor(host)? {
        return Ok(());
    }
    domain.edit_managed_save(|definition| grant_running_guest_access(host, definition))
}

/// Adds the backing files to the disks of `definition`, that of a saved or migrating guest, whose devices are fixed.
pub fn grant_running_guest_access(host: &Host, definition: &mut Element) -> Result<()> {
    if !has_apparmor(host)? {
        return Ok(());
    }
    for disk in definition.get_or_insert("devices").iter_children_mut().filter(|device| device.name == "disk") {
        let layers = list_omitted_layers(host, disk)?.unwrap_or_default();
        let mut layer = disk;
        while layer.has_path("backingStore/source") {
            layer = layer.get_or_insert("backingStore");
        }
        for BackingLayer { path, format } in layers {
            layer = layer.get_or_insert("backingStore");
            layer.set_value("format/@type", format);
            access::set_local_source(layer, &path);
        }
    }
    Ok(())
}

/// Updates the persistent definitions that reference the new overlay at `path`. A Domain has no diff when a
/// `disposable` volume is replaced under the same name, and would be denied access to the new backing file.
pub fn update_domain_access(host: &Host, path: &str) -> Result<()> {
    if !has_apparmor(host)? {
        return Ok(());
    }
    let path = normalize_path(path);
    let references_overlay =
        |disk: &usage::StorageReference| disk.kind == DefinitionKind::Persistent && disk.location == path;
    for domain in usage::load_domains(host)?.iter().filter(|domain| domain.references.iter().any(references_overlay)) {
        // Several of its volumes may be replaced in parallel.
        let _lock = usage::lock_domain(host, domain.uuid)?;
        let Some(previous) = domain.handle.get_persistent_xml()? else { continue };
        let mut definition = previous.clone();
        grant_domain_access(host, &mut definition)?;
        if definition != previous {
            DomainHandle::define_xml(host, &definition)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backing_format_is_read_up_to_the_end_marker() {
        let build_header = |extensions: &[(u32, &str)]| {
            let mut header = [&b"QFI\xfb\0\0\0\x03"[..], &[0; 92], &104_u32.to_be_bytes()].concat();
            for (extension_type, value) in extensions {
                header.extend(
                    [&extension_type.to_be_bytes(), &(value.len() as u32).to_be_bytes(), value.as_bytes()].concat(),
                );
                header.resize(header.len().next_multiple_of(8), 0);
            }
            header
        };
        let header = build_header(&[(1, "123456789"), (0xe279_2aca, "qcow2")]);
        assert_eq!(read_backing_format(&header).as_deref(), Some("qcow2"));
        assert_eq!(read_backing_format(&header[..header.len() - 4]), None);
        assert_eq!(read_backing_format(&build_header(&[(0, ""), (0xe279_2aca, "qcow2")])), None);
    }
}
