//! The writable disks of a definition, and edits of their backing chains.

use anyhow::Result;

use crate::libvirt::Host;
use crate::storage::usage::{self, DefinitionKind, normalize_path};
use crate::storage::{access, backing_chain};
use crate::xml::Element;

#[derive(Clone)]
pub struct Disk {
    pub target: String,
    /// The location of its top layer.
    pub path: String,
    pub element: Element,
}

impl PartialEq for Disk {
    fn eq(&self, other: &Self) -> bool {
        (&self.target, &self.path) == (&other.target, &other.path)
    }
}

pub fn list_writable_disks(host: &Host, definition: &Element) -> Result<Vec<Disk>> {
    let references = usage::list_references(host, definition, &DefinitionKind::Persistent)?;
    let build_disk = |reference: usage::StorageReference| {
        let target = reference.target.filter(|_| reference.is_writable)?;
        Some(Disk { element: definition.find_disk(&target)?.clone(), target, path: reference.location })
    };
    Ok(references.into_iter().filter_map(build_disk).collect())
}

impl Disk {
    /// Its definition has `snapshot='no'`.
    pub fn is_excluded(&self) -> bool {
        self.element.get_attribute("snapshot") == Some("no")
    }

    pub fn is_file(&self) -> bool {
        self.path.starts_with('/') && !self.element.has_path("source/@dev")
    }

    pub fn get_encryption(&self) -> Option<&Element> {
        find_encryption(&self.element)
    }

    /// A `<disk>` with its layers and nothing that belongs to its guest, for a copy domain.
    pub fn build_standalone_disk(&self, host: &Host) -> Result<Element> {
        backing_chain::build_standalone_disk(host, &self.element)
    }
}

fn find_encryption(disk: &Element) -> Option<&Element> {
    disk.find_all("source/encryption").pop().or(disk.find_all("encryption").pop())
}

/// The layers that a `<disk>` declares, from top to bottom, each as a `<backingStore>` without a nested one.
#[derive(Clone)]
pub struct Chain(pub Vec<Element>);

pub fn build_layer(path: &str, format: &str, encryption: Option<&Element>) -> Element {
    let mut layer = Element::new("backingStore").with_value("format/@type", format);
    access::set_local_source(&mut layer, path);
    encryption.into_iter().for_each(|encryption| layer.get_or_insert("source").append_child(encryption.clone()));
    layer
}

fn get_layer_path(layer: &Element) -> Option<String> {
    layer.get_value("source/@file").or(layer.get_value("source/@dev")).map(normalize_path)
}

impl Chain {
    pub fn from_disk(disk: &Element) -> Self {
        let flatten_layer = |nested: &Element| {
            let mut layer = Element::new("backingStore");
            if let Some(mut source) = nested.find_all("source").pop().cloned() {
                source.remove_attribute("index");
                nested
                    .find_all("encryption")
                    .into_iter()
                    .for_each(|encryption| source.append_child(encryption.clone()));
                layer.set_value("@type", nested.get_attribute("type").unwrap_or("file"));
                layer.set_value("format/@type", access::get_layer_format(nested).unwrap_or("raw"));
                layer.append_child(source);
            }
            layer
        };
        Self(access::list_layers(disk).map(flatten_layer).collect())
    }

    /// Replaces the layers of `disk` by these.
    pub fn write_to_disk(&self, disk: &mut Element) {
        let Some((top, backing_layers)) = self.0.split_first() else { return };
        disk.remove_children(|child| ["backingStore", "encryption"].contains(&child.name.as_str()));
        disk.replace_children(|child| child.name == "source", top.find_all("source").into_iter().cloned().collect());
        disk.set_value("@type", top.get_attribute("type").unwrap_or("file"));
        disk.set_value("driver/@type", access::get_layer_format(top).unwrap_or("raw"));
        let nest_layer = |lower: Element, mut upper: Element| {
            upper.append_child(lower);
            upper
        };
        backing_layers
            .iter()
            .rev()
            .cloned()
            .reduce(nest_layer)
            .into_iter()
            .for_each(|nested| disk.append_child(nested));
    }

    pub fn to_disk(&self) -> Element {
        let mut disk = Element::new("disk").with_value("driver/@name", "qemu");
        self.write_to_disk(&mut disk);
        disk
    }

    pub fn with_top_layer(mut self, layer: Element) -> Self {
        self.0.insert(0, layer);
        self
    }

    pub fn find_layer_index(&self, path: &str) -> Option<usize> {
        self.0.iter().position(|layer| get_layer_path(layer).is_some_and(|other| other == path))
    }

    pub fn list_paths(&self) -> Vec<String> {
        self.0.iter().filter_map(get_layer_path).collect()
    }

    /// The layers from the file at `path` down.
    pub fn find_suffix(&self, path: &str) -> Option<Self> {
        Some(Self(self.0[self.find_layer_index(path)?..].to_vec()))
    }
}

/// Removes the layer at `path` from each disk of `definition`, after its data was merged into the first layer of `base`.
pub fn remove_layer(definition: &mut Element, path: &str, base: &Chain) {
    for disk in definition.find_all_mut("devices/disk") {
        let mut chain = Chain::from_disk(disk);
        let Some(index) = chain.find_layer_index(path) else { continue };
        chain.0.remove(index);
        // A disk that declares no further layer leaves it to the header.
        if chain.0.len() == index {
            chain.0.extend(base.0.first().cloned());
        }
        chain.write_to_disk(disk);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEVICE_DISK: &str = "<disk type='block' device='disk'><driver name='qemu' type='raw' cache='none'/>\
        <source dev='/dev/vg/data'><encryption format='luks'/></source><target dev='vda'/></disk>";

    #[test]
    fn removing_added_layers_in_any_order_restores_the_disk() {
        let original = Element::parse(DEVICE_DISK).unwrap();
        let base = Chain::from_disk(&original);
        for order in [["/a", "/b"], ["/b", "/a"]] {
            let (mut definition, mut disk) = (Element::new("domain"), original.clone());
            let layers = ["/a", "/b"].map(|path| build_layer(path, "qcow2", None));
            layers.into_iter().fold(base.clone(), Chain::with_top_layer).write_to_disk(&mut disk);
            assert_eq!(disk.get_value("source/@file"), Some("/b"));
            assert!(disk.has_path("backingStore/backingStore/source/encryption"));
            definition.get_or_insert("devices").append_child(disk);
            order.into_iter().for_each(|path| remove_layer(&mut definition, path, &base));
            assert!(definition.find_all("devices/disk")[0].is_equivalent(&original), "{definition}");
        }
    }

    #[test]
    fn removing_the_only_declared_layer_declares_its_base() {
        let mut definition = Element::new("domain").with_value("devices/disk/source/@file", "/top");
        remove_layer(&mut definition, "/top", &Chain(vec![build_layer("/dev/vg/data", "raw", None)]));
        let disk = definition.find_all("devices/disk")[0];
        let values = ["@type", "source/@dev", "driver/@type"].map(|xpath| disk.get_value(xpath));
        assert_eq!(values, [Some("block"), Some("/dev/vg/data"), Some("raw")]);
    }
}
