//! Serves any [`Resource`] to Pulumi, and implements the behaviour that all resources share.

mod host_resolution;
pub mod moves;
mod naming;
mod planning;
mod private_state;

use std::marker::PhantomData;
use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use moves::Predecessor;
use planning::{PreparedUpdate, describe_plan};
pub use private_state::Operation;
use private_state::{PrivateState, UpdateExecutionContext};
use property_schema::{
    Change, ChangeImpact, Field, InputDiff, ObjectSchema, PropertyObject, PropertyType, ReconciledState, Type,
    ValidationErrors, hide_list_drift, reconcile_state, validate_properties,
};
use pulumi_provider::{
    CheckResult, DiffKind, Map, NamingStrategy, Path, PathSegment, PropertyDifference, ReadResult, RequestContext,
    ResourceDiff, ResourceOutputs, ResourceType, StoredState, Value,
};

use super::lifecycle::RUNNING_KEY;
use super::resource::{ReplacementStrategy, Resource};
use crate::framework::resource::ResourceSchema;
use crate::libvirt::{Host, HostRegistry, LookupResult, OBJECT_NOT_FOUND};
use crate::storage::volume_ids::normalize_volume_ids;
use crate::types::HostUri;

const HOST_KEY: &str = "host";
const NAME_KEY: &str = "name";
/// An input that marks the other inputs as imported. A program never sets it. Its value is the object's name, since an
/// import can omit `name`.
const IMPORTED_KEY: &str = "__imported";
/// An input that a refresh adds. It is removed when the engine next stores the program's inputs, with or without an
/// update.
const DRIFT_KEY: &str = "__drift";
/// As the suffix of an import id, it omits `name` from the generated code.
pub const UNNAMED_SUFFIX: &str = ";unnamed";

/// The error of an import that finds nothing.
#[derive(Debug)]
pub struct ImportNotFoundError(String);

impl std::fmt::Display for ImportNotFoundError {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

pub struct Driver<R> {
    hosts: Arc<HostRegistry>,
    resource: PhantomData<fn() -> R>,
}

fn decode_resource<R: Resource>(values: &Map) -> Result<R> {
    R::from_map(values).with_context(|| format!("the {} lacks a required value", R::KIND))
}

fn add_connection_loss_advice(host: &Host, error: Error) -> Error {
    match host.was_connection_lost() {
        true => anyhow!("{error:#}\nThe connection to {} was lost. Run the same command again to finish", host.uri),
        false => error,
    }
}

impl<R: Resource> Driver<R> {
    pub fn new_boxed(hosts: &Arc<HostRegistry>) -> Box<dyn ResourceSchema> {
        Box::new(Self { hosts: hosts.clone(), resource: PhantomData })
    }

    /// The only read path. Returns the object's id, and its values reconciled with `declared`.
    fn read_state(
        host: &Host,
        id: &str,
        declared: &Map,
        previous: &Map,
    ) -> Result<LookupResult<(String, ReconciledState)>> {
        // Caches the host's identity for `PrivateState`.
        host.get_identity()?;
        let mut previous = previous.clone();
        R::migrate_outputs(declared, &mut previous);
        let stored = decode_resource(&previous)?;
        R::read_object(host, id, &stored)?.try_map(|(id, found)| {
            let mut drift = R::describe_drift(&stored, &found);
            drift.extend(declared.get(DRIFT_KEY).map(|earlier| earlier.as_fields().clone()).unwrap_or_default());
            let mut found = found.to_map();
            normalize_volume_ids(host, &mut found, declared)?;
            let mut reconciled = reconcile_state(R::SCHEMA, declared, &previous, &found);
            if !drift.is_empty() && !declared.is_empty() {
                reconciled.inputs.insert(DRIFT_KEY.to_owned(), Value::Object(drift));
            }
            Ok((id, reconciled))
        })
    }

