//! Decides which of two hosts has the authoritative copy of a domain.
//!
//! The copy on a migration's destination has a marker until the migration is finished. It runs only after the source's
//! definition is gone or the marker is committed, so until then it can be discarded without losing a write.

use std::time::Duration;

use anyhow::{Error, Result, ensure};
use virt::domain::{DomainStateReason, DomainStateReasonEnum};
use virt::sys;

use crate::libvirt::call::call_libvirt;
use crate::libvirt::{DomainHandle, Host, IgnoreNotFound, ObjectHandle, RetryPolicy, retry_operation};
use crate::xml::Element;

const MARKER_NAMESPACE: &str = "urn:pulumi-resource-libvirt:migration";
const MARKER_PREFIX: &str = "pulumi-migration";
const MARKER_XPATH: &str = "metadata/pulumi-migration:incoming";

/// What finishing a migration needs, and can no longer read from the source.
#[derive(Clone, Default, PartialEq, Debug)]
pub struct IncomingMarker {
    pub is_committed: bool,
    pub should_resume: bool,
    pub autostart: bool,
}

impl IncomingMarker {
    fn from_definition(definition: &Element) -> Option<Self> {
        let marker = definition.find_all(MARKER_XPATH).pop()?;
        let [is_committed, should_resume, autostart] =
            ["committed", "resume", "autostart"].map(|name| marker.get_attribute(name) == Some("true"));
        Some(Self { is_committed, should_resume, autostart })
    }

    fn write_attributes(&self, marker: &mut Element) {
        let flags =
            [("@committed", self.is_committed), ("@resume", self.should_resume), ("@autostart", self.autostart)];
        flags.into_iter().for_each(|(xpath, value)| marker.set_value(xpath, value));
    }

    pub fn add_to_definition(&self, definition: &mut Element) {
        definition.remove_path(MARKER_XPATH);
        let marker = definition.get_or_insert(MARKER_XPATH);
        marker.set_attribute(&format!("xmlns:{MARKER_PREFIX}"), MARKER_NAMESPACE);
        self.write_attributes(marker);
    }
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum RunState {
    Running,
    Paused,
    /// Its memory is being received, or has been sent.
    PausedByMigration,
    /// libvirt is ending its QEMU, as after a cancelled migration. A [`DomainCopy`] never has this state.
    Exiting,
    ShutOff,
    ShutOffByMigration,
}

#[derive(Debug, thiserror::Error)]
#[error("the domain's QEMU does not exit; see `virsh domstate`")]
struct QemuExitingError;

/// A domain as one host has it.
pub struct DomainCopy {
    pub handle: DomainHandle,
    pub state: RunState,
    pub marker: Option<IncomingMarker>,
}

impl DomainCopy {
    pub fn find_on_host(host: &Host, uuid: &str) -> Result<Option<Self>> {
        const POLICY: RetryPolicy =
            RetryPolicy::from_delay(Duration::from_millis(50)).with_timeout(Duration::from_secs(60));
        retry_operation(host.context, POLICY, Error::is::<QemuExitingError>, || {
            let Some(handle) = DomainHandle::find_by_uuid_or_name(host, uuid)? else { return Ok(None) };
            let (definition, state) =
                host.join_if_high_latency(|| handle.get_live_xml(), || handle.get_run_state().ignore_not_found())?;
            let Some((definition, state)) = definition.zip(state) else { return Ok(None) };
            // That state does not show whether the guest has ever run.
            ensure!(state != RunState::Exiting, QemuExitingError);
            Ok(Some(Self { handle, state, marker: IncomingMarker::from_definition(&definition) }))
        })
    }

    pub fn is_active(&self) -> bool {
        !matches!(self.state, RunState::ShutOff | RunState::ShutOffByMigration)
    }

    pub fn describe_state(&self) -> String {
        format!("{:?}{}", self.state, self.marker.as_ref().map_or("", |_| ", as a migration's destination"))
    }

    /// Whether this copy is authoritative, and `other` is certainly outdated.
    pub fn supersedes_copy(&self, other: &Self) -> bool {
        supersedes_state((self.state, self.marker.as_ref()), (other.state, other.marker.as_ref()))
    }
}

type CopyState<'a> = (RunState, Option<&'a IncomingMarker>);

fn supersedes_state((state, marker): CopyState, (other_state, other_marker): CopyState) -> bool {
    let may_have_run = |state, marker: &IncomingMarker| marker.is_committed || state == RunState::Running;
    match (marker, other_marker) {
        (Some(_), Some(_)) => false,
        (_, None) if other_state == RunState::ShutOffByMigration => state != RunState::ShutOffByMigration,
        (None, None) => false,
        (Some(marker), None) => {
            may_have_run(state, marker) && matches!(other_state, RunState::ShutOff | RunState::PausedByMigration)
        }
        (None, Some(other_marker)) => state != RunState::ShutOffByMigration && !may_have_run(other_state, other_marker),
    }
}

