//! Replacements that move a resource: the new object is created first, and takes over from the old one.
//!
//! The engine passes nothing about the old object to the `Check` and the `Create` of its replacement. Both follow the
//! first `Check` in the same process, which keeps it for them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use property_schema::InputDiff;
use pulumi_provider::Map;
use uuid::Uuid;

use super::Driver;
use super::private_state::PrivateState;
use crate::framework::extra_xml::LAYER_KEY;
use crate::framework::resource::Resource;
use crate::libvirt::{Host, LookupResult, SecretHandle};
use crate::types::HostUri;

/// The object that a move replaces.
pub struct Predecessor {
    pub host: HostUri,
    pub id: String,
    pub outputs: Map,
    /// The inputs for the new object. The engine applies `ignoreChanges` only to those of the first `Check`.
    pub(super) new_inputs: Map,
}

/// Keyed by URN.
#[derive(Default)]
struct Predecessors(Mutex<HashMap<String, Arc<Predecessor>>>);

/// The private state of each resource that a move has created, by type token and URN.
#[derive(Default)]
struct MovedResources(Mutex<HashMap<String, HashMap<String, PrivateState>>>);

/// The host URI, the kind and the name of each object that a preview has planned to create. A moving guest may use them.
#[derive(Default)]
struct PlannedObjects(Mutex<HashSet<[String; 3]>>);

fn build_object_key<R: Resource>(host: &Host, name: &str) -> [String; 3] {
    [host.uri.to_string(), R::KIND.to_owned(), name.to_owned()]
}

pub(super) fn add_planned_object<R: Resource>(host: &Host, name: &str) {
    host.get_run_cache::<PlannedObjects>().0.lock().insert(build_object_key::<R>(host, name));
}

pub fn is_planned_object<R: Resource>(host: &Host, name: &str) -> bool {
    host.get_run_cache::<PlannedObjects>().0.lock().contains(&build_object_key::<R>(host, name))
}

/// The UUID of the object that replaces the one with `id` in a move.
pub(super) fn derive_moved_uuid(id: &str) -> Uuid {
    SecretHandle::derive_uuid(&format!("pulumi-resource-libvirt/moved/{id}"))
}

pub(super) fn add_predecessor(host: &Host, predecessor: Predecessor) {
    host.get_run_cache::<Predecessors>().0.lock().insert(host.context.urn().to_owned(), Arc::new(predecessor));
}

/// The object that this run moves, for the resource of this request.
pub fn find_predecessor(host: &Host) -> Option<Arc<Predecessor>> {
    host.get_run_cache::<Predecessors>().0.lock().get(host.context.urn()).cloned()
}

/// Records the current state of this request's resource, for [`is_taken_over`].
pub(super) fn add_current_state(host: &Host, state: &PrivateState) {
    if state.move_id.is_some() {
        let (resources, context) = (host.get_run_cache::<MovedResources>(), host.context);
        let mut by_type = resources.0.lock();
        by_type.entry(context.get_type_token().to_owned()).or_default().insert(context.urn().to_owned(), state.clone());
    }
}

/// The current states of the declared resources of this request's type, each with whether it has this request's URN.
/// That one is first. A replaced state keeps its URN when its resource gets an alias, so the others may match too.
fn list_current_states(host: &Host) -> Vec<(bool, PrivateState)> {
    let by_urn = host.get_run_cache::<MovedResources>().0.lock().get(host.context.get_type_token()).cloned();
    let declared = by_urn.into_iter().flatten().filter(|(urn, _)| host.is_resource_declared(urn));
    let mut states: Vec<_> = declared.map(|(urn, state)| (urn == host.context.urn(), state)).collect();
    states.sort_by_key(|(has_same_urn, _)| !has_same_urn);
    states
}

/// The host and the id of the declared resource that a move has created from the object `old_id`.
pub fn find_current_location(host: &Host, old_id: &str) -> Option<(HostUri, String)> {
    let mut states = list_current_states(host).into_iter();
    let (_, current) =
        states.find(|(has_same_urn, state)| *has_same_urn || state.previous_id.as_deref() == Some(old_id))?;
    Some((current.host?, current.id))
}

/// Whether the object of the replaced state `old` is the resource's current one again, after a move was reverted.
pub(super) fn is_taken_over(host: &Host, old: &PrivateState) -> bool {
    // A host's UUID can change at a reboot, and two hosts can have one name.
    let is_same_host = |current: &PrivateState| {
        let identities = current.get_host_identity().zip(old.get_host_identity());
        identities
            .is_some_and(|(new, previous)| new == previous || (new.name == previous.name && current.host == old.host))
    };
    let is_same_object = |current: &PrivateState| current.id == old.id && is_same_host(current);
    list_current_states(host).iter().any(|(_, current)| current.move_id != old.move_id && is_same_object(current))
}

impl<R: Resource> Driver<R> {
    /// Finds the object that the resource had before `predecessor`, if the engine has not deleted it and it matches
    /// `inputs`. Returns its id and its outputs.
    pub(super) fn find_original(host: &Host, predecessor: &Predecessor, inputs: &Map) -> Result<Option<(String, Map)>> {
        let Some(id) = PrivateState::from_outputs(&predecessor.outputs)?.previous_id else { return Ok(None) };
        if !R::can_take_over(host, &id)? {
            return Ok(None);
        }
        let mut known_outputs = inputs.clone();
        known_outputs.extend(predecessor.outputs.get(LAYER_KEY).map(|layer| (LAYER_KEY.to_owned(), layer.clone())));
        let LookupResult::Found((id, found)) = Self::read_state(host, &id, inputs, &known_outputs)? else {
            return Ok(None);
        };
        let diff = InputDiff::from_inputs(R::SCHEMA, &found.inputs, inputs, &found.outputs);
        // The create would remove it as the leftover of a killed run, although guests may use it.
        ensure!(
            diff.changes.is_empty() || id != derive_moved_uuid(&predecessor.id).to_string(),
            "{} still has the {} from before the last move; move it back without other changes first",
            host.uri,
            R::KIND
        );
        Ok(diff.changes.is_empty().then_some((id, found.outputs)))
    }
}
