//! The options that every command takes, and the daemon that they name.

use std::path::{self, Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use anyhow::Context;
use client::paths::{self, FOLDER_SOCKET, SOCKET_VARIABLE};
use client::{Client, Error, Options, Owner, Starter};

use crate::folder::Folder;

const DATA_VARIABLE: &str = "SMPDC_DATA";
const PROGRAM_VARIABLE: &str = "SMPDC_BIN";

#[derive(clap::Args)]
pub struct Global {
    /// The daemon's socket [env: SMPDC_SOCKET]
    #[arg(long, global = true, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The store's folder, whose daemon is started if it does not run [env: SMPDC_DATA]
    #[arg(long, global = true, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Print JSON for programs to read
    #[arg(long, global = true)]
    pub json: bool,
}

impl Global {
    /// By the option, else the variable.
    pub fn named_socket(&self) -> Option<PathBuf> {
        self.socket.clone().or_else(|| variable(SOCKET_VARIABLE))
    }

    /// By the option, else the variable.
    pub fn named_data(&self) -> Option<PathBuf> {
        self.data.clone().or_else(|| variable(DATA_VARIABLE))
    }

    /// For a command that opens the store's files itself.
    pub fn store(&self) -> anyhow::Result<PathBuf> {
        let store = self.named_data().or_else(paths::own_data);
        store.context("this user has no home directory; name the store with --data")
    }

    /// The same options for a command that only looks, and so starts no daemon.
    pub fn without_starting(&self) -> Self {
        let in_folder =
            self.named_data().map(|data| data.join(FOLDER_SOCKET)).filter(|socket| socket.exists());
        let socket = self.named_socket().or(in_folder).unwrap_or_else(paths::client_socket);
        Self { socket: Some(socket), data: None, json: self.json }
    }

    /// The daemon's socket, and its folder if it may be started. Either option overrides both variables.
    fn address(&self) -> Result<(PathBuf, Option<PathBuf>), Error> {
        let (socket, data, both) = match (self.socket.clone(), self.data.clone()) {
            (None, None) => (self.named_socket(), self.named_data(), "SMPDC_SOCKET and SMPDC_DATA"),
            (socket, data) => (socket, data, "--socket and --data"),
        };
        let Some(data) = data.as_deref().map(resolved) else {
            return Ok((socket.unwrap_or_else(paths::client_socket), None));
        };
        let own = data.join(FOLDER_SOCKET);
        match socket {
            Some(socket) if resolved(&socket) != own => {
                let cause = format!("{both} may name different daemons; keep one of them");
                Err(Error::Unreachable { socket, kind: io::ErrorKind::InvalidInput, cause })
            }
            _ => Ok((own, Some(data))),
        }
    }

    /// What a child needs in its environment to use the same daemon from any directory. An empty value names nothing.
    pub fn child_environment(&self) -> anyhow::Result<Vec<(&'static str, PathBuf)>> {
        let (socket, data) = self.address()?;
        let mut variables = vec![(SOCKET_VARIABLE, path::absolute(socket)?)];
        match data {
            Some(data) => variables.extend([(DATA_VARIABLE, data), (PROGRAM_VARIABLE, env::current_exe()?)]),
            None => variables.extend(variable(DATA_VARIABLE).map(|_| (DATA_VARIABLE, PathBuf::new()))),
        }
        Ok(variables)
    }

    /// A command sends few requests, and with their names on the wire a trace or a proxy can follow it.
    pub fn client_options(&self) -> Result<Options, Error> {
        let (socket, data) = self.address()?;
        let options = Options::new().encoding(client::Encoding::MessagePack).socket(socket);
        Ok(data.map(|path| Folder { path, create: false }).into_iter().fold(options, Options::starter))
    }

    /// It starts a folder's daemon, now and whenever that is lost, but makes no store.
    pub fn client(&self) -> Result<Client, Error> {
        Client::connect_with(self.client_options()?)
    }

    /// As `client`, for a command that is of use on an empty store. It makes one in a folder that has none.
    pub fn creating_client(&self) -> Result<Client, Error> {
        if let (socket, Some(path)) = self.address()?
            && !socket.exists()
            && let Err(cause) = (Folder { path, create: true }).start()
        {
            return Err(Error::Unreachable { socket, kind: cause.kind(), cause: cause.to_string() });
        }
        self.client()
    }

    /// Under the fence in `SMPDC_FENCE`, else one without a role.
    pub fn owner(&self, domain: &str) -> Result<Owner, Error> {
        let domain = self.client()?.domain(domain);
        env::var("SMPDC_FENCE")
            .map_or_else(|_| domain.acquire_without_role(), |fence| Ok(domain.with_fence(fence)))
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// Absolute, and without links as far as it exists.
fn resolved(path: &Path) -> PathBuf {
    let path = path::absolute(path).unwrap_or_else(|_| path.into());
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Ok(real), ..) => real,
        (Err(_), Some(parent), Some(name)) => resolved(parent).join(name),
        (Err(_), ..) => path,
    }
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=60.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number from 0.001 to 60")
}
