//! Matches the items of a desired list with those of an existing list.

use std::collections::HashMap;

use pulumi_provider::Value;

use crate::{Field, ObjectSchema, Type};

/// For each item of `desired`, the index of the matching item in `existing`.
///
/// Items are matched by their first key, then as the only candidate that satisfies every field, then by their other
/// keys, and finally, if they have no key, in order. In a `shared` list, a partial match belongs to another client, so
/// only the first key that an item sets is used.
pub fn match_items(
    schema: &'static ObjectSchema,
    is_shared: bool,
    desired: &[Value],
    existing: &[Value],
) -> Vec<Option<usize>> {
    let mut matcher = ItemMatcher::new(desired, existing);
    let keys = || schema.iter_inputs().filter(|field| field.key);
    let find_first_key = |item: &Value| keys().find(|key| item.get_field(key.name).is_some());
    let has_same_key = |key: &Field, desired: &Value, existing: &Value| {
        desired.get_field(key.name).is_some_and(|value| key.is_satisfied(value, existing.as_fields()))
    };
    let is_satisfied = |desired: &Value, existing: &Value| Type::Object(schema).is_satisfied(desired, existing);

    if is_shared {
        // These lists can be long, so each item is compared only with those that have its first key.
        let get_canonical_key = |key: &Field, item: &Value| match key.ty {
            Type::Text(syntax) => Some((key.name, (syntax.to_xml)(item.get_field(key.name)?.as_text()?)?)),
            _ => None,
        };
        let mut indices_by_key = HashMap::<_, Vec<_>>::new();
        for (index, item) in existing.iter().enumerate() {
            keys()
                .filter_map(|key| get_canonical_key(key, item))
                .for_each(|key| indices_by_key.entry(key).or_default().push(index));
        }
        let find_candidates = |item| {
            Some(indices_by_key.get(&get_canonical_key(find_first_key(item)?, item)?).cloned().unwrap_or_default())
        };
        matcher.candidate_lists = desired.iter().map(find_candidates).collect();
        let has_same_key_parts = |desired: &Value, existing: &Value| {
            let is_part_equal = |part: &Field| {
                desired.get_field(part.name).or(existing.get_field(part.name)).is_none()
                    || has_same_key(part, desired, existing)
            };
            schema.iter_inputs().filter(|field| field.part_of_key).all(is_part_equal)
        };
        matcher.assign_first_match(|desired, existing| {
            has_same_key_parts(desired, existing) && is_satisfied(desired, existing)
        });
        matcher.assign_first_match(|desired, existing| {
            has_same_key_parts(desired, existing)
                && find_first_key(desired).is_some_and(|key| has_same_key(key, desired, existing))
        });
        return matcher.matches;
    }
    // A first key that the provider generates is unique. Other keys can repeat.
    let unique = get_unique_key(schema);
    matcher.assign_first_match(|desired, existing| unique.is_some_and(|key| has_same_key(key, desired, existing)));
    let secondary_keys = || keys().skip(usize::from(unique.is_some()));
    if secondary_keys().next().is_some() {
        matcher.assign_unique_match(is_satisfied);
    }
    // An item with an explicit, unmatched unique key is probably new, so it is matched last.
    let has_unique_key = |item: &Value| unique.is_some_and(|key| item.get_field(key.name).is_some());
    for (with_unique_key, key) in
        [false, true].into_iter().flat_map(|with_unique_key| secondary_keys().map(move |key| (with_unique_key, key)))
    {
        // Two representations of one key are tried in the same pass, so that equal items match in order.
        let equivalent_keys = || keys().filter(|other| other.name == key.name || Some(other.name) == key.same_as);
        matcher.assign_first_match(|desired, existing| {
            has_unique_key(desired) == with_unique_key
                && equivalent_keys().any(|key| has_same_key(key, desired, existing))
        });
    }
    matcher.assign_first_match(|desired, _| find_first_key(desired).is_none());
    matcher.matches
}

/// Matches, in order, the items that `matches` leaves unmatched: an item whose keys all changed counts as modified. An
/// item with a new explicit value for the generated key counts as a different item.
pub fn match_remaining_items(
    schema: &ObjectSchema,
    matches: Vec<Option<usize>>,
    desired: &[Value],
    existing: &[Value],
) -> Vec<Option<usize>> {
    let unique = get_unique_key(schema);
    let mut matcher = ItemMatcher::new(desired, existing);
    matches.iter().flatten().for_each(|&index| matcher.is_assigned[index] = true);
    matcher.matches = matches;
    matcher.assign_first_match(|desired, _| unique.and_then(|key| desired.get_field(key.name)?.as_text()).is_none());
    matcher.matches
}

