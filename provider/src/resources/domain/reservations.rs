//! The DHCP reservations that an interface's `addresses` and `hostname` create in its network.
//!
//! An interface owns only the reservations that it declares, since the network's owner may have created others for the
//! same MAC address.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};

use super::interfaces::{DomainNetworkInterface, find_matching_interface};
use super::{Domain, interfaces};
use crate::framework::lifecycle::DefinedObject;
use crate::libvirt::{Host, NetworkHandle, NetworkSection, ObjectHandle};
use crate::resources::network::entries::Entry;
use crate::resources::network::{NetworkDhcpHost, entries};
use crate::storage::usage;
use crate::storage::usage::DomainFilter;
use crate::types::{Hostname, Mac};
use crate::xml;
use crate::xml::Element;

impl DomainNetworkInterface {
    pub fn list_reserved_addresses(&self) -> &[IpAddr] {
        self.addresses.as_deref().unwrap_or_default()
    }

    pub fn build_reservation(&self, ip: IpAddr, mac: Mac) -> NetworkDhcpHost {
        NetworkDhcpHost { mac: Some(mac).filter(|_| ip.is_ipv4()), ip, hostname: self.hostname.clone() }
    }

    /// Whether its network reserves an address for its MAC address, whoever owns that entry.
    pub fn has_mac_reservation(&self, host: &Host) -> Result<bool> {
        let Some(name) = &self.network_name else { return Ok(false) };
        let network = NetworkHandle::find_by_name(host, name)?
            .as_ref()
            .map(ObjectHandle::get_persistent_xml)
            .transpose()?
            .flatten();
        let entries = entries::list_section_entries(&network.unwrap_or_default(), NetworkSection::DhcpHost);
        Ok(entries
            .iter()
            .filter_map(|entry| xml::read_object::<NetworkDhcpHost>(&entry.element))
            .any(|reservation| reservation.mac == self.mac))
    }

    /// The current entries in `network` for the reservations in this interface's state.
    fn list_owned_reservations(&self, mac: Option<Mac>, network: &Element) -> Vec<(NetworkDhcpHost, Entry)> {
        let host_entries = entries::list_section_entries(network, NetworkSection::DhcpHost);
        let find_entry = |ip: &IpAddr| {
            let mut hosts = host_entries
                .iter()
                .filter_map(|entry| Some((xml::read_object::<NetworkDhcpHost>(&entry.element)?, entry.clone())));
            hosts.find(|(host, _)| match ip {
                IpAddr::V4(_) => mac.is_some() && host.mac == mac,
                IpAddr::V6(_) => host.ip.is_ipv6() && host.hostname == self.hostname,
            })
        };
        self.list_reserved_addresses().iter().filter_map(find_entry).collect()
    }
}

pub fn read_reservations(networks: &[Option<NetworkHandle>], actual: &mut Domain, previous: &Domain) -> Result<()> {
    for (index, (interface, network)) in actual.network_interfaces.iter_mut().flatten().zip(networks).enumerate() {
        let Some(previous) = find_matching_interface(previous.list_interfaces(), index, interface.mac)
            .filter(|previous| previous.addresses.is_some())
        else {
            continue;
        };
        let network = network.as_ref().map(ObjectHandle::get_persistent_xml).transpose()?.flatten().unwrap_or_default();
        let owned = previous.list_owned_reservations(interface.mac, &network);
        interface.addresses = Some(owned.iter().map(|(host, _)| host.ip).collect());
        let mut names = owned.iter().map(|(host, _)| &host.hostname);
        interface.hostname = names.clone().find(|name| **name != previous.hostname).or(names.next()).cloned().flatten();
    }
    Ok(())
}

/// The reservation changes, grouped by network.
pub struct Reservations(Vec<NetworkReservations>);

struct NetworkReservations {
    name: String,
    network: DefinedObject<NetworkHandle>,
    old: Vec<Entry>,
    new: Vec<Entry>,
}

