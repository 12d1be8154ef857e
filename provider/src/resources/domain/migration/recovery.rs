//! Finds a domain's authoritative copy after an interrupted migration, and removes the other.

use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};

use super::departure::Departure;
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::migration::location::{DomainCopy, IncomingMarker, RunState};
use crate::libvirt::{DomainHandle, Host, NvramAction, OBJECT_NOT_FOUND, ObjectHandle, RetryPolicy, retry_operation};
use crate::resources::domain::Domain;
use crate::storage::moves::sharing::is_shared_file;
use crate::storage::usage;
use crate::types::HostUri;
use crate::xml::Element;

pub struct Copies<'a> {
    /// The other host, if there is one and it responds.
    pub origin: Option<Host<'a>>,
    pub domain: DomainCopy,
    pub is_on_destination: bool,
    pub stale_copy: Option<DomainCopy>,
}

pub fn find_copies<'a>(destination: &Host<'a>, update: &ResourceUpdate<Domain>) -> Result<Copies<'a>> {
    let arrived = DomainCopy::find_on_host(destination, &update.id)?;
    let mut origin = update.host_change.as_ref().map(|change| destination.get_other_host(change.origin.clone()));
    match origin.as_ref().map(Host::get_identity) {
        Some(Ok(identity)) if identity == destination.get_identity()? => origin = None,
        Some(Err(error)) => {
            let may_run = |copy: &DomainCopy| {
                copy.marker.as_ref().is_none_or(|marker| marker.is_committed || copy.state == RunState::Running)
            };
            match &arrived {
                Some(copy) if may_run(copy) => origin = None,
                Some(_) => bail!(
                    "{error}\nOnly that host can tell whether the migration has finished. If it has failed for good, run the \
                     guest on {} with `virsh resume` or `virsh start`, and run again",
                    destination.uri
                ),
                None => return Err(error),
            }
        }
        _ => {}
    }
    let remaining = origin.as_ref().map(|origin| DomainCopy::find_on_host(origin, &update.id)).transpose()?.flatten();
    let (domain, is_on_destination, stale_copy) = match (arrived, remaining) {
        (None, None) => bail!(OBJECT_NOT_FOUND),
        (Some(arrived), None) => (arrived, true, None),
        (None, Some(remaining)) => (remaining, false, None),
        (Some(arrived), Some(remaining)) if arrived.supersedes_copy(&remaining) => (arrived, true, Some(remaining)),
        (Some(arrived), Some(remaining)) if remaining.supersedes_copy(&arrived) => (remaining, false, Some(arrived)),
        (Some(arrived), Some(remaining)) => bail!(
            "both {} ({}) and {} ({}) have this domain, and either may have the newer data. Remove the outdated one with `virsh \
             destroy` and `virsh undefine --keep-nvram`, and run again",
            origin.map(|origin| origin.uri.to_string()).unwrap_or_default(),
            remaining.describe_state(),
            destination.uri,
            arrived.describe_state()
        ),
    };
    Ok(Copies { origin, domain, is_on_destination, stale_copy })
}

/// Leaves `domain`, on `host`, as the only copy, in the run state that it had before the migration.
pub fn restore_single_copy(
    (host, domain): (&Host, &DomainCopy),
    stale_copy: Option<(&Host, &DomainCopy)>,
) -> Result<()> {
    if domain.is_active() && domain.marker.is_none() {
        end_leftover_job(host, &domain.handle)?;
    }
    if let Some(marker) = domain.marker.as_ref().filter(|marker| !marker.is_committed) {
        let committed = IncomingMarker { is_committed: true, ..marker.clone() };
        domain.handle.set_incoming_marker(Some(&committed), domain.is_active())?;
    }
    if let Some((other_host, copy)) = stale_copy {
        remove_stale_copy(other_host, &copy.handle, host)?;
    }
    let should_resume = match domain.handle.get_run_state()? {
        RunState::PausedByMigration => true,
        RunState::Paused => domain.marker.as_ref().is_some_and(|marker| marker.should_resume),
        _ => false,
    };
    if should_resume { domain.handle.resume_domain() } else { Ok(()) }
}

#[derive(Debug, thiserror::Error)]
#[error("the domain has a job that does not end; see `virsh domjobinfo`")]
struct JobActiveError;

/// Waits for the migration of a killed run to fail, which it does once libvirt has removed the destination's QEMU.
fn end_leftover_job(host: &Host, domain: &DomainHandle) -> Result<()> {
    const POLICY: RetryPolicy =
        RetryPolicy::from_delay(Duration::from_millis(100)).with_timeout(Duration::from_secs(60));
    retry_operation(host.context, POLICY, Error::is::<JobActiveError>, || {
        ensure!(domain.get_migration_progress()?.is_none(), JobActiveError);
        Ok(())
    })
}

fn remove_stale_copy(host: &Host, copy: &DomainHandle, other_host: &Host) -> Result<()> {
    copy.force_stop_object()?;
    // A migration that was in progress leaves no definition.
    if let Some(definition) = copy.get_persistent_xml()? {
        undefine_moved_domain(host, copy, &definition, other_host)?;
    }
    usage::invalidate_domain(host, copy.get_uuid()?)
}

/// Keeps the NVRAM, and the TPM state if `other_host` shares it.
pub fn undefine_moved_domain(
    host: &Host,
    domain: &DomainHandle,
    definition: &Element,
    other_host: &Host,
) -> Result<()> {
    let path = format!("/var/lib/libvirt/swtpm/{}/tpm2/tpm2-00.permall", domain.get_uuid()?);
    match definition.has_path("devices/tpm") && is_shared_file((host, &path), (other_host, &path))? {
        true => domain.undefine_keeping_state(host),
        false => domain.undefine_with_nvram(host, NvramAction::Keep),
    }
}

/// The other host that has the domain `id`, if an interrupted run was migrating it from `host`.
pub fn find_destination<'a>(host: &Host<'a>, id: &str) -> Result<Option<(Host<'a>, DomainCopy)>> {
    let Some(departure) = Departure::read_record(host, id)? else { return Ok(None) };
    let destination = host.get_other_host(HostUri(departure.destination));
    let copy = DomainCopy::find_on_host(&destination, id).context("the domain may have migrated")?;
    Ok(copy.map(|copy| (destination, copy)))
}

/// Deletes them once the engine has stored the new host.
///
/// Errors are ignored: a remaining record only makes a read look for the domain on another host.
pub fn delete_departure_records(host: &Host, update: &ResourceUpdate<Domain>) {
    for uri in update.host_change.iter().flat_map(|change| [&change.origin, &change.destination]) {
        if let Ok(Some(record)) = Departure::find_secret(&host.get_other_host(uri.clone()), &update.id) {
            host.context.defer_cleanup(move || drop(record.undefine_secret()));
        }
    }
}
