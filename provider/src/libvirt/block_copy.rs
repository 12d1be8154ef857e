//! Host-side block copies. libvirt has no call to download a URL, and its volume cloning probes the format, cannot be
//! cancelled and is limited to pools. QEMU has none of these limits, so the image is attached to a paused domain.

mod features;
mod jobs;
mod layers;

use std::ffi::CStr;
use std::ops::Range;

use anyhow::{Context, Result, bail};
use tokio::sync::OwnedSemaphorePermit;
use uuid::Uuid;
use virt::domain::{BlockInfo, Domain};
use virt::sys;

use super::call::call_libvirt;
use super::error::{LibvirtResultExt, check_return_code};
use super::object::read_xml;
use super::{CopyDepth, Host, KnownMessage, block_job, readable_files};
use crate::image::DowngradePolicy;
use crate::xml::Element;

pub(super) const NAME_PREFIX: &str = "pulumi-copy-";
const DISK_TARGET: &CStr = c"vda";
/// The size of one HTTP request, in bytes. QEMU hangs if several are in flight.
const HTTP_REQUEST_SIZE: u32 = 4 << 20;
/// A proxy URL with a scheme that libcurl does not support, so it fails each request before it opens a connection.
pub(super) const REJECTING_PROXY: &str = "downgrade-refused://127.0.0.1";

/// Limits the calls in progress on a host's connection for copies. With five, the daemon reads no keepalive responses,
/// and closes the connection after 30 s. Under AppArmor, each call can wait for the others' profile updates.
const MAX_COPY_CALLS: usize = 4;

pub(super) fn acquire_permit(host: &Host) -> Result<OwnedSemaphorePermit> {
    Ok(host.context.block_on(host.get_semaphore("copy calls", MAX_COPY_CALLS)?.acquire_owned())??)
}

/// A paused transient domain that gives QEMU access to a disk. It is destroyed on drop, or when the connection closes.
pub struct CopyDomain<'a> {
    host: &'a Host<'a>,
    domain: Domain,
    is_remote: bool,
}

/// A started block copy failed in the domain with this name. libvirt does not report the reason.
#[derive(Debug, thiserror::Error)]
#[error("the block copy failed; check the pool's free space, and QEMU's log of `{0}` on the host")]
pub struct BlockCopyError(String);

impl<'a> CopyDomain<'a> {
    /// Opens `disk`, a `<disk>` with its source and format, read-only.
    pub fn open_disk(host: &'a Host, disk: Element) -> Result<Self> {
        Self::open_writable_disk(host, disk.with_value("readonly", ""))
    }

    /// Opens the HTTP(S) `disk` read-only, beside a `local_copy` for [`Self::compare_disks`].
    pub fn open_url(
        host: &'a Host,
        disk: Element,
        local_copy: Option<Element>,
        downgrade: DowngradePolicy,
    ) -> Result<Self> {
        let mut domain = Element::new("domain");
        // QEMU follows every redirect and has no option against that, but libcurl selects a proxy for each scheme.
        if downgrade != DowngradePolicy::Allow && disk.get_value("source/@protocol") == Some("https") {
            domain.set_attribute("xmlns:qemu", "http://libvirt.org/schemas/domain/qemu/1.0");
            for variable in ["http_proxy", "ftp_proxy"] {
                let setting =
                    Element::new("qemu:env").with_value("@name", variable).with_value("@value", REJECTING_PROXY);
                domain.get_or_insert("qemu:commandline").append_child(setting);
            }
        }
        if let Some(local_copy) = local_copy {
            let local_copy = local_copy
                .with_value("readonly", "")
                .with_value("target/@dev", "vdb")
                .with_value("target/@bus", "virtio");
            domain.get_or_insert("devices").append_child(local_copy);
        }
        Self::start_domain(host, domain, disk.with_value("readonly", ""))
    }

