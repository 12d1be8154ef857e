//! The constraints of a pool type on a volume: its format, its name, and whether it can be created or resized.

use anyhow::{Context, Result, ensure};

use super::lookup::ResolvedVolume;
use super::root_squash;
use crate::image::DiskFormat;
use crate::libvirt::{Host, ObjectHandle, PoolHandle, VolumeHandle};
use crate::storage::pool_type::PoolType;
use crate::xml::Element;

/// `None` for a type that Pool does not support, whose constraints libvirt enforces.
pub fn get_pool_type(host: &Host, pool: &PoolHandle) -> Result<Option<PoolType>> {
    Ok(PoolType::from_definition(&*pool.get_cached_xml(host)?))
}

pub fn is_file_based(host: &Host, pool: &PoolHandle) -> Result<bool> {
    Ok(pool.get_directory(host)?.is_some())
}

/// The format of an empty volume.
pub fn get_default_format(is_file: bool) -> DiskFormat {
    if is_file { DiskFormat::Qcow2 } else { DiskFormat::Raw }
}

/// A copy of the `volume` definition, adapted to `pool`. Fails if the pool cannot create it.
pub fn adapt_definition(host: &Host, pool: &PoolHandle, volume: &Element) -> Result<Element> {
    let (mut volume, definition) = (volume.clone(), pool.get_cached_xml(host)?);
    root_squash::set_qemu_owner(host, pool, &mut volume)?;
    let Some(pool_type) = PoolType::from_definition(&definition).filter(|pool_type| !pool_type.is_file_based()) else {
        return Ok(volume);
    };
    ensure!(
        !pool_type.has_fixed_luns(),
        "the volumes of an iSCSI pool are created on its target. Create the LUN there, and use it by `Volume.get` or \
         by its name, as in `volumeId: \"{}/unit:0:0:1\"`",
        pool.get_name()?
    );
    // A partition's format is its partition type, and LVM would create a snapshot for a partial allocation.
    volume.get_or_insert("target").remove_children(|child| child.name == "format");
    if matches!(pool_type, PoolType::Disk | PoolType::Logical) {
        volume.remove_path("allocation");
    }
    if pool_type == PoolType::Disk {
        // libvirt detects a wrong name only after it has created the partition, and may not delete that.
        let existing_names = pool.list_volumes()?.iter().map(VolumeHandle::get_name).collect::<Result<Vec<_>>>()?;
        let device = definition.find_all("source/device").into_iter().next().context("the pool has no device")?;
        let name = volume.get_value("name").unwrap_or_default();
        if let Some(next_name) = get_next_partition_name(device, &existing_names)
            .filter(|_| !existing_names.iter().any(|other| other == name))
        {
            ensure!(
                name == next_name,
                "`name`: a volume of a `disk` pool is named after its partition, and the next one is `{next_name}`. \
                 Set `name` to that, and order several with the option `dependsOn`"
            );
        }
    }
    Ok(volume)
}

/// `None` if only the host can determine the name: for a symbolic link or a device-mapper device.
fn get_next_partition_name(device: &Element, existing_names: &[String]) -> Option<String> {
    let disk = device.get_attribute("path")?.strip_prefix("/dev/").filter(|name| !name.contains('/'))?;
    let separator = if disk.ends_with(|character: char| character.is_ascii_digit()) { "p" } else { "" };
    (1..).map(|number| format!("{disk}{separator}{number}")).find(|name| !existing_names.contains(name))
}

/// Whether newly allocated space contains the data of deleted volumes. Files, zvols and RBD images read as zeros.
pub fn has_stale_data(host: &Host, pool: &PoolHandle) -> Result<bool> {
    Ok(matches!(get_pool_type(host, pool)?, Some(PoolType::Disk | PoolType::Logical)))
}

/// How to resize a volume of `pool` manually, if libvirt cannot.
pub fn find_manual_resize_method(host: &Host, pool: &PoolHandle) -> Result<Option<&'static str>> {
    Ok(match get_pool_type(host, pool)? {
        Some(PoolType::Disk) => Some("with `parted`"),
        Some(PoolType::Logical) => Some("with `lvextend`"),
        Some(PoolType::Zfs) => Some("with `zfs set volsize`"),
        Some(PoolType::Iscsi | PoolType::IscsiDirect | PoolType::Scsi) => Some("on its target"),
        _ => None,
    })
}

/// The shell command that zeroes `volume` from `offset` to its end.
pub fn format_zero_command(volume: &ResolvedVolume, offset: u64) -> String {
    format!("blkdiscard --force --zeroout --offset {offset} {}", shell_words::quote(volume.get_path()))
}

pub fn require_deletable_volumes(host: &Host, pool: &PoolHandle) -> Result<()> {
    ensure!(
        !get_pool_type(host, pool)?.is_some_and(PoolType::has_fixed_luns),
        "it is a LUN of an iSCSI target, and only the target can delete it. Keep it with the `retainOnDelete` option"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn next_partition_has_the_lowest_unused_number() {
        let get_next_name = |path, existing_names: &[&str]| {
            let existing_names: Vec<_> = existing_names.iter().map(|name| name.to_string()).collect();
            get_next_partition_name(&Element::new("device").with_value("@path", path), &existing_names)
        };
        assert_eq!(get_next_name("/dev/sdb", &["sdb1", "sdb3"]).unwrap(), "sdb2");
        assert_eq!(get_next_name("/dev/nvme0n1", &[]).unwrap(), "nvme0n1p1");
        assert_eq!(get_next_name("/dev/disk/by-id/wwn-1", &[]), None);
    }
}
