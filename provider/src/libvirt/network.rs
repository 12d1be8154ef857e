//! Networks, their entries and their DHCP leases.

use std::ffi::{CStr, CString};
use std::net::IpAddr;

use anyhow::{Context, Result};
use property_schema::Scalar;
use virt::network::Network;
use virt::sys;

use super::call::{call_libvirt, trace_call};
use super::error::{IgnoreNotFound, LibvirtResultExt, check_return_code};
use super::object::impl_common_methods;
use super::{Host, ObjectHandle};
use crate::types::{Mac, ObjectId};
use crate::xml::Element;

pub struct NetworkHandle(Network);

#[derive(Clone, PartialEq)]
pub struct DhcpLease {
    pub hostname: Option<String>,
    /// A DHCPv6 lease may have none.
    pub mac: Option<Mac>,
    pub ip: IpAddr,
    /// A Unix timestamp in seconds. Zero means that the lease never expires.
    pub expiry_time: i64,
}

/// The definitions of a network that an update applies to.
#[derive(Clone, Copy, PartialEq)]
pub enum UpdateScope {
    Live,
    Persistent,
    LiveAndPersistent,
}

/// The sections of a network that libvirt can update while it runs.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub enum NetworkSection {
    DhcpRange = sys::VIR_NETWORK_SECTION_IP_DHCP_RANGE,
    DhcpHost = sys::VIR_NETWORK_SECTION_IP_DHCP_HOST,
    DnsHost = sys::VIR_NETWORK_SECTION_DNS_HOST,
    DnsSrv = sys::VIR_NETWORK_SECTION_DNS_SRV,
    DnsTxt = sys::VIR_NETWORK_SECTION_DNS_TXT,
    PortGroup = sys::VIR_NETWORK_SECTION_PORTGROUP,
}

impl NetworkSection {
    /// `entry` without its `value`, for messages. A TXT record's value may be a secret, even one of another program.
    pub fn redact_entry(entry: &Element) -> Element {
        let mut redacted = entry.clone();
        redacted.remove_attribute("value");
        redacted
    }
}

/// libvirt assigns the same free bridge name to two networks that are defined concurrently.
#[derive(Default)]
struct DefineLock(parking_lot::Mutex<()>);

impl ObjectHandle for NetworkHandle {
    impl_common_methods!(
        "network", lookup_network_by_name, lookup_network_by_uuid,
        persistent: sys::VIR_NETWORK_XML_INACTIVE, live: 0
    );

    #[allow(unsafe_code, reason = "`virt` does not wrap a definition with flags")]
    fn define_xml_with_validation(host: &Host, definition: &Element, validate: bool) -> Result<Self> {
        let (connect, xml) = (host.get_connection()?, definition.to_string());
        let lock = host.get_cache::<DefineLock>()?;
        let _guard = lock.0.lock();
        if !validate {
            return call_libvirt("define the network", || connect.define_network_xml(&xml)).map(Self);
        }
        let xml = CString::new(xml)?;
        // SAFETY: the connection and the string outlive the call, and the caller owns the returned network.
        let define = || unsafe {
            let network =
                sys::virNetworkDefineXMLFlags(connect.as_ptr(), xml.as_ptr(), sys::VIR_NETWORK_DEFINE_VALIDATE);
            (!network.is_null()).then(|| Network::from_ptr(network))
        };
        call_libvirt("define the network", || define().ok_or_else(virt::error::Error::last_error)).map(Self)
    }

    fn start_object(&self) -> Result<()> {
        call_libvirt("start the network", || self.0.create())
    }

    fn undefine_object(&self, _: &Host) -> Result<()> {
        call_libvirt("undefine the network", || self.0.undefine()).ignore_not_found().map(drop)
    }
}

impl NetworkHandle {
    pub fn list_networks(host: &Host) -> Result<Vec<Self>> {
        Ok(host
            .call_libvirt("list the networks", |connect| connect.list_all_networks(0))?
            .into_iter()
            .map(Self)
            .collect())
    }

