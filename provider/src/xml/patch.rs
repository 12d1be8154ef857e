//! Writes property values to XML, as a three-way patch.
//!
//! Only the differences between `from` and `to` are written. The rest of the document is preserved, whether libvirt, a
//! user or another tool wrote it.

use property_schema::{Field, ObjectSchema, PropertyObject, Type, match_items};
use pulumi_provider::{Map, Value};

use super::read::read_value;
use super::xpath::BoolEncoding;
use super::{Element, XPath};

/// Returns `element` with all of `values` written into it.
pub fn render_object<T: PropertyObject>(values: &T, mut element: Element) -> Element {
    patch_element(T::SCHEMA, &Map::new(), &values.to_map(), &mut element);
    element
}

pub fn patch_element(schema: &ObjectSchema, from: &Map, to: &Map, element: &mut Element) {
    let is_changed = |field: &&Field| from.get(field.name) != to.get(field.name);
    let reset_paths: Vec<_> = schema.iter_inputs().filter(is_changed).flat_map(|field| field.resets).collect();
    reset_paths.iter().for_each(|xpath| element.remove_path(xpath));
    let changed = schema.iter_inputs().filter_map(|field| {
        let (xml, old, new) = (field.xml?, from.get(field.name), to.get(field.name));
        // A declared value is written again after a reset.
        let old = old.filter(|_| !reset_paths.iter().any(|xpath| xml.starts_with(*xpath)));
        // libvirt's schema does not allow every implied value to be written explicitly.
        let written = new.filter(|new| field.get_implied_value().as_ref() != Some(new));
        Some((field, XPath::parse(xml), old, written)).filter(|_| old != new)
    });
    // Fields can share an element, so all removals come before the first write.
    for (field, xpath, _, new) in changed.clone() {
        match (&field.ty, new) {
            (_, Some(_)) => {}
            _ if field.anchor => xpath.replace_all(element, Vec::new()),
            (Type::Object(_) | Type::List(_), _) => {}
            _ => xpath.remove_from(element),
        }
    }
    for (field, xpath, old, new) in changed {
        let [old_value, new_value] = [old, new].map(|side| side.unwrap_or(&Value::Null));
        match (&field.ty, new) {
            (_, None) if field.anchor => continue,
            (Type::Object(nested_schema), _) => {
                patch_element(
                    nested_schema,
                    old_value.as_fields(),
                    new_value.as_fields(),
                    xpath.get_or_insert(element),
                );
                if !field.anchor {
                    xpath.prune_empty(element);
                }
            }
            (Type::List(item_type), _) => {
                patch_list(field, item_type, &xpath, old_value.as_items(), new_value.as_items(), element)
            }
            (Type::Bool, Some(value)) if matches!(xpath.bool_encoding, BoolEncoding::Presence) => match value {
                Value::Bool(true) => drop(xpath.get_or_insert(element)),
                _ => xpath.remove_from(element),
            },
            (ty, Some(value)) => write_scalar(ty, &xpath, value, xpath.get_or_insert(element)),
            (_, None) => continue,
        }
        for (constant_path, constant) in field.sets.iter().filter_map(|set| set.rsplit_once('=')) {
            element.set_value(constant_path, constant);
        }
    }
}

fn write_scalar(ty: &Type, xpath: &XPath, value: &Value, element: &mut Element) {
    let text = match (ty, value, xpath.bool_encoding) {
        (_, Value::Bool(flag), BoolEncoding::Literals { yes, no }) => (if *flag { yes } else { no }).to_owned(),
        (_, Value::Number(number), _) => number.to_string(),
        (Type::Text(syntax), Value::Text(text), _) => {
            let mut text = (syntax.to_xml)(text).unwrap_or_else(|| text.clone());
            if let Some(unit_index) = text.find(char::is_alphabetic).filter(|_| syntax.has_unit) {
                element.set_attribute("unit", &text.split_off(unit_index));
            }
            text
        }
        _ => value.as_text().unwrap_or_default().to_owned(),
    };
    xpath.set_value(element, &text);
}

/// Writes the declared items in the program's order, followed by the items that are in neither `from` nor `to`.
fn patch_list(field: &Field, item_type: &Type, xpath: &XPath, from: &[Value], to: &[Value], parent: &mut Element) {
    let mut elements: Vec<_> = xpath.find_all(parent).into_iter().cloned().map(Some).collect();
    let read_element = |element: &Option<Element>| read_value(item_type, xpath, element.as_ref()?);
    let current: Vec<_> = elements.iter().map(|element| read_element(element).unwrap_or(Value::Null)).collect();
    let match_items = |desired: &[Value], candidates: &[Value]| match item_type {
        Type::Object(schema) => match_items(schema, field.shared, desired, candidates),
        _ => desired
            .iter()
            .map(|value| candidates.iter().position(|candidate| item_type.is_satisfied(value, candidate)))
            .collect(),
    };
    let mut previous_elements: Vec<_> =
        match_items(from, &current).into_iter().map(|index| elements[index?].take()).collect();

    let mut patched = Vec::new();
    for (new, old_index) in to.iter().zip(match_items(to, from)) {
        let old = old_index.map(|old_index| &from[old_index]);
        let (old, mut element) = match old_index.and_then(|old_index| previous_elements[old_index].take()) {
            Some(element) => (old, element),
            // The item was removed externally, and the diff does not restore it.
            None if old == Some(new) => continue,
            // An item that already exists with the desired values is not added twice.
            None => {
                match elements
                    .iter_mut()
                    .zip(&current)
                    .find(|(slot, value)| slot.is_some() && is_duplicate(field, item_type, new, value))
                {
                    Some((element, _)) => (Some(new), element.take().unwrap_or_default()),
                    None => (None, xpath.create_element()),
                }
            }
        };
        match item_type {
            Type::Object(schema) => {
                patch_element(schema, old.unwrap_or(&Value::Null).as_fields(), new.as_fields(), &mut element)
            }
            _ if old.is_none() => write_scalar(item_type, xpath, new, &mut element),
            _ => {}
        }
        patched.push(element);
    }
    // A list of scalars is one value, which `to` replaces entirely.
    let unmanaged = elements.into_iter().flatten().filter(|_| field.shared || matches!(item_type, Type::Object(_)));
    patched.extend(unmanaged);
    xpath.replace_all(parent, patched);
}

fn is_duplicate(field: &Field, item_type: &Type, new: &Value, current: &Value) -> bool {
    (field.shared || !matches!(item_type, Type::Object(_))) && item_type.is_satisfied(new, current)
}
