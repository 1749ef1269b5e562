//! `smpdc serve`.

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::Context;
use client::paths;
use daemon::Options;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

use crate::global::Global;

#[derive(clap::Args)]
pub struct Args {
    /// Who may connect, in octal
    #[arg(long, default_value = "0660", value_parser = parse_mode, value_name = "MODE")]
    socket_mode: u32,
    /// Settings, in TOML; SIGHUP reads them again
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<()> {
    let socket = global.named_socket().or_else(paths::own_socket);
    daemon::serve(Options {
        data: global.store()?,
        socket: socket.context("this user has no home directory; name the socket with --socket")?,
        socket_mode: args.socket_mode,
        config_file: args.config,
        on_demand: None,
    })
}

/// Runs the daemon, or one of its helper processes, with the daemon's log.
pub fn logged(run: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
    // Users know the crate `smpdc_delivery` as `smpdc::delivery`.
    let directives = std::env::var("SMPDC_LOG").unwrap_or_default().replace("smpdc::", "smpdc_");
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
    let text = fmt::layer().with_target(false).with_writer(std::io::stderr).log_internal_errors(false);
    let journal = daemon::Journal::behind_stderr();
    let text = journal.is_none().then(|| text.with_ansi(std::io::stderr().is_terminal()));
    // The HTTP clients' traces have whole requests in them, credentials and payloads too.
    let silenced = ["ureq=off", "h2=off", "hyper=off", "tonic=off", "tower=off"]
        .map(|directive| directive.parse().expect("it is a directive"));
    let filter = silenced.into_iter().fold(filter.parse_lossy(directives), EnvFilter::add_directive);
    tracing_subscriber::registry().with(filter).with(journal).with(text).init();
    run()
}

fn parse_mode(text: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o777).ok_or("it must be octal, such as 0660")
}
