//! Every decision whose epoch is not retired.
//!
//! A decision is in exactly one place. It starts in the `recent` table. A checkpoint makes that the `spilling` table, and
//! writes it to runs. The ledger reads no run itself: it says what to read, and knows a key as `Unread` until then.

use std::sync::Arc;

use imbl::OrdMap;
use protocol::{CommitKey, CommitKeyView, Text};

use super::entry::{LedgerEntry, Prior, RunEntry, Salt, entry_of, key_of, unknown_epoch};
use super::fetched::{Fetched, Finding, Findings, Lookup, Reads};
use super::merge::Merge;
use super::run::{EpochName, Run};
use super::runs::Runs;
use super::spill::Spill;
use super::table::{LedgerPage, PAGE_ENTRIES, Table, TableImage};
use crate::digest::Digest;
use crate::format::{EvidenceKey, Malformed, Sealed};
use crate::unhashed::Unhashed;

const RETIREMENT_BYTES: u64 = 96;

#[derive(Clone, Default)]
struct OnDisk {
    runs: Runs,
    findings: Findings,
    spills: u64,
    /// The retirements in the checkpoint that was begun last, and in the one that is stored.
    begun_retired: OrdMap<Text, u64>,
    stored_retired: OrdMap<Text, u64>,
}

#[derive(Clone, Hash)]
pub struct Ledger {
    salt: Salt,
    recent: Table,
    spilling: Table,
    disk: Unhashed<OnDisk>,
    /// The highest retired epoch of each namespace.
    pub(crate) retired: OrdMap<Text, u64>,
    retirement_bytes: u64,
}

/// Deciding.
impl Ledger {
    pub(crate) fn new(secret: Digest) -> Self {
        let (recent, spilling, disk, retired, retirement_bytes) = Default::default();
        Self { salt: Salt(secret.halves()), recent, spilling, disk, retired, retirement_bytes }
    }

    pub(crate) fn decision_count(&self) -> u64 {
        self.table_count() + self.disk.0.runs.count
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.table_bytes() + self.disk.0.runs.memory_bytes + self.retirement_bytes
    }

    /// Positions are 32 bits wide.
    pub(crate) fn has_room(&self) -> bool {
        self.table_count() < u64::from(u32::MAX)
    }

    pub(crate) fn is_retired(&self, namespace: &str, epoch: u64) -> bool {
        self.retired.get(namespace).is_some_and(|&through| epoch <= through)
    }

    /// Whether retiring in this namespace would only ever free space.
    pub(crate) fn knows(&self, namespace: &Text) -> bool {
        self.retired.contains_key(namespace)
            || self.tables().any(|table| table.knows(namespace))
            || self.runs().any(|run| !run.epochs_of(namespace, u64::MAX).is_empty())
    }

    pub(crate) fn find(&self, key: CommitKeyView) -> Prior {
        self.find_digested(key, Digest::of_key(key), true)
    }

    /// Unless it `may_be_old`, only the recent decisions are asked.
    #[inline]
    pub(crate) fn find_digested(&self, key: CommitKeyView, key_digest: Digest, may_be_old: bool) -> Prior {
        if !may_be_old && !self.is_retired(key.namespace, key.epoch) {
            return self.recent.find(self.salt, key, key_digest).unwrap_or(Prior::Absent);
        }
        match self.find_in_memory(key, key_digest) {
            Some(prior) => prior,
            None if !self.may_be_on_disk(key_digest) => Prior::Absent,
            None => self.finding(key_digest, false).map_or(Prior::Unread, |finding| finding.prior.clone()),
        }
    }

    /// Whether a decision from before the last checkpoint began may have this key.
    pub(crate) fn may_be_old(&self, key: CommitKeyView, key_digest: Digest) -> bool {
        (self.spilling.count() > 0 && self.spilling.find(self.salt, key, key_digest).is_some())
            || (self.has_runs() && self.may_be_on_disk(key_digest))
    }

    /// Brings the places of these digests in the epoch of `key`, and in the filters, into the processor's cache.
    pub(crate) fn warm(&self, key: CommitKeyView, digests: impl Iterator<Item = Digest> + Clone) {
        self.tables().for_each(|table| table.warm(self.salt, key, digests.clone()));
        self.disk.0.runs.warm(digests.map(|digest| self.salt.hash(digest)));
    }

