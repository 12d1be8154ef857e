//! Checks that the volume at a resource's path still belongs to that resource.

use anyhow::{Result, bail};

use super::renames::Origin;
use crate::libvirt::{Host, LookupResult, PoolHandle};
use crate::storage::lookup::ResolvedVolume;
use crate::storage::record::{Ownership, VolumeRecord};
use crate::storage::usage;
use crate::storage::usage::{DomainFilter, UsageGraph, normalize_path};

const UNFINISHED_MOVE_MESSAGE: &str = "its move is not finished; run `pulumi up`";

pub(super) fn is_placeholder(record: Option<&VolumeRecord>) -> bool {
    record.and_then(|record| record.moved_from.as_ref()).is_some_and(|origin| origin.placeholder.is_some())
}

/// The fields of a Volume's or a seed's state that describe its volume. In an import only `id` is known.
#[derive(Clone, Copy)]
pub struct StoredVolume<'a> {
    pub id: &'a str,
    pub pool_id: &'a str,
    pub name: &'a str,
    pub path: &'a str,
    pub identity: Option<&'a str>,
    /// `None` for a seed.
    pub origin: Option<Origin>,
    /// The modification time of its file as the provider created it.
    pub initial_mtime: Option<&'a str>,
    /// The program sets its file's owner or group.
    pub has_declared_owner: bool,
    /// The guests whose use of the volume blocks its deletion.
    pub blocking_guests: DomainFilter,
    /// It contains data that the program cannot recreate.
    pub is_stateful: bool,
}

