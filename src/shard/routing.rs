//! Takes each request to where it is answered.

use protocol::view::Arena;
use protocol::{AcrossRequest, DaemonRequest, DomainRequest, Empty, FullName, Request};
use smpdc_core::{Call, ConnectionId};

use crate::across::AcrossQueue;
use crate::events::{Action, ControlRequest, Event};
use crate::jobs::Job;
use crate::reply_to::ReplyTo;
use crate::state::State;

/// A turn ends after about this many, so that the disk and the clients work while the shard does, and not in turns.
const TURN_REQUESTS: usize = 96;
/// Once a turn has decoded this much, long messages wait for the next.
const TURN_BYTES: usize = 1 << 20;
const ARENA_BYTES_KEPT: usize = 1 << 20;

/// Starts the requests that have arrived. Connections that get nothing started stay active, and go first.
pub fn read_requests(state: &mut State, across: &mut AcrossQueue) {
    let (mut next, mut served, mut started, mut bytes) = (0, 0, 0, 0);
    while let Some(&id) = state.connections.active().get(next).filter(|_| started < TURN_REQUESTS) {
        let count = read_requests_of(id, &mut bytes, state, across);
        if count > 0 {
            state.connections.move_up(next, served);
            served += 1;
        }
        (started, next) = (started + count, next + 1);
    }
    state.connections.send_to_back(served);
}

/// As far as its window allows. Returns their number.
fn read_requests_of(
    id: ConnectionId,
    bytes: &mut usize,
    state: &mut State,
    across: &mut AcrossQueue,
) -> usize {
    let (mut started, mut tries_runs) = (0, true);
    while started < TURN_REQUESTS
        && let Some(connection) = state.connections.touch(id)
        && (*bytes < TURN_BYTES || !connection.has_long_input())
    {
        if tries_runs {
            let (found, taken) = propose_run(id, TURN_REQUESTS - started, bytes, state);
            // What a run leaves is decoded again, so that may happen only once in a turn.
            tries_runs = taken == found;
            started += taken;
            if taken > 0 {
                continue;
            }
        }
        let connection = state.connections.touch(id).expect("nothing has closed it");
        let look_up = |names| state.env.jobs.push(Job::LookUpUsers(id, names));
        let Some((call, request)) = connection.next_request(bytes, look_up) else { break };
        started += 1;
        let request = request.and_then(|mut request| match request {
            // Its answer spells the domains as it did.
            Request::Across(_) => Ok(request),
            _ => connection.users.number_all(&mut request).map(|()| request),
        });
        match request {
            Ok(Request::Domain(request)) => {
                if !route(call, request, state) {
                    return started - 1;
                }
            }
            Ok(Request::Across(AcrossRequest::CommitAcross(request))) => {
                let spellings =
                    request.parts.iter().map(|part| connection.users.numbered(&part.domain)).collect();
                across.push(call, *request, spellings);
            }
            // Answered here, so that it shows a live daemon even while the control thread waits for a disk.
            Ok(Request::Daemon(DaemonRequest::DaemonStatus(_))) => {
                connection.respond(call, Ok((state.env.shared.status)().into()).into());
            }
            // The connection has counted it.
            Ok(Request::Daemon(DaemonRequest::FlowProgress(_))) => {
                connection.respond(call, Ok(Empty {}.into()).into())
            }
            Ok(Request::Daemon(request)) => {
                let is_awaited = !steps_aside(&request);
                (connection.has_used_control, connection.awaits_control) = (true, is_awaited);
                let (caller, reply_to) =
                    (connection.caller.clone(), ReplyTo { home: state.env.shard, call, is_awaited });
                state.actions.push(Action::Control(ControlRequest::Answer { caller, request, reply_to }));
            }
            Err(error) => connection.respond(call, Err(error).into()),
        }
    }
    started
}

/// Decides the proposals that come next where they lie in the connection's input, if their domain is on this shard.
/// Returns how many there are, and how many of them it has taken.
fn propose_run(id: ConnectionId, count_max: usize, bytes: &mut usize, state: &mut State) -> (usize, usize) {
    let State { env, connections, domains, arena, .. } = state;
    if arena.allocated_bytes() > ARENA_BYTES_KEPT {
        *arena = Arena::new();
    }
    arena.reset();
    let connection = connections.get(id).expect("it is being read");
    let run = connection.peek_run(count_max, arena);
    let Some(first) = run.proposals.first() else { return (0, 0) };
    let (found, uid) = (run.calls.len(), connection.caller.uid);
    let number = connection.users.known(first.domain).and_then(|spelling| {
        let own = domains.number_of(&FullName::parse(&spelling, uid));
        own.or_else(|| match env.shared.routes.resolve(uid, &spelling) {
            (domain, Some(shard)) if shard == env.shard => domains.number_of(&domain),
            _ => None,
        })
    });
    let Some(hosted) = number.map(|number| domains.touch(number)) else { return (found, 0) };
    let taken = hosted.propose_all(run, env);
    let taken_bytes = run.calls[..taken].iter().map(|call| call.request_bytes).sum();
    *bytes += taken_bytes;
    let connection = connections.touch(id).expect("it is being read");
    connection.visit(env.shard);
    connection.take_run(taken, taken_bytes);
    hosted.take_answers(env, |home, call, answer| connections.deliver(home, call, answer));
    (found, taken)
}

/// False if the request must wait for the next turn.
fn route(mut call: Call, request: DomainRequest, state: &mut State) -> bool {
    let (id, home) = (call.connection, state.env.shard);
    let connection = state.connections.touch(id).expect("it has just sent the request");
    // A full name, and the caller's own, mean the same whatever else exists. Finding them takes no lock.
    if let Some(number) = state.domains.number_of(&FullName::parse(request.domain(), call.uid)) {
        return handle_here(number, call, request, state);
    }
    let (domain, Some(shard)) = state.env.shared.routes.resolve(call.uid, request.domain()) else {
        state.refuse_absent(call, request.domain().clone());
        return true;
    };
    if let Some(number) = state.domains.number_of(&domain).filter(|_| shard == home) {
        return handle_here(number, call, request, state);
    }
    // A connection lives on the shard of its first domain, and so most cross no thread.
    let migrates = shard != home && connection.can_migrate();
    connection.visit(shard);
    if migrates {
        let connection = state.connections.remove(id).expect("it has just been touched");
        state.tell(shard, Event::Adopt(connection, Some((call, domain, request))));
    } else if shard == home {
        state.handle(None, call, request, home);
    } else {
        connection.forward(&mut call, &request);
        state.tell(shard, Event::Request { call, domain, request, home });
    }
    true
}

/// A request for a busy domain stays with its connection, which holds back those behind it.
fn handle_here(number: u64, call: Call, request: DomainRequest, state: &mut State) -> bool {
    let connection = state.connections.touch(call.connection).expect("it has just sent the request");
    if state.domains.touch(number).is_slice_spent() {
        connection.defer(call, request);
        return false;
    }
    connection.visit(state.env.shard);
    state.handle(Some(number), call, request, state.env.shard);
    true
}

/// Whether it can take long, and changes nothing that a later request could depend on without its answer.
fn steps_aside(request: &DaemonRequest) -> bool {
    use DaemonRequest as R;
    matches!(request, R::BufferLease(_) | R::BufferLaunch(_) | R::BufferStatus(_))
}
