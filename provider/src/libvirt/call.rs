//! Runs libvirt calls in `tracing` spans.
//!
//! The only field is `operation`. It is `&'static str`, so it cannot contain XML, a secret or an input value. Getters
//! that the client library serves from memory, such as an object's name, have no span.

use anyhow::Result;
use virt::error::Error;

use super::error::LibvirtResultExt;

/// Runs `call` in a span labelled `operation`, which also completes "could not …" in the error.
pub fn call_libvirt<T>(operation: &'static str, call: impl FnOnce() -> Result<T, Error>) -> Result<T> {
    trace_call(operation, || call().add_context(operation))
}

/// Runs `call` in a span labelled `operation`, and returns its result unchanged.
pub fn trace_call<T>(operation: &'static str, call: impl FnOnce() -> T) -> T {
    tracing::debug_span!("libvirt", operation).in_scope(call)
}
