//! What this run plans for domains and their snapshots. `--target` hides resources from it.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;

use crate::libvirt::Host;

#[derive(Default)]
struct PlannedChanges {
    changed_domain_ids: HashSet<String>,
    /// The URN of the snapshot that each domain is reverted to, by the domain's id.
    reverts: HashMap<String, String>,
    replaced_urns: HashSet<String>,
    /// The URN of each snapshot that the program declares, by its id.
    declared_snapshots: HashMap<String, String>,
}

fn with_planned_changes<T>(host: &Host, access: impl FnOnce(&mut PlannedChanges) -> T) -> T {
    access(&mut host.get_run_cache::<Mutex<PlannedChanges>>().lock())
}

pub fn add_changed_domain(host: &Host, id: &str) {
    with_planned_changes(host, |planned| planned.changed_domain_ids.insert(id.to_owned()));
}

/// A preview does not apply the change, so the checks of the domain's snapshots are then uncertain.
pub fn is_domain_changing(host: &Host, id: &str) -> bool {
    with_planned_changes(host, |planned| planned.changed_domain_ids.contains(id))
}

/// Records that this request's snapshot reverts the domain `id`. Returns the URN of another one that does.
pub fn add_revert(host: &Host, id: &str) -> Option<String> {
    let urn = host.context.urn();
    let first_urn =
        with_planned_changes(host, |planned| planned.reverts.entry(id.to_owned()).or_insert(urn.to_owned()).clone());
    (first_urn != urn).then_some(first_urn)
}

/// Records that this request's snapshot is replaced. False if that is known already.
pub fn add_replacement(host: &Host) -> bool {
    with_planned_changes(host, |planned| planned.replaced_urns.insert(host.context.urn().to_owned()))
}

pub fn add_declared_snapshot(host: &Host, id: &str) {
    let urn = host.context.urn();
    if host.is_resource_declared(urn) {
        with_planned_changes(host, |planned| planned.declared_snapshots.insert(id.to_owned(), urn.to_owned()));
    }
}

/// The URN of a declared resource, other than this request's, that keeps the snapshot `id`.
pub fn find_other_manager(host: &Host, id: &str) -> Option<String> {
    // A resource that this run has replaced under an alias had this snapshot under its new URN.
    with_planned_changes(host, |planned| planned.declared_snapshots.get(id).cloned())
        .filter(|urn| urn != host.context.urn() && !host.is_resource_created(urn))
}
