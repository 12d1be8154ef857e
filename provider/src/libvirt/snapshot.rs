//! libvirt's calls for snapshots: their metadata, saved memory, and freezing a guest's file systems.

use anyhow::{Context, Result};
use tokio::sync::OwnedSemaphorePermit;
use virt::domain::Domain;
use virt::domain_snapshot::DomainSnapshot;
use virt::sys;

use super::call::call_libvirt;
use super::error::{IgnoreNotFound, LibvirtResultExt, check_return_code};
use super::object::read_xml;
use super::{DomainHandle, Host, OBJECT_NOT_FOUND, readable_files};
use crate::xml::Element;

/// Limits the slow snapshot calls on a host's main connection. The daemon serves five calls per connection, and a thaw
/// must not wait behind other guests' freezes.
const MAX_SNAPSHOT_CALLS: usize = 3;

impl Host<'_> {
    pub fn acquire_snapshot_permit(&self) -> Result<OwnedSemaphorePermit> {
        let permits = self.get_semaphore("snapshot calls", MAX_SNAPSHOT_CALLS)?;
        // The rollback of a cancelled request cannot wait.
        permits.clone().try_acquire_owned().or_else(|_| Ok(self.context.block_on(permits.acquire_owned())??))
    }

    /// The definition in the memory image at `path`.
    pub fn read_memory_definition(&self, path: &str) -> Result<Element> {
        let (connect, flags) = (self.get_connection()?, sys::VIR_DOMAIN_SAVE_IMAGE_XML_SECURE);
        read_xml("read the saved memory's XML", || connect.save_image_xml_desc(path, flags))?.context(OBJECT_NOT_FOUND)
    }

    /// Runs a stopped guest from the memory image at `path`, with the live `definition`.
    pub fn restore_memory(&self, path: &str, definition: &Element) -> Result<()> {
        let (xml, _permit) = (definition.to_string(), self.acquire_snapshot_permit()?);
        self.call_libvirt("restore the guest's memory", |connect| {
            connect.restore_domain_flags(path, Some(&xml), sys::VIR_DOMAIN_SAVE_RUNNING)
        })
    }
}

/// Applies `convert` to the domain definitions in `snapshot`.
fn convert_definitions(mut snapshot: Element, convert: impl Fn(Element) -> Element) -> Element {
    for definition in snapshot.iter_children_mut().filter(|child| ["domain", "inactiveDomain"].contains(&&*child.name))
    {
        *definition = convert(std::mem::take(definition));
    }
    snapshot
}

fn read_snapshot(snapshot: &DomainSnapshot) -> Result<Option<Element>> {
    let definition = read_xml("read a snapshot's XML", || snapshot.xml_desc(sys::VIR_DOMAIN_SNAPSHOT_XML_SECURE))?;
    Ok(definition.map(|definition| convert_definitions(definition, readable_files::decode_placeholder)))
}

impl DomainHandle {
    fn list_snapshot_handles(&self) -> Result<Vec<DomainSnapshot>> {
        let snapshots = call_libvirt("list the domain's snapshots", || self.0.list_all_snapshots(0));
        Ok(snapshots.ignore_not_found()?.unwrap_or_default())
    }

    fn get_snapshot_handle(&self, name: &str) -> Result<DomainSnapshot> {
        call_libvirt("look up the snapshot", || Domain::lookup_snapshot_by_name(&self.0, name, 0))
    }

    /// The definitions of the snapshots whose name `is_selected`.
    pub fn list_snapshots(&self, is_selected: impl Fn(&str) -> bool) -> Result<Vec<Element>> {
        let mut definitions = Vec::new();
        for snapshot in self.list_snapshot_handles()? {
            if is_selected(&snapshot.name().add_context("read the snapshot's name")?) {
                definitions.extend(read_snapshot(&snapshot)?);
            }
        }
        Ok(definitions)
    }

    pub fn get_current_snapshot_name(&self) -> Result<Option<String>> {
        let current = call_libvirt("look up the current snapshot", || self.0.current_snapshot(0)).ignore_not_found()?;
        current.map(|snapshot| snapshot.name().add_context("read the snapshot's name")).transpose()
    }