    fn import_resource(&self, context: &RequestContext, import_id: &str) -> Result<ReadResult> {
        let mut inputs = Map::new();
        let (includes_name, import_id) =
            import_id.strip_suffix(UNNAMED_SUFFIX).map_or((true, import_id), |id| (false, id));
        let (uri, id) = HostUri::split_qualified_id(import_id).map_err(|reason| anyhow!("the id {reason}"))?;
        inputs.extend(uri.map(|uri| (HOST_KEY.to_owned(), uri.to_value())));
        let host = self.hosts.resolve_host(context, &inputs)?;
        let Some((id, mut found)) = R::read_object(&host, id, &decode_resource(&Map::new())?)?.require_available()?
        else {
            bail!(ImportNotFoundError(format!(
                "{} has no {} `{id}`; the id is {}",
                host.uri,
                R::KIND,
                self.describe_import_id_formats()
            )));
        };
        host.get_identity()?;
        let outputs = reconcile_state(R::SCHEMA, &inputs, &Map::new(), &found.to_map()).outputs;
        found.remove_default_inputs();
        let mut minimal_inputs = R::SCHEMA.to_minimal_inputs(&found.to_map());
        found.add_non_default_inputs(&host, &mut minimal_inputs)?;
        inputs.extend(Self::remove_invalid_inputs(minimal_inputs));
        inputs.insert(IMPORTED_KEY.to_owned(), inputs.get(NAME_KEY).cloned().unwrap_or(Value::Bool(true)));
        inputs.retain(|input, _| includes_name || input != NAME_KEY);
        Ok(ReadResult { object: PrivateState::from_import_id(id).build_outputs(&host, outputs), inputs })
    }

    /// libvirt accepts combinations that validation rejects. An import leaves those inputs unmanaged.
    fn remove_invalid_inputs(mut inputs: Map) -> Map {
        loop {
            let mut errors = ValidationErrors::default();
            validate_properties::<R>(&inputs, &mut errors)
                .inspect(|partial_inputs| R::validate_inputs(partial_inputs, &mut errors));
            // Without `name`, a new one would be generated.
            let mut invalid_inputs =
                errors.0.iter().map(|failure| failure.path.get_root_key()).filter(|input| *input != NAME_KEY);
            if !invalid_inputs.any(|input| inputs.remove(input).is_some()) {
                return inputs;
            }
        }
    }

    /// Reads the object after a create or an update, successful or not, and fails if a changed input was not applied.
    fn verify_result(
        operation: &Operation,
        result: Result<()>,
        inputs: &Map,
        was_changed: impl Fn(&Path) -> bool,
    ) -> Result<ResourceOutputs> {
        let (host, mut private_state) = (operation.host, operation.private_state.borrow().clone());
        let result = match result.map_err(|error| add_connection_loss_advice(host, error)) {
            Err(error) if host.context.get_partial_state().is_none() => return Err(error),
            result => result,
        };
        let found = match Self::read_state(host, &private_state.id, inputs, &operation.known_outputs.borrow())
            .and_then(LookupResult::require_available)
        {
            Ok(Some((id, found))) => {
                if std::mem::take(&mut private_state.is_unconfirmed) {
                    private_state.id = id;
                }
                found
            }
            Ok(None) => {
                // The daemon may still be executing a call whose response was lost.
                if !host.was_connection_lost() {
                    operation.clear_partial_state();
                }
                return result.and(Err(anyhow!(OBJECT_NOT_FOUND)));
            }
            Err(error) => return result.and(Err(add_connection_loss_advice(host, error))),
        };
        let unapplied = InputDiff::from_inputs(R::SCHEMA, &found.inputs, inputs, &found.outputs).changes;
        // A guest may power itself off, so `running` is not verified.
        let is_requested = |change: &&Change| {
            change.kind != DiffKind::Delete && change.path.get_root_key() != RUNNING_KEY && was_changed(&change.path)
        };
        let unapplied: Vec<_> =
            unapplied.iter().filter(is_requested).map(|change| format!("`{}`", change.path)).collect();
        let mut outputs = found.outputs;
        if result.is_err() || unapplied.is_empty() {
            hide_list_drift(R::SCHEMA, inputs, &operation.known_outputs.borrow(), &mut outputs);
        }
        let object = private_state.build_outputs(host, outputs);
        host.context.set_partial_state(Some(object.clone()));
        result?;
        ensure!(
            unapplied.is_empty(),
            "libvirt accepted {} but stored a different value, which the resource's outputs show; use that, or leave it out",
            unapplied.join(" and ")
        );
        Ok(object)
    }
}

impl<R: Resource> ResourceSchema for Driver<R> {
    fn get_schema(&self) -> &'static ObjectSchema {
        R::SCHEMA
    }

