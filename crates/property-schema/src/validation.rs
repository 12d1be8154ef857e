//! Validates a program's inputs against their schema, and collects all errors.

use std::ops::Deref;

use pulumi_provider::{Map, Path, ValidationFailure, Value};

use crate::{Field, ObjectSchema, PropertyObject, Type};

/// Far above realistic lengths. Matching two lists takes quadratic time.
const MAX_LIST_LENGTH: usize = 1024;
/// The limit for `shared` lists, such as a network's entries, which are matched by key.
const MAX_SHARED_LIST_LENGTH: usize = 4096;
/// The total bytes of text in one list, at any depth. libvirt's limit for a whole definition is 4 MiB.
const MAX_LIST_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct ValidationErrors(pub Vec<ValidationFailure>);

impl ValidationErrors {
    pub fn add_error(&mut self, path: impl Into<Path>, reason: impl Into<String>) {
        self.0.push(ValidationFailure { path: path.into(), reason: reason.into() });
    }

    /// Adds an error for each item whose `key` equals an earlier item's. `description` names the key and the fix.
    pub fn reject_duplicates<'a, T, K: PartialEq>(
        &mut self,
        list: impl Into<Path>,
        items: &'a [T],
        key: impl Fn(&'a T) -> Option<K>,
        description: &str,
    ) {
        let (list, keys) = (list.into(), items.iter().map(key).collect::<Vec<_>>());
        for (index, key) in keys.iter().enumerate().filter(|(_, key)| key.is_some()) {
            if let Some(first) = keys[..index].iter().position(|other| other == key) {
                self.add_error(list.with_index(index), format!("shares with `{list}[{first}]` its {description}"));
            }
        }
    }
}

/// The inputs that are known and valid, for the rules that span several fields.
pub struct PartialInputs<T> {
    valid_inputs: T,
    unresolved_paths: Vec<Path>,
}

impl<T> PartialInputs<T> {
    /// Whether the value at `path` is unknown or invalid. Such a value is set, but reads as `None`.
    pub fn is_unresolved(&self, path: impl Into<Path>) -> bool {
        let path = path.into();
        self.unresolved_paths.iter().any(|unresolved| path.is_within(unresolved))
    }

    /// Whether the value at `path`, or any part of it, is unknown or invalid.
    pub fn has_unresolved_value(&self, path: impl Into<Path>) -> bool {
        let path = path.into();
        self.unresolved_paths.iter().any(|unresolved| path.has_overlap_with(unresolved))
    }
}

impl<T> Deref for PartialInputs<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.valid_inputs
    }
}

/// Returns `None` if a required input is missing, unknown or invalid.
pub fn validate_properties<T: PropertyObject>(inputs: &Map, errors: &mut ValidationErrors) -> Option<PartialInputs<T>> {
    let mut validator = Validator { errors, unresolved_paths: Vec::new() };
    let valid = validator.validate_object(T::SCHEMA, inputs, &Path::default())?;
    Some(PartialInputs { valid_inputs: T::from_map(&valid)?, unresolved_paths: validator.unresolved_paths })
}

struct Validator<'a> {
    errors: &'a mut ValidationErrors,
    unresolved_paths: Vec<Path>,
}

