//! The creation settings of a volume other than its content: permissions, encryption and `extraXml`.

use anyhow::{Context, Result, bail};
use property_schema::{PartialInputs, PropertyObject, PropertyType, ValidationErrors};
use pulumi_provider::Path;

use super::upload::Download;
use super::{Volume, creation};
use crate::framework::extra_xml;
use crate::framework::extra_xml::Definition;
use crate::image::DiskFormat;
use crate::libvirt::{Host, OBJECT_NOT_FOUND, PoolHandle};
use crate::storage::definition::build_volume_definition;
use crate::storage::settings::{SecretId, StoragePermissions};
use crate::storage::{access, keyring, pool_constraints};
use crate::types::HostUri;
use crate::xml;
use crate::xml::{Element, Fragment};

/// LUKS encryption. The hypervisor decrypts the volume, and the guest sees an unencrypted disk.
#[derive(PropertyType)]
pub struct VolumeEncryption {
    /// The id of the Secret with the passphrase.
    #[property(part, observed)]
    pub(super) secret_id: SecretId,
}

pub(super) fn validate_inputs(volume: &PartialInputs<Volume>, errors: &mut ValidationErrors) {
    let reserved_xpaths = ["key", "capacity", "backingStore", "target/path", "target/format", "target/encryption"];
    extra_xml::validate_fragment(volume.extra_xml.as_ref(), "volume", &reserved_xpaths, errors);
    let read_inputs = |definition: &Element| {
        let permissions =
            definition.find_all("target/permissions").into_iter().filter_map(xml::read_object::<StoragePermissions>);
        permissions.map(|permissions| (Volume::KEYS.permissions.to_owned(), permissions.to_value())).collect()
    };
    let build_base = |volume: &Volume| volume.build_base_definition(DiskFormat::Raw, 0);
    extra_xml::validate_no_overrides(&**volume, volume.extra_xml.as_ref(), build_base, read_inputs, errors);
    if volume.to_map().contains_key(Volume::KEYS.source) && volume.encryption.is_some() {
        errors.add_error(
            Volume::KEYS.encryption,
            "cannot be set together with `source`, whose data would be copied unencrypted. Put the image into a separate \
             Volume, and set this one's `baseVolumeId` or `cloneFrom` to that",
        );
    }
}

/// Rejects the settings that writing the volume's content would overwrite or fail on.
pub(super) fn validate_create_inputs(volume: &PartialInputs<Volume>, errors: &mut ValidationErrors) {
    let is_set = |input| volume.to_map().contains_key(input) || volume.is_unresolved(input);
    let has_uri = |id: &String| matches!(HostUri::split_qualified_id(id), Ok((Some(_), _)));
    let upload_input = match volume.clone_from.as_ref().is_some_and(has_uri) {
        true => Some("a URI in `cloneFrom`"),
        false => is_set(Volume::KEYS.source).then_some("`source`"),
    };
    if let Some((Fragment(fragment), input)) = volume.extra_xml.as_ref().zip(upload_input) {
        // With larger clusters, tables of the empty file would also remain in the image's holes.
        for xpath in
            ["target/clusterSize", "target/compat", "target/features"].iter().filter(|xpath| fragment.has_path(xpath))
        {
            let reason = format!(
                "cannot set `{xpath}` together with {input}, whose image is uploaded unchanged. Put the image into a \
                 separate Volume, and set this one's `cloneFrom` to that"
            );
            errors.add_error(Volume::KEYS.extra_xml, reason);
        }
    }
    if (is_set(Volume::KEYS.source) || is_set(Volume::KEYS.clone_from))
        && volume.extra_xml.as_ref().is_some_and(|Fragment(fragment)| fragment.has_path("allocation"))
    {
        errors.add_error(
            Volume::KEYS.extra_xml,
            "cannot set `allocation` for an image or a copy, which is written sparse; remove it",
        );
    }
    if (is_set(Volume::KEYS.clone_from) || volume.download == Some(Download::Host))
        && volume.permissions.as_ref().is_some_and(StoragePermissions::is_read_only)
    {
        let path = Path::from(Volume::KEYS.permissions).with_field(StoragePermissions::KEYS.mode);
        errors.add_error(path, "must let QEMU write the copy on the host; use one such as `0644`");
    }
}

impl Volume {
    /// Empty if `name` is unknown.
    pub(super) fn get_volume_name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    /// The definition of a new volume with these settings.
    pub(super) fn build_definition(&self, format: DiskFormat, capacity: u64) -> Element {
        Definition::new(&self.build_base_definition(format, capacity), self.extra_xml.as_ref()).xml
    }

    /// The definition without `extraXml`.
    fn build_base_definition(&self, format: DiskFormat, capacity: u64) -> Element {
        let mut volume = build_volume_definition(self.get_volume_name(), format, capacity);
        if let Some(permissions) = &self.permissions {
            volume.get_or_insert("target").append_child(xml::render_object(permissions, Element::new("permissions")));
        }
        if let Some(encryption) = &self.encryption {
            volume.get_or_insert("target").append_child(access::build_luks_encryption(encryption.secret_id));
        }
        if self.extra_xml.is_some() {
            volume.set_attribute(creation::VALIDATE_ATTRIBUTE, "");
        }
        volume
    }

    /// Validates the settings against `pool`, calls `create_volume`, and stores the keyring entry of an encrypted volume.
    pub(super) fn create_with_settings(
        &self,
        host: &Host,
        pool: &PoolHandle,
        create_volume: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.reject_file_only_inputs(host, pool)?;
        let Some(encryption) = &self.encryption else { return create_volume() };
        encryption.secret_id.require_secret(host, "volume")?;
        create_volume()?;
        let volume = pool.find_volume(self.get_volume_name())?.context(OBJECT_NOT_FOUND)?;
        encryption.write_keyring_entry(host, &volume.get_path()?)
    }
}

impl VolumeEncryption {
    pub(super) fn write_keyring_entry(&self, host: &Host, path: &str) -> Result<()> {
        self.secret_id.require_secret(host, "volume")?;
        keyring::set_volume_secret(host, path, Some(self.secret_id))
    }
}

impl Volume {
    /// Rejects the inputs that require a file, if `pool` is not file-based.
    pub(super) fn reject_file_only_inputs(&self, host: &Host, pool: &PoolHandle) -> Result<()> {
        let Some(pool_type) =
            pool_constraints::get_pool_type(host, pool)?.filter(|pool_type| !pool_type.is_file_based())
        else {
            return Ok(());
        };
        let file_only_inputs = [
            (Self::KEYS.base_volume_id, self.base_volume_id.is_some()),
            (Self::KEYS.format, self.format == Some(DiskFormat::Qcow2)),
            (Self::KEYS.encryption, self.encryption.is_some()),
            // udev would reset them at the next boot.
            (Self::KEYS.permissions, self.permissions.is_some()),
        ];
        match file_only_inputs.into_iter().find(|(_, is_set)| *is_set) {
            Some((input, _)) => bail!(
                "`{input}`: a pool of type `{pool_type}` supports only unencrypted raw volumes; remove it, or set `pool` to a \
                 file-based pool"
            ),
            None => Ok(()),
        }
    }
}
