//! Processes that held roles or claims before the restart, and have not connected again.
//!
//! A connection's end frees what it held. These have none, so the shard looks whether they still live.

use std::collections::BTreeMap;

use kernel_iface::process::has_ended;
use protocol::Durability;
use smpdc_core::{Domain, Holder, Turn};

use crate::env::Env;

const CHECK_MS: u64 = 20;
/// Each costs some system calls. With more, checks come less often.
const HOLDERS_PER_CHECK: u64 = 8;

pub struct Absentees {
    /// `None` once there are none.
    pub check_ms: Option<u64>,
}

impl Absentees {
    pub fn new() -> Self {
        Self { check_ms: Some(0) }
    }

    pub fn is_due(&self, env: &Env) -> bool {
        self.check_ms.is_some_and(|check_ms| check_ms <= env.now.monotonic_ms)
    }

    pub fn check(&mut self, domain: &mut Domain, turn: Turn, env: &Env) {
        // Another boot may there be another host's, which goes on.
        let is_local = domain.settings().durability != Durability::ReplicatedDurable;
        let mut has_ended_by_holder = BTreeMap::new();
        let is_dead = |holder: &Holder| match env.roster.pid_space {
            Some(own) if own.boot != holder.space.boot => is_local,
            Some(own) if own == holder.space && holder.pid != 0 => {
                *has_ended_by_holder.entry(*holder).or_insert_with(|| has_ended(holder.pid, holder.seen))
            }
            _ => false,
        };
        domain.bury(is_dead, turn);
        let alive = has_ended_by_holder.values().filter(|has_ended| !**has_ended).count() as u64;
        self.check_ms =
            (alive > 0).then(|| env.now.monotonic_ms + CHECK_MS * alive.div_ceil(HOLDERS_PER_CHECK));
    }
}
