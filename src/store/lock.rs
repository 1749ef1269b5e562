//! Keeps two daemons out of one store.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Doing, Error};

/// How long a dying predecessor may take to let go.
pub const PREDECESSOR_WAIT: Duration = Duration::from_secs(2);

/// A lock on the store's directory itself, which no tidying up can remove.
pub struct Lock(File);

impl Lock {
    /// For the daemon. Makes the directory if it is missing.
    pub fn exclusive(path: &Path) -> Result<Self, Error> {
        Self::make_directory(path)?;
        Self::take(path, File::try_lock)
    }

    /// `None` if another process has it now.
    pub fn try_exclusive(path: &Path) -> Result<Option<Self>, Error> {
        Self::attempt(File::open(path).doing("open", path)?, path)
    }

    /// From the process that took it.
    pub fn inherit(directory: OwnedFd) -> Result<Self, Error> {
        let path = Path::new("/dev/stdin");
        Self::attempt(directory.into(), path)?.ok_or_else(|| Error::InUse(path.into()))
    }

    fn attempt(directory: File, path: &Path) -> Result<Option<Self>, Error> {
        match directory.try_lock() {
            Ok(()) => Ok(Some(Self(directory))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(cause).doing("lock", path),
        }
    }

    /// Durably, with those above it, unless it exists.
    pub fn make_directory(path: &Path) -> Result<(), Error> {
        let absolute = std::path::absolute(path).doing("find", path)?;
        let missing = absolute.ancestors().take_while(|ancestor| !ancestor.exists()).count();
        DirBuilder::new().recursive(true).mode(0o700).create(path).doing("create", path)?;
        for parent in absolute.ancestors().skip(1).take(missing) {
            File::open(parent).and_then(|parent| parent.sync_all()).doing("flush", parent)?;
        }
        Ok(())
    }

    /// For reading a stopped store.
    pub fn shared(path: &Path) -> Result<Self, Error> {
        Self::take(path, File::try_lock_shared)
    }

    /// Closes the directory to other users. Call it once the directory is known to be a store.
    pub fn make_private(path: &Path) -> Result<(), Error> {
        fs::set_permissions(path, Permissions::from_mode(0o700)).doing("restrict", path)
    }

    fn take(path: &Path, try_lock: fn(&File) -> Result<(), TryLockError>) -> Result<Self, Error> {
        let (directory, started) = (File::open(path).doing("open", path)?, Instant::now());
        loop {
            match try_lock(&directory) {
                Ok(()) => return Ok(Self(directory)),
                Err(TryLockError::Error(cause)) => return Err(cause).doing("lock", path),
                Err(_) if started.elapsed() > PREDECESSOR_WAIT => return Err(Error::InUse(path.into())),
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(5)),
            }
        }
    }
}

impl From<Lock> for OwnedFd {
    fn from(lock: Lock) -> Self {
        lock.0.into()
    }
}

impl AsFd for Lock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
