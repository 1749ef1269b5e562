//! One client's connection: requests in, replies out, and the bounds on both.

use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use kernel_iface::engine::{Operation, Receive, Send, has_hung_up};
use protocol::view::{Arena, ArenaVec};
use protocol::wire::read_proposal;
use protocol::{CommitProposeView, DaemonRequest, DomainRequest, Error, Request, Text};
use smpdc_core::{Call, ConnectionId, Peer, ProposalRun};

use super::input::{Incoming, Input};
use super::instance::{Instance, Membership};
use super::output::{DESCRIPTOR_BYTES, Output, Response};
use super::users::{self, Users};
use crate::budget::Share;

/// With this many requests unanswered, or this many bytes of them, no more are read.
const WINDOW_REQUESTS: usize = 16_384;
const WINDOW_BYTES: usize = 16 << 20;
/// While the shard's connections hold much memory together.
const CROWDED_WINDOW_BYTES: usize = 64 << 10;
/// What a read counts for in the window while another shard answers it. Its reply can be far larger than it is.
const FORWARDED_READ_BYTES: usize = 256 << 10;
/// Replies to requests that were under way when their client stopped reading. With more, it is cut off.
const BACKLOG_BYTES_MAX: usize = 64 << 20;

/// A run ends with the proposal that takes it past this, so that it stays in the processor's cache.
const RUN_BYTES: usize = 128 << 10;
/// What a call takes beyond its message while it waits in a domain.
const WAITING_CALL_BYTES: usize = 512;

/// Who is at the other end.
pub struct Caller {
    pub connection: ConnectionId,
    pub uid: u32,
    pub socket: Arc<UnixStream>,
    pub peer: Peer,
    /// Its places among the connections that the daemon allows, and among its user's.
    pub _seats: [Share; 2],
}

/// A commit across domains starts at the end of the turn or later, and nothing may overtake it.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    Free,
    /// More of them may follow.
    Gathering,
    Waiting,
}

pub struct Connection {
    pub caller: Arc<Caller>,
    /// The shards that have had a request of this connection for a domain.
    pub shards_visited: Vec<usize>,
    pub has_used_control: bool,
    /// Its next request must wait for the control thread's answer: it may be for the domain that is being made.
    pub awaits_control: bool,
    pub is_crowded: bool,
    order: Order,
    pub users: Users,
    is_looking_up: bool,
    /// Read, and found to be behind a commit across domains, to name users who must be looked up, or to be for a
    /// domain that has had its share of the turn.
    deferred: Option<(Call, Result<Request, Error>)>,
    input: Input,
    output: Output,
    unanswered: usize,
    unanswered_bytes: usize,
    /// If its process is under a supervisor.
    membership: Option<Membership>,
    /// Its deferred request waits for its instance to be promoted.
    is_standing_by: bool,
}

impl Connection {
    pub fn new(caller: Caller) -> Self {
        Self {
            caller: Arc::new(caller),
            shards_visited: Vec::new(),
            has_used_control: false,
            awaits_control: false,
            is_crowded: false,
            order: Order::Free,
            users: Users::default(),
            is_looking_up: false,
            deferred: None,
            input: Input::default(),
            output: Output::default(),
            unanswered: 0,
            unanswered_bytes: 0,
            membership: None,
            is_standing_by: false,
        }
    }

    pub fn within(self, instance: Option<Arc<Instance>>) -> Self {
        Self { membership: instance.map(Membership::new), ..self }
    }

    /// Takes up a change to its instance, and says whether that gives it something to do.
    pub fn follow_instance(&mut self) -> bool {
        let is_still_held = || match (&self.membership, &self.deferred) {
            (Some(membership), Some((_, Ok(request)))) => membership.holds_back(request),
            _ => false,
        };
        let goes_on = self.is_standing_by && !is_still_held();
        if goes_on {
            self.is_standing_by = false;
            self.membership.iter().for_each(Membership::resumed);
        }
        goes_on || self.is_fenced()
    }

    fn is_fenced(&self) -> bool {
        self.membership.as_ref().is_some_and(|it| it.instance.is_fenced())
    }

