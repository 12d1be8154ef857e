mod json;

use json::find_member;
use property_schema::{PropertyType, Scalar};

use super::plain;
use super::plain::PlainFileSeed;
use crate::types::{HostUri, Name, ObjectId, define_string_newtype};

/// A config from which Ignition sets up a guest, such as Fedora CoreOS or Flatcar, on its first boot. Attach it with a
/// Domain's `ignitionId`.
///
/// An update rewrites the file in place. Ignition runs once, so only a guest with a new root disk applies it.
#[derive(PropertyType)]
pub struct Ignition {
    #[property(free, unset = "the provider's `uri`")]
    host: Option<HostUri>,
    /// The name of its volume in its pool.
    #[property(replace, keep, observed, unset = "the resource's name with a random suffix and `.ign`")]
    name: Option<Name>,
    /// The name or the id of the pool that contains the volume. The pool must be file-based.
    #[property(replace, keep, observed, same_as = "poolId", default = "default")]
    pool: Option<ObjectId>,
    /// The config as JSON, which is required on creation. Transpile Butane YAML with `butane` first.
    #[property(live, keep, observed, secret)]
    content: Option<IgnitionConfig>,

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

impl PlainFileSeed for Ignition {
    type Content = IgnitionConfig;
    const KIND: &'static str = "Ignition config";
    const NAME_SUFFIX: &'static str = ".ign";
    const WARNING: &'static str = "Ignition runs only at a guest's first boot, so one that has booted will not act on \
        this edit; to have it do so, give it a new root volume";
}

define_string_newtype!(IgnitionConfig);

impl Scalar for IgnitionConfig {
    fn parse(text: &str) -> Result<Self, String> {
        let config = Self(plain::normalize_document(text)?);
        // Ignition's keys are case-insensitive.
        let section = find_member(&config, "ignition").map_err(|error| match config.trim_start().starts_with('{') {
            // A syntax error includes a position, but none of the secret text.
            true => format!("is not valid JSON: {error}"),
            false => "must be Ignition's JSON. If it is Butane YAML, pass the output of `butane --strict`".into(),
        })?;
        match section.and_then(|section| find_member(section, "version").ok()?) {
            Some(version) if version.starts_with('"') => Ok(config),
            _ if matches!(find_member(&config, "variant"), Ok(Some(_))) => {
                Err("is a Butane config; pass the output of `butane --strict`".into())
            }
            _ => {
                Err(r#"has no version, so Ignition would stop the boot; add `"ignition": {"version": "3.3.0"}`"#.into())
            }
        }
    }

    fn is_satisfied_by(&self, current: &Self) -> bool {
        self == current || json::is_equivalent(self, current)
    }
}
