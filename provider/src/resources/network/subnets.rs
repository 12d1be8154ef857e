//! Subnets and routes, and the DHCP sections inside the subnets.
//!
//! libvirt has several notations for a subnet, and a DHCP section in each subnet. The normalized view has a `cidr`
//! attribute on each `<ip>` and `<route>`, and a single `<dhcp>`.

use std::time::Duration;

use ipnet::IpNet;
use property_schema::Scalar;

use super::dhcp::NetworkDhcpRange;
use crate::types::{DurationValue, Subnet};
use crate::xml;
use crate::xml::Element;

/// The attribute with the original subnet of each child of the view's `<dhcp>`.
const ORIGIN_ATTRIBUTE: &str = "origin";

pub fn list_subnets(definition: &Element) -> Vec<Subnet> {
    definition.find_all("ip").into_iter().filter_map(Subnet::from_element).collect()
}

fn set_address_attributes(element: &mut Element, net: IpNet) {
    if net.addr().is_ipv6() {
        element.set_value("@family", "ipv6");
    }
    element.set_value("@address", net.addr());
    element.set_value("@prefix", net.prefix_len());
}

pub fn is_dhcp_entry(element: &Element) -> bool {
    ["range", "host"].contains(&element.name.as_str())
}

/// The lease duration of the first range.
fn get_lease_time(dhcp: &Element) -> Option<String> {
    let lease = *dhcp.find_all("range").first()?.find_all("lease").first()?;
    let unit = match lease.get_attribute("unit") {
        Some("seconds") => 1,
        Some("hours") => 3600,
        _ => 60,
    };
    Some(
        DurationValue(Duration::from_secs(lease.get_attribute("expiry")?.parse::<u64>().ok()?.checked_mul(unit)?))
            .to_string(),
    )
}

pub fn normalize_xml(view: &mut Element) {
    for route in view.find_all_mut("route") {
        Subnet::from_element(route).into_iter().for_each(|Subnet(net)| route.set_value("@cidr", net));
    }
    let mut dhcp = Element::new("dhcp");
    for ip in view.find_all_mut("ip") {
        let Some(subnet) = Subnet::from_element(ip) else { continue };
        ip.set_value("@cidr", subnet);
        let sections = ip.remove_children(|part| part.name == "dhcp");
        let parts = sections
            .iter()
            .flat_map(Element::iter_children)
            .cloned()
            .chain(ip.remove_children(|part| part.name == "tftp"));
        for mut part in parts {
            part.set_attribute(ORIGIN_ATTRIBUTE, &subnet.to_string());
            dhcp.append_child(part);
        }
    }
    dhcp.set_value("@enabled", if dhcp.iter_children().any(is_dhcp_entry) { "yes" } else { "no" });
    get_lease_time(&dhcp).into_iter().for_each(|time| dhcp.set_value("@leaseTime", time));
    view.append_child(dhcp);
}

/// How `denormalize_xml` treats a network's DHCP ranges and reservations.
#[derive(Clone, Copy, PartialEq)]
pub enum DhcpPolicy {
    KeepEntries,
    /// Each family that has no range gets one in its first subnet.
    AddDefaultRanges,
    RemoveEntries,
}

pub fn denormalize_xml(view: &mut Element, dhcp_policy: DhcpPolicy) {
    for route in view.find_all_mut("route") {
        let cidr = route.remove_attribute("cidr").and_then(|cidr| cidr.parse().ok());
        cidr.filter(|_| !route.has_path("@address")).into_iter().for_each(|net| set_address_attributes(route, net));
    }
    for ip in view.find_all_mut("ip") {
        let cidr = ip.remove_attribute("cidr").and_then(|cidr| Subnet::parse(&cidr).ok());
        cidr.filter(|_| !ip.has_path("@address")).into_iter().for_each(|Subnet(net)| set_address_attributes(ip, net));
    }
    let subnets = list_subnets(view);
    let dhcp = view.remove_children(|element| element.name == "dhcp").pop().unwrap_or_default();
    let parts = dhcp.iter_children().filter(|part| dhcp_policy != DhcpPolicy::RemoveEntries || !is_dhcp_entry(part));
    let mut parts: Vec<_> = parts.map(|part| (find_parent_subnet(part, &subnets), part.clone())).collect();
    for subnet in subnets.iter().filter(|_| dhcp_policy == DhcpPolicy::AddDefaultRanges) {
        let is_served = parts.iter().any(|(parent_subnet, part)| {
            part.name == "range"
                && parent_subnet.is_some_and(|parent_subnet| parent_subnet.is_ipv4() == subnet.is_ipv4())
        });
        if let Some(range) = NetworkDhcpRange::from_subnet(*subnet).filter(|_| !is_served) {
            parts.push((Some(*subnet), xml::render_object(&range, Element::new("range"))));
        }
    }

    let lease_time = dhcp.get_attribute("leaseTime");
    let is_new_lease_time = lease_time != self::get_lease_time(&dhcp).as_deref();
    let served = parts.iter().filter(|(_, part)| is_dhcp_entry(part)).filter_map(|(parent_subnet, _)| *parent_subnet);
    let boot_subnet = served.chain(subnets).find(Subnet::is_ipv4);
    for (parent_subnet, mut part) in parts {
        let is_new = part.remove_attribute(ORIGIN_ATTRIBUTE).is_none();
        if part.name == "range" && (is_new || is_new_lease_time) {
            part.remove_path("lease");
            if let Some(DurationValue(time)) = lease_time.and_then(|time| DurationValue::parse(time).ok()) {
                part.append_child(
                    Element::new("lease").with_value("@expiry", time.as_secs()).with_value("@unit", "seconds"),
                );
            }
        }
        // An entry is dropped if its subnet was removed.
        let parent_subnet = if is_dhcp_entry(&part) { parent_subnet } else { parent_subnet.or(boot_subnet) };
        if let Some(ip) = view
            .find_all_mut("ip")
            .into_iter()
            .find(|ip| parent_subnet.is_some() && Subnet::from_element(ip) == parent_subnet)
        {
            if part.name == "tftp" { ip } else { ip.get_or_insert("dhcp") }.append_child(part);
        }
    }
}

/// The subnet that contains the address of `part`. An unmanaged entry outside all subnets keeps its original subnet.
fn find_parent_subnet(part: &Element, subnets: &[Subnet]) -> Option<Subnet> {
    let address = part.get_attribute("start").or(part.get_attribute("ip")).and_then(|address| address.parse().ok());
    let rank = |subnet: &Subnet| {
        (
            address.is_some_and(|address| subnet.contains_address(address)),
            part.get_attribute(ORIGIN_ATTRIBUTE) == Some(&subnet.to_string()),
        )
    };
    // libvirt would reject the network if a range exceeded a subnet that has shrunk.
    let end = part.get_attribute("end").and_then(|end| end.parse().ok());
    let candidates = subnets.iter().filter(|subnet| end.is_none_or(|end| subnet.contains_address(end)));
    candidates.rev().copied().max_by_key(rank).filter(|subnet| rank(subnet) != (false, false))
}