    /// Every call that this returns must be answered with `respond`. After `look_up`, none comes until `learn`.
    pub fn next_request(
        &mut self,
        decoded_bytes: &mut usize,
        look_up: impl FnOnce(Vec<Text>),
    ) -> Option<(Call, Result<Request, Error>)> {
        if !self.may_have_request() {
            return None;
        }
        let (call, mut request) = self.deferred.take().or_else(|| self.read_request(decoded_bytes))?;
        let unknown = request.as_mut().map(|request| self.users.unknown_in(request)).unwrap_or_default();
        if !unknown.is_empty() {
            (self.is_looking_up, self.deferred) = (true, Some((call, request)));
            look_up(unknown);
            return None;
        }
        if self
            .membership
            .as_ref()
            .zip(request.as_ref().ok())
            .is_some_and(|(it, request)| it.holds_back(request))
        {
            (self.is_standing_by, self.deferred) = (true, Some((call, request)));
            return None;
        }
        if matches!(request, Ok(Request::Across(_))) {
            self.order = Order::Gathering;
        } else if self.order == Order::Gathering {
            (self.order, self.deferred) = (Order::Waiting, Some((call, request)));
            return None;
        }
        Some((call, request))
    }

    /// The proposals for one domain that come next, borrowed from its input. They stay unread until `take_run`.
    pub fn peek_run<'a>(&'a self, count_max: usize, arena: &'a Arena) -> ProposalRun<'a> {
        let (mut calls, mut proposals) =
            (ArenaVec::new_in(arena), ArenaVec::<CommitProposeView>::new_in(arena));
        let Caller { connection, uid, peer, .. } = *self.caller;
        let is_free = self.order == Order::Free
            && self.deferred.is_none()
            && self.may_have_request()
            && !self.membership.as_ref().is_some_and(Membership::is_standby);
        let count_max = if is_free { count_max.min(WINDOW_REQUESTS - self.unanswered) } else { 0 };
        let mut bytes_left = RUN_BYTES.min(self.window_bytes().saturating_sub(self.unanswered_bytes));
        for frame in self.input.peek().take(count_max) {
            let Some((id, proposal)) = read_proposal(self.input.encoding(), frame.message, arena) else {
                break;
            };
            match proposals.first() {
                None => _ = (calls.reserve(count_max), proposals.reserve(count_max)),
                Some(first) if first.domain != proposal.domain => break,
                Some(_) => {}
            }
            calls.push(Call { connection, uid, peer, id, request_bytes: frame.length });
            proposals.push(proposal);
            let Some(left) = bytes_left.checked_sub(frame.length) else { break };
            bytes_left = left;
        }
        // Their ids are numbers, so they need no dropping.
        ProposalRun { calls: calls.into_bump_slice(), proposals: proposals.into_bump_slice(), arena }
    }

    /// The first `count` requests of its run, of so many `bytes`, are started. Each must be answered with `respond`.
    pub fn take_run(&mut self, count: usize, bytes: usize) {
        self.input.consume(bytes);
        self.membership.iter_mut().for_each(|it| it.asked_promptly(count as u64));
        self.unanswered += count;
        self.unanswered_bytes += bytes;
    }

    /// Takes back the latest request, to give it again.
    pub fn defer(&mut self, call: Call, request: DomainRequest) {
        self.deferred = Some((call, Ok(Request::Domain(request))));
    }

    /// Whether its next request may take long to decode.
    pub fn has_long_input(&self) -> bool {
        self.deferred.is_none() && self.input.is_long()
    }

    fn read_request(&mut self, decoded_bytes: &mut usize) -> Option<(Call, Result<Request, Error>)> {
        let Incoming { id, request, mut bytes } = self.input.next()?;
        *decoded_bytes += bytes;
        if request.as_ref().is_ok_and(brings_descriptor) {
            bytes += DESCRIPTOR_BYTES;
        }
        self.membership.iter_mut().for_each(|it| it.asked(&id, request.as_ref().ok()));
        self.unanswered += 1;
        self.unanswered_bytes += bytes;
        let Caller { connection, uid, peer, .. } = *self.caller;
        Some((Call { connection, uid, peer, id, request_bytes: bytes }, request))
    }

    pub fn learn(&mut self, found: users::Found) {
        self.users.learn(found);
        self.is_looking_up = false;
    }

    /// Says whether its latest commit across domains has started.
    pub fn note_start(&mut self, has_started: bool) {
        self.order = if has_started { Order::Free } else { Order::Waiting };
    }

    /// Notes that a domain of this shard has had a request.
    pub fn visit(&mut self, shard: usize) {
        if !self.shards_visited.contains(&shard) {
            self.shards_visited.push(shard);
        }
    }

    pub fn may_have_request(&self) -> bool {
        let is_window_open = self.unanswered < WINDOW_REQUESTS && self.unanswered_bytes < self.window_bytes();
        let has_more = self.deferred.is_some() || (self.input.has_more() && is_window_open);
        has_more
            && !self.is_held_back()
            && !self.output.is_full()
            && !self.is_standing_by
            && !self.is_fenced()
    }

    fn window_bytes(&self) -> usize {
        if self.is_crowded { CROWDED_WINDOW_BYTES } else { WINDOW_BYTES }
    }

