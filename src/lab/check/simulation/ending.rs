//! The end of every run. The faults stop, and then the daemon must make progress and keep all that it has said.

use std::rc::Rc;

use fastrand::Rng;
use protocol::*;

use super::asked::Asked;
use super::attempt::{Attempt, Verdict, Violation, marker};
use super::clients::TARGET;
use super::etcd::EtcdLog;
use super::world::{MAIN_HOST, World};

/// Longer than any lease, wait or retry of a run.
const LONG_MS: u64 = 10_000;
/// A commit across domains that waits for the disk looks again each millisecond.
const ROUND_MS: [u64; 4] = [LONG_MS, 1, 1, 1];
const ROUNDS_MAX: usize = 200;

fn stuck(detail: String) -> Violation {
    Violation { rule: "it makes progress once the faults stop", detail }
}

impl World<'_> {
    pub fn finish(&mut self) -> Verdict {
        let random = &mut Rng::with_seed(!self.plan.seed);
        self.say(|| "the faults stop".into());
        self.disk.set_trap(None);
        self.disk.leave_free(None);
        self.settle(random)?;
        for domain in 0..self.domains.len() {
            self.commit_once_more(domain, random)?;
            self.deliver_all(domain, random)?;
        }
        self.crash(true, random)
    }

    /// Lets time pass until nothing is owed, and a whole round has brought no answer. Every lease has then run out.
    fn settle(&mut self, random: &mut Rng) -> Verdict {
        self.come_to_rest(true, random)?;
        for _ in 0..ROUNDS_MAX {
            let answers = self.fingerprint();
            for milliseconds in ROUND_MS {
                self.wait(milliseconds);
                self.come_to_rest(true, random)?;
            }
            if self.fingerprint() == answers && self.owed().is_none() {
                return Ok(());
            }
        }
        Err(stuck(self.owed().unwrap_or_else(|| "the answers never end".into())))
    }

    /// Something that the daemon has yet to do.
    fn owed(&self) -> Option<String> {
        let mut unanswered = self.unanswered.iter();
        if let Some((number, _)) = unanswered.find(|(_, it)| self.network.is_open(it.connection)) {
            return Some(format!("#{number} gets no answer"));
        }
        let mut connections = self.network.connections.iter();
        if let Some((id, _)) = connections.find(|(_, it)| !it.is_closed() && !it.requests.is_empty()) {
            return Some(format!("connection {id} is not read"));
        }
        let domain = self.domains.iter().position(|domain| !domain.is_known)?;
        Some(format!("domain {} is not served", self.plan.domains[domain].name))
    }

    /// As a client that took no part before.
    fn ask(
        &mut self,
        domain: usize,
        request: DomainRequest,
        attempt: Option<Attempt>,
        random: &mut Rng,
    ) -> Result<Reply, Violation> {
        let (client, method) = (self.plan.clients, request.method());
        self.network.connections.values_mut().for_each(|connection| connection.answers.clear());
        let host = self.etcd.get(&domain).and_then(EtcdLog::leader).unwrap_or(MAIN_HOST);
        self.send(host, Asked::new(client, domain, attempt.map(Rc::new), request), random);
        self.come_to_rest(true, random)?;
        match self.network.connections.values_mut().find_map(|connection| connection.answers.pop_front()) {
            Some((_, answer)) => answer.map_err(|error| stuck(format!("{method} is refused: {error}"))),
            None => Err(stuck(format!("{method} gets no answer"))),
        }
    }

    fn commit_once_more(&mut self, number: usize, random: &mut Rng) -> Verdict {
        let (domain, role) = (self.plan.domains[number].name.clone(), Some("last".into()));
        let acquire = OwnerAcquire { domain: domain.clone(), role, ..Default::default() };
        let Reply::Acquired(Acquired { fence, .. }) = self.ask(number, acquire.into(), None, random)? else {
            unreachable!("that is the method's result")
        };
        let (key, writes) = (
            CommitKey { op: "last".into(), epoch: u64::MAX, ..Default::default() },
            vec![Write::add(marker(0), 1)],
        );
        let propose = CommitPropose {
            domain,
            fence,
            op: key.op.clone(),
            epoch: key.epoch,
            writes: writes.clone(),
            ..Default::default()
        };
        match self.ask(number, propose.into(), Some(Attempt { key, writes, ..Attempt::default() }), random)? {
            Reply::Decision(Decision::Committed(_)) => Ok(()),
            other => Err(stuck(format!("a commit gets {other:?}"))),
        }
    }

    fn deliver_all(&mut self, number: usize, random: &mut Rng) -> Verdict {
        let domain = self.plan.domains[number].name.clone();
        let claim = EffectClaim { domain: domain.clone(), target: TARGET.into(), ..Default::default() };
        while let Reply::Claims(Claims { mut effects }) =
            self.ask(number, claim.clone().into(), None, random)?
            && let Some(Claimed { claim, .. }) = effects.pop()
        {
            let settle = EffectSettle {
                domain: domain.clone(),
                claim,
                outcome: Outcome::Acknowledged,
                ..Default::default()
            };
            self.ask(number, settle.into(), None, random)?;
        }
        self.domains[number].judge.drained()
    }
}
