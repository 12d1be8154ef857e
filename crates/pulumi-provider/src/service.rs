//! The gRPC service, which is the same for every resource type.
//!
//! `ignoreChanges` needs no code: the engine resets those inputs to their stored values, and a
//! provider here compares inputs with inputs and applies only the difference.

mod handlers;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use prost_types::Struct;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};
use tracing::Span;
use tracing::field::Empty;

use crate::context::send_log_request;
use crate::deferred::DeferredCleanups;
use crate::logging::LogBuffer;
use crate::proto::engine_client::EngineClient;
use crate::proto::{LogRequest, LogSeverity};
use crate::secrets::Secrets;
use crate::state::{DecodedState, create_partial_failure};
use crate::wire::PropertyBag;
use crate::{Map, Provider, RequestContext, ResourceOutputs, ResourceType};

pub struct ProviderService {
    provider: Arc<dyn Provider>,
    engine: Mutex<Option<EngineClient<Channel>>>,
    /// Replaced by each `Configure`, since an attached plugin serves many runs.
    cancellation_token: Mutex<CancellationToken>,
    config_secrets: Mutex<Secrets>,
    /// The URNs whose `Check` had no old outputs, as before Pulumi 3.272. Their next `Diff` has the outputs and repeats
    /// the check. Only that `Diff` may fail: no `Check` precedes the `Diff` of a refresh or of a `deleteBeforeReplace`
    /// dependent.
    deferred_checks: Mutex<HashSet<String>>,
    running_tasks: TaskTracker,
    cleanups: DeferredCleanups,
    /// An operation did not return after its cancellation, and its partial state has been reported to the engine.
    has_abandoned_task: AtomicBool,
    log: LogBuffer,
    /// Keeps batches in order, and makes `Cancel` wait for a batch that is in flight.
    flush_lock: tokio::sync::Mutex<()>,
}

impl ProviderService {
    pub fn new(provider: Arc<dyn Provider>, log: LogBuffer) -> Self {
        Self {
            provider,
            engine: Mutex::default(),
            cancellation_token: Mutex::default(),
            config_secrets: Mutex::default(),
            deferred_checks: Mutex::default(),
            running_tasks: TaskTracker::new(),
            cleanups: DeferredCleanups::default(),
            has_abandoned_task: AtomicBool::new(false),
            log,
            flush_lock: tokio::sync::Mutex::default(),
        }
    }

    pub fn connect_engine(&self, address: &str) -> Result<()> {
        if !address.is_empty() {
            let endpoint = Endpoint::from_shared(format!("http://{address}"))
                .with_context(|| format!("`{address}` is not the address of a Pulumi engine"))?;
            *self.engine.lock() = Some(EngineClient::new(endpoint.connect_lazy()));
        }
        Ok(())
    }

    /// Cancels all requests and waits until their operations have rolled back.
    pub async fn shut_down(&self) {
        self.cancellation_token.lock().cancel();
        self.running_tasks.close();
        if !self.has_abandoned_task.load(Ordering::Relaxed) {
            self.running_tasks.wait().await;
        }
        self.cleanups.run_pending().await;
    }

    /// Sends the buffered log lines as one `DEBUG` message. Without an engine, they are discarded.
    pub async fn flush_log(&self) {
        let _guard = self.flush_lock.lock().await;
        let engine = self.engine.lock().clone();
        // An idle plugin must not keep a blocking thread alive.
        if self.log.is_empty() {
            return;
        }
        // Redaction takes time in proportion to the secrets, and must not delay the signal handlers.
        let log = self.log.clone();
        if let (Ok(Some(message)), Some(engine)) = (tokio::task::spawn_blocking(move || log.take_batch()).await, engine)
        {
            let request = LogRequest { severity: LogSeverity::Debug.into(), message, ..LogRequest::default() };
            send_log_request(engine, request).await;
        }
    }

    fn create_context(&self, urn: String, timeout: f64, secrets: Secrets) -> Arc<RequestContext> {
        if !urn.is_empty() {
            Span::current().record("urn", &urn);
        }
        let secrets = self.log.register_secrets(secrets.with_texts_of(&self.config_secrets.lock()));
        let cancellation_token = self.cancellation_token.lock().clone();
        RequestContext::new(urn, timeout, cancellation_token, self.engine.lock().clone(), secrets)
    }

