//! Which shard has each domain.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::RwLock;

use protocol::names::{LOCAL_SUFFIX, Scope};
use protocol::{Error, ErrorKind, FullName, Text};

const UNPOISONED: &str = "a panic ends the process";

/// The shard of each domain. Only the control thread changes it.
pub struct Routes {
    shards: RwLock<BTreeMap<FullName, usize>>,
    daemon_user: u32,
}

impl Routes {
    pub fn new(daemon_user: u32) -> Self {
        Self { shards: RwLock::default(), daemon_user }
    }

    /// The domain that `spelling` means to `caller`, and its shard if it exists.
    pub fn resolve(&self, caller: u32, spelling: &str) -> (FullName, Option<usize>) {
        let shards = self.shards.read().expect(UNPOISONED);
        let domain = self.scope(caller).resolve(spelling, |domain| shards.contains_key(domain));
        let shard = shards.get(&domain).copied();
        (domain, shard)
    }

    pub fn spell(&self, caller: u32, domain: &FullName) -> Text {
        self.scope(caller).spell(domain, |domain| self.shard_of(domain).is_some())
    }

    /// Every user's domain of that name.
    pub fn namesakes(&self, domain: &FullName) -> Vec<FullName> {
        self.shards.read().expect(UNPOISONED).range(domain.namesakes()).map(|(it, _)| it.clone()).collect()
    }

    pub fn shard_of(&self, domain: &FullName) -> Option<usize> {
        self.shards.read().expect(UNPOISONED).get(domain).copied()
    }

    /// Those that have a domain.
    pub fn shards(&self) -> BTreeSet<usize> {
        self.shards.read().expect(UNPOISONED).values().copied().collect()
    }

    pub fn insert(&self, domain: FullName, shard: usize) {
        self.shards.write().expect(UNPOISONED).insert(domain, shard);
    }

    pub fn remove(&self, domain: &FullName) {
        self.shards.write().expect(UNPOISONED).remove(domain);
    }

    fn scope(&self, caller: u32) -> Scope {
        Scope { caller, daemon_user: self.daemon_user }
    }
}

pub fn no_such_domain(spelling: &str) -> Error {
    ErrorKind::NotFound.because(format_args!(
        "there is no domain {spelling:?}; `smpdc domain list` shows those that you may use, and \
         `smpdc domain create` makes one"
    ))
}

/// Serving either domain under the name would hide the other.
pub fn name_conflict(domain: &FullName) -> Error {
    ErrorKind::Held.because(format_args!(
        "both a local and a replicated domain are named {domain}; the local one answers to {domain}{LOCAL_SUFFIX}, \
         and once that is deleted the name means the replicated one"
    ))
}
