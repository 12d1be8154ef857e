//! The state of a volume's move, which links the records of the old and the new volume.
//!
//! A moved Volume is a replacement. If a guest writes the volume, the new one is only a placeholder until the Domain's
//! update copies the disk and completes the move. The old volume is not deleted before that.

pub mod content;
pub mod planned;
pub mod sharing;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::lookup::ResolvedVolume;
use super::record::VolumeRecord;
use crate::libvirt::{Host, ObjectHandle, PoolHandle};
use crate::types::HostUri;

/// In the record of the new volume: where it comes from.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MoveOrigin {
    pub host: String,
    pub path: String,
    /// The identity in the old volume's record.
    pub identity: String,
    /// The UUID of the domain whose update has yet to complete the move.
    pub guest: Option<String>,
    /// Set while the volume lacks its content.
    pub placeholder: Option<Placeholder>,
    /// The file existed before the move, and is not this resource's to delete until the move is complete.
    pub is_borrowed: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Placeholder {
    /// The XML that creates the empty volume again.
    pub definition: String,
    /// A copy into it has started.
    pub is_dirty: bool,
    /// The guest may have switched to it.
    pub may_have_writes: bool,
}

/// In the record of the old volume: where it goes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MoveTarget {
    pub host: String,
    pub pool_id: String,
    pub name: String,
    pub guest: Option<String>,
    /// The new volume is the same file, as another host mounts it.
    pub is_shared: bool,
    pub is_complete: bool,
    /// The modification time of the old file at completion.
    pub mtime: Option<String>,
    /// A Volume has imported the old volume since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_imported: bool,
}

impl MoveOrigin {
    pub fn get_host<'a>(&self, host: &Host<'a>) -> Host<'a> {
        host.get_other_host(HostUri(self.host.clone()))
    }

    fn complete_old_record(&self, old_host: &Host) -> Result<()> {
        let old_volume = ResolvedVolume::find_by_path(old_host, &self.path)?;
        VolumeRecord::update_record(old_host, &self.path, |record| {
            let mut record = record.filter(|record| record.identity == self.identity)?;
            let target = record.moved_to.as_mut()?;
            target.is_complete = true;
            target.mtime = old_volume.as_ref().and_then(ResolvedVolume::get_mtime).map(str::to_owned);
            Some(record)
        })
    }
}

impl ResolvedVolume {
    pub fn get_move_origin(&self) -> Option<&MoveOrigin> {
        self.record.as_ref()?.moved_from.as_ref()
    }

    pub fn get_move_target(&self) -> Option<&MoveTarget> {
        self.record.as_ref()?.moved_to.as_ref()
    }

    /// Whether `successor` has moved from this volume. A killed run may have given this one a new identity, in
    /// reverting that move.
    pub fn is_origin_of(&self, successor: &Self) -> bool {
        let is_linked_back =
            |own: &MoveOrigin| Some(own.identity.as_str()) == successor.get_identity() && !own.is_borrowed;
        successor.get_move_origin().is_some_and(|origin| {
            self.get_identity() == Some(&origin.identity)
                || (origin.path == self.get_path() && self.get_move_origin().is_some_and(is_linked_back))
        })
    }

    /// The volume that this one moves to, with its host. `None` if a failed run has left none.
    pub fn find_successor<'a>(&self, host: &Host<'a>) -> Result<Option<(Host<'a>, Self)>> {
        let Some(target) = self.get_move_target() else { return Ok(None) };
        let new_host = host.get_other_host(HostUri(target.host.clone()));
        let Some(pool) = PoolHandle::find_by_uuid_or_name(&new_host, &target.pool_id)? else { return Ok(None) };
        let successor = Self::from_handle(&new_host, pool.find_volume(&target.name)?)?;
        Ok(successor.filter(|successor| self.is_origin_of(successor)).map(|successor| (new_host, successor)))
    }

    /// The origin of a move that a guest has yet to complete.
    pub fn get_pending_origin(&self) -> Option<&MoveOrigin> {
        self.get_move_origin().filter(|origin| origin.guest.is_some())
    }

    /// Fails if the volume may lack its content, or is the outdated side of a move.
    pub fn reject_incomplete_move(&self) -> Result<()> {
        let path = self.get_path();
        if let Some(origin) = self.get_pending_origin() {
            ensure!(
                origin.placeholder.is_none() && !origin.is_borrowed,
                "`{path}` gets its content only when the guest that has `{}` on {} moves to it. Give that Domain this \
                 volume as the same disk, and the same `host`; or undo the Volume's change.\nReplace that Domain only in a separate \
                 run. If its guest has migrated and is missing from the state, import it. For an empty volume instead, \
                 run `pulumi up --replace` on the Volume",
                origin.path,
                origin.host
            );
        }
        Ok(())
    }

    /// Records in both volumes' records that this one has the content from now on.
    pub fn complete_move(&self, host: &Host) -> Result<()> {
        let Some(origin) = self.get_move_origin() else { return Ok(()) };
        let old_host = origin.get_host(host);
        // This volume's record is written last, since it makes the next run repeat the completion.
        match old_host.ensure_connected() {
            Ok(()) => origin.complete_old_record(&old_host)?,
            Err(error) => host
                .context
                .log_warning(&format!("`{}` on {} is outdated, and remains: {error}", origin.path, origin.host)),
        }
        let completed = MoveOrigin { guest: None, placeholder: None, is_borrowed: false, ..origin.clone() };
        VolumeRecord::update_required_record(host, self.get_path(), |record| {
            Some(VolumeRecord { moved_from: Some(completed), ..record? })
        })
    }

    /// Whether something has written this old volume of a complete move, so that the new one lacks that data.
    pub fn is_modified_since_move(&self) -> bool {
        let mtime = self.get_move_target().and_then(|target| target.mtime.as_deref());
        mtime.is_some() && mtime != self.get_mtime()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_json_round_trips() {
        let origin = r#"{"host":"a","path":"/a","identity":"1","guest":"2","placeholder":{"definition":"<volume/>","isDirty":true,"mayHaveWrites":false},"isBorrowed":false}"#;
        assert_eq!(serde_json::to_string(&serde_json::from_str::<MoveOrigin>(origin).unwrap()).unwrap(), origin);
        let target =
            r#"{"host":"b","poolId":"3","name":"b","guest":"2","isShared":false,"isComplete":true,"mtime":"4.5"}"#;
        for target in [target, &target.replace('}', r#","isImported":true}"#)] {
            assert_eq!(serde_json::to_string(&serde_json::from_str::<MoveTarget>(target).unwrap()).unwrap(), target);
        }
    }
}
