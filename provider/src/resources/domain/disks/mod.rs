//! Disks and CD-ROM drives.

pub mod drift;
mod network;
mod placement;
pub mod records;
mod sources;
mod tuning;
pub mod writers;

use anyhow::Result;
use network::DomainDiskNetwork;
pub use placement::get_default_bus;
use property_schema::{PartialInputs, PropertyType, ValidationErrors};
use pulumi_provider::{Path, PathSegment, Value};
pub use sources::{annotate_volume_ids, get_disk_location, resolve_disk_for_preview};
use tuning::{DomainDiskCache, DomainDiskDiscard, DomainDiskIo, DomainDiskIoTune};

use super::{Domain, guest_os, machine};
use crate::framework::resource::ResourceUpdate;
use crate::image::DiskFormat;
use crate::libvirt::Host;
use crate::storage::attachments::Attachment;
use crate::storage::usage::normalize_path;
use crate::storage::{access, volume_ids};
use crate::types::{HostPath, define_validated_string};
use crate::xml;
use crate::xml::Element;

pub const SOURCE_KEYS: [&str; 4] =
    [DomainDisk::KEYS.volume_id, DomainDisk::KEYS.file, DomainDisk::KEYS.block_device, DomainDisk::KEYS.network];
/// Distinguishes the drive for `cloudInitDiskId` from the drives in `disks`.
const SEED_SERIAL: &str = "cloudinit";

/// A disk or a CD-ROM drive. Across updates it is identified by `target`, or else by its source or `serial`.
#[derive(PropertyType)]
pub struct DomainDisk {
    /// The device name, such as `vda` or `sdb`, which determines the order of the disks on a bus.
    #[property(restart, key, keep, xml = "target/@dev", resets = "target/@bus", resets = "address")]
    #[property(unset = "the first free name on its bus, chosen once")]
    pub target: Option<DiskTarget>,
    /// The id of the Volume to attach, or any other import id of a Volume.
    #[property(restart, key, one_of = "source", xml = "@volumeId", resets = "source", resets = "driver/@type")]
    #[property(resets = "backingStore")]
    volume_id: Option<String>,
    /// The path of an image file on the hypervisor.
    #[property(restart, key, one_of = "source", xml = "source/@file", resets = "source", resets = "driver/@type")]
    #[property(resets = "backingStore", sets = "@type=file")]
    file: Option<HostPath>,
    /// The path of a block device on the hypervisor.
    #[property(restart, key, one_of = "source", xml = "source/@dev", resets = "source", resets = "driver/@type")]
    #[property(resets = "backingStore", sets = "@type=block")]
    block_device: Option<HostPath>,
    /// A network disk on a storage server.
    #[property(restart, key, one_of = "source", xml = "source", resets = "source", resets = "driver/@type")]
    #[property(resets = "backingStore", sets = "@type=network")]
    network: Option<DomainDiskNetwork>,
    #[property(restart, xml = "@device", default = "disk", resets = "target/@bus", resets = "address")]
    #[property(resets = "readonly")]
    device: Option<DomainDiskDevice>,
    #[property(restart, keep, xml = "target/@bus", resets = "address")]
    #[property(
        unset = "what `target` implies, else `virtio` for a disk and the machine type's native bus for a CD-ROM drive"
    )]
    bus: Option<DomainDiskBus>,
    #[property(restart, xml = "driver/@type", keep)]
    #[property(
        unset = "that of the volume, and `raw` for a block device, a network disk or a CD-ROM; another file needs one"
    )]
    format: Option<DiskFormat>,
    /// Whether the disk is read-only for the guest.
    #[property(restart, xml = "readonly?", unset = "true only for a CD-ROM drive")]
    read_only: Option<bool>,
    /// Whether several running guests may write to the disk, as with a cluster file system. The format must be raw.
    #[property(restart, xml = "shareable?", unset = "false")]
    shareable: Option<bool>,
    /// The serial number, which Linux shows in `/dev/disk/by-id`. virtio truncates it to 20 characters.
    #[property(restart, key, xml = "serial")]
    serial: Option<DiskSerial>,
    /// The World Wide Name (WWN), as 16 hexadecimal digits. Only SCSI and IDE disks have one.
    #[property(restart, xml = "wwn")]
    wwn: Option<Wwn>,
    #[property(restart, xml = "driver/@cache", unset = "`writeback`")]
    cache: Option<DomainDiskCache>,
    #[property(restart, xml = "driver/@io", unset = "`threads`")]
    io: Option<DomainDiskIo>,
    #[property(restart, xml = "driver/@discard", unset = "`ignore`")]
    discard: Option<DomainDiskDiscard>,
    /// I/O throttling: throughput and IOPS limits.
    #[property(live, xml = "iotune")]
    io_tune: Option<DomainDiskIoTune>,
}

