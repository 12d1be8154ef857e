//! Reads a guest's IP addresses, and implements `waitForIp`.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::interfaces::{IpFamily, find_matching_interface};
use super::machine::GUEST_AGENT_CHANNEL;
use super::{Domain, interfaces};
use crate::libvirt::{AddressSource, DhcpLease, DomainHandle, Host, NetworkHandle, ObjectHandle};
use crate::types::{DurationValue, Mac};
use crate::xml::Element;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// On a network with DHCP, the guest agent and the ARP table are queried only once per this many polls.
const SLOW_POLL_RATIO: u32 = 10;

fn is_usable_address(address: &IpAddr) -> bool {
    let is_link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !is_link_local && !address.is_loopback() && !address.is_unspecified()
}

/// The DHCP leases of `mac`, latest expiry first.
fn list_leases(network: Option<&NetworkHandle>, mac: Mac) -> Result<Vec<DhcpLease>> {
    let mut leases = network.map_or(Ok(Vec::new()), |network| network.list_leases(Some(mac)))?;
    leases.sort_by_key(|lease| std::cmp::Reverse(lease.expiry_time));
    Ok(leases)
}

fn list_reported_addresses(domain: &DomainHandle, source: AddressSource, mac: Mac) -> impl Iterator<Item = IpAddr> {
    domain.list_ip_addresses(source, mac).into_iter().flatten().filter(is_usable_address)
}

/// Sets the IP addresses in `observed`, a running domain. `networks` has the network of each interface.
pub fn read_ip_addresses(
    domain: &DomainHandle,
    networks: &[Option<NetworkHandle>],
    observed: &mut Domain,
    previous: &Domain,
) -> Result<()> {
    let mut candidates = Vec::new();
    for (index, (interface, network)) in observed.network_interfaces.iter_mut().flatten().zip(networks).enumerate() {
        let Some(mac) = interface.mac else { continue };
        let previous = find_matching_interface(previous.list_interfaces(), index, interface.mac);
        let family = previous.map_or(IpFamily::Ipv4, |previous| previous.ip_family);
        let mut addresses: Vec<_> = list_leases(network.as_ref(), mac)?.iter().map(|lease| lease.ip).collect();
        for source in [AddressSource::Agent, AddressSource::Arp] {
            if !addresses.iter().any(|address| family.matches_address(address)) {
                let reported: Vec<_> =
                    list_reported_addresses(domain, source, mac).filter(|ip| !addresses.contains(ip)).collect();
                addresses.extend(reported);
            }
        }
        // The ARP entry of an idle guest expires, although the guest keeps its address.
        if let Some(previous) = previous.filter(|_| addresses.is_empty()) {
            addresses.clone_from(&previous.ip_addresses);
        }
        let is_awaited = previous.is_some_and(|previous| previous.wait_for_ip);
        candidates.extend(addresses.iter().map(|address| ((!is_awaited, !family.matches_address(address)), *address)));
        interface.ip_addresses = addresses;
    }
    let preferred = candidates.into_iter().min_by_key(|(rank, _)| *rank);
    observed.ip_address = preferred.map(|(_, address)| address.to_string()).unwrap_or_default();
    Ok(())
}

/// Waits for an IP address on each interface that has `waitForIp`.
pub struct AddressWaiter<'a> {
    host: &'a Host<'a>,
    timeout: DurationValue,
    interfaces: Vec<AwaitedInterface>,
}

struct AwaitedInterface {
    index: usize,
    mac: Mac,
    family: IpFamily,
    network: Option<NetworkHandle>,
    has_dhcp: bool,
    stale_leases: Vec<DhcpLease>,
}

