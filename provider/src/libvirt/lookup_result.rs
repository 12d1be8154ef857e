//! The result of looking up an object that may be missing or temporarily unavailable.

use anyhow::{Result, bail};

pub enum LookupResult<T> {
    Found(T),
    NotFound,
    /// The object may exist, but cannot be accessed for this reason.
    Unavailable(String),
}

impl<T> LookupResult<T> {
    pub fn try_map<U>(self, transform: impl FnOnce(T) -> Result<U>) -> Result<LookupResult<U>> {
        Ok(match self {
            Self::Found(found) => LookupResult::Found(transform(found)?),
            Self::NotFound => LookupResult::NotFound,
            Self::Unavailable(reason) => LookupResult::Unavailable(reason),
        })
    }

    /// Converts `Unavailable` to an error.
    pub fn require_available(self) -> Result<Option<T>> {
        match self {
            Self::Found(found) => Ok(Some(found)),
            Self::NotFound => Ok(None),
            Self::Unavailable(reason) => bail!("{reason}"),
        }
    }
}

impl<T> From<Option<T>> for LookupResult<T> {
    fn from(found: Option<T>) -> Self {
        found.map_or(Self::NotFound, Self::Found)
    }
}

/// The error for an object that was deleted outside Pulumi.
pub const OBJECT_NOT_FOUND: &str = "it no longer exists; run `pulumi refresh`, and the next `pulumi up` makes it anew";
