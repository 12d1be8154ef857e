//! Resolves `cloneFrom` to a disk that QEMU may read.

use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use property_schema::Scalar;

use super::Volume;
use super::clone::CopySource;
use crate::image;
use crate::image::{Compression, DiskFormat};
use crate::libvirt::{CopyDomain, Host, KnownMessage, OBJECT_NOT_FOUND, ObjectHandle, get_errno};
use crate::storage::access::disable_relabeling;
use crate::storage::lookup::ResolvedVolume;
use crate::storage::record::VolumeRecord;
use crate::storage::settings::SecretId;
use crate::storage::usage::{DefinitionKind, DomainUsage, UpperLayer, UsageGraph, VolumeLock, VolumeUsers};
use crate::storage::{access, backing_chain, usage};
use crate::types::HostUri;
use crate::xml::Element;

/// The disk with the current content of a `cloneFrom`.
pub struct CloneSource<'a> {
    pub host: &'a Host<'a>,
    pub disk: CopySource,
    /// The running guest that writes `disk`.
    pub guest: Option<Arc<DomainUsage>>,
    /// The volume that `disk` opens, unless a guest runs on it or has an external snapshot above it.
    pub volume: Option<ResolvedVolume>,
    /// A secret that encrypts a layer of `disk`.
    pub secret: Option<SecretId>,
    /// Prevents this run from attaching or deleting the source, and from changing its guest's chain.
    pub lock: VolumeLock,
}

/// The hypervisor that `reference` names, unless that is the machine of `host`, and the id there.
pub fn split_reference<'a, 'r>(host: &Host<'a>, reference: &'r str) -> Result<(Option<Host<'a>>, &'r str)> {
    let (uri, id) = HostUri::split_qualified_id(reference).map_err(|reason| anyhow!("it {reason}"))?;
    let Some(other_host) = uri.map(|uri| host.get_other_host(uri)) else { return Ok((None, id)) };
    let is_same_machine = other_host.get_identity()? == host.get_identity()?;
    Ok(((!is_same_machine).then_some(other_host), id))
}

/// Fails if the clone `volume`, or a staging file for it, would have unencrypted data that should be encrypted.
pub fn check_encryption(volume: &Volume, is_source_encrypted: bool, is_remote: bool) -> Result<()> {
    match (is_source_encrypted, volume.encryption.is_some()) {
        (true, false) => bail!(
            "the original is encrypted, and its copy would not be; set `encryption`{}",
            if is_remote { ", to a Secret of this host with the same passphrase" } else { "" }
        ),
        (false, true) if is_remote => bail!(
            "the original would reach this host unencrypted. Clone it with `encryption` on its own host, and set \
             `cloneFrom` to that clone"
        ),
        _ => Ok(()),
    }
}

/// The guest's disk that has the latest data of the volume of `users`: a running guest's, or an external snapshot's.
pub fn find_writer<'a>(host: &Host, graph: &'a UsageGraph, users: &VolumeUsers<'a>) -> Result<Option<UpperLayer<'a>>> {
    let writers: Vec<_> = users.references.iter().filter(|(_, disk)| disk.is_live_writer()).collect();
    match writers[..] {
        [] => graph.find_snapshot_layer(host, users),
        [&(domain, disk)] if !disk.is_shareable && !domain.handle.is_copy_domain() => {
            Ok(Some(UpperLayer { domain, disk }))
        }
        _ => bail!(
            "it is being written by {}, and is shared, so a copy could miss another writer's data; stop its guests first",
            users.describe_guests(|_, disk| disk.is_live_writer()).unwrap_or_default()
        ),
    }
}

fn build_local_disk(path: &str, format: &str) -> Element {
    let mut disk = Element::new("disk").with_value("driver/@type", format);
    access::set_local_source(&mut disk, path);
    // A device is relabeled only in QEMU's private /dev.
    if disk.has_path("source/@file") { disable_relabeling(disk) } else { disk }
}

fn add_access_advice(error: Error) -> Error {
    let advice = match get_errno(&error) {
        errno if errno == Some(libc::EACCES) || KnownMessage::QemuPermissionDenied.matches_error(&error) => {
            "QEMU's user must be able to read a file that is in no pool. Allow that with `chmod` or `setfacl`, or \
             declare a Pool for its directory, and libvirt will make that user the file's owner"
        }
        _ if KnownMessage::ImageWriteLocked.matches_error(&error) => {
            "Another process or host is writing it, so a copy would be inconsistent; stop that, or name that host"
        }
        _ => return error,
    };
    anyhow!("{error}\n{advice}")
}

impl<'a> CloneSource<'a> {
    pub fn resolve_id(host: &'a Host, id: &str) -> Result<Self> {
        match ResolvedVolume::find_by_id(host, id, "")?.require_available()? {
            Some(volume) => Self::from_volume(host, volume),
            None if id.starts_with('/') => Self::from_file(host, id),
            None => bail!(
                "{} has no such volume; pass a volume's `id`, `pool/name`, or the absolute path of a file there. For \
                 another host, put its full URI and `#` in front",
                host.uri
            ),
        }
    }

