mod bridge;
mod dhcp;
mod dns;
mod dns_record;
pub mod entries;
#[cfg(test)]
mod golden_tests;
mod guests;
mod member;
mod mode;
mod port;
mod reconnection;
mod reservation;
mod routes;
mod subnets;
mod update;
mod update_checks;
mod view;

use anyhow::{Context, Error, Result};
use bridge::BridgeConflict;
pub use dhcp::NetworkDhcpHost;
use dhcp::{NetworkDhcp, NetworkDhcpRange};
use dns::NetworkDns;
pub use dns_record::DnsRecord;
pub use guests::{strip_runtime_attributes, with_interface_lock};
use mode::{ForwardDevice, NetworkMacvtapMode, NetworkMode};
pub use port::EffectivePort;
use property_schema::{Int, PartialInputs, PropertyObject, PropertyType, ValidationErrors};
use pulumi_provider::{Path, Value};
pub use reservation::DhcpReservation;
use routes::NetworkRoute;

use super::ports::{NetworkBandwidth, NetworkVirtualPort, NetworkVlan};
use crate::framework::driver::Operation;
use crate::framework::executor::PlannedUpdate;
use crate::framework::extra_xml::Definition;
use crate::framework::lifecycle::DefinedObject;
use crate::framework::resource::{Resource, ResourceUpdate};
use crate::framework::restart::RestartPolicy;
use crate::framework::{extra_xml, lifecycle};
use crate::libvirt::versions::FAILED_START_DELETES_BRIDGE;
use crate::libvirt::{Host, LookupResult, NetworkHandle, OBJECT_NOT_FOUND, ObjectHandle, RetryPolicy, retry_operation};
use crate::storage::usage;
use crate::storage::usage::DomainFilter;
use crate::types::{DnsmasqOption, HostUri, Hostname, InterfaceName, Name, Subnet, define_validated_string};
use crate::xml::{Fragment, Layer};

/// A virtual network. Every input except its name is updated in place, and a restart reconnects its running guests.
#[derive(PropertyType)]
pub struct Network {
    #[property(free, unset = "the provider's `uri`")]
    host: Option<HostUri>,
    /// The network's name on the hypervisor.
    #[property(replace, keep, xml = "name", unset = "the resource's name with a random suffix")]
    name: Option<Name>,
    #[property(restart, xml = "@mode", default = "nat")]
    mode: Option<NetworkMode>,
    /// In the mode `bridge`, the hypervisor's existing bridge to use. In other modes, the name of the bridge that
    /// libvirt creates.
    #[property(restart, keep, xml = "bridge/@name", unset = "the first free one of `virbr0`, `virbr1`, …")]
    bridge: Option<InterfaceName>,
    /// The hypervisor's uplink interfaces: one for `nat` and `route`, and any number for `macvtap`. For `hostdev`, one
    /// SR-IOV physical function or the PCI addresses of virtual functions.
    #[property(restart, xml = "device/@name", unset = "for `nat` and `route`, any")]
    forward_devices: Option<Vec<ForwardDevice>>,
    #[property(restart, xml = "@macvtapMode", unset = "`bridge`")]
    macvtap_mode: Option<NetworkMacvtapMode>,
    /// The IPv4 and IPv6 subnets in CIDR notation, such as `10.17.0.0/24`. The hypervisor uses the first address of
    /// each, or the given host address, as in `10.17.0.254/24`.
    #[property(restart, xml = "ip/@cidr", unset = "none; the modes `nat`, `route` and `open` need one")]
    addresses: Option<Vec<Subnet>>,
    /// The DNS domain of its guests.
    #[property(restart, anchor, xml = "domain/@name")]
    domain: Option<Hostname>,
    /// The MTU, in bytes. It applies to running guests at their next start.
    #[property(restart, anchor, xml = "mtu/@size", unset = "1500")]
    mtu: Option<Int<68, 65535>>,
    /// Whether the bridge runs the spanning tree protocol (STP), which delays a new guest's traffic by two seconds.
    #[property(restart, xml = "bridge/@stp=on|off", default = "false")]
    stp: Option<bool>,
    /// The DHCP server's settings.
    #[property(live, xml = "dhcp", default = "{}", unset = "DHCP for the whole of each subnet")]
    dhcp: Option<NetworkDhcp>,
    /// The DNS server's settings.
    #[property(live, xml = "dns", unset = "the names that guests give to DHCP, and the hypervisor's own resolvers")]
    dns: Option<NetworkDns>,
    /// Static routes on the hypervisor to subnets that are reached through guests.
    #[property(restart, xml = "route")]
    routes: Option<Vec<NetworkRoute>>,
    /// Lines for dnsmasq's configuration, such as `dhcp-option=42,10.0.0.1`.
    #[property(restart, xml = "dnsmasq:options/dnsmasq:option/@value")]
    #[property(sets = "@xmlns:dnsmasq=http://libvirt.org/schemas/network/dnsmasq/1.0")]
    dnsmasq_options: Option<Vec<DnsmasqOption>>,
    /// The VLAN of its guests. It applies to running guests at their next start.
    #[property(restart, xml = "vlan")]
    vlan: Option<NetworkVlan>,
    /// The virtual port type of the underlying switch, such as Open vSwitch.
    #[property(restart, xml = "virtualport")]
    virtual_port: Option<NetworkVirtualPort>,
    /// Named sets of port settings that an interface can select. They are applied when the interface connects.
    #[property(live, xml = "portgroup")]
    port_groups: Option<Vec<NetworkPortGroup>>,
    /// Bandwidth limits on the total traffic between the hypervisor and all guests.
    #[property(restart, xml = "bandwidth")]
    bandwidth: Option<NetworkBandwidth>,
    #[property(restart, observed)]
    extra_xml: Option<Fragment>,
    /// Whether the network is active.
    #[property(live, keep, observed, default = "true")]
    running: Option<bool>,
    /// Whether the network starts when the hypervisor boots.
    #[property(live, keep, observed, default = "true")]
    autostart: Option<bool>,
    #[property(free, default = "restart")]
    restart_policy: RestartPolicy,

