//! Reads property values from XML. A value that the schema cannot represent is omitted, and is never an error.

use property_schema::{ObjectSchema, PropertyObject, Type};
use pulumi_provider::{Map, Value};

use super::xpath::BoolEncoding;
use super::{Element, XPath};

/// `None` if the XML lacks a required field.
pub fn read_object<T: PropertyObject>(element: &Element) -> Option<T> {
    T::from_map(&read_map(T::SCHEMA, element))
}

pub fn read_map(schema: &ObjectSchema, element: &Element) -> Map {
    let values = schema.fields.iter().filter_map(|field| {
        let xpath = XPath::parse(field.xml?);
        let matches = xpath.find_all(element);
        let value = match (&field.ty, xpath.bool_encoding) {
            (Type::Bool, BoolEncoding::Presence) => Value::Bool(!matches.is_empty()),
            (Type::List(item), _) => {
                Value::List(matches.iter().filter_map(|child| read_value(item, &xpath, child)).collect())
            }
            (ty @ Type::Object(_), _) if field.anchor => read_value(ty, &xpath, matches.first()?)?,
            // The fields of an absent object have their implied values.
            (ty @ Type::Object(_), _) => read_value(ty, &xpath, matches.first().unwrap_or(&&Element::default()))?,
            (ty, _) => match matches.first().filter(|element| xpath.get_value(element).is_some()) {
                Some(element) => read_value(ty, &xpath, element)?,
                None => field.get_implied_value()?,
            },
        };
        Some((field.name.to_owned(), value))
    });
    values.collect()
}

pub(super) fn read_value(ty: &Type, xpath: &XPath, element: &Element) -> Option<Value> {
    if let Type::Object(schema) = ty {
        let fields = read_map(schema, element);
        let is_complete = schema.iter_inputs().all(|field| !field.is_required() || fields.contains_key(field.name));
        return is_complete.then_some(Value::Object(fields));
    }
    let text = xpath.get_value(element)?;
    match (ty, xpath.bool_encoding) {
        (Type::Bool, BoolEncoding::Literals { yes, no }) => [yes, no].contains(&text).then(|| Value::Bool(text == yes)),
        (Type::Integer { .. } | Type::Number, _) => {
            text.trim().parse::<u64>().ok().map(|number| Value::Number(number as f64))
        }
        (Type::Enum(enumeration), _) => {
            enumeration.variants.iter().any(|choice| choice.text == text).then(|| text.into())
        }
        (Type::Text(syntax), _) => {
            let unit = element.get_attribute("unit").filter(|_| syntax.has_unit).unwrap_or_default();
            (syntax.from_xml)(&format!("{text}{unit}")).map(Value::Text)
        }
        _ => None,
    }
}
