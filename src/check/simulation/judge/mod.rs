//! Judges one domain by its requests and answers alone. It shares no code with the core.
//!
//! Every attempt adds 1 to a key of its own, its marker. So a reader can tell which attempts committed, in what
//! order and how often, and the judge replays those on a plain map.

/// Returns a [`Violation`] of `$rule` unless `$holds`.
macro_rules! require {
    ($holds:expr, $rule:literal, $($detail:tt)*) => {
        if !$holds {
            return Err(Violation { rule: $rule, detail: format!($($detail)*) });
        }
    };
}

mod answers;
mod line;

use std::collections::BTreeMap;
use std::rc::Rc;

use super::Violation;
use super::network::Asked;
use crate::protocol::{CommitKey, DomainRequest, Durability, Effect, Outcome, Text, Value, Write};

pub const MARKERS: &str = "attempt/";

pub fn marker(attempt: usize) -> String {
    format!("{MARKERS}{attempt}")
}

pub type Verdict = Result<(), Violation>;
type Found = Vec<(Text, Option<Value>)>;

/// One payload under one commit key, and what was read to compute it.
#[derive(Clone, Default)]
pub struct Attempt {
    pub number: usize,
    pub key: CommitKey,
    pub parent: Option<usize>,
    /// If it is a transfer, all in which it has a part under this number.
    pub domains: Vec<usize>,
    pub seen: Found,
    /// By prefix.
    pub scanned: Vec<(Text, Found)>,
    pub writes: Vec<Write>,
    /// At most one, whose payload is `number`.
    pub effects: Vec<Effect>,
}

/// An attempt whose commit has reached the daemon.
#[derive(Default)]
struct Proposal {
    attempt: Rc<Attempt>,
    fences: Vec<Text>,
    /// Its requests since the last recovery that were not refused.
    open_requests: usize,
    index: Option<u64>,
    effect_key: Option<Text>,
    deliveries: u32,
    may_be_acknowledged: bool,
    is_acknowledged: bool,
}

#[derive(Default)]
pub struct Judge {
    durability: Durability,
    proposals: BTreeMap<usize, Proposal>,
    /// The attempts that are committed, by index.
    line: BTreeMap<u64, usize>,
    /// Each key's values, by index.
    versions: BTreeMap<Text, BTreeMap<u64, Option<Value>>>,
    /// Both by `op`.
    committed: BTreeMap<Text, usize>,
    aborted: BTreeMap<Text, u64>,
    /// The latest generation and fence that were handed out, by role.
    owners: BTreeMap<Text, (u64, Text)>,
    /// The attempt whose effect each claim is for.
    claims: BTreeMap<Text, usize>,
    /// The highest epochs that were asked to be retired, and said to be.
    retiring: Option<u64>,
    retired: Option<u64>,
    /// The highest index that a reader has seen.
    pub shown: u64,
    /// Commits up to here must survive a power cut.
    flushed: u64,
    /// Transfers that have joined or left the line, and must do the same in their other domains.
    pub transfers: Vec<Rc<Attempt>>,
}

impl Judge {
    pub fn new(durability: Durability) -> Self {
        Self { durability, ..Self::default() }
    }

    /// The request has reached the daemon.
    pub fn received(&mut self, asked: &Asked) {
        use DomainRequest as R;
        let mut propose = |fence: &Text, attempt: &Rc<Attempt>| {
            let proposal = self.proposals.entry(attempt.number).or_default();
            proposal.attempt = attempt.clone();
            proposal.fences.push(fence.clone());
            proposal.open_requests += 1;
        };
        match (&asked.request, &asked.attempt) {
            (R::CommitPropose(commit), Some(attempt)) => propose(&commit.fence, attempt),
            (R::BranchCommit(commit), Some(attempt)) => propose(&commit.fence, attempt),
            (R::EpochRetire(retire), _) => self.retiring = self.retiring.max(Some(retire.through)),
            (R::EffectSettle(settle), _) if settle.outcome == Outcome::Acknowledged => {
                self.proposal(self.claims[&settle.claim]).may_be_acknowledged = true;
            }
            _ => {}
        }
    }

    /// Call it once the domain has no effect left to deliver.
    pub fn drained(&self) -> Verdict {
        for proposal in self.line.values().map(|number| &self.proposals[number]) {
            let (number, is_owed) = (proposal.attempt.number, !proposal.attempt.effects.is_empty());
            require!(
                !is_owed || proposal.may_be_acknowledged,
                "effects are delivered",
                "attempt {number}'s is lost"
            );
        }
        Ok(())
    }

    pub fn is_committed(&self, attempt: usize) -> bool {
        self.proposals.get(&attempt).is_some_and(|proposal| proposal.index.is_some())
    }

    pub fn commit_count(&self) -> u64 {
        self.line.len() as u64
    }

    fn proposal(&mut self, attempt: usize) -> &mut Proposal {
        self.proposals.entry(attempt).or_default()
    }

    /// With its version.
    fn value_at(&self, key: &str, index: u64) -> Option<(u64, &Value)> {
        let (version, value) = self.versions.get(key)?.range(..=index).next_back()?;
        Some((*version, value.as_ref()?))
    }

    fn scan_at(&self, prefix: &str, index: u64) -> Found {
        let keys = self.versions.keys().filter(|key| key.starts_with(prefix));
        keys.filter_map(|key| Some((key.clone(), Some(self.value_at(key, index)?.1.clone())))).collect()
    }
}
