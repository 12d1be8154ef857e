//! The persistent record of a volume on its hypervisor: its identity, its format and its owner.
//!
//! libvirt stores no metadata for a volume, and probes its format from bytes that a guest can write. So the record is
//! the JSON description of a metadata secret, whose UUID is derived from the volume's path.

use anyhow::{Context, Result};
use property_schema::PropertyType;
use serde::Deserialize;
use serde_json::json;
use uuid::Uuid;

use super::metadata_secret;
use super::moves::content::ContentId;
use super::moves::{MoveOrigin, MoveTarget};
use super::usage::{lock_record, normalize_path};
use crate::image::DiskFormat;
use crate::libvirt::{Host, SecretHandle};

/// Appended to a volume's path, it forms an impossible path, so libvirt never uses a record as a passphrase.
const USAGE_SUFFIX: &str = "/pulumi-record";

#[derive(Clone, PartialEq)]
pub struct VolumeRecord {
    /// A random id, also stored in the owner's state. It distinguishes the volume from a later one at the same path.
    pub identity: String,
    /// The URN of the resource.
    pub owner: String,
    /// False for a volume that existed before its record.
    pub is_created: bool,
    pub format: DiskFormat,
    pub backing_path: Option<String>,
    /// The size of a raw volume when it was recorded. A smaller file with an image header is a different file, and
    /// a larger device has been extended manually.
    pub raw_bytes: u64,
    /// The file that a guest was writing instead of this volume when the provider detached the disk.
    pub detached_layer: Option<String>,
    /// The start time of the run that added its Volume to the stack, in milliseconds since the epoch. Zero for a seed
    /// and for a volume that existed before its record.
    pub managed_since: u64,
    /// The start time of the last run that declared it and added another Volume.
    pub declared_at: u64,
    /// The URN of the Volume that may be this one after a rename. It is set when a delete is refused for that reason.
    pub successor: Option<String>,
    pub moved_from: Option<MoveOrigin>,
    pub moved_to: Option<MoveTarget>,
    pub content: Option<ContentId>,
}

/// How a record relates to a resource's state.
#[derive(Clone, Copy, PartialEq)]
pub enum Ownership {
    Owned,
    /// The resource's volume has been deleted, and another resource has created one at its path.
    Foreign,
    /// Neither the record nor the state shows whether it is the same volume.
    Contested,
}

fn format_usage_name(path: &str) -> String {
    format!("{}{USAGE_SUFFIX}", normalize_path(path))
}

fn derive_record_uuid(path: &str) -> Uuid {
    SecretHandle::derive_uuid(&format_usage_name(path))
}

/// The stack and the project of `urn`.
pub fn get_stack_and_project(urn: &str) -> Vec<&str> {
    urn.split("::").take(2).collect()
}

impl VolumeRecord {
    pub fn new(owner: &str, format: DiskFormat, is_created: bool) -> Self {
        let (identity, owner) = (Uuid::new_v4().to_string(), owner.to_owned());
        Self {
            identity,
            owner,
            is_created,
            format,
            backing_path: None,
            raw_bytes: 0,
            detached_layer: None,
            managed_since: 0,
            declared_at: 0,
            successor: None,
            moved_from: None,
            moved_to: None,
            content: None,
        }
    }

    /// `None` also if the host's secret driver is unavailable.
    pub fn read_record(host: &Host, path: &str) -> Result<Option<Self>> {
        let secret = metadata_secret::find_secret(host, derive_record_uuid(path))?;
        let parse_record = |secret: SecretHandle| {
            Self::from_json(secret.definition.get_value("description").unwrap_or_default()).with_context(|| {
                format!(
                    "the record of `{path}` is invalid; remove it with `virsh secret-undefine {}`",
                    secret.get_uuid()
                )
            })
        };
        secret.map(parse_record).transpose()
    }

    /// The paths of all volumes that have a record.
    pub fn list_paths(host: &Host) -> Result<Vec<String>> {
        let names = SecretHandle::ignore_if_unavailable(host, SecretHandle::list_usage_names(host))?;
        Ok(names.iter().flatten().filter_map(|name| name.strip_suffix(USAGE_SUFFIX)).map(str::to_owned).collect())
    }

    /// The host's valid records, each with its volume's path.
    pub fn list_records(host: &Host) -> Result<Vec<(String, Self)>> {
        let secrets = SecretHandle::list_by_usage_name(host, |name| name.ends_with(USAGE_SUFFIX))?;
        let parse_record = |secret: &SecretHandle| {
            let path = secret.get_usage()?.1.strip_suffix(USAGE_SUFFIX)?;
            Some((path.to_owned(), Self::from_json(secret.definition.get_value("description")?)?))
        };
        Ok(secrets.iter().filter_map(parse_record).collect())
    }

    /// Applies `modify` to the current record under a lock, and writes the result unless that is `None`.
    pub fn update_record(host: &Host, path: &str, modify: impl FnOnce(Option<Self>) -> Option<Self>) -> Result<()> {
        let _lock = lock_record(host, path)?;
        modify(Self::read_record(host, path)?).map_or(Ok(()), |record| record.write_record(host, path).map(drop))
    }

    /// Like [`Self::update_record`], but fails if the host rejects the record.
    pub fn update_required_record(
        host: &Host,
        path: &str,
        modify: impl FnOnce(Option<Self>) -> Option<Self>,
    ) -> Result<()> {
        let _lock = lock_record(host, path)?;
        modify(Self::read_record(host, path)?).map_or(Ok(()), |record| record.write_required_record(host, path))
    }

