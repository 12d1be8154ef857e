//! Network interfaces.

use std::net::IpAddr;

use anyhow::{Context, Error, Result, bail};
use property_schema::{Int, PartialInputs, PropertyObject, PropertyType, ValidationErrors};
use pulumi_provider::{Path, Value};

use super::{Domain, reservations};
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::{DomainHandle, Host, NetworkHandle, OBJECT_NOT_FOUND, ObjectHandle, parallel};
use crate::resources::network::EffectivePort;
use crate::resources::ports::{NetworkBandwidth, NetworkVirtualPort, NetworkVlan};
use crate::types::{Hostname, InterfaceName, Mac, Name, ObjectId, SafeToken};
use crate::xml;
use crate::xml::Element;

/// A network interface. Across updates it is identified by `mac`, or else by its network.
#[derive(PropertyType)]
pub struct DomainNetworkInterface {
    /// The MAC address.
    #[property(restart, key, keep, generated, xml = "mac/@address", unset = "a random one, chosen once")]
    pub mac: Option<Mac>,
    /// The id of the Network to connect to.
    #[property(live, key, one_of = "source", xml = "@networkId", resets = "source", sets = "@type=network")]
    #[property(same_as = "networkName")]
    network_id: Option<ObjectId>,
    /// The name of the libvirt network to connect to, such as `default`.
    #[property(live, key, one_of = "source", xml = "source/@network", resets = "source", sets = "@type=network")]
    pub network_name: Option<Name>,
    /// The host bridge to connect to.
    #[property(live, key, one_of = "source", xml = "source/@bridge", resets = "source", sets = "@type=bridge")]
    bridge: Option<InterfaceName>,
    /// The host interface to attach to with macvtap. The guest cannot reach the hypervisor through it.
    #[property(restart, key, one_of = "source", xml = "source/@dev", resets = "source", resets = "target")]
    #[property(sets = "@type=direct", sets = "source/@mode=bridge")]
    macvtap: Option<InterfaceName>,
    /// Whether to use QEMU's user-mode networking, which needs no privileges. It allows no inbound connections.
    #[property(
        restart,
        key,
        one_of = "source",
        xml = "@user",
        resets = "source",
        resets = "target",
        sets = "@type=user"
    )]
    user: Option<bool>,
    /// The NIC model, such as `virtio` or `e1000e`.
    #[property(restart, keep, xml = "model/@type", resets = "address", unset = "`virtio`, and for Windows `e1000e`")]
    model: Option<String>,
    /// The MTU in bytes. A virtio interface advertises it to the guest.
    #[property(restart, anchor, xml = "mtu/@size", unset = "that of its network")]
    mtu: Option<Int<68, 65535>>,
    /// The VLAN configuration.
    #[property(restart, xml = "vlan", unset = "that of its network")]
    vlan: Option<NetworkVlan>,
    /// The virtual switch port.
    #[property(restart, xml = "virtualport", unset = "that of its network")]
    virtual_port: Option<NetworkVirtualPort>,
    /// The name of one of its network's `portGroups`.
    #[property(restart, xml = "source/@portgroup", unset = "the network's default one")]
    port_group: Option<String>,
    /// Bandwidth limits.
    #[property(live, xml = "bandwidth")]
    bandwidth: Option<NetworkBandwidth>,
    /// The name of one of libvirt's network filters, such as `clean-traffic`.
    #[property(live, anchor, xml = "filterref/@filter")]
    filter: Option<SafeToken>,
    /// Whether the link is up.
    #[property(live, anchor, xml = "link/@state=up|down", implied = "true")]
    link_up: Option<bool>,
    /// Static IP addresses, at most one per family. They are reserved in the network's DHCP before the domain starts,
    /// and released when the interface is removed. A running guest gets a new address at its next DHCP request.
    #[property(live, observed, unset = "a dynamic address from DHCP")]
    pub addresses: Option<Vec<IpAddr>>,
    /// The hostname registered with `addresses` in the network's DHCP and DNS. DHCPv6 identifies the guest by it.
    #[property(live, observed)]
    pub hostname: Option<Hostname>,
    /// Whether a run that starts the domain waits until this interface has an IP address. The address is read from
    /// libvirt's DHCP leases, the guest agent or the hypervisor's ARP table.
    #[property(free, default = "false")]
    pub wait_for_ip: bool,
    #[property(free, default = "ipv4")]
    pub ip_family: IpFamily,

    /// The IP addresses at the last read of the domain, excluding link-local ones.
    #[property(output)]
    pub ip_addresses: Vec<IpAddr>,
}

