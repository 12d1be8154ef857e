mod builder;
mod clone;
mod clone_source;
pub mod creation;
mod declarations;
mod deletion;
mod extended_device;
pub mod moves;
mod overlay;
pub mod ownership;
mod read;
mod renames;
mod resize;
mod settings;
mod staging;
pub mod transfer;
mod upload;

use anyhow::{Context, Result};
pub use clone::journal::end_abandoned_backups;
use ownership::StoredVolume;
use property_schema::{Change, ChangeImpact, PartialInputs, PropertyObject, PropertyType, ValidationErrors};
use pulumi_provider::DiffKind;
use renames::Origin;
use settings::VolumeEncryption;
use upload::Download;

use crate::framework::driver::Operation;
use crate::framework::driver::moves::find_predecessor;
use crate::framework::executor::{PlannedUpdate, UpdatePlan};
use crate::framework::resource::{ReplacementStrategy, Resource, ResourceUpdate};
use crate::image::{Checksum, DiskFormat, Headers, Source};
use crate::libvirt::{Host, LookupResult, ManagedVolume, OBJECT_NOT_FOUND};
use crate::storage::lookup::ResolvedVolume;
use crate::storage::settings::StoragePermissions;
use crate::storage::usage::{DefinitionKind, DomainFilter, UsageGraph};
use crate::storage::{backing_chain, lookup, pool_constraints, usage, volume_ids};
use crate::types::{HostUri, Name, ObjectId, Size};
use crate::xml::Fragment;

