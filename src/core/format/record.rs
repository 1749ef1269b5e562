//! What the log holds. A record is MessagePack with its fields by position: a later format may add kinds, and
//! fields at the end with a default, but may never reorder or rename what is here.
//!
//! Only format 1 spells a commit that way. Now it is a `CommitRecord`, which is read back into these types.

use std::sync::Arc;

use protocol::{Capability, CommitInfo, CommitStatus, Durability, GrantInfo, Outcome, Policy, Text, Value};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::spelling;
use crate::digest::Digest;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub index: u64,
    pub unix_ms: u64,
    pub(crate) body: RecordBody,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecordBody {
    Commit(DecisionHeader, Commit),
    Abort(DecisionHeader),
    /// A role's whole new state, after it was acquired or released.
    Owner(u32, Role),
    Retire {
        namespace: Text,
        through: u64,
    },
    Grant(u32, Grant),
    Claim(Vec<EffectId>),
    Settle {
        effect: EffectId,
        #[serde(with = "spelling")]
        outcome: Outcome,
        delay_ms: u64,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        uncounted: bool,
    },
    Resolve {
        effect: EffectId,
        #[serde(with = "spelling")]
        outcome: Outcome,
    },
    /// Changes nothing. It is there to be flushed.
    Mark,
    /// All from here on counts only if each domain that it names holds it too.
    Tie(Tie),
    /// The ties up to this index are known to be held.
    Certain(u64),
    /// A claim with its `attempts_max`.
    LimitedClaim(Vec<EffectId>, u32),
    /// A claim whose lease ends with its connection, with any `attempts_max`.
    TiedClaim(
        Vec<EffectId>,
        Option<u32>,
        #[serde(default, skip_serializing_if = "Option::is_none")] Option<Arc<Holder>>,
    ),
    Report(EffectId, Report),
    Cancel(EffectId),
    /// A target's whole new limits.
    Limits(Text, QueueLimits),
    /// By target and name. `None` removes it.
    Cron(CronName, Option<Arc<Cron>>),
    /// A schedule's tick at this time adds its effect.
    Tick(CronName, u64),
}

/// An outcome as MessagePack with named fields, as the protocol spells it.
pub type Sealed = Arc<ByteBuf>;

/// The domains of a commit by their identities, each with its index of this record.
pub type Tie = Arc<[(Digest, u64)]>;

/// Which key was decided, and on whose authority.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DecisionHeader {
    pub op: Text,
    pub namespace: Text,
    pub schema: Text,
    pub epoch: u64,
    pub key_digest: Digest,
    pub uid: u32,
    /// The role and generation whose fence was verified. `None` for a fence without a role.
    pub owner: Option<(Text, u64)>,
    #[serde(with = "spelling")]
    pub durability: Durability,
    /// Of the cards that the caller ran under.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<Text>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    pub payload_digest: Digest,
    /// Format 1 has a digest here that nothing reads.
    pub _writes_digest: Option<Digest>,
    pub validation: Validation,
    /// In key order, each `add` replaced by its result. `None` deletes.
    #[serde(with = "spelling")]
    pub writes: Vec<(Text, Option<Value>)>,
    /// The results of the `add`s, in key order.
    pub sums: Vec<i64>,
    /// In the order of their names.
    pub effects: Vec<Arc<Intent>>,
    pub settles: Vec<EffectId>,
}

/// What was validated against the state just below the commit's index.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Validation {
    /// The index that a branch read. A proposal names a version for each read instead.
    pub snapshot: Option<u64>,
    pub reads: usize,
    pub ranges: usize,
    /// The outcome of the round that it rested on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evidence: Option<Sealed>,
}

#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize)]
pub struct Role {
    pub name: Text,
    pub generation: u64,
    /// The secret part of its fence. `None` once released.
    pub secret: Option<Digest>,
    pub uid: u32,
    pub ttl_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
}

/// The process that took a role or a claim. A later daemon looks whether it has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Holder {
    pub space: PidSpace,
    /// 0 if the daemon could not see it.
    pub pid: u32,
    /// It had started by then, in the kernel's ticks since boot.
    pub seen: u64,
}

