//! Seeds: small volumes that are generated from a few documents, which a guest reads at its first boot.

mod cloud_init;
mod combustion;
mod device;
mod ignition;
mod moves;
mod plain;

use anyhow::{Context, Result, ensure};
pub use cloud_init::CloudInitDisk;
pub use combustion::Combustion;
pub use ignition::Ignition;
use property_schema::{ChangeImpact, PartialInputs, PropertyObject, ValidationErrors};
use pulumi_provider::{Map, Value};

use super::volume::ownership::StoredVolume;
use super::volume::{Volume, creation, transfer};
use crate::framework::driver::Operation;
use crate::framework::executor::{PlannedUpdate, UpdatePlan};
use crate::framework::resource::{ReplacementStrategy, Resource, ResourceUpdate};
use crate::image::DiskFormat;
use crate::libvirt::{Host, LookupResult, ManagedVolume, OBJECT_NOT_FOUND, ObjectHandle, PoolHandle};
use crate::storage::definition::build_volume_definition;
use crate::storage::lookup::ResolvedVolume;
use crate::storage::record::VolumeRecord;
use crate::storage::usage::{DomainFilter, UsageGraph};
use crate::storage::{incomplete_marker, lookup};

const MAX_DOCUMENT_BYTES: usize = 16 << 20;

/// One kind of seed. Besides its documents it has `host`, `name`, `pool`, `path`, `poolId` and `identity`, under the
/// same keys as a `Volume`.
pub trait Seed: PropertyObject + 'static {
    const KIND: &'static str;
    const NAME_SUFFIX: &'static str;
    /// The inputs that the volume is generated from.
    const DOCUMENT_INPUTS: &'static [&'static str];
    /// Completes "the volume is no …", the error of an import.
    const FORMAT_DESCRIPTION: &'static str;
    /// Tells in the preview when a change takes effect in a guest.
    const LIVE_CHANGE_REASON: &'static str;

    /// Builds the image for `documents`. An upload cannot truncate a volume, so the image has at least `used_bytes`.
    fn build_image(name: &str, documents: &Map, used_bytes: usize) -> Result<Vec<u8>>;

    /// Returns the used byte count and the documents of `volume`, or `None` if it is not a seed of this kind.
    fn parse_image(host: &Host, volume: &ResolvedVolume) -> Result<Option<(u64, Map)>>;

    /// Explains how to apply `update` to a guest that has already booted.
    fn get_update_warning(update: &ResourceUpdate<Self>) -> Option<&'static str>;

    fn validate_create_inputs(_inputs: &PartialInputs<Self>, _errors: &mut ValidationErrors) {}

    fn validate_pool(_pool: &PoolHandle) -> Result<()> {
        Ok(())
    }

    fn remove_default_inputs(&mut self) {}
}

/// Returns the text property `name` of `seed`, or an empty string if it is unknown.
fn get_text_property(seed: &impl Seed, name: &str) -> String {
    seed.to_map().get(name).and_then(Value::as_text).unwrap_or_default().to_owned()
}

fn get_stored_volume<'a>(values: &'a Map, id: &'a str) -> StoredVolume<'a> {
    let get_text = |name| values.get(name).and_then(Value::as_text);
    let [pool_id, name, path] =
        [Volume::KEYS.pool_id, Volume::KEYS.name, Volume::KEYS.path].map(|name| get_text(name).unwrap_or_default());
    let identity = get_text(Volume::KEYS.identity);
    StoredVolume {
        id,
        pool_id,
        name,
        path,
        identity,
        origin: None,
        initial_mtime: None,
        has_declared_owner: false,
        blocking_guests: DomainFilter::Defined,
        is_stateful: false,
    }
}

impl<S: Seed> Resource for S {
    const KIND: &'static str = <S as Seed>::KIND;
    const IMPORT_ID_FORMATS: &'static str = lookup::IMPORT_FORMS;
    const NAME_SUFFIX: &'static str = <S as Seed>::NAME_SUFFIX;

    fn validate_inputs(seed: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        for (input, value) in seed.to_map() {
            if value.as_text().is_some_and(|text| text.len() > MAX_DOCUMENT_BYTES) {
                errors.add_error(input.as_str(), "is larger than 16 MiB; have the guest download large files");
            }
        }
    }

    fn validate_create_inputs(seed: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        <S as Seed>::validate_create_inputs(seed, errors);
    }

    fn classify_changes(update: &mut ResourceUpdate<Self>) {
        for input in S::DOCUMENT_INPUTS {
            update.diff.set_impact(*input, ChangeImpact::Live, S::LIVE_CHANGE_REASON);
        }
    }

