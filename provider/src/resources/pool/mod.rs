#[cfg(test)]
mod golden_tests;
mod power;
mod update;
mod validation;

use anyhow::Result;
use property_schema::{ChangeImpact, PartialInputs, PropertyObject, PropertyType, ValidationErrors};
use pulumi_provider::Path;

use crate::framework::driver::Operation;
use crate::framework::executor::PlannedUpdate;
use crate::framework::extra_xml::Definition;
use crate::framework::lifecycle::DefinedObject;
use crate::framework::resource::{Resource, ResourceUpdate};
use crate::framework::{extra_xml, lifecycle};
use crate::libvirt::{Host, LookupResult, ObjectHandle, PoolHandle, VolumeHandle};
pub use crate::storage::pool_type::PoolType;
use crate::storage::settings::{StorageAuth, StorageHost, StoragePermissions};
use crate::storage::usage::DomainFilter;
use crate::storage::{settings, usage};
use crate::types::{CommandArgument, HostPath, HostUri, Name, SafeToken};
use crate::xml;
use crate::xml::{Element, Fragment, Layer};

/// A storage pool, which contains volumes. Deleting a pool destroys no data: its directory, its device and their
/// contents remain.
#[derive(PropertyType)]
pub struct Pool {
    #[property(free, unset = "the provider's `uri`")]
    host: Option<HostUri>,
    /// The pool's name on the hypervisor.
    #[property(replace, keep, xml = "name", unset = "the resource's name with a random suffix")]
    name: Option<Name>,
    #[property(replace, keep, xml = "@type", default = "dir")]
    r#type: Option<PoolType>,
    /// For `dir`, `fs` and `netfs`, the directory on the hypervisor, which is created if it is missing. For `disk` and
    /// `iscsi`, the directory in which their devices appear.
    #[property(replace, keep, xml = "target/path")]
    #[property(
        unset = "`/dev` for `disk` and `/dev/disk/by-path` for `iscsi` and `scsi`; a file-based pool needs one"
    )]
    path: Option<HostPath>,
    /// The backing storage of any pool type but `dir`.
    #[property(replace, keep, xml = "source")]
    source: Option<PoolSource>,
    /// The owner and mode of a `dir` pool's directory.
    #[property(restart, keep, generated, xml = "target/permissions", unset = "an existing directory stays as it is")]
    permissions: Option<StoragePermissions>,
    /// Allows formatting the devices of an `fs`, `disk`, `logical` or `zfs` pool, if they are blank when it starts. A
    /// device that contains a file system or a partition table is never overwritten.
    #[property(free, default = "false")]
    initialize: bool,
    #[property(restart, observed)]
    extra_xml: Option<Fragment>,
    /// Whether the pool is started. A stopped pool hides its volumes.
    #[property(live, keep, observed, default = "true")]
    running: Option<bool>,
    /// Whether the pool starts with the hypervisor.
    #[property(live, keep, observed, default = "true")]
    autostart: Option<bool>,

    /// The capacity of the pool's backing storage, or zero while the pool is stopped.
    #[property(output)]
    capacity_bytes: u64,
    /// Its free space when it was last read.
    #[property(output)]
    available_bytes: u64,
    #[property(private, secret, stored_as = "__layer")]
    layer: Option<Layer>,
}

/// Where a pool's storage comes from.
#[derive(PropertyType)]
pub struct PoolSource {
    /// For `scsi`, the adapter, such as `host0`.
    #[property(part, keep, xml = "adapter/@name")]
    adapter: Option<SafeToken>,
    /// The server of a `netfs` or an iSCSI pool, or the monitors of an `rbd` pool.
    #[property(part, xml = "host")]
    hosts: Option<Vec<StorageHost>>,
    /// The paths of its block devices on the hypervisor, or for iSCSI the target's IQN.
    #[property(part, keep, xml = "device/@path")]
    devices: Option<Vec<CommandArgument>>,
    /// The directory that a `netfs` pool's server exports.
    #[property(part, keep, xml = "dir/@path")]
    dir: Option<HostPath>,
    /// The name of the volume group, the Ceph pool or the ZFS dataset.
    #[property(part, keep, xml = "name", unset = "for `logical` and `zfs`, the pool's name")]
    name: Option<CommandArgument>,
    /// The file system of an `fs` pool (`ext4`, `xfs`), the protocol of a `netfs` pool (`nfs`, `cifs`), or the
    /// partition table of a `disk` pool (`gpt`, `dos`).
    #[property(part, keep, xml = "format/@type", unset = "detected when it is mounted; a `disk` pool needs one")]
    format: Option<String>,
    /// The IQN by which the hypervisor logs in to an iSCSI target.
    #[property(part, keep, xml = "initiator/iqn/@name", unset = "for `iscsi`, the hypervisor's own")]
    initiator: Option<String>,
    /// The credentials for an iSCSI target or a Ceph cluster. Changing them restarts the pool, and replaces nothing.
    #[property(part, xml = "auth")]
    auth: Option<StorageAuth>,
}

