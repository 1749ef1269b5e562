//! One run: the daemon between its clients and its disk, and a reader that shows the judges every change.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use itertools::Itertools;
use kernel_iface::engine::{Completion, Engine, Operation, Write};
use xxhash_rust::xxh3::Xxh3Default;

use super::clients::Clients;
use super::judge::{Attempt, Judge, MARKERS, Verdict};
use super::network::{Asked, Connection, Network};
use super::plan::{Event, Plan, Step};
use super::{Run, Violation};
use crate::check::disk::SimulatedDisk;
use crate::check::{brief, call, decision_for};
use crate::daemon::Standalone;
use crate::domain::{Call, ConnectionId, Doomed, Now};
use crate::pool::Job;
use crate::protocol::limits::LIST_ITEMS_MAX;
use crate::protocol::wire::Id;
use crate::protocol::{Answer, DecisionAcross, DomainRequest, ErrorKind, Reply, StateScan, StateWatch};

/// The reader's connection. Clients' start at 1.
const READER: u64 = 0;

/// The writes in flight, each with its token. They complete when a step says so.
#[derive(Clone, Default)]
pub struct Writes(pub Rc<RefCell<Vec<(u64, Write)>>>);

impl Engine for Writes {
    fn start(&mut self, token: u64, operation: Operation) -> io::Result<()> {
        let Operation::Write(write) = operation else { unreachable!("a domain has no socket") };
        self.0.borrow_mut().push((token, write));
        Ok(())
    }

    fn submit(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn reap(&mut self, _: Duration, _: &mut Vec<Completion>) -> io::Result<()> {
        Ok(())
    }
}

/// A domain as the reader follows it.
pub struct Watched {
    pub judge: Judge,
    pub is_down: bool,
    /// The power cuts and disk errors up to its last recovery.
    upsets: u64,
}

pub struct World<'a> {
    pub plan: &'a Plan,
    pub disk: SimulatedDisk,
    /// `None` only while it starts.
    pub daemon: Option<Standalone>,
    pub writes: Writes,
    pub jobs: Vec<Job>,
    pub now: Now,
    pub network: Network,
    pub clients: Clients<'a>,
    pub domains: Vec<Watched>,
    /// Requests that the daemon has not answered, each with its connection and what readers had seen by then.
    pub unanswered: BTreeMap<u64, (u64, Asked, u64)>,
    /// Whether a domain's readers waited for its partners at the last look.
    is_in_doubt: bool,
    requests: u64,
    pub power_cuts: u64,
    pub counts: BTreeMap<&'static str, u64>,
    fingerprint: Xxh3Default,
    trace: Option<Vec<String>>,
}

impl<'a> World<'a> {
    pub fn run(plan: &'a Plan, steps: &[Step], is_traced: bool) -> Run {
        let watched = |durability| Watched { judge: Judge::new(durability), is_down: true, upsets: 0 };
        let mut world = Self {
            plan,
            disk: SimulatedDisk::new(plan.seed),
            daemon: None,
            writes: Writes::default(),
            jobs: Vec::new(),
            now: Now::default(),
            network: Network::default(),
            clients: Clients::new(plan),
            domains: plan.charters.iter().map(|charter| watched(charter.durability)).collect(),
            unanswered: BTreeMap::new(),
            is_in_doubt: false,
            requests: 0,
            power_cuts: 0,
            counts: BTreeMap::new(),
            fingerprint: Xxh3Default::new(),
            trace: is_traced.then(Vec::new),
        };
        world.disk.set_lying(plan.is_disk_lying);
        for charter in &plan.charters {
            world.say(|| format!("domain {} is {}", charter.name, charter.durability));
        }
        let mut play = || {
            world.start(&mut Rng::with_seed(plan.seed))?;
            steps.iter().try_for_each(|&step| world.take(step))?;
            world.finish()
        };
        let violation = play().err();
        world.count("commits", world.domains.iter().map(|domain| domain.judge.commit_count()).sum());
        world.count("disk_errors", world.disk.errors());
        let (fingerprint, trace) = (world.fingerprint.finish(), world.trace.unwrap_or_default());
        Run { fingerprint, counts: world.counts, violation, trace }
    }

    pub fn take(&mut self, Step { event, seed }: Step) -> Verdict {
        let random = &mut Rng::with_seed(seed);
        self.disk.reseed(seed);
        let is_turn = match event {
            Event::Client(what) => {
                self.clients.make(what, random).into_iter().for_each(|asked| self.network.send(asked));
                false
            }
            Event::Hear => {
                self.hear(random);
                false
            }
            Event::Receive => self.receive(random),
            Event::Write => self.complete_write(random),
            Event::Work => self.work(random),
            Event::Report => self.daemon().receive(),
            Event::Wait => self.wait(random.u64(1..100)),
            Event::Fault(fault) => self.suffer(fault, random).map(|()| true)?,
        };
        if self.disk.is_dead() {
            self.count("deaths_inside_a_call", 1);
            self.crash(random.u8(..4) > 0, random)
        } else if is_turn {
            self.end_turn()
        } else {
            Ok(())
        }
    }

