//! The driver's private outputs, which every resource has, and the state of an operation in progress.

use std::cell::{Cell, RefCell};

use anyhow::{Result, bail};
use property_schema::{Int, PropertyObject, PropertyType};
use pulumi_provider::{Map, ResourceOutputs, Value};
use uuid::Uuid;

use super::moves::derive_moved_uuid;
use super::naming::AUTONAMED_KEY;
use crate::framework::executor::ExecutionContext;
use crate::framework::lifecycle::{AUTOSTART_KEY, RUNNING_KEY};
use crate::framework::restart::RESTART_PENDING_KEY;
use crate::libvirt::{Host, HostIdentity};
use crate::types::HostUri;

/// The version of the state's format.
const STATE_FORMAT_VERSION: u32 = 1;

#[derive(Clone, Default, PropertyType)]
pub struct PrivateState {
    #[property(private, stored_as = "__format")]
    format_version: Int<0, 65535>,
    /// `Check` does not receive the id.
    #[property(private, stored_as = "__id")]
    pub id: String,
    /// The URI of the host where the object was last found.
    #[property(private, stored_as = "__host")]
    pub host: Option<HostUri>,
    /// The name and the UUID of the machine that `host` resolved to.
    #[property(private, stored_as = "__hostName")]
    host_name: Option<String>,
    #[property(private, stored_as = "__hostUuid")]
    host_uuid: Option<String>,
    /// The object was imported, so its creation-only inputs are unknown.
    #[property(private, stored_as = "__adopted")]
    pub is_imported: bool,
    /// If the object is stopped, the cause is a run that ended before starting it.
    #[property(private, stored_as = "__startOwed")]
    pub is_start_pending: bool,
    /// Its create ended before setting `autostart`.
    #[property(private, stored_as = "__autostartOwed")]
    pub is_autostart_pending: bool,
    /// The host has not responded since the create began, so the object may not exist.
    #[property(private, stored_as = "__unseen")]
    pub is_unconfirmed: bool,
    /// A random id of the move that created the resource, and the id of the object that it replaced.
    #[property(private, stored_as = "__moveId")]
    pub move_id: Option<String>,
    #[property(private, stored_as = "__previousId")]
    pub previous_id: Option<String>,
}

impl PrivateState {
    pub fn from_outputs(outputs: &Map) -> Result<Self> {
        let private_state = Self::from_map(outputs).unwrap_or_default();
        match private_state.format_version.0 {
            STATE_FORMAT_VERSION => Ok(private_state),
            0 => bail!("its state was written by another libvirt provider; import the object again"),
            _ => bail!("its state was written by a later version of this provider; upgrade the SDK"),
        }
    }

    pub fn from_import_id(id: String) -> Self {
        Self { id, is_imported: true, ..Self::default() }
    }

    /// `previous_id` is that of the predecessor in a move.
    pub fn new_unconfirmed(previous_id: Option<String>) -> Self {
        let move_id = previous_id.as_ref().map(|_| Uuid::new_v4().to_string());
        Self { is_unconfirmed: true, move_id, previous_id, ..Self::default() }
    }

    pub fn get_host_identity(&self) -> Option<HostIdentity> {
        Some(HostIdentity { name: self.host_name.clone()?, uuid: self.host_uuid.clone()? })
    }

    pub fn build_outputs(&self, host: &Host, mut outputs: Map) -> ResourceOutputs {
        let is_true = |name| outputs.get(name) == Some(&Value::Bool(true));
        // A guest may still act on an earlier shutdown request.
        let is_start_pending = self.is_start_pending && (!is_true(RUNNING_KEY) || is_true(RESTART_PENDING_KEY));
        let is_autostart_pending = self.is_autostart_pending && !is_true(AUTOSTART_KEY);
        let (host_name, host_uuid) = host
            .get_cached_identity()
            .or(self.get_host_identity())
            .map(|identity| (identity.name, identity.uuid))
            .unzip();
        let host = Some(host.uri.clone());
        outputs.extend(
            Self {
                format_version: Int(STATE_FORMAT_VERSION),
                host,
                host_name,
                host_uuid,
                is_start_pending,
                is_autostart_pending,
                ..self.clone()
            }
            .to_map(),
        );
        // Omits false flags to keep the state small: the engine rewrites all of it after each step.
        outputs.retain(|name, value| !name.starts_with("__") || *value != Value::Bool(false));
        ResourceOutputs { id: self.id.clone(), outputs }
    }
}

