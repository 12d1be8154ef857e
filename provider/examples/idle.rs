//! A no-op provider with the same schema. `make bench` uses it to measure Pulumi's own overhead.

use std::sync::Arc;

use anyhow::{Result, bail};
use pulumi_provider::{
    CheckResult, Map, NamingStrategy, Path, Provider, ReadResult, RequestContext, ResourceDiff, ResourceOutputs,
    ResourceType, StoredState, ValidationFailure, serve_provider,
};

struct IdleProvider;

impl Provider for IdleProvider {
    fn get_version(&self) -> String {
        env!("CARGO_PKG_VERSION").to_owned()
    }

    fn get_unpinned_version_warning(&self) -> &'static str {
        "this program does not pin the version of the idle provider"
    }

    /// Pregenerated, so that deriving the schema counts toward the real provider's time.
    fn get_schema(&self) -> String {
        include_str!("../../schema.json").to_owned()
    }

    fn check_config(&self, _: &Map) -> Vec<ValidationFailure> {
        Vec::new()
    }

    fn apply_config(&self, _: &Map) -> Result<()> {
        Ok(())
    }

    fn get_resource_type(&self, _: &str) -> Result<&dyn ResourceType> {
        Ok(self)
    }

    fn invoke_function(&self, _: &RequestContext, token: &str, _: &Map) -> Result<CheckResult> {
        bail!("the idle provider does not implement `{token}`")
    }
}

impl ResourceType for IdleProvider {
    fn get_secret_paths(&self, _: &Map) -> Vec<Path> {
        Vec::new()
    }

    fn check_resource(
        &self,
        _: &RequestContext,
        _: Option<&StoredState>,
        inputs: Map,
        _: NamingStrategy,
    ) -> Result<CheckResult> {
        Ok(CheckResult { values: inputs, failures: Vec::new() })
    }

    fn diff_resource(&self, _: &RequestContext, stored: &StoredState, inputs: &Map) -> Result<ResourceDiff> {
        Ok(ResourceDiff::from_inputs(&stored.inputs, inputs))
    }

    fn preview_resource(&self, _: &RequestContext, _: Option<&StoredState>, inputs: &Map) -> Result<Map> {
        Ok(inputs.clone())
    }

    fn create_resource(&self, _: &RequestContext, inputs: &Map) -> Result<ResourceOutputs> {
        Ok(ResourceOutputs { id: "idle".to_owned(), outputs: inputs.clone() })
    }

    fn read_resource(&self, _: &RequestContext, stored: &StoredState) -> Result<Option<ReadResult>> {
        let object = ResourceOutputs { id: stored.id.clone(), outputs: stored.outputs.clone() };
        Ok(Some(ReadResult { object, inputs: stored.inputs.clone() }))
    }

    fn update_resource(&self, _: &RequestContext, stored: &StoredState, inputs: &Map) -> Result<ResourceOutputs> {
        Ok(ResourceOutputs { id: stored.id.clone(), outputs: inputs.clone() })
    }

    fn delete_resource(&self, _: &RequestContext, _: &StoredState) -> Result<()> {
        Ok(())
    }
}

fn main() -> Result<()> {
    serve_provider(Arc::new(IdleProvider), std::env::args().nth(1).as_deref())
}
