//! The command line: one file a command, and presentation only.

mod output;
mod serve;
mod verify;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use crate::protocol::paths::SOCKET_VARIABLE;

/// Pins workflows to cores, lets them run ahead on uncommitted results, and commits each result exactly once.
#[derive(Parser)]
#[command(name = "smpdc", version)]
struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Args)]
pub struct Global {
    /// The daemon's socket
    #[arg(long, global = true, env = SOCKET_VARIABLE, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Print JSON for programs to read
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run the daemon
    Serve(serve::Args),
    /// Check a stopped store, changing nothing
    Verify(verify::Args),
}

pub fn main() -> ExitCode {
    let Cli { global, command } = Cli::parse();
    let outcome = match command {
        Command::Serve(args) => serve::run(args, &global),
        Command::Verify(args) => verify::run(args, &global),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("smpdc: {error:#}");
            ExitCode::FAILURE
        }
    }
}
