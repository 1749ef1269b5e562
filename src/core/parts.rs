//! A domain's parts, and which of them answers each request.

use protocol::{DomainRequest, Text, Value};

use crate::blobs::{attach_buffer, open_blob, store_blob};
use crate::branches::{Branches, abort_branch, begin_branch, branch_status, commit_branch, get_in_branch};
use crate::branches::{find_branch, prepare_branch, scan_in_branch, watch_branches, write_in_branch};
use crate::call::Call;
use crate::commit::Committer;
use crate::context::{Context, Handled, Part};
use crate::digest::Secrets;
use crate::durable::DurableState;
use crate::effects::{
    Crons, Schedule, cancel, claim, extend, get_effect, limit_queue, list_effects, list_queues,
};
use crate::effects::{report_attempt, resolve, schedule_cron, settle, unschedule_cron};
use crate::grants::{grant, grant_record_bytes, list_grants};
use crate::messages::{Messages, ack_messages, event_status, open_event, receive_messages, send_message};
use crate::owners::{Holds, acquire, list_owners, release, renew};
use crate::payload::{CONTROL_RECORD_BYTES, REPORT_RECORD_BYTES, claim_bytes, record_bytes};
use crate::proposals::{abort_key, list_commits, propose, query, retire};
use crate::reads::{Scans, get, scan, watch};
use crate::releases::start_canary;
use crate::releases::{RELEASE_RECORD_BYTES, promote, release_history, release_status, report, roll_back};
use crate::rounds::{Rounds, cancel_round, open_round, round_status, split_value, stored_evidence, submit};
use crate::traces::{read_trace, start_trace, stop_trace};
use crate::turn::Now;

#[derive(Clone, Hash)]
pub struct Parts {
    holds: Holds,
    schedule: Schedule,
    crons: Crons,
    pub branches: Branches,
    pub rounds: Rounds,
    scans: Scans,
    pub messages: Messages,
}

impl Parts {
    pub fn start(durable: &DurableState, branch_stem: Text, secrets: &mut Secrets, now: Now) -> Self {
        Self {
            holds: Holds::start(&durable.roles, now),
            schedule: Schedule::start(&durable.outbox, now),
            crons: Crons::start(&durable.outbox),
            branches: Branches::new(branch_stem),
            rounds: Rounds::new(secrets.next().short()),
            messages: Messages::new(secrets.next().short()),
            scans: Scans::new(secrets.next().short()),
        }
    }

    pub fn each(&self) -> [&dyn Part; 7] {
        let Self { holds, crons, schedule, branches, rounds, scans, messages } = self;
        [holds, crons, schedule, branches, rounds, scans, messages]
    }

    pub fn each_mut(&mut self) -> [&mut dyn Part; 7] {
        let Self { holds, crons, schedule, branches, rounds, scans, messages } = self;
        [holds, crons, schedule, branches, rounds, scans, messages]
    }