    fn from_volume(host: &'a Host, volume: ResolvedVolume) -> Result<Self> {
        volume.reject_foreign_volume(host)?;
        ensure!(
            volume.get_pending_origin().is_none_or(|origin| origin.placeholder.is_none()),
            "it gets its content only when its guest has moved. Give this Volume the option `dependsOn` with that Domain"
        );
        volume.reject_incomplete_move()?;
        let lock = usage::lock_volumes(host, [(volume.get_path(), false)])?;
        let graph = UsageGraph::load_for_volume(host, &volume)?;
        let users = graph.find_volume_users(host, &volume)?;
        volume.reject_superseded_volume(host, &graph, &users, None)?;
        if let Some(writer) = find_writer(host, &graph, &users)? {
            // A running guest's QEMU reads only the size that the guest has.
            if writer.disk.kind != DefinitionKind::Live {
                volume.reject_stale_extension(host)?;
            }
            return Self::from_guest_disk(host, &graph, &users, writer, lock);
        }
        volume.reject_stale_extension(host)?;
        let format = volume.get_verified_format(host)?;
        let mut disk = volume.build_disk(&format)?;
        if volume.is_file()
            && volume.secret.is_none()
            && volume.record.is_none()
            && host.get_managed_volume(volume.get_key()).is_none()
        {
            reject_unsupported_image(host, &volume, &format)?;
        }
        volume.record_first_use(host, &format)?;
        let is_readable = volume.is_file() && access::has_world_permission(&volume.definition, access::READ);
        // The `<seclabel>` would also apply to the backing files of an overlay.
        if is_readable && !volume.definition.has_path("backingStore/path") {
            disk = disable_relabeling(disk);
        }
        backing_chain::grant_block_copy_access(host, &mut disk)?;
        let (disk, secret) = (CopySource(disk), volume.secret);
        Ok(Self { host, disk, guest: None, volume: Some(volume), secret, lock })
    }

    /// A file outside pools can be a link to a volume, or a guest's disk.
    fn from_file(host: &'a Host, path: &str) -> Result<Self> {
        let lock = usage::lock_volumes(host, [(path, false)])?;
        let (location, graph) = (usage::normalize_path(path), UsageGraph::load_graph(host, &[path])?);
        let users = graph.find_location_users(host, &location)?;
        if let Some(writer) = find_writer(host, &graph, &users)? {
            return Self::from_guest_disk(host, &graph, &users, writer, lock);
        }
        let reader = CopyDomain::open_disk(host, build_local_disk(path, "raw")).map_err(add_access_advice)?;
        let format = match is_known_raw(host, &users, &location)? {
            true => DiskFormat::Raw,
            false => detect_format(&reader.read_header(image::HEADER_LENGTH)?)?,
        };
        let disk = CopySource::from_standalone_disk(build_local_disk(path, &format.to_string()));
        Ok(Self { host, disk, guest: None, volume: None, secret: None, lock })
    }

    fn from_guest_disk(
        host: &'a Host,
        graph: &UsageGraph,
        users: &VolumeUsers,
        UpperLayer { domain, disk: reference }: UpperLayer,
        volume_lock: VolumeLock,
    ) -> Result<Self> {
        let lock = volume_lock.add_domain(host, domain.uuid)?;
        // A snapshot may have changed the chain during the wait for the lock.
        let (is_running, target) = (domain.handle.is_running()?, reference.get_target());
        let definition = if is_running { domain.handle.get_live_xml() } else { domain.handle.get_persistent_xml() };
        let definition = definition?.context(OBJECT_NOT_FOUND)?;
        let is_same_disk = usage::list_references(host, &definition, &reference.kind)?.iter().any(|layer| {
            layer.get_target() == target
                && (layer.location == reference.location || users.locations.contains(&layer.location))
        });
        let mut disk = definition
            .find_disk(target)
            .filter(|_| is_same_disk)
            .with_context(|| format!("the disk `{target}` of the guest `{}` has just changed; run again", domain.name))?
            .clone();
        let secret = disk.find_descendants("encryption").next().map(|encryption| {
            let id = encryption.get_value("secret/@uuid").and_then(|id| SecretId::parse(id).ok());
            id.context("the guest's disk is encrypted, and names its secret by usage; name it by `uuid` there")
        });
        if !is_running {
            disk = strip_device_settings(disk);
            backing_chain::grant_block_copy_access(host, &mut disk)?;
        }
        let guest = graph.domains.iter().find(|guest| is_running && guest.uuid == domain.uuid).cloned();
        Ok(Self { host, disk: CopySource(disk), guest, volume: None, secret: secret.transpose()?, lock })
    }
}

/// Reduces a guest's `disk` to its storage and its format.
fn strip_device_settings(mut disk: Element) -> Element {
    let format = access::get_layer_format(&disk).unwrap_or("raw").to_owned();
    disk.remove_children(|child| !["source", "backingStore", "encryption", "auth"].contains(&child.name.as_str()));
    disk.remove_attribute("model");
    disk.with_value("driver/@type", format)
}

/// A file without a record or a declared format may be compressed, or no disk image at all.
fn reject_unsupported_image(host: &Host, volume: &ResolvedVolume, format: &str) -> Result<()> {
    if volume.find_declared_format(host)?.is_none() || !["raw", "qcow2"].contains(&format) {
        detect_format(&volume.handle.download_header(host, image::HEADER_LENGTH)?)?;
    }
    Ok(())
}

fn is_known_raw(host: &Host, users: &VolumeUsers, path: &str) -> Result<bool> {
    Ok(users.describe_guests(|domain, disk| disk.is_raw_writer() && !domain.handle.is_copy_domain()).is_some()
        || VolumeRecord::read_record(host, path)?.is_some_and(|record| record.format == DiskFormat::Raw))
}

fn detect_format(header: &[u8]) -> Result<DiskFormat> {
    ensure!(
        Compression::from_header(header).is_none(),
        "it is compressed; decompress it on the host, or upload it with `source`"
    );
    Ok(image::detect_format(header, None)?.0)
}
