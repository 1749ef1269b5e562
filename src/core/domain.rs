//! A domain: its committer and its parts, and the order in which they run.

use std::sync::Arc;

use protocol::Decision;
use protocol::{
    Answer, Capability, CommitKey, CommitPart, DomainInfo, DomainRequest, Durability, Entry, Error,
};
use protocol::{ErrorKind, Text, TraceEvent, Usage};

use crate::blobs::is_attachment_current;
use crate::branches::{commit_due, lookups_for_due, try_first_due};
use crate::call::{Call, ConnectionId};
use crate::commit::{Batch, Committer, Terms};
use crate::context::{Context, Handled, Part, Step};
use crate::digest::Secrets;
use crate::durable::{DurableState, Image};
use crate::format::{DomainSettings, Holder};
use crate::ledger::{Ledger, Lookup};
use crate::lookups::lookups_of;
use crate::parts::Parts;
use crate::payload::{CONTROL_RECORD_BYTES, record_bytes};
use crate::proposals::decide_proposal;
use crate::proposed::{ProposalRun, stage};
use crate::roster::Roster;
use crate::state::{BlobFile, Interval, Mention};
use crate::task::{Attachment, IoTask};
use crate::trace::{Tracer, describe_request};
use crate::turn::{Limits, Moment, Now, Turn};
use crate::waits::Waits;

/// However short memory is, a domain keeps this much of what could be evicted, so that watches and chains go on.
const EVICTABLE_BYTES_KEPT: u64 = 64 << 10;

/// What a domain takes of the daemon's memory.
#[derive(Clone, Copy)]
pub struct Footprint {
    /// The durable state, and what live branches, rounds, messages and a trace hold. Only clients can free it.
    pub kept_bytes: u64,
    /// History, tombstones, and ended branches and rounds. It never causes a refusal.
    pub evictable_bytes: u64,
}

#[derive(Clone, Hash)]
pub struct Domain {
    committer: Committer,
    parts: Parts,
    waits: Waits,
    tasks: Vec<(Call, IoTask)>,
    secrets: Secrets,
    limits: Limits,
    roster: Arc<Roster>,
    /// The last turn ended before all that was due was freed.
    has_garbage: bool,
    /// The last turn ended before all readers were served. Requests go before them, so only `tick` serves more.
    is_behind: bool,
}

/// A domain during one call from outside.
pub struct Running<'a> {
    pub cx: Context<'a>,
    pub parts: &'a mut Parts,
    tasks: &'a mut Vec<(Call, IoTask)>,
    is_behind: bool,
}

impl Running<'_> {
    pub fn conclude(&mut self, call: Call, handled: Handled) {
        let cx = &mut self.cx;
        // Whatever a guest is told, it is also told that its grant exists.
        let granted = cx.access(call.uid).grant().map_or(0, |(index, _)| *index);
        match handled {
            Ok(Step::Reply(reply, after)) => {
                cx.durable().work.add(reply.items(), reply.value_bytes() as u64);
                cx.committer.reply(call, Ok(reply), after.max(granted));
            }
            Ok(Step::Yield(rest)) => cx.waits.yield_turn(call, rest),
            Ok(Step::Wait(waiting)) => cx.waits.insert(call, waiting, cx.terms.now),
            Ok(Step::IoTask(task)) => self.tasks.push((call, task)),
            Ok(Step::Taken) => {}
            Err(error) => {
                let shows_state =
                    !matches!(error.kind, ErrorKind::Invalid | ErrorKind::Limit | ErrorKind::NotFound);
                let after = if shows_state { cx.decided() } else { granted };
                cx.committer.reply(call, Err(error), after);
            }
        }
    }

    /// Lets the parts follow what has changed, and retries the waiting calls that were woken.
    pub fn catch_up(&mut self) {
        loop {
            let Self { cx, parts, is_behind, .. } = self;
            cx.committer.publish(cx.waits, cx.terms.now);
            while let Some(serial) = parts.branches.failed.pop() {
                parts.messages.withdraw_branch(serial);
            }
            parts.each_mut().into_iter().for_each(|part| part.catch_up(cx));
            let with_readers = !*is_behind && !cx.durable().work.is_slice_spent();
            let Some((call, request)) = cx.waits.resume_next(cx.terms.now, with_readers) else { return };
            cx.durable().work.add(1, 0);
            cx.terms.held_bytes = held_bytes(parts, cx.committer);
            self.handle(call, request);
        }
    }

    fn handle(&mut self, call: Call, request: DomainRequest) {
        self.cx.committer.file_old_versions();
        let handled = self.parts.handle(&mut self.cx, &call, request);
        self.conclude(call, handled);
    }
}