impl Reservations {
    /// Collects the reservations of `current`, as the old entries.
    pub fn from_state(host: &Host, current: &Domain) -> Result<Self> {
        let mut reservations = Self::new();
        for interface in
            current.list_interfaces().iter().filter(|interface| !interface.list_reserved_addresses().is_empty())
        {
            let Some(name) = &interface.network_name else { continue };
            if let Some(change) = reservations.get_or_load_network(host, name)? {
                change.old.extend(
                    interface
                        .list_owned_reservations(interface.mac, &change.network.persistent_xml)
                        .into_iter()
                        .map(|(_, entry)| entry),
                );
            }
        }
        Ok(reservations)
    }

    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// Adds the reservations of `desired`, whose XML is `definition`, as the new entries. `find_unmanaged_hostname`
    /// returns the hostname to preserve for an interface that sets none.
    pub fn with_desired(
        mut self,
        host: &Host,
        desired: &Domain,
        definition: &Element,
        find_unmanaged_hostname: impl Fn(usize, Mac) -> Option<Hostname>,
    ) -> Result<Self> {
        for (index, element) in definition.find_all("devices/interface").into_iter().enumerate() {
            let mac = interfaces::get_mac(element);
            let Some((interface, mac)) = find_matching_interface(desired.list_interfaces(), index, mac).zip(mac) else {
                continue;
            };
            for ip in interface.list_reserved_addresses() {
                let name = element.get_value("source/@network").unwrap_or_default();
                let change = self
                    .get_or_load_network(host, name)?
                    .with_context(|| format!("{} has no network `{name}`", host.uri))?;
                let mut reservation = interface.build_reservation(*ip, mac);
                reservation.hostname = reservation.hostname.or_else(|| find_unmanaged_hostname(index, mac));
                let element = xml::render_object(&reservation, Element::new("host"));
                let entry = Entry::from_reservation(&change.network.persistent_xml, element);
                change.new.push(entry.with_context(|| format!("networkInterfaces[{index}].addresses"))?);
            }
        }
        Ok(self)
    }

    fn get_or_load_network(&mut self, host: &Host, name: &str) -> Result<Option<&mut NetworkReservations>> {
        if self.0.iter().all(|change| change.name != name)
            && let Some(handle) = NetworkHandle::find_by_name(host, name)?
        {
            let network = DefinedObject::from_handle(handle)?;
            self.0.push(NetworkReservations { name: name.to_owned(), network, old: Vec::new(), new: Vec::new() });
        }
        Ok(self.0.iter_mut().find(|change| change.name == name))
    }

    pub fn remove_old_entries(&self) -> Result<()> {
        self.apply_changes(|change| [change.list_removed_entries(), Vec::new()])
    }

    pub fn restore_old_entries(&self) {
        revert_changes(&self.0, |change| [change.list_removed_entries(), Vec::new()]);
    }

    pub fn add_new_entries(&self) -> Result<()> {
        self.apply_changes(|change| [Vec::new(), change.list_added_entries()])
    }

    pub fn remove_new_entries(&self) {
        revert_changes(&self.0, |change| [Vec::new(), change.list_added_entries()]);
    }

    /// Changes all networks or none. `list_entries` gives the entries to remove and those to add.
    fn apply_changes(&self, list_entries: impl Fn(&NetworkReservations) -> [Vec<Entry>; 2]) -> Result<()> {
        for (index, change) in self.0.iter().enumerate() {
            let [removed, added] = list_entries(change);
            entries::update_entries(&change.network.handle, &removed, &added)
                .inspect_err(|_| revert_changes(&self.0[..index], &list_entries))?;
        }
        Ok(())
    }
}

/// Reverts `list_entries` in each network, even if another network fails.
fn revert_changes(changes: &[NetworkReservations], list_entries: impl Fn(&NetworkReservations) -> [Vec<Entry>; 2]) {
    for change in changes {
        let [removed, added] = list_entries(change);
        // The error that caused the rollback is the one reported. A refresh detects entries that are not reverted.
        let _ = entries::update_entries(&change.network.handle, &added, &removed);
    }
}

impl NetworkReservations {
    fn list_removed_entries(&self) -> Vec<Entry> {
        entries::subtract_entries(&self.old, &self.new)
    }

    fn list_added_entries(&self) -> Vec<Entry> {
        entries::subtract_entries(&self.new, &entries::list_entries(&self.network.persistent_xml))
    }
}

/// dnsmasq does not assign a reserved address while another MAC address has a lease on it, and libvirt cannot revoke a
/// lease. So a new interface reuses the MAC address of the deleted interface that has the lease.
pub fn find_reusable_mac(
    host: &Host,
    network: &NetworkHandle,
    interface: &DomainNetworkInterface,
) -> Result<Option<Mac>> {
    if interface.list_reserved_addresses().is_empty() || !network.is_running()? {
        return Ok(None);
    }
    let leases = network.list_leases(None)?;
    let lease =
        leases.iter().find(|lease| lease.ip.is_ipv4() && interface.list_reserved_addresses().contains(&lease.ip));
    let Some((ip, mac)) = lease.and_then(|lease| Some((lease.ip, lease.mac?))) else { return Ok(None) };
    let has_leased_mac = |guest: &Element| {
        guest.find_all("devices/interface").into_iter().any(|element| interfaces::get_mac(element) == Some(mac))
    };
    match usage::format_guest_names(&usage::find_guests(host, DomainFilter::Defined, has_leased_mac)?) {
        Some(guests) => {
            bail!("{ip} is leased to {guests}; choose another of the interface's `addresses`, or delete that guest")
        }
        None => Ok(Some(mac)),
    }
}
