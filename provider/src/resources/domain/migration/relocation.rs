//! Maps what a domain uses now to what it uses after a move. Nothing here modifies a host.

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use property_schema::PropertyObject;
use pulumi_provider::{Map, Path, Value};

use super::recovery::{self, Copies};
use crate::framework::driver::moves::is_planned_object;
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::migration::location::{DomainCopy, RunState};
use crate::libvirt::{Host, OBJECT_NOT_FOUND, ObjectHandle};
use crate::resources::domain::disks::{self, DomainDisk};
use crate::resources::domain::interfaces::DomainNetworkInterface as Interface;
use crate::resources::domain::{Domain, size};
use crate::resources::pool::Pool;
use crate::resources::volume::moves::{self, copy};
use crate::storage::lookup::ResolvedVolume;
use crate::storage::moves::planned::{PlannedMove, list_moves_of_guest};
use crate::storage::record::{VolumeRecord, get_stack_and_project};
use crate::storage::usage::normalize_path;
use crate::storage::{access, volume_ids};
use crate::xml::Element;

#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    Live,
    Offline {
        shuts_down: bool,
    },
    /// The domain is on the destination, and at most its disks move.
    OnHost,
}

pub enum NewSource {
    /// A volume that this run has yet to create.
    Unknown,
    Volume(Box<ResolvedVolume>),
    /// A path or a URL.
    Location(String),
}

pub struct DiskRelocation {
    pub target: String,
    /// The disk's present definition, and its normalized path or URL.
    pub disk: Element,
    pub location: String,
    pub new_source: NewSource,
    /// `None` if the new source has the content.
    pub copied_bytes: Option<u64>,
}

pub struct Relocation<'a> {
    pub destination: &'a Host<'a>,
    /// The other host, if there are two.
    pub origin: Option<Host<'a>>,
    pub method: Method,
    /// The authoritative copy, with its definitions.
    pub domain: DomainCopy,
    pub persistent: Element,
    pub live: Option<Element>,
    /// The outdated copy on the host that lacks the authoritative one.
    pub stale_copy: Option<DomainCopy>,
    /// For a migration all disks that have a source, and otherwise those of moving volumes.
    pub disks: Vec<DiskRelocation>,
    /// The declared inputs, with each existing device's key.
    pub inputs: Map,
}

impl DiskRelocation {
    pub fn get_volume(&self) -> Option<&ResolvedVolume> {
        if let NewSource::Volume(volume) = &self.new_source { Some(volume) } else { None }
    }

    pub fn get_new_location(&self) -> Option<String> {
        match &self.new_source {
            NewSource::Unknown => None,
            NewSource::Volume(volume) => get_volume_location(volume),
            NewSource::Location(location) => Some(location.clone()),
        }
    }
}

fn get_volume_location(volume: &ResolvedVolume) -> Option<String> {
    volume.source.as_ref().and_then(access::get_source_location).map(|location| normalize_path(&location))
}

/// The item of the list `input` whose field `key` satisfies `is_match`.
pub(super) fn find_item<'a>(
    inputs: &'a Map,
    input: &str,
    key: &str,
    is_match: impl Fn(&Value) -> bool,
) -> Option<&'a Value> {
    inputs.get(input)?.as_items().iter().find(|item| item.get_field(key).is_some_and(&is_match))
}

impl<'a> Relocation<'a> {
    pub fn from_update(destination: &'a Host, update: &ResourceUpdate<Domain>) -> Result<Self> {
        let Copies { origin, domain, is_on_destination, stale_copy } = recovery::find_copies(destination, update)?;
        let (live, persistent) = destination.join_if_high_latency(
            || if domain.is_active() { domain.handle.get_live_xml() } else { Ok(None) },
            || domain.handle.get_persistent_xml()?.context(OBJECT_NOT_FOUND),
        )?;
        let is_live = update.desired.migration.as_ref().is_none_or(|settings| settings.live != Some(false));
        let method = match domain.is_active() {
            _ if is_on_destination => Method::OnHost,
            true if is_live => Method::Live,
            shuts_down => Method::Offline { shuts_down },
        };
        let inputs = update.diff.to.clone();
        let mut relocation =
            Self { destination, origin, method, domain, persistent, live, stale_copy, disks: Vec::new(), inputs };
        let planned_moves = list_moves_of_guest(destination, &update.id);
        for disk in relocation.persistent.find_all("devices/disk") {
            let relocated = relocation.relocate_disk(disk, &update.id, &planned_moves).with_context(|| {
                format!("the disk `{}` cannot move", disk.get_value("target/@dev").unwrap_or_default())
            })?;
            relocation.disks.extend(relocated);
        }
        Ok(relocation)
    }