    fn validate_update(host: &Host, update: &mut ResourceUpdate<Self>, errors: &mut ValidationErrors) -> Result<()> {
        // A file's id is its path, outside `/dev`.
        let may_be_device = !update.id.starts_with('/') || update.id.starts_with("/dev/");
        if let Some(input) = S::DOCUMENT_INPUTS.iter().find(|input| update.diff.has_change_at(**input))
            && may_be_device
            && !update.diff.has_impact(ChangeImpact::Replace)
            && let Some(volume) = ResolvedVolume::find_by_key(host, &update.id)?.filter(|volume| !volume.is_file())
            && let Err(error) = device::validate_capacity(
                &build_updated_image(update, &volume, update.current.to_map(), 0)?,
                volume.get_capacity("raw"),
            )
        {
            errors.add_error(*input, error.to_string());
        }
        Ok(())
    }

    fn can_take_over(host: &Host, id: &str) -> Result<bool> {
        moves::can_take_over(host, id)
    }

    fn get_replacement_strategy(update: &ResourceUpdate<Self>) -> ReplacementStrategy {
        creation::choose_replacement_order(update)
    }

    fn create_object(&self, operation: &Operation) -> Result<()> {
        let [pool, name] = [Volume::KEYS.pool, Volume::KEYS.name].map(|input| get_text_property(self, input));
        let pool = operation.host.with_upload_preconnect(|| lookup::get_running_pool(operation.host, &pool))?;
        S::validate_pool(&pool)?;
        if let Some(volume) = moves::reuse_or_delete_existing_seed(operation, &pool, &name)? {
            return update_reused_seed(self, operation.host, &volume);
        }
        let bytes = S::build_image(&name, &self.to_map(), 0)?;
        if pool.get_directory(operation.host)?.is_none() {
            let definition = build_volume_definition(&name, DiskFormat::Raw, device::choose_capacity(bytes.len()));
            let write = |volume: &_| device::write_padded_image(operation.host, volume, bytes);
            return creation::create_volume_with_content(operation, &pool, &definition, write);
        }
        let definition = build_volume_definition(&name, DiskFormat::Raw, 0);
        creation::create_volume_with_content(operation, &pool, &definition, |volume| {
            transfer::write_seed(operation.host, volume, bytes, 0)
        })
    }

    fn read_object(host: &Host, id: &str, previous: &Self) -> Result<LookupResult<(String, Self)>> {
        let previous = previous.to_map();
        let stored = get_stored_volume(&previous, id);
        stored.find_volume(host)?.try_map(|volume| {
            let parsed = if volume.get_probed_format() == "raw" { S::parse_image(host, &volume)? } else { None };
            let documents = parsed.map(|(_, documents)| documents);
            // An update would overwrite a volume that an import had mistaken for a seed.
            ensure!(
                documents.is_some() || !stored.pool_id.is_empty(),
                "the volume is no {}; import it as a Volume",
                S::FORMAT_DESCRIPTION
            );
            let location = [
                (Volume::KEYS.name, volume.handle.get_name()?),
                (Volume::KEYS.pool, volume.pool.get_name()?),
                (Volume::KEYS.path, volume.get_path().to_owned()),
                (Volume::KEYS.pool_id, volume.pool.get_uuid()?.to_string()),
            ];
            let mut found = documents.unwrap_or_default();
            found.extend(location.map(|(name, text)| (name.to_owned(), Value::Text(text))));
            found.extend(
                stored.get_identity(host, &volume).map(|id| (Volume::KEYS.identity.to_owned(), Value::Text(id))),
            );
            Ok((stored.get_id(&volume), Self::from_map(&found).context("its files are incomplete")?))
        })
    }

    fn plan_update<'a>(operation: &'a Operation, update: &'a ResourceUpdate<Self>) -> Result<PlannedUpdate<'a>> {
        if !update.diff.has_impact(ChangeImpact::Live) && !update.is_incomplete {
            return Ok(PlannedUpdate::with_no_steps());
        }
        let host = operation.host;
        if let Some(warning) = S::get_update_warning(update).filter(|_| update.diff.has_impact(ChangeImpact::Live)) {
            host.context.log_warning(warning);
        }
        let volume =
            get_stored_volume(&update.current.to_map(), &update.id).find_for_update(host)?.context(OBJECT_NOT_FOUND)?;
        let (used_bytes, documents) = parse_for_overwrite::<S>(host, &volume)?;
        let bytes = build_updated_image(update, &volume, documents, used_bytes)?;
        let mut plan = UpdatePlan::<ResolvedVolume>::default();
        plan.add_step("write_record", |volume| volume.record_first_use(host, "raw"));
        plan.add_commit();
        plan.add_step("write_seed", move |volume| overwrite_image(host, volume, bytes, used_bytes));
        if update.is_incomplete {
            plan.add_step("clear_marker", |volume| {
                incomplete_marker::delete_marker(host, &volume.pool, &volume.handle.get_name()?)
            });
        }
        Ok(plan.with_state(volume))
    }

