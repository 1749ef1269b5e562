//! `commit.*` and `epoch.retire`.

use protocol::ErrorKind::Limit;
use protocol::view::{Arena, View};
use protocol::{
    Capability, CommitAbort, CommitList, CommitPropose, CommitProposeView, CommitQuery, Decision, Empty,
};
use protocol::{EpochRetire, KeyStatus, Read};

use crate::call::Call;
use crate::commit::{check_dependencies, check_inputs, check_ranges, check_reads};
use crate::context::{Context, Handled, Step};
use crate::format::{Authority, CommitRecord, RecordBody, Validation};
use crate::ledger::{Prior, unread_error};
use crate::proposed::Proposed;
use crate::rounds::{Rounds, check_evidence};
use crate::state::NO_BRANCH;
use crate::task::{IoTask, LogQuery};

pub fn propose(rounds: &Rounds, cx: &mut Context, call: &Call, params: &CommitPropose) -> Handled {
    let arena = &Arena::new();
    let params = &CommitProposeView::of(params, arena);
    let proposed = Proposed::new(params.key(), cx.payload_of(params, arena)?);
    let decision = decide_proposal(rounds, cx, call, params, &proposed, arena);
    cx.decision(call, decision)
}

/// A refusal changes nothing.
pub fn decide_proposal<'a>(
    rounds: &Rounds,
    cx: &mut Context,
    call: &Call,
    params: &CommitProposeView<'a>,
    proposed: &Proposed<'a>,
    arena: &'a Arena,
) -> Decision {
    let prepare = || {
        cx.access(call.uid).require_scope(&params.settles)?;
        let authority = cx.committer.admit(&cx.terms, call, params.fence, proposed)?;
        prepare_proposal(rounds, cx, authority, params, proposed, arena)
    };
    match prepare() {
        Ok(ref record) => Decision::Committed(cx.committer.decide(cx.terms.now, record, NO_BRANCH)),
        Err(refusal) => {
            let (writes, effects) = (proposed.payload.writes, proposed.payload.effects);
            cx.durable()
                .work
                .add(writes.len() + effects.len(), (writes.compact.len() + effects.compact.len()) as u64);
            refusal
        }
    }
}

/// The checks that follow `admit`.
#[inline]
pub fn prepare_proposal<'a>(
    rounds: &Rounds,
    cx: &Context,
    authority: Authority<'a>,
    CommitProposeView { reads, ranges, after, settles, evidence, .. }: &CommitProposeView,
    proposed: &Proposed<'a>,
    arena: &'a Arena,
) -> Result<CommitRecord<'a>, Decision> {
    let contradicts =
        |input: &Read| reads.iter().any(|read| input.key == read.key && read.version != input.version);
    let accepted = check_evidence(rounds, cx, *evidence, proposed, contradicts)?;
    check_dependencies(cx.durable(), after)?;
    let evidence = check_inputs(cx.durable(), accepted)?;
    let validation = Validation { snapshot: None, reads: reads.len(), ranges: ranges.len(), evidence };
    check_reads(cx.durable(), reads.iter().copied())?;
    check_ranges(cx.durable(), cx.decided(), ranges, arena)?;
    cx.committer.prepare(&cx.terms, authority, proposed, settles, validation, arena)
}

pub fn query(cx: &Context, call: &Call, params: &CommitQuery) -> Handled {
    cx.require(call, Capability::Compute)?;
    key_status(cx, cx.durable().ledger.find(params.key().view()))
}

fn key_status(cx: &Context, prior: Prior) -> Handled {
    let (status, after) = match prior {
        Prior::Unread => return Err(unread_error()),
        Prior::Absent => (KeyStatus::Absent, 0),
        Prior::Expired => (KeyStatus::Expired, cx.decided()),
        Prior::Aborted { index } => (KeyStatus::Aborted { index }, index),
        Prior::Committed { index, .. } => (KeyStatus::Committed { index }, index),
    };
    Ok(Step::Reply(status.into(), after))
}

pub fn abort_key(cx: &mut Context, call: &Call, params: &CommitAbort) -> Handled {
    cx.require(call, Capability::Commit)?;
    let prior = cx.durable().ledger.find(params.key().view());
    if prior != Prior::Absent {
        return key_status(cx, prior);
    }
    let status = match cx.committer.abort(&cx.terms, call, params) {
        Ok(index) => KeyStatus::Aborted { index },
        Err(refusal) => KeyStatus::Refused(refusal),
    };
    cx.once_stored(status)
}

pub fn list_commits(cx: &Context, call: &Call, params: &CommitList) -> Handled {
    cx.require(call, Capability::Compute)?;
    let CommitList { after_index, limit, grants: with_grants, .. } = *params;
    Ok(Step::IoTask(IoTask::ListCommits(LogQuery {
        after_index,
        through_index: cx.visible(),
        limit,
        with_grants,
    })))
}

pub fn retire(cx: &mut Context, call: &Call, params: EpochRetire) -> Handled {
    cx.require_fence(call, &params.fence)?;
    let EpochRetire { namespace, through, .. } = params;
    if let Some(shortage) =
        cx.terms.memory_shortage(cx.durable(), 0).filter(|_| !cx.durable().ledger.knows(&namespace))
    {
        let cause = format_args!("namespace {namespace:?} has nothing to retire, and {shortage}");
        return Err(Limit.because(cause).passing());
    }
    if !cx.durable().ledger.is_retired(&namespace, through) {
        cx.append_control(RecordBody::Retire { namespace, through })?;
    }
    cx.once_stored(Empty {})
}
