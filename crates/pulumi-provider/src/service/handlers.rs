//! The handler of each gRPC method.

use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};
use tracing::Span;

use super::{ProviderService, log_error};
use crate::proto::check_request::autonaming_options::Mode;
use crate::proto::resource_provider_server::ResourceProvider;
use crate::proto::*;
use crate::secrets::{Secrets, has_url_password};
use crate::state::{DecodedState, create_partial_failure};
use crate::wire::PropertyBag;
use crate::{
    DiffKind, NamingStrategy, PropertyDifference, Provider, RequestContext, ResourceDiff, ResourceOutputs,
    ValidationFailure, Value,
};

type RpcResult<T> = Result<Response<T>, Status>;

/// The engine prints a failure's `property` with its unredacted value, and cannot resolve a nested path. So the path is
/// prepended to `reason` unless it names a top-level scalar that is not secret.
fn to_check_failures(failures: Vec<ValidationFailure>, inputs: &PropertyBag) -> Vec<CheckFailure> {
    let to_check_failure = |ValidationFailure { path, reason }| {
        let reason = inputs.secrets.redact_message(&reason);
        let is_printable = path.as_segments().len() == 1
            && path.get_value(&inputs.values).is_some_and(|value| {
                matches!(value, Value::Text(_) | Value::Number(_) | Value::Bool(_))
                    && !inputs.secrets.is_secret(&path, value)
            });
        let (property, reason) = match path.to_string() {
            path if is_printable || path.is_empty() => (path, reason),
            path => (String::new(), format!("{path}: {reason}")),
        };
        CheckFailure { property, reason }
    };
    failures.into_iter().map(to_check_failure).collect()
}

/// An update for each input that has become secret while its stored output is still plaintext.
fn diff_newly_secret_inputs(new_inputs: &PropertyBag, state: &DecodedState) -> Vec<PropertyDifference> {
    let plaintext_paths = new_inputs.secrets.paths().filter(|path| {
        path.get_value(&state.stored.outputs).is_some()
            && !state.output_secrets.paths().any(|marked| path.is_within(marked))
    });
    let to_update = |path: &crate::Path| PropertyDifference {
        path: path.clone(),
        kind: DiffKind::Update,
        requires_replacement: false,
    };
    plaintext_paths.map(to_update).collect()
}

fn to_invalid_argument(error: anyhow::Error) -> Status {
    Status::invalid_argument(format!("{error:#}"))
}

#[tonic::async_trait]
impl ResourceProvider for ProviderService {
    async fn handshake(&self, request: Request<ProviderHandshakeRequest>) -> RpcResult<ProviderHandshakeResponse> {
        self.connect_engine(&request.get_ref().engine_address).map_err(to_invalid_argument).inspect_err(log_error)?;
        Ok(Response::new(ProviderHandshakeResponse { accept_secrets: true, supports_autonaming_configuration: true }))
    }

    async fn attach(&self, request: Request<PluginAttach>) -> RpcResult<()> {
        self.connect_engine(&request.get_ref().address).map_err(to_invalid_argument).inspect_err(log_error)?;
        Ok(Response::new(()))
    }

    async fn get_plugin_info(&self, _: Request<()>) -> RpcResult<PluginInfo> {
        let version = self.provider.get_version();
        Ok(Response::new(PluginInfo { version }))
    }

    async fn get_schema(&self, _: Request<GetSchemaRequest>) -> RpcResult<GetSchemaResponse> {
        let schema = self.provider.get_schema();
        Ok(Response::new(GetSchemaResponse { schema }))
    }

    async fn check_config(&self, request: Request<CheckRequest>) -> RpcResult<CheckResponse> {
        let CheckRequest { urn, news, .. } = request.into_inner();
        let mut inputs = news.unwrap_or_default();
        if !inputs.fields.contains_key("version") {
            // The engine loads the stored version for `refresh` and `destroy`, and without one the latest of any author.
            inputs.fields.insert("version".into(), self.provider.get_version().into());
            let warn_unpinned = |provider: &dyn Provider, context: &RequestContext| {
                context.log_warning(provider.get_unpinned_version_warning());
                Ok(())
            };
            self.run_blocking(&self.create_context(urn, 0.0, Secrets::default()), warn_unpinned).await?;
        }
        let mut config = PropertyBag::from_wire(Some(inputs));
        let failures = self.provider.check_config(&config.values);
        // Settings arrive without their secret markers, so no value is passed for printing.
        let failures = to_check_failures(failures, &PropertyBag::default());
        // A `user:password@host` value can lack a scheme.
        let has_credentials =
            |value: &Value| value.as_text().is_some_and(|text| has_url_password(&format!("://{text}")));
        let credential_paths =
            config.values.iter().filter(|(_, value)| has_credentials(value)).map(|(name, _)| name.as_str().into());
        config.secrets = config.secrets.to_paths_only().with_paths(credential_paths.collect());
        Ok(Response::new(CheckResponse { inputs: Some(config.to_wire()), failures }))
    }

