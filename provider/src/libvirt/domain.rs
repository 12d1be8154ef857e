//! Domains: lifecycle, managed save, metadata and guest addresses.

use std::ffi::{CStr, CString};
use std::net::IpAddr;

use anyhow::Result;
use property_schema::Scalar;
use virt::domain::{Domain, DomainPausedReason, DomainStateReason};
use virt::enumutil::Enum;
use virt::sys;

use super::call::call_libvirt;
use super::error::{IgnoreNotFound, LibvirtResultExt, check_return_code};
use super::migration::location::RunState;
use super::object::{impl_common_methods, read_xml};
use super::versions::UNDEFINE_TPM_FLAG;
use super::{EventSubscription, Host, ObjectHandle, readable_files};
use crate::types::Mac;
use crate::xml::Element;

/// The XML namespace of the provider's element in a domain's `<metadata>`.
const METADATA_NAMESPACE: &str = "urn:pulumi-resource-libvirt:restart";
const METADATA_PREFIX: &str = "pulumi";
const START_PENDING_ELEMENT: &str = "startOwed";

#[derive(Clone)]
pub struct DomainHandle(pub(super) Domain);

#[derive(Clone, Copy)]
pub enum AddressSource {
    Agent,
    Arp,
}

impl ObjectHandle for DomainHandle {
    // Without the secure flag, a redefinition would drop the console's password.
    impl_common_methods!(
        "domain", lookup_domain_by_name, lookup_domain_by_uuid,
        persistent: sys::VIR_DOMAIN_XML_INACTIVE | sys::VIR_DOMAIN_XML_SECURE, live: sys::VIR_DOMAIN_XML_SECURE
    );

    fn define_xml_with_validation(host: &Host, definition: &Element, validate: bool) -> Result<Self> {
        let flags = if validate { sys::VIR_DOMAIN_DEFINE_VALIDATE } else { 0 };
        let xml = readable_files::encode_placeholder(definition).to_string();
        host.call_libvirt("define the domain", |connect| connect.define_domain_xml_flags(&xml, flags)).map(Self)
    }

    fn get_cached_running_state(&self) -> Option<bool> {
        Some(self.was_running_at_lookup())
    }

    fn start_object(&self) -> Result<()> {
        call_libvirt("start the domain", || self.0.create())
    }

    fn undefine_object(&self, host: &Host) -> Result<()> {
        self.undefine_with_nvram(host, NvramAction::Keep)
    }
}

/// What an undefine does with the domain's NVRAM file.
#[derive(Clone, Copy, PartialEq)]
pub enum NvramAction {
    Keep,
    Delete,
}

impl DomainHandle {
    pub fn undefine_with_nvram(&self, host: &Host, nvram: NvramAction) -> Result<()> {
        self.undefine_with_flags(host, nvram, sys::VIR_DOMAIN_UNDEFINE_TPM)
    }

    /// Undefines a domain whose NVRAM and TPM state another host may use.
    pub fn undefine_keeping_state(&self, host: &Host) -> Result<()> {
        self.undefine_with_flags(host, NvramAction::Keep, sys::VIR_DOMAIN_UNDEFINE_KEEP_TPM)
    }

    fn undefine_with_flags(&self, host: &Host, nvram: NvramAction, tpm_flag: u32) -> Result<()> {
        let mut flags = sys::VIR_DOMAIN_UNDEFINE_MANAGED_SAVE
            | sys::VIR_DOMAIN_UNDEFINE_SNAPSHOTS_METADATA
            | sys::VIR_DOMAIN_UNDEFINE_CHECKPOINTS_METADATA
            | match nvram {
                NvramAction::Keep => sys::VIR_DOMAIN_UNDEFINE_KEEP_NVRAM,
                NvramAction::Delete => sys::VIR_DOMAIN_UNDEFINE_NVRAM,
            };
        if UNDEFINE_TPM_FLAG.contains(host.get_daemon_version()?) {
            flags |= tpm_flag;
        }
        call_libvirt("undefine the domain", || self.0.undefine_flags(flags)).ignore_not_found().map(drop)
    }

    pub fn list_domains(host: &Host, only_running: bool) -> Result<Vec<Self>> {
        Self::list_with_flags(host, if only_running { sys::VIR_CONNECT_LIST_DOMAINS_ACTIVE } else { 0 })
    }

    pub fn list_with_snapshots(host: &Host) -> Result<Vec<Self>> {
        Self::list_with_flags(host, sys::VIR_CONNECT_LIST_DOMAINS_HAS_SNAPSHOT)
    }

    pub fn has_checkpoints(&self, host: &Host) -> Result<bool> {
        let (domains, uuid) =
            (Self::list_with_flags(host, sys::VIR_CONNECT_LIST_DOMAINS_HAS_CHECKPOINT)?, self.get_uuid()?);
        Ok(domains.iter().any(|other| other.get_uuid().ok() == Some(uuid)))
    }

