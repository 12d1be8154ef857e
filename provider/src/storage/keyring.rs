//! Maps each encrypted volume to the secret with its passphrase.
//!
//! libvirt loses that mapping at the next pool refresh, unless the secret's usage is the volume's path. So each volume
//! has a keyring entry on the host, visible to every stack: a metadata secret whose description has the UUID of the
//! passphrase secret. libvirt cannot lock a definition, so one list for all volumes would lose concurrent updates.

use anyhow::Result;
use property_schema::Scalar;
use uuid::Uuid;

use super::metadata_secret;
use super::settings::SecretId;
use crate::libvirt::directory::ListingResult;
use crate::libvirt::{Host, ObjectHandle, PoolHandle, SecretHandle, VolumeHandle, directory};
use crate::xml::Element;

const DESCRIPTION_PREFIX: &str = "Holds no value. The volume is opened by the secret ";
/// Appended to a volume's path, it forms an impossible path, so libvirt never uses an entry as a passphrase.
const USAGE_SUFFIX: &str = "/passphrase-note";

fn derive_entry_uuid(path: &str) -> Uuid {
    SecretHandle::derive_uuid(&format!("{path}{USAGE_SUFFIX}"))
}

fn get_volume_usage(secret: &SecretHandle) -> Option<&str> {
    secret.get_usage().filter(|(kind, _)| *kind == "volume").map(|(_, path)| path)
}

fn get_passphrase_secret_uuid(entry: &SecretHandle) -> Option<&str> {
    entry.definition.get_value("description")?.strip_prefix(DESCRIPTION_PREFIX)
}

fn list_entries(host: &Host, secret: &SecretHandle) -> Result<Vec<SecretHandle>> {
    let entries = SecretHandle::list_by_usage_name(host, |name| name.ends_with(USAGE_SUFFIX))?;
    Ok(entries.into_iter().filter(|entry| get_passphrase_secret_uuid(entry) == Some(secret.get_uuid())).collect())
}

pub fn find_volume_secret(host: &Host, path: &str) -> Result<Option<SecretId>> {
    let secret_uuid = SecretHandle::find_by_uuid(host, derive_entry_uuid(path))?
        .and_then(|entry| get_passphrase_secret_uuid(&entry)?.parse().ok());
    let secret = match secret_uuid.map_or(Ok(None), |uuid| SecretHandle::find_by_uuid(host, uuid))? {
        None => SecretHandle::find_by_usage(host, "volume", path)?,
        found => found,
    };
    Ok(secret.and_then(|secret| SecretId::parse(secret.get_uuid()).ok()))
}

/// The paths of the volumes that are encrypted with `secret`, including possible ones on unmounted storage.
pub fn list_encrypted_volumes(host: &Host, secret: &SecretHandle) -> Result<Vec<String>> {
    let (entries, mut volumes) = (list_entries(host, secret)?, Vec::new());
    let entry_paths: Vec<_> =
        entries.iter().filter_map(|entry| get_volume_usage(entry)?.strip_suffix(USAGE_SUFFIX)).collect();
    for path in entry_paths.iter().copied().chain(get_volume_usage(secret).filter(|path| !entry_paths.contains(path))) {
        if may_be_encrypted_volume(host, path, entry_paths.contains(&path))? {
            volumes.push(path.to_owned());
        }
    }
    Ok(volumes)
}

fn may_be_encrypted_volume(host: &Host, path: &str, has_entry: bool) -> Result<bool> {
    if let Some(volume) = VolumeHandle::find_by_path(host, path)?.map(|volume| volume.get_xml()).transpose()?.flatten()
    {
        return Ok(volume.has_path("target/encryption"));
    }
    let Some((parent, name)) = path.rsplit_once('/').filter(|_| directory::is_listable(path)) else { return Ok(false) };
    let is_pool_running = PoolHandle::find_by_file_path(host, path)?.map(|pool| pool.is_running()).transpose()?;
    // Stopping or undefining a pool unmounts it, which hides its files.
    let may_be_unmounted = is_pool_running.map_or(has_entry, |is_running| !is_running);
    let read_encryption =
        |file: &Element| (file.get_value("name") == Some(name)).then(|| file.has_path("target/encryption"));
    Ok(match directory::list_files(host, parent, read_encryption)? {
        ListingResult::Found(files) => files.into_iter().flatten().next().unwrap_or(may_be_unmounted),
        _ => may_be_unmounted,
    })
}

/// The remedy for a missing volume of `secret`, whose storage may be unmounted. Empty if no volume is missing.
pub fn format_missing_volume_advice(host: &Host, secret: &SecretHandle) -> Result<String> {
    for entry in list_entries(host, secret)? {
        let path = get_volume_usage(&entry).and_then(|usage| usage.strip_suffix(USAGE_SUFFIX)).unwrap_or_default();
        if directory::check_file_exists(host, path)? != Some(true) {
            let command = host.format_virsh_command(&["secret-undefine", entry.get_uuid()]);
            return Ok(format!(". `{path}` may only be unmounted; if it has been deleted, run `{command}`"));
        }
    }
    Ok(String::new())
}

/// Stores `secret_id` as the only secret of the volume at `path`, or deletes the volume's entry for `None`.
pub fn set_volume_secret(host: &Host, path: &str, secret_id: Option<SecretId>) -> Result<()> {
    let Some(secret_id) = secret_id else { return metadata_secret::delete_secret(host, derive_entry_uuid(path)) };
    let entry = metadata_secret::build_volume_metadata(
        &format!("{path}{USAGE_SUFFIX}"),
        &format!("{DESCRIPTION_PREFIX}{secret_id}"),
    );
    SecretHandle::define_secret(host, entry).map(drop)
}

/// Deletes the entries that deleted volumes of `secret` have left behind.
pub fn delete_entries(host: &Host, secret: &SecretHandle) -> Result<()> {
    list_entries(host, secret)?.iter().try_for_each(SecretHandle::undefine_secret)
}
