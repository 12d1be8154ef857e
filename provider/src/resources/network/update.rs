//! Plans a network's update. The new XML is defined first, so the network is not stopped if libvirt rejects it.

use anyhow::{Context, Result};
use property_schema::ChangeImpact;

use super::bridge::BridgeConflict;
use super::mode::NetworkMode;
use super::update_checks::REMOVES_RESERVATIONS_REASON;
use super::{Network, bridge, entries, reconnection, subnets, validate_and_start_network, view};
use crate::framework::driver::Operation;
use crate::framework::executor::{PlannedUpdate, UpdatePlan};
use crate::framework::extra_xml::Definition;
use crate::framework::lifecycle;
use crate::framework::resource::ResourceUpdate;
use crate::framework::transition::{PowerState, Transition, infer_pending_start};
use crate::libvirt::{LibvirtErrorKind, NetworkHandle, OBJECT_NOT_FOUND, ObjectHandle, has_error_kind};
use crate::xml::Element;

struct NetworkUpdater<'a> {
    operation: &'a Operation<'a>,
    network: NetworkHandle,
    /// The live and the persistent definition before the update.
    live: Element,
    persistent: Element,
    definition: Definition,
    is_running: bool,
    /// The bridge name is generated, and no guest stays connected to that bridge.
    may_rename_bridge: bool,
}

pub fn plan_update<'a>(operation: &'a Operation, update: &'a ResourceUpdate<Network>) -> Result<PlannedUpdate<'a>> {
    let (host, desired) = (operation.host, &update.desired);
    if update.diff.changes.iter().any(|change| change.reason.as_deref() == Some(REMOVES_RESERVATIONS_REASON)) {
        host.context.log_warning(
            "this removes DHCP reservations that the Network does not declare. Those of Domains and DhcpReservations \
             return when their own inputs change, or with their next refresh and `pulumi up`",
        );
    }
    let network = NetworkHandle::find_by_uuid_or_name(host, &update.id)?.context(OBJECT_NOT_FOUND)?;
    // `restore_concurrent_changes` requires the live definition to be read first.
    let (live, persistent) =
        (network.get_live_xml()?.context(OBJECT_NOT_FOUND)?, network.get_persistent_xml()?.context(OBJECT_NOT_FOUND)?);
    let layers = (update.current.layer.as_ref(), desired.extra_xml.as_ref());
    let definition = Definition::from_edit(&persistent, update, layers, |base| {
        Ok(view::patch_definition(base, &update.diff, desired))
    })?;
    let is_running = network.is_running()?;
    let is_start_pending = infer_pending_start(update, update.current.running, &persistent, &definition.xml);
    let transition = PowerState::new(is_running, is_start_pending).choose_transition(
        update.get_changed_input(Network::KEYS.running),
        desired.restart_policy.should_restart_now(update),
    );
    if matches!(transition, Transition::Start | Transition::Restart) {
        bridge::require_host_bridge(host, &definition.xml)?;
    }
    definition.record_layer(operation);
    let new_autostart = update.get_changed_input(Network::KEYS.autostart);
    let plan =
        plan_steps(transition, update.diff.has_impact(ChangeImpact::Restart), update.is_incomplete, new_autostart);
    let may_rename_bridge = desired.bridge.is_none() && transition != Transition::StayRunning;
    Ok(plan.with_state(NetworkUpdater {
        operation,
        network,
        live,
        persistent,
        definition,
        is_running,
        may_rename_bridge,
    }))
}

