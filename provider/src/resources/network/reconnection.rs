//! Attaches running guests to the bridge of a network that has started.
//!
//! libvirt has no API for that. It attaches a tap device only when an update changes the interface, so each interface
//! is updated to an intermediate definition and back.

use anyhow::{Context, Result, ensure};

use super::guests::{strip_runtime_attributes, with_interface_lock};
use super::mode::NetworkMode;
use crate::libvirt::versions::UPDATE_SKIPS_SAME_BRIDGE;
use crate::libvirt::{DomainHandle, Host, NetworkHandle, OBJECT_NOT_FOUND, ObjectHandle};
use crate::storage::usage;
use crate::storage::usage::{DomainFilter, Guest};
use crate::xml::Element;

/// The settings that an interface cannot have on the transient network.
const PORT_SETTINGS: [&str; 3] = ["vlan", "virtualport", "bandwidth"];

struct Reconnection<'a> {
    host: &'a Host<'a>,
    network_name: String,
    bridge: &'a str,
    has_managed_bridge: bool,
    transient_network: Element,
    resets_link: bool,
}

/// With `resets_link`, each link is set down and up, so that the guest requests a new address.
pub fn reconnect_guests(host: &Host, network: &NetworkHandle, resets_link: bool) -> Result<()> {
    let definition = network.get_live_xml()?.context(OBJECT_NOT_FOUND)?;
    let Some(bridge) = definition.get_value("bridge/@name") else { return Ok(()) };
    let reconnection = Reconnection {
        host,
        network_name: network.get_name()?,
        bridge,
        has_managed_bridge: NetworkMode::from_definition(&definition).has_managed_bridge(),
        transient_network: build_transient_network(network)?,
        resets_link,
    };
    let guests =
        usage::find_guests(host, DomainFilter::Running, |guest| !reconnection.list_interfaces(guest).is_empty())?;
    let mut result = Ok(());
    for Guest { handle, name, .. } in &guests {
        let outcome = with_interface_lock(handle, || {
            let live = handle.get_live_xml()?.unwrap_or_default();
            let interfaces = reconnection.list_interfaces(&live);
            interfaces.into_iter().try_for_each(|interface| reconnection.reconnect_interface(handle, interface))
        });
        // A guest that has stopped meanwhile needs no connection.
        if outcome.is_err() && handle.is_running()? {
            result = result.and(outcome.with_context(|| format!("the guest `{name}` could not be reconnected")));
        }
    }
    result.and(stop_transient_network(host, network))
}

/// An isolated network without addresses. Its names derive from `network`, so a later run finds it after a killed run.
fn build_transient_network(network: &NetworkHandle) -> Result<Element> {
    let uuid = network.get_uuid()?;
    let bridge = format!("pulumi{}", &uuid.simple().to_string()[23..]);
    let definition = Element::new("network").with_value("name", format!("pulumi-reconnect-{uuid}"));
    Ok(definition.with_value("bridge/@name", bridge).with_value("bridge/@stp", "off"))
}

fn find_transient_network(host: &Host, definition: &Element) -> Result<Option<NetworkHandle>> {
    NetworkHandle::find_by_name(host, definition.get_value("name").unwrap_or_default())
}

/// Stops the transient network that reconnects the guests of `network`, if it exists.
pub fn stop_transient_network(host: &Host, network: &NetworkHandle) -> Result<()> {
    find_transient_network(host, &build_transient_network(network)?)?.map_or(Ok(()), |found| found.force_stop_object())
}

fn set_source(interface: &mut Element, kind: &str, name: &str) {
    // libvirt rejects a change of the port group between two networks, so that attribute is kept.
    ["source/@network", "source/@bridge"].into_iter().for_each(|location| interface.remove_path(location));
    interface.set_value("@type", kind);
    interface.set_value(&format!("source/@{kind}"), name);
}