    fn describe_import_id_formats(&self) -> String {
        format!("{}, with `URI#` in front for another hypervisor than the provider's", R::IMPORT_ID_FORMATS)
    }
}

impl<R: Resource> ResourceType for Driver<R> {
    fn get_secret_paths(&self, properties: &Map) -> Vec<Path> {
        [R::SCHEMA, PrivateState::SCHEMA]
            .iter()
            .flat_map(|schema| schema.find_secret_paths(properties, &Path::default()))
            .collect()
    }

    fn get_foreign_secret_paths(&self, inputs: &Map, outputs: &Map) -> Vec<Path> {
        R::SCHEMA.find_undeclared_shared_lists(inputs, outputs, &Path::default())
    }

    fn check_resource(
        &self,
        context: &RequestContext,
        stored: Option<&StoredState>,
        mut inputs: Map,
        naming: NamingStrategy,
    ) -> Result<CheckResult> {
        self.hosts.add_declared_urn(context.urn());
        self.hosts.set_create_pending(context.urn(), stored.is_none());
        let mut errors = ValidationErrors::default();
        let host = self.hosts.resolve_host(context, &inputs);
        let predecessor = host.as_ref().ok().filter(|_| stored.is_none()).and_then(moves::find_predecessor);
        if let Some(predecessor) = &predecessor {
            inputs = predecessor.new_inputs.clone();
        }
        if R::IS_NAMED {
            let suffix =
                if matches!(naming, NamingStrategy::Random(_)) { R::RANDOM_NAME_SUFFIX } else { R::NAME_SUFFIX };
            naming::assign_name(
                &mut inputs,
                stored.map(|stored| &stored.inputs),
                naming,
                context.get_resource_name(),
                suffix,
                &mut errors,
            );
        }
        if let Some(partial_inputs) = validate_properties::<R>(&inputs, &mut errors) {
            R::validate_inputs(&partial_inputs, &mut errors);
            // A move's content exists already.
            if stored.is_none() && predecessor.is_none() {
                R::validate_create_inputs(&partial_inputs, &mut errors);
            }
        }
        if !inputs.contains_key(HOST_KEY)
            && let Err(error) = host
        {
            errors.add_error(HOST_KEY, error.to_string());
        }
        // If the engine sends no outputs here, the service repeats this call with those of `Diff`.
        if let Some(stored) = stored.filter(|stored| !stored.outputs.is_empty() && errors.0.is_empty()) {
            let PreparedUpdate { host, mut update, private_state } = self.prepare_update(context, stored, &inputs)?;
            if private_state.is_unconfirmed {
                // The object is replaced, so there is no update to validate.
            } else if let Some(reason) = self.find_host_change_error(&host, stored, &inputs, &update) {
                errors.add_error(HOST_KEY, reason);
            } else if update.diff.has_impact(ChangeImpact::Replace) && R::validate_move(&host, &update, &mut errors)? {
                let mut new_inputs = inputs.clone();
                if !R::changes_namespace(&update) && new_inputs.contains_key(naming::AUTONAMED_KEY) {
                    new_inputs.retain(|key, _| key != NAME_KEY && key != naming::AUTONAMED_KEY);
                }
                let (id, outputs) = (update.id, stored.outputs.clone());
                moves::add_predecessor(&host, Predecessor { host: host.uri.clone(), id, outputs, new_inputs });
            } else if !update.diff.changes.is_empty() {
                R::validate_update(&host, &mut update, &mut errors)?;
            }
        }
        Ok(CheckResult { values: inputs, failures: errors.0 })
    }

