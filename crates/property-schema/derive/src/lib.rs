//! `#[derive(PropertyType)]`: generates an `ObjectSchema` from a struct, and an `EnumSchema` from a fieldless enum.
//!
//! The options of `#[property(...)]` are the fields of `property_schema::Field`, and are described there.

mod enums;
mod structs;

use proc_macro::TokenStream;
use syn::{Attribute, Data, DeriveInput, Expr, ExprLit, Lit, Meta, parse_macro_input};

#[proc_macro_derive(PropertyType, attributes(property))]
pub fn derive_property_type(input: TokenStream) -> TokenStream {
    let input = parse_macro_input!(input as DeriveInput);
    let expanded = match input.data {
        Data::Enum(_) => enums::expand_enum(&input),
        _ => structs::expand_struct(&input),
    };
    expanded.unwrap_or_else(darling::Error::write_errors).into()
}

/// The text of a doc comment.
fn extract_doc_comment(attrs: &[Attribute]) -> String {
    let lines = attrs.iter().filter_map(|attr| match &attr.meta {
        Meta::NameValue(doc) => match &doc.value {
            Expr::Lit(ExprLit { lit: Lit::Str(line), .. }) => Some(line.value()),
            _ => None,
        },
        _ => None,
    });
    let unindented = lines.map(|line| line.strip_prefix(' ').unwrap_or(&line).to_owned());
    unindented.collect::<Vec<_>>().join("\n")
}
