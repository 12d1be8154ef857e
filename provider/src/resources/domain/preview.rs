//! Runs, during a preview, the host checks of a create or an update whose inputs are known.

use anyhow::Result;
use property_schema::{ChangeImpact, PartialInputs};
use pulumi_provider::{Path, Value};

use super::disks::writers::Phase;
use super::disks::{DomainDisk, writers};
use super::{Domain, disks, host_support, interfaces, migration, platform, start_checks};
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::{DomainHandle, Host, ObjectHandle};
use crate::xml::Element;

/// The inputs that can reference a file, volume or network that a start requires.
const START_INPUTS: [&str; 9] = [
    Domain::KEYS.disks,
    Domain::KEYS.network_interfaces,
    Domain::KEYS.kernel,
    Domain::KEYS.initrd,
    Domain::KEYS.filesystems,
    Domain::KEYS.cloud_init_disk_id,
    Domain::KEYS.ignition_id,
    Domain::KEYS.combustion_id,
    Domain::KEYS.extra_xml,
];

pub fn preview_create(host: &Host, domain: &PartialInputs<Domain>) -> Result<()> {
    host_support::preview_create(host, domain)?;
    platform::preview_create(host, domain)?;
    interfaces::preview_create(host, domain)?;
    migration::warn_about_replacement(host, domain.name.as_deref().unwrap_or_default())?;
    let is_known = |index| {
        [DomainDisk::KEYS.device, DomainDisk::KEYS.read_only, DomainDisk::KEYS.format]
            .iter()
            .all(|key| !domain.is_unresolved(Path::from(Domain::KEYS.disks).with_index(index).with_field(key)))
    };
    let known = domain.list_disks().iter().enumerate().filter(|(index, _)| is_known(*index)).map(|(_, disk)| disk);
    validate_disks(host, &Element::default(), known.collect(), domain.extra_xml.as_ref().map(|fragment| &fragment.0))
}

pub fn preview_update(host: &Host, update: &ResourceUpdate<Domain>) -> Result<()> {
    interfaces::preview_update(host, update)?;
    host_support::preview_update(host, update)?;
    // `validate_update` has checked the disks and the files of a move.
    if update.diff.has_impact(ChangeImpact::Migrate) {
        return Ok(());
    }
    let will_restart = update.desired.restart_policy.should_restart_now(update);
    let changes_disks =
        update.diff.has_change_at(Domain::KEYS.disks) || update.diff.has_change_at(Domain::KEYS.extra_xml);
    let domain =
        if will_restart || changes_disks { DomainHandle::find_by_uuid_or_name(host, &update.id)? } else { None };
    let Some(persistent) = domain.as_ref().map(ObjectHandle::get_persistent_xml).transpose()?.flatten() else {
        return Ok(());
    };
    if changes_disks {
        let is_known = |index| {
            Path::from(Domain::KEYS.disks).with_index(index).get_value(&update.diff.to).is_some_and(Value::is_known)
        };
        let is_new = |disk: &DomainDisk| !update.current.list_disks().iter().any(|old| old.has_same_source(disk));
        let new_disks =
            update.desired.list_disks().iter().enumerate().filter(|(index, disk)| is_known(*index) && is_new(disk));
        let fragment = update.desired.extra_xml.as_ref().filter(|_| update.diff.has_change_at(Domain::KEYS.extra_xml));
        validate_disks(
            host,
            &persistent,
            new_disks.map(|(_, disk)| disk).collect(),
            fragment.map(|fragment| &fragment.0),
        )?;
        warn_about_renamed_volumes(host, update);
    }
    // Only a warning, since another resource in this run may create the missing object.
    if will_restart
        && !START_INPUTS.iter().any(|input| update.diff.has_change_at(*input))
        && let Err(error) = start_checks::validate_start(host, &persistent, None, Phase::Preview)
    {
        host.context
            .log_warning(&format!("the restart will be refused unless this changes first: {}", error.root_cause()));
    }
    Ok(())
}

fn validate_disks(
    host: &Host,
    previous: &Element,
    declared: Vec<&DomainDisk>,
    fragment: Option<&Element>,
) -> Result<()> {
    let mut new_disks: Vec<_> =
        fragment.iter().flat_map(|fragment| fragment.find_all("devices/disk")).cloned().collect();
    new_disks.retain(|disk| disk.has_path("source"));
    // The host may not exist yet either.
    if (declared.iter().all(|disk| !disk.has_source()) && new_disks.is_empty()) || host.ensure_connected().is_err() {
        return Ok(());
    }
    for disk in declared {
        new_disks.extend(disks::resolve_disk_for_preview(host, disk)?);
    }
    let mut definition = Element::new("domain");
    for disk in new_disks {
        let target = disk.get_value("target/@dev").unwrap_or_default().to_owned();
        definition.get_or_insert("devices").append_child(disk.with_value("target/@dev", target));
    }
    writers::validate_new_disks(host, previous, &definition, Phase::Preview).map(drop)
}

/// A Volume renamed without an alias is a new resource, so the old volume id is not declared in this run.
fn warn_about_renamed_volumes(host: &Host, update: &ResourceUpdate<Domain>) {
    for item in (0..update.desired.list_disks().len()).map(|index| Path::from(Domain::KEYS.disks).with_index(index)) {
        let target = item.with_field(DomainDisk::KEYS.target).get_value(&update.diff.to).and_then(Value::as_text);
        let old_id =
            disks::find_by_target(update.current.list_disks(), target).and_then(DomainDisk::get_written_volume_id);
        if let Some(id) = old_id.filter(|id| !host.is_volume_declared(id))
            && item.with_field(DomainDisk::KEYS.volume_id).get_value(&update.diff.to) == Some(&Value::Unknown)
        {
            host.context.log_warning(&format!(
                "`{item}` gets a new volume in place of `{id}`. If that Volume was only renamed, give it the option \
                 `aliases` with its old name, or the guest gets an empty disk"
            ));
        }
    }
}
