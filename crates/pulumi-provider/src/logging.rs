//! The debug log: one line for each closed `tracing` span and each event, sent to the engine in batches.
//!
//! The engine shows `DEBUG` messages under `--debug` and logs them at `-v=3` and above. It never passes `--debug` to a
//! plugin, and passes `-v` only with `--logflow`. So the log is always on, and batching bounds its cost to one `Log`
//! RPC per `FLUSH_INTERVAL`. Standard error is not used: the engine keeps all of it in memory.

use std::fmt::{Arguments, Debug};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::{Registry, Scope};

use crate::secrets::Secrets;

pub const FLUSH_INTERVAL: Duration = Duration::from_secs(1);
/// Matches this crate and `pulumi_resource_*`. The HTTP libraries' spans are excluded: they can contain headers.
const TARGET_PREFIX: &str = "pulumi_";
/// Names and paths of one resource appear in the requests of others, so secrets up to this length outlive their request.
const MAX_RETAINED_SECRET_LENGTH: usize = 255;
/// Bounds the memory and the redaction time of one batch.
const MAX_BATCH_LINES: usize = 20_000;

/// The lines that have not been sent yet, and the secrets to redact from them.
#[derive(Clone, Default)]
pub struct LogBuffer(Arc<Mutex<BufferState>>);

#[derive(Default)]
struct BufferState {
    lines: Vec<String>,
    dropped_line_count: usize,
    request_secrets: Vec<Arc<Secrets>>,
    retained_secrets: Secrets,
}

impl LogBuffer {
    /// A subscriber that writes to this buffer.
    pub fn create_subscriber(&self) -> impl Subscriber + Send + Sync + use<> {
        Registry::default().with(self.clone()).with(Targets::new().with_target(TARGET_PREFIX, Level::DEBUG))
    }

    /// Redacts `secrets` from at least the lines that are written until the returned value is dropped.
    #[must_use]
    pub fn register_secrets(&self, secrets: Secrets) -> Arc<Secrets> {
        let secrets = Arc::new(secrets);
        self.0.lock().request_secrets.push(secrets.clone());
        secrets
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().lines.is_empty()
    }

    /// Empties the buffer and returns its lines, redacted. Returns `None` if it is empty.
    pub fn take_batch(&self) -> Option<String> {
        let mut state = self.0.lock();
        let mut lines = Some(std::mem::take(&mut state.lines)).filter(|lines| !lines.is_empty())?;
        let dropped_count = std::mem::take(&mut state.dropped_line_count);
        lines.extend((dropped_count > 0).then(|| format!("{dropped_count} lines were dropped")));
        let retained = std::mem::take(&mut state.retained_secrets);
        let secrets = state.request_secrets.iter().fold(retained, |all, secrets| all.with_texts_of(secrets));
        state.retained_secrets = secrets.with_max_text_length(MAX_RETAINED_SECRET_LENGTH);
        state.request_secrets.retain(|secrets| Arc::strong_count(secrets) > 1);
        drop(state);
        Some(secrets.redact_with_url_passwords(&lines.join("\n")))
    }

    /// Appends `TIME outer{fields} > inner{fields}: message`.
    fn append_line(&self, scope: Option<Scope<Registry>>, message: Arguments) {
        let labels = scope.into_iter().flat_map(Scope::from_root).map(|span| {
            match span.extensions().get::<SpanData>().filter(|data| !data.fields.0.is_empty()) {
                Some(data) => format!("{}{{{}}}", span.name(), data.fields.0),
                None => span.name().to_owned(),
            }
        });
        let time = humantime::format_rfc3339_millis(SystemTime::now());
        let line = format!("{time} {}: {message}", labels.collect::<Vec<_>>().join(" > "));
        let mut state = self.0.lock();
        if state.lines.len() < MAX_BATCH_LINES { state.lines.push(line) } else { state.dropped_line_count += 1 }
    }
}

struct SpanData {
    start_time: Instant,
    fields: FormattedFields,
}

/// `name=value` pairs. Strings are not escaped, since an escaped secret might not be recognized.
#[derive(Default)]
struct FormattedFields(String);

impl Visit for FormattedFields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        let separator = if self.0.is_empty() { "" } else { " " };
        self.0 += &format!("{separator}{field}={value:?}");
    }
}

impl Layer<Registry> for LogBuffer {
    fn on_new_span(&self, attributes: &Attributes, id: &Id, context: Context<Registry>) {
        let Some(span) = context.span(id) else { return };
        let mut fields = FormattedFields::default();
        attributes.record(&mut fields);
        span.extensions_mut().insert(SpanData { start_time: Instant::now(), fields });
    }

