//! Generates an `EnumSchema` from an enum: each variant is one allowed string value.

use darling::ast::Data;
use darling::{FromDeriveInput, FromVariant};
use heck::ToKebabCase;
use proc_macro2::TokenStream;
use quote::quote;
use syn::{Attribute, DeriveInput, Ident};

use crate::extract_doc_comment;

#[derive(FromDeriveInput)]
#[darling(forward_attrs(doc), supports(enum_unit))]
struct EnumInput {
    ident: Ident,
    attrs: Vec<Attribute>,
    data: Data<VariantInput, ()>,
}

#[derive(FromVariant)]
#[darling(attributes(property), forward_attrs(doc))]
struct VariantInput {
    ident: Ident,
    attrs: Vec<Attribute>,
    /// The string value, if it is not the variant's name in kebab case.
    text: Option<String>,
}

pub fn expand_enum(input: &DeriveInput) -> darling::Result<TokenStream> {
    let EnumInput { ident, attrs, data } = EnumInput::from_derive_input(input)?;
    let variants = data.take_enum().unwrap_or_default();
    let idents: Vec<_> = variants.iter().map(|variant| &variant.ident).collect();
    let docs = variants.iter().map(|variant| extract_doc_comment(&variant.attrs));
    let get_text =
        |variant: &VariantInput| variant.text.clone().unwrap_or_else(|| variant.ident.to_string().to_kebab_case());
    let texts: Vec<_> = variants.iter().map(get_text).collect();
    let doc = extract_doc_comment(&attrs);
    Ok(quote! {
        impl ::property_schema::PropertyType for #ident {
            const TYPE: ::property_schema::Type = ::property_schema::Type::Enum(&::property_schema::EnumSchema {
                name: stringify!(#ident),
                doc: #doc,
                variants: &[#(::property_schema::EnumVariant { name: stringify!(#idents), text: #texts, doc: #docs }),*],
            });

            fn from_value(value: &::pulumi_provider::Value) -> Option<Self> {
                match value.as_text()? {
                    #(#texts => Some(Self::#idents),)*
                    _ => None,
                }
            }

            fn to_value(&self) -> ::pulumi_provider::Value {
                ::pulumi_provider::Value::Text(self.to_string())
            }
        }

        impl std::fmt::Display for #ident {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str(match self { #(Self::#idents => #texts),* })
            }
        }
    })
}
