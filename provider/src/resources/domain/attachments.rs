//! Derives the attachment metadata of a Domain from its disks.

use anyhow::Result;

use super::{Domain, disks};
use crate::framework::resource::ResourceUpdate;
use crate::libvirt::Host;
use crate::storage::attachments::{Attachment, read_attachments, replace_attachments, set_stored_attachments};
use crate::xml::Element;

/// Caches the writable disks in the `stored` state of the domain `id`.
pub fn add_stored_attachments(host: &Host, id: &str, stored: &Domain) {
    set_stored_attachments(host, id, stored.list_disks().iter().filter_map(disks::DomainDisk::to_attachment).collect());
}

/// Updates the metadata of `definition`, which replaces `previous`. `update` is `None` for a new domain.
pub fn write_attachments(
    host: &Host,
    previous: &Element,
    update: Option<&ResourceUpdate<Domain>>,
    definition: &mut Element,
) -> Result<()> {
    let ([old_disks, new_disks], previous_attachments) =
        ([previous, definition].map(disks::list_writable_files), read_attachments(previous));
    // An unrelated edit adds nothing to an imported definition.
    let (stored_disks, is_imported) =
        update.map_or((&[][..], false), |update| (update.current.list_disks(), update.is_imported));
    if is_imported
        && previous_attachments.is_empty()
        && old_disks.iter().map(|(path, _)| path).eq(new_disks.iter().map(|(path, _)| path))
    {
        return Ok(());
    }
    let mut attachments = Vec::new();
    for (path, disk) in &new_disks {
        // The state is outdated if a run was interrupted after it had attached this file.
        let is_attached = previous_attachments.iter().any(|old| old.location == *path);
        let old_disk = old_disks.iter().find(|(old_path, _)| old_path == path).filter(|_| !is_attached);
        let declared =
            old_disk.and_then(|(_, old_disk)| disks::find_by_target(stored_disks, old_disk.get_value("target/@dev")));
        let location = declared.map(|disk| disk.resolve_location(host)).transpose()?.flatten();
        let target = disk.get_value("target/@dev").unwrap_or_default().to_owned();
        attachments.push(Attachment { target, location: location.unwrap_or_else(|| path.clone()) });
    }
    if attachments != previous_attachments {
        replace_attachments(definition, &attachments);
    }
    Ok(())
}
