//! Helpers for unit tests.

use proptest::test_runner::{Config, RngSeed};

/// Property values from JSON. The string "?" represents an unknown value.
#[macro_export]
macro_rules! map {
    ($json:tt) => {
        $crate::testing::from_json(serde_json::json!($json))
    };
}
pub use map;

use crate::{Map, Value};

pub fn from_json(json: serde_json::Value) -> Map {
    fn convert_placeholders(value: &Value) -> Value {
        match value {
            Value::Text(text) if text == "?" => Value::Unknown,
            Value::List(items) => Value::List(items.iter().map(convert_placeholders).collect()),
            Value::Object(fields) => Value::Object(
                fields
                    .iter()
                    .filter(|(_, v)| **v != Value::Null)
                    .map(|(k, v)| (k.clone(), convert_placeholders(v)))
                    .collect(),
            ),
            other => other.clone(),
        }
    }
    convert_placeholders(&json.into()).as_fields().clone()
}

/// A fixed seed, so every run has the same cases. `PROPTEST_CASES` sets their count.
pub fn create_seeded_config() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