/// A disk: empty, created from an image, or a clone or an overlay of another volume.
///
/// No change of an input loses its data. A new `host`, `pool`, `name` or `format` moves it with its content, also under a
/// running guest. A change that would recreate it is refused, unless it is `disposable`.
#[derive(PropertyType)]
pub struct Volume {
    /// The hypervisor: a libvirt URI, or `[user@]name[:port]` for SSH. A different one moves the volume with its content.
    #[property(migrate, unset = "the provider's `uri`")]
    host: Option<HostUri>,
    /// The volume's name in its pool.
    #[property(migrate, keep, observed, unset = "the resource's name with a random suffix and `.img`")]
    name: Option<Name>,
    /// The name or the id of the pool that contains it.
    #[property(migrate, keep, observed, same_as = "poolId", default = "default")]
    pool: Option<ObjectId>,
    /// The size of the disk, such as `20GiB`. Increasing it resizes the volume, also under a running guest. It never
    /// shrinks.
    #[property(live, keep, observed, unset = "that of the image or the base; an empty volume needs one")]
    size: Option<Size>,
    #[property(
        migrate,
        keep,
        observed,
        unset = "that of the image, else `qcow2` in a file-based pool, and `raw` in any other"
    )]
    format: Option<DiskFormat>,
    /// The image to create it from: an HTTP(S) URL, or a path on the machine that runs Pulumi. It is raw or qcow2, and
    /// may be compressed with gzip, xz, zstd or bzip2. It is read once, so a new version of an image is a new Volume.
    #[property(replace, at_creation, one_of = "content")]
    source: Option<Source>,
    /// The id of the backing volume of this overlay. The overlay stores only what differs from its backing file.
    #[property(replace, observed, one_of = "content")]
    base_volume_id: Option<String>,
    /// The volume to clone: a volume's id, `pool/name`, or the path of a raw or qcow2 file, which need not be in a pool.
    /// With `URI#` in front, it is on that hypervisor. The clone has what the original's guest sees at one instant,
    /// also while that runs, and does not depend on the original.
    #[property(replace, at_creation, one_of = "content")]
    clone_from: Option<String>,
    /// The checksum of `source`, as it is downloaded: `sha256:…`, `sha512:…`, or the URL of a checksum file.
    #[property(replace, at_creation)]
    checksum: Option<Checksum>,
    #[property(free, at_creation, default = "client")]
    download: Option<Download>,
    /// HTTP headers for `source`, such as `Authorization`. They are sent only to its origin, also for a checksum file.
    #[property(free, at_creation, secret)]
    headers: Option<Headers>,
    /// The owner and mode of its file. libvirt sets them only when it creates the file.
    #[property(replace, at_creation)]
    permissions: Option<StoragePermissions>,
    /// Encrypts an empty volume, a clone or an overlay with LUKS, in a file-based pool. A Domain unlocks it with no further
    /// input.
    #[property(replace, observed)]
    encryption: Option<VolumeEncryption>,
    /// A fragment of libvirt XML, for settings that have no input, such as a cluster size. It is merged over what the
    /// other inputs produce, and applies only when the volume is created.
    #[property(replace, at_creation)]
    extra_xml: Option<Fragment>,
    /// Allows changes that recreate the volume and lose its data, and its deletion under a stopped guest.
    #[property(free, default = "false")]
    disposable: bool,

    /// Its path on the hypervisor.
    #[property(output)]
    path: String,
    /// The id of its pool.
    #[property(output)]
    pool_id: String,
    /// The size of the disk as a guest sees it.
    #[property(output)]
    capacity_bytes: u64,
    /// Its image was only partially written, and the volume could not be removed.
    #[property(private, stored_as = "__incomplete")]
    is_incomplete: bool,
    /// It has a LUKS header, and no known secret unlocks it.
    #[property(private, stored_as = "__locked")]
    is_locked: bool,
    /// The identity of its `VolumeRecord` on the host.
    #[property(private, stored_as = "__identity")]
    identity: Option<String>,
    /// The start time of the run that first created or imported this resource, in milliseconds since the epoch.
    #[property(private, stored_as = "__managedSince")]
    managed_since: Option<u64>,
    /// The modification time of its file as the provider created it.
    #[property(private, stored_as = "__initialMtime")]
    initial_mtime: Option<String>,
    /// The capacity of a device before an extension that a refresh has seen, until `size` is raised.
    #[property(private, stored_as = "__exposedBytes")]
    exposed_bytes: Option<u64>,
    /// The other hosts that mounted its directory when it was created. Their URIs may be other resources' secrets.
    #[property(private, secret, stored_as = "__sharingHosts")]
    sharing_hosts: Option<Vec<HostUri>>,
    /// The capacity that a move gave it, which exceeds `size` if it has ever been on a device.
    #[property(private, stored_as = "__movedCapacity")]
    moved_capacity: Option<u64>,
    /// At the last read, its guest had yet to complete its move.
    #[property(private, stored_as = "__awaitsGuest")]
    awaits_guest: bool,
    /// It was imported as the old volume of a move, and its record does not show that yet.
    #[property(private, stored_as = "__lacksImportMark")]
    lacks_import_mark: bool,
}

impl Volume {
    fn to_stored_volume<'a>(&'a self, id: &'a str) -> StoredVolume<'a> {
        StoredVolume {
            id,
            pool_id: &self.pool_id,
            name: self.name.as_deref().unwrap_or_default(),
            path: &self.path,
            identity: self.identity.as_deref(),
            origin: Some(Origin {
                is_clone: self.clone_from.is_some(),
                managed_since: self.managed_since.unwrap_or(0),
            }),
            initial_mtime: self.initial_mtime.as_deref(),
            has_declared_owner: self.permissions.as_ref().is_some_and(StoragePermissions::has_owner_or_group),
            blocking_guests: if self.disposable { DomainFilter::Running } else { DomainFilter::Defined },
            is_stateful: !self.disposable && !self.is_incomplete,
        }
    }

    /// Whether `update` declares an imported volume as raw, so that its probed qcow2 header is guest data.
    fn is_format_correction(update: &ResourceUpdate<Self>) -> bool {
        update.is_imported
            && update.current.identity.is_none()
            && update.current.base_volume_id.is_some()
            && update.get_changed_input(Self::KEYS.format) == Some(DiskFormat::Raw)
    }

