//! A reversible merge of an XML fragment into a definition.
//!
//! The merge returns a [`Layer`]: the fragment, annotated with each element's previous values. Reverting the layer
//! gives the base definition, which the other inputs are read from and written to.

use std::fmt::{self, Display};

use property_schema::Scalar;

use super::matching::{
    MatchKey, SIZE_ATTRIBUTES, count_matches, is_namespace_declaration, is_same_size, is_same_value,
};
use super::{Element, Fragment};

/// An element of a layer that stores its parent's previous attributes and text.
const PREVIOUS_ELEMENT: &str = "pulumi:was";
/// An attribute that marks the elements that the merge added.
const ADDED_ATTRIBUTE: &str = "pulumi:added";
/// Container elements, whose children may also come from outside the fragment.
const CONTAINER_ELEMENTS: [&str; 6] = ["dns", "dhcp", "metadata", "features", "cputune", "dnsmasq:options"];

#[derive(Clone)]
pub struct Layer(Element);

/// A definition without its layer.
pub struct UnlayeredDefinition {
    pub base: Element,
    /// The elements that the layer had added, each as a pair: as in the fragment, and as libvirt completed it.
    removed: Vec<(Element, Element)>,
}

impl Scalar for Layer {
    fn parse(text: &str) -> Result<Self, String> {
        Element::parse(text).map(Self).map_err(|error| error.to_string())
    }
}

impl Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl UnlayeredDefinition {
    pub fn new(definition: &Element, layer: Option<&Layer>) -> Self {
        let mut unlayered = Self { base: definition.clone(), removed: Vec::new() };
        if let Some(Layer(layer)) = layer {
            revert_layer(&mut unlayered.base, layer, &mut unlayered.removed);
        }
        unlayered
    }

    /// Merges `fragment` into `base`. An unchanged element keeps the values that libvirt assigned to it.
    pub fn merge_fragment(mut self, fragment: Option<&Fragment>) -> (Element, Option<Layer>) {
        let layer =
            fragment.map(|Fragment(fragment)| Layer(merge_element(&mut self.base, fragment, &mut self.removed)));
        (self.base, layer)
    }
}

impl Layer {
    /// The values of `definition` at the layer's paths. They equal the fragment unless they have drifted.
    pub fn extract_fragment(&self, definition: &Element) -> Fragment {
        Fragment(project_layer(&self.0, definition))
    }
}

fn iter_layer_children(layer: &Element) -> impl Iterator<Item = &Element> {
    layer.iter_children().filter(|child| child.name != PREVIOUS_ELEMENT)
}

fn strip_annotations(layer: &Element) -> Element {
    let mut unannotated = layer.with_children(iter_layer_children(layer).map(strip_annotations));
    unannotated.remove_attribute(ADDED_ATTRIBUTE);
    unannotated
}

/// For each child of a fragment or a layer, the index of the matching child of `element`.
fn match_children(layer: &Element, element: &Element) -> Vec<Option<usize>> {
    let (unannotated, mut is_matched) = (strip_annotations(layer), vec![false; element.iter_children().count()]);
    let find_match = |(child_index, (layer_child, annotated)): (usize, (&Element, &Element))| {
        let candidates = element
            .iter_children()
            .enumerate()
            .filter(|(index, current)| !is_matched[*index] && current.name == layer_child.name);
        let mut candidates = candidates.collect::<Vec<_>>().into_iter();
        let found = match MatchKey::from_element(layer_child, &unannotated) {
            MatchKey::Name => candidates.next(),
            MatchKey::Values(values) => candidates.find(|(_, current)| {
                values
                    .iter()
                    .all(|(xpath, value)| current.get_value(xpath).is_some_and(|current| is_same_value(value, current)))
            }),
            // An element that the layer added still matches if more than half of its values do.
            MatchKey::None => {
                let get_min_matches = |total_count: usize| {
                    if annotated.get_attribute(ADDED_ATTRIBUTE).is_some() {
                        total_count / 2 + total_count.min(1)
                    } else {
                        total_count
                    }
                };
                let scored = candidates.map(|(index, current)| (count_matches(layer_child, current), index, current));
                let mut closest: Vec<_> = scored
                    .filter(|((match_count, total_count), ..)| *match_count >= get_min_matches(*total_count))
                    .collect();
                let min_mismatches =
                    closest.iter().map(|((match_count, total_count), ..)| total_count - match_count).min();
                closest.retain(|((match_count, total_count), ..)| Some(total_count - match_count) == min_mismatches);
                // Added elements follow the equivalent elements that the other inputs produce.
                let own_count =
                    iter_layer_children(layer).skip(child_index).filter(|later| later.is_equivalent(annotated)).count();
                let skip_count = if annotated.get_attribute(ADDED_ATTRIBUTE).is_some() {
                    closest.len().saturating_sub(own_count)
                } else {
                    0
                };
                closest.get(skip_count).map(|&(_, index, current)| (index, current))
            }
        };
        found.map(|(index, _)| index).inspect(|index| is_matched[*index] = true)
    };
    unannotated.iter_children().zip(iter_layer_children(layer)).enumerate().map(find_match).collect()
}