/// Adds to `definition` the defaults of its pool type.
fn apply_type_defaults(host: &Host, mut definition: Element) -> Result<Element> {
    let pool_type = PoolType::require_supported_type(&definition)?;
    if let Some(path) = pool_type.get_default_path().filter(|_| !definition.has_path("target/path")) {
        definition.set_value("target/path", path);
    }
    if pool_type.allows_input("source.name") && !definition.has_path("source/name") {
        definition.set_value("source/name", definition.get_value("name").unwrap_or_default().to_owned());
    }
    let (usage, auth_type) = pool_type.get_auth_types();
    if settings::normalize_auth(host, definition.get_or_insert("source"), usage)? {
        definition.set_value("source/auth/@type", auth_type);
    }
    // libvirt's schema requires `<target>`, although libvirt generates its content.
    if pool_type == PoolType::Logical {
        definition.get_or_insert("target");
    }
    Ok(definition)
}

/// Returns the reason why `pool` must not be replaced, if there is one.
fn find_replacement_blocker(host: &Host, pool: &PoolHandle, pool_type: Option<PoolType>) -> Result<Option<String>> {
    const ADVICE: &str = "declare a second Pool beside this one";
    if let Some(guests) = power::describe_dependent_guests(host, pool, DomainFilter::Defined)? {
        return Ok(Some(format!("is in use by {guests}. Detach the disks first, or {ADVICE}")));
    }
    // A target's LUNs exist whether or not they are used.
    if pool_type.is_some_and(PoolType::has_fixed_luns) {
        return Ok(None);
    }
    if !pool.is_running()? {
        return Ok(Some(format!("is stopped and may contain volumes. Start it first, or {ADVICE}")));
    }
    pool.refresh_pool(host)?;
    let volumes = pool.list_volumes()?.iter().map(VolumeHandle::get_name).collect::<Result<Vec<_>>>()?;
    let volumes = usage::format_names("volume", volumes.iter().filter(|name| *name != "lost+found"));
    Ok(volumes.map(|volumes| format!("contains {volumes}. Empty it first, or {ADVICE}")))
}

impl Resource for Pool {
    const KIND: &'static str = "pool";

    fn validate_inputs(pool: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        let identity_xpaths = ["@type", "target/path", "source/device", "source/host", "source/dir", "source/name"];
        extra_xml::validate_fragment(pool.extra_xml.as_ref(), "pool", &identity_xpaths, errors);
        pool.r#type.iter().for_each(|pool_type| pool_type.validate_inputs(pool, errors));
        let render_base = |pool: &Self| xml::render_object(pool, Element::new("pool"));
        let read_inputs = |definition: &Element| xml::read_map(Self::SCHEMA, definition);
        extra_xml::validate_no_overrides(&**pool, pool.extra_xml.as_ref(), render_base, read_inputs, errors);
    }

