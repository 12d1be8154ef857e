//! Keeps a move from displacing a volume that another Volume has imported, such as a retained old volume.
//!
//! The importer may be in another stack, or be checked only after the move. An import modifies nothing, so the
//! importer's first update marks the record.

use anyhow::{Result, bail};

use crate::libvirt::Host;
use crate::storage::lookup::ResolvedVolume;
use crate::storage::moves::planned::list_planned_moves;
use crate::storage::record::VolumeRecord;

/// Whether `volume` is the old volume of a move, and its record shows no import.
pub fn lacks_import_mark(volume: &ResolvedVolume) -> bool {
    volume.get_move_target().is_some_and(|target| !target.is_imported)
}

pub fn write_import_mark(host: &Host, path: &str) -> Result<()> {
    VolumeRecord::update_required_record(host, path, |record| {
        let mut record = record?;
        record.moved_to.as_mut()?.is_imported = true;
        Some(record)
    })
}

/// Fails if another Volume manages `existing`, the volume at the new location of a move.
pub(super) fn reject_imported_volume(host: &Host, existing: &ResolvedVolume) -> Result<()> {
    let path = existing.get_path();
    let manager = host.get_managed_volume(path).filter(|_| host.is_volume_declared(path)).map(|managed| managed.urn);
    let is_marked = existing.get_move_target().is_some_and(|target| target.is_imported);
    let recorded_owner = existing.record.as_ref().filter(|_| is_marked).map(|record| record.owner.clone());
    if let Some(importer) = manager.filter(|urn| urn != host.context.urn()).or(recorded_owner) {
        bail!(
            "`{path}` on {} belongs to `{importer}`, so this volume cannot move there; change `name` too, or delete \
             that volume first",
            host.uri
        );
    }
    Ok(())
}

/// The refusal for an imported volume at `path` without a mark, if a move that was checked before it would displace it.
pub fn find_displacing_move(host: &Host, path: &str) -> Result<Option<String>> {
    for planned in list_planned_moves(host, |planned| planned.existing_path.as_deref() == Some(path)) {
        if host.get_other_host(planned.destination).get_identity()? == host.get_identity()? {
            return Ok(Some(format!(
                "the volume `{}` on {} moves to `{path}`, which this resource has imported; give that Volume another `name`",
                planned.origin_path, planned.origin
            )));
        }
    }
    Ok(None)
}
