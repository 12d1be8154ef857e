//! Retries with backoff.

use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use backon::{BackoffBuilder, ExponentialBuilder};
use pulumi_provider::RequestContext;

/// The delays between attempts, and the limits on them. A new policy has no limit.
#[derive(Clone, Copy)]
pub struct RetryPolicy {
    backoff: ExponentialBuilder,
    timeout: Duration,
    /// How many times the next delay must fit into the rest of `timeout`.
    reserved_delay_count: u32,
}

impl RetryPolicy {
    pub const IMMEDIATE: Self = Self::from_delay(Duration::ZERO);

    pub const fn from_delay(delay: Duration) -> Self {
        Self::from_exponential_delay(delay, delay)
    }

    /// The delay doubles from `min_delay` up to `max_delay`.
    pub const fn from_exponential_delay(min_delay: Duration, max_delay: Duration) -> Self {
        let backoff = ExponentialBuilder::new().with_min_delay(min_delay).with_max_delay(max_delay).without_max_times();
        Self { backoff, timeout: Duration::MAX, reserved_delay_count: 0 }
    }

    /// `max_attempts` includes the first attempt.
    pub const fn with_max_attempts(self, max_attempts: usize) -> Self {
        Self { backoff: self.backoff.with_max_times(max_attempts.saturating_sub(1)), ..self }
    }

    /// A failure is final once `timeout` has elapsed since the first attempt started.
    pub const fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, reserved_delay_count: 0, ..self }
    }

    /// For an operation that aborts itself at `timeout`: a retry needs time for its delay, and as much again to run.
    pub const fn with_hard_timeout(self, timeout: Duration) -> Self {
        Self { timeout, reserved_delay_count: 2, ..self }
    }
}

/// Runs `operation` until it succeeds, `is_retryable` rejects its error or `policy` is exhausted, and returns the last
/// result. The first attempt always runs. Cancellation or a timeout of `context` ends the retries with its own error.
pub fn retry_operation<T>(
    context: &RequestContext,
    policy: RetryPolicy,
    is_retryable: impl FnMut(&Error) -> bool,
    operation: impl FnMut() -> Result<T>,
) -> Result<T> {
    let sleep =
        |delay: Duration| if delay.is_zero() { context.check_cancellation() } else { context.sleep_cancellable(delay) };
    retry_with_sleep(policy, sleep, is_retryable, operation)
}

/// Retries without a delay and ignores cancellation, so that it also works during the rollback of a cancelled request.
pub fn retry_immediately<T>(
    max_attempts: usize,
    is_retryable: impl FnMut(&Error) -> bool,
    operation: impl FnMut() -> Result<T>,
) -> Result<T> {
    retry_with_sleep(RetryPolicy::IMMEDIATE.with_max_attempts(max_attempts), |_| Ok(()), is_retryable, operation)
}

/// `backon`'s own loop is not used, because its sleep function can neither fail nor borrow.
fn retry_with_sleep<T>(
    policy: RetryPolicy,
    mut sleep: impl FnMut(Duration) -> Result<()>,
    mut is_retryable: impl FnMut(&Error) -> bool,
    mut operation: impl FnMut() -> Result<T>,
) -> Result<T> {
    let start_time = Instant::now();
    let is_within_timeout =
        |delay: &Duration| start_time.elapsed() + *delay * policy.reserved_delay_count < policy.timeout;
    let mut delays = policy.backoff.build().take_while(is_within_timeout);
    loop {
        match operation() {
            Err(error) if is_retryable(&error) => sleep(delays.next().ok_or(error)?)?,
            result => return result,
        }
    }
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Returns the delays in seconds, and the final error, of an operation that always fails. Does not sleep.
    fn exhaust_policy(policy: RetryPolicy) -> (Vec<u64>, String) {
        let (mut delays, mut attempts) = (Vec::new(), 1..);
        let record_delay = |delay: Duration| {
            delays.push(delay.as_secs());
            Ok(())
        };
        let result = retry_with_sleep::<()>(policy, record_delay, |_| true, || bail!("{}", attempts.next().unwrap()));
        (delays, result.unwrap_err().to_string())
    }

    #[test]
    fn max_attempts_includes_first_attempt_and_last_error_is_returned() {
        const POLICY: RetryPolicy = RetryPolicy::from_delay(SECOND).with_max_attempts(3);
        assert_eq!(exhaust_policy(POLICY), (vec![1, 1], "3".to_owned()));
    }

    #[test]
    fn exponential_delay_doubles_up_to_maximum() {
        let policy = RetryPolicy::from_exponential_delay(SECOND, 5 * SECOND).with_max_attempts(6);
        assert_eq!(exhaust_policy(policy).0, [1, 2, 4, 5, 5]);
    }

    #[test]
    fn timeout_ends_retries() {
        let policy = RetryPolicy::from_exponential_delay(16 * SECOND, 128 * SECOND).with_max_attempts(5);
        assert_eq!(exhaust_policy(policy.with_timeout(Duration::ZERO)), (vec![], "1".to_owned()));
        assert_eq!(exhaust_policy(policy.with_timeout(100 * SECOND)).0, [16, 32, 64, 128]);
        assert_eq!(exhaust_policy(policy.with_hard_timeout(100 * SECOND)).0, [16, 32]);
    }

    #[test]
    fn success_and_permanent_error_end_retries() {
        let run_attempts = |results: [Result<u8, &'static str>; 3]| {
            let mut results = results.into_iter();
            let operation = || results.next().unwrap().map_err(Error::msg);
            let is_retryable = |error: &Error| error.to_string() == "transient";
            let policy = RetryPolicy::from_delay(Duration::from_millis(1));
            pulumi_provider::run_without_engine(|context| retry_operation(context, policy, is_retryable, operation))
        };
        assert_eq!(run_attempts([Err("transient"), Ok(2), Ok(3)]).unwrap(), 2);
        assert_eq!(run_attempts([Err("transient"), Err("permanent"), Ok(3)]).unwrap_err().to_string(), "permanent");
    }

    #[test]
    fn cancelled_sleep_ends_retries_with_its_error() {
        let result = retry_with_sleep::<()>(RetryPolicy::IMMEDIATE, |_| bail!("cancelled"), |_| true, || bail!("busy"));
        assert_eq!(result.unwrap_err().to_string(), "cancelled");
    }
}
