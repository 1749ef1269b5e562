//! `commit.*` and `epoch.retire`.

use crate::domains::Durability;
use crate::effects::{Effect, EffectView};
use crate::error::Error;
use crate::grants::GrantInfo;
use crate::limits::check_present;
use crate::limits::{Validate, check_count, check_key, check_label, check_list, check_page, check_prefix};
use crate::reserved::check_namespace;
use crate::text::Text;
use crate::writes::{Write, WriteView};

viewed! {
    /// Names one logical operation. It is decided at most once in its domain, ever.
    CommitKey as CommitKeyView tagged b'K' { op: Text } optional { namespace: Text, schema: Text, epoch: u64 };
    /// Holds while `key` is at `version`. Version 0 asks that it is absent.
    Read as ReadView { key: Text, version: u64 };
    /// Holds while nothing under `prefix` was written or deleted after `index`.
    Range as RangeView { prefix: Text, index: u64 };

    CommitPropose as CommitProposeView { domain: Text, fence: Text, op: Text } optional {
        namespace: Text,
        schema: Text,
        epoch: u64,
        reads: Vec<Read>,
        ranges: Vec<Range>,
        writes: Vec<Write>,
        effects: Vec<Effect>,
        after: Vec<CommitKey>,
        settles: Vec<Text>,
        evidence: Option<Text>,
    };
}

params! {
    CommitQuery { domain: Text, op: Text } optional { namespace: Text, schema: Text, epoch: u64 };
    CommitAbort { domain: Text, fence: Text, op: Text } optional {
        namespace: Text,
        schema: Text,
        epoch: u64,
        after: Vec<CommitKey>,
    };
    CommitList { domain: Text } optional { after_index: u64, limit: Option<usize>, grants: bool };
    EpochRetire { domain: Text, fence: Text, namespace: Text, through: u64 };
}

results! {
    Commits {
        commits: Vec<CommitInfo>,
        /// The changes to grants in the same stretch of the log, if they were asked for.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        grants: Vec<GrantInfo>,
        more: bool,
    };

    /// A decision as the log holds it.
    CommitInfo {
        index: u64,
        status: CommitStatus,
        op: Text,
        namespace: Text,
        schema: Text,
        epoch: u64,
        /// Milliseconds since 1970, by the daemon's wall clock.
        time_ms: u64,
        uid: u32,
        role: Option<Text>,
        generation: Option<u64>,
        durability: Durability,
        /// For a branch, the index that it read.
        snapshot: Option<u64>,
        writes: usize,
        effects: usize,
        key_digest: Text,
        payload_digest: Option<Text>,
        /// Of the cards that its flow ran under.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        fingerprint: Option<Text>,
    };
}

words! {
    CommitStatus { Committed, Aborted };
}

commit_key_of!(CommitPropose, CommitQuery, CommitAbort);
commit_key_in!(CommitProposeView);

impl Validate for CommitKeyView<'_> {
    #[inline(always)]
    fn validate(&self) -> Result<(), Error> {
        check_present("op", self.op)?;
        check_label("op", self.op)?;
        check_label("namespace", self.namespace)?;
        check_label("schema", self.schema)
    }
}

impl CommitKeyView<'_> {
    /// For a request that can decide it.
    #[inline(always)]
    pub(crate) fn validate_for_writing(&self) -> Result<(), Error> {
        self.validate().and_then(|()| check_namespace(self.namespace))
    }
}

impl CommitKey {
    #[inline]
    pub fn view(&self) -> CommitKeyView<'_> {
        CommitKeyView { op: &self.op, namespace: &self.namespace, schema: &self.schema, epoch: self.epoch }
    }
}

impl Validate for ReadView<'_> {
    #[inline(always)]
    fn validate(&self) -> Result<(), Error> {
        check_key(self.key)
    }
}

impl Validate for RangeView<'_> {
    #[inline(always)]
    fn validate(&self) -> Result<(), Error> {
        check_prefix("prefix", self.prefix)
    }
}

impl Validate for CommitProposeView<'_> {
    fn validate(&self) -> Result<(), Error> {
        self.key().validate_for_writing()?;
        let Self { fence, reads, ranges, after, writes, effects, settles, .. } = self;
        check_guards(fence, reads, ranges, after, settles).and_then(|()| check_payload(writes, effects))
    }
}

impl Validate for CommitQuery {
    fn validate(&self) -> Result<(), Error> {
        self.key().validate()
    }
}

impl Validate for CommitAbort {
    fn validate(&self) -> Result<(), Error> {
        self.key().view().validate_for_writing()?;
        check_list("after", &self.after)?;
        check_label("fence", &self.fence)
    }
}

impl Validate for CommitList {
    fn validate(&self) -> Result<(), Error> {
        check_page("limit", self.limit)
    }
}

impl Validate for EpochRetire {
    fn validate(&self) -> Result<(), Error> {
        check_label("fence", &self.fence)?;
        check_present("namespace", &self.namespace)?;
        check_namespace(&self.namespace)?;
        check_label("namespace", &self.namespace)
    }
}

#[inline(always)]
pub(crate) fn check_guards(
    fence: &str,
    reads: &[ReadView],
    ranges: &[RangeView],
    after: &[CommitKeyView],
    settles: &[&str],
) -> Result<(), Error> {
    check_label("fence", fence)?;
    check_list("reads", reads)?;
    check_list("ranges", ranges)?;
    check_list("after", after)?;
    check_count("settles", settles.len())
}

#[inline(always)]
pub(crate) fn check_payload(writes: &[impl Validate], effects: &[impl Validate]) -> Result<(), Error> {
    check_list("writes", writes)?;
    check_list("effects", effects)
}