    pub fn daemon(&mut self) -> &mut Standalone {
        self.daemon.as_mut().expect("a step ends with the daemon running")
    }

    pub fn count(&mut self, what: &'static str, times: u64) {
        *self.counts.entry(what).or_default() += times;
    }

    pub fn say(&mut self, line: impl FnOnce() -> String) {
        if let Some(trace) = &mut self.trace {
            trace.push(line());
        }
    }

    pub fn wait(&mut self, milliseconds: u64) -> bool {
        let Now { monotonic_ms, unix_ms } = self.now;
        let now = Now { monotonic_ms: monotonic_ms + milliseconds, unix_ms: unix_ms + milliseconds };
        self.now = now;
        self.daemon().set_time(now);
        true
    }

    pub fn hear(&mut self, random: &mut Rng) -> bool {
        let id = self.network.choose(random, |connection| !connection.answers.is_empty());
        let Some(connection) = id.and_then(|id| self.network.connections.get_mut(&id)) else { return false };
        for (asked, answer) in connection.answers.drain(..random.usize(1..=connection.answers.len())) {
            self.clients.hear(&asked, answer, random);
        }
        true
    }

    pub fn receive(&mut self, random: &mut Rng) -> bool {
        let has_news = |connection: &Connection| connection.is_closed || !connection.requests.is_empty();
        let Some(id) = self.network.choose(random, has_news) else { return false };
        let waiting = self.network.connections[&id].requests.len();
        if waiting == 0 {
            self.say(|| format!("connection {id} closes"));
            self.network.connections.remove(&id);
            self.unanswered.retain(|_, (connection, ..)| *connection != id);
            self.daemon().disconnect(ConnectionId(id));
        }
        (0..random.usize(1..=3).min(waiting)).try_for_each(|_| self.start_request(id));
        true
    }

    /// `None` if the connection's next one must wait for room in a log.
    fn start_request(&mut self, id: u64) -> Option<()> {
        let across = self.network.connections[&id].requests.front()?.as_across();
        if across.as_ref().is_some_and(|across| self.daemon().is_ready_for(across) == Ok(false)) {
            return None;
        }
        let asked = self.network.connections.get_mut(&id)?.requests.pop_front()?;
        asked.parts().for_each(|part| self.domains[part.domain].judge.received(part));
        self.requests += 1;
        let number = self.requests;
        if let Some(across) = across {
            self.say(|| format!("#{number} on connection {id}: commit.across {}", brief(&across)));
            self.daemon().commit_across(call(id, number), across);
        } else {
            let request = asked.request.clone();
            self.say(|| format!("#{number} on connection {id}: {} {}", request.method(), brief(&request)));
            self.daemon().handle(call(id, number), request);
        }
        let shown = self.domains[asked.domain].judge.shown;
        self.unanswered.insert(number, (id, asked, shown));
        Some(())
    }

    pub fn complete_write(&mut self, random: &mut Rng) -> bool {
        let Some(slot) = random.choice(0..self.writes.0.borrow().len()) else { return false };
        let (token, write) = self.writes.0.borrow_mut().remove(slot);
        let result = self.disk.complete(&write);
        self.say(|| {
            format!(
                "log {token}'s write at {} {}",
                write.offset,
                if result.is_ok() { "completes" } else { "fails" }
            )
        });
        if !self.disk.is_dead() {
            self.daemon().written(token, write, result);
        }
        true
    }

    pub fn work(&mut self, random: &mut Rng) -> bool {
        let Some(slot) = random.choice(0..self.jobs.len()) else { return false };
        self.jobs.remove(slot)();
        self.say(|| "a pool does a job".into());
        true
    }

    /// The reader looks first, since `advance` may take a domain down with news that it has not yet seen. One
    /// domain's turn may be such news for the next.
    pub fn end_turn(&mut self) -> Verdict {
        self.observe()?;
        for (number, charter) in self.plan.charters.iter().enumerate() {
            if number > 0 && self.is_in_doubt {
                self.observe()?;
            }
            self.daemon().advance(&charter.name);
        }
        let jobs: Vec<_> = self.daemon().take_jobs().collect();
        self.jobs.extend(jobs);
        self.observe()
    }

