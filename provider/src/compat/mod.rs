//! Compatibility with the state of pulumi-libvirt 0.5.4, the legacy provider, which has the same type tokens.
//!
//! The object is read as in an import, so settings from an XSLT or a legacy default are unmanaged and preserved. The
//! legacy state supplies only the id and the values that cannot be read from the host.

mod legacy_inputs;
mod unlisted;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use property_schema::{ObjectSchema, ValidationErrors};
use pulumi_provider::{
    CheckResult, Map, NamingStrategy, Path, PathSegment, ReadResult, RequestContext, ResourceDiff, ResourceOutputs,
    ResourceType, StoredState, Value,
};
use uuid::Uuid;

use crate::framework::driver::ImportNotFoundError;
use crate::framework::resource::ResourceSchema;
use crate::libvirt::{HostRegistry, OBJECT_NOT_FOUND, ObjectHandle, PoolHandle};
use crate::resources::domain::Domain;
use crate::resources::volume::Volume;

/// A marker input that survives a refresh. It means that no program has been applied to the converted state yet.
const CONVERTED_MARKER: &str = "__takenOver";
/// Inputs that `docs/switching-providers.md` tells users to add. They change no object, so they must not trigger
/// `replaceOnChanges`.
const RECOMMENDED_INPUTS: [&str; 2] = ["waitForIp", Domain::KEYS.restart_policy];
/// The legacy provider adds this key to every object in its inputs. No program sets it.
const LEGACY_MARKER: &str = "__defaults";

/// Wraps a resource so that it also accepts the legacy provider's state and ids.
pub struct LegacyAdapter {
    pub inner: Box<dyn ResourceSchema>,
    pub hosts: Arc<HostRegistry>,
}

/// The legacy id of a seed is `key;uuid`, and an update cannot change an id.
fn strip_legacy_suffix(id: &str) -> &str {
    id.rsplit_once(';').filter(|(_, suffix)| suffix.parse::<Uuid>().is_ok()).map_or(id, |(key, _)| key)
}

/// This provider's state has `__format`, and no `id` output.
fn is_legacy_state(stored: &StoredState) -> bool {
    !stored.outputs.contains_key("__format") && stored.outputs.contains_key("id")
}

/// Copies the values that only the legacy state has: a volume's `source` and `format`, and each interface's reserved
/// `addresses`. Returns whether it copied any.
fn copy_legacy_values(legacy: &StoredState, converted: &mut StoredState) -> bool {
    let source = legacy.inputs.get("source").filter(|source| source.as_text().is_some_and(|text| !text.is_empty()));
    converted.inputs.extend(source.map(|source| (Volume::KEYS.source.to_owned(), source.clone())));
    let mut has_copied = source.is_some();

    // The import has probed the format, and a guest can write a qcow2 header into a raw volume.
    let is_raw = |values: &Map| matches!(values.get(Volume::KEYS.format).and_then(Value::as_text), Some("raw" | "iso"));
    // The legacy provider uploaded a `source` unchanged, regardless of `format`.
    if (is_raw(&legacy.outputs) || (is_raw(&legacy.inputs) && source.is_none())) && !is_raw(&converted.outputs) {
        for values in [&mut converted.inputs, &mut converted.outputs] {
            values.insert(Volume::KEYS.format.to_owned(), "raw".into());
        }
        has_copied = true;
    }

    let [declared, created] =
        [&legacy.inputs, &legacy.outputs].map(|map| map.get("networkInterfaces").map_or(&[][..], Value::as_items));
    let get_mac = |interface: &Value| Some(interface.get_field("mac")?.as_text()?.to_lowercase());
    let Some(Value::List(interfaces)) = converted.outputs.get_mut(Domain::KEYS.network_interfaces) else {
        return has_copied;
    };
    for (declared, created) in declared.iter().zip(created) {
        if let Some(addresses) = declared.get_field("addresses")
            && let Some(Value::Object(interface)) =
                interfaces.iter_mut().find(|candidate| get_mac(candidate) == get_mac(created))
        {
            interface.insert("addresses".to_owned(), addresses.clone());
            has_copied = true;
        }
    }
    has_copied
}

