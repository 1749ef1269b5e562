//! What a line of branches has written and read, kept so that its next step can read it with no round trip.
//!
//! The daemon checks each copy that a step has used, so a stale one costs a retry and never a wrong commit. The copies of
//! the current generation are of one snapshot under the line's own writes, so no step sees a mixture either.
//!
//! | A step asks the daemon | Because |
//! |---|---|
//! | when no earlier step is in flight, and so always with a window of 1 | only a parent vouches that the daemon has not restarted |
//! | after a step that took 20 ms or more | a round trip then costs little, and a retry much |
//! | for a key that had changed when it was last fetched, until it is seen unchanged | its copy would probably be stale |
//! | for a blob | only a branch that has read a blob keeps it from being freed |
//! | past 1,024 keys in one step, and after the copies have reached 64 MiB and were dropped | these are the limits |
//! | in a Python stage, or with `check` | the step before it may be undecided |

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use protocol::{BranchEntry, Change, Copied, Text, Value};

const BYTES_MAX: usize = 64 << 20;
const ENTRY_BYTES: usize = 192;
/// A step that reads more keys asks the daemon for the rest, so that naming them never fills its commit.
const USED_MAX: usize = 1024;
/// The generation of a key that had changed when it was last fetched. It is fetched until it is seen to rest.
const RESTLESS: u64 = 0;

/// A step that has sent its commit.
#[derive(Debug)]
pub(super) struct Writer {
    pub branch: Text,
    /// Once it is committed. The daemon forgets a branch, but not a version.
    pub index: OnceLock<u64>,
}

#[derive(Debug)]
enum Origin {
    Version(u64),
    Step(Arc<Writer>),
}

#[derive(Debug)]
struct Entry {
    value: Option<Value>,
    origin: Origin,
    generation: u64,
    read_in_step: u64,
}

#[derive(Debug, Default)]
pub(super) struct Copies {
    entries: HashMap<Text, Entry>,
    bytes: usize,
    generation: u64,
    /// The index of the current generation.
    snapshot: u64,
    step: Step,
}

/// What the running step has seen.
#[derive(Debug, Default)]
struct Step {
    number: u64,
    used: Vec<Text>,
    fetched: Vec<BranchEntry>,
    /// Of its branch, once that has begun.
    snapshot: u64,
    has_scanned: bool,
}

impl Copies {
    /// Unless it `may_use` the copies, it fetches all that it reads.
    pub fn start_step(&mut self, may_use: bool) {
        self.step = Step { number: self.step.number + 1, ..Step::default() };
        if !may_use {
            (self.generation, self.snapshot) = (self.generation + 1, 0);
        }
    }

    pub fn has_all(&self, keys: &[Text]) -> bool {
        let has = |key| self.entries.get(key).is_some_and(|entry| entry.generation == self.generation);
        self.step.used.len() + keys.len() <= USED_MAX && keys.iter().all(has)
    }

    /// For a key that it has.
    pub fn read(&mut self, key: &Text) -> Option<Value> {
        let entry = self.entries.get_mut(key).expect("the caller has asked");
        if entry.read_in_step != self.step.number {
            entry.read_in_step = self.step.number;
            self.step.used.push(key.clone());
        }
        entry.value.clone()
    }

    /// For the daemon to check.
    pub fn used(&self) -> Vec<Copied> {
        let name = |key: &Text| {
            let (version, writer) = match &self.entries[key].origin {
                Origin::Version(version) => (*version, None),
                Origin::Step(writer) => writer
                    .index
                    .get()
                    .map_or_else(|| (0, Some(writer.branch.clone())), |index| (*index, None)),
            };
            Copied { key: key.clone(), version, writer }
        };
        self.step.used.iter().map(name).collect()
    }

    pub fn note_snapshot(&mut self, snapshot: u64) {
        self.step.snapshot = snapshot;
    }

    pub fn note_fetched(&mut self, entries: &[BranchEntry]) {
        self.step.fetched.extend_from_slice(entries);
    }

    pub fn note_scan(&mut self) {
        self.step.has_scanned = true;
    }

    /// Takes in what the step has fetched and written.
    pub fn end_step<'a>(
        &mut self,
        writer: &Arc<Writer>,
        writes: impl Iterator<Item = (&'a Text, &'a Change)>,
    ) {
        let fetched = std::mem::take(&mut self.step.fetched);
        if self.step.has_scanned || !fetched.iter().all(|entry| self.fits_snapshot(entry)) {
            // Of a later state, only what this step has seen is known.
            (self.generation, self.snapshot) = (self.generation + 1, self.step.snapshot);
            for key in &self.step.used {
                self.entries.get_mut(key).expect("a used copy is kept").generation = self.generation;
            }
        }
        for BranchEntry { key, value, version, .. } in fetched {
            let Some(version) = version else { continue };
            let has_changed = |old: &Entry| matches!(old.origin, Origin::Version(seen) if seen != version);
            let generation =
                if self.entries.get(&key).is_some_and(has_changed) { RESTLESS } else { self.generation };
            self.keep(&key, value, Origin::Version(version), generation);
        }
        for (key, change) in writes {
            let origin = Origin::Step(Arc::clone(writer));
            match change {
                Change::Put(value) => self.keep(key, Some(value.clone()), origin, self.generation),
                Change::Delete => self.keep(key, None, Origin::Version(0), self.generation),
                Change::Add(amount) => match self.sum(key, *amount) {
                    Some(sum) => self.keep(key, Some(sum.into()), origin, self.generation),
                    None => self.forget(key),
                },
            }
        }
        if self.bytes > BYTES_MAX {
            (self.entries, self.bytes) = Default::default();
        }
    }

    /// Whether it is known to have had this value in the current generation.
    fn fits_snapshot(&self, BranchEntry { key, value, version, .. }: &BranchEntry) -> bool {
        let is_kept = |entry: &Entry| entry.generation == self.generation && entry.value == *value;
        version.is_some_and(|version| (1..=self.snapshot).contains(&version))
            || self.entries.get(key).is_some_and(is_kept)
    }

    /// Only a step that has read a key knows what it adds to.
    fn sum(&self, key: &Text, amount: i64) -> Option<i64> {
        let entry = self.entries.get(key).filter(|entry| entry.read_in_step == self.step.number)?;
        entry.value.as_ref().map_or(Some(0), Value::as_integer)?.checked_add(amount)
    }

    fn keep(&mut self, key: &Text, value: Option<Value>, origin: Origin, generation: u64) {
        // Only a branch that has read a blob keeps it from being freed.
        if value.as_ref().is_some_and(|value| value.as_blob().is_some()) {
            return self.forget(key);
        }
        let entry = Entry { value, origin, generation, read_in_step: self.step.number };
        self.bytes += entry.bytes(key);
        self.bytes -= self.entries.insert(key.clone(), entry).map_or(0, |old| old.bytes(key));
    }

    fn forget(&mut self, key: &Text) {
        self.bytes -= self.entries.remove(key).map_or(0, |old| old.bytes(key));
    }
}

impl Entry {
    fn bytes(&self, key: &str) -> usize {
        ENTRY_BYTES + key.len() + self.value.as_ref().map_or(0, Value::size)
    }
}
