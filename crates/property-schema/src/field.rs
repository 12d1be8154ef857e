//! The schema of an object and of its fields.

use pulumi_provider::{Map, Path, Value};

use crate::Type;

pub struct ObjectSchema {
    pub name: &'static str,
    pub doc: &'static str,
    pub fields: &'static [Field],
}

/// The options of `#[property(...)]`, with the field's name, doc comment and type.
pub struct Field {
    pub name: &'static str,
    /// The field's effect. When empty, its type's description is used.
    pub doc: &'static str,
    pub ty: Type,
    pub role: Role,
    /// Declared as an `Option`.
    pub optional: bool,
    /// The default for a new object: the literal text for strings and enums, or JSON for other types.
    pub default: Option<&'static str>,
    /// Describes the behavior when the input is omitted, if there is no constant default.
    pub unset: Option<&'static str>,
    pub secret: bool,

    /// The value's location in the XML, in the syntax of the provider's `xml::xpath` module.
    pub xml: Option<&'static str>,
    /// libvirt's default when the XML has no value, in the same format as `default`.
    pub implied: Option<&'static str>,
    /// The resource's own code reads the value back. An input with neither this nor `xml` exists only in Pulumi's
    /// state, and cannot drift.
    pub observed: bool,
    /// The attribute's element is invalid without it, and is removed with it. For an object: its element exists if and
    /// only if the input is set, even to `{}`.
    pub anchor: bool,
    /// Constants that are written with the value, each as `location=text`.
    pub sets: &'static [&'static str],
    /// Elements that described the old value, and are removed when it changes.
    pub resets: &'static [&'static str],

    /// The name of a group of mutually exclusive fields.
    pub one_of: Option<&'static str>,
    /// An output whose value is an alternative representation of this field's.
    pub same_as: Option<&'static str>,
    /// Identifies an item of a list. Keys are tried in the order of their declaration.
    pub key: bool,
    /// Items that differ in this field's value or presence never match, even if their keys do.
    pub part_of_key: bool,
    /// The object always has a value, so removing the input keeps the current one.
    pub keep: bool,
    /// An auto-generated value, which an import omits.
    pub generated: bool,
    /// A list that other clients also add to. Only its declared items are managed.
    pub shared: bool,
    /// Applies only when the object is created.
    pub at_creation: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// An input of a resource, and an output too.
    Input(ChangeImpact),
    /// An input in a type that several inputs share. It has the change impact of the input that contains it.
    Part,
    /// An argument of a function, or a setting of the provider.
    Argument,
    Output,
    /// Stored in the state and omitted from the schema.
    Private,
}

/// What a change to an input requires, in order of increasing disruption.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ChangeImpact {
    /// The running object is not affected.
    Free,
    Live,
    /// The object moves to another host or volume, with its content.
    Migrate,
    Restart,
    Replace,
}

impl Field {
    pub fn is_input(&self) -> bool {
        matches!(self.role, Role::Input(_) | Role::Part | Role::Argument)
    }

    pub fn is_required(&self) -> bool {
        self.is_input() && !self.optional && self.default.is_none()
    }

    /// Whether a read reports this field's value.
    pub fn is_read_back(&self) -> bool {
        self.xml.is_some() || self.observed || !self.is_input()
    }

    /// The schema of an `anchor` object, which is added and removed as a unit, like a device.
    pub fn get_anchor_schema(&self) -> Option<&'static ObjectSchema> {
        match self.ty {
            Type::Object(schema) if self.anchor => Some(schema),
            _ => None,
        }
    }

    pub fn get_impact(&self) -> ChangeImpact {
        match self.role {
            Role::Input(impact) => impact,
            _ => ChangeImpact::Free,
        }
    }

    pub fn get_default_value(&self) -> Option<Value> {
        self.default.map(|text| self.parse_constant(text))
    }

    pub fn get_implied_value(&self) -> Option<Value> {
        self.implied.map(|text| self.parse_constant(text))
    }

    fn parse_constant(&self, text: &str) -> Value {
        match self.ty {
            Type::Text(_) | Type::Enum(_) => text.into(),
            _ => serde_json::from_str::<serde_json::Value>(text)
                .expect("`default` and `implied` must be valid JSON")
                .into(),
        }
    }

    /// Whether `current`, the fields of an existing object, already satisfies the `desired` value of this field.
    pub fn is_satisfied(&self, desired: &Value, current: &Map) -> bool {
        let names = [Some(self.name), self.same_as].into_iter().flatten();
        names.filter_map(|name| current.get(name)).any(|current| self.ty.is_satisfied(desired, current))
    }
}

impl ObjectSchema {
    pub fn iter_inputs(&self) -> impl Iterator<Item = &'static Field> + Clone + use<> {
        self.fields.iter().filter(|field| field.is_input())
    }

    pub fn has_parts(&self) -> bool {
        self.fields.iter().any(|field| field.role == Role::Part)
    }

    /// The other members of the field's `one_of` group.
    pub fn iter_conflicting_fields(&self, field: &'static Field) -> impl Iterator<Item = &'static Field> + use<> {
        self.iter_inputs()
            .filter(|other| other.one_of.is_some() && other.one_of == field.one_of && other.name != field.name)
    }

    /// The inputs of a new object, with constant defaults applied recursively.
    pub fn with_defaults(&self, inputs: &Map) -> Map {
        let filled = self.iter_inputs().filter_map(|field| {
            let value = inputs.get(field.name).cloned().or_else(|| field.get_default_value())?;
            Some((field.name.to_owned(), field.ty.map_objects(&value, &ObjectSchema::with_defaults)))
        });
        filled.collect()
    }

    /// The `shared` lists in `outputs` that `inputs` do not declare. The resources that own their items may have marked
    /// them secret.
    pub fn find_undeclared_shared_lists(&self, inputs: &Map, outputs: &Map, path: &Path) -> Vec<Path> {
        let present =
            self.fields.iter().filter_map(|field| Some((field, inputs.get(field.name), outputs.get(field.name)?)));
        let paths = present.flat_map(|(field, declared, current)| match field.ty {
            Type::Object(schema) => schema.find_undeclared_shared_lists(
                declared.unwrap_or(&Value::Null).as_fields(),
                current.as_fields(),
                &path.with_field(field.name),
            ),
            _ if field.shared && declared.is_none() && !current.as_items().is_empty() => {
                vec![path.with_field(field.name)]
            }
            _ => Vec::new(),
        });
        paths.collect()
    }

    /// The values that are secret by their declaration or by their content.
    pub fn find_secret_paths(&self, values: &Map, path: &Path) -> Vec<Path> {
        let present = self.fields.iter().filter_map(|field| Some((field, values.get(field.name)?)));
        let paths = present.flat_map(|(field, value)| match field.secret {
            true => vec![path.with_field(field.name)],
            false => field.ty.find_secret_paths(value, &path.with_field(field.name)),
        });
        paths.collect()
    }
}
