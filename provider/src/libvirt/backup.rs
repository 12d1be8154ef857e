//! Copies a disk of a running guest, by a block copy that ends without a pivot.
//!
//! `virDomainBackupBegin` would copy each block before the guest overwrites it, and QEMU fails that write of the guest if
//! the destination is full. libvirt cannot change that policy. A block copy's errors end only the job.

mod job_events;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use job_events::JobEvents;
use virt::sys;

use super::versions::SYNCHRONOUS_BLOCK_COPY;
use super::{DomainHandle, Host, ObjectHandle, block_job};
use crate::xml::Element;

/// A copy whose remaining bytes have not decreased in this time is slower than the guest's writes.
const CONVERGENCE_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("the guest writes faster than its disk is copied")]
struct DivergenceError;

/// The progress at the start of the current `CONVERGENCE_INTERVAL`.
#[derive(Default)]
struct Convergence(Option<(Instant, u64, u64)>);

impl Convergence {
    fn is_diverging(&mut self, now: Instant, copied_bytes: u64, total_bytes: u64) -> bool {
        let is_due = self.0.is_none_or(|(start_time, ..)| now - start_time >= CONVERGENCE_INTERVAL);
        // QEMU knows the total only once it copies data.
        if copied_bytes == 0 || !is_due {
            return false;
        }
        let remaining_bytes = total_bytes.saturating_sub(copied_bytes);
        // A stalled destination would stall synchronous writes too.
        self.0
            .replace((now, copied_bytes, remaining_bytes))
            .is_some_and(|(_, old_copied, old_remaining)| copied_bytes > old_copied && remaining_bytes >= old_remaining)
    }
}

impl DomainHandle {
    /// Copies the running guest's disk `target`, with its backing files, to `destination`, a `<disk>` of the same size.
    /// The copy has the content of the instant at which it ends. `on_progress` receives the copied and total bytes.
    pub fn back_up_disk(
        &self,
        host: &Host,
        target: &str,
        destination: &Element,
        mut on_progress: impl FnMut(u64, u64) -> Result<()>,
    ) -> Result<()> {
        let (mut convergence, can_synchronize) =
            (Convergence::default(), SYNCHRONOUS_BLOCK_COPY.contains(host.get_daemon_version()?));
        let result = self.run_copy_job(host, (target, destination), 0, |copied_bytes, total_bytes| {
            let is_diverging = convergence.is_diverging(Instant::now(), copied_bytes, total_bytes);
            ensure!(!(is_diverging && can_synchronize), DivergenceError);
            on_progress(copied_bytes, total_bytes)
        });
        match result {
            Err(error) if error.is::<DivergenceError>() => {
                host.context
                    .log_warning(&format!("{error}, so the copy starts again, and each write now waits for it"));
                let flags = sys::VIR_DOMAIN_BLOCK_COPY_SYNCHRONOUS_WRITES;
                self.run_copy_job(host, (target, destination), flags, on_progress)
            }
            result => result,
        }
    }

    fn run_copy_job(
        &self,
        host: &Host,
        (target, destination): (&str, &Element),
        flags: u32,
        mut on_progress: impl FnMut(u64, u64) -> Result<()>,
    ) -> Result<()> {
        let events = JobEvents::subscribe(&self.0, target)?;
        block_job::start_copy_with_flags(&self.0, target, destination, flags, None)?;
        let has_ended = || {
            let Some((copied_bytes, total_bytes)) = block_job::get_progress(&self.0, target)? else { return Ok(true) };
            on_progress(copied_bytes, total_bytes)?;
            if copied_bytes < total_bytes {
                return Ok(false);
            }
            match self.find_copy_to(destination)? {
                Some((_, true)) => block_job::end_job(&self.0, target, 0).map(|()| true),
                copy => Ok(copy.is_none()),
            }
        };
        block_job::poll_until(host, has_ended).inspect_err(|_| drop(self.cancel_copy_to(destination)))?;
        // libvirt reports success even if the job fails while it writes the last blocks.
        events.wait_for_outcome(host)?.map_err(|reason| anyhow!("the block copy failed: {reason}"))
    }

    /// Ends the block copy to the `<disk>` `destination` if there is one, and no other job.
    pub fn cancel_copy_to(&self, destination: &Element) -> Result<()> {
        let Some((target, _)) = self.find_copy_to(destination)? else { return Ok(()) };
        // The job may end by itself meanwhile.
        self.cancel_block_job(&target).or_else(|error| self.find_copy_to(destination)?.map_or(Ok(()), |_| Err(error)))
    }

    /// The target of the disk that is being copied to `destination`, and whether the two are in sync.
    fn find_copy_to(&self, destination: &Element) -> Result<Option<(String, bool)>> {
        fn get_source_name(disk: &Element) -> Option<&str> {
            ["source/@file", "source/@dev", "source/@name"].into_iter().find_map(|xpath| disk.get_value(xpath))
        }
        let name = get_source_name(destination).context("the copy's destination has no source")?;
        let live = self.get_live_xml()?.unwrap_or_default();
        Ok(live.find_all("devices/disk").into_iter().find_map(|disk| {
            let mirror = disk.find_all("mirror").pop().filter(|mirror| get_source_name(mirror) == Some(name))?;
            Some((disk.get_value("target/@dev")?.to_owned(), mirror.get_attribute("ready") == Some("yes")))
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copy_diverges_only_if_it_advances_without_reducing_the_remaining_bytes() {
        let (mut convergence, start_time) = (Convergence::default(), Instant::now());
        // Seconds, copied bytes and total bytes: zeroing, the first sample, a burst, progress, a stall and divergence.
        let samples = [(0, 0, 1), (40, 1, 100), (50, 2, 200), (70, 50, 110), (100, 50, 120), (130, 90, 160)];
        let actual = samples.map(|(seconds, copied_bytes, total_bytes)| {
            convergence.is_diverging(start_time + Duration::from_secs(seconds), copied_bytes, total_bytes)
        });
        assert_eq!(actual, [false, false, false, false, false, true]);
    }
}
