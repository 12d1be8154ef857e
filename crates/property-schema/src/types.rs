//! The types that a field can have, and their Rust counterparts.

use std::collections::BTreeMap;

use pulumi_provider::{Map, Path, Value};

use crate::{ObjectSchema, ScalarSyntax};

#[derive(Clone, Copy)]
pub enum Type {
    Bool,
    Integer {
        min: i64,
        max: i64,
    },
    /// For byte counts, which overflow the `integer` of some SDKs.
    Number,
    Text(&'static ScalarSyntax),
    Enum(&'static EnumSchema),
    List(&'static Type),
    /// Scalars under user-defined keys. It is diffed as a whole, and has no XML location.
    Map(&'static Type),
    Object(&'static ObjectSchema),
}

pub struct EnumSchema {
    pub name: &'static str,
    pub doc: &'static str,
    pub variants: &'static [EnumVariant],
}

pub struct EnumVariant {
    pub name: &'static str,
    pub text: &'static str,
    pub doc: &'static str,
}

/// A Rust type that converts to and from a property value.
pub trait PropertyType: Sized {
    const TYPE: Type;
    fn from_value(value: &Value) -> Option<Self>;
    fn to_value(&self) -> Value;
}

/// A struct with `#[derive(PropertyType)]`.
pub trait PropertyObject: PropertyType {
    const SCHEMA: &'static ObjectSchema;
    /// `None` if a required input is missing.
    fn from_map(map: &Map) -> Option<Self>;
    fn to_map(&self) -> Map;
}

impl Type {
    /// The schema of a list's items, if they are objects.
    pub fn get_item_schema(&self) -> Option<&'static ObjectSchema> {
        match self {
            Self::List(Self::Object(schema)) => Some(schema),
            _ => None,
        }
    }

    /// Whether `current` satisfies `desired`. The comparison is semantic: `2048M` satisfies `2GiB`, and an object may
    /// have additional fields. An unknown `desired` is never satisfied.
    pub fn is_satisfied(&self, desired: &Value, current: &Value) -> bool {
        match (self, desired, current) {
            (_, Value::Unknown, _) => false,
            (Self::Text(syntax), Value::Text(desired), Value::Text(current)) => {
                desired == current || (syntax.is_satisfied_by)(desired, current)
            }
            (Self::List(item), Value::List(desired), Value::List(current)) => {
                desired.len() == current.len()
                    && desired.iter().zip(current).all(|(desired, current)| item.is_satisfied(desired, current))
            }
            (Self::Map(item), Value::Object(desired), Value::Object(current)) => {
                desired.keys().eq(current.keys())
                    && desired
                        .values()
                        .zip(current.values())
                        .all(|(desired, current)| item.is_satisfied(desired, current))
            }
            (Self::Object(schema), Value::Object(desired), Value::Object(current)) => schema
                .iter_inputs()
                .all(|field| desired.get(field.name).is_none_or(|desired| field.is_satisfied(desired, current))),
            _ => desired == current,
        }
    }

    pub fn is_equivalent(&self, a: &Value, b: &Value) -> bool {
        self.is_satisfied(a, b) && self.is_satisfied(b, a)
    }

    /// Applies `transform` to an object, or to each object of a list. Other values are returned unchanged.
    pub fn map_objects(&self, value: &Value, transform: &dyn Fn(&ObjectSchema, &Map) -> Map) -> Value {
        match (self, value) {
            (Self::Object(schema), Value::Object(fields)) => Value::Object(transform(schema, fields)),
            (Self::List(item), Value::List(items)) => {
                Value::List(items.iter().map(|value| item.map_objects(value, transform)).collect())
            }
            _ => value.clone(),
        }
    }

    pub(super) fn find_secret_paths(&self, value: &Value, path: &Path) -> Vec<Path> {
        match (self, value) {
            (Self::Text(syntax), Value::Text(text)) if (syntax.is_secret)(text) => vec![path.clone()],
            (Self::Object(schema), _) => schema.find_secret_paths(value.as_fields(), path),
            (Self::List(item), Value::List(items)) => {
                let get_item_paths = |(index, value)| item.find_secret_paths(value, &path.with_index(index));
                items.iter().enumerate().flat_map(get_item_paths).collect()
            }
            _ => Vec::new(),
        }
    }
}

impl PropertyType for bool {
    const TYPE: Type = Type::Bool;

    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Bool(flag) => Some(*flag),
            _ => None,
        }
    }

    fn to_value(&self) -> Value {
        Value::Bool(*self)
    }
}

/// A byte count. It is exact up to 8 PiB.
impl PropertyType for u64 {
    const TYPE: Type = Type::Number;

    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Number(number) => Some(*number as u64),
            _ => None,
        }
    }

    fn to_value(&self) -> Value {
        Value::Number(*self as f64)
    }
}

impl<T: PropertyType> PropertyType for Vec<T> {
    const TYPE: Type = Type::List(&T::TYPE);

    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::List(items) => items.iter().map(T::from_value).collect(),
            _ => None,
        }
    }

    fn to_value(&self) -> Value {
        Value::List(self.iter().map(T::to_value).collect())
    }
}

impl<T: PropertyType> PropertyType for BTreeMap<String, T> {
    const TYPE: Type = Type::Map(&T::TYPE);

    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Object(items) => {
                items.iter().map(|(name, item)| Some((name.clone(), T::from_value(item)?))).collect()
            }
            _ => None,
        }
    }

    fn to_value(&self) -> Value {
        Value::Object(self.iter().map(|(name, item)| (name.clone(), item.to_value())).collect())
    }
}

/// An integer from `MIN` to `MAX`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Int<const MIN: u32, const MAX: u32>(pub u32);

impl<const MIN: u32, const MAX: u32> PropertyType for Int<MIN, MAX> {
    const TYPE: Type = Type::Integer { min: MIN as i64, max: MAX as i64 };

    fn from_value(value: &Value) -> Option<Self> {
        u64::from_value(value)?.try_into().ok().map(Self)
    }

    fn to_value(&self) -> Value {
        Value::Number(self.0.into())
    }
}
