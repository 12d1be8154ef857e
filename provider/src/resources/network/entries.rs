//! The entries of a network's definition that libvirt can add and remove individually while the network is active.
//! Several programs can therefore manage entries in one network.

use std::net::IpAddr;

use anyhow::{Context, Error, Result, bail, ensure};

use super::subnets;
use crate::libvirt::{
    LibvirtErrorKind, NetworkHandle, NetworkSection, OBJECT_NOT_FOUND, ObjectHandle, UpdateScope, has_error_kind,
    retry_immediately,
};
use crate::types::Subnet;
use crate::xml::Element;

#[derive(Clone)]
pub struct Entry {
    pub section: NetworkSection,
    pub element: Element,
    subnet: Option<Subnet>,
}

pub fn list_entries(definition: &Element) -> Vec<Entry> {
    let in_subnets = definition.find_all("ip").into_iter().flat_map(|ip| {
        [(NetworkSection::DhcpRange, "dhcp/range"), (NetworkSection::DhcpHost, "dhcp/host")]
            .map(|(section, xpath)| (section, ip.find_all(xpath), Subnet::from_element(ip)))
    });
    let others = [
        (NetworkSection::DnsHost, "dns/host"),
        (NetworkSection::DnsSrv, "dns/srv"),
        (NetworkSection::DnsTxt, "dns/txt"),
        (NetworkSection::PortGroup, "portgroup"),
    ];
    let groups = in_subnets.chain(others.map(|(section, xpath)| (section, definition.find_all(xpath), None)));
    let entries = groups.flat_map(|(section, elements, subnet)| {
        elements.into_iter().map(move |element| Entry { section, element: element.clone(), subnet })
    });
    entries.collect()
}

pub fn list_section_entries(definition: &Element, section: NetworkSection) -> Vec<Entry> {
    list_entries(definition).into_iter().filter(|entry| entry.section == section).collect()
}

impl Entry {
    pub fn from_record(section: NetworkSection, element: Element) -> Self {
        Self { section, element, subnet: None }
    }

    /// A DHCP `host` element, assigned to the subnet of `network` that contains its address.
    pub fn from_reservation(network: &Element, element: Element) -> Result<Self> {
        let (name, subnets) = (network.get_value("name").unwrap_or_default(), subnets::list_subnets(network));
        let ip: IpAddr = element.get_attribute("ip").unwrap_or_default().parse()?;
        let subnet =
            subnets.iter().copied().find(|subnet| subnet.contains_address(ip)).with_context(|| {
                match subnets.iter().map(Subnet::to_string).collect::<Vec<_>>().join(", ") {
                    none if none.is_empty() => {
                        format!("the network `{name}` has no addresses, so libvirt can reserve none")
                    }
                    subnets => format!("{ip} lies outside the network `{name}`; choose an address in {subnets}"),
                }
            })?;
        ensure!(ip != subnet.0.addr(), "{ip} is the hypervisor's own address in the network `{name}`; choose another");
        Ok(Self { section: NetworkSection::DhcpHost, element, subnet: Some(subnet) })
    }

    pub fn is_equivalent(&self, other: &Self) -> bool {
        self.section == other.section && self.element.is_equivalent(&other.element)
    }

    /// The attributes shared with `other`, for error messages. The other attributes of `other` may be secret.
    fn get_common_attributes(&self, other: &Self) -> Element {
        let mut common = Element::new(&self.element.name);
        for name in ["mac", "name", "ip", "start", "service", "protocol", "domain", "target"] {
            let value =
                self.element.get_attribute(name).filter(|value| Some(*value) == other.element.get_attribute(name));
            value.into_iter().for_each(|value| common.set_attribute(name, value));
        }
        common
    }

    /// Whether libvirt would reject one of the two as a duplicate.
    pub fn has_conflict_with(&self, other: &Self) -> bool {
        let (element, other_element) = (&self.element, &other.element);
        let has_same_attribute = |name: &str| {
            element
                .get_attribute(name)
                .zip(other_element.get_attribute(name))
                .is_some_and(|(left, right)| left.eq_ignore_ascii_case(right))
        };
        self.section == other.section
            && match self.section {
                NetworkSection::DhcpHost => {
                    self.subnet == other.subnet && ["ip", "mac", "name"].into_iter().any(has_same_attribute)
                }
                NetworkSection::DhcpRange => has_same_attribute("start") && has_same_attribute("end"),
                NetworkSection::DnsHost => has_same_attribute("ip"),
                NetworkSection::DnsSrv => ["service", "protocol", "domain", "target"]
                    .into_iter()
                    .all(|name| !element.has_path(&format!("@{name}")) || has_same_attribute(name)),
                NetworkSection::DnsTxt | NetworkSection::PortGroup => has_same_attribute("name"),
            }
    }
}

