//! `owner.*`, and the check of a fence.

use super::{Handled, at_once};
use crate::domain::record::{Event, Role};
use crate::domain::waits::{Topic, Waiting};
use crate::domain::{Call, Digest, Domain};
use crate::protocol::ErrorKind::{BadState, Held, Invalid};
use crate::protocol::limits::check_size;
use crate::protocol::{Acquired, Capability, Decision, Empty, Error, OwnerAcquire, OwnerInfo, OwnerRelease};
use crate::protocol::{OwnerRenew, Owners, Text};

const ROLES_MAX: u32 = 16_384;
const ROLELESS_FENCES_MAX: usize = 4096;

/// Spelt as its secret in hex, then for a role a dash and that role's number.
#[derive(Clone, Copy)]
pub(super) struct Fence {
    secret: Digest,
    role: Option<u32>,
}

impl Fence {
    fn parse(text: &str) -> Option<Self> {
        let (secret, rest) = text.split_at_checked(2 * Digest::BYTES)?;
        let role = if rest.is_empty() { None } else { Some(rest.strip_prefix('-')?.parse().ok()?) };
        Some(Self { secret: Digest::from_hex(secret)?, role })
    }

    fn to_text(self) -> Text {
        self.role.map_or_else(|| self.secret.to_text(), |role| format!("{}-{role}", self.secret).into())
    }
}

impl Domain {
    /// The error is the generation that the fence's role has now, if it has a role.
    fn current_fence(&self, text: &str) -> Result<Fence, Option<u64>> {
        let fence = Fence::parse(text).ok_or(None)?;
        match fence.role.map(|number| self.facts.roles.get(number)) {
            None if self.holds.has_roleless(fence.secret) => Ok(fence),
            Some(Some(role)) if role.secret == Some(fence.secret) => Ok(fence),
            role => Err(role.flatten().map(|role| role.generation)),
        }
    }

    /// The role and generation of a current fence.
    pub(in crate::domain) fn owner_of(&self, fence: &str) -> Result<Option<(Text, u64)>, Decision> {
        let fence = self.current_fence(fence).map_err(|generation| Decision::StaleOwner { generation })?;
        Ok(self.role_of(fence).map(|(_, role)| (role.name.clone(), role.generation)))
    }

    pub(super) fn require_fence(&self, call: &Call, fence: &str) -> Result<Fence, Error> {
        self.require(call.uid, Capability::Commit)?;
        self.current_fence(fence).map_err(|generation| match generation {
            Some(generation) => BadState.because(format_args!(
                "the fence is not current: its role was released or acquired again, and is at generation {generation}"
            )),
            None => BadState.because("the fence is not current"),
        })
    }

    fn role_of(&self, fence: Fence) -> Option<(u32, &Role)> {
        fence.role.and_then(|number| Some((number, self.facts.roles.get(number)?)))
    }

    pub(super) fn acquire(&mut self, call: &Call, params: OwnerAcquire) -> Handled {
        self.require(call.uid, Capability::Commit)?;
        let Some(name) = params.role.clone() else { return self.acquire_roleless(call) };
        let number = if self.charter().single_owner { 0 } else { self.facts.roles.number_for(&name) };
        check_size("roles in a domain", number + 1, ROLES_MAX, "roles")?;

        let earlier = self.facts.roles.get(number);
        if let Some(holder) = earlier.filter(|_| self.holds.is_held(number) && !params.takeover) {
            if params.wait_ms > 0 {
                return self.wait(Waiting::Acquire(params, number));
            }
            return Err(Held.because(format_args!(
                "role {} is held by user {} at generation {}; wait for it with `wait_ms`, or use `takeover`",
                holder.name, holder.uid, holder.generation
            )));
        }
        let generation = earlier.map_or(self.charter().generation_floor, |role| role.generation) + 1;
        let secret = self.secrets.next();
        let role = Role { name, generation, secret: Some(secret), uid: call.uid, ttl_ms: params.ttl_ms };
        self.append_control(Event::Owner(number, role))?;
        self.holds.hold(number, Some(call.connection), params.ttl_ms, self.now);
        let fence = Fence { secret, role: Some(number) }.to_text();
        self.once_stored(Acquired { fence, generation: Some(generation) })
    }

    fn acquire_roleless(&mut self, call: &Call) -> Handled {
        if self.charter().single_owner {
            return Err(Invalid.because("a `single_owner` domain needs a `role`"));
        }
        let count = self.holds.roleless_count(call.connection) + 1;
        check_size("fences without a role on one connection", count, ROLELESS_FENCES_MAX, "fences")?;
        let secret = self.secrets.next();
        self.holds.add_roleless(secret, call.connection);
        at_once(Acquired { fence: Fence { secret, role: None }.to_text(), generation: None })
    }

    pub(super) fn renew(&mut self, call: &Call, params: &OwnerRenew) -> Handled {
        let fence = self.require_fence(call, &params.fence)?;
        if let Some((number, &Role { ttl_ms, .. })) = self.role_of(fence) {
            self.holds.hold(number, Some(call.connection), ttl_ms, self.now);
        }
        // Nobody knows a fence before its record is stored.
        at_once(Empty {})
    }

    pub(super) fn release(&mut self, call: &Call, params: &OwnerRelease) -> Handled {
        let fence = self.require_fence(call, &params.fence)?;
        let Some((number, role)) = self.role_of(fence) else {
            self.holds.remove_roleless(fence.secret);
            return at_once(Empty {});
        };
        self.append_control(Event::Owner(number, Role { secret: None, ..role.clone() }))?;
        self.holds.release(number);
        self.waits.wake(&Topic::Role(number));
        self.once_stored(Empty {})
    }

    pub(super) fn list_owners(&self, call: &Call) -> Handled {
        self.require(call.uid, Capability::Commit)
            .or_else(|_| self.require(call.uid, Capability::Compute))?;
        let describe = |(number, role): (u32, &Role)| OwnerInfo {
            role: role.name.clone(),
            generation: role.generation,
            held: self.holds.is_held(number),
            released: role.secret.is_none(),
            uid: role.uid,
            ttl_ms: role.ttl_ms,
        };
        let mut owners: Vec<_> = self.facts.roles.iter().map(describe).collect();
        owners.sort_by(|left, right| left.role.cmp(&right.role));
        self.once_stored(Owners { owners })
    }
}
