use std::net::IpAddr;

use anyhow::Result;
use property_schema::{ChangeImpact, PartialInputs, PropertyObject, PropertyType, Scalar, ValidationErrors};

use super::entries::Entry;
use super::member::NetworkEntryResource;
use super::{NetworkDhcpHost, entries, member};
use crate::framework::resource::{Resource, ResourceUpdate};
use crate::libvirt::{Host, NetworkSection};
use crate::types::{HostUri, Hostname, Mac, Name, ObjectId};
use crate::xml;
use crate::xml::Element;

/// A static DHCP reservation in a network that this program need not own, such as `default`. It coexists with the
/// entries of the network's owner and of other programs. A guest gets the address at its next DHCP request.
#[derive(PropertyType)]
pub struct DhcpReservation {
    #[property(free, unset = "the provider's `uri`")]
    host: Option<HostUri>,
    /// The name of the network.
    #[property(replace, keep, observed, one_of = "network")]
    network_name: Option<Name>,
    /// The id of the network.
    #[property(replace, keep, observed, one_of = "network", same_as = "networkName")]
    network_id: Option<ObjectId>,
    /// The IP address. Without `mac` it identifies the reservation, so changing it replaces the reservation.
    #[property(live, keep, xml = "@ip", unset = "none, and a reservation needs one")]
    ip: Option<IpAddr>,
    /// The guest's MAC address. DHCPv6 does not use it, and requires `hostname`.
    #[property(replace, xml = "@mac")]
    mac: Option<Mac>,
    /// The hostname assigned to the guest. Without `mac`, it identifies the guest.
    #[property(live, xml = "@name")]
    hostname: Option<Hostname>,
}

impl NetworkEntryResource for DhcpReservation {
    fn get_network_reference(&self) -> (Option<&ObjectId>, Option<&Name>) {
        (self.network_id.as_ref(), self.network_name.as_ref())
    }

    fn get_element_name(&self) -> &'static str {
        "host"
    }

    fn get_entry_key(&self) -> String {
        self.mac.map(|mac| mac.to_string()).or(self.ip.map(|ip| ip.to_string())).unwrap_or_default()
    }

    fn build_entry(network: &Element, element: Element) -> Result<Entry> {
        Entry::from_reservation(network, element)
    }

    fn find_entry(&self, network: &Element, key: &str) -> Result<Option<Entry>> {
        let is_import = self.ip.is_none();
        let is_match = |host: NetworkDhcpHost| match Mac::parse(key) {
            Ok(mac) => host.mac == Some(mac),
            Err(_) => IpAddr::parse(key) == Ok(host.ip) && (is_import || host.mac.is_none()),
        };
        Ok(entries::list_section_entries(network, NetworkSection::DhcpHost)
            .into_iter()
            .find(|entry| xml::read_object(&entry.element).is_some_and(is_match)))
    }
}

impl Resource for DhcpReservation {
    const KIND: &'static str = "DHCP reservation";
    const IMPORT_ID_FORMATS: &'static str =
        "`network/mac` or `network/ip`, where the network is given by its UUID or its name";

    member::lifecycle_methods!();

    fn validate_inputs(reservation: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        let is_known = !reservation.is_unresolved(Self::KEYS.mac) && !reservation.is_unresolved(Self::KEYS.hostname);
        let host = NetworkDhcpHost::from_map(&reservation.to_map()).filter(|_| is_known);
        if let Some((input, reason)) = host.and_then(|host| host.find_error()) {
            errors.add_error(input, reason);
        }
    }

    fn validate_create_inputs(reservation: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        member::validate_create_inputs(reservation, errors);
        if reservation.ip.is_none() && !reservation.is_unresolved(Self::KEYS.ip) {
            errors.add_error(Self::KEYS.ip, "is required; give the address to reserve");
        }
    }

    fn classify_changes(update: &mut ResourceUpdate<Self>) {
        if update.current.mac.is_none() {
            update.diff.set_impact(Self::KEYS.ip, ChangeImpact::Replace, "it identifies the reservation");
        }
    }
}
