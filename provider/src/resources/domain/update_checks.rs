//! Classifies a domain's changes by its state on the host, and rejects those that cannot be applied.

use anyhow::Result;
use property_schema::{Change, ChangeImpact, PropertyType, ValidationErrors};
use pulumi_provider::{Path, Value};

use super::interfaces::DomainNetworkInterface;
use super::pending_changes::PendingChanges;
use super::{Domain, disks, firmware, interfaces, live, migration, platform, snapshots, start_checks};
use crate::framework::resource::ResourceUpdate;
use crate::framework::restart::RestartPolicy;
use crate::libvirt::{DomainHandle, Host, ObjectHandle};
use crate::types::{Mac, Name};

pub fn classify_changes(update: &mut ResourceUpdate<Domain>) {
    update.desired.restart_policy.classify_changes(update, update.current.restart_pending);
    // An unset input can be derived from a changed one, so its output becomes unknown.
    disks::mark_targets_unknown(update);
    update.mark_dependent_outputs_unknown(&[
        (Domain::KEYS.vcpu, Domain::KEYS.max_vcpu),
        (Domain::KEYS.memory, Domain::KEYS.max_memory),
        (Domain::KEYS.max_vcpu, Domain::KEYS.vcpu),
        (Domain::KEYS.max_memory, Domain::KEYS.memory),
        (Domain::KEYS.cpu, Domain::KEYS.max_vcpu),
        (Domain::KEYS.cpu, Domain::KEYS.vcpu),
        (Domain::KEYS.secure_boot, Domain::KEYS.firmware),
        (Domain::KEYS.firmware, Domain::KEYS.secure_boot),
        (Domain::KEYS.filesystems, Domain::KEYS.memory_backing),
    ]);
}

/// Marks the per-boot outputs as unknown if the update may change them.
fn mark_boot_outputs_unknown(update: &mut ResourceUpdate<Domain>) {
    let will_boot =
        update.desired.restart_policy.should_restart_now(update) || update.diff.has_change_at(Domain::KEYS.running);
    if will_boot {
        update.mark_output_unknown(Domain::KEYS.graphics_port);
    }
    if update.diff.has_impact(ChangeImpact::Restart) {
        update.mark_output_unknown(Domain::KEYS.restart_pending);
    }
    if will_boot || update.diff.has_change_at(Domain::KEYS.network_interfaces) || update.is_incomplete {
        mark_address_outputs_unknown(update);
    }
    if !will_boot {
        keep_known_addresses(update);
    }
}

/// Expects each interface that stays on its network, or migrates with it, to keep the addresses in the state. A host
/// learns those of a migrated guest only at its next DHCP request.
pub fn keep_known_addresses(update: &mut ResourceUpdate<Domain>) {
    let Some(Value::List(interfaces)) = update.diff.expected.get_mut(Domain::KEYS.network_interfaces) else { return };
    for (index, interface) in interfaces.iter_mut().enumerate() {
        let item = Path::from(Domain::KEYS.network_interfaces).with_index(index);
        let changes_network = update.diff.changes.iter().any(|change| {
            change.path.is_within(&item)
                && live::impact::is_source_change(change)
                && change.impact != ChangeImpact::Migrate
        });
        let mac = interface.get_field(DomainNetworkInterface::KEYS.mac).and_then(Mac::from_value);
        let current = update.current.list_interfaces().iter().find(|current| mac.is_some() && current.mac == mac);
        if let (Value::Object(fields), Some(current), false) = (interface, current, changes_network)
            && !current.ip_addresses.is_empty()
        {
            fields.insert(DomainNetworkInterface::KEYS.ip_addresses.to_owned(), current.ip_addresses.to_value());
        }
    }
}

pub fn mark_address_outputs_unknown(update: &mut ResourceUpdate<Domain>) {
    update.mark_output_unknown(Domain::KEYS.ip_address);
    if let Some(Value::List(interfaces)) = update.diff.expected.get_mut(Domain::KEYS.network_interfaces) {
        for interface in interfaces {
            if let Value::Object(interface) = interface {
                interface.insert(DomainNetworkInterface::KEYS.ip_addresses.to_owned(), Value::Unknown);
            }
        }
    }
}

