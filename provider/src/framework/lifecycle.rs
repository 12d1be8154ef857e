//! The steps that domains, networks and pools share.

use anyhow::{Context, Error, Result, anyhow};
use property_schema::PropertyObject;

use super::driver::Operation;
use super::executor::UpdatePlan;
use super::extra_xml::Definition;
use crate::libvirt::{Host, LookupResult, OBJECT_NOT_FOUND, ObjectHandle};
use crate::xml;
use crate::xml::Element;

// Keys of the inputs that domains, networks and pools share.
pub const RUNNING_KEY: &str = "running";
pub const AUTOSTART_KEY: &str = "autostart";

/// An object with its persistent definition.
pub struct DefinedObject<H> {
    pub handle: H,
    pub persistent_xml: Element,
}

impl<H: ObjectHandle> DefinedObject<H> {
    pub fn find_by_id(host: &Host, id: &str) -> Result<Option<Self>> {
        let Some(handle) = H::find_by_uuid_or_name(host, id)? else { return Ok(None) };
        Ok(handle.get_persistent_xml()?.map(|persistent_xml| Self { handle, persistent_xml }))
    }

    pub fn from_handle(handle: H) -> Result<Self> {
        Ok(Self { persistent_xml: handle.get_persistent_xml()?.context(OBJECT_NOT_FOUND)?, handle })
    }

    pub fn get_by_id(host: &Host, id: &str) -> Result<Self> {
        Self::find_by_id(host, id)?.context(OBJECT_NOT_FOUND)
    }

    /// Like `find_by_id`, and also returns `running` and `autostart`, without additional round trips.
    pub fn find_with_power_settings(host: &Host, id: &str) -> Result<LookupResult<(Self, PowerSettings)>> {
        let Some(handle) = H::find_by_uuid_or_name(host, id)? else { return Ok(LookupResult::NotFound) };
        let read_power = || match handle.get_cached_running_state() {
            Some(running) => Ok((running, handle.get_autostart()?)),
            None => host.join_if_high_latency(|| handle.is_running(), || handle.get_autostart()),
        };
        let (persistent_xml, power) = host.join_if_high_latency(|| handle.get_persistent_xml(), || Ok(read_power()))?;
        let Some(persistent_xml) = persistent_xml else { return Ok(LookupResult::NotFound) };
        let (running, autostart) = power?;
        Ok(LookupResult::Found((Self { handle, persistent_xml }, PowerSettings { running, autostart })))
    }

    /// Returns the object's id and its properties, which are read from `definition` and `power`.
    pub fn read_properties<R: PropertyObject>(
        &self,
        definition: &Element,
        power: PowerSettings,
    ) -> Result<(String, R)> {
        let mut values = xml::read_map(R::SCHEMA, definition);
        values.insert(RUNNING_KEY.to_owned(), power.running.into());
        values.insert(AUTOSTART_KEY.to_owned(), power.autostart.into());
        Ok((self.handle.get_uuid()?.to_string(), R::from_map(&values).context("its definition is incomplete")?))
    }
}

pub struct PowerSettings {
    running: bool,
    autostart: bool,
}

/// Defines an object and calls `finish` with its handle and whether to start it. If a step fails, the object is
/// removed.
pub fn create_object<H: ObjectHandle>(
    operation: &Operation,
    definition: impl Into<Definition>,
    power: [Option<bool>; 2],
    finish: impl FnOnce(&H, bool) -> Result<()>,
) -> Result<H> {
    let (host, uuid) = (operation.host, operation.generate_uuid());
    let mut definition = definition.into();
    // libxml2 can fail a valid definition whose UUID is far from its name.
    definition.xml.insert_child_after("name", Element::new("uuid").with_value(".", uuid));
    let [running, autostart] = power.map(Option::unwrap_or_default);
    host.context.check_cancellation()?;
    // Connects first, so that an unreachable host leaves no partial state.
    host.ensure_connected()?;
    if operation.is_move()
        && let Some(leftover) = H::find_by_uuid(host, uuid)?
    {
        leftover.force_stop_object().and_then(|()| leftover.undefine_object(host))?;
    }
    operation.record_partial_state(uuid);
    if running {
        operation.set_start_pending();
    }
    if autostart {
        operation.set_autostart_pending();
    }
    let name = definition.xml.get_value("name").unwrap_or_default();
    let handle = definition.define_object::<H>(operation).map_err(|error| match host.was_connection_lost() {
        true => error,
        false => find_name_conflict::<H>(host, name, power).unwrap_or(error),
    })?;
    let configured = if autostart { handle.set_autostart(true) } else { Ok(()) };
    configured.and_then(|()| finish(&handle, running)).inspect_err(|_| {
        // If the removal fails, the following read finds the object and stores it as partial state.
        let _ = handle.force_stop_object().and_then(|()| handle.undefine_object(host));
    })?;
    Ok(handle)
}

/// Returns the error for a create if `name` is already in use. `power` has the desired `running` and `autostart`.
pub fn find_name_conflict<H: ObjectHandle>(host: &Host, name: &str, power: [Option<bool>; 2]) -> Option<Error> {
    let existing = H::find_by_name(host, name).ok()??;
    let actual_settings = [(RUNNING_KEY, existing.is_running().ok()?), (AUTOSTART_KEY, existing.get_autostart().ok()?)];
    let disabled_inputs = actual_settings
        .into_iter()
        .zip(power)
        .filter(|((_, is_enabled), desired)| *desired == Some(true) && !is_enabled);
    Some(create_name_conflict_error(
        host,
        H::KIND,
        name,
        &existing.get_uuid().ok()?.to_string(),
        disabled_inputs.map(|((input, _), _)| input).collect(),
    ))
}

/// `disabled_inputs` default to true but are false in the existing object, and an import would keep them false.
pub fn create_name_conflict_error(host: &Host, kind: &str, name: &str, id: &str, disabled_inputs: Vec<&str>) -> Error {
    let advice: String = disabled_inputs.iter().map(|input| format!(" and set `{input}: true`")).collect();
    anyhow!(
        "a {kind} named `{name}` already exists, and was not modified. Choose another `name`, or adopt it with \
         `{}`{advice}. If this is a replacement, leave `name` out or set the `deleteBeforeReplace` option",
        format_import_command(host, id),
    )
}

pub fn format_import_command(host: &Host, id: &str) -> String {
    let id = if host.is_default { id.to_owned() } else { format!("{}#{id}", host.uri) };
    shell_words::join(["pulumi", "import", host.context.get_type_token(), host.context.get_resource_name(), &id])
}

/// Add this step after every revertible one, since a rollback does not revert it.
pub fn add_autostart_step<'a, S: 'a, H: ObjectHandle>(
    plan: &mut UpdatePlan<'a, S>,
    new_autostart: Option<bool>,
    get_handle: impl FnOnce(&S) -> &H + 'a,
) {
    if let Some(autostart) = new_autostart {
        plan.add_step("set_autostart", move |state| get_handle(state).set_autostart(autostart));
    }
}