    /// Whether [`Self::open_url`] failed because of a redirect to a plaintext protocol.
    pub fn is_downgrade_error(error: &anyhow::Error) -> bool {
        KnownMessage::RedirectRejected.matches_error(error)
    }

    /// Resizes `disk` to `bytes`, for cases that libvirt's storage driver rejects.
    pub fn resize_disk(host: &'a Host, disk: Element, bytes: u64) -> Result<()> {
        Self::open_writable_disk(host, disk)?.set_capacity(bytes)
    }

    /// Writes the cached data of `disk` to its storage, which an upload does not.
    pub fn flush_disk(host: &'a Host, disk: Element) -> Result<()> {
        let copier = Self::open_writable_disk(host, disk)?;
        // QEMU flushes only a disk that it has written, and a resize counts as a write.
        copier.set_capacity(copier.get_capacity()?)?;
        copier.execute_command("stop", serde_json::json!({})).map(drop)
    }

    fn set_capacity(&self, bytes: u64) -> Result<()> {
        let (target, flags) = (DISK_TARGET.to_string_lossy(), sys::VIR_DOMAIN_BLOCK_RESIZE_BYTES);
        self.with_permit(|| call_libvirt("resize the volume", || self.domain.block_resize(&target, bytes, flags)))
    }

    /// Opens `disk`, a `<disk>` with its source and format, for writing unless it has `<readonly>`.
    pub fn open_writable_disk(host: &'a Host, disk: Element) -> Result<Self> {
        Self::start_domain(host, Element::new("domain"), disk)
    }

    /// Completes the definition `domain`, with `disk` as its first disk, and starts it paused.
    fn start_domain(host: &'a Host, mut domain: Element, mut disk: Element) -> Result<Self> {
        readable_files::set_paths(&mut domain, readable_files::list_paths(&disk));
        readable_files::set_paths(&mut disk, []);
        let is_remote = disk.get_value("source/@protocol").is_some_and(|protocol| protocol.starts_with("http"));
        let disk = disk.with_value("target/@dev", DISK_TARGET.to_string_lossy()).with_value("target/@bus", "virtio");
        // The destination inherits these two settings, and therefore stays sparse.
        let discard = disk.get_value("driver/@discard").unwrap_or("unmap").to_owned();
        let disk = disk.with_value("driver/@discard", discard).with_value("driver/@detect_zeroes", "unmap");
        domain.get_or_insert("devices").append_child(disk);
        Self::start_paused_domain(host, domain, is_remote)
    }

    fn start_paused_domain(host: &'a Host, domain: Element, is_remote: bool) -> Result<Self> {
        let capabilities = host.get_capabilities()?;
        let arch = capabilities.get_value("host/cpu/arch").unwrap_or_default();
        let guest_archs = capabilities.find_all(&format!("guest/arch[@name={arch}]"));
        let guest_arch =
            guest_archs.first().with_context(|| format!("{} has no QEMU to copy with; install it", host.uri))?;
        let mut domain = domain
            .with_value("@type", guest_arch.get_value("domain/@type").unwrap_or("qemu"))
            .with_value("name", format!("{NAME_PREFIX}{}", Uuid::new_v4()))
            .with_value("title", "Copies an image for Pulumi, and ends with that run")
            .with_value("memory", 16 << 10)
            .with_value("os/type", "hvm")
            .with_value("os/type/@arch", arch)
            .with_value("devices/controller[@type=usb]/@model", "none")
            .with_value("devices/memballoon/@model", "none");
        if guest_arch.find_all("machine").iter().any(|machine| machine.get_text() == "virt") {
            domain.set_value("os/type/@machine", "virt");
        }

        let _permit = acquire_permit(host)?;
        let connect = host.get_copy_connection()?;
        let flags = sys::VIR_DOMAIN_START_PAUSED | sys::VIR_DOMAIN_START_AUTODESTROY;
        let xml = readable_files::encode_placeholder(&domain).to_string();
        let domain = call_libvirt("open the image on the host", || connect.create_domain_xml(&xml, flags))?;
        Ok(Self { host, domain, is_remote })
    }

