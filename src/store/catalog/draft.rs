//! A whole domain that comes into a store while that is served. It is written in limbo, so a crash leaves nothing of it.

use std::path::Path;
use std::sync::atomic::AtomicBool;

use smpdc_core::{DomainSettings, Image, Run, Spill};

use super::{Listing, Location, Store};
use crate::directory::Directory;
use crate::error::Error;
use crate::files::DomainFiles;
use crate::manifest::Manifest;
use crate::recovery;
use crate::runs::RunFiles;

/// It can be filled on any thread. Dropping it removes its files, unless the store has adopted it.
pub struct Draft {
    listing: Listing,
    directory: Directory,
    runs: RunFiles,
    is_kept: bool,
}

impl Store {
    /// `seed` comes from the identity that the domain will have.
    pub fn draft(&mut self, name: protocol::Text, seed: u64) -> Result<Draft, Error> {
        self.catalog.last_number += 1;
        let listing = Listing { number: self.catalog.last_number, name, seed };
        let directory = self.domains.child(&listing.limbo_name());
        directory.make()?;
        Ok(Draft { runs: RunFiles::new(directory.clone(), seed, &[]), listing, directory, is_kept: false })
    }

    /// For a draft that is finished. After an error the domain may or may not exist at the next start.
    pub fn adopt(&mut self, draft: &mut Draft) -> Result<Location, Error> {
        self.domains.sync()?;
        draft.is_kept = true;
        self.list(&draft.listing)
    }
}

impl Draft {
    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    pub fn write_runs(&self, spill: &Spill, count_max: u64) -> Result<Vec<Run>, Error> {
        self.runs.spill(spill, count_max, &AtomicBool::new(false))
    }

    /// It then recovers what it wrote, since a domain that does not recover would keep the daemon from starting.
    pub fn finish(&self, settings: DomainSettings, image: Image) -> Result<(), Error> {
        let (directory, seed) = (&self.directory, self.listing.seed);
        DomainFiles::initialize(directory, settings, Some(&image))?;
        let runs = image.runs.iter().map(|run| run.file).collect();
        drop(image);
        Manifest { runs, ..Manifest::read(directory, seed)? }.write(directory, seed)?;
        recovery::recover(directory.clone(), seed, 0, None).map(drop)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_kept
            && let Err(error) = self.directory.destroy()
        {
            tracing::warn!(domain = %self.listing.name, %error, "the files of a restore stay until the next start");
        }
    }
}
