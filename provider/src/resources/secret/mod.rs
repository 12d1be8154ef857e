use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use property_schema::{ChangeImpact, PartialInputs, PropertyType, Scalar, ValidationErrors};
use pulumi_provider::Path;

use crate::framework::driver::Operation;
use crate::framework::executor::PlannedUpdate;
use crate::framework::lifecycle::format_import_command;
use crate::framework::resource::{ReplacementStrategy, Resource, ResourceUpdate};
use crate::libvirt::{Host, LookupResult, OBJECT_NOT_FOUND, ObjectHandle, PoolHandle, SecretHandle};
use crate::storage::usage::DomainFilter;
use crate::storage::{keyring, usage};
use crate::types::{HostPath, HostUri};
use crate::xml::Element;

/// A password or a key that the hypervisor stores: for iSCSI, for Ceph, or for an encrypted volume.
///
/// It is created as private, so libvirt returns its value to no client. A secret that is in use is not deleted.
#[derive(PropertyType)]
pub struct Secret {
    #[property(free, unset = "the provider's `uri`")]
    host: Option<HostUri>,
    /// What it is for. No two secrets of a hypervisor have the same usage.
    #[property(replace, keep, observed, unset = "none, and it serves any purpose")]
    usage: Option<SecretUsage>,
    /// The password or passphrase. For the usage `ceph`, the key in base64, as `ceph auth get-key` prints it. Guests
    /// and pools use a new value from their next start.
    #[property(live, keep, observed, secret, unset = "none, and a new secret needs one")]
    value: Option<String>,
}

/// What a secret is for.
#[derive(PropertyType)]
pub struct SecretUsage {
    #[property(part, observed)]
    r#type: SecretUsageType,
    /// Identifies it among the secrets of its type. For `volume`, a path on the hypervisor.
    #[property(part, observed)]
    name: String,
}

/// The kind of object that a secret unlocks.
#[derive(Clone, Copy, PartialEq, PropertyType)]
pub enum SecretUsageType {
    /// An iSCSI target, by CHAP.
    Iscsi,
    /// A Ceph cluster.
    Ceph,
    /// A volume that is encrypted with LUKS.
    Volume,
    /// The private key of a TLS certificate.
    Tls,
    /// The state of an emulated TPM.
    Vtpm,
}

