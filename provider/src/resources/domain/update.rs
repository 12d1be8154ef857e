//! Plans a domain's update. The new XML is defined first, so the guest is not stopped if libvirt rejects it.

use anyhow::Result;
use property_schema::{Change, ChangeImpact};
use pulumi_provider::DiffKind;

use super::Domain;
use super::snapshots::domain_hooks;
use super::updater::DomainUpdater;
use crate::framework::driver::Operation;
use crate::framework::executor::{PlannedUpdate, UpdatePlan};
use crate::framework::lifecycle::{self, DefinedObject};
use crate::framework::resource::ResourceUpdate;
use crate::framework::transition::{PowerState, Transition};
use crate::libvirt::DomainHandle;
use crate::storage::usage;
use crate::types::Name;

type DomainPlan<'a> = UpdatePlan<'a, DomainUpdater<'a>>;

/// The planner's inputs other than the transition.
#[derive(Clone, Copy, Default)]
struct PlanOptions {
    /// An interrupted run recorded live changes that are not applied yet.
    has_pending_live_changes: bool,
    has_start_marker: bool,
    changes_definition: bool,
    changes_interfaces: bool,
    changes_name: bool,
    new_autostart: Option<bool>,
    /// A guest that keeps running may lack an address.
    waits_for_addresses: bool,
    /// A deleted snapshot has left layers that could not be merged under the running guest.
    has_unmerged_layers: bool,
}

pub fn plan_update<'a>(operation: &'a Operation, update: &'a ResourceUpdate<Domain>) -> Result<PlannedUpdate<'a>> {
    // A snapshot or a backup of a domain that it names literally does not wait for this resource.
    let lock = usage::lock_domain(operation.host, update.id.parse()?)?;
    let domain = DefinedObject::<DomainHandle>::get_by_id(operation.host, &update.id)?;
    let has_unmerged_layers = domain_hooks::has_unmerged_layers(&domain.persistent_xml)?;
    let has_start_marker = DomainHandle::is_start_pending(&domain.persistent_xml);
    let transition = PowerState::new(
        domain.handle.was_running_at_lookup(),
        has_start_marker && update.desired.running != Some(false),
    )
    .choose_transition(
        update.get_changed_input(Domain::KEYS.running),
        update.desired.restart_policy.should_restart_now(update),
    );
    let updater = DomainUpdater::new(operation, update, domain, transition, lock)?;
    let adds_or_edits_interface = |change: &Change| {
        change.path.get_root_key() == Domain::KEYS.network_interfaces
            && change.kind != DiffKind::Delete
            && change.impact != ChangeImpact::Migrate
    };
    let options = PlanOptions {
        has_pending_live_changes: updater.has_pending_live_changes(),
        has_start_marker,
        changes_definition: update.diff.from != update.diff.to,
        changes_interfaces: update.diff.has_change_at(Domain::KEYS.network_interfaces),
        changes_name: update
            .get_changed_input::<Name>(Domain::KEYS.name)
            .is_some_and(|name| *name != *updater.get_previous_name()),
        new_autostart: update.get_changed_input(Domain::KEYS.autostart),
        waits_for_addresses: update.is_incomplete || update.diff.changes.iter().any(adds_or_edits_interface),
        has_unmerged_layers,
    };
    Ok(plan_steps(transition, options).with_state(updater))
}

fn plan_steps<'a>(transition: Transition, options: PlanOptions) -> DomainPlan<'a> {
    let mut plan = DomainPlan::default();
    if transition == Transition::StayRunning && options.has_pending_live_changes {
        plan.add_step("resume_live_changes", DomainUpdater::resume_live_changes);
    }
    plan.add_step("build_definition", DomainUpdater::build_definition);
    // With this order, the definition always has each reservation's MAC address, which identifies it after an
    // interruption.
    if options.changes_interfaces {
        plan.add_revertible_step(
            "remove_reservations",
            |updater| updater.reservations.remove_old_entries(),
            DomainUpdater::restore_old_reservations,
        );
    }
    if matches!(transition, Transition::StayRunning | Transition::Restart) {
        plan.add_revertible_step("write_marker", DomainUpdater::write_marker, DomainUpdater::restore_marker);
    }
    if options.changes_definition {
        plan.add_revertible_step("define", DomainUpdater::define_domain, DomainUpdater::restore_definition);
    }
    if options.changes_interfaces {
        plan.add_revertible_step(
            "add_reservations",
            |updater| updater.reservations.add_new_entries(),
            DomainUpdater::remove_new_reservations,
        );
    }
    plan.add_commit();
    if transition == Transition::StayRunning {
        plan.add_replanning_step("apply_live_changes", move |updater| {
            updater.apply_live_changes()?;
            let plan_restart = || add_power_steps(DomainPlan::default(), Transition::Restart, options);
            Ok(updater.validate_fallback_restart()?.then(plan_restart))
        });
    }
    add_power_steps(plan, transition, options)
}

