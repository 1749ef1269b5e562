//! Which effects can be claimed now. All of it follows from the outbox, and is rebuilt at a start.
//!
//! An effect is ready, timed (under a lease or a delay), stuck (unknown or failed), or behind another of its
//! order. Around each change to an effect it is withdrawn and placed again.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;

use protocol::{EffectStatus, Outcome, Policy, Text};

use crate::call::ConnectionId;
use crate::digest::Digest;
use crate::durable::Outbox;
use crate::format::{EffectId, EffectPhase, Intent, Unsettled};
use crate::turn::Now;

/// How long a worker that has outlived a restart has to extend its lease, where it matters that nobody joins it.
const RESTART_GRACE_MS: u64 = 1000;

#[derive(Clone, Copy, Hash)]
struct Timer {
    deadline_ms: u64,
    is_lease: bool,
    /// Whose end also ends the lease.
    connection: Option<ConnectionId>,
}

#[derive(Clone, Default, Hash)]
pub struct Schedule {
    by_key: BTreeMap<Digest, EffectId>,
    /// By target, in the order in which they go.
    ready: BTreeMap<Text, BTreeSet<(Reverse<i64>, EffectId)>>,
    timed: BTreeMap<EffectId, Timer>,
    by_deadline: BTreeSet<(u64, EffectId)>,
    by_connection: BTreeSet<(ConnectionId, EffectId)>,
    /// The leases whose workers have not come back since the restart.
    pub inherited: BTreeSet<EffectId>,
    /// By target.
    lease_counts: BTreeMap<Text, usize>,
    stuck: BTreeSet<EffectId>,
    /// By target and order. Only the front of each queue is anywhere else in the schedule.
    orders: BTreeMap<(Text, Text), VecDeque<EffectId>>,
    /// When a target whose rate has held a claim back is worth another try.
    pub throttled: BTreeMap<Text, u64>,
    /// When a finished effect is next forgotten.
    pub forgetting_ms: Option<u64>,
}

impl Schedule {
    pub fn start(outbox: &Outbox, now: Now) -> Self {
        let mut schedule =
            Self { forgetting_ms: outbox.finished.next_expiry_ms().map(|_| 0), ..Self::default() };
        for (id, effect) in outbox.after(None) {
            schedule.admit(id, effect, now);
            let limited = outbox.queues.limited.get(&effect.intent.target);
            let is_counted = limited.is_some_and(|limited| limited.limits.concurrency.is_some());
            if effect.phase == EffectPhase::Claimed && (effect.is_tied || is_counted) {
                schedule.lease(id, &effect.intent, now.after(RESTART_GRACE_MS), None);
                schedule.inherited.insert(id);
            }
        }
        schedule
    }

    /// Takes in effects in commit order.
    pub fn admit(&mut self, id: EffectId, effect: &Unsettled, now: Now) {
        self.by_key.insert(effect.intent.key, id);
        if let Some(order) = order_of(&effect.intent) {
            let queue = self.orders.entry(order).or_default();
            queue.push_back(id);
            if queue.len() > 1 {
                return;
            }
        }
        self.place(id, effect, now);
    }

    /// Puts an effect that has no lease where its phase and policy say.
    pub fn place(&mut self, id: EffectId, effect: &Unsettled, now: Now) {
        let is_manual = effect.intent.policy == Policy::Manual;
        let is_stuck = match effect.phase {
            EffectPhase::Settled { outcome: Outcome::Failed, .. }
            | EffectPhase::Resolved(Outcome::Failed) => true,
            EffectPhase::Claimed | EffectPhase::Settled { outcome: Outcome::Unknown, .. } if is_manual => {
                true
            }
            EffectPhase::Claimed | EffectPhase::Settled { .. } => effect.is_out_of_attempts(),
            _ => false,
        };
        if is_stuck {
            self.stuck.insert(id);
            return;
        }
        let (due_ms, delay_ms) = match effect.phase {
            EffectPhase::Settled { unix_ms, delay_ms, .. } => (unix_ms + delay_ms, delay_ms),
            EffectPhase::Committed => (effect.due_ms, effect.intent.delay_ms),
            _ => (0, 0),
        };
        // A wall clock that was set back must not lengthen the delay.
        match due_ms.saturating_sub(now.unix_ms).min(delay_ms) {
            0 => self.offer(id, &effect.intent),
            left_ms => {
                self.time(id, Timer { deadline_ms: now.after(left_ms), is_lease: false, connection: None })
            }
        }
    }

    pub fn lease(
        &mut self,
        id: EffectId,
        intent: &Intent,
        deadline_ms: u64,
        connection: Option<ConnectionId>,
    ) {
        self.withdraw(id, intent);
        self.time(id, Timer { deadline_ms, is_lease: true, connection });
        *self.lease_counts.entry(intent.target.clone()).or_default() += 1;
    }

    fn time(&mut self, id: EffectId, timer: Timer) {
        self.timed.insert(id, timer);
        self.by_deadline.insert((timer.deadline_ms, id));
        self.by_connection.extend(timer.connection.map(|connection| (connection, id)));
    }

