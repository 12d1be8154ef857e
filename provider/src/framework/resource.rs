//! The traits that each resource implements for the driver.

use anyhow::Result;
use property_schema::{InputDiff, ObjectSchema, PartialInputs, PropertyObject, PropertyType, ValidationErrors};
use pulumi_provider::{Map, ResourceType, Value};

use super::driver::Operation;
use super::executor::PlannedUpdate;
use crate::libvirt::{Host, LookupResult};
use crate::types::HostUri;

/// A resource type and its schema metadata.
pub trait ResourceSchema: ResourceType {
    fn get_schema(&self) -> &'static ObjectSchema;
    /// Completes "The id is …".
    fn describe_import_id_formats(&self) -> String;
}

/// One struct declares a resource's inputs and outputs. No top-level input is required, so that any property map
/// decodes; `validate_create_inputs` checks what a program must set.
pub trait Resource: PropertyObject + 'static {
    /// The object's kind, as messages name it.
    const KIND: &'static str;
    /// Completes "The id is …".
    const IMPORT_ID_FORMATS: &'static str = "its UUID or its name";
    /// Whether `name` is the name of a libvirt object, and is generated if unset.
    const IS_NAMED: bool = true;
    /// The suffix of a generated name.
    const NAME_SUFFIX: &'static str = "";
    /// The suffix of a random name, which no program can depend on.
    const RANDOM_NAME_SUFFIX: &'static str = Self::NAME_SUFFIX;
    /// Whether `plan_move` takes the object to another `host`. If not, a change of `host` is a replacement.
    const IS_MIGRATABLE: bool = false;
    /// The warning of a refresh that does not find the object.
    const NOT_FOUND_WARNING: Option<&'static str> = None;

    /// Validates constraints that involve several inputs.
    fn validate_inputs(_inputs: &PartialInputs<Self>, _errors: &mut ValidationErrors) {}

    /// Validates what only a create requires. For an existing object, an unset input keeps the host's value.
    fn validate_create_inputs(_inputs: &PartialInputs<Self>, _errors: &mut ValidationErrors) {}

    /// Fails the preview of a create that `create_object` would reject. `host` may not exist yet, and in a replacement
    /// it still has the old object.
    fn preview_create(_host: &Host, _inputs: &PartialInputs<Self>) -> Result<()> {
        Ok(())
    }

    /// Like `preview_create`, for an update that `validate_update` accepts.
    fn preview_update(_host: &Host, _update: &ResourceUpdate<Self>) -> Result<()> {
        Ok(())
    }

    /// Adjusts `update.diff` where an impact or an output depends on the values. It queries no host.
    fn classify_changes(_update: &mut ResourceUpdate<Self>) {}

    /// Adds unsafe changes to `errors` before anything is modified. It may query `host`. It runs in `Check` and
    /// `Update`, and in a `Diff` that would replace the object.
    fn validate_update(_host: &Host, _update: &mut ResourceUpdate<Self>, _errors: &mut ValidationErrors) -> Result<()> {
        Ok(())
    }

    /// Whether the replacement in `update` is a move, which is created first and can find its predecessor. It replaces
    /// `validate_update` then.
    fn validate_move(_host: &Host, update: &ResourceUpdate<Self>, _errors: &mut ValidationErrors) -> Result<bool> {
        Ok(update.host_change.is_some() && !Self::IS_MIGRATABLE)
    }

    /// Whether a move leaves the scope in which the object's name is unique. Only then it keeps a generated name, under
    /// which a revert finds the old object.
    fn changes_namespace(update: &ResourceUpdate<Self>) -> bool {
        update.host_change.is_some()
    }

    /// Whether a move may take over the object `id` on `host`, which this resource had before its last move.
    fn can_take_over(_host: &Host, _id: &str) -> Result<bool> {
        Ok(true)
    }

    /// Runs instead of the delete of this old state, if a move back has given `id` to the resource again.
    fn delete_displaced_data(&self, _host: &Host, _id: &str) -> Result<()> {
        Ok(())
    }

    fn get_replacement_strategy(_update: &ResourceUpdate<Self>) -> ReplacementStrategy {
        ReplacementStrategy::DeleteFirst
    }

    /// `self` has its defaults applied. Must call `operation.record_partial_state` as soon as an object may exist.
    fn create_object(&self, operation: &Operation) -> Result<()>;

    /// `id` is in any of `IMPORT_ID_FORMATS`. `previous` has the last known values, and is empty in an import.
    fn read_object(host: &Host, id: &str, previous: &Self) -> Result<LookupResult<(String, Self)>>;

    /// Returns the steps that apply `update`. It modifies nothing: a preview prints the plan, and `Update` executes it.
    fn plan_update<'a>(operation: &'a Operation, update: &'a ResourceUpdate<Self>) -> Result<PlannedUpdate<'a>>;

    /// Like `plan_update`, for the steps that precede it: they move the object or its disks to `operation.host`.
    fn plan_move<'a>(_operation: &'a Operation, _update: &'a ResourceUpdate<Self>) -> Result<PlannedUpdate<'a>> {
        Ok(PlannedUpdate::with_no_steps())
    }

    /// Removes what only an interrupted `plan_move` needs. The state has the object on `host` from now on.
    fn finish_move(_host: &Host, _update: &ResourceUpdate<Self>) {}

    /// `self` has the last known values. Succeeds if the object no longer exists.
    fn delete_object(&self, host: &Host, id: &str) -> Result<()>;

    /// Whether the object exists on `host`, whose URI differs from the stored one.
    fn exists_on_host(&self, host: &Host, id: &str) -> Result<bool>;

    /// Whether the object `id`, which `host` has, has moved there from `previous_host`.
    fn has_left_host(&self, previous_host: &Host, _host: &Host, id: &str) -> Result<bool> {
        Ok(!self.exists_on_host(previous_host, id)?)
    }

    /// The hosts from which unfinished moves of other resources expect the object `id` to follow. It queries no host.
    fn list_move_origins(_host: &Host, _id: &str) -> Vec<HostUri> {
        Vec::new()
    }

    /// Corrects the `outputs` that an earlier version has stored beside `inputs`.
    fn migrate_outputs(_inputs: &Map, _outputs: &mut Map) {}

    /// Removes from an import the default values that the schema cannot identify as defaults.
    fn remove_default_inputs(&mut self) {}

    /// Adds to an import's `inputs` the usually generated values that are significant for this object.
    fn add_non_default_inputs(&self, _host: &Host, _inputs: &mut Map) -> Result<()> {
        Ok(())
    }

    /// Called whenever the engine plans the resource, and so before those that use it.
    fn register_with_run(_host: &Host, _update: &ResourceUpdate<Self>) {}

    /// The drift between `stored` and `found`, which `validate_update` must not treat as a program change.
    fn describe_drift(_stored: &Self, _found: &Self) -> Map {
        Map::new()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum ReplacementStrategy {
    CreateFirst,
    DeleteFirst,
    /// `validate_update` rejects the replacement. `Diff` must not report one either, which would delete dependents.
    Never,
}

/// A change of an existing object.
pub struct ResourceUpdate<R> {
    pub id: String,
    pub diff: InputDiff,
    /// The new inputs. One that is unknown in a preview reads as absent.
    pub desired: R,
    /// The last known outputs.
    pub current: R,
    /// The program sets `name`.
    pub has_explicit_name: bool,
    /// The last create or update failed and stored partial state.
    pub is_incomplete: bool,
    pub is_imported: bool,
    /// These are the program's first inputs since the import.
    pub is_adopting: bool,
    /// What `describe_drift` has reported since the program's inputs were last stored.
    pub drift: Map,
    pub host_change: Option<HostChange>,
}

/// Two different hypervisors. After a migration by hand or by an interrupted run, the object is on `destination`.
pub struct HostChange {
    pub origin: HostUri,
    pub destination: HostUri,
}

impl<R> ResourceUpdate<R> {
    /// The host that the program names, if that is not `host`, which has the object.
    pub fn get_destination<'a>(&self, host: &Host<'a>) -> Option<Host<'a>> {
        let uri = self.host_change.as_ref().map(|change| &change.destination).filter(|uri| **uri != host.uri)?;
        Some(host.get_other_host(uri.clone()))
    }

    /// The new value of a top-level input, if it changes.
    pub fn get_changed_input<T: PropertyType>(&self, name: &str) -> Option<T> {
        self.diff.to.get(name).filter(|_| self.diff.has_change_at(name)).and_then(T::from_value)
    }

    /// Marks the top-level output `name` as unknown until the update has been applied.
    pub fn mark_output_unknown(&mut self, name: &str) {
        self.diff.expected.insert(name.to_owned(), Value::Unknown);
    }
}

impl<R: PropertyObject> ResourceUpdate<R> {
    /// For each pair of `dependencies`, marks the output as unknown if the input changes and the program does not set
    /// the output.
    pub fn mark_dependent_outputs_unknown(&mut self, dependencies: &[(&str, &str)]) {
        let desired_inputs = self.desired.to_map();
        for (input, output) in dependencies {
            if self.diff.has_change_at(*input) && !desired_inputs.contains_key(*output) {
                self.mark_output_unknown(output);
            }
        }
    }
}
