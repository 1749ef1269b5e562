//! Requests in flight over a succession of links, shared between threads.
//!
//! There is no background thread. Of the threads that wait, one sleeps on the socket and reads for all.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use protocol::DaemonStatus;
use protocol::client::Error;
use protocol::limits::{MESSAGE_BYTES_MAX, check_size};
use protocol::wire::Encoding;

use crate::fence::Fence;
use crate::link::{self, Link};
use crate::options::Options;
use crate::paths;
use crate::pulse::{FROZEN, Pulse};
use crate::retry::Backoff;

/// How soon a blocked sender checks that somebody is still reading.
const SENDER_NAP: Duration = Duration::from_millis(5);
/// A link that dies sooner than this, having answered nothing, does not renew the client's patience.
const LINK_PROBATION: Duration = Duration::from_secs(1);
/// A daemon that was started may be gone again before this client comes.
const STARTS_MAX: usize = 5;

/// Appends a request under the given id. It runs again for each resend, and so can use a new fence.
pub(super) type Encode = Box<dyn FnMut(Encoding, u64, &mut Vec<u8>) + Send>;

/// What becomes of a request whose link is lost before it is answered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OnLoss {
    Resend,
    /// Doing it twice is not the same as doing it once.
    Fail,
}

enum Call {
    Sent { encode: Encode, on_loss: OnLoss, was_resent: bool },
    Ended(Result<Reply, Error>),
}

pub(super) struct Reply {
    pub message: Vec<u8>,
    pub descriptor: Option<io::Result<OwnedFd>>,
    /// An earlier copy of the request went unanswered, and may have been carried out.
    pub was_resent: bool,
}

pub(super) struct Connection {
    pub options: Options,
    socket: PathBuf,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    link: Option<Link>,
    /// When the present run of failures began, and when its latest link was opened.
    outage: Option<(Instant, Instant)>,
    last_id: u64,
    /// By id, which is the order of sending.
    calls: BTreeMap<u64, Call>,
    fences: Vec<Weak<Fence>>,
    /// A thread sleeps on the socket. Nobody else may read, or it could sleep through its own reply.
    has_reader: bool,
    followers: usize,
    /// While above 0, requests are queued and not sent.
    corks: usize,
}

type Locked<'a> = MutexGuard<'a, State>;

impl Connection {
    pub fn open(options: Options) -> Result<Self, Error> {
        let socket = options.socket.clone().unwrap_or_else(paths::client_socket);
        let connection = Self { options, socket, state: Mutex::default(), changed: Condvar::new() };
        let link = connection.open_link(&[]).map_err(|cause| connection.unreachable(&cause))?;
        connection.lock().link = Some(link);
        Ok(connection)
    }

    /// Carries `fence` over to each later link, for as long as it is in use.
    pub fn keep(&self, fence: &Arc<Fence>) {
        let fences = &mut self.lock().fences;
        if fences.len() == fences.capacity() {
            fences.retain(|fence| fence.strong_count() > 0);
        }
        fences.push(Arc::downgrade(fence));
    }

    /// Returns the request's id once the socket has taken it. It reads replies meanwhile, because the daemon
    /// stops listening to a client that does not.
    pub fn send(&self, mut encode: Encode, on_loss: OnLoss) -> Result<u64, Error> {
        let mut state = self.lock();
        if on_loss == OnLoss::Fail && !state.has_reader && state.corks == 0 {
            // A daemon that restarted while this client was idle need not fail the request.
            self.receive(&mut state);
        }
        if state.link.is_none() {
            self.reconnect(&mut state)?;
        }
        let id = self.append(&mut state, &mut encode)?;
        state.calls.insert(id, Call::Sent { encode, on_loss, was_resent: false });
        drop(self.drive(state, None, |state| match &state.link {
            Some(link) => state.corks > 0 || !link.has_unsent() || state.has_ended(id),
            None => state.has_ended(id),
        }));
        Ok(id)
    }