    fn is_held_back(&self) -> bool {
        self.awaits_control || self.is_looking_up || self.order == Order::Waiting
    }

    /// Notes that another shard will answer `call`, and that unread replies cannot hold that shard back.
    pub fn forward(&mut self, call: &mut Call, request: &DomainRequest) {
        use DomainRequest as R;
        let is_read = match request {
            R::StateGet(_) | R::StateScan(_) | R::BranchBegin(_) | R::BranchGet(_) | R::BranchScan(_) => true,
            // One that waits must not close the window on the request that it waits for.
            R::MessageReceive(params) => params.wait_ms == 0,
            R::RoundStatus(params) => params.wait_ms == 0,
            _ => false,
        };
        if is_read {
            call.request_bytes += FORWARDED_READ_BYTES;
            self.unanswered_bytes += FORWARDED_READ_BYTES;
        }
    }

    pub fn respond(&mut self, call: Call, response: Response) {
        self.membership.iter_mut().for_each(|it| it.answered(&call.id, &response.answer));
        self.unanswered -= 1;
        self.unanswered_bytes -= call.request_bytes;
        self.output.push(self.input.encoding(), call.id, response, self.is_crowded);
    }

    /// Whether it can move to another shard with the request that it has just given: nothing else refers to it.
    /// A send or a receive under way would complete on the shard that it has left.
    pub fn can_migrate(&self) -> bool {
        let is_quiet = self.output.is_empty() && !self.input.is_receiving();
        self.shards_visited.is_empty() && self.unanswered == 1 && is_quiet
    }

    /// The socket operations that are due.
    pub fn operations(&mut self) -> impl Iterator<Item = Operation> + use<> {
        let socket = &self.caller.socket;
        if self.input.is_lost() && self.is_answered() {
            // It fails only if the client has gone, which the next receive shows.
            _ = socket.shutdown(Shutdown::Write);
        }
        let send = self.output.lend().map(|(buffer, descriptor)| Send {
            socket: socket.clone(),
            buffer,
            descriptor,
        });
        // A receive would keep it from migrating with the request that waits for the look-up.
        let buffer = if self.is_looking_up { None } else { self.input.lend() };
        let receive = buffer.map(|buffer| Receive { socket: socket.clone(), buffer });
        send.map(Operation::Send).into_iter().chain(receive.map(Operation::Receive))
    }

    pub fn received(&mut self, receive: Receive) {
        self.input.received(receive.buffer);
    }

    pub fn sent(&mut self, send: Send) {
        self.output.sent(send.buffer);
    }

    pub fn can_encode_backlog(&self) -> bool {
        self.output.can_encode_backlog()
    }

    /// Returns how many bytes it has encoded.
    pub fn encode_backlog(&mut self) -> usize {
        self.output.encode_backlog(self.input.encoding(), self.is_crowded)
    }

    /// Whether only a look would show that the client has gone, or that a standby may go further.
    pub fn is_unwatched(&self) -> bool {
        !self.input.is_receiving() || self.is_standing_by
    }

    /// Whether the client has gone, and no request that it left is about to start.
    pub fn is_abandoned(&self) -> bool {
        !self.is_held_back() && !self.may_have_request() && has_hung_up(self.caller.socket.as_fd())
    }

    pub fn is_answered(&self) -> bool {
        self.unanswered == 0 && self.output.is_empty()
    }

    /// Whether there is nothing more to do for it, or nobody to do it for.
    pub fn is_finished(&self) -> bool {
        self.is_fenced() || (self.input.is_exhausted() && (self.is_answered() || self.is_abandoned()))
    }

    pub fn is_overflowing(&self) -> bool {
        self.output.backlog_bytes() > BACKLOG_BYTES_MAX
    }

    pub fn held_bytes(&self) -> usize {
        self.input.held_bytes()
            + self.output.held_bytes()
            + self.unanswered_bytes
            + WAITING_CALL_BYTES * self.unanswered
    }

    /// Ends the operations that are under way, and with them the socket.
    pub fn shut_down(&self) {
        _ = self.caller.socket.shutdown(Shutdown::Both);
    }
}

/// These are answered by other threads, so only the window bounds the descriptors that wait to be sent.
fn brings_descriptor(request: &Request) -> bool {
    use DaemonRequest::{BufferLaunch, BufferLease, DaemonBackup, DomainBackup, DomainRestore};
    matches!(
        request,
        Request::Daemon(
            BufferLease(_) | BufferLaunch(_) | DaemonBackup(_) | DomainBackup(_) | DomainRestore(_)
        ) | Request::Domain(DomainRequest::BlobOpen(_))
    )
}