/// The boot and the pid namespace in which a pid has its meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PidSpace {
    pub boot: u64,
    pub namespace: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
pub struct Grant {
    #[serde(with = "spelling")]
    pub capabilities: Vec<Capability>,
    /// Sorted. `None` allows every target.
    pub targets: Option<Vec<Text>>,
    /// By which user, and when.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub given: Option<(u32, u64)>,
}

#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize)]
pub struct Intent {
    pub key: Digest,
    pub name: Text,
    pub target: Text,
    #[serde(with = "spelling")]
    pub payload: Value,
    #[serde(with = "spelling")]
    pub policy: Policy,
    pub order: Option<Text>,
    pub compensates: Option<Text>,
    #[serde(default)]
    pub delay_ms: u64,
    #[serde(default)]
    pub priority: i64,
    #[serde(default)]
    pub keep_ms: u64,
}

/// What a worker has said of its attempt.
#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
pub struct Report {
    #[serde(with = "spelling")]
    pub result: Option<Value>,
    pub error: Option<Text>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
pub struct QueueLimits {
    pub concurrency: Option<usize>,
    /// So many claims in so many milliseconds.
    pub rate: Option<(usize, u64)>,
}

/// A target, and a name among its schedules.
pub type CronName = (Text, Text);

/// A schedule that adds an effect at each tick.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize)]
pub struct Cron {
    pub pattern: Text,
    pub time_zone: Text,
    pub catch_up: usize,
    #[serde(with = "spelling")]
    pub payload: Value,
    #[serde(with = "spelling")]
    pub policy: Policy,
    pub priority: i64,
    pub keep_ms: u64,
}

/// An effect by its commit and its place there. The order is commit order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct EffectId {
    pub index: u64,
    pub position: u16,
}

impl Grant {
    pub fn info(self, uid: u32, index: u64) -> GrantInfo {
        let (by, time_ms) = self.given.unzip();
        GrantInfo { index, uid, capabilities: self.capabilities, targets: self.targets, by, time_ms }
    }
}

impl Report {
    pub fn bytes(&self) -> u64 {
        (self.result.as_ref().map_or(0, Value::size) + self.error.as_deref().map_or(0, str::len) + 96) as u64
    }
}

impl Cron {
    /// With its name, and what is made of its pattern.
    pub fn bytes(&self) -> u64 {
        self.payload.size() as u64 + 2048
    }
}

impl QueueLimits {
    /// With its name, and the time of each claim that its rate counts.
    pub fn bytes(&self) -> u64 {
        256 + 16 * self.rate.map_or(0, |(count, _)| count as u64)
    }
}

impl Record {
    /// The record as `commit.list` shows it, if it changes a grant.
    pub fn as_grant(&self) -> Option<GrantInfo> {
        let RecordBody::Grant(uid, grant) = &self.body else { return None };
        Some(GrantInfo { time_ms: Some(self.unix_ms), ..grant.clone().info(*uid, self.index) })
    }

    /// The record as `commit.list` shows it, if it is a decision.
    pub fn into_decision(self) -> Option<CommitInfo> {
        let (header, commit) = match self.body {
            RecordBody::Commit(header, commit) => (header, Some(commit)),
            RecordBody::Abort(header) => (header, None),
            _ => return None,
        };
        let DecisionHeader { op, namespace, schema, epoch, key_digest, uid, owner, durability, fingerprint } =
            header;
        let (role, generation) = owner.unzip();
        let commit = commit.as_ref();
        Some(CommitInfo {
            index: self.index,
            status: if commit.is_some() { CommitStatus::Committed } else { CommitStatus::Aborted },
            op,
            namespace,
            schema,
            epoch,
            time_ms: self.unix_ms,
            uid,
            role,
            generation,
            durability,
            snapshot: commit.and_then(|commit| commit.validation.snapshot),
            writes: commit.map_or(0, |commit| commit.writes.len()),
            effects: commit.map_or(0, |commit| commit.effects.len()),
            key_digest: key_digest.to_text(),
            payload_digest: commit.map(|commit| commit.payload_digest.to_text()),
            fingerprint,
        })
    }
}
