//! Copies into volume records the information that only a domain's definition has.

use anyhow::Result;

use super::{DomainDisk, find_by_target, list_writable_files};
use crate::libvirt::{Host, parallel};
use crate::storage::lookup::ResolvedVolume;
use crate::storage::usage::DefinitionKind;
use crate::storage::{attachments, usage};
use crate::xml::Element;

/// Creates the record of each volume in `definitions` that this stack manages and whose state has no record identity.
pub fn record_first_use(host: &Host, definitions: &[&Element]) -> Result<()> {
    let mut references = Vec::new();
    for definition in definitions {
        references.extend(usage::list_references(host, definition, &DefinitionKind::Persistent)?);
    }
    references.retain(|reference| {
        host.get_managed_volume(&reference.location).is_some_and(|volume| volume.identity.is_none())
    });
    references.sort_by(|a, b| a.location.cmp(&b.location));
    references.dedup_by(|a, b| a.location == b.location);
    let record = |reference: &usage::StorageReference| {
        let Some(volume) = ResolvedVolume::find_by_path(host, &reference.location)? else { return Ok(()) };
        // A read-only disk may open any file as raw, so its format is not authoritative.
        let format = reference.format.as_deref().unwrap_or("raw");
        match reference.is_writable || format == volume.get_probed_format() {
            true => volume.record_first_use(host, format),
            false => Ok(()),
        }
    };
    parallel::map(host, &references, record).map(drop)
}

/// Records each file that replaced one of the `stored` disks, and that `current` has and `next` lacks. Without that
/// record, a later attach would roll the guest back to the outdated volume.
pub fn record_detached_layers(host: &Host, stored: &[DomainDisk], current: &Element, next: &Element) -> Result<()> {
    let (remaining, attached) = (list_writable_files(next), attachments::read_attachments(current));
    for (path, disk) in list_writable_files(current) {
        if remaining.iter().any(|(other, _)| *other == path) || attached.iter().any(|other| other.location == path) {
            continue;
        }
        if let Some(declared) = find_by_target(stored, disk.get_value("target/@dev"))
            && let Some(location) = declared.resolve_location(host)?.filter(|location| *location != path)
            && let Some(volume) = ResolvedVolume::find_by_path(host, &location)?
        {
            volume.record_detached_layer(host, declared.format, Some(&path))?;
        }
    }
    Ok(())
}
