//! Converts property maps to and from `google.protobuf.Struct`.

use prost_types::value::Kind;
use prost_types::{ListValue, Struct};

use crate::secrets::Secrets;
use crate::{Map, Path, Value};

const SIGNATURE_KEY: &str = "4dabf18193072939515e22adb298388d";
const SECRET_SIGNATURE: &str = "1b47061264138c4ac30d75fd1eb44270";
/// Pulumi has one sentinel per type. A response uses the first for every type.
const UNKNOWN_SENTINELS: [&str; 7] = [
    "04da6b54-80e4-46f7-96ec-b56ff0331ba9",
    "1c4a061d-8072-4f0a-a4cb-0ff528b18fe7",
    "3eeb2bf0-c639-47a8-9e75-3b44932eb421",
    "6a19a0b0-7e62-4c92-b797-7f8e31da9cc2",
    "dd056dcd-154b-4c76-9bd3-c8f88648b5ff",
    "030794c1-ac77-496b-92df-f27374a8bd58",
    "e48ece36-62e2-4504-bad9-02848725956a",
];

/// Unwrapped values, and the secrets among them.
#[derive(Clone, Default)]
pub struct PropertyBag {
    pub values: Map,
    pub secrets: Secrets,
}

impl PropertyBag {
    pub fn from_wire(wire: Option<Struct>) -> Self {
        let mut secrets = Secrets::default();
        let values = decode_fields(wire.unwrap_or_default(), &Path::default(), &mut secrets);
        Self { values, secrets }
    }

    pub fn mark_secrets(&mut self, paths: Vec<Path>) {
        for path in paths {
            if let Some(value) = path.get_value(&self.values) {
                self.secrets.mark_secret(&path, value);
            }
        }
    }

    pub fn to_wire(&self) -> Struct {
        encode_fields(&self.values, &Path::default(), &self.secrets)
    }
}

fn decode_fields(wire: Struct, path: &Path, secrets: &mut Secrets) -> Map {
    let decoded = wire.fields.into_iter().map(|(name, value)| {
        let value = decode_value(value, &path.with_field(&name), secrets);
        (name, value)
    });
    decoded.filter(|(_, value)| *value != Value::Null).collect()
}

fn decode_value(wire: prost_types::Value, path: &Path, secrets: &mut Secrets) -> Value {
    match wire.kind {
        None | Some(Kind::NullValue(_)) => Value::Null,
        Some(Kind::BoolValue(flag)) => Value::Bool(flag),
        Some(Kind::NumberValue(number)) => Value::Number(number),
        Some(Kind::StringValue(text)) if UNKNOWN_SENTINELS.contains(&text.as_str()) => Value::Unknown,
        Some(Kind::StringValue(text)) => Value::Text(text),
        Some(Kind::ListValue(list)) => {
            let decode_item = |(index, item)| decode_value(item, &path.with_index(index), secrets);
            Value::List(list.values.into_iter().enumerate().map(decode_item).collect())
        }
        Some(Kind::StructValue(mut object)) => {
            if object.fields.get(SIGNATURE_KEY) != Some(&SECRET_SIGNATURE.into()) {
                return Value::Object(decode_fields(object, path, secrets));
            }
            let inner = object.fields.remove("value").unwrap_or_default();
            let value = decode_value(inner, path, secrets);
            secrets.mark_secret(path, &value);
            value
        }
    }
}

fn encode_fields(values: &Map, path: &Path, secrets: &Secrets) -> Struct {
    let encode_field =
        |(name, value): (&String, _)| (name.clone(), encode_value(value, &path.with_field(name), secrets));
    Struct { fields: values.iter().map(encode_field).collect() }
}

fn encode_value(value: &Value, path: &Path, secrets: &Secrets) -> prost_types::Value {
    let is_secret = secrets.is_secret(path, value);
    let nested_secrets = if is_secret { &Secrets::default() } else { secrets };
    let plain = match value {
        Value::Null => Kind::NullValue(0),
        Value::Unknown => Kind::StringValue(UNKNOWN_SENTINELS[0].to_owned()),
        Value::Bool(flag) => Kind::BoolValue(*flag),
        Value::Number(number) => Kind::NumberValue(*number),
        Value::Text(text) => Kind::StringValue(text.clone()),
        Value::List(items) => {
            let encode_item = |(index, item)| encode_value(item, &path.with_index(index), nested_secrets);
            let values = items.iter().enumerate().map(encode_item).collect();
            Kind::ListValue(ListValue { values })
        }
        Value::Object(fields) => Kind::StructValue(encode_fields(fields, path, nested_secrets)),
    };
    if !is_secret {
        return plain.into();
    }
    let fields = [(SIGNATURE_KEY.to_owned(), SECRET_SIGNATURE.into()), ("value".to_owned(), plain.into())];
    Kind::StructValue(Struct { fields: fields.into() }).into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{create_seeded_config, map};

    fn generate_values() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            Just(Value::Unknown),
            any::<bool>().prop_map(Value::Bool),
            (-1e15..1e15).prop_map(Value::Number),
            ".{0,8}".prop_map(Value::Text),
        ];
        leaf.prop_recursive(4, 32, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::List),
                prop::collection::btree_map(".{0,4}", inner, 0..4).prop_map(Value::Object),
            ]
        })
    }

    proptest! {
        #![proptest_config(create_seeded_config())]

        #[test]
        fn secret_at_any_depth_round_trips(value in generate_values(), path_index: prop::sample::Index) {
            let mut paths = Vec::new();
            value.visit_recursively(&"top".into(), &mut |path, _| paths.push(path.clone()));
            let secret = path_index.get(&paths).clone();
            let mut bag = PropertyBag { values: [("top".to_owned(), value)].into(), ..PropertyBag::default() };
            bag.mark_secrets(vec![secret.clone()]);
            bag.secrets = bag.secrets.to_paths_only();

            let decoded = PropertyBag::from_wire(Some(bag.to_wire()));
            prop_assert_eq!(decoded.values, bag.values);
            prop_assert_eq!(decoded.secrets.paths().collect::<Vec<_>>(), vec![&secret]);
        }
    }

    #[test]
    fn secret_text_propagates_to_other_values_and_messages() {
        let mut bag = PropertyBag {
            values: map!({"name": "hunter2", "path": "/pool/hunter2", "other": "x"}),
            ..PropertyBag::default()
        };
        bag.mark_secrets(vec!["name".into()]);
        let decoded = PropertyBag::from_wire(Some(bag.to_wire()));
        let marked: Vec<_> = decoded.secrets.paths().map(Path::to_string).collect();
        assert_eq!(marked, ["name", "path"]);
        assert_eq!(decoded.secrets.redact_message("no /pool/hunter2, hunter2"), "no [secret], [secret]");
    }

    #[test]
    fn every_sentinel_decodes_as_unknown_and_null_field_as_absent() {
        for sentinel in UNKNOWN_SENTINELS {
            let fields = [("a".into(), sentinel.into()), ("b".into(), Kind::NullValue(0).into())];
            let bag = PropertyBag::from_wire(Some(Struct { fields: fields.into() }));
            assert_eq!(bag.values, [("a".to_owned(), Value::Unknown)].into());
        }
    }
}