/// What is never stored, and lasts as long as a client needs it.
fn held_bytes(parts: &Parts, committer: &Committer) -> u64 {
    parts.each().iter().map(|part| part.bytes()).sum::<u64>() + committer.tracer.0.bytes()
}

/// What can change it.
impl Domain {
    /// Starts to serve what recovery found. `seed` must be random, secret, and new at every start.
    pub fn start(durable: DurableState, limits: Limits, seed: [u8; 32], now: Now) -> Self {
        let mut secrets = Secrets::new(seed);
        let branch_stem = Text::from(format!("{:016x}-", secrets.next().short()));
        let mut domain = Self {
            parts: Parts::start(&durable, branch_stem.clone(), &mut secrets, now),
            committer: Committer::start(durable, Tracer::new(branch_stem), now),
            has_garbage: false,
            is_behind: false,
            waits: Waits::default(),
            tasks: Vec::new(),
            secrets,
            limits,
            roster: Arc::default(),
        };
        domain.waits.note_published(domain.visible());
        domain
    }

    pub(crate) fn run(&mut self, Turn { now, room, moment }: Turn) -> Running<'_> {
        let Self { committer, parts, waits, tasks, secrets, limits, roster, is_behind, .. } = self;
        committer.tracer.0.set_moment(moment);
        let terms = Terms { now, room, limits, roster, held_bytes: held_bytes(parts, committer) };
        let commits_waiting = parts.branches.waiter_count();
        Running {
            cx: Context { committer, waits, secrets, terms, commits_waiting },
            parts,
            tasks,
            is_behind: *is_behind,
        }
    }

    pub fn handle(&mut self, call: Call, request: DomainRequest, turn: Turn) {
        let mut running = self.run(turn);
        let committer = &mut *running.cx.committer;
        if committer.tracer.0.is_recording() {
            let event = describe_request(&request, |fence| committer.owner_of(fence).ok().flatten());
            committer.tracer.0.requested(&call, event);
        }
        running.handle(call, request);
        running.catch_up();
    }

    /// Decides a run of proposals a stage at a time, and leaves their requests out of a trace. It returns how many it has
    /// taken from the start. It stops at one that is invalid or lacks some resource, which `handle` must then be given.
    pub fn propose_all(&mut self, ProposalRun { calls, proposals, arena }: ProposalRun, turn: Turn) -> usize {
        let mut running = self.run(turn);
        let cx = &running.cx;
        let staged = stage(proposals, |params| cx.payload_of(params, arena).ok(), cx.durable(), arena);
        let mut taken = 0;
        for ((call, params), proposed) in calls.iter().zip(proposals).zip(staged) {
            let Running { cx, parts, .. } = &mut running;
            if cx.durable().work.is_slice_spent() {
                break;
            }
            let decision = decide_proposal(&parts.rounds, cx, call, params, proposed, arena);
            if matches!(decision, Decision::ResourceDenied { .. }) {
                break;
            }
            let handled = cx.decision(call, decision);
            running.conclude(call.clone(), handled);
            taken += 1;
        }
        running.catch_up();
        taken
    }

    /// Whether it has had its share of the shard's turn. Further requests should wait for the next slice.
    pub fn is_slice_spent(&self) -> bool {
        self.durable().work.is_slice_spent() || !self.parts.branches.due.is_empty()
    }

    pub fn begin_slice(&mut self) {
        self.committer.work_mut().begin_slice();
    }

    /// Ends the turn, and what has run out. Call it after the requests that have arrived, so that renewals count first.
    pub fn tick(&mut self, turn: Turn) {
        self.tick_within(turn, u64::MAX);
    }

    /// As `tick`, and evicts all but `evictable_bytes`. What takes too long is left for the next one, which is then due.
    pub fn tick_within(&mut self, turn: Turn, evictable_bytes: u64) {
        self.begin_slice();
        self.is_behind = false;
        let mut running = self.run(turn);
        commit_due(&mut running.parts.branches, &running.parts.rounds, &mut running.cx);
        running.parts.each_mut().into_iter().for_each(|part| part.tick(&mut running.cx));
        running.catch_up();
        let Running { cx, parts, .. } = &mut running;
        cx.waits.expire(turn.now, cx.committer.published(), parts.branches.events.end());
        cx.committer.doom_blobs(&cx.terms);
        running.catch_up();
        // Last, because a woken watcher must find the history that woke it.
        let mut allowance = self.committer.work_mut().end_turn();
        self.committer.forget(self.waits.history_needed_above(), turn.now, &mut allowance);
        self.evict(evictable_bytes.max(EVICTABLE_BYTES_KEPT), &mut allowance);
        self.parts.branches.free_remains(&mut allowance);
        (self.has_garbage, self.is_behind) = (allowance == 0, self.waits.has_readers());
    }

    /// Takes from whatever holds the most, so that a flood of one kind leaves the others alone.
    fn evict(&mut self, down_to_bytes: u64, allowance: &mut u64) {
        while *allowance > 0 && self.evictable_bytes() > down_to_bytes {
            *allowance -= 1;
            let history_bytes = self.durable().evictable_bytes();
            let largest = self.parts.each_mut().into_iter().max_by_key(|part| part.evictable_bytes());
            let has_evicted = match largest.filter(|part| part.evictable_bytes() > history_bytes) {
                Some(part) => part.evict_oldest(),
                None => self.committer.evict_oldest(self.waits.history_needed_above(), allowance),
            };
            if !has_evicted {
                return;
            }
        }
    }

    pub fn disconnect(&mut self, connection: ConnectionId, turn: Turn) {
        let mut running = self.run(turn);
        running.cx.waits.disconnect(connection);
        running.cx.committer.tracer.0.disconnect(connection);
        running.parts.each_mut().into_iter().for_each(|part| part.disconnect(&mut running.cx, connection));
        running.catch_up();
    }

    /// Frees the roles and claims that outlasted the restart, of each holder that `is_dead`.
    pub fn bury(&mut self, mut is_dead: impl FnMut(&Holder) -> bool, turn: Turn) {
        let mut running = self.run(turn);
        running.parts.each_mut().into_iter().for_each(|part| part.bury(&mut running.cx, &mut is_dead));
        running.catch_up();
    }

    /// The records decided since the last batch, unless that one is still being stored.
    pub fn take_batch(&mut self, turn: Turn) -> Option<Batch> {
        let cx = self.run(turn).cx;
        cx.committer.take_batch(&cx.terms)
    }

    /// The batch is stored as it asked to be.
    pub fn stored(&mut self, batch: Batch, turn: Turn) {
        let mut running = self.run(turn);
        running.cx.committer.stored(batch);
        running.catch_up();
    }

    /// Replies that no crash can take back.
    pub fn take_replies(&mut self) -> impl Iterator<Item = (Call, Answer)> {
        self.committer.take_replies()
    }

    /// Authorized requests that need I/O, which the daemon performs and answers.
    pub fn take_tasks(&mut self) -> Vec<(Call, IoTask)> {
        self.committer.tracer.0.answered(self.tasks.iter().map(|(call, _)| (call, None)));
        let certain = self.certain();
        self.tasks.extract_if(.., |(_, task)| task.shows_through() <= certain).collect()
    }

    /// A consistent image of all that is decided. It may be stored once `certain` reaches its index: the log
    /// is then flushed that far. `None` if the log has no room for the record that asks for the flush.
    pub fn begin_checkpoint(&mut self, turn: Turn) -> Option<Image> {
        let mut cx = self.run(turn).cx;
        cx.committer.request_flush(&cx.terms).ok()?;
        cx.counters().checkpoints += 1;
        Some(self.image())
    }

    /// As `begin_checkpoint`, for a checkpoint that moves the decisions into runs. The ledger must be told once it is stored.
    pub fn begin_spill(&mut self, turn: Turn) -> Option<Image> {
        let mut cx = self.run(turn).cx;
        let image = cx.committer.begin_spill(&cx.terms).ok()?;
        cx.counters().checkpoints += 1;
        Some(image)
    }

    /// For moving decisions between memory and the disk, which changes none of them.
    pub fn ledger_mut(&mut self) -> &mut Ledger {
        self.committer.ledger_mut()
    }

    /// Refuses the commit whose `lookups_for_due` cannot be read.
    pub fn refuse_due(&mut self, turn: Turn) {
        let mut running = self.run(turn);
        try_first_due(&mut running.parts.branches, &running.parts.rounds, &mut running.cx);
        running.catch_up();
    }

    /// Takes up the flows as they are now. It must be told of each change, and returns whether it cared.
    pub fn set_roster(&mut self, roster: Arc<Roster>, turn: Turn) -> bool {
        let before = std::mem::replace(&mut self.roster, roster);
        self.committer.tracer.0.follow(&self.roster);
        let is_in_use = self.parts.messages.bytes() > 0;
        if is_in_use {
            self.parts.messages.follow(&before, &self.roster);
            self.run(turn).catch_up();
        }
        is_in_use
    }

    pub fn set_limits(&mut self, limits: Limits) {
        self.limits = limits;
    }

    /// Takes in a file that has just become durable.
    pub fn add_blob(&mut self, file: BlobFile, ttl_ms: Option<u64>, now: Now) {
        self.committer.blobs.add(file, ttl_ms, now);
    }

    /// Has the next `tick` free the blobs that are only kept in case somebody comes for them. False if there is none.
    pub fn shed_blobs(&mut self) -> bool {
        self.committer.blobs.shed()
    }

    /// Takes in a durable file that was there at the start. Give the oldest first.
    pub fn find_blob(&mut self, file: BlobFile, age_ms: u64, now: Now) {
        self.committer.blobs.find(file, age_ms, now);
        if self.durable().names_blob(&file.digest) {
            self.committer.blobs.note(Mention::Made(file.digest), now);
        }
    }

    /// Files that nothing names, now or after any crash.
    pub fn take_freed_blobs(&mut self) -> Vec<BlobFile> {
        self.committer.blobs.take_freed()
    }

    /// Launch `sequence` of `buffer` has completed. Returns whether what it was for still stands.
    pub fn judge_launch(&mut self, attachment: &Attachment, buffer: Text, sequence: u64, turn: Turn) -> bool {
        let is_current = self.is_attachment_current(attachment);
        self.committer.tracer.0.set_moment(turn.moment);
        self.committer.tracer.0.record_all(|_| {
            [TraceEvent {
                speculative_branch_id: attachment.branch.clone(),
                buffer_lease_id: Some(buffer),
                gpu_event_id: Some(sequence),
                rejection_class: (!is_current).then(|| "stale".into()),
                ..TraceEvent::named(TraceEvent::DEVICE_COMPLETED)
            }]
        });
        is_current
    }

    /// Tells a trace how long the thread worked on the latest request.
    pub fn charge_request(&mut self, cpu_time_ns: u64, moment: Moment) {
        self.committer.tracer.0.set_moment(moment);
        self.committer.tracer.0.charge_request(cpu_time_ns);
    }

    /// Ends the domain, with an answer for everybody who still waits. A decision that is not known to be
    /// stored becomes `unknown_decision`; every other call gets `error`. Its remains are returned to be freed
    /// where there is time for it.
    pub fn close(mut self, error: &Error) -> (Vec<(Call, Answer)>, impl Send + use<>) {
        let (mut answers, durable) = self.committer.close(error);
        let tasks = self.tasks.into_iter().map(|(call, _)| call);
        let waiting = self.waits.into_calls().chain(self.parts.branches.take_calls()).chain(tasks);
        answers.extend(waiting.map(|call| (call, Err(error.clone()))));
        (answers, (durable, self.parts))
    }
}