impl<'a> AddressWaiter<'a> {
    /// `definition` must list the interfaces of `desired` first, in the same order.
    pub fn from_interfaces(host: &'a Host, desired: &Domain, definition: &Element) -> Result<Self> {
        let mut awaited = Vec::new();
        if desired.list_interfaces().iter().any(|interface| interface.wait_for_ip) {
            let defined = definition
                .find_all("devices/interface")
                .into_iter()
                .zip(interfaces::lookup_networks(host, definition)?);
            for (index, (element, network)) in defined.enumerate() {
                let mac = interfaces::get_mac(element);
                let interface = find_matching_interface(desired.list_interfaces(), index, mac)
                    .filter(|interface| interface.wait_for_ip);
                if let Some((interface, mac)) = interface.zip(mac) {
                    let network_xml = network
                        .as_ref()
                        .map(ObjectHandle::get_persistent_xml)
                        .transpose()?
                        .flatten()
                        .unwrap_or_default();
                    let is_on_bridge =
                        network_xml.has_path("bridge") || element.get_attribute("type") == Some("bridge");
                    ensure!(
                        is_on_bridge
                            || definition
                                .find_all("devices/channel/target")
                                .iter()
                                .any(|target| target.get_attribute("name") == Some(GUEST_AGENT_CHANNEL)),
                        "networkInterfaces[{index}].waitForIp: only a guest agent can report this interface's address, \
                         and the machine has no channel for one. Add `{GUEST_AGENT_CHANNEL}` with `extraXml`, or remove `waitForIp`"
                    );
                    // On a network without DHCP ranges, the first reservation enables DHCP.
                    let has_dhcp = network_xml.has_path("ip/dhcp") || !interface.list_reserved_addresses().is_empty();
                    awaited.push(AwaitedInterface {
                        index,
                        mac,
                        family: interface.ip_family,
                        network,
                        has_dhcp,
                        stale_leases: Vec::new(),
                    });
                }
            }
        }
        Ok(Self { host, timeout: desired.ip_timeout, interfaces: awaited })
    }

    /// Must be called before the start: a lease from a previous boot does not prove that this boot is complete.
    pub fn record_stale_leases(&mut self) -> Result<()> {
        for interface in &mut self.interfaces {
            interface.stale_leases = list_leases(interface.network.as_ref(), interface.mac)?;
            // A lease without expiry is identical after renewal, so it cannot be marked as stale.
            interface.stale_leases.retain(|lease| lease.expiry_time != 0);
        }
        Ok(())
    }

    /// For a guest that has kept running: skips the interfaces that have an address in the `expected` outputs.
    pub fn skip_known_addresses(&mut self, expected: &Domain) {
        self.interfaces.retain(|interface| {
            let known = expected.list_interfaces().iter().filter(|known| known.mac == Some(interface.mac));
            !known.flat_map(|known| &known.ip_addresses).any(|address| interface.family.matches_address(address))
        });
    }

    pub fn wait_for_addresses(self, domain: &DomainHandle) -> Result<()> {
        let (context, start_time, mut poll_count) = (self.host.context, Instant::now(), 0);
        for interface in &self.interfaces {
            let label = format!("networkInterfaces[{}] ({})", interface.index, interface.mac);
            while !interface.has_address(domain, poll_count % SLOW_POLL_RATIO == 0 || !interface.has_dhcp)? {
                if poll_count % SLOW_POLL_RATIO == 0 {
                    ensure!(domain.is_running()?, "the guest stopped before {label} had an address; see its console");
                }
                ensure!(
                    start_time.elapsed() < self.timeout.0,
                    "{label} has no address after {}, and the machine is left running ({}). Look at `virsh console`, \
                     or raise `ipTimeout`. An address that is not from libvirt's DHCP needs qemu-guest-agent in the \
                     guest",
                    self.timeout,
                    interface.describe_address_sources(domain)
                );
                context.report_status(|| format!("waiting for an address on {label}"));
                context.sleep_cancellable(POLL_INTERVAL)?;
                poll_count += 1;
            }
        }
        Ok(())
    }
}

impl AwaitedInterface {
    /// The result of each address source, for the timeout error.
    fn describe_address_sources(&self, domain: &DomainHandle) -> String {
        let dhcp = if self.has_dhcp { "DHCP: no new lease" } else { "DHCP: not libvirt's" };
        let other_sources =
            [("guest agent", AddressSource::Agent), ("ARP table", AddressSource::Arp)].map(|(name, source)| {
                domain
                    .list_ip_addresses(source, self.mac)
                    .map_or_else(|error| format!("{name}: {error}"), |_| format!("{name}: none"))
            });
        format!("{dhcp}; {}", other_sources.join("; "))
    }

    fn has_address(&self, domain: &DomainHandle, query_all_sources: bool) -> Result<bool> {
        let is_expected_family = |address: IpAddr| self.family.matches_address(&address);
        let is_stale = |address: &IpAddr| self.stale_leases.iter().any(|lease| lease.ip == *address);
        let leased = list_leases(self.network.as_ref(), self.mac)?;
        Ok(leased.iter().any(|lease| is_expected_family(lease.ip) && !self.stale_leases.contains(lease))
            || (query_all_sources
                && list_reported_addresses(domain, AddressSource::Agent, self.mac).any(is_expected_family))
            || (query_all_sources
                && list_reported_addresses(domain, AddressSource::Arp, self.mac)
                    .filter(|ip| !is_stale(ip))
                    .any(is_expected_family)))
    }
}
