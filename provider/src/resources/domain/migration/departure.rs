//! The record that a domain is leaving a host. It lasts until Pulumi's state names the host that has the domain.
//!
//! Without it, a refresh after a killed run would drop the domain from the state, and the next run would start a second
//! guest.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::libvirt::{Host, SecretHandle};
use crate::storage::metadata_secret;

#[derive(Serialize, Deserialize)]
pub struct Departure {
    pub destination: String,
    /// The domain's setting, which is off meanwhile, so that a reboot of this host starts no outdated copy.
    pub autostart: bool,
}

fn derive_record_uuid(domain_id: &str) -> Uuid {
    SecretHandle::derive_uuid(&format!("pulumi-resource-libvirt/departure/{domain_id}"))
}

impl Departure {
    pub fn find_secret(host: &Host, domain_id: &str) -> Result<Option<SecretHandle>> {
        metadata_secret::find_secret(host, derive_record_uuid(domain_id))
    }

    pub fn read_record(host: &Host, domain_id: &str) -> Result<Option<Self>> {
        let secret = Self::find_secret(host, domain_id)?;
        let description = secret.as_ref().and_then(|secret| secret.definition.get_value("description"));
        Ok(description.map(serde_json::from_str).transpose()?)
    }

    pub fn write_record(&self, host: &Host, domain_id: &str) -> Result<()> {
        let definition =
            metadata_secret::build_definition(derive_record_uuid(domain_id), &serde_json::to_string(self)?);
        SecretHandle::define_secret(host, definition).map(drop)
    }

    pub fn delete_record(host: &Host, domain_id: &str) -> Result<()> {
        metadata_secret::delete_secret(host, derive_record_uuid(domain_id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_json_round_trips() {
        let stored = r#"{"destination":"qemu:///system","autostart":true}"#;
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Departure>(stored).unwrap()).unwrap(), stored);
    }
}
