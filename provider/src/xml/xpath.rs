//! Queries and edits by path.

use super::Element;

/// A path relative to an element, in a subset of XPath with extensions for booleans:
///
/// | Path | Selects |
/// | --- | --- |
/// | `os/type` | the text of an element, or for an object or a list the elements themselves |
/// | `os/type/@arch` | an attribute |
/// | `controller[@type=scsi]/@model` | the same, among elements that have that attribute |
/// | `.` | the element itself |
/// | `@stp=on\|off` | a boolean with literals other than `yes` and `no` |
/// | `readonly?` | a boolean that is true if the element exists |
pub struct XPath<'a> {
    steps: Vec<XPathStep<'a>>,
    pub attribute: Option<&'a str>,
    pub bool_encoding: BoolEncoding<'a>,
}

#[derive(Clone, Copy)]
pub enum BoolEncoding<'a> {
    Literals { yes: &'a str, no: &'a str },
    Presence,
}

#[derive(Clone, Copy)]
struct XPathStep<'a> {
    name: &'a str,
    predicate: Option<(&'a str, &'a str)>,
}

impl<'a> XPathStep<'a> {
    fn parse(text: &'a str) -> Self {
        let (name, predicate) = text.split_once("[@").unwrap_or((text, ""));
        Self { name, predicate: predicate.trim_end_matches(']').split_once('=') }
    }

    fn is_match(&self, element: &Element) -> bool {
        element.name == self.name
            && self.predicate.is_none_or(|(name, value)| element.get_attribute(name) == Some(value))
    }

    fn create_element(&self) -> Element {
        let mut element = Element::new(self.name);
        if let Some((name, value)) = self.predicate {
            element.set_attribute(name, value);
        }
        element
    }

    fn get_or_insert<'e>(&self, parent: &'e mut Element) -> &'e mut Element {
        if !parent.iter_children().any(|child| self.is_match(child)) {
            parent.append_child(self.create_element());
        }
        parent.iter_children_mut().find(|child| self.is_match(child)).expect("a matching child was just inserted")
    }
}

impl<'a> XPath<'a> {
    pub fn parse(text: &'a str) -> Self {
        let literals = text.rsplit_once('=').and_then(|(path, literals)| Some((path, literals.split_once('|')?)));
        let (path, flag) = match (text.strip_suffix('?'), literals) {
            (Some(path), _) => (path, BoolEncoding::Presence),
            (None, Some((path, (yes, no)))) => (path, BoolEncoding::Literals { yes, no }),
            (None, None) => (text, BoolEncoding::Literals { yes: "yes", no: "no" }),
        };
        let attribute = path.rsplit('/').next().and_then(|last| last.strip_prefix('@'));
        let steps = path.split('/').filter(|step| !step.starts_with('@') && *step != ".");
        Self { steps: steps.map(XPathStep::parse).collect(), attribute, bool_encoding: flag }
    }

    pub fn find_all<'e>(&self, root: &'e Element) -> Vec<&'e Element> {
        self.steps.iter().fold(vec![root], |parents, step| {
            parents.into_iter().flat_map(Element::iter_children).filter(|child| step.is_match(child)).collect()
        })
    }

    /// The selected attribute or text of `element`, which is a match of this path.
    pub fn get_value<'e>(&self, element: &'e Element) -> Option<&'e str> {
        match self.attribute {
            Some(name) => element.get_attribute(name),
            None => Some(element.get_text()),
        }
    }

    pub fn set_value(&self, element: &mut Element, value: &str) {
        match self.attribute {
            Some(name) => element.set_attribute(name, value),
            None => element.set_text(value),
        }
    }

    /// The first matching element. If there is none, it is inserted with its missing ancestors.
    pub fn get_or_insert<'e>(&self, root: &'e mut Element) -> &'e mut Element {
        self.steps.iter().fold(root, |parent, step| step.get_or_insert(parent))
    }

    /// A new detached element that matches the last step.
    pub fn create_element(&self) -> Element {
        self.steps.last().map(XPathStep::create_element).unwrap_or_default()
    }

    /// Replaces the matching elements with `elements`.
    pub fn replace_all(&self, root: &mut Element, elements: Vec<Element>) {
        let Some((last, parents)) = self.steps.split_last() else { return };
        let parent = parents.iter().fold(&mut *root, |parent, step| step.get_or_insert(parent));
        parent.replace_children(|child| last.is_match(child), elements);
        prune_empty_elements(parents, root);
    }

    /// Removes the attribute or the elements, and the ancestors that become empty.
    pub fn remove_from(&self, root: &mut Element) {
        if self.find_all(root).is_empty() {
            return;
        }
        match self.attribute {
            Some(name) => {
                self.get_or_insert(root).remove_attribute(name);
                self.prune_empty(root);
            }
            None => self.replace_all(root, Vec::new()),
        }
    }

    /// Removes the empty elements along the path, from the leaf upwards.
    pub fn prune_empty(&self, root: &mut Element) {
        prune_empty_elements(&self.steps, root);
    }
}

fn prune_empty_elements(steps: &[XPathStep], parent: &mut Element) {
    let Some((step, remaining_steps)) = steps.split_first() else { return };
    for child in parent.iter_children_mut().filter(|child| step.is_match(child)) {
        prune_empty_elements(remaining_steps, child);
    }
    parent.remove_children(|child| step.is_match(child) && (child.is_empty() || *child == step.create_element()));
}

/// Shorthands that take the path as a string.
impl Element {
    pub fn find_all(&self, xpath: &str) -> Vec<&Element> {
        XPath::parse(xpath).find_all(self)
    }

    pub fn find_all_mut(&mut self, xpath: &str) -> Vec<&mut Element> {
        XPath::parse(xpath).steps.iter().fold(vec![self], |parents, step| {
            parents.into_iter().flat_map(Element::iter_children_mut).filter(|child| step.is_match(child)).collect()
        })
    }

    pub fn has_path(&self, xpath: &str) -> bool {
        self.get_value(xpath).is_some()
    }

    pub fn get_value(&self, xpath: &str) -> Option<&str> {
        let xpath = XPath::parse(xpath);
        xpath.get_value(xpath.find_all(self).first()?)
    }

    pub fn set_value(&mut self, xpath: &str, value: impl ToString) {
        let xpath = XPath::parse(xpath);
        xpath.set_value(xpath.get_or_insert(self), &value.to_string());
    }

    pub fn with_value(mut self, xpath: &str, value: impl ToString) -> Self {
        self.set_value(xpath, value);
        self
    }

    /// The first element at `xpath`, which is inserted if there is none.
    pub fn get_or_insert(&mut self, xpath: &str) -> &mut Element {
        XPath::parse(xpath).get_or_insert(self)
    }

    pub fn remove_path(&mut self, xpath: &str) {
        XPath::parse(xpath).remove_from(self);
    }
}
