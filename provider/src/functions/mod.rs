//! Provider functions (invokes): read-only queries of a hypervisor.

mod get_dhcp_leases;
mod get_host;
mod get_host_devices;
pub mod list_domain_snapshots;
pub mod listings;
pub mod lookups;

use anyhow::Result;
use property_schema::{ObjectSchema, PropertyObject, ValidationErrors, validate_properties};
use pulumi_provider::{CheckResult, Map, RequestContext};

use crate::libvirt::{Host, HostRegistry};

pub const FUNCTIONS: &[FunctionDescriptor] = &[
    FunctionDescriptor::new::<get_dhcp_leases::GetDhcpLeases>("getDhcpLeases"),
    FunctionDescriptor::new::<get_host::GetHost>("getHost"),
    FunctionDescriptor::new::<get_host_devices::GetHostDevices>("getHostDevices"),
    FunctionDescriptor::new::<list_domain_snapshots::ListDomainSnapshots>("listDomainSnapshots"),
    FunctionDescriptor::new::<listings::ListDomains>("listDomains"),
    FunctionDescriptor::new::<listings::ListNetworks>("listNetworks"),
    FunctionDescriptor::new::<listings::ListPools>("listPools"),
    FunctionDescriptor::new::<listings::ListVolumes>("listVolumes"),
];

/// Implemented by a function's arguments, whose doc comment describes the function.
trait Function: PropertyObject {
    type Output: PropertyObject;
    fn query_host(&self, host: &Host) -> Result<Self::Output>;
}

pub struct FunctionDescriptor {
    pub name: &'static str,
    pub arguments: &'static ObjectSchema,
    pub result: &'static ObjectSchema,
    pub invoke: fn(&HostRegistry, &RequestContext, &Map) -> Result<CheckResult>,
}

impl FunctionDescriptor {
    const fn new<F: Function>(name: &'static str) -> Self {
        Self { name, arguments: F::SCHEMA, result: F::Output::SCHEMA, invoke: invoke_function::<F> }
    }
}

fn invoke_function<F: Function>(hosts: &HostRegistry, context: &RequestContext, args: &Map) -> Result<CheckResult> {
    let mut errors = ValidationErrors::default();
    let values = match validate_properties::<F>(args, &mut errors) {
        Some(function) if errors.0.is_empty() => function.query_host(&hosts.resolve_host(context, args)?)?.to_map(),
        _ => Map::new(),
    };
    Ok(CheckResult { values, failures: errors.0 })
}