    /// Has the running guest's QEMU create the overlays and the memory image that `request` names.
    pub fn create_external_snapshot(&self, request: &Element, keeps_metadata: bool) -> Result<()> {
        let flags = sys::VIR_DOMAIN_SNAPSHOT_CREATE_ATOMIC
            | if request.has_path("memory/@file") { 0 } else { sys::VIR_DOMAIN_SNAPSHOT_CREATE_DISK_ONLY }
            | if keeps_metadata { 0 } else { sys::VIR_DOMAIN_SNAPSHOT_CREATE_NO_METADATA };
        call_libvirt("create the snapshot", || self.0.create_snapshot_xml(&request.to_string(), flags)).map(drop)
    }

    /// Creates or replaces the metadata of a snapshot. No disk is modified.
    pub fn define_snapshot(&self, snapshot: &Element, is_current: bool) -> Result<()> {
        let xml =
            convert_definitions(snapshot.clone(), |domain| readable_files::encode_placeholder(&domain)).to_string();
        let flags = sys::VIR_DOMAIN_SNAPSHOT_CREATE_REDEFINE
            | if is_current { sys::VIR_DOMAIN_SNAPSHOT_CREATE_CURRENT } else { 0 };
        call_libvirt("define the snapshot", || self.0.create_snapshot_xml(&xml, flags)).map(drop)
    }

    /// Deletes only the metadata of the snapshot `name`. Succeeds if there is none.
    pub fn undefine_snapshot(&self, name: &str) -> Result<()> {
        let undefine = |snapshot: DomainSnapshot| {
            call_libvirt("undefine the snapshot", || snapshot.delete(sys::VIR_DOMAIN_SNAPSHOT_DELETE_METADATA_ONLY))
        };
        self.get_snapshot_handle(name).and_then(undefine).ignore_not_found().map(drop)
    }

    /// Reverts to the internal snapshot `name`, whose `inactiveDomain` becomes the persistent definition.
    pub fn revert_to_snapshot(&self, host: &Host, name: &str, state: RevertedState) -> Result<()> {
        let (snapshot, _permit) = (self.get_snapshot_handle(name)?, host.acquire_snapshot_permit()?);
        let flags = match state {
            RevertedState::Stopped => 0,
            RevertedState::Paused => sys::VIR_DOMAIN_SNAPSHOT_REVERT_PAUSED,
            RevertedState::Running => sys::VIR_DOMAIN_SNAPSHOT_REVERT_RUNNING,
        };
        call_libvirt("revert to the snapshot", || snapshot.revert(flags))
    }

    pub fn is_persistent(&self) -> Result<bool> {
        call_libvirt("check whether the domain is persistent", || self.0.is_persistent())
    }

    pub fn pause_domain(&self) -> Result<()> {
        call_libvirt("pause the domain", || self.0.suspend())
    }

    /// Fails unless the guest agent answers. It refuses this query while the file systems are frozen.
    pub fn ping_agent(&self) -> Result<()> {
        call_libvirt("query the guest agent", || self.0.time(0)).map(drop)
    }

    #[allow(unsafe_code, reason = "`virt` does not wrap this call")]
    pub fn freeze_file_systems(&self) -> Result<()> {
        // SAFETY: the domain outlives the call, and an empty list of mount points selects all.
        let freeze = || unsafe { sys::virDomainFSFreeze(self.0.as_ptr(), std::ptr::null_mut(), 0, 0) };
        call_libvirt("freeze the guest's file systems", || check_return_code(freeze())).map(drop)
    }

    #[allow(unsafe_code, reason = "`virt` does not wrap this call")]
    pub fn thaw_file_systems(&self) -> Result<()> {
        // SAFETY: the domain outlives the call, and an empty list of mount points selects all.
        let thaw = || unsafe { sys::virDomainFSThaw(self.0.as_ptr(), std::ptr::null_mut(), 0, 0) };
        call_libvirt("thaw the guest's file systems", || check_return_code(thaw())).map(drop)
    }
}

/// The state of a guest after a revert. A snapshot with internal memory always starts QEMU.
#[derive(Clone, Copy)]
pub enum RevertedState {
    Stopped,
    Paused,
    Running,
}
