//! The traits that a provider implements. Secrets are unwrapped in all values, and all methods may block.

use anyhow::{Result, ensure};

use crate::{Map, Path, RequestContext};

pub trait Provider: Send + Sync + 'static {
    fn get_version(&self) -> String;
    /// The warning for a program that does not pin the plugin's version.
    fn get_unpinned_version_warning(&self) -> &'static str;
    fn get_schema(&self) -> String;
    fn check_config(&self, config: &Map) -> Vec<ValidationFailure>;
    fn apply_config(&self, config: &Map) -> Result<()>;
    fn get_resource_type(&self, token: &str) -> Result<&dyn ResourceType>;
    fn invoke_function(&self, context: &RequestContext, token: &str, args: &Map) -> Result<CheckResult>;
}

pub trait ResourceType: Send + Sync {
    /// The values that are secret whether or not the program marked them.
    fn get_secret_paths(&self, properties: &Map) -> Vec<Path>;

    /// The outputs that are not declared in `inputs` and may contain another resource's secrets.
    fn get_foreign_secret_paths(&self, _inputs: &Map, _outputs: &Map) -> Vec<Path> {
        Vec::new()
    }

    /// `stored` may lack its id. If it lacks outputs, the call is repeated with them before `diff_inputs`.
    fn check_resource(
        &self,
        context: &RequestContext,
        stored: Option<&StoredState>,
        inputs: Map,
        naming: NamingStrategy,
    ) -> Result<CheckResult>;

    fn diff_resource(&self, context: &RequestContext, stored: &StoredState, inputs: &Map) -> Result<ResourceDiff>;

    /// The outputs after a create, or after an update of `stored`. Those that cannot be predicted are unknown.
    fn preview_resource(&self, context: &RequestContext, stored: Option<&StoredState>, inputs: &Map) -> Result<Map>;

    fn create_resource(&self, context: &RequestContext, inputs: &Map) -> Result<ResourceOutputs>;

    /// Returns `None` if the object does not exist. For an import, `stored` has no properties.
    fn read_resource(&self, context: &RequestContext, stored: &StoredState) -> Result<Option<ReadResult>>;

    fn update_resource(&self, context: &RequestContext, stored: &StoredState, inputs: &Map) -> Result<ResourceOutputs>;

    fn delete_resource(&self, context: &RequestContext, stored: &StoredState) -> Result<()>;
}

/// A resource as stored in Pulumi's state.
#[derive(Clone, Default)]
pub struct StoredState {
    pub id: String,
    /// The inputs that were last applied.
    pub inputs: Map,
    pub outputs: Map,
    /// The last create or update failed partially.
    pub is_incomplete: bool,
}

#[derive(Clone)]
pub struct ResourceOutputs {
    pub id: String,
    pub outputs: Map,
}

pub struct ReadResult {
    pub object: ResourceOutputs,
    pub inputs: Map,
}

/// How to name an object that the program did not name.
pub enum NamingStrategy {
    /// From the resource's Pulumi name and this random seed.
    Random(Vec<u8>),
    /// This name, adjusted if it is invalid.
    Proposed(String),
    Enforced(String),
    Disabled,
}

pub struct CheckResult {
    pub values: Map,
    pub failures: Vec<ValidationFailure>,
}

#[derive(Debug)]
pub struct ValidationFailure {
    pub path: Path,
    pub reason: String,
}

impl ValidationFailure {
    /// Converts `failures` to an error, for requests whose response has no field for them.
    pub fn ensure_no_failures(failures: &[Self]) -> Result<()> {
        let lines: Vec<_> = failures.iter().map(|Self { path, reason }| format!("{path}: {reason}")).collect();
        ensure!(lines.is_empty(), "{}", lines.join("\n"));
        Ok(())
    }
}

#[derive(Default)]
pub struct ResourceDiff {
    pub differences: Vec<PropertyDifference>,
    pub delete_before_replace: bool,
    /// An update is required even without differences. It has no path that `replaceOnChanges` could match.
    pub rewrites_state: bool,
}

#[derive(Debug, PartialEq)]
pub struct PropertyDifference {
    pub path: Path,
    pub kind: DiffKind,
    pub requires_replacement: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiffKind {
    Add,
    Update,
    Delete,
}
