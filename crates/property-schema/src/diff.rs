//! The diff between a resource's old and new inputs.
//!
//! One pass computes both the changes that a preview shows and the two sides of the patch that an update applies, so
//! they are always consistent.

use pulumi_provider::{DiffKind, Map, Path, Value};

use crate::list_matching::{fill_missing_keys, match_items, match_remaining_items, pin_unchanged_items};
use crate::{ChangeImpact, Field, ObjectSchema, Type};

pub struct InputDiff {
    pub changes: Vec<Change>,
    /// The two sides of the patch. They differ only at changed paths. List items include the keys that identify them,
    /// and new items their defaults.
    pub from: Map,
    pub to: Map,
    /// The outputs after the update, unknown where the host determines them.
    pub expected: Map,
}

#[derive(Debug)]
pub struct Change {
    pub path: Path,
    pub kind: DiffKind,
    pub impact: ChangeImpact,
    /// The reason for the impact, if it differs from the declared one.
    pub reason: Option<String>,
}

impl InputDiff {
    /// `current` has the object's outputs, whose lists are in the same order as in `old`. Setting an input to its
    /// current value is not a change.
    pub fn from_inputs(schema: &ObjectSchema, old: &Map, new: &Map, current: &Map) -> Self {
        Self::compute_diff(schema, old, new, current, false)
    }

    /// The first diff after an import, in which the program may adopt any item of a `shared` list by declaring it.
    pub fn from_imported_inputs(schema: &ObjectSchema, old: &Map, new: &Map, current: &Map) -> Self {
        Self::compute_diff(schema, old, new, current, true)
    }

    fn compute_diff(schema: &ObjectSchema, old: &Map, new: &Map, current: &Map, is_adopting: bool) -> Self {
        let mut state = DiffState { changes: Vec::new(), is_adopting };
        let PatchSides { from, to, expected } = diff_object(schema, old, new, current, &Path::default(), &mut state);
        Self { changes: state.changes, from, to, expected }
    }

    /// The outputs that a new object will have.
    pub fn predict_initial_outputs(schema: &ObjectSchema, inputs: &Map) -> Map {
        let expected = schema.fields.iter().filter_map(|field| {
            let value = match inputs.get(field.name) {
                Some(value) => field.ty.map_objects(value, &Self::predict_initial_outputs),
                None if field.is_read_back() => Value::Unknown,
                None => return None,
            };
            Some((field.name.to_owned(), value))
        });
        expected.collect()
    }

    pub fn has_change_at(&self, path: impl Into<Path>) -> bool {
        let path = path.into();
        self.changes.iter().any(|change| change.path.has_overlap_with(&path))
    }

    pub fn iter_changes_with_impact(&self, impact: ChangeImpact) -> impl Iterator<Item = &Change> {
        self.changes.iter().filter(move |change| change.impact == impact)
    }

    pub fn has_impact(&self, impact: ChangeImpact) -> bool {
        self.iter_changes_with_impact(impact).next().is_some()
    }

    /// Overrides the declared impact of the changes at or below `path`.
    pub fn set_impact(&mut self, path: impl Into<Path>, impact: ChangeImpact, reason: &str) {
        let path = path.into();
        for change in self.changes.iter_mut().filter(|change| change.path.is_within(&path)) {
            change.set_impact(impact, reason);
        }
    }
}

impl Change {
    pub fn new(path: impl Into<Path>, kind: DiffKind, impact: ChangeImpact) -> Self {
        Self { path: path.into(), kind, impact, reason: None }
    }

    pub fn set_impact(&mut self, impact: ChangeImpact, reason: &str) {
        (self.impact, self.reason) = (impact, Some(reason.to_owned()));
    }
}

#[derive(Default)]
struct PatchSides<T> {
    from: T,
    to: T,
    expected: T,
}

struct DiffState {
    changes: Vec<Change>,
    is_adopting: bool,
}

type OptionalValue = Option<Value>;

