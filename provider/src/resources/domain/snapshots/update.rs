//! Classifies, previews and plans the update of a DomainSnapshot: a new description, or a revert.

use anyhow::{Context, Result};
use property_schema::{Change, ChangeImpact, ValidationErrors};
use pulumi_provider::DiffKind;

use super::revert::{ALREADY_APPLIED_WARNING, is_revert_applied};
use super::revert_plan::RevertPlan;
use super::tree::SnapshotTree;
use super::{DomainSnapshot, parse_id, planned, soften_preview_error};
use crate::framework::driver::Operation;
use crate::framework::executor::{PlannedUpdate, UpdatePlan};
use crate::framework::resource::{ReplacementStrategy, ResourceUpdate};
use crate::libvirt::{DomainHandle, Host, OBJECT_NOT_FOUND, ObjectHandle, SecretHandle};
use crate::resources::domain::disks::writers::Phase;
use crate::storage::snapshot_names::parse_undo_name;

type SnapshotUpdate = ResourceUpdate<DomainSnapshot>;

const TRIGGER: &str = DomainSnapshot::KEYS.revert_trigger;

fn is_revert(update: &SnapshotUpdate) -> bool {
    update.diff.iter_changes_with_impact(ChangeImpact::Restart).next().is_some()
}

/// The same in each attempt of one revert, and another one when an earlier trigger value is set again.
fn derive_revert_id(update: &SnapshotUpdate) -> String {
    let parts = [Some(&update.id), update.current.revert_id.as_ref(), update.desired.revert_trigger.as_ref()];
    SecretHandle::derive_uuid(&serde_json::json!([parts, update.current.created_at]).to_string()).to_string()
}

pub fn classify_changes(update: &mut SnapshotUpdate) {
    let is_removed = update
        .diff
        .changes
        .iter()
        .any(|change| change.path.get_root_key() == TRIGGER && change.kind == DiffKind::Delete);
    if is_removed {
        update.diff.set_impact(TRIGGER, ChangeImpact::Free, "nothing is reverted");
    } else if update.is_adopting {
        // The program of a lost state still has the trigger of its last revert.
        update.diff.set_impact(TRIGGER, ChangeImpact::Free, "it was just imported, so only a later change reverts");
    }
    let mut add_change = |impact, reason: &str| {
        let mut change = Change::new(DomainSnapshot::KEYS.name, DiffKind::Update, impact);
        change.reason = Some(reason.to_owned());
        update.diff.changes.push(change);
    };
    if update.current.is_deleted {
        add_change(ChangeImpact::Replace, "an interrupted run has deleted it");
    } else if update.is_adopting && parse_undo_name(parse_id(&update.id).1).is_some() {
        // An import writes nothing, and only the journal protects it in a run with `--target`.
        add_change(ChangeImpact::Free, "this run marks the undo snapshot as kept");
    }
    if is_revert(update) {
        update.mark_output_unknown(DomainSnapshot::KEYS.undo_snapshot_name);
    }
}

/// Only a new identity replaces a snapshot, since the new one has the guest's present state.
pub fn get_replacement_strategy(update: &SnapshotUpdate) -> ReplacementStrategy {
    let mut replacing = update.diff.iter_changes_with_impact(ChangeImpact::Replace);
    match replacing.any(|change| change.path.get_root_key() != DomainSnapshot::KEYS.include_memory) {
        true if update.current.is_deleted => ReplacementStrategy::DeleteFirst,
        true => ReplacementStrategy::CreateFirst,
        false => ReplacementStrategy::Never,
    }
}

