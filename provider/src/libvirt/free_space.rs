//! Stops uploads before they fill a file system, on daemons that a failed write can crash.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use super::versions::FAILED_UPLOAD_CRASHES_DAEMON;
use super::{Host, directory};

/// An upper bound on the bytes that this run has sent and the daemon has not yet written.
const IN_FLIGHT_BYTES: u64 = 64 << 20;
/// The free space is read again after this many bytes, since other processes also write.
const MAX_BUDGET_BYTES: u64 = 256 << 20;

/// The bytes that this run's uploads may still send to one directory.
pub(super) struct SpaceBudget {
    directory: String,
    remaining_bytes: Mutex<Option<u64>>,
}

#[derive(Default)]
struct BudgetsByDirectory(Mutex<HashMap<String, Arc<SpaceBudget>>>);

impl SpaceBudget {
    /// The budget for the volume with this `key`. `None` if the daemon is not affected or the volume is not a file.
    pub fn find_for_volume(host: &Host, key: &str) -> Result<Option<Arc<Self>>> {
        let is_affected =
            FAILED_UPLOAD_CRASHES_DAEMON.contains(host.get_daemon_version()?) && directory::is_listable(key);
        let Some((directory, _)) = key.rsplit_once('/').filter(|_| is_affected) else { return Ok(None) };
        let create = || Arc::new(Self { directory: directory.to_owned(), remaining_bytes: Mutex::default() });
        Ok(Some(
            host.get_cache::<BudgetsByDirectory>()?.0.lock().entry(directory.to_owned()).or_insert_with(create).clone(),
        ))
    }

    pub fn reserve_bytes(&self, host: &Host, byte_count: u64) -> Result<()> {
        let query = || Ok::<_, anyhow::Error>(directory::query_free_bytes(host, &self.directory)?.unwrap_or(u64::MAX));
        let mut remaining_bytes = self.remaining_bytes.lock();
        let available = match *remaining_bytes {
            None => query()?,
            // The file system may compress, or a delete may have freed space.
            Some(bytes) if bytes < byte_count => query()?.saturating_sub(IN_FLIGHT_BYTES),
            Some(bytes) => bytes,
        };
        ensure!(
            available >= byte_count,
            "No space left on device: free up space in `{}` for the upload plus 64 MiB",
            self.directory
        );
        *remaining_bytes = Some((available - byte_count).min(MAX_BUDGET_BYTES));
        Ok(())
    }
}
