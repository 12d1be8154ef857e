//! Single HTTP requests: redirects, which origins receive credentials, and which failures are retried.

use std::fmt::{self, Display};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use property_schema::Scalar;
use pulumi_provider::RequestContext;
use reqwest::header::{self, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, Response, StatusCode, redirect};
use sha2::{Digest, Sha256};
use tokio::time::timeout;
use url::Url;

use super::checksum::ExpectedDigest;
use crate::types::DurationValue;

const MAX_REDIRECTS: usize = 10;
/// Each keeps a buffer of up to 400 KiB.
const MAX_IDLE_CONNECTIONS: usize = 4;

static CLIENT: LazyLock<reqwest::Result<Client>> = LazyLock::new(|| {
    let user_agent = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));
    // reqwest's redirect handling would forward every header that it does not know to be sensitive.
    Client::builder()
        .user_agent(user_agent)
        .redirect(redirect::Policy::none())
        .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
        .build()
});

/// The value of a request header.
#[derive(Clone)]
pub struct HeaderText(pub(super) HeaderValue);

impl Scalar for HeaderText {
    fn parse(text: &str) -> Result<Self, String> {
        // A token that was read from a file ends with a line break.
        let mut value = HeaderValue::from_str(text.trim())
            .map_err(|_| "must be one line of text; remove the line breaks and other control characters")?;
        value.set_sensitive(true);
        Ok(Self(value))
    }
}

impl Display for HeaderText {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(self.0.as_bytes()))
    }
}

/// Parses a key of `headers`. The error is the reason why a program cannot set it.
pub fn parse_header_name(text: &str) -> Result<HeaderName, &'static str> {
    let name = HeaderName::try_from(text)
        .map_err(|_| "is not a valid header name; use letters, digits and `-`, with no `:`")?;
    match name == header::RANGE || name.as_str().starts_with("if-") {
        true => Err("is reserved by the provider for resuming and caching; remove it"),
        false => Ok(name),
    }
}

/// A file on a web server.
#[derive(Clone)]
pub struct RemoteFile {
    pub url: Url,
    /// Sent only to the origin of `url`.
    pub headers: HeaderMap,
    /// The maximum time to wait for the server's next bytes.
    pub idle_timeout: Duration,
    pub downgrade: DowngradePolicy,
}

/// Whether a redirect from HTTPS to HTTP is followed.
#[derive(Clone, Copy, PartialEq)]
pub enum DowngradePolicy {
    /// For an image that a trusted digest verifies.
    Allow,
    /// The text tells the user how to resolve the failure.
    Refuse(&'static str),
}

impl DowngradePolicy {
    pub const CHECKSUM_FILE: Self =
        Self::Refuse("set `checksum` to the digest itself, or to a URL that stays on HTTPS");

