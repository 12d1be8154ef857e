//! A lossless document tree, so that an edit preserves the rest of the document.

/// Names keep their namespace prefixes, and namespace declarations are ordinary attributes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Element {
    pub name: String,
    pub(super) attributes: Vec<(String, String)>,
    pub(super) nodes: Vec<Node>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Node {
    Element(Element),
    Text(String),
    /// A comment or a processing instruction, with its delimiters.
    Verbatim(String),
}

impl Node {
    fn as_element(&self) -> Option<&Element> {
        match self {
            Self::Element(element) => Some(element),
            _ => None,
        }
    }

    fn as_element_mut(&mut self) -> Option<&mut Element> {
        match self {
            Self::Element(element) => Some(element),
            _ => None,
        }
    }
}

impl Element {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    pub fn get_attribute(&self, name: &str) -> Option<&str> {
        self.attributes.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn set_attribute(&mut self, name: &str, value: &str) {
        match self.attributes.iter_mut().find(|(key, _)| key == name) {
            Some((_, old)) => value.clone_into(old),
            None => self.attributes.push((name.to_owned(), value.to_owned())),
        }
    }

    pub fn remove_attribute(&mut self, name: &str) -> Option<String> {
        let index = self.attributes.iter().position(|(key, _)| key == name)?;
        Some(self.attributes.remove(index).1)
    }

    pub fn get_text(&self) -> &str {
        let text = self.nodes.iter().find_map(|node| match node {
            Node::Text(text) => Some(text.as_str()),
            _ => None,
        });
        text.unwrap_or_default()
    }

    pub fn set_text(&mut self, text: &str) {
        self.nodes = vec![Node::Text(text.to_owned())];
    }

    pub fn iter_children(&self) -> impl Iterator<Item = &Element> {
        self.nodes.iter().filter_map(Node::as_element)
    }

    pub fn iter_children_mut(&mut self) -> impl Iterator<Item = &mut Element> {
        self.nodes.iter_mut().filter_map(Node::as_element_mut)
    }

    /// The descendants named `name`, at any depth.
    pub fn find_descendants<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Element> {
        let mut unvisited: Vec<_> = self.iter_children().collect();
        let descendants =
            std::iter::from_fn(move || unvisited.pop().inspect(|next| unvisited.extend(next.iter_children())));
        descendants.filter(move |element| element.name == name)
    }

    /// Equality that ignores surrounding whitespace, comments and attribute order.
    pub fn is_equivalent(&self, other: &Element) -> bool {
        self.name == other.name
            && self.attributes.len() == other.attributes.len()
            && self.attributes.iter().all(|(name, value)| other.get_attribute(name) == Some(value))
            && self.get_text().trim() == other.get_text().trim()
            && self.iter_children().count() == other.iter_children().count()
            && self.iter_children().zip(other.iter_children()).all(|(child, other)| child.is_equivalent(other))
    }

    /// A copy whose child elements are `children`.
    pub(super) fn with_children(&self, children: impl Iterator<Item = Element>) -> Self {
        let nodes = self.nodes.iter().filter(|node| node.as_element().is_none()).cloned();
        let nodes = nodes.chain(children.map(Node::Element)).collect();
        Self { name: self.name.clone(), attributes: self.attributes.clone(), nodes }
    }

    pub fn append_child(&mut self, child: Element) {
        self.nodes.push(Node::Element(child));
    }

    /// Inserts `child` after the first child named `name`, or appends it if there is none.
    pub fn insert_child_after(&mut self, name: &str, child: Element) {
        let index = self.nodes.iter().position(|node| node.as_element().is_some_and(|element| element.name == name));
        self.nodes.insert(index.map_or(self.nodes.len(), |index| index + 1), Node::Element(child));
    }

    /// Removes and returns the children that match `predicate`.
    pub fn remove_children(&mut self, predicate: impl Fn(&Element) -> bool) -> Vec<Element> {
        let removed = self.nodes.extract_if(.., |node| node.as_element().is_some_and(&predicate));
        removed.filter_map(|mut node| node.as_element_mut().map(std::mem::take)).collect()
    }

    /// Replaces the children that match `predicate` with `children`, in order, and appends any that remain.
    pub fn replace_children(&mut self, predicate: impl Fn(&Element) -> bool, children: Vec<Element>) {
        let mut children = children.into_iter();
        self.nodes.retain_mut(|node| match node.as_element_mut().filter(|element| predicate(element)) {
            Some(existing) => children.next().map(|child| *existing = child).is_some(),
            None => true,
        });
        self.nodes.extend(children.map(Node::Element));
    }

    pub fn is_empty(&self) -> bool {
        self.attributes.is_empty() && self.iter_children().next().is_none() && self.get_text().trim().is_empty()
    }
}
