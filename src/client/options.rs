use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use protocol::wire::Encoding;

use crate::paths::with_short_path;

/// A busy machine can keep a sound daemon from answering for a moment.
const SILENCE_MIN: Duration = Duration::from_secs(1);

/// A way to the daemon for its own threads and helper processes.
pub trait Dialer: fmt::Debug + Send + Sync {
    fn dial(&self) -> io::Result<UnixStream>;
}

/// Starts a daemon that does not run.
pub trait Starter: fmt::Debug + Send + Sync {
    /// Returns once it answers.
    fn start(&self) -> io::Result<()>;
}

/// How a [`Client`](super::Client) connects, waits and retries.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) socket: Option<PathBuf>,
    pub(super) encoding: Encoding,
    pub(super) patience: Duration,
    pub(super) spin: Duration,
    pub(super) attempts: u32,
    dialer: Option<Arc<dyn Dialer>>,
    pub(super) starter: Option<Arc<dyn Starter>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            socket: None,
            encoding: Encoding::default(),
            patience: Duration::from_secs(30),
            spin: Duration::from_micros(100),
            attempts: 100,
            dialer: None,
            starter: None,
        }
    }
}

impl Options {
    pub fn new() -> Self {
        Self::default()
    }

    /// The default is `SMPDC_SOCKET`, else this user's daemon if it has a socket, else the system's.
    pub fn socket(self, socket: impl Into<PathBuf>) -> Self {
        Self { socket: Some(socket.into()), ..self }
    }

    /// The default is MessagePack.
    pub fn encoding(self, encoding: Encoding) -> Self {
        Self { encoding, ..self }
    }

    /// How long to wait for a lost or frozen daemon, or a recovering domain, to come back. The default is 30 s.
    /// A frozen daemon gets at least a second.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// How long to poll for a reply before sleeping. The default is 100 µs.
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin, ..self }
    }

    /// How often a transaction, or one step of a chain, runs before its conflict is reported. The default
    /// is 100.
    pub fn attempts(self, attempts: u32) -> Self {
        Self { attempts, ..self }
    }

    pub fn dialer(self, dialer: impl Dialer + 'static) -> Self {
        Self { dialer: Some(Arc::new(dialer)), ..self }
    }

    /// Called whenever no daemon is at the socket.
    pub fn starter(self, starter: impl Starter + 'static) -> Self {
        Self { starter: Some(Arc::new(starter)), ..self }
    }

    pub(super) fn silence_max(&self) -> Duration {
        self.patience.max(SILENCE_MIN)
    }

    /// Waits at most `timeout` for room in the daemon's backlog.
    pub(super) fn connect(&self, path: &Path, timeout: Duration) -> io::Result<UnixStream> {
        if let Some(dialer) = &self.dialer {
            return dialer.dial();
        }
        let stream = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
        let stream = UnixStream::from(stream);
        stream.set_write_timeout(Some(timeout))?;
        with_short_path(path, |path| {
            loop {
                match connect(stream.as_raw_fd(), &UnixAddr::new(path)?) {
                    Err(Errno::EINTR) => {}
                    connected => return Ok(connected.map(|()| stream)?),
                }
            }
        })
    }
}
