//! Matching of a fragment's elements to the elements of a definition.

use property_schema::Scalar;

use super::Element;
use crate::types::Size;

/// Repeatable elements, with the paths of their keys. The first key that the fragment sets is used.
const KEY_PATHS: &[(&str, &[&str])] = &[
    ("disk", &["target/@dev", "source/@file", "source/@dev"]),
    ("interface", &["mac/@address", "@dev"]),
    ("filesystem", &["target/@dir"]),
    ("channel", &["target/@name"]),
    ("serial", &["target/@port"]),
    ("graphics", &["@type"]),
    ("boot", &["@dev"]),
    ("vcpupin", &["@vcpu"]),
    ("cell", &["@id"]),
    ("tag", &["@id"]),
    ("timer", &["@name"]),
    ("feature", &["@name"]),
    ("entry", &["@name"]),
    ("portgroup", &["@name"]),
    ("txt", &["@name"]),
    ("ip", &["@address"]),
    ("route", &["@address"]),
    ("range", &["@start"]),
    ("host", &["@mac", "@ip", "@name"]),
];
/// Repeatable elements that have no key. Devices are repeatable too.
const KEYLESS_ELEMENTS: &[&str] =
    &["srv", "forwarder", "hostname", "option", "arg", "env", "seclabel", "sysinfo", "page"];
/// Devices for which a fragment refers to the existing element instead of adding one.
const SINGLETON_DEVICES: &[&str] = &["emulator", "memballoon", "iommu", "vsock", "video", "rng", "watchdog", "tpm"];

/// How an element of a fragment is matched in the definition.
pub enum MatchKey<'a> {
    /// It matches the first element with the same name.
    Name,
    /// It matches the element that has these `(xpath, value)` pairs.
    Values(Vec<(&'static str, &'a str)>),
    /// It has no key, and is added unless an element has all of its values.
    None,
}

impl<'a> MatchKey<'a> {
    pub fn from_element(child: &'a Element, parent: &Element) -> Self {
        let name = child.name.rsplit(':').next().unwrap_or_default();
        let get_key = |xpath: &&'static str| Some((*xpath, child.get_value(xpath)?));
        let key_paths = KEY_PATHS.iter().find(|(kind, _)| *kind == name).map(|(_, key_paths)| *key_paths);
        let values = match name {
            "controller" => ["@type", "@index"].iter().map(get_key).collect(),
            _ => key_paths.and_then(|key_paths| key_paths.iter().find_map(get_key)).map(|value| vec![value]),
        };
        let is_repeated = parent.iter_children().filter(|sibling| sibling.name == child.name).nth(1).is_some();
        let is_device = parent.name == "devices" && !SINGLETON_DEVICES.contains(&name);
        // `serial` and `boot` are also children of a disk, and `ip` with no address matches the first subnet.
        let can_repeat = KEYLESS_ELEMENTS.contains(&name)
            || (key_paths.is_some() && parent.name != "disk" && name != "ip" && name != "boot");
        match values {
            Some(values) => Self::Values(values),
            None if is_repeated || is_device || can_repeat => Self::None,
            None => Self::Name,
        }
    }
}

/// Whether libvirt treats `a` and `b` as the same value.
pub fn is_same_value(a: &str, b: &str) -> bool {
    let parse_number =
        |text: &str| text.strip_prefix("0x").map_or(text.parse().ok(), |hex| u64::from_str_radix(hex, 16).ok());
    let parse_address = |text: &str| text.parse::<std::net::IpAddr>().ok();
    let is_hex_id = |text: &str| text.len() > 16 && text.chars().all(|c| c.is_ascii_hexdigit() || ":-".contains(c));
    let (a, b) = (a.trim(), b.trim());
    a == b
        || parse_number(a).is_some_and(|a| Some(a) == parse_number(b))
        || (a.contains(':') && parse_address(a).is_some_and(|a| Some(a) == parse_address(b)))
        || (is_hex_id(a) && a.eq_ignore_ascii_case(b))
}

/// The attributes that [`is_same_size`] compares.
pub const SIZE_ATTRIBUTES: [&str; 3] = ["unit", "size", "memory"];

/// Whether two elements specify the same size, in any units.
pub fn is_same_size(a: &Element, b: &Element) -> bool {
    let parse_size = |element: &Element| {
        let number = element.get_attribute("size").or(element.get_attribute("memory")).unwrap_or(element.get_text());
        Size::parse(&format!("{}{}", number.trim(), element.get_attribute("unit")?)).ok()
    };
    parse_size(a).is_some() && parse_size(a) == parse_size(b)
}

/// libvirt may move a namespace declaration to another element.
pub fn is_namespace_declaration(attribute: &str) -> bool {
    attribute == "xmlns" || attribute.starts_with("xmlns:")
}

/// Returns how many of the attributes, texts and descendants of `fragment` match in `element`, and their total count.
pub fn count_matches(fragment: &Element, element: &Element) -> (usize, usize) {
    let has_same_size = is_same_size(fragment, element);
    let attributes = fragment.attributes.iter().filter(|(name, _)| !is_namespace_declaration(name));
    let attributes = attributes.map(|(name, value)| {
        (has_same_size && SIZE_ATTRIBUTES.contains(&name.as_str()))
            || element.get_attribute(name).is_some_and(|current| is_same_value(value, current))
    });
    let text = Some(fragment.get_text().trim()).filter(|text| !text.is_empty());
    let own_matches = attributes.chain(text.map(|text| has_same_size || is_same_value(text, element.get_text())));
    let children = fragment.iter_children().map(|child| {
        let candidates = element.iter_children().filter(|current| current.name == child.name);
        match candidates.map(|current| count_matches(child, current)).max() {
            Some((match_count, total_count)) => (match_count + 1, total_count + 1),
            None => (0, count_matches(child, &Element::default()).1 + 1),
        }
    });
    own_matches
        .map(|is_match| (usize::from(is_match), 1))
        .chain(children)
        .fold((0, 0), |sum, part| (sum.0 + part.0, sum.1 + part.1))
}
