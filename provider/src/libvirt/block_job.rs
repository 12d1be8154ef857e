//! libvirt's block copy jobs, in a guest or in a copy domain.

#![allow(unsafe_code, reason = "`virt` does not wrap block jobs")]

use std::ffi::CString;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use virt::domain::Domain;
use virt::sys;

use super::call::call_libvirt;
use super::error::check_return_code;
use super::typed_parameters::TypedParameters;
use super::{DomainHandle, Host, OBJECT_NOT_FOUND, ObjectHandle};
use crate::xml::Element;

/// The layers of a backing chain that a copy includes.
#[derive(Clone, Copy, PartialEq)]
pub enum CopyDepth {
    WholeChain,
    /// The destination has a backing file with the same content.
    TopLayer,
}

/// Starts to copy the disk `target` to the existing `destination`, in requests of `request_size` bytes if that is set.
pub(super) fn start_copy(
    domain: &Domain,
    target: &str,
    destination: &Element,
    depth: CopyDepth,
    request_size: Option<u32>,
) -> Result<()> {
    let flags = if depth == CopyDepth::TopLayer { sys::VIR_DOMAIN_BLOCK_COPY_SHALLOW } else { 0 };
    start_copy_with_flags(domain, target, destination, flags, request_size)
}

pub(super) fn start_copy_with_flags(
    domain: &Domain,
    target: &str,
    destination: &Element,
    flags: u32,
    request_size: Option<u32>,
) -> Result<()> {
    let mut destination = destination.clone();
    // libvirt applies this default too late for a raw destination, which it would open as unencrypted.
    if destination.has_path("source/encryption") {
        destination.set_value("source/encryption/@engine", "qemu");
    }
    let (target, destination) = (CString::new(target)?, CString::new(destination.to_string())?);
    let mut parameters = TypedParameters::new();
    if let Some(size) = request_size {
        parameters.add_u32(sys::VIR_DOMAIN_BLOCK_COPY_GRANULARITY, size)?;
        parameters.add_u64(sys::VIR_DOMAIN_BLOCK_COPY_BUF_SIZE, size.into())?;
    }
    let flags = flags | sys::VIR_DOMAIN_BLOCK_COPY_REUSE_EXT | sys::VIR_DOMAIN_BLOCK_COPY_TRANSIENT_JOB;
    let (list, count) = (parameters.pointer, parameters.count);
    // SAFETY: the pointers outlive the call.
    let start = || unsafe {
        sys::virDomainBlockCopy(domain.as_ptr(), target.as_ptr(), destination.as_ptr(), list, count, flags)
    };
    call_libvirt("start the copy", || check_return_code(start())).map(drop)
}

/// The copied and total bytes, or `None` if the job has failed.
pub(super) fn get_progress(domain: &Domain, target: &str) -> Result<Option<(u64, u64)>> {
    let (target, mut job) =
        (CString::new(target)?, sys::virDomainBlockJobInfo { type_: 0, bandwidth: 0, cur: 0, end: 0 });
    // SAFETY: the pointers outlive the call.
    let mut query = || unsafe { sys::virDomainGetBlockJobInfo(domain.as_ptr(), target.as_ptr(), &mut job, 0) };
    let job_count = call_libvirt("read the copy's progress", || check_return_code(query()))?;
    Ok((job_count > 0).then_some((job.cur, job.end)))
}

/// Waits for the job to end. Without a pivot flag, a job that is ready leaves its destination complete and closed.
pub(super) fn end_job(domain: &Domain, target: &str, flags: u32) -> Result<()> {
    let target = CString::new(target)?;
    // SAFETY: the pointers outlive the call.
    let abort = || unsafe { sys::virDomainBlockJobAbort(domain.as_ptr(), target.as_ptr(), flags) };
    call_libvirt("finish the copy", || check_return_code(abort())).map(drop)
}

pub(super) fn poll_until(host: &Host, mut is_finished: impl FnMut() -> Result<bool>) -> Result<()> {
    let start_time = Instant::now();
    while !is_finished()? {
        // The end of a long job is seen at most 2% late.
        let poll_interval = (start_time.elapsed() / 50).clamp(Duration::from_millis(10), Duration::from_millis(250));
        host.context.sleep_cancellable(poll_interval)?;
    }
    Ok(())
}

impl DomainHandle {
    /// Copies the running guest's disk `target` to `destination`, and switches the guest to that. libvirt updates the
    /// live and the persistent definition together. `on_progress` receives the copied and total bytes.
    pub fn pivot_disk(
        &self,
        host: &Host,
        target: &str,
        (destination, depth): (&Element, CopyDepth),
        on_progress: impl FnMut(u64, u64) -> Result<()>,
    ) -> Result<()> {
        start_copy(&self.0, target, destination, depth, None)?;
        self.pivot_when_ready(host, target, on_progress)
    }

    /// Waits until the copy or the commit of the disk `target` mirrors all writes, and switches to its destination.
    pub(super) fn pivot_when_ready(
        &self,
        host: &Host,
        target: &str,
        mut on_progress: impl FnMut(u64, u64) -> Result<()>,
    ) -> Result<()> {
        let is_ready = || {
            let (copied_bytes, total_bytes) = get_progress(&self.0, target)?
                .context("the block job failed, and the guest still has its old file; check the pool's free space")?;
            on_progress(copied_bytes, total_bytes)?;
            let read_ready_state = || {
                let live = self.get_live_xml()?.context(OBJECT_NOT_FOUND)?;
                anyhow::Ok(live.find_disk(target).is_some_and(|disk| disk.get_value("mirror/@ready") == Some("yes")))
            };
            Ok(copied_bytes == total_bytes && read_ready_state()?)
        };
        poll_until(host, is_ready)
            .and_then(|()| end_job(&self.0, target, sys::VIR_DOMAIN_BLOCK_JOB_ABORT_PIVOT))
            .inspect_err(|_| drop(self.cancel_block_job(target)))
    }

    /// Ends the job of the disk `target`, which keeps its source.
    pub fn cancel_block_job(&self, target: &str) -> Result<()> {
        end_job(&self.0, target, 0)
    }
}

impl Element {
    /// The `<disk>` of a domain's definition with this `target`.
    pub fn find_disk(&self, target: &str) -> Option<&Element> {
        self.find_all("devices/disk").into_iter().find(|disk| disk.get_value("target/@dev") == Some(target))
    }
}
