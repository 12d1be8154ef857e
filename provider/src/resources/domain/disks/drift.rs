//! Rejects drift repairs that would detach a file that the guest has written to.

use anyhow::Result;
use property_schema::{PropertyObject, ValidationErrors};
use pulumi_provider::{Map, Path, Value};

use super::{DomainDisk, SOURCE_KEYS, find_by_target, sources};
use crate::framework::extra_xml;
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::Host;
use crate::resources::domain::{Domain, definition};
use crate::storage::access;
use crate::xml;
use crate::xml::Element;

/// How `disk` differs from the `stored` disks: the previous source of its target, or `true` for an additional disk.
fn classify_drift(stored: &[DomainDisk], disk: &DomainDisk) -> Option<Value> {
    let is_known = stored.iter().any(|known| known.has_same_source(disk) && known.has_compatible_format(disk));
    if is_known || !disk.is_writable() || disk.get_source().is_none() {
        return None;
    }
    let previous_source = find_by_target(stored, disk.target.as_deref()).and_then(DomainDisk::get_source);
    Some(previous_source.map_or(Value::Bool(true), Value::Text))
}

/// The targets of the writable disks that differ between `stored` and `observed`, each with its `classify_drift`
/// result.
pub fn describe_drift(stored: &Domain, observed: &Domain) -> Map {
    let describe =
        |disk: &DomainDisk| Some((disk.target.as_deref()?.to_owned(), classify_drift(stored.list_disks(), disk)?));
    observed.list_disks().iter().filter_map(describe).collect()
}

/// Rejects an update that would detach a drifted writable disk. `live` is `None` if the domain is stopped.
pub fn validate_update(
    host: &Host,
    update: &ResourceUpdate<Domain>,
    (persistent, live): (&Element, Option<&Element>),
    errors: &mut ValidationErrors,
) -> Result<()> {
    // A running guest has not written a source that only its persistent definition has.
    let may_have_been_written = |target: Option<&str>| {
        let find = |definition| find_disk(definition, target).map(get_source_and_format);
        live.is_none_or(|live| {
            live.find_all("devices/disk").into_iter().any(|disk| Some(get_source_and_format(disk)) == find(persistent))
        })
    };
    validate_extra_xml_disks(update, persistent, may_have_been_written, errors)?;
    if !update.diff.has_change_at(Domain::KEYS.disks) {
        return Ok(());
    }
    let mut view = definition::normalize_xml(&extra_xml::split_definition(persistent, update.current.layer.as_ref()).0);
    sources::annotate_volume_ids(host, &mut view, &update.current)?;
    for disk in view
        .find_all("devices/disk")
        .into_iter()
        .filter_map(xml::read_object::<DomainDisk>)
        .filter(DomainDisk::is_writable)
    {
        let target = disk.target.as_deref().unwrap_or_default();
        let drift = match update.drift.get(target) {
            Some(drift) => Some(drift.clone()),
            // The patch preserves drift that no refresh has reported, unless the program changes the same disk.
            None => classify_drift(update.current.list_disks(), &disk).filter(|_| has_source_change(update, target)),
        };
        if let Some(drift) = drift.filter(|_| may_have_been_written(Some(target)))
            && !is_declared(host, &update.desired, &disk)?
        {
            let index = drift.as_text().and_then(|source| find_declared_disk_index(update, &disk, source));
            let path =
                index.map_or(Path::from(Domain::KEYS.disks), |index| Path::from(Domain::KEYS.disks).with_index(index));
            errors.add_error(path.clone(), format_drift_error(host, update, &disk, index.map(|_| &path)));
        }
    }
    Ok(())
}

fn find_disk<'a>(definition: &'a Element, target: Option<&str>) -> Option<&'a Element> {
    definition.find_disk(target?)
}

fn get_source_and_format(disk: &Element) -> (Option<String>, Option<&str>) {
    (
        sources::get_disk_location(disk).or(disk.get_value("source/@volume").map(str::to_owned)),
        disk.get_value("driver/@type"),
    )
}

fn find_disk_input<'a>(inputs: &'a Map, target: &str) -> Option<(usize, &'a Value)> {
    let mut items = inputs.get(Domain::KEYS.disks)?.as_items().iter().enumerate();
    items.find(|(_, item)| item.get_field(DomainDisk::KEYS.target).and_then(Value::as_text) == Some(target))
}

