//! A domain while it is served: the pure core, over a log that is a file or etcd.

use std::io;
use std::sync::Arc;

use kernel_iface::engine::Write;
use protocol::{Answer, CommitKey, CommitPart, DomainInfo, DomainRequest, Empty, Error, GrantInfo, Reply};
use smpdc_core::{
    Batch, Call, ConnectionId, Domain, DomainSettings, DurableState, IoTask, Limits, Now, Pressure,
    ProposalRun, Room, Turn,
};
use store::Recovered;

use super::absentees::Absentees;
use super::account::Account;
use super::etcd_log::EtcdLog;
use super::file_log::{Failure, FileLog};
use super::maintenance::Maintenance;
use super::merging::Merging;
use super::parking::Parking;
use super::prefetch::Prefetch;
use super::timing::{self, CommitTimer};
use super::writer::Writer;
use crate::env::{Env, Shortage};
use crate::jobs::{Job, StorageResult};
use crate::loading::Loaded;
use crate::reply_to::ReplyTo;

#[expect(clippy::large_enum_variant, reason = "a service is boxed as a whole")]
pub enum Log {
    File(FileLog),
    Etcd(EtcdLog),
}

impl Log {
    fn disk_bytes(&self) -> u64 {
        if let Self::File(log) = self { log.maintenance.disk_bytes() } else { 0 }
    }

    fn limits(&self, env: &Env) -> Limits {
        let (limits, Self::Etcd(log)) = (env.settings.domain, self) else { return env.settings.domain };
        Limits { memory_bytes: limits.memory_bytes.min(log.pressure.memory_bytes_max), ..limits }
    }
}

pub struct Service {
    pub domain: Domain,
    pub log: Log,
    parking: Parking,
    /// The answers to requests that need a decision which cannot be read.
    refusals: Vec<(Call, Answer)>,
    account: Account,
    timer: CommitTimer,
    absentees: Absentees,
}

impl Service {
    pub fn start(durable: DurableState, log: Log, env: &Env) -> Self {
        let mut domain = Domain::start(durable, log.limits(env), env.shared.entropy.draw(), env.now);
        domain.set_roster(env.roster.clone(), Turn::with_unlimited_room(env.now));
        let account = Account::open(&domain, log.disk_bytes(), env);
        Self {
            domain,
            log,
            parking: Parking::default(),
            refusals: Vec::new(),
            account,
            timer: CommitTimer::default(),
            absentees: Absentees::new(),
        }
    }

    pub fn start_on_files(number: u64, loaded: Loaded, env: &mut Env) -> Self {
        let Recovered { files, durable, log, checkpoint_bytes, checkpointed_length } = loaded.recovered;
        env.coordinate(|coordinator| coordinator.join(durable.settings()));
        let (name, directory) = (durable.settings().name.clone(), files.path().into());
        let maintenance = Maintenance::new(number, name, files, checkpoint_bytes, checkpointed_length);
        let log = FileLog {
            writer: Writer::new(number, log, loaded.mode, loaded.open_segments),
            merging: Merging::new(number, maintenance.files.clone()),
            prefetch: Prefetch::new(number, maintenance.files.clone()),
            maintenance,
            directory,
            hold: Arc::default(),
        };
        let mut service = Self::start(durable, Log::File(log), env);
        for (file, age) in loaded.blobs {
            service.domain.find_blob(file, age.as_millis().try_into().unwrap_or(u64::MAX), env.now);
        }
        service.update_account();
        service
    }

    pub fn file_log(&self) -> Option<&FileLog> {
        if let Log::File(log) = &self.log { Some(log) } else { None }
    }

    /// `now` is by the clock of the domain's own shard.
    pub fn turn(&self, now: Now, env: &Env) -> Turn {
        let (log_bytes, log_bytes_with_reserve) = match &self.log {
            Log::File(log) => log.room(),
            Log::Etcd(log) => log.room(),
        };
        let room =
            Room { footprint_bytes: self.account.kept_bytes_max(env), log_bytes, log_bytes_with_reserve };
        Turn { now, room, moment: timing::moment(&self.domain, env) }
    }

    pub fn handle(&mut self, call: Call, request: DomainRequest, env: &Env) {
        self.check_absentees(env);
        let wanted = self.domain.log_bytes_wanted(&request);
        let is_behind_others =
            self.parking.holds_any_of(call.connection) || (wanted > 0 && !self.parking.is_empty());
        if is_behind_others || self.domain.is_slice_spent() || self.must_wait(wanted, env.now) {
            self.parking.push(call, request);
        } else {
            self.decide(call, request, env);
        }
    }

