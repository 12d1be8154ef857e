//! Runs libvirt's client without a user: disables prompts, and terminates ssh child processes on exit.

#![allow(unsafe_code, reason = "neither `std` nor `virt` wraps these calls")]

use std::ffi::{CString, c_int, c_uint, c_void};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};

use virt::connect::Connect;
use virt::error::Error;
use virt::sys;

use crate::types::HostUri;

/// Opens a connection with the credentials in libvirt's `auth.conf`, and never prompts for others.
pub(super) fn open_connection(uri: &HostUri) -> Result<Connect, Error> {
    extern "C" fn reject_prompt(_: sys::virConnectCredentialPtr, _: c_uint, _: *mut c_void) -> c_int {
        -1
    }
    // SASL offers only the mechanisms whose credentials a client claims to have.
    static CREDENTIAL_TYPES: [c_int; 2] = [sys::VIR_CRED_AUTHNAME as c_int, sys::VIR_CRED_PASSPHRASE as c_int];
    let mut auth = sys::virConnectAuth {
        credtype: CREDENTIAL_TYPES.as_ptr().cast_mut(),
        ncredtype: CREDENTIAL_TYPES.len() as c_uint,
        cb: Some(reject_prompt),
        cbdata: std::ptr::null_mut(),
    };
    let uri = CString::new(uri.to_noninteractive_uri())?;
    // SAFETY: libvirt only reads its arguments, and only while it opens the connection.
    let connect = unsafe { sys::virConnectOpenAuth(uri.as_ptr(), &mut auth, 0) };
    if connect.is_null() {
        return Err(Error::last_error());
    }
    // SAFETY: the connection is open, and this is its only reference.
    Ok(unsafe { Connect::from_ptr(connect) })
}

/// The text of the `libvirt.conf` that virsh would read.
pub fn read_client_configuration() -> Option<String> {
    // SAFETY: the call has no precondition.
    let directory = match (unsafe { libc::geteuid() }, std::env::var_os("XDG_CONFIG_HOME")) {
        (0, _) => "/etc".into(),
        (_, Some(directory)) if !directory.is_empty() => directory.into(),
        _ => std::env::home_dir()?.join(".config"),
    };
    std::fs::read_to_string(directory.join("libvirt/libvirt.conf")).ok()
}

/// Prevents prompts in all descendant processes. ssh does not pass `BatchMode` to a jump host's ssh, which would read
/// the terminal from the background and so suspend this whole process group.
///
/// # Safety
///
/// No other thread may exist.
pub unsafe fn disable_prompts() {
    // SAFETY: the caller guarantees that no other thread exists.
    unsafe { std::env::set_var("SSH_ASKPASS", "false") };
    // SAFETY: neither call has a precondition.
    let is_session_leader = unsafe { libc::getsid(0) == libc::getpid() };
    // A session leader would send `SIGHUP` to its own process group.
    if !is_session_leader && let Ok(terminal) = File::open("/dev/tty") {
        // SAFETY: the file is open, and this request takes no argument.
        unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY as _) };
    }
}

/// Terminates this process's group when the process exits for any reason. libvirt does not expose the PID of its ssh,
/// and an ssh that waits for an unresponsive host does not detect that its parent has exited.
pub fn kill_process_group_on_exit() {
    // SAFETY: neither call has a precondition.
    let is_group_leader = unsafe { libc::getpgrp() == libc::getpid() };
    let mut watchdog = Command::new("/bin/sh");
    watchdog.args(["-c", "trap '' INT; read -r _; kill 0"]).env_clear();
    watchdog.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    // The engine gives each plugin its own process group. Any other group contains unrelated processes.
    if is_group_leader {
        // The watchdog blocks on its pipe until this process's exit closes it.
        std::mem::forget(watchdog.spawn());
    }
}
