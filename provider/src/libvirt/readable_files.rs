//! Adds files to a domain's AppArmor profile without changing what QEMU opens.
//!
//! libvirt writes the profile from the XML, and only then drops each `optional` disk whose file is missing. So the
//! backing chain of such a placeholder disk becomes readable, and the guest gets no device for it. Outside this module
//! the placeholder is a `<readableFiles>` element, so that no code treats it as a disk.

use crate::xml::Element;

const ELEMENT_NAME: &str = "readableFiles";
const PLACEHOLDER_PATH: &str = "/nonexistent/pulumi-apparmor-backing-files";

/// `parent` is a `<domain>`, or the `<disk>` of a [`CopyDomain`](super::CopyDomain).
pub fn set_paths(parent: &mut Element, paths: impl IntoIterator<Item = String>) {
    parent.remove_path(ELEMENT_NAME);
    for path in paths {
        parent.get_or_insert(ELEMENT_NAME).append_child(Element::new("file").with_value("@path", path));
    }
}

pub fn list_paths(parent: &Element) -> Vec<String> {
    let files = parent.find_all(&format!("{ELEMENT_NAME}/file"));
    files.into_iter().filter_map(|file| file.get_attribute("path")).map(str::to_owned).collect()
}

/// Returns `domain` with its `<readableFiles>` replaced by the placeholder disk.
pub(super) fn encode_placeholder(domain: &Element) -> Element {
    let (paths, mut domain) = (list_paths(domain), domain.clone());
    if paths.is_empty() {
        return domain;
    }
    let chain = paths.iter().rfold(Element::new("backingStore"), |lower, path| {
        let layer = Element::new("backingStore").with_value("@type", "file").with_value("format/@type", "qcow2");
        let mut layer = layer.with_value("source/@file", path);
        layer.append_child(lower);
        layer
    });
    let mut disk = Element::new("disk")
        .with_value("@type", "file")
        .with_value("driver/@name", "qemu")
        .with_value("driver/@type", "qcow2")
        .with_value("source/@file", PLACEHOLDER_PATH)
        .with_value("source/@startupPolicy", "optional")
        .with_value("target/@dev", "sdzz")
        // This bus needs no controller and no PCI slot.
        .with_value("target/@bus", "sd")
        .with_value("readonly", "");
    disk.append_child(chain);
    domain.remove_path(ELEMENT_NAME);
    domain.get_or_insert("devices").append_child(disk);
    domain
}

/// The inverse of [`encode_placeholder`]. A definition without a placeholder is returned unchanged.
pub(super) fn decode_placeholder(mut definition: Element) -> Element {
    let is_placeholder = |disk: &Element| disk.get_value("source/@file") == Some(PLACEHOLDER_PATH);
    if definition.find_all("devices/disk").into_iter().any(is_placeholder) {
        let disks = definition.get_or_insert("devices").remove_children(is_placeholder);
        let layers = disks.iter().flat_map(|disk| disk.find_descendants("backingStore"));
        set_paths(&mut definition, layers.filter_map(|layer| layer.get_value("source/@file")).map(str::to_owned));
    }
    definition
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholder_round_trips_and_is_the_last_disk() {
        let mut domain = Element::new("domain").with_value("devices/disk/source/@file", "/data/top");
        assert!(encode_placeholder(&domain) == domain);
        set_paths(&mut domain, ["/data/middle", "/dev/vg/base"].map(str::to_owned));
        let encoded = encode_placeholder(&domain);
        let sources: Vec<_> =
            encoded.find_all("devices/disk").iter().map(|disk| disk.get_value("source/@file")).collect();
        assert_eq!(sources, [Some("/data/top"), Some(PLACEHOLDER_PATH)]);
        assert!(!encoded.has_path(ELEMENT_NAME));
        assert!(decode_placeholder(encoded) == domain);
    }
}
