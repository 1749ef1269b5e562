//! Takes each request to where it is answered.

use super::Shard;
use crate::daemon::mailbox::{ControlMessage, Message, Responder};
use crate::daemon::shared::no_such_domain;
use crate::domain::{Call, ConnectionId};
use crate::protocol::{AcrossRequest, DaemonRequest, DomainRequest, Request};

/// A turn ends after about this many, so that the disk and the clients work while the shard does, and not in turns.
const TURN_REQUESTS: usize = 96;
const CONTROL_LIVES: &str = "the control thread lasts as long as the process";

impl Shard {
    /// Starts the requests that have arrived. Connections that it does not reach stay active, and go first.
    pub(super) fn read_requests(&mut self) {
        let (mut next, mut started) = (0, 0);
        while let Some(&id) = self.connections.active().get(next).filter(|_| started < TURN_REQUESTS) {
            started += self.read_requests_of(id);
            next += 1;
        }
        self.connections.send_to_back(next);
    }

    /// As far as its window allows. Returns their number.
    fn read_requests_of(&mut self, id: ConnectionId) -> usize {
        let mut started = 0;
        while started < TURN_REQUESTS
            && let Some(connection) = self.connections.touch(id)
            && let Some((mut call, request)) = connection.next_request()
        {
            started += 1;
            let Self { env, tenants, .. } = self;
            match request {
                Ok(Request::Domain(request)) => {
                    let local = tenants.number_of(request.domain());
                    let shard =
                        local.map(|_| env.shard).or_else(|| env.shared.routes.shard_of(request.domain()));
                    let Some(shard) = shard else {
                        connection.respond(call, Err(no_such_domain(request.domain())).into());
                        continue;
                    };
                    // A connection lives on the shard of its first domain, and so most cross no thread.
                    let migrates = shard != env.shard && connection.can_migrate();
                    connection.visit(shard);
                    if migrates {
                        let connection = self.connections.remove(id).expect("it has just been touched");
                        env.shared.shards[shard].send(Message::Adopt(connection, Some((call, request))));
                    } else if shard == env.shard {
                        self.handle(local, call, request, shard);
                    } else {
                        connection.forward(&mut call, &request);
                        env.shared.shards[shard].send(Message::Request { call, request, home: env.shard });
                    }
                }
                Ok(Request::Across(AcrossRequest::CommitAcross(request))) => self.convoy.push(call, *request),
                // Answered here, so that it shows a live daemon even while the control thread waits for a disk.
                Ok(Request::Daemon(DaemonRequest::DaemonStatus(_))) => {
                    connection.respond(call, Ok(env.shared.status.clone().into()).into());
                }
                Ok(Request::Daemon(request)) => {
                    let is_from_control = !steps_aside(&request);
                    (connection.has_used_control, connection.awaits_control) = (true, is_from_control);
                    let home = env.shared.shards[env.shard].clone();
                    let (caller, responder) =
                        (connection.caller.clone(), Responder { home, call, is_from_control });
                    env.shared
                        .control
                        .send(ControlMessage::Request { caller, request, responder })
                        .expect(CONTROL_LIVES);
                }
                Err(error) => connection.respond(call, Err(error).into()),
            }
        }
        started
    }

    /// Gives a request to this shard's domain of that `number`, for a connection that lives on shard `home`.
    pub(super) fn handle(&mut self, number: Option<u64>, call: Call, request: DomainRequest, home: usize) {
        let Self { env, tenants, connections, .. } = self;
        let Some(number) = number else {
            return connections.deliver(home, call, Err(no_such_domain(request.domain())), env);
        };
        let tenant = tenants.touch(number);
        tenant.handle(call, request, home, env);
        // At once, so that a connection's unread replies hold back its next request.
        tenant.take_answers(env, |home, call, answer| connections.deliver(home, call, answer, env));
    }

    pub(super) fn close(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.remove(id) else { return };
        connection.shut_down();
        for &shard in &connection.shards_visited {
            if shard == self.env.shard {
                self.tenants.disconnect(id, &self.env);
            } else {
                self.env.shared.shards[shard].send(Message::Disconnected(id));
            }
        }
        if connection.has_used_control {
            self.env.shared.control.send(ControlMessage::Disconnected(id)).expect(CONTROL_LIVES);
        }
    }
}

/// Whether it can take long, and changes nothing that a later request could depend on without its answer.
fn steps_aside(request: &DaemonRequest) -> bool {
    use DaemonRequest as R;
    matches!(request, R::BufferLease(_) | R::BufferLaunch(_) | R::BufferStatus(_))
}
