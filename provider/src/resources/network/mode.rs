//! A network's forward mode, and the inputs that each mode allows.

use std::fmt::{self, Display};

use property_schema::{PropertyObject, PropertyType, Scalar, ValidationErrors};
use pulumi_provider::Path;

use super::Network;
use crate::types::{InterfaceName, PciAddress};
use crate::xml::Element;

/// The forward mode, which determines how guests reach external networks.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum NetworkMode {
    /// NAT through the hypervisor's address. External hosts cannot open connections to guests.
    Nat,
    /// Routed without NAT. External hosts need a route to the subnet.
    Route,
    /// As with `route`, but libvirt adds no firewall rules.
    Open,
    /// No forwarding. Guests reach only each other and the hypervisor.
    Isolated,
    /// An existing host bridge, which is never created, changed or deleted.
    Bridge,
    /// macvtap on the hypervisor's `forwardDevices`. Guests cannot reach the hypervisor through it.
    Macvtap,
    /// Passthrough of one SR-IOV virtual function from `forwardDevices` per interface.
    Hostdev,
}

/// How macvtap forwards traffic between guests on the same host interface.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum NetworkMacvtapMode {
    /// Directly.
    Bridge,
    /// Through the external switch (VEPA).
    Vepa,
    /// Traffic between guests is blocked.
    Private,
    /// Each guest has exclusive use of one host interface.
    Passthrough,
}

#[derive(Clone, PartialEq)]
pub enum ForwardDevice {
    Interface(InterfaceName),
    PciFunction(PciAddress),
}

impl Scalar for ForwardDevice {
    fn parse(text: &str) -> Result<Self, String> {
        match text.contains(':') {
            true => PciAddress::parse(text).map(Self::PciFunction),
            false => InterfaceName::parse(text).map(Self::Interface),
        }
    }
}

impl Display for ForwardDevice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Interface(name) => name.fmt(f),
            Self::PciFunction(address) => address.fmt(f),
        }
    }
}

/// The inputs that require a bridge that libvirt creates, each with its XPaths in the definition.
const MANAGED_BRIDGE_INPUTS: [(&str, &[&str]); 9] = [
    (Network::KEYS.addresses, &["ip", "mac", "@ipv6"]),
    (Network::KEYS.dhcp, &[]),
    (Network::KEYS.dns, &["dns"]),
    (Network::KEYS.domain, &["domain"]),
    (Network::KEYS.mtu, &["mtu"]),
    (Network::KEYS.stp, &["bridge/@stp", "bridge/@delay", "bridge/@zone", "bridge/@macTableManager"]),
    (Network::KEYS.routes, &["route"]),
    (Network::KEYS.dnsmasq_options, &["dnsmasq:options"]),
    (Network::KEYS.bandwidth, &["bandwidth"]),
];

impl NetworkMode {
    pub fn has_managed_bridge(self) -> bool {
        matches!(self, Self::Nat | Self::Route | Self::Open | Self::Isolated)
    }

    pub fn has_bridge(self) -> bool {
        self.has_managed_bridge() || self == Self::Bridge
    }

    pub fn from_definition(definition: &Element) -> Self {
        match definition.find_all("forward").first().map(|forward| forward.get_attribute("mode").unwrap_or("nat")) {
            None | Some("none") => Self::Isolated,
            Some("bridge") if definition.has_path("bridge/@name") => Self::Bridge,
            Some("bridge") => Self::Macvtap,
            Some(mode) => Self::from_value(&mode.into()).unwrap_or(Self::Macvtap),
        }
    }

    /// Rejects the inputs that this mode does not support.
    pub fn validate_inputs(self, network: &Network, errors: &mut ValidationErrors) {
        let declared = network.to_map();
        let mut reject = |input: &str, reason: &str| {
            if declared.contains_key(input) {
                errors.add_error(
                    input,
                    format!("cannot be set in the mode `{self}`, {reason}; remove it, or change `mode`"),
                );
            }
        };
        for (input, _) in MANAGED_BRIDGE_INPUTS.iter().filter(|_| !self.has_managed_bridge()) {
            reject(
                input,
                "where guests join an external network, whose addresses, names and links libvirt does not manage",
            );
        }
        if !self.has_bridge() {
            reject(Network::KEYS.bridge, "which has no bridge");
        }
        if self != Self::Macvtap {
            reject(Network::KEYS.macvtap_mode, "which does not use macvtap");
        }
        if matches!(self, Self::Open | Self::Isolated | Self::Bridge) {
            reject(Network::KEYS.forward_devices, "where libvirt forwards nothing");
        }
        if self.has_managed_bridge() {
            reject(Network::KEYS.virtual_port, "whose bridge is a standard Linux bridge");
        }

        let devices = network.forward_devices.as_deref().unwrap_or_default();
        for (index, device) in devices.iter().enumerate() {
            let path = Path::from(Network::KEYS.forward_devices).with_index(index);
            match (self, device) {
                (Self::Nat | Self::Route, _) if index > 0 => {
                    errors.add_error(path, "exceeds the limit; this mode takes one device")
                }
                (Self::Hostdev, ForwardDevice::Interface(_)) if devices.len() > 1 => {
                    errors.add_error(
                        path,
                        "names a physical function, which must be the only item; or list its functions' PCI addresses",
                    );
                }
                (Self::Nat | Self::Route | Self::Macvtap, ForwardDevice::PciFunction(_)) => {
                    errors.add_error(
                        path,
                        "must be the name of an interface; only the mode `hostdev` takes PCI addresses",
                    );
                }
                _ => {}
            }
        }
    }

