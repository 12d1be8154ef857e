//! The effective port settings of an interface. Its own override its port group's, which override its network's.

use crate::libvirt::versions::{TAGS_ON_BRIDGES, Version};
use crate::xml::Element;

/// libvirt generates the other parameters for each interface.
const VIRTUAL_PORT_XPATHS: [&str; 5] =
    ["@type", "parameters/@profileid", "parameters/@managerid", "parameters/@typeid", "parameters/@typeidversion"];

pub struct EffectivePort<'a> {
    interface: &'a Element,
    network: Option<&'a Element>,
}

impl<'a> EffectivePort<'a> {
    /// A live interface needs no `network`, since its XML includes the inherited settings.
    pub fn new(interface: &'a Element, network: Option<&'a Element>) -> Self {
        Self { interface, network }
    }

    fn list_setting_sources(&self) -> impl Iterator<Item = &'a Element> {
        let groups = self.network.map(|network| network.find_all("portgroup")).unwrap_or_default();
        let group = groups.into_iter().find(|group| match self.interface.get_value("source/@portgroup") {
            Some(name) => group.get_attribute("name") == Some(name),
            None => group.get_attribute("default") == Some("yes"),
        });
        [Some(self.interface), group, self.network].into_iter().flatten()
    }

    fn get_vlan(&self) -> Option<&'a Element> {
        self.list_setting_sources().find_map(|layer| layer.find_all("vlan").first().copied())
    }

    fn get_virtual_port_setting(&self, setting: &str) -> Option<&'a str> {
        self.list_setting_sources().find_map(|layer| layer.get_value(&format!("virtualport/{setting}")))
    }

    /// The reason why a live interface cannot change to `other`. libvirt updates neither VLAN nor virtual port live.
    pub fn find_incompatibility(&self, other: &EffectivePort) -> Option<&'static str> {
        let is_same_vlan = match (self.get_vlan(), other.get_vlan()) {
            (Some(current), Some(desired)) => current.is_equivalent(desired),
            (current, desired) => current.is_none() && desired.is_none(),
        };
        let is_same_switch = VIRTUAL_PORT_XPATHS
            .iter()
            .all(|setting| self.get_virtual_port_setting(setting) == other.get_virtual_port_setting(setting));
        (!is_same_vlan)
            .then_some("it has another VLAN there")
            .or((!is_same_switch).then_some("it has another virtual port there"))
    }

    /// The reason why the guest would not start with the interface's own VLAN on this `version` of libvirt.
    pub fn find_vlan_error(&self, version: Version) -> Option<&'static str> {
        let mode = match self.network {
            Some(network) => network.get_value("forward/@mode").unwrap_or("none"),
            None => self.interface.get_value("source/@mode").unwrap_or_default(),
        };
        let has_bridge = match self.network {
            Some(network) => network.has_path("bridge"),
            None => self.interface.get_attribute("type") == Some("bridge"),
        };
        let is_host_bridge = has_bridge && (self.network.is_none() || mode == "bridge");
        let is_known_kind =
            ["network", "bridge", "direct", "user"].map(Some).contains(&self.interface.get_attribute("type"));
        let can_tag = ["hostdev", "passthrough"].contains(&mode)
            || (is_host_bridge && self.get_virtual_port_setting("@type") == Some("openvswitch"))
            || (is_host_bridge
                && self.get_virtual_port_setting("@type").is_none()
                && TAGS_ON_BRIDGES.contains(version));
        (self.interface.has_path("vlan") && is_known_kind && !can_tag).then_some(
            "libvirt cannot tag there, so the guest would not start. It can on an SR-IOV card, and on a `bridge` or a \
             network of the mode `bridge`: with the `virtualPort` `openvswitch`, or from libvirt 11 with none. Remove \
             it, or give the network what it needs in a run of its own",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SWITCH: &str = "<forward mode='bridge'/><bridge name='ovs'/><virtualport type='openvswitch'/>";

    fn build_element(name: &str, kind: &str, children: &str) -> Element {
        Element::parse(&format!("<{name} type='{kind}'>{children}</{name}>")).unwrap()
    }

    fn format_vlan(tag: u32) -> String {
        format!("<vlan><tag id='{tag}'/></vlan>")
    }

    #[test]
    fn live_change_requires_same_vlan_and_virtual_port() {
        let port = "<virtualport type='openvswitch'><parameters interfaceid='1'/></virtualport>";
        let live = build_element("interface", "bridge", &format!("{port}{}", format_vlan(10)));
        let is_compatible = |settings: &str, network: &str| {
            let (interface, network) =
                (build_element("interface", "network", settings), build_element("network", "", network));
            EffectivePort::new(&live, None)
                .find_incompatibility(&EffectivePort::new(&interface, Some(&network)))
                .is_none()
        };
        let groups = format!(
            "{SWITCH}{}<portgroup name='a' default='yes'>{}</portgroup><portgroup name='b'/>",
            format_vlan(20),
            format_vlan(10)
        );
        assert!(is_compatible("", &format!("{SWITCH}{}", format_vlan(10))));
        assert!(is_compatible(&format_vlan(10), &format!("{SWITCH}{}", format_vlan(20))));
        assert!(is_compatible("", &groups));
        assert!(!is_compatible("<source portgroup='b'/>", &groups));
        assert!(!is_compatible("", SWITCH));
        assert!(!is_compatible(&format_vlan(10), "<bridge name='virbr0'/>"));
    }

    #[test]
    fn vlan_support_depends_on_port_type_and_version() {
        let supports_vlan = |kind: &str, settings: &str, network: Option<&str>| {
            let interface = build_element("interface", kind, &format!("{settings}{}", format_vlan(5)));
            let network = network.map(|network| build_element("network", "", network));
            [9, 11]
                .map(|major| EffectivePort::new(&interface, network.as_ref()).find_vlan_error([major, 0, 0]).is_none())
        };
        assert_eq!(supports_vlan("network", "", Some(SWITCH)), [true, true]);
        assert_eq!(supports_vlan("network", "", Some("<forward mode='hostdev'/>")), [true, true]);
        assert_eq!(supports_vlan("network", "", Some("<forward mode='nat'/><bridge name='virbr0'/>")), [false, false]);
        assert_eq!(supports_vlan("network", "", Some("<bridge name='virbr0'/>")), [false, false]);
        assert_eq!(supports_vlan("network", "", Some("<forward mode='bridge'/><bridge name='br0'/>")), [false, true]);
        assert_eq!(supports_vlan("bridge", "<virtualport type='midonet'/>", None), [false, false]);
        assert_eq!(supports_vlan("network", "", Some("<forward mode='bridge'/>")), [false, false]);
        assert_eq!(supports_vlan("bridge", "<virtualport type='openvswitch'/>", None), [true, true]);
        assert_eq!(supports_vlan("bridge", "", None), [false, true]);
        assert_eq!(supports_vlan("direct", "<source mode='passthrough'/>", None), [true, true]);
        assert_eq!(supports_vlan("direct", "<source mode='bridge'/>", None), [false, false]);
        assert_eq!(supports_vlan("user", "", None), [false, false]);
    }
}
