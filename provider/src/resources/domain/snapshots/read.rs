//! Derives a DomainSnapshot's properties from its snapshot on the host.

use anyhow::Result;
use property_schema::{PropertyObject, PropertyType};

use super::deletion::describe_unreported_revert;
use super::snapshot::Snapshot;
use super::{DomainSnapshot, files, machine_state, parse_id};
use crate::libvirt::{DomainHandle, Host, ObjectHandle};
use crate::storage::snapshot_journal::Journal;
use crate::storage::snapshot_names::parse_undo_name;
use crate::types::{Name, XmlText};

/// A snapshot of a domain.
#[derive(PropertyType)]
pub struct ListedSnapshot {
    /// The id with which it can be imported.
    #[property(output)]
    pub id: String,
    /// Its name in its domain.
    #[property(output)]
    pub name: String,
    /// The id of its domain.
    #[property(output)]
    domain_id: String,
    /// Its description.
    #[property(output)]
    description: Option<String>,
    /// When it was taken, as in `2027-01-31T22:00:00Z`.
    #[property(output)]
    created_at: String,
    /// Whether it has the guest's memory.
    #[property(output)]
    include_memory: bool,
    /// For an undo snapshot, the name of the snapshot whose revert has saved it.
    #[property(output)]
    pub undo_of: Option<String>,
}

/// The complete snapshots of `domain`, from the oldest to the newest.
pub fn list_snapshots(host: &Host, domain: &DomainHandle) -> Result<Vec<ListedSnapshot>> {
    let domain_id = domain.get_uuid()?.to_string();
    let describe_snapshot = |snapshot: Snapshot| {
        let name = snapshot.get_name();
        Ok(ListedSnapshot {
            id: format!("{domain_id}/{name}"),
            name: name.to_owned(),
            domain_id: domain_id.clone(),
            description: snapshot.get_description().map(str::to_owned),
            created_at: snapshot.format_creation_time(),
            include_memory: machine_state::has_memory(host, &snapshot)?,
            undo_of: parse_undo_name(name).map(str::to_owned),
        })
    };
    Snapshot::list_snapshots(domain, |_| true)?
        .into_iter()
        .filter(Snapshot::is_complete)
        .map(describe_snapshot)
        .collect()
}

impl DomainSnapshot {
    /// False for a later snapshot of the same name. The state of an import or a failed create has no time.
    pub(super) fn is_same_snapshot(&self, snapshot: &Snapshot) -> bool {
        self.created_at.is_empty() || self.created_at == snapshot.format_creation_time()
    }
}

fn measure_size(host: &Host, snapshot: &Snapshot) -> Result<u64> {
    let disk_paths = snapshot.list_disks(host)?.into_iter().map(|disk| disk.path);
    let paths = disk_paths.chain(machine_state::find_memory_image(host, snapshot)?);
    paths.map(|path| Ok(files::read_file_status(host, &path)?.map_or(0, |file| file.allocated_bytes))).sum()
}

pub fn read_snapshot(host: &Host, id: &str, previous: &DomainSnapshot) -> Result<Option<(String, DomainSnapshot)>> {
    let (domain_id, name) = parse_id(id);
    let Some(domain) = DomainHandle::find_by_uuid_or_name(host, domain_id)? else { return Ok(None) };
    let mut snapshots =
        Snapshot::list_snapshots(&domain, |other| other == name || parse_undo_name(other) == Some(name))?;
    snapshots.retain(Snapshot::is_complete);
    let read_journal = || Journal::from_definition(&domain.get_persistent_xml()?.unwrap_or_default());
    let Some(snapshot) =
        snapshots.iter().find(|snapshot| snapshot.get_name() == name && previous.is_same_snapshot(snapshot))
    else {
        // The resource stays in the state, so that the next run finishes the merge.
        let is_deleted = !previous.created_at.is_empty() && read_journal()?.deleted_snapshots.contains(name);
        let stored = DomainSnapshot::from_map(&previous.to_map()).filter(|_| is_deleted);
        return Ok(stored.map(|stored| (id.to_owned(), DomainSnapshot { is_deleted, ..stored })));
    };
    let mut revert_id = previous.revert_id.clone();
    // Only a revert leaves an undo snapshot.
    if snapshots.len() > 1 {
        let journal = read_journal()?;
        if previous.created_at.is_empty() {
            revert_id = journal.snapshots.get(name).cloned().flatten();
        }
        let names =
            journal.list_unreported_undo_names(name, revert_id.as_ref(), snapshots.iter().map(Snapshot::get_name));
        if !names.is_empty() {
            host.context.log_warning(&describe_unreported_revert(&names));
        }
    }
    let uuid = domain.get_uuid()?;
    let actual = DomainSnapshot {
        host: None,
        domain_id: Some(uuid.into()),
        name: Some(Name(name.to_owned())),
        description: snapshot.get_description().map(|text| XmlText(text.to_owned())),
        include_memory: Some(machine_state::has_memory(host, snapshot)?),
        pool: None,
        revert_trigger: None,
        domain_name: domain.get_name()?,
        created_at: snapshot.format_creation_time(),
        size_bytes: if previous.created_at.is_empty() { measure_size(host, snapshot)? } else { previous.size_bytes },
        undo_snapshot_name: snapshots.iter().map(Snapshot::get_name).rfind(|other| *other != name).map(str::to_owned),
        revert_id,
        is_deleted: false,
        ..*previous
    };
    Ok(Some((format!("{uuid}/{name}"), actual)))
}
