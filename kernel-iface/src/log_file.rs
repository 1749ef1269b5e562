//! Opens a file for the engine's writes.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use crate::aligned::{AlignedBuffer, BLOCK_BYTES};

/// When a write counts as complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteMode {
    /// Once it is durable. It bypasses the page cache.
    Direct,
    /// Once it is durable.
    Synchronous,
    /// Once the page cache has it.
    Cached,
}

pub fn open(path: &Path, mode: WriteMode) -> io::Result<File> {
    let flags = match mode {
        WriteMode::Direct => libc::O_DIRECT | libc::O_DSYNC,
        WriteMode::Synchronous => libc::O_DSYNC,
        WriteMode::Cached => 0,
    };
    File::options().write(true).custom_flags(flags).open(path)
}

/// Fails if the file system of this existing file takes no direct I/O in whole blocks.
pub fn probe_direct(path: &Path) -> io::Result<()> {
    let mut block = AlignedBuffer::default();
    block.set_length(BLOCK_BYTES);
    File::options().read(true).custom_flags(libc::O_DIRECT).open(path)?.read_at(&mut block, 0).map(drop)
}