/// The disk device type.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum DomainDiskDevice {
    /// A hard disk.
    Disk,
    /// A CD-ROM drive, which may be empty.
    Cdrom,
}

/// The bus to which a disk is attached.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum DomainDiskBus {
    /// virtio-blk, the fastest bus. It does not support CD-ROM drives.
    Virtio,
    /// A virtio SCSI controller.
    Scsi,
    /// SATA, for which every guest has a driver.
    Sata,
    /// IDE, which only the `pc` machine has.
    Ide,
    /// USB storage.
    Usb,
}

define_validated_string!(
    DiskTarget,
    |name| {
        let letters = ["vd", "sd", "hd", "xvd"].into_iter().find_map(|prefix| name.strip_prefix(prefix));
        letters
            .is_some_and(|letters| (1..=3).contains(&letters.len()) && letters.chars().all(|c| c.is_ascii_lowercase()))
    },
    "must be a name such as `vda`, `sdb` or `hdc`, without `/dev/`"
);

define_validated_string!(
    DiskSerial,
    |serial| serial.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+ ".contains(c)),
    "may have only letters, digits, spaces, `-`, `_`, `.` and `+`"
);

define_validated_string!(
    Wwn,
    |wwn| {
        let digits = wwn.strip_prefix("0x").unwrap_or(wwn);
        digits.len() == 16 && digits.chars().all(|c| c.is_ascii_hexdigit())
    },
    "must be 16 hexadecimal digits, such as `5000c50015ea71ad`"
);

impl DomainDisk {
    fn is_cdrom(&self) -> bool {
        self.device == Some(DomainDiskDevice::Cdrom)
    }

    fn get_declared_bus(&self) -> Option<DomainDiskBus> {
        self.bus.or(self.target.as_deref().map(placement::infer_bus))
    }

    /// The path or URL of the disk's data, without querying the host.
    fn get_location(&self) -> Option<String> {
        sources::get_disk_location(&xml::render_object(self, Element::new("disk")))
    }

    fn get_source(&self) -> Option<String> {
        self.volume_id.clone().or_else(|| self.get_location())
    }

    fn is_writable(&self) -> bool {
        !self.is_cdrom() && self.read_only != Some(true)
    }

    pub fn has_source(&self) -> bool {
        self.get_source().is_some()
    }

    pub fn get_written_volume_id(&self) -> Option<&str> {
        self.volume_id.as_deref().filter(|_| self.is_writable())
    }

    pub fn has_same_source(&self, other: &Self) -> bool {
        (self.volume_id.is_some() && self.volume_id == other.volume_id)
            || (self.get_location().is_some() && self.get_location() == other.get_location())
    }

    fn has_compatible_format(&self, other: &Self) -> bool {
        self.format.zip(other.format).is_none_or(|(format, other)| format == other)
    }

