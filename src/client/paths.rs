//! Where a daemon started without flags lives, and so where clients look for it.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use nix::fcntl::OFlag;
use nix::unistd::geteuid;

pub const SOCKET_VARIABLE: &str = "SMPDC_SOCKET";
pub const SYSTEM_SOCKET: &str = "/run/smpdc/smpdc.sock";
pub const SYSTEM_DATA: &str = "/var/lib/smpdc";
/// Every daemon listens under this name in its store, for clients that know only the folder.
pub const FOLDER_SOCKET: &str = "smpdc.sock";
pub const SOCKET_PATH_BYTES_MAX: usize = 107;

/// The store of this user's daemon. `None` for an ordinary user with no home.
pub fn own_data() -> Option<PathBuf> {
    if geteuid().is_root() {
        return Some(SYSTEM_DATA.into());
    }
    let state = directory_in("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state")))?;
    Some(state.join("smpdc"))
}

/// The socket of this user's daemon. Never under `/tmp`, where another user could get there first.
pub fn own_socket() -> Option<PathBuf> {
    if geteuid().is_root() {
        return Some(SYSTEM_SOCKET.into());
    }
    let runtime = directory_in("XDG_RUNTIME_DIR").map(|runtime| runtime.join("smpdc")).or_else(own_data)?;
    Some(runtime.join(FOLDER_SOCKET))
}

/// The socket that a client uses when it is given none: `SMPDC_SOCKET`, else this user's if it exists, else
/// the system's.
pub fn client_socket() -> PathBuf {
    let named = env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
    named.or_else(|| own_socket().filter(|path| path.exists())).unwrap_or_else(|| SYSTEM_SOCKET.into())
}

/// Calls `act` with a spelling of `socket` that fits in an address, however long the path of its directory is.
pub fn with_short_path<T>(socket: &Path, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (socket.parent(), socket.file_name()) {
        (Some(directory), Some(name)) if socket.as_os_str().len() > SOCKET_PATH_BYTES_MAX => {
            let directory = File::options().read(true).custom_flags(OFlag::O_PATH.bits()).open(directory)?;
            act(&Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name))
        }
        _ => act(socket),
    }
}

fn directory_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
}

/// What the pipeline card, the parameter card, the lock and the override may be called in their folder.
pub const CARD_FILES: [&[&str]; 4] = [
    &["pipeline.yaml", "pipeline.yml", "pipeline.json", "IPC.yaml"],
    &["params.yaml", "params.yml", "params.json", "PC.yaml"],
    &["env.yaml", "env.yml", "env.json", "EnvLock.yaml"],
    &["override.yaml", "override.yml", "override.json", "Override.yaml"],
];
pub const SIGNATURE_FILE: &str = "signature.asc";

/// The one of `names` that is in `folder`.
pub fn find_card(folder: &Path, names: &[&str]) -> io::Result<Option<PathBuf>> {
    let mut found = names.iter().map(|name| folder.join(name)).filter(|path| path.exists());
    match (found.next(), found.next()) {
        (Some(one), Some(other)) => {
            Err(io::Error::other(format!("{one:?} and {other:?} are the same card; keep one")))
        }
        (one, _) => Ok(one),
    }
}