    pub fn list_with_managed_save(host: &Host) -> Result<Vec<Self>> {
        Self::list_with_flags(host, sys::VIR_CONNECT_LIST_DOMAINS_MANAGEDSAVE)
    }

    fn list_with_flags(host: &Host, flags: u32) -> Result<Vec<Self>> {
        let domains = host.call_libvirt("list the domains", |connect| connect.list_all_domains(flags))?;
        Ok(domains.into_iter().map(Self).collect())
    }

    /// Whether the domain was running at lookup. Makes no remote call.
    pub fn was_running_at_lookup(&self) -> bool {
        self.0.id().is_some()
    }

    /// The domain's numeric id at lookup, which changes with each start.
    pub fn get_runtime_id(&self) -> Option<u32> {
        self.0.id()
    }

    /// Whether this is the transient domain of a [`CopyDomain`](super::CopyDomain), of any run.
    pub fn is_copy_domain(&self) -> bool {
        self.get_name().is_ok_and(|name| name.starts_with(super::block_copy::NAME_PREFIX))
    }

    pub fn get_disk_capacity(&self, target: &str) -> Result<u64> {
        Ok(call_libvirt("read the size of the guest's disk", || self.0.block_info(target, 0))?.capacity)
    }

    /// The physical size of the domain's disk whose source is the block device at `path`, regardless of its format.
    pub fn get_device_size(&self, path: &str) -> Result<u64> {
        Ok(call_libvirt("read the size of the guest's device", || self.0.block_info(path, 0))?.physical)
    }

    pub fn is_shut_off_by_migration(&self) -> Result<bool> {
        Ok(self.get_run_state()? == RunState::ShutOffByMigration)
    }

    /// The definition in the managed save. `None` if the domain has resumed since it was listed.
    pub fn get_managed_save_definition(&self) -> Result<Option<Element>> {
        self.read_managed_save(0)
    }

    #[allow(unsafe_code, reason = "`virt` does not wrap this call")]
    fn read_managed_save(&self, flags: u32) -> Result<Option<Element>> {
        // SAFETY: the domain outlives the call, and the caller owns the C string that it returns.
        let result = read_xml("read the managed save's XML", || unsafe {
            let pointer = sys::virDomainManagedSaveGetXMLDesc(self.0.as_ptr(), flags);
            if pointer.is_null() {
                Err(virt::error::Error::last_error())
            } else {
                let xml = CStr::from_ptr(pointer).to_string_lossy().into_owned();
                libc::free(pointer.cast());
                Ok(xml)
            }
        });
        result.ignore_inactive().map(Option::flatten)
    }

    /// Applies `update` to the definition in the managed save, if there is one.
    #[allow(unsafe_code, reason = "`virt` does not wrap this call")]
    pub fn edit_managed_save(&self, update: impl FnOnce(&mut Element) -> Result<()>) -> Result<()> {
        let Some(previous) = self.read_managed_save(sys::VIR_DOMAIN_SAVE_IMAGE_XML_SECURE)? else { return Ok(()) };
        let mut definition = previous.clone();
        update(&mut definition)?;
        if definition == previous {
            return Ok(());
        }
        let xml = CString::new(definition.to_string())?;
        // SAFETY: both pointers outlive the call.
        let define = || unsafe { sys::virDomainManagedSaveDefineXML(self.0.as_ptr(), xml.as_ptr(), 0) };
        call_libvirt("edit the domain's managed save", || check_return_code(define())).map(drop)
    }

    /// Requests a guest shutdown, through the guest agent or else by ACPI.
    pub fn request_shutdown(&self) -> Result<()> {
        // A paused or suspended guest ignores the request.
        match call_libvirt("read the state of the domain", || self.0.state())?.0.to_raw() {
            sys::VIR_DOMAIN_PAUSED => self.resume_domain()?,
            sys::VIR_DOMAIN_PMSUSPENDED => call_libvirt("wake the domain", || self.0.pm_wakeup(0))?,
            _ => {}
        }
        call_libvirt("request a guest shutdown", || self.0.shutdown())
    }

    pub fn is_paused_by_io_error(&self) -> Result<bool> {
        let (_, reason) = call_libvirt("read the state of the domain", || self.0.state())?;
        Ok(matches!(reason, Enum::Known(DomainStateReason::Paused(reason)) if reason.is(DomainPausedReason::IOError)))
    }

    pub fn has_managed_save(&self) -> Result<bool> {
        call_libvirt("check for the domain's managed save", || self.0.has_managed_save(0))
    }

    pub fn rename_domain(&self, name: &str) -> Result<()> {
        call_libvirt("rename the domain", || self.0.rename(name, 0))
    }

