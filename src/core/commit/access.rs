//! What one user may do in a domain, and what an answer leaves out for a user who may change state and may not read it.

use protocol::ErrorKind::Denied;
use protocol::{Capability, Decision, Error, Receipt, RejectReason};

use super::claims::parse_effect_id;
use crate::durable::DurableState;
use crate::format::Grant;

pub const WITHHELD: &str = "the details show state, and need the capability `compute`";

#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub durable: &'a DurableState,
    pub uid: u32,
}

impl<'a> Access<'a> {
    #[inline]
    pub fn is_administrator(self) -> bool {
        self.durable.settings.is_administered_by(self.uid)
    }

    /// With the index of its record.
    #[inline]
    pub fn grant(self) -> Option<&'a (u64, Grant)> {
        self.durable.grants.get(&self.uid)
    }

    #[inline]
    fn has(self, capability: Capability) -> bool {
        self.is_administrator()
            || self.grant().is_some_and(|(_, grant)| grant.capabilities.contains(&capability))
    }

    #[inline]
    pub fn may_read(self) -> bool {
        self.has(Capability::Compute)
    }

    /// For a user who has passed `require_inspector`.
    pub fn may_inspect(self, target: &str) -> bool {
        self.has(Capability::Inspect) || self.may_deliver_to(target)
    }

    pub fn require_inspector(self) -> Result<(), Error> {
        if self.has(Capability::Deliver) { Ok(()) } else { self.require(Capability::Inspect) }
    }

    /// Whoever may both add effects and see them may also schedule and cancel them.
    pub fn is_producer(self) -> bool {
        self.has(Capability::Commit) && self.has(Capability::Inspect)
    }

    /// For a user who has `deliver`.
    fn may_deliver_to(self, target: &str) -> bool {
        let targets = self.grant().and_then(|(_, grant)| grant.targets.as_ref());
        self.is_administrator()
            || targets
                .is_none_or(|targets| targets.binary_search_by(|listed| listed.as_str().cmp(target)).is_ok())
    }

    #[inline]
    pub fn require(self, capability: Capability) -> Result<(), Error> {
        if self.has(capability) {
            return Ok(());
        }
        let (uid, name) = (self.uid, self.durable.settings.full_name());
        let word = match capability {
            Capability::Compute | Capability::Inspect => "read",
            Capability::Propose | Capability::Commit | Capability::Reconcile => "write",
            Capability::Deliver => "work",
        };
        Err(Denied.because(format_args!(
            "user {uid} lacks the capability `{capability}` in domain {name}; its creator can give it with \
             `smpdc grant {name} {uid} {word}`"
        )))
    }

    pub fn require_target(self, target: &str) -> Result<(), Error> {
        self.require(Capability::Deliver)?;
        if self.may_deliver_to(target) {
            return Ok(());
        }
        let (uid, name) = (self.uid, self.durable.settings.full_name());
        Err(Denied.because(format_args!(
            "user {uid} may not deliver to target {target}; the domain's creator can allow it with \
             `smpdc grant {name} {uid} deliver --target {target}`"
        )))
    }

    /// For setting a target's limits and schedules.
    pub fn require_manager(self, target: &str) -> Result<(), Error> {
        self.require(Capability::Commit)?;
        if self.is_producer() { Ok(()) } else { self.require_target(target) }
    }

    pub fn require_claim_scope(self, claim: &str) -> Result<(), Error> {
        if self.is_administrator() {
            return Ok(());
        }
        match parse_effect_id(&mut claim.split('-')).and_then(|id| self.durable.outbox.get(id)) {
            Some(effect) => self.require_target(&effect.intent.target),
            None => self.require(Capability::Deliver),
        }
    }

    /// For a commit that acknowledges the claims in `settles`.
    pub fn require_scope(self, settles: &[impl AsRef<str>]) -> Result<(), Decision> {
        let check = || {
            self.require(Capability::Commit)?;
            settles.iter().try_for_each(|claim| self.require_claim_scope(claim.as_ref()))
        };
        check().map_err(|error| Decision::InvalidScope { reason: error.message })
    }

    pub(crate) fn receipt_for(self, mut receipt: Receipt) -> Receipt {
        if !self.may_read() {
            receipt.sums.clear();
        }
        receipt
    }

    /// Every decision passes through here on its way out.
    #[inline]
    pub(crate) fn decision_for(self, decision: Decision) -> Decision {
        if self.may_read() {
            return decision;
        }
        match decision {
            Decision::Committed(receipt) => Decision::Committed(self.receipt_for(receipt)),
            Decision::AlreadyDecided(receipt) => Decision::AlreadyDecided(self.receipt_for(receipt)),
            Decision::StaleSnapshot { key, expected, .. } => {
                Decision::StaleSnapshot { key, expected, found: None }
            }
            Decision::IsolationConflict { class, .. } => Decision::IsolationConflict { class, key: None },
            Decision::InvalidEvidence { .. } => Decision::InvalidEvidence { reason: WITHHELD.into() },
            Decision::Rejected {
                reason: reason @ (RejectReason::Invariant | RejectReason::Arithmetic),
                ..
            } => Decision::Rejected { reason, detail: WITHHELD.into() },
            // These tell only of commit keys, fences, claims, blobs, branches and space.
            Decision::ConflictSameKey { .. }
            | Decision::Aborted { .. }
            | Decision::Expired
            | Decision::InvalidScope { .. }
            | Decision::StaleOwner { .. }
            | Decision::MissingDependencies { .. }
            | Decision::Rejected { .. }
            | Decision::ResourceDenied { .. }
            | Decision::UnknownDecision => decision,
        }
    }
}
