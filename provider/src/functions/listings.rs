//! `listDomains`, `listNetworks`, `listPools` and `listVolumes`.

use anyhow::{Context, Result};
use property_schema::PropertyType;

use super::Function;
use crate::libvirt::{
    DomainHandle, Host, IgnoreNotFound, NetworkHandle, ObjectHandle, PoolHandle, SecretHandle, parallel,
};
use crate::storage::incomplete_marker;
use crate::types::{HostUri, Name};

/// A domain, a network or a pool.
#[derive(PropertyType)]
pub struct ListedObject {
    /// Its UUID.
    #[property(output)]
    pub id: String,
    /// Its name.
    #[property(output)]
    pub name: String,
    /// Whether it is running.
    #[property(output)]
    pub running: bool,
}

/// Returns the id, name and state of each of `handles`, sorted by name.
pub fn describe_objects(host: &Host, handles: Vec<impl ObjectHandle>) -> Result<Vec<ListedObject>> {
    let describe_object = |handle: &_| {
        let (id, name) = (ObjectHandle::get_uuid(handle)?.to_string(), ObjectHandle::get_name(handle)?);
        let running =
            ObjectHandle::get_cached_running_state(handle).map_or_else(|| ObjectHandle::is_running(handle), Ok)?;
        Ok(ListedObject { id, name, running })
    };
    let mut objects = parallel::map(host, &handles, describe_object)?;
    objects.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(objects)
}

macro_rules! define_list_function {
    ($(#[$doc:meta])* $function:ident -> $output:ident.$field:ident, $list_handles:expr) => {
        $(#[$doc])*
        #[derive(PropertyType)]
        pub struct $function {
            /// The hypervisor to query: a libvirt URI, or `[user@]name[:port]` for SSH.
            #[property(argument, unset = "the provider's `uri`")]
            host: Option<HostUri>,
        }

        #[derive(PropertyType)]
        pub struct $output {
            /// All objects, sorted by name.
            #[property(output)]
            $field: Vec<ListedObject>,
        }

        impl Function for $function {
            type Output = $output;

            fn query_host(&self, host: &Host) -> Result<$output> {
                Ok($output { $field: describe_objects(host, $list_handles(host)?)? })
            }
        }
    };
}

define_list_function!(
    /// Lists a hypervisor's domains, running or not.
    ListDomains -> Domains.domains, |host| DomainHandle::list_domains(host, false)
);
define_list_function!(
    /// Lists a hypervisor's networks, running or not.
    ListNetworks -> Networks.networks, NetworkHandle::list_networks
);
define_list_function!(
    /// Lists a hypervisor's pools, running or not.
    ListPools -> Pools.pools, PoolHandle::list_pools
);

/// Lists a hypervisor's volumes. The volumes of a stopped pool are omitted.
#[derive(PropertyType)]
pub struct ListVolumes {
    /// The hypervisor to query: a libvirt URI, or `[user@]name[:port]` for SSH.
    #[property(argument, unset = "the provider's `uri`")]
    host: Option<HostUri>,
    /// The name or the id of the pool to list.
    #[property(argument, unset = "all pools")]
    pool: Option<Name>,
}

#[derive(PropertyType)]
pub struct Volumes {
    /// The volumes, sorted by pool and name.
    #[property(output)]
    volumes: Vec<ListedVolume>,
}

/// A volume.
#[derive(PropertyType)]
pub struct ListedVolume {
    /// Its key.
    #[property(output)]
    pub id: String,
    /// Its name in its pool.
    #[property(output)]
    pub name: String,
    /// The name of its pool.
    #[property(output)]
    pool: String,
    /// Whether a run is still writing its content, or was interrupted at that.
    #[property(output)]
    incomplete: bool,
}

pub fn list_volumes(host: &Host, pools: Vec<PoolHandle>) -> Result<Vec<ListedVolume>> {
    let secret_uuids = SecretHandle::ignore_if_unavailable(host, SecretHandle::list_uuids(host))?.unwrap_or_default();
    let mut volumes = Vec::new();
    for pool in pools {
        pool.refresh_pool(host).ignore_inactive()?;
        for volume in pool.list_volumes()? {
            let name = volume.get_name()?;
            let incomplete = secret_uuids.contains(&incomplete_marker::derive_marker_uuid(&pool, &name)?);
            volumes.push(ListedVolume { id: volume.get_key()?, name, pool: pool.get_name()?, incomplete });
        }
    }
    volumes.sort_by(|a, b| (&a.pool, &a.name).cmp(&(&b.pool, &b.name)));
    Ok(volumes)
}

impl Function for ListVolumes {
    type Output = Volumes;

    fn query_host(&self, host: &Host) -> Result<Volumes> {
        let pools = match &self.pool {
            Some(pool) => {
                vec![
                    PoolHandle::find_by_uuid_or_name(host, pool)?
                        .with_context(|| format!("{} has no pool `{pool}`", host.uri))?,
                ]
            }
            None => PoolHandle::list_running_pools(host)?,
        };
        Ok(Volumes { volumes: list_volumes(host, pools)? })
    }
}
