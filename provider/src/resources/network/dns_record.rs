use std::net::IpAddr;

use anyhow::{Result, ensure};
use property_schema::{ChangeImpact, Int, PartialInputs, PropertyObject, PropertyType, ValidationErrors};

use super::dns::{HOSTNAME_REQUIRED, NetworkDnsProtocol, ServiceName, TARGET_REQUIRED};
use super::entries::Entry;
use super::member::NetworkEntryResource;
use super::{entries, member};
use crate::framework::resource::{Resource, ResourceUpdate};
use crate::libvirt::{Host, NetworkSection};
use crate::types::{HostUri, Hostname, Name, ObjectId, TxtValue};
use crate::xml;
use crate::xml::Element;

/// A DNS record in a network that this program need not own, such as `default`. It coexists with the records of the
/// network's owner and of other programs.
///
/// The inputs determine the record type: `ip` and `hostnames` for a `host` record, `service` and `protocol` for an
/// `srv` record, and `name` and `value` for a `txt` record.
#[derive(PropertyType)]
pub struct DnsRecord {
    #[property(free, unset = "the provider's `uri`")]
    host: Option<HostUri>,
    /// The name of the network.
    #[property(replace, keep, observed, one_of = "network")]
    network_name: Option<Name>,
    /// The id of the network.
    #[property(replace, keep, observed, one_of = "network", same_as = "networkName")]
    network_id: Option<ObjectId>,

    /// The IP address of a `host` record. A network has one record per address.
    #[property(live, xml = "@ip")]
    ip: Option<IpAddr>,
    /// The hostnames of `ip`. The first is part of the record's id, so changing it replaces the record.
    #[property(live, xml = "hostname")]
    hostnames: Option<Vec<Hostname>>,

    /// The service of an `srv` record, such as `ldap`, without an underscore.
    #[property(replace, xml = "@service")]
    service: Option<ServiceName>,
    #[property(replace, xml = "@protocol")]
    protocol: Option<NetworkDnsProtocol>,
    /// The domain that has `service`.
    #[property(replace, xml = "@domain", unset = "the network's `domain`")]
    domain: Option<Hostname>,
    /// The hostname of the server that provides `service`.
    #[property(replace, xml = "@target", unset = "none, which marks the service as unavailable")]
    target: Option<Hostname>,
    /// The port on `target`.
    #[property(live, xml = "@port", unset = "1")]
    port: Option<Int<1, 65535>>,
    /// Targets with lower numbers are tried first.
    #[property(live, xml = "@priority", implied = "0")]
    priority: Option<Int<0, 65535>>,
    /// The relative weight of `target` among targets of equal priority.
    #[property(live, xml = "@weight", implied = "0")]
    weight: Option<Int<0, 65535>>,

    /// The name of a `txt` record. A network has one record per name.
    #[property(replace, xml = "@name")]
    name: Option<Hostname>,
    /// The text of a `txt` record, of at most 700 bytes. Commas and quotes are literal.
    #[property(live, xml = "@value")]
    value: Option<TxtValue>,
}

/// Each record type with its section and its inputs. The first two inputs are required.
const RECORD_TYPES: [(&str, NetworkSection, &[&str]); 3] = [
    ("host", NetworkSection::DnsHost, &[DnsRecord::KEYS.ip, DnsRecord::KEYS.hostnames]),
    (
        "srv",
        NetworkSection::DnsSrv,
        &[
            DnsRecord::KEYS.service,
            DnsRecord::KEYS.protocol,
            DnsRecord::KEYS.domain,
            DnsRecord::KEYS.target,
            DnsRecord::KEYS.port,
            DnsRecord::KEYS.priority,
            DnsRecord::KEYS.weight,
        ],
    ),
    ("txt", NetworkSection::DnsTxt, &[DnsRecord::KEYS.name, DnsRecord::KEYS.value]),
];

impl DnsRecord {
    fn get_hostnames(&self) -> &[Hostname] {
        self.hostnames.as_deref().unwrap_or_default()
    }

    /// The names that can follow the record type in an id. The first is canonical, and the last is unique.
    fn list_id_names(&self) -> Vec<String> {
        let Some((service, protocol)) = self.service.as_ref().zip(self.protocol) else {
            let names = self.get_hostnames().iter().chain(&self.name).map(Hostname::to_string);
            return names.chain(self.ip.map(|ip| ip.to_string())).collect();
        };
        let name = format!(
            "_{service}._{protocol}{}",
            self.domain.as_ref().map(|domain| format!(".{domain}")).unwrap_or_default()
        );
        let unique = format!("{name}/{}", self.target.as_deref().unwrap_or_default());
        vec![name, unique]
    }
}

