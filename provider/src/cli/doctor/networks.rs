//! Checks each network's state, bridge, subnets and DHCP ranges.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;

use super::check_running_state;
use super::report::Report;
use crate::libvirt::{Host, NetworkHandle, ObjectHandle};
use crate::types::Subnet;
use crate::xml::Element;

pub fn check_networks(host: &Host, report: &mut Report) -> Result<()> {
    let networks = NetworkHandle::list_networks(host)?;
    if networks.is_empty() {
        report.add_success("there are none yet");
    }
    let mut seen_subnets: Vec<(String, Subnet)> = Vec::new();
    for network in networks {
        let (name, Some(live)) = (network.get_name()?, network.get_live_xml()?) else { continue };
        let previous_count = report.count_findings();
        if check_running_state(&network, "net", report)? {
            check_free_addresses(&network, &name, &live, report)?;
        }
        if let Some(bridge) = live.get_value("bridge/@name").filter(|_| live.has_path("forward[@mode=bridge]"))
            && host.has_interface(bridge)? == Some(false)
        {
            report.add_problem(
                format_args!("`{name}` uses the bridge `{bridge}`, which does not exist"),
                "Create the bridge in the hypervisor's network configuration",
            );
        }
        let subnets: Vec<_> = live.find_all("ip").into_iter().filter_map(Subnet::from_element).collect();
        for (other, other_subnet) in &seen_subnets {
            if let Some(overlapping) = subnets.iter().find(|subnet| subnet.overlaps_subnet(other_subnet)) {
                report.add_warning(
                    format_args!("{overlapping} of `{name}` overlaps {other_subnet} of `{other}`"),
                    "Give one of them other addresses, if both are to run",
                );
            }
        }
        seen_subnets.extend(subnets.into_iter().map(|subnet| (name.clone(), subnet)));
        if report.count_findings() == previous_count {
            report.add_success(format_args!("`{name}` is running"));
        }
    }
    Ok(())
}

/// Leases outlive their guests, so creating and deleting many guests exhausts a range.
fn check_free_addresses(network: &NetworkHandle, name: &str, live: &Element, report: &mut Report) -> Result<()> {
    let parse_range = |range: &Element| {
        let [start, end] = ["start", "end"].map(|bound| range.get_attribute(bound)?.parse::<Ipv4Addr>().ok());
        Some(start?.to_bits()..=end?.to_bits())
    };
    let ranges: Vec<_> = live.find_all("ip/dhcp/range").into_iter().filter_map(parse_range).collect();
    let address_count: usize = ranges.iter().map(|range| range.clone().count()).sum();
    let is_in_range = |ip| matches!(ip, IpAddr::V4(ip) if ranges.iter().any(|range| range.contains(&ip.to_bits())));
    if address_count > 0
        && network.list_leases(None)?.iter().filter(|lease| is_in_range(lease.ip)).count() >= address_count
    {
        report.add_problem(
            format_args!("`{name}` has no address left to lease, of {address_count}"),
            "Widen its `dhcp.ranges`, or shorten its `dhcp.leaseTime` and wait for old leases to expire",
        );
    }
    Ok(())
}
