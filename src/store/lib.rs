//! The store: a catalog of domains, and for each a manifest, a log, a checkpoint and runs of decisions. The manual
//! calls a checkpoint an image, and a run a ledger file.
//!
//! All I/O goes through [`Disk`], except the log's own writes: [`Log`] only says what to write where.
//! `docs/guarantees.md` says what is assumed of the disk. After a failed flush nothing is assumed, the page cache
//! included.
//!
//! # Format
//!
//! Version 2. Integers are little-endian, except inside MessagePack. Checksums are XXH3-64. Nothing is compressed.
//! Directories are 0700 and files 0600. Every release opens the stores, backups and etcd keys of all earlier ones;
//! `tests/golden` has those of each version.
//!
//! Version 1 has no runs and spells a commit in MessagePack. It is read as it is. The first start rewrites the catalog
//! as version 2, which an older release refuses by that number. A domain's decisions then move into runs at its next
//! checkpoint, as new ones do.
//!
//! ```text
//! catalog                    the domains, replicated ones too, and floors above all that deleted ones have used
//! reserve                    1 MiB, given up so that a domain can be deleted on a full disk
//! flows/                     a file for each flow name, and `_floor` above forgotten generations
//! replicated/
//!   witness                  how far this daemon has seen etcd come: the lineage, a revision, and each domain's head
//!   image-<ID>               a replicated domain from a backup, in the chunks of a checkpoint, until it is in etcd
//! domains/
//!   1-run42/
//!     manifest               settings, identity, which files below count, and void ranges of indexes
//!     checkpoint-<index>     an image of the domain at that index
//!     run-<number>           decisions up to that index, sorted
//!     log-<number>           segments, numbered without gaps
//!     blobs/                 a file for each blob: DIGEST.BYTES.COPY.blob1
//!   limbo-2/                 a domain that is being created, restored or deleted
//! ```
//!
//! The daemon holds `flock` on the top directory.
//!
//! A blob's file holds its content alone, so its version is in its name. `COPY` is random, and new at each store.
//!
//! # Every file
//!
//! | Bytes | Hold |
//! |---|---|
//! | 8 | `SMPDCcat`, `SMPDCres`, `SMPDCman`, `SMPDCckp`, `SMPDCrun` or `SMPDClog` |
//! | 4 | the format version |
//! | 4, 8, … | chunks: a length, a checksum, and the contents |
//!
//! Except in a run, a chunk's checksum is seeded by the one before. In a domain's files the first is seeded by the
//! **seed**, the first eight bytes of its random identity, so another store's file never passes; elsewhere by 0. The
//! catalog, the manifest and a segment's first block each have one chunk, a MessagePack map.
//!
//! A file is written as `NAME.new`, flushed, renamed, and its directory flushed. A segment, checkpoint or run counts
//! only once the manifest names it, and a domain only while the catalog does. Old files go after that.
//!
//! `frame.rs` has the bytes of the log, `run_file.rs` those of a run, and `recovery.rs` how the end of a log is found.
//! Records and checkpoints are in `src/core/format`, and the files of flows in `src/host/flows/ledger.rs`.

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
