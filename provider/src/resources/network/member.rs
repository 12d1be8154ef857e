//! Shared logic of the resources that manage a single entry of a network.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use property_schema::{PartialInputs, PropertyType, ValidationErrors};

use super::entries::Entry;
use super::{DhcpReservation, entries};
use crate::framework::driver::Operation;
use crate::framework::executor::PlannedUpdate;
use crate::framework::lifecycle;
use crate::framework::lifecycle::DefinedObject;
use crate::framework::resource::{Resource, ResourceUpdate};
use crate::libvirt::{Host, LookupResult, NetworkHandle, OBJECT_NOT_FOUND, ObjectHandle};
use crate::types::{Name, ObjectId};
use crate::xml;
use crate::xml::Element;

// Every entry resource has the same two keys.
const NETWORK_ID: &str = DhcpReservation::KEYS.network_id;
const NETWORK_NAME: &str = DhcpReservation::KEYS.network_name;
const RESTORE_TIMEOUT: Duration = Duration::from_secs(3);

/// A resource with the inputs `networkId` and `networkName`, whose other inputs are those of one element.
pub trait NetworkEntryResource: Resource {
    fn get_network_reference(&self) -> (Option<&ObjectId>, Option<&Name>);
    /// The name of its element.
    fn get_element_name(&self) -> &'static str;
    /// The part of the id that follows the network.
    fn get_entry_key(&self) -> String;
    fn build_entry(network: &Element, element: Element) -> Result<Entry>;
    /// Finds the resource's entry. `self` has the stored values, or none during an import.
    fn find_entry(&self, network: &Element, key: &str) -> Result<Option<Entry>>;
}

pub fn validate_create_inputs<M: NetworkEntryResource>(member: &PartialInputs<M>, errors: &mut ValidationErrors) {
    if member.get_network_reference() == (None, None)
        && !member.is_unresolved(NETWORK_ID)
        && !member.is_unresolved(NETWORK_NAME)
    {
        errors.add_error(NETWORK_ID, "is required, unless `networkName` names the network");
    }
}

pub fn create_entry<M: NetworkEntryResource>(member: &M, operation: &Operation) -> Result<()> {
    let (host, (id, name)) = (operation.host, member.get_network_reference());
    let reference = id.cloned().or(name.map(|name| ObjectId { host: None, uuid_or_name: name.clone() }));
    let handle =
        NetworkHandle::resolve_reference(host, &reference.context("neither `networkId` nor `networkName` is set")?)?;
    let network = DefinedObject::from_handle(handle)?;
    let entry =
        M::build_entry(&network.persistent_xml, xml::render_object(member, Element::new(member.get_element_name())))?;
    let id = format!("{}/{}", network.handle.get_uuid()?, member.get_entry_key());
    if member.find_entry(&network.persistent_xml, &member.get_entry_key())?.is_some() {
        bail!(
            "the network already has a {} for `{}`, which was not modified. Remove that, or adopt it with `{}`",
            M::KIND,
            member.get_entry_key(),
            lifecycle::format_import_command(host, &id)
        );
    }
    host.context.check_cancellation()?;
    operation.record_partial_state(id);
    entries::update_entries(&network.handle, &[], &[entry]).inspect_err(|_| {
        // If libvirt returned an error, a matching entry has another owner. After a lost connection it may be this one.
        if !host.was_connection_lost() {
            operation.clear_partial_state();
        }
    })
}

fn lookup_entry<M: NetworkEntryResource>(
    host: &Host,
    id: &str,
    previous: &M,
) -> Result<Option<(DefinedObject<NetworkHandle>, Entry)>> {
    let Some((network, key)) = id.split_once('/') else { return Ok(None) };
    let Some(mut network) = DefinedObject::<NetworkHandle>::find_by_id(host, network)? else { return Ok(None) };
    // An entry that is only in the live definition may be about to be restored; see
    // `entries::restore_concurrent_changes`.
    let deadline = Instant::now() + RESTORE_TIMEOUT;
    while previous.find_entry(&network.persistent_xml, key)?.is_none()
        && previous.find_entry(&network.handle.get_live_xml()?.unwrap_or_default(), key)?.is_some()
        && Instant::now() < deadline
    {
        host.context.sleep_cancellable(RESTORE_TIMEOUT / 30)?;
        network.persistent_xml = network.handle.get_persistent_xml()?.unwrap_or_default();
    }
    Ok(previous.find_entry(&network.persistent_xml, key)?.map(|entry| (network, entry)))
}