fn diff_object(
    schema: &ObjectSchema,
    old: &Map,
    new: &Map,
    current: &Map,
    parent_path: &Path,
    state: &mut DiffState,
) -> PatchSides<Map> {
    let mut sides = PatchSides::<Map>::default();
    let changes_before = state.changes.len();
    for field in schema.fields {
        let side = match new.get(field.name) {
            Some(desired) if field.is_input() => {
                diff_set_field(field, old.get(field.name), desired, current, parent_path, state)
            }
            _ => diff_unset_field(schema, field, old.get(field.name), new, current, parent_path, state),
        };
        let maps = [&mut sides.from, &mut sides.to, &mut sides.expected];
        for (map, value) in maps.into_iter().zip([side.from, side.to, side.expected]) {
            map.extend(value.map(|value| (field.name.to_owned(), value)));
        }
    }
    // In a changed device, fields that the program leaves unset may depend on the changed ones.
    let is_device = matches!(parent_path.as_segments().last(), Some(pulumi_provider::PathSegment::Index(_)));
    if is_device && state.changes[changes_before..].iter().any(|change| change.impact > ChangeImpact::Free) {
        let unset_fields =
            schema.fields.iter().filter(|f| f.is_read_back() && !(f.keep && f.key) && !new.contains_key(f.name));
        sides.expected.extend(unset_fields.map(|field| (field.name.to_owned(), Value::Unknown)));
    }
    sides
}

fn diff_set_field(
    field: &'static Field,
    old: Option<&Value>,
    desired: &Value,
    current: &Map,
    parent_path: &Path,
    state: &mut DiffState,
) -> PatchSides<OptionalValue> {
    let path = parent_path.with_field(field.name);
    let current_value = current.get(field.name);
    match (&field.ty, desired) {
        (Type::Object(schema), Value::Object(desired)) if field.anchor && old.or(current_value).is_none() => {
            state.changes.push(Change::new(path, DiffKind::Add, field.get_impact()));
            let [to, expected] = [schema.with_defaults(desired), InputDiff::predict_initial_outputs(schema, desired)];
            return PatchSides { from: None, to: Some(Value::Object(to)), expected: Some(Value::Object(expected)) };
        }
        (Type::Object(schema), Value::Object(desired)) => {
            let [old, current_value] = [old, current_value].map(|value| value.unwrap_or(&Value::Null).as_fields());
            let first_change_index = state.changes.len();
            let PatchSides { from, to, expected } = diff_object(schema, old, desired, current_value, &path, state);
            if schema.has_parts() {
                state.changes[first_change_index..].iter_mut().for_each(|change| change.impact = field.get_impact());
            }
            let [from, to, expected] = [from, to, expected].map(|map| Some(Value::Object(map)));
            return PatchSides { from, to, expected };
        }
        (Type::List(Type::Object(schema)), Value::List(desired)) => {
            return diff_list(field, schema, old, desired, current_value.map_or(&[], Value::as_items), &path, state);
        }
        _ => {}
    }
    let implied = field.get_default_value().filter(|_| !field.is_read_back());
    let is_unchanged = match old.or(implied.as_ref()) {
        Some(old) if field.ty.is_satisfied(desired, old) => true,
        _ => field.is_read_back() && field.is_satisfied(desired, current),
    };
    let to = Some(desired.clone());
    if is_unchanged {
        return PatchSides { from: to.clone(), expected: current_value.cloned().or(to.clone()), to };
    }
    let kind = if old.is_some() { DiffKind::Update } else { DiffKind::Add };
    state.changes.push(Change::new(path, kind, get_max_impact(field)));
    // The patch finds an item by its current key.
    let from = old.or(current_value.filter(|_| field.key && field.keep));
    PatchSides { from: from.cloned(), expected: to.clone(), to }
}

fn diff_unset_field(
    schema: &ObjectSchema,
    field: &'static Field,
    old: Option<&Value>,
    new: &Map,
    current: &Map,
    parent_path: &Path,
    state: &mut DiffState,
) -> PatchSides<OptionalValue> {
    let current_value = current.get(field.name).cloned();
    // If another member of the `one_of` group is set, that member carries the change, if any.
    let is_superseded = schema.iter_conflicting_fields(field).any(|other| new.contains_key(other.name));
    let Some(old) = old.filter(|_| field.is_input() && !field.keep && !field.at_creation && !is_superseded) else {
        let pinned = current_value.clone().filter(|_| field.key && field.keep);
        let expected = current_value.filter(|_| field.is_read_back());
        return PatchSides { from: pinned.clone(), to: pinned, expected };
    };
    let fallback = field.get_default_value().or(match field.ty {
        Type::Object(_) if !field.anchor => Some(Value::Object(Map::new())),
        Type::List(Type::Object(_)) => Some(Value::List(Vec::new())),
        _ => None,
    });
    let path = parent_path.with_field(field.name);
    let expected = field.is_read_back().then_some(Value::Unknown);
    let Some(fallback) = fallback else {
        state.changes.push(Change::new(path, DiffKind::Delete, field.get_impact()));
        return PatchSides { from: Some(old.clone()), to: None, expected };
    };
    let first_change_index = state.changes.len();
    let sides = diff_set_field(field, Some(old), &fallback, current, parent_path, state);
    for change in state.changes[first_change_index..].iter_mut().filter(|change| change.path == path) {
        change.kind = DiffKind::Delete;
    }
    sides
}

