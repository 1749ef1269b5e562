//! A child that outlives whoever asked for it, and takes nothing from them.

use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::{fs, io, ptr};

use nix::sys::signal::SigSet;
use nix::unistd::setsid;

use crate::cpu_mask::set_affinity;

/// Keeps from this process's children the descriptors, signal settings, CPUs and memory policy that it has inherited.
/// Call it before any thread starts or any signal is handled.
pub fn disinherit() -> io::Result<()> {
    let names = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    for descriptor in names.filter_map(|name| name.to_str()?.parse().ok()).filter(|&number| number > 2) {
        // SAFETY: it takes integers, and the flag has no effect on this process.
        unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
    // Rust's runtime ignores SIGPIPE for itself, and not for children.
    for signal in (1..=libc::SIGSYS).filter(|&signal| signal != libc::SIGPIPE) {
        // SAFETY: the default action runs no code of this process.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    SigSet::empty().thread_set_mask()?;
    // SAFETY: the default policy has no mask to read. Where the call is forbidden, there is no policy to undo.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_DEFAULT, ptr::null::<libc::c_ulong>(), 0) };
    set_affinity(process::id(), None)
}

/// Puts the child out of reach of the terminal's Ctrl-C and hangup, and of signals to this process's group.
pub fn in_own_session(command: &mut Command) -> &mut Command {
    // SAFETY: between fork and exec it makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) }
}