    pub fn handle(&mut self, cx: &mut Context, call: &Call, request: DomainRequest) -> Handled {
        use DomainRequest as R;
        let Self { holds, crons, schedule, branches, rounds, scans, messages } = self;
        match request {
            R::DomainGrant(params) => grant(cx, call, *params),
            R::DomainGrants(_) => list_grants(cx, call),
            R::OwnerAcquire(params) => acquire(holds, cx, call, *params),
            R::OwnerRenew(params) => renew(holds, cx, call, &params),
            R::OwnerRelease(params) => release(holds, cx, call, &params),
            R::OwnerList(_) => list_owners(holds, cx, call),
            R::StateGet(params) => get(cx, call, *params),
            R::StateScan(params) => scan(scans, cx, call, *params),
            R::StateWatch(params) => watch(scans, cx, call, *params),
            R::CommitPropose(params) => propose(rounds, cx, call, &params),
            R::CommitQuery(params) => query(cx, call, &params),
            R::CommitAbort(params) => abort_key(cx, call, &params),
            R::CommitList(params) => list_commits(cx, call, &params),
            R::EpochRetire(params) => retire(cx, call, *params),
            R::BranchBegin(params) => begin_branch(branches, cx, call, *params),
            R::BranchFind(params) => find_branch(branches, cx, call, &params),
            R::BranchGet(params) => get_in_branch(branches, cx, call, *params),
            R::BranchScan(params) => scan_in_branch(branches, cx, call, *params),
            R::BranchWrite(params) => write_in_branch(branches, cx, call, *params),
            R::BranchPrepare(params) => prepare_branch(branches, cx, call, *params),
            R::BranchCommit(params) => commit_branch(branches, rounds, cx, call, *params),
            R::BranchAbort(params) => abort_branch(branches, cx, call, &params),
            R::BranchStatus(params) => branch_status(branches, cx, call, *params),
            R::BranchWatch(params) => watch_branches(branches, cx, call, *params),
            R::EffectClaim(params) => claim(schedule, cx, call, *params),
            R::EffectExtend(params) => extend(schedule, cx, call, &params),
            R::EffectSettle(params) => settle(schedule, cx, call, &params),
            R::EffectList(params) => list_effects(schedule, cx, call, &params),
            R::EffectResolve(params) => resolve(schedule, cx, call, &params),
            R::EffectReport(params) => report_attempt(cx, call, *params),
            R::EffectGet(params) => get_effect(schedule, cx, call, *params),
            R::EffectCancel(params) => cancel(schedule, cx, call, &params),
            R::QueueLimit(params) => limit_queue(cx, call, *params),
            R::QueueSchedule(params) => schedule_cron(crons, cx, call, *params),
            R::QueueUnschedule(params) => unschedule_cron(crons, cx, call, *params),
            R::QueueList(params) => list_queues(crons, cx, call, &params),
            R::BufferAttach(params) => attach_buffer(branches, cx, call, *params),
            R::BlobStore(params) => store_blob(cx, call, *params),
            R::BlobOpen(params) => open_blob(cx, call, &params),
            R::MessageOpen(params) => open_event(messages, cx, call, &params),
            R::MessageSend(params) => send_message(messages, branches, cx, call, *params),
            R::MessageReceive(params) => receive_messages(messages, branches, cx, call, *params),
            R::MessageAck(params) => ack_messages(messages, call, &params),
            R::MessageStatus(params) => event_status(messages, cx, call, *params),
            R::RoundOpen(params) => open_round(rounds, cx, call, *params),
            R::RoundSubmit(params) => submit(rounds, cx, call, *params),
            R::RoundStatus(params) => round_status(rounds, cx, call, *params),
            R::RoundCancel(params) => cancel_round(rounds, cx, call, &params),
            R::RoundEvidence(params) => stored_evidence(cx, call, &params),
            R::RoundSplit(params) => split_value(cx, call, &params),
            R::ReleaseCanary(params) => start_canary(cx, call, *params),
            R::ReleasePromote(params) => promote(cx, call, &params),
            R::ReleaseRollback(params) => roll_back(cx, call, &params),
            R::ReleaseReport(params) => report(cx, call, &params),
            R::ReleaseStatus(params) => release_status(cx, call, &params),
            R::ReleaseHistory(params) => release_history(cx, call, &params),
            R::TraceStart(params) => start_trace(cx, call, *params),
            R::TraceStop(params) => stop_trace(cx, call, &params),
            R::TraceRead(params) => read_trace(cx, call, &params),
        }
    }

    pub fn log_bytes_wanted(&self, committer: &Committer, request: &DomainRequest) -> u64 {
        use DomainRequest as R;
        match request {
            R::CommitPropose(_) | R::BranchCommit(_) if !committer.logs_commits() => CONTROL_RECORD_BYTES,
            R::CommitPropose(params) => {
                let request = record_bytes(&params.writes, &params.effects, params.settles.len());
                request + self.rounds.log_bytes(params.evidence.as_deref())
            }
            R::BranchCommit(params) => {
                let request = record_bytes(&params.writes, &params.effects, params.settles.len());
                let evidence = self.rounds.log_bytes(params.evidence.as_deref());
                request + evidence + self.branches.log_bytes_released_by(&params.branch)
            }
            R::ReleaseCanary(_) | R::ReleasePromote(_) | R::ReleaseRollback(_) | R::ReleaseReport(_) => {
                RELEASE_RECORD_BYTES
            }
            R::DomainGrant(params) => grant_record_bytes(committer.durable(), params),
            R::EffectClaim(params) => claim_bytes(params.max.unwrap_or(1)),
            R::EffectReport(params) => {
                REPORT_RECORD_BYTES + params.result.as_ref().map_or(0, Value::size) as u64
            }
            R::QueueSchedule(params) => CONTROL_RECORD_BYTES + params.payload.size() as u64,
            R::OwnerAcquire(_)
            | R::EffectCancel(_)
            | R::QueueLimit(_)
            | R::QueueUnschedule(_)
            | R::OwnerRelease(_)
            | R::CommitAbort(_)
            | R::EpochRetire(_)
            | R::EffectSettle(_)
            | R::EffectResolve(_) => CONTROL_RECORD_BYTES,
            _ => 0,
        }
    }
}
