use property_schema::{PropertyType, Scalar};

use super::ignition::IgnitionConfig;
use super::plain;
use super::plain::PlainFileSeed;
use crate::types::{HostUri, Name, ObjectId, define_string_newtype};

/// A script that Combustion runs in a guest, such as openSUSE MicroOS, on its first boot. Attach it with a Domain's
/// `combustionId`.
///
/// An update rewrites the file in place. Combustion runs once, so only a guest with a new root disk applies it.
#[derive(PropertyType)]
pub struct Combustion {
    #[property(free, unset = "the provider's `uri`")]
    host: Option<HostUri>,
    /// The name of its volume in its pool.
    #[property(replace, keep, observed, unset = "the resource's name with a random suffix and `.sh`")]
    name: Option<Name>,
    /// The name or the id of the pool that contains the volume. The pool must be file-based.
    #[property(replace, keep, observed, same_as = "poolId", default = "default")]
    pool: Option<ObjectId>,
    /// The script, which is required on creation. The line `# combustion: network` enables networking before it runs.
    #[property(live, keep, observed, secret)]
    content: Option<Script>,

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

impl PlainFileSeed for Combustion {
    type Content = Script;
    const KIND: &'static str = "Combustion script";
    const NAME_SUFFIX: &'static str = ".sh";
    const WARNING: &'static str = "Combustion runs only at a guest's first boot, so one that has booted will not act on \
        this edit; to have it do so, give it a new root volume";
}

define_string_newtype!(Script);

impl Scalar for Script {
    fn parse(text: &str) -> Result<Self, String> {
        match IgnitionConfig::parse(text) {
            Ok(_) => Err("is an Ignition config, not a script; declare an Ignition for it".into()),
            Err(_) => plain::normalize_document(text).map(Self),
        }
    }
}
