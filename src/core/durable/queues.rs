//! The limits and the schedules of a domain's targets.

use std::sync::Arc;

use imbl::{OrdMap, Vector};
use protocol::Text;
use protocol::view::Sink;

use crate::digest::{Digest, Transcript};
use crate::format::{Cron, CronName, Intent, Malformed, QueueLimits};

#[derive(Clone, Default, Hash)]
pub struct Limited {
    pub limits: QueueLimits,
    /// Of the latest claims, as many as its rate allows in a period.
    pub claim_times: Vector<u64>,
}

impl Limited {
    /// When a claim may go that follows `ahead` others, which are not yet counted. `None` until they are.
    pub fn turn_ms(&self, ahead: usize) -> Option<u64> {
        let Some((count, per_ms)) = self.limits.rate else { return Some(0) };
        match (self.claim_times.len() + ahead).checked_sub(count) {
            // Times are cut to the millisecond.
            Some(replaced) => self.claim_times.get(replaced).map(|unix_ms| unix_ms + per_ms + 1),
            None => Some(0),
        }
    }

    fn trim(&mut self) {
        while self.claim_times.len() > self.limits.rate.map_or(0, |(count, _)| count) {
            self.claim_times.pop_front();
        }
    }
}

#[derive(Clone, Default, Hash)]
pub struct Queues {
    pub limited: OrdMap<Text, Limited>,
    /// Each with the time up to which it has fired.
    pub crons: OrdMap<CronName, (Arc<Cron>, u64)>,
    bytes: u64,
}

impl Queues {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn limit(&mut self, target: Text, limits: QueueLimits, claim_times: Vec<u64>) {
        let earlier = self.limited.remove(&target).inspect(|earlier| self.bytes -= earlier.limits.bytes());
        if limits != QueueLimits::default() {
            let mut limited = Limited { limits, ..earlier.unwrap_or_default() };
            limited.claim_times.extend(claim_times);
            limited.trim();
            self.bytes += limits.bytes();
            self.limited.insert(target, limited);
        }
    }

    pub(crate) fn count_claim(&mut self, target: &str, unix_ms: u64) {
        if let Some(limited) = self.limited.get_mut(target) {
            limited.claim_times.push_back(unix_ms);
            limited.trim();
        }
    }

    /// One that keeps its ticks still owes those that it has not fired.
    pub(crate) fn schedule(&mut self, name: CronName, cron: Option<Arc<Cron>>, unix_ms: u64) {
        let earlier = self.crons.remove(&name).inspect(|(earlier, _)| self.bytes -= earlier.bytes());
        let Some(cron) = cron else { return };
        let fired_ms = match earlier {
            Some((it, fired_ms)) if (&it.pattern, &it.time_zone) == (&cron.pattern, &cron.time_zone) => {
                fired_ms
            }
            Some((_, fired_ms)) => fired_ms.max(unix_ms),
            None => unix_ms,
        };
        self.bytes += cron.bytes();
        self.crons.insert(name, (cron, fired_ms));
    }

    /// Its effect's key depends on the tick alone, so it is the same when a restored domain fires that again.
    pub(crate) fn tick(&mut self, seed: Digest, name: CronName, tick_ms: u64) -> Result<Intent, Malformed> {
        let unknown = || Malformed("a tick names no schedule".into());
        let (cron, fired_ms) = self.crons.get_mut(&name).ok_or_else(unknown)?;
        *fired_ms = tick_ms;
        let (target, name) = name;
        Ok(Intent {
            key: Transcript::new(b'T').digest(seed).text(&target).text(&name).number(tick_ms).finish(),
            name,
            target,
            payload: cron.payload.clone(),
            policy: cron.policy,
            order: None,
            compensates: None,
            delay_ms: 0,
            priority: cron.priority,
            keep_ms: cron.keep_ms,
        })
    }
}
