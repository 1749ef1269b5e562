//! Recent changes in commit order, for watchers and for range guards.

use std::collections::VecDeque;

use crate::domain::Now;
use crate::protocol::{Text, Value};

const AGE_MS_MAX: u64 = 60_000;
const BYTES_MAX: u64 = 64 << 20;
/// An idle domain wakes to forget this often at most.
const FORGET_SLACK_MS: u64 = 5_000;

#[derive(Clone, Debug, Hash)]
pub struct Change {
    pub index: u64,
    pub key: Text,
    pub value: Option<Value>,
    monotonic_ms: u64,
}

impl Change {
    fn bytes(&self) -> u64 {
        (size_of::<Self>() + self.key.len() + self.value.as_ref().map_or(0, Value::size)) as u64
    }
}

#[derive(Clone, Debug, Hash)]
pub struct History {
    changes: VecDeque<Change>,
    /// Every change above this index is here.
    floor: u64,
    /// The floor at the domain's creation.
    origin: u64,
    bytes: u64,
}

impl History {
    pub fn new(origin: u64) -> Self {
        Self { changes: VecDeque::new(), floor: origin, origin, bytes: 0 }
    }

    pub fn floor(&self) -> u64 {
        self.floor
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether every change after `index` is here. 0 stands for the empty domain, whatever its first index.
    pub fn reaches(&self, index: u64) -> bool {
        index >= self.floor || (index == 0 && self.floor == self.origin)
    }

    pub fn since(&self, index: u64) -> impl Iterator<Item = &Change> {
        self.changes.range(self.changes.partition_point(|change| change.index <= index)..)
    }

    pub(super) fn push(&mut self, index: u64, key: Text, value: Option<Value>, now: Now) {
        let change = Change { index, key, value, monotonic_ms: now.monotonic_ms };
        self.bytes += change.bytes();
        self.changes.push_back(change);
    }

    pub fn restart_at(&mut self, floor: u64) {
        *self = Self { floor: floor.max(self.origin), ..Self::new(self.origin) };
    }

    /// Gives what was replayed its full time again, for the watchers that a restart cut off.
    pub fn restamp(&mut self, now: Now) {
        self.changes.iter_mut().for_each(|change| change.monotonic_ms = now.monotonic_ms);
    }

    pub(super) fn forget(&mut self, visible: u64, now: Now) {
        while let Some(oldest) = self.changes.front().filter(|oldest| oldest.index <= visible) {
            let is_due = self.bytes > BYTES_MAX || oldest.monotonic_ms + AGE_MS_MAX < now.monotonic_ms;
            // The rest of a commit goes with its first change.
            if !is_due && oldest.index > self.floor {
                break;
            }
            self.floor = oldest.index;
            self.bytes -= oldest.bytes();
            self.changes.pop_front();
        }
        if self.changes.capacity() > 1024 + 4 * self.changes.len() {
            self.changes.shrink_to(2 * self.changes.len());
        }
    }

    pub fn next_deadline_ms(&self, visible: u64) -> Option<u64> {
        let oldest = self.changes.front().filter(|oldest| oldest.index <= visible)?;
        Some(oldest.monotonic_ms + AGE_MS_MAX + FORGET_SLACK_MS)
    }
}
