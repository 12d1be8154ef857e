//! The package: its settings, its resources and functions, and its schema.

use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, anyhow};
use property_schema::schema::{PropertyDirection, SchemaBuilder};
use property_schema::{PropertyObject, PropertyType, Scalar, ValidationErrors, validate_properties};
use pulumi_provider::{CheckResult, Map, Provider, RequestContext, ResourceType, ValidationFailure};
use serde_json::{Map as Object, Value as Json, json};

use crate::compat::LegacyAdapter;
use crate::framework::resource::ResourceSchema;
use crate::functions::{FunctionDescriptor, lookups};
use crate::libvirt::{Host, HostRegistry, read_client_configuration};
use crate::publication::{Publication, SDK_NAME};
use crate::types::{DurationValue, HostUri, Size};
use crate::{functions, image, resources, snippets};

const PACKAGE_NAME: &str = "libvirt";
pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");
const DEFAULT_URI_VARIABLE: &str = "LIBVIRT_DEFAULT_URI";

/// Connects to libvirt hypervisors. One provider serves any number of them: see `host` on each resource.
#[derive(PropertyType)]
struct Settings {
    /// The libvirt URI of the hypervisor for resources that set no `host`, such as `qemu:///system`.
    /// A bare `[user@]name[:port]` means `qemu+ssh://[user@]name[:port]/system`.
    #[property(argument, unset = "the environment variable `LIBVIRT_DEFAULT_URI`")]
    uri: Option<HostUri>,
    /// The timeout for connecting to a hypervisor or an image server, and for inactivity on an open connection.
    #[property(argument, default = "30s")]
    connect_timeout: DurationValue,
    /// The cache directory for downloaded images, on the machine that runs Pulumi. It can be deleted at any time.
    #[property(argument, unset = "`pulumi-libvirt` in the user's cache directory")]
    cache_dir: Option<String>,
    /// The maximum total size of the images in `cacheDir`. The least recently used are evicted, and a larger image is
    /// not cached.
    #[property(argument, default = "10GiB")]
    cache_size: Size,
}

pub struct LibvirtProvider {
    hosts: Arc<HostRegistry>,
    resources: Vec<Box<dyn ResourceSchema>>,
}

impl Default for LibvirtProvider {
    fn default() -> Self {
        let hosts = Arc::<HostRegistry>::default();
        let add_takeover = |inner| Box::new(LegacyAdapter { inner, hosts: hosts.clone() }) as _;
        Self { resources: resources::create_drivers(&hosts).into_iter().map(add_takeover).collect(), hosts }
    }
}

impl LibvirtProvider {
    /// Runs `operation` for a CLI subcommand, on the hypervisor at `uri` or else at `LIBVIRT_DEFAULT_URI`.
    pub(crate) fn run_cli_command<T>(
        uri: Option<&str>,
        operation: impl FnOnce(&Self, &Host) -> Result<T>,
    ) -> Result<T> {
        let uri = match uri {
            Some(uri) => HostUri::parse(uri).map_err(|reason| anyhow!("the URI {reason}"))?,
            None => read_default_uri()?.with_context(|| {
                format!(
                    "no hypervisor is configured; give a URI such as `qemu:///system`, or set {DEFAULT_URI_VARIABLE}"
                )
            })?,
        };
        let provider = Self::default();
        provider.apply_config(&[(Settings::KEYS.uri.to_owned(), uri.to_value())].into_iter().collect())?;
        pulumi_provider::run_without_engine(|context| operation(&provider, &provider.hosts.get_host(context, uri)))
    }

    fn iter_lookup_resources(&self) -> impl Iterator<Item = &dyn ResourceSchema> {
        self.resources
            .iter()
            .map(Box::as_ref)
            .filter(|resource| lookups::LOOKUP_RESOURCES.contains(&resource.get_schema().name))
    }
}

pub(crate) fn format_token(name: &str) -> String {
    SchemaBuilder::format_token(PACKAGE_NAME, name)
}

fn format_lookup_token(resource: &dyn ResourceSchema) -> String {
    format_token(&format!("get{}", resource.get_schema().name))
}

