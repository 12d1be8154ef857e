//! libvirt's block jobs that shorten a backing chain, in a guest or in a copy domain.

#![allow(unsafe_code, reason = "`virt` does not wrap block jobs")]

use std::ffi::CString;

use anyhow::Result;
use virt::sys;

use super::call::call_libvirt;
use super::error::check_return_code;
use super::{DomainHandle, Host, block_job};

/// A layer of a disk whose data is written into its backing file.
pub struct BlockCommit<'a> {
    pub target: &'a str,
    pub top: &'a str,
    pub base: &'a str,
    /// `top` is the layer that the domain writes.
    pub is_active: bool,
}

impl DomainHandle {
    pub fn start_commit(&self, commit: &BlockCommit) -> Result<()> {
        let (target, base, top) = (CString::new(commit.target)?, CString::new(commit.base)?, CString::new(commit.top)?);
        let flags = if commit.is_active { sys::VIR_DOMAIN_BLOCK_COMMIT_ACTIVE } else { 0 };
        // SAFETY: the pointers outlive the call.
        let start = || unsafe {
            sys::virDomainBlockCommit(self.0.as_ptr(), target.as_ptr(), base.as_ptr(), top.as_ptr(), 0, flags)
        };
        call_libvirt("start the merge", || check_return_code(start())).map(drop)
    }

    /// Waits for the started `commit` to end, which removes its top layer from the disk's chain unless it has failed.
    /// `on_progress` receives the merged and total bytes.
    pub fn finish_commit(
        &self,
        host: &Host,
        commit: &BlockCommit,
        on_progress: impl FnMut(u64, u64) -> Result<()>,
    ) -> Result<()> {
        match commit.is_active {
            true => self.pivot_when_ready(host, commit.target, on_progress),
            false => self.wait_for_block_job(host, commit.target, on_progress),
        }
    }

    /// Writes `base`, which the disk `target` declares as its backing file, into the header of its top layer.
    pub fn rewrite_backing_header(&self, host: &Host, target: &str, base: &str) -> Result<()> {
        let (disk, base) = (CString::new(target)?, CString::new(base)?);
        // SAFETY: the pointers outlive the call.
        let start = || unsafe { sys::virDomainBlockRebase(self.0.as_ptr(), disk.as_ptr(), base.as_ptr(), 0, 0) };
        call_libvirt("change the backing file", || check_return_code(start()))?;
        self.wait_for_block_job(host, target, |_, _| Ok(()))
    }

    pub fn has_block_job(&self, target: &str) -> Result<bool> {
        Ok(block_job::get_progress(&self.0, target)?.is_some())
    }

    fn wait_for_block_job(
        &self,
        host: &Host,
        target: &str,
        mut on_progress: impl FnMut(u64, u64) -> Result<()>,
    ) -> Result<()> {
        block_job::poll_until(host, || match block_job::get_progress(&self.0, target)? {
            Some((done_bytes, total_bytes)) => on_progress(done_bytes, total_bytes).map(|()| false),
            None => Ok(true),
        })
        .inspect_err(|_| drop(self.cancel_block_job(target)))
    }
}