fn add_power_steps(mut plan: DomainPlan, transition: Transition, options: PlanOptions) -> DomainPlan {
    let will_boot = matches!(transition, Transition::Start | Transition::Restart);
    match transition {
        Transition::Restart => plan.add_step("shut_down", DomainUpdater::shut_down_for_restart),
        Transition::Stop => plan.add_step("stop", DomainUpdater::stop_domain),
        _ => {}
    }
    if options.has_unmerged_layers && matches!(transition, Transition::Stop | Transition::StayStopped) {
        plan.add_step("merge_snapshot_layers", DomainUpdater::merge_snapshot_layers);
    }
    if options.changes_name {
        plan.add_step("rename", DomainUpdater::rename_domain);
    }
    match transition {
        Transition::Restart => plan.add_restart_step("start", DomainUpdater::start_domain, move |updater| {
            updater.restore_running_domain(options.changes_name)
        }),
        Transition::Start => plan.add_step("start", DomainUpdater::check_and_start_domain),
        _ => {}
    }
    if transition == Transition::Restart || options.has_start_marker {
        plan.add_step("clear_start_marker", |updater| updater.domain.handle.set_start_pending(false));
    }
    lifecycle::add_autostart_step(&mut plan, options.new_autostart, |updater| &updater.domain.handle);
    if will_boot || (transition == Transition::StayRunning && options.waits_for_addresses) {
        plan.add_step("wait_for_addresses", move |updater| updater.wait_for_addresses(will_boot));
    }
    plan
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn definition_is_saved_and_committed_before_the_power_state_changes() {
        let options = PlanOptions { changes_definition: true, ..PlanOptions::default() };
        let cases = [
            (Transition::StayStopped, "define commit"),
            (Transition::StayRunning, "write_marker define commit apply_live_changes"),
            (Transition::Stop, "define commit stop"),
            (Transition::Start, "define commit start wait_for_addresses"),
            (Transition::Restart, "write_marker define commit shut_down start clear_start_marker wait_for_addresses"),
        ];
        for (transition, steps) in cases {
            assert_eq!(plan_steps(transition, options).list_step_names(), format!("build_definition {steps}"));
        }
    }

    #[test]
    fn old_reservations_are_removed_before_the_define_and_new_ones_added_after_it() {
        let options = PlanOptions { changes_definition: true, changes_interfaces: true, ..PlanOptions::default() };
        assert_eq!(
            plan_steps(Transition::StayStopped, options).list_step_names(),
            "build_definition remove_reservations define add_reservations commit"
        );
    }

    #[test]
    fn rename_happens_while_stopped_and_autostart_after_the_last_rollback() {
        let options = PlanOptions { changes_name: true, new_autostart: Some(true), ..PlanOptions::default() };
        assert_eq!(
            add_power_steps(DomainPlan::default(), Transition::Restart, options).list_step_names(),
            "shut_down rename start clear_start_marker set_autostart wait_for_addresses"
        );
    }

    #[test]
    fn interrupted_live_changes_are_resumed_only_if_the_guest_keeps_running() {
        let options = PlanOptions { has_pending_live_changes: true, ..PlanOptions::default() };
        let is_resumed =
            |transition| plan_steps(transition, options).list_step_names().starts_with("resume_live_changes");
        assert_eq!(
            [Transition::StayRunning, Transition::Restart, Transition::Stop].map(is_resumed),
            [true, false, false]
        );
    }
}