    /// Returns the reason why `volume` must not be recreated at the same path. Its id would not change, so its domains
    /// would not be updated and would keep the old format.
    fn find_same_path_blocker(
        host: &Host,
        volume: &ResolvedVolume,
        update: &ResourceUpdate<Self>,
    ) -> Result<Option<String>> {
        let graph = UsageGraph::load_without_files(host)?;
        let users = graph.find_volume_users(host, volume)?;
        let defined_guests = users.describe_guests(|_, _| true);
        if let Some(guests) = users.describe_guests(|_, reference| reference.kind == DefinitionKind::Live) {
            return Ok(Some(format!("{guests} has it open. Change or remove `name` too, or stop the guest first")));
        }
        if update.diff.has_change_at(Self::KEYS.encryption)
            && let Some(guests) = &defined_guests
        {
            return Ok(Some(format!("{guests} will open it with the old `encryption`. Change or remove `name` too")));
        }
        let has_image = update.desired.source.is_some() || update.desired.clone_from.is_some();
        let new_format = update
            .desired
            .format
            .or((!has_image || !volume.is_file()).then_some(pool_constraints::get_default_format(volume.is_file())));
        let Some(format) = update.current.format.filter(|format| Some(*format) != new_format) else { return Ok(None) };
        Ok(defined_guests.map(|guests| {
            format!("{guests} will read it as {format}. Set `format` to `{format}`, or change or remove `name` too")
        }))
    }

    fn is_shrinking(update: &ResourceUpdate<Self>) -> bool {
        update.get_changed_input(Self::KEYS.size).is_some_and(|size: Size| Some(size) < update.current.size)
    }

    /// The new `size`, unless the capacity is already that large.
    fn get_increased_size(update: &ResourceUpdate<Self>) -> Option<Size> {
        update.get_changed_input(Self::KEYS.size).filter(|size| *size > Size::from_bytes(update.current.capacity_bytes))
    }
}

impl Resource for Volume {
    const KIND: &'static str = "volume";
    const IMPORT_ID_FORMATS: &'static str = lookup::IMPORT_FORMS;
    /// Under AppArmor, libvirt follows the backing chain of a file with this suffix in any directory.
    const RANDOM_NAME_SUFFIX: &'static str = ".img";

    fn validate_create_inputs(volume: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        let inputs = volume.to_map();
        if ![Self::KEYS.size, Self::KEYS.source, Self::KEYS.base_volume_id, Self::KEYS.clone_from]
            .into_iter()
            .any(|input| inputs.contains_key(input) || volume.is_unresolved(input))
        {
            errors.add_error(
                Self::KEYS.size,
                "is required for an empty volume; set it, or set `source`, `baseVolumeId` or `cloneFrom`",
            );
        }
        settings::validate_create_inputs(volume, errors);
    }

    fn validate_inputs(volume: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        settings::validate_inputs(volume, errors);
        let has_source = volume.source.is_some() || volume.is_unresolved(Self::KEYS.source);
        let has_base = volume.base_volume_id.is_some() || volume.is_unresolved(Self::KEYS.base_volume_id);
        if volume.checksum.is_some() && !has_source {
            errors.add_error(Self::KEYS.checksum, "has nothing to verify; set `source`, or remove it");
        }
        if has_base && volume.format == Some(DiskFormat::Raw) {
            errors.add_error(
                Self::KEYS.format,
                "must be `qcow2` for an overlay; remove it, or for a raw disk remove `baseVolumeId`",
            );
        }
        upload::validate_inputs(volume, errors);
    }

    fn preview_create(host: &Host, volume: &PartialInputs<Self>) -> Result<()> {
        if find_predecessor(host).is_some() {
            return Ok(());
        }
        upload::preview_create(host, volume)?;
        if let Some(reference) = &volume.clone_from {
            return clone::preview::preview_clone(host, volume, reference);
        }
        // The host and the other volume may not exist yet.
        let id = volume.base_volume_id.as_ref().filter(|_| host.ensure_connected().is_ok());
        let candidates = id.map_or(Ok(Vec::new()), |id| volume_ids::find_matching_volumes(host, id))?;
        let [other] = &candidates[..] else { return Ok(()) };
        other.get_verified_format(host).map(drop)
    }