/// The address family that `waitForIp` waits for, and that `ipAddress` prefers.
#[derive(Clone, Copy, PropertyType)]
pub enum IpFamily {
    /// An IPv4 address.
    #[property(text = "ipv4")]
    Ipv4,
    /// An IPv6 address.
    #[property(text = "ipv6")]
    Ipv6,
    /// The first address of either family.
    Any,
}

impl IpFamily {
    pub fn matches_address(self, address: &IpAddr) -> bool {
        !matches!((self, address), (Self::Ipv4, IpAddr::V6(_)) | (Self::Ipv6, IpAddr::V4(_)))
    }
}

impl DomainNetworkInterface {
    fn is_on_network(&self) -> bool {
        self.network_id.is_some() || self.network_name.is_some()
    }

    fn get_host_interface(&self) -> Option<&InterfaceName> {
        self.bridge.as_ref().or(self.macvtap.as_ref())
    }

    fn is_connected(&self) -> bool {
        self.is_on_network() || self.bridge.is_some() || self.macvtap.is_some() || self.user == Some(true)
    }

    /// Removes the inputs that have their default values. Returns false if the inputs cannot represent this interface.
    pub fn remove_default_inputs(&mut self) -> bool {
        self.model.take_if(|model| model == "virtio");
        self.bandwidth.take_if(|_| self.user == Some(true));
        self.filter.take_if(|_| self.user == Some(true) || self.macvtap.is_some());
        self.is_connected()
    }
}

/// The item of `known` for the interface at `index` of a definition. A newly added item has no MAC address yet, and is
/// matched by `index`.
pub fn find_matching_interface(
    known: &[DomainNetworkInterface],
    index: usize,
    mac: Option<Mac>,
) -> Option<&DomainNetworkInterface> {
    let by_mac = known.iter().find(|known| known.mac.is_some() && known.mac == mac);
    by_mac.or(known.get(index).filter(|known| known.mac.is_none()))
}

pub fn get_mac(interface: &Element) -> Option<Mac> {
    Mac::from_value(&interface.get_value("mac/@address")?.into())
}

pub fn validate_inputs(domain: &PartialInputs<Domain>, errors: &mut ValidationErrors) {
    let interfaces = domain.list_interfaces();
    errors.reject_duplicates(
        Domain::KEYS.network_interfaces,
        interfaces,
        |interface| interface.mac,
        "`mac`; each must be unique",
    );
    for (index, interface) in interfaces.iter().enumerate() {
        let path = Path::from(Domain::KEYS.network_interfaces).with_index(index);
        let keys = DomainNetworkInterface::KEYS;
        let sources = [keys.network_id, keys.network_name, keys.bridge, keys.macvtap, keys.user];
        if !interface.is_connected() && !sources.into_iter().any(|source| domain.is_unresolved(path.with_field(source)))
        {
            errors.add_error(
                path.clone(),
                "has no source; set `networkId`, `networkName`, `bridge`, `macvtap` or `user`",
            );
        }
        if interface.is_connected() && !interface.is_on_network() {
            let network_inputs = [
                (DomainNetworkInterface::KEYS.addresses, !interface.list_reserved_addresses().is_empty()),
                (DomainNetworkInterface::KEYS.port_group, interface.port_group.is_some()),
            ];
            for (input, _) in network_inputs.iter().filter(|(_, is_set)| *is_set) {
                errors.add_error(
                    path.with_field(input),
                    "needs a libvirt network; set `networkId` or `networkName`, or remove it",
                );
            }
        }
        // libvirt shapes and filters traffic on a host device, and filters only on a bridge.
        let is_user = interface.user == Some(true);
        let unsupported = [
            (DomainNetworkInterface::KEYS.bandwidth, is_user && interface.bandwidth.is_some()),
            (
                DomainNetworkInterface::KEYS.filter,
                (is_user || interface.macvtap.is_some()) && interface.filter.is_some(),
            ),
        ];
        for (input, _) in unsupported.iter().filter(|(_, is_unsupported)| *is_unsupported) {
            errors.add_error(
                path.with_field(input),
                "does not work on this kind of interface; use a network or a `bridge`, or remove it",
            );
        }
        if interface.wait_for_ip && interface.link_up == Some(false) {
            errors.add_error(
                path.with_field(DomainNetworkInterface::KEYS.wait_for_ip),
                "would wait for ever, since `linkUp` is false; remove one of them",
            );
        }
        interface.vlan.iter().for_each(|vlan| {
            vlan.validate_inputs(
                &path.with_field(DomainNetworkInterface::KEYS.vlan),
                |path| domain.is_unresolved(path),
                errors,
            )
        });
        validate_reservations(interface, &path, |input| domain.is_unresolved(path.with_field(input)), errors);
        if interface.wait_for_ip && domain.running == Some(false) {
            errors.add_error(
                path.with_field(DomainNetworkInterface::KEYS.wait_for_ip),
                "would wait for ever, since `running` is false; remove one of them",
            );
        }
    }
}

