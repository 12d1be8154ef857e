//! A snapshot's metadata, as libvirt stores it.

use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::disks::{self, Disk};
use crate::libvirt::{DomainHandle, Host};
use crate::storage::usage;
use crate::xml::Element;

/// The description of a snapshot while it is created or deleted.
pub const INCOMPLETE_DESCRIPTION: &str =
    "Pulumi has not finished creating or deleting this snapshot. Do not revert to it";

#[derive(Clone, PartialEq)]
pub struct Snapshot(pub Element);

/// `qemu-img` reverts to the snapshot whose id is the given text before it compares names, and ids are small numbers.
pub fn resembles_qcow2_id(name: &str) -> bool {
    name.parse().is_ok_and(|number: u32| number < 1_000_000)
}

impl Snapshot {
    /// The snapshots of `domain` whose name `is_selected`, from the oldest to the newest.
    pub fn list_snapshots(domain: &DomainHandle, is_selected: impl Fn(&str) -> bool) -> Result<Vec<Self>> {
        let mut snapshots: Vec<_> = domain.list_snapshots(is_selected)?.into_iter().map(Self).collect();
        snapshots.sort_by(|a, b| (a.get_timestamp(), a.get_name()).cmp(&(b.get_timestamp(), b.get_name())));
        Ok(snapshots)
    }

    pub fn get_name(&self) -> &str {
        self.0.get_value("name").unwrap_or_default()
    }

    pub fn get_description(&self) -> Option<&str> {
        self.0.get_value("description").filter(|text| !text.is_empty())
    }

    pub fn set_description(&mut self, description: Option<&str>) {
        self.0.remove_path("description");
        description.into_iter().for_each(|text| self.0.set_value("description", text));
    }

    pub fn get_parent_name(&self) -> Option<&str> {
        self.0.get_value("parent/name")
    }

    /// Its creation time, in seconds since the epoch.
    pub fn get_timestamp(&self) -> u64 {
        self.0.get_value("creationTime").and_then(|seconds| seconds.parse().ok()).unwrap_or_default()
    }

    pub fn format_creation_time(&self) -> String {
        humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(self.get_timestamp()))
            .to_string()
    }

    pub fn is_complete(&self) -> bool {
        self.get_description() != Some(INCOMPLETE_DESCRIPTION)
    }

    /// Whether its data is stored inside the disks' qcow2 files, and not as layers of their backing chains.
    pub fn is_internal(&self) -> bool {
        self.0.has_path("disks/disk[@snapshot=internal]")
    }

    /// Other tools store memory in the first disk.
    pub fn has_internal_memory(&self) -> bool {
        self.0.has_path("memory[@snapshot=internal]")
    }

    /// The domain's persistent definition when it was taken.
    pub fn get_persistent_definition(&self) -> Option<&Element> {
        self.0.find_all("inactiveDomain").pop().or(self.0.find_all("domain").pop())
    }

    pub fn set_persistent_definition(&mut self, mut definition: Element) {
        definition.name = "inactiveDomain".to_owned();
        self.0.replace_children(|child| child.name == "inactiveDomain", vec![definition]);
    }

    /// The disks that it has captured, each with the file that has the snapshot's data.
    pub fn list_disks(&self, host: &Host) -> Result<Vec<Disk>> {
        let list_disks = |definition: Option<&Element>| {
            definition.map_or(Ok(Vec::new()), |definition| disks::list_writable_disks(host, definition))
        };
        let (persistent_disks, mut disks) =
            (list_disks(self.get_persistent_definition())?, list_disks(self.0.find_all("domain").pop())?);
        disks.retain(|disk| usage::is_disk_captured(&self.0, &disk.target));
        // A live definition also lists the base image, which must stay up to its overlay's header.
        let prefer_persistent =
            |disk: Disk| persistent_disks.iter().find(|other| **other == disk).cloned().unwrap_or(disk);
        Ok(disks.into_iter().map(prefer_persistent).collect())
    }
}
