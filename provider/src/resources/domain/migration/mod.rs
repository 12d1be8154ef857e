//! Moves a domain to another host, and its disks to the volumes that replace them.
//!
//! Nothing is stored until the move is finished. A run that follows an interrupted one observes both hosts, discards
//! what is not authoritative, and repeats the remaining steps.

mod checks;
pub mod compatibility;
mod deadline;
mod definitions;
mod deletion;
pub mod departure;
mod live;
mod mover;
mod recovery;
mod relocation;
pub mod settings;

use anyhow::Result;
use bytesize::ByteSize;
pub use deletion::{complete_abandoned_moves, record_final_disks, settle_before_delete, warn_about_replacement};
use mover::DomainMover;
use property_schema::{Change, ChangeImpact, ValidationErrors};
use pulumi_provider::{DiffKind, Path, PathSegment, Value};
pub use recovery::{delete_departure_records, find_destination};
use relocation::{Method, Relocation};

use super::{Domain, disks, update_checks};
use crate::framework::driver::Operation;
use crate::framework::executor::{PlannedUpdate, UpdatePlan};
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::Host;
use crate::storage::moves::planned::list_moves_of_guest;

const SEED_INPUTS: [&str; 3] = [Domain::KEYS.cloud_init_disk_id, Domain::KEYS.ignition_id, Domain::KEYS.combustion_id];

/// False if `update` certainly moves nothing. It queries no host.
fn may_move(host: &Host, update: &ResourceUpdate<Domain>) -> bool {
    let replaces_disk = |change: &Change| disks::is_source_path(&change.path);
    update.host_change.is_some()
        || update.diff.changes.iter().any(replaces_disk)
        || !list_moves_of_guest(host, &update.id).is_empty()
}

/// Marks the changes that a move applies, and refuses a move that would fail. `host` has the domain now.
pub fn validate_update(host: &Host, update: &mut ResourceUpdate<Domain>, errors: &mut ValidationErrors) -> Result<()> {
    if !may_move(host, update) {
        return Ok(());
    }
    let destination = update.get_destination(host);
    let destination = destination.as_ref().unwrap_or(host);
    let checked = Relocation::from_update(destination, update)
        .and_then(|relocation| checks::check_relocation(&relocation, update).map(|()| relocation));
    match checked {
        Ok(relocation) => classify_changes(&relocation, update),
        Err(error) if host.was_connection_lost() || destination.was_connection_lost() => return Err(error),
        Err(error) => {
            let input = if update.host_change.is_some() { Domain::KEYS.host } else { Domain::KEYS.disks };
            errors.add_error(input, format!("{error:#}"));
        }
    }
    Ok(())
}

fn classify_changes(relocation: &Relocation, update: &mut ResourceUpdate<Domain>) {
    let (changes_host, method) = (relocation.changes_host(), relocation.describe_method(update));
    for change in &mut update.diff.changes {
        let reason = match change.path.as_segments() {
            [_, PathSegment::Index(index), PathSegment::Field(field), ..]
                if change.path.get_root_key() == Domain::KEYS.disks =>
            {
                let target =
                    Path::from(Domain::KEYS.disks).with_index(*index).with_field(disks::DomainDisk::KEYS.target);
                let target = target.get_value(&update.diff.to).and_then(Value::as_text);
                let disk = relocation.disks.iter().find(|disk| Some(disk.target.as_str()) == target);
                let is_location = disks::is_source_path(&change.path) || field == disks::DomainDisk::KEYS.format;
                disk.filter(|_| is_location).map(|disk| match disk.copied_bytes {
                    Some(bytes) => format!("{} are copied", ByteSize(bytes)),
                    None => "nothing is copied".to_owned(),
                })
            }
            _ if !changes_host => None,
            _ if super::live::impact::is_source_change(change) => Some("on the destination".to_owned()),
            _ if SEED_INPUTS.contains(&change.path.get_root_key()) && change.kind == DiffKind::Update => {
                Some("on the destination".to_owned())
            }
            _ if change.path.get_root_key() == Domain::KEYS.host && change.impact == ChangeImpact::Migrate => {
                Some(method.clone())
            }
            _ => None,
        };
        reason.iter().for_each(|reason| change.set_impact(ChangeImpact::Migrate, reason));
    }
    if !changes_host {
        return;
    }
    update.mark_output_unknown(Domain::KEYS.graphics_port);
    match relocation.method {
        Method::Offline { shuts_down: true } => update_checks::mark_address_outputs_unknown(update),
        _ => update_checks::keep_known_addresses(update),
    }
}

pub fn plan_move<'a>(operation: &'a Operation, update: &'a ResourceUpdate<Domain>) -> Result<PlannedUpdate<'a>> {
    if !may_move(operation.host, update) {
        return Ok(PlannedUpdate::with_no_steps());
    }
    let relocation = Relocation::from_update(operation.host, update)?;
    let plan = plan_steps(relocation.method, relocation.changes_host(), !relocation.disks.is_empty());
    Ok(plan.with_state(DomainMover::new(relocation, update)))
}

fn plan_steps<'a>(method: Method, changes_host: bool, moves_disks: bool) -> UpdatePlan<'a, DomainMover<'a>> {
    let mut plan = UpdatePlan::default();
    if !changes_host && !moves_disks {
        return plan;
    }
    plan.add_step("recover", DomainMover::recover_interrupted_move);
    if changes_host {
        plan.add_revertible_step(
            "add_reservations",
            DomainMover::add_reservations,
            DomainMover::remove_new_reservations,
        );
    }
    if method != Method::OnHost {
        plan.add_revertible_step("record_departure", DomainMover::record_departure, DomainMover::cancel_departure);
    }
    match method {
        Method::Live => plan.add_step("migrate", DomainMover::migrate_live),
        Method::Offline { shuts_down } => {
            if shuts_down {
                plan.add_step("shut_down", DomainMover::shut_down_guest);
            }
            plan.add_step("migrate_offline", DomainMover::migrate_offline);
        }
        Method::OnHost => {}
    }
    if moves_disks {
        plan.add_step("move_disks", DomainMover::move_disks);
    }
    if changes_host {
        plan.add_step("clean_up_source", DomainMover::clean_up_source);
    }
    plan.add_commit();
    plan
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn move_is_stored_only_after_its_last_step() {
        let cases = [
            (Method::Live, true, "recover add_reservations record_departure migrate move_disks clean_up_source commit"),
            (
                Method::Offline { shuts_down: true },
                true,
                "recover add_reservations record_departure shut_down migrate_offline move_disks clean_up_source commit",
            ),
            (Method::OnHost, true, "recover add_reservations move_disks clean_up_source commit"),
            (Method::OnHost, false, "recover move_disks commit"),
        ];
        for (method, changes_host, expected) in cases {
            assert_eq!(plan_steps(method, changes_host, true).list_step_names(), expected);
        }
        assert_eq!(plan_steps(Method::OnHost, false, false).list_step_names(), "");
    }
}
