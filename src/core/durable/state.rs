//! All that a domain's records build. Only a record changes it, in service and in recovery alike.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use protocol::{BlobDigest, Capability, Outcome, Text, Usage, Value};

use super::outbox::Outbox;
use super::roles::Roles;
use super::ties::Ties;
use crate::format::{ALL_CAPABILITIES, Commit, DomainSettings, EffectPhase, Grant, Malformed, Record};
use crate::format::{Authority, CommitRecord, EffectId, Intent, RecordBody, check_record};
use crate::ledger::Ledger;
use crate::state::{History, Interval, Invariants, NO_BRANCH, State, Touch};
use crate::turn::Now;
use crate::work::Work;

/// How many keys one request looks through, so that a large prefix cannot stall the shard.
const SEARCHED_KEYS_MAX: usize = 1 << 18;
/// A follower has no turn in which to forget finished effects. It is what a leader keeps under the default quota.
const REPLAYED_FINISHED_BYTES_MAX: u64 = 256 << 20;

#[derive(Clone, Hash)]
pub struct DurableState {
    pub(crate) settings: DomainSettings,
    /// Of the latest record applied.
    pub(crate) index: u64,
    pub(crate) state: State,
    pub(crate) history: History,
    pub(crate) ledger: Ledger,
    pub(crate) invariants: Invariants,
    pub(crate) roles: Roles,
    /// By user, each with the index of its record.
    pub(crate) grants: BTreeMap<u32, (u64, Grant)>,
    pub(crate) outbox: Outbox,
    pub(crate) ties: Ties,
    /// The indexes of records that a replay leaves out.
    pub(crate) voids: Vec<RangeInclusive<u64>>,
    pub(crate) work: Work,
}

impl DurableState {
    pub fn new(settings: DomainSettings) -> Self {
        Self {
            index: settings.index_floor,
            state: State::default(),
            history: History::new(settings.index_floor),
            ledger: Ledger::new(settings.identity),
            invariants: Invariants::new(&settings.invariants),
            roles: Roles::default(),
            grants: BTreeMap::new(),
            outbox: Outbox::default(),
            ties: Ties::default(),
            voids: Vec::new(),
            work: Work::default(),
            settings,
        }
    }

