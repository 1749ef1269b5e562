//! `smpdc config`: the settings in effect, or a check of a file.

use std::path::PathBuf;

use super::{Global, output};
use crate::daemon::Config;
use crate::protocol::DaemonConfig;

#[derive(clap::Args)]
pub struct Args {
    /// Instead, check a config file; needs no daemon
    #[arg(long, value_name = "FILE")]
    check: Option<PathBuf>,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<()> {
    if let Some(file) = args.check {
        return output::show(global, &Config::load(&file)?, || format!("{file:?} is a valid config\n"));
    }
    let settings = global.client()?.call(DaemonConfig {})?.config;
    if global.json { output::json(&settings) } else { output::write(toml::to_string(&settings)?.as_bytes()) }
}
