//! Converts between a network's definition and its normalized view, in which each input has one XPath.

use property_schema::{InputDiff, PropertyObject, ValidationErrors};
use pulumi_provider::Path;

use super::dhcp::NetworkDhcp;
use super::subnets::DhcpPolicy;
use super::{Network, mode, subnets};
use crate::framework::extra_xml;
use crate::xml;
use crate::xml::Element;

pub fn normalize_xml(definition: &Element) -> Element {
    let mut view = definition.clone();
    mode::normalize_xml(&mut view);
    subnets::normalize_xml(&mut view);
    if let Some(local_only) = definition.get_value("domain/@localOnly") {
        view.set_value("dns/@localOnly", local_only);
    }
    view
}

fn denormalize_xml(mut view: Element, previous: &Element, desired: &Network, dhcp_policy: DhcpPolicy) -> Element {
    subnets::denormalize_xml(&mut view, dhcp_policy);
    let local_only = view.get_value("dns/@localOnly").map(str::to_owned);
    ["dns/@localOnly", "domain/@localOnly"].into_iter().for_each(|xpath| view.remove_path(xpath));
    if let Some(local_only) = local_only.filter(|_| view.has_path("domain")) {
        view.set_value("domain/@localOnly", local_only);
    }
    mode::denormalize_xml(&mut view, previous, desired.bridge.is_some());
    view
}

fn get_dhcp_policy(desired: &Network) -> DhcpPolicy {
    match &desired.dhcp {
        Some(dhcp) if dhcp.enabled == Some(false) => DhcpPolicy::RemoveEntries,
        Some(dhcp) if dhcp.ranges.is_some() => DhcpPolicy::KeepEntries,
        _ => DhcpPolicy::AddDefaultRanges,
    }
}

pub fn build_definition(network: &Network) -> Element {
    let empty = Element::new("network");
    denormalize_xml(xml::render_object(network, empty.clone()), &empty, network, get_dhcp_policy(network))
}

/// Rejects the inputs that `extraXml` contradicts.
pub fn validate_extra_xml(network: &Network, errors: &mut ValidationErrors) {
    let read = |definition: &Element| xml::read_map(Network::SCHEMA, &normalize_xml(definition));
    extra_xml::validate_no_overrides(network, network.extra_xml.as_ref(), build_definition, read, errors);
}

pub fn patch_definition(persistent: &Element, diff: &InputDiff, desired: &Network) -> Element {
    let mut view = normalize_xml(persistent);
    // A network without DHCP does not gain it when only `addresses` changes.
    let has_dhcp = view.get_value("dhcp/@enabled") == Some("yes") || !persistent.has_path("ip");
    let is_dhcp_changed = diff.has_change_at(Path::from(Network::KEYS.dhcp).with_field(NetworkDhcp::KEYS.enabled))
        || diff.has_change_at(Path::from(Network::KEYS.dhcp).with_field(NetworkDhcp::KEYS.ranges))
        || (diff.has_change_at(Network::KEYS.addresses) && has_dhcp);
    xml::patch_element(Network::SCHEMA, &diff.from, &diff.to, &mut view);
    denormalize_xml(
        view,
        persistent,
        desired,
        if is_dhcp_changed { get_dhcp_policy(desired) } else { DhcpPolicy::KeepEntries },
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use pulumi_provider::testing::map;

    /// libvirt defines such a network only where the functions exist.
    #[test]
    fn virtual_functions_round_trip_as_pci_addresses() {
        let inputs = map!({"mode": "hostdev", "forwardDevices": ["0000:03:10.0", "0001:af:1f.7"]});
        let definition = build_definition(&Network::from_map(&inputs).unwrap());
        let expected = "<network><forward mode='hostdev' managed='yes'>\
            <address type='pci' domain='0x0' bus='0x3' slot='0x10' function='0x0'/>\
            <address type='pci' domain='0x1' bus='0xaf' slot='0x1f' function='0x7'/></forward></network>";
        assert!(definition.is_equivalent(&Element::parse(expected).unwrap()), "{definition}");
        assert_eq!(
            Network::SCHEMA.to_minimal_inputs(&xml::read_map(Network::SCHEMA, &normalize_xml(&definition)))["forwardDevices"],
            inputs["forwardDevices"]
        );
    }
}