    /// Shows the judges what has become visible, and then the answers that are ready.
    fn observe(&mut self) -> Verdict {
        self.is_in_doubt = false;
        for (number, charter) in self.plan.charters.iter().enumerate() {
            let Watched { judge: Judge { shown, .. }, is_down, .. } = self.domains[number];
            if let Some(certain) = self.daemon().peek_in_doubt(&charter.name, MARKERS, shown) {
                self.is_in_doubt = true;
                self.domains[number].judge.published(&certain.changes, certain.index)?;
                continue;
            }
            let domain = charter.name.clone();
            let request: DomainRequest = match is_down {
                true => StateScan { domain, limit: Some(LIST_ITEMS_MAX), ..Default::default() }.into(),
                false => StateWatch { domain, prefix: MARKERS.into(), after_index: shown, wait_ms: 0 }.into(),
            };
            self.daemon().handle(call(READER, number as u64), request);
        }
        let mut answers = self.daemon().take_answers();
        answers.sort_by_key(|(call, _)| call.connection.0 != READER);
        answers.into_iter().try_for_each(|(Call { connection, id, .. }, answer)| {
            let Id::Number(number) = id else { unreachable!("every call here has a number") };
            match connection.0 {
                READER => self.read(number.try_into().expect("it is a domain's"), answer),
                _ => self.answer(number, answer),
            }
        })?;
        (0..self.domains.len()).try_for_each(|domain| self.check_transfers(domain))
    }

    /// One with a domain that is down is checked after its recovery.
    fn check_transfers(&mut self, domain: usize) -> Verdict {
        for transfer in std::mem::take(&mut self.domains[domain].judge.transfers) {
            let Attempt { number, domains, .. } = &*transfer;
            let parts = || domains.iter().map(|&domain| &self.domains[domain]);
            if parts().any(|part| part.is_down) {
                self.domains[domain].judge.transfers.push(transfer);
            } else if !parts().map(|part| part.judge.is_committed(*number)).all_equal() {
                let detail = format!("attempt {number} is committed in only some of its domains");
                return Err(Violation { rule: "a transfer is whole or absent", detail });
            }
        }
        Ok(())
    }

    fn read(&mut self, number: usize, answer: Answer) -> Verdict {
        let (name, upsets) = (&self.plan.charters[number].name, self.power_cuts + self.disk.errors());
        let was_down = std::mem::replace(&mut self.domains[number].is_down, answer.is_err());
        match answer {
            Ok(Reply::Changes(changes)) => {
                self.domains[number].judge.published(&changes.changes, changes.index)
            }
            Ok(Reply::Scanned(state)) => {
                self.say(|| format!("domain {name} has recovered, at index {}", state.index));
                self.count("recoveries", 1);
                let domain = &mut self.domains[number];
                domain.judge.recovered(&state, std::mem::replace(&mut domain.upsets, upsets) == upsets)
            }
            Err(error) if !was_down => {
                self.count("outages_by_a_partner", error.message.contains(&Doomed.to_string()).into());
                self.say(|| error.message);
                self.count("outages", 1);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn answer(&mut self, number: u64, answer: Answer) -> Verdict {
        (number, &answer).hash(&mut self.fingerprint);
        self.say(|| format!("#{number} gets {}", answer.as_ref().map_or_else(ToString::to_string, brief)));
        match &answer {
            Ok(Reply::Decision(decision)) => self.count(decision.status(), 1),
            Ok(Reply::DecisionAcross(DecisionAcross::Committed { .. })) => self.count("transfers", 1),
            Ok(Reply::DecisionAcross(DecisionAcross::AlreadyDecided { .. })) => {
                self.count("repeated_transfers", 1)
            }
            Ok(Reply::DecisionAcross(_)) => self.count("refused_transfers", 1),
            Ok(Reply::Claims(claims)) => self.count("deliveries", claims.effects.len() as u64),
            _ => {}
        }
        let twice = || Violation { rule: "a request gets one answer", detail: format!("#{number} gets two") };
        let (id, asked, shown) = self.unanswered.remove(&number).ok_or_else(twice)?;
        for part in asked.parts() {
            let own = match &answer {
                Ok(Reply::DecisionAcross(whole)) => {
                    &decision_for(&self.plan.charters[part.domain].name, whole)
                        .map(Reply::from)
                        .ok_or_else(|| ErrorKind::BadState.because("another domain refuses"))
                }
                other => other,
            };
            self.domains[part.domain].judge.answered(part, shown, own)?;
        }
        if let Some(connection) =
            self.network.connections.get_mut(&id).filter(|connection| !connection.is_closed)
        {
            connection.answers.push_back((asked, answer));
        }
        Ok(())
    }
}