    fn classify_changes(update: &mut ResourceUpdate<Self>) {
        // An update cannot change the id, which is the path.
        for change in update.diff.changes.iter_mut().filter(|change| change.impact == ChangeImpact::Migrate) {
            change.impact = ChangeImpact::Replace;
        }
        if update.diff.has_change_at(Self::KEYS.size) {
            update.mark_output_unknown(Self::KEYS.capacity_bytes);
        }
        if Self::is_shrinking(update) {
            update.diff.set_impact(Self::KEYS.size, ChangeImpact::Replace, "it is smaller");
        }
        if update.current.is_locked && update.desired.encryption.is_some() {
            update.diff.set_impact(Self::KEYS.encryption, ChangeImpact::Free, "the volume is already encrypted");
        }
        if Self::is_format_correction(update) {
            for input in [Self::KEYS.format, Self::KEYS.base_volume_id] {
                update.diff.set_impact(
                    input,
                    ChangeImpact::Free,
                    "the file is read as raw from now on, and is not converted",
                );
            }
            update.mark_output_unknown(Self::KEYS.size);
            update.mark_output_unknown(Self::KEYS.capacity_bytes);
        }
        if update.current.lacks_import_mark {
            let mut change = Change::new(Self::KEYS.path, DiffKind::Update, ChangeImpact::Free);
            change.reason = Some("the import is recorded, so that no move back displaces the volume".into());
            update.diff.changes.push(change);
        }
        if update.current.is_incomplete {
            let mut change = Change::new(Self::KEYS.source, DiffKind::Update, ChangeImpact::Replace);
            change.reason = Some("its image was only partially written".into());
            update.diff.changes.push(change);
        }
    }

    fn validate_update(host: &Host, update: &mut ResourceUpdate<Self>, errors: &mut ValidationErrors) -> Result<()> {
        // A clone would otherwise be refused, or if `disposable` be made again from today's data.
        if moves::has_original_moved(host, update)? {
            update.diff.set_impact(Self::KEYS.clone_from, ChangeImpact::Free, "its original has only moved");
        }
        if Self::is_format_correction(update)
            && let Some(volume) = ResolvedVolume::find_by_key(host, &update.id)?
            && (volume.record.as_ref().is_some_and(|record| record.format == DiskFormat::Qcow2)
                || volume.find_declared_format(host)?.is_some_and(|format| format != "raw"))
        {
            errors.add_error(
                Self::KEYS.format,
                "cannot be `raw`: the host uses this volume as a qcow2 overlay; undo the change",
            );
        }
        if update.current.lacks_import_mark
            && let Some(reason) = moves::imports::find_displacing_move(host, &update.current.path)?
        {
            errors.add_error(Self::KEYS.name, reason);
        }
        if let Some(size) = Self::get_increased_size(update)
            && !update.diff.has_impact(ChangeImpact::Replace)
            && let Some(reason) = resize::find_resize_blocker(host, &update.id, size)?
        {
            errors.add_error(Self::KEYS.size, reason);
        }
        for change in update.diff.iter_changes_with_impact(ChangeImpact::Replace) {
            let input = change.path.get_root_key();
            let reason = match Self::get_replacement_strategy(update) {
                ReplacementStrategy::Never if input == Self::KEYS.size => {
                    resize::format_shrink_error(update.current.capacity_bytes)
                }
                ReplacementStrategy::Never => format!(
                    "changing it would recreate the volume and lose its data. To keep the data, undo the change or add \
                     the option `ignoreChanges: [\"{input}\"]`, and declare a second Volume if you need a new one. To \
                     discard the data, set `disposable` or run `pulumi up --replace {}`{}",
                    shell_words::quote(host.context.urn()),
                    if update.has_explicit_name { " with the option `deleteBeforeReplace`" } else { "" }
                ),
                // A guest may still be copying into it. The delete ends that, and then checks for other users.
                ReplacementStrategy::DeleteFirst
                    if update.current.is_incomplete && update.current.clone_from.is_some() =>
                {
                    continue;
                }
                ReplacementStrategy::DeleteFirst => {
                    let Some(volume) = ResolvedVolume::find_by_key(host, &update.id)? else { continue };
                    let Some(reason) = Self::find_same_path_blocker(host, &volume, update)? else { continue };
                    format!("changing it deletes the volume before creating the new one of the same name, but {reason}")
                }
                ReplacementStrategy::CreateFirst => continue,
            };
            errors.add_error(change.path.clone(), reason);
        }
        Ok(())
    }

