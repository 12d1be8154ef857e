//! Resolves the hypervisor of an object. A URI does not identify it: one hypervisor has many URIs, and a URI can later
//! resolve to another machine, where the same names and paths refer to other objects.

use anyhow::{Result, anyhow, ensure};
use property_schema::{Change, ChangeImpact};
use pulumi_provider::{Map, RequestContext, StoredState};

use super::moves::derive_moved_uuid;
use super::private_state::PrivateState;
use super::{Driver, HOST_KEY, IMPORTED_KEY, NAME_KEY, decode_resource};
use crate::framework::resource::{ReplacementStrategy, Resource, ResourceUpdate};
use crate::libvirt::{Host, HostIdentity, LookupResult};
use crate::types::HostUri;

fn format_state_delete_command(context: &RequestContext) -> String {
    format!("`pulumi state delete {}`", shell_words::quote(context.urn()))
}

impl<R: Resource> Driver<R> {
    /// Returns the host that `inputs` specify if the object exists there, and otherwise the previous host: `origin` if
    /// that is set, or else the stored one.
    pub(super) fn resolve_host<'a>(
        &self,
        context: &'a RequestContext,
        (private_state, origin): (&PrivateState, Option<&HostUri>),
        current: &Map,
        inputs: &Map,
    ) -> Result<Host<'a>> {
        let Some(stored_host) = origin.or(private_state.host.as_ref()) else {
            return self.hosts.resolve_host(context, inputs);
        };
        let previous_host = self.hosts.get_host(context, stored_host.clone());
        let Some(desired_host) =
            self.hosts.resolve_host(context, inputs).ok().filter(|desired_host| desired_host.uri != previous_host.uri)
        else {
            return Ok(previous_host);
        };
        let current = decode_resource::<R>(current)?;
        if current.exists_on_host(&desired_host, &private_state.id)? {
            let identity = desired_host.get_identity()?;
            if origin.is_none() && private_state.get_host_identity().as_ref() == Some(&identity) {
                return Ok(desired_host);
            }
            // Another machine has the UUID. The object has migrated, unless that machine has only a copy of it.
            let is_on_previous_host =
                previous_host.get_identity().is_ok_and(|previous_identity| previous_identity != identity)
                    && !current.has_left_host(&previous_host, &desired_host, &private_state.id)?;
            if !is_on_previous_host && Self::has_object(&desired_host, private_state, &current)? {
                return Ok(desired_host);
            }
        }
        previous_host.ensure_connected().map_err(|error| {
            let (kind, desired_uri, delete_command) = (R::KIND, &desired_host.uri, format_state_delete_command(context));
            anyhow!(
                "{error}\nThe {kind} was last seen there, and is not on {desired_uri}. If it no longer exists, run {delete_command}"
            )
        })?;
        Ok(previous_host)
    }

    /// Returns the object's host for a read or a delete, after verifying its identity.
    pub(super) fn resolve_verified_host<'a>(
        &self,
        context: &'a RequestContext,
        private_state: &PrivateState,
        stored: &StoredState,
    ) -> Result<Host<'a>> {
        let host = self.resolve_host(context, (private_state, None), &stored.outputs, &stored.inputs)?;
        Self::verify_host_identity(&host, private_state, &stored.outputs)?;
        Ok(host)
    }

    /// Fails if `host` is not the stored machine and lacks the object, since its "not found" would be meaningless.
    pub(super) fn verify_host_identity(host: &Host, private_state: &PrivateState, current: &Map) -> Result<()> {
        let Some(stored_host) = private_state.get_host_identity() else { return Ok(()) };
        let HostIdentity { name, uuid } = host.get_identity()?;
        // The name changes with a rename, and the UUID with each daemon start if the firmware provides none.
        let is_same_machine = name == stored_host.name || uuid == stored_host.uuid;
        ensure!(
            is_same_machine || Self::has_object(host, private_state, &decode_resource(current)?)?,
            "{} now resolves to the machine `{name}`, but the {} was last seen on `{}`, so nothing was changed. Set \
             `host` to a URI of that machine, or if it no longer exists, run {}",
            host.uri,
            R::KIND,
            stored_host.name,
            format_state_delete_command(host.context)
        );
        Ok(())
    }

    fn has_object(host: &Host, private_state: &PrivateState, current: &R) -> Result<bool> {
        Ok(current.exists_on_host(host, &private_state.id)?
            && !matches!(R::read_object(host, &private_state.id, current)?, LookupResult::NotFound))
    }

    /// Returns the reason to reject `update`, if it moves the object to another hypervisor.
    pub(super) fn find_host_change_error(
        &self,
        host: &Host,
        stored: &StoredState,
        inputs: &Map,
        update: &ResourceUpdate<R>,
    ) -> Option<String> {
        let is_host_change =
            |change: &&Change| change.path.get_root_key() == HOST_KEY && change.impact > ChangeImpact::Free;
        update.diff.changes.iter().find(is_host_change)?;
        let desired_host = self.hosts.resolve_host(host.context, inputs).ok()?;
        let (kind, previous_host, desired_uri) = (R::KIND, &host.uri, &desired_host.uri);
        // An import uses only the id, which may have matched an object of the same name on the provider's hypervisor.
        if stored.inputs.contains_key(IMPORTED_KEY) {
            return Some(format!(
                "the {kind} was imported from {previous_host}, and is not on {desired_uri}. If it is the right one, set its `host` to \
                 the former. If not, run {} and import with `{desired_uri}#` before the id",
                format_state_delete_command(host.context)
            ));
        }
        // A changed provider setting or environment variable must not delete every object of a hypervisor.
        // Removing `host` is an edit of this resource, and reverts a move that added it.
        let private_state = PrivateState::from_outputs(&stored.outputs).ok()?;
        let is_revert = (stored.inputs.contains_key(HOST_KEY) && (private_state.move_id.is_some() || R::IS_MIGRATABLE))
            || private_state.host.as_ref() == Some(desired_uri);
        if !inputs.contains_key(HOST_KEY) && !is_revert {
            return Some(format!(
                "the {kind} was last seen on {previous_host}, and is not on {desired_uri}. To keep it, restore the old URI or set \
                 its `host` to that. To move it, set its `host` to the new one. To delete it there and create a new one, run \
                 `pulumi up --replace {}`",
                shell_words::quote(host.context.urn())
            ));
        }
        let name = inputs
            .get(NAME_KEY)?
            .as_text()
            .filter(|_| R::get_replacement_strategy(update) == ReplacementStrategy::DeleteFirst)?;
        // A move takes over the object from before the last move, and replaces what a killed run has left.
        let own_ids = [update.id.clone(), derive_moved_uuid(&update.id).to_string()];
        let is_own = |id: &String| own_ids.contains(id) || private_state.previous_id.as_ref() == Some(id);
        let name_conflict = R::read_object(&desired_host, name, &decode_resource(&Map::new()).ok()?).ok()?;
        matches!(name_conflict, LookupResult::Found((id, _)) if !is_own(&id)).then(|| {
            format!("{desired_uri} has another {kind} named `{name}`, so this one cannot move there; change `name` too")
        })
    }
}