    pub fn from_image_digest(expected: Option<&ExpectedDigest>) -> Self {
        match expected {
            Some(expected) if expected.is_trusted => Self::Allow,
            _ => Self::Refuse("set `checksum` to the image's digest, or to the HTTPS URL of a checksum file"),
        }
    }
}

impl RemoteFile {
    /// Sends a GET request to `url` and follows redirects. `conditions` are sent with every request.
    pub async fn send_get(&self, url: &Url, conditions: &[(HeaderName, String)]) -> Result<Response, RequestError> {
        let client =
            CLIENT.as_ref().map_err(|error| RequestError::new_permanent(anyhow!("cannot set up HTTP: {error}")))?;
        let (mut url, mut is_downgraded) = (url.clone(), false);
        for _ in 0..=MAX_REDIRECTS {
            let mut headers = HeaderMap::from_iter([(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"))]);
            // After a downgrade, anyone on the network path can choose the next URL.
            if url.origin() == self.url.origin() && !is_downgraded {
                headers.extend(self.headers.clone());
                // Neither can fail for an HTTP URL.
                let _ = (url.set_username(self.url.username()), url.set_password(self.url.password()));
            }
            let request = client.get(url).headers(headers);
            let request = conditions.iter().fold(request, |request, (name, value)| request.header(name, value));
            let response = self.await_with_timeout(request.send()).await?;
            let status = response.status();
            match get_header(&response, header::LOCATION).filter(|_| status.is_redirection()) {
                Some(location) => url = response.url().join(location).map_err(RequestError::new_permanent)?,
                None if status.is_success() || status == StatusCode::NOT_MODIFIED => return Ok(response),
                None => return Err(RequestError::from_response(&response)),
            }
            if response.url().scheme() == "https" && url.scheme() == "http" {
                if let DowngradePolicy::Refuse(advice) = self.downgrade {
                    let origin = url.origin().ascii_serialization();
                    return Err(RequestError::new_permanent(anyhow!(
                        "it redirects from HTTPS to HTTP ({origin}); {advice}"
                    )));
                }
                is_downgraded = true;
            }
        }
        Err(RequestError::new_permanent(anyhow!("it redirects more than {MAX_REDIRECTS} times")))
    }

    pub async fn read_chunk(&self, response: &mut Response) -> Result<Option<Bytes>, RequestError> {
        self.await_with_timeout(response.chunk()).await
    }

    async fn await_with_timeout<T>(&self, future: impl Future<Output = reqwest::Result<T>>) -> Result<T, RequestError> {
        let result = timeout(self.idle_timeout, future).await.map_err(|_| {
            let idle_timeout = DurationValue(self.idle_timeout);
            RequestError::new_transient(anyhow!(
                "the server sent no data for {idle_timeout}; if it is only slow, raise `connectTimeout`"
            ))
        })?;
        result.map_err(|error| {
            let is_malformed = error.is_builder();
            let error = anyhow!(error.without_url());
            match is_malformed || format!("{error:#}").contains("certificate") {
                true => RequestError::new_permanent(error),
                false => RequestError::new_transient(error),
            }
        })
    }
}

pub fn get_header(response: &Response, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// The version of a remote file, according to the response headers.
#[derive(Clone, Debug, PartialEq)]
pub struct FileVersion {
    /// A hash of the URL after redirects, since a validator is valid only for one URL.
    pub url_hash: String,
    /// A strong `ETag`, or else a `Last-Modified` that is earlier than the response's `Date`.
    pub validator: Option<String>,
    pub length: Option<u64>,
}

impl FileVersion {
    pub fn from_response(response: &Response) -> Self {
        let url = response.url();
        let parse_date = |name| httpdate::parse_http_date(get_header(response, name)?).ok();
        let is_date_strong = parse_date(header::LAST_MODIFIED)
            .zip(parse_date(header::DATE))
            .is_some_and(|(modified, now)| modified < now);
        let validator = match get_header(response, header::ETAG) {
            Some(etag) => Some(etag).filter(|etag| !etag.starts_with("W/")),
            None => get_header(response, header::LAST_MODIFIED).filter(|_| is_date_strong),
        };
        Self {
            url_hash: hex::encode(Sha256::digest(url.origin().ascii_serialization() + url.path())),
            validator: validator.map(str::to_owned),
            length: parse_content_range(response).map(|(_, length)| length).or(response.content_length()),
        }
    }

    /// Whether the version suffices to prove that another response has the same content.
    pub fn is_verifiable(&self) -> bool {
        self.validator.is_some() && self.length.is_some()
    }

    /// The headers that request the bytes `start..end`, or the whole file if it has changed.
    pub fn build_range_headers(&self, start: u64, end: Option<u64>) -> Vec<(HeaderName, String)> {
        let Some(validator) = self.validator.clone().filter(|_| self.is_verifiable()) else { return Vec::new() };
        let last = end.map(|end| (end - 1).to_string()).unwrap_or_default();
        vec![(header::RANGE, format!("bytes={start}-{last}")), (header::IF_RANGE, validator)]
    }

    /// Whether `response` is a range of this version that begins at `start`. Some servers ignore `If-Range`.
    pub fn is_continued_by(&self, response: &Response, start: u64) -> bool {
        parse_content_range(response).is_some_and(|(first, _)| first == start) && Self::from_response(response) == *self
    }
}

/// Returns the start offset of a partial response, and the length of the whole file.
fn parse_content_range(response: &Response) -> Option<(u64, u64)> {
    let range =
        get_header(response, header::CONTENT_RANGE).filter(|_| response.status() == StatusCode::PARTIAL_CONTENT)?;
    let (first, rest) = range.strip_prefix("bytes ")?.split_once('-')?;
    Some((first.parse().ok()?, rest.split_once('/')?.1.parse().ok()?))
}

pub struct RequestError {
    error: anyhow::Error,
    /// The minimum delay before a retry. `None` for a permanent failure.
    retry_delay: Option<Duration>,
}

impl RequestError {
    pub fn new_permanent(error: impl Into<anyhow::Error>) -> Self {
        Self { error: error.into(), retry_delay: None }
    }

    pub fn new_transient(error: anyhow::Error) -> Self {
        Self { error, retry_delay: Some(Duration::ZERO) }
    }

    pub fn from_response(response: &Response) -> Self {
        const MAX_RETRY_AFTER_SECONDS: u64 = 60;
        let (status, server) = (response.status(), response.url().origin().ascii_serialization());
        let advice = match status.as_u16() {
            401 | 403 => "; check `headers`, which are sent only to the origin of `source`",
            407 => "; put the proxy's user and password into its URL",
            _ => "",
        };
        let retry_after =
            get_header(response, header::RETRY_AFTER).and_then(|seconds| seconds.parse().ok()).unwrap_or(0);
        let is_transient = matches!(status.as_u16(), 408 | 429 | 500 | 502..=504);
        let retry_delay = is_transient.then(|| Duration::from_secs(MAX_RETRY_AFTER_SECONDS.min(retry_after)));
        Self { error: anyhow!("{server} responded with {status}{advice}"), retry_delay }
    }
}

/// The number of failures since the last progress.
#[derive(Default)]
pub struct RetryCounter(u32);

impl RetryCounter {
    /// Sleeps with exponential backoff, or returns the error if it is permanent or the attempts are exhausted.
    pub fn wait_before_retry(&mut self, context: &RequestContext, failure: RequestError) -> Result<()> {
        const MAX_ATTEMPTS: u32 = 5;
        const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(250);
        let Some(min_delay) = failure.retry_delay else { return Err(failure.error) };
        self.0 += 1;
        if self.0 == MAX_ATTEMPTS {
            return Err(failure.error.context(format!("{MAX_ATTEMPTS} tries failed")));
        }
        context.report_status(|| format!("retrying: {:#}", failure.error));
        context.sleep_cancellable(min_delay.max(INITIAL_RETRY_DELAY * (1 << (self.0 - 1))))
    }
}
