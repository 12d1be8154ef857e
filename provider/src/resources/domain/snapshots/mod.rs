//! The DomainSnapshot resource. `docs/architecture.md` explains why libvirt's own revert and delete are not enough.

mod checks;
mod creation;
mod deletion;
mod disks;
pub mod domain_hooks;
mod external;
mod files;
mod internal;
mod machine_state;
mod merge;
mod modification_times;
mod planned;
mod read;
mod released_layers;
mod revert;
mod revert_plan;
mod snapshot;
mod suspension;
mod tree;
mod update;

use anyhow::{Context, Result};
use checks::SnapshotPlan;
use property_schema::{PartialInputs, PropertyType, ValidationErrors};
pub use read::{ListedSnapshot, list_snapshots};
use snapshot::{INCOMPLETE_DESCRIPTION, resembles_qcow2_id};
pub use suspension::{WATCHDOG_COMMAND, WatchdogRequest};
use tree::SnapshotTree;

use super::disks::writers::Phase;
use crate::framework::driver::Operation;
use crate::framework::executor::PlannedUpdate;
use crate::framework::lifecycle::create_name_conflict_error;
use crate::framework::resource::{ReplacementStrategy, Resource, ResourceUpdate};
use crate::libvirt::{DomainHandle, Host, LookupResult, ObjectHandle};
use crate::storage::snapshot_names::parse_undo_name;
use crate::types::{DurationValue, HostUri, Name, ObjectId, XmlText};

/// Leaves room for the suffixes of two undo snapshots.
const MAX_NAME_BYTES: usize = 200;

/// A snapshot of all writable disks of a running or stopped guest, at one instant, and optionally of its memory.
///
/// Deleting it does not change what the guest sees. It is on the guest's own storage, so it is no backup: see `cloneFrom`
/// of Volume.
#[derive(PropertyType)]
pub struct DomainSnapshot {
    /// The hypervisor of the domain: a libvirt URI, or `[user@]name[:port]` for SSH.
    #[property(free, unset = "the provider's `uri`")]
    host: Option<HostUri>,
    /// The id or the name of the domain.
    #[property(replace, keep, observed, same_as = "domainName", unset = "none, and a snapshot needs one")]
    domain_id: Option<ObjectId>,
    /// The snapshot's name in its domain. A new one takes a new snapshot, and deletes this one.
    #[property(replace, keep, observed, unset = "the resource's name with a random suffix")]
    name: Option<Name>,
    /// A free-text description, which may have several lines.
    #[property(free, observed)]
    description: Option<XmlText>,
    /// Whether the running guest's memory is saved too, so that a revert resumes it. The guest is paused meanwhile.
    #[property(replace, keep, observed, default = "false")]
    include_memory: Option<bool>,
    /// Whether the guest agent freezes a running guest's file systems for the snapshot. With `true`, the snapshot fails
    /// if it cannot. It applies only when the snapshot is taken.
    #[property(free, at_creation, unset = "if the guest agent answers")]
    quiesce: Option<bool>,
    /// The name or the id of the file-based pool that takes a guest's writes to a block device while the snapshot
    /// exists. It applies only when the snapshot is taken.
    #[property(free, at_creation, unset = "`default`")]
    pool: Option<ObjectId>,
    /// Setting or changing it on an existing snapshot reverts the guest to the snapshot, once. Removing it does nothing.
    #[property(restart)]
    revert_trigger: Option<String>,
    /// The timeout for the graceful shutdown before a revert. When it expires, the guest is forced off with a warning.
    #[property(free, default = "60s")]
    shutdown_timeout: DurationValue,

    /// The name of the domain.
    #[property(output)]
    domain_name: String,
    /// When it was taken, as in `2027-01-31T22:00:00Z`.
    #[property(output)]
    created_at: String,
    /// The space that the files of its disks and its memory occupied when it was taken or imported.
    #[property(output)]
    size_bytes: u64,
    /// The snapshot with the state that the last revert has left. The next revert replaces it, and it is deleted with
    /// this one.
    #[property(output)]
    undo_snapshot_name: Option<String>,
    /// The id of its last revert, from which that of the next is derived.
    #[property(private, stored_as = "__revertId")]
    revert_id: Option<String>,
    /// A refresh has found that its delete is unfinished.
    #[property(private, stored_as = "__deleted")]
    is_deleted: bool,
}

/// The domain and the snapshot's name. A domain's name has no slash.
fn parse_id(id: &str) -> (&str, &str) {
    id.split_once('/').unwrap_or((id, ""))
}

/// In a preview, converts a refusal to a warning if an earlier step of the run may remove its cause.
fn soften_preview_error(tree: &SnapshotTree, error: anyhow::Error) -> Result<()> {
    if tree.host.was_connection_lost() || !planned::is_domain_changing(tree.host, &tree.get_id()?) {
        return Err(error);
    }
    tree.host
        .context
        .log_warning(&format!("it will fail unless this run's change of the Domain resolves this: {error:#}"));
    Ok(())
}

impl DomainSnapshot {
    fn get_name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    fn get_domain_reference(&self, host: &Host) -> Result<&str> {
        Ok(self.domain_id.as_ref().context("`domainId` is required")?.resolve_on_host(&host.uri, DomainHandle::KIND)?)
    }

