//! Committed effects, until each is acknowledged.

use std::ops::Bound;
use std::sync::Arc;

use imbl::OrdMap;
use protocol::Outcome;

use super::finished::Finished;
use super::queues::Queues;
use crate::format::{EffectId, EffectPhase, Holder, Intent, Malformed, Report, Unsettled};
use crate::state::Mentions;

/// How many acknowledged effects with a losing claim are remembered, so that such a claim is refused.
const CONTESTED_MAX: usize = 65_536;

#[derive(Clone, Default, Hash)]
pub struct Outbox {
    effects: OrdMap<EffectId, Unsettled>,
    /// The number of the claim that acknowledged each, or 0 if it was resolved or cancelled.
    pub(crate) contested: OrdMap<EffectId, u32>,
    pub mentions: Mentions,
    pub finished: Finished,
    pub queues: Queues,
    bytes: u64,
}

impl Outbox {
    pub fn count(&self) -> u64 {
        self.effects.len() as u64
    }

    /// Without the finished effects, which can be evicted.
    pub fn bytes(&self) -> u64 {
        self.bytes + self.queues.bytes()
    }

    pub fn get(&self, id: EffectId) -> Option<&Unsettled> {
        self.effects.get(&id)
    }

    pub fn after(&self, id: Option<EffectId>) -> impl Iterator<Item = (EffectId, &Unsettled)> {
        let start = id.map_or(Bound::Unbounded, Bound::Excluded);
        self.effects.range((start, Bound::Unbounded)).map(|(id, effect)| (*id, effect))
    }

    pub fn of_commit(&self, index: u64) -> impl Iterator<Item = (EffectId, &Unsettled)> {
        let positions = EffectId { index, position: 0 }..=EffectId { index, position: u16::MAX };
        self.effects.range(positions).map(|(id, effect)| (*id, effect))
    }

    /// For an effect that is gone: whether it may have been this claim that acknowledged it.
    pub fn was_acknowledged_by(&self, id: EffectId, claim: u32) -> bool {
        self.contested.get(&id).is_none_or(|&winner| winner == claim)
    }

    /// Their delays count from `unix_ms`.
    pub(crate) fn add(&mut self, index: u64, unix_ms: u64, intents: impl IntoIterator<Item = Arc<Intent>>) {
        for (intent, position) in intents.into_iter().zip(0..=u16::MAX) {
            let effect = Unsettled {
                due_ms: unix_ms + intent.delay_ms,
                unix_ms,
                intent,
                claims: 0,
                phase: EffectPhase::Committed,
                uncounted: 0,
                attempts_max: None,
                is_tied: false,
                holder: None,
                report: None,
            };
            self.insert(EffectId { index, position }, effect);
        }
    }

    pub(crate) fn insert(&mut self, id: EffectId, effect: Unsettled) {
        self.bytes += effect.bytes();
        self.mentions.add(&effect.intent.payload);
        self.effects.insert(id, effect);
    }

    pub(crate) fn claim(
        &mut self,
        ids: Vec<EffectId>,
        attempts_max: Option<u32>,
        is_tied: bool,
        holder: Option<Arc<Holder>>,
        unix_ms: u64,
    ) -> Result<(), Malformed> {
        for id in ids {
            let effect = self.effects.get_mut(&id).ok_or_else(|| unknown(id))?;
            effect.claims = effect.claims.saturating_add(1);
            (effect.phase, effect.attempts_max) = (EffectPhase::Claimed, attempts_max);
            (effect.is_tied, effect.holder, effect.unix_ms) = (is_tied, holder.clone(), unix_ms);
            self.bytes -= effect.report.take().as_deref().map_or(0, Report::bytes);
            self.queues.count_claim(&effect.intent.target, unix_ms);
        }
        Ok(())
    }

    pub(crate) fn report(&mut self, id: EffectId, report: Report) -> Result<(), Malformed> {
        let effect = self.effects.get_mut(&id).ok_or_else(|| unknown(id))?;
        self.bytes += report.bytes();
        self.bytes -= effect.report.replace(report.into()).as_deref().map_or(0, Report::bytes);
        Ok(())
    }

    /// Takes back the attempt of its latest claim, even if that was one that a person had granted.
    pub(crate) fn uncount(&mut self, id: EffectId) -> Result<(), Malformed> {
        let effect = self.effects.get_mut(&id).ok_or_else(|| unknown(id))?;
        (effect.uncounted, effect.attempts_max) = (effect.uncounted.saturating_add(1), None);
        Ok(())
    }

    pub(crate) fn conclude(
        &mut self,
        id: EffectId,
        phase: EffectPhase,
        unix_ms: u64,
    ) -> Result<(), Malformed> {
        if !matches!(
            phase,
            EffectPhase::Settled { outcome: Outcome::Acknowledged, .. }
                | EffectPhase::Resolved(Outcome::Acknowledged)
                | EffectPhase::Cancelled
        ) {
            let effect = self.effects.get_mut(&id).ok_or_else(|| unknown(id))?;
            (effect.phase, effect.unix_ms) = (phase, unix_ms);
            return Ok(());
        }
        let mut effect = self.effects.remove(&id).ok_or_else(|| unknown(id))?;
        self.bytes -= effect.bytes();
        self.mentions.remove(&effect.intent.payload);
        let winner = if let EffectPhase::Settled { .. } = phase { effect.claims } else { 0 };
        if effect.claims > u32::from(winner > 0) {
            self.remember(id, winner);
        }
        if effect.intent.keep_ms > 0 {
            // Only the attempt that acknowledges it gives it a result.
            effect.report.take_if(|_| winner == 0);
            self.finished.insert(id, Unsettled { phase, unix_ms, ..effect });
        }
        Ok(())
    }

    /// Takes it that each was tried once more, with an unknown outcome. One that has failed still waits for a person.
    pub(crate) fn doubt_all(&mut self) {
        let doubt = |(id, effect): (&EffectId, &Unsettled)| match effect.phase {
            EffectPhase::Settled { outcome: Outcome::Failed, .. }
            | EffectPhase::Resolved(Outcome::Failed) => (*id, effect.clone()),
            _ => {
                // It is still not due before its time.
                let (unix_ms, delay_ms) =
                    (effect.due_ms.saturating_sub(effect.intent.delay_ms), effect.intent.delay_ms);
                let phase = EffectPhase::Settled { outcome: Outcome::Unknown, unix_ms, delay_ms };
                // An attempt that nobody saw must not be the one that sets it aside.
                let attempts_max = effect.attempts_max.filter(|_| effect.is_out_of_attempts());
                let claims = effect.claims.saturating_add(1);
                (*id, Unsettled { phase, claims, attempts_max, ..effect.clone() })
            }
        };
        self.effects = self.effects.iter().map(doubt).collect();
    }

    fn remember(&mut self, id: EffectId, winner: u32) {
        if let Some(&(oldest, _)) = self.contested.get_min().filter(|_| self.contested.len() >= CONTESTED_MAX)
        {
            self.contested.remove(&oldest);
        }
        self.contested.insert(id, winner);
    }
}

fn unknown(id: EffectId) -> Malformed {
    Malformed(format!("effect {} of commit {} is not in the outbox", id.position, id.index))
}
