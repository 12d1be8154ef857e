//! The `source` of an image: a URL or a local path.

use std::fmt::{self, Display};
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use property_schema::Scalar;
use url::Url;

#[derive(Clone)]
pub enum Source {
    Url(Url),
    /// On the machine that runs Pulumi. A relative path is resolved against the program's directory.
    File(PathBuf),
}

impl Source {
    pub fn get_file_name(&self) -> String {
        match self {
            Self::Url(url) => {
                percent_decode_str(url.path().rsplit('/').next().unwrap_or_default()).decode_utf8_lossy().into()
            }
            Self::File(path) => path.file_name().unwrap_or_default().to_string_lossy().into(),
        }
    }

    pub fn has_same_origin(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Url(url), Self::Url(other)) if url.origin() == other.origin())
    }

    /// For messages: omits the parts of a URL that can contain credentials.
    pub fn to_redacted_string(&self) -> String {
        match self {
            Self::Url(url) => format!("{}{}", url.origin().ascii_serialization(), url.path()),
            Self::File(path) => path.display().to_string(),
        }
    }
}

impl Scalar for Source {
    fn parse(text: &str) -> Result<Self, String> {
        let text = String::parse(text.trim())?;
        if !text.contains("://") {
            return Ok(Self::File(text.into()));
        }
        let source = Url::parse(&text).ok().and_then(|url| match url.scheme() {
            "http" | "https" => Some(Self::Url(url)),
            "file" => url.to_file_path().ok().map(Self::File),
            _ => None,
        });
        source.ok_or_else(|| "must be an `https://` or `http://` URL, or a path on the machine that runs Pulumi".into())
    }

    /// A query can be a signature that grants access.
    fn is_secret(&self) -> bool {
        matches!(self, Self::Url(url) if url.password().is_some() || !url.username().is_empty() || url.query().is_some())
    }
}

impl Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Url(url) => url.fmt(f),
            Self::File(path) => path.display().fmt(f),
        }
    }
}