pub fn read_entry<M: NetworkEntryResource>(host: &Host, id: &str, previous: &M) -> Result<LookupResult<(String, M)>> {
    LookupResult::from(lookup_entry(host, id, previous)?).try_map(|(network, entry)| {
        let (uuid, mut values) = (network.handle.get_uuid()?, xml::read_map(M::SCHEMA, &entry.element));
        values.insert(NETWORK_ID.to_owned(), uuid.to_value());
        values.insert(NETWORK_NAME.to_owned(), network.handle.get_name()?.to_value());
        let actual = M::from_map(&values).context("its entry is incomplete")?;
        Ok((format!("{uuid}/{}", actual.get_entry_key()), actual))
    })
}

pub fn plan_update<M: NetworkEntryResource>(
    operation: &Operation,
    update: &ResourceUpdate<M>,
) -> Result<PlannedUpdate<'static>> {
    let (network, key) = update.id.split_once('/').context(OBJECT_NOT_FOUND)?;
    let network = DefinedObject::<NetworkHandle>::get_by_id(operation.host, network)?;
    // The entry may have been removed with its subnet earlier in this run.
    let old = update.current.find_entry(&network.persistent_xml, key)?;
    let render_stored_element = || xml::render_object(&update.current, Element::new(update.current.get_element_name()));
    let mut element = old.as_ref().map_or_else(render_stored_element, |old| old.element.clone());
    xml::patch_element(M::SCHEMA, &update.diff.from, &update.diff.to, &mut element);
    Ok(match M::build_entry(&network.persistent_xml, element)? {
        new if old.as_ref().is_some_and(|old| new.is_equivalent(old)) => PlannedUpdate::with_no_steps(),
        new => PlannedUpdate::from_step("replace_entry", move || {
            entries::update_entries(&network.handle, old.as_slice(), &[new])
        }),
    })
}

pub fn delete_entry<M: NetworkEntryResource>(member: &M, host: &Host, id: &str) -> Result<()> {
    lookup_entry(host, id, member)?
        .map_or(Ok(()), |(network, entry)| entries::update_entries(&network.handle, &[entry], &[]))
}

pub fn has_network(host: &Host, id: &str) -> Result<bool> {
    Ok(NetworkHandle::find_by_uuid_or_name(host, id.split('/').next().unwrap_or_default())?.is_some())
}

/// Implements the methods of [`Resource`] that [`NetworkEntryResource`] determines.
macro_rules! lifecycle_methods {
    () => {
        const IS_NAMED: bool = false;

        fn create_object(&self, operation: &$crate::framework::driver::Operation) -> Result<()> {
            member::create_entry(self, operation)
        }

        fn read_object(
            host: &Host,
            id: &str,
            previous: &Self,
        ) -> Result<$crate::libvirt::LookupResult<(String, Self)>> {
            member::read_entry(host, id, previous)
        }

        fn plan_update<'a>(
            operation: &'a $crate::framework::driver::Operation,
            update: &'a ResourceUpdate<Self>,
        ) -> Result<$crate::framework::executor::PlannedUpdate<'a>> {
            member::plan_update(operation, update)
        }

        fn delete_object(&self, host: &Host, id: &str) -> Result<()> {
            member::delete_entry(self, host, id)
        }

        fn exists_on_host(&self, host: &Host, id: &str) -> Result<bool> {
            member::has_network(host, id)
        }
    };
}
pub(super) use lifecycle_methods;
