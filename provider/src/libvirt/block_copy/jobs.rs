//! Block jobs that libvirt has no call for, run through the QEMU monitor of a copy domain.

use std::ops::Range;

use anyhow::{Context, Result, bail};
use serde_json::{Value as Json, json};

use super::{CopyDomain, HTTP_REQUEST_SIZE};
use crate::libvirt::{block_job, monitor};

const JOB_ID: &str = "pulumi-job";
const SOURCE_NODE: &str = "pulumi-source";
const TARGET_NODE: &str = "pulumi-target";
/// QEMU keeps 16 requests in flight, and a cancellation waits for all of them.
const ZERO_REQUEST_SIZE: u32 = 16 << 20;

/// The error that QEMU reports for a block job.
#[derive(Debug, thiserror::Error)]
#[error("QEMU's block job failed: {0}")]
struct JobError(String);

impl CopyDomain<'_> {
    /// Zeroes `range` of the disk, which must be a writable block device, with the device's own command if it has one.
    /// The bounds must be multiples of its block size. `on_progress` receives the count of bytes zeroed.
    ///
    /// `virStorageVolWipe` cannot be cancelled, reports no progress, and writes every byte.
    pub fn zero_range(&self, range: Range<u64>, on_progress: impl FnMut(u64) -> Result<()>) -> Result<()> {
        self.run_mirror_job(build_zero_node(&range), self.build_device_node(&range)?, ZERO_REQUEST_SIZE, on_progress)
    }

    /// Whether `range` of the disk, a block device, reads as zeros. `on_progress` receives the count of bytes read.
    pub fn is_range_zero(&self, range: Range<u64>, on_progress: impl FnMut(u64) -> Result<()>) -> Result<bool> {
        let children = json!([self.build_device_node(&range)?, build_zero_node(&range)]);
        match self.compare_nodes(children, range.end - range.start, on_progress) {
            Err(error) if error.is::<JobError>() => Ok(false),
            result => result.map(|()| true),
        }
    }

    fn build_device_node(&self, range: &Range<u64>) -> Result<Json> {
        let (disk, size) = (self.get_disk()?, range.end - range.start);
        let path = disk.get_value("source/@dev").context("the volume is not a block device")?;
        // A job cannot write to the node of an attached disk. That node holds the device's lock for both.
        let device = json!({"driver": "host_device", "filename": path, "locking": "off", "discard": "unmap"});
        Ok(json!({"driver": "raw", "offset": range.start, "size": size, "discard": "unmap", "file": device}))
    }

    /// Reads the two raw disks of [`Self::open_url`], and fails if they differ. `on_progress` receives the count of
    /// bytes compared.
    pub fn compare_disks(&self, on_progress: impl FnMut(u64) -> Result<()>) -> Result<()> {
        let devices = self.execute_command("query-block", json!({}))?;
        let children: Vec<_> =
            devices.as_array().into_iter().flatten().map(|device| &device["inserted"]["node-name"]).collect();
        self.compare_nodes(json!(children), self.get_capacity()?, on_progress)
    }

    fn compare_nodes(&self, children: Json, size: u64, on_progress: impl FnMut(u64) -> Result<()>) -> Result<()> {
        // A read from a quorum node fails unless `vote-threshold` children return the same bytes.
        let source = json!({"driver": "quorum", "vote-threshold": 2, "read-only": true, "children": children});
        self.run_mirror_job(source, json!({"driver": "null-co", "size": size}), HTTP_REQUEST_SIZE, on_progress)
    }

    /// Copies the block node that `source` defines to that of `target`.
    fn run_mirror_job(
        &self,
        source: Json,
        target: Json,
        request_size: u32,
        mut on_progress: impl FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        for (name, mut node) in [(SOURCE_NODE, source), (TARGET_NODE, target)] {
            node["node-name"] = name.into();
            self.execute_command("blockdev-add", node)?;
        }
        // With `full`, QEMU would first zero the target, in requests of 2 GiB and without reporting progress.
        let mirror = json!({
            "job-id": JOB_ID, "device": SOURCE_NODE, "target": TARGET_NODE, "sync": "top",
            "granularity": request_size, "buf-size": request_size, "auto-dismiss": false,
        });
        self.execute_command("blockdev-mirror", mirror)?;
        block_job::poll_until(self.host, || {
            let jobs = self.execute_command("query-jobs", json!({}))?;
            let job = jobs.get(0).context("QEMU no longer lists the block job")?;
            if let Some(reason) = job["error"].as_str() {
                bail!(JobError(reason.to_owned()));
            }
            on_progress(job["current-progress"].as_u64().unwrap_or_default())?;
            if job["status"] == "ready" {
                // Cancelling a job that is ready flushes the target and ends the job without an error.
                self.execute_command("block-job-cancel", json!({"device": JOB_ID}))?;
            }
            Ok(job["status"] == "concluded")
        })?;
        self.execute_command("job-dismiss", json!({"id": JOB_ID}))?;
        for name in [SOURCE_NODE, TARGET_NODE] {
            self.execute_command("blockdev-del", json!({"node-name": name}))?;
        }
        Ok(())
    }

    pub(super) fn execute_command(&self, command: &'static str, arguments: Json) -> Result<Json> {
        self.with_permit(|| monitor::execute_command(&self.domain, command, arguments))
    }
}

fn build_zero_node(range: &Range<u64>) -> Json {
    json!({"driver": "null-co", "size": range.end - range.start, "read-zeroes": true})
}
