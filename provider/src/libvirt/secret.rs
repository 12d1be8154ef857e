//! Secrets. They have no name and no state, so they do not implement [`ObjectHandle`](super::ObjectHandle).

use std::collections::HashSet;
use std::ffi::CStr;

use anyhow::Result;
use sha2::{Digest, Sha256};
use uuid::{Builder, Uuid};
use virt::secret::Secret;

use super::call::call_libvirt;
use super::error::{IgnoreNotFound, LibvirtResultExt};
use super::object::read_xml;
use super::{Host, parallel};
use crate::xml::Element;

pub struct SecretHandle {
    secret: Secret,
    pub definition: Element,
}

/// Makes no remote call.
#[allow(unsafe_code, reason = "`virt` frees this string, which the secret owns")]
fn get_usage_name(secret: &Secret) -> String {
    // SAFETY: the pointer is null, or to a C string that lives as long as `secret`.
    let name = unsafe { virt::sys::virSecretGetUsageID(secret.as_ptr()).as_ref().map(|name| CStr::from_ptr(name)) };
    name.unwrap_or_default().to_string_lossy().into_owned()
}

fn list_secrets(host: &Host) -> Result<Vec<Secret>> {
    host.call_libvirt("list the secrets", |connect| connect.list_all_secrets(0))
}

impl SecretHandle {
    fn from_secret(secret: Secret) -> Result<Option<Self>> {
        Ok(read_xml("read the secret's XML", || secret.xml_desc(0))?.map(|definition| Self { secret, definition }))
    }

    /// Filters before it reads definitions, since each volume has a secret as its record.
    pub fn list_by_usage_name(host: &Host, matches: impl Fn(&str) -> bool) -> Result<Vec<Self>> {
        let mut secrets = list_secrets(host)?;
        secrets.retain(|secret| matches(&get_usage_name(secret)));
        Ok(parallel::map(host, &secrets, |secret| Self::from_secret(secret.clone()))?.into_iter().flatten().collect())
    }

    /// Makes one remote call.
    pub fn list_usage_names(host: &Host) -> Result<Vec<String>> {
        Ok(list_secrets(host)?.iter().map(get_usage_name).collect())
    }

    /// Makes one remote call.
    pub fn list_uuids(host: &Host) -> Result<HashSet<Uuid>> {
        list_secrets(host)?.iter().map(|secret| secret.uuid().add_context("read the secret's UUID")).collect()
    }

    /// The deterministic UUID of the valueless marker secret for `subject`, which allows a lookup without a search.
    pub fn derive_uuid(subject: &str) -> Uuid {
        let digest = Sha256::digest(subject);
        Builder::from_custom_bytes(std::array::from_fn(|index| digest[index])).into_uuid()
    }

    /// Converts any error except a lost connection to `None`, since a host may lack the secret driver or deny access to
    /// it.
    pub fn ignore_if_unavailable<T>(host: &Host, result: Result<T>) -> Result<Option<T>> {
        if host.was_connection_lost() { result.map(Some) } else { Ok(result.ok()) }
    }

    pub fn find_by_uuid(host: &Host, uuid: Uuid) -> Result<Option<Self>> {
        host.call_libvirt("look up the secret", |connect| connect.lookup_secret_by_uuid(uuid))
            .ignore_not_found()?
            .map_or(Ok(None), Self::from_secret)
    }

    pub fn find_by_usage(host: &Host, usage_type: &str, name: &str) -> Result<Option<Self>> {
        Ok(Self::list_by_usage_name(host, |usage_name| usage_name == name)?
            .into_iter()
            .find(|secret| secret.get_usage() == Some((usage_type, name))))
    }

    /// A redefinition keeps the value.
    pub fn define_secret(host: &Host, definition: Element) -> Result<Self> {
        let secret =
            host.call_libvirt("define the secret", |connect| connect.define_secret_xml(&definition.to_string(), 0))?;
        Ok(Self { secret, definition })
    }

    pub fn get_uuid(&self) -> &str {
        self.definition.get_value("uuid").unwrap_or_default()
    }

    /// The usage type, and the usage name, which is unique within that type.
    pub fn get_usage(&self) -> Option<(&str, &str)> {
        let usage = *self.definition.find_all("usage").first()?;
        Some((usage.get_attribute("type")?, usage.iter_children().next()?.get_text()))
    }

    /// libvirt never returns the value of a private secret.
    pub fn is_private(&self) -> bool {
        self.definition.get_attribute("private") == Some("yes")
    }

    pub fn get_value(&self) -> Result<Option<Vec<u8>>> {
        call_libvirt("read the secret's value", || self.secret.value(0)).ignore_not_found()
    }

    pub fn set_value(&self, value: &[u8]) -> Result<()> {
        call_libvirt("set the secret's value", || self.secret.set_value(value, 0))
    }

    pub fn undefine_secret(&self) -> Result<()> {
        call_libvirt("undefine the secret", || self.secret.undefine()).ignore_not_found().map(drop)
    }
}
