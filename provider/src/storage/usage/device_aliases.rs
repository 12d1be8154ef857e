//! Finds the guests that may use a block volume under another device name. libvirt resolves no symlink in `/dev`.

use anyhow::Result;

use super::{UsageGraph, format_names};
use crate::libvirt::Host;
use crate::storage::lookup::ResolvedVolume;

/// The additional names that udev and the kernel assign to a partition, a logical volume or a ZFS volume.
const ALIAS_PREFIXES: [&str; 4] = ["/dev/disk/", "/dev/block/", "/dev/dm-", "/dev/zd"];

/// Whether `alias` names the device with `path` and `key`. `None` if the name is inconclusive.
fn match_alias(alias: &str, path: &str, key: &str) -> Option<bool> {
    if !ALIAS_PREFIXES.iter().any(|prefix| alias.starts_with(prefix)) {
        return Some(false);
    }
    // A logical volume's key is its UUID.
    if let Some(uuids) = alias.strip_prefix("/dev/disk/by-id/dm-uuid-LVM-") {
        return Some(uuids.ends_with(&key.replace('-', "")));
    }
    if !["/dev/disk/by-id/", "/dev/disk/by-path/"].iter().any(|prefix| alias.starts_with(prefix)) {
        return None;
    }
    // These name a whole disk, or one of its partitions by number.
    let partition_number = &path[path.trim_end_matches(|character: char| character.is_ascii_digit()).len()..];
    (!alias.ends_with(&format!("-part{partition_number}"))).then_some(false)
}

impl UsageGraph {
    /// If a device's name is inconclusive, it matches when its size equals that of `volume`.
    pub fn describe_alias_users(&self, host: &Host, volume: &ResolvedVolume) -> Result<Option<String>> {
        for (domain, disk) in self.list_references().filter(|(_, disk)| self.get_file(&disk.location).is_none()) {
            let is_alias = match match_alias(&disk.location, volume.get_path(), volume.get_key()) {
                Some(is_alias) => is_alias,
                // The device can be absent, or appear only in an inactive definition.
                None => match domain.handle.get_device_size(&disk.location) {
                    Err(error) if host.was_connection_lost() => return Err(error),
                    size => size.ok() == Some(volume.get_capacity("raw")),
                },
            };
            if is_alias {
                return Ok(format_names("guest", [&domain.name]).map(|guest| format!("{guest} as `{}`", disk.location)));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn alias_matches_only_when_its_name_is_conclusive() {
        let match_partition = |alias| match_alias(alias, "/dev/sdb12", "/dev/sdb12");
        assert_eq!(["/dev/disk/by-id/wwn-1-part12", "/dev/disk/by-partuuid/1"].map(match_partition), [None; 2]);
        let other_devices = ["/dev/disk/by-id/wwn-1-part2", "/dev/disk/by-path/pci-1", "/dev/sdc12", "/srv/disk"];
        assert_eq!(other_devices.map(match_partition), [Some(false); 4]);
        let match_logical_volume = |alias| match_alias(alias, "/dev/vg/data", "ab-cd");
        let names = ["/dev/disk/by-id/dm-uuid-LVM-vgabcd", "/dev/disk/by-id/dm-uuid-LVM-vgefgh", "/dev/dm-3"];
        assert_eq!(names.map(match_logical_volume), [Some(true), Some(false), None]);
    }
}
