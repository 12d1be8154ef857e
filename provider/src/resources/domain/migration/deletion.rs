//! The delete or the replacement of a domain that is in the middle of a move.

use anyhow::Result;

use super::recovery::{find_destination, restore_single_copy};
use crate::libvirt::migration::location::DomainCopy;
use crate::libvirt::{DomainHandle, Host, ObjectHandle};
use crate::resources::domain::disks;
use crate::resources::volume::moves::deletion::{complete_without_guest, record_final_disk};
use crate::storage::lookup::ResolvedVolume;
use crate::storage::moves::planned::{list_moves_of_guest, list_planned_moves};
use crate::xml::Element;

/// Leaves one copy of the domain `id` after an interrupted migration from `host`. Returns its host, if that is the other.
pub fn settle_before_delete<'a>(host: &Host<'a>, id: &str) -> Result<Option<Host<'a>>> {
    let Some((destination, arrived)) = find_destination(host, id)? else { return Ok(None) };
    match DomainCopy::find_on_host(host, id)? {
        Some(remaining) if remaining.supersedes_copy(&arrived) => {
            restore_single_copy((host, &remaining), Some((&destination, &arrived))).map(|()| None)
        }
        Some(remaining) if arrived.supersedes_copy(&remaining) => {
            restore_single_copy((&destination, &arrived), Some((host, &remaining))).map(|()| Some(destination))
        }
        _ => Ok(Some(destination)),
    }
}

/// A volume that its deleted guest has not left, and its successor with that one's host.
pub struct AbandonedMove<'a> {
    source: ResolvedVolume,
    successor: (Host<'a>, ResolvedVolume),
}

/// Records where the stopped guest of `definition` wrote last, and returns the moves that it has not completed.
pub fn record_final_disks<'a>(host: &Host<'a>, definition: &Element) -> Result<Vec<AbandonedMove<'a>>> {
    let uuid = definition.get_value("uuid").unwrap_or_default();
    if list_moves_of_guest(host, uuid).is_empty() {
        return Ok(Vec::new());
    }
    let mut moves = Vec::new();
    for (path, _) in disks::list_writable_files(definition) {
        if let Some(source) = ResolvedVolume::find_by_path(host, &path)?
            && let Some(successor) = record_final_disk(host, &source, uuid)?
        {
            moves.push(AbandonedMove { source, successor });
        }
    }
    Ok(moves)
}

/// Copies the volumes of a deleted domain to their successors, which its replacement may attach next.
pub fn complete_abandoned_moves(host: &Host, moves: &[AbandonedMove]) -> Result<()> {
    moves.iter().try_for_each(|AbandonedMove { source, successor: (new_host, successor) }| {
        complete_without_guest((host, source), (new_host, successor)).map(drop)
    })
}

/// Warns in a preview if the new Domain `name` seems to replace a guest whose Volume moves. It cannot refuse, since the
/// engine's requests in a preview are the same with and without `deleteBeforeReplace`.
pub fn warn_about_replacement(host: &Host, name: &str) -> Result<()> {
    for planned in list_planned_moves(host, |_| true) {
        let Some(uuid) = &planned.guest else { continue };
        let Some(guest) = DomainHandle::find_by_uuid_or_name(&host.get_other_host(planned.origin), uuid)? else {
            continue;
        };
        let guest_name = guest.get_name()?;
        // A generated name is the resource's name with a suffix.
        if guest_name == name || guest_name.rsplit_once('-').unzip().0 == Some(host.context.get_resource_name()) {
            host.context.log_warning(&format!(
                "the guest `{guest_name}` has `{}`, which moves in this run. If this Domain replaces that guest, the \
                 run fails unless the Domain has the option `deleteBeforeReplace`",
                planned.origin_path
            ));
            break;
        }
    }
    Ok(())
}
