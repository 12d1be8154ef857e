//! Checks of a network's bridge against the host's interfaces.
//!
//! When a network fails to start, libvirt 10.8 and later delete the interface with its bridge's name, even if libvirt
//! did not create it. An existing interface of that name makes the start fail, so such a network is never defined or
//! started.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use anyhow::{Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use property_schema::{InputDiff, PartialInputs, ValidationErrors};
use pulumi_provider::Map;

use super::mode::NetworkMode;
use super::{Network, view};
use crate::framework::extra_xml::Definition;
use crate::framework::lifecycle::DefinedObject;
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::versions::FAILED_START_DELETES_BRIDGE;
use crate::libvirt::{Host, NetworkHandle, ObjectHandle, get_errno};
use crate::xml::Element;

/// The inputs that decide whether libvirt creates a bridge, and its name.
const BRIDGE_INPUTS: [&str; 3] = [Network::KEYS.mode, Network::KEYS.bridge, Network::KEYS.extra_xml];

/// Network ids by URN. The create preview of a replacement does not receive the id of the replaced network.
static NETWORK_IDS: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

/// The reason why libvirt must not create a bridge with a given name.
#[derive(Debug)]
pub struct BridgeConflict(String);

impl Display for BridgeConflict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub fn record_network_id(host: &Host, id: &str) {
    NETWORK_IDS.lock().insert(host.context.urn().to_owned(), id.to_owned());
}

/// The name of the bridge that libvirt creates for `definition`.
fn get_managed_bridge(definition: &Element) -> Option<&str> {
    definition.get_value("bridge/@name").filter(|_| NetworkMode::from_definition(definition).has_managed_bridge())
}

/// `is_predecessor` selects the networks that are stopped before `definition` starts.
fn find_bridge_conflict(
    host: &Host,
    definition: &Element,
    is_predecessor: impl Fn(&NetworkHandle) -> bool,
) -> Result<Option<BridgeConflict>> {
    let Some(bridge) = get_managed_bridge(definition) else { return Ok(None) };
    let (uri, mode) = (&host.uri, NetworkMode::from_definition(definition));
    let conflict = |cause: String| {
        Ok(Some(BridgeConflict(format!(
            "in the mode `{mode}` libvirt creates the bridge `{bridge}`, but {cause}. To use an existing bridge, set \
             `mode` to `bridge` and remove `addresses`; otherwise choose another name for `bridge`"
        ))))
    };
    // `extraXml` can set such a name. libvirt's cleanup would treat `br0:1` as `br0`.
    if bridge.contains([':', '/']) {
        return conflict("an interface name cannot contain `:` or `/`".to_owned());
    }
    let mut is_released = false;
    for network in NetworkHandle::list_networks(host)? {
        let Some(current) = network.get_live_xml()?.filter(|current| current.get_value("bridge/@name") == Some(bridge))
        else {
            continue;
        };
        if !is_predecessor(&network) {
            return conflict(format!("the network `{}` on {uri} has that bridge", network.get_name()?));
        }
        is_released |= get_managed_bridge(&current).is_some() && network.is_running()?;
    }
    if is_released {
        return Ok(None);
    }
    match host.has_interface(bridge)? {
        Some(true) => conflict(format!("{uri} already has an interface of that name, which libvirt could delete")),
        None if FAILED_START_DELETES_BRIDGE.contains(host.get_daemon_version()?) => bail!(
            "cannot check whether {uri} has an interface `{bridge}`, which libvirt would delete. Install libvirt's \
             interface driver there, or give `bridge` a name of at most 11 characters"
        ),
        _ => Ok(None),
    }
}

/// Fails with a [`BridgeConflict`] if starting `definition` would collide with an interface or another network.
pub fn require_unused_bridge_name(host: &Host, definition: &Element) -> Result<()> {
    let is_same_network =
        |network: &NetworkHandle| definition.get_value("name").is_some_and(|name| network.has_uuid_or_name(name));
    find_bridge_conflict(host, definition, is_same_network)?.map_or(Ok(()), |conflict| bail!(conflict))
}

