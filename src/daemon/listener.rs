//! The listening socket and its file.

use std::fs::{self, DirBuilder, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, bail, ensure};
use client::paths::{FOLDER_SOCKET, SOCKET_PATH_BYTES_MAX, with_short_path};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use nix::sys::stat::{Mode, umask};
use store::PREDECESSOR_WAIT;

/// Where a socket was bound.
#[derive(Clone)]
pub struct SocketPlace {
    path: PathBuf,
    inode: u64,
}

/// Dropping it removes the file, unless another has taken its place.
pub struct SocketFile(pub SocketPlace);

/// Replaces a dead socket and nothing else. It changes the umask for a moment, so no other thread may make files.
pub fn bind(path: &Path, mode: u32, store: &Path) -> anyhow::Result<(UnixListener, SocketFile)> {
    let bytes = path.as_os_str().len();
    ensure!(
        bytes <= SOCKET_PATH_BYTES_MAX,
        "the socket's path has {bytes} bytes, and Linux allows {SOCKET_PATH_BYTES_MAX}: {path:?}"
    );
    let directory = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    DirBuilder::new()
        .recursive(true)
        .mode(0o755)
        .create(directory)
        .with_context(|| format!("cannot create {directory:?}"))?;
    // Then this process has the directory's lock already.
    let is_in_store = directory.canonicalize()? == store.canonicalize()?;
    let started = Instant::now();
    let mut obstacle = "another program keeps its directory locked";
    loop {
        // Two starters take turns, or one could remove the socket that the other has just made.
        let turn = File::open(directory).with_context(|| format!("cannot open {directory:?}"))?;
        obstacle = match turn.try_lock() {
            Err(fs::TryLockError::WouldBlock) if !is_in_store => obstacle,
            _ if !clear(path).with_context(|| format!("cannot listen on {path:?}"))? => {
                "another daemon listens there"
            }
            _ => return bind_fresh(path, mode).with_context(|| format!("cannot listen on {path:?}")),
        };
        drop(turn);
        ensure!(started.elapsed() < PREDECESSOR_WAIT, "cannot listen on {path:?}: {obstacle}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// As `bind`, for the socket in the store. `None` if that is the daemon's main socket.
pub fn bind_in_store(store: &Path) -> anyhow::Result<Option<(UnixListener, SocketFile)>> {
    let path = store.join(FOLDER_SOCKET);
    Ok(clear(&path)?.then(|| bind_fresh(&path, 0o600)).transpose()?)
}

/// Removes a dead socket. Returns whether the path is free.
fn clear(path: &Path) -> anyhow::Result<bool> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(true),
        found if !found.as_ref().is_ok_and(|found| found.file_type().is_socket()) => {
            found?;
            bail!("it exists and is not a socket")
        }
        _ => {}
    }
    // Not blocking, since a stopped daemon's backlog may be full.
    let probe = socket(
        AddressFamily::Unix,
        SockType::Stream,
        SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC,
        None,
    )?;
    match with_short_path(path, |path| Ok(connect(probe.as_raw_fd(), &UnixAddr::new(path)?)))? {
        Ok(()) | Err(Errno::EAGAIN) => Ok(false),
        Err(Errno::ECONNREFUSED) => Ok(fs::remove_file(path).map(|()| true)?),
        Err(error) => Err(error.into()),
    }
}

fn bind_fresh(path: &Path, mode: u32) -> io::Result<(UnixListener, SocketFile)> {
    // A chmod afterwards would leave a moment with the wrong mode, and would follow a link.
    let usual = umask(Mode::from_bits_truncate(!mode & 0o777));
    let listener = with_short_path(path, |path| UnixListener::bind(path));
    umask(usual);
    Ok((listener?, SocketFile(SocketPlace { path: path.into(), inode: fs::symlink_metadata(path)?.ino() })))
}

impl SocketPlace {
    pub fn is_kept(&self) -> bool {
        fs::symlink_metadata(&self.path).is_ok_and(|found| found.ino() == self.inode)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.0.is_kept() {
            // A dead socket does no harm: the next start replaces it.
            _ = fs::remove_file(&self.0.path);
        }
    }
}
