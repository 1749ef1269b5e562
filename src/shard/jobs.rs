//! Slow work, which a shard describes and another thread does.

use std::fmt::Display;
use std::fs::File;
use std::sync::Arc;

use kernel_iface::log_file::WriteMode;
use protocol::limits::wire_size;
use protocol::{Answer, CommitInfo, Commits, ErrorKind, Page, Text};
use smpdc_core::{ConnectionId, Fetched, Image, LogQuery, Lookup, Merge, Reads, Record, Run};
use store::{DomainFiles, Error, Location, LogCursor, Position, Segment};

use crate::connection::users;
use crate::loading::Loaded;
use crate::reply_to::ReplyTo;
use crate::shared::Shared;

/// Field names, numbers, a role and two digests.
const COMMIT_WIRE_BYTES: usize = 512;

/// A `number` is that of the domain which gets the result.
pub enum Job {
    AddSegment {
        number: u64,
        files: Arc<DomainFiles>,
        bytes_max: u64,
        mode: WriteMode,
    },
    Checkpoint {
        number: u64,
        files: Arc<DomainFiles>,
        image: Box<Image>,
        log_start: LogCursor,
        count_max: u64,
    },
    Fetch {
        number: u64,
        files: Arc<DomainFiles>,
        reads: Reads,
    },
    Merge {
        number: u64,
        files: Arc<DomainFiles>,
        merge: Merge,
        count_max: u64,
    },
    RemoveRuns {
        number: u64,
        files: Arc<DomainFiles>,
        runs: Vec<Arc<Run>>,
    },
    DropSpares {
        number: u64,
        files: Arc<DomainFiles>,
    },
    Recover {
        location: Location,
        nonce: u64,
        void_from: Option<u64>,
    },
    /// Freeing a large domain takes seconds.
    Free(Box<dyn Send>),
    ListCommits {
        files: Arc<DomainFiles>,
        span: (LogCursor, Position),
        query: LogQuery,
        reply_to: ReplyTo,
    },
    /// Those whom a connection's next request names.
    LookUpUsers(ConnectionId, Vec<Text>),
}

/// What a job leaves for the shard that asked for it.
pub enum JobResult {
    Storage(u64, StorageResult),
    Answer(ReplyTo, Answer),
    Users(ConnectionId, users::Found),
}

pub enum StorageResult {
    /// The inner error comes after the segment has become part of the log.
    Segment(Result<(Segment, Result<Arc<File>, Error>), Error>),
    /// Its size, and its new runs.
    Checkpoint(Result<(u64, Vec<Run>), Error>),
    Fetched(Fetched, Vec<(Lookup, Error)>),
    Merged(Merge, Result<Vec<Run>, Error>),
    RunsRemoved,
    Spares(Result<(), Error>),
    Recovery(Result<Box<Loaded>, Error>),
}

impl Job {
    /// It blocks.
    pub fn run(self, shared: &Shared) -> Option<JobResult> {
        Some(match self {
            Self::AddSegment { number, files, bytes_max, mode } => {
                let added =
                    files.add_segment(bytes_max).map(|segment| (segment, files.open_segment(segment, mode)));
                JobResult::Storage(number, StorageResult::Segment(added))
            }
            Self::Checkpoint { number, files, image, log_start, count_max } => JobResult::Storage(
                number,
                StorageResult::Checkpoint(files.store_checkpoint(&image, log_start, count_max)),
            ),
            Self::DropSpares { number, files } => {
                JobResult::Storage(number, StorageResult::Spares(files.drop_spares()))
            }
            Self::Fetch { number, files, reads } => {
                let (fetched, failures) = files.runs.fetch(reads);
                JobResult::Storage(number, StorageResult::Fetched(fetched, failures))
            }
            Self::Merge { number, files, merge, count_max } => {
                let runs = files.merge_runs(&merge, count_max);
                JobResult::Storage(number, StorageResult::Merged(merge, runs))
            }
            Self::RemoveRuns { number, files, runs } => {
                files.runs.remove(runs.iter().map(|run| run.file));
                JobResult::Storage(number, StorageResult::RunsRemoved)
            }
            Self::Recover { location, nonce, void_from } => {
                let loaded =
                    location.recover_voiding(nonce, void_from).and_then(|it| Loaded::new(it, shared));
                JobResult::Storage(location.number, StorageResult::Recovery(loaded.map(Box::new)))
            }
            Self::Free(remains) => {
                drop(remains);
                return None;
            }
            Self::ListCommits { files, span, query, reply_to } => {
                let read = |visit: &mut dyn FnMut(Record) -> bool| {
                    files.read_records(span, query.after_index, visit)
                };
                JobResult::Answer(reply_to, list_commits(read, query))
            }
            Self::LookUpUsers(connection, names) => JobResult::Users(connection, users::look_up(names)),
        })
    }
}

/// `read` gives each record to its argument while that returns true.
pub fn list_commits<E: Display>(
    read: impl FnOnce(&mut dyn FnMut(Record) -> bool) -> Result<(), E>,
    LogQuery { through_index, limit, with_grants, .. }: LogQuery,
) -> Answer {
    let (mut page, mut listed) =
        (Page::new(limit), Commits { commits: Vec::new(), grants: Vec::new(), more: false });
    let read = read(&mut |record| {
        if let Some(grant) = record.as_grant().filter(|grant| with_grants && grant.index <= through_index) {
            let targets = grant.targets.iter().flatten().map(|target| target.len() + 3);
            listed.more = !page.admit(COMMIT_WIRE_BYTES + targets.sum::<usize>());
            listed.grants.extend((!listed.more).then_some(grant));
        } else if let Some(commit) = record.into_decision().filter(|commit| commit.index <= through_index) {
            let CommitInfo { op, namespace, schema, .. } = &commit;
            listed.more =
                !page.admit(COMMIT_WIRE_BYTES + wire_size(op) + wire_size(namespace) + wire_size(schema));
            listed.commits.extend((!listed.more).then_some(commit));
        }
        !listed.more
    });
    read.map(|()| listed.into()).map_err(|error| ErrorKind::Unavailable.because(error))
}
