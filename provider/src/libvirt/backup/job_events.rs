//! The outcome of a block copy, from QEMU's own events. Unlike a monitor command, a subscription taints no domain.

#![allow(unsafe_code, reason = "`virt` does not wrap events")]

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_int, c_longlong, c_uint, c_void};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde_json::Value as Json;
use virt::connect::Connect;
use virt::domain::Domain;
use virt::sys;

use crate::libvirt::call::{call_libvirt, trace_call};
use crate::libvirt::error::{LibvirtResultExt, check_return_code};
use crate::libvirt::{Host, block_job};

/// The event precedes the end of the job, but may be delivered after the reply that reports it.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(30);

/// The error is the reason why the copy is incomplete.
type Outcome = Result<(), String>;

struct Subscriber {
    job_prefix: String,
    outcome: Option<Outcome>,
}

/// libvirt stores only a key of this map, and so no pointer to Rust data.
static SUBSCRIBERS: LazyLock<Mutex<HashMap<usize, Subscriber>>> = LazyLock::new(Mutex::default);
static NEXT_KEY: AtomicUsize = AtomicUsize::new(0);

/// QEMU reports a cancellation of a copy that is in sync as its completion.
fn parse_outcome(event: &CStr, details: &Json) -> Outcome {
    match details["error"].as_str() {
        Some(reason) => Err(reason.to_owned()),
        None if event == c"BLOCK_JOB_COMPLETED" => Ok(()),
        None => Err("the guest has stopped, or another tool has cancelled the job".to_owned()),
    }
}

unsafe extern "C" fn record_event(
    _: sys::virConnectPtr,
    _: sys::virDomainPtr,
    event: *const c_char,
    _: c_longlong,
    _: c_uint,
    details: *const c_char,
    key: *mut c_void,
) {
    if details.is_null() {
        return;
    }
    // SAFETY: both are C strings that outlive this call.
    let (event, details) = unsafe { (CStr::from_ptr(event), CStr::from_ptr(details)) };
    let details: Json = serde_json::from_slice(details.to_bytes()).unwrap_or_default();
    if let Some(subscriber) = SUBSCRIBERS.lock().get_mut(&key.addr())
        && details["device"].as_str().is_some_and(|job| job.starts_with(&subscriber.job_prefix))
    {
        subscriber.outcome.get_or_insert_with(|| parse_outcome(event, &details));
    }
}

/// A subscription to the end of the next block copy of one disk.
pub struct JobEvents {
    connect: Connect,
    key: usize,
    callback_id: c_int,
}

impl JobEvents {
    pub fn subscribe(domain: &Domain, target: &str) -> Result<Self> {
        const ACTION: &str = "subscribe to the block copy's events";
        let (connect, key) = (domain.connect().add_context(ACTION)?, NEXT_KEY.fetch_add(1, Ordering::Relaxed));
        // SAFETY: the pointers outlive the call, and the callback does not dereference `key`.
        let register = || unsafe {
            sys::virConnectDomainQemuMonitorEventRegister(
                connect.as_ptr(),
                domain.as_ptr(),
                c"^BLOCK_JOB_(COMPLETED|CANCELLED)$".as_ptr(),
                Some(record_event),
                std::ptr::without_provenance_mut(key),
                None,
                sys::VIR_CONNECT_DOMAIN_QEMU_MONITOR_EVENT_REGISTER_REGEX,
            )
        };
        let callback_id = call_libvirt(ACTION, || check_return_code(register()))?.try_into()?;
        SUBSCRIBERS.lock().insert(key, Subscriber { job_prefix: format!("copy-{target}-"), outcome: None });
        Ok(Self { connect, key, callback_id })
    }

    /// Returns the outcome of the job, which libvirt no longer lists.
    pub fn wait_for_outcome(&self, host: &Host) -> Result<Outcome> {
        const MESSAGE: &str = "QEMU did not report that the block copy is complete; run again";
        let (start_time, mut outcome) = (Instant::now(), None);
        block_job::poll_until(host, || {
            outcome = SUBSCRIBERS.lock().get_mut(&self.key).and_then(|subscriber| subscriber.outcome.take());
            ensure!(outcome.is_some() || start_time.elapsed() < DELIVERY_TIMEOUT, MESSAGE);
            Ok(outcome.is_some())
        })?;
        outcome.context(MESSAGE)
    }
}

impl Drop for JobEvents {
    fn drop(&mut self) {
        SUBSCRIBERS.lock().remove(&self.key);
        // SAFETY: the connection outlives the call, and the callback was registered on it.
        let deregister =
            || unsafe { sys::virConnectDomainQemuMonitorEventDeregister(self.connect.as_ptr(), self.callback_id) };
        trace_call("unsubscribe from the block copy's events", deregister);
    }
}
