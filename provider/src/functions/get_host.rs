use anyhow::Result;
use property_schema::{Int, PropertyType};

use super::Function;
use crate::libvirt::Host;
use crate::libvirt::versions::format_version;
use crate::types::HostUri;

/// Describes a hypervisor.
#[derive(PropertyType)]
pub struct GetHost {
    /// The hypervisor to query: a libvirt URI, or `[user@]name[:port]` for SSH.
    #[property(argument, unset = "the provider's `uri`")]
    host: Option<HostUri>,
}

#[derive(PropertyType)]
pub struct HostFacts {
    /// The host's hostname.
    #[property(output)]
    hostname: String,
    /// The host's UUID.
    #[property(output)]
    uuid: String,
    /// The CPU architecture, such as `x86_64`.
    #[property(output)]
    arch: String,
    /// The number of logical CPUs.
    #[property(output)]
    cpus: Int<0, 65535>,
    /// The total memory, in bytes.
    #[property(output)]
    memory_bytes: u64,
    /// Whether KVM hardware virtualisation is available.
    #[property(output)]
    kvm: bool,
    /// The version of its libvirt daemon, such as `9.0.0`.
    #[property(output)]
    libvirt_version: String,
}

impl Function for GetHost {
    type Output = HostFacts;

    fn query_host(&self, host: &Host) -> Result<HostFacts> {
        let (capabilities, node) = (host.get_capabilities()?, host.get_node_info()?);
        let get_capability = |xpath| capabilities.get_value(xpath).unwrap_or_default().to_owned();
        Ok(HostFacts {
            hostname: node.hostname,
            uuid: get_capability("host/uuid"),
            arch: get_capability("host/cpu/arch"),
            cpus: Int(node.cpu_count),
            memory_bytes: node.memory_bytes,
            kvm: host.has_kvm()?,
            libvirt_version: format_version(host.get_daemon_version()?),
        })
    }
}
