//! What a trace shows of a record.

use protocol::{CommitKey, EffectStatus, Outcome, Text, TraceEvent};

use super::requests::{digest_of, fence_reference};
use crate::durable::Outbox;
use crate::format::{DecisionHeader, EffectId, Intent, Record, RecordBody};
use crate::state::NO_BRANCH;

/// Call it before the record is applied.
pub fn record_events(
    record: &Record,
    outbox: &Outbox,
    stem: &str,
    branch: u64,
    log_bytes: u64,
) -> Vec<TraceEvent> {
    let decided = |header, decision| TraceEvent {
        commit_index: Some(record.index),
        log_bytes: Some(log_bytes),
        speculative_branch_id: (branch != NO_BRANCH).then(|| branch_id(stem, branch)),
        ..decided(header, decision)
    };
    let changed =
        |id: &EffectId, status| outbox.get(*id).map(|effect| effect_changed(*id, &effect.intent, status));
    match &record.body {
        RecordBody::Commit(header, commit) => {
            let decision = TraceEvent {
                snapshot_id: commit.validation.snapshot,
                proposal_digest: Some(commit.payload_digest.to_text()),
                write_set_digest: digest_of(commit.writes.iter().map(|(key, _)| key)),
                ..decided(header, "committed")
            };
            let queued = commit.effects.iter().zip(0..=u16::MAX).map(|(intent, position)| {
                effect_changed(EffectId { index: record.index, position }, intent, EffectStatus::Pending)
            });
            let settled = commit.settles.iter().filter_map(|id| changed(id, EffectStatus::Acknowledged));
            [decision].into_iter().chain(queued).chain(settled).collect()
        }
        RecordBody::Abort(header) => vec![decided(header, "aborted")],
        RecordBody::Claim(ids) | RecordBody::LimitedClaim(ids, _) | RecordBody::TiedClaim(ids, ..) => {
            ids.iter().filter_map(|id| changed(id, EffectStatus::Delivering)).collect()
        }
        RecordBody::Settle { effect, outcome, .. } | RecordBody::Resolve { effect, outcome } => {
            let status = match outcome {
                Outcome::Acknowledged => EffectStatus::Acknowledged,
                Outcome::Retry => EffectStatus::Pending,
                Outcome::Failed => EffectStatus::Failed,
                Outcome::Unknown => EffectStatus::Unknown,
            };
            changed(effect, status).into_iter().collect()
        }
        RecordBody::Cancel(effect) => changed(effect, EffectStatus::Cancelled).into_iter().collect(),
        _ => Vec::new(),
    }
}

fn decided(header: &DecisionHeader, decision: &str) -> TraceEvent {
    let DecisionHeader { op, namespace, schema, epoch, owner, .. } = header.clone();
    let (owner_fencing_token_ref, owner_generation) = fence_reference(owner);
    TraceEvent {
        commit_key: Some(CommitKey { op, namespace, schema, epoch }),
        commit_decision: Some(decision.into()),
        owner_fencing_token_ref,
        owner_generation,
        ..TraceEvent::named(TraceEvent::DECIDED)
    }
}

pub fn effect_changed(
    EffectId { index, position }: EffectId,
    intent: &Intent,
    status: EffectStatus,
) -> TraceEvent {
    TraceEvent {
        commit_index: Some(index),
        outbox_id: Some(format!("{index}-{position}").into()),
        effect_key: Some(intent.key.to_text()),
        effect_status: Some(status),
        ..TraceEvent::named(TraceEvent::EFFECT_CHANGED)
    }
}

pub fn branch_id(stem: &str, serial: u64) -> Text {
    format!("{stem}{serial}").into()
}
