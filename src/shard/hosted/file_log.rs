//! A domain's log on this host's disk, with its checkpoints, its runs and its blobs.

use std::io;
use std::path::Path;
use std::sync::Arc;

use protocol::BlobStore;
use protocol::Error;
use smpdc_core::{Domain, Doomed, IoTask, Now, Turn};

use super::account::Account;
use super::maintenance::Maintenance;
use super::merging::Merging;
use super::parking::Parking;
use super::prefetch::Prefetch;
use super::writer::Writer;
use crate::blob_files::BlobOrder;
use crate::env::Env;
use crate::jobs::{Job, StorageResult};
use crate::reply_to::ReplyTo;

/// The end of the log that commits may not use: it is for owner changes, settling and retiring on a full disk.
const RESERVE_BYTES: u64 = 512 << 10;

/// Why the domain can no longer tell what is stored.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("a write to its log failed: {0}")]
    Write(io::Error),
    #[error("its disk did not answer in time (`write_timeout_ms` in the config)")]
    Timeout,
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Partner(#[from] Doomed),
}

pub struct FileLog {
    pub writer: Writer,
    pub maintenance: Maintenance,
    pub merging: Merging,
    pub prefetch: Prefetch,
    pub directory: Arc<Path>,
    /// Each backup that has yet to copy the blobs is another owner of this.
    pub hold: Arc<()>,
}

impl FileLog {
    /// For commits, and for records that may use the reserve.
    pub fn room(&self) -> (u64, u64) {
        let room = self.writer.room();
        (room.saturating_sub(RESERVE_BYTES), room)
    }

    pub fn has_spare_disk(&self) -> bool {
        self.maintenance.has_spare_disk(&self.writer)
    }

    /// Whether so many pending bytes do not fit now, and soon may.
    pub fn is_short_of(&self, pending_bytes: u64, now: Now) -> bool {
        pending_bytes > self.room().0 && !self.maintenance.is_disk_full(now)
    }

    /// Requests that can be tried again go to the front of `parking`.
    pub fn finished(
        &mut self,
        result: StorageResult,
        domain: &mut Domain,
        parking: &mut Parking,
        account: &Account,
        env: &mut Env,
    ) -> Result<(), Failure> {
        match result {
            StorageResult::Segment(Ok((segment, file))) => {
                self.maintenance.grown();
                self.writer.add_segment(segment, file?);
            }
            StorageResult::Segment(Err(error)) => self.maintenance.growth_failed(&error, account, env),
            StorageResult::Spares(result) => self.maintenance.spares_dropped(result),
            StorageResult::Checkpoint(result) => {
                self.maintenance.checkpointed(result, domain, env);
                self.merging.runs_changed();
            }
            StorageResult::Fetched(fetched, failures) => {
                parking.prepend(self.prefetch.finished(fetched, failures, domain, env.now));
            }
            StorageResult::Merged(merge, result) => self.merging.finished(merge, result, domain, env),
            StorageResult::RunsRemoved => self.merging.removed(),
            StorageResult::Recovery(_) => unreachable!("a domain is served only after its recovery"),
        }
        Ok(())
    }

    /// Starts the reads, the merge, the checkpoint, the write and the new segment that are due. `is_awaited` says that requests wait for room.
    pub fn advance(
        &mut self,
        domain: &mut Domain,
        is_awaited: bool,
        account: &Account,
        turn: Turn,
        env: &mut Env,
    ) {
        self.prefetch.advance(domain, turn, env);
        self.merging.advance(domain, env);
        self.maintenance.checkpoint(domain, &mut self.writer, turn, env);
        if let Some(batch) = domain.take_batch(turn) {
            self.writer.write(batch, env);
        }
        let is_reserve_low = self.writer.room() < RESERVE_BYTES / 2;
        self.maintenance.grow(&self.writer, is_awaited, is_reserve_low, account, env);
    }

    /// When the disk must have answered.
    pub fn deadline_ms(&self) -> Option<u64> {
        [self.writer.deadline_ms(), self.maintenance.deadline_ms(), self.prefetch.deadline_ms]
            .into_iter()
            .flatten()
            .min()
    }

    /// The writes and other work under way. Each is reported, even after the domain has closed.
    pub fn jobs(&self) -> usize {
        usize::from(self.writer.deadline_ms().is_some())
            + usize::from(self.prefetch.deadline_ms.is_some())
            + self.maintenance.jobs()
            + self.merging.jobs()
    }

    /// Starts a task, which answers its caller unless this refuses it.
    pub fn start(
        &self,
        task: IoTask,
        reply_to: ReplyTo,
        domain: &Domain,
        account: &Account,
        env: &mut Env,
    ) -> Result<(), Error> {
        let shared = env.shared.clone();
        let blobs = &shared.blobs;
        match task {
            IoTask::ListCommits(query) => {
                let (files, log) = (self.maintenance.files.clone(), &self.writer.log);
                let span = (log.cursor_below(query.after_index), log.tail().position);
                env.jobs.push(Job::ListCommits { files, span, query, reply_to });
            }
            IoTask::StoreBlob(store) => {
                let room = account.admit_blob(blobs.bytes_to_store(reply_to.call.uid, &store)?, env)?;
                let BlobStore { buffer, offset, ttl_ms, .. } = store;
                let (name, directory) = (domain.settings().full_name(), self.directory.clone());
                blobs.store(
                    domain,
                    &buffer,
                    BlobOrder { shard: env.shard, domain: name, directory, reply_to, offset, ttl_ms, room },
                );
            }
            IoTask::OpenBlob { file, verify } => blobs.open(&self.directory, file, verify, reply_to),
            IoTask::AttachBuffer { .. } => unreachable!("it needs no log"),
        }
        Ok(())
    }

    /// Whether a backup has yet to copy the blobs.
    pub fn is_held(&self) -> bool {
        Arc::strong_count(&self.hold) > 1
    }

    /// Call it after the tasks, which may open what is freed.
    pub fn remove_freed_blobs(&self, domain: &mut Domain, env: &Env) {
        let freed = if self.is_held() { Vec::new() } else { domain.take_freed_blobs() };
        if !freed.is_empty() {
            env.shared.blobs.remove(domain.settings().name.clone(), &self.directory, freed);
        }
    }
}
