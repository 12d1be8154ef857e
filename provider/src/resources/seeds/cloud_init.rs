use anyhow::Result;
use property_schema::{PartialInputs, PropertyType, ValidationErrors};
use pulumi_provider::{Map, Value};

use super::{MAX_DOCUMENT_BYTES, Seed};
use crate::framework::resource::ResourceUpdate;
use crate::image::seed;
use crate::libvirt::Host;
use crate::storage::lookup::ResolvedVolume;
use crate::types::{Document, HostUri, Name, ObjectId};

/// The label by which cloud-init's NoCloud source finds the disk.
const LABEL: &str = "cidata";
/// The file name of each of `DOCUMENTS`.
const FILE_NAMES: [&str; 4] = ["user-data", "meta-data", "network-config", "vendor-data"];
/// A running guest's drive keeps its initial size, so the image is padded to leave space for updates.
const PADDING_BYTES: usize = 1 << 20;
/// The size of the first download, which covers nearly every seed image.
const INITIAL_READ_BYTES: u64 = 192 << 10;

/// A disk from which cloud-init configures a guest on its first boot. Attach it with a Domain's `cloudInitDiskId`.
///
/// An update rewrites the disk in place. A guest reads it at its next boot, and repeats its first-boot steps only if
/// the `instance-id` in `metaData` has changed.
#[derive(PropertyType)]
pub struct CloudInitDisk {
    #[property(free, unset = "the provider's `uri`")]
    host: Option<HostUri>,
    /// The name of the disk's volume in its pool.
    #[property(replace, keep, observed, unset = "the resource's name with a random suffix and `.iso`")]
    name: Option<Name>,
    /// The name or the id of the pool that contains the volume.
    #[property(replace, keep, observed, same_as = "poolId", default = "default")]
    pool: Option<ObjectId>,
    /// The user data: a `#cloud-config` document or a script.
    #[property(live, observed, secret)]
    user_data: Option<Document>,
    /// The instance metadata in YAML, such as `instance-id` and `local-hostname`.
    #[property(live, observed, secret, unset = "an `instance-id` that stays the same for the life of the disk")]
    meta_data: Option<Document>,
    /// The guest's network settings, in version 1 or 2 of cloud-init's format.
    #[property(live, observed, secret, unset = "none, and the guest uses DHCP")]
    network_config: Option<Document>,
    /// The vendor data. It has the format of `userData`, which overrides it.
    #[property(live, observed, secret)]
    vendor_data: Option<Document>,

    /// The volume's path on the hypervisor.
    #[property(output)]
    path: String,
    /// The id of the volume's pool.
    #[property(output)]
    pool_id: String,
    /// The identity in the volume's record on the host.
    #[property(private, stored_as = "__identity")]
    identity: Option<String>,
}

fn build_default_meta_data(name: &str) -> String {
    // A JSON string is a valid YAML string for any `name`.
    format!("instance-id: {}\n", serde_json::Value::from(name))
}

impl Seed for CloudInitDisk {
    const KIND: &'static str = "cloud-init disk";
    const NAME_SUFFIX: &'static str = ".iso";
    const DOCUMENT_INPUTS: &'static [&'static str] =
        &[Self::KEYS.user_data, Self::KEYS.meta_data, Self::KEYS.network_config, Self::KEYS.vendor_data];
    const FORMAT_DESCRIPTION: &'static str = "ISO image with the label `cidata`";
    const LIVE_CHANGE_REASON: &'static str = "guests read it at their next boot";

    fn build_image(name: &str, documents: &Map, min_length: usize) -> Result<Vec<u8>> {
        // cloud-init ignores a disk that lacks `user-data` or `meta-data`.
        let fallbacks = [Some(String::new()), Some(build_default_meta_data(name)), None, None];
        let texts = Self::DOCUMENT_INPUTS.iter().zip(fallbacks).map(|(input, fallback)| {
            documents.get(*input).and_then(Document::from_value).map(|text| text.0).or(fallback)
        });
        let texts: Vec<_> = texts.collect();
        let files = FILE_NAMES.into_iter().zip(&texts).filter_map(|(file, text)| Some((file, text.as_deref()?)));
        let mut image = seed::build_iso(LABEL, &files.collect::<Vec<_>>())?;
        image.resize(image.len().max(min_length).next_multiple_of(PADDING_BYTES), 0);
        Ok(image)
    }

    fn parse_image(host: &Host, volume: &ResolvedVolume) -> Result<Option<(u64, Map)>> {
        let mut image = volume.read_first_bytes(host, INITIAL_READ_BYTES)?;
        let is_plausible = |length: &u64| *length <= (FILE_NAMES.len() * MAX_DOCUMENT_BYTES + PADDING_BYTES) as u64;
        let Some(length) = seed::get_iso_length(&image, LABEL).filter(is_plausible) else { return Ok(None) };
        if length > INITIAL_READ_BYTES {
            image = volume.read_first_bytes(host, length)?;
        }
        let mut documents = Map::new();
        for (input, file) in Self::DOCUMENT_INPUTS.iter().zip(FILE_NAMES) {
            let Ok(text) = seed::read_file(&image, file) else { return Ok(None) };
            documents.extend(text.map(|text| (input.to_string(), Value::Text(text))));
        }
        Ok(Some((length, documents)))
    }

    fn validate_create_inputs(seed: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        const CLOUD_CONFIG_KEYS: [&str; 5] = ["ssh_authorized_keys:", "users:", "packages:", "runcmd:", "write_files:"];
        let Some(Document(text)) = &seed.user_data else { return };
        let has_header = text.trim_start().starts_with('#') || text.contains("Content-Type:");
        if !has_header && text.lines().any(|line| CLOUD_CONFIG_KEYS.iter().any(|key| line.starts_with(key))) {
            errors
                .add_error(Self::KEYS.user_data, "would be ignored by cloud-init; make `#cloud-config` its first line");
        }
    }

    fn get_update_warning(update: &ResourceUpdate<Self>) -> Option<&'static str> {
        (!update.diff.has_change_at(Self::KEYS.meta_data)).then_some(
            "a guest that has booted from this disk will not repeat its first-boot steps; to have it do so at its \
             next boot, set a new `instance-id` in `metaData`",
        )
    }

    fn remove_default_inputs(&mut self) {
        let default = build_default_meta_data(self.name.as_deref().unwrap_or_default());
        self.meta_data.take_if(|text| text.0 == default);
        self.user_data.take_if(|text| text.is_empty());
    }
}
