//! The process that thaws or resumes a guest if the plugin cannot, after it has suspended the guest for a snapshot.

use std::time::Duration;

use anyhow::Result;

use crate::libvirt::{RetryPolicy, retry_operation};
use crate::package::LibvirtProvider;
use crate::resources::domain::snapshots::WatchdogRequest;

/// The host may be unreachable for a while, and a guest resumes only after its memory has been saved.
const RETRY_POLICY: RetryPolicy =
    RetryPolicy::from_exponential_delay(Duration::from_millis(100), Duration::from_secs(5))
        .with_timeout(Duration::from_secs(30 * 60));

/// Waits for the end of its standard input, which has the request. The plugin kills it if it is not needed.
pub fn run_snapshot_watchdog() -> Result<()> {
    let request = WatchdogRequest::from_input(std::io::stdin())?;
    LibvirtProvider::run_cli_command(Some(&request.uri), |_, host| {
        retry_operation(host.context, RETRY_POLICY, |_| true, || request.end_suspension(host))
    })
}
