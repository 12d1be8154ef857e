//! Static routes.

use std::net::IpAddr;

use ipnet::IpNet;
use property_schema::{Int, PropertyType, ValidationErrors};
use pulumi_provider::Path;

use super::Network;
use crate::types::Subnet;

/// A static route on the hypervisor, which exists while the network is active.
#[derive(PropertyType)]
pub struct NetworkRoute {
    /// The destination, such as `192.168.5.0/24`.
    #[property(
        restart,
        key,
        xml = "@cidr",
        resets = "@address",
        resets = "@prefix",
        resets = "@netmask",
        resets = "@family"
    )]
    cidr: IpNet,
    /// The next hop: the address of a guest in the network.
    #[property(restart, xml = "@gateway")]
    gateway: IpAddr,
    /// The route metric. Among routes to one destination, the lowest metric is preferred.
    #[property(restart, xml = "@metric", unset = "1")]
    metric: Option<Int<1, 2_147_483_647>>,
}

pub fn validate_inputs(routes: &[NetworkRoute], subnets: Option<&[Subnet]>, errors: &mut ValidationErrors) {
    for (index, route) in routes.iter().enumerate() {
        let path = Path::from(Network::KEYS.routes).with_index(index).with_field(NetworkRoute::KEYS.gateway);
        if route.gateway.is_ipv4() != route.cidr.addr().is_ipv4() {
            errors.add_error(path, "has a different address family than `cidr`; make both IPv4 or both IPv6");
        } else if subnets.is_some_and(|subnets| !subnets.iter().any(|subnet| subnet.contains_address(route.gateway))) {
            errors.add_error(path, "lies in none of the network's `addresses`; change either");
        }
    }
}
