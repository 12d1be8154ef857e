//! Graceful shutdown and forced power-off of a domain.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::libvirt::{DomainHandle, Host, ObjectHandle};
use crate::types::DurationValue;
use crate::xml::Element;

/// A booting guest ignores the shutdown request, so it is resent at this interval.
const SHUTDOWN_RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// Returns whether the guest shut down within `timeout`.
fn shut_down_gracefully(host: &Host, domain: &DomainHandle, timeout: DurationValue) -> Result<bool> {
    let (deadline, mut events) = (Instant::now() + timeout.0, domain.subscribe_to_events()?);
    let mut last_request_time = None::<Instant>;
    while domain.is_running()? {
        if last_request_time.is_none_or(|time| time.elapsed() >= SHUTDOWN_RETRY_INTERVAL) && !timeout.0.is_zero() {
            // The request fails if the guest has already stopped or is busy. The loop condition checks its state.
            let _ = domain.request_shutdown();
            last_request_time = Some(Instant::now());
        }
        host.context.report_status(|| "waiting for the guest to shut down".into());
        if !events.wait_for_event(host.context, deadline)? {
            return Ok(!domain.is_running()?);
        }
    }
    Ok(true)
}

/// Shuts the guest down with a marker that makes the next run start it, should this one end first.
pub fn shut_down_for_restart(host: &Host, domain: &DomainHandle, timeout: DurationValue) -> Result<()> {
    domain.set_start_pending(true)?;
    ensure!(
        shut_down_gracefully(host, domain, timeout)?,
        "the guest did not shut down within {timeout}, and a restart is never forced. The next `pulumi up` tries \
         again. Raise `shutdownTimeout`, or stop the guest manually"
    );
    Ok(())
}

/// Requests a graceful shutdown, and forces the domain off after `timeout`, or at once if it has no writable storage.
pub fn stop_domain(host: &Host, domain: &DomainHandle, timeout: DurationValue) -> Result<()> {
    if domain.get_live_xml()?.is_some_and(|live| has_writable_storage(&live)) {
        if shut_down_gracefully(host, domain, timeout)? {
            return Ok(());
        }
        host.context.log_warning(&format!(
            "the guest did not shut down within {timeout} (`shutdownTimeout`), so it was forced off"
        ));
    }
    domain.force_stop_object()
}

/// Whether forcing the domain off could interrupt a write.
fn has_writable_storage(live: &Element) -> bool {
    let mut storage = ["devices/disk", "devices/filesystem"].into_iter().flat_map(|xpath| live.find_all(xpath));
    let passthrough_devices = ["devices/hostdev", "devices/interface[@type=hostdev]", "devices/memory[@model=nvdimm]"];
    storage.any(|device| !device.has_path("readonly"))
        || passthrough_devices.into_iter().any(|xpath| live.has_path(xpath))
}