    pub fn withdraw(&mut self, id: EffectId, intent: &Intent) {
        if let Some(Timer { deadline_ms, is_lease, connection }) = self.timed.remove(&id) {
            self.by_deadline.remove(&(deadline_ms, id));
            self.inherited.remove(&id);
            connection.into_iter().for_each(|connection| _ = self.by_connection.remove(&(connection, id)));
            match self.lease_counts.get_mut(&intent.target).filter(|_| is_lease) {
                Some(1) => _ = self.lease_counts.remove(&intent.target),
                Some(count) => *count -= 1,
                None => {}
            }
        } else if !self.stuck.remove(&id)
            && let Some(ready) = self.ready.get_mut(&intent.target)
            && ready.remove(&(Reverse(intent.priority), id))
            && ready.is_empty()
        {
            self.ready.remove(&intent.target);
        }
    }

    /// Forgets an effect that is acknowledged or cancelled. Returns the next of its order, if that may go now.
    pub fn remove(&mut self, id: EffectId, intent: &Intent, outbox: &Outbox, now: Now) -> Option<EffectId> {
        self.withdraw(id, intent);
        self.by_key.remove(&intent.key);
        let order = order_of(intent)?;
        let queue = self.orders.get_mut(&order).expect("an ordered effect is in its queue");
        let position = queue.binary_search(&id).expect("an ordered effect is in its queue");
        queue.remove(position);
        let Some(&next) = queue.front() else {
            self.orders.remove(&order);
            return None;
        };
        // After a restore, one that was never at the front can be in doubt.
        (position == 0).then_some(next).inspect(|&next| {
            self.place(next, outbox.get(next).expect("only unsettled effects are scheduled"), now);
        })
    }

    /// Ends a lease or a delay.
    pub fn expire(&mut self, id: EffectId, effect: &Unsettled, now: Now) {
        self.withdraw(id, &effect.intent);
        match effect.phase {
            EffectPhase::Claimed => self.place(id, effect, now),
            _ => self.offer(id, &effect.intent),
        }
    }

    /// The lease or delay that ends first.
    pub fn first_timed(&self) -> Option<(u64, EffectId)> {
        self.by_deadline.first().copied()
    }

    pub fn first_tied_to(&self, connection: ConnectionId) -> Option<EffectId> {
        let &(found, id) = self.by_connection.range((connection, EffectId::default())..).next()?;
        (found == connection).then_some(id)
    }

    pub fn ready(&self, target: &str) -> impl Iterator<Item = EffectId> {
        self.ready.get(target).into_iter().flatten().map(|(_, id)| *id)
    }

    /// Whether it is ready, or would be but for a delay.
    pub fn is_free(&self, id: EffectId, intent: &Intent) -> bool {
        let is_ready = |ready: &BTreeSet<_>| ready.contains(&(Reverse(intent.priority), id));
        self.timed
            .get(&id)
            .map_or_else(|| self.ready.get(&intent.target).is_some_and(is_ready), |it| !it.is_lease)
    }

    pub fn lease_count(&self, target: &str) -> usize {
        self.lease_counts.get(target).copied().unwrap_or(0)
    }

    pub fn find(&self, key: Digest) -> Option<EffectId> {
        self.by_key.get(&key).copied()
    }

    pub fn stuck_after(&self, start: Bound<EffectId>) -> impl Iterator<Item = EffectId> {
        self.stuck.range((start, Bound::Unbounded)).copied()
    }

    pub fn timed_after(&self, start: Bound<EffectId>) -> impl Iterator<Item = EffectId> {
        self.timed.range((start, Bound::Unbounded)).map(|(id, _)| *id)
    }

    pub fn status(&self, id: EffectId, effect: &Unsettled) -> EffectStatus {
        match effect.phase {
            EffectPhase::Cancelled => EffectStatus::Cancelled,
            EffectPhase::Settled { outcome: Outcome::Acknowledged, .. }
            | EffectPhase::Resolved(Outcome::Acknowledged) => EffectStatus::Acknowledged,
            EffectPhase::Settled { outcome: Outcome::Failed, .. }
            | EffectPhase::Resolved(Outcome::Failed) => EffectStatus::Failed,
            EffectPhase::Settled { outcome: Outcome::Retry, .. } if self.stuck.contains(&id) => {
                EffectStatus::Failed
            }
            _ if self.stuck.contains(&id) => EffectStatus::Unknown,
            EffectPhase::Claimed if self.timed.contains_key(&id) => EffectStatus::Delivering,
            _ => EffectStatus::Pending,
        }
    }

    fn offer(&mut self, id: EffectId, intent: &Intent) {
        self.ready.entry(intent.target.clone()).or_default().insert((Reverse(intent.priority), id));
    }
}

fn order_of(intent: &Intent) -> Option<(Text, Text)> {
    intent.order.as_ref().map(|order| (intent.target.clone(), order.clone()))
}
