//! Giving up privileges for good.

use std::ffi::CString;
use std::io;

use nix::unistd::{User, geteuid, initgroups, setgid, setuid};

/// `_LINUX_CAPABILITY_VERSION_3`.
const CAPABILITY_VERSION: u32 = 0x2008_0522;

/// Root becomes `user`, with that user's groups. Anybody loses every capability, and cannot gain one back.
/// Call it before there is a second thread: capabilities belong to threads.
pub fn renounce(user: &str) -> io::Result<()> {
    if geteuid().is_root() {
        let found = User::from_name(user)?.ok_or_else(|| io::Error::other("there is no such user"))?;
        initgroups(&CString::new(user)?, found.gid)?;
        setgid(found.gid)?;
        setuid(found.uid)?;
    }
    let (header, sets) = ([CAPABILITY_VERSION, 0], [0_u32; 6]);
    // SAFETY: the header is a version and a pid, and that version's data is two times three words.
    if unsafe { libc::syscall(libc::SYS_capset, header.as_ptr(), sets.as_ptr()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    nix::sys::prctl::set_no_new_privs()?;
    // Other processes of that user must not read the leases that this one maps.
    Ok(nix::sys::prctl::set_dumpable(false)?)
}
