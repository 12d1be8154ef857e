//! Generates an `ObjectSchema` from a struct, with the conversions to and from property values.

use darling::ast::Data;
use darling::util::Flag;
use darling::{Error, FromDeriveInput, FromField};
use heck::ToLowerCamelCase;
use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote};
use syn::ext::IdentExt;
use syn::{Attribute, DeriveInput, GenericArgument, Ident, PathArguments, Type, Visibility};

use crate::extract_doc_comment;

#[derive(FromDeriveInput)]
#[darling(forward_attrs(doc), supports(struct_named))]
struct StructInput {
    ident: Ident,
    vis: Visibility,
    attrs: Vec<Attribute>,
    data: Data<(), FieldInput>,
}

#[derive(FromField)]
#[darling(attributes(property), forward_attrs(doc))]
struct FieldInput {
    ident: Option<Ident>,
    ty: Type,
    attrs: Vec<Attribute>,

    // The field's role. Exactly one of these must be set.
    free: Flag,
    live: Flag,
    migrate: Flag,
    restart: Flag,
    replace: Flag,
    part: Flag,
    argument: Flag,
    output: Flag,
    private: Flag,

    /// The key in the state, which a `private` field must give so that no rename changes it.
    stored_as: Option<String>,
    xml: Option<String>,
    implied: Option<String>,
    observed: Flag,
    anchor: Flag,
    #[darling(multiple)]
    sets: Vec<String>,
    #[darling(multiple)]
    resets: Vec<String>,
    default: Option<String>,
    unset: Option<String>,
    one_of: Option<String>,
    same_as: Option<String>,
    secret: Flag,
    key: Flag,
    part_of_key: Flag,
    keep: Flag,
    generated: Flag,
    shared: Flag,
    at_creation: Flag,
}

pub fn expand_struct(input: &DeriveInput) -> darling::Result<TokenStream> {
    let StructInput { ident, vis, attrs, data } = StructInput::from_derive_input(input)?;
    let fields = data.take_struct().map(|data| data.fields).unwrap_or_default();
    let declarations = fields.iter().map(FieldInput::generate_declaration).collect::<Result<Vec<_>, _>>()?;
    let decoded = fields.iter().enumerate().map(|(index, field)| field.generate_decoder(index));
    let encoded = fields.iter().map(FieldInput::generate_encoder);
    let doc = extract_doc_comment(&attrs);
    let keys_type = format_ident!("{ident}Keys");
    let idents: Vec<_> = fields.iter().map(|field| &field.ident).collect();
    let keys = fields.iter().map(FieldInput::get_key);
    Ok(quote! {
        #[allow(dead_code)]
        #vis struct #keys_type { #(pub #idents: &'static str),* }

        impl #ident {
            /// The property key of each field.
            #[allow(dead_code)]
            #vis const KEYS: #keys_type = #keys_type { #(#idents: #keys),* };
        }

        impl ::property_schema::PropertyObject for #ident {
            const SCHEMA: &'static ::property_schema::ObjectSchema = &::property_schema::ObjectSchema {
                name: stringify!(#ident),
                doc: #doc,
                fields: &[#(#declarations),*],
            };

            fn from_map(map: &::pulumi_provider::Map) -> Option<Self> {
                Some(Self { #(#decoded),* })
            }

            fn to_map(&self) -> ::pulumi_provider::Map {
                let mut map = ::pulumi_provider::Map::new();
                #(#encoded)*
                map
            }
        }

        impl ::property_schema::PropertyType for #ident {
            const TYPE: ::property_schema::Type = ::property_schema::Type::Object(<Self as ::property_schema::PropertyObject>::SCHEMA);

            fn from_value(value: &::pulumi_provider::Value) -> Option<Self> {
                match value {
                    ::pulumi_provider::Value::Object(map) => ::property_schema::PropertyObject::from_map(map),
                    _ => None,
                }
            }

            fn to_value(&self) -> ::pulumi_provider::Value {
                ::pulumi_provider::Value::Object(::property_schema::PropertyObject::to_map(self))
            }
        }
    })
}

impl FieldInput {
    fn get_key(&self) -> String {
        let derive_key = || self.ident.iter().map(|ident| ident.unraw().to_string().to_lower_camel_case()).collect();
        self.stored_as.clone().unwrap_or_else(derive_key)
    }

