//! A shared connection, opened on first use and reopened after a loss.

use std::sync::Once;
use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail};
use pulumi_provider::RequestContext;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};
use virt::connect::Connect;

use super::call::trace_call;
use super::known_messages::is_sshd_busy;
use super::versions::{SUPPORTED, Version, format_version};
use super::{KnownMessage, RetryPolicy, noninteractive, retry_operation, versions};
use crate::types::{DurationValue, HostUri};

/// Failures that are never retried, each with its remedy. The first match applies.
const PERMANENT_FAILURES: [(KnownMessage, &str); 5] = [
    (
        KnownMessage::HostKeyChanged,
        "The host's SSH key is not the one in `known_hosts`. If you know why it changed, remove the old one with \
         `ssh-keygen -R` and log in once with `ssh`",
    ),
    (
        KnownMessage::HostKeyUnknown,
        "The host's SSH key is not in `known_hosts`. Log in once with `ssh` to check and accept it",
    ),
    (
        KnownMessage::SshLoginDenied,
        "The provider never asks for a password or a passphrase. Log in with a key, and give a protected one to the \
         agent with `ssh-add`",
    ),
    (
        KnownMessage::CredentialsMissing,
        "The provider never asks for a password. Put the credentials into libvirt's `auth.conf`",
    ),
    (
        KnownMessage::CertificateRejected,
        "Check the certificates in `pkipath` or `/etc/pki`, and that the host's own is for this name",
    ),
];
/// Failures that also occur while a daemon restarts, each with its remedy. The first match applies.
const TRANSIENT_FAILURES: [(KnownMessage, &str); 5] = [
    (
        KnownMessage::SocketAccessDenied,
        "Add the user to the group `libvirt` on the hypervisor (`usermod -aG libvirt USER`), and log in again",
    ),
    (
        KnownMessage::ModularDaemonUnreachable,
        "Start libvirt's modular daemons on the hypervisor with `systemctl enable --now \
         virt{qemu,network,storage,secret,nodedev,nwfilter,interface}d.socket`, and check that the user is in its group \
         `libvirt`",
    ),
    (
        KnownMessage::LocalSocketUnreachable,
        "Install libvirt on the hypervisor, and start it with `systemctl enable --now libvirtd`. Where it has modular \
         daemons, start `virtqemud.socket` and those of the other drivers instead",
    ),
    (KnownMessage::ServerUnreachable, "Check the address, and that libvirt listens there. SSH needs no listener"),
    (
        KnownMessage::RemoteSocketUnreachable,
        "Check that libvirt's daemon runs on the hypervisor, and that the user is in its group `libvirt`",
    ),
];

/// A failed connection attempt. Unlike a cancellation, it applies to every request for the host.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
struct ConnectError {
    reason: String,
    is_retryable: bool,
}

impl ConnectError {
    fn new_permanent(reason: String) -> Self {
        Self { reason, is_retryable: false }
    }

    /// Retryable if sshd is busy, or if the connection `was_lost`, since the daemon may be restarting.
    fn from_message(message: &str, was_lost: bool) -> Self {
        let reason = message.trim().replace('\r', "");
        if let Some(reason) = append_remedy(&PERMANENT_FAILURES, &reason) {
            return Self::new_permanent(reason);
        }
        let is_retryable = was_lost || is_sshd_busy(&reason);
        Self { reason: append_remedy(&TRANSIENT_FAILURES, &reason).unwrap_or(reason), is_retryable }
    }
}

fn append_remedy(failures: &[(KnownMessage, &str)], reason: &str) -> Option<String> {
    failures.iter().find(|(message, _)| message.matches_text(reason)).map(|(_, remedy)| format!("{reason}\n{remedy}"))
}

#[derive(Default)]
pub struct Connection(Mutex<ConnectionState>);

#[derive(Default)]
enum ConnectionState {
    #[default]
    Closed,
    Open(Session),
    /// A request that arrives before `expires_at` gets `message` without a new attempt.
    Failed {
        expires_at: Instant,
        message: String,
    },
}

impl Connection {
    pub fn get_session(&self, context: &RequestContext, uri: &HostUri, timeout: Duration) -> Result<Session> {
        let request_time = Instant::now();
        let mut state = context.block_on(self.0.lock())?;
        let was_lost = match &*state {
            ConnectionState::Open(session) if session.is_alive() => return Ok(session.clone()),
            ConnectionState::Failed { expires_at, message } if request_time <= *expires_at => bail!("{message}"),
            ConnectionState::Open(_) => true,
            _ => false,
        };
        let start_time = Instant::now();
        match open_with_retries(context, uri, timeout, was_lost) {
            Ok(session) => {
                *state = ConnectionState::Open(session.clone());
                Ok(session)
            }
            Err(error) if error.is::<ConnectError>() => {
                let message = format!("could not connect to {uri}: {error}");
                // Cached for as long as the attempt took, so that the host's resources do not time out one by one.
                *state = ConnectionState::Failed {
                    expires_at: Instant::now() + start_time.elapsed(),
                    message: message.clone(),
                };
                Err(anyhow!(message))
            }
            Err(cancellation) => Err(cancellation),
        }
    }
}