    pub fn find_secret(host: &Host, path: &str) -> Result<Option<SecretHandle>> {
        SecretHandle::find_by_uuid(host, derive_record_uuid(path))
    }

    fn define_secret(&self, host: &Host, path: &str) -> Result<()> {
        let secret = metadata_secret::build_volume_metadata(&format_usage_name(path), &self.to_json().to_string());
        SecretHandle::define_secret(host, secret).map(drop)
    }

    /// For the state of a move, without which a later step could delete the only copy of the data.
    pub fn write_required_record(&self, host: &Host, path: &str) -> Result<()> {
        self.define_secret(host, path).with_context(|| {
            format!("cannot write the record of `{path}` on {}; check that libvirt can store secrets there", host.uri)
        })
    }

    /// Warns and returns false if the host rejects the record.
    pub fn write_record(&self, host: &Host, path: &str) -> Result<bool> {
        match self.define_secret(host, path) {
            Err(error) if !host.was_connection_lost() => {
                host.context
                    .log_warning(&format!("other stacks cannot tell the owner and format of `{path}`: {error}"));
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    pub fn delete_record(host: &Host, path: &str) -> Result<()> {
        metadata_secret::delete_secret(host, derive_record_uuid(path))
    }

    pub fn format_removal_command(host: &Host, path: &str) -> String {
        host.format_virsh_command(&["secret-undefine", &derive_record_uuid(path).to_string()])
    }

    /// Whether the owner is the resource of this request. If a move links the volume to that resource (`is_linked`), the
    /// owner may be its URN from before an alias.
    pub fn has_requester_as_owner(&self, host: &Host, is_linked: bool) -> bool {
        self.owner == host.context.urn() || (is_linked && !host.is_resource_declared(&self.owner))
    }

    /// `identity` comes from the state of the resource `urn`. State that predates the record has none.
    pub fn get_ownership(&self, urn: &str, identity: Option<&str>) -> Ownership {
        match identity {
            Some(identity) if identity == self.identity => Ownership::Owned,
            // A provider version without records drops the identity from the state.
            None if self.is_created && urn == self.owner => Ownership::Contested,
            _ if self.is_created => Ownership::Foreign,
            None if get_stack_and_project(urn) == get_stack_and_project(&self.owner) => Ownership::Owned,
            _ => Ownership::Contested,
        }
    }

    fn to_json(&self) -> serde_json::Value {
        let mut fields = json!({
            "identity": self.identity,
            "owner": self.owner,
            "created": self.is_created,
            "format": self.format.to_string(),
            "backingPath": self.backing_path,
            "rawBytes": self.raw_bytes,
            "detachedLayer": self.detached_layer,
            "managedSince": self.managed_since,
            "declaredAt": self.declared_at,
            "successor": self.successor,
        });
        let optional_fields = [
            ("movedFrom", json!(self.moved_from)),
            ("movedTo", json!(self.moved_to)),
            ("content", json!(self.content)),
        ];
        for (name, value) in optional_fields.into_iter().filter(|(_, value)| !value.is_null()) {
            fields[name] = value;
        }
        fields
    }

    fn from_json(text: &str) -> Option<Self> {
        let fields: serde_json::Value = serde_json::from_str(text).ok()?;
        let get_text = |name: &str| fields[name].as_str().map(str::to_owned);
        Some(Self {
            identity: get_text("identity")?,
            owner: get_text("owner")?,
            is_created: fields["created"].as_bool()?,
            format: DiskFormat::from_value(&fields["format"].as_str()?.into())?,
            backing_path: get_text("backingPath"),
            raw_bytes: fields["rawBytes"].as_u64()?,
            detached_layer: get_text("detachedLayer"),
            managed_since: fields["managedSince"].as_u64().unwrap_or_default(),
            declared_at: fields["declaredAt"].as_u64().unwrap_or_default(),
            successor: get_text("successor"),
            moved_from: Deserialize::deserialize(&fields["movedFrom"]).ok()?,
            moved_to: Deserialize::deserialize(&fields["movedTo"]).ok()?,
            content: Deserialize::deserialize(&fields["content"]).ok()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWNER: &str = "urn:pulumi:prod::db::libvirt:index/volume:Volume::data";

    #[test]
    fn stored_json_round_trips_and_uuid_is_stable() {
        let stored = r#"{"identity":"1","owner":"urn","created":true,"format":"qcow2","backingPath":"/base","rawBytes":0,"detachedLayer":"/top","managedSince":1,"declaredAt":2,"successor":"new"}"#;
        assert_eq!(VolumeRecord::from_json(stored).unwrap().to_json().to_string(), stored);
        let uuid = derive_record_uuid("/pool//data");
        assert_eq!(uuid, SecretHandle::derive_uuid("/pool/data/pulumi-record"));
    }

    #[test]
    fn ownership_is_determined_by_identity_then_by_stack() {
        let [created, adopted] = [true, false].map(|is_created| VolumeRecord::new(OWNER, DiskFormat::Raw, is_created));
        let other_stack = OWNER.replace("prod", "test");
        assert!(created.get_ownership(&other_stack, Some(&created.identity)) == Ownership::Owned);
        assert!(created.get_ownership(OWNER, Some("earlier")) == Ownership::Foreign);
        assert!(created.get_ownership(OWNER, None) == Ownership::Contested);
        assert!(created.get_ownership(&other_stack, None) == Ownership::Foreign);
        assert!(adopted.get_ownership(&OWNER.replace("data", "renamed"), None) == Ownership::Owned);
        assert!(adopted.get_ownership(&other_stack, None) == Ownership::Contested);
    }
}