/// What it can be asked.
impl Domain {
    pub fn durable(&self) -> &DurableState {
        self.committer.durable()
    }

    pub fn settings(&self) -> &DomainSettings {
        &self.durable().settings
    }

    /// Of all that is decided. It is true once `certain` reaches its index.
    pub fn image(&self) -> Image {
        self.durable().image()
    }

    /// When `tick` next has something to do, on the monotonic clock.
    pub fn next_deadline_ms(&self) -> Option<u64> {
        let can_commit = !self.parts.branches.due.is_empty() && self.lookups_for_due().is_empty();
        if self.has_garbage || self.waits.has_readers() || can_commit {
            return Some(0);
        }
        let parts = self.parts.each().map(Part::next_deadline_ms);
        parts
            .into_iter()
            .chain([self.waits.next_deadline_ms(), self.committer.next_deadline_ms()])
            .flatten()
            .min()
    }

    /// The latest index that readers see.
    pub fn visible(&self) -> u64 {
        self.committer.journal().visible()
    }

    /// The latest index that no crash takes back. It is below `visible` only while a commit across domains is.
    pub fn certain(&self) -> u64 {
        self.committer.journal().certain()
    }

    /// Whether it has a tie that is not known to be certain.
    pub fn is_in_doubt(&self) -> bool {
        self.committer.journal().is_in_doubt()
    }

