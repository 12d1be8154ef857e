//! Classifies a network's changes by its state on the host, and rejects those that cannot be applied.

use anyhow::Result;
use property_schema::{ChangeImpact, PropertyObject, ValidationErrors};
use pulumi_provider::{Map, Path, Value};

use super::dhcp::NetworkDhcp;
use super::mode::NetworkMode;
use super::{Network, bridge, entries, guests, view};
use crate::framework::lifecycle::DefinedObject;
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::{Host, NetworkHandle, NetworkSection, ObjectHandle};
use crate::storage::usage::{self, DomainFilter};
use crate::xml::Element;

pub const REMOVES_RESERVATIONS_REASON: &str = "it removes reservations of other owners";

/// Whether the live and persistent definitions differ in a setting that requires a restart.
pub fn is_restart_pending(network: &DefinedObject<NetworkHandle>) -> Result<bool> {
    let Some(live) = network.handle.get_live_xml()? else { return Ok(false) };
    let strip_live_settings = |definition: &Element| {
        let mut view = view::normalize_xml(definition);
        // These change live, or libvirt adds them at the start.
        let live_xpaths =
            ["dhcp/@enabled", "dhcp/@leaseTime", "dhcp/range", "dhcp/host", "dns/host", "dns/srv", "dns/txt"];
        let runtime_xpaths = ["portgroup", "@connections", "forward/interface", "forward/address", "forward/@dev"];
        live_xpaths.into_iter().chain(runtime_xpaths).for_each(|xpath| view.remove_path(xpath));
        if !network.persistent_xml.has_path("forward/nat/port") {
            view.remove_path("forward/nat/port");
        }
        view
    };
    Ok(!strip_live_settings(&live).is_equivalent(&strip_live_settings(&network.persistent_xml)))
}

pub fn validate_update(host: &Host, update: &mut ResourceUpdate<Network>, errors: &mut ValidationErrors) -> Result<()> {
    let Some(network) = DefinedObject::<NetworkHandle>::find_by_id(host, &update.id)? else { return Ok(()) };
    let list_guest_names = |filter| {
        guests::list_connected_guests(host, &network.handle, filter).map(|guests| usage::format_guest_names(&guests))
    };
    if let Some(change) = update.diff.iter_changes_with_impact(ChangeImpact::Replace).next() {
        if let Some(guests) = list_guest_names(DomainFilter::Defined)? {
            let reason = format!(
                "changing it would replace the network, which is in use by {guests}. Declare a second Network, move \
                 the guests to it, and remove this one"
            );
            errors.add_error(change.path.clone(), reason);
        }
        return Ok(());
    }
    let (policy, is_running) = (update.desired.restart_policy, network.handle.is_running()?);
    policy.validate_update(update, is_running, update.current.restart_pending && is_restart_pending(&network)?, errors);
    bridge::validate_update(host, update, &network, errors)?;

    if removes_undeclared_reservations(&network.persistent_xml, update) {
        let dhcp_enabled = Path::from(Network::KEYS.dhcp).with_field(NetworkDhcp::KEYS.enabled);
        let causes = [Network::KEYS.addresses.into(), dhcp_enabled, Network::KEYS.mode.into()];
        let is_cause = |path: &Path| causes.iter().any(|cause| path.has_overlap_with(cause));
        for change in update.diff.changes.iter_mut().filter(|change| is_cause(&change.path)) {
            change.set_impact(change.impact, REMOVES_RESERVATIONS_REASON);
        }
    }

    let previous_mode = NetworkMode::from_definition(&network.persistent_xml);
    let Some(mode) = update
        .get_changed_input(Network::KEYS.mode)
        .or((!update.diff.has_change_at(Network::KEYS.mode)).then_some(previous_mode))
    else {
        return Ok(());
    };
    if update.desired.mode.is_none() {
        mode.validate_inputs(&update.desired, errors);
    }
    if let Some((input, reason)) = mode.get_required_input() {
        // A bridge that libvirt created cannot serve as the host bridge.
        let is_kept = !update.diff.has_change_at(input) && (mode == previous_mode || input != Network::KEYS.bridge);
        let current_value = update.current.to_map().remove(input).filter(|_| is_kept);
        if update.diff.to.get(input).or(current_value.as_ref()).is_none_or(Value::is_empty_list) {
            errors.add_error(input, reason);
        }
    }
    if mode != previous_mode
        && !(mode.has_bridge() && previous_mode.has_bridge())
        && policy.should_restart_now(update)
        && let Some(guests) = list_guest_names(DomainFilter::Running)?
    {
        let reason = format!(
            "cannot change from `{previous_mode}` to `{mode}` under {guests}, since libvirt cannot move a running guest that way. \
             Stop the guests first, or set `restartPolicy` to `defer`"
        );
        errors.add_error(Network::KEYS.mode, reason);
    }
    Ok(())
}

fn removes_undeclared_reservations(persistent: &Element, update: &ResourceUpdate<Network>) -> bool {
    let count_undeclared = |inputs: &Map, definition: &Element| {
        let declared_count = Path::from(Network::KEYS.dhcp)
            .with_field(NetworkDhcp::KEYS.hosts)
            .get_value(inputs)
            .map_or(0, |hosts| hosts.as_items().len());
        entries::list_section_entries(definition, NetworkSection::DhcpHost).len().saturating_sub(declared_count)
    };
    // Unknown values in a preview make the comparison meaningless.
    update.diff.to.values().all(Value::is_known)
        && count_undeclared(&update.diff.to, &view::patch_definition(persistent, &update.diff, &update.desired))
            < count_undeclared(&update.diff.from, persistent)
}
