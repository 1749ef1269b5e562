//! `daemon.*` and `domain.*`.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::ErrorKind::Invalid;
use crate::error::{Error, ErrorKind};
use crate::latencies::Latencies;
use crate::limits::check_size;
use crate::limits::{INVARIANTS_MAX, Validate, check_list, check_name, check_prefix};
use crate::names::{FullName, check_domain, check_spelling};
use crate::text::Text;

words! {
    /// What an acknowledged commit survives.
    #[derive(Default)]
    Durability {
        /// Nothing: state and decisions last until the daemon stops.
        Volatile,
        /// The death of the daemon, but not of the machine.
        ProcessRecoverable,
        /// A power cut.
        #[default]
        CrashDurable,
        /// The loss of the machine: the domain lives in an etcd cluster, and another host's daemon takes over.
        ReplicatedDurable,
    };

    /// What a branch is validated against when it commits.
    #[derive(Default)]
    Isolation {
        /// Everything that it read or scanned.
        #[default]
        Serializable,
        /// Only that nobody else wrote the keys that it writes.
        Snapshot,
        /// Only its reads of keys that it writes.
        PerKey,
        /// As `Serializable`, with one key a branch.
        LocalAtomic,
        /// As `Serializable`, with one key a branch.
        Linearizable,
    };

    #[derive(Default)]
    InvariantKind {
        /// The sum of the integers under the prefix.
        #[default]
        Sum,
        /// The number of keys under the prefix.
        Count,
        /// Every integer under the prefix.
        Each,
    };

    /// One thing that a user may do in a domain. None implies another, except that `Deliver` covers `Inspect` for its targets.
    Capability { Compute, Reconcile, Propose, Commit, Deliver, Inspect };

    IoEngine { IoUring, Blocking };
}

params! {
    /// A bound that holds after every commit that writes under `prefix`.
    Invariant { name: Text, kind: InvariantKind, prefix: Text } optional { min: Option<i64>, max: Option<i64> };

    DaemonStatus {};
    DaemonConfig {};
    DaemonBackup {};
    DaemonEtcd {};
    DaemonQuota {} optional { uid: Option<u32> };
    DaemonQuotas {};
    DomainCreate { domain: Text } optional {
        durability: Durability,
        isolation: Isolation,
        single_owner: bool,
        invariants: Vec<Invariant>,
        evidence_sources: usize,
    };
    DomainFind { domain: Text };
    DomainList {} optional { after: Option<Text> };
    DomainBackup { domain: Text };
    DomainRestore { domain: Text } optional {
        /// Its name in the backup, if that is another.
        from: Option<Text>,
        /// Takes a replicated domain too, and makes it a local one.
        local: bool,
    };
    DomainDelete { domain: Text };
    DomainLead { domain: Text };
}

