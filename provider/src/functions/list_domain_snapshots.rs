//! `listDomainSnapshots`.

use anyhow::{Context, Result};
use property_schema::PropertyType;

use super::Function;
use crate::libvirt::{DomainHandle, Host, ObjectHandle, parallel};
use crate::resources::domain::snapshots::{self, ListedSnapshot};
use crate::types::{HostUri, ObjectId};

/// Lists the snapshots of a domain or of a hypervisor, also those that other tools have taken.
#[derive(PropertyType)]
pub struct ListDomainSnapshots {
    /// The hypervisor to query: a libvirt URI, or `[user@]name[:port]` for SSH.
    #[property(argument, unset = "the provider's `uri`")]
    host: Option<HostUri>,
    /// The id or the name of the domain.
    #[property(argument, unset = "all domains")]
    domain_id: Option<ObjectId>,
}

#[derive(PropertyType)]
pub struct DomainSnapshots {
    /// The snapshots, sorted by their domain's name and then from the oldest to the newest.
    #[property(output)]
    snapshots: Vec<ListedSnapshot>,
}

pub fn list_snapshots(host: &Host, mut domains: Vec<DomainHandle>) -> Result<Vec<ListedSnapshot>> {
    domains.sort_by_key(|domain| domain.get_name().ok());
    Ok(parallel::map(host, &domains, |domain| snapshots::list_snapshots(host, domain))?.into_iter().flatten().collect())
}

impl Function for ListDomainSnapshots {
    type Output = DomainSnapshots;

    fn query_host(&self, host: &Host) -> Result<DomainSnapshots> {
        let domains = match &self.domain_id {
            Some(id) => {
                let domain =
                    DomainHandle::find_by_uuid_or_name(host, id.resolve_on_host(&host.uri, DomainHandle::KIND)?)?;
                vec![domain.with_context(|| format!("{} has no domain `{}`", host.uri, id.uuid_or_name))?]
            }
            None => DomainHandle::list_with_snapshots(host)?,
        };
        Ok(DomainSnapshots { snapshots: list_snapshots(host, domains)? })
    }
}
