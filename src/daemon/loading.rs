//! Takes a domain from the disk to the point where a shard can serve it. All of it blocks.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use kernel_iface::log_file::WriteMode;

use crate::buffers::BlobDirectory;
use crate::domain::BlobFile;
use crate::protocol::Durability;
use crate::store::{Error, Recovered};

/// A recovered domain, with its log open for writing.
pub struct Loaded {
    pub recovered: Recovered,
    pub mode: WriteMode,
    /// One for each of the log's segments that has room.
    pub open_segments: Vec<Arc<File>>,
    pub blobs: FoundBlobs,
}

pub struct FoundBlobs {
    pub directory: BlobDirectory,
    /// With their ages.
    pub files: Vec<(BlobFile, Duration)>,
}

impl Loaded {
    pub fn new(recovered: Recovered, direct: bool) -> Result<Self, Error> {
        let mode = match recovered.facts.charter().durability {
            Durability::ProcessRecoverable => WriteMode::Cached,
            _ if direct => WriteMode::Direct,
            _ => WriteMode::Synchronous,
        };
        recovered.files.tidy()?;
        let directory = BlobDirectory::of(recovered.files.path());
        let files = directory.recover().map_err(|cause| {
            let (path, cause) = (recovered.files.path().into(), std::io::Error::other(format!("{cause:#}")));
            Error::Io { action: "recover the blobs of", path, cause }
        })?;
        let blobs = FoundBlobs { directory, files };
        let open_segments =
            recovered.log.segments().map(|segment| recovered.files.open_segment(segment, mode));
        Ok(Self { open_segments: open_segments.collect::<Result<_, _>>()?, recovered, mode, blobs })
    }
}

pub fn random<const BYTES: usize>() -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).expect("Linux always has random numbers");
    bytes
}

pub fn nonce() -> u64 {
    u64::from_le_bytes(random())
}
