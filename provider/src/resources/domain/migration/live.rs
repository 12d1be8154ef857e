//! Runs a live migration: its concurrency limit, progress, timeout and cancellation.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow};
use tokio::sync::OwnedSemaphorePermit;

use super::deadline::Deadline;
use super::settings::DomainMigration;
use crate::image::Progress;
use crate::libvirt::migration::MigrationRequest;
use crate::libvirt::migration::location::IncomingMarker;
use crate::libvirt::{DomainHandle, Host, OBJECT_NOT_FOUND, ObjectHandle};

/// More would share the same link, and each would take longer to converge.
const MAX_MIGRATIONS_PER_HOST: usize = 2;
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Takes a permit of both hosts or of neither, so that migrations in opposite directions cannot deadlock.
pub fn acquire_permits(source: &Host, destination: &Host) -> Result<[OwnedSemaphorePermit; 2]> {
    let get_semaphore = |host: &Host| host.get_semaphore("migrations", MAX_MIGRATIONS_PER_HOST);
    let [first, second] = [get_semaphore(source)?, get_semaphore(destination)?];
    loop {
        if let (Ok(first), Ok(second)) = (first.clone().try_acquire_owned(), second.clone().try_acquire_owned()) {
            return Ok([first, second]);
        }
        source.context.report_status(|| "waiting for other migrations of these hosts".into());
        source.context.sleep_cancellable(POLL_INTERVAL / 4)?;
    }
}

pub struct LiveMigration<'a> {
    pub source: &'a Host<'a>,
    pub destination: &'a Host<'a>,
    pub domain: &'a DomainHandle,
    pub request: MigrationRequest,
    pub marker: IncomingMarker,
    pub settings: &'a DomainMigration,
}

impl LiveMigration<'_> {
    /// After an error, the guest can be on either host.
    pub fn migrate_guest(&self) -> Result<()> {
        self.settings.max_downtime.map_or(Ok(()), |downtime| self.domain.set_max_downtime(downtime.0))?;
        let (start_time, (sender, receiver)) = (Instant::now(), channel());
        let (progress, mut abort_reason) = (Progress::new(self.source.context, "migrating"), None);
        let mut deadline = Deadline::new(Some(self.settings));
        let span = tracing::Span::current();
        let result = thread::scope(|scope| {
            scope.spawn(move || sender.send(span.in_scope(|| self.migrate_and_resume())));
            loop {
                match receiver.recv_timeout(POLL_INTERVAL) {
                    Ok(result) => return result,
                    Err(RecvTimeoutError::Disconnected) => return Err(anyhow!("the migration's thread has ended")),
                    Err(RecvTimeoutError::Timeout) => {}
                }
                // The query fails while the guest switches hosts.
                if let Ok(Some(job)) = self.domain.get_migration_progress()
                    && job.processed_bytes + job.remaining_bytes > 0
                {
                    progress.report_bytes(job.processed_bytes, Some(job.processed_bytes + job.remaining_bytes));
                    // The memory is not counted while the disks are copied, so its start must be a new minimum.
                    deadline.record_remaining_bytes(job.remaining_bytes + (u64::from(job.is_copying_disks) << 60));
                }
                let check_deadlines =
                    || self.source.context.check_cancellation().and(deadline.require_time_left()).err();
                abort_reason = abort_reason.take().or_else(check_deadlines);
                if abort_reason.is_some() {
                    // It is repeated, since it fails before the job has started.
                    let _ = self.domain.abort_migration();
                }
            }
        });
        let (arrived, resume_time) = result.map_err(|error| abort_reason.unwrap_or_else(|| self.add_advice(error)))?;
        if let Ok(Some(running_time)) = arrived.get_migration_running_time() {
            let (duration, downtime) =
                (resume_time - start_time, resume_time.duration_since(start_time).saturating_sub(running_time));
            self.source.context.log_info(&format!(
                "migrated in {:.1} s, with a downtime of at most {} ms",
                duration.as_secs_f64(),
                downtime.as_millis()
            ));
        }
        Ok(())
    }

    /// Returns the domain on the destination, and the time at which it resumed.
    fn migrate_and_resume(&self) -> Result<(DomainHandle, Instant)> {
        self.domain.migrate_paused(self.source, self.destination, &self.request)?;
        let arrived = DomainHandle::find_by_uuid(self.destination, self.domain.get_uuid()?)?
            .ok_or(Error::msg(OBJECT_NOT_FOUND))?;
        // libvirt reports success even if it could not stop the source's copy.
        arrived.set_incoming_marker(Some(&IncomingMarker { is_committed: true, ..self.marker.clone() }), true)?;
        if self.marker.should_resume {
            arrived.resume_domain()?;
        }
        Ok((arrived, Instant::now()))
    }

    fn add_advice(&self, error: Error) -> Error {
        let address = self.request.uri.as_deref().map_or("its host name".to_owned(), |uri| format!("`{uri}`"));
        anyhow!(
            "{error:#}\nThe source must reach the destination at {address}, on the TCP ports 49152 to 49215; \
             `migration.address` sets another address, and `migration.live: false` needs none"
        )
    }
}
