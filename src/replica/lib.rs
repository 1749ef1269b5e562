//! `replicated_durable` domains, which live wholly in an etcd cluster. `docs/replication.md` is the manual.
//!
//! Everything here blocks, so none of it runs on a shard.
//!
//! The leader decides as in a local domain, and stores each batch in one transaction. That compares the leader's key,
//! which holds a random term, and the head of the log, which it moves on. A batch or a checkpoint of over 512 KiB goes
//! in pieces, and counts only when whole. After a checkpoint the older log is deleted, and commits wait if they outrun
//! that. `layout.rs` lists the keys.
//!
//! Any other answer leaves only after a later transaction has compared the leader's key, so a deposed leader cannot
//! serve a stale read. The lease only removes that key. A follower polls the log, claims the key by a transaction of
//! its own, reads to the head that the claim returned, and serves.
//!
//! etcd keeps its latest raft entries in memory, however large they are: 5,000 more than its `--snapshot-count`. So the
//! daemon sends empty entries along with a large batch, which keeps their average under 32 KiB.
//!
//! # What etcd must do
//!
//! It must be version 3.4 or later. The daemon makes every call over gRPC, so the JSON gateway may be off.
//!
//! | smpdc assumes | etcd's word |
//! |---|---|
//! | A transaction is atomic, is durable once answered, and has its place in one order that follows real time. | [API guarantees](https://etcd.io/docs/v3.5/learning/api_guarantees/) |
//! | A call with no answer may still take effect. So each write is guarded, or harmless when repeated late. | [API guarantees](https://etcd.io/docs/v3.3/learning/api_guarantees), on completed operations |
//! | A request may have 1.5 MiB and 128 operations, and the store 2 GiB. smpdc sends at most one piece and 70 operations. | [System limits](https://etcd.io/docs/v3.4/dev-guide/limit/), `etcd --help` |
//! | Deleted keys take space until a compaction. A full cluster raises an alarm, which you must clear. | [Maintenance](https://etcd.io/docs/v3.7/op-guide/maintenance/) |
//!
//! Two things are not assumed. A lease may expire early or late, which changes only when a takeover starts. And a read
//! may be stale, as [it has been](https://github.com/etcd-io/etcd/issues/20418) on a paused member: the lead is claimed
//! and confirmed only by writes, which pass through etcd's log.

mod catalog;
mod cluster;
mod compaction;
mod config;
mod error;
pub mod etcd;
mod export;
mod files;
mod follower;
mod following;
mod layout;
mod leading;
mod lease;
mod link;
mod messages;
mod node;
mod records;
mod replica;
mod rollback;
mod serial;
mod share;
mod space;
mod staging;
mod stream;
mod term;
mod watermark;

pub use catalog::Listing;
pub use cluster::{Cluster, Handle};
pub use config::Config;
pub use error::Error;
pub use export::Export;
pub use files::Files;
pub use messages::{Order, Report, Standing};
pub use records::Reading;
pub use watermark::Watermark;