fn diff_list(
    field: &Field,
    schema: &'static ObjectSchema,
    old: Option<&Value>,
    desired: &[Value],
    current: &[Value],
    parent_path: &Path,
    state: &mut DiffState,
) -> PatchSides<OptionalValue> {
    // A previously unmanaged list starts from the existing items, with none of their fields declared.
    let unmanaged = vec![Value::Object(Map::new()); current.len()];
    let declared = old.map_or(&unmanaged[..], Value::as_items);
    let existing = match old {
        Some(_) => fill_missing_keys(schema, declared, current),
        None => current.to_vec(),
    };
    let mut matches =
        match_items(schema, field.shared, &pin_unchanged_items(schema, desired, declared, &existing), &existing);
    if !field.shared {
        matches = match_remaining_items(schema, matches, desired, &existing);
    } else if old.is_none() && !state.is_adopting {
        // An existing item that matches only by key belongs to another client, and must not be modified.
        for (matched, item) in matches.iter_mut().zip(desired) {
            matched.take_if(|old_index| !Type::Object(schema).is_satisfied(item, &existing[*old_index]));
        }
    }

    let identified = fill_missing_keys(schema, declared, current);
    let mut from: Vec<OptionalValue> = identified.iter().cloned().map(Some).collect();
    let (mut to, mut expected) = (Vec::new(), Vec::new());
    for (index, (item, matched)) in desired.iter().zip(&matches).enumerate() {
        let path = parent_path.with_index(index);
        match (item, *matched) {
            (Value::Object(fields), Some(old_index)) => {
                let current_value = current.get(old_index).unwrap_or(&Value::Null).as_fields();
                let sides = diff_object(schema, declared[old_index].as_fields(), fields, current_value, &path, state);
                from[old_index] = Some(Value::Object(sides.from));
                to.push(Value::Object(sides.to));
                expected.push(Value::Object(sides.expected));
            }
            _ => {
                let kind = if matched.is_some() { DiffKind::Update } else { DiffKind::Add };
                state.changes.push(Change::new(path, kind, field.get_impact()));
                to.push(Type::Object(schema).map_objects(item, &ObjectSchema::with_defaults));
                expected.push(Type::Object(schema).map_objects(item, &InputDiff::predict_initial_outputs));
            }
        }
    }
    for old_index in (0..declared.len()).filter(|old_index| !matches.contains(&Some(*old_index))) {
        match (old, field.shared) {
            (Some(_), _) => {
                state.changes.push(Change::new(parent_path.with_index(old_index), DiffKind::Delete, field.get_impact()))
            }
            (None, true) => from[old_index] = None,
            (None, false) => state.changes.push(Change {
                reason: Some("it removes an item that the program does not list".into()),
                ..Change::new(parent_path.clone(), DiffKind::Add, field.get_impact())
            }),
        }
    }
    // The outputs follow the program's order, so reordering requires an update.
    let is_in_order = matches.iter().flatten().is_sorted();
    let omits_items = from.contains(&None) && !desired.is_empty();
    if !is_in_order || omits_items {
        let kind = if old.is_some() { DiffKind::Update } else { DiffKind::Add };
        state.changes.push(Change::new(parent_path.clone(), kind, ChangeImpact::Free));
    }
    let [from, to, expected] =
        [from.into_iter().flatten().collect(), to, expected].map(|items| Some(Value::List(items)));
    PatchSides { from, to, expected }
}

/// The highest impact of `field` and its nested fields: an unknown object may change in any of them.
fn get_max_impact(field: &Field) -> ChangeImpact {
    let nested_impact = match field.ty {
        Type::Object(schema) | Type::List(&Type::Object(schema)) => schema.iter_inputs().map(get_max_impact).max(),
        _ => None,
    };
    nested_impact.unwrap_or(ChangeImpact::Free).max(field.get_impact())
}
