//! Parsing and serialization of documents.

use std::fmt::{self, Display};

use anyhow::{Context, Result, ensure};
use quick_xml::escape::{escape, resolve_predefined_entity};
use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, XmlVersion};

use super::element::{Element, Node};

/// The limit of libvirt's parser. It also bounds the recursion over a tree.
const MAX_DEPTH: usize = 256;
const CUSTOM_ENTITY_MESSAGE: &str = "XML has an entity other than `&lt;`, `&gt;`, `&amp;`, `&quot;` and `&apos;`";

impl Element {
    pub fn parse(xml: &str) -> Result<Self> {
        let mut reader = Reader::from_str(xml);
        reader.config_mut().expand_empty_elements = true;
        let mut open_elements: Vec<Element> = Vec::new();
        let mut root = None;
        loop {
            let node = match reader.read_event().context("malformed XML")? {
                Event::Start(start) => {
                    ensure!(open_elements.len() < MAX_DEPTH, "XML is nested more than {MAX_DEPTH} levels deep");
                    open_elements.push(Self::from_start_tag(&start)?);
                    continue;
                }
                Event::End(_) => {
                    let element = open_elements.pop().context("malformed XML")?;
                    if open_elements.is_empty() {
                        ensure!(root.replace(element).is_none(), "XML has a second root element");
                        continue;
                    }
                    Node::Element(element)
                }
                Event::Text(text) => Node::Text(text.xml10_content().into_owned()),
                Event::CData(text) => Node::Text(text.xml10_content().into_owned()),
                Event::GeneralRef(entity) => Node::Text(match entity.resolve_char_ref()? {
                    Some(character) => character.to_string(),
                    None => resolve_predefined_entity(&entity).context(CUSTOM_ENTITY_MESSAGE)?.to_owned(),
                }),
                Event::Comment(comment) => Node::Verbatim(format!("<!--{}-->", &*comment)),
                Event::PI(instruction) => Node::Verbatim(format!("<?{}?>", &*instruction)),
                Event::Decl(_) | Event::DocType(_) | Event::Empty(_) => continue,
                Event::Eof => {
                    return root.filter(|_| open_elements.is_empty()).context("XML ends before its root element does");
                }
            };
            let Some(parent) = open_elements.last_mut() else {
                ensure!(!matches!(node, Node::Text(text) if !text.trim().is_empty()), "XML has text outside its root");
                continue;
            };
            match (parent.nodes.last_mut(), node) {
                (Some(Node::Text(previous)), Node::Text(text)) => previous.push_str(&text),
                (_, node) => parent.nodes.push(node),
            }
        }
    }

    fn from_start_tag(start: &BytesStart) -> Result<Self> {
        let mut element = Self::new(validate_name(start.name().0)?);
        for attribute in start.attributes() {
            let attribute = attribute.context("malformed XML")?;
            let value = attribute.normalized_value(XmlVersion::Implicit1_0).context(CUSTOM_ENTITY_MESSAGE)?;
            element.attributes.push((validate_name(attribute.key.0)?.to_owned(), value.into_owned()));
        }
        Ok(element)
    }
}

/// quick-xml accepts any name, and names are serialized without escaping.
fn validate_name(name: &str) -> Result<&str> {
    let is_name_char = |c: char| !c.is_ascii() || c.is_ascii_alphanumeric() || "-_.:".contains(c);
    ensure!(!name.is_empty() && name.chars().all(is_name_char), "XML has a malformed name");
    Ok(name)
}

impl Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "<{}", self.name)?;
        for (name, value) in &self.attributes {
            // A parser would normalize these characters to spaces.
            let value = escape(value).replace('\n', "&#10;").replace('\t', "&#9;");
            write!(f, " {name}=\"{value}\"")?;
        }
        if self.nodes.is_empty() {
            return f.write_str("/>");
        }
        f.write_str(">")?;
        for node in &self.nodes {
            match node {
                Node::Element(element) => element.fmt(f)?,
                Node::Text(text) => f.write_str(&escape(text))?,
                Node::Verbatim(markup) => f.write_str(markup)?,
            }
        }
        write!(f, "</{}>", self.name)
    }
}