fn validate_reservations(
    interface: &DomainNetworkInterface,
    path: &Path,
    is_unknown: impl Fn(&str) -> bool,
    errors: &mut ValidationErrors,
) {
    let addresses = interface.list_reserved_addresses();
    if interface.hostname.is_some() && addresses.is_empty() && !is_unknown(DomainNetworkInterface::KEYS.addresses) {
        errors.add_error(
            path.with_field(DomainNetworkInterface::KEYS.hostname),
            "is reserved together with an address; set `addresses`, or remove it",
        );
    }
    errors.reject_duplicates(
        path.with_field(DomainNetworkInterface::KEYS.addresses),
        addresses,
        |ip| Some(ip.is_ipv4()),
        "family; DHCP gives one address of each",
    );
    let error = addresses.iter().find_map(|ip| interface.build_reservation(*ip, Mac::generate_random()).find_error());
    if let Some((input, reason)) = error.filter(|_| !is_unknown(DomainNetworkInterface::KEYS.hostname)) {
        errors.add_error(path.with_field(input), reason);
    }
}

/// The reason why `interface` cannot have its VLAN. libvirt would accept the definition, and then fail to start it.
fn find_vlan_error(host: &Host, interface: &Element) -> Result<Option<&'static str>> {
    if !interface.has_path("vlan") {
        return Ok(None);
    }
    let network_id = interface.get_attribute("networkId").or(interface.get_value("source/@network"));
    let network = network_id.map_or(Ok(None), |id| NetworkHandle::find_by_uuid_or_name(host, id))?;
    let network = network.as_ref().map(ObjectHandle::get_persistent_xml).transpose()?.flatten();
    // In a preview, a network that this run creates does not exist yet.
    if network_id.is_some() && network.is_none() {
        return Ok(None);
    }
    Ok(EffectivePort::new(interface, network.as_ref()).find_vlan_error(host.get_daemon_version()?))
}

/// The message for an `interface` whose bridge or macvtap device the host lacks.
fn find_missing_host_interface(host: &Host, interface: &Element) -> Result<Option<String>> {
    let name = match interface.get_attribute("type") {
        // The interface driver does not list Open vSwitch's bridges on every host.
        Some("bridge") if !interface.has_path("virtualport") => interface.get_value("source/@bridge"),
        Some("direct") => interface.get_value("source/@dev"),
        _ => None,
    };
    let Some(name) = name else { return Ok(None) };
    let message = || format!("the host's interface `{name}` does not exist; create it, or name another");
    Ok(host.is_interface_missing(name)?.then(message))
}

pub fn require_host_interface(host: &Host, interface: &Element) -> Result<()> {
    find_missing_host_interface(host, interface)?.map_or(Ok(()), |message| bail!(message))
}