impl LegacyAdapter {
    /// Converts `stored` to this provider's format. `None` if the object no longer exists.
    fn convert_state(&self, context: &RequestContext, stored: &StoredState) -> Result<Option<StoredState>> {
        if !is_legacy_state(stored) {
            return Ok(Some(StoredState { id: strip_legacy_suffix(&stored.id).to_owned(), ..stored.clone() }));
        }
        let id = strip_legacy_suffix(stored.outputs.get("id").and_then(Value::as_text).unwrap_or_default());
        let read_state = |stored: &StoredState| {
            self.inner.read_resource(context, stored).map(|found| {
                found.map(|ReadResult { object: ResourceOutputs { id, outputs }, inputs }| StoredState {
                    id,
                    inputs,
                    outputs,
                    is_incomplete: false,
                })
            })
        };
        match read_state(&StoredState { id: id.to_owned(), ..StoredState::default() }) {
            Ok(None) => Ok(None),
            Ok(Some(mut converted)) => {
                converted.inputs.insert(CONVERTED_MARKER.to_owned(), Value::Bool(true));
                // The stack managed the volume before this run.
                converted.outputs.remove(Volume::KEYS.managed_since);
                if copy_legacy_values(stored, &mut converted) { read_state(&converted) } else { Ok(Some(converted)) }
            }
            Err(error) if error.is::<ImportNotFoundError>() => {
                if let Some(pool) = stored.outputs.get("pool").and_then(Value::as_text) {
                    let found = PoolHandle::find_by_name(&self.hosts.resolve_host(context, &Map::new())?, pool)?;
                    let is_pool_running = found.map_or(Ok(false), |pool| pool.is_running())?;
                    ensure!(
                        is_pool_running,
                        "its pool `{pool}` is stopped or not defined, so it may still exist; start the pool"
                    );
                }
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn convert_existing_state(&self, context: &RequestContext, stored: &StoredState) -> Result<StoredState> {
        self.convert_state(context, stored)?.context(OBJECT_NOT_FOUND)
    }
}

impl ResourceSchema for LegacyAdapter {
    fn get_schema(&self) -> &'static ObjectSchema {
        self.inner.get_schema()
    }

    fn describe_import_id_formats(&self) -> String {
        self.inner.describe_import_id_formats()
    }
}

impl ResourceType for LegacyAdapter {
    fn get_secret_paths(&self, properties: &Map) -> Vec<Path> {
        self.inner.get_secret_paths(properties)
    }

    fn get_foreign_secret_paths(&self, inputs: &Map, outputs: &Map) -> Vec<Path> {
        self.inner.get_foreign_secret_paths(inputs, outputs)
    }

    fn check_resource(
        &self,
        context: &RequestContext,
        stored: Option<&StoredState>,
        mut inputs: Map,
        naming: NamingStrategy,
    ) -> Result<CheckResult> {
        for input in [Domain::KEYS.cloud_init_disk_id, Domain::KEYS.ignition_id, Domain::KEYS.combustion_id] {
            if let Some(Value::Text(id)) = inputs.get_mut(input) {
                id.truncate(strip_legacy_suffix(id).len());
            }
        }
        // `ignoreChanges` passes legacy inputs back. Removing them makes them unmanaged, which is its purpose.
        inputs.retain(|_, value| value.as_items().first().unwrap_or(value).get_field(LEGACY_MARKER).is_none());
        let stored = stored.map(|stored| self.convert_existing_state(context, stored)).transpose()?;
        let mut checked = self.inner.check_resource(context, stored.as_ref(), inputs, naming)?;
        if let Some(stored) = stored.filter(|stored| stored.inputs.contains_key(CONVERTED_MARKER)) {
            let mut errors = ValidationErrors::default();
            unlisted::reject_unlisted_items(
                self.get_schema(),
                &checked.values,
                &stored.outputs,
                &Path::default(),
                &mut errors,
            );
            checked.failures.extend(errors.0);
        }
        checked
            .failures
            .iter_mut()
            .for_each(|failure| legacy_inputs::add_legacy_advice(self.get_schema().name, failure));
        Ok(checked)
    }

    fn diff_resource(&self, context: &RequestContext, stored: &StoredState, inputs: &Map) -> Result<ResourceDiff> {
        // A refresh diffs the state that it has read against the legacy inputs.
        if inputs.contains_key(LEGACY_MARKER) {
            return Ok(ResourceDiff::default());
        }
        let mut diff = self.inner.diff_resource(context, &self.convert_existing_state(context, stored)?, inputs)?;
        // Without an update, the legacy outputs would remain in the state.
        if is_legacy_state(stored) {
            diff.rewrites_state = true;
            diff.differences.retain(|difference| {
                !matches!(difference.path.as_segments().last(), Some(PathSegment::Field(name)) if RECOMMENDED_INPUTS.contains(&name.as_str()))
            });
        }
        Ok(diff)
    }

    fn preview_resource(&self, context: &RequestContext, stored: Option<&StoredState>, inputs: &Map) -> Result<Map> {
        if stored.is_some_and(is_legacy_state) {
            context.log_info("taken over from pulumi-libvirt 0.5");
        }
        self.inner.preview_resource(
            context,
            stored.map(|stored| self.convert_existing_state(context, stored)).transpose()?.as_ref(),
            inputs,
        )
    }

    fn create_resource(&self, context: &RequestContext, inputs: &Map) -> Result<ResourceOutputs> {
        self.inner.create_resource(context, inputs)
    }

    fn read_resource(&self, context: &RequestContext, stored: &StoredState) -> Result<Option<ReadResult>> {
        let Some(converted) = self.convert_state(context, stored)? else { return Ok(None) };
        let mut reading = match is_legacy_state(stored) {
            true => Some(ReadResult {
                object: ResourceOutputs { id: converted.id, outputs: converted.outputs },
                inputs: converted.inputs,
            }),
            false => self.inner.read_resource(context, &converted)?,
        };
        // Other stacks may reference the id, so it is not changed.
        if let Some(reading) = reading.as_mut().filter(|_| !stored.outputs.is_empty()) {
            reading.object.id.clone_from(&stored.id);
        }
        Ok(reading)
    }

    fn update_resource(&self, context: &RequestContext, stored: &StoredState, inputs: &Map) -> Result<ResourceOutputs> {
        self.inner.update_resource(context, &self.convert_existing_state(context, stored)?, inputs)
    }

    fn delete_resource(&self, context: &RequestContext, stored: &StoredState) -> Result<()> {
        self.convert_state(context, stored)?.map_or(Ok(()), |stored| self.inner.delete_resource(context, &stored))
    }
}
