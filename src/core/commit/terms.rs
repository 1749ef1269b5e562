//! The time, room and limits under which a request is decided.

use protocol::{Decision, Durability, EffectView, Error, ErrorKind, Resource, ValueView};

use super::journal::Journal;
use crate::durable::DurableState;
use crate::format::unsettled_bytes;
use crate::ledger::DECISION_BYTES;
use crate::roster::Roster;
use crate::state::entry_bytes;
use crate::turn::{Limits, Now, Room};

/// What deletes and settlements leave of the log's reserve, for owner changes and retirements.
const RESERVE_BYTES_LEFT: u64 = 128 << 10;
/// Old versions may take this much, and a sixteenth of the durable state, before an overwrite stops counting as free.
const PINNED_BYTES_IGNORED: u64 = 1 << 20;
const SETTINGS: &str = "`memory_bytes` or `quota.memory_bytes` in the config";

#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub now: Now,
    pub room: Room,
    pub limits: &'a Limits,
    pub roster: &'a Roster,
    /// What live branches, rounds, messages and a trace hold.
    pub held_bytes: u64,
}

impl Terms<'_> {
    /// For a record that may use the log's reserve.
    pub fn check_reserve(&self, durable: &DurableState, journal: &Journal, bytes: u64) -> Result<(), Error> {
        if journal.pending_bytes() + bytes > self.room.log_bytes_with_reserve {
            let cause = match durable.settings.durability {
                Durability::ReplicatedDurable => "etcd has no room left; `smpdc doctor` says what to do",
                _ => "the disk is full and the log's reserve is spent; free some space",
            };
            return Err(ErrorKind::Limit.because(cause).passing());
        }
        Ok(())
    }

    pub fn check_log_room(&self, journal: &Journal, bytes: u64) -> Result<(), Decision> {
        if journal.pending_bytes() + bytes <= self.room.log_bytes {
            return Ok(());
        }
        let detail = "the disk, or its creator's share of it, is full of logs, checkpoints and blobs (`smpdc \
                      quota` and `smpdc status` show how much); delete keys or domains, and commits resume by themselves";
        Err(Decision::ResourceDenied { resource: Resource::Disk, detail: detail.into() })
    }

    /// For a commit that only deletes and settles.
    pub fn has_reserve_for_freeing(&self, journal: &Journal, bytes: u64) -> bool {
        journal.pending_bytes() + bytes + RESERVE_BYTES_LEFT <= self.room.log_bytes_with_reserve
    }

    /// A commit that frees at least as much as it takes passes at any quota.
    pub fn check_memory(
        &self,
        durable: &DurableState,
        writes: &[(&str, Option<ValueView>)],
        effects: &[EffectView],
        evidence_bytes: u64,
        settled_bytes: u64,
    ) -> Result<(), Decision> {
        if !durable.ledger.has_room() || !durable.state.has_room(writes.len()) {
            let detail = "the domain holds as many decisions or keys as it can; retire old epochs with `epoch.retire`, or delete keys";
            return Err(Decision::ResourceDenied { resource: Resource::Memory, detail: detail.into() });
        }
        let written = writes.iter().filter_map(|(key, value)| Some(entry_bytes(key, Some((*value)?))));
        let queued = effects
            .iter()
            .map(|effect| unsettled_bytes(effect.name, effect.target, effect.order, effect.payload));
        let taken = DECISION_BYTES + evidence_bytes + written.sum::<u64>() + queued.sum::<u64>();
        let used = durable.memory_bytes() + taken;
        if used <= self.limits.memory_bytes && used + self.held_bytes <= self.room.footprint_bytes {
            return Ok(());
        }
        let replaced = writes
            .iter()
            .filter_map(|(key, _)| Some(entry_bytes(key, Some(durable.state.latest(key)?.1.view()))));
        let mut freed = replaced.sum::<u64>();
        // What a snapshot keeps is not freed. A delete still passes, as it takes nothing but its decision.
        if durable.state.pinned_bytes() > PINNED_BYTES_IGNORED + durable.memory_bytes() / 16 {
            freed = freed.min(DECISION_BYTES);
        }
        let growth = taken.saturating_sub(freed + settled_bytes);
        match self.memory_shortage(durable, growth).filter(|_| growth > 0) {
            Some(detail) => Err(Decision::ResourceDenied { resource: Resource::Memory, detail }),
            None => Ok(()),
        }
    }

    /// Why `bytes` more cannot be had, and what to do about it.
    pub fn memory_shortage(&self, durable: &DurableState, bytes: u64) -> Option<String> {
        const REMEDY: &str = "retire old epochs with `epoch.retire`, delete keys, or raise";
        let (used, quota) = (durable.memory_bytes(), self.limits.memory_bytes);
        if used + bytes > quota {
            let name = &durable.settings.name;
            let is_replicated = durable.settings.durability == Durability::ReplicatedDurable;
            let also = if is_replicated { "`replication.quota_bytes` and " } else { "" };
            return Some(format!(
                "domain {name} uses {used} of its {quota} bytes of memory ({}); {REMEDY} {also}`domain.memory_bytes` in the config",
                self.holders(durable)
            ));
        }
        (!self.has_memory_for(durable, bytes))
            .then(|| format!("{}; {REMEDY} {SETTINGS}", self.exhaustion(durable)))
    }

    fn has_memory_for(&self, durable: &DurableState, bytes: u64) -> bool {
        durable.memory_bytes() + self.held_bytes + bytes <= self.room.footprint_bytes
    }

    fn exhaustion(&self, durable: &DurableState) -> String {
        format!(
            "the daemon's memory, or its creator's quota of it, is used up: other domains leave this one {} bytes ({})",
            self.room.footprint_bytes,
            self.holders(durable)
        )
    }

    fn holders(&self, durable: &DurableState) -> String {
        let pinned = durable.state.pinned_bytes();
        let holders = [
            ("keys", durable.state.bytes() - pinned),
            ("old values that open branches and scans can read", pinned),
            ("decisions", durable.ledger.bytes()),
            ("effects", durable.outbox.bytes()),
            ("roles", durable.roles.bytes()),
            ("open branches, rounds, messages and traces", self.held_bytes),
        ];
        let named: Vec<_> = holders
            .iter()
            .filter(|(_, bytes)| *bytes > 0)
            .map(|(what, bytes)| format!("{bytes} in {what}"))
            .collect();
        if named.is_empty() { "it holds nothing".into() } else { format!("it holds {}", named.join("; ")) }
    }

    pub fn check_backlog(
        &self,
        durable: &DurableState,
        added: usize,
        settled: usize,
    ) -> Result<(), Decision> {
        let (backlog, growth) = (durable.outbox.count(), added.saturating_sub(settled) as u64);
        if growth == 0 || backlog + growth <= self.limits.effects {
            return Ok(());
        }
        let detail = format!("{backlog} effects wait; deliver some, or raise `domain.effects` in the config");
        Err(Decision::ResourceDenied { resource: Resource::Effects, detail })
    }

    /// For what is never stored, and so counts against the daemon's memory alone.
    pub fn check_footprint(&self, durable: &DurableState, bytes: u64) -> Result<(), Error> {
        if self.has_memory_for(durable, bytes) {
            return Ok(());
        }
        Err(ErrorKind::Limit
            .because(format_args!("{}; free some, or raise {SETTINGS}", self.exhaustion(durable)))
            .passing())
    }
}
