//! Rewrites a domain's definitions for what it uses after a move.

use anyhow::{Context, Result};
use property_schema::PropertyType;
use pulumi_provider::Value;

use super::relocation::{DiskRelocation, NewSource, Relocation, find_item};
use crate::libvirt::{NetworkHandle, ObjectHandle};
use crate::resources::domain::Domain;
use crate::resources::domain::disks::DomainDisk;
use crate::resources::domain::interfaces::{self, DomainNetworkInterface as Interface};
use crate::resources::volume::moves::copy;
use crate::storage::access;
use crate::storage::attachments::{Attachment, read_attachments, replace_attachments};
use crate::storage::lookup::ResolvedVolume;
use crate::types::{Mac, ObjectId};
use crate::xml::Element;

impl Relocation<'_> {
    /// Returns `definition` for the destination. In a preview it lacks what is still unknown.
    pub fn relocate_definition(&self, definition: &Element, current: &Domain) -> Result<Element> {
        let mut definition = definition.clone();
        self.relocate_disks(&mut definition, |_| true)?;
        for interface in definition.find_all_mut("devices/interface") {
            self.relocate_interface(interface)?;
        }
        for (input, xpath) in [(Domain::KEYS.kernel, "os/kernel"), (Domain::KEYS.initrd, "os/initrd")] {
            match self.inputs.get(input).filter(|_| definition.has_path(xpath)) {
                Some(Value::Text(path)) => definition.set_value(xpath, path),
                Some(_) => definition.remove_path(xpath),
                None => {}
            }
        }
        for (input, old_path) in
            [(Domain::KEYS.ignition_id, &current.ignition_id), (Domain::KEYS.combustion_id, &current.combustion_id)]
        {
            let entries = definition.find_all_mut("sysinfo/entry").into_iter();
            for entry in
                entries.filter(|entry| old_path.is_some() && entry.get_attribute("file") == old_path.as_deref())
            {
                match self.inputs.get(input) {
                    Some(Value::Text(id)) => entry.set_attribute(
                        "file",
                        ResolvedVolume::resolve_reference(self.destination, id, input)?.get_path(),
                    ),
                    Some(_) => drop(entry.remove_attribute("file")),
                    None => {}
                }
            }
        }
        // The destination generates its own labels, and has its own path for QEMU.
        definition.remove_children(|child| child.name == "seclabel" && child.get_attribute("type") == Some("dynamic"));
        let capabilities = self.destination.get_capabilities()?;
        let emulator = definition.get_value("devices/emulator");
        if !capabilities.find_descendants("emulator").any(|known| Some(known.get_text()) == emulator) {
            definition.remove_path("devices/emulator");
        }
        Ok(definition)
    }

    /// Gives the disks of `definition` that `is_selected` accepts their new sources, also in the attachment metadata.
    pub fn relocate_disks(
        &self,
        definition: &mut Element,
        is_selected: impl Fn(&DiskRelocation) -> bool,
    ) -> Result<()> {
        let mut attachments = read_attachments(definition);
        for disk in definition.find_all_mut("devices/disk") {
            let has_target =
                |relocated: &&DiskRelocation| Some(relocated.target.as_str()) == disk.get_value("target/@dev");
            let Some(relocated) = self.disks.iter().find(has_target).filter(|disk| is_selected(disk)) else { continue };
            match &relocated.new_source {
                NewSource::Location(location) if *location == relocated.location => continue,
                NewSource::Location(path) => {
                    disk.remove_path("source");
                    access::set_local_source(disk, path);
                }
                NewSource::Volume(volume) => {
                    let format = match relocated.copied_bytes {
                        Some(_) => copy::get_recorded_format(volume)?,
                        // A read-only volume is copied without its guest, and may have been converted.
                        None if !access::is_writable(disk)
                            && volume.get_move_origin().is_some()
                            && !self.has_declared_format(&relocated.target) =>
                        {
                            copy::get_recorded_format(volume)?
                        }
                        None => disk.get_value("driver/@type").unwrap_or("raw").to_owned(),
                    };
                    volume.write_disk_source(disk, &format)?;
                }
                NewSource::Unknown => disk.remove_path("source"),
            }
            disk.remove_path("backingStore");
            if let Some(location) =
                relocated.get_new_location().filter(|path| path.starts_with('/') && access::is_writable(disk))
            {
                attachments.retain(|attachment| attachment.target != relocated.target);
                attachments.push(Attachment { target: relocated.target.clone(), location });
            }
        }
        replace_attachments(definition, &attachments);
        Ok(())
    }

    fn has_declared_format(&self, target: &str) -> bool {
        self.find_declared_disk(target).is_some_and(|disk| disk.get_field(DomainDisk::KEYS.format).is_some())
    }

    fn relocate_interface(&self, interface: &mut Element) -> Result<()> {
        let has_mac = |mac: &Value| Mac::from_value(mac) == interfaces::get_mac(interface);
        let Some(declared) = find_item(&self.inputs, Domain::KEYS.network_interfaces, Interface::KEYS.mac, has_mac)
        else {
            return Ok(());
        };
        let keys = Interface::KEYS;
        let Some((key, value)) = [keys.network_id, keys.network_name, keys.bridge]
            .into_iter()
            .find_map(|key| Some((key, declared.get_field(key)?)))
        else {
            return Ok(());
        };
        let port_group = interface.get_value("source/@portgroup").map(str::to_owned);
        interface.remove_path("source");
        let Value::Text(name) = value else { return Ok(()) };
        if key == keys.bridge {
            interface.set_value("@type", "bridge");
            interface.set_value("source/@bridge", name);
            return Ok(());
        }
        let name = match ObjectId::from_value(value).filter(|_| key == keys.network_id) {
            Some(id) => NetworkHandle::resolve_reference(self.destination, &id)
                .context("give the Network the same `host`")?
                .get_name()?,
            None => name.clone(),
        };
        interface.set_value("@type", "network");
        interface.set_value("source/@network", name);
        port_group.iter().for_each(|name| interface.set_value("source/@portgroup", name));
        Ok(())
    }
}
