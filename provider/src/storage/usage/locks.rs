//! In-process locks on volumes, their records, and the disks of domains.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use uuid::Uuid;

use super::normalize_path;
use crate::libvirt::Host;

const POLL_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Default)]
struct LockState {
    holder_count: usize,
    is_exclusive: bool,
}

#[derive(Default)]
struct LockTable(Mutex<HashMap<String, LockState>>);

/// A guard that releases its locks when it is dropped.
#[must_use]
pub struct VolumeLock {
    table: Arc<LockTable>,
    names: Vec<String>,
}

/// Locks each location, exclusively if its flag is set. The lock keeps a usage check valid until the operation that
/// it allows appears in the usage graph.
pub fn lock_volumes<'a>(host: &Host, locations: impl IntoIterator<Item = (&'a str, bool)>) -> Result<VolumeLock> {
    let mut requests = BTreeMap::<String, bool>::new();
    for (location, is_exclusive) in locations {
        // Paths through linked directories share the file name.
        *requests.entry(location.rsplit('/').next().unwrap_or(location).to_owned()).or_default() |= is_exclusive;
    }
    acquire_locks(host.get_cache()?, requests, || host.context.sleep_cancellable(POLL_INTERVAL))
}

/// Serializes the operations on the disks of the domain `uuid`: libvirt runs one snapshot or backup of it at a time.
/// Take it after any lock of [`lock_volumes`].
pub fn lock_domain(host: &Host, uuid: Uuid) -> Result<VolumeLock> {
    lock_volumes(host, [(uuid.to_string().as_str(), true)])
}

/// Locks the record of the volume at `path` exclusively, in a table separate from that of [`lock_volumes`].
pub(in crate::storage) fn lock_record(host: &Host, path: &str) -> Result<VolumeLock> {
    // The holder only reads and writes the record, so the wait ignores cancellation.
    acquire_locks(host.get_run_cache(), BTreeMap::from([(normalize_path(path), true)]), || {
        std::thread::sleep(POLL_INTERVAL);
        Ok(())
    })
}

/// Acquires all `requests` atomically, so that they cannot deadlock. `wait` is called between attempts.
fn acquire_locks(
    table: Arc<LockTable>,
    requests: BTreeMap<String, bool>,
    wait: impl Fn() -> Result<()>,
) -> Result<VolumeLock> {
    loop {
        let mut states = table.0.lock();
        let has_conflict = |(name, is_exclusive): (&String, &bool)| {
            states.get(name).is_some_and(|state| state.is_exclusive || *is_exclusive)
        };
        if !requests.iter().any(has_conflict) {
            for (name, is_exclusive) in &requests {
                let state = states.entry(name.clone()).or_default();
                *state = LockState { holder_count: state.holder_count + 1, is_exclusive: *is_exclusive };
            }
            return Ok(VolumeLock { table: table.clone(), names: requests.into_keys().collect() });
        }
        drop(states);
        wait()?;
    }
}

impl VolumeLock {
    /// Releases these shared locks, and takes them again together with that of [`lock_domain`]. Holding them during the
    /// wait could deadlock with an update of the domain, which locks its new disks after the domain.
    pub fn add_domain(self, host: &Host, uuid: Uuid) -> Result<Self> {
        let (names, domain_name) = (self.names.clone(), uuid.to_string());
        drop(self);
        lock_volumes(host, names.iter().map(|name| (name.as_str(), false)).chain([(domain_name.as_str(), true)]))
    }
}

impl Drop for VolumeLock {
    fn drop(&mut self) {
        let mut states = self.table.0.lock();
        for name in &self.names {
            states.entry(name.clone()).and_modify(|state| state.holder_count -= 1);
        }
        states.retain(|_, state| state.holder_count > 0);
    }
}
