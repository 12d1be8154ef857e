//! The context of one request: its timeout, cancellation, user messages and partial state.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;

use crate::ResourceOutputs;
use crate::deferred::Cleanup;
use crate::proto::engine_client::EngineClient;
use crate::proto::{LogRequest, LogSeverity};
use crate::secrets::Secrets;

/// An operation that has not checked for cancellation for this long is stuck in a blocking call.
const MAX_INACTIVITY: Duration = Duration::from_secs(10 * 60);
/// How long an operation may roll back after its timeout. After that, its partial state is stored.
const TIMEOUT_GRACE_PERIOD: Duration = Duration::from_secs(10);
/// The grace period after Ctrl-C, which is shorter because the user is waiting.
const CANCEL_GRACE_PERIOD: Duration = Duration::from_millis(1200);
/// Non-interactive output prints every status line, so they are rate-limited.
const STATUS_INTERVAL: Duration = Duration::from_secs(2);
const LOG_TIMEOUT: Duration = Duration::from_secs(2);

pub struct RequestContext {
    urn: String,
    timeout: Option<Duration>,
    start_time: Instant,
    cancellation_token: CancellationToken,
    engine: Option<EngineClient<Channel>>,
    secrets: Arc<Secrets>,
    runtime: Handle,
    last_activity_time: Mutex<Instant>,
    last_status: Mutex<(Instant, String)>,
    partial_state: Mutex<Option<ResourceOutputs>>,
    cleanups: Mutex<Vec<Cleanup>>,
}

impl RequestContext {
    pub(super) fn new(
        urn: String,
        timeout_seconds: f64,
        cancellation_token: CancellationToken,
        engine: Option<EngineClient<Channel>>,
        secrets: Arc<Secrets>,
    ) -> Arc<Self> {
        let now = Instant::now();
        let timeout = Duration::try_from_secs_f64(timeout_seconds).ok();
        Arc::new(Self {
            urn,
            timeout: timeout.filter(|timeout| !timeout.is_zero()),
            start_time: now,
            cancellation_token,
            engine,
            secrets,
            runtime: Handle::current(),
            last_activity_time: Mutex::new(now),
            last_status: Mutex::new((now, String::new())),
            partial_state: Mutex::default(),
            cleanups: Mutex::default(),
        })
    }

    pub fn urn(&self) -> &str {
        &self.urn
    }

    /// The resource's name in the program.
    pub fn get_resource_name(&self) -> &str {
        get_resource_name(&self.urn)
    }

    /// The resource's type. In a URN, the types of its parents come first.
    pub fn get_type_token(&self) -> &str {
        let types = self.urn.split("::").nth(2).unwrap_or_default();
        types.rsplit('$').next().unwrap_or_default()
    }

    /// Fails if the run was cancelled or the resource's custom timeout has passed.
    pub fn check_cancellation(&self) -> Result<()> {
        *self.last_activity_time.lock() = Instant::now();
        if self.cancellation_token.is_cancelled() {
            bail!("cancelled");
        }
        match self.timeout {
            Some(timeout) if self.start_time.elapsed() >= timeout => bail!(
                "timed out after {}; raise the resource's `customTimeouts` to allow more",
                humantime::format_duration(timeout)
            ),
            _ => Ok(()),
        }
    }