    /// The normalized path or URL of the disk's data. The host is queried only for a `volumeId` that is not a path.
    pub fn resolve_location(&self, host: &Host) -> Result<Option<String>> {
        let location = match (self.get_location(), &self.volume_id) {
            (None, Some(id)) if !id.starts_with('/') => {
                volume_ids::find_matching_volumes(host, id)?.pop().map(|volume| volume.get_path().to_owned())
            }
            (location, id) => location.or(id.clone()),
        };
        Ok(location.as_deref().map(normalize_path))
    }

    /// `None` unless it is a writable disk whose path is known without the host.
    pub fn to_attachment(&self) -> Option<Attachment> {
        let path = self
            .get_location()
            .or(self.volume_id.clone())
            .filter(|path| path.starts_with('/') && self.is_writable())?;
        Some(Attachment { target: self.target.as_deref()?.to_owned(), location: normalize_path(&path) })
    }

    /// Whether both disks have the same source, and one is writable without `shareable`.
    fn has_write_conflict(&self, other: &Self) -> bool {
        let writes = |disk: &Self| disk.is_writable() && disk.shareable != Some(true);
        self.get_source().is_some() && self.get_source() == other.get_source() && (writes(self) || writes(other))
    }

    /// Removes the inputs that have their default values. Returns false if the inputs cannot represent this disk.
    pub fn remove_default_inputs(&mut self) -> bool {
        let is_cdrom = self.is_cdrom();
        let is_representable = (self.get_source().is_some() || is_cdrom) && self.device.is_some() && self.bus.is_some();
        let is_representable = is_representable && self.network.as_ref().is_none_or(DomainDiskNetwork::is_valid);
        let implied_bus = self.target.as_deref().map(placement::infer_bus);
        self.bus.take_if(|bus| Some(*bus) == implied_bus);
        self.read_only.take_if(|_| is_cdrom);
        let is_raw_by_default = is_cdrom || self.block_device.is_some() || self.network.is_some();
        self.format.take_if(|format| self.volume_id.is_some() || (is_raw_by_default && *format == DiskFormat::Raw));
        is_representable
    }
}

pub fn find_by_target<'a>(disks: &'a [DomainDisk], target: Option<&str>) -> Option<&'a DomainDisk> {
    disks.iter().find(|disk| target.is_some() && disk.target.as_deref() == target)
}

/// The writable disks of `definition` that are files or devices of the host, each with its normalized path.
pub fn list_writable_files(definition: &Element) -> Vec<(String, &Element)> {
    let disks = definition.find_all("devices/disk").into_iter().filter(|disk| access::is_writable(disk));
    disks
        .filter_map(|disk| Some((normalize_path(&get_disk_location(disk).filter(|path| path.starts_with('/'))?), disk)))
        .collect()
}

/// Whether the property `path` is within a disk's source.
pub fn is_source_path(path: &Path) -> bool {
    path.get_root_key() == Domain::KEYS.disks
        && matches!(path.as_segments(), [_, _, PathSegment::Field(name), ..] if SOURCE_KEYS.contains(&name.as_str()))
}