/// Converts the error of a start that could not create the bridge into a [`BridgeConflict`].
pub fn convert_start_error(error: anyhow::Error) -> anyhow::Error {
    if get_errno(&error) != Some(libc::EEXIST) {
        return error;
    }
    anyhow!(BridgeConflict(format!("{error}. To use a bridge that the hypervisor has, set `mode` to `bridge`")))
}

/// In the mode `bridge`, libvirt would start the network without its bridge, and fail each guest that joins it.
pub fn require_host_bridge(host: &Host, definition: &Element) -> Result<()> {
    if let Some(bridge) =
        definition.get_value("bridge/@name").filter(|_| NetworkMode::from_definition(definition) == NetworkMode::Bridge)
    {
        ensure!(
            !host.is_interface_missing(bridge)?,
            "{} has no interface `{bridge}`; create the bridge there first, or correct `bridge`",
            host.uri
        );
    }
    Ok(())
}

/// The part of a name that a replacement keeps.
fn strip_random_suffix(name: &str) -> &str {
    let is_random = |suffix: &str| suffix.len() == 7 && suffix.chars().all(|c| c.is_ascii_hexdigit());
    name.rsplit_once('-').filter(|(_, suffix)| is_random(suffix)).map_or(name, |(stem, _)| stem)
}

pub fn preview_create(host: &Host, network: &PartialInputs<Network>) -> Result<()> {
    if BRIDGE_INPUTS.iter().any(|input| network.is_unresolved(*input)) {
        return Ok(());
    }
    let definition = Definition::new(&view::build_definition(network), network.extra_xml.as_ref()).xml;
    // Another resource of this run may create the host.
    if get_managed_bridge(&definition).is_none() || host.ensure_connected().is_err() {
        return Ok(());
    }
    let replaced_id = NETWORK_IDS.lock().get(host.context.urn()).cloned();
    // `pulumi up --replace` passes nothing about the replaced network, so it is matched by name.
    let is_replaced = |other: &NetworkHandle| {
        let names = network.name.as_deref().zip(other.get_name().ok());
        replaced_id.as_ref().is_some_and(|id| other.has_uuid_or_name(id))
            || names.is_some_and(|(name, other)| strip_random_suffix(name) == strip_random_suffix(&other))
    };
    find_bridge_conflict(host, &definition, is_replaced)?.map_or(Ok(()), |conflict| bail!(conflict))
}

/// Rejects an update that defines a conflicting bridge name, or starts such a bridge now or at the host's next boot.
pub fn validate_update(
    host: &Host,
    update: &ResourceUpdate<Network>,
    network: &DefinedObject<NetworkHandle>,
    errors: &mut ValidationErrors,
) -> Result<()> {
    let is_relevant = BRIDGE_INPUTS.iter().any(|input| update.diff.has_change_at(*input))
        || update.desired.restart_policy.should_restart_now(update)
        || [Network::KEYS.running, Network::KEYS.autostart]
            .iter()
            .any(|input| update.get_changed_input(input) == Some(true));
    // Other inputs may be unknown in a preview.
    let [from, to] = [&update.diff.from, &update.diff.to].map(|inputs| -> Map {
        BRIDGE_INPUTS.iter().filter_map(|input| Some((input.to_string(), inputs.get(*input)?.clone()))).collect()
    });
    if !is_relevant || !to.values().all(|value| value.is_known()) {
        return Ok(());
    }
    let diff = InputDiff { changes: Vec::new(), from, to, expected: Map::new() };
    let layers = (update.current.layer.as_ref(), update.desired.extra_xml.as_ref());
    let edited = Definition::from_edit(&network.persistent_xml, update, layers, |base| {
        Ok(view::patch_definition(base, &diff, &update.desired))
    })?;
    if let Some(BridgeConflict(reason)) =
        find_bridge_conflict(host, &edited.xml, |other| other.has_uuid_or_name(&update.id))?
    {
        errors.add_error(Network::KEYS.bridge, reason);
    }
    Ok(())
}
