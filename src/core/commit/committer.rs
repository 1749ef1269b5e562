//! The one type that commits. It owns the durable state and the journal, and every record passes through it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use protocol::view::{Arena, List, View};
use protocol::{
    Answer, CommitAbort, CommitKeyView, Counters, Decision, Durability, EffectView, Error, Receipt, Text,
};

use super::claims::current_claims;
use super::fences::{Fence, RolelessFences};
use super::guards::{Resolved, blob_sizes, check_dependencies, resolve_writes};
use super::journal::{Batch, Journal};
use super::terms::Terms;
use crate::call::Call;
use crate::digest::Digest;
use crate::durable::{DurableState, Image};
use crate::format::{Authority, CommitRecord, EffectId, Intent, RecordBody, Tie, Unsettled, Validation};
use crate::ledger::{Ledger, Prior, sealed_bytes, unread};
use crate::payload::{CONTROL_RECORD_BYTES, claim_bytes, effect_key, grant_bytes, record_bytes_of};
use crate::proposed::Proposed;
use crate::state::{Blobs, Mention, NO_BRANCH, Touch};
use crate::trace::{Tracer, record_events};
use crate::turn::Now;
use crate::unhashed::Unhashed;
use crate::waits::Waits;
use crate::work::Work;

const CHECKED: &str = "a record is checked before it is decided";

/// What a commit has done to the outbox, for the schedule to follow.
#[derive(Clone, Hash)]
pub enum OutboxChange {
    Added(EffectId),
    Acknowledged(EffectId, Arc<Intent>),
}

#[derive(Clone, Hash)]
pub struct Committer {
    durable: DurableState,
    journal: Journal,
    /// The index up to which watchers were woken and old versions dropped.
    published: u64,
    /// Of the latest image for a checkpoint on the disk.
    spill_index: Unhashed<u64>,
    pub blobs: Blobs,
    pub roleless: RolelessFences,
    pub outbox_changes: VecDeque<OutboxChange>,
    pub counters: Unhashed<Counters>,
    pub tracer: Unhashed<Tracer>,
}