/// The index of the declared disk that has `source` or the serial of `disk`, or an unknown `volumeId` at its target.
fn find_declared_disk_index(update: &ResourceUpdate<Domain>, disk: &DomainDisk, source: &str) -> Option<usize> {
    let (declared, target) = (update.desired.list_disks(), disk.target.as_deref().unwrap_or_default());
    let is_unresolved =
        |(_, item): &(usize, &Value)| item.get_field(DomainDisk::KEYS.volume_id) == Some(&Value::Unknown);
    let by_source = declared.iter().position(|candidate| candidate.get_source().as_deref() == Some(source));
    let by_serial = declared.iter().position(|candidate| candidate.serial.is_some() && candidate.serial == disk.serial);
    by_source.or(by_serial).or(find_disk_input(&update.diff.to, target).filter(is_unresolved).map(|(index, _)| index))
}

/// Whether the diff removes the disk at `target`, or changes its source, `format` or `readOnly`.
pub fn has_source_change(update: &ResourceUpdate<Domain>, target: &str) -> bool {
    let Some((_, old)) = find_disk_input(&update.diff.from, target) else { return false };
    let differs = |new: &Value| {
        SOURCE_KEYS
            .iter()
            .chain(&[DomainDisk::KEYS.format, DomainDisk::KEYS.read_only])
            .any(|field| old.get_field(field) != new.get_field(field))
    };
    find_disk_input(&update.diff.to, target).is_none_or(|(_, new)| differs(new))
}

fn is_declared(host: &Host, desired: &Domain, disk: &DomainDisk) -> Result<bool> {
    let location = disk.resolve_location(host)?;
    for declared in desired.list_disks().iter().filter(|declared| declared.has_compatible_format(disk)) {
        if declared.has_same_source(disk) || (location.is_some() && declared.resolve_location(host)? == location) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// `item` is the path of the declared disk that drifted to `disk`, or `None` if `disk` is an additional disk.
fn format_drift_error(host: &Host, update: &ResourceUpdate<Domain>, disk: &DomainDisk, item: Option<&Path>) -> String {
    let (values, target) = (disk.to_map(), disk.target.as_deref().unwrap_or_default());
    let source = disk.get_source().unwrap_or_default();
    let field = SOURCE_KEYS.into_iter().find(|field| values.contains_key(*field)).unwrap_or(DomainDisk::KEYS.file);
    let format = disk.format.map_or("raw".to_owned(), |format| format.to_string());
    let Some(item) = item else {
        let declaration = serde_json::json!({ "target": target, field: values.get(field).map(serde_json::Value::from), "format": format });
        let detach = host.format_virsh_command(&["detach-disk", &update.id, target, "--persistent"]);
        return format!(
            "`{source}` became the guest's disk `{target}` outside Pulumi, and this run would detach it. To keep it, add \
             `{declaration}` to `disks`. Otherwise run `{detach}` and `pulumi refresh`"
        );
    };
    let value = values
        .get(DomainDisk::KEYS.network)
        .map_or(source.clone(), |network| serde_json::Value::from(network).to_string());
    format!(
        "the guest's disk `{target}` was changed outside Pulumi to the {format} file `{source}`, and this run would \
         detach that file with the data that the guest has written to it. To accept the change, set `{}` to `{value}` \
         as the disk's only source, with `format` `{format}`. After one `pulumi up --refresh`, the disk can be edited \
         or removed again",
        item.with_field(field)
    )
}

/// Rejects reverting a drifted disk of `extraXml`. Every redefinition reapplies the fragment, even without a refresh.
fn validate_extra_xml_disks(
    update: &ResourceUpdate<Domain>,
    persistent: &Element,
    may_have_been_written: impl Fn(Option<&str>) -> bool,
    errors: &mut ValidationErrors,
) -> Result<()> {
    let (Some(fragment), Some(layer)) = (&update.desired.extra_xml, &update.current.layer) else { return Ok(()) };
    let applied = Element::parse(&layer.to_string())?;
    for declared in fragment.0.find_all("devices/disk") {
        let target = declared.get_value("target/@dev");
        let Some(present) = find_disk(persistent, target).filter(|disk| access::is_writable(disk)) else { continue };
        let [(source, format), (present_source, present_format)] = [declared, present].map(get_source_and_format);
        let is_unedited = find_disk(&applied, target).map(get_source_and_format) == Some((source.clone(), format));
        let has_drifted = source != present_source || format.is_some_and(|format| Some(format) != present_format);
        if source.is_some() && is_unedited && has_drifted && may_have_been_written(target) {
            let reason = format!(
                "the guest's disk `{}` was changed outside Pulumi, and this run would detach the data that the guest \
                 has written since. To accept the change, give that disk the source `{}` and the driver type `{}`",
                target.unwrap_or_default(),
                present_source.unwrap_or_default(),
                present_format.unwrap_or("raw"),
            );
            errors.add_error(Domain::KEYS.extra_xml, reason);
        }
    }
    Ok(())
}