    fn delete_object(&self, host: &Host, id: &str) -> Result<()> {
        let values = self.to_map();
        let stored = get_stored_volume(&values, id);
        match moves::is_shared_with_successor(host, id, stored.path)? {
            true => VolumeRecord::delete_record(host, stored.path),
            false => stored.delete_volume(host, true),
        }
    }

    fn exists_on_host(&self, host: &Host, _: &str) -> Result<bool> {
        lookup::has_pool(host, &get_text_property(self, Volume::KEYS.pool_id))
    }

    fn remove_default_inputs(&mut self) {
        <S as Seed>::remove_default_inputs(self);
    }

    fn register_with_run(host: &Host, update: &ResourceUpdate<Self>) {
        let identity = get_stored_volume(&update.current.to_map(), &update.id).identity.map(str::to_owned);
        let (urn, trusted_format) = (host.context.urn().to_owned(), Some(DiskFormat::Raw));
        host.set_managed_volume(
            &update.id,
            &get_text_property(&update.current, Volume::KEYS.path),
            ManagedVolume { urn, trusted_format, identity, is_created_in_this_run: false, exposed_bytes: None },
        );
    }
}

fn overwrite_image(host: &Host, volume: &ResolvedVolume, bytes: Vec<u8>, used_bytes: u64) -> Result<()> {
    match volume.is_file() {
        true => transfer::write_seed(host, &volume.handle, bytes, used_bytes),
        false => device::write_padded_image(host, &volume.handle, bytes),
    }
}

/// The used byte count and the documents of `volume`. A corrupt seed has no documents, and a disk is an error.
fn parse_for_overwrite<S: Seed>(host: &Host, volume: &ResolvedVolume) -> Result<(u64, Map)> {
    match S::parse_image(host, volume)? {
        Some(parsed) => Ok(parsed),
        None => ensure_not_a_disk(host, volume).map(|()| (volume.get_capacity("raw"), Map::new())),
    }
}

/// Builds the image that overwrites the `used_bytes` of `volume`. That of a device is padded when it is written.
fn build_replacement_image<S: Seed>(volume: &ResolvedVolume, documents: &Map, used_bytes: u64) -> Result<Vec<u8>> {
    S::build_image(&volume.handle.get_name()?, documents, if volume.is_file() { used_bytes.try_into()? } else { 0 })
}

/// Writes the documents of `seed` to the `volume` that a move has taken, unless it has them.
fn update_reused_seed<S: Seed>(seed: &S, host: &Host, volume: &ResolvedVolume) -> Result<()> {
    let (used_bytes, documents) = parse_for_overwrite::<S>(host, volume)?;
    let bytes = build_replacement_image::<S>(volume, &seed.to_map(), used_bytes)?;
    let is_current = build_replacement_image::<S>(volume, &documents, used_bytes).is_ok_and(|current| current == bytes);
    if is_current { Ok(()) } else { overwrite_image(host, volume, bytes, used_bytes) }
}

/// Builds the image of `volume` after `update`. `documents` are its current documents.
fn build_updated_image<S: Seed>(
    update: &ResourceUpdate<S>,
    volume: &ResolvedVolume,
    mut documents: Map,
    used_bytes: u64,
) -> Result<Vec<u8>> {
    documents.retain(|input, _| !update.diff.has_change_at(input.as_str()));
    documents.extend(update.desired.to_map());
    build_replacement_image::<S>(volume, &documents, used_bytes)
}

/// Fails if `volume` is now used as a disk. A corrupt seed may be overwritten, but a disk must not.
fn ensure_not_a_disk(host: &Host, volume: &ResolvedVolume) -> Result<()> {
    let graph = UsageGraph::load_graph(host, &[])?;
    let users = graph.find_volume_users(host, volume)?;
    let is_disk = volume.get_probed_format() != "raw"
        || !users.overlays.is_empty()
        || users.references.iter().any(|(_, reference)| reference.is_writable);
    ensure!(
        !is_disk,
        "`{}` was replaced outside Pulumi by a disk, so it was not overwritten. Run `pulumi state delete {}`, and give \
         this resource another `name`",
        volume.get_path(),
        shell_words::quote(host.context.urn())
    );
    Ok(())
}