/// Returns the items of `entries` that are not in `excluded`.
pub fn subtract_entries(entries: &[Entry], excluded: &[Entry]) -> Vec<Entry> {
    entries.iter().filter(|entry| !excluded.iter().any(|other| other.is_equivalent(entry))).cloned().collect()
}

struct EntryEdit<'a> {
    add: bool,
    entry: &'a Entry,
    /// The index of its subnet.
    parent: Option<usize>,
    scope: UpdateScope,
}

/// Updates the persistent and live definitions together. Skips entries that are already in the desired state, and rolls
/// back on failure.
pub fn update_entries(network: &NetworkHandle, removed: &[Entry], added: &[Entry]) -> Result<()> {
    if removed.is_empty() && added.is_empty() {
        return Ok(());
    }
    // The network's owner may restart it concurrently.
    const MAX_ATTEMPTS: usize = 4;
    // A stopped network has this kind. So has a duplicate entry, which the next attempt reports as such.
    let is_retryable =
        |error: &Error| error.is::<NetworkStartedError>() || has_error_kind(error, LibvirtErrorKind::OperationInvalid);
    retry_immediately(MAX_ATTEMPTS, is_retryable, || {
        let is_running = network.is_running()?;
        try_update_entries(is_running, network, removed, added)?;
        ensure!(is_running || !network.is_running()?, NetworkStartedError);
        Ok(())
    })
}

#[derive(Debug, thiserror::Error)]
#[error("the network keeps stopping and starting; try again once its owner has finished")]
struct NetworkStartedError;

/// libvirt cannot lock a network between a read and a redefinition, so the redefinition overwrites concurrent changes.
/// The live definition still has them. `previous_live` is the live definition before the read.
pub fn restore_concurrent_changes(network: &NetworkHandle, previous_live: &Element) -> Result<()> {
    let (old, new) = (list_entries(previous_live), list_entries(&network.get_live_xml()?.context(OBJECT_NOT_FOUND)?));
    update_entries(network, &subtract_entries(&old, &new), &subtract_entries(&new, &old))
}

fn try_update_entries(is_running: bool, network: &NetworkHandle, removed: &[Entry], added: &[Entry]) -> Result<()> {
    let persistent = network.get_persistent_xml()?.context(OBJECT_NOT_FOUND)?;
    let live = if is_running { network.get_live_xml()? } else { None };
    let others = subtract_entries(&list_entries(&persistent), removed);
    for entry in subtract_entries(added, &others) {
        if let Some(other) = others.iter().find(|other| entry.has_conflict_with(other)) {
            let other = entry.get_common_attributes(other);
            bail!("the network already has {other}, which has another owner; remove it, or use other values");
        }
    }

    let definitions = [Some(&persistent), live.as_ref()]
        .map(|definition| definition.map(|definition| (list_entries(definition), subnets::list_subnets(definition))));
    let mut edits = Vec::new();
    for (add, entry) in removed.iter().map(|entry| (false, entry)).chain(added.iter().map(|entry| (true, entry))) {
        // An entry in a subnet that is pending a restart is changed only in the definition that has the subnet.
        let [persistent, live] = definitions.each_ref().map(|definition| {
            let (entries, subnets) = definition.as_ref()?;
            let present = entries.iter().find(|other| other.is_equivalent(entry));
            match if add { Some(entry).filter(|_| present.is_none()) } else { present }?.subnet {
                Some(subnet) => subnets.iter().position(|candidate| *candidate == subnet).map(Some),
                None => Some(None),
            }
        });
        let scopes = if persistent == live {
            vec![(persistent, UpdateScope::LiveAndPersistent)]
        } else {
            vec![(live, UpdateScope::Live), (persistent, UpdateScope::Persistent)]
        };
        edits.extend(
            scopes.into_iter().filter_map(|(parent, scope)| Some(EntryEdit { add, entry, parent: parent?, scope })),
        );
    }
    // libvirt's modify command saves one call, but overwrites any entry that concurrently took the new values.
    let apply_edit = |edit: &EntryEdit, add| {
        network.update_entry(add, edit.entry.section, &edit.entry.element, edit.parent, edit.scope)
    };
    for (index, edit) in edits.iter().enumerate() {
        if let Err(error) = apply_edit(edit, edit.add) {
            let rollback = edits[..index].iter().rev().try_for_each(|edit| apply_edit(edit, !edit.add));
            return Err(rollback
                .err()
                .map_or(error, |rollback_error| rollback_error.context("a failed change could not be rolled back")));
        }
    }
    Ok(())
}
