//! A shard's turn.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use kernel_iface::engine::{Completion, Engine, Operation};
use protocol::Answer;
use protocol::ErrorKind::Unavailable;
use smpdc_core::{BlobFile, ConnectionId, Now};

use crate::across::AcrossQueue;
use crate::blob_files::BlobOrder;
use crate::connections::Connections;
use crate::env::Env;
use crate::events::{Action, Borrower, Event};
use crate::hosted::HostedDomain;
use crate::hosted_domains::HostedDomains;
use crate::jobs::JobResult;
use crate::reply_to::ReplyTo;
use crate::routing::read_requests;
use crate::shared::{ShardSettings, Shared};
use crate::state::State;

/// How far a turn has got. It stands still while domains are on loan, and the next call of `turn` goes on with it.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Start,
    /// Only the events that were there at the start, so that a flood cannot keep the turn from ending.
    Receiving {
        left: usize,
    },
    Borrowing,
}

pub struct Shard {
    state: State,
    across: AcrossQueue,
    stage: Stage,
    completions: Vec<Completion>,
    events: VecDeque<Event>,
    is_lent: bool,
    is_stopping: bool,
}

impl Shard {
    pub fn new(
        shard: usize,
        cpu: usize,
        engine: Box<dyn Engine>,
        shared: Arc<Shared>,
        settings: Arc<ShardSettings>,
    ) -> Self {
        let (roster, now, turn_started, jobs, woken, shortages) = Default::default();
        let env =
            Env { engine, shared, settings, roster, shard, cpu, now, turn_started, jobs, woken, shortages };
        let connections = Connections::of_shard(shard);
        Self {
            state: State {
                env,
                connections,
                domains: HostedDomains::default(),
                actions: Vec::new(),
                arena: Default::default(),
            },
            across: AcrossQueue::default(),
            stage: Stage::Start,
            completions: Vec::new(),
            events: VecDeque::new(),
            is_lent: false,
            is_stopping: false,
        }
    }

    pub fn engine(&mut self) -> &mut dyn Engine {
        &mut *self.state.env.engine
    }

    /// Empty while they are on loan.
    pub fn domains(&self) -> &HostedDomains {
        &self.state.domains
    }

    /// The next turn acts on it.
    pub fn tell(&mut self, event: Event) {
        match event {
            Event::Lent(loan) => self.across.lent(*loan),
            Event::Returned(domains) => (self.state.domains, self.is_lent) = (*domains, false),
            event => self.events.push_back(event),
        }
    }

    /// Whether a turn is under way, and waits for a loan to come or to come back.
    pub fn is_standing_still(&self) -> bool {
        self.stage != Stage::Start
    }

    /// Whether a turn would do something, with no further completion or event.
    pub fn has_work(&self) -> bool {
        let State { connections, domains, .. } = &self.state;
        let has_input = !self.events.is_empty() || !self.completions.is_empty();
        !self.is_standing_still() && (has_input || domains.has_active() || !connections.active().is_empty())
    }

    /// When it must have a turn at the latest, on the monotonic clock.
    pub fn next_deadline_ms(&self) -> Option<u64> {
        let State { connections, domains, .. } = &self.state;
        let deadlines =
            [domains.next_deadline_ms(), connections.next_deadline_ms(), self.across.next_deadline_ms()];
        deadlines.into_iter().flatten().min().filter(|_| !self.is_standing_still())
    }

    /// Takes in completions and events, starts the requests that have arrived, lets each domain hand over a batch, and
    /// sends replies. `uptime` is `now` on a finer clock, which only measures. It returns what others must do.
    pub fn turn(
        &mut self,
        completions: &mut Vec<Completion>,
        now: Now,
        uptime: Duration,
    ) -> impl Iterator<Item = Action> {
        self.completions.append(completions);
        (self.state.env.now, self.state.env.turn_started) = (now, uptime);
        self.go_on();
        let State { env, connections, actions, .. } = &mut self.state;
        let respond =
            |(to, answer): (ReplyTo, Answer)| Action::Tell(to.home, Event::Response(to, answer.into()));
        actions.extend(connections.foreign_answers.drain(..).map(respond));
        let wake = |name| Some(Action::Tell(env.shared.routes.shard_of(&name)?, Event::Wake(name)));
        actions.extend(env.woken.drain(..).filter_map(wake));
        while let Some(shortage) = env.shortages.pop_first() {
            let reclaim = |shard| Action::Tell(shard, Event::Reclaim(shortage));
            actions.extend(env.shared.routes.shards().into_iter().map(reclaim));
        }
        actions.drain(..).chain(env.jobs.drain(..).map(Action::Run))
    }

    fn go_on(&mut self) {
        while !self.is_lent {
            match self.stage {
                Stage::Start => {
                    self.completions.drain(..).for_each(|completion| complete(&mut self.state, completion));
                    self.stage = Stage::Receiving { left: self.events.len() };
                }
                Stage::Receiving { left: 0 } => {
                    if !self.is_stopping {
                        read_requests(&mut self.state, &mut self.across);
                    }
                    self.across.begin(&mut self.state);
                    self.stage = Stage::Borrowing;
                }
                Stage::Receiving { left } => {
                    self.stage = Stage::Receiving { left: left - 1 };
                    let event = self.events.pop_front().expect("it was counted");
                    self.receive(event);
                }
                Stage::Borrowing => match self.across.await_loan(&mut self.state) {
                    None => return self.end_turn(),
                    Some(lender) if lender > self.state.env.shard => return,
                    // That shard may be waiting for this one's domains.
                    Some(_) => {
                        let Some(event) = self.events.pop_front() else { return };
                        self.receive(event);
                    }
                },
            }
        }
    }