    /// Also true if the guest has arrived from a host that no longer responds.
    pub fn changes_host(&self) -> bool {
        self.origin.is_some() || self.domain.marker.is_some()
    }

    /// The host that has the authoritative copy.
    pub fn get_source_host(&self) -> &Host<'a> {
        self.origin.as_ref().filter(|_| self.method != Method::OnHost).unwrap_or(self.destination)
    }

    pub(super) fn find_declared_disk(&self, target: &str) -> Option<&Value> {
        find_item(&self.inputs, Domain::KEYS.disks, DomainDisk::KEYS.target, |key| key.as_text() == Some(target))
    }

    fn relocate_disk(
        &self,
        disk: &Element,
        uuid: &str,
        planned_moves: &[PlannedMove],
    ) -> Result<Option<DiskRelocation>> {
        let (host, target) = (self.get_source_host(), disk.get_value("target/@dev").unwrap_or_default());
        let by_pool = disk.get_value("source/@pool").zip(disk.get_value("source/@volume"));
        let location = match by_pool {
            Some((pool, name)) => {
                volume_ids::find_matching_volumes(host, &format!("{pool}/{name}"))?.iter().find_map(get_volume_location)
            }
            None => disks::get_disk_location(disk).map(|location| normalize_path(&location)),
        };
        let Some(location) = location else { return Ok(None) };
        let declared = self.find_declared_disk(target);
        let get_field = |name| declared.and_then(|declared| declared.get_field(name));
        let volume_id = if disks::is_seed_drive(disk) {
            self.inputs.get(Domain::KEYS.cloud_init_disk_id)
        } else {
            get_field(DomainDisk::KEYS.volume_id)
        };
        let path = get_field(DomainDisk::KEYS.file).or(get_field(DomainDisk::KEYS.block_device));
        let is_migration = self.method != Method::OnHost;
        let pool_name = volume_id.and_then(Value::as_text).and_then(|id| id.split_once('/')).unzip().0;
        let is_in_planned_pool = pool_name.is_some_and(|name| is_planned_object::<Pool>(self.destination, name));
        let (new_source, mut copied_bytes) = match (volume_id, path) {
            _ if is_in_planned_pool => (NewSource::Unknown, None),
            (Some(Value::Text(id)), _) => (self.resolve_volume(id)?, None),
            (Some(_), _) | (_, Some(Value::Unknown)) => (NewSource::Unknown, None),
            // A `file` can be the `path` output of a Volume.
            (_, Some(Value::Text(path))) => match ResolvedVolume::find_by_path(self.destination, path)? {
                Some(volume) => (NewSource::Volume(volume.into()), None),
                None => (NewSource::Location(normalize_path(path)), None),
            },
            _ => (NewSource::Location(location.clone()), None),
        };
        let mut is_moved = self.changes_host() && !access::is_writable(disk);
        match &new_source {
            NewSource::Volume(volume) => {
                let origin = volume.get_pending_origin().filter(|origin| origin.guest.as_deref() == Some(uuid));
                let stack = get_stack_and_project(host.context.urn());
                let is_foreign =
                    volume.record.as_ref().is_some_and(|record| get_stack_and_project(&record.owner) != stack);
                ensure!(
                    !is_foreign || origin.is_none_or(|origin| !origin.is_borrowed),
                    "a Volume of another stack is moving to `{}`; undo that change",
                    volume.get_path()
                );
                let has_arrived = !is_migration && get_volume_location(volume).as_ref() == Some(&location);
                is_moved |= has_arrived && (volume.get_move_origin().is_some() || self.changes_host());
                if let Some(origin) = origin.filter(|origin| !has_arrived && origin.placeholder.is_some()) {
                    let source = ResolvedVolume::find_by_path(host, &origin.path)?;
                    let is_same_disk = |source: &ResolvedVolume| {
                        source.is_origin_of(volume) && get_volume_location(source).as_ref() == Some(&location)
                    };
                    let source = source.filter(is_same_disk).with_context(|| {
                        format!(
                            "it is `{location}`, and its new volume is for the content of `{}` on {}. If the program also \
                             reorders disks, give each its `target`",
                            origin.path, origin.host
                        )
                    })?;
                    let format = copy::get_recorded_format(volume)?;
                    let is_declared_format = |declared: &Value| declared.as_text().is_none_or(|name| name == format);
                    ensure!(
                        get_field(DomainDisk::KEYS.format).is_none_or(is_declared_format),
                        "its new volume is {format}; set the disk's `format` to that, or remove it"
                    );
                    (is_moved, copied_bytes) = (true, Some(moves::get_copied_bytes(&source)));
                } else if is_migration {
                    // Only this guest's own move may be pending.
                    origin.map_or_else(|| volume.reject_incomplete_move(), |_| Ok(()))?;
                }
            }
            NewSource::Unknown => {
                let is_same_disk =
                    |planned: &&PlannedMove| planned.origin_path == location || planned.copied_bytes.is_none();
                let planned =
                    planned_moves.iter().filter(is_same_disk).max_by_key(|planned| planned.origin_path == location);
                if let Some(planned) = planned.filter(|_| access::is_writable(disk)) {
                    let is_same_host = self.destination.get_other_host(planned.destination.clone()).get_identity()?
                        == self.destination.get_identity()?;
                    ensure!(
                        is_same_host,
                        "its Volume moves to {}; give the Domain the same `host`",
                        planned.destination
                    );
                    (is_moved, copied_bytes) = (true, planned.copied_bytes);
                } else if is_migration && access::is_writable(disk) && !is_in_planned_pool {
                    bail!("it would get another volume during the migration; change the disk in a separate run");
                }
            }
            NewSource::Location(_) => {}
        }
        let (target, disk) = (target.to_owned(), disk.clone());
        Ok((is_moved || is_migration).then_some(DiskRelocation { target, disk, location, new_source, copied_bytes }))
    }

    fn resolve_volume(&self, id: &str) -> Result<NewSource> {
        let host = self.destination;
        if let Some(volume) = volume_ids::find_matching_volumes(host, id)?.pop() {
            return Ok(NewSource::Volume(volume.into()));
        }
        // The first step of the move creates a missing placeholder again.
        let origin = if id.starts_with('/') {
            VolumeRecord::read_record(host, id)?.and_then(|record| record.moved_from)
        } else {
            None
        };
        if origin.is_some_and(|origin| origin.placeholder.is_some()) {
            return Ok(NewSource::Unknown);
        }
        ensure!(
            self.method == Method::OnHost,
            "{} has no volume `{id}`; give its resource the same `host`, and do not ignore changes of `disks`",
            host.uri
        );
        Ok(NewSource::Location(id.to_owned()))
    }

    /// The declared interfaces that the domain already has, with their MAC addresses.
    pub fn get_declared_interfaces(&self) -> Result<Domain> {
        let items =
            Path::from(Domain::KEYS.network_interfaces).get_value(&self.inputs).map_or(&[][..], Value::as_items);
        let items = items.iter().filter(|item| item.get_field(Interface::KEYS.mac).is_some()).cloned().collect();
        let inputs = Map::from_iter([(Domain::KEYS.network_interfaces.to_owned(), Value::List(items))]);
        Domain::from_map(&inputs).context("its interfaces are incomplete")
    }

    pub fn get_memory_bytes(&self) -> u64 {
        size::get_memory_allocation(self.live.as_ref().unwrap_or(&self.persistent))
            .current
            .map_or(0, |size| size.to_bytes())
    }

    pub fn is_paused_by_user(&self) -> bool {
        self.domain.state == RunState::Paused && self.domain.marker.as_ref().is_none_or(|marker| !marker.should_resume)
    }

    /// How the guest moves, for the preview.
    pub fn describe_method(&self, update: &ResourceUpdate<Domain>) -> String {
        let disk_bytes = ByteSize(self.disks.iter().filter_map(|disk| disk.copied_bytes).sum());
        let transport = if update.desired.migration.as_ref().is_none_or(|settings| settings.uses_tls()) {
            "TLS"
        } else {
            "unencrypted TCP"
        };
        match self.method {
            Method::Live => format!(
                "live over {transport}, with {} of memory and {disk_bytes} of disks",
                ByteSize(self.get_memory_bytes())
            ),
            Method::Offline { shuts_down: true } => {
                format!("the guest is shut down, and {disk_bytes} of disks go through this machine")
            }
            _ => format!("{disk_bytes} of disks go through this machine"),
        }
    }
}