pub fn validate_update(host: &Host, update: &mut ResourceUpdate<Domain>, errors: &mut ValidationErrors) -> Result<()> {
    let Some(domain) = DomainHandle::find_by_uuid_or_name(host, &update.id)? else { return Ok(()) };
    if update.diff.has_impact(ChangeImpact::Replace) {
        firmware::validate_replacement(host, update, &domain.get_persistent_xml()?.unwrap_or_default(), errors);
        return Ok(());
    }
    migration::validate_update(host, update, errors)?;
    // The other changes are applied after the move, as if it had already happened.
    let moved: Vec<_> = update.diff.changes.extract_if(.., |change| change.impact == ChangeImpact::Migrate).collect();
    let result = if errors.0.is_empty() { validate_in_place_changes(host, &domain, update, errors) } else { Ok(()) };
    update.diff.changes.splice(..0, moved);
    result
}

fn validate_in_place_changes(
    host: &Host,
    domain: &DomainHandle,
    update: &mut ResourceUpdate<Domain>,
    errors: &mut ValidationErrors,
) -> Result<()> {
    if let Some(name) = update.get_changed_input::<Name>(Domain::KEYS.name)
        && DomainHandle::find_by_name(host, &name)?
            .map(|other| other.get_uuid())
            .transpose()?
            .is_some_and(|id| id.to_string() != update.id)
    {
        errors.add_error(Domain::KEYS.name, "belongs to another domain; choose another");
    }
    firmware::validate_update(host, update, errors);
    platform::validate_update(host, update, errors)?;
    interfaces::validate_update(host, update, domain, errors)?;
    let is_running = domain.was_running_at_lookup();
    let (live, persistent) = host.join_if_high_latency(
        || if is_running { domain.get_live_xml() } else { Ok(None) },
        || domain.get_persistent_xml(),
    )?;
    let Some(persistent) = persistent else { return Ok(()) };
    disks::drift::validate_update(host, update, (&persistent, live.as_ref()), errors)?;
    snapshots::domain_hooks::validate_disk_changes(host, update, &persistent, errors)?;
    if let Some(live) = &live {
        live::impact::classify_changes(host, update, live, &persistent)?;
    } else if update.get_changed_input(Domain::KEYS.running) == Some(true) && domain.is_shut_off_by_migration()? {
        errors.add_error(Domain::KEYS.running, start_checks::MIGRATED_ERROR);
    }
    let affects_definition = |change: &&Change| {
        change.impact > ChangeImpact::Free
            && ![Domain::KEYS.running, Domain::KEYS.autostart].contains(&change.path.get_root_key())
    };
    if let Some(change) = update.diff.changes.iter().find(affects_definition)
        && !is_running
        && domain.has_managed_save()?
    {
        let reason = "cannot change while the guest's memory is saved, since it would resume as it was. Start the \
            guest first, or discard the memory with `virsh managedsave-remove`";
        errors.add_error(change.path.clone(), reason);
    }
    let policy = update.desired.restart_policy;
    let pending = if is_running && update.current.restart_pending {
        PendingChanges::from_domain(domain)?
    } else {
        PendingChanges::default()
    };
    policy.validate_update(update, is_running, pending.needs_restart, errors);
    if pending.live.is_some() && !pending.needs_restart {
        update.diff.set_impact(Domain::KEYS.restart_pending, ChangeImpact::Live, "it resumes an interrupted update");
    }
    // Deferring would leave the guest with its old name, or writing to a disk that it no longer declares.
    let is_non_deferrable =
        |change: &&Change| change.path.get_root_key() == Domain::KEYS.name || disks::is_source_path(&change.path);
    for change in update
        .diff
        .iter_changes_with_impact(ChangeImpact::Restart)
        .filter(is_non_deferrable)
        .filter(|_| policy == RestartPolicy::Defer)
    {
        let reason = "needs a restart that cannot be deferred; set `restartPolicy` to `restart` for this run";
        errors.add_error(change.path.clone(), reason);
    }
    let will_shut_down =
        policy.should_restart_now(update) || update.get_changed_input(Domain::KEYS.running) == Some(false);
    if let Some(live) = live.as_ref().filter(|_| will_shut_down)
        && let Some(reason) = start_checks::find_live_only_disk(host, (&persistent, live), &update.desired, || {
            PendingChanges::from_domain(domain)
        })?
    {
        errors.add_error(Domain::KEYS.disks, reason);
    }
    mark_boot_outputs_unknown(update);
    Ok(())
}
