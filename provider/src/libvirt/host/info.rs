//! A host's identity, capabilities and hardware.

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use parking_lot::Mutex;
use virt::connect::Connect;
use virt::sys;

use super::{Host, get_or_try_init};
use crate::libvirt::call::call_libvirt;
use crate::libvirt::{LibvirtErrorKind, has_error_kind};
use crate::xml::Element;

/// Identifies a machine, independently of the URI that connects to it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct HostIdentity {
    pub name: String,
    pub uuid: String,
}

pub struct NodeInfo {
    pub hostname: String,
    pub cpu_count: u32,
    pub memory_bytes: u64,
}

#[derive(Default)]
pub(super) struct InfoCache {
    prefetch_started: OnceLock<()>,
    capabilities: Mutex<Option<Arc<Element>>>,
    hostname: Mutex<Option<String>>,
    identity: OnceLock<HostIdentity>,
}

impl InfoCache {
    fn get_capabilities(&self, connect: &Connect) -> Result<Arc<Element>> {
        get_or_try_init(&self.capabilities, || {
            Ok(Arc::new(Element::parse(&call_libvirt("read the host's capabilities", || connect.capabilities())?)?))
        })
    }

    fn get_hostname(&self, connect: &Connect) -> Result<String> {
        get_or_try_init(&self.hostname, || call_libvirt("read the host's name", || connect.hostname()))
    }

    /// Every resource needs the host's identity, and a host can take seconds to resolve its own name.
    pub(super) fn start_prefetch(self: &Arc<Self>, connect: &Connect) {
        self.prefetch_started.get_or_init(|| {
            // Errors are discarded: the next caller repeats the call.
            let (cache, capabilities_connect) = (self.clone(), connect.clone());
            std::thread::spawn(move || cache.get_capabilities(&capabilities_connect));
            let (cache, hostname_connect) = (self.clone(), connect.clone());
            std::thread::spawn(move || cache.get_hostname(&hostname_connect));
        });
    }

    pub(super) fn has_started_prefetch(&self) -> bool {
        self.prefetch_started.get().is_some()
    }
}

impl Host<'_> {
    pub fn get_capabilities(&self) -> Result<Arc<Element>> {
        self.shared.info.get_capabilities(&self.get_connection()?)
    }

    pub fn has_kvm(&self) -> Result<bool> {
        Ok(self.get_capabilities()?.has_path("guest/arch/domain[@type=kvm]"))
    }

    /// The UID and GID that QEMU runs as.
    pub fn get_qemu_ids(&self) -> Result<Option<(String, String)>> {
        let capabilities = self.get_capabilities()?;
        let labels = capabilities.find_all("host/secmodel/baselabel");
        let ids = labels.iter().find_map(|label| label.get_text().strip_prefix('+')?.split_once(":+"));
        Ok(ids.map(|(user, group)| (user.to_owned(), group.to_owned())))
    }

    pub fn get_identity(&self) -> Result<HostIdentity> {
        if let Some(identity) = self.get_cached_identity() {
            return Ok(identity);
        }
        let uuid = self.get_capabilities()?.get_value("host/uuid").unwrap_or("none").to_owned();
        let name = self.shared.info.get_hostname(&self.get_connection()?)?;
        Ok(self.shared.info.identity.get_or_init(|| HostIdentity { name, uuid }).clone())
    }

    /// Makes no remote call.
    pub fn get_cached_identity(&self) -> Option<HostIdentity> {
        self.shared.info.identity.get().cloned()
    }

    /// The domain capabilities for the architecture, machine type and virtualization type of `domain`.
    pub fn get_domain_capabilities(&self, domain: &Element) -> Result<Element> {
        let [arch, machine, virt_type] =
            ["os/type/@arch", "os/type/@machine", "@type"].map(|xpath| domain.get_value(xpath));
        Element::parse(&self.call_libvirt("read the host's capabilities", |connect| {
            connect.domain_capabilities(None, arch, machine, virt_type, 0)
        })?)
    }

    /// The QEMU command line for `domain`. `None` on "operation failed", libvirt's code for missing firmware.
    pub fn get_qemu_command_line(&self, domain: &Element) -> Result<Option<String>> {
        let xml = domain.to_string();
        match self
            .call_libvirt("generate QEMU's command line", |connect| connect.domain_xml_to_native("qemu-argv", &xml, 0))
        {
            Err(error) if has_error_kind(&error, LibvirtErrorKind::OperationFailed) => Ok(None),
            result => result.map(Some),
        }
    }

    /// The XML of the host's PCI, USB, mediated and network devices.
    pub fn list_node_devices(&self) -> Result<Vec<Element>> {
        let flags = sys::VIR_CONNECT_LIST_NODE_DEVICES_CAP_PCI_DEV
            | sys::VIR_CONNECT_LIST_NODE_DEVICES_CAP_USB_DEV
            | sys::VIR_CONNECT_LIST_NODE_DEVICES_CAP_MDEV
            | sys::VIR_CONNECT_LIST_NODE_DEVICES_CAP_NET;
        let devices = self.call_libvirt("list the host's devices", |connect| connect.list_all_node_devices(flags))?;
        // A device that was removed after the listing has no XML.
        let documents =
            devices.iter().filter_map(|device| call_libvirt("read a device's XML", || device.xml_desc(0)).ok());
        documents.map(|xml| Element::parse(&xml)).collect()
    }

    pub fn get_node_info(&self) -> Result<NodeInfo> {
        let info = self.call_libvirt("read the host's CPU count and memory size", Connect::node_info)?;
        Ok(NodeInfo { hostname: self.get_identity()?.name, cpu_count: info.cpus, memory_bytes: info.memory * 1024 })
    }
}
