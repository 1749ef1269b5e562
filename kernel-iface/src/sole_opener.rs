//! Whether anybody else has a file open.

use std::fs::File;
use std::os::fd::AsRawFd;

/// From `asm-generic/fcntl.h`.
const F_SETSIG: libc::c_int = 10;

/// True if no other opening of the file exists, as a descriptor or a mapping, in any process. The kernel grants a
/// write lease only then. False also where it has no leases.
pub fn is_sole_opener(file: &File) -> bool {
    // A lease is broken with a signal, which must be one that is ignored.
    let steps =
        [(F_SETSIG, libc::SIGURG), (libc::F_SETLEASE, libc::F_WRLCK), (libc::F_SETLEASE, libc::F_UNLCK)];
    // SAFETY: each of these commands takes an integer, and touches no memory.
    steps
        .into_iter()
        .all(|(command, argument)| unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } == 0)
}