fn require_valid_vlan(host: &Host, index: usize, interface: &Element) -> Result<()> {
    find_vlan_error(host, interface)?.map_or(Ok(()), |reason| bail!("networkInterfaces[{index}].vlan: {reason}"))
}

/// Rejects the unsupported VLANs of a new domain's `definition`.
pub fn validate_new_vlans(host: &Host, definition: &Element) -> Result<()> {
    let mut interfaces = definition.find_all("devices/interface").into_iter().enumerate();
    interfaces.try_for_each(|(index, interface)| require_valid_vlan(host, index, interface))
}

/// Adds to `error` the first missing host interface of `domain`. A check before the start would miss long alternative
/// names.
pub fn add_start_error_context(host: &Host, domain: &DomainHandle, error: Error) -> Error {
    let definition = domain.get_persistent_xml().ok().flatten().unwrap_or_default();
    let describe = |(index, interface)| {
        Some(format!("networkInterfaces[{index}]: {}", find_missing_host_interface(host, interface).ok()??))
    };
    match definition.find_all("devices/interface").into_iter().enumerate().find_map(describe) {
        Some(message) => error.context(message),
        None => error,
    }
}

/// Fails if `edited` adds a missing host interface to a running guest whose definition is `persistent`.
pub fn require_new_host_interfaces(host: &Host, persistent: &Element, edited: &Element) -> Result<()> {
    let sources = persistent.find_all("devices/interface/source");
    let is_new = |interface: &&Element| !interface.find_all("source").iter().all(|source| sources.contains(source));
    let mut new_interfaces = edited.find_all("devices/interface").into_iter().filter(is_new);
    new_interfaces.try_for_each(|interface| require_host_interface(host, interface))
}

pub fn preview_create(host: &Host, domain: &PartialInputs<Domain>) -> Result<()> {
    // `extraXml` may set an interface's virtual port.
    let has_extra_xml = domain.is_unresolved(Domain::KEYS.extra_xml) || domain.has_extra_xml("devices/interface");
    for (index, interface) in
        domain.list_interfaces().iter().enumerate().filter(|(_, candidate)| candidate.vlan.is_some())
    {
        if !has_extra_xml
            && !domain.has_unresolved_value(Path::from(Domain::KEYS.network_interfaces).with_index(index))
            && host.ensure_connected().is_ok()
        {
            require_valid_vlan(host, index, &xml::render_object(interface, Element::new("interface")))?;
        }
    }
    warn_of_missing_host_interfaces(host, domain.list_interfaces(), &[])
}

pub fn preview_update(host: &Host, update: &ResourceUpdate<Domain>) -> Result<()> {
    warn_of_missing_host_interfaces(host, update.desired.list_interfaces(), update.current.list_interfaces())
}

/// Only a warning, since another resource of this run may create the interface, or the host.
fn warn_of_missing_host_interfaces(
    host: &Host,
    declared: &[DomainNetworkInterface],
    existing: &[DomainNetworkInterface],
) -> Result<()> {
    for (index, interface) in declared.iter().enumerate() {
        let is_new = existing.iter().all(|old| old.get_host_interface() != interface.get_host_interface());
        if interface.get_host_interface().is_some()
            && is_new
            && host.ensure_connected().is_ok()
            && let Some(message) =
                find_missing_host_interface(host, &xml::render_object(interface, Element::new("interface")))?
        {
            host.context
                .log_warning(&format!("networkInterfaces[{index}]: {message}. Until then the guest cannot start"));
        }
    }
    Ok(())
}