results! {
    Status {
        protocol: u32,
        version: String,
        pid: u32,
        io: IoStatus,
        shards: Vec<ShardStatus>,
        /// The HTTP targets whose receivers have answered 410.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        paused_targets: Vec<Text>,
    };
    IoStatus { engine: IoEngine, direct: bool };
    ShardStatus { cpu: usize };
    ConfigInEffect { config: serde_json::Value };
    Quotas { uid: u32, quotas: Vec<QuotaUse> };
    AllQuotas { users: Vec<Quotas> };
    /// `max` is `None` where there is no limit.
    QuotaUse { quota: Text, used: u64, max: Option<u64> };
    /// What the daemon last heard from a member of its cluster.
    #[derive(Default)]
    EtcdStatus {
        version: Option<Text>,
        used_bytes: Option<u64>,
        quota_bytes: Option<u64>,
        /// Why the daemon does not compact etcd's history.
        no_compaction: Option<Text>,
        /// Why replicated domains take no commits.
        trouble: Option<Text>,
    };
    Created { created: bool };
    /// Spelt in full, so that it goes on meaning the same domain.
    DomainFound { domain: Text };
    Restored {
        /// Spelt in full.
        domain: Text,
        /// Of the backup.
        time_ms: u64,
        keys: u64,
        decisions: u64,
        effects: u64,
        blobs: u64,
        /// The blobs that values name, and that the backup lacks.
        missing_blobs: u64,
        /// The users who had grants in the backup. They have none now.
        former_grantees: Vec<u32>,
    };
    Domains { domains: Vec<DomainInfo>, more: bool };

    DomainInfo {
        /// As the caller would spell it.
        domain: Text,
        durability: Durability,
        isolation: Isolation,
        single_owner: bool,
        invariants: Vec<Invariant>,
        /// Each commit needs the evidence of a round with this many sources.
        evidence_sources: usize,
        creator: u32,
        /// What the caller may do here.
        capabilities: Vec<Capability>,
        shard: usize,
        /// False while it recovers from a storage failure, or is replicated and not led by this daemon.
        available: bool,
        /// The host that leads a replicated domain, as far as this daemon knows.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        leader: Option<Text>,
        index: u64,
        usage: Usage,
        counters: Counters,
    };

    #[derive(Default)]
    Usage {
        keys: u64,
        /// Decisions whose epoch is not retired.
        decisions: u64,
        /// Effects that are not acknowledged.
        effects: u64,
        branches: u64,
        memory_bytes: u64,
        memory_bytes_max: u64,
        disk_bytes: u64,
        blobs: u64,
        blob_bytes: u64,
    };

    /// What a domain has done since the daemon started.
    #[derive(Default)]
    Counters {
        commits: u64,
        /// Writes to the log. Commits share them.
        batches: u64,
        /// Of records, without their frames.
        log_bytes: u64,
        checkpoints: u64,
        /// From the decision to the answer.
        commit_latency: Latencies,
        branches_started: u64,
        /// Branches that their user finished and froze, by preparing or committing them.
        branches_verified: u64,
        branches_committed: u64,
        /// Branches that ended without their own commit.
        branches_wasted: u64,
        /// Of their writes and effects.
        rollback_bytes: u64,
        messages: u64,
        /// Of their bodies.
        message_bytes: u64,
        rounds: u64,
        /// Those that came while their round was open.
        candidates: u64,
        /// Decisions other than success, by status, and `rejected` ones by reason: `rejected/ancestor`.
        refusals: BTreeMap<Text, u64>,
    };
}

/// The line of JSON with which the daemon ends the stream of `domain.restore`.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RestoreOutcome {
    Result(Restored),
    Error { kind: ErrorKind, message: String },
}

impl DomainInfo {
    pub fn full_name(&self) -> FullName {
        FullName::parse(&self.domain, self.creator)
    }
}

impl Durability {
    /// Whether no failure that the domain outlives can take an answered commit back.
    pub fn keeps_every_commit(self) -> bool {
        matches!(self, Self::CrashDurable | Self::ReplicatedDurable)
    }
}

impl Validate for Invariant {
    fn validate(&self) -> Result<(), Error> {
        check_name("name", &self.name)?;
        check_prefix("prefix", &self.prefix)?;
        match (self.min, self.max) {
            (Some(min), Some(max)) if min > max => {
                Err(Invalid.because(format_args!("min {min} is above max {max}")))
            }
            _ => Ok(()),
        }
    }
}

impl Validate for DaemonStatus {}

impl Validate for DaemonConfig {}

impl Validate for DaemonBackup {}

impl Validate for DaemonEtcd {}

impl Validate for DaemonQuota {}

impl Validate for DaemonQuotas {}

impl Validate for DomainList {}

impl Validate for DomainCreate {
    fn validate(&self) -> Result<(), Error> {
        check_domain(&self.domain)?;
        check_size("invariants", self.invariants.len(), INVARIANTS_MAX, "items")?;
        check_list("invariants", &self.invariants)?;
        check_size("evidence_sources", self.evidence_sources, super::limits::SOURCES_MAX, "sources")?;
        let mut names = BTreeSet::new();
        match self.invariants.iter().find(|invariant| !names.insert(&invariant.name)) {
            Some(twice) => Err(Invalid.because(format_args!("two invariants are named {}", twice.name))),
            None => Ok(()),
        }
    }
}

impl Validate for DomainBackup {
    fn validate(&self) -> Result<(), Error> {
        check_domain(&self.domain)
    }
}

impl Validate for DomainRestore {
    fn validate(&self) -> Result<(), Error> {
        check_spelling("domain", &self.domain)?;
        self.from.iter().try_for_each(|from| check_spelling("from", from))
    }
}

impl Validate for DomainFind {
    fn validate(&self) -> Result<(), Error> {
        check_domain(&self.domain)
    }
}

impl Validate for DomainLead {
    fn validate(&self) -> Result<(), Error> {
        check_domain(&self.domain)
    }
}

impl Validate for DomainDelete {
    fn validate(&self) -> Result<(), Error> {
        check_domain(&self.domain)
    }
}

viewed_words! {
    Durability [Volatile, ProcessRecoverable, CrashDurable, ReplicatedDurable];
}