    fn diff_resource(&self, context: &RequestContext, stored: &StoredState, inputs: &Map) -> Result<ResourceDiff> {
        let PreparedUpdate { host, mut update, private_state } = self.prepare_update(context, stored, inputs)?;
        if private_state.is_unconfirmed {
            let differences =
                vec![PropertyDifference { path: "id".into(), kind: DiffKind::Update, requires_replacement: true }];
            return Ok(ResourceDiff { differences, delete_before_replace: true, rewrites_state: false });
        }
        let replacement = self.choose_replacement(&host, stored, inputs, &mut update);
        let is_refused = replacement == ReplacementStrategy::Never && update.diff.has_impact(ChangeImpact::Replace);
        // In a delete-first cascade, a path that `replaceOnChanges` matches would delete the object in spite of that.
        if is_refused && !inputs.values().all(Value::is_known) {
            return Ok(ResourceDiff { rewrites_state: true, ..ResourceDiff::default() });
        }
        let to_difference = |Change { path, kind, impact, .. }| PropertyDifference {
            path,
            kind,
            requires_replacement: impact == ChangeImpact::Replace && !is_refused,
        };
        Ok(ResourceDiff {
            differences: update.diff.changes.into_iter().map(to_difference).collect(),
            delete_before_replace: replacement == ReplacementStrategy::DeleteFirst,
            rewrites_state: false,
        })
    }

    fn preview_resource(&self, context: &RequestContext, stored: Option<&StoredState>, inputs: &Map) -> Result<Map> {
        let Some(stored) = stored else {
            // `host` may be unknown.
            if let Ok(host) = self.hosts.resolve_host(context, inputs)
                && let Some(partial_inputs) = validate_properties::<R>(inputs, &mut ValidationErrors::default())
            {
                R::preview_create(&host, &partial_inputs)?;
                let name = inputs.get(NAME_KEY).and_then(Value::as_text);
                name.iter().for_each(|name| moves::add_planned_object::<R>(&host, name));
            }
            return Ok(InputDiff::predict_initial_outputs(R::SCHEMA, inputs));
        };
        let PreparedUpdate { host, private_state, update } = self.prepare_in_place_update(context, stored, inputs)?;
        if !update.diff.changes.is_empty() {
            let destination = update.get_destination(&host);
            let operation = Operation::new(destination.as_ref().unwrap_or(&host), private_state.clone(), &Map::new());
            R::preview_update(operation.host, &update)?;
            // Planning fails if it needs an earlier resource's change, which a preview has not applied.
            let plans = [R::plan_move(&operation, &update), R::plan_update(&operation, &update)];
            let step_names: Vec<_> = plans.into_iter().flatten().flat_map(|plan| plan.step_names).collect();
            context.log_info(&describe_plan(&update.diff, &step_names));
        }
        Ok(private_state.build_outputs(&host, update.diff.expected).outputs)
    }

    fn create_resource(&self, context: &RequestContext, inputs: &Map) -> Result<ResourceOutputs> {
        let host = self.hosts.resolve_host(context, inputs)?;
        let predecessor = moves::find_predecessor(&host);
        let original = predecessor.as_ref().map_or(Ok(None), |old| Self::find_original(&host, old, inputs))?;
        let private_state = PrivateState::new_unconfirmed(predecessor.map(|old| old.id.clone()));
        let operation = Operation::new(&host, private_state, original.as_ref().map_or(inputs, |(_, outputs)| outputs));
        let result = match &original {
            Some((id, _)) => {
                operation.record_partial_state(id);
                Ok(())
            }
            None => decode_resource::<R>(&R::SCHEMA.with_defaults(inputs))?.create_object(&operation),
        };
        let object = Self::verify_result(&operation, result, inputs, |_| true)?;
        self.hosts.record_create(context.urn());
        moves::add_current_state(&host, &PrivateState::from_outputs(&object.outputs)?);
        Ok(object)
    }