pub fn validate_update(host: &Host, update: &mut SnapshotUpdate, errors: &mut ValidationErrors) -> Result<()> {
    let domain_id = parse_id(&update.id).0.to_owned();
    if update.diff.has_change_at(DomainSnapshot::KEYS.domain_id)
        && let Ok(reference) = update.desired.get_domain_reference(host)
    {
        // A name that no domain has yet is the new name of this one, in a preview.
        let is_renamed = || reference.parse::<uuid::Uuid>().is_err() && planned::is_domain_changing(host, &domain_id);
        if DomainHandle::find_by_uuid_or_name(host, reference)?
            .map_or_else(is_renamed, |domain| domain.has_uuid_or_name(&domain_id))
        {
            update.diff.set_impact(DomainSnapshot::KEYS.domain_id, ChangeImpact::Free, "it is the same domain");
            update.mark_output_unknown(DomainSnapshot::KEYS.domain_name);
        }
    }
    if update.diff.has_impact(ChangeImpact::Replace) {
        if get_replacement_strategy(update) == ReplacementStrategy::Never {
            let reason = "cannot change once the snapshot is taken. Undo the change, or change `name` too, which takes a \
                new snapshot and deletes this one";
            errors.add_error(DomainSnapshot::KEYS.include_memory, reason);
        } else if is_revert(update) && update.desired.domain_id.is_some() {
            let reason = "would not revert, since another change replaces the snapshot; make the two in separate runs";
            errors.add_error(TRIGGER, reason);
        } else if planned::add_replacement(host) {
            let time = &update.current.created_at;
            host.context.log_warning(&format!(
                "the snapshot of {time} is deleted, and a new one has the guest's present state"
            ));
        }
    } else if is_revert(update)
        && let Some(urn) = planned::add_revert(host, &domain_id)
    {
        errors.add_error(TRIGGER, format!("`{urn}` reverts the same domain in this run; change only one trigger"));
    }
    Ok(())
}

pub fn preview_update(host: &Host, update: &SnapshotUpdate) -> Result<()> {
    let (domain_id, name) = parse_id(&update.id);
    if update.is_adopting && parse_undo_name(name).is_some() {
        host.context.log_warning("this run marks it as kept. Change the `revertTrigger` of its snapshot, or remove that, only in a later run");
    }
    if update.is_adopting && update.desired.revert_trigger.is_some() {
        host.context.log_warning(
            "it was just imported, so this `revertTrigger` reverts nothing; change it in a later run to revert",
        );
    }
    if !is_revert(update) {
        return Ok(());
    }
    let tree = SnapshotTree::find_by_id(host, domain_id)?.context(OBJECT_NOT_FOUND)?;
    let warning = match is_revert_applied(&tree, name, &derive_revert_id(update)) {
        true => ALREADY_APPLIED_WARNING.to_owned(),
        false => match RevertPlan::from_tree(&tree, name, Phase::Preview) {
            Ok(plan) => plan.describe_revert(&tree, planned::is_domain_changing(host, domain_id))?,
            Err(error) => return soften_preview_error(&tree, error.context("cannot revert")),
        },
    };
    host.context.log_warning(&warning);
    Ok(())
}

/// It has no commit: after a failure the state keeps the old trigger, and the next run derives the same revert id.
pub fn plan_update<'a>(operation: &'a Operation, update: &'a SnapshotUpdate) -> PlannedUpdate<'a> {
    let ((domain_id, name), mut plan) = (parse_id(&update.id), UpdatePlan::default());
    plan.add_step(if is_revert(update) { "revert" } else { "update_metadata" }, move |()| {
        let apply_changes = |tree: &mut SnapshotTree| {
            let snapshot = tree.find_snapshot(name).filter(|snapshot| update.current.is_same_snapshot(snapshot));
            let mut snapshot = snapshot.context(OBJECT_NOT_FOUND)?.clone();
            // An import writes nothing.
            tree.update_journal(|journal| _ = journal.snapshots.entry(name.to_owned()).or_default())?;
            if update.diff.has_change_at(DomainSnapshot::KEYS.description) {
                snapshot.set_description(update.desired.description.as_deref());
                tree.redefine_snapshot(&snapshot).and_then(|()| tree.reload_domain())?;
            }
            if is_revert(update) {
                let id = derive_revert_id(update);
                update.desired.revert_domain(tree, name, &id, update.current.revert_id.as_ref())?;
                operation.set_output(DomainSnapshot::KEYS.revert_id, id);
            }
            Ok(())
        };
        SnapshotTree::modify_domain(operation.host, domain_id, apply_changes)?.context(OBJECT_NOT_FOUND)
    });
    plan.with_state(())
}
