//! Which roles are held.
//!
//! A hold only keeps others from acquiring a role politely. Whether a fence is good never depends on one.

use std::collections::{BTreeMap, BTreeSet};

use crate::call::ConnectionId;
use crate::durable::Roles;
use crate::turn::Now;

#[derive(Clone, Copy, Hash)]
struct Hold {
    /// `None` for a hold that has outlived a restart.
    connection: Option<ConnectionId>,
    deadline_ms: Option<u64>,
}

#[derive(Clone, Default, Hash)]
pub struct Holds {
    holds: BTreeMap<u32, Hold>,
    by_deadline: BTreeSet<(u64, u32)>,
    by_connection: BTreeSet<(Option<ConnectionId>, u32)>,
}

impl Holds {
    pub fn start(roles: &Roles, now: Now) -> Self {
        let mut holds = Self::default();
        for (number, role) in roles.iter().filter(|(_, role)| role.secret.is_some() && role.ttl_ms.is_some())
        {
            holds.hold(number, None, role.ttl_ms, now);
        }
        holds
    }

    /// The roles whose holders have not come back since the restart.
    pub fn inherited(&self) -> impl Iterator<Item = u32> {
        self.by_connection.range(..=(None, u32::MAX)).map(|&(_, role)| role)
    }

    pub fn is_held(&self, role: u32) -> bool {
        self.holds.contains_key(&role)
    }

    pub fn hold(&mut self, role: u32, connection: Option<ConnectionId>, ttl_ms: Option<u64>, now: Now) {
        self.release(role);
        let deadline_ms = ttl_ms.map(|ttl_ms| now.after(ttl_ms));
        self.holds.insert(role, Hold { connection, deadline_ms });
        self.by_deadline.extend(deadline_ms.map(|deadline_ms| (deadline_ms, role)));
        self.by_connection.insert((connection, role));
    }

    pub fn release(&mut self, role: u32) {
        let Some(Hold { connection, deadline_ms }) = self.holds.remove(&role) else { return };
        self.by_connection.remove(&(connection, role));
        if let Some(deadline_ms) = deadline_ms {
            self.by_deadline.remove(&(deadline_ms, role));
        }
    }

    pub fn expire_next(&mut self, now: Now) -> Option<u32> {
        let &(_, role) = self.by_deadline.first().filter(|first| first.0 <= now.monotonic_ms)?;
        self.release(role);
        Some(role)
    }

    pub fn next_deadline_ms(&self) -> Option<u64> {
        self.by_deadline.first().map(|first| first.0)
    }

    /// Returns the roles that the connection held.
    pub fn release_all_of(&mut self, connection: ConnectionId) -> Vec<u32> {
        let held = self.by_connection.range((Some(connection), 0)..=(Some(connection), u32::MAX));
        let roles: Vec<u32> = held.map(|&(_, role)| role).collect();
        roles.iter().for_each(|&role| self.release(role));
        roles
    }
}
