//! One thread's socket and log I/O, by completion. The engine owns each buffer while the kernel may use it.

mod blocking;
mod ring;

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

pub use blocking::Blocking;
pub use ring::Ring;

use crate::aligned::AlignedBuffer;

/// Appends what has arrived to `buffer`, which must have spare capacity. Nothing appended is the end of input.
pub struct Receive {
    pub socket: Arc<UnixStream>,
    pub buffer: Vec<u8>,
}

/// Sends all of `buffer`, and `descriptor` with its first byte.
pub struct Send {
    pub socket: Arc<UnixStream>,
    pub buffer: Vec<u8>,
    pub descriptor: Option<OwnedFd>,
}

/// Writes all of `buffer`, and then with `sync` makes the whole file's data durable.
pub struct Write {
    pub file: Arc<File>,
    pub buffer: AlignedBuffer,
    pub offset: u64,
    pub sync: bool,
}

/// A socket may have one `Receive` and one `Send` under way. Shutting it down completes both.
pub enum Operation {
    Receive(Receive),
    Send(Send),
    Write(Write),
}

pub struct Completion {
    pub token: u64,
    pub operation: Operation,
    pub result: io::Result<()>,
}

/// An error from an engine is about the engine itself, and leaves it unusable.
pub trait Engine {
    /// The operation may not begin before the next `submit` or `reap`.
    fn start(&mut self, token: u64, operation: Operation) -> io::Result<()>;

    fn submit(&mut self) -> io::Result<()>;

    /// Submits, and appends what has completed. If nothing has, waits up to `timeout` or for the doorbell.
    fn reap(&mut self, timeout: Duration, completions: &mut Vec<Completion>) -> io::Result<()>;
}

/// Lets any thread end an engine's wait.
#[derive(Clone)]
pub struct Doorbell(Arc<EventFd>);

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?)))
    }

    pub fn ring(&self) {
        // It fails only when the counter is full, and so is ringing already.
        _ = self.0.write(1);
    }

    fn silence(&self) {
        // It fails only when it is silent already.
        _ = self.0.read();
    }
}

/// Binds the calling thread to one CPU.
pub fn pin_this_thread(cpu: usize) -> io::Result<()> {
    let is_pinned =
        cpu < libc::CPU_SETSIZE as usize && core_affinity::set_for_current(core_affinity::CoreId { id: cpu });
    if is_pinned { Ok(()) } else { Err(io::Error::other(format!("cannot run on CPU {cpu}"))) }
}

impl Send {
    /// Sends what the socket takes at once of the bytes from `sent` on, and returns their number.
    fn attempt(&mut self, sent: usize) -> io::Result<usize> {
        let descriptors: Option<[_; 1]> = self.descriptor.as_ref().map(|descriptor| [descriptor.as_raw_fd()]);
        let rights = descriptors.as_ref().map(|descriptors| ControlMessage::ScmRights(descriptors));
        let (bytes, flags) =
            (IoSlice::new(&self.buffer[sent..]), MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL);
        match sendmsg::<()>(self.socket.as_raw_fd(), &[bytes], rights.as_slice(), flags, None) {
            Ok(count) => {
                self.descriptor = None;
                Ok(count)
            }
            Err(nix::Error::EAGAIN) => Ok(0),
            Err(error) => Err(error.into()),
        }
    }
}

/// Whether the peer has closed its end for good, and not only for writing.
pub fn has_hung_up(socket: BorrowedFd) -> bool {
    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
    poll(&mut [PollFd::new(socket, PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
}
