//! What the log needs of a file beyond the standard library.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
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

/// Waits until the device has been handed all that is cached of `file`. That does not make it durable.
pub fn write_out(file: &File) -> io::Result<()> {
    let flags =
        libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    // SAFETY: it takes no pointer, and the descriptor is borrowed for the call.
    nix::errno::Errno::result(unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) })?;
    Ok(())
}

/// Fails if the file system of this existing file takes no direct I/O in whole blocks.
pub fn probe_direct(path: &Path) -> io::Result<()> {
    let mut block = AlignedBuffer::default();
    block.set_length(BLOCK_BYTES);
    File::options().read(true).custom_flags(libc::O_DIRECT).open(path)?.read_at(&mut block, 0).map(drop)
}