    /// Sends the requests that `sends` makes in one write, which the daemon serves in one turn.
    pub fn together<T>(&self, sends: impl FnOnce() -> T) -> T {
        self.lock().corks += 1;
        let result = sends();
        let mut state = self.lock();
        state.corks -= 1;
        drop(self.drive(state, None, |state| state.link.as_ref().is_none_or(|link| !link.has_unsent())));
        result
    }

    /// Sends a request whose reply does not matter, if that takes no waiting.
    pub fn notify(&self, mut encode: Encode) {
        let mut state = self.lock();
        if state.link.is_some() {
            let _ = self.append(&mut state, &mut encode);
        }
    }

    pub fn ends_within(&self, id: u64, timeout: Duration) -> bool {
        let deadline = Instant::now().checked_add(timeout);
        self.drive(self.lock(), deadline, |state| state.has_ended(id)).has_ended(id)
    }

    pub fn take_reply(&self, id: u64) -> Result<Reply, Error> {
        match self.drive(self.lock(), None, |state| state.has_ended(id)).calls.remove(&id) {
            Some(Call::Ended(reply)) => reply,
            _ => unreachable!("a call is kept until it ends, and is taken once"),
        }
    }

    pub fn forget(&self, id: u64) {
        self.lock().calls.remove(&id);
    }

