//! Reconciles the values read from the host with the program's inputs.
//!
//! Inputs are returned as declared, except where the object has drifted. Outputs contain everything that was read, with
//! the items of each list in the program's order.

use pulumi_provider::{Map, Value};

use crate::list_matching::{fill_missing_keys, match_items};
use crate::{Field, ObjectSchema, Type};

#[derive(Default)]
pub struct ReconciledState {
    pub inputs: Map,
    pub outputs: Map,
}

/// `previous` has the earlier values, in the order of `declared`. Its keys identify the items of lists.
pub fn reconcile_state(schema: &ObjectSchema, declared: &Map, previous: &Map, actual: &Map) -> ReconciledState {
    let mut result = ReconciledState::default();
    for field in schema.fields {
        let (input, output) = match declared.get(field.name).filter(|_| field.is_input()) {
            Some(value) if !field.is_read_back() => (Some(value.clone()), Some(value.clone())),
            Some(value) => reconcile_field(field, value, previous.get(field.name).unwrap_or(&Value::Null), actual),
            None => (
                None,
                actual
                    .get(field.name)
                    .filter(|_| field.is_read_back())
                    .map(|value| field.ty.map_objects(value, &get_read_back_outputs)),
            ),
        };
        result.inputs.extend(input.map(|value| (field.name.to_owned(), value)));
        result.outputs.extend(output.map(|value| (field.name.to_owned(), value)));
    }
    result
}

/// Restores the `expected` items in the `outputs` of an update, wherever a declared list has drifted.
///
/// An update cannot store inputs. If its outputs included the drift, their indices would not match the inputs', and a
/// later refresh would not detect the drift.
pub fn hide_list_drift(schema: &ObjectSchema, declared: &Map, expected: &Map, outputs: &mut Map) {
    for field in schema.iter_inputs().filter(|field| !field.shared) {
        let (Some(item_schema), Some(Value::List(actual))) = (field.ty.get_item_schema(), outputs.get_mut(field.name))
        else {
            continue;
        };
        let [Some(Value::List(declared)), Some(Value::List(expected))] =
            [declared, expected].map(|map| map.get(field.name))
        else {
            continue;
        };
        let matches = match_items(item_schema, false, &fill_missing_keys(item_schema, declared, expected), actual);
        let choose_item = |((declared, expected), index): ((&Value, &Value), Option<usize>)| {
            let Some(actual) = index.map(|index| &actual[index]) else { return expected.clone() };
            let reconciled =
                reconcile_state(item_schema, declared.as_fields(), expected.as_fields(), actual.as_fields());
            if reconciled.inputs == *declared.as_fields() {
                return actual.clone();
            }
            let generated_keys = item_schema.iter_inputs().filter(|key| key.key && key.keep);
            let generated_keys =
                generated_keys.filter_map(|key| Some((key.name.to_owned(), actual.get_field(key.name)?.clone())));
            Value::Object(expected.as_fields().clone().into_iter().chain(generated_keys).collect())
        };
        *actual = declared.iter().zip(expected).zip(matches).map(choose_item).collect();
    }
}

fn get_read_back_outputs(schema: &ObjectSchema, actual: &Map) -> Map {
    reconcile_state(schema, &Map::new(), &Map::new(), actual).outputs
}

fn reconcile_field(field: &Field, declared: &Value, previous: &Value, actual: &Map) -> (Option<Value>, Option<Value>) {
    let value = actual.get(field.name);
    let inner = value.unwrap_or(&Value::Null);
    if field.get_anchor_schema().is_some() && value.is_none() {
        return (None, None);
    }
    if let Type::Object(schema) = field.ty {
        let ReconciledState { inputs, outputs } =
            reconcile_state(schema, declared.as_fields(), previous.as_fields(), inner.as_fields());
        return (Some(Value::Object(inputs)), Some(Value::Object(outputs)));
    }
    if let Some(schema) = field.ty.get_item_schema() {
        let (inputs, outputs) =
            reconcile_list(field, schema, declared.as_items(), previous.as_items(), inner.as_items());
        return (Some(Value::List(inputs)), Some(Value::List(outputs)));
    }
    let input = if field.is_satisfied(declared, actual) { Some(declared) } else { value };
    let output = value.map(|value| if field.ty.is_equivalent(declared, value) { declared } else { value });
    (input.cloned(), output.cloned())
}

fn reconcile_list(
    field: &Field,
    schema: &'static ObjectSchema,
    declared: &[Value],
    previous: &[Value],
    actual: &[Value],
) -> (Vec<Value>, Vec<Value>) {
    let matches = match_items(schema, field.shared, &fill_missing_keys(schema, declared, previous), actual);
    let retained = matches.iter().enumerate().filter_map(|(index, matched)| {
        let previous = previous.get(index).unwrap_or(&Value::Null);
        let item =
            reconcile_state(schema, declared[index].as_fields(), previous.as_fields(), actual[(*matched)?].as_fields());
        Some((item.inputs, item.outputs))
    });
    let added = (0..actual.len()).filter(|index| !field.shared && !matches.contains(&Some(*index)));
    let added = added.map(|index| actual[index].as_fields());
    let added = added.map(|item| (schema.to_minimal_inputs(item), get_read_back_outputs(schema, item)));
    retained.chain(added).map(|(inputs, outputs)| (Value::Object(inputs), Value::Object(outputs))).unzip()
}

impl ObjectSchema {
    /// The minimal inputs that describe the `actual` object, as for an import.
    pub fn to_minimal_inputs(&self, actual: &Map) -> Map {
        let mut inputs = Map::new();
        for field in self.iter_inputs().filter(|field| field.is_read_back() && !field.generated) {
            let Some(value) = actual.get(field.name) else { continue };
            // Pulumi would print the secret in the generated code. An omitted input is unmanaged and keeps its value.
            if field.secret
                || matches!((field.ty, value), (Type::Text(syntax), Value::Text(text)) if (syntax.is_secret)(text))
            {
                continue;
            }
            let value = field.ty.map_objects(value, &ObjectSchema::to_minimal_inputs);
            let is_default = match field.get_default_value().or(field.get_implied_value()) {
                Some(default) => {
                    field.ty.is_equivalent(&field.ty.map_objects(&default, &ObjectSchema::to_minimal_inputs), &value)
                }
                None if field.get_anchor_schema().is_some() => false,
                None => [Value::Bool(false), Value::List(Vec::new()), Value::Object(Map::new())].contains(&value),
            };
            let has_conflicting_input =
                self.iter_conflicting_fields(field).any(|other| inputs.contains_key(other.name));
            if !is_default && !has_conflicting_input {
                inputs.insert(field.name.to_owned(), value);
            }
        }
        inputs
    }
}
