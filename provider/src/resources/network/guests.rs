//! The guests that are connected to a network.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use uuid::Uuid;

use crate::libvirt::{DomainHandle, Host, NetworkHandle, ObjectHandle};
use crate::storage::usage;
use crate::storage::usage::{DomainFilter, Guest};
use crate::xml::Element;

fn list_network_interfaces<'a>(guest: &'a Element, network: &str) -> Vec<&'a Element> {
    let mut interfaces = guest.find_all("devices/interface");
    interfaces.retain(|interface| interface.get_value("source/@network") == Some(network));
    interfaces
}

pub fn list_connected_guests(host: &Host, network: &NetworkHandle, filter: DomainFilter) -> Result<Vec<Guest>> {
    let name = network.get_name()?;
    usage::find_guests(host, filter, |guest| !list_network_interfaces(guest, &name).is_empty())
}

/// The `live` interface as it was requested, without the attributes that libvirt derived from its network.
pub fn strip_runtime_attributes(live: &Element) -> Element {
    let mut interface = live.clone();
    if live.has_path("source/@network") {
        interface.set_value("@type", "network");
        ["source/@portid", "source/@bridge", "source/@dev", "source/@mode"]
            .into_iter()
            .for_each(|xpath| interface.remove_path(xpath));
    }
    interface
}

/// Runs `action` with exclusive access to the interfaces of `guest`. A Domain that leaves a network no longer depends
/// on it, so the engine updates both concurrently, and the network's restart would reconnect the interface.
pub fn with_interface_lock<T>(guest: &DomainHandle, action: impl FnOnce() -> Result<T>) -> Result<T> {
    static LOCKS: Mutex<BTreeMap<Uuid, Arc<Mutex<()>>>> = Mutex::new(BTreeMap::new());
    let uuid = guest.get_uuid()?;
    let lock = {
        let mut locks = LOCKS.lock();
        locks.retain(|_, lock| Arc::strong_count(lock) > 1);
        locks.entry(uuid).or_default().clone()
    };
    let _guard = lock.lock();
    action()
}