    /// Whether nothing is ahead of a run from this connection, and no trace must time each request.
    pub fn takes_runs_of(&self, connection: ConnectionId) -> bool {
        let is_held_back = match &self.log {
            Log::File(log) => log.prefetch.waiting.holds_any_of(connection),
            Log::Etcd(log) => log.holds_back(1, self.domain.pending_bytes()),
        };
        !is_held_back && self.parking.is_empty() && !self.domain.is_traced() && !self.domain.is_slice_spent()
    }

    /// Returns how many it has taken. Whatever must wait is left for `handle`.
    pub fn propose_all(&mut self, run: ProposalRun, env: &Env) -> usize {
        let mut turn = self.turn(env.now, env);
        if let Log::Etcd(log) = &self.log {
            turn.room.log_bytes = turn.room.log_bytes.min(log.pressure.batch_bytes);
        }
        // The reserve is for when waiting would not help.
        turn.room.log_bytes_with_reserve = turn.room.log_bytes;
        let taken = self.domain.propose_all(run, turn);
        if let Log::Etcd(log) = &mut self.log {
            log.take_in_replies(&mut self.domain);
        }
        taken
    }

    /// For a commit across domains, which waits elsewhere while the log is made to grow and runs are read.
    pub fn is_ready_for(
        &mut self,
        connection: ConnectionId,
        key: &CommitKey,
        part: &CommitPart,
        now: Now,
    ) -> Result<bool, Error> {
        let is_short = self.must_wait(self.domain.log_bytes_wanted_by(part), now);
        self.parking.is_room_wanted |= is_short;
        let mut is_ready = !is_short && self.parking.is_empty();
        if let Log::File(FileLog { prefetch, .. }) = &mut self.log {
            let lookups = self.domain.lookups_for_part(key, part);
            prefetch.check(&lookups, now)?;
            is_ready &= lookups.is_empty() && !prefetch.waiting.holds_any_of(connection);
            prefetch.wanted.extend(lookups);
        }
        Ok(is_ready)
    }

    pub fn disconnect(&mut self, connection: ConnectionId, env: &Env) {
        self.parking.disconnect(connection);
        if let Log::File(log) = &mut self.log {
            log.prefetch.waiting.disconnect(connection);
        }
        self.domain.disconnect(connection, self.turn(env.now, env));
    }

    pub fn written(&mut self, write: Write, result: io::Result<()>, env: &mut Env) -> Result<(), Failure> {
        let Log::File(FileLog { writer, .. }) = &mut self.log else { unreachable!("only files are written") };
        result.inspect_err(|_| writer.abandon()).map_err(Failure::Write)?;
        writer.written(write, env).into_iter().for_each(|batch| self.stored(batch, env));
        Ok(())
    }

    pub fn finished(&mut self, result: StorageResult, env: &mut Env) -> Result<(), Failure> {
        let Log::File(log) = &mut self.log else { unreachable!("only files have jobs") };
        log.finished(result, &mut self.domain, &mut self.parking, &self.account, env)
    }

    /// Returns whether it has something to give back.
    pub fn reclaim(&mut self, shortage: Shortage, env: &Env) -> bool {
        match (shortage, &mut self.log) {
            (Shortage::Memory, _) => self.account.must_evict(env),
            (_, Log::File(log)) if shortage == self.account.disk_shortage() => {
                let has_spare = log.has_spare_disk();
                if has_spare {
                    log.maintenance.give_back();
                }
                self.domain.shed_blobs() || has_spare
            }
            _ => false,
        }
    }

    pub fn confirmed(&mut self, batch: Option<Batch>, env: &Env) {
        self.etcd_log().confirmed();
        batch.into_iter().for_each(|batch| self.stored(batch, env));
    }

    pub fn set_pressure(&mut self, pressure: Pressure, env: &Env) {
        self.etcd_log().pressure = pressure;
        self.reconfigure(env);
    }

