//! Descriptors that travel with bytes over a Unix socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

pub fn send(socket: BorrowedFd, bytes: &[u8], descriptor: Option<BorrowedFd>) -> io::Result<usize> {
    let numbers = descriptor.map(|descriptor| [descriptor.as_raw_fd()]);
    let rights = numbers.as_ref().map(|numbers| ControlMessage::ScmRights(numbers));
    let bytes = [IoSlice::new(bytes)];
    Ok(sendmsg::<()>(socket.as_raw_fd(), &bytes, rights.as_slice(), MsgFlags::MSG_NOSIGNAL, None)?)
}

/// The kernel ends a read after the bytes that a descriptor was sent with, so there is one at most. It is
/// `Some(Err(_))` if this process had no room for it.
pub fn receive(
    socket: BorrowedFd,
    bytes: &mut [u8],
    flags: MsgFlags,
) -> nix::Result<(usize, Option<io::Result<OwnedFd>>)> {
    let (mut bytes, mut control) = ([IoSliceMut::new(bytes)], [0; nix::sys::socket::cmsg_space::<RawFd>()]);
    let message = recvmsg::<()>(
        socket.as_raw_fd(),
        &mut bytes,
        Some(&mut control),
        flags | MsgFlags::MSG_CMSG_CLOEXEC,
    )?;
    let Ok(controls) = message.cmsgs() else {
        return Ok((message.bytes, Some(Err(io::Error::from_raw_os_error(libc::EMFILE)))));
    };
    let numbers = controls.flat_map(|control| match control {
        ControlMessageOwned::ScmRights(numbers) => numbers,
        _ => Vec::new(),
    });
    // SAFETY: the kernel has just made each of these descriptors, and nothing else owns it.
    let descriptor = numbers.map(|number| Ok(unsafe { OwnedFd::from_raw_fd(number) })).last();
    Ok((message.bytes, descriptor))
}
