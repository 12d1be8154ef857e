//! Looks up a volume on its host, independently of its content.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use property_schema::Scalar;
use uuid::Uuid;

use super::record::VolumeRecord;
use super::settings::SecretId;
use super::{access, incomplete_marker, keyring, usage, volume_ids};
use crate::libvirt::{Host, LookupResult, ObjectHandle, PoolHandle, VolumeHandle};
use crate::types::ObjectId;
use crate::xml::Element;

pub const IMPORT_FORMS: &str = "its key or path, `pool/name`, or its name if that is unique among all pools";

pub struct ResolvedVolume {
    pub handle: VolumeHandle,
    pub pool: PoolHandle,
    pub definition: Element,
    /// Its `<source>` in a guest's definition, unless its pool is of a type that cannot be attached.
    pub source: Option<Element>,
    /// The secret with its passphrase, if it is encrypted.
    pub secret: Option<SecretId>,
    pub record: Option<VolumeRecord>,
    /// Its record belongs to an earlier file at the same path.
    pub is_replaced: bool,
}

impl ResolvedVolume {
    pub fn from_handle(host: &Host, handle: Option<VolumeHandle>) -> Result<Option<Self>> {
        let Some(handle) = handle else { return Ok(None) };
        let key = handle.get_key()?;
        let read_volume = || host.join_if_high_latency(|| handle.get_xml(), || Ok(handle.get_pool()));
        // A file's key is its path.
        let ((definition, pool), record) =
            host.join_if_high_latency(read_volume, || VolumeRecord::read_record(host, &key))?;
        let Some(definition) = definition else { return Ok(None) };
        let (pool, path) = (pool?, definition.get_value("target/path").unwrap_or_default());
        let record = if path == key { record } else { VolumeRecord::read_record(host, path)? };
        let source = access::build_volume_source(&definition, &pool)?;
        let mut volume = Self { source, secret: None, record, is_replaced: false, pool, handle, definition };
        volume.is_replaced = volume.detect_replacement(host)?;
        if volume.has_luks_header() {
            let defined_secret =
                volume.definition.get_value("target/encryption/secret/@uuid").and_then(|id| SecretId::parse(id).ok());
            volume.secret = keyring::find_volume_secret(host, volume.get_path())?.or(defined_secret);
        }
        Ok(Some(volume))
    }

    pub fn find_by_key(host: &Host, key: &str) -> Result<Option<Self>> {
        Self::from_handle(host, VolumeHandle::find_by_key(host, key)?)
    }

    pub fn find_by_path(host: &Host, path: &str) -> Result<Option<Self>> {
        Self::from_handle(host, VolumeHandle::find_by_path(host, path)?)
    }

    /// The volume `id` that another resource references in the input `input_name`.
    pub fn resolve_reference(host: &Host, id: &str, input_name: &str) -> Result<Self> {
        let volume = Self::find_by_import_id(host, id)?.with_context(|| {
            format!(
                "`{input_name}`: no running pool of {} has a volume with the id `{id}`; pass a volume's `id`",
                host.uri
            )
        })?;
        volume.reject_incomplete_move()?;
        volume.reject_foreign_volume(host).map(|()| volume)
    }

    /// If `pool_id`, the volume's last known pool, is a UUID, `id` is a key. Otherwise `id` is in any import form.
    pub fn find_by_id(host: &Host, id: &str, pool_id: &str) -> Result<LookupResult<Self>> {
        let Ok(pool_id) = pool_id.parse::<Uuid>() else { return Ok(Self::find_by_import_id(host, id)?.into()) };
        // A ZFS volume's key is its path until the pool's next refresh.
        let find_by_key_or_path = || match Self::find_by_key(host, id)? {
            None if id.starts_with("/dev/") => Self::find_by_path(host, id),
            found => Ok(found),
        };
        if let Some(volume) = find_by_key_or_path()? {
            return Ok(LookupResult::Found(volume));
        }
        let pool = match PoolHandle::find_by_uuid(host, pool_id)? {
            Some(pool) => Some(pool),
            None => PoolHandle::find_by_file_path(host, id)?,
        };
        let Some(pool) = pool else {
            let reason = "its pool is no longer defined, and its file may remain. Define the pool again, or remove \
                the volume from the state with `pulumi state delete`";
            return Ok(LookupResult::Unavailable(reason.into()));
        };
        if !pool.is_running()? {
            let name = pool.get_name()?;
            return Ok(LookupResult::Unavailable(format!(
                "its pool `{name}` is stopped; start it with `virsh pool-start`"
            )));
        }
        if let Err(error) = pool.refresh_pool(host) {
            return if host.was_connection_lost() {
                Err(error)
            } else {
                Ok(LookupResult::Unavailable(format!("{error:#}")))
            };
        }
        // A create call that got no response has stored only the name.
        let by_name = if id.contains('/') { None } else { pool.find_volume(id)? };
        Ok(find_by_key_or_path()?.map_or_else(|| Self::from_handle(host, by_name), |volume| Ok(Some(volume)))?.into())
    }