impl Provider for LibvirtProvider {
    fn get_version(&self) -> String {
        VERSION.to_owned()
    }

    fn get_unpinned_version_warning(&self) -> &'static str {
        static WARNING: LazyLock<String> = LazyLock::new(|| {
            format!(
                "this project does not say which `{PACKAGE_NAME}` plugin it needs, so a machine without this one would download \
                 Pulumi's deprecated plugin of that name. Run `pulumi package add {PACKAGE_NAME}@{VERSION} --server {}`",
                shell_words::quote(&Publication::from_manifest().download_url)
            )
        });
        &WARNING
    }

    fn get_schema(&self) -> String {
        build_schema().to_string()
    }

    fn check_config(&self, config: &Map) -> Vec<ValidationFailure> {
        // The engine and the SDKs add these.
        let mut settings = config.clone();
        settings.retain(|name, _| !["version", "pluginDownloadURL"].contains(&name.as_str()));
        let mut errors = ValidationErrors::default();
        let inputs = validate_properties::<Settings>(&settings, &mut errors);
        if inputs.is_some_and(|settings| settings.connect_timeout.0.is_zero()) {
            errors.add_error(Settings::KEYS.connect_timeout, "must be longer than `0s`");
        }
        errors.0
    }

    fn apply_config(&self, config: &Map) -> Result<()> {
        if let Some(ValidationFailure { path, reason }) = self.check_config(config).first() {
            return Err(anyhow!("{PACKAGE_NAME}:{path} {reason}"));
        }
        let settings = Settings::from_map(config).context("the provider's settings are incomplete")?;
        let uri = match settings.uri {
            None => read_default_uri()?,
            uri => uri,
        };
        image::DownloadSettings::set_global(
            settings.cache_dir.map(Into::into),
            settings.cache_size.to_bytes(),
            settings.connect_timeout.0,
        );
        self.hosts.start_run(uri, settings.connect_timeout.0);
        Ok(())
    }

    fn get_resource_type(&self, token: &str) -> Result<&dyn ResourceType> {
        let name = token.rsplit(':').next().filter(|name| self::format_token(name) == token);
        let resource = self.resources.iter().find(|resource| Some(resource.get_schema().name) == name);
        Ok(resource.with_context(|| describe_unknown_token(token))?.as_ref())
    }

    fn invoke_function(&self, context: &RequestContext, token: &str, args: &Map) -> Result<CheckResult> {
        if let Some(resource) = self.iter_lookup_resources().find(|resource| format_lookup_token(*resource) == token) {
            return lookups::invoke_lookup(resource, context, args);
        }
        let function = functions::FUNCTIONS.iter().find(|function| self::format_token(function.name) == token);
        (function.with_context(|| describe_unknown_token(token))?.invoke)(&self.hosts, context, args)
    }
}

/// Reads `LIBVIRT_DEFAULT_URI`. As for virsh, its value may be an alias from `libvirt.conf`.
fn read_default_uri() -> Result<Option<HostUri>> {
    let Some(text) = std::env::var(DEFAULT_URI_VARIABLE).ok().filter(|text| !text.is_empty()) else { return Ok(None) };
    let configuration = read_client_configuration().unwrap_or_default();
    let uri = HostUri::parse(HostUri::resolve_alias(&text, &configuration).unwrap_or(&text));
    uri.map(Some).map_err(|reason| anyhow!("{DEFAULT_URI_VARIABLE} {reason}"))
}

fn describe_unknown_token(token: &str) -> String {
    format!("version {VERSION} of the {PACKAGE_NAME} provider has no `{token}`; use the SDK of the same version")
}

