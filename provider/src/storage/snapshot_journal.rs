//! The unfinished snapshot work of a domain, in the metadata of its persistent definition.
//!
//! A define therefore switches the disks and records that in one atomic call.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::snapshot_names::parse_undo_name;
use crate::libvirt::DomainHandle;
use crate::xml::Element;

const PREFIX: &str = "pulumi-snapshots";
const NAMESPACE: &str = "urn:pulumi-resource-libvirt:snapshots";
const XPATH: &str = "metadata/pulumi-snapshots:journal";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Journal {
    /// The snapshots that the provider has created or reverted to, each with the id of its last revert.
    pub snapshots: BTreeMap<String, Option<String>>,
    /// The snapshots whose delete has begun, until their layers are merged.
    pub deleted_snapshots: BTreeSet<String>,
    pub revert: Option<PendingRevert>,
    /// The files of deleted snapshots. Each is merged or deleted as soon as nothing needs it.
    pub released_layers: BTreeSet<String>,
    pub merge: Option<PendingMerge>,
    /// The modification time of each file that has the data of an external snapshot.
    pub layer_mtimes: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PendingRevert {
    pub snapshot: String,
    pub id: String,
    /// The newest is last. There are several if the disks changed between two attempts.
    pub undo_names: Vec<String>,
    /// The size of each disk before the revert, by its target.
    pub capacities: BTreeMap<String, u64>,
    pub has_same_hardware: bool,
    /// The modification time of each disk's file when this was written, or an empty string. It shows whether the guest has run since.
    pub mtimes: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PendingMerge {
    pub top: String,
    pub base: String,
    pub base_format: String,
    /// `base` has the data of `top`, and the persistent definition no longer uses `top`.
    pub is_committed: bool,
}

impl Journal {
    pub fn from_definition(definition: &Element) -> Result<Self> {
        let journal = definition.get_value(XPATH).map_or(Ok(Self::default()), serde_json::from_str);
        journal.with_context(|| format!("the domain's `{XPATH}` is invalid; remove it with `virsh edit`"))
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether the snapshot `name` belongs to a DomainSnapshot, as itself or as its undo snapshot.
    pub fn is_managed(&self, name: &str) -> bool {
        [Some(name), parse_undo_name(name)].into_iter().flatten().any(|name| self.snapshots.contains_key(name))
    }

    /// Those of `names` that are undo snapshots of a revert to `name` which the state does not know: it has `stored_id`
    /// as its last revert. They may have the only copy of the data from before that revert.
    pub fn list_unreported_undo_names<'a>(
        &self,
        name: &str,
        stored_id: Option<&String>,
        names: impl Iterator<Item = &'a str>,
    ) -> Vec<String> {
        if let Some(revert) = self.revert.as_ref().filter(|revert| revert.snapshot == name) {
            return revert.undo_names.clone();
        }
        let is_unreported = self.snapshots.get(name).and_then(Option::as_ref).is_some_and(|id| Some(id) != stored_id);
        names.filter(|other| is_unreported && parse_undo_name(other) == Some(name)).map(str::to_owned).collect()
    }

    /// Records that the commit of the pending merge is complete. Its base is then released only if its overlay was.
    pub fn mark_merge_as_committed(&mut self) {
        let Some(merge) = self.merge.as_mut().filter(|merge| !merge.is_committed) else { return };
        merge.is_committed = true;
        if !self.released_layers.remove(&merge.top) {
            self.released_layers.remove(&merge.base);
        }
    }

    pub fn has_unmerged_layers(&self) -> bool {
        !self.released_layers.is_empty() || self.merge.is_some()
    }

    /// Replaces the journal in `definition`.
    pub fn add_to_definition(&self, definition: &mut Element) -> Result<()> {
        definition.remove_path(XPATH);
        if !self.is_empty() {
            definition.set_value(XPATH, serde_json::to_string(self)?);
            definition.get_or_insert(XPATH).set_attribute(&format!("xmlns:{PREFIX}"), NAMESPACE);
        }
        Ok(())
    }

    pub fn write_metadata(&self, domain: &DomainHandle) -> Result<()> {
        let element = Element::new("journal").with_value(".", serde_json::to_string(self)?);
        domain.set_persistent_metadata((PREFIX, NAMESPACE), Some(&element).filter(|_| !self.is_empty()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_json_round_trips() {
        let stored = r#"{"snapshots":{"a":"1","b":null},"deletedSnapshots":["c"],"revert":{"snapshot":"a","id":"1","undoNames":["u"],"capacities":{"vda":512},"hasSameHardware":true,"mtimes":{"/disk":"1.2"}},"releasedLayers":["/base"],"merge":{"top":"/top","base":"/base","baseFormat":"raw","isCommitted":false},"layerMtimes":{"/base":"3.4"}}"#;
        let journal = Journal::from_definition(&Element::new("domain").with_value(XPATH, stored)).unwrap();
        let mut definition = Element::new("domain");
        journal.add_to_definition(&mut definition).unwrap();
        assert_eq!(definition.get_value(XPATH), Some(stored));
        Journal::default().add_to_definition(&mut definition).unwrap();
        assert!(definition.is_empty());
    }
}