    pub fn set_live_title(&self, title: Option<&str>) -> Result<()> {
        self.set_live_text_metadata(sys::VIR_DOMAIN_METADATA_TITLE, title)
    }

    pub fn set_live_description(&self, description: Option<&str>) -> Result<()> {
        self.set_live_text_metadata(sys::VIR_DOMAIN_METADATA_DESCRIPTION, description)
    }

    pub fn subscribe_to_events(&self) -> Result<EventSubscription> {
        EventSubscription::new(&self.0)
    }

    /// Sets or removes the provider's metadata `element` in the live definition only, so it lasts until the domain
    /// stops.
    pub fn set_live_metadata(&self, element: Option<&Element>) -> Result<()> {
        self.set_live_only_metadata((METADATA_PREFIX, METADATA_NAMESPACE), element)
    }

    pub fn get_live_metadata(&self) -> Result<Option<Element>> {
        let (metadata_type, flags) = (sys::VIR_DOMAIN_METADATA_ELEMENT as i32, sys::VIR_DOMAIN_AFFECT_CURRENT);
        let element = call_libvirt("read the domain's metadata", || {
            self.0.metadata(metadata_type, Some(METADATA_NAMESPACE), flags)
        })
        .ignore_not_found()?;
        // A start copies the start-pending marker from the persistent definition.
        Ok(element.as_deref().map(Element::parse).transpose()?.filter(|element| element.name != START_PENDING_ELEMENT))
    }

    /// Sets or clears the marker, in the persistent definition, that the domain is stopped only for a restart.
    pub fn set_start_pending(&self, is_pending: bool) -> Result<()> {
        let marker = is_pending.then(|| Element::new(START_PENDING_ELEMENT));
        self.set_persistent_metadata((METADATA_PREFIX, METADATA_NAMESPACE), marker.as_ref())
    }

    pub fn remove_start_marker(definition: &mut Element) {
        definition.remove_path(&format!("metadata/{METADATA_PREFIX}:{START_PENDING_ELEMENT}"));
    }

    pub fn is_start_pending(persistent: &Element) -> bool {
        persistent.has_path(&format!("metadata/{METADATA_PREFIX}:{START_PENDING_ELEMENT}"))
    }

    /// Sets or removes the metadata `element` of the `namespace`, a prefix and a URI, in the persistent definition.
    pub fn set_persistent_metadata(&self, namespace: (&str, &str), element: Option<&Element>) -> Result<()> {
        self.set_namespaced_metadata(
            namespace,
            element.map(Element::to_string).as_deref(),
            sys::VIR_DOMAIN_AFFECT_CONFIG,
        )
    }

    /// Like [`Self::set_persistent_metadata`], in the live definition only.
    pub fn set_live_only_metadata(&self, namespace: (&str, &str), element: Option<&Element>) -> Result<()> {
        self.set_namespaced_metadata(namespace, element.map(Element::to_string).as_deref(), sys::VIR_DOMAIN_AFFECT_LIVE)
    }

    pub(super) fn set_namespaced_metadata(
        &self,
        (prefix, namespace): (&str, &str),
        element: Option<&str>,
        flags: u32,
    ) -> Result<()> {
        let metadata_type = sys::VIR_DOMAIN_METADATA_ELEMENT as i32;
        call_libvirt("change the domain's metadata", || {
            self.0.set_metadata(metadata_type, element, Some(prefix), Some(namespace), flags)
        })
    }

    fn set_live_text_metadata(&self, metadata_type: u32, text: Option<&str>) -> Result<()> {
        call_libvirt("change the running domain's metadata", || {
            self.0.set_metadata(metadata_type as i32, text, None, None, sys::VIR_DOMAIN_AFFECT_LIVE)
        })
    }

    pub fn resize_disk(&self, target: &str, bytes: u64) -> Result<()> {
        call_libvirt("resize the running guest's disk", || {
            self.0.block_resize(target, bytes, sys::VIR_DOMAIN_BLOCK_RESIZE_BYTES)
        })
    }

    /// The addresses of the interface `mac`. Fails while `source` is unavailable, as before the guest agent starts.
    pub fn list_ip_addresses(&self, source: AddressSource, mac: Mac) -> Result<Vec<IpAddr>> {
        let source = match source {
            AddressSource::Agent => sys::VIR_DOMAIN_INTERFACE_ADDRESSES_SRC_AGENT,
            AddressSource::Arp => sys::VIR_DOMAIN_INTERFACE_ADDRESSES_SRC_ARP,
        };
        let interfaces =
            call_libvirt("read the guest's addresses", || self.0.interface_addresses(source, 0))?.into_iter();
        let matching = interfaces.filter(|interface| interface.hwaddr.as_deref().map(Mac::parse) == Some(Ok(mac)));
        Ok(matching.flat_map(|interface| interface.addrs).filter_map(|address| address.addr.parse().ok()).collect())
    }
}