    pub fn settings(&self) -> &DomainSettings {
        &self.settings
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// For moving decisions between memory and the disk, which changes none of them.
    pub fn ledger_mut(&mut self) -> &mut Ledger {
        &mut self.ledger
    }

    pub fn usage(&self) -> Usage {
        Usage {
            keys: self.state.key_count(),
            decisions: self.ledger.decision_count(),
            effects: self.outbox.count(),
            memory_bytes: self.memory_bytes(),
            ..Usage::default()
        }
    }

    pub fn index(&self) -> u64 {
        self.index
    }

    /// Says that the log to be replayed holds only the records above `index`.
    pub fn log_starts_above(&mut self, index: u64) {
        self.history.restart_at(index);
    }

    /// Says which records of the log to be replayed are void. Their indexes stay used.
    pub fn leave_out(&mut self, voids: Vec<RangeInclusive<u64>>) {
        self.voids = voids;
    }

    /// Applies a stored batch. What the restored checkpoint already covers goes into the history alone.
    pub fn replay(&mut self, batch: &[u8]) -> Result<(), Malformed> {
        self.replay_at(batch, Now::default()).map(drop)
    }

    /// As `replay`, for a follower, whose history ages. Returns the batch's last index.
    pub fn replay_at(&mut self, batch: &[u8], now: Now) -> Result<u64, Malformed> {
        let mut last_index = 0;
        for record in Record::decode_batch(batch) {
            let record = record?;
            last_index = record.index;
            check_record(&record)?;
            if self.voids.iter().any(|void| void.contains(&record.index)) {
                self.index = self.index.max(record.index);
            } else if record.index > self.index {
                self.apply(record, now)?;
            } else if let RecordBody::Commit(_, commit) = record.body {
                self.recall(record.index, commit);
            }
        }
        self.finish_replay(now);
        Ok(last_index)
    }

    pub(crate) fn finish_replay(&mut self, now: Now) {
        self.state.publish(self.index);
        self.forget(self.index, now, &mut { u64::MAX });
        self.forget_mentions();
        while self.outbox.finished.bytes() > REPLAYED_FINISHED_BYTES_MAX && self.outbox.finished.forget_next()
        {
        }
    }

    /// The blobs that keys and unsettled effects name. One can come twice.
    pub fn named_blobs(&self) -> impl Iterator<Item = BlobDigest> {
        self.state.mentions.digests().chain(self.outbox.mentions.digests())
    }

    /// Old versions count while a snapshot can read them.
    pub(crate) fn names_blob(&self, digest: &BlobDigest) -> bool {
        self.state.mentions.contains(digest) || self.outbox.mentions.contains(digest)
    }

    /// What recovery replays is no news.
    pub(crate) fn forget_mentions(&mut self) {
        self.state.mentions.news.clear();
        self.outbox.mentions.news.clear();
    }

    /// The error is a record that contradicts those before it.
    pub(crate) fn apply(
        &mut self,
        Record { index, unix_ms, body }: Record,
        now: Now,
    ) -> Result<(), Malformed> {
        self.advance_to(index);
        match body {
            RecordBody::Commit(
                header,
                Commit { payload_digest, validation, writes, sums, effects, settles, .. },
            ) => {
                let decision = (&*header.namespace, header.epoch, header.key_digest);
                self.ledger.insert(decision, index, Some(payload_digest), &sums, validation.evidence);
                self.change(
                    Touch { index, branch: NO_BRANCH },
                    writes,
                    effects,
                    &settles,
                    Now { unix_ms, ..now },
                )?;
            }
            RecordBody::Abort(header) => {
                self.ledger.insert(
                    (&header.namespace, header.epoch, header.key_digest),
                    index,
                    None,
                    &[],
                    None,
                );
            }
            RecordBody::Owner(number, role) => self.roles.set(number, role)?,
            RecordBody::Retire { namespace, through } => self.ledger.retire(namespace, through),
            RecordBody::Grant(uid, grant) if grant.capabilities.is_empty() => _ = self.grants.remove(&uid),
            RecordBody::Grant(uid, grant) => _ = self.grants.insert(uid, (index, grant)),
            RecordBody::Claim(effects) => self.outbox.claim(effects, None, false, None, unix_ms)?,
            RecordBody::LimitedClaim(effects, attempts_max) => {
                self.outbox.claim(effects, Some(attempts_max), false, None, unix_ms)?
            }
            RecordBody::TiedClaim(effects, attempts_max, holder) => {
                self.outbox.claim(effects, attempts_max, true, holder, unix_ms)?
            }
            RecordBody::Report(effect, report) => self.outbox.report(effect, report)?,
            RecordBody::Cancel(effect) => self.outbox.conclude(effect, EffectPhase::Cancelled, unix_ms)?,
            RecordBody::Limits(target, limits) => self.outbox.queues.limit(target, limits, Vec::new()),
            RecordBody::Cron(name, cron) => self.outbox.queues.schedule(name, cron, unix_ms),
            RecordBody::Tick(name, tick_ms) => {
                let intent = self.outbox.queues.tick(self.settings.effect_seed(), name, tick_ms)?;
                self.outbox.add(index, tick_ms, [intent.into()]);
            }
            RecordBody::Settle { effect, outcome, delay_ms, uncounted } => {
                if uncounted {
                    self.outbox.uncount(effect)?;
                }
                self.outbox.conclude(effect, EffectPhase::Settled { outcome, unix_ms, delay_ms }, unix_ms)?;
            }
            RecordBody::Resolve { effect, outcome } => {
                self.outbox.conclude(effect, EffectPhase::Resolved(outcome), unix_ms)?
            }
            RecordBody::Mark => {}
            RecordBody::Tie(tie) => self.ties.open.push_back((index, tie)),
            RecordBody::Certain(through) => self.ties.close(self.settings.identity, through),
        }
        Ok(())
    }

    /// As `apply` for the same commit read back from the log, with no copy of what it does not store.
    pub(crate) fn apply_commit(
        &mut self,
        commit: &CommitRecord,
        touch: Touch,
        now: Now,
    ) -> Result<(), Malformed> {
        let Authority { key, key_digest, .. } = commit.authority;
        let (decision, evidence) =
            ((key.namespace, key.epoch, key_digest), commit.validation.evidence.clone());
        self.advance_to(touch.index);
        self.ledger.insert(decision, touch.index, Some(commit.payload_digest), commit.sums, evidence);
        self.change(touch, commit.writes(), commit.intents(), commit.settles, now)
    }

    fn advance_to(&mut self, index: u64) {
        if index > self.index + 1 {
            self.history.note_leap(index - 1);
        }
        self.index = index;
    }

    fn change(
        &mut self,
        touch: Touch,
        writes: impl IntoIterator<Item = (impl AsRef<str>, Option<Value>)>,
        effects: impl IntoIterator<Item = Arc<Intent>>,
        settles: &[EffectId],
        now: Now,
    ) -> Result<(), Malformed> {
        for (key, value) in writes {
            let (key, view) = (key.as_ref(), value.as_ref().map(Value::view));
            let replaced = self.history.push(touch.index, key, value.as_ref(), now);
            self.invariants.update(&self.state, key, view);
            *replaced = self.state.write(key, value, touch.index, touch.branch);
        }
        let unix_ms = now.unix_ms;
        self.outbox.add(touch.index, unix_ms, effects);
        let acknowledged = EffectPhase::Settled { outcome: Outcome::Acknowledged, unix_ms, delay_ms: 0 };
        settles.iter().try_for_each(|&effect| self.outbox.conclude(effect, acknowledged, unix_ms))
    }

    fn recall(&mut self, index: u64, commit: Commit) {
        if index <= self.history.floor() {
            return;
        }
        for (key, value) in commit.writes {
            if value.is_none() {
                self.state.add_tombstone(key.clone(), index, NO_BRANCH);
            }
            // Which version it replaced is not known, so it counts as the newest that is forgotten.
            let floor = self.history.floor();
            *self.history.push(index, &key, value.as_ref(), Now::default()) = floor;
        }
    }

    /// Drops the history up to index `through` that is too old or too much, and whatever nobody can see any more.
    /// Each thing dropped takes a unit of `allowance`.
    pub(crate) fn forget(&mut self, through: u64, now: Now, allowance: &mut u64) {
        self.history.forget(through, now, allowance);
        self.state.sweep_tombstones(self.history.floor(), allowance);
        self.state.free_unpinned(allowance);
    }

    /// Drops the oldest tombstone or page of history up to index `through`, or else a finished effect. False if there is none.
    pub(crate) fn evict_oldest(&mut self, through: u64, allowance: &mut u64) -> bool {
        self.state.evict_tombstone(self.history.floor())
            || self.history.drop_page(through, allowance)
            || self.outbox.finished.forget_next()
    }

    /// For state that is not yet served.
    pub fn evict_down_to(&mut self, bytes: u64) {
        while self.evictable_bytes() > bytes && self.evict_oldest(self.index, &mut 0) {}
    }

    /// Whether a key under `prefix` may have been deleted after `index`, and its tombstone evicted.
    pub(crate) fn may_hide_delete(&self, prefix: &str, index: u64) -> bool {
        index < self.state.evicted_through() && index < self.history.forgotten.latest_under(prefix)
    }

    /// Whether the history has every change under `prefix` after `index`. It may where it no longer reaches that far:
    /// a forgotten change would have left a version, or a change that replaced it, or a delete.
    pub(crate) fn remembers(&self, prefix: &Text, index: u64) -> bool {
        let history = &self.history;
        if history.reaches(index) {
            return true;
        }
        let is_forgotten = |other| (index + 1..=history.floor()).contains(&other);
        let interval = Interval { prefix: prefix.clone(), ..Interval::default() };
        let mut touches = self.state.touches(&interval).inspect(|_| self.work.add(1, 0));
        let changes = history.since(index).inspect(|_| self.work.add(1, 0));
        let mut changes = changes.filter(|change| change.key.starts_with(&**prefix));
        !history.may_have_lost_keys(prefix, index)
            && !changes.any(|change| is_forgotten(change.index) || is_forgotten(change.replaced))
            && !touches.by_ref().take(SEARCHED_KEYS_MAX).any(|(_, touched)| is_forgotten(touched))
            && touches.next().is_none()
    }

    /// A key in `interval` that was written or deleted after `index`, leaving out those that are `excused`.
    ///
    /// Either the interval's keys or the later changes give the answer. Walking both in step costs twice the
    /// shorter walk, so neither a large domain nor a busy one makes it slow.
    pub(crate) fn changed_key(
        &self,
        interval: &Interval,
        index: u64,
        excused: impl Fn(&str) -> bool,
    ) -> Option<Text> {
        let mut changes = self.history.reaches(index).then(|| self.history.since(index));
        for (key, touched) in self.state.touches(interval) {
            self.work.add(1, 0);
            if touched > index && !excused(key) {
                return Some(key.clone());
            }
            if let Some(changes) = &mut changes {
                let key = changes.next()?.key;
                if interval.contains(key) && !excused(key) {
                    return Some(key.into());
                }
            }
        }
        None
    }

    /// The users who have a grant, in order.
    pub fn grantees(&self) -> impl Iterator<Item = u32> {
        self.grants.keys().copied()
    }

    /// What `uid` may do by the grants up to index `through`.
    pub(crate) fn capabilities(&self, uid: u32, through: u64) -> Vec<Capability> {
        if self.settings.is_administered_by(uid) {
            return ALL_CAPABILITIES.into();
        }
        let grant = self.grants.get(&uid).filter(|(index, _)| *index <= through);
        grant.map(|(_, grant)| grant.capabilities.clone()).unwrap_or_default()
    }

    /// Of the history, the tombstones and the finished effects.
    pub fn evictable_bytes(&self) -> u64 {
        self.history.bytes() + self.state.tombstone_bytes() + self.outbox.finished.bytes()
    }

    pub fn memory_bytes(&self) -> u64 {
        self.state.bytes() + self.ledger.bytes() + self.outbox.bytes() + self.roles.bytes()
    }
}