impl SecretUsage {
    fn from_secret(secret: &SecretHandle) -> Option<Self> {
        let (kind, name) = secret.get_usage()?;
        Some(Self { r#type: SecretUsageType::from_value(&kind.into())?, name: name.to_owned() })
    }

    fn to_element(&self) -> Element {
        let element_name = match self.r#type {
            SecretUsageType::Iscsi => "target",
            SecretUsageType::Volume => "volume",
            _ => "name",
        };
        Element::new("usage").with_value("@type", self.r#type).with_value(element_name, &self.name)
    }
}

const INVALID_CEPH_KEY_MESSAGE: &str = "must be a Ceph key in base64, as `ceph auth get-key` prints it";

impl Secret {
    /// Ceph prints its keys in base64, and libvirt expects the decoded bytes.
    fn is_base64(&self) -> bool {
        self.usage.as_ref().is_some_and(|usage| usage.r#type == SecretUsageType::Ceph)
    }

    fn decode_value(&self, value: &str) -> Option<Vec<u8>> {
        if self.is_base64() { BASE64_STANDARD.decode(value).ok() } else { Some(value.into()) }
    }

    fn encode_value(&self, bytes: &[u8]) -> Option<String> {
        if self.is_base64() { Some(BASE64_STANDARD.encode(bytes)) } else { String::from_utf8(bytes.into()).ok() }
    }

    fn write_value(&self, secret: &SecretHandle, value: &str) -> Result<()> {
        secret.set_value(&self.decode_value(value).with_context(|| format!("`value` {INVALID_CEPH_KEY_MESSAGE}"))?)
    }
}

fn find_secret(host: &Host, id: &str) -> Result<Option<SecretHandle>> {
    match (id.parse(), id.split_once('/')) {
        (Ok(uuid), _) => SecretHandle::find_by_uuid(host, uuid),
        (_, Some((kind, name))) => SecretHandle::find_by_usage(host, kind, name),
        _ => Ok(None),
    }
}

/// Whether `reference`, a `<secret>` element of a definition, refers to `secret`.
fn is_reference_to(reference: &Element, secret: &SecretHandle) -> bool {
    reference.get_attribute("uuid") == Some(secret.get_uuid())
        || secret.get_usage().is_some_and(|(_, name)| reference.get_attribute("usage") == Some(name))
}

/// Lists the guests, pools and volumes that use `secret`.
fn describe_users(host: &Host, secret: &SecretHandle) -> Result<Option<String>> {
    let references_secret = |definition: &Element| {
        let is_match = |reference: &Element| is_reference_to(reference, secret);
        let encrypts_tpm = |encryption: &Element| encryption.get_attribute("secret") == Some(secret.get_uuid());
        definition.find_descendants("secret").any(is_match)
            || definition.find_descendants("encryption").any(encrypts_tpm)
    };
    let mut pools = Vec::new();
    for pool in PoolHandle::list_pools(host)? {
        if [pool.get_persistent_xml()?, pool.get_live_xml()?].iter().flatten().any(references_secret) {
            pools.push(pool.get_name()?);
        }
    }
    let users = [
        usage::format_guest_names(&usage::find_guests(host, DomainFilter::Defined, references_secret)?),
        usage::format_names("pool", &pools),
        usage::format_names("volume", &keyring::list_encrypted_volumes(host, secret)?),
    ];
    Ok(users.into_iter().flatten().reduce(|all, more| format!("{all} and {more}")))
}

/// Describes the data that only the current value of `secret` decrypts.
fn describe_encrypted_data(host: &Host, secret: &SecretHandle) -> Result<Option<String>> {
    if let Some(volumes) = usage::format_names("volume", &keyring::list_encrypted_volumes(host, secret)?) {
        return Ok(Some(volumes));
    }
    let is_encrypted_by_secret = |encryption: &Element| {
        encryption.get_attribute("secret") == Some(secret.get_uuid())
            || encryption.find_all("secret").iter().any(|reference| is_reference_to(reference, secret))
    };
    let guests = usage::find_guests(host, DomainFilter::Defined, |guest| {
        guest.find_descendants("encryption").any(is_encrypted_by_secret)
    })?;
    Ok(usage::format_guest_names(&guests).map(|guests| format!("the TPM state or a disk of {guests}")))
}

impl Resource for Secret {
    const KIND: &'static str = "secret";
    const IMPORT_ID_FORMATS: &'static str = "its UUID, or its usage as `type/name`";
    const IS_NAMED: bool = false;

    fn validate_inputs(secret: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        if secret.value.as_ref().is_some_and(|value| secret.decode_value(value).is_none()) {
            errors.add_error(Self::KEYS.value, INVALID_CEPH_KEY_MESSAGE);
        }
        if let Some(usage) = secret.usage.as_ref().filter(|usage| usage.r#type == SecretUsageType::Volume)
            && let Err(reason) = HostPath::parse(&usage.name)
        {
            errors.add_error(Path::from(Self::KEYS.usage).with_field(SecretUsage::KEYS.name), reason);
        }
    }

    fn validate_create_inputs(secret: &PartialInputs<Self>, errors: &mut ValidationErrors) {
        if secret.value.is_none() && !secret.is_unresolved(Self::KEYS.value) {
            errors.add_error(Self::KEYS.value, "is required; set it, preferably with `pulumi config set --secret`");
        }
    }

    fn validate_update(host: &Host, update: &mut ResourceUpdate<Self>, errors: &mut ValidationErrors) -> Result<()> {
        let Some(secret) = find_secret(host, &update.id)? else { return Ok(()) };
        let replacing_path =
            update.diff.iter_changes_with_impact(ChangeImpact::Replace).next().map(|change| change.path.clone());
        let desired = update.desired.value.as_ref().and_then(|value| update.current.decode_value(value));
        let loses_value = update.diff.has_change_at(Self::KEYS.value)
            && (secret.is_private() || secret.get_value()?.is_some_and(|current| Some(current) != desired));
        let overwritten_path = loses_value.then(|| Self::KEYS.value.into());
        if let Some(path) = replacing_path.or(overwritten_path)
            && let Some(volumes) = describe_encrypted_data(host, &secret)?
        {
            let reason = format!(
                "changing it would lock {volumes} permanently, since libvirt cannot change a volume's passphrase. Undo \
                 the change or leave the input out, and declare a second Secret for new volumes"
            );
            errors.add_error(path, reason);
        }
        Ok(())
    }

    fn get_replacement_strategy(_: &ResourceUpdate<Self>) -> ReplacementStrategy {
        ReplacementStrategy::CreateFirst
    }

    fn create_object(&self, operation: &Operation) -> Result<()> {
        let (host, uuid) = (operation.host, operation.generate_uuid());
        let mut definition = Element::new("secret").with_value("@private", "yes").with_value("uuid", uuid);
        if let Some(usage) = &self.usage {
            let existing = SecretHandle::find_by_usage(host, &usage.r#type.to_string(), &usage.name)?;
            if let Some(existing) = existing.filter(|existing| existing.get_uuid() != uuid.to_string()) {
                bail!(
                    "a secret with this `usage` already exists, and was not modified. Choose another `usage.name`, or \
                     adopt it with `{}`",
                    format_import_command(host, existing.get_uuid())
                );
            }
            definition.append_child(usage.to_element());
        }
        host.context.check_cancellation()?;
        host.ensure_connected()?;
        operation.record_partial_state(uuid);
        let secret = SecretHandle::define_secret(host, definition)?;
        // If the removal fails, the following read finds the secret and stores it as partial state.
        self.write_value(&secret, self.value.as_deref().unwrap_or_default())
            .inspect_err(|_| drop(secret.undefine_secret()))
    }

    fn read_object(host: &Host, id: &str, previous: &Self) -> Result<LookupResult<(String, Self)>> {
        LookupResult::from(find_secret(host, id)?).try_map(|secret| {
            let mut found =
                Self { host: None, usage: SecretUsage::from_secret(&secret), value: previous.value.clone() };
            // A value that the program does not set is omitted from the state and from an import's code.
            if found.value.is_some() && !secret.is_private() {
                found.value = secret.get_value()?.and_then(|bytes| found.encode_value(&bytes));
            }
            Ok((secret.get_uuid().to_owned(), found))
        })
    }

    fn plan_update<'a>(operation: &'a Operation, update: &'a ResourceUpdate<Self>) -> Result<PlannedUpdate<'a>> {
        let Some(value) = update
            .desired
            .value
            .as_ref()
            .filter(|_| update.diff.has_change_at(Self::KEYS.value) || update.is_incomplete)
        else {
            return Ok(PlannedUpdate::with_no_steps());
        };
        let secret = find_secret(operation.host, &update.id)?.context(OBJECT_NOT_FOUND)?;
        Ok(PlannedUpdate::from_step("set_value", move || update.current.write_value(&secret, value)))
    }

    fn delete_object(&self, host: &Host, id: &str) -> Result<()> {
        let Some(secret) = find_secret(host, id)? else { return Ok(()) };
        if let Err(error) = usage::reject_delete_if_in_use(describe_users(host, &secret)?) {
            bail!("{error}{}", keyring::format_missing_volume_advice(host, &secret)?);
        }
        keyring::delete_entries(host, &secret)?;
        secret.undefine_secret()
    }

    fn exists_on_host(&self, host: &Host, id: &str) -> Result<bool> {
        Ok(find_secret(host, id)?.is_some())
    }
}
