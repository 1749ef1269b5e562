//! The store: a catalog of domains, and for each a manifest, a log, a checkpoint and runs of decisions.
//!
//! `docs/format.md` gives the bytes, and what is assumed of the disk. All I/O goes through [`Disk`], except the
//! log's own writes: [`Log`] only says what to write where.

mod catalog;
mod checkpoint;
mod damaged;
mod directory;
mod disk;
mod envelope;
mod error;
mod files;
mod frame;
mod lock;
mod log;
mod manifest;
mod reader;
mod recovery;
mod replicas;
mod run_file;
mod runs;
mod segment;

pub use catalog::draft::Draft;
pub use catalog::{Location, SETTINGS_FILE, Store};
pub use checkpoint::is_unfinished_checkpoint;
pub use damaged::{DamagedDomain, DamagedStore, Remains};
pub use disk::{Disk, DiskFile, FileSystem};
pub use error::Error;
pub use files::{DomainFiles, FIRST_SEGMENT_BYTES, SEGMENT_BYTES_MAX, SEGMENT_BYTES_MIN};
pub use frame::Position;
pub use lock::{Lock, PREDECESSOR_WAIT};
pub use log::{Append, Log, LogCursor};
pub use recovery::Recovered;
pub use replicas::ReplicaFiles;
pub use run_file::RunBlocks;
pub use runs::{RunContent, RunFiles};
pub use segment::Segment;
