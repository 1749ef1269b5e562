//! The daemon's side of CUDA: a child process that is started on demand, and replaced when it fails.
//!
//! The daemon holds a descriptor of every lease's memory, so a new child can adopt whatever its predecessor had.
//! Every call here can block for as long as the driver does, up to `ANSWER_TIME_MAX`.

mod messages;
mod worker;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use kernel_iface::mapping::{Mapping, Memfd};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use serde::de::DeserializeOwned;

use super::blobs::PIECE_BYTES;
use crate::protocol::ErrorKind::{Limit, NotFound, Unavailable};
use crate::protocol::{Error, Memory, Text};
pub use messages::Device;
use messages::{Failure, Order};
pub use worker::serve;

/// The hidden command that runs [`serve`].
pub const WORKER_COMMAND: &str = "cuda-worker";
/// A cold driver takes seconds for each GPU, and pinning takes about one for each few gigabytes.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(120);

/// All that a child needs to adopt a lease.
#[derive(Clone, Copy)]
pub struct Shared<'a> {
    pub lease: u64,
    pub uuid: &'a str,
    pub memory: Memory,
    pub descriptor: BorrowedFd<'a>,
    pub mapped_bytes: usize,
    pub sequence_offset: usize,
}

pub struct Cuda {
    /// Who the child becomes if the daemon is root.
    user: String,
    child: Mutex<Option<Worker>>,
}

impl Cuda {
    pub fn new(user: String) -> Self {
        Self { user, child: Mutex::new(None) }
    }

    /// By UUID or PCI address.
    pub fn find(&self, name: &str) -> Result<Device, Error> {
        let devices = self.with_worker(|worker| Ok(worker.devices.clone()))?;
        let found = devices.iter().find(|device| topology::names_gpu(name, &device.pci, Some(&device.uuid)));
        found.cloned().ok_or_else(|| {
            let known: Vec<_> =
                devices.iter().map(|device| format!("{} at {}", device.uuid, device.pci)).collect();
            NotFound.because(format_args!("no GPU {name:?}; there are {}", known.join(", ")))
        })
    }

    /// Zeroed device memory, and its size.
    pub fn allocate(&self, uuid: &str, bytes: usize) -> Result<(OwnedFd, usize), Error> {
        self.with_worker(|worker| {
            let (mapped_bytes, memory) = worker.call(&Order::Allocate { uuid: uuid.into(), bytes }, None)?;
            Ok((memory.ok_or_else(|| Failure::fatal("a descriptor is missing"))?, mapped_bytes))
        })
    }

    /// The handle of the lease's event. It changes when the child does.
    pub fn event(&self, shared: Shared) -> Result<Text, Error> {
        self.with_worker(|worker| worker.adopt(shared))
    }

    pub fn has_completed(&self, shared: Shared, sequence: u64) -> Result<bool, Error> {
        self.with_worker(|worker| {
            worker.adopt(shared)?;
            Ok(worker.call(&Order::Check { lease: shared.lease, sequence }, None)?.0)
        })
    }

    /// At most `PIECE_BYTES`.
    pub fn read(&self, shared: Shared, offset: usize, copy: &mut [u8]) -> Result<(), Error> {
        self.with_worker(|worker| {
            worker.adopt(shared)?;
            worker.call::<()>(&Order::Read { lease: shared.lease, offset, bytes: copy.len() }, None)?;
            worker.window.copy_to(0, copy);
            Ok(())
        })
    }

    pub fn forget(&self, lease: u64) {
        let mut child = self.child.lock().expect("nothing panics with the child locked");
        child.take_if(|worker| {
            worker.events.remove(&lease).is_some()
                && worker.call::<()>(&Order::Forget { lease }, None).is_err()
        });
    }

    /// If a child that had been working fails for good, a new one gets a try.
    fn with_worker<T>(&self, mut work: impl FnMut(&mut Worker) -> Result<T, Failure>) -> Result<T, Error> {
        let mut child = self.child.lock().expect("nothing panics with the child locked");
        loop {
            let is_new = child.is_none();
            let result = child
                .take()
                .map_or_else(|| Worker::start(&self.user), Ok)
                .and_then(|worker| work(child.insert(worker)));
            let failure = match result {
                Ok(result) => return Ok(result),
                Err(failure) => failure,
            };
            if failure.is_fatal && child.take().is_some() {
                tracing::warn!(cause = failure.message, "the CUDA process failed, and is replaced");
            }
            if failure.is_out_of_memory {
                return Err(
                    Limit.because(format_args!("the GPU has too little free memory: {}", failure.message))
                );
            } else if is_new || !failure.is_fatal {
                return Err(Unavailable.because(format_args!("no usable GPU: {}", failure.message)));
            }
        }
    }
}

struct Worker {
    /// `Some` until it is dropped.
    process: Option<Child>,
    socket: UnixStream,
    window: Mapping,
    devices: Vec<Device>,
    /// By lease, for those that it has adopted.
    events: BTreeMap<u64, Text>,
}

impl Worker {
    fn start(user: &str) -> Result<Self, Failure> {
        let cannot = |cause| Failure::fatal(format_args!("cannot start the CUDA process: {cause}"));
        let window = Memfd::new(PIECE_BYTES as u64).map_err(cannot)?;
        let mut worker = Self::spawn(user, &window).map_err(cannot)?;
        worker.devices = worker.call(&Order::Start, Some(window.as_fd()))?.0;
        Ok(worker)
    }

    fn spawn(user: &str, window: &Memfd) -> io::Result<Self> {
        let (ours, theirs) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        let (socket, window) = (UnixStream::from(ours), window.map()?);
        socket.set_read_timeout(Some(ANSWER_TIME_MAX))?;
        // This very binary, even if an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("smpdc").args([WORKER_COMMAND, "--", user]).stdin(theirs).stdout(Stdio::null());
        Ok(Self {
            process: Some(command.spawn()?),
            socket,
            window,
            devices: Vec::new(),
            events: BTreeMap::new(),
        })
    }

    fn adopt(&mut self, shared: Shared) -> Result<Text, Failure> {
        let Shared { lease, uuid, memory, descriptor, mapped_bytes, sequence_offset } = shared;
        let is_alive = self.process.as_mut().is_some_and(|process| matches!(process.try_wait(), Ok(None)));
        if let Some(event) = self.events.get(&lease).filter(|_| is_alive) {
            return Ok(event.clone());
        }
        let order = Order::Adopt { lease, uuid: uuid.into(), memory, mapped_bytes, sequence_offset };
        let event: Text = self.call(&order, Some(descriptor))?.0;
        self.events.insert(lease, event.clone());
        Ok(event)
    }

    fn call<T: DeserializeOwned>(
        &self,
        order: &Order,
        descriptor: Option<BorrowedFd>,
    ) -> Result<(T, Option<OwnedFd>), Failure> {
        let answer =
            messages::send(&self.socket, order, descriptor).and_then(|()| messages::receive(&self.socket));
        let (result, descriptor): (Result<T, Failure>, _) = answer
            .map_err(|cause| Failure::fatal(format_args!("the CUDA process did not answer: {cause}")))?;
        Ok((result?, descriptor))
    }
}

impl Drop for Worker {
    /// A process that is stuck in the driver can take long to die, so nobody waits for it.
    fn drop(&mut self) {
        let Some(mut process) = self.process.take() else { return };
        let _ = process.kill();
        let _ = std::thread::Builder::new().spawn(move || process.wait());
    }
}
