//! The domain metadata that records which file the program attached as each writable disk.
//!
//! It distinguishes an external snapshot of a volume from a linked clone, and a block copy from a detach.

use std::collections::HashMap;

use parking_lot::Mutex;
use uuid::Uuid;

use crate::libvirt::Host;
use crate::xml::Element;

const ATTACHMENTS_XPATH: &str = "metadata/pulumi-disks:attachments";
const NAMESPACE: (&str, &str) = ("xmlns:pulumi-disks", "urn:pulumi-resource-libvirt:disks");

#[derive(Clone, PartialEq)]
pub struct Attachment {
    pub target: String,
    pub location: String,
}

impl Attachment {
    fn from_element(element: &Element) -> Option<Self> {
        let [target, location] = ["target", "source"].map(|name| element.get_attribute(name).map(str::to_owned));
        Some(Self { target: target?, location: location? })
    }

    fn to_element(&self) -> Element {
        Element::new("attachment").with_value("@target", &self.target).with_value("@source", &self.location)
    }
}

/// The writable disks in this run's state, by the domain's id.
#[derive(Default)]
struct StoredAttachments(Mutex<HashMap<String, Vec<Attachment>>>);

/// Caches the `attachments` from the state of the domain `id`, as a fallback for a domain without the metadata.
pub fn set_stored_attachments(host: &Host, id: &str, attachments: Vec<Attachment>) {
    host.get_run_cache::<StoredAttachments>().0.lock().insert(id.to_owned(), attachments);
}

pub fn get_stored_attachments(host: &Host, uuid: Uuid) -> Vec<Attachment> {
    host.get_run_cache::<StoredAttachments>().0.lock().get(&uuid.to_string()).cloned().unwrap_or_default()
}

/// Empty for an imported domain, until the provider changes its disks.
pub fn read_attachments(definition: &Element) -> Vec<Attachment> {
    definition
        .find_all(ATTACHMENTS_XPATH)
        .into_iter()
        .flat_map(Element::iter_children)
        .filter_map(Attachment::from_element)
        .collect()
}

/// Replaces the metadata of `definition` with `attachments`.
pub fn replace_attachments(definition: &mut Element, attachments: &[Attachment]) {
    definition.remove_path(ATTACHMENTS_XPATH);
    for attachment in attachments {
        let element = definition.get_or_insert(ATTACHMENTS_XPATH);
        element.set_attribute(NAMESPACE.0, NAMESPACE.1);
        element.append_child(attachment.to_element());
    }
}