    /// Blocks on `future`. Fails if the request is cancelled or times out first.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        self.check_cancellation()?;
        self.runtime.block_on(async {
            tokio::select! {
                value = future => Ok(value),
                error = self.wait_for_cancellation() => Err(error),
            }
        })
    }

    pub fn sleep_cancellable(&self, duration: Duration) -> Result<()> {
        self.block_on(async { sleep(duration).await })
    }

    /// Runs `cleanup` once the engine has stored the result of this create or update. A killed plugin never runs it.
    pub fn defer_cleanup(&self, cleanup: impl FnOnce() + Send + 'static) {
        self.cleanups.lock().push(Box::new(cleanup));
    }

    pub(crate) fn take_cleanups(&self) -> Vec<Cleanup> {
        std::mem::take(&mut self.cleanups.lock())
    }

    /// Records what exists so far. If the request then fails, the engine stores `state` as incomplete.
    pub fn set_partial_state(&self, state: Option<ResourceOutputs>) {
        *self.partial_state.lock() = state;
    }

    pub fn get_partial_state(&self) -> Option<ResourceOutputs> {
        self.partial_state.lock().clone()
    }

    pub fn log_info(&self, message: &str) {
        self.send_message(LogSeverity::Info, message, false);
    }

    pub fn log_warning(&self, message: &str) {
        self.send_message(LogSeverity::Warning, message, false);
    }

    /// Shows progress on the resource's row. `message` is called at most once per `STATUS_INTERVAL`.
    pub fn report_status(&self, message: impl FnOnce() -> String) {
        let mut last_status = self.last_status.lock();
        if last_status.0.elapsed() >= STATUS_INTERVAL {
            let (_, previous_message) = std::mem::replace(&mut *last_status, (Instant::now(), message()));
            if previous_message != last_status.1 {
                self.send_message(LogSeverity::Info, &last_status.1, true);
            }
        }
    }

    fn send_message(&self, severity: LogSeverity, message: &str, ephemeral: bool) {
        let Some(engine) = self.engine.clone() else { return };
        let request = LogRequest {
            severity: severity.into(),
            message: self.redact_secrets(message),
            urn: self.urn.clone(),
            ephemeral,
        };
        self.runtime.block_on(send_log_request(engine, request));
    }

    pub(super) fn redact_secrets(&self, message: &str) -> String {
        self.secrets.redact_message(message)
    }

    async fn wait_for_cancellation(&self) -> anyhow::Error {
        loop {
            let deadline = self.timeout.and_then(|timeout| self.start_time.checked_add(timeout));
            match deadline {
                Some(deadline) => drop(self.cancellation_token.run_until_cancelled(sleep_until(deadline)).await),
                None => self.cancellation_token.cancelled().await,
            }
            if let Err(error) = self.check_cancellation() {
                return error;
            }
        }
    }

    /// Resolves when the operation must be abandoned: it outlasts the grace period or `MAX_INACTIVITY`.
    pub(super) async fn wait_until_unresponsive(&self) -> anyhow::Error {
        let grace_period_expiry = async {
            let error = self.wait_for_cancellation().await;
            self.cancellation_token.run_until_cancelled(sleep(TIMEOUT_GRACE_PERIOD)).await;
            sleep(CANCEL_GRACE_PERIOD).await;
            error
        };
        let inactivity_timeout = async {
            while self.last_activity_time.lock().elapsed() < MAX_INACTIVITY {
                sleep(TIMEOUT_GRACE_PERIOD).await;
            }
        };
        tokio::select! {
            error = grace_period_expiry => error,
            () = inactivity_timeout => anyhow!(
                "the host did not answer a call within {}",
                humantime::format_duration(MAX_INACTIVITY)
            ),
        }
    }
}

/// The name that the program gives the resource `urn`.
pub fn get_resource_name(urn: &str) -> &str {
    urn.splitn(4, "::").nth(3).unwrap_or_default()
}

/// Ignores errors: a message that cannot be delivered must not fail the operation that it describes.
pub(super) async fn send_log_request(mut engine: EngineClient<Channel>, request: LogRequest) {
    let _ = timeout(LOG_TIMEOUT, engine.log(request)).await;
}

/// Runs `operation` for a CLI subcommand. Without an engine, it is never cancelled and its messages are discarded.
pub fn run_without_engine<T>(operation: impl FnOnce(&RequestContext) -> Result<T>) -> Result<T> {
    let runtime = tokio::runtime::Runtime::new()?;
    let context = runtime
        .block_on(async { RequestContext::new(String::new(), 0.0, CancellationToken::new(), None, Arc::default()) });
    let result = operation(&context);
    runtime.shutdown_background();
    result
}