fn has_text(element: &Element) -> bool {
    !element.get_text().trim().is_empty()
}

fn mark_added(layer_child: &Element) -> Element {
    let mut added = layer_child.with_children(layer_child.iter_children().map(mark_added));
    added.set_attribute(ADDED_ATTRIBUTE, "");
    added
}

fn merge_element(element: &mut Element, fragment: &Element, reusable: &mut Vec<(Element, Element)>) -> Element {
    let (mut layer, mut previous) = (fragment.clone(), Element::new(PREVIOUS_ELEMENT));
    let mut children = Vec::new();
    for (layer_child, match_index) in fragment.iter_children().zip(match_children(fragment, element)) {
        // An element that the layer added is added again, even if the other inputs now produce an equivalent one.
        let was_added = reusable.iter().any(|(written, _)| written.is_equivalent(layer_child));
        let match_index = match_index
            .filter(|_| !was_added || !matches!(MatchKey::from_element(layer_child, fragment), MatchKey::None));
        children.push(match match_index.and_then(|index| element.iter_children_mut().nth(index)) {
            Some(current) => merge_element(current, layer_child, reusable),
            None => {
                let reusable_index = reusable.iter().position(|(written, _)| written.is_equivalent(layer_child));
                let mut added = reusable_index.map_or_else(|| layer_child.clone(), |index| reusable.remove(index).1);
                // The reused element may have drifted.
                if reusable_index.is_some() {
                    merge_element(&mut added, layer_child, &mut Vec::new());
                }
                element.append_child(added);
                mark_added(layer_child)
            }
        });
    }
    for (name, value) in &fragment.attributes {
        if let Some(previous_value) = element.get_attribute(name) {
            previous.set_attribute(name, previous_value);
        }
        element.set_attribute(name, value);
    }
    if has_text(fragment) {
        // A number without a unit has libvirt's default unit, not the unit of the previous value.
        if let Some(unit) = fragment.get_attribute("unit").is_none().then(|| element.remove_attribute("unit")).flatten()
        {
            previous.set_attribute("unit", &unit);
        }
        previous.set_text(element.get_text());
        element.set_text(fragment.get_text());
    }
    children.push(previous);
    layer.replace_children(|_| true, children);
    layer
}

fn revert_layer(element: &mut Element, layer: &Element, removed: &mut Vec<(Element, Element)>) {
    let mut children: Vec<_> = element.iter_children().cloned().map(Some).collect();
    for (layer_child, index) in iter_layer_children(layer)
        .zip(match_children(layer, element))
        .filter_map(|(layer_child, index)| Some((layer_child, index?)))
    {
        let is_added = layer_child.get_attribute(ADDED_ATTRIBUTE).is_some();
        let is_container = CONTAINER_ELEMENTS.contains(&layer_child.name.as_str());
        match &mut children[index] {
            Some(child) if is_added && is_container => {
                revert_layer(child, layer_child, removed);
                children[index].take_if(|child| child.is_empty());
            }
            child if is_added => removed.extend(child.take().map(|child| (strip_annotations(layer_child), child))),
            child => child.iter_mut().for_each(|child| revert_layer(child, layer_child, removed)),
        }
    }
    element.replace_children(|_| true, children.into_iter().flatten().collect());
    let previous = layer.iter_children().find(|child| child.name == PREVIOUS_ELEMENT);
    for (name, _) in layer.attributes.iter().filter(|(name, _)| !is_namespace_declaration(name)) {
        match previous.and_then(|previous| previous.get_attribute(name)) {
            Some(previous_value) => element.set_attribute(name, previous_value),
            None => drop(element.remove_attribute(name)),
        }
    }
    if has_text(layer) {
        element.set_text(previous.map(Element::get_text).unwrap_or_default());
        previous
            .and_then(|previous| previous.get_attribute("unit"))
            .into_iter()
            .for_each(|unit| element.set_attribute("unit", unit));
    }
}

fn project_layer(layer: &Element, element: &Element) -> Element {
    let mut projection = strip_annotations(layer);
    let has_same_size = is_same_size(&projection, element);
    projection.attributes.retain_mut(|(name, value)| {
        let is_equivalent =
            is_namespace_declaration(name) || (has_same_size && SIZE_ATTRIBUTES.contains(&name.as_str()));
        match element.get_attribute(name) {
            _ if is_equivalent => true,
            Some(current) if !is_same_value(value, current) => {
                current.clone_into(value);
                true
            }
            current => current.is_some(),
        }
    });
    if has_text(layer) && !has_same_size && !is_same_value(layer.get_text(), element.get_text()) {
        projection.set_text(element.get_text());
    }
    let get_child = |index| element.iter_children().nth(index);
    let children = iter_layer_children(layer)
        .zip(match_children(layer, element))
        .filter_map(|(layer_child, index)| Some(project_layer(layer_child, get_child(index?)?)));
    projection.replace_children(|_| true, children.collect());
    projection
}
