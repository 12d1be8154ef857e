//! Typed libvirt errors.
//!
//! A daemon translates its messages, so callers classify an error with [`has_error_kind`] or [`get_errno`]. Only the
//! client library's own messages are always English, since this process never calls `setlocale`.

use anyhow::Result;
use virt::error::{Error as VirtError, ErrorNumber as VirtCode};

use super::KnownMessage;

/// A failed libvirt call.
#[derive(Debug, thiserror::Error)]
#[error("could not {action}: {reason}")]
pub struct LibvirtError {
    action: String,
    reason: String,
    kind: LibvirtErrorKind,
    /// The daemon's `errno`, for a system error.
    errno: Option<libc::c_int>,
}

/// The libvirt error codes that the provider distinguishes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LibvirtErrorKind {
    /// The domain, metadata element, snapshot, network, secret, pool or volume does not exist.
    NotFound,
    /// Denied by libvirt's access control, or on a read-only connection.
    AccessDenied,
    InternalError,
    InvalidArgument,
    OperationFailed,
    /// Not valid in the object's current state.
    OperationInvalid,
    OperationTimeout,
    OperationUnsupported,
    XmlInvalidSchema,
    Other,
}

impl LibvirtErrorKind {
    fn from_code(code: VirtCode) -> Self {
        match code {
            VirtCode::NoDomain
            | VirtCode::NoDomainMetadata
            | VirtCode::NoDomainSnapshot
            | VirtCode::NoNetwork
            | VirtCode::NoSecret
            | VirtCode::NoStoragePool
            | VirtCode::NoStorageVolume => Self::NotFound,
            VirtCode::AccessDenied | VirtCode::OperationDenied => Self::AccessDenied,
            VirtCode::InternalError => Self::InternalError,
            VirtCode::InvalidArg => Self::InvalidArgument,
            VirtCode::OperationFailed => Self::OperationFailed,
            VirtCode::OperationInvalid => Self::OperationInvalid,
            VirtCode::OperationTimeout => Self::OperationTimeout,
            VirtCode::OperationUnsupported => Self::OperationUnsupported,
            VirtCode::XmlInvalidSchema => Self::XmlInvalidSchema,
            _ => Self::Other,
        }
    }
}

impl LibvirtError {
    fn new(action: &str, message: &str, code: Option<VirtCode>, last_errno: Option<libc::c_int>) -> Self {
        let reason = match KnownMessage::KeepaliveTimeout.matches_text(message) {
            true => "the host stopped responding; if it or the link is only slow, raise `connectTimeout`",
            false => message.trim(),
        };
        Self {
            action: action.to_owned(),
            reason: reason.to_owned(),
            kind: code.map_or(LibvirtErrorKind::Other, LibvirtErrorKind::from_code),
            errno: last_errno.filter(|_| code == Some(VirtCode::SystemError)),
        }
    }
}

pub fn has_error_kind(error: &anyhow::Error, kind: LibvirtErrorKind) -> bool {
    error.downcast_ref::<LibvirtError>().is_some_and(|error| error.kind == kind)
}

/// The daemon's `errno`, if `error` is a libvirt system error.
pub fn get_errno(error: &anyhow::Error) -> Option<libc::c_int> {
    error.downcast_ref::<LibvirtError>()?.errno
}

pub fn is_permission_error(error: &anyhow::Error) -> bool {
    matches!(get_errno(error), Some(libc::EACCES | libc::EPERM))
}

pub trait LibvirtResultExt<T> {
    /// Converts the error to a [`LibvirtError`], where `action` completes "could not …". Must precede this thread's next
    /// libvirt call, which resets the `errno`.
    fn add_context(self, action: &str) -> Result<T>;
}

impl<T> LibvirtResultExt<T> for Result<T, VirtError> {
    fn add_context(self, action: &str) -> Result<T> {
        Ok(self.map_err(|error| LibvirtError::new(action, error.message(), error.code().known(), get_last_errno()))?)
    }
}

pub trait IgnoreNotFound<T> {
    /// Converts [`LibvirtErrorKind::NotFound`], and no other error, to `None`.
    fn ignore_not_found(self) -> Result<Option<T>>;

    /// Also converts the error of an object that is not active. A scan needs that, since another request may stop or
    /// start a listed object, and asking for its state afterwards is a race.
    fn ignore_inactive(self) -> Result<Option<T>>;
}

impl<T> IgnoreNotFound<T> for Result<T> {
    fn ignore_not_found(self) -> Result<Option<T>> {
        match self {
            Err(error) if has_error_kind(&error, LibvirtErrorKind::NotFound) => Ok(None),
            result => result.map(Some),
        }
    }

    fn ignore_inactive(self) -> Result<Option<T>> {
        match self {
            Err(error) if has_error_kind(&error, LibvirtErrorKind::OperationInvalid) => Ok(None),
            result => result.ignore_not_found(),
        }
    }
}

/// Converts the return `code` of a C call, which is negative on failure.
pub fn check_return_code(code: libc::c_int) -> Result<usize, VirtError> {
    usize::try_from(code).map_err(|_| VirtError::last_error())
}

/// The daemon's `errno` for the system error that this thread's last call returned. Unlike the message, it is the
/// same in every locale.
#[allow(unsafe_code, reason = "`virt` drops this field")]
pub fn get_last_errno() -> Option<libc::c_int> {
    // SAFETY: the pointer is null, or points to this thread's error, which is valid until its next libvirt call.
    let error = unsafe { virt::sys::virGetLastError().as_ref() }?;
    (error.code == virt::sys::VIR_ERR_SYSTEM_ERROR as libc::c_int).then_some(error.int1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_error(code: VirtCode, message: &str) -> anyhow::Error {
        LibvirtError::new("start the pool", message, Some(code), Some(libc::EACCES)).into()
    }

    #[test]
    fn message_has_action_and_trimmed_reason() {
        assert_eq!(build_error(VirtCode::InternalError, "busy\n").to_string(), "could not start the pool: busy");
        let timeout =
            build_error(VirtCode::InternalError, "internal error: connection closed due to keepalive timeout");
        assert!(timeout.to_string().starts_with("could not start the pool: the host stopped responding;"));
    }

    #[test]
    fn kind_and_errno_survive_added_context() {
        let invalid = build_error(VirtCode::OperationInvalid, "not active").context("outer");
        assert!(has_error_kind(&invalid, LibvirtErrorKind::OperationInvalid));
        assert!(!has_error_kind(&invalid, LibvirtErrorKind::InternalError));
        assert_eq!(get_errno(&invalid), None);
        assert!(is_permission_error(&build_error(VirtCode::SystemError, "Keine Berechtigung").context("outer")));
    }

    #[test]
    fn only_not_found_is_ignored() {
        assert!(matches!(Err::<(), _>(build_error(VirtCode::NoStoragePool, "")).ignore_not_found(), Ok(None)));
        assert!(Err::<(), _>(build_error(VirtCode::NoConnect, "")).ignore_not_found().is_err());
        assert!(Err::<(), _>(anyhow::anyhow!("not found")).ignore_not_found().is_err());
    }
}
