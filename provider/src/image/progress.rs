//! The status line of a transfer: bytes, rate and remaining time.

use std::time::{Duration, Instant};

use bytesize::ByteSize;
use pulumi_provider::RequestContext;

pub struct Progress<'a> {
    context: &'a RequestContext,
    activity: &'static str,
    start_time: Instant,
}

impl<'a> Progress<'a> {
    pub fn new(context: &'a RequestContext, activity: &'static str) -> Self {
        Self { context, activity, start_time: Instant::now() }
    }

    pub fn report_bytes(&self, transferred_bytes: u64, total_bytes: Option<u64>) {
        self.context.report_status(|| {
            format!("{}: {}", self.activity, format_progress(transferred_bytes, total_bytes, self.start_time.elapsed()))
        });
    }
}

fn format_progress(transferred_bytes: u64, total_bytes: Option<u64>, elapsed: Duration) -> String {
    let rate = (transferred_bytes as f64 / elapsed.as_secs_f64()) as u64;
    let total_text = total_bytes.map(|total| format!(" of {}", ByteSize(total))).unwrap_or_default();
    let seconds = total_bytes.filter(|_| rate > 0).map(|total| total.saturating_sub(transferred_bytes).div_ceil(rate));
    let remaining_text =
        seconds.map(|seconds| format!(", {} left", humantime::format_duration(Duration::from_secs(seconds))));
    format!("{}{total_text}, {}/s{}", ByteSize(transferred_bytes), ByteSize(rate), remaining_text.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remaining_time_needs_total_and_rate() {
        let elapsed = Duration::from_secs(10);
        assert_eq!(
            format_progress(10 << 20, Some(100 << 20), elapsed),
            "10.0 MiB of 100.0 MiB, 1.0 MiB/s, 1m 30s left"
        );
        assert_eq!(format_progress(10 << 20, None, elapsed), "10.0 MiB, 1.0 MiB/s");
        assert_eq!(format_progress(0, Some(1 << 20), elapsed), "0 B of 1.0 MiB, 0 B/s");
    }
}
