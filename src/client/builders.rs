//! The arguments that have optional parts.

use std::time::Duration;

use super::{CommitKey, Durability, Effect, Flow, Invariant, InvariantKind, Isolation, Policy, Text, Value};
use crate::protocol::{CommitPropose, DomainCreate, OwnerAcquire, Range, Read, Write};

/// The settings of a new domain. The default is crash-durable and serializable.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Settings(pub(super) DomainCreate);

impl Settings {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn durability(self, durability: Durability) -> Self {
        Self(DomainCreate { durability, ..self.0 })
    }

    pub fn isolation(self, isolation: Isolation) -> Self {
        Self(DomainCreate { isolation, ..self.0 })
    }

    /// Makes all role names mean one role.
    pub fn single_owner(self, single_owner: bool) -> Self {
        Self(DomainCreate { single_owner, ..self.0 })
    }

    /// Makes every commit need the evidence of a round in which this many sources vouched for it.
    pub fn evidence_sources(self, evidence_sources: usize) -> Self {
        Self(DomainCreate { evidence_sources, ..self.0 })
    }

    pub fn invariant(mut self, invariant: Invariant) -> Self {
        self.0.invariants.push(invariant);
        self
    }
}

/// A role to acquire, and how. A plain name converts into one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Role(pub(super) OwnerAcquire);

impl Role {
    pub fn new(name: impl Into<Text>) -> Self {
        Self(OwnerAcquire { role: Some(name.into()), ..OwnerAcquire::default() })
    }

    /// Takes the role even while somebody holds it.
    pub fn takeover(self, takeover: bool) -> Self {
        Self(OwnerAcquire { takeover, ..self.0 })
    }

    /// Lets others acquire the role once it has gone this long without [`renew`](super::Owner::renew).
    pub fn ttl(self, ttl: Duration) -> Self {
        Self(OwnerAcquire { ttl_ms: Some(super::milliseconds(ttl)), ..self.0 })
    }

    /// Waits this long for a held role to come free.
    pub fn wait(self, wait: Duration) -> Self {
        Self(OwnerAcquire { wait_ms: super::milliseconds(wait), ..self.0 })
    }
}

/// One guarded commit: what must still hold, and what to change.
#[derive(Clone, Debug)]
#[must_use]
pub struct Proposal(pub(super) CommitPropose);

impl Proposal {
    pub fn new(key: impl Into<CommitKey>) -> Self {
        let CommitKey { op, namespace, schema, epoch } = key.into();
        Self(CommitPropose { op, namespace, schema, epoch, ..CommitPropose::default() })
    }

    /// Requires that `key` is still at `version`. Version 0 requires that it is absent.
    pub fn read(mut self, key: impl Into<Text>, version: u64) -> Self {
        self.0.reads.push(Read { key: key.into(), version });
        self
    }

    /// Requires that nothing under `prefix` was written or deleted after `index`.
    pub fn range(mut self, prefix: impl Into<Text>, index: u64) -> Self {
        self.0.ranges.push(Range { prefix: prefix.into(), index });
        self
    }

    /// Requires that `key` is committed.
    pub fn after(mut self, key: impl Into<CommitKey>) -> Self {
        self.0.after.push(key.into());
        self
    }

    pub fn put(mut self, key: impl Into<Text>, value: impl Into<Value>) -> Self {
        self.0.writes.push(Write::put(key, value));
        self
    }

    pub fn delete(mut self, key: impl Into<Text>) -> Self {
        self.0.writes.push(Write::delete(key));
        self
    }

    /// Adds to an integer without reading it. An absent key counts as 0.
    pub fn add(mut self, key: impl Into<Text>, amount: i64) -> Self {
        self.0.writes.push(Write::add(key, amount));
        self
    }

    pub fn effect(mut self, effect: Effect) -> Self {
        self.0.effects.push(effect);
        self
    }

    /// Rests the commit on a verified round, which must be for this key and payload.
    pub fn evidence(mut self, round: impl Into<Text>) -> Self {
        self.0.evidence = Some(round.into());
        self
    }

    /// Acknowledges a claimed effect in the same commit.
    pub fn settles(mut self, claim: impl Into<Text>) -> Self {
        self.0.settles.push(claim.into());
        self
    }
}

impl CommitKey {
    /// A key that is remembered for ever.
    pub fn new(op: impl Into<Text>) -> Self {
        Self { op: op.into(), ..Self::default() }
    }

    /// Files the key under an epoch, so that [`retire`](super::Owner::retire) can free it.
    #[must_use]
    pub fn in_epoch(self, namespace: impl Into<Text>, epoch: u64) -> Self {
        Self { namespace: namespace.into(), epoch, ..self }
    }

    #[must_use]
    pub fn with_schema(self, schema: impl Into<Text>) -> Self {
        Self { schema: schema.into(), ..self }
    }
}

impl From<&CommitKey> for CommitKey {
    fn from(key: &Self) -> Self {
        key.clone()
    }
}

macro_rules! from_names {
    ($($target:ty),*) => {$(
        from_names!($target: &str, &String, String, &Text, Text);
    )*};
    ($target:ty: $($name:ty),*) => {$(
        impl From<$name> for $target {
            fn from(name: $name) -> Self {
                Self::new(name)
            }
        }
    )*};
}

from_names!(CommitKey, Flow, Role);

impl Effect {
    /// An effect that is delivered at least once, in no particular order.
    pub fn new(name: impl Into<Text>, target: impl Into<Text>, payload: impl Into<Value>) -> Self {
        Self { name: name.into(), target: target.into(), payload: payload.into(), ..Self::default() }
    }

    #[must_use]
    pub fn with_policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    #[must_use]
    pub fn in_order(self, order: impl Into<Text>) -> Self {
        Self { order: Some(order.into()), ..self }
    }

    #[must_use]
    pub fn compensating(self, effect_key: impl Into<Text>) -> Self {
        Self { compensates: Some(effect_key.into()), ..self }
    }
}

impl Invariant {
    pub fn new(name: impl Into<Text>, kind: InvariantKind, prefix: impl Into<Text>) -> Self {
        Self { name: name.into(), kind, prefix: prefix.into(), ..Self::default() }
    }

    #[must_use]
    pub fn at_least(self, min: i64) -> Self {
        Self { min: Some(min), ..self }
    }

    #[must_use]
    pub fn at_most(self, max: i64) -> Self {
        Self { max: Some(max), ..self }
    }
}