    fn find_by_import_id(host: &Host, id: &str) -> Result<Option<Self>> {
        let mut candidates = volume_ids::find_matching_volumes(host, id)?;
        ensure!(candidates.len() < 2, "several pools have a volume named `{id}`; write it as `pool/{id}`");
        // This stack's state already records which of its own volumes are incomplete.
        for volume in candidates.iter().filter(|volume| host.get_managed_volume(volume.get_key()).is_none()) {
            incomplete_marker::reject_incomplete_volume(host, &volume.pool, &volume.handle)?;
        }
        Ok(candidates.pop())
    }

    pub fn get_key(&self) -> &str {
        self.definition.get_value("key").unwrap_or_default()
    }

    pub fn get_path(&self) -> &str {
        self.definition.get_value("target/path").unwrap_or_default()
    }

    pub fn get_mtime(&self) -> Option<&str> {
        self.definition.get_value("target/timestamps/mtime").filter(|_| self.is_file())
    }

    pub fn is_block_device(&self) -> bool {
        self.definition.get_value("@type") == Some("block")
    }

    pub fn is_file(&self) -> bool {
        self.definition.get_value("@type") == Some("file")
    }

    /// In a raw volume, a guest may have written the header.
    pub fn has_luks_header(&self) -> bool {
        self.definition.get_value("target/encryption/@format") == Some("luks")
    }

    /// True also if its secret is unknown, unless the volume is raw: a guest may then have written the LUKS header.
    pub fn is_encrypted(&self, host: &Host) -> Result<bool> {
        Ok(self.secret.is_some() || (self.has_luks_header() && self.get_format(host)? != "raw"))
    }

    /// The format that libvirt has probed. An ISO image is raw data to a guest.
    pub fn get_probed_format(&self) -> &str {
        match self.definition.get_value("target/format/@type") {
            Some(format) if format != "iso" && !self.is_block_device() => format,
            _ => "raw",
        }
    }

    /// The virtual size in bytes, when the volume is opened as `format`.
    pub fn get_capacity(&self, format: &str) -> u64 {
        let read_size = |name| self.definition.get_value(name)?.parse().ok();
        read_size("physical")
            .filter(|_| format == "raw" && self.secret.is_none())
            .or(read_size("capacity"))
            .unwrap_or_default()
    }

    /// The locations under which the usage graph lists this volume, excluding links.
    pub fn list_locations(&self) -> Result<BTreeSet<String>> {
        let by_name = format!("{}/{}", self.pool.get_name()?, self.handle.get_name()?);
        let locations = [
            Some(self.get_path().to_owned()),
            self.source.as_ref().and_then(access::get_source_location),
            Some(by_name),
        ];
        Ok(locations.iter().flatten().map(|location| usage::normalize_path(location)).collect())
    }
}

pub fn has_pool(host: &Host, pool_id: &str) -> Result<bool> {
    Ok(PoolHandle::find_by_uuid_or_name(host, pool_id)?.is_some())
}

pub fn get_running_pool(host: &Host, id: &str) -> Result<PoolHandle> {
    let id = ObjectId::parse(id).map_err(|reason| anyhow!("`pool` {reason}"))?;
    let name = id.resolve_on_host(&host.uri, PoolHandle::KIND)?;
    // A single call both finds the pool and shows that it is running.
    if let Some(pool) = PoolHandle::list_running_pools(host)?.into_iter().find(|pool| pool.has_uuid_or_name(name)) {
        return Ok(pool);
    }
    ensure!(
        PoolHandle::find_by_uuid_or_name(host, name)?.is_none(),
        "the pool `{name}` is stopped; set its `running`, or run `virsh pool-start`"
    );
    bail!(
        "{} has no pool `{name}`. Set `pool` to one that it has, or declare a `Pool` with `name: \"{name}\"` and a \
         `path` such as \"/var/lib/libvirt/images\", and set `pool` to that Pool's `name`",
        host.uri
    )
}
