//! A new store that takes the place of one whose latest history is lost.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::buffers::BlobDirectory;
use crate::domain::{Facts, Marks};
use crate::store::{self, FileSystem, Lock, Store};

/// More than the old store can have used since, in its whole life.
const LEAP: u64 = 1 << 40;
/// About 35 years. It keeps a wrong clock from using the numbers up.
const AGE_MICROSECONDS_MAX: u64 = 1 << 50;

/// Until `finish` the directory has no catalog, and so no daemon serves it. Dropping it before that empties it.
pub struct Successor {
    store: Store,
    marks: Marks,
    /// `None` once it is finished.
    path: Option<PathBuf>,
    _lock: Lock,
}

impl Successor {
    /// `marks` are as of `age` ago. Leaping by that too puts a second restore of one backup above the first.
    pub fn begin(path: &Path, marks: Marks, age: Duration) -> Result<Self> {
        let leap = LEAP + u64::try_from(age.as_micros()).unwrap_or(u64::MAX).min(AGE_MICROSECONDS_MAX);
        let marks = Marks { index: marks.index + leap, generation: marks.generation + leap };
        let lock = Lock::exclusive(path)?;
        if !matches!(Store::open(Arc::new(FileSystem), path), Err(store::Error::NoStore(_))) {
            bail!("{path:?} is not empty; move what is there away, or name a new directory");
        }
        Lock::make_private(path)?;
        let store = Store::begin_import(Arc::new(FileSystem), path, marks)?;
        Ok(Self { store, marks, path: Some(path.into()), _lock: lock })
    }

    /// Returns the place for its blobs.
    pub fn add(&mut self, facts: Facts) -> Result<BlobDirectory> {
        let (charter, image) = facts.into_successor(self.marks);
        Ok(BlobDirectory::of(&self.store.import(charter, &image)?))
    }

    pub fn finish(mut self) -> Result<()> {
        if let Some(path) = &self.path {
            crate::flows::start_above(path, self.marks.generation)?;
        }
        self.store.finish_import()?;
        self.path = None;
        Ok(())
    }
}

impl Drop for Successor {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            // The first error says more than a failure to clean up after it.
            _ = ["domains", "flows"].map(|name| fs::remove_dir_all(path.join(name)));
        }
    }
}
