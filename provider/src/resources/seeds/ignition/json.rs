//! Queries on JSON text that build no tree. A `serde_json::Value` can take 100 times the size of its text.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

/// The text of the first member of `object` whose key is `name` in any letter case. Fails unless `object` is valid
/// JSON and an object.
pub fn find_member<'a>(object: &'a str, name: &str) -> serde_json::Result<Option<&'a str>> {
    let mut deserializer = serde_json::Deserializer::from_str(object);
    let member = deserializer.deserialize_map(MemberFinder { name })?;
    deserializer.end().map(|()| member.map(RawValue::get))
}

struct MemberFinder<'a> {
    name: &'a str,
}

impl<'de> Visitor<'de> for MemberFinder<'_> {
    type Value = Option<&'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        while let Some((key, value)) = members.next_entry::<String, &RawValue>()? {
            found = found.or(key.eq_ignore_ascii_case(self.name).then_some(value));
        }
        Ok(found)
    }
}

/// Whether both texts are valid JSON and differ only in whitespace, escapes and the order of distinct keys.
pub fn is_equivalent(left: &str, right: &str) -> bool {
    let compute_hash = |text| serde_json::from_str::<ValueHash>(text).ok();
    compute_hash(left).is_some_and(|hash| Some(hash) == compute_hash(right))
}

#[derive(Clone, Copy, PartialEq)]
struct ValueHash([u8; 16]);

/// Seeds the hash, so that values of different types differ.
enum Tag {
    Null,
    Bool,
    Integer,
    Float,
    String,
    Array,
    Object,
    Pair,
}

impl ValueHash {
    fn new(tag: Tag, bytes: &[u8]) -> Self {
        Self(xxh3_128_with_seed(bytes, tag as u64).to_le_bytes())
    }

    fn append(self, next: Self) -> Self {
        Self::new(Tag::Pair, [self.0, next.0].as_flattened())
    }
}

impl<'de> Deserialize<'de> for ValueHash {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueHasher)
    }
}

struct ValueHasher;

impl<'de> Visitor<'de> for ValueHasher {
    type Value = ValueHash;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<ValueHash, E> {
        Ok(ValueHash::new(Tag::Null, &[]))
    }

    fn visit_bool<E>(self, value: bool) -> Result<ValueHash, E> {
        Ok(ValueHash::new(Tag::Bool, &[value.into()]))
    }

    fn visit_i64<E>(self, value: i64) -> Result<ValueHash, E> {
        Ok(ValueHash::new(Tag::Integer, &i128::from(value).to_le_bytes()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<ValueHash, E> {
        Ok(ValueHash::new(Tag::Integer, &i128::from(value).to_le_bytes()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<ValueHash, E> {
        Ok(ValueHash::new(Tag::Float, &value.to_le_bytes()))
    }

    fn visit_str<E>(self, value: &str) -> Result<ValueHash, E> {
        Ok(ValueHash::new(Tag::String, value.as_bytes()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<ValueHash, A::Error> {
        let mut hash = ValueHash::new(Tag::Array, &[]);
        while let Some(item) = items.next_element()? {
            hash = hash.append(item);
        }
        Ok(hash)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<ValueHash, A::Error> {
        let mut hashes = Vec::new();
        while let Some((key, value)) = members.next_entry::<ValueHash, ValueHash>()? {
            hashes.push((xxh3_64(&key.0), key.append(value)));
        }
        // The sort is stable, since the order of duplicate keys decides which value applies.
        hashes.sort_by_key(|(sort_key, _)| *sort_key);
        Ok(hashes.into_iter().fold(ValueHash::new(Tag::Object, &[]), |hash, (_, member)| hash.append(member)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equivalence_ignores_only_formatting_and_key_order() {
        assert!(is_equivalent(
            r#"{"a":[1,{"b":null,"c":"A"}],"d":-1}"#,
            r#"{ "d":-1, "a":[1,{"c":"\u0041","b":null}]}"#
        ));
        let different = [
            ("[1,2]", "[2,1]"),
            ("[[1],2]", "[[1,2]]"),
            ("[]", "{}"),
            ("1", r#""1""#),
            (r#"{"a":1,"b":2}"#, r#"{"a":2,"b":1}"#),
            (r#"{"a":1,"a":2}"#, r#"{"a":2,"a":1}"#),
            ("{", "{"),
        ];
        for (left, right) in different {
            assert!(!is_equivalent(left, right), "{left} {right}");
        }
    }

    #[test]
    fn find_member_ignores_letter_case_and_nested_members() {
        assert_eq!(find_member(r#"{"a":{"key":1},"K\u0065y": [2],"key":3}"#, "key").unwrap(), Some("[2]"));
        assert_eq!(find_member(r#"{"a":{"key":1}}"#, "key").unwrap(), None);
        assert!(find_member(r#"{"key":1} x"#, "key").is_err());
    }
}