pub fn validate_inputs(domain: &PartialInputs<Domain>, errors: &mut ValidationErrors) {
    let disks = domain.disks.as_deref().unwrap_or_default();
    for (index, disk) in disks.iter().enumerate() {
        let path = Path::from(Domain::KEYS.disks).with_index(index);
        let is_source_unknown = SOURCE_KEYS
            .into_iter()
            .chain([DomainDisk::KEYS.device])
            .any(|field| domain.is_unresolved(path.with_field(field)));
        if disk.get_source().is_none() && !disk.is_cdrom() && !is_source_unknown {
            errors.add_error(path.clone(), "has no source; set `volumeId`, `file`, `blockDevice` or `network`");
        }
        if disk.target.is_some() && disks[..index].iter().any(|other| other.target == disk.target) {
            errors.add_error(
                path.with_field(DomainDisk::KEYS.target),
                "is already used by another disk; each must be unique",
            );
        }
        let is_access_known = |index| {
            let (path, keys) = (Path::from(Domain::KEYS.disks).with_index(index), DomainDisk::KEYS);
            let access = [keys.device, keys.read_only, keys.shareable].map(|key| path.with_field(key));
            let network = [DomainDiskNetwork::KEYS.name, DomainDiskNetwork::KEYS.hosts]
                .map(|key| path.with_field(keys.network).with_field(key));
            access.into_iter().chain(network).all(|path| !domain.is_unresolved(path))
        };
        let conflicts = |other: &usize| {
            disk.has_write_conflict(&disks[*other]) && is_access_known(index) && is_access_known(*other)
        };
        if let Some(other) = (0..index).find(conflicts) {
            errors.add_error(
                path.clone(),
                format!("has the source of `disks[{other}]`; remove one, or make both `readOnly`"),
            );
        }
        if disk.shareable == Some(true) && disk.format == Some(DiskFormat::Qcow2) {
            errors.add_error(path.with_field(DomainDisk::KEYS.shareable), "needs a raw disk; use one, or remove it");
        }
        tuning::validate_inputs(disk, &path, |path| domain.is_unresolved(path), errors);
        if let Some(network) = &disk.network {
            network.validate_inputs(
                &path.with_field(DomainDisk::KEYS.network),
                |path| domain.is_unresolved(path),
                errors,
            );
            if network.is_read_only() && !disk.is_cdrom() && disk.read_only != Some(true) && is_access_known(index) {
                errors.add_error(
                    path.with_field(DomainDisk::KEYS.read_only),
                    "must be true for a disk on a web server; set it",
                );
            }
        }
        let is_bus_known = !domain.is_unresolved(path.with_field(DomainDisk::KEYS.bus))
            && !domain.is_unresolved(path.with_field(DomainDisk::KEYS.target));
        if disk.wwn.is_some()
            && is_bus_known
            && !matches!(disk.get_declared_bus(), Some(DomainDiskBus::Scsi | DomainDiskBus::Ide))
        {
            errors.add_error(
                path.with_field(DomainDisk::KEYS.wwn),
                "needs the `bus` `scsi` or `ide`; set that, or use `serial`",
            );
        }
        if !disk.is_cdrom() {
            let is_ata = matches!(disk.get_declared_bus(), Some(DomainDiskBus::Sata | DomainDiskBus::Ide));
            if is_ata && disk.read_only == Some(true) && !is_source_unknown {
                errors.add_error(
                    path.with_field(DomainDisk::KEYS.read_only),
                    "is not possible on SATA or IDE; use the bus `virtio` or `scsi`",
                );
            }
            continue;
        }
        if disk.get_declared_bus() == Some(DomainDiskBus::Virtio) {
            errors.add_error(
                path.with_field(DomainDisk::KEYS.bus),
                "cannot be `virtio` for a CD-ROM drive; use `sata` or `scsi`",
            );
        }
        if disk.read_only == Some(false) {
            errors.add_error(
                path.with_field(DomainDisk::KEYS.read_only),
                "cannot be false for a CD-ROM drive; remove it",
            );
        }
        if disk.serial.as_deref() == Some(SEED_SERIAL) {
            errors.add_error(
                path.with_field(DomainDisk::KEYS.serial),
                "marks the drive for `cloudInitDiskId`; use that, or another serial",
            );
        }
    }
}

