//! Derives the Pulumi schema, validation, diffs and drift detection from one declaration per field.
//!
//! `#[derive(PropertyType)]` generates an [`ObjectSchema`] from a struct. Everything else here is a pure function of a
//! schema and property values, so it also works on unknown values.

mod diff;
mod field;
mod list_matching;
mod reconcile;
mod scalar;
pub mod schema;
mod types;
mod validation;

pub use diff::{Change, InputDiff};
pub use field::{ChangeImpact, Field, ObjectSchema, Role};
pub use list_matching::match_items;
pub use property_schema_derive::PropertyType;
pub use reconcile::{ReconciledState, hide_list_drift, reconcile_state};
pub use scalar::{Scalar, ScalarSyntax, is_valid_xml_text};
pub use types::{EnumSchema, EnumVariant, Int, PropertyObject, PropertyType, Type};
pub use validation::{PartialInputs, ValidationErrors, validate_properties};
