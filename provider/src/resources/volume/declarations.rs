//! Shares between the plugin processes of one engine which volumes the program declares. Each provider resource, and
//! each provider version, has its own process.
//!
//! A process holds a shared lock on one byte of the root directory for each volume. That needs no lock file, and the
//! lock is released when the process exits.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::parent_id;
use std::sync::LazyLock;

use xxhash_rust::xxh3::xxh3_64_with_seed;

static LOCK_TARGET: LazyLock<io::Result<File>> = LazyLock::new(|| File::open("/"));

pub fn publish_declaration(path: &str) {
    // Where this fails, so does the query, which then reports a declaration.
    let _ = call_fcntl(libc::F_OFD_SETLK, libc::F_RDLCK as _, path);
}

pub fn is_declared_in_other_process(path: &str) -> bool {
    call_fcntl(libc::F_OFD_GETLK, libc::F_WRLCK as _, path)
        .is_none_or(|lock| lock.l_type != libc::F_UNLCK as libc::c_short)
}

#[allow(unsafe_code, reason = "the standard library has no byte-range locks")]
fn call_fcntl(command: libc::c_int, lock_type: libc::c_short, path: &str) -> Option<libc::flock> {
    let offset = (xxh3_64_with_seed(path.as_bytes(), parent_id().into()) >> 2) as libc::off_t;
    let mut lock =
        libc::flock { l_type: lock_type, l_whence: libc::SEEK_SET as _, l_start: offset, l_len: 1, l_pid: 0 };
    // SAFETY: the descriptor is never closed, and `lock` outlives the call.
    let code = unsafe { libc::fcntl(LOCK_TARGET.as_ref().ok()?.as_raw_fd(), command, &mut lock) };
    (code == 0).then_some(lock)
}
