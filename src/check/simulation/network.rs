//! Connections: each keeps its order, delays without bound, and can be cut anywhere.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use fastrand::Rng;

use super::judge::Attempt;
use crate::protocol::{Answer, CommitAcross, DomainRequest};

/// A request, with what its client meant by it.
pub struct Asked {
    pub client: usize,
    pub domain: usize,
    /// As far as the client had got with it.
    pub attempt: Option<Rc<Attempt>>,
    pub request: DomainRequest,
    /// The proposals in other domains that go with this one, as one `commit.across`.
    pub partners: Vec<Asked>,
}

impl Asked {
    pub fn new(client: usize, domain: usize, attempt: Option<Rc<Attempt>>, request: DomainRequest) -> Self {
        Self { client, domain, attempt, request, partners: Vec::new() }
    }

    pub fn parts(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.partners)
    }

    pub fn as_across(&self) -> Option<CommitAcross> {
        let attempt = self.attempt.as_ref().filter(|_| !self.partners.is_empty())?;
        let part = |asked: &Self| match &asked.request {
            DomainRequest::CommitPropose(proposal) => (**proposal).clone().into(),
            _ => unreachable!("only proposals have partners"),
        };
        let mut parts: Vec<_> = self.parts().map(part).collect();
        // The first domain answers, and it need not be the one with the guards.
        let first = attempt.number % parts.len();
        parts.rotate_left(first);
        let key = attempt.key.clone();
        Some(CommitAcross {
            op: key.op,
            parts,
            namespace: key.namespace,
            schema: key.schema,
            epoch: key.epoch,
        })
    }
}

#[derive(Default)]
pub struct Connection {
    pub requests: VecDeque<Asked>,
    pub answers: VecDeque<(Asked, Answer)>,
    /// Its client has left, and the daemon will find out after the last request.
    pub is_closed: bool,
}

#[derive(Default)]
pub struct Network {
    pub connections: BTreeMap<u64, Connection>,
    by_client: BTreeMap<usize, u64>,
    opened: u64,
}

impl Network {
    pub fn send(&mut self, asked: Asked) {
        let id = *self.by_client.entry(asked.client).or_insert_with(|| {
            self.opened += 1;
            self.opened
        });
        self.connections.entry(id).or_default().requests.push_back(asked);
    }

    /// Its answers are lost. Some of its requests are too, and the others arrive after those of its next one.
    pub fn hang_up(&mut self, client: usize, random: &mut Rng) {
        if let Some(connection) = self.by_client.remove(&client).and_then(|id| self.connections.get_mut(&id))
        {
            connection.requests.truncate(random.usize(..=connection.requests.len()));
            connection.answers.clear();
            connection.is_closed = true;
        }
    }

    pub fn reset(&mut self) {
        *self = Self { opened: self.opened, ..Self::default() };
    }

    pub fn choose(&self, random: &mut Rng, is_wanted: impl Fn(&Connection) -> bool) -> Option<u64> {
        let wanted = self.connections.iter().filter(|(_, connection)| is_wanted(connection));
        random.choice(wanted.map(|(id, _)| *id).collect::<Vec<_>>())
    }
}
