//! Generates Pulumi's package schema from object schemas.

use std::collections::BTreeMap;

use serde_json::{Map as Object, Value as Json, json};

use crate::{ChangeImpact, EnumSchema, Field, ObjectSchema, Role, Type};

#[derive(Clone, Copy, PartialEq)]
pub enum PropertyDirection {
    Inputs,
    Outputs,
}

/// Describes properties, and collects the named types that they refer to.
pub struct SchemaBuilder {
    package: &'static str,
    pub types: BTreeMap<String, Json>,
}

impl SchemaBuilder {
    pub fn new(package: &'static str) -> Self {
        Self { package, types: BTreeMap::new() }
    }

    /// `libvirt:index/domain:Domain` for `Domain`.
    pub fn format_token(package: &str, name: &str) -> String {
        let (initial, rest) = name.split_at(name.ceil_char_boundary(1));
        format!("{package}:index/{}{rest}:{name}", initial.to_lowercase())
    }

    /// An object type with the input or output fields of `schema`, and the names of the required ones.
    pub fn build_object_type(&mut self, schema: &ObjectSchema, side: PropertyDirection) -> Json {
        self.build_filtered_type(schema, side, |_| true)
    }

    /// The result of a function that reports some of a resource's outputs.
    pub fn build_result_type(&mut self, schema: &ObjectSchema, is_reported: fn(&Field) -> bool) -> Json {
        self.build_filtered_type(schema, PropertyDirection::Outputs, is_reported)
    }

    fn build_filtered_type(
        &mut self,
        schema: &ObjectSchema,
        side: PropertyDirection,
        is_selected: fn(&Field) -> bool,
    ) -> Json {
        let fields = schema.fields.iter().filter(|field| is_selected(field)).filter(|field| match side {
            PropertyDirection::Inputs => field.is_input(),
            PropertyDirection::Outputs => matches!(field.role, Role::Input(_) | Role::Part | Role::Output),
        });
        let is_always_present = |field: &&Field| match side {
            PropertyDirection::Inputs => field.is_required(),
            PropertyDirection::Outputs => {
                field.is_required() || field.keep || (field.role == Role::Output && !field.optional)
            }
        };
        let required: Vec<_> = fields.clone().filter(is_always_present).map(|field| field.name).collect();
        let properties: Object<_, _> =
            fields.map(|field| (field.name.to_owned(), self.build_property(schema, field, side))).collect();
        json!({"type": "object", "properties": properties, "required": required})
    }

    fn build_property(&mut self, schema: &ObjectSchema, field: &'static Field, side: PropertyDirection) -> Json {
        let mut property = self.build_type_reference(&field.ty, side);
        property["description"] = describe_field(schema, field).into();
        if field.secret {
            property["secret"] = true.into();
        }
        property
    }

    fn build_type_reference(&mut self, ty: &Type, side: PropertyDirection) -> Json {
        let (name, definition) = match ty {
            Type::Bool => return json!({"type": "boolean"}),
            Type::Integer { .. } => return json!({"type": "integer"}),
            Type::Number => return json!({"type": "number"}),
            Type::Text(_) => return json!({"type": "string"}),
            Type::List(item) => return json!({"type": "array", "items": self.build_type_reference(item, side)}),
            Type::Map(item) => {
                return json!({"type": "object", "additionalProperties": self.build_type_reference(item, side)});
            }
            Type::Enum(enum_schema) => (enum_schema.name.to_owned(), build_enum_type(enum_schema)),
            Type::Object(schema) => {
                // An object with output-only fields has a second type for its outputs.
                let has_inputs = schema.iter_inputs().next().is_some();
                let (suffix, side) = match side {
                    _ if !has_inputs => ("", PropertyDirection::Outputs),
                    PropertyDirection::Outputs if has_extra_outputs(schema) => ("State", side),
                    _ => ("", PropertyDirection::Inputs),
                };
                let mut definition = self.build_object_type(schema, side);
                definition["description"] = schema.doc.into();
                (format!("{}{suffix}", schema.name), definition)
            }
        };
        // With a file name in its token, `pulumi import` would generate a wrong TypeScript name for an enum.
        let module = if matches!(ty, Type::Enum(_)) { "index".to_owned() } else { format!("index/{name}") };
        let token = format!("{}:{module}:{name}", self.package);
        let reference = json!({"$ref": format!("#/types/{token}")});
        self.types.insert(token, definition);
        reference
    }
}

fn has_extra_outputs(schema: &ObjectSchema) -> bool {
    schema.fields.iter().any(|field| field.role == Role::Output || (field.keep && field.key))
}

fn build_enum_type(enum_schema: &EnumSchema) -> Json {
    let values = enum_schema
        .variants
        .iter()
        .map(|variant| json!({"name": variant.name, "value": variant.text, "description": variant.doc}));
    json!({"type": "string", "description": enum_schema.doc, "enum": values.collect::<Vec<_>>()})
}

/// A field's description, then its default and its change impact, each on a line that `doc-gen` parses into a column.
fn describe_field(schema: &ObjectSchema, field: &'static Field) -> String {
    let summary = match field.ty {
        Type::Text(syntax) if field.doc.is_empty() => syntax.doc,
        Type::Enum(enum_schema) if field.doc.is_empty() => enum_schema.doc,
        _ => field.doc,
    };
    if !field.is_input() {
        return summary.to_owned();
    }
    let mut notes = vec![match (field.unset, field.default.or(field.implied)) {
        (Some(description), _) => format!("Default: {description}."),
        (None, Some(value)) => format!("Default: `{value}`."),
        (None, None) if field.optional => "Default: none.".to_owned(),
        (None, None) => "Required.".to_owned(),
    }];
    let conflicting_names: Vec<_> =
        schema.iter_conflicting_fields(field).map(|other| format!("`{}`", other.name)).collect();
    if !conflicting_names.is_empty() {
        notes.push(format!("Excludes {}.", conflicting_names.join(" and ")));
    }
    if let Role::Input(impact) = field.role {
        let subject = match field.ty {
            Type::List(Type::Object(_)) => "Cost of adding or removing an item",
            Type::Object(_) if field.anchor => "Cost of adding or removing it",
            _ => "Cost of change",
        };
        notes.push(match (field.ty, impact) {
            (Type::Object(inner), _) if !inner.has_parts() && !field.anchor => format!("{subject}: see each field."),
            (_, ChangeImpact::Free) => format!("{subject}: none."),
            (_, ChangeImpact::Live) => format!("{subject}: live."),
            (_, ChangeImpact::Migrate) => format!("{subject}: a migration."),
            (_, ChangeImpact::Restart) => format!("{subject}: a restart."),
            (_, ChangeImpact::Replace) => format!("{subject}: replacement."),
        });
    }
    if field.role == Role::Part {
        notes.push("Cost of change: that of the input that holds it.".to_owned());
    }
    if field.keep {
        notes.push("Removing it keeps the present value.".to_owned());
    }
    format!("{summary}\n\n{}", notes.join("\n"))
}
