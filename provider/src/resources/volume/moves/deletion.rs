//! What the delete of a moving volume, or of its guest, must do first so that one volume keeps the content.

use anyhow::{Context, Result, bail, ensure};

use super::copy::VolumeReader;
use super::placeholder::{mark_unwritten, prepare_for_copy};
use crate::framework::driver::moves::find_predecessor;
use crate::libvirt::Host;
use crate::storage::lookup::ResolvedVolume;
use crate::storage::moves::content::HostVolume;
use crate::storage::usage::UsageGraph;

/// Fails if the engine deletes the volume before it has created its successor.
pub fn reject_delete_before_move(host: &Host) -> Result<()> {
    ensure!(
        find_predecessor(host).is_none() || !host.is_create_pending(host.context.urn()),
        "it was not deleted, since its content has yet to be moved. Remove the option `deleteBeforeReplace`, which an \
         `autonaming` setting without a random part implies"
    );
    Ok(())
}

/// Fails if `volume` has data that its successor lacks and cannot get now. Returns whether the delete must leave its
/// file, because that is also the volume on the other side of the move.
pub fn prepare_for_delete(host: &Host, volume: &ResolvedVolume) -> Result<bool> {
    if volume.get_move_origin().is_some_and(|origin| origin.is_borrowed) {
        return Ok(true);
    }
    let Some(target) = volume.get_move_target() else { return Ok(false) };
    if target.is_complete && (target.is_shared || !volume.is_modified_since_move()) {
        return Ok(target.is_shared);
    }
    let command = host.format_virsh_command(&["vol-delete", volume.get_key()]);
    let advice = format!(". To discard this volume's data, run `{command}` and run again");
    let advice = if target.is_shared { "" } else { &advice };
    let successor = volume.find_successor(host).with_context(|| {
        format!("it was not deleted, since only {} can tell whether its move has finished{advice}", target.host)
    })?;
    let Some((new_host, successor)) = successor else { return Ok(false) };
    // This host may have been unreachable when the move was completed.
    if !target.is_complete && successor.get_pending_origin().is_none() {
        return Ok(target.is_shared);
    }
    // Otherwise the program has removed the resource. An alias gives the successor another URN.
    if !host.is_resource_declared(host.context.urn()) && !new_host.is_volume_declared(successor.get_path()) {
        return Ok(false);
    }
    if complete_without_guest((host, volume), (&new_host, &successor))? {
        return Ok(target.is_shared);
    }
    let reason =
        if target.is_complete { "it has been written since it was copied to" } else { "its guest has not moved to" };
    bail!(
        "it was not deleted, since {reason} `{}` on {}. Give that guest's Domain the new volume and the same `host`, or \
         undo the Volume's change{advice}",
        target.name,
        target.host
    )
}

/// Records which side of a move has the last writes of the stopped guest `uuid`, whose disk was `volume`. Returns the
/// successor of `volume` and its host, if the guest has not moved to it.
pub fn record_final_disk<'a>(
    host: &Host<'a>,
    volume: &ResolvedVolume,
    uuid: &str,
) -> Result<Option<(Host<'a>, ResolvedVolume)>> {
    let is_guests = |volume: &ResolvedVolume| {
        volume.get_pending_origin().is_some_and(|origin| origin.guest.as_deref() == Some(uuid))
    };
    if is_guests(volume) {
        return volume.complete_move(host).map(|()| None);
    }
    let mut successor = volume.find_successor(host)?.filter(|(_, successor)| is_guests(successor));
    successor.iter_mut().try_for_each(|(new_host, successor)| mark_unwritten(new_host, successor))?;
    Ok(successor)
}

/// Completes the move of `source` to `volume` if its guest has been deleted or has lost the disk. Returns whether it did.
pub fn complete_without_guest((source_host, source): HostVolume, (host, volume): HostVolume) -> Result<bool> {
    let Some(origin) = volume.get_pending_origin() else { return Ok(false) };
    let is_shared = source.get_move_target().is_some_and(|target| target.is_shared);
    let can_copy = origin.placeholder.as_ref().is_some_and(|placeholder| !placeholder.may_have_writes);
    let graph = UsageGraph::load_without_files(source_host)?;
    if !(is_shared || can_copy) || !graph.find_volume_users(source_host, source)?.references.is_empty() {
        return Ok(false);
    }
    if !is_shared {
        let reader = VolumeReader::open_volume(source_host, source)?;
        let capacity = source.get_capacity(&source.get_verified_format(source_host)?);
        reader.copy_to_volume(host, &prepare_for_copy(host, volume, capacity, false)?)?;
    }
    volume.complete_move(host).map(|()| true)
}
