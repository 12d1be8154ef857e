//! The timeout of a copy under a running guest, which can write faster than its data is copied.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::settings::DomainMigration;
use crate::types::DurationValue;

const STALL_TIMEOUT: Duration = Duration::from_secs(15 * 60);

pub struct Deadline {
    timeout: Option<Duration>,
    /// When the copy started, or without a `timeout` when it last made progress.
    start_time: Instant,
    min_remaining_bytes: u64,
}

impl Deadline {
    pub fn new(settings: Option<&DomainMigration>) -> Self {
        let timeout = settings.and_then(|settings| settings.timeout).map(|timeout| timeout.0);
        Self { timeout, start_time: Instant::now(), min_remaining_bytes: u64::MAX }
    }

    /// Progress is a new minimum of `remaining_bytes`. Zero also means that a job has not started.
    pub fn record_remaining_bytes(&mut self, remaining_bytes: u64) {
        if self.timeout.is_none() && (1..self.min_remaining_bytes).contains(&remaining_bytes) {
            (self.start_time, self.min_remaining_bytes) = (Instant::now(), remaining_bytes);
        }
    }

    pub fn require_time_left(&self) -> Result<()> {
        let timeout = self.timeout.unwrap_or(STALL_TIMEOUT);
        ensure!(
            self.start_time.elapsed() < timeout,
            "the migration did not finish within {}. Raise `migration.timeout`, `bandwidth` or `maxDowntime`, or move \
             the guest while it is stopped",
            DurationValue(timeout)
        );
        Ok(())
    }
}
