//! One hypervisor and its connections.

mod cache;
mod info;
mod registry;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use pulumi_provider::RequestContext;
use virt::connect::Connect;

pub use self::cache::get_or_try_init;
pub use self::info::HostIdentity;
use self::info::InfoCache;
pub use self::registry::HostRegistry;
use super::call::call_libvirt;
use super::connection::{Connection, Session};
use super::parallel::{self, ThreadPermits};
use super::storage::StorageCache;
use super::versions::Version;
use crate::types::HostUri;

/// The state that all requests for one URI share.
#[derive(Default)]
struct SharedState {
    main_connection: Connection,
    /// Separate, because an upload saturates its connection.
    upload_connection: Connection,
    upload_lock: Mutex<()>,
    /// Separate, because starting QEMU is slow and the daemon serves only a few concurrent calls per connection.
    copy_connection: Connection,
    thread_permits: ThreadPermits,
    info: Arc<InfoCache>,
    storage: StorageCache,
}

/// One hypervisor, for the duration of one request. It connects on first use.
pub struct Host<'a> {
    pub context: &'a RequestContext,
    pub uri: HostUri,
    /// Whether `uri` is the provider's configured `uri`.
    pub is_default: bool,
    connect_timeout: Duration,
    registry: HostRegistry,
    shared: Arc<SharedState>,
    /// Cached, so that a cancelled request can still roll back.
    session: Mutex<Option<Session>>,
    has_reconnected: AtomicBool,
}

impl Host<'_> {
    /// Whether this run has connected to the host. Makes no remote call.
    pub fn has_connected(&self) -> bool {
        self.shared.info.has_started_prefetch()
    }

    /// A `virsh` command line for this host, for a message.
    pub fn format_virsh_command(&self, arguments: &[&str]) -> String {
        shell_words::join(["virsh", "--connect", &self.uri.to_string()].iter().chain(arguments))
    }

    fn open_session(&self, connection: &Connection) -> Result<Session> {
        connection.get_session(self.context, &self.uri, self.connect_timeout)
    }

    fn get_main_session(&self) -> Result<Session> {
        self.has_reconnected.fetch_or(self.was_connection_lost(), Ordering::Relaxed);
        let mut cached = self.session.lock();
        let live_session = cached.take().filter(Session::is_alive);
        let session = live_session.map_or_else(|| self.open_session(&self.shared.main_connection), Ok)?;
        self.shared.info.start_prefetch(&session.connect);
        Ok(cached.insert(session).clone())
    }

    pub(super) fn get_connection(&self) -> Result<Connect> {
        Ok(self.get_main_session()?.connect)
    }

    /// Runs [`call_libvirt`] with the main connection.
    pub(super) fn call_libvirt<T>(
        &self,
        operation: &'static str,
        call: impl FnOnce(&Connect) -> Result<T, virt::error::Error>,
    ) -> Result<T> {
        let connect = self.get_connection()?;
        call_libvirt(operation, || call(&connect))
    }

    /// Whether this request has lost a connection. The daemon may then have executed a call that returned an error.
    pub fn was_connection_lost(&self) -> bool {
        self.has_reconnected.load(Ordering::Relaxed)
            || self.session.lock().as_ref().is_some_and(|session| !session.is_alive())
    }

    /// Fails if the hypervisor is unreachable.
    pub fn ensure_connected(&self) -> Result<()> {
        self.get_connection().map(drop)
    }

    /// The daemon's version.
    pub fn get_daemon_version(&self) -> Result<Version> {
        Ok(self.get_main_session()?.version)
    }

    /// Runs two fast calls, concurrently only if a round trip costs more than a thread.
    pub fn join_if_high_latency<A, B: Send>(
        &self,
        first: impl FnOnce() -> Result<A>,
        second: impl FnOnce() -> Result<B> + Send,
    ) -> Result<(A, B)> {
        const LOW_LATENCY: Duration = Duration::from_millis(1);
        let has_low_latency = self.session.lock().as_ref().is_some_and(|session| session.round_trip_time < LOW_LATENCY);
        if has_low_latency { Ok((first()?, second()?)) } else { parallel::join(self, first, second) }
    }

    pub(super) fn get_upload_connection(&self) -> Result<Connect> {
        Ok(self.open_session(&self.shared.upload_connection)?.connect)
    }

    /// Runs `prepare` while the upload connection opens, since a login takes about twenty round trips.
    pub fn with_upload_preconnect<T>(&self, prepare: impl FnOnce() -> Result<T>) -> Result<T> {
        parallel::join(self, prepare, || self.get_upload_connection()).map(|(prepared, _)| prepared)
    }

    /// Serializes `call` with the other calls on the upload connection. libvirt's client (9.0) intermittently hangs or
    /// disconnects if one thread sends stream data while another waits for a reply.
    pub(super) fn with_upload_lock<T>(&self, call: impl FnOnce() -> T) -> T {
        let _guard = self.shared.upload_lock.lock();
        call()
    }

    pub(super) fn get_copy_connection(&self) -> Result<Connect> {
        Ok(self.open_session(&self.shared.copy_connection)?.connect)
    }

    pub(super) fn get_storage_cache(&self) -> &StorageCache {
        &self.shared.storage
    }

    pub(super) fn get_thread_permits(&self) -> &ThreadPermits {
        &self.shared.thread_permits
    }
}