/// Marks `target` unknown for each disk that changes bus and declares no `target`. A new disk may reuse the previous
/// target, so the read after the update must not match by it.
pub fn mark_targets_unknown(update: &mut ResourceUpdate<Domain>) {
    for (index, _) in update.desired.disks.iter().flatten().enumerate().filter(|(_, disk)| disk.target.is_none()) {
        let path = Path::from(Domain::KEYS.disks).with_index(index);
        let is_on_ide = path.with_field(DomainDisk::KEYS.bus).get_value(&update.diff.expected)
            == Some(&DomainDiskBus::Ide.to_value());
        let changes_bus = [DomainDisk::KEYS.bus, DomainDisk::KEYS.device]
            .iter()
            .any(|field| update.diff.changes.iter().any(|change| change.path == path.with_field(field)))
            || (is_on_ide && update.diff.has_change_at(Domain::KEYS.machine));
        if let Some(Value::List(disks)) = update.diff.expected.get_mut(Domain::KEYS.disks).filter(|_| changes_bus)
            && let Some(Value::Object(disk)) = disks.get_mut(index)
        {
            disk.insert(DomainDisk::KEYS.target.to_owned(), Value::Unknown);
        }
    }
}

pub fn is_seed_drive(device: &Element) -> bool {
    device.name == "disk"
        && device.get_attribute("device") == Some("cdrom")
        && device.get_value("serial") == Some(SEED_SERIAL)
}

pub fn normalize_xml(devices: &mut Element) {
    // Older definitions have these as siblings of `<source>`, where they would survive its replacement.
    for disk in devices.find_all_mut("disk").into_iter().filter(|disk| disk.has_path("source")) {
        for part in disk.remove_children(|part| ["auth", "encryption"].contains(&part.name.as_str())) {
            disk.get_or_insert("source").append_child(part);
        }
    }
    if let Some(seed) = devices.iter_children_mut().find(|device| is_seed_drive(device)) {
        seed.name = "seed".to_owned();
    }
}

pub fn denormalize_xml(host: &Host, reserved_disks: &[&Element], view: &mut Element, desired: &Domain) -> Result<()> {
    let (machine, is_windows) = (machine::get_machine_family(view), guest_os::is_windows(view));
    let devices = view.get_or_insert("devices");
    for seed in devices.find_all_mut("seed") {
        seed.name = "disk".to_owned();
        if !is_seed_drive(seed) {
            // Cloud kernels have no SATA or IDE driver, and Windows has no virtio-scsi driver.
            let (bus, last_target) = if is_windows { ("sata", "sdf") } else { ("scsi", "sdz") };
            let settings =
                [("@device", "cdrom"), ("serial", SEED_SERIAL), ("target/@bus", bus), ("target/@dev", last_target)];
            settings.into_iter().for_each(|(xpath, value)| seed.set_value(xpath, value));
        }
    }
    sources::resolve_disks(host, devices)?;
    let declared_targets: Vec<_> = desired.disks.iter().flatten().filter_map(|disk| disk.target.as_deref()).collect();
    // A disk of `extraXml` is merged over the disk with its target. That is intended only if it has no source of its
    // own, so the targets of the others are reserved.
    let locations: Vec<_> = devices.find_all("disk").into_iter().filter_map(sources::get_disk_location).collect();
    let has_own_source = |disk: &&Element| {
        disk.has_path("source/@volume")
            || sources::get_disk_location(disk).is_some_and(|location| !locations.contains(&location))
    };
    let extra_disks =
        desired.extra_xml.iter().flat_map(|fragment| fragment.0.find_all("devices/disk")).filter(has_own_source);
    let reserved_disks: Vec<_> = reserved_disks.iter().copied().chain(extra_disks).collect();
    placement::assign_targets(devices, &reserved_disks, &machine, is_windows, &declared_targets);
    Ok(())
}

/// Moves IDE disks to SATA for a machine type without IDE, unless the program declares an IDE disk.
pub fn move_ide_disks_to_sata(devices: &mut Element, desired: &Domain) {
    if desired.disks.iter().flatten().any(|disk| disk.get_declared_bus() == Some(DomainDiskBus::Ide)) {
        return;
    }
    for disk in devices.find_all_mut("disk").into_iter().filter(|disk| disk.get_value("target/@bus") == Some("ide")) {
        disk.set_value("target/@bus", DomainDiskBus::Sata);
        disk.remove_path("address");
    }
}
