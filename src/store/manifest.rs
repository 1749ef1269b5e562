//! The one file of a domain that says which others count. Replacing it is what makes a change to them.

use serde::{Deserialize, Serialize};

use super::Error;
use super::directory::Directory;
use super::envelope::{Extent, Magic, read_document, write_document};
use super::frame::Position;
use super::log::Landmark;
use crate::domain::Charter;

const MAGIC: Magic = *b"SMPDCman";
const NAME: &str = "manifest";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub charter: Charter,
    pub checkpoint: Option<Checkpoint>,
    pub log_start: Landmark,
    pub last_segment: u64,
    /// Where the log ended at the latest clean stop. All before it was flushed.
    pub sealed: Position,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub index: u64,
    pub extent: Extent,
}

impl Manifest {
    pub fn read(directory: &Directory, seed: u64) -> Result<Self, Error> {
        read_document(&directory.open(NAME)?, MAGIC, seed)
    }

    pub fn write(&self, directory: &Directory, seed: u64) -> Result<(), Error> {
        directory.publish(NAME, |file| write_document(file, MAGIC, seed, self))
    }
}