    fn lock(&self) -> Locked<'_> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn append(&self, state: &mut State, encode: &mut Encode) -> Result<u64, Error> {
        state.last_id += 1;
        let link = state.link.as_mut().expect("callers connect first");
        let start = link.outgoing().len();
        encode(self.options.encoding, state.last_id, link.outgoing());
        // The daemon would hang up on it, and on every resend.
        if let Err(refusal) =
            check_size("a message", link.outgoing().len() - start, MESSAGE_BYTES_MAX, "bytes")
        {
            link.outgoing().truncate(start);
            return Err(Error::refused(refusal));
        }
        if state.corks == 0 {
            link.transmit();
        }
        Ok(state.last_id)
    }

    /// Sends, receives and reconnects until `is_done`, the deadline, or the daemon proves frozen.
    fn drive<'a>(
        &'a self,
        mut state: Locked<'a>,
        deadline: Option<Instant>,
        is_done: impl Fn(&State) -> bool,
    ) -> Locked<'a> {
        while !is_done(&state) {
            let Some(link) = &mut state.link else {
                // A failure ends every call with its cause.
                let _ = self.reconnect(&mut state);
                continue;
            };
            link.transmit();
            if is_done(&state) || (!state.has_reader && self.receive(&mut state)) {
                continue;
            }
            let Some(next_check) = state.link.as_mut().expect("it was not lost").pulse.check() else {
                // The link stays, and with it the roles that the daemon will find held when it wakes.
                state.fail_calls(&Error::Disconnected { cause: FROZEN.into() }, |_| true);
                self.wake_followers(&state);
                break;
            };
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                break;
            }
            state = self.sleep(state, left.map_or(next_check, |left| left.min(next_check)));
        }
        state
    }

    /// Gives up the lock until something may have changed.
    fn sleep<'a>(&'a self, mut state: Locked<'a>, timeout: Duration) -> Locked<'a> {
        let link = state.link.as_ref().expect("callers connect first");
        let (socket, has_unsent) = (link.socket(), link.has_unsent());
        if !state.has_reader {
            state.has_reader = true;
            drop(state);
            link::wait(&socket, link::events(true, has_unsent), self.options.spin, timeout);
            state = self.lock();
            state.has_reader = false;
            self.wake_followers(&state);
        } else if has_unsent {
            drop(state);
            link::wait(&socket, link::events(false, true), Duration::ZERO, SENDER_NAP);
            state = self.lock();
        } else {
            state.followers += 1;
            let woken = self.changed.wait_timeout(state, timeout);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
            state.followers -= 1;
        }
        state
    }

    fn wake_followers(&self, state: &State) {
        if state.followers > 0 {
            self.changed.notify_all();
        }
    }

    /// Files the replies that have arrived. False if nothing has changed.
    fn receive(&self, state: &mut State) -> bool {
        let State { link: Some(link), calls, outage, .. } = state else { return false };
        let received = link.receive(|id, message, descriptor| {
            *outage = None;
            if let Some(call) = calls.get_mut(&id)
                && let Call::Sent { was_resent, .. } = *call
            {
                *call = Call::Ended(Ok(Reply { message: message.to_vec(), descriptor, was_resent }));
            }
        });
        received.unwrap_or_else(|cause| {
            state.link = None;
            let is_garbled = cause.kind() == io::ErrorKind::InvalidData;
            let cause = cause.to_string();
            if is_garbled {
                state.fail_calls(&Error::Protocol { cause }, |_| true);
            } else {
                state.fail_calls(&Error::Disconnected { cause }, |on_loss| on_loss == OnLoss::Fail);
            }
            true
        })
    }

    /// Opens a new link and resends what is unanswered, in its first order.
    fn reconnect(&self, state: &mut State) -> Result<(), Error> {
        let ongoing = state.outage.take().filter(|(_, opened)| opened.elapsed() < LINK_PROBATION);
        let start = ongoing.map_or_else(Instant::now, |(start, _)| start);
        let has_patience = || start.elapsed() < self.options.patience;
        let mut backoff = Backoff::default();
        let opened = loop {
            if ongoing.is_some() && !has_patience() {
                break Err(io::Error::other("it keeps hanging up"));
            }
            match self.open_link(&state.fences) {
                Err(_) if has_patience() => backoff.pause(),
                opened => break opened,
            }
        };
        let mut link = opened.map_err(|cause| {
            let unreachable = self.unreachable(&cause);
            state.fail_calls(&Error::Disconnected { cause: unreachable.to_string() }, |_| true);
            unreachable
        })?;
        for (id, call) in &mut state.calls {
            if let Call::Sent { encode, was_resent, .. } = call {
                *was_resent = true;
                encode(self.options.encoding, *id, link.outgoing());
            }
        }
        state.link = Some(link);
        state.outage = Some((start, Instant::now()));
        Ok(())
    }

    fn open_link(&self, fences: &[Weak<Fence>]) -> io::Result<Link> {
        use io::ErrorKind::{ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
        if let Some(starter) = &self.options.starter {
            for _ in 0..STARTS_MAX {
                match self.greet(fences) {
                    Err(cause)
                        if matches!(
                            cause.kind(),
                            NotFound | ConnectionRefused | ConnectionReset | UnexpectedEof
                        ) =>
                    {
                        starter.start()?
                    }
                    opened => return opened,
                }
            }
        }
        self.greet(fences)
    }

    fn greet(&self, fences: &[Weak<Fence>]) -> io::Result<Link> {
        let socket = self.options.connect(&self.socket, self.options.silence_max())?;
        let pulse = Pulse::new(self.options.clone(), self.socket.clone());
        let mut link = Link::new(socket, self.options.encoding, pulse);
        // A socket can accept connections that nobody will ever serve.
        link.call(&DaemonStatus {})?.map_err(io::Error::other)?;
        fences.iter().filter_map(Weak::upgrade).try_for_each(|fence| fence.restore(&mut link))?;
        Ok(link)
    }

    fn unreachable(&self, cause: &io::Error) -> Error {
        Error::Unreachable { socket: self.socket.clone(), kind: cause.kind(), cause: cause.to_string() }
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.socket.fmt(formatter)
    }
}

impl State {
    fn has_ended(&self, id: u64) -> bool {
        matches!(self.calls.get(&id), Some(Call::Ended(_)))
    }

    fn fail_calls(&mut self, error: &Error, fails: impl Fn(OnLoss) -> bool) {
        for call in self.calls.values_mut() {
            if matches!(call, Call::Sent { on_loss, .. } if fails(*on_loss)) {
                *call = Call::Ended(Err(error.clone()));
            }
        }
    }
}
