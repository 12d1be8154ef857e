//! Validates firmware, TPM and filesystem support on the host during a preview, as building a definition does.

use anyhow::{Result, anyhow};
use property_schema::{PartialInputs, PropertyObject};
use pulumi_provider::{Map, Value};

use super::{Domain, definition, filesystems, firmware, machine};
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::{DomainHandle, Host, ObjectHandle};
use crate::xml;
use crate::xml::Element;

/// The inputs that require host support.
const CHECKED_INPUTS: [&str; 7] = [
    Domain::KEYS.firmware,
    Domain::KEYS.secure_boot,
    Domain::KEYS.nvram,
    Domain::KEYS.tpm,
    Domain::KEYS.filesystems,
    Domain::KEYS.guest_os,
    Domain::KEYS.arch,
];
/// The other inputs that the result depends on.
const CONTEXT_INPUTS: [&str; 4] =
    [Domain::KEYS.machine, Domain::KEYS.r#type, Domain::KEYS.kernel, Domain::KEYS.extra_xml];

fn list_relevant_inputs() -> impl Iterator<Item = &'static str> {
    CHECKED_INPUTS.into_iter().chain(CONTEXT_INPUTS)
}

fn select_relevant_inputs(inputs: &Map) -> Map {
    let mut selected = inputs.clone();
    selected.retain(|name, _| list_relevant_inputs().any(|input| input == name));
    selected
}

pub fn preview_create(host: &Host, domain: &PartialInputs<Domain>) -> Result<()> {
    let mut inputs = domain.to_map();
    inputs.retain(|name, value| name != Domain::KEYS.guest_os || value.as_text() != Some("linux"));
    let needs_check = CHECKED_INPUTS.iter().any(|input| inputs.contains_key(*input));
    // The host may not exist yet.
    if !needs_check
        || list_relevant_inputs().any(|input| domain.has_unresolved_value(input))
        || host.ensure_connected().is_err()
    {
        return Ok(());
    }
    let base = definition::normalize_xml(&machine::build_base_definition(host, domain)?);
    validate_view(host, &base, xml::render_object(&**domain, base.clone()), domain)
}

pub fn preview_update(host: &Host, update: &ResourceUpdate<Domain>) -> Result<()> {
    let [from, to] = [&update.diff.from, &update.diff.to].map(select_relevant_inputs);
    if !CHECKED_INPUTS.iter().any(|input| update.diff.has_change_at(*input)) || !to.values().all(Value::is_known) {
        return Ok(());
    }
    let domain = DomainHandle::find_by_uuid_or_name(host, &update.id)?;
    let Some(persistent) = domain.as_ref().map(ObjectHandle::get_persistent_xml).transpose()?.flatten() else {
        return Ok(());
    };
    let previous = definition::normalize_xml(&persistent);
    let mut view = previous.clone();
    xml::patch_element(Domain::SCHEMA, &from, &to, &mut view);
    validate_view(host, &previous, view, &update.desired)
}

fn validate_view(host: &Host, previous: &Element, mut view: Element, desired: &Domain) -> Result<()> {
    firmware::configure_firmware(host, previous, &mut view, desired)
        .and_then(|_| filesystems::validate_host_support(host, previous, &view, desired))
        .map_err(|error| {
            anyhow!("{error:#}\nIf another resource of this run installs that, apply it first with `--target`")
        })
}
