//! Generates a file for `pulumi import --file` that lists a hypervisor's objects.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use pulumi_provider::{Provider, RequestContext, StoredState};
use serde_json::{Value as Json, json};
use wildmatch::WildMatch;

use crate::framework::driver::UNNAMED_SUFFIX;
use crate::functions::{list_domain_snapshots, listings};
use crate::libvirt::{DomainHandle, Host, NetworkHandle, PoolHandle, parallel};
use crate::package::{LibvirtProvider, VERSION, format_token};
use crate::publication::Publication;
use crate::resources::volume::Volume;
use crate::storage::snapshot_names::is_snapshot_file;

#[derive(Args)]
pub struct Discover {
    /// The hypervisor, or else LIBVIRT_DEFAULT_URI. The importing stack needs it as its `libvirt:uri`.
    uri: Option<String>,
    /// Only objects of this kind. It can be given more than once.
    #[arg(long, value_enum)]
    kind: Vec<Kind>,
    /// Only objects with this name, in which `*` and `?` are wildcards. It can be given more than once.
    #[arg(long)]
    name: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    Pool,
    Volume,
    Network,
    Domain,
    Snapshot,
}

impl Kind {
    /// Returns the most specific resource type that the object `id` can be imported as.
    fn detect_resource_type(
        self,
        provider: &LibvirtProvider,
        context: &RequestContext,
        id: &str,
    ) -> Result<&'static str> {
        let import_as = |resource: &'static str| {
            let reading = provider
                .get_resource_type(&format_token(resource))?
                .read_resource(context, &StoredState { id: id.to_owned(), ..StoredState::default() })?;
            Ok((resource, reading.context("it no longer exists")?.object.outputs))
        };
        let imported: Result<_> = match self {
            Self::Pool => import_as("Pool"),
            Self::Volume => match import_as("Volume") {
                // Seeds are raw.
                Ok((_, outputs)) if outputs.get(Volume::KEYS.format) != Some(&"raw".into()) => return Ok("Volume"),
                volume => import_as("CloudInitDisk").or_else(|_| import_as("Ignition")).or(volume),
            },
            Self::Network => import_as("Network"),
            Self::Domain => import_as("Domain"),
            Self::Snapshot => import_as("DomainSnapshot"),
        };
        imported.map(|(resource, _)| resource)
    }

    /// Returns the name and the id of each object of this kind.
    fn list_objects(self, host: &Host) -> Result<Vec<(String, String)>> {
        let objects = match self {
            Self::Pool => listings::describe_objects(host, PoolHandle::list_pools(host)?)?,
            Self::Network => listings::describe_objects(host, NetworkHandle::list_networks(host)?)?,
            Self::Domain => listings::describe_objects(host, DomainHandle::list_domains(host, false)?)?,
            Self::Volume => {
                let volumes = listings::list_volumes(host, PoolHandle::list_running_pools(host)?)?;
                let volumes = volumes.into_iter().filter(|volume| !is_snapshot_file(&volume.id));
                return Ok(volumes.map(|volume| (volume.name, volume.id)).collect());
            }
            Self::Snapshot => {
                let snapshots = list_domain_snapshots::list_snapshots(host, DomainHandle::list_with_snapshots(host)?)?;
                // An undo snapshot belongs to the resource of its snapshot.
                let snapshots = snapshots.into_iter().filter(|snapshot| snapshot.undo_of.is_none());
                return Ok(snapshots.map(|snapshot| (snapshot.name, snapshot.id)).collect());
            }
        };
        Ok(objects.into_iter().map(|object| (object.name, object.id)).collect())
    }
}

struct ImportableObject {
    resource: &'static str,
    name: String,
    id: String,
}

impl Discover {
    /// Returns the import file. `report_warning` receives warnings, such as the reason why an object is skipped.
    pub fn build_import_file(&self, mut report_warning: impl FnMut(String)) -> Result<Json> {
        let is_selected =
            |name: &str| self.name.is_empty() || self.name.iter().any(|pattern| WildMatch::new(pattern).matches(name));

        let importable = LibvirtProvider::run_cli_command(self.uri.as_deref(), |provider, host| {
            let mut importable = Vec::new();
            for kind in Kind::value_variants().iter().filter(|kind| self.kind.is_empty() || self.kind.contains(kind)) {
                if *kind == Kind::Volume {
                    for pool in listings::describe_objects(host, PoolHandle::list_pools(host)?)?
                        .iter()
                        .filter(|pool| !pool.running)
                    {
                        report_warning(format!("skipped the volumes of `{}`: the pool is stopped", pool.name));
                    }
                }
                let objects: Vec<_> =
                    kind.list_objects(host)?.into_iter().filter(|(name, _)| is_selected(name)).collect();
                let imports =
                    parallel::map(host, &objects, |(_, id)| Ok(kind.detect_resource_type(provider, host.context, id)))?;
                for ((name, id), import) in objects.into_iter().zip(imports) {
                    match import {
                        Ok(resource) => importable.push(ImportableObject { resource, name, id }),
                        Err(error) => report_warning(format!("skipped `{name}`: {error:#}")),
                    }
                }
            }
            Ok(importable)
        })?;

        let (mut used_names, mut name_counts) = (HashSet::new(), HashMap::<_, usize>::new());
        importable.iter().for_each(|object| *name_counts.entry(&object.name).or_default() += 1);
        let build_entry = |ImportableObject { resource, name, id }: &ImportableObject| {
            let variable_name = generate_variable_name(name, resource, &mut used_names);
            // For two objects with the same name, Pulumi's code generator makes each name refer to the other, detects
            // the cycle, and drops all references. It infers no reference for three or more.
            let has_one_duplicate = name_counts[name] == 2;
            if has_one_duplicate {
                report_warning(format!(
                    "the generated code of `{variable_name}` will omit its name, which does not change; add `name: {}`",
                    json!(name)
                ));
            }
            json!({
                "type": format_token(resource),
                "name": variable_name,
                "id": format!("{id}{}", if has_one_duplicate { UNNAMED_SUFFIX } else { "" }),
                "version": VERSION,
                "pluginDownloadUrl": Publication::from_manifest().download_url,
            })
        };
        Ok(json!({"resources": importable.iter().map(build_entry).collect::<Vec<_>>()}))
    }
}

/// Returns an identifier that is valid in every language and is not in `used_names`.
fn generate_variable_name(name: &str, resource: &str, used_names: &mut HashSet<String>) -> String {
    let sanitized = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    let stem = format!("{}_{sanitized}", resource.to_lowercase());
    let names = std::iter::once(stem.clone()).chain((2..).map(|number| format!("{stem}_{number}")));
    // Code generators change the case of a name and remove its underscores.
    names.into_iter().find(|name| used_names.insert(name.to_lowercase().replace('_', ""))).unwrap_or(stem)
}
