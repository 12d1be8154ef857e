//! Parsing and validation of `extraXml`.

use std::fmt::{self, Display};

use property_schema::{Scalar, is_valid_xml_text};

use super::Element;
use super::element::Node;

// All limits are far above real use. Matching takes quadratic time in the number of siblings.
const MAX_BYTES: usize = 256 << 10;
const MAX_ELEMENTS: usize = 1024;
const MAX_ATTRIBUTES: usize = 64;
const MAX_DEPTH: usize = 32;

/// Part of a definition, in libvirt's own XML.
#[derive(Clone)]
pub struct Fragment(pub Element);

impl Scalar for Fragment {
    const DOC: &'static str = "A fragment of libvirt's own XML, for settings that have no input. It is merged into \
        the XML that the other inputs produce, and libvirt validates the result. A repeatable element is matched by \
        its key, such as a name, an address or a disk's target, and is added if none matches. Removing the \
        fragment reverts its changes.";

    fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err("is larger than 256 KiB; limit it to settings that have no input".into());
        }
        if text.contains('\0') {
            return Err(crate::types::NUL_CHARACTER_MESSAGE.into());
        }
        let root = Element::parse(text.trim_start_matches('\u{feff}'));
        let mut root = root.map_err(|error| format!("must be well-formed XML with one root element: {error:#}"))?;
        normalize_element(&mut root, 1, &mut 0)?;
        Ok(Self(root))
    }

    fn is_satisfied_by(&self, current: &Self) -> bool {
        self.0.is_equivalent(&current.0)
    }

    /// True if the fragment contains a VNC or SPICE password.
    fn is_secret(&self) -> bool {
        self.0.find_descendants("graphics").any(|graphics| graphics.get_attribute("passwd").is_some())
    }
}

impl Display for Fragment {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Removes comments, which could split a text value, and rejects content that cannot be merged into a definition.
fn normalize_element(element: &mut Element, depth: usize, element_count: &mut usize) -> Result<(), String> {
    *element_count += 1;
    let limits = [
        (*element_count, MAX_ELEMENTS, "elements"),
        (depth, MAX_DEPTH, "levels"),
        (element.attributes.len(), MAX_ATTRIBUTES, "attributes in one element"),
    ];
    if let Some((_, limit, noun)) = limits.iter().find(|(actual, limit, _)| actual > limit) {
        return Err(format!("has more than {limit} {noun}; limit it to settings that have no input"));
    }
    let mut text = String::new();
    for node in element.nodes.extract_if(.., |node| !matches!(node, Node::Element(_))) {
        if let Node::Text(part) = node {
            text.push_str(&part);
        }
    }
    if !element.attributes.iter().map(|(_, value)| value).chain([&text]).all(|value| is_valid_xml_text(value)) {
        return Err("must not have control characters other than line breaks and tabs; remove them".into());
    }
    if element.attributes.iter().map(|(name, _)| name).chain([&element.name]).any(|name| name.starts_with("pulumi:")) {
        return Err("uses the prefix `pulumi:`, which is reserved by the provider; choose another".into());
    }
    match (element.nodes.is_empty(), text.trim().is_empty()) {
        (_, true) => {}
        (true, false) => element.set_text(&text),
        (false, false) => return Err(format!("has text between the elements in `<{}>`; remove it", element.name)),
    }
    element.iter_children_mut().try_for_each(|child| normalize_element(child, depth + 1, element_count))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bom_prolog_comments_and_crlf_are_normalized() {
        let file_content = "\u{feff}<?xml version='1.0' encoding='UTF-16'?>\r\n<!DOCTYPE domain>\r\n<!-- mine -->\r\n\
            <domain>\r\n\t<?editor fold?><on_crash><!-- not destroy -->re<![CDATA[start]]></on_crash>\r\n</domain>\r\n";
        assert_eq!(Fragment::parse(file_content).unwrap().to_string(), "<domain><on_crash>restart</on_crash></domain>");
    }

    #[test]
    fn lossy_or_ambiguous_content_is_rejected() {
        for (text, expected) in [
            ("<a/>left over", "outside its root"),
            ("<a>stray<b/></a>", "between the elements in `<a>`"),
            ("<a b='&#1;'/>", "control characters"),
            ("<a pulumi:added=''/>", "prefix"),
            ("<a&b/>", "name"),
            ("<\0a\0/\0>\0", "UTF-8"),
        ] {
            let message = Fragment::parse(text).map(drop).unwrap_err();
            assert!(message.contains(expected), "{text}: {message}");
        }
    }
}