    /// Runs `operation` on a blocking thread, inside the request's span. A panic fails only this request.
    async fn run_blocking<T: Send + 'static>(
        &self,
        context: &Arc<RequestContext>,
        operation: impl FnOnce(&dyn Provider, &RequestContext) -> Result<T> + Send + 'static,
    ) -> Result<T, Status> {
        let (provider, task_context) = (self.provider.clone(), context.clone());
        let span = Span::current();
        let task = self.running_tasks.spawn_blocking(move || span.in_scope(|| operation(&*provider, &task_context)));
        let result = tokio::select! {
            joined = task => joined.context("the provider has a bug").flatten(),
            error = context.wait_until_unresponsive() => {
                self.has_abandoned_task.store(true, Ordering::Relaxed);
                Err(error)
            }
        };
        result
            .map_err(|error| Status::failed_precondition(context.redact_secrets(&format!("{error:#}"))))
            .inspect_err(log_error)
    }

    async fn run_on_resource<T: Send + 'static>(
        &self,
        context: &Arc<RequestContext>,
        operation: impl FnOnce(&dyn ResourceType, &RequestContext) -> Result<T> + Send + 'static,
    ) -> Result<T, Status> {
        self.run_blocking(context, |provider, context| {
            operation(provider.get_resource_type(context.get_type_token())?, context)
        })
        .await
    }

    /// Adds the paths that the resource's schema declares secret to `secrets`.
    fn mark_schema_secrets(&self, context: &RequestContext, values: Map, secrets: Secrets) -> PropertyBag {
        let resource = self.provider.get_resource_type(context.get_type_token());
        let schema_paths = resource.map(|resource| resource.get_secret_paths(&values));
        let mut bag = PropertyBag { values, secrets };
        bag.mark_secrets(schema_paths.unwrap_or_default());
        bag
    }

    fn encode_inputs(&self, context: &RequestContext, values: Map, secrets: &Secrets) -> Struct {
        let mut bag = self.mark_schema_secrets(context, values, secrets.clone());
        bag.secrets = bag.secrets.to_paths_only();
        bag.to_wire()
    }

    fn encode_outputs(&self, context: &RequestContext, inputs: &Map, values: Map, secrets: &Secrets) -> Struct {
        let secrets = secrets.clone().with_texts_of(&self.config_secrets.lock());
        let foreign_paths = self
            .provider
            .get_resource_type(context.get_type_token())
            .map(|resource| resource.get_foreign_secret_paths(inputs, &values));
        let mut bag = self.mark_schema_secrets(context, values, secrets);
        bag.secrets = bag.secrets.with_paths(foreign_paths.unwrap_or_default());
        bag.to_wire()
    }

    /// Creates a resource if `state` is `None`, and updates it otherwise. With `preview`, only predicts the outputs.
    async fn create_or_update(
        &self,
        urn: String,
        timeout: f64,
        preview: bool,
        state: Option<DecodedState>,
        new_inputs: Option<Struct>,
    ) -> Result<(String, Option<Struct>), Status> {
        let new_inputs = PropertyBag::from_wire(new_inputs);
        let old_secrets = state.as_ref().map(DecodedState::get_secrets).unwrap_or_default();
        let context = self.create_context(urn, timeout, old_secrets.with_texts_of(&new_inputs.secrets));
        let (stored, inputs) = (state.map(|state| state.stored), new_inputs.values.clone());
        let result = self.run_on_resource(&context, move |resource, context| match &stored {
            _ if preview => Ok(ResourceOutputs {
                id: String::new(),
                outputs: resource.preview_resource(context, stored.as_ref(), &inputs)?,
            }),
            Some(stored) => resource.update_resource(context, stored, &inputs),
            None => resource.create_resource(context, &inputs),
        });
        let result = result.await;
        context.take_cleanups().into_iter().for_each(|cleanup| self.cleanups.add_cleanup(cleanup));
        match (result, context.get_partial_state()) {
            (Ok(result), _) => Ok((
                result.id,
                Some(self.encode_outputs(&context, &new_inputs.values, result.outputs, &new_inputs.secrets)),
            )),
            (Err(status), None) => Err(status),
            (Err(status), Some(partial)) => Err(create_partial_failure(
                partial.id,
                self.encode_inputs(&context, new_inputs.values.clone(), &new_inputs.secrets),
                self.encode_outputs(&context, &new_inputs.values, partial.outputs, &new_inputs.secrets),
                status.message().to_owned(),
            )),
        }
    }
}

/// The span of one gRPC request to `path`, which is `/SERVICE/METHOD`. The handler records the other fields.
pub fn create_request_span(path: &str) -> Span {
    tracing::debug_span!("request", method = path.rsplit('/').next(), urn = Empty, function = Empty)
}

/// Logs an event, not a span field: the span of an abandoned operation never closes.
fn log_error(status: &Status) {
    tracing::debug!(error = status.message());
}

#[cfg(test)]
mod tests {
    use super::*;

    use crate::{CheckResult, Map, ResourceType, ValidationFailure};

    struct EmptyProvider;

    impl Provider for EmptyProvider {
        fn get_version(&self) -> String {
            String::new()
        }
        fn get_unpinned_version_warning(&self) -> &'static str {
            ""
        }
        fn get_schema(&self) -> String {
            String::new()
        }
        fn check_config(&self, _: &Map) -> Vec<ValidationFailure> {
            Vec::new()
        }
        fn apply_config(&self, _: &Map) -> anyhow::Result<()> {
            Ok(())
        }
        fn get_resource_type(&self, token: &str) -> anyhow::Result<&dyn ResourceType> {
            anyhow::bail!("unknown type `{token}`")
        }
        fn invoke_function(&self, _: &RequestContext, token: &str, _: &Map) -> anyhow::Result<CheckResult> {
            anyhow::bail!("unknown function `{token}`")
        }
    }

    #[tokio::test]
    async fn panic_fails_only_its_own_request() {
        let service = ProviderService::new(Arc::new(EmptyProvider), LogBuffer::default());
        let context = service.create_context(String::new(), 0.0, Secrets::default());
        let (panicked, other) = tokio::join!(
            service.run_blocking::<()>(&context, |_, _| panic!("oops")),
            service.run_blocking(&context, |_, _| Ok(1))
        );
        let message = panicked.unwrap_err().message().to_owned();
        assert!(message.starts_with("the provider has a bug") && message.contains("oops"), "{message}");
        assert_eq!([other.unwrap(), service.run_blocking(&context, |_, _| Ok(2)).await.unwrap()], [1, 2]);
    }
}