    fn end_turn(&mut self) {
        let state = &mut self.state;
        self.across.decide(state);
        // After the input, so that it joins the batch and renewals come before expiry.
        state.domains.advance(&mut state.connections, &mut state.env);
        for id in state.connections.flush(!self.is_stopping, &mut state.env) {
            state.close(id);
        }
        self.stage = Stage::Start;
    }

    /// Whoever asks a question waits for its answer, so sending that cannot fail.
    fn receive(&mut self, event: Event) {
        let State { env, domains, connections, .. } = &mut self.state;
        match event {
            Event::Adopt(connection, first) => {
                connections.insert(connection);
                if let Some((call, domain, request)) = first {
                    let home = env.shard;
                    self.receive(Event::Request { call, domain, request, home });
                }
            }
            Event::Request { call, domain, request, home } => {
                let number = domains.number_of(&domain);
                self.state.handle(number, call, request, home);
            }
            Event::Response(to, response) => {
                if let Some(connection) = connections.touch(to.call.connection) {
                    connection.awaits_control &= !to.is_awaited;
                    connection.respond(to.call, response);
                }
            }
            Event::Disconnected(id) => domains.disconnect(id, env),
            Event::Finished(JobResult::Storage(number, result)) => {
                domains.touch(number).finished(number, result, env)
            }
            Event::Finished(JobResult::Answer(to, answer)) => connections.deliver(to.home, to.call, answer),
            Event::Finished(JobResult::Users(id, found)) => {
                _ = connections.touch(id).map(|it| it.learn(found))
            }
            Event::BlobStored(order, stored) => {
                let answer = stored.and_then(|file| add_blob(domains, &order, file, env));
                connections.deliver(order.reply_to.home, order.reply_to.call, answer);
            }
            Event::Replica(number, event) if domains.has(number) => domains.touch(number).observe(event, env),
            Event::Replica(..) => {}
            Event::Wake(name) => _ = domains.number_of(&name).map(|number| domains.touch(number)),
            Event::Reclaim(shortage) => domains.change_each(|hosted| hosted.reclaim(shortage, env)),
            Event::Lend(borrower) => {
                let loan = Box::new(self.state.take_loan());
                self.is_lent = true;
                match borrower {
                    Borrower::Shard(shard) => self.state.tell(shard, Event::Lent(loan)),
                    Borrower::Thread(done) => _ = done.send(loan),
                }
            }
            Event::Lent(_) | Event::Returned(_) => unreachable!("`tell` acts on these"),
            Event::Open { location, settings, loaded, done } => {
                domains.insert(location.number, HostedDomain::on_disk(location, *settings, loaded, env));
                _ = done.send(());
            }
            Event::OpenReplicated { number, settings, refusal, done } => {
                domains.insert(number, HostedDomain::replicated(*settings, refusal));
                _ = done.send(());
            }
            Event::Close { number, done } => {
                domains.touch(number).close("it is being deleted", Some(done), env)
            }
            Event::Forget { number, done } => {
                domains
                    .remove(number)
                    .take_answers(env, |home, call, answer| connections.deliver(home, call, answer));
                _ = done.send(());
            }
            Event::Describe { uid, done } => {
                _ = done.send(domains.iter().filter_map(|hosted| hosted.describe(uid, env.shard)).collect());
            }
            Event::JudgeLaunch { attachment, buffer, sequence, done } => {
                let hosted = domains.number_of(&attachment.domain).map(|number| domains.touch(number));
                _ = done.send(hosted.is_some_and(|it| it.judge_launch(&attachment, buffer, sequence, env)));
            }
            Event::Roster(roster) => {
                env.roster = roster;
                connections.follow_instances();
                domains.change_each(|hosted| hosted.follow_roster(env));
            }
            Event::Ping(done) => _ = done.send(()),
            Event::Reconfigure(settings, done) => {
                env.settings = settings;
                domains.change_each(|hosted| hosted.reconfigure(env));
                _ = done.send(());
            }
            Event::Drain(done) => {
                let is_idle = !domains.has_active() && self.across.next_deadline_ms().is_none();
                _ = done.send(self.is_stopping && is_idle && domains.iter().all(HostedDomain::is_all_stored));
                self.is_stopping = true;
            }
            Event::Stop(done) => {
                let log_ends: Vec<_> = domains.iter().filter_map(HostedDomain::log_end).collect();
                domains.change_each(|hosted| {
                    let is_open = hosted.domain().is_ok() || hosted.is_replicated();
                    if is_open {
                        hosted.close("the daemon is stopping", None, env);
                    }
                    is_open
                });
                _ = done.send(log_ends);
            }
            Event::Flush(done) => _ = done.send(connections.are_answered()),
        }
    }
}

fn complete(state: &mut State, Completion { token, operation, result }: Completion) {
    let id = ConnectionId(token);
    match operation {
        Operation::Write(write) => state.domains.touch(token).written(write, result, &mut state.env),
        Operation::Receive(_) | Operation::Send(_) if result.is_err() => state.close(id),
        Operation::Receive(receive) => _ = state.connections.touch(id).map(|it| it.received(receive)),
        Operation::Send(send) => _ = state.connections.touch(id).map(|it| it.sent(send)),
    }
}

fn add_blob(domains: &mut HostedDomains, order: &BlobOrder, file: BlobFile, env: &Env) -> Answer {
    if domains.number_of(&order.domain).is_some_and(|number| domains.touch(number).add_blob(order, file, env))
    {
        return Ok(file.blob().into());
    }
    Err(Unavailable
        .because(format_args!("domain {} went down while the blob was stored; store it again", order.domain)))
}
