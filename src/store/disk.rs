//! All that the store asks of a file system.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use kernel_iface::log_file::{self, WriteMode};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

/// No change to a directory is durable before `sync_directory`.
pub trait Disk: Send + Sync {
    /// For reading.
    fn open(&self, path: &Path) -> io::Result<Box<dyn DiskFile>>;
    /// For writing. The file is made if it is missing, and keeps its contents if not.
    fn create(&self, path: &Path) -> io::Result<Box<dyn DiskFile>>;
    /// A segment, for the engine to write to.
    fn open_log(&self, path: &Path, mode: WriteMode) -> io::Result<Arc<File>>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove_file(&self, path: &Path) -> io::Result<()>;
    fn create_directory(&self, path: &Path) -> io::Result<()>;
    /// With all that it holds.
    fn remove_directory(&self, path: &Path) -> io::Result<()>;
    fn sync_directory(&self, path: &Path) -> io::Result<()>;
    fn list(&self, directory: &Path) -> io::Result<Vec<String>>;
}

/// No change to a file is durable before `sync`.
pub trait DiskFile {
    fn length(&self) -> io::Result<u64>;
    fn set_length(&self, length: u64) -> io::Result<()>;
    fn read_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()>;
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// Waits until the device has what was written, durably or not.
    fn write_out(&self) -> io::Result<()>;
    /// Forgets what is written out, or was lost on the way.
    fn forget_cache(&self);
}

/// The real one. What it makes, only its own user can read.
pub struct FileSystem;

impl Disk for FileSystem {
    fn open(&self, path: &Path) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(File::open(path)?))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?))
    }

    fn open_log(&self, path: &Path, mode: WriteMode) -> io::Result<Arc<File>> {
        log_file::open(path, mode).map(Arc::new)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn create_directory(&self, path: &Path) -> io::Result<()> {
        DirBuilder::new().mode(0o700).create(path)
    }

    fn remove_directory(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir_all(path)
    }

    fn sync_directory(&self, path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }
}

impl DiskFile for File {
    fn length(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn set_length(&self, length: u64) -> io::Result<()> {
        self.set_len(length)
    }

    fn read_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(bytes, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn write_out(&self) -> io::Result<()> {
        log_file::write_out(self)
    }

    fn forget_cache(&self) {
        // It fails only for pipes.
        _ = posix_fadvise(self, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    }
}