    /// Never requests replacement: the engine would replace every resource without calling its `Diff`.
    async fn diff_config(&self, request: Request<DiffRequest>) -> RpcResult<DiffResponse> {
        let request = request.into_inner();
        let old = PropertyBag::from_wire(request.old_inputs.or(request.olds));
        let diff = ResourceDiff::from_inputs(&old.values, &PropertyBag::from_wire(request.news).values);
        Ok(Response::new(diff.into_response()))
    }

    async fn configure(&self, request: Request<ConfigureRequest>) -> RpcResult<ConfigureResponse> {
        let config = PropertyBag::from_wire(request.into_inner().args);
        let configured = self.provider.apply_config(&config.values);
        configured
            .map_err(|error| Status::invalid_argument(config.secrets.redact_message(&format!("{error:#}"))))
            .inspect_err(log_error)?;
        *self.config_secrets.lock() = config.secrets;
        *self.cancellation_token.lock() = CancellationToken::new();
        self.deferred_checks.lock().clear();
        Ok(Response::new(ConfigureResponse {
            accept_secrets: true,
            supports_preview: true,
            supports_autonaming_configuration: true,
        }))
    }

    async fn check(&self, request: Request<CheckRequest>) -> RpcResult<CheckResponse> {
        let request = request.into_inner();
        // A replacement is checked as a new resource, with no old inputs.
        let state = request
            .olds
            .filter(|old_inputs| !old_inputs.fields.is_empty())
            .map(|old_inputs| DecodedState::from_wire(String::new(), Some(old_inputs), request.old_outputs));
        let lacks_outputs = state.as_ref().is_some_and(|state| state.stored.outputs.is_empty());
        let old_secrets = state.as_ref().map(DecodedState::get_secrets).unwrap_or_default();
        let naming = match request.autonaming {
            None => NamingStrategy::Random(request.random_seed),
            Some(options) => match options.mode() {
                Mode::Propose => NamingStrategy::Proposed(options.proposed_name),
                Mode::Enforce => NamingStrategy::Enforced(options.proposed_name),
                Mode::Disable => NamingStrategy::Disabled,
            },
        };
        let PropertyBag { values, secrets } = PropertyBag::from_wire(request.news);
        let context = self.create_context(request.urn, 0.0, secrets.clone().with_texts_of(&old_secrets));
        // Inputs that are secret by their schema are not marked until this request returns.
        let _schema_secrets =
            self.log.register_secrets(self.mark_schema_secrets(&context, values.clone(), Secrets::default()).secrets);
        let checked = self.run_on_resource(&context, move |resource, context| {
            resource.check_resource(context, state.as_ref().map(|state| &state.stored), values, naming)
        });
        let checked = checked.await?;
        if lacks_outputs && checked.failures.is_empty() {
            self.deferred_checks.lock().insert(context.urn().to_owned());
        }
        let inputs = self.mark_schema_secrets(&context, checked.values, secrets.with_texts_of(&old_secrets));
        Ok(Response::new(CheckResponse {
            failures: to_check_failures(checked.failures, &inputs),
            inputs: Some(self.encode_inputs(&context, inputs.values, &inputs.secrets)),
        }))
    }

