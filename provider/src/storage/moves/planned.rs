//! The moves that this run knows of. A preview has no record for them, since it creates no volume.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::libvirt::Host;
use crate::types::HostUri;

#[derive(Clone)]
pub struct PlannedMove {
    pub origin: HostUri,
    pub origin_path: String,
    pub destination: HostUri,
    /// The path of the existing volume on `destination` that the move takes over or replaces.
    pub existing_path: Option<String>,
    /// The UUID of the domain whose update completes the move.
    pub guest: Option<String>,
    /// `None` if the destination already has the content.
    pub copied_bytes: Option<u64>,
}

/// Keyed by the Volume's URN.
#[derive(Default)]
struct PlannedMoves(Mutex<HashMap<String, PlannedMove>>);

/// Records the move of the Volume of this request.
pub fn add_planned_move(host: &Host, planned: PlannedMove) {
    host.get_run_cache::<PlannedMoves>().0.lock().insert(host.context.urn().to_owned(), planned);
}

pub fn list_planned_moves(host: &Host, predicate: impl Fn(&PlannedMove) -> bool) -> Vec<PlannedMove> {
    host.get_run_cache::<PlannedMoves>().0.lock().values().filter(|planned| predicate(planned)).cloned().collect()
}

pub fn list_moves_of_guest(host: &Host, uuid: &str) -> Vec<PlannedMove> {
    list_planned_moves(host, |planned| planned.guest.as_deref() == Some(uuid))
}