    pub fn is_attachment_current(&self, attachment: &Attachment) -> bool {
        is_attachment_current(&self.parts.branches, &self.committer, attachment)
    }

    pub fn is_traced(&self) -> bool {
        self.committer.tracer.0.is_recording()
    }

    /// The latest decided index, and the commits since the start.
    pub fn progress(&self) -> (u64, u64) {
        (self.committer.journal().decided(), self.committer.counters.0.commits)
    }

    /// The bytes of records that wait for the next batch.
    pub fn pending_bytes(&self) -> u64 {
        self.committer.journal().pending_bytes()
    }

    /// At least the bytes that `request` could add to the log. The daemon holds it back while it makes room.
    pub fn log_bytes_wanted(&self, request: &DomainRequest) -> u64 {
        self.parts.log_bytes_wanted(&self.committer, request)
    }

    /// What the ledger must have fetched before `request` is handled. Until then it would be refused.
    pub fn lookups_for(&self, request: &DomainRequest) -> Vec<Lookup> {
        lookups_of(self.durable(), request)
    }

    /// As `lookups_for`, for its part of a commit across domains.
    pub fn lookups_for_part(&self, key: &CommitKey, part: &CommitPart) -> Vec<Lookup> {
        self.durable().ledger.lookups_for([key].into_iter().chain(&part.after), false)
    }