    fn describe_plan(&self, tree: &SnapshotTree, plan: &SnapshotPlan) -> String {
        let pause =
            if self.include_memory == Some(true) { "; the guest is paused while its memory is saved" } else { "" };
        match plan {
            SnapshotPlan::Internal(_) => {
                format!("it is stored inside the disks of `{}`{pause}", tree.get_domain_name())
            }
            SnapshotPlan::External(overlays, reason) => {
                let directories = overlays
                    .iter()
                    .map(|overlay| format!("`{}` in `{}`", overlay.target, files::get_directory(&overlay.path)));
                format!(
                    "it is external, since {reason}: while it exists, the guest writes to new overlays, for {}{pause}",
                    directories.collect::<Vec<_>>().join(", ")
                )
            }
        }
    }
}

impl Resource for DomainSnapshot {
    const KIND: &'static str = "snapshot";
    const IMPORT_ID_FORMATS: &'static str = "`domain/name`, where the domain is given by its UUID or its name";
    const NOT_FOUND_WARNING: Option<&'static str> =
        Some("the snapshot no longer exists, and the next `pulumi up` takes a new one, of the guest as it is then");

    fn validate_inputs(snapshot: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        if snapshot.get_name().starts_with('.') {
            errors.add_error(Self::KEYS.name, "must not start with `.`, which libvirt refuses for a snapshot");
        }
        if snapshot.description.as_deref() == Some(INCOMPLETE_DESCRIPTION) {
            errors.add_error(Self::KEYS.description, "is the provider's own marker; choose another");
        }
        if snapshot.include_memory == Some(true) && snapshot.quiesce == Some(true) {
            let reason =
                "has no use with `includeMemory`, since the memory has the unwritten data; remove one of the two";
            errors.add_error(Self::KEYS.quiesce, reason);
        }
    }

    fn validate_create_inputs(snapshot: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        if snapshot.domain_id.is_none() && !snapshot.is_unresolved(Self::KEYS.domain_id) {
            errors.add_error(Self::KEYS.domain_id, "is required; pass a Domain's `id`");
        }
        if snapshot.get_name().len() > MAX_NAME_BYTES {
            errors.add_error(Self::KEYS.name, format!("must have at most {MAX_NAME_BYTES} bytes"));
        }
        if resembles_qcow2_id(snapshot.get_name()) {
            errors.add_error(
                Self::KEYS.name,
                "is a number, which QEMU would take for another snapshot's id; add a letter",
            );
        }
        if parse_undo_name(snapshot.get_name()).is_some() {
            errors.add_error(Self::KEYS.name, "has the form of an undo snapshot's; import that, or choose another");
        }
    }

    fn preview_create(host: &Host, snapshot: &PartialInputs<Self>) -> Result<()> {
        // The host and the domain may not exist yet.
        let is_known = snapshot.domain_id.is_some() && !snapshot.is_unresolved(Self::KEYS.pool);
        if !is_known || host.ensure_connected().is_err() {
            return Ok(());
        }
        let Some(tree) = SnapshotTree::find_by_id(host, snapshot.get_domain_reference(host)?)? else { return Ok(()) };
        match snapshot.plan_snapshot(&tree, Phase::Preview) {
            Ok(plan) => {
                host.context.log_info(&snapshot.describe_plan(&tree, &plan));
                Ok(())
            }
            Err(error) => soften_preview_error(&tree, error),
        }
    }

    fn preview_update(host: &Host, update: &ResourceUpdate<Self>) -> Result<()> {
        update::preview_update(host, update)
    }

    fn classify_changes(update: &mut ResourceUpdate<Self>) {
        update::classify_changes(update);
    }

    fn validate_update(host: &Host, update: &mut ResourceUpdate<Self>, errors: &mut ValidationErrors) -> Result<()> {
        update::validate_update(host, update, errors)
    }

    fn get_replacement_strategy(update: &ResourceUpdate<Self>) -> ReplacementStrategy {
        update::get_replacement_strategy(update)
    }

    fn create_object(&self, operation: &Operation) -> Result<()> {
        let (host, reference) = (operation.host, self.get_domain_reference(operation.host)?);
        let create = |tree: &mut SnapshotTree| {
            let id = format!("{}/{}", tree.get_id()?, self.get_name());
            if tree.find_snapshot(self.get_name()).is_some() {
                return Err(create_name_conflict_error(host, Self::KIND, self.get_name(), &id, Vec::new()));
            }
            let plan = self.plan_snapshot(tree, Phase::Apply)?;
            host.context.check_cancellation()?;
            operation.record_partial_state(id);
            self.create_snapshot(tree, plan)
        };
        SnapshotTree::modify_domain(host, reference, create)?.with_context(|| {
            format!("`domainId`: {} has no domain `{reference}`; pass a Domain's `id`, and its `host`", host.uri)
        })
    }

    fn read_object(host: &Host, id: &str, previous: &Self) -> Result<LookupResult<(String, Self)>> {
        read::read_snapshot(host, id, previous).map(LookupResult::from)
    }

    fn plan_update<'a>(operation: &'a Operation, update: &'a ResourceUpdate<Self>) -> Result<PlannedUpdate<'a>> {
        Ok(update::plan_update(operation, update))
    }

    fn delete_object(&self, host: &Host, id: &str) -> Result<()> {
        let (domain_id, name) = parse_id(id);
        if let Some(urn) = planned::find_other_manager(host, id) {
            host.context.log_warning(&format!("it was not deleted, since `{urn}` has imported it"));
            return Ok(());
        }
        SnapshotTree::modify_domain(host, domain_id, |tree| self.delete_with_undo_snapshots(tree, name)).map(drop)
    }

    fn register_with_run(host: &Host, update: &ResourceUpdate<Self>) {
        planned::add_declared_snapshot(host, &update.id);
    }

    fn exists_on_host(&self, host: &Host, id: &str) -> Result<bool> {
        Ok(DomainHandle::find_by_uuid_or_name(host, parse_id(id).0)?.is_some())
    }
}
