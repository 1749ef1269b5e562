//! A domain's settings, as its manifest, backups and etcd hold them.

use std::hash::Hash;

use protocol::names::ROOT_UID;
use protocol::{Capability, Counters, DomainCreate, DomainInfo, Durability, FullName, Invariant, Isolation};
use protocol::{Text, Usage};
use serde::{Deserialize, Serialize};

use super::spelling;
use crate::digest::{Digest, Transcript};

/// `Deliver` covers `Inspect`.
pub const ALL_CAPABILITIES: [Capability; 5] = [
    Capability::Compute,
    Capability::Reconcile,
    Capability::Propose,
    Capability::Commit,
    Capability::Deliver,
];

/// What is fixed when a domain is created.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DomainSettings {
    pub name: Text,
    /// Random and secret. It keys the log's checksums, the ledger's hashes and the claims.
    pub identity: Digest,
    pub creator: u32,
    #[serde(with = "spelling")]
    pub durability: Durability,
    #[serde(with = "spelling")]
    pub isolation: Isolation,
    pub single_owner: bool,
    /// In the order of their names.
    #[serde(with = "spelling")]
    pub invariants: Vec<Invariant>,
    /// Indexes and generations start above these, which deleted domains have used.
    pub index_floor: u64,
    pub generation_floor: u64,
    /// How many sources must vouch for each commit.
    #[serde(default)]
    pub evidence_sources: usize,
    /// A replicated domain's place in etcd's catalog, where another user's domain had taken that of its name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub catalog_entry: Option<Text>,
    /// Its creator may know this, and not the identity. The domains of earlier releases have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub effect_seed: Option<Digest>,
}

impl DomainSettings {
    pub fn new(request: DomainCreate, identity: Digest, creator: u32) -> Self {
        let DomainCreate {
            domain: name,
            durability,
            isolation,
            single_owner,
            mut invariants,
            evidence_sources,
        } = request;
        invariants.sort_by(|left, right| left.name.cmp(&right.name));
        let (index_floor, generation_floor) = (0, 0);
        Self {
            name,
            identity,
            creator,
            durability,
            isolation,
            single_owner,
            invariants,
            index_floor,
            generation_floor,
            evidence_sources,
            catalog_entry: None,
            effect_seed: Some(Transcript::new(b'G').digest(identity).finish()),
        }
    }

    /// What effect keys, and the digests of commits across domains, are made from. A restored domain keeps it.
    #[inline]
    pub fn effect_seed(&self) -> Digest {
        self.effect_seed.unwrap_or(self.identity)
    }

    /// Without the identity, which would let its creator forge frames of the log. Only whoever `may_know_identity`
    /// gets it, where it is the seed of the effects.
    pub fn for_creator(self, may_know_identity: bool) -> Self {
        let effect_seed = self.effect_seed.or(may_know_identity.then_some(self.identity));
        let identity = Transcript::new(b'I').digest(self.identity).finish();
        Self { identity, effect_seed, ..self }
    }

    pub fn full_name(&self) -> FullName {
        FullName { name: self.name.clone(), user: self.creator }
    }

    /// For a list of a whole store, which is an administrator's business: root's go by their bare names.
    pub fn listed_name(&self) -> Text {
        if self.creator == ROOT_UID { self.name.clone() } else { self.full_name().to_text() }
    }

    /// Stands for the identity where it may be seen, as in the names of keys and files.
    pub fn public_id(&self) -> String {
        blake3::hash(&self.identity.0).to_hex()[..32].into()
    }

    pub fn has_settings_of(&self, other: &Self) -> bool {
        (self.durability, self.isolation, self.single_owner, &self.invariants)
            == (other.durability, other.isolation, other.single_owner, &other.invariants)
            && self.evidence_sources == other.evidence_sources
    }

    /// These users have every capability, and they alone grant and delete.
    pub fn is_administered_by(&self, uid: u32) -> bool {
        uid == self.creator || uid == ROOT_UID
    }

    /// What an administrator is shown of a domain that is not being served.
    pub fn info(&self) -> DomainInfo {
        DomainInfo {
            domain: self.name.clone(),
            durability: self.durability,
            isolation: self.isolation,
            single_owner: self.single_owner,
            invariants: self.invariants.clone(),
            evidence_sources: self.evidence_sources,
            creator: self.creator,
            capabilities: ALL_CAPABILITIES.into(),
            shard: 0,
            available: false,
            leader: None,
            index: 0,
            usage: Usage::default(),
            counters: Counters::default(),
        }
    }
}
