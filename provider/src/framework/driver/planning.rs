//! Builds a `ResourceUpdate` from the stored state and the new inputs, for `Check`, `Diff` and `Update`.

use anyhow::{Result, ensure};
use property_schema::{Change, ChangeImpact, InputDiff, ReconciledState, Type, ValidationErrors};
use pulumi_provider::{DiffKind, Map, Path, PathSegment, RequestContext, StoredState, ValidationFailure, Value};

use super::moves;
use super::naming::AUTONAMED_KEY;
use super::private_state::PrivateState;
use super::{DRIFT_KEY, Driver, HOST_KEY, IMPORTED_KEY, decode_resource};
use crate::framework::lifecycle::{AUTOSTART_KEY, RUNNING_KEY};
use crate::framework::resource::{HostChange, ReplacementStrategy, Resource, ResourceUpdate};
use crate::framework::restart::RESTART_PENDING_KEY;
use crate::libvirt::{Host, LookupResult};
use crate::storage::volume_ids::normalize_volume_ids;

pub struct PreparedUpdate<'a, R> {
    /// The object's current host.
    pub host: Host<'a>,
    /// If `is_unconfirmed` is still true, the create did not complete, and the object is replaced.
    pub private_state: PrivateState,
    pub update: ResourceUpdate<R>,
}

