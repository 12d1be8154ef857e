//! A domain's NVRAM file: `<nvram>`, or from libvirt 12.1 `<varstore>`. libvirt derives its name from the domain's.

use anyhow::{Context, Result};
use uuid::Uuid;

use super::selection;
use crate::libvirt::versions::{AUTOSELECTION_NEEDS_LOADER, FIRMWARE_SELECTED_AT_START, UNDEFINE_IGNORES_NVRAM_PATH};
use crate::libvirt::{DomainHandle, Host, NvramAction, ObjectHandle};
use crate::resources::domain::Domain;
use crate::storage::record::VolumeRecord;
use crate::storage::usage;
use crate::storage::usage::{DomainFilter, UsageGraph};
use crate::xml::Element;

/// Above the size of any firmware's variable store.
pub const MAX_NVRAM_BYTES: u64 = 128 << 20;
const NVRAM_XPATH: &str = "os/nvram";
const VARSTORE_XPATH: &str = "os/varstore/@path";

pub fn get_nvram_path(definition: &Element) -> Option<&str> {
    let xpaths = ["os/nvram/source/@file", "os/nvram/source/@dev", NVRAM_XPATH, VARSTORE_XPATH];
    xpaths.iter().filter_map(|xpath| definition.get_value(xpath)).map(str::trim).find(|path| !path.is_empty())
}

fn is_autoselected(definition: &Element) -> bool {
    definition.get_value("os/@firmware") == Some("efi")
}

fn set_nvram_path(host: &Host, definition: &mut Element, xpath: &str, path: &str) -> Result<()> {
    definition.set_value(xpath, path);
    if AUTOSELECTION_NEEDS_LOADER.contains(host.get_daemon_version()?) {
        definition.get_or_insert("os/loader");
    }
    Ok(())
}

/// Gives a new NVRAM a unique path if a renamed domain still uses the default path for this name.
pub fn assign_unique_nvram_path(host: &Host, view: &mut Element, uses_varstore: bool) -> Result<()> {
    let (xpath, suffix) = if uses_varstore { (VARSTORE_XPATH, ".json") } else { (NVRAM_XPATH, "_VARS.") };
    let default_name = format!("/{}{suffix}", view.get_value("name").unwrap_or_default());
    let has_default_name = |guest: &Element| guest.get_value(xpath).is_some_and(|path| path.contains(&default_name));
    if let Some(user) = usage::find_guests(host, DomainFilter::Defined, has_default_name)?.first()
        && let Some(path) =
            user.handle.get_persistent_xml()?.as_ref().and_then(|persistent| persistent.get_value(xpath))
    {
        set_nvram_path(host, view, xpath, &path.replace(&default_name, &format!("/{}{suffix}", Uuid::new_v4())))?;
    }
    Ok(())
}

/// Writes the NVRAM path into `definition` before a rename. Some libvirt versions do not persist it, and would create a
/// new NVRAM under the new name.
pub fn pin_nvram_path(host: &Host, domain: &DomainHandle, definition: &mut Element) -> Result<()> {
    let is_stateless = definition.get_value("os/loader/@stateless") == Some("yes");
    let is_pinned = get_nvram_path(definition).is_some() || definition.has_path("os/nvram/source");
    if !is_autoselected(definition) || is_stateless || is_pinned {
        return Ok(());
    }
    if !FIRMWARE_SELECTED_AT_START.contains(host.get_daemon_version()?) {
        return Ok(());
    }
    let path = match domain.get_live_xml()?.as_ref().and_then(get_nvram_path) {
        Some(path) => path.to_owned(),
        None => selection::query_firmware_selection(host, definition)?
            .and_then(|selection| selection.nvram_path)
            .context("cannot determine the domain's NVRAM path; start it, and rename it while it runs")?,
    };
    set_nvram_path(host, definition, NVRAM_XPATH, &path)
}

/// Undefines the stopped domain, and deletes its NVRAM if libvirt created it and no other domain uses it.
pub fn undefine_domain_and_nvram(
    host: &Host,
    handle: &DomainHandle,
    definition: &Element,
    domain: &Domain,
) -> Result<()> {
    let mut action = choose_nvram_action(host, definition, domain)?;
    // The file at the default path may belong to a renamed domain.
    if action == NvramAction::Delete
        && is_autoselected(definition)
        && get_nvram_path(definition).is_some()
        && UNDEFINE_IGNORES_NVRAM_PATH.contains(host.get_daemon_version()?)
        && disable_autoselection(host, definition).is_err()
    {
        action = NvramAction::Keep;
    }
    handle.undefine_with_nvram(host, action)
}

/// Redefines the domain with the loader that libvirt selects for it.
fn disable_autoselection(host: &Host, definition: &Element) -> Result<()> {
    let loader_path =
        selection::query_firmware_selection(host, definition)?.and_then(|selection| selection.loader_path);
    let mut definition = definition.clone().with_value("os/loader", loader_path.context("no UEFI firmware matches")?);
    ["os/@firmware", "os/firmware"].into_iter().for_each(|xpath| definition.remove_path(xpath));
    DomainHandle::define_xml(
        host,
        &definition.with_value("os/loader/@readonly", "yes").with_value("os/loader/@type", "pflash"),
    )
    .map(drop)
}

fn choose_nvram_action(host: &Host, definition: &Element, domain: &Domain) -> Result<NvramAction> {
    let Some(path) = get_nvram_path(definition) else { return Ok(NvramAction::Delete) };
    let is_declared = domain.extra_xml.as_ref().is_some_and(|fragment| get_nvram_path(&fragment.0).is_some());
    if is_declared || !is_generated_path(path) || VolumeRecord::read_record(host, path)?.is_some() {
        return Ok(NvramAction::Keep);
    }
    let graph = UsageGraph::load_without_files(host)?;
    let users = graph.find_location_users(host, &usage::normalize_path(path))?;
    let is_shared =
        users.describe_guests(|other, _| Some(other.name.as_str()) != definition.get_value("name")).is_some();
    Ok(if is_shared { NvramAction::Keep } else { NvramAction::Delete })
}

pub fn is_generated_path(path: &str) -> bool {
    let get_name = |directory| path.rsplit_once(directory).map(|(_, name)| name).unwrap_or_default();
    get_name("/nvram/").contains("_VARS.") || get_name("/varstore/").ends_with(".json")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generated_nvram_and_varstore_paths_are_recognized() {
        let is_generated = |nvram_xml: &str| {
            let definition = Element::parse(&format!("<domain><os>{nvram_xml}</os></domain>")).unwrap();
            get_nvram_path(&definition).map(is_generated_path)
        };
        assert_eq!(is_generated("<nvram>/var/lib/libvirt/qemu/nvram/a_VARS.qcow2</nvram>"), Some(true));
        assert_eq!(is_generated("<varstore path='/var/lib/libvirt/qemu/varstore/a.json'/>"), Some(true));
        assert_eq!(is_generated("<nvram> <source file='/srv/a_VARS.fd'/> </nvram>"), Some(false));
        assert_eq!(is_generated("<varstore path='/srv/a.json'/>"), Some(false));
        assert_eq!(is_generated("<varstore template='/srv/a.json'/>"), None);
    }
}