/// The key that the provider generates.
fn get_unique_key(schema: &ObjectSchema) -> Option<&'static Field> {
    schema.iter_inputs().find(|field| field.key).filter(|key| key.keep)
}

/// `desired`, where each item that is unchanged from `declared` gets its unique key from `existing`. Otherwise a new
/// item that sets fewer fields could match the existing item first.
pub fn pin_unchanged_items(
    schema: &'static ObjectSchema,
    desired: &[Value],
    declared: &[Value],
    existing: &[Value],
) -> Vec<Value> {
    let mut pinned = desired.to_vec();
    let Some(key) = get_unique_key(schema) else { return pinned };
    let is_claimed = |existing: &Value| {
        desired
            .iter()
            .filter_map(|desired| desired.get_field(key.name))
            .any(|desired| key.is_satisfied(desired, existing.as_fields()))
    };
    let mut matcher = ItemMatcher::new(desired, declared);
    matcher.is_assigned = existing.iter().map(is_claimed).collect();
    matcher.assign_first_match(|desired, declared| {
        desired.get_field(key.name).is_none() && Type::Object(schema).is_equivalent(desired, declared)
    });
    for (item, matched) in pinned.iter_mut().zip(matcher.matches) {
        if let (Value::Object(fields), Some(value)) =
            (item, matched.and_then(|old_index| existing[old_index].get_field(key.name)))
        {
            fields.insert(key.name.to_owned(), value.clone());
        }
    }
    pinned
}

/// `items`, each with its missing keys copied from the item at the same index of `current`.
pub fn fill_missing_keys(schema: &ObjectSchema, items: &[Value], current: &[Value]) -> Vec<Value> {
    let add_missing_keys = |(index, item): (usize, &Value)| {
        let mut fields = item.as_fields().clone();
        for key in schema.iter_inputs().filter(|field| field.key) {
            if let Some(value) = current.get(index).and_then(|current| current.get_field(key.name)) {
                fields.entry(key.name.to_owned()).or_insert_with(|| value.clone());
            }
        }
        Value::Object(fields)
    };
    items.iter().enumerate().map(add_missing_keys).collect()
}

struct ItemMatcher<'a> {
    desired: &'a [Value],
    existing: &'a [Value],
    matches: Vec<Option<usize>>,
    is_assigned: Vec<bool>,
    /// For each desired item, the indices of the existing items that can match it. `None` means all.
    candidate_lists: Vec<Option<Vec<usize>>>,
}

impl<'a> ItemMatcher<'a> {
    fn new(desired: &'a [Value], existing: &'a [Value]) -> Self {
        let (matches, candidate_lists) = (vec![None; desired.len()], vec![None; desired.len()]);
        Self { desired, existing, matches, is_assigned: vec![false; existing.len()], candidate_lists }
    }

    /// Assigns to each unmatched item the first unassigned item that satisfies `predicate`.
    fn assign_first_match(&mut self, predicate: impl Fn(&Value, &Value) -> bool) {
        self.assign_matches(predicate, |candidates| candidates.next());
    }

    /// Assigns to each unmatched item the unassigned item that satisfies `predicate`, if there is exactly one.
    fn assign_unique_match(&mut self, predicate: impl Fn(&Value, &Value) -> bool) {
        self.assign_matches(predicate, |candidates| candidates.next().filter(|_| candidates.next().is_none()));
    }

    fn assign_matches(
        &mut self,
        predicate: impl Fn(&Value, &Value) -> bool,
        select_candidate: impl Fn(&mut dyn Iterator<Item = usize>) -> Option<usize>,
    ) {
        let all_indices = (0..self.existing.len()).collect();
        let items = self.matches.iter_mut().zip(self.desired).zip(&self.candidate_lists);
        for ((matched, desired), candidate_list) in items.filter(|((matched, _), _)| matched.is_none()) {
            let unassigned = candidate_list
                .as_ref()
                .unwrap_or(&all_indices)
                .iter()
                .copied()
                .filter(|&index| !self.is_assigned[index]);
            *matched = select_candidate(&mut unassigned.filter(|&index| predicate(desired, &self.existing[index])));
            if let Some(index) = *matched {
                self.is_assigned[index] = true;
            }
        }
    }
}