impl StoredVolume<'_> {
    fn is_import(&self) -> bool {
        self.pool_id.is_empty()
    }

    pub fn get_ownership(&self, host: &Host, record: Option<&VolumeRecord>) -> Ownership {
        let record = record.filter(|_| !self.is_import());
        record.map_or(Ownership::Owned, |record| record.get_ownership(host.context.urn(), self.identity))
    }

    /// The identity for the state after a read of `volume`.
    pub fn get_identity(&self, host: &Host, volume: &ResolvedVolume) -> Option<String> {
        let record = volume.record.as_ref().filter(|record| self.get_ownership(host, Some(record)) == Ownership::Owned);
        record.map(|record| record.identity.clone()).or(self.identity.map(str::to_owned))
    }

    /// The id for the state after a read of `volume`. A ZFS volume's key is its path only until the pool's next refresh.
    pub fn get_id(&self, volume: &ResolvedVolume) -> String {
        if !self.is_import() && self.id == volume.get_path() { self.id } else { volume.get_key() }.to_owned()
    }

    /// Looks up the volume. One that belongs to another resource is reported as not found.
    pub fn find_volume(&self, host: &Host) -> Result<LookupResult<ResolvedVolume>> {
        let is_foreign =
            |volume: &ResolvedVolume| self.get_ownership(host, volume.record.as_ref()) == Ownership::Foreign;
        let found = ResolvedVolume::find_by_id(host, self.id, self.pool_id)?;
        let is_missing = match &found {
            LookupResult::Found(volume) => is_foreign(volume),
            other => matches!(other, LookupResult::NotFound) && !self.is_import(),
        };
        // A refresh must keep the state whose delete removes that copy.
        if is_missing && self.find_old_copy(host)?.is_some() {
            return Ok(LookupResult::Unavailable(UNFINISHED_MOVE_MESSAGE.to_owned()));
        }
        Ok(match found {
            LookupResult::Found(volume) if is_foreign(&volume) => {
                host.context.log_warning(&describe_other_owner(&volume));
                LookupResult::NotFound
            }
            // A refresh, which precedes the resource's `Check`, must not store the properties of a placeholder.
            LookupResult::Found(volume)
                if is_placeholder(volume.record.as_ref()) && !host.is_resource_declared(host.context.urn()) =>
            {
                LookupResult::Unavailable(UNFINISHED_MOVE_MESSAGE.to_owned())
            }
            LookupResult::NotFound if !self.path.is_empty() => {
                let record = VolumeRecord::read_record(host, self.path)?;
                let record = record.filter(|record| self.get_ownership(host, Some(record)) == Ownership::Owned);
                let reason = match record.as_ref().and_then(|record| record.moved_to.as_ref()) {
                    _ if is_placeholder(record.as_ref()) => Some(UNFINISHED_MOVE_MESSAGE.to_owned()),
                    // The interrupted delete of this old state has yet to remove the record.
                    Some(target) if target.is_complete => Some(format!(
                        "it has moved to `{}` on {}; run `pulumi up`. If that fails, remove it with `pulumi state delete`, \
                         and import the new volume",
                        target.name, target.host
                    )),
                    _ => self.explain_missing_file(host)?,
                };
                reason.map_or(LookupResult::NotFound, LookupResult::Unavailable)
            }
            found => found,
        })
    }

    /// Looks up the volume for a write, and fails if its ownership is contested. `None` if it no longer exists.
    pub fn find_for_update(&self, host: &Host) -> Result<Option<ResolvedVolume>> {
        let volume = self.find_volume(host)?.require_available()?;
        volume.as_ref().map_or(Ok(()), |volume| self.require_uncontested_ownership(host, volume))?;
        Ok(volume)
    }

    pub fn require_uncontested_ownership(&self, host: &Host, volume: &ResolvedVolume) -> Result<()> {
        let Some(record) = &volume.record else { return Ok(()) };
        if self.get_ownership(host, Some(record)) == Ownership::Contested {
            bail!(
                "the record of `{}` names the owner `{}` and does not match this state, so it was not modified. If that is \
                 this resource before a `pulumi stack rename` or `state move`, or the volume belongs to this stack, run \
                 `{}` and run again. Otherwise remove it from this state with `pulumi state delete {}`",
                volume.get_path(),
                record.owner,
                VolumeRecord::format_removal_command(host, volume.get_path()),
                shell_words::quote(host.context.urn())
            );
        }
        Ok(())
    }

    /// Why a missing file may only be on unmounted storage. Dropping it from the state would create an empty replacement.
    fn explain_missing_file(&self, host: &Host) -> Result<Option<String>> {
        let (graph, path) = (UsageGraph::load_graph(host, &[])?, normalize_path(self.path));
        let users = graph.find_location_users(host, &path)?;
        let direct_users =
            users.describe_guests(|_, _| true).or(users.describe_overlays()).filter(|_| self.is_stateful);
        let users = match direct_users {
            Some(users) => Some(users),
            None => Self::find_guests_of_empty_pool(host, &graph, &path)?,
        };
        let urn = shell_words::quote(host.context.urn());
        Ok(users.map(|users| {
            format!(
                "`{path}` is missing while its storage is in use by {users}, so it may only be unmounted. If it has been \
                 deleted, run `pulumi up --replace {urn}` for a new one, or remove it from the program"
            )
        }))
    }

    fn find_guests_of_empty_pool(host: &Host, graph: &UsageGraph, path: &str) -> Result<Option<String>> {
        let Some(pool) = PoolHandle::find_by_file_path(host, path)? else { return Ok(None) };
        let Some((directory, _)) = path.rsplit_once('/') else { return Ok(None) };
        if !pool.list_volumes()?.is_empty() {
            return Ok(None);
        }
        let is_sibling = |disk: &usage::StorageReference| {
            disk.is_writable && disk.location != path && disk.location.rsplit_once('/').unzip().0 == Some(directory)
        };
        let guests = graph.domains.iter().filter(|domain| domain.references.iter().any(is_sibling));
        Ok(usage::format_names("guest", guests.map(|domain| &domain.name)))
    }
}

pub(super) fn describe_other_owner(volume: &ResolvedVolume) -> String {
    let owner = volume.record.as_ref().map_or("", |record| &record.owner);
    format!(
        "this resource's volume has been deleted, and `{}` is now that of `{owner}`; it was not modified",
        volume.get_path()
    )
}