impl NetworkEntryResource for DnsRecord {
    fn get_network_reference(&self) -> (Option<&ObjectId>, Option<&Name>) {
        (self.network_id.as_ref(), self.network_name.as_ref())
    }

    fn get_element_name(&self) -> &'static str {
        match (self.ip, &self.service) {
            (Some(_), _) => "host",
            (_, Some(_)) => "srv",
            _ => "txt",
        }
    }

    fn get_entry_key(&self) -> String {
        format!("{}/{}", self.get_element_name(), self.list_id_names().first().map_or("", String::as_str))
    }

    fn build_entry(network: &Element, element: Element) -> Result<Entry> {
        ensure!(
            network.has_path("ip") && network.get_value("dns/@enable") != Some("no"),
            "libvirt serves no DNS in the network `{}`; it needs `addresses`, and `dns` enabled",
            network.get_value("name").unwrap_or_default()
        );
        let section = RECORD_TYPES
            .iter()
            .find(|(kind, ..)| *kind == element.name)
            .map_or(NetworkSection::DnsTxt, |(_, section, _)| *section);
        Ok(Entry::from_record(section, element))
    }

    fn find_entry(&self, network: &Element, key: &str) -> Result<Option<Entry>> {
        let (kind, name) = key.split_once('/').unwrap_or_default();
        let Some((_, section, _)) = RECORD_TYPES.iter().find(|(candidate, ..)| candidate.eq_ignore_ascii_case(kind))
        else {
            return Ok(None);
        };
        let is_match = |other: &Self| match self.list_id_names().last() {
            // Hostnames are not unique. A record with this address and none of these hostnames has another owner.
            Some(unique) => {
                other.list_id_names().last() == Some(unique)
                    && (self.ip.is_none()
                        || self.get_hostnames().iter().any(|name| other.get_hostnames().contains(name)))
            }
            None => other.list_id_names().iter().any(|candidate| candidate == name),
        };
        let records = entries::list_section_entries(network, *section)
            .into_iter()
            .filter_map(|entry| Some((xml::read_object(&entry.element)?, entry)));
        let mut matches: Vec<(Self, _)> = records.filter(|(record, _)| is_match(record)).collect();
        let choices: Vec<_> = matches
            .iter()
            .filter_map(|(record, _)| Some(format!("`{kind}/{}`", record.list_id_names().pop()?)))
            .collect();
        ensure!(matches.len() < 2, "several records have that name; end the id in one of {}", choices.join(", "));
        Ok(matches.pop().map(|(_, entry)| entry))
    }
}

impl Resource for DnsRecord {
    const KIND: &'static str = "DNS record";
    const IMPORT_ID_FORMATS: &'static str = "`network/host/name`, `network/host/ip`, `network/txt/name`, or \
        `network/srv/_service._protocol[.domain][/target]`, where the network is given by its UUID or its name";

    member::lifecycle_methods!();

    fn validate_inputs(record: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        let declared = record.to_map();
        let is_set = |input: &&str| declared.contains_key(*input) || record.is_unresolved(*input);
        let mut types = RECORD_TYPES.iter().filter(|(.., inputs)| inputs.iter().any(is_set));
        let Some((kind, _, inputs)) = types.next() else {
            return errors.add_error(
                Self::KEYS.ip,
                "is required with `hostnames`, unless `service` and `protocol` or `name` and `value` are set",
            );
        };
        for input in inputs[..2].iter().filter(|input| !is_set(input)) {
            errors.add_error(*input, format!("is required in a `{kind}` record; set it"));
        }
        for input in types.flat_map(|(.., inputs)| *inputs).filter(|input| is_set(input)) {
            errors.add_error(*input, format!("does not belong in a `{kind}` record; make it a DnsRecord of its own"));
        }
        if record.hostnames.as_ref().is_some_and(Vec::is_empty) {
            errors.add_error(Self::KEYS.hostnames, HOSTNAME_REQUIRED);
        }
        if *kind == "srv"
            && !is_set(&Self::KEYS.target)
            && [Self::KEYS.port, Self::KEYS.priority, Self::KEYS.weight].iter().any(is_set)
        {
            errors.add_error(Self::KEYS.target, TARGET_REQUIRED);
        }
    }

    fn validate_create_inputs(record: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        member::validate_create_inputs(record, errors);
    }

    fn classify_changes(update: &mut ResourceUpdate<Self>) {
        // The first hostname can be known while later ones are unknown.
        let first =
            update.diff.to.get(Self::KEYS.hostnames).and_then(|names| Hostname::from_value(names.as_items().first()?));
        if first.as_ref() != update.current.get_hostnames().first() {
            update.diff.set_impact(Self::KEYS.hostnames, ChangeImpact::Replace, "the first is in the record's id");
        }
    }
}