    async fn diff(&self, request: Request<DiffRequest>) -> RpcResult<DiffResponse> {
        let request = request.into_inner();
        let state = DecodedState::from_wire(request.id, request.old_inputs, request.olds);
        let new_inputs = PropertyBag::from_wire(request.news);
        let secrecy_differences = diff_newly_secret_inputs(&new_inputs, &state);
        let context = self.create_context(request.urn, 0.0, state.get_secrets().with_texts_of(&new_inputs.secrets));
        let is_check_deferred = self.deferred_checks.lock().remove(context.urn());
        let diff = self.run_on_resource(&context, move |resource, context| {
            if is_check_deferred {
                // The inputs have their `name` from the first check.
                let checked = resource.check_resource(
                    context,
                    Some(&state.stored),
                    new_inputs.values.clone(),
                    NamingStrategy::Disabled,
                )?;
                ValidationFailure::ensure_no_failures(&checked.failures)?;
            }
            resource.diff_resource(context, &state.stored, &new_inputs.values)
        });
        let mut diff = diff.await?;
        if !diff.rewrites_state {
            diff.differences.extend(secrecy_differences);
        }
        Ok(Response::new(diff.into_response()))
    }

    async fn create(&self, request: Request<CreateRequest>) -> RpcResult<CreateResponse> {
        let CreateRequest { urn, properties, timeout, preview } = request.into_inner();
        let (id, properties) = self.create_or_update(urn, timeout, preview, None, properties).await?;
        Ok(Response::new(CreateResponse { id, properties }))
    }

    async fn update(&self, request: Request<UpdateRequest>) -> RpcResult<UpdateResponse> {
        let UpdateRequest { id, urn, olds, news, timeout, preview, old_inputs } = request.into_inner();
        let state = DecodedState::from_wire(id, old_inputs, olds);
        let (_, properties) = self.create_or_update(urn, timeout, preview, Some(state), news).await?;
        Ok(Response::new(UpdateResponse { properties }))
    }

    async fn read(&self, request: Request<ReadRequest>) -> RpcResult<ReadResponse> {
        let request = request.into_inner();
        let state = DecodedState::from_wire(request.id, request.inputs, request.properties);
        let context = self.create_context(request.urn, request.timeout, state.get_secrets());
        let input_secrets = state.input_secrets.clone();
        // Matching the texts of other resources' entries would mark every value with the same name or address as
        // secret.
        let output_secrets = state.output_secrets.to_paths_only().with_paths_and_texts_of(&input_secrets);
        let (is_incomplete, declared_inputs) = (state.stored.is_incomplete, state.stored.inputs.clone());
        let read_result =
            self.run_on_resource(&context, move |resource, context| resource.read_resource(context, &state.stored));
        let Some(read_result) = read_result.await? else {
            return Ok(Response::new(ReadResponse::default()));
        };
        let ResourceOutputs { id, outputs } = read_result.object;
        let outputs = self.encode_outputs(&context, &declared_inputs, outputs, &output_secrets);
        let inputs = self.mark_schema_secrets(&context, read_result.inputs, input_secrets).to_wire();
        // After a successful response, the engine would drop the pending update.
        if is_incomplete {
            let reason = "its last create or update did not finish; the next `pulumi up` tries again";
            return Err(create_partial_failure(id, inputs, outputs, reason.to_owned()));
        }
        Ok(Response::new(ReadResponse { id, properties: Some(outputs), inputs: Some(inputs) }))
    }

    async fn delete(&self, request: Request<DeleteRequest>) -> RpcResult<()> {
        self.cleanups.run_pending().await;
        let request = request.into_inner();
        let state = DecodedState::from_wire(request.id, request.old_inputs, request.properties);
        let context = self.create_context(request.urn, request.timeout, state.get_secrets());
        let deleted =
            self.run_on_resource(&context, move |resource, context| resource.delete_resource(context, &state.stored));
        deleted.await.map(Response::new)
    }

    async fn invoke(&self, request: Request<InvokeRequest>) -> RpcResult<InvokeResponse> {
        let InvokeRequest { tok: token, args } = request.into_inner();
        Span::current().record("function", &token);
        let args = PropertyBag::from_wire(args);
        let context = self.create_context(String::new(), 0.0, args.secrets.clone());
        let values = args.values.clone();
        let result =
            self.run_blocking(&context, move |provider, context| provider.invoke_function(context, &token, &values));
        let result = result.await?;
        Ok(Response::new(InvokeResponse {
            r#return: Some(self.encode_outputs(&context, &args.values, result.values, &args.secrets)),
            failures: to_check_failures(result.failures, &args),
        }))
    }

    async fn cancel(&self, _: Request<()>) -> RpcResult<()> {
        self.cancellation_token.lock().cancel();
        // The engine also sends `Cancel` at the end of every run, while it still displays messages.
        self.flush_log().await;
        Ok(Response::new(()))
    }
}