    /// Whether the persistent definition has a change that takes effect at the network's next start.
    #[property(output)]
    restart_pending: bool,
    #[property(private, secret, stored_as = "__layer")]
    layer: Option<Layer>,
}

/// Port settings for the interfaces that select this group.
#[derive(PropertyType)]
pub struct NetworkPortGroup {
    /// The name by which an interface selects the group.
    #[property(live, key, xml = "@name")]
    name: PortGroupName,
    /// Whether the group applies to interfaces that select none.
    #[property(live, xml = "@default", implied = "false")]
    default: Option<bool>,
    /// The interfaces' VLAN.
    #[property(live, xml = "vlan")]
    vlan: Option<NetworkVlan>,
    /// The interfaces' virtual port.
    #[property(live, xml = "virtualport")]
    virtual_port: Option<NetworkVirtualPort>,
    /// The bandwidth limits of each interface.
    #[property(live, xml = "bandwidth")]
    bandwidth: Option<NetworkBandwidth>,
}

define_validated_string!(
    PortGroupName,
    |name| name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/".contains(c)),
    "may have only letters, digits, `-`, `_`, `.`, `:` and `/`"
);

/// Validates the persistent definition, whose bridge name may be generated by libvirt or restored by a rollback.
fn validate_and_start_network(host: &Host, network: &NetworkHandle) -> Result<()> {
    bridge::require_unused_bridge_name(host, &network.get_persistent_xml()?.context(OBJECT_NOT_FOUND)?)?;
    start_network(network)
}

fn start_network(network: &NetworkHandle) -> Result<()> {
    network.start_object().map_err(bridge::convert_start_error)
}

impl Resource for Network {
    const KIND: &'static str = "network";

