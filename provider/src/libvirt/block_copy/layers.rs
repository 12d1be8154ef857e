//! A copy domain that may write to every layer of a backing chain.

use anyhow::{Result, ensure};

use super::CopyDomain;
use crate::libvirt::{DomainHandle, Host};
use crate::xml::Element;

impl<'a> CopyDomain<'a> {
    /// The target of the disk of [`Self::open_chain`].
    pub const CHAIN_TARGET: &'static str = "sda";

    /// Opens `disk` for writing. It is hot-plugged, since AppArmor denies writes to the backing files of any other.
    pub fn open_chain(host: &'a Host, disk: Element) -> Result<Self> {
        let domain = Element::new("domain").with_value("devices/controller[@type=scsi]/@model", "virtio-scsi");
        let copier = Self::start_paused_domain(host, domain, false)?;
        let disk = disk.with_value("target/@dev", Self::CHAIN_TARGET).with_value("target/@bus", "scsi");
        let is_attached = copier.with_permit(|| copier.to_handle().attach_device(&disk))?;
        ensure!(is_attached, "the QEMU of {} cannot hot-plug a SCSI disk", host.uri);
        Ok(copier)
    }

    /// The domain, for the calls that it shares with guests.
    pub fn to_handle(&self) -> DomainHandle {
        DomainHandle(self.domain.clone())
    }
}
