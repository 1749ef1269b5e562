//! A folder's daemon, which starts when a client wants it.
//!
//! A client that finds no daemon runs `smpdc start-folder`. Of those that race, the one that gets the store's lock hands
//! it to `smpdc serve-folder` as standard input. Each starter ends once the daemon answers, so the daemon is
//! no client's child.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use client::paths::FOLDER_SOCKET;
use client::{Client, Options, Starter};
use kernel_iface::children::{DAEMON_COMMAND, disinherit, in_own_session};
use nix::sys::signal::Signal::{SIGKILL, SIGTERM};
use nix::unistd::{fchdir, geteuid};
use store::{FileSystem, Lock, SETTINGS_FILE, Store};

pub const START_COMMAND: &str = "start-folder";
const LOG_FILE: &str = "smpdc.log";
/// A start sets a longer log aside, in place of the one before.
const LOG_BYTES_MAX: u64 = 1 << 20;
/// Longer than a daemon takes to stop.
const LOCK_WAIT: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(5);
/// The exit status for a folder that holds no store.
const EX_NOINPUT: i32 = 66;
/// They were meant for the client that happened to come first.
const FOREIGN_VARIABLES: [&str; 5] =
    ["CUDA_VISIBLE_DEVICES", "LISTEN_FDS", "NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"];

#[derive(Clone, Debug, clap::Args)]
pub struct Folder {
    pub path: PathBuf,
    /// Make the store if there is none
    #[arg(long)]
    pub create: bool,
}

impl Starter for Folder {
    fn start(&self) -> io::Result<()> {
        // This very binary, even if an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        let ended =
            command.arg(START_COMMAND).args(self.create.then_some("--create")).arg(&self.path).output()?;
        match String::from_utf8_lossy(&ended.stderr).trim().trim_start_matches("smpdc: ") {
            "" => Ok(()),
            cause => Err(io::Error::other(cause)),
        }
    }
}

/// Returns once the folder's daemon answers, however long its recovery takes.
pub fn start(Folder { path, create }: Folder) -> Result<()> {
    disinherit()?;
    let options = Options::new().socket(path.join(FOLDER_SOCKET)).patience(Duration::ZERO);
    let (started, mut own) = (Instant::now(), None::<Launched>);
    if create {
        Lock::make_directory(&path)?;
    }
    while Client::connect_with(options.clone()).is_err() {
        if let Some(daemon) = &mut own {
            own = if daemon.is_running()? { own } else { None };
        } else if !path.try_exists().unwrap_or(true) {
            no_store(&path)
        } else if let Some(lock) = Lock::try_exclusive(&path)? {
            own = Some(Launched::new(&path, lock, create)?);
        } else {
            ensure!(
                started.elapsed() < LOCK_WAIT,
                "the store {path:?} is in use by an smpdc that does not answer; try again once that has ended"
            );
        }
        thread::sleep(PAUSE);
    }
    Ok(())
}

fn no_store(path: &Path) -> ! {
    eprintln!("smpdc: {path:?} holds no store; check the path, and that the folder was not deleted");
    process::exit(EX_NOINPUT)
}

struct Launched {
    process: Child,
    /// At the first line of this process.
    log: File,
}

impl Launched {
    fn new(path: &Path, lock: Lock, create: bool) -> Result<Self> {
        let open = if create { Store::open_or_create } else { Store::open };
        let store = match open(Arc::new(FileSystem), path) {
            Err(store::Error::NoStore(_)) => no_store(path),
            Err(error @ store::Error::NotEmpty(_)) => bail!("{error}; a new store needs a folder of its own"),
            store => store?,
        };
        // Its owner could not open the files that this daemon would make.
        let owner = fs::metadata(store.catalog_path())?.uid();
        ensure!(
            owner == geteuid().as_raw(),
            "the store {path:?} belongs to user {owner}; run this as that user"
        );

        let log_path = path.join(LOG_FILE);
        let (output, log) = open_log(&log_path).with_context(|| format!("cannot open {log_path:?}"))?;
        // By its file, if that is still there, so that `ps` shows its name.
        let program = env::current_exe().ok().filter(|program| program.exists());
        let mut command = Command::new(program.unwrap_or_else(|| "/proc/self/exe".into()));
        command.arg(DAEMON_COMMAND).arg(path).stdin(OwnedFd::from(lock)).stdout(Stdio::null()).stderr(output);
        FOREIGN_VARIABLES.iter().fold(&mut command, Command::env_remove);
        Ok(Self { process: in_own_session(&mut command).spawn().context("cannot run the daemon")?, log })
    }

    /// An error if it has failed. One that was stopped or killed can be started again.
    fn is_running(&mut self) -> Result<bool> {
        let Some(status) = self.process.try_wait()? else { return Ok(true) };
        if status.success() || [SIGKILL, SIGTERM].iter().any(|&it| status.signal() == Some(it as i32)) {
            return Ok(false);
        }
        let mut log = Vec::new();
        self.log.read_to_end(&mut log)?;
        bail!(
            "the daemon did not start ({status}): {}",
            String::from_utf8_lossy(&log).trim().trim_start_matches("smpdc: ")
        )
    }
}

/// For appending, and for reading what is appended.
fn open_log(path: &Path) -> io::Result<(File, File)> {
    if fs::metadata(path).is_ok_and(|log| log.len() > LOG_BYTES_MAX) {
        fs::rename(path, path.with_extension("log.old"))?;
    }
    let (output, mut input) =
        (File::options().create(true).append(true).mode(0o600).open(path)?, File::open(path)?);
    input.seek(SeekFrom::End(0))?;
    Ok((output, input))
}

/// Every path is relative to the locked folder. Once that is deleted, no write can reach a new store in its place.
pub fn serve() -> Result<()> {
    let lock = Lock::inherit(io::stdin().as_fd().try_clone_to_owned()?)?;
    fchdir(&lock)?;
    daemon::serve(daemon::Options {
        data: ".".into(),
        socket: FOLDER_SOCKET.into(),
        socket_mode: 0o600,
        config_file: Some(PathBuf::from(SETTINGS_FILE)).filter(|file| file.exists()),
        on_demand: Some(lock),
    })
}
