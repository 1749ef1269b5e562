//! The requests that take an effect from its commit to its end.
//!
//! An effect can be claimed as soon as it is decided. The claim's record follows the commit's in the log, and is
//! flushed before it is answered: so no effect leaves early, and a waiting worker shares the commit's flush.

use itertools::Either;
use protocol::ErrorKind::{BadState, NotFound};
use protocol::{Action, Capability, Claimed, Claims, EffectCancel, EffectClaim, EffectExtend, EffectReport};
use protocol::{EffectResolve, EffectSettle, EffectStatus, Empty, Error, Outcome, Page, Policy, Text};

use super::limits::{allowance, check_growth};
use super::lists::{EFFECT_WIRE_BYTES, find, unsettled};
use super::schedule::Schedule;
use crate::call::{Call, ConnectionId};
use crate::commit::{Claim, OutboxChange, superseded};
use crate::context::{Context, Handled, Part, at_once};
use crate::format::{EffectId, EffectPhase, Holder, Intent, RecordBody, Report, Unsettled};
use crate::trace::effect_changed;
use crate::waits::{Topic, Waiting};

const LEASE_MS_DEFAULT: u64 = 30_000;
const BACKOFF_MS_FIRST: u64 = 500;
const BACKOFF_MS_MAX: u64 = 600_000;
/// Finished effects take at most this part of the domain's quota of memory.
const FINISHED_SHARE: u64 = 16;

/// Doubles with each attempt. Its upper half is spread by the effect's key, so that a backlog does not return
/// all at once.
fn backoff_ms(effect: &Unsettled) -> u64 {
    let ceiling = (BACKOFF_MS_FIRST << effect.claims.saturating_sub(1).min(20)).min(BACKOFF_MS_MAX);
    ceiling / 2 + effect.intent.key.short() % (ceiling / 2)
}

pub fn claim(schedule: &mut Schedule, cx: &mut Context, call: &Call, params: EffectClaim) -> Handled {
    let target = params.target.clone();
    let handled = lease_ready(schedule, cx, call, params);
    if schedule.ready(&target).next().is_some() && allowance(schedule, cx, &target, 1) > 0 {
        cx.waits.wake_claimant(&target);
    }
    handled
}

fn lease_ready(schedule: &mut Schedule, cx: &mut Context, call: &Call, params: EffectClaim) -> Handled {
    cx.access(call.uid).require_target(&params.target)?;
    let mut page = Page::new(Some(allowance(schedule, cx, &params.target, params.max.unwrap_or(1))));
    let ready = match params.index {
        Some(index) => {
            let (id, intent) = first_of_commit(cx, index, Some(&params.target))?;
            Either::Left(schedule.is_free(id, intent).then_some(id).into_iter())
        }
        None => Either::Right(schedule.ready(&params.target)),
    };
    let ready = ready
        .map(|id| (id, unsettled(cx, id)))
        .take_while(|(_, effect)| page.admit(EFFECT_WIRE_BYTES + effect.intent.payload.wire_size()));
    let (ids, effects): (Vec<_>, Vec<_>) = ready.map(|(id, effect)| (id, offer(cx, id, effect))).unzip();
    if ids.is_empty() {
        return if params.wait_ms > 0 {
            cx.wait(Waiting::Claim(params))
        } else {
            cx.once_stored(Claims { effects })
        };
    }
    cx.append_control(match params.attempts_max {
        attempts_max if params.tied => {
            RecordBody::TiedClaim(ids.clone(), attempts_max, cx.terms.roster.holder(call).map(Into::into))
        }
        Some(attempts_max) => RecordBody::LimitedClaim(ids.clone(), attempts_max),
        None => RecordBody::Claim(ids.clone()),
    })?;
    ids.into_iter().for_each(|id| lease(schedule, cx, call, id, params.lease_ms.unwrap_or(LEASE_MS_DEFAULT)));
    cx.once_stored(Claims { effects })
}

fn first_of_commit<'a>(
    cx: &'a Context,
    index: u64,
    target: Option<&Text>,
) -> Result<(EffectId, &'a Intent), Error> {
    let id = EffectId { index, position: 0 };
    let intent = cx.durable().outbox.get(id).map(|effect| &*effect.intent);
    let found = intent
        .filter(|intent| target.is_none_or(|target| *target == intent.target))
        .map(|intent| (id, intent));
    found.ok_or_else(|| {
        NotFound.because(format_args!("the first effect of commit {index} has ended, or there is none"))
    })
}

