//! Takes a domain from the disk to the point where a shard can serve it. All of it blocks.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use kernel_iface::log_file::WriteMode;
use tracing::info;

use super::shared::Shared;
use crate::buffers::BlobDirectory;
use crate::domain::{BlobFile, Charter, Coordinator};
use crate::protocol::Durability;
use crate::store::{Error, Location, Recovered, Store};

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

/// Recovers every domain, and settles the commits that they share. If one is damaged, no domain's files are
/// changed. One that is not loaded must recover by itself.
pub fn recover_all(
    store: &Store,
    shared: &Shared,
    nonce: impl Fn() -> u64,
) -> Result<Vec<(Location, Charter, Option<Loaded>)>, Error> {
    let locations = store.locations()?;
    let recovered =
        locations.iter().map(|location| location.recover(nonce())).collect::<Result<Vec<_>, _>>()?;
    let facts: Vec<_> = recovered.iter().map(|recovered| &recovered.facts).collect();
    Coordinator::check(&facts)?;
    shared.coordinate(|coordinator| *coordinator = Coordinator::recover(&facts));
    let load = |(location, recovered): (Location, Recovered)| {
        let charter = recovered.facts.charter().clone();
        let recovered = match shared.coordinate(|coordinator| coordinator.void_from(charter.identity)) {
            None => Some(recovered),
            void_from => {
                info!(domain = %charter.name, void_from, "dropping a commit that another domain never stored");
                drop(recovered);
                // If the disk refuses, the domain's shard keeps trying, and says why not.
                location.recover_voiding(nonce(), void_from).ok()
            }
        };
        let loaded =
            recovered.map(|recovered| Loaded::new(recovered, shared.status.io.direct)).transpose()?;
        Ok((location, charter, loaded))
    };
    locations.into_iter().zip(recovered).map(load).collect()
}

pub fn random<const BYTES: usize>() -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).expect("Linux always has random numbers");
    bytes
}

pub fn nonce() -> u64 {
    u64::from_le_bytes(random())
}