    /// The input that this mode requires, and the error message if it is missing.
    pub fn get_required_input(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Nat | Self::Route | Self::Open => Some((
                Network::KEYS.addresses,
                "is required; give a subnet such as `10.17.0.0/24`, or choose another `mode`",
            )),
            Self::Isolated => None,
            Self::Bridge => Some((
                Network::KEYS.bridge,
                "is required in the mode `bridge`; name one of the hypervisor's, such as `br0`",
            )),
            Self::Macvtap | Self::Hostdev => Some((
                Network::KEYS.forward_devices,
                "is required in this mode; name an interface of the hypervisor, such as `eth0`",
            )),
        }
    }
}

fn list_forward_devices(definition: &Element) -> Vec<String> {
    let named = ["forward/pf", "forward/interface", "forward"].map(|xpath| {
        definition
            .find_all(xpath)
            .into_iter()
            .filter_map(|device| device.get_attribute("dev").map(str::to_owned))
            .collect::<Vec<_>>()
    });
    let functions =
        definition.find_all("forward/address").into_iter().map(|address| PciAddress::from_element(address).to_string());
    named.into_iter().find(|names| !names.is_empty()).unwrap_or_else(|| functions.collect())
}

pub fn normalize_xml(view: &mut Element) {
    let mode = NetworkMode::from_definition(view);
    if let Some(kind) = view.get_value("forward/@mode").filter(|_| mode == NetworkMode::Macvtap).map(str::to_owned) {
        view.set_value("@macvtapMode", kind);
    }
    for device in list_forward_devices(view) {
        view.append_child(Element::new("device").with_value("@name", device));
    }
    view.set_value("@mode", mode);
}

/// `previous` is the definition before the update. `declares_bridge` is whether the program sets `bridge`.
pub fn denormalize_xml(view: &mut Element, previous: &Element, declares_bridge: bool) {
    let mode = view.remove_attribute("mode").and_then(|mode| NetworkMode::from_value(&mode.as_str().into()));
    let (mode, previous_mode) = (mode.unwrap_or(NetworkMode::Nat), NetworkMode::from_definition(previous));
    let macvtap_mode = view.remove_attribute("macvtapMode").unwrap_or("bridge".to_owned());
    let desired = view.remove_children(|element| element.name == "device");
    let desired: Vec<_> = desired.iter().filter_map(|device| device.get_attribute("name")).collect();

    if mode != previous_mode {
        view.remove_path("forward");
        // A bridge name is not carried over between a libvirt-managed bridge and a host bridge.
        if !mode.has_bridge() || (mode.has_managed_bridge() != previous_mode.has_managed_bridge() && !declares_bridge) {
            view.remove_path("bridge");
        }
        if mode.has_managed_bridge() && !view.has_path("bridge/@stp") {
            view.set_value("bridge/@stp", "off");
        }
    }
    for xpath in MANAGED_BRIDGE_INPUTS
        .iter()
        .filter(|_| !mode.has_managed_bridge() && mode != previous_mode)
        .flat_map(|(_, xpaths)| *xpaths)
    {
        view.remove_path(xpath);
    }
    match mode {
        NetworkMode::Isolated => return,
        NetworkMode::Macvtap => view.set_value("forward/@mode", macvtap_mode),
        mode if mode != previous_mode => view.set_value("forward/@mode", mode),
        _ => {}
    }
    // By default libvirt routes IPv6 without NAT, which does not work for a private subnet.
    let has_ipv6 = |definition: &Element| definition.has_path("ip[@family=ipv6]");
    if mode == NetworkMode::Nat && has_ipv6(view) && !(previous_mode == mode && has_ipv6(previous)) {
        view.set_value("forward/nat/@ipv6", "yes");
    }
    if list_forward_devices(view) != desired && !matches!(mode, NetworkMode::Open | NetworkMode::Bridge) {
        set_forward_devices(view.get_or_insert("forward"), mode, &desired);
    }
}

fn set_forward_devices(forward: &mut Element, mode: NetworkMode, devices: &[&str]) {
    forward.remove_attribute("dev");
    forward.remove_children(|part| ["interface", "pf", "address"].contains(&part.name.as_str()));
    if mode == NetworkMode::Hostdev {
        forward.set_value("@managed", "yes");
    }
    for device in devices.iter().filter_map(|device| ForwardDevice::parse(device).ok()) {
        forward.append_child(match device {
            ForwardDevice::Interface(name) if mode == NetworkMode::Hostdev => {
                Element::new("pf").with_value("@dev", name)
            }
            ForwardDevice::Interface(name) => Element::new("interface").with_value("@dev", name),
            ForwardDevice::PciFunction(function) => {
                let mut address = Element::new("address").with_value("@type", "pci");
                function.write_attributes(&mut address);
                address
            }
        });
    }
}