impl Reconnection<'_> {
    /// Whether `interface` names the network, or the bridge that libvirt creates for it.
    fn is_on_network(&self, interface: &Element) -> bool {
        match interface.get_value("source/@network") {
            Some(name) => name == self.network_name,
            None => self.has_managed_bridge && self.has_bridge_source(interface),
        }
    }

    fn has_bridge_source(&self, interface: &Element) -> bool {
        !interface.has_path("source/@network") && interface.get_value("source/@bridge") == Some(self.bridge)
    }

    fn is_on_transient_network(&self, interface: &Element) -> bool {
        interface.get_value("source/@network") == self.transient_network.get_value("name")
    }

    fn list_interfaces<'e>(&self, guest: &'e Element) -> Vec<&'e Element> {
        let mut interfaces = guest.find_all("devices/interface");
        interfaces.retain(|interface| {
            self.is_on_network(interface)
                || self.is_on_transient_network(interface)
                || self.has_bridge_source(interface)
        });
        interfaces
    }

    fn reconnect_interface(&self, guest: &DomainHandle, live: &Element) -> Result<()> {
        let persistent = guest.get_persistent_xml()?.unwrap_or_default();
        let has_same_mac = |persistent_interface: &&Element| {
            persistent_interface.get_value("mac/@address") == live.get_value("mac/@address")
        };
        let persistent_interface = persistent.find_all("devices/interface").into_iter().find(has_same_mac);
        let is_persistent_on_network = persistent_interface.is_some_and(|persistent_interface| {
            persistent_interface.get_value("source/@network") == Some(&self.network_name)
        });
        let original =
            if self.is_on_transient_network(live) || (self.has_bridge_source(live) && is_persistent_on_network) {
                self.restore_interface(live, persistent_interface)
            } else if self.is_on_network(live) {
                strip_runtime_attributes(live)
            } else {
                return Ok(());
            };
        let is_attached = || match live.get_value("target/@dev") {
            Some(tap) => self.host.is_bridge_port(tap, Some(self.bridge).filter(|_| !original.has_path("virtualport"))),
            None => Ok(None),
        };
        let attaches_on_type_change =
            original.has_path("source/@network") && !UPDATE_SKIPS_SAME_BRIDGE.contains(self.host.get_daemon_version()?);
        if attaches_on_type_change || is_attached()? == Some(true) {
            // This also registers the interface as a port of the restarted network.
            let mut intermediate = original.clone();
            intermediate.remove_path("source");
            set_source(&mut intermediate, "bridge", self.bridge);
            self.update_and_revert(guest, intermediate, &original)?;
            if is_attached()? != Some(false) {
                return Ok(());
            }
        }

        if find_transient_network(self.host, &self.transient_network)?.is_none() {
            NetworkHandle::start_transient_network(self.host, &self.transient_network)?;
        }
        let mut intermediate = original.clone();
        PORT_SETTINGS.into_iter().for_each(|setting| intermediate.remove_path(setting));
        set_source(&mut intermediate, "network", self.transient_network.get_value("name").unwrap_or_default());
        self.update_and_revert(guest, intermediate, &original)?;
        ensure!(
            is_attached()? != Some(false),
            "libvirt did not attach its interface to the bridge `{}`; shut the guest down and start it",
            self.bridge
        );
        Ok(())
    }

    /// The original definition of an interface that a failed or killed run left with an intermediate definition.
    fn restore_interface(&self, live: &Element, persistent_interface: Option<&Element>) -> Element {
        let mut restored = strip_runtime_attributes(live);
        set_source(&mut restored, "network", &self.network_name);
        PORT_SETTINGS.into_iter().chain(["link"]).for_each(|setting| restored.remove_path(setting));
        if let Some(persistent_interface) = persistent_interface {
            let settings =
                PORT_SETTINGS.into_iter().chain(["link"]).flat_map(|setting| persistent_interface.find_all(setting));
            settings.for_each(|setting| restored.append_child(setting.clone()));
            if self.is_on_network(persistent_interface) && !persistent_interface.has_path("source/@network") {
                set_source(&mut restored, "bridge", self.bridge);
            }
        }
        restored
    }

    fn update_and_revert(&self, guest: &DomainHandle, mut intermediate: Element, original: &Element) -> Result<()> {
        let mut original = original.clone();
        if self.resets_link && original.get_value("link/@state") != Some("down") {
            intermediate.set_value("link/@state", "down");
            original.set_value("link/@state", "up");
        }
        for definition in [intermediate, original] {
            ensure!(guest.update_live_device(&definition)?, "libvirt cannot move it while it runs");
        }
        Ok(())
    }
}