    fn on_record(&self, id: &Id, values: &Record, context: Context<Registry>) {
        let Some(span) = context.span(id) else { return };
        if let Some(data) = span.extensions_mut().get_mut::<SpanData>() {
            values.record(&mut data.fields);
        }
    }

    fn on_event(&self, event: &Event, context: Context<Registry>) {
        let mut fields = FormattedFields::default();
        event.record(&mut fields);
        self.append_line(context.event_scope(event), format_args!("{}", fields.0));
    }

    fn on_close(&self, id: Id, context: Context<Registry>) {
        let start_time = context.span(&id).and_then(|span| Some(span.extensions().get::<SpanData>()?.start_time));
        if let Some(start_time) = start_time {
            let milliseconds = start_time.elapsed().as_secs_f64() * 1e3;
            self.append_line(context.span_scope(&id), format_args!("duration={milliseconds:.3}ms"));
        }
    }
}

#[cfg(test)]
mod tests {
    use tracing::field::Empty;
    use tracing::{debug, debug_span, trace_span};

    use super::*;
    use crate::Path;

    fn capture_batch(log: &LogBuffer, operation: impl FnOnce()) -> Option<String> {
        tracing::subscriber::with_default(log.create_subscriber(), operation);
        log.take_batch()
    }

    fn create_secrets(text: &str) -> Secrets {
        let mut secrets = Secrets::default();
        secrets.mark_secret(&Path::default(), &text.into());
        secrets
    }

    #[test]
    fn closed_span_is_logged_with_parents_and_duration() {
        let batch = capture_batch(&LogBuffer::default(), || {
            let request = debug_span!("request", method = "Create", urn = Empty).entered();
            request.record("urn", "web");
            debug_span!("step").in_scope(|| std::thread::sleep(Duration::from_millis(5)));
        });
        let batch = batch.unwrap();
        let parse_line = |line| str::split_once(line, ' ').unwrap().1.split_once(": duration=").unwrap();
        let (labels, durations): (Vec<_>, Vec<_>) = batch.lines().map(parse_line).unzip();
        assert_eq!(labels, ["request{method=Create urn=web} > step", "request{method=Create urn=web}"]);
        assert!(durations.iter().all(|text| text.trim_end_matches("ms").parse::<f64>().unwrap() >= 5.0), "{batch}");
    }

    #[test]
    fn lines_above_the_limit_are_counted() {
        let batch =
            capture_batch(&LogBuffer::default(), || (0..MAX_BATCH_LINES + 2).for_each(|index| debug!(index))).unwrap();
        assert_eq!((batch.lines().count(), batch.lines().last()), (MAX_BATCH_LINES + 1, Some("2 lines were dropped")));
    }

    #[test]
    fn library_spans_and_trace_spans_are_not_logged() {
        let create_spans = || drop((debug_span!(target: "h2::codec", "frame"), trace_span!("poll")));
        assert_eq!(capture_batch(&LogBuffer::default(), create_spans), None);
    }

    #[test]
    fn long_secret_is_redacted_until_its_request_ends_and_is_then_released() {
        let (log, document) = (LogBuffer::default(), "line \"one\"\n".repeat(50));
        let secrets = log.register_secrets(create_secrets(&document));
        let reference = Arc::downgrade(&secrets);
        assert!(capture_batch(&log, || debug!(error = document)).unwrap().ends_with(": error=[secret]"));
        let batch = capture_batch(&log, || {
            debug!(error = document);
            drop(secrets);
        });
        assert!(batch.unwrap().ends_with(": error=[secret]"));
        assert_eq!(reference.strong_count(), 0);
    }

    #[test]
    fn short_secret_is_redacted_from_later_requests() {
        let log = LogBuffer::default();
        drop(log.register_secrets(create_secrets("hunter2")));
        for _ in 0..2 {
            let batch = capture_batch(&log, || drop(debug_span!("lookup", path = "/pool/hunter2")));
            assert!(batch.unwrap().contains(" lookup{path=/pool/[secret]}: "));
        }
    }

    #[test]
    fn unregistered_url_password_is_redacted() {
        let batch = capture_batch(&LogBuffer::default(), || debug!(uri = "qemu+ssh://ops:pw@kvm/system"));
        assert!(batch.unwrap().ends_with(": uri=qemu+ssh://ops:[secret]@kvm/system"));
    }
}
