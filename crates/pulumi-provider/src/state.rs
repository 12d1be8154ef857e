//! Stored state, and the partial state of a failed create or update.
//!
//! After a partial update, the engine stores the old inputs with the new outputs. An update applies the difference from
//! the last applied inputs, so those are stored in the output `__applied`.

use prost::Message;
use prost_types::value::Kind;
use prost_types::{Any, Struct};
use tonic::{Code, Status};

use crate::StoredState;
use crate::proto::ErrorResourceInitFailed;
use crate::secrets::Secrets;
use crate::wire::PropertyBag;

const APPLIED_INPUTS_KEY: &str = "__applied";

#[derive(Default)]
pub struct DecodedState {
    pub stored: StoredState,
    pub input_secrets: Secrets,
    pub output_secrets: Secrets,
}

impl DecodedState {
    pub fn from_wire(id: String, inputs: Option<Struct>, mut outputs: Option<Struct>) -> Self {
        let applied = outputs.as_mut().and_then(|outputs| outputs.fields.remove(APPLIED_INPUTS_KEY));
        let (inputs, is_incomplete) = match applied.and_then(|value| value.kind) {
            Some(Kind::StructValue(applied)) => (Some(applied), true),
            _ => (inputs, false),
        };
        let (inputs, outputs) = (PropertyBag::from_wire(inputs), PropertyBag::from_wire(outputs));
        Self {
            stored: StoredState { id, inputs: inputs.values, outputs: outputs.values, is_incomplete },
            input_secrets: inputs.secrets,
            output_secrets: outputs.secrets,
        }
    }

    pub fn get_secrets(&self) -> Secrets {
        self.input_secrets.clone().with_texts_of(&self.output_secrets)
    }
}

/// The error that makes the engine store a partial state.
pub fn create_partial_failure(id: String, inputs: Struct, mut outputs: Struct, reason: String) -> Status {
    outputs.fields.insert(APPLIED_INPUTS_KEY.to_owned(), Kind::StructValue(inputs.clone()).into());
    let detail =
        ErrorResourceInitFailed { id, properties: Some(outputs), inputs: Some(inputs), reasons: vec![reason.clone()] };
    let code = Code::FailedPrecondition;
    let status = tonic_types::Status {
        code: code.into(),
        message: reason.clone(),
        details: vec![Any {
            type_url: "type.googleapis.com/pulumirpc.ErrorResourceInitFailed".to_owned(),
            value: detail.encode_to_vec(),
        }],
    };
    Status::with_details(code, reason, status.encode_to_vec().into())
}