impl<R: Resource> Driver<R> {
    pub(super) fn prepare_update<'a>(
        &self,
        context: &'a RequestContext,
        stored: &StoredState,
        inputs: &Map,
    ) -> Result<PreparedUpdate<'a, R>> {
        let mut private_state = PrivateState::from_outputs(&stored.outputs)?;
        let desired_host = self.hosts.resolve_host(context, inputs).ok();
        let move_origins =
            desired_host.as_ref().map_or(Vec::new(), |host| R::list_move_origins(host, &private_state.id));
        let desired_uri = desired_host.map(|host| host.uri);
        let move_origin = move_origins.iter().find(|origin| Some(*origin) != desired_uri.as_ref());
        let host = self.resolve_host(context, (&private_state, move_origin), &stored.outputs, inputs)?;
        moves::add_current_state(&host, &private_state);
        let (mut previous_inputs, mut current_outputs, mut desired_inputs) =
            (stored.inputs.clone(), stored.outputs.clone(), inputs.clone());
        R::migrate_outputs(&previous_inputs, &mut current_outputs);
        // After a failed run, only a read shows which changes were applied.
        if stored.is_incomplete {
            match Self::read_state(&host, &private_state.id, &previous_inputs, &current_outputs)? {
                LookupResult::Found((id, ReconciledState { inputs, outputs })) => {
                    private_state.is_start_pending &= outputs.get(RUNNING_KEY) != Some(&Value::Bool(true));
                    // An update cannot change the id, so an object whose create never received its id is replaced.
                    private_state.is_unconfirmed &= id != private_state.id;
                    (previous_inputs, current_outputs) = (inputs, outputs);
                }
                LookupResult::NotFound => {}
                LookupResult::Unavailable(reason) => {
                    ensure!(!private_state.is_unconfirmed, "cannot determine whether it was created, because {reason}")
                }
            }
        }
        let drift = previous_inputs.get(DRIFT_KEY).map(|drift| drift.as_fields().clone()).unwrap_or_default();
        // These inputs come from an import, not from the program, so omitting one is not a removal.
        let is_adopting = previous_inputs.contains_key(IMPORTED_KEY) && !desired_inputs.contains_key(IMPORTED_KEY);
        if is_adopting {
            previous_inputs
                .retain(|name, _| R::SCHEMA.iter_inputs().any(|field| field.name == name && !field.is_read_back()));
        }
        private_state.is_start_pending &= desired_inputs.get(RUNNING_KEY) != Some(&Value::Bool(false));
        if private_state.is_start_pending {
            previous_inputs.remove(RUNNING_KEY);
            desired_inputs.entry(RUNNING_KEY.to_owned()).or_insert(Value::Bool(true));
        }
        private_state.is_autostart_pending &= desired_inputs.get(AUTOSTART_KEY) != Some(&Value::Bool(false));
        if private_state.is_autostart_pending {
            desired_inputs.entry(AUTOSTART_KEY.to_owned()).or_insert(Value::Bool(true));
        }
        normalize_volume_ids(&host, &mut previous_inputs, &desired_inputs)?;
        normalize_volume_ids(&host, &mut current_outputs, &desired_inputs)?;

        let mut diff = if is_adopting { InputDiff::from_imported_inputs } else { InputDiff::from_inputs }(
            R::SCHEMA,
            &previous_inputs,
            &desired_inputs,
            &current_outputs,
        );
        if private_state.is_imported {
            let is_creation_only = |change: &Change| {
                R::SCHEMA.iter_inputs().any(|field| field.at_creation && field.name == change.path.get_root_key())
            };
            for change in
                diff.changes.iter_mut().filter(|change| change.kind == DiffKind::Add && is_creation_only(change))
            {
                change.set_impact(ChangeImpact::Free, "the object was imported");
            }
        }
        let is_same_host = desired_uri.as_ref() == Some(&host.uri);
        let previous_uri = move_origin.or(private_state.host.as_ref()).filter(|uri| **uri != host.uri);
        if !diff.has_change_at(HOST_KEY)
            && (!is_same_host || previous_uri.is_some() || (diff.changes.is_empty() && !move_origins.is_empty()))
        {
            diff.changes.push(Change::new(HOST_KEY, DiffKind::Update, ChangeImpact::Free));
        }
        // The object may have arrived from another machine, and not only have another URI.
        let has_arrived = previous_uri.is_some()
            && (move_origin.is_some() || private_state.get_host_identity() != host.get_cached_identity());
        let origin = if is_same_host { previous_uri.filter(|_| has_arrived) } else { Some(&host.uri) };
        let host_change =
            origin.cloned().zip(desired_uri).map(|(origin, destination)| HostChange { origin, destination });
        let (impact, reason) = match is_same_host {
            true if has_arrived || !move_origins.is_empty() => (ChangeImpact::Free, "it is there already"),
            true => (ChangeImpact::Free, "it is the same hypervisor"),
            false if R::IS_MIGRATABLE && host_change.is_some() => (ChangeImpact::Migrate, "it is another hypervisor"),
            false => (ChangeImpact::Replace, "it is another hypervisor"),
        };
        diff.set_impact(HOST_KEY, impact, reason);
        let host_change = host_change.filter(|_| R::IS_MIGRATABLE || !is_same_host);

        if stored.is_incomplete || !diff.changes.is_empty() {
            Self::verify_host_identity(&host, &private_state, &stored.outputs)?;
        }

        let mut update = ResourceUpdate {
            id: private_state.id.clone(),
            diff,
            desired: decode_resource(&desired_inputs)?,
            current: decode_resource(&current_outputs)?,
            has_explicit_name: !inputs.contains_key(AUTONAMED_KEY),
            is_incomplete: stored.is_incomplete,
            is_imported: private_state.is_imported,
            is_adopting,
            drift,
            host_change,
        };
        R::classify_changes(&mut update);
        R::register_with_run(&host, &update);
        Ok(PreparedUpdate { host, private_state, update })
    }

    /// Returns `stored`, updated with each list whose new items already exist on the host, as after a killed run.
    /// Otherwise an interface without a `mac` could not be matched to the declared one.
    pub(super) fn merge_applied_list_items(
        &self,
        context: &RequestContext,
        stored: &StoredState,
        inputs: &Map,
    ) -> Result<StoredState> {
        let PreparedUpdate { host, private_state, update } = self.prepare_update(context, stored, inputs)?;
        let is_item = |change: &&Change| matches!(change.path.as_segments(), [_] | [_, PathSegment::Index(_)]);
        let has_item_change = |diff: &InputDiff, list: &str, kinds: &[DiffKind]| {
            diff.changes
                .iter()
                .filter(is_item)
                .any(|change| change.path.get_root_key() == list && kinds.contains(&change.kind))
        };
        let lists = R::SCHEMA.iter_inputs().filter(|field| matches!(field.ty, Type::List(Type::Object(_))));
        let extended_lists: Vec<_> =
            lists.map(|list| list.name).filter(|list| has_item_change(&update.diff, list, &[DiffKind::Add])).collect();
        let mut stored = stored.clone();
        if !extended_lists.is_empty()
            && !stored.is_incomplete
            && let LookupResult::Found((_, found)) =
                Self::read_state(&host, &private_state.id, inputs, &stored.outputs)?
        {
            let remaining_diff = InputDiff::from_inputs(R::SCHEMA, &found.inputs, inputs, &found.outputs);
            let is_applied = |list: &&str| {
                let (found_items, stored_items) = (found.outputs.get(*list), stored.outputs.get(*list));
                // A manually added item with other keys is not the declared one, although a diff would match the two.
                let has_key_mismatch = |change: &Change| {
                    let [_, PathSegment::Index(index), PathSegment::Field(name), ..] = change.path.as_segments() else {
                        return false;
                    };
                    let item = Path::from(*list).with_index(*index);
                    let schema = R::SCHEMA
                        .iter_inputs()
                        .find(|field| field.name == *list)
                        .and_then(|field| field.ty.get_item_schema());
                    change.path.get_root_key() == *list
                        && schema
                            .is_some_and(|schema| schema.iter_inputs().any(|field| field.key && field.name == name))
                        && update
                            .diff
                            .changes
                            .iter()
                            .any(|planned| planned.path == item && planned.kind == DiffKind::Add)
                };
                found_items != stored_items
                    && !has_item_change(&remaining_diff, list, &[DiffKind::Add, DiffKind::Delete])
                    && !remaining_diff.changes.iter().any(has_key_mismatch)
            };
            for list in extended_lists.into_iter().filter(is_applied).collect::<Vec<_>>() {
                stored.inputs.extend(found.inputs.get(list).map(|items| (list.to_owned(), items.clone())));
                stored.outputs.extend(found.outputs.get(list).map(|items| (list.to_owned(), items.clone())));
                let is_nested_change = |change: &&Change| change.path.get_root_key() == list && !is_item(change);
                // The item may have been added manually. Then the fields that the update removes are still present.
                for change in
                    update.diff.changes.iter().filter(is_nested_change).filter(|change| change.kind == DiffKind::Delete)
                {
                    change.path.copy_value(&found.outputs, &mut stored.inputs);
                }
                // Other drift, which no preview has shown, is ignored until a refresh.
                for change in remaining_diff
                    .changes
                    .iter()
                    .filter(is_nested_change)
                    .filter(|change| !update.diff.has_change_at(change.path.clone()))
                {
                    change.path.copy_value(inputs, &mut stored.inputs);
                }
                // Of the previewed change, only the restart remains to be done.
                if update.diff.has_impact(ChangeImpact::Restart) {
                    stored.outputs.extend(
                        found
                            .outputs
                            .get(RESTART_PENDING_KEY)
                            .map(|value| (RESTART_PENDING_KEY.to_owned(), value.clone())),
                    );
                }
            }
        }
        Ok(stored)
    }

    /// Returns the strategy that `Diff` reports. A rejection is `Never` rather than an error, which would fail a
    /// refresh; `Update` then reports it.
    pub(super) fn choose_replacement(
        &self,
        host: &Host,
        stored: &StoredState,
        inputs: &Map,
        update: &mut ResourceUpdate<R>,
    ) -> ReplacementStrategy {
        if self.find_host_change_error(host, stored, inputs, update).is_some() {
            return ReplacementStrategy::Never;
        }
        // Only a `Check` starts a move. A cascade has none, and would delete the object before its successor exists.
        if moves::find_predecessor(host).is_some() {
            return ReplacementStrategy::CreateFirst;
        }
        let replacement = R::get_replacement_strategy(update);
        // A cascade that replaces the hypervisor deletes the object's users first, and `Delete` checks for the rest.
        let is_host_unknown = inputs.get(HOST_KEY) == Some(&Value::Unknown);
        if replacement == ReplacementStrategy::Never
            || !update.diff.has_impact(ChangeImpact::Replace)
            || is_host_unknown
        {
            return replacement;
        }
        let mut errors = ValidationErrors::default();
        match R::validate_update(host, update, &mut errors) {
            Ok(()) if errors.0.is_empty() => replacement,
            Ok(()) => ReplacementStrategy::Never,
            Err(error) => {
                host.context
                    .log_warning(&format!("could not check whether the {} may be replaced: {error:#}", R::KIND));
                ReplacementStrategy::Never
            }
        }
    }

    /// Prepares an update, and fails if it is invalid or requires a replacement.
    pub(super) fn prepare_in_place_update<'a>(
        &self,
        context: &'a RequestContext,
        stored: &StoredState,
        inputs: &Map,
    ) -> Result<PreparedUpdate<'a, R>> {
        let mut prepared = self.prepare_update(context, stored, inputs)?;
        let mut errors = ValidationErrors::default();
        match self.find_host_change_error(&prepared.host, stored, inputs, &prepared.update) {
            Some(reason) => errors.add_error(HOST_KEY, reason),
            None => R::validate_update(&prepared.host, &mut prepared.update, &mut errors)?,
        }
        if errors.0.is_empty() {
            for change in prepared.update.diff.iter_changes_with_impact(ChangeImpact::Replace) {
                errors.add_error(change.path.clone(), "cannot change in place; the object must be replaced");
            }
        }
        ValidationFailure::ensure_no_failures(&errors.0)?;
        Ok(prepared)
    }
}

/// Lists each change with its impact, and then the steps. Values are omitted, since they may be secret.
pub fn describe_plan(diff: &InputDiff, step_names: &[&str]) -> String {
    let describe_change = |change: &Change| {
        let impact = match change.impact {
            ChangeImpact::Free => "no interruption",
            ChangeImpact::Live => "live",
            ChangeImpact::Migrate => "needs a migration",
            ChangeImpact::Restart => "needs a restart",
            ChangeImpact::Replace => "needs a replacement",
        };
        let reason = change.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
        let is_item = matches!(change.path.as_segments().last(), Some(PathSegment::Index(_)));
        let verb = if is_item && change.kind == DiffKind::Delete { "removing " } else { "" };
        format!("{verb}{}: {impact}{reason}", change.path)
    };
    let changes = diff.changes.iter().map(describe_change).collect::<Vec<_>>().join("; ");
    if step_names.is_empty() { changes } else { format!("{changes}\nsteps: {}", step_names.join(", ")) }
}