    fn read_resource(&self, context: &RequestContext, stored: &StoredState) -> Result<Option<ReadResult>> {
        if stored.outputs.is_empty() {
            return self.import_resource(context, &stored.id).map(Some);
        }
        let mut private_state = PrivateState::from_outputs(&stored.outputs)?;
        let host = self.resolve_verified_host(context, &private_state, stored)?;
        let ReconciledState { mut inputs, mut outputs } =
            match Self::read_state(&host, &stored.id, &stored.inputs, &stored.outputs)? {
                LookupResult::Found((id, found)) => {
                    private_state.is_unconfirmed &= id != private_state.id;
                    found
                }
                LookupResult::NotFound => {
                    R::NOT_FOUND_WARNING.into_iter().for_each(|warning| context.log_warning(warning));
                    return Ok(None);
                }
                LookupResult::Unavailable(reason) => {
                    context.log_warning(&format!("the stored state is unchanged, because {reason}"));
                    ReconciledState { inputs: stored.inputs.clone(), outputs: stored.outputs.clone() }
                }
            };
        // For a resource from `.get()` the engine compares outputs, and a pool's free space changes constantly.
        let is_stable = |field: &&Field| field.is_input() || !matches!(field.ty, Type::Number);
        let is_same = |field: &Field| outputs.get(field.name) == stored.outputs.get(field.name);
        let compared = R::SCHEMA.fields.iter().filter(|field| field.is_read_back());
        if stored.inputs.is_empty() && compared.filter(is_stable).all(is_same) {
            outputs.clone_from(&stored.outputs);
        }
        inputs
            .extend(stored.inputs.clone().into_iter().filter(|(name, _)| name.starts_with("__") && name != DRIFT_KEY));
        Ok(Some(ReadResult { object: private_state.build_outputs(&host, outputs), inputs }))
    }

    fn update_resource(&self, context: &RequestContext, stored: &StoredState, inputs: &Map) -> Result<ResourceOutputs> {
        let PreparedUpdate { host, private_state, update } =
            self.prepare_in_place_update(context, &self.merge_applied_list_items(context, stored, inputs)?, inputs)?;
        let destination = update.get_destination(&host);
        let operation = Operation::new(destination.as_ref().unwrap_or(&host), private_state, &update.diff.expected);
        let execution = UpdateExecutionContext { operation: &operation, id: &update.id, kind: R::KIND };
        let result = R::plan_move(&operation, &update).and_then(|plan| plan.execute_steps(&execution)).and_then(|()| {
            // A rollback of the remaining changes does not revert the move.
            let has_moved = context.get_partial_state().is_some();
            let result = R::plan_update(&operation, &update).and_then(|plan| plan.execute_steps(&execution));
            if has_moved && result.is_err() {
                operation.record_partial_state(&update.id);
            }
            result
        });
        // Reordering a list changes none of its items, and a removed item has its previous index.
        let is_item_of = |path: &Path, list: &Path| {
            matches!(path.as_segments().get(list.as_segments().len()), Some(PathSegment::Index(_)))
        };
        let is_removal = |change: &&Change| {
            change.kind == DiffKind::Delete && matches!(change.path.as_segments().last(), Some(PathSegment::Index(_)))
        };
        let iter_changes = || update.diff.changes.iter().filter(|change| !is_removal(change));
        let was_changed = |path: &Path| {
            iter_changes().any(|change| change.path.has_overlap_with(path) && !is_item_of(path, &change.path))
        };
        let result = Self::verify_result(&operation, result, inputs, was_changed);
        if context.get_partial_state().is_some() {
            R::finish_move(operation.host, &update);
        }
        result
    }

    fn delete_resource(&self, context: &RequestContext, stored: &StoredState) -> Result<()> {
        let private_state = PrivateState::from_outputs(&stored.outputs)?;
        let host = self.resolve_verified_host(context, &private_state, stored)?;
        if moves::is_taken_over(&host, &private_state) {
            return decode_resource::<R>(&stored.outputs)?.delete_displaced_data(&host, &stored.id);
        }
        let delete = || {
            let mut current_outputs = stored.outputs.clone();
            // Values that a failed run generated may be missing from the state.
            if stored.is_incomplete
                && let LookupResult::Found((_, found)) =
                    Self::read_state(&host, &stored.id, &stored.inputs, &current_outputs)?
            {
                current_outputs = found.outputs;
            }
            decode_resource::<R>(&current_outputs)?.delete_object(&host, &stored.id)
        };
        delete().map_err(|error| add_connection_loss_advice(&host, error))
    }
}