    fn validate_move(host: &Host, update: &ResourceUpdate<Self>, errors: &mut ValidationErrors) -> Result<bool> {
        moves::validate_move(host, update, errors)
    }

    fn changes_namespace(update: &ResourceUpdate<Self>) -> bool {
        update.host_change.is_some() || update.diff.has_change_at(Self::KEYS.pool)
    }

    /// Whether the old volume still has the content is decided in `create_from_move`.
    fn can_take_over(_: &Host, _: &str) -> Result<bool> {
        Ok(false)
    }

    fn get_replacement_strategy(update: &ResourceUpdate<Self>) -> ReplacementStrategy {
        if update.desired.disposable || update.current.is_incomplete {
            creation::choose_replacement_order(update)
        } else {
            ReplacementStrategy::Never
        }
    }

    fn create_object(&self, operation: &Operation) -> Result<()> {
        let get_pool = || {
            lookup::get_running_pool(operation.host, &self.pool.as_ref().map(ObjectId::to_string).unwrap_or_default())
        };
        let is_upload = self.source.is_some() && self.download != Some(Download::Host);
        operation.set_output(Self::KEYS.managed_since, renames::get_managed_since(operation.host));
        let pool = if let Some(predecessor) = find_predecessor(operation.host) {
            self.create_from_move(operation, &predecessor)?
        } else {
            let pool = if is_upload { operation.host.with_upload_preconnect(get_pool) } else { get_pool() }?;
            self.create_with_settings(operation.host, &pool, || self.create_with_content(operation, &pool))?;
            pool
        };
        if let Some(directory) = pool.get_directory(operation.host)? {
            let path = format!("{directory}/{}", self.name.as_deref().unwrap_or_default());
            let hosts = usage::find_sharing_hosts(operation.host, &path)?;
            operation.set_or_remove_output(Self::KEYS.sharing_hosts, Some(&hosts).filter(|hosts| !hosts.is_empty()));
            if self.base_volume_id.is_some() && !operation.has_random_name() {
                backing_chain::update_domain_access(operation.host, &path)?;
            }
        }
        Ok(())
    }

    fn read_object(host: &Host, id: &str, previous: &Self) -> Result<LookupResult<(String, Self)>> {
        let stored = previous.to_stored_volume(id);
        stored
            .find_volume(host)?
            .try_map(|volume| Ok((stored.get_id(&volume), Self::from_resolved_volume(host, &volume, previous)?)))
    }

