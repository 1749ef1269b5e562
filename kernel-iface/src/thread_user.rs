//! Acting as another user on one thread.

use nix::errno::Errno;

/// Sets the effective user of the calling thread alone. The C library's `seteuid` changes every thread.
pub fn set_thread_user(uid: u32) -> std::io::Result<()> {
    const UNCHANGED: libc::uid_t = libc::uid_t::MAX;
    // SAFETY: the call takes three integers and touches no memory of this process.
    Errno::result(unsafe { libc::syscall(libc::SYS_setresuid, UNCHANGED, uid, UNCHANGED) })?;
    Ok(())
}