    fn validate_inputs(network: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        let is_unresolved = |path| network.is_unresolved(path);
        extra_xml::validate_fragment(network.extra_xml.as_ref(), "network", &[], errors);
        let groups = network.port_groups.as_deref().unwrap_or_default();
        errors.reject_duplicates(
            Self::KEYS.port_groups,
            groups,
            |group| Some(&group.name),
            "`name`; each must be unique",
        );
        errors.reject_duplicates(
            Self::KEYS.port_groups,
            groups,
            |group| group.default.filter(|default| *default),
            "`default`; only one can be the default",
        );
        let vlans = groups
            .iter()
            .enumerate()
            .map(|(index, group)| (Path::from(Self::KEYS.port_groups).with_index(index), &group.vlan));
        for (path, vlan) in vlans.chain([(Path::default(), &network.vlan)]) {
            vlan.iter().for_each(|vlan| vlan.validate_inputs(&path.with_field(Self::KEYS.vlan), is_unresolved, errors));
        }
        let port_type = Path::from(Self::KEYS.virtual_port).with_field(NetworkVirtualPort::KEYS.r#type);
        if network.virtual_port.is_some()
            && port_type.get_value(&network.to_map()).is_none()
            && !is_unresolved(port_type.clone())
        {
            errors.add_error(port_type, "is required in a network; name the kind of switch, such as `openvswitch`");
        }
        view::validate_extra_xml(network, errors);
        if let Some(mode) = network.mode {
            mode.validate_inputs(network, errors);
            if !mode.has_managed_bridge() {
                return;
            }
        }

        // If `addresses` is unset, the network keeps its current subnets, which are unknown here.
        let subnets = network.addresses.as_deref();
        for (index, subnet) in subnets.iter().flat_map(|subnets| subnets.iter().enumerate()) {
            if let Some(other) = subnets.into_iter().flatten().take(index).find(|other| other.overlaps_subnet(subnet)) {
                errors.add_error(
                    Path::from(Self::KEYS.addresses).with_index(index),
                    format!("overlaps {other}; remove one of them"),
                );
            }
        }
        network.dhcp.as_ref().unwrap_or(&NetworkDhcp::default()).validate_inputs(subnets, is_unresolved, errors);
        routes::validate_inputs(network.routes.as_deref().unwrap_or_default(), subnets, errors);
        if let Some(dns) = &network.dns {
            dns.validate_inputs(is_unresolved, errors);
            if dns.local_only == Some(true) && network.domain.is_none() && !network.is_unresolved(Self::KEYS.domain) {
                errors.add_error(
                    Path::from(Self::KEYS.dns).with_field(NetworkDns::KEYS.local_only),
                    "applies to the network's `domain`; set that, or remove it",
                );
            }
        }
    }

    fn validate_create_inputs(network: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        let Some(mode) = network.mode.or((!network.is_unresolved(Self::KEYS.mode)).then_some(NetworkMode::Nat)) else {
            return;
        };
        if network.mode.is_none() {
            mode.validate_inputs(network, errors);
        }
        let inputs = network.to_map();
        let is_missing =
            |input: &str| !network.is_unresolved(input) && inputs.get(input).is_none_or(Value::is_empty_list);
        match mode.get_required_input() {
            Some((input, reason)) if is_missing(input) => errors.add_error(input, reason),
            None if is_missing(Self::KEYS.addresses) => {
                let is_dhcp_disabled = network.dhcp.as_ref().is_some_and(|dhcp| dhcp.enabled == Some(false));
                let subnet_inputs = [Self::KEYS.dhcp, Self::KEYS.dns, Self::KEYS.routes, Self::KEYS.dnsmasq_options]
                    .into_iter()
                    .filter(|input| !is_missing(input));
                for input in subnet_inputs
                    .filter(|input| inputs.contains_key(*input) && !(*input == Self::KEYS.dhcp && is_dhcp_disabled))
                {
                    errors.add_error(input, "needs a subnet; set `addresses`, or remove it");
                }
            }
            _ => {}
        }
    }

    fn preview_create(host: &Host, network: &PartialInputs<Self>) -> Result<()> {
        bridge::preview_create(host, network)
    }

    fn classify_changes(update: &mut ResourceUpdate<Self>) {
        update.mark_dependent_outputs_unknown(&[(Self::KEYS.mode, Self::KEYS.bridge)]);
        // `dhcp` includes generated ranges, even if the program sets its other fields.
        if [Self::KEYS.addresses, Self::KEYS.dhcp, Self::KEYS.mode]
            .into_iter()
            .any(|input| update.diff.has_change_at(input))
        {
            update.mark_output_unknown(Self::KEYS.dhcp);
        }
        update.desired.restart_policy.classify_changes(update, update.current.restart_pending);
    }

    fn validate_update(host: &Host, update: &mut ResourceUpdate<Self>, errors: &mut ValidationErrors) -> Result<()> {
        update_checks::validate_update(host, update, errors)
    }

    fn create_object(&self, operation: &Operation) -> Result<()> {
        let build_definition = || Definition::new(&view::build_definition(self), self.extra_xml.as_ref());
        let (host, definition) = (operation.host, build_definition().xml);
        bridge::require_unused_bridge_name(host, &definition)?;
        if self.running == Some(true) {
            bridge::require_host_bridge(host, &definition)?;
        }
        let finish_create = |network: &NetworkHandle, running: bool| match running {
            true if FAILED_START_DELETES_BRIDGE.contains(host.get_daemon_version()?) => {
                validate_and_start_network(host, network)
            }
            // An older libvirt only fails the start, so the check's round trips are skipped.
            true => start_network(network),
            false => Ok(()),
        };
        let create = || {
            lifecycle::create_object(operation, build_definition(), [self.running, self.autostart], finish_create)
                .map(drop)
        };
        // libvirt gives the same free bridge name to networks that two programs define at once.
        let is_retryable = |error: &Error| !definition.has_path("bridge/@name") && error.is::<BridgeConflict>();
        retry_operation(host.context, RetryPolicy::IMMEDIATE.with_max_attempts(6), is_retryable, create)
    }

    fn read_object(host: &Host, id: &str, previous: &Self) -> Result<LookupResult<(String, Self)>> {
        DefinedObject::<NetworkHandle>::find_with_power_settings(host, id)?.try_map(|(network, power)| {
            let (base, extra_xml) = extra_xml::split_definition(&network.persistent_xml, previous.layer.as_ref());
            let (id, mut actual): (_, Self) = network.read_properties(&view::normalize_xml(&base), power)?;
            // A reservation that is invalid as an input is omitted, unless it is a managed one that has drifted.
            let managed_hosts = previous.dhcp.iter().flat_map(|dhcp| dhcp.hosts.iter().flatten());
            let is_managed = |host: &NetworkDhcpHost| {
                managed_hosts
                    .clone()
                    .any(|managed| managed.ip == host.ip || (managed.mac.is_some() && managed.mac == host.mac))
            };
            let subnets = actual.addresses.as_deref().unwrap_or_default();
            for hosts in actual.dhcp.iter_mut().flat_map(|dhcp| &mut dhcp.hosts) {
                hosts.retain(|host| host.is_valid_in(subnets) || is_managed(host));
            }
            // A pending change made outside the provider is not reported, so it causes no restart.
            let restart_pending = previous.restart_pending && update_checks::is_restart_pending(&network)?;
            Ok((id, Self { extra_xml, layer: previous.layer.clone(), restart_pending, ..actual }))
        })
    }

    fn plan_update<'a>(operation: &'a Operation, update: &'a ResourceUpdate<Self>) -> Result<PlannedUpdate<'a>> {
        update::plan_update(operation, update)
    }

    fn delete_object(&self, host: &Host, id: &str) -> Result<()> {
        let Some(network) = NetworkHandle::find_by_uuid_or_name(host, id)? else { return Ok(()) };
        usage::reject_delete_if_in_use(usage::format_guest_names(&guests::list_connected_guests(
            host,
            &network,
            DomainFilter::Defined,
        )?))?;
        reconnection::stop_transient_network(host, &network)?;
        network.force_stop_object()?;
        network.undefine_object(host)
    }

    fn exists_on_host(&self, host: &Host, id: &str) -> Result<bool> {
        Ok(NetworkHandle::find_by_uuid_or_name(host, id)?.is_some())
    }

    fn register_with_run(host: &Host, update: &ResourceUpdate<Self>) {
        bridge::record_network_id(host, &update.id);
    }

    fn remove_default_inputs(&mut self) {
        let has_own_bridge = self.mode.is_none_or(NetworkMode::has_managed_bridge);
        self.bridge.take_if(|bridge| has_own_bridge && bridge.starts_with("virbr"));
        self.macvtap_mode.take_if(|mode| *mode == NetworkMacvtapMode::Bridge);
        let subnets = self.addresses.as_deref().unwrap_or_default();
        let default_ranges: Vec<_> = subnets.iter().copied().filter_map(NetworkDhcpRange::from_subnet).collect();
        self.dhcp.take_if(|_| subnets.is_empty());
        if let Some(dhcp) = &mut self.dhcp {
            dhcp.ranges.take_if(|ranges| *ranges == default_ranges);
        }
    }
}