    fn validate_create_inputs(pool: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        let Some(pool_type) = pool.r#type.or((!pool.is_unresolved(Self::KEYS.r#type)).then_some(PoolType::Dir)) else {
            return;
        };
        if pool.r#type.is_none() {
            pool_type.validate_inputs(pool, errors);
        }
        pool_type.validate_create_inputs(pool, errors);
    }

    fn classify_changes(update: &mut ResourceUpdate<Self>) {
        update.diff.set_impact(
            Path::from(Self::KEYS.source).with_field(PoolSource::KEYS.auth),
            ChangeImpact::Restart,
            "the pool logs in again",
        );
        update.mark_output_unknown(Self::KEYS.capacity_bytes);
        update.mark_output_unknown(Self::KEYS.available_bytes);
    }

    fn validate_update(host: &Host, update: &mut ResourceUpdate<Self>, errors: &mut ValidationErrors) -> Result<()> {
        let Some(pool) = PoolHandle::find_by_uuid_or_name(host, &update.id)? else { return Ok(()) };
        if let Some(pool_type) = update
            .current
            .r#type
            .filter(|_| update.desired.r#type.is_none() && !update.diff.has_change_at(Self::KEYS.r#type))
        {
            pool_type.validate_inputs(&update.desired, errors);
        }
        if let Some(change) = update.diff.iter_changes_with_impact(ChangeImpact::Replace).next() {
            if let Some(reason) = find_replacement_blocker(host, &pool, update.current.r#type)? {
                errors.add_error(change.path.clone(), format!("changing it would replace the pool, which {reason}"));
            }
            return Ok(());
        }
        let stop_path =
            (update.get_changed_input(Self::KEYS.running) == Some(false)).then(|| Self::KEYS.running.into());
        if let Some(path) = stop_path.or(update
            .diff
            .iter_changes_with_impact(ChangeImpact::Restart)
            .next()
            .map(|change| change.path.clone()))
            && let Some(guests) = power::describe_dependent_guests(host, &pool, DomainFilter::Running)?
        {
            let reason =
                format!("changing it stops the pool, which would disconnect a disk of {guests}; stop that first");
            errors.add_error(path, reason);
        }
        Ok(())
    }

    fn create_object(&self, operation: &Operation) -> Result<()> {
        let base = apply_type_defaults(operation.host, xml::render_object(self, Element::new("pool")))?;
        let definition = Definition::new(&base, self.extra_xml.as_ref());
        let finish =
            |pool: &PoolHandle, running| if running { power::start_pool(pool, self.initialize) } else { Ok(()) };
        lifecycle::create_object(operation, definition, [self.running, self.autostart], finish).map(drop)
    }

    fn read_object(host: &Host, id: &str, previous: &Self) -> Result<LookupResult<(String, Self)>> {
        DefinedObject::<PoolHandle>::find_with_power_settings(host, id)?.try_map(|(pool, power)| {
            let (mut definition, extra_xml) =
                extra_xml::split_definition(&pool.persistent_xml, previous.layer.as_ref());
            let (usage, _) = PoolType::require_supported_type(&definition)?.get_auth_types();
            settings::resolve_secret_uuid(host, definition.get_or_insert("source"), usage)?;
            let (id, found): (_, Self) = pool.read_properties(&definition, power)?;
            let (capacity_bytes, available_bytes) = pool.handle.get_capacity_and_free_bytes()?;
            Ok((id, Self { extra_xml, layer: previous.layer.clone(), capacity_bytes, available_bytes, ..found }))
        })
    }

    fn plan_update<'a>(operation: &'a Operation, update: &'a ResourceUpdate<Self>) -> Result<PlannedUpdate<'a>> {
        update::plan_update(operation, update)
    }

    fn delete_object(&self, host: &Host, id: &str) -> Result<()> {
        let Some(pool) = PoolHandle::find_by_uuid_or_name(host, id)? else { return Ok(()) };
        usage::reject_delete_if_in_use(power::describe_dependent_guests(host, &pool, DomainFilter::Defined)?)?;
        pool.force_stop_object()?;
        pool.undefine_object(host)
    }

    fn exists_on_host(&self, host: &Host, id: &str) -> Result<bool> {
        Ok(PoolHandle::find_by_uuid_or_name(host, id)?.is_some())
    }

    fn remove_default_inputs(&mut self) {
        let Some(pool_type) = self.r#type else { return };
        self.path.take_if(|path| !pool_type.allows_input("path") || pool_type.get_default_path() == Some(&**path));
        self.source.take_if(|_| pool_type == PoolType::Dir);
        if let Some(source) = &mut self.source {
            source.format.take_if(|format| ["auto", "unknown", "lvm2"].contains(&format.as_str()));
            source.name.take_if(|name| pool_type != PoolType::Rbd && self.name.as_deref() == Some(&**name));
        }
    }
}
