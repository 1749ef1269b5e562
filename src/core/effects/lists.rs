//! Showing effects, limits and schedules.

use std::ops::Bound;

use protocol::ErrorKind::{Invalid, NotFound};
use protocol::limits::wire_size;
use protocol::{EffectGet, EffectInfo, EffectList, EffectStatus, Effects, Error, LimitInfo, Page};
use protocol::{QueueList, Queues, Rate, ScheduleInfo, Text, Value};

use super::crons::Crons;
use super::schedule::Schedule;
use crate::call::Call;
use crate::commit::parse_effect_id;
use crate::context::{Context, Handled};
use crate::digest::Digest;
use crate::format::{EffectId, EffectPhase, Intent, Report, Unsettled};
use crate::waits::Waiting;

/// What an effect takes in a reply, beyond its values, its error and its order.
pub const EFFECT_WIRE_BYTES: usize = 640;
/// How many effects one request looks through, so that a long backlog cannot stall the shard.
const SEARCHED_MAX: usize = 16_384;

pub fn unsettled<'a>(cx: &'a Context, id: EffectId) -> &'a Unsettled {
    cx.durable().outbox.get(id).expect("the schedule and current claims name only unsettled effects")
}

/// An effect that the caller may see. It may have finished.
pub fn find<'a>(
    schedule: &Schedule,
    cx: &'a Context,
    call: &Call,
    key: &str,
) -> Result<(EffectId, &'a Unsettled), Error> {
    let access = cx.access(call.uid);
    access.require_inspector()?;
    let key = Digest::from_hex(key).unwrap_or_default();
    let found = schedule
        .find(key)
        .map(|id| (id, unsettled(cx, id)))
        .or_else(|| cx.durable().outbox.finished.find(key));
    let gone = || {
        NotFound
            .because(format_args!("no effect has the key {key}; one that has ended is kept only for a time"))
    };
    let (id, effect) = found.ok_or_else(gone)?;
    if !access.may_inspect(&effect.intent.target) {
        access.require_target(&effect.intent.target)?;
    }
    Ok((id, effect))
}

pub fn get_effect(schedule: &Schedule, cx: &Context, call: &Call, params: EffectGet) -> Handled {
    let (id, effect) = find(schedule, cx, call, &params.effect_key)?;
    let status = schedule.status(id, effect);
    if params.wait_ms > 0 && matches!(status, EffectStatus::Pending | EffectStatus::Delivering) {
        return cx.wait(Waiting::EffectEnd(params, id));
    }
    cx.once_stored(describe(id, effect, status, true))
}

pub fn list_effects(schedule: &Schedule, cx: &Context, call: &Call, params: &EffectList) -> Handled {
    cx.access(call.uid).require_inspector()?;
    let parse = |cursor: &Text| {
        parse_effect_id(&mut cursor.split('-'))
            .ok_or_else(|| Invalid.because("`cursor` is not from `effect.list`"))
    };
    let after = params.cursor.as_ref().map(parse).transpose()?;
    let (outbox, start) = (&cx.durable().outbox, after.map_or(Bound::Unbounded, Bound::Excluded));
    let with_effect = |id| (id, unsettled(cx, id));
    let candidates: Box<dyn Iterator<Item = (EffectId, &Unsettled)>> = match params.status {
        Some(EffectStatus::Unknown | EffectStatus::Failed) => {
            Box::new(schedule.stuck_after(start).map(with_effect))
        }
        Some(EffectStatus::Delivering) => Box::new(schedule.timed_after(start).map(with_effect)),
        Some(EffectStatus::Acknowledged | EffectStatus::Cancelled) => Box::new(outbox.finished.after(start)),
        Some(EffectStatus::Pending) | None => Box::new(outbox.after(after)),
    };
    let (mut page, mut effects, mut last) = (Page::new(params.limit), Vec::new(), EffectId::default());
    for (searched, (id, effect)) in candidates.enumerate() {
        let (target, status) = (&effect.intent.target, schedule.status(id, effect));
        let is_wanted = params.status.is_none_or(|wanted| wanted == status)
            && params.target.as_ref().is_none_or(|wanted| wanted == target)
            && cx.access(call.uid).may_inspect(target);
        let info = is_wanted.then(|| describe(id, effect, status, params.values));
        if searched == SEARCHED_MAX || info.as_ref().is_some_and(|info| !page.admit(wire_bytes(info))) {
            let cursor = Some(format!("{}-{}", last.index, last.position).into());
            return cx.once_stored(Effects { effects, more: true, cursor });
        }
        effects.extend(info);
        last = id;
    }
    cx.once_stored(Effects { effects, more: false, cursor: None })
}

fn wire_bytes(EffectInfo { order, error, payload, result, .. }: &EffectInfo) -> usize {
    let texts = order.iter().chain(error).map(|text| wire_size(text));
    EFFECT_WIRE_BYTES + texts.chain(payload.iter().chain(result).map(Value::wire_size)).sum::<usize>()
}

fn describe(id: EffectId, effect: &Unsettled, status: EffectStatus, with_values: bool) -> EffectInfo {
    let Intent { key, name, target, payload, policy, order, compensates, priority, .. } = &*effect.intent;
    let Report { result, error } = effect.report.as_deref().cloned().unwrap_or_default();
    let has_ended = matches!(status, EffectStatus::Acknowledged | EffectStatus::Cancelled);
    let is_abandoned = effect.phase == EffectPhase::Claimed && status != EffectStatus::Delivering;
    EffectInfo {
        effect_key: key.to_text(),
        status,
        index: id.index,
        name: name.clone(),
        target: target.clone(),
        policy: *policy,
        order: order.clone(),
        compensates: compensates.clone(),
        attempts: effect.attempts(),
        priority: *priority,
        due_ms: effect.due_ms,
        time_ms: effect.unix_ms,
        error: error.or_else(|| is_abandoned.then(|| "its worker died or lost its lease".into())),
        payload: (with_values && !has_ended).then(|| payload.clone()),
        result: result.filter(|_| with_values && has_ended),
    }
}

pub fn list_queues(crons: &Crons, cx: &Context, call: &Call, params: &QueueList) -> Handled {
    cx.access(call.uid).require_inspector()?;
    let is_wanted = |target: &Text| {
        params.target.as_ref().is_none_or(|wanted| wanted == target)
            && cx.access(call.uid).may_inspect(target)
    };
    let queues = &cx.durable().outbox.queues;
    let limits =
        queues.limited.iter().filter(|(target, _)| is_wanted(target)).map(|(target, it)| LimitInfo {
            target: target.clone(),
            concurrency: it.limits.concurrency,
            rate: it.limits.rate.map(|(count, per_ms)| Rate { count, per_ms }),
        });
    let schedules =
        queues.crons.iter().filter(|(name, _)| is_wanted(&name.0)).map(|(name, (cron, _))| ScheduleInfo {
            target: name.0.clone(),
            name: name.1.clone(),
            cron: cron.pattern.clone(),
            time_zone: cron.time_zone.clone(),
            next_ms: crons.next_ms(name),
        });
    cx.once_stored(Queues { limits: limits.collect(), schedules: schedules.collect() })
}