    /// The size of the disk, in whole sectors.
    pub fn get_capacity(&self) -> Result<u64> {
        Ok(self.get_block_info()?.capacity)
    }

    fn get_block_info(&self) -> Result<BlockInfo> {
        let _permit = acquire_permit(self.host)?;
        call_libvirt("read the size of the image", || self.domain.block_info(&DISK_TARGET.to_string_lossy(), 0))
    }

    /// The exact length of a raw file or device.
    pub fn get_file_length(&self) -> Result<u64> {
        Ok(self.get_block_info()?.physical)
    }

    /// The disk's live definition, with the backing chain that QEMU has opened.
    pub fn get_disk(&self) -> Result<Element> {
        let _permit = acquire_permit(self.host)?;
        let domain = read_xml("read the live XML of the copy domain", || self.domain.xml_desc(0))?
            .context("the domain that reads the image has stopped")?;
        domain
            .find_all("devices/disk")
            .into_iter()
            .next()
            .cloned()
            .context("the domain that reads the image has no disk")
    }

    /// The first `length` bytes of a raw file or device.
    pub fn read_header(&self, length: u64) -> Result<Vec<u8>> {
        self.read_range(0..length.min(self.get_file_length()?))
    }

    /// Reads `range`, of at most 4 MiB, from a raw file or device.
    #[allow(unsafe_code, reason = "`virt` does not wrap this call")]
    pub fn read_range(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let _permit = acquire_permit(self.host)?;
        let mut data = vec![0_u8; (range.end - range.start).try_into()?];
        let (domain, buffer) = (&self.domain, data.as_mut_ptr().cast());
        // SAFETY: the buffer has the length that is given, and all three pointers outlive the call.
        let peek = || unsafe {
            sys::virDomainBlockPeek(domain.as_ptr(), DISK_TARGET.as_ptr(), range.start, data.len(), buffer, 0)
        };
        call_libvirt("read the image", || check_return_code(peek())).map(|_| data)
    }

    /// Copies the disk to `destination`, a `<disk>` of the same size. `on_progress` receives the copied and total
    /// bytes.
    pub fn copy_disk_to(&self, destination: &Element, on_progress: impl FnMut(u64, u64) -> Result<()>) -> Result<()> {
        self.copy_layers_to(destination, CopyDepth::WholeChain, on_progress)
    }

    /// Like [`Self::copy_disk_to`], for the layers that `depth` selects.
    pub fn copy_layers_to(
        &self,
        destination: &Element,
        depth: CopyDepth,
        mut on_progress: impl FnMut(u64, u64) -> Result<()>,
    ) -> Result<()> {
        let (domain, target) = (&self.domain, &*DISK_TARGET.to_string_lossy());
        let request_size = self.is_remote.then_some(HTTP_REQUEST_SIZE);
        self.with_permit(|| block_job::start_copy(domain, target, destination, depth, request_size))?;
        block_job::poll_until(self.host, || {
            let Some((copied_bytes, total_bytes)) = self.with_permit(|| block_job::get_progress(domain, target))?
            else {
                bail!(BlockCopyError(self.domain.name().add_context("read the domain's name")?));
            };
            on_progress(copied_bytes, total_bytes)?;
            Ok(copied_bytes == total_bytes && self.get_disk()?.get_value("mirror/@ready") == Some("yes"))
        })?;
        self.with_permit(|| block_job::end_job(domain, target, 0))
    }

    fn with_permit<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let _permit = acquire_permit(self.host)?;
        call()
    }
}

impl Drop for CopyDomain<'_> {
    fn drop(&mut self) {
        // A cancelled request gets no permit, and must still destroy its domain.
        let _permit = acquire_permit(self.host);
        let _ = call_libvirt("stop the copy domain", || self.domain.destroy());
    }
}
