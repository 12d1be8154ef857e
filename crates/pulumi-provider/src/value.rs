//! Property values. A null is equivalent to an absent key. Secrecy is tracked separately, by path.

use std::collections::BTreeMap;

use crate::{Path, PathSegment};

pub type Map = BTreeMap<String, Value>;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// Occurs only as an item of a list.
    Null,
    /// Not yet known in a preview. It can resolve to any type.
    Unknown,
    Bool(bool),
    Number(f64),
    Text(String),
    List(Vec<Value>),
    Object(Map),
}

static EMPTY_MAP: Map = Map::new();

impl Value {
    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The items of a list. Any other value has none.
    pub fn as_items(&self) -> &[Value] {
        match self {
            Self::List(items) => items,
            _ => &[],
        }
    }

    pub fn is_known(&self) -> bool {
        let mut is_known = true;
        self.visit_recursively(&Path::default(), &mut |_, value| is_known &= *value != Self::Unknown);
        is_known
    }

    pub fn is_empty_list(&self) -> bool {
        matches!(self, Self::List(items) if items.is_empty())
    }

    /// The fields of an object. Any other value has none.
    pub fn as_fields(&self) -> &Map {
        match self {
            Self::Object(fields) => fields,
            _ => &EMPTY_MAP,
        }
    }

    pub fn get_field(&self, name: &str) -> Option<&Value> {
        self.as_fields().get(name)
    }

    /// Calls `visit` with this value and, recursively, with each value that it contains.
    pub fn visit_recursively(&self, path: &Path, visit: &mut impl FnMut(&Path, &Value)) {
        visit(path, self);
        for (index, item) in self.as_items().iter().enumerate() {
            item.visit_recursively(&path.with_index(index), visit);
        }
        for (name, field) in self.as_fields() {
            field.visit_recursively(&path.with_field(name), visit);
        }
    }
}

impl Path {
    pub fn get_value<'a>(&self, root: &'a Map) -> Option<&'a Value> {
        let root_value = root.get(self.get_root_key())?;
        self.as_segments()[1..].iter().try_fold(root_value, |value, segment| match segment {
            PathSegment::Field(name) => value.get_field(name),
            PathSegment::Index(index) => value.as_items().get(*index),
        })
    }

    /// Copies the value at this path from `source` to `target`, if `source` has one. Never appends to a list.
    pub fn copy_value(&self, source: &Map, target: &mut Map) {
        let Some(value) = self.get_value(source) else { return };
        let root = target.entry(self.get_root_key().to_owned()).or_insert(Value::Object(Map::new()));
        let destination = self.as_segments().iter().skip(1).try_fold(root, |parent, segment| match (parent, segment) {
            (Value::List(items), PathSegment::Index(index)) => items.get_mut(*index),
            (Value::Object(fields), PathSegment::Field(name)) => {
                Some(fields.entry(name.clone()).or_insert(Value::Object(Map::new())))
            }
            _ => None,
        });
        destination.into_iter().for_each(|destination| destination.clone_from(value));
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Bool(flag)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<&Value> for serde_json::Value {
    fn from(value: &Value) -> Self {
        match value {
            Value::Text(text) => text.as_str().into(),
            Value::Bool(flag) => (*flag).into(),
            Value::Number(number) => (*number as u64).into(),
            Value::List(items) => items.iter().map(Self::from).collect(),
            Value::Object(fields) => fields.iter().map(|(name, value)| (name.clone(), Self::from(value))).collect(),
            Value::Null | Value::Unknown => Self::Null,
        }
    }
}

impl From<serde_json::Value> for Value {
    fn from(json: serde_json::Value) -> Self {
        use serde_json::Value as Json;
        match json {
            Json::Null => Self::Null,
            Json::Bool(flag) => Self::Bool(flag),
            Json::Number(number) => number.as_f64().map_or(Self::Null, Self::Number),
            Json::String(text) => Self::Text(text),
            Json::Array(items) => Self::List(items.into_iter().map(Self::from).collect()),
            Json::Object(fields) => {
                Self::Object(fields.into_iter().map(|(name, value)| (name, value.into())).collect())
            }
        }
    }
}