    /// As `lookups_for`, for the branch's commit that its parent has set free. The domain takes no request meanwhile.
    pub fn lookups_for_due(&self) -> Vec<Lookup> {
        lookups_for_due(&self.parts.branches, self.durable())
    }

    /// As `log_bytes_wanted`. A tie fits in the log's reserve.
    pub fn log_bytes_wanted_by(&self, part: &CommitPart) -> u64 {
        if !self.committer.logs_commits() {
            return CONTROL_RECORD_BYTES;
        }
        let evidence = self.parts.rounds.log_bytes(part.evidence.as_deref());
        record_bytes(&part.writes, &part.effects, part.settles.len()) + evidence
    }

    pub fn footprint(&self) -> Footprint {
        let kept_bytes = self.memory_bytes() + held_bytes(&self.parts, &self.committer);
        Footprint { kept_bytes, evictable_bytes: self.evictable_bytes() }
    }

    fn evictable_bytes(&self) -> u64 {
        self.durable().evictable_bytes()
            + self.parts.each().iter().map(|part| part.evictable_bytes()).sum::<u64>()
    }

    /// What the domain's quota counts. An image of it is no larger.
    pub fn memory_bytes(&self) -> u64 {
        self.durable().memory_bytes()
    }

    pub fn blob_bytes(&self) -> u64 {
        self.committer.blobs.bytes()
    }

    pub fn blob_files(&self) -> Vec<BlobFile> {
        self.committer.blobs.files().collect()
    }

    /// What a scan would be told once nothing is in doubt. Only a checker may know it sooner.
    pub fn peek(&self, prefix: Text) -> Vec<Entry> {
        let interval = Interval { prefix, ..Interval::default() };
        let found = self.durable().state.scan(&interval, self.visible());
        found
            .map(|(key, version, value)| Entry { key: key.clone(), value: Some(value.clone()), version })
            .collect()
    }

    /// Records above this index are needed to rebuild the history that watchers were promised.
    pub fn history_floor(&self) -> u64 {
        match self.settings().durability {
            Durability::CrashDurable | Durability::ReplicatedDurable => self.durable().history.floor(),
            Durability::ProcessRecoverable | Durability::Volatile => u64::MAX,
        }
    }

    /// The highest index and generation handed out. A later domain of this name starts above them.
    pub fn high_water_marks(&self) -> (u64, u64) {
        (self.committer.journal().decided(), self.durable().marks().generation)
    }

    /// The domain as `domain.list` shows it, if `uid` has any capability here.
    pub fn describe(&self, uid: u32) -> Option<DomainInfo> {
        let capabilities: Vec<Capability> = self.durable().capabilities(uid, self.certain());
        let usage = Usage {
            branches: self.parts.branches.open_count() as u64,
            memory_bytes_max: self.limits.memory_bytes,
            blobs: self.committer.blobs.count(),
            blob_bytes: self.committer.blobs.bytes(),
            ..self.durable().usage()
        };
        let counters = self.committer.counters.0.clone();
        let info =
            DomainInfo { available: true, index: self.certain(), usage, counters, ..self.settings().info() };
        (!capabilities.is_empty()).then_some(DomainInfo { capabilities, ..info })
    }
}