/// Deciding. A commit passes `admit`, its own guards and `prepare`, in that order, and is then given to `decide`.
impl Committer {
    /// Checks the epoch, the earlier decision and the fence. The error may be `already_decided`.
    pub fn admit<'a>(
        &self,
        terms: &Terms,
        call: &Call,
        fence: &str,
        proposed: &Proposed<'a>,
    ) -> Result<Authority<'a>, Decision> {
        let Proposed { key, key_digest, ref payload, .. } = *proposed;
        match self.durable.ledger.find_digested(key, key_digest, proposed.may_be_old) {
            Prior::Absent => self.authority(terms, call, fence, key, key_digest),
            Prior::Unread => Err(unread()),
            Prior::Expired => Err(Decision::Expired),
            Prior::Aborted { index } => Err(Decision::Aborted { index }),
            Prior::Committed { index, payload_digest, sums } if payload_digest == proposed.payload_digest => {
                let seed = self.durable.settings.effect_seed();
                let key = |effect: &EffectView| effect_key(seed, key_digest, effect.name).to_text();
                Err(Decision::AlreadyDecided(Receipt {
                    index,
                    durability: self.durable.settings.durability,
                    sums: payload.added_keys().map(Text::from).zip(sums).collect(),
                    effect_keys: payload.effects.iter().map(key).collect(),
                }))
            }
            Prior::Committed { index, .. } => Err(Decision::ConflictSameKey { index }),
        }
    }

    fn authority<'a>(
        &self,
        terms: &Terms,
        call: &Call,
        fence: &str,
        key: CommitKeyView<'a>,
        key_digest: Digest,
    ) -> Result<Authority<'a>, Decision> {
        Ok(Authority {
            key,
            key_digest,
            uid: call.uid,
            owner: self.owner_of(fence)?,
            durability: self.durable.settings.durability,
            fingerprint: terms.roster.fingerprint_of(call),
        })
    }

    /// Checks claims, blobs, arithmetic, invariants and room. Nothing else may be decided before the record is.
    pub fn prepare<'a>(
        &self,
        terms: &Terms,
        authority: Authority<'a>,
        &Proposed { payload, payload_digest, .. }: &Proposed<'a>,
        settles: &[&str],
        validation: Validation,
        arena: &'a Arena,
    ) -> Result<CommitRecord<'a>, Decision> {
        let settles = if settles.is_empty() { &[] } else { current_claims(&self.durable, settles, arena)? };
        let blob_sizes = blob_sizes(&self.durable, &self.blobs, &payload, arena)?;
        let Resolved { writes, sums } = resolve_writes(&self.durable, &payload, arena)?;
        let evidence_bytes = validation.evidence.as_ref().map_or(0, sealed_bytes);
        let log_bytes = record_bytes_of(&payload, settles.len()) + evidence_bytes;
        let log_bytes = if self.logs_commits() { log_bytes } else { CONTROL_RECORD_BYTES };
        terms.check_log_room(&self.journal, log_bytes).or_else(|refusal| {
            let is_there = |(key, _): &(&str, _)| self.durable.state.latest(key).is_some();
            let only_frees = payload.effects.is_empty()
                && writes.iter().all(|(_, value)| value.is_none())
                && (!settles.is_empty() || writes.iter().any(is_there));
            if only_frees && terms.has_reserve_for_freeing(&self.journal, log_bytes) {
                Ok(())
            } else {
                Err(refusal)
            }
        })?;
        terms.check_backlog(&self.durable, payload.effects.len(), settles.len())?;
        let settled_bytes =
            settles.iter().filter_map(|&id| self.durable.outbox.get(id)).map(Unsettled::bytes).sum();
        terms.check_memory(&self.durable, writes, &payload.effects, evidence_bytes, settled_bytes)?;

        let key = |effect: &EffectView| {
            effect_key(self.durable.settings.effect_seed(), authority.key_digest, effect.name)
        };
        let effect_keys = arena.alloc_slice_fill_iter(payload.effects.iter().map(key));
        Ok(CommitRecord {
            authority,
            payload_digest,
            validation,
            payload,
            sums,
            blob_sizes,
            effect_keys,
            settles,
        })
    }

    /// Nothing may fail from here on. `branch` is the serial of the branch that commits, if any.
    pub fn decide(&mut self, now: Now, commit: &CommitRecord, branch: u64) -> Receipt {
        let CommitRecord { payload, sums, effect_keys, settles, .. } = commit;
        for &id in *settles {
            let effect = self.durable.outbox.get(id).expect("a current claim names an unsettled effect");
            self.outbox_changes.push_back(OutboxChange::Acknowledged(id, effect.intent.clone()));
        }
        let pending_bytes = self.journal.pending_bytes();
        let index = self.journal.append_commit(commit, now.unix_ms);
        let log_bytes = self.journal.pending_bytes() - pending_bytes;
        self.tracer.0.record_all(|stem| {
            record_events(
                &commit.to_record(index, now.unix_ms),
                &self.durable.outbox,
                stem,
                branch,
                log_bytes,
            )
        });
        self.durable.work.add(1 + payload.writes.len() + effect_keys.len() + settles.len(), log_bytes);
        self.durable.apply_commit(commit, Touch { index, branch }, now).expect(CHECKED);
        self.counters.0.commits += 1;

        let durability = commit.authority.durability;
        let mut receipt = Receipt { index, durability, sums: BTreeMap::new(), effect_keys: Vec::new() };
        if !sums.is_empty() {
            receipt.sums.extend(payload.added_keys().map(Text::from).zip(sums.iter().copied()));
        }
        if !effect_keys.is_empty() {
            receipt.effect_keys.extend(effect_keys.iter().map(|key| key.to_text()));
            let added = (0..=u16::MAX).take(effect_keys.len()).map(|position| EffectId { index, position });
            self.outbox_changes.extend(added.map(OutboxChange::Added));
        }
        receipt
    }

    /// Closes a key that is undecided, and returns the index of that.
    pub fn abort(&mut self, terms: &Terms, call: &Call, params: &CommitAbort) -> Result<u64, Decision> {
        let key = params.key();
        let authority = self.authority(terms, call, &params.fence, key.view(), Digest::of_key(key.view()))?;
        check_dependencies(&self.durable, &List::of(&params.after, &Arena::new()))?;
        terms.check_log_room(&self.journal, CONTROL_RECORD_BYTES)?;
        terms.check_memory(&self.durable, &[], &[], 0, 0)?;
        Ok(self.append(terms.now, RecordBody::Abort(authority.to_header())))
    }

    /// Decides a record that is no commit, and so may use the log's reserve.
    pub fn append_control(&mut self, terms: &Terms, body: RecordBody) -> Result<(), Error> {
        let bytes = match &body {
            RecordBody::Grant(_, grant) => grant_bytes(grant.targets.as_deref()),
            RecordBody::Claim(effects)
            | RecordBody::LimitedClaim(effects, _)
            | RecordBody::TiedClaim(effects, ..) => claim_bytes(effects.len()),
            RecordBody::Report(_, report) => CONTROL_RECORD_BYTES + report.bytes(),
            RecordBody::Cron(_, Some(cron)) => CONTROL_RECORD_BYTES + cron.payload.size() as u64,
            _ => CONTROL_RECORD_BYTES,
        };
        terms.check_reserve(&self.durable, &self.journal, bytes)?;
        self.append(terms.now, body);
        Ok(())
    }

    /// The tie must name the next index. It fits in the log's reserve.
    pub fn append_tie(&mut self, now: Now, tie: &Tie) {
        self.journal.doubt(tie.clone());
        if self.logs_commits() {
            self.append(now, RecordBody::Tie(tie.clone()));
        }
    }

    /// Makes sure that all that is decided is flushed before it is visible.
    pub fn request_flush(&mut self, terms: &Terms) -> Result<(), Error> {
        if self.journal.is_flush_requested() { Ok(()) } else { self.append_control(terms, RecordBody::Mark) }
    }

    /// As `decide`, for any other record.
    fn append(&mut self, now: Now, body: RecordBody) -> u64 {
        let pending_bytes = self.journal.pending_bytes();
        let record = self.journal.append(body, now.unix_ms);
        let log_bytes = self.journal.pending_bytes() - pending_bytes;
        self.tracer
            .0
            .record_all(|stem| record_events(&record, &self.durable.outbox, stem, NO_BRANCH, log_bytes));
        self.durable.work.add(1, log_bytes);
        let index = record.index;
        self.durable.apply(record, now).expect(CHECKED);
        index
    }

    /// The error is the generation that the fence's role has now, if it has a role.
    pub fn current_fence(&self, text: &str) -> Result<Fence, Option<u64>> {
        let fence = Fence::parse(text).ok_or(None)?;
        match fence.role.map(|number| self.durable.roles.get(number)) {
            None if self.roleless.contains(fence.secret) => Ok(fence),
            Some(Some(role)) if role.secret == Some(fence.secret) => Ok(fence),
            role => Err(role.flatten().map(|role| role.generation)),
        }
    }

    /// The role and generation of a current fence.
    pub fn owner_of(&self, fence: &str) -> Result<Option<(Text, u64)>, Decision> {
        let fence = self.current_fence(fence).map_err(|generation| Decision::StaleOwner { generation })?;
        let role = fence.role.and_then(|number| self.durable.roles.get(number));
        Ok(role.map(|role| (role.name.clone(), role.generation)))
    }

    /// Counts a decision, and returns the index that it depends on.
    pub fn note_decision(&mut self, decision: &Decision) -> u64 {
        if let Decision::Committed(receipt) = decision {
            return receipt.index;
        }
        if let Some(cause) = decision.cause() {
            *self.counters.0.refusals.entry(cause).or_default() += 1;
        }
        match decision {
            Decision::AlreadyDecided(receipt) => receipt.index,
            Decision::ConflictSameKey { index } | Decision::Aborted { index } => *index,
            _ => self.journal.decided(),
        }
    }

    /// If not, a commit adds no more to the log than a mark.
    pub fn logs_commits(&self) -> bool {
        self.durable.settings.durability != Durability::Volatile
    }
}

