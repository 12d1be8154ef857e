//! Pulumi's plugin protocol, independent of libvirt.
//!
//! The service unwraps the secrets in each request, passes plain values to a [`Provider`], and wraps the secrets in the
//! response again.

mod context;
mod deferred;
mod diff;
mod logging;
mod path;
mod provider;
mod secrets;
mod server;
mod service;
mod state;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
mod value;
mod wire;

pub use context::{RequestContext, get_resource_name, run_without_engine};
pub use path::{Path, PathSegment};
pub use provider::{
    CheckResult, DiffKind, NamingStrategy, PropertyDifference, Provider, ReadResult, ResourceDiff, ResourceOutputs,
    ResourceType, StoredState, ValidationFailure,
};
pub use secrets::has_url_password;
pub use server::serve_provider;
pub use value::{Map, Value};

#[allow(clippy::enum_variant_names, reason = "the protocol's own names")]
mod proto {
    tonic::include_proto!("pulumirpc");
}