#[derive(Clone)]
pub struct Session {
    pub connect: Connect,
    /// The daemon's version.
    pub version: Version,
    /// The duration of the first call.
    pub round_trip_time: Duration,
}

impl Session {
    pub fn is_alive(&self) -> bool {
        self.connect.is_alive().unwrap_or(false)
    }
}

/// Fails with a [`ConnectError`], unless `context` is cancelled or times out.
fn open_with_retries(context: &RequestContext, uri: &HostUri, timeout: Duration, was_lost: bool) -> Result<Session> {
    const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
    const BACKOFF: RetryPolicy =
        RetryPolicy::from_exponential_delay(Duration::from_millis(100), Duration::from_secs(2));
    let total_timeout = timeout.min(MAX_TIMEOUT);
    let deadline = Instant::now() + total_timeout;
    let is_retryable = |error: &Error| error.downcast_ref::<ConnectError>().is_some_and(|error| error.is_retryable);
    retry_operation(context, BACKOFF.with_hard_timeout(total_timeout), is_retryable, || {
        let uri = uri.clone();
        let attempt = async { timeout_at(deadline, spawn_blocking(move || open_session(&uri, timeout))).await };
        bail!(match trace_call("open a connection", || context.block_on(attempt))? {
            Ok(Ok(Ok(session))) if SUPPORTED.contains(session.version) => return Ok(session),
            Ok(Ok(Ok(session))) => {
                let (actual, minimum) = (format_version(session.version), format_version(SUPPORTED.first));
                ConnectError::new_permanent(format!("it runs libvirt {actual}; upgrade it to {minimum} or later"))
            }
            Ok(Ok(Err(error))) => ConnectError::from_message(error.message(), was_lost),
            Ok(Err(panic)) => ConnectError::new_permanent(panic.to_string()),
            Err(_) => ConnectError::new_permanent(format!(
                "no answer within {}; check the address, or raise `connectTimeout`",
                DurationValue(timeout)
            )),
        })
    })
}

fn open_session(uri: &HostUri, timeout: Duration) -> Result<Session, virt::error::Error> {
    start_event_loop();
    let connect = noninteractive::open_connection(uri)?;
    // libvirt closes a connection, and fails its calls, after this many unanswered keepalive probes.
    const PROBE_COUNT: u32 = 2;
    let interval = (timeout / (PROBE_COUNT + 1)).as_secs().clamp(1, 3600);
    // An in-process driver neither supports nor needs keepalive.
    let _ = connect.set_keep_alive(interval as i32, PROBE_COUNT);
    let start_time = Instant::now();
    versions::query_daemon_version(&connect).map(|version| Session {
        connect,
        version,
        round_trip_time: start_time.elapsed(),
    })
}

/// libvirt's event loop sends and answers the keepalive probes.
fn start_event_loop() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        // libvirt would otherwise print every error, including secrets, to the engine's log.
        virt::error::clear_error_callback();
        if virt::event::event_register_default_impl().is_ok() {
            std::thread::spawn(run_event_loop);
        }
    });
}

/// Every libvirt call wakes the loop for cleanup, which would use more CPU time than the calls. `BATCH_DELAY` batches
/// that cleanup. It has the highest priority, so keepalive probes need further iterations in each batch.
fn run_event_loop() {
    const ITERATIONS_PER_BATCH: usize = 4;
    const BATCH_DELAY: Duration = Duration::from_millis(5);
    while (0..ITERATIONS_PER_BATCH).all(|_| virt::event::event_run_default_impl().is_ok()) {
        std::thread::sleep(BATCH_DELAY);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_busy_sshd_or_lost_connection_is_retried() {
        let is_retryable =
            |message| [false, true].map(|was_lost| ConnectError::from_message(message, was_lost).is_retryable);
        assert_eq!(is_retryable("Cannot recv data: Host key verification failed."), [false, false]);
        assert_eq!(is_retryable("Failed to connect socket to '/run/libvirt/libvirt-sock'"), [false, true]);
        assert_eq!(is_retryable("Cannot recv data: kex_exchange_identification: read"), [true, true]);
    }

    #[test]
    fn most_specific_remedy_is_appended() {
        let message = "Failed to connect socket to '/run/libvirt/virtqemud-sock': Permission denied";
        let reason = ConnectError::from_message(message, false).reason;
        assert!(reason.starts_with(&format!("{message}\nAdd the user to the group")), "{reason}");
    }
}