    /// Does all that the turn's requests and completions have made due.
    pub fn advance(&mut self, env: &mut Env) -> Result<(), Failure> {
        if self.disk_deadline_ms().is_some_and(|deadline_ms| deadline_ms <= env.now.monotonic_ms) {
            return Err(Failure::Timeout);
        }
        if self.domain.is_in_doubt() {
            let turn = self.turn(env.now, env);
            env.coordinate(|coordinator| coordinator.exchange(&mut self.domain, turn))?;
        }
        self.domain.begin_slice();
        self.check_absentees(env);
        self.resume_parked(env);
        let turn = self.turn(env.now, env);
        self.domain.tick_within(turn, self.account.evictable_bytes_max(env));
        let lacks_room = !self.parking.is_empty() && !self.can_resume(env.now);
        match &mut self.log {
            Log::File(log) => {
                let is_awaited = std::mem::take(&mut self.parking.is_room_wanted) || lacks_room;
                log.advance(&mut self.domain, is_awaited, &self.account, turn, env);
            }
            Log::Etcd(log) => {
                log.advance(&mut self.domain, turn);
                // The exchange has made room for the next.
                self.resume_parked(env);
            }
        }
        self.update_account();
        self.account.report_shortages(env);
        self.timer.update(&self.domain, env);
        Ok(())
    }

    /// Gives `deliver` the answers that may leave, and starts the tasks. `home_of` knows where each caller lives.
    pub fn take_answers(
        &mut self,
        env: &mut Env,
        home_of: impl Fn(&Call) -> Option<usize>,
        mut deliver: impl FnMut((Call, Answer)),
    ) {
        self.refusals.drain(..).for_each(&mut deliver);
        let mut grants = Vec::new();
        let pass = |(call, answer): (Call, Answer)| {
            if let Ok(Reply::GrantInfo(grant)) = &answer {
                grants.push(grant.clone());
            }
            deliver((call, answer));
        };
        match &mut self.log {
            Log::File(_) => self.domain.take_replies().for_each(pass),
            Log::Etcd(log) => log.ready.drain(..).for_each(pass),
        }
        grants.iter().for_each(|grant| log_grant(self.domain.settings(), grant));
        for (call, task) in self.domain.take_tasks() {
            let Some(home) = home_of(&call) else { continue };
            if let Some(answer) = self.start_task(task, ReplyTo::new(home, call.clone()), env) {
                deliver((call, answer));
            }
        }
        if let Log::File(log) = &self.log {
            log.remove_freed_blobs(&mut self.domain, env);
        }
    }

    pub fn update_account(&mut self) {
        self.account.update(
            &self.domain,
            self.log.disk_bytes(),
            self.file_log().is_some_and(FileLog::has_spare_disk),
        );
    }

    pub fn reconfigure(&mut self, env: &Env) {
        self.domain.set_limits(self.log.limits(env));
        self.account.reconfigure(env);
    }

    pub fn next_deadline_ms(&self, now: Now) -> Option<u64> {
        let retry_ms = self.file_log().and_then(|log| log.maintenance.retry_ms());
        let deadlines = [
            self.domain.next_deadline_ms(),
            self.disk_deadline_ms(),
            retry_ms,
            self.absentees.check_ms,
            self.file_log().and_then(|log| log.merging.next_deadline_ms()),
            (self.can_resume(now) && self.domain.lookups_for_due().is_empty()).then_some(0),
        ];
        deadlines.into_iter().flatten().min()
    }

    pub fn is_all_stored(&self) -> bool {
        let is_busy = match &self.log {
            Log::File(log) => log.writer.deadline_ms().is_some() || !log.prefetch.waiting.is_empty(),
            Log::Etcd(log) => log.is_busy(),
        };
        !is_busy && self.parking.is_empty() && !self.domain.is_in_doubt() && !self.domain.is_slice_spent()
    }

    pub fn describe(&self, uid: u32) -> Option<DomainInfo> {
        let mut info = self.domain.describe(uid)?;
        info.counters.commit_latency = self.timer.latencies.clone();
        match &self.log {
            Log::File(log) => info.usage.disk_bytes = log.maintenance.files.bytes(),
            Log::Etcd(log) => info.leader = Some(log.host.clone()),
        }
        Some(info)
    }