    /// As `find`, with the evidence that the commit rested on.
    pub(crate) fn find_with_evidence(&self, key: &CommitKey, key_digest: Digest) -> (Prior, Option<Sealed>) {
        if let Some(prior) = self.find_in_memory(key.view(), key_digest) {
            let place = (key.namespace.clone(), key.epoch, key_digest);
            return (prior, self.tables().find_map(|table| table.evidence.outcomes.get(&place)).cloned());
        }
        if !self.may_be_on_disk(key_digest) {
            return (Prior::Absent, None);
        }
        self.finding(key_digest, true)
            .map_or((Prior::Unread, None), |it| (it.prior.clone(), it.evidence.clone()))
    }

    /// With no `payload_digest` the key is aborted.
    pub(crate) fn insert(
        &mut self,
        (namespace, epoch, key_digest): (&str, u64, Digest),
        index: u64,
        payload_digest: Option<Digest>,
        sums: &[i64],
        evidence: Option<Sealed>,
    ) {
        // A busy epoch gets as many decisions between two checkpoints as it got before.
        let (expected, entry) =
            (|| self.spilling.count_in(namespace, epoch), entry_of(key_digest, index, payload_digest));
        self.recent.insert(self.salt, (namespace, epoch), expected, entry, sums);
        evidence
            .into_iter()
            .for_each(|sealed| self.insert_evidence((namespace.into(), epoch, key_digest), sealed));
    }

    /// For a decision that has just been inserted or restored.
    pub(crate) fn insert_evidence(&mut self, place: EvidenceKey, sealed: Sealed) {
        self.recent.evidence.insert(place, sealed);
    }

    /// A retirement never goes down, whatever a record says.
    pub(crate) fn retire(&mut self, namespace: Text, through: u64) {
        let before = self.retired.get(&namespace).copied();
        let through = through.max(before.unwrap_or(0));
        self.recent.retire(&namespace, through);
        self.spilling.retire(&namespace, through);
        self.disk.0.runs.retire(&namespace, before, through);
        if before.is_none() {
            self.retirement_bytes += RETIREMENT_BYTES + namespace.len() as u64;
        }
        self.retired.insert(namespace, through);
    }

    fn tables(&self) -> impl Iterator<Item = &Table> {
        [&self.spilling, &self.recent].into_iter().filter(|table| table.bytes() > 0)
    }

    fn find_in_memory(&self, key: CommitKeyView, key_digest: Digest) -> Option<Prior> {
        if self.is_retired(key.namespace, key.epoch) {
            return Some(Prior::Expired);
        }
        self.tables().find_map(|table| table.find(self.salt, key, key_digest))
    }

    fn may_be_on_disk(&self, key: Digest) -> bool {
        self.disk.0.runs.candidates(self.salt.hash(key), key).next().is_some()
    }

    fn finding(&self, key: Digest, with_evidence: bool) -> Option<&Finding> {
        self.disk.0.findings.get(&Lookup { key, with_evidence })
    }
}

/// Reading runs.
impl Ledger {
    pub(crate) fn has_runs(&self) -> bool {
        !self.disk.0.runs.is_empty()
    }

    /// What must be fetched to find these keys. It is all that they need or nothing, since fetching some of it may push
    /// the rest out of memory.
    pub(crate) fn lookups_for<'a>(
        &self,
        keys: impl IntoIterator<Item = &'a CommitKey>,
        with_evidence: bool,
    ) -> Vec<Lookup> {
        if !self.has_runs() {
            return Vec::new();
        }
        let lookup = |key: &CommitKey| {
            let digest = Digest::of_key(key.view());
            let takes_a_run =
                self.may_be_on_disk(digest) && self.find_in_memory(key.view(), digest).is_none();
            takes_a_run.then_some(Lookup { key: digest, with_evidence })
        };
        let lookups: Vec<_> = keys.into_iter().filter_map(lookup).collect();
        if lookups.iter().all(|lookup| self.disk.0.findings.get(lookup).is_some()) {
            Vec::new()
        } else {
            lookups
        }
    }

    pub fn reads(&self, lookups: impl IntoIterator<Item = Lookup>) -> Reads {
        let OnDisk { runs, spills, .. } = &self.disk.0;
        let locate = |lookup: Lookup| {
            let hash = self.salt.hash(lookup.key);
            (lookup, runs.candidates(hash, lookup.key).map(|run| (run.clone(), run.block_of(hash))).collect())
        };
        Reads { spills: *spills, lookups: lookups.into_iter().map(locate).collect() }
    }

    pub fn fetched(&mut self, Fetched { spills, findings }: Fetched) {
        if spills == self.disk.0.spills {
            self.disk.0.findings.add(findings);
        }
    }
}

