//! One life of a socket: bytes out, whole replies in. Only `Link::call` and `wait` block.

use std::collections::VecDeque;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use kernel_iface::descriptors;
use kernel_iface::polling::poll_for;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, send};
use protocol::limits::REPLY_BYTES_MAX;
use protocol::wire::{self, Encoding, Framer, Id, MESSAGEPACK_GREETING};
use protocol::{Empty, Method};

use crate::convert::milliseconds;
use crate::pulse::{FROZEN, Pulse};

const READ_BYTES: usize = 64 << 10;

pub(super) struct Link {
    socket: Arc<UnixStream>,
    pub pulse: Pulse,
    /// Encoded requests, of which the socket has taken the first `sent` bytes.
    outgoing: Vec<u8>,
    sent: usize,
    /// Its first `received` bytes are the start of a reply.
    incoming: Vec<u8>,
    received: usize,
    framer: Framer,
    /// Each is for the next reply that announces one. It is an error if this process had no room for it.
    descriptors: VecDeque<io::Result<OwnedFd>>,
}

impl Link {
    pub fn new(socket: UnixStream, encoding: Encoding, pulse: Pulse) -> Self {
        Self {
            socket: Arc::new(socket),
            pulse,
            outgoing: if encoding == Encoding::Json { Vec::new() } else { MESSAGEPACK_GREETING.into() },
            sent: 0,
            incoming: Vec::new(),
            received: 0,
            framer: Framer::new(encoding, REPLY_BYTES_MAX),
            descriptors: VecDeque::new(),
        }
    }

    pub fn socket(&self) -> Arc<UnixStream> {
        Arc::clone(&self.socket)
    }

    /// Where to append requests.
    pub fn outgoing(&mut self) -> &mut Vec<u8> {
        &mut self.outgoing
    }

    pub fn has_unsent(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Sends as much as the socket takes.
    pub fn transmit(&mut self) {
        while self.sent < self.outgoing.len() {
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
            match send(self.socket.as_raw_fd(), &self.outgoing[self.sent..], flags) {
                Ok(bytes) => self.sent += bytes,
                Err(Errno::EAGAIN | Errno::EINTR) => return,
                // Replies may still be waiting. `receive` takes them, and then reports the end.
                Err(_) => return drop(self.socket.shutdown(Shutdown::Write)),
            }
        }
        self.outgoing.clear();
        self.sent = 0;
    }

    /// Reads once, and passes on each whole reply with its id and its descriptor. False if there was nothing to read. All that
    /// the client receives comes through here.
    pub fn receive(
        &mut self,
        mut deliver: impl FnMut(u64, &[u8], Option<io::Result<OwnedFd>>),
    ) -> io::Result<bool> {
        if self.incoming.len() < self.received + READ_BYTES {
            self.incoming.resize(self.received + READ_BYTES, 0);
        }
        let unfilled = &mut self.incoming[self.received..];
        match descriptors::receive(self.socket.as_fd(), unfilled, MsgFlags::MSG_DONTWAIT) {
            Ok((0, _)) => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the daemon hung up")),
            Ok((bytes, descriptor)) => {
                self.pulse.reset();
                self.received += bytes;
                self.descriptors.extend(descriptor);
            }
            Err(Errno::EAGAIN | Errno::EINTR) => return Ok(false),
            Err(errno) => return Err(errno.into()),
        }
        let encoding = self.framer.encoding();
        let oversized = |_| match &self.incoming[..self.received] {
            // A daemon that turns a connection away does so in JSON, before it has read the greeting.
            line @ [b'{', ..] if encoding != Encoding::Json => unaddressed(Encoding::Json, line),
            _ => malformed(format!("a reply is over {REPLY_BYTES_MAX} bytes")),
        };
        let mut used = 0;
        while let Some(frame) = self.framer.next(&self.incoming[used..self.received]).map_err(oversized)? {
            match wire::reply_id(encoding, frame.message).map_err(malformed)? {
                Id::Number(id) => {
                    let is_its = |_: &mut _| wire::announces_descriptor(encoding, frame.message);
                    deliver(id, frame.message, self.descriptors.pop_front_if(is_its));
                }
                _ => return Err(unaddressed(encoding, frame.message)),
            }
            used += frame.length;
        }
        if used > 0 {
            self.incoming.copy_within(used..self.received, 0);
            self.received -= used;
        }
        Ok(true)
    }

    /// A blocking call on a link that has nothing else in flight.
    pub fn call<M: Method>(&mut self, request: &M) -> io::Result<Result<M::Output, protocol::Error>> {
        let encoding = self.framer.encoding();
        wire::encode_request(encoding, 0, M::NAME, request, &mut self.outgoing);
        let mut reply = None;
        loop {
            self.transmit();
            let timeout =
                self.pulse.check().ok_or_else(|| io::Error::new(io::ErrorKind::TimedOut, FROZEN))?;
            wait(&self.socket, events(true, self.has_unsent()), Duration::ZERO, timeout);
            self.receive(|_, message, _| reply = Some(wire::decode_reply(encoding, message)))?;
            if let Some(reply) = reply {
                return reply.map(|(_, answer)| answer).map_err(malformed);
            }
        }
    }
}

impl Drop for Link {
    /// Wakes any thread that sleeps on this socket.
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

pub(super) fn events(readable: bool, writable: bool) -> PollFlags {
    let mut events = PollFlags::empty();
    events.set(PollFlags::POLLIN, readable);
    events.set(PollFlags::POLLOUT, writable);
    events
}

/// Waits for `events`, or returns early. Polling for `spin` saves being woken, which takes longer than most
/// replies do.
pub(super) fn wait(socket: &UnixStream, events: PollFlags, spin: Duration, timeout: Duration) {
    let is_ready = |timeout| poll(&mut [PollFd::new(socket.as_fd(), events)], timeout) != Ok(0);
    if !poll_for(spin, || is_ready(PollTimeout::ZERO)) {
        is_ready(PollTimeout::try_from(milliseconds(timeout)).unwrap_or(PollTimeout::MAX));
    }
}

fn malformed(cause: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

/// A reply to no request is the daemon's reason for ending the connection.
fn unaddressed(encoding: Encoding, message: &[u8]) -> io::Error {
    match wire::decode_reply::<Empty>(encoding, message) {
        Ok((_, Err(refusal))) => io::Error::other(refusal),
        _ => malformed("a reply matches no request".into()),
    }
}
