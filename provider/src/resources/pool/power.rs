//! Starts a pool, and finds the guests that stopping it would affect.

use anyhow::{Context, Result, anyhow};

use super::{Pool, PoolType};
use crate::libvirt::{Host, OBJECT_NOT_FOUND, ObjectHandle, PoolHandle, VolumeHandle};
use crate::storage::usage;
use crate::storage::usage::DomainFilter;
use crate::xml::Element;

/// With `initialize`, formats a device on which libvirt detects no existing format.
pub fn start_pool(pool: &PoolHandle, initialize: bool) -> Result<()> {
    // A device that already has the format is not reformatted.
    let Err(error) = pool.start_object() else { return Ok(()) };
    let pool_type = PoolType::require_supported_type(&pool.get_persistent_xml()?.context(OBJECT_NOT_FOUND)?)?;
    if !pool_type.allows_input(Pool::KEYS.initialize) {
        return Err(error);
    }
    if !initialize {
        return Err(anyhow!("{error}\nIf its device is blank, set `initialize` to have it formatted"));
    }
    pool.format_blank_devices().map_err(|format_error| {
        anyhow!(
            "{error}\nIt {format_error}\n`initialize` formats only a blank device. To use what is on it, set \
             `source.format` to that; to discard it, run `wipefs --all` on the device"
        )
    })?;
    pool.start_object()
}

/// The names of the guests that would lose a disk if `pool` stopped.
pub fn describe_dependent_guests(host: &Host, pool: &PoolHandle, filter: DomainFilter) -> Result<Option<String>> {
    let Some(definition) = pool.get_live_xml()? else { return Ok(None) };
    let pool_type = PoolType::require_supported_type(&definition)?;
    // The LUNs of all iSCSI targets share one directory.
    let lun_paths = match pool_type {
        PoolType::Iscsi => pool.list_volumes()?.iter().map(VolumeHandle::get_path).collect::<Result<_>>()?,
        _ => Vec::new(),
    };
    let directory = format!("{}/", definition.get_value("target/path").unwrap_or_default());
    let is_served_by_pool = |path: &str| match pool_type {
        PoolType::Iscsi => lun_paths.iter().any(|lun_path| lun_path == path),
        _ => pool_type.is_required_by_running_guests() && path.starts_with(&directory),
    };
    let needs_pool = |source: &Element| {
        // libvirt resolves a volume by its pool's name only when the guest starts.
        let is_named = source.get_attribute("pool") == definition.get_value("name");
        (is_named && (filter == DomainFilter::Defined || pool_type.is_required_by_running_guests()))
            || source.get_attribute("file").or(source.get_attribute("dev")).is_some_and(is_served_by_pool)
    };
    Ok(usage::format_guest_names(&usage::find_guests(host, filter, |guest| {
        guest.find_descendants("source").any(needs_pool)
    })?))
}