impl Validator<'_> {
    fn validate_object(&mut self, schema: &ObjectSchema, inputs: &Map, parent_path: &Path) -> Option<Map> {
        for name in inputs.keys().filter(|name| !name.starts_with("__")) {
            if schema.iter_inputs().all(|field| field.name != name) {
                self.errors.add_error(parent_path.with_field(name), describe_unexpected_key(schema, name));
            }
        }
        let mut valid = Map::new();
        for field in schema.iter_inputs() {
            let path = parent_path.with_field(field.name);
            let Some(value) = inputs.get(field.name) else {
                if field.is_required() {
                    self.errors.add_error(path, "is required; set it");
                }
                continue;
            };
            // An unknown value may resolve to absent.
            let is_set = |f: &Field| inputs.get(f.name).is_some_and(|v| *v != Value::Unknown);
            let mut earlier_conflicts =
                schema.iter_conflicting_fields(field).filter(|conflicting| conflicting.name < field.name);
            if let Some(conflicting) = earlier_conflicts.find(|conflicting| is_set(conflicting) && is_set(field)) {
                let reason = format!("cannot be set together with `{}`; remove one of them", conflicting.name);
                self.errors.add_error(path.clone(), reason);
            }
            let max_length = if field.shared { MAX_SHARED_LIST_LENGTH } else { MAX_LIST_LENGTH };
            let is_too_long = value.as_items().len() > max_length;
            if is_too_long {
                let reason = format!("has {} items; at most {max_length} are allowed", value.as_items().len());
                self.errors.add_error(path.clone(), reason);
            }
            match Some(value).filter(|_| !is_too_long).and_then(|value| self.validate_value(&field.ty, value, &path)) {
                Some(value) => drop(valid.insert(field.name.to_owned(), value)),
                None => self.unresolved_paths.push(path),
            }
        }
        let is_complete = schema.iter_inputs().all(|f| !f.is_required() || valid.contains_key(f.name));
        is_complete.then_some(valid)
    }

    fn validate_value(&mut self, ty: &Type, value: &Value, path: &Path) -> Option<Value> {
        let reason = match (ty, value) {
            (_, Value::Unknown) => return None,
            (Type::Object(schema), Value::Object(fields)) => {
                return self.validate_object(schema, fields, path).map(Value::Object);
            }
            (Type::List(_) | Type::Map(_), _) if estimate_byte_size(value) > MAX_LIST_BYTES => {
                "has more than 1 MiB of text; shorten it".into()
            }
            (Type::List(item), Value::List(items)) => {
                let validate_item = |(index, value)| self.validate_value(item, value, &path.with_index(index));
                let checked: Vec<_> = items.iter().enumerate().map(validate_item).collect();
                return checked.into_iter().collect::<Option<_>>().map(Value::List);
            }
            (Type::Map(item), Value::Object(items)) => {
                let validate_item = |(name, value): (&String, _)| {
                    Some((name.clone(), self.validate_value(item, value, &path.with_field(name))?))
                };
                let checked: Vec<_> = items.iter().map(validate_item).collect();
                return checked.into_iter().collect::<Option<_>>().map(Value::Object);
            }
            _ => match validate_scalar(ty, value) {
                Ok(()) => return Some(value.clone()),
                Err(reason) => reason,
            },
        };
        self.errors.add_error(path.clone(), reason);
        None
    }
}

fn estimate_byte_size(value: &Value) -> usize {
    let children = value.as_items().iter().chain(value.as_fields().values());
    1 + value.as_text().map_or(0, str::len) + children.map(estimate_byte_size).sum::<usize>()
}

fn validate_scalar(ty: &Type, value: &Value) -> Result<(), String> {
    match (ty, value) {
        (Type::Bool, Value::Bool(_)) | (Type::Number, Value::Number(_)) => Ok(()),
        (Type::Integer { min, max }, Value::Number(number))
            if number.fract() == 0.0 && (*min as f64..=*max as f64).contains(number) =>
        {
            Ok(())
        }
        (Type::Text(syntax), Value::Text(text)) => (syntax.validate_text)(text),
        // The syntax's own error is more specific, for example about a missing unit.
        (Type::Text(syntax), Value::Number(number)) => {
            (syntax.validate_text)(&number.to_string())?;
            Err("must be a string; put the number in quotes".into())
        }
        (Type::Enum(enum_schema), Value::Text(text))
            if enum_schema.variants.iter().any(|variant| variant.text == text) =>
        {
            Ok(())
        }
        _ => Err(format!("must be {}", describe_expected_type(ty))),
    }
}

fn describe_expected_type(ty: &Type) -> String {
    match ty {
        Type::Bool => "true or false, without quotes".into(),
        Type::Integer { min, max } => format!("a whole number from {min} to {max}, without quotes"),
        Type::Number => "a number".into(),
        Type::Text(_) => "a string".into(),
        Type::Enum(enum_schema) => {
            format!("one of {}", format_name_list(enum_schema.variants.iter().map(|variant| variant.text)))
        }
        Type::List(_) => "a list".into(),
        Type::Map(_) => "a map of names to values".into(),
        Type::Object(schema) => {
            format!("an object with some of {}", format_name_list(schema.iter_inputs().map(|f| f.name)))
        }
    }
}

fn describe_unexpected_key(schema: &ObjectSchema, name: &str) -> String {
    if schema.fields.iter().any(|field| field.name == name) {
        return "is an output and cannot be set; remove it".into();
    }
    let get_similarity = |field: &&Field| strsim::jaro_winkler(&field.name.to_lowercase(), &name.to_lowercase());
    match schema.iter_inputs().max_by(|a, b| get_similarity(a).total_cmp(&get_similarity(b))) {
        Some(nearest) if get_similarity(&nearest) > 0.85 => {
            format!("is not an input; did you mean `{}`?", nearest.name)
        }
        _ => format!("is not an input; the inputs are {}", format_name_list(schema.iter_inputs().map(|f| f.name))),
    }
}

fn format_name_list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    names.map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}
