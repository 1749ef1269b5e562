//! What a checkpoint holds: the durable state at one index, as a sequence of parts. The rules of `record` hold here too.

use std::sync::Arc;

use protocol::{Outcome, Text, Value, ValueView};
use serde::{Deserialize, Serialize};

use super::record::{Cron, CronName, EffectId, Grant, Intent, QueueLimits, Report, Role, Sealed};
use super::spelling;
use crate::digest::Digest;

/// A commit's namespace, epoch and key digest.
pub type EvidenceKey = (Text, u64, Digest);

/// The latest thing recorded about an effect.
#[derive(Clone, Copy, Debug, PartialEq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EffectPhase {
    Committed,
    /// Its latest claim is good, whether or not its lease has run out.
    Claimed,
    Settled {
        #[serde(with = "spelling")]
        outcome: Outcome,
        unix_ms: u64,
        delay_ms: u64,
    },
    Resolved(#[serde(with = "spelling")] Outcome),
    Cancelled,
}

#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
pub struct Unsettled {
    pub intent: Arc<Intent>,
    /// Claims so far. Each is durable before it is answered, so the number names one.
    pub claims: u32,
    pub phase: EffectPhase,
    /// Those of the claims that do not count as attempts.
    #[serde(default)]
    pub uncounted: u32,
    /// As its latest claim stated it.
    #[serde(default)]
    pub attempts_max: Option<u32>,
    /// Its latest claim's lease ends with a connection.
    #[serde(default)]
    pub is_tied: bool,
    #[serde(default)]
    pub due_ms: u64,
    /// Of its latest record.
    #[serde(default)]
    pub unix_ms: u64,
    /// From its latest attempt.
    #[serde(default)]
    pub report: Option<Arc<Report>>,
    /// Of a tied claim.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<Arc<super::record::Holder>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ImagePart {
    Index(u64),
    Role(u32, Role),
    Grant(u32, Grant),
    Retired(Text, u64),
    /// A key, its version and its value.
    Key(Text, u64, #[serde(with = "spelling")] Value),
    Decisions {
        namespace: Text,
        epoch: u64,
        /// In all the pages of this epoch.
        total: usize,
        #[serde(with = "serde_bytes")]
        entries: Vec<u8>,
        sums: Vec<(u16, i64)>,
    },
    Effect(EffectId, Unsettled),
    Contested(EffectId, u32),
    Evidence(EvidenceKey, Sealed),
    Partner(Digest, u64),
    /// The `Deleted` parts cover every delete above this index. Without it, nothing is known of deletes.
    DeletedAbove(u64),
    /// A first key, a last key, and the latest index at which one between them was deleted.
    Deleted(Text, Text, u64),
    /// An effect that has ended and is kept.
    Finished(EffectId, Unsettled),
    /// With the times of the claims that its rate counts.
    Limits(Text, QueueLimits, Vec<u64>),
    /// With the time up to which it has fired.
    Cron(CronName, Arc<Cron>, u64),
}

impl Unsettled {
    pub fn attempts(&self) -> u32 {
        self.claims.saturating_sub(self.uncounted)
    }

    pub fn is_out_of_attempts(&self) -> bool {
        self.attempts_max.is_some_and(|max| self.attempts() >= max)
    }

    pub fn bytes(&self) -> u64 {
        let Intent { name, target, order, payload, .. } = &*self.intent;
        unsettled_bytes(name, target, order.as_deref(), payload.view())
            + self.report.as_deref().map_or(0, Report::bytes)
    }
}

/// What an effect costs here and in the schedule.
pub fn unsettled_bytes(name: &str, target: &str, order: Option<&str>, payload: ValueView) -> u64 {
    (name.len() + target.len() + order.map_or(0, |order| order.len() + 192) + payload.size() + 512) as u64
}