/// Writing runs.
impl Ledger {
    /// The memory that a checkpoint would free.
    pub fn table_bytes(&self) -> u64 {
        self.recent.bytes() + self.spilling.bytes()
    }

    pub(crate) fn table_count(&self) -> u64 {
        self.recent.count() + self.spilling.count()
    }

    /// The size of the runs that a checkpoint would let shrink to half or less.
    pub fn retired_bytes(&self) -> u64 {
        self.disk.0.runs.retired_bytes
    }

    pub fn runs(&self) -> impl Iterator<Item = &Arc<Run>> {
        self.disk.0.runs.iter()
    }

    /// The decisions that are in no run.
    pub(crate) fn table_images(&self) -> Vec<TableImage> {
        self.tables().map(Table::image).collect()
    }

    /// Returns what a checkpoint writes to runs, and what it holds itself: the decisions since one that failed.
    pub(crate) fn begin_spill(&mut self) -> (Spill, TableImage) {
        if self.spilling.count() == 0 {
            self.spilling = std::mem::take(&mut self.recent);
        }
        self.disk.0.begun_retired = self.retired.clone();
        (Spill { table: self.spilling.image(), salt: self.salt }, self.recent.image())
    }

    /// The checkpoint that was begun last is stored, with these runs. Returns what takes a while to free.
    pub fn spilled(&mut self, runs: Vec<Run>) -> Box<dyn Send> {
        let disk = &mut self.disk.0;
        disk.stored_retired = disk.begun_retired.clone();
        disk.runs.allow_dropping(&disk.stored_retired);
        disk.runs.replace(&[], runs, &self.retired, &disk.stored_retired);
        disk.spills += 1;
        Box::new((std::mem::take(&mut self.spilling), std::mem::take(&mut disk.findings)))
    }

    /// Only one may be under way.
    pub fn next_merge(&self) -> Option<Merge> {
        let OnDisk { runs, stored_retired, .. } = &self.disk.0;
        Some(Merge { inputs: runs.next_to_merge()?, retired: stored_retired.clone(), salt: self.salt })
    }

    pub fn merged(&mut self, merge: &Merge, runs: Vec<Run>) {
        let disk = &mut self.disk.0;
        disk.runs.replace(&merge.inputs, runs, &self.retired, &disk.stored_retired);
    }

    /// It takes part in no more merges. Its sound blocks still answer.
    pub fn mark_damaged(&mut self, run: u64) {
        self.disk.0.runs.mark_damaged(run);
    }
}

/// Recovering.
impl Ledger {
    /// `total` is about the number of entries in all the epoch's pages.
    pub(crate) fn restore(
        &mut self,
        epoch: &EpochName,
        total: usize,
        page: &LedgerPage,
    ) -> Result<(), Malformed> {
        if !(1..=PAGE_ENTRIES).contains(&page.entries.len()) {
            return Err(Malformed("a page of decisions has the wrong size".into()));
        }
        for (slot, entry) in page.entries.iter().enumerate() {
            self.recent.insert(
                self.salt,
                (&epoch.0, epoch.1),
                || total.min(1 << 28),
                *entry,
                &page.sums_at(slot),
            );
        }
        Ok(())
    }

    /// Takes one decision into memory, unless it is retired.
    pub(crate) fn adopt(
        &mut self,
        epoch: &EpochName,
        entry: LedgerEntry,
        sums: &[i64],
        evidence: Option<Sealed>,
    ) {
        let (namespace, epoch) = epoch;
        if !self.is_retired(namespace, *epoch) {
            self.recent.insert(self.salt, (namespace, *epoch), || 0, entry, sums);
            evidence
                .into_iter()
                .for_each(|it| self.insert_evidence((namespace.clone(), *epoch, key_of(&entry)), it));
        }
    }

    /// Call it after the checkpoint is restored, and before any record.
    pub fn restore_runs(&mut self, runs: Vec<Run>) {
        self.disk.0.stored_retired = self.retired.clone();
        self.disk.0.runs.replace(&[], runs, &self.retired, &self.retired);
    }

    /// Takes a sound block of a damaged run into memory. `epochs` are the run's.
    pub fn salvage(&mut self, epochs: &[EpochName], mut block: &[u8]) -> Result<(), Malformed> {
        while !block.is_empty() {
            let entry = RunEntry::take(&mut block)?;
            let (sums, evidence) = entry.extras()?;
            self.adopt(epochs.get(entry.epoch()).ok_or_else(unknown_epoch)?, *entry.head(), &sums, evidence);
        }
        Ok(())
    }
}