pub fn build_schema() -> Json {
    let mut schema = SchemaBuilder::new(PACKAGE_NAME);
    let settings = schema.build_object_type(Settings::SCHEMA, PropertyDirection::Inputs);
    let provider = LibvirtProvider::default();
    let resources: Object<_, _> =
        provider.resources.iter().map(|entry| build_resource_entry(&mut schema, entry.as_ref())).collect();
    let mut functions: Object<_, _> =
        functions::FUNCTIONS.iter().map(|entry| build_function_entry(&mut schema, entry)).collect();
    functions.extend(provider.iter_lookup_resources().map(|resource| build_lookup_entry(&mut schema, resource)));
    let publication = Publication::from_manifest();
    json!({
        "name": PACKAGE_NAME,
        "version": VERSION,
        "displayName": "libvirt",
        "description": "Run libvirt/KVM machines, networks and storage from code.",
        "keywords": ["pulumi", "libvirt", "kvm", "qemu", "category/infrastructure", "kind/native"],
        "license": env!("CARGO_PKG_LICENSE"),
        "repository": publication.repository,
        "pluginDownloadURL": publication.download_url,
        "meta": {"moduleFormat": "(.*)(?:/[^/]*)", "supportPack": true},
        "language": {
            "nodejs": {"packageName": SDK_NAME, "respectSchemaVersion": true},
            "python": {
                "packageName": SDK_NAME.replace('-', "_"),
                "pyproject": {"enabled": true},
                "inputTypes": "classes-and-dicts",
                "respectSchemaVersion": true,
            },
            "go": {
                "importBasePath": format!("{}/{PACKAGE_NAME}", publication.go_module),
                "generateResourceContainerTypes": true,
                "respectSchemaVersion": true,
            },
        },
        "config": {"variables": settings["properties"]},
        "provider": {"description": Settings::SCHEMA.doc, "inputProperties": settings["properties"]},
        "types": schema.types,
        "resources": resources,
        "functions": functions,
    })
}

fn build_resource_entry(schema: &mut SchemaBuilder, resource: &dyn ResourceSchema) -> (String, Json) {
    let object_schema = resource.get_schema();
    let inputs = schema.build_object_type(object_schema, PropertyDirection::Inputs);
    let mut entry = schema.build_object_type(object_schema, PropertyDirection::Outputs);
    entry["description"] = snippets::build_description(
        &format_token(object_schema.name),
        object_schema.doc,
        &resource.describe_import_id_formats(),
    )
    .into();
    entry["inputProperties"] = inputs["properties"].clone();
    entry["requiredInputs"] = inputs["required"].clone();
    (format_token(object_schema.name), entry)
}

fn build_function_entry(schema: &mut SchemaBuilder, function: &FunctionDescriptor) -> (String, Json) {
    let entry = json!({
        "description": function.arguments.doc,
        "inputs": schema.build_object_type(function.arguments, PropertyDirection::Inputs),
        "outputs": schema.build_object_type(function.result, PropertyDirection::Outputs),
    });
    (format_token(function.name), entry)
}

fn build_lookup_entry(schema: &mut SchemaBuilder, resource: &dyn ResourceSchema) -> (String, Json) {
    let mut outputs = schema.build_result_type(resource.get_schema(), lookups::is_result_field);
    outputs["properties"]["id"] = json!({"type": "string", "description": "The resource id."});
    outputs["required"].as_array_mut().into_iter().for_each(|required| required.push("id".into()));
    let entry = json!({
        "description": format!("Reads a {} that exists, by `name` or by `id`.", resource.get_schema().name.to_lowercase()),
        "inputs": schema.build_object_type(lookups::Lookup::SCHEMA, PropertyDirection::Inputs),
        "outputs": outputs,
    });
    (format_lookup_token(resource), entry)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn collect_properties(json: &Json, properties: &mut Vec<(String, Json)>) {
        for (key, value) in json.as_object().into_iter().flatten() {
            if ["properties", "inputProperties"].contains(&key.as_str()) {
                properties.extend(value.as_object().unwrap().clone());
            }
            collect_properties(value, properties);
        }
    }

    #[test]
    fn every_property_has_a_description_and_no_byte_count_is_an_integer() {
        let mut properties = Vec::new();
        collect_properties(&build_schema(), &mut properties);
        assert!(properties.len() > 100);
        for (name, property) in properties {
            let summary = property["description"].as_str().unwrap().split("\n\n").next().unwrap();
            assert!(summary.ends_with('.') && !summary.starts_with("Default"), "{name}: {summary:?}");
            assert!(!name.ends_with("Bytes") || property["type"] == "number", "{name}");
        }
    }
}
