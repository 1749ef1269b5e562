//! A checkpoint file: an image of a domain, in chunks.

use std::sync::atomic::{AtomicBool, Ordering};

use super::Error;
use super::directory::Directory;
use super::envelope::{ChunkReader, ChunkWriter, Magic};
use super::manifest::Checkpoint;
use crate::domain::{Facts, Image};

const MAGIC: Magic = *b"SMPDCckp";
const CHUNK_BYTES: usize = 256 << 10;

pub const CHECKPOINT_PREFIX: &str = "checkpoint-";

pub fn checkpoint_name(index: u64) -> String {
    format!("{CHECKPOINT_PREFIX}{index:020}")
}

impl Checkpoint {
    pub fn write(
        directory: &Directory,
        seed: u64,
        image: &Image,
        cancelled: &AtomicBool,
    ) -> Result<Self, Error> {
        directory.publish(&checkpoint_name(image.index), |file| {
            let mut writer = ChunkWriter::start(file, MAGIC, seed)?;
            image.encode(CHUNK_BYTES, |chunk| {
                if cancelled.load(Ordering::Relaxed) {
                    return Err(Error::Cancelled);
                }
                writer.write(chunk).and_then(|()| file.pace())
            })?;
            Ok(Self { index: image.index, extent: writer.extent })
        })
    }

    pub fn restore(self, directory: &Directory, seed: u64, facts: &mut Facts) -> Result<(), Error> {
        let file = directory.open(&checkpoint_name(self.index))?;
        let mut reader = ChunkReader::start(&file, MAGIC, seed)?;
        while !reader.is_at_end() {
            let offset = reader.extent.bytes;
            facts.restore(reader.read()?).map_err(|cause| Error::damaged(&file.path, offset, cause))?;
        }
        if reader.extent != self.extent {
            let cause = "it ends too early, or is not the checkpoint that the manifest names";
            return Err(Error::damaged(&file.path, reader.extent.bytes, cause));
        }
        file.forget_cache();
        Ok(())
    }
}
