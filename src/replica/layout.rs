//! The keys in etcd, and the documents that they hold.
//!
//! | Key, under `replication.prefix` | Holds |
//! |---|---|
//! | `catalog/_floors` | an index and a generation above all that deleted domains have used |
//! | `catalog/_lineage` | the cluster's ID and a raft index, which show a restore, and a floor above all that was used before the last one |
//! | `catalog/NAME/charter` | name, creator, settings and identity |
//! | `catalog/NAME/leader` | the host and its random term; the key has the daemon's lease |
//! | `catalog/NAME/head` | the end of the log, and the highest index and generation; it outlives a deletion until the floors are raised |
//! | `catalog/NAME/checkpoint` | which image counts, and where the log starts |
//! | `data/ID/log/OFFSET` | a piece of the log |
//! | `data/ID/image/COVERS/OFFSET` | a piece of the image of the log up to offset `COVERS` |
//!
//! `NAME` is the domain's bare name. Where another user's domain had that place first, it is `UID:NAME`, and its
//! settings say so in `catalog_entry`. The key `absent` never exists: deleting it is the write that changes nothing.
//!
//! A value under `catalog/` is a version byte and a MessagePack map. `ID` is a hash of the domain's identity, and
//! offsets are 16 hex digits. A piece is a byte (bit 0: it starts a batch; bit 1: it ends one), up to 512 KiB of a
//! batch or of a checkpoint's chunk, and a checksum that the previous piece's seeds. The next offset is higher by the
//! byte, the contents and 512.

use protocol::Text;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use smpdc_core::{Digest, DomainSettings, HeadMarks, Marks};

use crate::error::Error;
use crate::etcd::{Guard, Pair, Span};
use crate::stream::{Position, Stream};

const FORMAT_VERSION: u8 = 2;

pub const SETTINGS: &str = "charter";
pub const CHECKPOINT: &str = "checkpoint";
pub const HEAD: &str = "head";
pub const LEADER: &str = "leader";

/// A value, with the bytes that a guard compares.
#[derive(Clone)]
pub struct Document<T> {
    pub value: T,
    pub bytes: Vec<u8>,
    /// Of etcd, when it was written. 0 unless it was read from there.
    pub revision: i64,
}

/// Its key goes when its lease does.
#[derive(Clone, Serialize, Deserialize)]
pub struct Leader {
    pub host: Text,
    /// Stands for a host's store, which only one daemon can have open.
    pub seat: Digest,
    /// Random, and new at each start of a daemon.
    pub process: Digest,
    /// Random, and new at each claim.
    pub term: Digest,
}

/// The end of the log. It outlives its domain, until a creation has raised the floors above it.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub end: Position,
    pub marks: HeadMarks,
}

/// Which history of etcd the keys under the prefix belong to.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Lineage {
    /// Random, and kept through restores.
    pub origin: Digest,
    pub cluster_id: u64,
    /// One that etcd had reached before this was written, or 0 if it did not tell.
    pub raft_index: u64,
    /// Above all that was handed out before etcd was last restored.
    pub floor: Marks,
    /// When the floor was set, by a wall clock.
    pub since_ms: u64,
}

impl Lineage {
    /// The higher the recorded index, the longer a restore shows.
    pub fn is_outgrown_by(&self, raft_index: u64) -> bool {
        raft_index > 2 * self.raft_index
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The log's length when the image was taken, which also names the image. 0 before the first.
    pub covers: u64,
    pub image_end: Position,
    pub log_start: LogCursor,
}

/// A place between two batches, and the last index before it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LogCursor {
    pub position: Position,
    pub index: u64,
}

/// One domain's keys.
#[derive(Clone)]
pub struct Keys {
    /// Of its documents, which a later domain of its name takes over.
    entry: String,
    /// Of its log and images, which go by its identity.
    data: String,
    seed: u64,
}

impl<T> Document<T> {
    pub fn new(value: T) -> Self
    where
        T: Serialize,
    {
        let mut bytes = vec![FORMAT_VERSION];
        rmp_serde::encode::write_named(&mut bytes, &value).expect("memory takes any write");
        Self { value, bytes, revision: 0 }
    }

    pub fn read(Pair { key, value: bytes, mod_revision: revision }: Pair) -> Result<Self, Error>
    where
        T: DeserializeOwned,
    {
        let value = match bytes.split_first() {
            Some((1..=FORMAT_VERSION, body)) => {
                rmp_serde::from_slice(body).map_err(|cause| format!("is damaged: {cause}"))
            }
            _ => Err(format!("is not in format {FORMAT_VERSION}, the latest that this smpdc reads")),
        };
        let value = value.map_err(|cause| Error::damaged(String::from_utf8_lossy(&key), cause))?;
        Ok(Self { value, bytes, revision })
    }
}

/// That `key` still holds what was read from it.
pub fn unchanged<T>(key: &str, document: Option<&Document<T>>) -> Guard {
    Guard::holds(key, document.map(|document| &*document.bytes))
}

pub fn catalog_of(prefix: &str) -> String {
    format!("{prefix}catalog/")
}

/// No domain's name starts with an underscore.
pub fn floors_key(prefix: &str) -> String {
    format!("{}_floors", catalog_of(prefix))
}

pub fn lineage_key(prefix: &str) -> String {
    format!("{}_lineage", catalog_of(prefix))
}

pub fn entry_of(prefix: &str, name: &str) -> String {
    format!("{}{name}/", catalog_of(prefix))
}

pub fn entry_name(settings: &DomainSettings) -> &Text {
    settings.catalog_entry.as_ref().unwrap_or(&settings.name)
}

impl Keys {
    pub fn new(prefix: &str, settings: &DomainSettings) -> Self {
        let id = settings.public_id();
        let (entry, data) = (entry_of(prefix, entry_name(settings)), format!("{prefix}data/{id}/"));
        Self { entry, data, seed: settings.identity.short() }
    }

    pub fn document(&self, which: &str) -> String {
        format!("{}{which}", self.entry)
    }

    pub fn require<'a, T>(&self, which: &str, document: &'a Option<T>) -> Result<&'a T, Error> {
        document.as_ref().ok_or_else(|| Error::damaged(self.document(which), "is missing"))
    }

    pub fn documents(&self) -> Span {
        Span::under(&self.entry)
    }

    pub fn all_data(&self) -> Span {
        Span::under(&self.data)
    }

    pub fn log(&self) -> Stream {
        Stream { directory: format!("{}log/", self.data), seed: self.seed }
    }

    pub fn image(&self, covers: u64) -> Stream {
        Stream { directory: self.image_directory(covers), seed: self.seed ^ covers }
    }

    pub fn images_before(&self, covers: u64) -> Span {
        Span(self.image_directory(0), self.image_directory(covers))
    }

    pub fn images_after(&self, covers: u64) -> Span {
        Span(self.image_directory(covers + 1), self.image_directory(u64::MAX))
    }

    fn image_directory(&self, covers: u64) -> String {
        format!("{}image/{covers:016x}/", self.data)
    }
}

pub fn random() -> Digest {
    let mut digest = Digest::default();
    getrandom::fill(&mut digest.0).expect("Linux always has random numbers");
    digest
}