/// Rejects the unsupported VLANs of new and changed interfaces.
pub fn validate_update(
    host: &Host,
    update: &ResourceUpdate<Domain>,
    domain: &DomainHandle,
    errors: &mut ValidationErrors,
) -> Result<()> {
    let [from, to] = [&update.diff.from, &update.diff.to]
        .map(|inputs| inputs.get(Domain::KEYS.network_interfaces).map_or(&[][..], Value::as_items));
    // `extraXml` may set an interface's virtual port.
    let has_extra_xml =
        update.desired.extra_xml.as_ref().is_some_and(|fragment| fragment.0.has_path("devices/interface"));
    for (index, new) in to
        .iter()
        .enumerate()
        .filter(|(_, new)| new.get_field(DomainNetworkInterface::KEYS.vlan).is_some() && !has_extra_xml)
    {
        let mac = new.get_field(DomainNetworkInterface::KEYS.mac);
        let old = from
            .iter()
            .find(|old| mac.is_some() && old.get_field(DomainNetworkInterface::KEYS.mac) == mac)
            .unwrap_or(&Value::Null);
        if old == new || !new.is_known() {
            continue;
        }
        let persistent = domain.get_persistent_xml()?.context(OBJECT_NOT_FOUND)?;
        let present = persistent
            .find_all("devices/interface")
            .into_iter()
            .find(|candidate| get_mac(candidate) == mac.and_then(Mac::from_value));
        let mut interface = present.cloned().unwrap_or_else(|| Element::new("interface"));
        xml::patch_element(DomainNetworkInterface::SCHEMA, old.as_fields(), new.as_fields(), &mut interface);
        if let Some(reason) = find_vlan_error(host, &interface)? {
            errors.add_error(
                Path::from(Domain::KEYS.network_interfaces)
                    .with_index(index)
                    .with_field(DomainNetworkInterface::KEYS.vlan),
                reason,
            );
        }
    }
    Ok(())
}

/// The network of each interface of `definition`, or `None` for an interface without one.
pub fn lookup_networks(host: &Host, definition: &Element) -> Result<Vec<Option<NetworkHandle>>> {
    let lookup_network = |interface: &&Element| {
        interface.get_value("source/@network").map_or(Ok(None), |name| NetworkHandle::find_by_name(host, name))
    };
    parallel::map(host, &definition.find_all("devices/interface"), lookup_network)
}

/// Adds the network id to each interface of `view`, and returns the networks.
pub fn annotate_network_ids(host: &Host, view: &mut Element, previous: &Domain) -> Result<Vec<Option<NetworkHandle>>> {
    let networks = lookup_networks(host, view)?;
    for (interface, network) in view.find_all_mut("devices/interface").into_iter().zip(&networks) {
        // A deleted network is drift of its own resource.
        let name = interface.get_value("source/@network");
        let previous_interface = previous
            .list_interfaces()
            .iter()
            .find(|previous| name.is_some() && previous.network_name.as_deref() == name);
        let id = network.as_ref().map(ObjectHandle::get_uuid).transpose()?.map(ObjectId::from);
        if let Some(id) = id.or_else(|| previous_interface?.network_id.clone()) {
            interface.set_value("@networkId", id);
        }
    }
    Ok(networks)
}

pub fn normalize_xml(devices: &mut Element) {
    for interface in devices.find_all_mut("interface[@type=user]") {
        interface.set_value("@user", "yes");
    }
}

pub fn denormalize_xml(host: &Host, devices: &mut Element, desired: &Domain) -> Result<()> {
    for (index, interface) in devices.find_all_mut("interface").into_iter().enumerate() {
        let mut network = None;
        interface.remove_attribute("user");
        if let Some(id) =
            interface.remove_attribute("networkId").and_then(|id| ObjectId::from_value(&id.as_str().into()))
        {
            let found = NetworkHandle::resolve_reference(host, &id).context("`networkId`")?;
            interface.set_value("source/@network", found.get_name()?);
            network = Some(found);
        }
        if interface.has_path("mac/@address") {
            continue;
        }
        if let Some(name) = interface.get_value("source/@network").filter(|_| network.is_none()) {
            let found = NetworkHandle::find_by_name(host, name)?;
            network = Some(found.with_context(|| {
                format!(
                    "`networkName`: {} has no network `{name}`. Pass a Network's `id` as `networkId`, or take a name \
                     from `virsh net-list --all`",
                    host.uri
                )
            })?);
        }
        let inherited = match network.zip(desired.list_interfaces().get(index)) {
            Some((network, desired)) => reservations::find_reusable_mac(host, &network, desired)?,
            None => None,
        };
        // The MAC address is generated here, so that its DHCP reservations can be added before the domain starts.
        interface.set_value("mac/@address", inherited.unwrap_or_else(Mac::generate_random));
    }
    Ok(())
}
