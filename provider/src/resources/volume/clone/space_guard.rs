//! Stops a copy before it fills a file system, since QEMU pauses each guest whose sparse disk there cannot grow.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytesize::ByteSize;

use crate::libvirt::{Host, directory};
use crate::xml::Element;

const MAX_RESERVE_BYTES: u64 = 1 << 30;
const MIN_QUERY_INTERVAL: Duration = Duration::from_millis(250);

pub struct SpaceGuard {
    /// `None` for a destination that is not a file.
    directory: Option<String>,
    /// A tenth of the free space at the first query, up to `MAX_RESERVE_BYTES`.
    reserve_bytes: Option<u64>,
    next_query_time: Instant,
}

impl SpaceGuard {
    pub fn new(destination: &Element) -> Self {
        let directory = destination.get_value("source/@file").and_then(|path| path.rsplit_once('/')).unzip().0;
        let next_query_time = Instant::now() + MIN_QUERY_INTERVAL;
        Self { directory: directory.map(str::to_owned), reserve_bytes: None, next_query_time }
    }

    /// Fails if the free space has dropped below the reserve.
    pub fn require_reserve(&mut self, host: &Host) -> Result<()> {
        let start_time = Instant::now();
        let Some(path) = self.directory.as_ref().filter(|_| start_time >= self.next_query_time) else { return Ok(()) };
        // A failed query is no reason to end the copy, whose own calls detect a lost connection.
        let free_bytes = directory::query_free_bytes(host, path).ok().flatten();
        // libvirt reads each file of the directory for it.
        self.next_query_time = Instant::now() + MIN_QUERY_INTERVAL.max(4 * start_time.elapsed());
        let Some(free_bytes) = free_bytes else { return Ok(()) };
        ensure!(
            free_bytes >= *self.reserve_bytes.get_or_insert(MAX_RESERVE_BYTES.min(free_bytes / 10)),
            "No space left for the copy: `{path}` on {} has {} free, which guests' disks may need; free up space there",
            host.uri,
            ByteSize(free_bytes)
        );
        Ok(())
    }
}