fn offer(cx: &Context, id: EffectId, effect: &Unsettled) -> Claimed {
    let (intent, number) = (&*effect.intent, effect.claims.saturating_add(1));
    let is_in_doubt =
        matches!(effect.phase, EffectPhase::Claimed | EffectPhase::Settled { outcome: Outcome::Unknown, .. });
    Claimed {
        effect_key: intent.key.to_text(),
        claim: Claim { effect: id, number }.to_text(cx.settings()),
        index: id.index,
        name: intent.name.clone(),
        payload: intent.payload.clone(),
        attempt: effect.attempts().saturating_add(1),
        action: if is_in_doubt && intent.policy == Policy::QueryBeforeRetry {
            Action::Query
        } else {
            Action::Deliver
        },
        policy: intent.policy,
        compensates: intent.compensates.clone(),
        due_ms: effect.due_ms,
        kept: intent.keep_ms > 0,
    }
}

fn lease(schedule: &mut Schedule, cx: &Context, call: &Call, id: EffectId, lease_ms: u64) {
    let effect = unsettled(cx, id);
    schedule.lease(
        id,
        &effect.intent,
        cx.terms.now.after(lease_ms),
        effect.is_tied.then_some(call.connection),
    );
}

pub fn extend(schedule: &mut Schedule, cx: &mut Context, call: &Call, params: &EffectExtend) -> Handled {
    lease(schedule, cx, call, read_current_claim(cx, call.uid, &params.claim)?, params.lease_ms);
    at_once(Empty {})
}

/// A result that finds no room must not keep its effect from ending, which is what frees room.
pub fn report_attempt(cx: &mut Context, call: &Call, params: EffectReport) -> Handled {
    let id = read_current_claim(cx, call.uid, &params.claim)?;
    let result = params.result.filter(|_| unsettled(cx, id).intent.keep_ms > 0);
    let mut report = Report { result, error: params.error };
    if report.result.is_some() && check_growth(cx, report.bytes(), unsettled(cx, id).bytes()).is_err() {
        report = Report { result: None, error: Some("there was no room for its result".into()) };
    }
    cx.append_control(RecordBody::Report(id, report))?;
    cx.once_stored(Empty {})
}

pub fn settle(schedule: &mut Schedule, cx: &mut Context, call: &Call, params: &EffectSettle) -> Handled {
    let (claim, outcome) = (read_claim(cx, call.uid, &params.claim)?, params.outcome);
    let effect = cx.durable().outbox.get(claim.effect);
    if let Some(effect) = effect.filter(|effect| claim.is_latest_of(effect)) {
        let delay_ms = params.delay_ms.unwrap_or_else(|| backoff_ms(effect));
        let body =
            RecordBody::Settle { effect: claim.effect, outcome, delay_ms, uncounted: params.uncounted };
        return conclude(schedule, cx, claim.effect, body);
    }
    let is_repeat = match effect {
        Some(&Unsettled { claims, phase: EffectPhase::Settled { outcome: earlier, .. }, .. }) => {
            (claims, earlier) == (claim.number, outcome)
        }
        Some(_) => false,
        None => {
            outcome == Outcome::Acknowledged
                && cx.durable().outbox.was_acknowledged_by(claim.effect, claim.number)
        }
    };
    if is_repeat { cx.once_stored(Empty {}) } else { Err(superseded()) }
}

pub fn resolve(schedule: &mut Schedule, cx: &mut Context, call: &Call, params: &EffectResolve) -> Handled {
    cx.require(call, Capability::Deliver)?;
    let (id, effect) = find(schedule, cx, call, &params.effect_key)?;
    cx.access(call.uid).require_target(&effect.intent.target)?;
    match schedule.status(id, effect) {
        EffectStatus::Unknown | EffectStatus::Failed => {
            conclude(schedule, cx, id, RecordBody::Resolve { effect: id, outcome: params.outcome })
        }
        status => Err(BadState.because(format_args!("the effect is {status}, not unknown or failed"))),
    }
}

pub fn cancel(schedule: &mut Schedule, cx: &mut Context, call: &Call, params: &EffectCancel) -> Handled {
    let is_producer = cx.access(call.uid).is_producer();
    if !is_producer {
        cx.require(call, Capability::Deliver)?;
    }
    let key = match params.index {
        Some(index) => first_of_commit(cx, index, None)?.1.key.to_text(),
        None => params.effect_key.clone().unwrap_or_default(),
    };
    let (id, effect) = find(schedule, cx, call, &key)?;
    if !is_producer {
        cx.access(call.uid).require_target(&effect.intent.target)?;
    }
    match schedule.status(id, effect) {
        EffectStatus::Acknowledged => Err(BadState.because("the effect is acknowledged, so it is too late")),
        EffectStatus::Cancelled => cx.once_stored(Empty {}),
        _ => conclude(schedule, cx, id, RecordBody::Cancel(id)),
    }
}