fn plan_steps<'a>(
    transition: Transition,
    needs_restart: bool,
    is_resumed: bool,
    new_autostart: Option<bool>,
) -> UpdatePlan<'a, NetworkUpdater<'a>> {
    use Transition::*;
    let mut plan = UpdatePlan::<NetworkUpdater>::default();
    if transition != StayRunning || needs_restart {
        plan.add_step("define", NetworkUpdater::define_network);
        plan.add_commit();
        if matches!(transition, StayRunning | Restart | Stop) {
            plan.add_step("restore_entries", |updater| {
                entries::restore_concurrent_changes(&updater.network, &updater.live)
            });
        }
    }
    match transition {
        StayRunning => plan.add_step("update_entries", NetworkUpdater::update_entries),
        Stop | StayStopped => plan.add_step("stop", |updater| updater.network.force_stop_object()),
        Start => plan.add_step("start", NetworkUpdater::restart_network),
        Restart => plan.add_restart_step("restart", NetworkUpdater::restart_network, |updater| {
            NetworkHandle::define_xml(updater.operation.host, &updater.persistent)?;
            updater.restart_network()
        }),
    }
    // `update_entries` has no revert, so a cancellation or a failure after it must not discard its result.
    if transition == StayRunning && !needs_restart && (is_resumed || new_autostart.is_some()) {
        plan.add_commit();
    }
    // The previous run may have been interrupted between the start and the reconnection.
    if transition == StayRunning && is_resumed {
        plan.add_step("reconnect", |updater| {
            reconnection::reconnect_guests(updater.operation.host, &updater.network, false)
        });
    }
    lifecycle::add_autostart_step(&mut plan, new_autostart, |updater| &updater.network);
    plan
}

impl NetworkUpdater<'_> {
    fn define_network(&mut self) -> Result<()> {
        let Self { operation, definition, .. } = self;
        if let Err(error) = definition.define_object::<NetworkHandle>(operation) {
            // libvirt gives the same free bridge name to networks that two programs define at once.
            // Its error for that has no code of its own.
            let is_name_taken = || {
                bridge::require_unused_bridge_name(operation.host, &definition.xml)
                    .is_err_and(|error| error.is::<BridgeConflict>())
            };
            if !self.may_rename_bridge || !has_error_kind(&error, LibvirtErrorKind::InternalError) || !is_name_taken() {
                return Err(error);
            }
            definition.xml.remove_path("bridge/@name");
            definition.define_object::<NetworkHandle>(operation)?;
        }
        operation.set_output(Network::KEYS.restart_pending, self.is_running);
        Ok(())
    }

    fn update_entries(&mut self) -> Result<()> {
        let (old, new) = (entries::list_entries(&self.persistent), entries::list_entries(&self.definition.xml));
        entries::update_entries(
            &self.network,
            &entries::subtract_entries(&old, &new),
            &entries::subtract_entries(&new, &old),
        )
    }

    fn restart_network(&mut self) -> Result<()> {
        let get_segment = |definition: &Element| match NetworkMode::from_definition(definition).has_managed_bridge() {
            true => (subnets::list_subnets(definition), None),
            false => (Vec::new(), definition.get_value("bridge/@name").map(str::to_owned)),
        };
        self.operation.set_start_pending();
        self.network.force_stop_object()?;
        validate_and_start_network(self.operation.host, &self.network)?;
        let resets_link = get_segment(&self.live) != get_segment(&self.definition.xml);
        reconnection::reconnect_guests(self.operation.host, &self.network, resets_link)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn running_network_is_redefined_only_for_changes_that_need_a_restart() {
        let cases = [
            (Transition::StayRunning, false, false, "update_entries"),
            (Transition::StayRunning, false, true, "update_entries commit reconnect"),
            (Transition::StayRunning, true, false, "define commit restore_entries update_entries"),
            (Transition::Restart, true, false, "define commit restore_entries restart"),
            (Transition::Stop, false, false, "define commit restore_entries stop"),
            (Transition::Start, false, true, "define commit start"),
        ];
        for (transition, needs_restart, is_resumed, expected) in cases {
            assert_eq!(plan_steps(transition, needs_restart, is_resumed, None).list_step_names(), expected);
        }
    }

    #[test]
    fn entry_changes_are_committed_before_autostart_is_set() {
        let plan = plan_steps(Transition::StayRunning, false, false, Some(true));
        assert_eq!(plan.list_step_names(), "update_entries commit set_autostart");
    }
}
