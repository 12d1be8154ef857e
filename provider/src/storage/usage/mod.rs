//! Finds the users of an object. The host is queried, since they may belong to another stack or to none.

mod device_aliases;
mod domain_index;
mod file_index;
mod graph;
mod locks;
mod other_hosts;

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
pub use domain_index::{
    DefinitionKind, DomainUsage, StorageReference, invalidate_domain, is_disk_captured, list_references, load_domains,
};
pub use file_index::{FileInfo, add_overlay, expire_file_scan, list_backing_files, read_file_info, remove_file};
pub use graph::{UpperLayer, UsageGraph, VolumeUsers, is_created_by_provider};
pub(super) use locks::lock_record;
pub use locks::{VolumeLock, lock_domain, lock_volumes};
pub use other_hosts::{find_sharing_hosts, find_users_on_other_hosts, is_locked_by_qemu};

use crate::libvirt::{DomainHandle, Host, ObjectHandle, parallel};
use crate::xml::Element;

pub const DELETE_SNAPSHOTS_ADVICE: &str =
    "remove each DomainSnapshot in a run before this change, and delete any other with `virsh snapshot-delete`";

pub struct Guest {
    pub handle: DomainHandle,
    pub name: String,
    /// The live definition, if the guest is running.
    pub live: Option<Element>,
    persistent: Option<Element>,
}

impl Guest {
    pub fn list_definitions(&self) -> impl Iterator<Item = &Element> {
        self.live.iter().chain(&self.persistent)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum DomainFilter {
    Running,
    Defined,
}

/// The guests that pass `filter` and have a definition that matches `predicate`.
pub fn find_guests(host: &Host, filter: DomainFilter, predicate: impl Fn(&Element) -> bool) -> Result<Vec<Guest>> {
    let handles = DomainHandle::list_domains(host, filter == DomainFilter::Running)?;
    let definitions = parallel::map(host, &handles, |handle| {
        let live = if handle.was_running_at_lookup() { handle.get_live_xml()? } else { None };
        Ok((live, if filter == DomainFilter::Defined { handle.get_persistent_xml()? } else { None }))
    })?;
    let mut users = Vec::new();
    for (handle, (live, persistent)) in handles.into_iter().zip(definitions) {
        let guest = Guest { name: handle.get_name()?, handle, live, persistent };
        if guest.list_definitions().any(&predicate) {
            users.push(guest);
        }
    }
    Ok(users)
}

/// Decides when a cached scan expires. A small host is scanned for nearly every request, and the scans of a large
/// one take a tenth of the run.
#[derive(Default)]
struct ScanAge {
    start_time: Option<Instant>,
    scan_duration: Duration,
}

impl ScanAge {
    /// Returns whether the scan has expired, and resets the age if so.
    fn reset_if_expired(&mut self) -> bool {
        const MAX_REUSE_DURATION: Duration = Duration::from_secs(30);
        let max_age = self.scan_duration + (self.scan_duration * 10).min(MAX_REUSE_DURATION);
        let is_expired = self.start_time.is_none_or(|started| started.elapsed() >= max_age);
        if is_expired {
            *self = Self { start_time: Some(Instant::now()), scan_duration: Duration::ZERO };
        }
        is_expired
    }

    /// Runs `scan` and adds its duration to the total. A failure expires the cache.
    fn measure_scan<T>(&mut self, scan: impl FnOnce() -> Result<T>) -> Result<T> {
        let started = Instant::now();
        let result = scan().inspect_err(|_| self.start_time = None);
        self.scan_duration += started.elapsed();
        result
    }
}

/// `path` without `.`, `..` and repeated slashes, which libvirt keeps in the path of a backing file or a disk.
pub fn normalize_path(path: &str) -> String {
    let Some(relative_path) = path.strip_prefix('/') else { return path.to_owned() };
    let mut components = Vec::new();
    for component in relative_path.split('/') {
        match component {
            "" | "." => {}
            ".." => drop(components.pop()),
            _ => components.push(component),
        }
    }
    format!("/{}", components.join("/"))
}

/// Formats `names` as "the guest `a`" or "the guests `a`, `b`". `None` if there are none.
pub fn format_names<'a>(noun: &str, names: impl IntoIterator<Item = &'a String>) -> Option<String> {
    const MAX_NAMES: usize = 5;
    let mut names: Vec<_> = names.into_iter().map(|name| format!("`{name}`")).collect();
    names.sort();
    match names.len() {
        0 => None,
        1 => Some(format!("the {noun} {}", names[0])),
        2..=MAX_NAMES => Some(format!("the {noun}s {}", names.join(", "))),
        count => Some(format!("the {noun}s {} and {} more", names[..MAX_NAMES].join(", "), count - MAX_NAMES)),
    }
}

pub fn format_guest_names(guests: &[Guest]) -> Option<String> {
    format_names("guest", guests.iter().map(|guest| &guest.name))
}

/// Refuses a delete if there are `users`.
pub fn reject_delete_if_in_use(users: Option<String>) -> Result<()> {
    match users {
        Some(users) => bail!(
            "it is in use by {users}, so it was not deleted. Detach or delete what uses it, or leave it on the host \
             with the `retainOnDelete` option"
        ),
        None => Ok(()),
    }
}
