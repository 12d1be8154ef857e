//! Runs independent calls concurrently, so that they cost one round trip on a high-latency link.
//!
//! Each host has a limit on extra threads. At the limit, a closure runs on the calling thread, so nothing waits for a
//! thread and an unresponsive host cannot block another. Closures must therefore not wait for each other, and after an
//! error the remaining ones may not run.

use std::panic::resume_unwind;
use std::thread::scope;

use anyhow::Result;
use tokio::sync::Semaphore;
use tracing::Span;

use super::Host;

/// The maximum number of concurrent calls of one [`map`].
const MAX_MAP_CONCURRENCY: usize = 16;
const MAX_MAP_THREADS_PER_HOST: usize = 128;
const MAX_JOIN_THREADS_PER_HOST: usize = 64;

/// One host's permits for extra threads. They are separate because many requests can wait inside a [`join`] for a
/// cache that one request fills with a [`map`].
pub(super) struct ThreadPermits {
    join: Semaphore,
    map: Semaphore,
}

impl Default for ThreadPermits {
    fn default() -> Self {
        Self { join: Semaphore::new(MAX_JOIN_THREADS_PER_HOST), map: Semaphore::new(MAX_MAP_THREADS_PER_HOST) }
    }
}

/// Runs `first` and `second`, concurrently if `host` is below its thread limit. The error of `first` takes precedence.
pub fn join<A, B: Send>(
    host: &Host,
    first: impl FnOnce() -> Result<A>,
    second: impl FnOnce() -> Result<B> + Send,
) -> Result<(A, B)> {
    join_with_permits(&host.get_thread_permits().join, first, second)
}

/// Applies `operation` to each of `items`. Returns the results in item order, or the first error in that order.
pub fn map<T: Sync, U: Send>(host: &Host, items: &[T], operation: impl Fn(&T) -> Result<U> + Sync) -> Result<Vec<U>> {
    map_with_permits(&host.get_thread_permits().map, items, &operation, MAX_MAP_CONCURRENCY)
}

fn join_with_permits<A, B: Send>(
    permits: &Semaphore,
    first: impl FnOnce() -> Result<A>,
    second: impl FnOnce() -> Result<B> + Send,
) -> Result<(A, B)> {
    let Ok(permit) = permits.try_acquire() else { return Ok((first()?, second()?)) };
    let span = Span::current();
    scope(|scope| {
        let thread = scope.spawn(move || {
            let _permit = permit;
            span.in_scope(second)
        });
        let (first, second) = (first(), thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
        Ok((first?, second?))
    })
}

fn map_with_permits<T: Sync, U: Send>(
    permits: &Semaphore,
    items: &[T],
    operation: &(impl Fn(&T) -> Result<U> + Sync),
    concurrency: usize,
) -> Result<Vec<U>> {
    if items.len() < 2 || concurrency < 2 {
        return items.iter().map(operation).collect();
    }
    let (left, right) = items.split_at(items.len() / 2);
    let map_half = |half| map_with_permits(permits, half, operation, concurrency / 2);
    let (mut results, right_results) = join_with_permits(permits, || map_half(left), || map_half(right))?;
    results.extend(right_results);
    Ok(results)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;
    use std::thread;
    use std::time::{Duration, Instant};

    use anyhow::{bail, ensure};
    use property_schema::Scalar;

    use super::*;
    use crate::libvirt::HostRegistry;
    use crate::libvirt::call::trace_call;
    use crate::types::HostUri;

    /// Runs `test` with two hosts. Neither is connected.
    fn with_hosts(test: impl FnOnce(&Host, &Host)) {
        let result = pulumi_provider::run_without_engine(|context| {
            let hosts = HostRegistry::default();
            let get_host = |uri| hosts.get_host(context, HostUri::parse(uri).unwrap());
            test(&get_host("qemu:///system?socket=/nonexistent/a"), &get_host("qemu:///system?socket=/nonexistent/b"));
            Ok(())
        });
        result.unwrap();
    }

    fn uses_extra_thread(host: &Host) -> bool {
        join(host, || Ok(()), || Ok(thread::current().id())).unwrap().1 != thread::current().id()
    }

    #[test]
    fn map_keeps_item_order_and_returns_first_error() {
        with_hosts(|host, _| {
            let items: Vec<_> = (0..100).collect();
            assert_eq!(map(host, &items, |item| Ok(*item)).unwrap(), items);
            let result = map(host, &items, |item| if item % 40 == 39 { bail!("{item}") } else { Ok(()) });
            assert_eq!(result.unwrap_err().to_string(), "39");
        });
    }

    #[test]
    fn eight_maps_have_sixteen_concurrent_calls_each() {
        let (started_count, start_time) = (AtomicUsize::new(0), Instant::now());
        let wait_for_all = |_: &()| {
            started_count.fetch_add(1, SeqCst);
            while started_count.load(SeqCst) < 8 * 16 {
                ensure!(start_time.elapsed() < Duration::from_secs(30), "the calls are not concurrent");
                thread::sleep(Duration::from_millis(5));
            }
            Ok(())
        };
        with_hosts(|host, _| drop(map(host, &[(); 8], |()| map(host, &[(); 16], wait_for_all)).unwrap()));
    }

    #[test]
    fn nested_maps_stay_within_limit_and_release_permits() {
        let (permits, active_count, peak_count) = (Semaphore::new(3), AtomicUsize::new(0), AtomicUsize::new(0));
        let record_call = |_: &()| {
            peak_count.fetch_max(active_count.fetch_add(1, SeqCst) + 1, SeqCst);
            thread::sleep(Duration::from_millis(1));
            Ok(active_count.fetch_sub(1, SeqCst))
        };
        let run_inner_map = |_: &()| map_with_permits(&permits, &[(); 16], &record_call, 16);
        assert_eq!(map_with_permits(&permits, &[(); 16], &run_inner_map, 16).unwrap().concat().len(), 256);
        assert!(peak_count.into_inner() <= 4);
        assert_eq!(permits.available_permits(), 3);
    }

    #[test]
    fn host_at_limit_runs_inline_and_does_not_affect_other_host() {
        with_hosts(|host, other_host| {
            let permits = host.get_thread_permits().join.try_acquire_many(MAX_JOIN_THREADS_PER_HOST as u32).unwrap();
            let same_host = host.get_other_host(host.uri.clone());
            assert_eq!([host, &same_host, other_host].map(uses_extra_thread), [false, false, true]);
            drop(permits);
            assert!(uses_extra_thread(host));
        });
    }

    #[test]
    fn panic_propagates_and_releases_permit() {
        let permits = Semaphore::new(1);
        let run_join = || join_with_permits::<(), ()>(&permits, || Ok(()), || panic!("expected"));
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(run_join)).is_err());
        assert_eq!(permits.available_permits(), 1);
    }

    #[test]
    fn extra_thread_enters_span_of_caller() {
        tracing::subscriber::set_global_default(tracing_subscriber::registry()).unwrap();
        let get_span_id = || Ok(Span::current().id());
        with_hosts(|host, _| {
            let (caller_id, thread_id) = trace_call("test", || join(host, get_span_id, get_span_id)).unwrap();
            assert!(caller_id.is_some());
            assert_eq!(thread_id, caller_id);
        });
    }
}
