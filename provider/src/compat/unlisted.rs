//! Detects devices that an XSLT added. A list that a program sets is exhaustive, so the first update would remove them.

use property_schema::{ObjectSchema, Type, ValidationErrors, match_items};
use pulumi_provider::{Map, Path, Value};
use serde_json::Value as Json;

/// Adds an error for each list in `inputs` that lacks items of `current`, naming those items.
pub fn reject_unlisted_items(
    schema: &ObjectSchema,
    inputs: &Map,
    current: &Map,
    parent_path: &Path,
    errors: &mut ValidationErrors,
) {
    for field in schema.iter_inputs().filter(|field| !field.shared) {
        let path = parent_path.with_field(field.name);
        match (&field.ty, inputs.get(field.name), current.get(field.name)) {
            (Type::Object(schema), Some(desired), Some(current)) => {
                reject_unlisted_items(schema, desired.as_fields(), current.as_fields(), &path, errors);
            }
            (Type::List(Type::Object(schema)), Some(Value::List(desired)), Some(Value::List(current))) => {
                let items: Vec<_> = find_unlisted_items(schema, desired, current)
                    .map(|item| format!("`{}`", summarize_item(schema, item)))
                    .collect();
                if items.is_empty() {
                    continue;
                }
                let reason = format!(
                    "lacks {}, which an XSLT or a person added and the takeover would remove. Add what is missing, or \
                     omit the whole list. It can be removed after the first `pulumi up`",
                    items.join(" and ")
                );
                errors.add_error(path, reason);
            }
            _ => {}
        }
    }
}

/// The items of `current` that match no item of `desired`. A new item does not match, since it would replace one.
fn find_unlisted_items<'a>(
    schema: &'static ObjectSchema,
    desired: &[Value],
    current: &'a [Value],
) -> impl Iterator<Item = &'a Value> {
    let is_match = |item: &Value, index: &usize| {
        let with_defaults = schema.with_defaults(item.as_fields());
        // An item with no key is paired with any remaining item.
        schema.iter_inputs().any(|field| field.key && with_defaults.contains_key(field.name))
            || !item.is_known()
            || Type::Object(schema).is_satisfied(item, &current[*index])
    };
    let pairs = desired.iter().zip(match_items(schema, false, desired, current));
    let matched_indices: Vec<_> = pairs.filter_map(|(item, pair)| pair.filter(|index| is_match(item, index))).collect();
    current.iter().enumerate().filter(move |(index, _)| !matched_indices.contains(index)).map(|(_, item)| item)
}

/// The key fields and required fields of `item`, which identify it.
fn summarize_item(schema: &ObjectSchema, item: &Value) -> Json {
    let mut written = schema.to_minimal_inputs(item.as_fields());
    written
        .retain(|name, _| schema.iter_inputs().any(|field| field.name == name && (field.key || field.is_required())));
    Json::from(&Value::Object(written))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resources::domain::Domain;
    use property_schema::PropertyObject;
    use pulumi_provider::testing::map;

    fn list_missing_items(inputs: Map) -> Vec<String> {
        let current = map!({
            "disks": [{"target": "vda", "file": "/added", "cache": "none"}, {"target": "vdb", "file": "/own"}],
            "networkInterfaces": [{"user": true}],
            "consoles": [{"type": "serial"}, {"type": "virtio"}],
            "filesystems": [{"source": "/a", "target": "a"}],
        });
        let mut errors = ValidationErrors::default();
        reject_unlisted_items(Domain::SCHEMA, &inputs, &current, &Path::default(), &mut errors);
        errors
            .0
            .iter()
            .map(|failure| format!("{} {}", failure.path, failure.reason.split('`').nth(1).unwrap()))
            .collect()
    }

    const UNLISTED_DISK: &str = r#"disks {"file":"/added","target":"vda"}"#;

    #[test]
    fn declared_list_must_include_every_device() {
        let inputs = map!({"disks": [{"file": "/own"}], "consoles": [{"type": "serial"}], "filesystems": "?"});
        assert_eq!(list_missing_items(inputs), [UNLISTED_DISK, r#"consoles {"type":"virtio"}"#]);
    }

    #[test]
    fn new_device_does_not_match_unlisted_device() {
        assert_eq!(list_missing_items(map!({"disks": [{"file": "/own"}, {"file": "/new"}]})), [UNLISTED_DISK]);
        assert_eq!(list_missing_items(map!({"disks": [{"file": "/own"}, {"volumeId": "?"}]})), [UNLISTED_DISK]);
        assert_eq!(list_missing_items(map!({"disks": [{"file": "/own"}, {"device": "cdrom"}]})), [UNLISTED_DISK]);
        assert_eq!(
            list_missing_items(map!({"networkInterfaces": [{"bridge": "br0"}]})),
            [r#"networkInterfaces {"user":true}"#]
        );
        assert!(
            list_missing_items(map!({"disks": [{"file": "/new"}, {"file": "/own"}, {"file": "/added"}]})).is_empty()
        );
    }
}
