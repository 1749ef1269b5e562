//! The calls of a worker that delivers effects.

use std::time::Duration;

use super::{Claimed, Domain, EffectInfo, EffectStatus, Error, Outcome, milliseconds};
use crate::protocol::{EffectClaim, EffectExtend, EffectList, EffectResolve, EffectSettle};

impl Domain {
    /// Leases at most `max` of a target's due effects, oldest first, waiting at most `wait` for one.
    pub fn claim_effects(
        &self,
        target: &str,
        max: usize,
        lease: Duration,
        wait: Duration,
    ) -> Result<Vec<Claimed>, Error> {
        let claims = self.client.call(EffectClaim {
            domain: self.name.clone(),
            target: target.into(),
            max: Some(max),
            lease_ms: Some(milliseconds(lease)),
            wait_ms: milliseconds(wait),
        })?;
        Ok(claims.effects)
    }

    pub fn extend_claim(&self, claim: &str, lease: Duration) -> Result<(), Error> {
        let (domain, lease_ms) = (self.name.clone(), milliseconds(lease));
        self.client.call(EffectExtend { domain, claim: claim.into(), lease_ms }).map(drop)
    }

    /// Reports what came of a delivery. An effect that is offered again waits for `delay`, else a backoff.
    pub fn settle_claim(&self, claim: &str, outcome: Outcome, delay: Option<Duration>) -> Result<(), Error> {
        let (domain, delay_ms) = (self.name.clone(), delay.map(milliseconds));
        self.client.call(EffectSettle { domain, claim: claim.into(), outcome, delay_ms }).map(drop)
    }

    /// The effects that are not acknowledged, or only those with `status`.
    pub fn effects(&self, status: Option<EffectStatus>) -> Result<Vec<EffectInfo>, Error> {
        let (mut effects, mut cursor) = (Vec::new(), None);
        loop {
            let page =
                self.client.call(EffectList { domain: self.name.clone(), status, cursor, limit: None })?;
            effects.extend(page.effects);
            if !page.more {
                return Ok(effects);
            }
            cursor = page.cursor;
        }
    }

    /// Decides an effect that is `unknown` or `failed`, and voids its claims.
    pub fn resolve_effect(&self, effect_key: &str, outcome: Outcome) -> Result<(), Error> {
        let request = EffectResolve { domain: self.name.clone(), effect_key: effect_key.into(), outcome };
        self.client.call_once(request).map(drop)
    }
}
