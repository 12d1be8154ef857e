//! Waits for domain events instead of polling.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::Result;
use pulumi_provider::RequestContext;
use tokio::sync::watch::{Receiver, Sender};
use tokio::time::timeout;
use virt::connect::Connect;
use virt::domain::Domain;
use virt::sys;

use super::call::{call_libvirt, trace_call};
use super::error::{LibvirtResultExt, check_return_code};

const EVENT_IDS: [u32; 3] = [
    sys::VIR_DOMAIN_EVENT_ID_LIFECYCLE,
    sys::VIR_DOMAIN_EVENT_ID_DEVICE_REMOVED,
    sys::VIR_DOMAIN_EVENT_ID_BALLOON_CHANGE,
];
/// A lost connection sends no event, so a waiter also polls at this interval.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Any event wakes all waiters, which then query their own domains. libvirt therefore stores no pointer to Rust data.
static EVENT_SENDER: LazyLock<Sender<()>> = LazyLock::new(Sender::default);

/// Has libvirt's generic callback signature. It ignores the extra arguments of each event type.
extern "C" fn notify_waiters(_: sys::virConnectPtr, _: sys::virDomainPtr, _: *mut c_void) {
    EVENT_SENDER.send_replace(());
}

/// A subscription to a domain's lifecycle, device removal and balloon change events.
pub struct EventSubscription {
    connect: Connect,
    callback_ids: Vec<c_int>,
    events: Receiver<()>,
}

#[allow(unsafe_code, reason = "`virt` does not wrap events")]
impl EventSubscription {
    pub(super) fn new(domain: &Domain) -> Result<Self> {
        let connect = domain.connect().add_context("subscribe to the domain's events")?;
        let mut subscription = Self { connect, callback_ids: Vec::new(), events: EVENT_SENDER.subscribe() };
        for event in EVENT_IDS {
            // SAFETY: the connection and the domain outlive the call, and the callback uses none of its arguments.
            let register = || unsafe {
                let (connect, opaque) = (subscription.connect.as_ptr(), std::ptr::null_mut());
                sys::virConnectDomainEventRegisterAny(
                    connect,
                    domain.as_ptr(),
                    event as c_int,
                    Some(notify_waiters),
                    opaque,
                    None,
                )
            };
            let id = call_libvirt("subscribe to the domain's events", || check_return_code(register()))?;
            subscription.callback_ids.push(id.try_into()?);
        }
        Ok(subscription)
    }

    /// Blocks until an event may have occurred since the last call. Returns false once `deadline` has passed.
    pub fn wait_for_event(&mut self, context: &RequestContext, deadline: Instant) -> Result<bool> {
        let remaining = deadline.saturating_duration_since(Instant::now());
        let _ = context.block_on(async { timeout(remaining.min(POLL_INTERVAL), self.events.changed()).await })?;
        Ok(!remaining.is_zero())
    }
}

#[allow(unsafe_code, reason = "`virt` does not wrap events")]
impl Drop for EventSubscription {
    fn drop(&mut self) {
        for id in &self.callback_ids {
            // SAFETY: the connection outlives the call, and `id` was registered on it.
            let deregister = || unsafe { sys::virConnectDomainEventDeregisterAny(self.connect.as_ptr(), *id) };
            trace_call("unsubscribe from the domain's events", deregister);
        }
    }
}
