//! The numbers that no sound record or image exceeds. A checksum shows only that nobody changed one since.

use protocol::limits::{DURATION_MS_MAX, LIST_ITEMS_MAX};

use super::image::{EffectPhase, Unsettled};
use super::items::Malformed;
use super::record::{Intent, QueueLimits, Record, RecordBody, Role};

/// Of an index, a generation or a time. It leaves room to count on, and the top bit for the ledger.
pub const COUNT_MAX: u64 = 1 << 62;

pub const GRANTS_MAX: usize = 4096;
pub const ROLES_MAX: u32 = 16_384;

pub fn at_most(what: &str, number: u64, max: u64) -> Result<(), Malformed> {
    if number <= max {
        Ok(())
    } else {
        Err(Malformed(format!("{what} is {number}, and cannot be over {max}")))
    }
}

pub fn check_record(record: &Record) -> Result<(), Malformed> {
    at_most("an index", record.index, COUNT_MAX)?;
    at_most("a time", record.unix_ms, COUNT_MAX)?;
    match &record.body {
        RecordBody::Owner(_, role) => check_role(role),
        RecordBody::Settle { delay_ms, .. } => check_delay(*delay_ms),
        RecordBody::Commit(_, commit) => commit.effects.iter().try_for_each(|intent| check_intent(intent)),
        RecordBody::Limits(_, limits) => check_limits(limits, &[]),
        RecordBody::Cron(_, Some(cron)) => check_delay(cron.keep_ms),
        RecordBody::Tick(_, tick_ms) => at_most("a time", *tick_ms, COUNT_MAX),
        _ => Ok(()),
    }
}

pub fn check_role(role: &Role) -> Result<(), Malformed> {
    at_most("a generation", role.generation, COUNT_MAX)?;
    at_most("a role's `ttl_ms`", role.ttl_ms.unwrap_or(0), DURATION_MS_MAX)
}

pub fn check_effect(effect: &Unsettled) -> Result<(), Malformed> {
    if let EffectPhase::Settled { unix_ms, delay_ms, .. } = effect.phase {
        at_most("a time", unix_ms, COUNT_MAX)?;
        check_delay(delay_ms)?;
    }
    at_most("a time", effect.unix_ms.max(effect.due_ms), COUNT_MAX + DURATION_MS_MAX)?;
    check_intent(&effect.intent)
}

pub fn check_limits(limits: &QueueLimits, claim_times: &[u64]) -> Result<(), Malformed> {
    let (count, per_ms) = limits.rate.unwrap_or_default();
    at_most("a rate's count", count as u64, LIST_ITEMS_MAX as u64)?;
    claim_times.iter().try_for_each(|&unix_ms| at_most("a time", unix_ms, COUNT_MAX))?;
    check_delay(per_ms)
}

fn check_intent(intent: &Intent) -> Result<(), Malformed> {
    check_delay(intent.delay_ms.max(intent.keep_ms))
}

pub fn check_delay(delay_ms: u64) -> Result<(), Malformed> {
    at_most("an effect's delay", delay_ms, DURATION_MS_MAX)
}