/// Whether `host` has the domain `uuid`, and `other_host` has none or an outdated copy.
pub fn has_authoritative_copy(host: &Host, other_host: &Host, uuid: &str) -> Result<bool> {
    let Some(copy) = DomainCopy::find_on_host(host, uuid)? else { return Ok(false) };
    Ok(DomainCopy::find_on_host(other_host, uuid)?.is_none_or(|other| copy.supersedes_copy(&other)))
}

impl DomainHandle {
    pub fn get_run_state(&self) -> Result<RunState> {
        let (state, reason) = call_libvirt("read the state of the domain", || self.0.state())?;
        let is_migrated = match reason {
            DomainStateReasonEnum::Known(DomainStateReason::Paused(reason)) => {
                reason.to_raw() == sys::VIR_DOMAIN_PAUSED_MIGRATION
            }
            DomainStateReasonEnum::Known(DomainStateReason::Shutoff(reason)) => {
                reason.to_raw() == sys::VIR_DOMAIN_SHUTOFF_MIGRATED
            }
            _ => false,
        };
        Ok(match (state.to_raw(), is_migrated) {
            (sys::VIR_DOMAIN_PAUSED, true) => RunState::PausedByMigration,
            (sys::VIR_DOMAIN_PAUSED, false) => RunState::Paused,
            (sys::VIR_DOMAIN_SHUTDOWN, _) => RunState::Exiting,
            (sys::VIR_DOMAIN_SHUTOFF, true) => RunState::ShutOffByMigration,
            (sys::VIR_DOMAIN_SHUTOFF, false) => RunState::ShutOff,
            _ => RunState::Running,
        })
    }

    /// Sets or removes the marker in the persistent definition, and in the live one if `is_active`.
    pub fn set_incoming_marker(&self, marker: Option<&IncomingMarker>, is_active: bool) -> Result<()> {
        let xml = marker.map(|marker| {
            let mut element = Element::new("incoming");
            marker.write_attributes(&mut element);
            element.to_string()
        });
        let flags = sys::VIR_DOMAIN_AFFECT_CONFIG | if is_active { sys::VIR_DOMAIN_AFFECT_LIVE } else { 0 };
        self.set_namespaced_metadata((MARKER_PREFIX, MARKER_NAMESPACE), xml.as_deref(), flags)
    }
}

#[cfg(test)]
mod tests {
    use RunState::*;

    use super::*;

    const STATES: [RunState; 5] = [Running, Paused, PausedByMigration, ShutOff, ShutOffByMigration];

    fn build_markers() -> [Option<IncomingMarker>; 3] {
        [None, Some(IncomingMarker::default()), Some(IncomingMarker { is_committed: true, ..Default::default() })]
    }

    #[test]
    fn at_most_one_copy_is_authoritative_and_a_running_copy_is_never_outdated() {
        let markers = build_markers();
        let copies: Vec<_> =
            STATES.iter().flat_map(|state| markers.iter().map(|marker| (*state, marker.as_ref()))).collect();
        for (first, second) in copies.iter().flat_map(|first| copies.iter().map(move |second| (*first, *second))) {
            if supersedes_state(first, second) {
                assert!(!supersedes_state(second, first) && second.0 != Running, "{first:?} {second:?}");
            }
        }
    }

    #[test]
    fn source_is_authoritative_until_the_marker_is_committed() {
        let [_, uncommitted, committed] = build_markers();
        for source in [Running, PausedByMigration, ShutOff] {
            assert!(supersedes_state((source, None), (Paused, uncommitted.as_ref())), "{source:?}");
        }
        assert!(supersedes_state((Paused, committed.as_ref()), (PausedByMigration, None)));
        assert!(!supersedes_state((Running, None), (ShutOff, None)), "the stopped copy may be an unrelated clone");
    }

    #[test]
    fn stored_marker_round_trips() {
        let stored = "<domain><metadata><pulumi-migration:incoming \
            xmlns:pulumi-migration='urn:pulumi-resource-libvirt:migration' committed='true' resume='true' \
            autostart='false'/></metadata></domain>";
        let (stored, mut written) = (Element::parse(stored).unwrap(), Element::new("domain"));
        IncomingMarker::from_definition(&stored).unwrap().add_to_definition(&mut written);
        assert!(written.is_equivalent(&stored), "{written}");
    }
}
