//! The hosts and the resources that one run has seen.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use property_schema::PropertyType;
use pulumi_provider::{Map, RequestContext};

use super::cache::CacheMap;
use super::{Host, SharedState};
use crate::types::HostUri;

const NO_HOST_MESSAGE: &str = "no hypervisor is configured; set `host` here, or the provider's `uri` \
    (`pulumi config set libvirt:uri qemu:///system`)";

#[derive(Clone, Default)]
pub struct HostRegistry(pub(super) Arc<Mutex<RunState>>);

#[derive(Default)]
pub(super) struct RunState {
    default_uri: Option<HostUri>,
    connect_timeout: Duration,
    hosts: HashMap<String, (HostUri, Arc<SharedState>)>,
    declared_urns: HashSet<String>,
    pending_creates: BTreeSet<String>,
    created_urns: HashSet<String>,
    pub(super) caches: CacheMap,
}

impl HostRegistry {
    /// Starts a run, and discards the state of the previous one.
    pub fn start_run(&self, default_uri: Option<HostUri>, connect_timeout: Duration) {
        let default_uri = default_uri.map(HostUri::strip_password);
        *self.0.lock() = RunState { default_uri, connect_timeout, ..RunState::default() };
    }

    /// Records that the program declares the resource `urn`. A refresh also reads resources that it no longer declares.
    pub fn add_declared_urn(&self, urn: &str) {
        self.0.lock().declared_urns.insert(urn.to_owned());
    }

    /// Records whether the resource `urn` has yet to be created in this run.
    pub fn set_create_pending(&self, urn: &str, is_pending: bool) {
        let pending = &mut self.0.lock().pending_creates;
        if is_pending {
            pending.insert(urn.to_owned())
        } else {
            pending.remove(urn)
        };
    }

    pub fn record_create(&self, urn: &str) {
        self.set_create_pending(urn, false);
        self.0.lock().created_urns.insert(urn.to_owned());
    }

    /// The hypervisor in the `host` of `properties`, or else the provider's default.
    pub fn resolve_host<'a>(&self, context: &'a RequestContext, properties: &Map) -> Result<Host<'a>> {
        let uri = match properties.get("host") {
            Some(host) => HostUri::from_value(host),
            None => self.0.lock().default_uri.clone(),
        };
        Ok(self.get_host(context, uri.context(NO_HOST_MESSAGE)?))
    }

    pub fn get_host<'a>(&self, context: &'a RequestContext, uri: HostUri) -> Host<'a> {
        let (uri, mut state) = (uri.strip_password(), self.0.lock());
        let shared = state.hosts.entry(uri.to_string()).or_insert_with(|| (uri.clone(), Arc::default())).1.clone();
        Host {
            context,
            is_default: state.default_uri.as_ref() == Some(&uri),
            uri,
            connect_timeout: state.connect_timeout,
            registry: self.clone(),
            shared,
            session: Mutex::default(),
            has_reconnected: false.into(),
        }
    }
}

impl Host<'_> {
    /// One host for each other URI that this run has used.
    pub fn list_other_hosts(&self) -> Vec<Self> {
        let uris: Vec<_> = self.registry.0.lock().hosts.values().map(|(uri, _)| uri.clone()).collect();
        uris.into_iter().filter(|uri| *uri != self.uri).map(|uri| self.get_other_host(uri)).collect()
    }

    pub fn get_other_host(&self, uri: HostUri) -> Self {
        self.registry.get_host(self.context, uri)
    }

    /// The URN of a new resource whose create failed, was skipped or has not run yet.
    pub fn find_pending_create(&self) -> Option<String> {
        self.registry.0.lock().pending_creates.first().cloned()
    }

    pub fn is_create_pending(&self, urn: &str) -> bool {
        self.registry.0.lock().pending_creates.contains(urn)
    }

    /// Whether this run has created or replaced the resource `urn`.
    pub fn is_resource_created(&self, urn: &str) -> bool {
        self.registry.0.lock().created_urns.contains(urn)
    }

    /// False in a destroy.
    pub fn has_declared_resources(&self) -> bool {
        !self.registry.0.lock().declared_urns.is_empty()
    }

    /// Whether this run has seen that the program declares the resource `urn`.
    pub fn is_resource_declared(&self, urn: &str) -> bool {
        self.registry.0.lock().declared_urns.contains(urn)
    }

    /// Whether this run has seen that the program declares the volume at `path`.
    pub fn is_volume_declared(&self, path: &str) -> bool {
        self.get_managed_volume(path).is_some_and(|volume| self.is_resource_declared(&volume.urn))
    }
}
