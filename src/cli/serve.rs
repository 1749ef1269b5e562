//! `smpdc serve`.

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::Context;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use crate::daemon::{self, Config, Options};
use crate::protocol::paths;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: StoreArgs,
    /// Who may connect, in octal
    #[arg(long, default_value = "0660", value_parser = parse_mode, value_name = "MODE")]
    socket_mode: u32,
    /// Settings, in TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct StoreArgs {
    /// The store [default: /var/lib/smpdc for root, else ~/.local/state/smpdc]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
}

impl StoreArgs {
    pub fn path(self) -> anyhow::Result<PathBuf> {
        self.data
            .or_else(paths::own_data)
            .context("this user has no home directory; name the store with --data")
    }
}

pub fn run(args: Args, global: &super::Global) -> anyhow::Result<()> {
    let filter =
        EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).with_env_var("SMPDC_LOG");
    let logger = tracing_subscriber::fmt().with_env_filter(filter.from_env_lossy()).with_target(false);
    logger
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .log_internal_errors(false)
        .init();
    let socket = global.socket.clone().or_else(paths::own_socket);
    daemon::serve(Options {
        data: args.store.path()?,
        socket: socket.context("this user has no home directory; name the socket with --socket")?,
        socket_mode: args.socket_mode,
        config: args.config.as_deref().map(Config::load).transpose()?.unwrap_or_default(),
    })
}

fn parse_mode(text: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o777).ok_or("it must be octal, such as 0660")
}