/// Storing what is decided, and showing what is stored.
impl Committer {
    pub fn start(mut durable: DurableState, tracer: Tracer, now: Now) -> Self {
        let journal = Journal::start(&durable);
        if journal.decided() > durable.index {
            // Commits that watchers saw may be gone, and nothing says which.
            if durable.settings.durability == Durability::Volatile {
                durable.history.note_leap(journal.decided());
            }
            durable.history.restart_after(durable.index + 1..journal.decided());
        }
        durable.history.restamp(now);
        Self {
            published: journal.visible(),
            spill_index: Unhashed(0),
            durable,
            journal,
            blobs: Blobs::default(),
            roleless: RolelessFences::default(),
            outbox_changes: VecDeque::new(),
            counters: Unhashed::default(),
            tracer: Unhashed(tracer),
        }
    }

    pub fn durable(&self) -> &DurableState {
        &self.durable
    }

    pub fn ledger_mut(&mut self) -> &mut Ledger {
        self.durable.ledger_mut()
    }

    pub fn begin_spill(&mut self, terms: &Terms) -> Result<Image, Error> {
        self.request_flush(terms)?;
        // A checkpoint's file is named by its index, and must never replace one that a manifest may name.
        if self.spill_index.0 == self.durable.index {
            self.append_control(terms, RecordBody::Mark)?;
        }
        self.spill_index.0 = self.durable.index;
        Ok(self.durable.begin_spill())
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    pub fn published(&self) -> u64 {
        self.published
    }

    /// Keeps the state at `index`, which must be visible or later, readable until `unpin`.
    pub fn pin(&mut self, index: u64) {
        self.durable.state.pin(index);
    }

    /// Call it before a request that may read old versions.
    pub fn file_old_versions(&mut self) {
        self.durable.state.file_old_versions();
    }

    pub fn unpin(&mut self, index: u64) {
        self.durable.state.unpin(index);
    }

    /// Sends `answer` once index `after` is certain.
    pub fn reply(&mut self, call: Call, answer: Answer, after: u64) {
        self.journal.reply(call, answer, after);
    }

    pub fn take_replies(&mut self) -> impl Iterator<Item = (Call, Answer)> {
        self.tracer.0.answered(self.journal.released().iter().map(|(call, answer)| (call, Some(answer))));
        self.journal.take_replies()
    }

    pub fn take_batch(&mut self, terms: &Terms) -> Option<Batch> {
        // A batch that goes out anyway says which ties are certain. Damage to a partner can then void none of it.
        let certain = self.journal.certain();
        if self.durable.ties.open.front().is_some_and(|(first, _)| *first <= certain)
            && self.journal.has_batch()
        {
            // With no room, a later batch says it.
            _ = self.append_control(terms, RecordBody::Certain(certain));
        }
        let batch = self.journal.take_batch()?;
        self.counters.0.batches += 1;
        self.counters.0.log_bytes += batch.records.len() as u64;
        self.tracer.0.batch_taken();
        Some(batch)
    }

    pub fn stored(&mut self, batch: Batch) {
        self.tracer.0.batch_stored(batch.last_index, batch.records.len() as u64);
        self.journal.stored(batch);
    }

    /// Its ties up to index `through` are certain. It forgets the partners that no longer `exist`.
    pub fn confirm(&mut self, through: u64, exists: impl Fn(&Digest) -> bool) {
        self.journal.confirm(through);
        self.durable.ties.partners.retain(|partner, _| exists(partner));
    }

    /// Wakes the watchers of what has become visible, and lets go of what no reader can see any more.
    pub fn publish(&mut self, waits: &mut Waits, now: Now) {
        let (before, visible) = (self.published, self.journal.visible());
        if before < visible {
            self.published = visible;
            if waits.watches_state() {
                for change in self.durable.history.since(before).take_while(|change| change.index <= visible)
                {
                    waits.wake_state_watchers(change.key, before);
                }
            }
            waits.note_published(visible);
            self.durable.state.publish(visible);
        }
        for mentions in [&mut self.durable.state.mentions, &mut self.durable.outbox.mentions] {
            if !mentions.news.is_empty() {
                mentions.news.drain(..).for_each(|mention| self.blobs.note(mention, now));
            }
        }
        self.blobs.free_doomed(self.journal.certain());
    }

    /// Dooms the blobs that nothing has named for their whole reprieve.
    pub fn doom_blobs(&mut self, terms: &Terms) {
        while let Some(digest) = self.blobs.next_unnamed(|digest| self.durable.names_blob(digest), terms.now)
        {
            if self.durable.settings.durability == Durability::CrashDurable
                || self.request_flush(terms).is_ok()
            {
                self.blobs.doom(digest, self.journal.decided());
            } else {
                self.blobs.note(Mention::Dropped(digest), terms.now);
            }
        }
    }

    /// As [`DurableState::forget`].
    pub fn forget(&mut self, through: u64, now: Now, allowance: &mut u64) {
        self.durable.forget(through.min(self.published), now, allowance);
    }

    /// As [`DurableState::evict_oldest`].
    pub fn evict_oldest(&mut self, through: u64, allowance: &mut u64) -> bool {
        self.durable.evict_oldest(through.min(self.published), allowance)
    }

    /// Forgets the finished effect that is due to go first.
    pub fn forget_finished(&mut self) {
        self.durable.outbox.finished.forget_next();
    }

    pub fn work_mut(&mut self) -> &mut Work {
        &mut self.durable.work
    }

    pub fn next_deadline_ms(&self) -> Option<u64> {
        self.blobs
            .next_deadline_ms()
            .into_iter()
            .chain(self.durable.history.next_deadline_ms(self.published))
            .min()
    }

    /// Returns an answer for every reply that is held.
    pub fn close(mut self, error: &Error) -> (Vec<(Call, Answer)>, DurableState) {
        let mut answers: Vec<_> = self.journal.take_replies().collect();
        answers.extend(self.journal.into_doubts(error));
        (answers, self.durable)
    }
}
