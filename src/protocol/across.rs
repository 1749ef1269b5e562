//! `commit.across`: one commit in several domains.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};

use super::ErrorKind::Invalid;
use super::commits::check_payload;
use super::limits::{PARTS_MAX, check_count, check_label, check_list, check_size};
use super::{CommitKey, CommitPropose, Decision, Effect, Error, Range, Read, Receipt, Text, Validate, Write};

params! {
    CommitAcross { op: Text, parts: Vec<CommitPart> } optional { namespace: Text, schema: Text, epoch: u64 };
    /// What `commit.propose` takes, but for the commit key.
    CommitPart { domain: Text, fence: Text } optional {
        reads: Vec<Read>,
        ranges: Vec<Range>,
        writes: Vec<Write>,
        effects: Vec<Effect>,
        after: Vec<CommitKey>,
        settles: Vec<Text>,
        evidence: Option<Text>,
    };
}

/// The answer to a commit in several domains.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "snake_case")]
#[non_exhaustive]
pub enum DecisionAcross {
    /// Every part is durable as its domain promises, and visible. `parts` is by domain.
    #[non_exhaustive]
    Committed { parts: BTreeMap<Text, Receipt> },
    /// These parts were committed together under this key earlier.
    #[non_exhaustive]
    AlreadyDecided { parts: BTreeMap<Text, Receipt> },
    /// This request applied no part, unless the decision is `unknown_decision`.
    #[serde(untagged)]
    #[non_exhaustive]
    Refused {
        /// The one that refused.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        domain: Option<Text>,
        #[serde(flatten, serialize_with = "with_retry")]
        decision: Decision,
    },
}

fn with_retry<S: Serializer>(decision: &Decision, output: S) -> Result<S::Ok, S::Error> {
    decision.serialize_with_retry(output)
}

impl CommitPart {
    #[doc(hidden)]
    pub fn into_proposal(self, key: CommitKey) -> CommitPropose {
        let Self { domain, fence, reads, ranges, writes, effects, after, settles, evidence } = self;
        let CommitKey { op, namespace, schema, epoch } = key;
        CommitPropose {
            domain,
            fence,
            op,
            namespace,
            schema,
            epoch,
            reads,
            ranges,
            writes,
            effects,
            after,
            settles,
            evidence,
        }
    }
}

impl From<CommitPropose> for CommitPart {
    fn from(proposal: CommitPropose) -> Self {
        let CommitPropose { domain, fence, reads, ranges, writes, effects, after, settles, evidence, .. } =
            proposal;
        Self { domain, fence, reads, ranges, writes, effects, after, settles, evidence }
    }
}

impl Validate for CommitPart {
    fn validate(&self) -> Result<(), Error> {
        check_label("fence", &self.fence)?;
        check_list("reads", &self.reads)?;
        check_list("ranges", &self.ranges)?;
        check_list("after", &self.after)?;
        check_payload(&self.writes, &self.effects)?;
        check_count("settles", self.settles.len())
    }
}

impl Validate for CommitAcross {
    fn validate(&self) -> Result<(), Error> {
        self.key().validate()?;
        check_size("parts", self.parts.len(), PARTS_MAX, "domains")?;
        if self.parts.is_empty() {
            return Err(Invalid.because("`parts` must not be empty"));
        }
        for (position, CommitPart { domain, .. }) in self.parts.iter().enumerate() {
            if self.parts[..position].iter().any(|earlier| earlier.domain == *domain) {
                return Err(Invalid.because(format_args!("parts: domain {domain:?} appears twice")));
            }
        }
        check_list("parts", &self.parts)
    }
}