    /// Returns an answer for everybody who still waits.
    pub fn close(mut self, error: &Error, env: &mut Env) -> Vec<(Call, Answer)> {
        if self.domain.is_in_doubt() {
            // A tie may have become certain since its last turn.
            let turn = self.turn(env.now, env);
            _ = env.coordinate(|coordinator| coordinator.exchange(&mut self.domain, turn));
        }
        let mut refused: Vec<_> = std::iter::from_fn(|| self.parking.pop()).map(|(call, _)| call).collect();
        let mut answers = self.refusals;
        match self.log {
            Log::File(mut log) => {
                refused.extend(std::iter::from_fn(|| log.prefetch.waiting.pop()).map(|(call, _)| call));
                env.coordinate(|coordinator| coordinator.fail(self.domain.settings().identity));
                log.maintenance.files.cancel();
                env.jobs.push(Job::Free(Box::new(log.maintenance)));
            }
            Log::Etcd(mut log) => {
                log.take_in_replies(&mut self.domain);
                answers.append(&mut log.ready);
                refused.extend(log.into_unconfirmed());
            }
        }
        let (doubts, remains) = self.domain.close(error);
        env.jobs.push(Job::Free(Box::new(remains)));
        answers.extend(doubts.into_iter().chain(refused.into_iter().map(|call| (call, Err(error.clone())))));
        answers
    }

    /// It waits instead if it, or an earlier request of its connection, needs a run to be read.
    fn decide(&mut self, call: Call, request: DomainRequest, env: &Env) {
        if let Log::File(FileLog { prefetch, .. }) = &mut self.log {
            if prefetch.waiting.holds_any_of(call.connection) {
                return prefetch.waiting.push(call, request);
            }
            let lookups = self.domain.lookups_for(&request);
            match prefetch.check(&lookups, env.now) {
                Ok(()) if lookups.is_empty() => {}
                Ok(()) => return prefetch.waiting.push(call, request),
                Err(error) => return self.refusals.push((call, Err(error))),
            }
        }
        let turn = self.turn(env.now, env);
        timing::charged(&mut self.domain, env, |domain| domain.handle(call, request, turn));
        if let Log::Etcd(log) = &mut self.log {
            log.take_in_replies(&mut self.domain);
        }
    }

    fn check_absentees(&mut self, env: &Env) {
        if self.absentees.is_due(env) {
            let turn = self.turn(env.now, env);
            self.absentees.check(&mut self.domain, turn, env);
        }
    }

    fn stored(&mut self, batch: Batch, env: &Env) {
        self.domain.stored(batch, self.turn(env.now, env));
    }

    /// The answer, if it is known at once.
    fn start_task(&self, task: IoTask, reply_to: ReplyTo, env: &mut Env) -> Option<Answer> {
        match (task, &self.log) {
            (IoTask::AttachBuffer { buffer, attachment }, _) => Some(
                env.shared.blobs.attach(reply_to.call.uid, &buffer, attachment).map(|()| Empty {}.into()),
            ),
            (task, Log::File(log)) => {
                log.start(task, reply_to, &self.domain, &self.account, env).err().map(Err)
            }
            (IoTask::ListCommits(query), Log::Etcd(log)) => {
                log.log.list_commits(query, reply_to);
                None
            }
            (_, Log::Etcd(_)) => unreachable!("a replicated domain has no blobs"),
        }
    }

    fn can_resume(&self, now: Now) -> bool {
        self.parking.first().is_some_and(|first| !self.must_wait(self.domain.log_bytes_wanted(first), now))
    }

    fn resume_parked(&mut self, env: &Env) {
        while self.can_resume(env.now)
            && !self.domain.is_slice_spent()
            && let Some((call, request)) = self.parking.pop()
        {
            self.decide(call, request, env);
        }
    }

    /// Whether a request that adds `wanted` bytes to the log cannot be taken now, and soon may.
    fn must_wait(&self, wanted: u64, now: Now) -> bool {
        let pending_bytes = self.domain.pending_bytes();
        match &self.log {
            Log::File(log) => wanted > 0 && log.is_short_of(pending_bytes + wanted, now),
            Log::Etcd(log) => log.holds_back(wanted, pending_bytes),
        }
    }

    fn disk_deadline_ms(&self) -> Option<u64> {
        self.file_log()?.deadline_ms()
    }

    fn etcd_log(&mut self) -> &mut EtcdLog {
        let Log::Etcd(log) = &mut self.log else { unreachable!("only a replica tells of etcd") };
        log
    }
}

/// Call it once the change is stored, so that the daemon's log has none that a crash takes back.
fn log_grant(settings: &DomainSettings, GrantInfo { uid, capabilities, targets, by, .. }: &GrantInfo) {
    let capabilities: Vec<_> = capabilities.iter().map(ToString::to_string).collect();
    let (capabilities, targets) = (capabilities.join(","), targets.as_ref().map(|targets| targets.join(",")));
    let action = if capabilities.is_empty() { "revoked a grant" } else { "set a grant" };
    tracing::info!(domain = %settings.name, creator = settings.creator, by, uid, capabilities, targets, "{action}");
}
