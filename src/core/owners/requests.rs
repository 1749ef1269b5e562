//! `owner.*`.

use protocol::ErrorKind::{Held, Invalid};
use protocol::limits::check_size;
use protocol::{Acquired, Capability, Empty, OwnerAcquire, OwnerInfo, OwnerRelease, OwnerRenew, Owners};

use super::holds::Holds;
use crate::call::{Call, ConnectionId};
use crate::commit::Fence;
use crate::context::{Context, Handled, Part, at_once};
use crate::format::{Holder, ROLES_MAX, RecordBody, Role};
use crate::waits::{Topic, Waiting};

fn role_of(cx: &Context, fence: Fence) -> Option<(u32, Role)> {
    fence.role.and_then(|number| Some((number, cx.durable().roles.get(number)?.clone())))
}

pub fn acquire(holds: &mut Holds, cx: &mut Context, call: &Call, params: OwnerAcquire) -> Handled {
    cx.require(call, Capability::Commit)?;
    let Some(name) = params.role.clone() else { return acquire_roleless(cx, call) };
    let roles = &cx.durable().roles;
    let (number, last_generation) =
        if cx.settings().single_owner { (0, roles.highest_generation()) } else { roles.place_for(&name) };
    check_size("roles in a domain that are not released", number + 1, ROLES_MAX, "roles")?;

    let earlier = cx.durable().roles.get(number);
    if let Some(holder) = earlier.filter(|_| holds.is_held(number) && !params.takeover) {
        if params.wait_ms > 0 {
            return cx.wait(Waiting::Acquire(params, number));
        }
        return Err(Held.because(format_args!(
            "role {} is held by user {} at generation {}; wait for it with `wait_ms`, or use `takeover`",
            holder.name, holder.uid, holder.generation
        )));
    }
    let generation = last_generation.max(cx.settings().generation_floor) + 1;
    let secret = cx.secrets.next();
    // Only a hold with a time to live outlasts the daemon.
    let holder = params.ttl_ms.and(cx.terms.roster.holder(call));
    let role = Role { name, generation, secret: Some(secret), uid: call.uid, ttl_ms: params.ttl_ms, holder };
    cx.append_control(RecordBody::Owner(number, role))?;
    holds.hold(number, Some(call.connection), params.ttl_ms, cx.terms.now);
    let fence = Fence { secret, role: Some(number) }.to_text();
    cx.once_stored(Acquired { fence, generation: Some(generation) })
}

fn acquire_roleless(cx: &mut Context, call: &Call) -> Handled {
    if cx.settings().single_owner {
        return Err(Invalid.because("a `single_owner` domain needs a `role`"));
    }
    let secret = cx.secrets.next();
    cx.committer.roleless.add(secret, call.connection)?;
    at_once(Acquired { fence: Fence { secret, role: None }.to_text(), generation: None })
}

pub fn renew(holds: &mut Holds, cx: &mut Context, call: &Call, params: &OwnerRenew) -> Handled {
    let fence = cx.require_fence(call, &params.fence)?;
    if let Some((number, Role { ttl_ms, .. })) = role_of(cx, fence) {
        holds.hold(number, Some(call.connection), ttl_ms, cx.terms.now);
    }
    // Nobody knows a fence before its record is stored.
    at_once(Empty {})
}

pub fn release(holds: &mut Holds, cx: &mut Context, call: &Call, params: &OwnerRelease) -> Handled {
    let fence = cx.require_fence(call, &params.fence)?;
    let Some((number, role)) = role_of(cx, fence) else {
        cx.committer.roleless.remove(fence.secret);
        return at_once(Empty {});
    };
    cx.append_control(RecordBody::Owner(number, Role { secret: None, holder: None, ..role }))?;
    holds.release(number);
    cx.waits.wake(&Topic::Role(number));
    cx.once_stored(Empty {})
}

pub fn list_owners(holds: &Holds, cx: &Context, call: &Call) -> Handled {
    cx.require(call, Capability::Commit).or_else(|_| cx.require(call, Capability::Compute))?;
    let describe = |(number, role): (u32, &Role)| OwnerInfo {
        role: role.name.clone(),
        generation: role.generation,
        held: holds.is_held(number),
        released: role.secret.is_none(),
        uid: role.uid,
        ttl_ms: role.ttl_ms,
    };
    let mut owners: Vec<_> = cx.durable().roles.iter().map(describe).collect();
    owners.sort_by(|left, right| left.role.cmp(&right.role));
    cx.once_stored(Owners { owners })
}

impl Part for Holds {
    fn tick(&mut self, cx: &mut Context) {
        while let Some(role) = self.expire_next(cx.terms.now) {
            cx.waits.wake(&Topic::Role(role));
        }
    }

    fn next_deadline_ms(&self) -> Option<u64> {
        self.next_deadline_ms()
    }

    fn disconnect(&mut self, cx: &mut Context, connection: ConnectionId) {
        cx.committer.roleless.disconnect(connection);
        self.release_all_of(connection).into_iter().for_each(|role| cx.waits.wake(&Topic::Role(role)));
    }

    fn bury(&mut self, cx: &mut Context, is_dead: &mut dyn FnMut(&Holder) -> bool) {
        let holder_of = |role| cx.durable().roles.get(role)?.holder;
        let freed: Vec<_> =
            self.inherited().filter(|&role| holder_of(role).is_some_and(|it| is_dead(&it))).collect();
        for role in freed {
            self.release(role);
            cx.waits.wake(&Topic::Role(role));
        }
    }
}
