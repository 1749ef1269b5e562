//! A target's limits on concurrency and rate, across all its workers.

use protocol::ErrorKind::Limit;
use protocol::limits::check_size;
use protocol::{Empty, Error, QUEUES_MAX, QueueLimit, Text};

use super::schedule::Schedule;
use crate::call::Call;
use crate::context::{Context, Handled};
use crate::format::{QueueLimits, RecordBody};

pub fn limit_queue(cx: &mut Context, call: &Call, params: QueueLimit) -> Handled {
    let QueueLimit { target, concurrency, rate, .. } = params;
    cx.access(call.uid).require_manager(&target)?;
    let limits = QueueLimits { concurrency, rate: rate.map(|rate| (rate.count, rate.per_ms)) };
    let limited = &cx.durable().outbox.queues.limited;
    let earlier = limited.get(&target).map(|it| it.limits);
    if limits != earlier.unwrap_or_default() {
        check_size(
            "the queues with limits",
            limited.len() + usize::from(earlier.is_none()),
            QUEUES_MAX,
            "queues",
        )?;
        check_growth(cx, limits.bytes(), earlier.map_or(0, |it| it.bytes()))?;
        cx.append_control(RecordBody::Limits(target.clone(), limits))?;
        cx.waits.wake_claimant(&target);
    }
    cx.once_stored(Empty {})
}

/// For a record that is no commit, and replaces something that took `freed` bytes.
pub fn check_growth(cx: &Context, taken: u64, freed: u64) -> Result<(), Error> {
    if taken <= freed {
        return Ok(());
    }
    let is_disk_full = cx.terms.check_log_room(cx.committer.journal(), taken).is_err();
    let shortage = cx.terms.memory_shortage(cx.durable(), taken - freed);
    match shortage.or_else(|| is_disk_full.then(|| "the disk is full; free some space".into())) {
        Some(shortage) => Err(Limit.because(shortage).passing()),
        None => Ok(()),
    }
}

/// How many of the `wanted` claims may go now. If the rate allows fewer, a claimant is woken when it allows more.
pub fn allowance(schedule: &mut Schedule, cx: &Context, target: &Text, wanted: usize) -> usize {
    let Some(limited) = cx.durable().outbox.queues.limited.get(target) else { return wanted };
    let free =
        limited.limits.concurrency.map_or(wanted, |most| most.saturating_sub(schedule.lease_count(target)));
    let (wanted, now) = (wanted.min(free), cx.terms.now);
    // A turn that is more than a period away is from before the wall clock was set back.
    let ahead = now.unix_ms + 1..=now.unix_ms + limited.limits.rate.map_or(0, |(_, per_ms)| per_ms + 1);
    let may_go =
        |position: &usize| limited.turn_ms(*position).is_some_and(|turn_ms| !ahead.contains(&turn_ms));
    let allowed = (0..wanted).take_while(may_go).count();
    if let Some(turn_ms) = limited.turn_ms(0).filter(|_| allowed == 0 && wanted > 0) {
        schedule.throttled.insert(target.clone(), now.after(turn_ms - now.unix_ms));
    }
    allowed
}