fn conclude(schedule: &mut Schedule, cx: &mut Context, id: EffectId, body: RecordBody) -> Handled {
    let intent = unsettled(cx, id).intent.clone();
    cx.append_control(body)?;
    match cx.durable().outbox.get(id) {
        Some(effect) => {
            schedule.withdraw(id, &intent);
            schedule.place(id, effect, cx.terms.now);
            wake(schedule, cx, id, &intent.target);
        }
        None => remove(schedule, cx, id, &intent),
    }
    cx.once_stored(Empty {})
}

fn remove(schedule: &mut Schedule, cx: &mut Context, id: EffectId, intent: &Intent) {
    if let Some(next) = schedule.remove(id, intent, &cx.durable().outbox, cx.terms.now) {
        cx.waits.wake(&Topic::Effect(next));
    }
    if intent.keep_ms > 0 {
        schedule.forgetting_ms = Some(0);
    }
    wake(schedule, cx, id, &intent.target);
}

/// After a change to an effect, which may also have freed a place under its target's limit.
fn wake(schedule: &Schedule, cx: &mut Context, id: EffectId, target: &Text) {
    cx.waits.wake(&Topic::Effect(id));
    if schedule.ready(target).next().is_some() {
        cx.waits.wake_claimant(target);
    }
}

fn expire(schedule: &mut Schedule, cx: &mut Context, id: EffectId) {
    let effect = unsettled(cx, id);
    schedule.expire(id, effect, cx.terms.now);
    let (intent, status) = (effect.intent.clone(), schedule.status(id, effect));
    cx.committer.tracer.0.record_all(|_| [effect_changed(id, &intent, status)]);
    cx.durable().work.add(1, 0);
    wake(schedule, cx, id, &intent.target);
}

fn read_claim(cx: &Context, uid: u32, text: &str) -> Result<Claim, Error> {
    cx.access(uid).require_claim_scope(text)?;
    Claim::parse(text, cx.settings()).ok_or_else(|| NotFound.because("this domain made no such claim"))
}

fn read_current_claim(cx: &Context, uid: u32, text: &str) -> Result<EffectId, Error> {
    let claim = read_claim(cx, uid, text)?;
    if claim.is_current(&cx.durable().outbox) { Ok(claim.effect) } else { Err(superseded()) }
}

/// Returns when there is next one to forget.
fn forget_finished(cx: &mut Context) -> Option<u64> {
    loop {
        let (finished, now) = (&cx.durable().outbox.finished, cx.terms.now);
        let expiry_ms = finished.next_expiry_ms()?;
        if expiry_ms > now.unix_ms && finished.bytes() <= cx.terms.limits.memory_bytes / FINISHED_SHARE {
            return Some(now.towards(expiry_ms));
        }
        if cx.durable().work.is_slice_spent() {
            return Some(0);
        }
        cx.durable().work.add(1, 0);
        cx.committer.forget_finished();
    }
}

impl Part for Schedule {
    fn tick(&mut self, cx: &mut Context) {
        let now_ms = cx.terms.now.monotonic_ms;
        while let Some((_, id)) = self.first_timed().filter(|first| first.0 <= now_ms)
            && !cx.durable().work.is_slice_spent()
        {
            expire(self, cx, id);
        }
        for (target, _) in self.throttled.extract_if(.., |_, deadline_ms| *deadline_ms <= now_ms) {
            cx.waits.wake_claimant(&target);
        }
        if self.forgetting_ms.is_some_and(|deadline_ms| deadline_ms <= now_ms) {
            self.forgetting_ms = forget_finished(cx);
        }
    }

    fn next_deadline_ms(&self) -> Option<u64> {
        let timed = self.first_timed().map(|first| first.0);
        self.throttled.values().copied().chain(timed).chain(self.forgetting_ms).min()
    }

    fn disconnect(&mut self, cx: &mut Context, connection: ConnectionId) {
        while let Some(id) = self.first_tied_to(connection) {
            expire(self, cx, id);
        }
    }

    fn bury(&mut self, cx: &mut Context, is_dead: &mut dyn FnMut(&Holder) -> bool) {
        let is_orphan = |id: &EffectId| unsettled(cx, *id).holder.as_deref().is_some_and(&mut *is_dead);
        let orphans: Vec<_> = self.inherited.iter().copied().filter(is_orphan).collect();
        orphans.into_iter().for_each(|id| expire(self, cx, id));
    }

    fn catch_up(&mut self, cx: &mut Context) {
        while let Some(change) = cx.committer.outbox_changes.pop_front() {
            match change {
                OutboxChange::Added(id) => {
                    let effect = cx
                        .committer
                        .durable()
                        .outbox
                        .get(id)
                        .expect("it cannot be claimed before it is scheduled");
                    self.admit(id, effect, cx.terms.now);
                    cx.waits.wake_claimant(&effect.intent.target);
                }
                OutboxChange::Acknowledged(id, intent) => remove(self, cx, id, &intent),
            }
        }
    }
}
