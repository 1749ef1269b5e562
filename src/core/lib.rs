//! The pure core: one domain's state, and every decision about it.
//!
//! A [`Domain`] takes requests, the time, and word that a batch is stored. It hands back batches to store and
//! replies to send. It owns no clock, socket, file or random source.
//!
//! [`DurableState`] is what records build, in service and in recovery alike. Everything else dies with the process.

mod across;
mod blobs;
mod branches;
mod call;
mod commit;
mod context;
mod coordinator;
mod digest;
mod domain;
mod durable;
mod effects;
mod format;
mod grants;
mod ledger;
mod lookups;
mod messages;
mod owners;
mod parts;
mod payload;
mod proposals;
mod proposed;
mod reads;
mod releases;
mod replication;
mod roster;
mod rounds;
mod state;
mod task;
#[cfg(test)]
mod tests;
mod trace;
mod traces;
mod turn;
mod unhashed;
mod waits;
mod work;

pub use across::commit_across;
pub use call::{Call, ConnectionId, Peer};
pub use commit::Batch;
pub use coordinator::{Coordinator, Doomed, Torn};
pub use digest::Digest;
pub use domain::{Domain, Footprint};
pub use durable::{DurableState, Image, Import, Marks};
pub use format::{DomainSettings, Holder, Malformed, PidSpace, Record, Tie};
pub use ledger::{EpochName, Fetched, HashRange, Ledger, Lookup, Merge, MergeInput, Reads};
pub use ledger::{Run, RunBuilder, RunEntry, RunFile, RunPlan, Spill};
pub use proposed::ProposalRun;
pub use replication::{Exchange, HeadMarks, Pressure, Shortage};
pub use roster::{Member, Roster, Stamp};
pub use state::BlobFile;
pub use task::{Attachment, IoTask, LogQuery};
pub use turn::{Limits, Moment, Now, Room, Turn};