    /// The `T` of an `Option<T>`.
    fn get_option_inner_type(&self) -> Option<&Type> {
        let Type::Path(path) = &self.ty else { return None };
        let segment = path.path.segments.last().filter(|segment| segment.ident == "Option")?;
        let PathArguments::AngleBracketed(generics) = &segment.arguments else { return None };
        match generics.args.first()? {
            GenericArgument::Type(inner) => Some(inner),
            _ => None,
        }
    }

    fn generate_role(&self) -> darling::Result<TokenStream> {
        let input = |impact| quote!(Input(::property_schema::ChangeImpact::#impact));
        let roles = [
            (self.free, input(quote!(Free))),
            (self.live, input(quote!(Live))),
            (self.migrate, input(quote!(Migrate))),
            (self.restart, input(quote!(Restart))),
            (self.replace, input(quote!(Replace))),
            (self.part, quote!(Part)),
            (self.argument, quote!(Argument)),
            (self.output, quote!(Output)),
            (self.private, quote!(Private)),
        ];
        let mut present_roles = roles.into_iter().filter(|(flag, _)| flag.is_present());
        match (present_roles.next(), present_roles.next()) {
            (Some((_, role)), None) => Ok(quote!(::property_schema::Role::#role)),
            _ => Err(Error::custom(
                "give exactly one of `free`, `live`, `migrate`, `restart`, `replace`, `part`, `argument`, `output` and `private`",
            )
            .with_span(&self.ident)),
        }
    }

    fn generate_declaration(&self) -> darling::Result<TokenStream> {
        // Pulumi hides keys with this prefix from diffs.
        if self.private.is_present() != self.get_key().starts_with("__") {
            return Err(Error::custom("give `private` together with `stored_as = \"__key\"`").with_span(&self.ident));
        }
        let (name, doc, role) = (self.get_key(), extract_doc_comment(&self.attrs), self.generate_role()?);
        let ty = self.get_option_inner_type().unwrap_or(&self.ty);
        let optional = self.get_option_inner_type().is_some();
        let Self { sets, resets, .. } = self;
        let [xml, implied, default, unset, one_of, same_as] =
            [&self.xml, &self.implied, &self.default, &self.unset, &self.one_of, &self.same_as].map(quote_option);
        let [observed, anchor, secret, key, part_of_key, keep, generated, shared, at_creation] = [
            self.observed,
            self.anchor,
            self.secret,
            self.key,
            self.part_of_key,
            self.keep,
            self.generated,
            self.shared,
            self.at_creation,
        ]
        .map(|flag| flag.is_present());
        Ok(quote! {
            ::property_schema::Field {
                name: #name, doc: #doc, ty: <#ty as ::property_schema::PropertyType>::TYPE, role: #role,
                optional: #optional, default: #default, unset: #unset, secret: #secret,
                xml: #xml, implied: #implied, observed: #observed, anchor: #anchor, sets: &[#(#sets),*], resets: &[#(#resets),*],
                one_of: #one_of, same_as: #same_as, key: #key, keep: #keep, generated: #generated,
                part_of_key: #part_of_key, shared: #shared, at_creation: #at_creation,
            }
        })
    }

    fn generate_decoder(&self, index: usize) -> TokenStream {
        let (ident, name) = (&self.ident, self.get_key());
        let decoded = quote!(map.get(#name).and_then(::property_schema::PropertyType::from_value));
        if self.get_option_inner_type().is_some() {
            quote!(#ident: #decoded)
        } else if self.output.is_present() || self.private.is_present() {
            quote!(#ident: #decoded.unwrap_or_default())
        } else {
            let default =
                quote!(::property_schema::PropertyType::from_value(&Self::SCHEMA.fields[#index].get_default_value()?));
            quote!(#ident: #decoded.or_else(|| #default)?)
        }
    }

    fn generate_encoder(&self) -> TokenStream {
        let (ident, name) = (&self.ident, self.get_key());
        let insert = quote!(map.insert(#name.to_owned(), ::property_schema::PropertyType::to_value(value)););
        match self.get_option_inner_type() {
            Some(_) => quote!(if let Some(value) = &self.#ident { #insert }),
            None => quote!(let value = &self.#ident; #insert),
        }
    }
}

fn quote_option(value: &Option<impl ToTokens>) -> TokenStream {
    match value {
        Some(value) => quote!(Some(#value)),
        None => quote!(None),
    }
}
