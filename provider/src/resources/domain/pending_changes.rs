//! The changes of a domain's persistent definition that its running guest does not have yet.
//!
//! They are written to the live metadata before the definition changes, so the run after an interrupted one can resume
//! the live changes without a restart.

use anyhow::Result;
use property_schema::ChangeImpact;

use super::Domain;
use super::live::impact::{has_live_source_change, is_hotplug};
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::DomainHandle;
use crate::xml::Element;

#[derive(Clone, Default, PartialEq)]
pub struct PendingChanges {
    pub needs_restart: bool,
    /// The guest rejected a live change in the current run. Not stored in the metadata.
    pub was_rejected: bool,
    pub live: Option<LiveChanges>,
    /// The removed writable files that stay attached until the restart. `None` if the marker has no such list.
    pub detached_paths: Option<Vec<String>>,
}

/// Changes of the persistent definition that can be applied to the running guest.
#[derive(Clone, PartialEq)]
pub struct LiveChanges {
    /// The persistent definition before these changes.
    pub previous: Element,
    pub inputs: Vec<String>,
    /// The device lists in `inputs` that need a hot-plug or hot-unplug.
    pub hotplug_inputs: Vec<String>,
    /// The MAC addresses of the interfaces whose source changes.
    pub moved_macs: Vec<String>,
}

impl LiveChanges {
    pub fn from_update(update: &ResourceUpdate<Domain>, previous: &Element) -> Option<Self> {
        let (mut inputs, mut hotplug_inputs) = (Vec::new(), Vec::new());
        for change in update.diff.iter_changes_with_impact(ChangeImpact::Live) {
            let input = change.path.get_root_key();
            inputs.push(input.to_owned());
            hotplug_inputs.extend(is_hotplug(change, input).then(|| input.to_owned()));
        }
        let macs = previous
            .find_all("devices/interface")
            .into_iter()
            .filter_map(|interface| interface.get_value("mac/@address"));
        let moved_macs = macs.filter(|mac| has_live_source_change(&update.diff, mac)).map(str::to_owned).collect();
        (!inputs.is_empty()).then(|| Self { previous: previous.clone(), inputs, hotplug_inputs, moved_macs })
    }
}

impl PendingChanges {
    pub fn from_domain(domain: &DomainHandle) -> Result<Self> {
        let Some(marker) = domain.get_live_metadata()? else { return Ok(Self::default()) };
        let read_list =
            |xpath| marker.get_value(xpath).unwrap_or_default().split_whitespace().map(str::to_owned).collect();
        let previous = marker.get_value("before").map(Element::parse).transpose()?;
        Ok(Self {
            needs_restart: previous.is_none() || marker.has_path("@restart"),
            was_rejected: false,
            detached_paths: marker
                .find_all("detached")
                .pop()
                .map(|list| list.iter_children().map(|path| path.get_text().to_owned()).collect()),
            live: previous.map(|previous| LiveChanges {
                previous,
                inputs: read_list("@inputs"),
                hotplug_inputs: read_list("@plugs"),
                moved_macs: read_list("@moves"),
            }),
        })
    }

    pub fn has_changes(&self) -> bool {
        self.needs_restart || self.live.is_some()
    }

    /// Whether the provider may have removed the file at `path` from the persistent definition.
    pub fn is_detach_pending(&self, path: &str) -> bool {
        self.has_changes()
            && self.detached_paths.as_ref().is_none_or(|paths| paths.iter().any(|detached_path| detached_path == path))
    }

    pub fn write_marker(&self, domain: &DomainHandle) -> Result<()> {
        let mut marker = Element::new("pending");
        if let Some(LiveChanges { previous, inputs, hotplug_inputs, moved_macs }) = &self.live {
            // A read-only connection can read the marker, so elements with secrets are removed.
            let mut previous = previous.clone();
            ["devices/graphics", "devices/disk/source/cookies", "metadata"]
                .iter()
                .for_each(|xpath| previous.remove_path(xpath));
            marker.set_value("before", previous);
            for (xpath, values) in [("@inputs", inputs), ("@plugs", hotplug_inputs), ("@moves", moved_macs)] {
                marker.set_value(xpath, values.join(" "));
            }
            if self.needs_restart {
                marker.set_value("@restart", "yes");
            }
        }
        if let Some(paths) = &self.detached_paths {
            let list = marker.get_or_insert("detached");
            paths.iter().for_each(|path| list.append_child(Element::new("file").with_value(".", path)));
        }
        domain.set_live_metadata(self.has_changes().then_some(&marker))
    }
}