/// A create or an update in progress. After `record_partial_state`, a failure is stored as partial state.
pub struct Operation<'a> {
    pub host: &'a Host<'a>,
    pub(super) private_state: RefCell<PrivateState>,
    /// The outputs, as far as they are known without a read.
    pub(super) known_outputs: RefCell<Map>,
    stores_partial_state: Cell<bool>,
}

impl<'a> Operation<'a> {
    pub(super) fn new(host: &'a Host, private_state: PrivateState, expected: &Map) -> Self {
        let known_outputs = remove_unknown_values(expected).into();
        Self { host, private_state: private_state.into(), known_outputs, stores_partial_state: true.into() }
    }

    /// After this call a failure stores nothing, for a create that the next run resumes from the host's records.
    pub fn disable_partial_state(&self) {
        self.stores_partial_state.set(false);
    }

    /// The UUID for a new object. In a move it is the same in each run, which identifies what a killed run has left.
    pub fn generate_uuid(&self) -> Uuid {
        self.private_state.borrow().previous_id.as_deref().map_or_else(Uuid::new_v4, derive_moved_uuid)
    }

    pub fn is_move(&self) -> bool {
        self.private_state.borrow().move_id.is_some()
    }

    /// Records that the object `id` may exist, or may have the new inputs, from this point on.
    pub fn record_partial_state(&self, id: impl ToString) {
        self.private_state.borrow_mut().id = id.to_string();
        self.write_partial_state();
    }

    /// Whether the object's name is random, so that nobody else can have an object of that name.
    pub fn has_random_name(&self) -> bool {
        self.known_outputs.borrow().get(AUTONAMED_KEY) == Some(&Value::Bool(true))
    }

    /// Records that the host is unchanged.
    pub fn clear_partial_state(&self) {
        self.host.context.set_partial_state(None);
    }

    pub fn get_output(&self, name: &str) -> Option<Value> {
        self.known_outputs.borrow().get(name).cloned()
    }

    /// Sets an output that a read copies from the state, because the host does not report it.
    pub fn set_output(&self, name: &str, value: impl PropertyType) {
        self.set_or_remove_output(name, Some(&value));
    }

    pub fn set_or_remove_output(&self, name: &str, value: Option<&impl PropertyType>) {
        match value {
            Some(value) => self.known_outputs.borrow_mut().insert(name.to_owned(), value.to_value()),
            None => self.known_outputs.borrow_mut().remove(name),
        };
        self.refresh_partial_state();
    }

    /// If the run ends while the object is stopped, the next one starts it.
    pub fn set_start_pending(&self) {
        self.private_state.borrow_mut().is_start_pending = true;
        self.set_output(RUNNING_KEY, false);
    }

    pub fn set_autostart_pending(&self) {
        self.private_state.borrow_mut().is_autostart_pending = true;
        self.set_output(AUTOSTART_KEY, false);
    }

    fn refresh_partial_state(&self) {
        if self.host.context.get_partial_state().is_some() {
            self.write_partial_state();
        }
    }

    fn write_partial_state(&self) {
        let build_state = || self.private_state.borrow().build_outputs(self.host, self.known_outputs.borrow().clone());
        self.host.context.set_partial_state(self.stores_partial_state.get().then(build_state));
    }
}

pub(super) struct UpdateExecutionContext<'a> {
    pub operation: &'a Operation<'a>,
    pub id: &'a str,
    pub kind: &'static str,
}

impl ExecutionContext for UpdateExecutionContext<'_> {
    fn check_cancellation(&self) -> Result<()> {
        self.operation.host.context.check_cancellation()
    }

    fn record_partial_state(&self) {
        self.operation.record_partial_state(self.id);
    }

    fn clear_partial_state(&self) {
        self.operation.clear_partial_state();
    }

    fn was_connection_lost(&self) -> bool {
        self.operation.host.was_connection_lost()
    }

    fn get_kind(&self) -> &'static str {
        self.kind
    }
}

fn remove_unknown_values(fields: &Map) -> Map {
    fn to_known_value(value: &Value) -> Option<Value> {
        match value {
            Value::Unknown => None,
            Value::List(items) => items.iter().map(to_known_value).collect::<Option<_>>().map(Value::List),
            Value::Object(fields) => Some(Value::Object(remove_unknown_values(fields))),
            value => Some(value.clone()),
        }
    }
    fields.iter().filter_map(|(name, value)| Some((name.clone(), to_known_value(value)?))).collect()
}