    /// Starts a network that has no persistent definition, and ceases to exist when it stops.
    pub fn start_transient_network(host: &Host, definition: &Element) -> Result<Self> {
        host.call_libvirt("start a transient network", |connect| connect.create_network_xml(&definition.to_string()))
            .map(Self)
    }

    /// The network that another resource references by `id`. Fails if it does not exist.
    pub fn resolve_reference(host: &Host, id: &ObjectId) -> Result<Self> {
        let (uri, name) = (&host.uri, id.resolve_on_host(&host.uri, Self::KIND)?);
        Self::find_by_uuid_or_name(host, name)?
            .with_context(|| format!("{uri} has no network `{name}`; see `virsh net-list --all`"))
    }

    /// Adds or removes `entry` atomically. For a DHCP section, `subnet_index` selects the `<ip>` element.
    pub fn update_entry(
        &self,
        is_addition: bool,
        section: NetworkSection,
        entry: &Element,
        subnet_index: Option<usize>,
        scope: UpdateScope,
    ) -> Result<()> {
        let (command, verb) = match is_addition {
            true => (sys::VIR_NETWORK_UPDATE_COMMAND_ADD_LAST, "add"),
            false => (sys::VIR_NETWORK_UPDATE_COMMAND_DELETE, "remove"),
        };
        let flags = match scope {
            UpdateScope::Live => sys::VIR_NETWORK_UPDATE_AFFECT_LIVE,
            UpdateScope::Persistent => sys::VIR_NETWORK_UPDATE_AFFECT_CONFIG,
            UpdateScope::LiveAndPersistent => {
                sys::VIR_NETWORK_UPDATE_AFFECT_LIVE | sys::VIR_NETWORK_UPDATE_AFFECT_CONFIG
            }
        };
        let mut request = entry.clone();
        // libvirt would also match every record that shares one of the names.
        if !is_addition && section == NetworkSection::DnsHost {
            request.remove_path("hostname");
        }
        let parent = subnet_index.map_or(Ok(-1), i32::try_from)?;
        let action = format!("{verb} {}", NetworkSection::redact_entry(entry));
        let update = || self.0.update(command, section as u32, parent, &request.to_string(), flags);
        trace_call("update the network", update).add_context(&action)
    }

    #[allow(unsafe_code, reason = "`virt` does not wrap leases")]
    pub fn list_leases(&self, mac: Option<Mac>) -> Result<Vec<DhcpLease>> {
        let mac = mac.map(|mac| CString::new(mac.to_string())).transpose()?;
        let mac = mac.as_deref().map_or(std::ptr::null(), CStr::as_ptr);
        let mut list = std::ptr::null_mut();
        // SAFETY: the network and the string outlive the call.
        let mut query = || unsafe { sys::virNetworkGetDHCPLeases(self.0.as_ptr(), mac, &mut list, 0) };
        let count = call_libvirt("read the network's leases", || check_return_code(query()))?;
        // SAFETY: `list` has `count` leases, each with an address, and the caller owns them.
        let leases = (0..count).filter_map(|index| unsafe {
            let lease = *list.add(index);
            let ip = CStr::from_ptr((*lease).ipaddr).to_string_lossy().parse();
            let copy_string = |pointer: *mut libc::c_char| {
                (!pointer.is_null()).then(|| CStr::from_ptr(pointer).to_string_lossy().into_owned())
            };
            let (mac, hostname) =
                (copy_string((*lease).mac).map(|mac| Mac::parse(&mac)), copy_string((*lease).hostname));
            let expires = (*lease).expirytime;
            sys::virNetworkDHCPLeaseFree(lease);
            Some(DhcpLease { hostname, mac: mac.and_then(Result::ok), ip: ip.ok()?, expiry_time: expires })
        });
        let leases = leases.collect();
        // SAFETY: the list is null or came from `malloc`, and is not used again.
        unsafe { libc::free(list.cast()) };
        Ok(leases)
    }
}