    fn plan_update<'a>(operation: &'a Operation, update: &'a ResourceUpdate<Self>) -> Result<PlannedUpdate<'a>> {
        let (host, stored) = (operation.host, update.current.to_stored_volume(&update.id));
        let encryption =
            update.desired.encryption.as_ref().filter(|_| update.current.is_locked || update.is_incomplete);
        let new_size = update.get_changed_input::<Size>(Self::KEYS.size);
        let volume = match encryption.is_some() || new_size.is_some() {
            true => stored.find_for_update(host)?,
            false => stored.find_volume(host)?.require_available().ok().flatten(),
        };
        volume.as_ref().filter(|_| new_size.is_some()).map_or(Ok(()), ResolvedVolume::reject_incomplete_move)?;
        let mut plan = UpdatePlan::<Option<ResolvedVolume>>::default();
        if let Some(encryption) = encryption {
            plan.add_step("record_secret", |_| encryption.write_keyring_entry(host, &update.current.path));
        }
        plan.add_step("write_record", |volume| {
            let verified = volume.as_ref().and_then(|volume| Some((volume, volume.get_verified_format(host).ok()?)));
            verified.map_or(Ok(()), |(volume, format)| volume.record_first_use(host, &format))
        });
        if update.current.lacks_import_mark {
            plan.add_step("record_import", |_| moves::imports::write_import_mark(host, &update.current.path));
        }
        if let Some(volume) =
            volume.as_ref().filter(|_| update.is_incomplete && update.current.base_volume_id.is_some())
        {
            let path = volume.get_path().to_owned();
            plan.add_step("allow_backing_files", move |_| backing_chain::update_domain_access(host, &path));
        }
        if let Some((size, volume)) = new_size.zip(volume.as_ref())
            && pool_constraints::find_manual_resize_method(host, &volume.pool)?.is_some()
        {
            // `validate_update` has verified that the device was extended manually.
            plan.add_step("expose_added_range", move |volume| {
                // libvirt reports a device's size as of its pool's last refresh.
                volume.as_ref().context(OBJECT_NOT_FOUND)?.pool.refresh_pool(host)?;
                let volume = stored.find_for_update(host)?.context(OBJECT_NOT_FOUND)?;
                extended_device::expose_added_range(host, &volume, &update.current, size)?;
                operation.set_or_remove_output(Self::KEYS.exposed_bytes, None::<&u64>);
                Ok(())
            });
        } else if let Some(size) = Self::get_increased_size(update) {
            plan.add_step("resize", move |volume| {
                resize::resize_volume(host, volume.as_ref().context(OBJECT_NOT_FOUND)?, size)
            });
        }
        Ok(plan.with_state(volume))
    }

    fn delete_object(&self, host: &Host, id: &str) -> Result<()> {
        moves::deletion::reject_delete_before_move(host)?;
        if self.clone_from.is_some() && self.is_incomplete {
            clone::journal::remove_abandoned_copies(host)?;
        } else if self.clone_from.is_some() && self.disposable {
            renames::reject_delete_after_failed_create(host)?;
        }
        // Registers the hosts, since the delete queries every host that is known to this run.
        self.sharing_hosts.iter().flatten().for_each(|uri| drop(host.get_other_host(uri.clone())));
        self.to_stored_volume(id).delete_volume(host, self.is_incomplete)
    }

    fn delete_displaced_data(&self, host: &Host, id: &str) -> Result<()> {
        self.to_stored_volume(id).delete_old_copy(host)
    }

    fn exists_on_host(&self, host: &Host, _: &str) -> Result<bool> {
        lookup::has_pool(host, &self.pool_id)
    }

    fn remove_default_inputs(&mut self) {
        self.format.take_if(|format| *format == DiskFormat::Qcow2);
    }

    fn register_with_run(host: &Host, update: &ResourceUpdate<Self>) {
        // An import may have mistaken guest data for a qcow2 header, unless the program confirms the format.
        let is_trusted = |format: &DiskFormat| {
            !update.is_imported || *format == DiskFormat::Raw || update.desired.format == Some(*format)
        };
        let trusted_format = if Self::is_format_correction(update) {
            update.desired.format
        } else {
            update.current.format.filter(is_trusted)
        };
        let (urn, identity) = (host.context.urn().to_owned(), update.current.identity.clone());
        let exposed_bytes = update.current.exposed_bytes.or(Some(update.current.capacity_bytes));
        host.set_managed_volume(
            &update.id,
            &update.current.path,
            ManagedVolume { urn, trusted_format, identity, is_created_in_this_run: false, exposed_bytes },
        );
        if update.current.awaits_guest {
            moves::register_unfinished_move(host, &update.current.path);
        }
        if host.is_resource_declared(host.context.urn()) {
            renames::add_declared_volume(host, &update.current.path, update.current.managed_since.unwrap_or(0));
        }
    }
}
