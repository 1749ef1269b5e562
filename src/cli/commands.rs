//! The list of commands.

use std::panic;
use std::path::PathBuf;
use std::process::{self, ExitCode};

use clap::{CommandFactory, Parser};

use crate::folder::{self, Folder};
use crate::global::Global;
use crate::{advice, domain, grants};
use crate::{
    backup, call, card, checkpoints, commit, config, delete, deliver, doctor, effects, flow, get, jobs, lab,
    lead, log,
};
use crate::{metrics, once, quota, run, runs, serve, status, top, topology, trace, up, verify};

/// Pins workflows to cores, lets them run ahead on uncommitted results, and commits each result exactly once.
#[derive(Parser)]
#[command(name = "smpdc", version)]
struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run the daemon
    Serve(serve::Args),
    /// Check a stopped store, changing nothing
    Verify,
    /// Save one domain, or all as of one instant, with the blobs, while the daemon serves
    Backup(backup::Backup),
    /// Bring one domain of a backup into the running daemon, or make a new store of it all
    Restore(backup::Restore),
    /// Copy what is provably good out of a damaged store, and list what is lost
    Salvage(backup::Salvage),
    /// Show the daemon and its domains, or one domain with its owners and counters
    Status(status::Args),
    /// Create, list and delete domains
    Domain(domain::Args),
    /// Let another user read, write or work in a domain
    Grant(grants::Grant),
    /// Take a user's grant away, or part of it
    Revoke(grants::Revoke),
    /// Show who may do what in a domain
    Grants(grants::List),
    /// Commit writes under a key, exactly once however often the command is run
    Commit(Box<commit::Args>),
    /// Read committed keys
    Get(get::Args),
    /// Delete every key under a prefix
    Delete(delete::Args),
    /// List the decisions and grants that are still in a domain's log, oldest first
    Log(log::Args),
    /// Make this daemon the leader of a replicated domain, whoever leads it now
    Lead(lead::Args),
    /// List the effects that are not acknowledged, or retry and resolve them
    Effects(effects::Args),
    /// List, show, delete, export and import the checkpoints of training
    Checkpoints(checkpoints::Args),
    /// Put jobs on a queue, follow and cancel them, and set its limits and schedules
    Jobs(jobs::Args),
    /// List, inspect, signal, cancel, retry and delete the runs of workflows
    Runs(runs::Args),
    /// Feed each effect of a target to a command
    Deliver(deliver::Args),
    /// Run a command at most once for a key, however often this is run
    Once(once::Args),
    /// Watch cores, flows, commits, speculation, the outbox and buffers, live
    Top(top::Args),
    /// Record what a domain does, and summarize or export it
    Trace(trace::Args),
    /// Print the metrics of what you may see, for Prometheus
    Metrics,
    /// Call any method, and print its result as JSON
    Call(call::Args),
    /// Measure a daemon of its own on this machine, beside Valkey or Redis if one is installed
    Bench(lab::Args),
    /// Check the core's safety in every order of a few clients' steps and faults
    Model(lab::Args),
    /// Run the daemon's own code on a simulated disk, clock and sockets that fail, and judge what it answers
    Simulate(lab::Args),
    #[command(name = host::buffers::WORKER_COMMAND, hide = true)]
    CudaWorker { user: String },
    #[command(name = folder::START_COMMAND, hide = true)]
    StartFolder(Folder),
    /// The path is there for `ps` to show
    #[command(name = kernel_iface::children::DAEMON_COMMAND, hide = true)]
    ServeFolder { path: PathBuf },
    #[command(name = cards::checker::COMMAND, hide = true)]
    CardChecker,
    #[command(name = delivery::COMMAND, hide = true)]
    DeliverWebhooks,
    #[command(name = doctor::gpu::HOLDER_COMMAND, hide = true)]
    GpuHolder { uuid: String },
    #[command(hide = true)]
    LoadGpuDriver,
    /// Run a command on its own cores, with its memory near them
    Run(Box<run::Args>),
    /// Run the flows of a file: restart them, keep standbys ready, and replace those that hang
    Up(up::Args),
    #[command(name = kernel_iface::children::KEEPER_COMMAND, hide = true)]
    Keep,
    /// List, restart, move and release flows
    Flow(flow::Args),
    /// Check, sign, replay and release the cards that say what a flow runs
    Card(Box<card::Args>),
    /// Show a machine's packages, NUMA nodes, caches, cores, GPUs and disks
    Topology(topology::Args),
    /// Show how much of each quota you use, or everybody does
    Quota(quota::Args),
    /// Print the running daemon's settings, defaults included
    Config(config::Args),
    /// Check io_uring, the disk, limits, cgroups and the daemon, and say what to do about each
    Doctor(doctor::Args),
    /// Print a shell's completion script
    Completions(lab::Args),
    /// Write a man page for every command
    ManPages(lab::Args),
}

/// Of every command, though without the options of those that `smpdc-lab` carries out.
pub fn definition() -> clap::Command {
    Cli::command()
}

pub fn main() -> ExitCode {
    abort_on_panic();
    let Cli { global, command } = Cli::parse();
    let outcome = match command {
        Command::Serve(args) => serve::logged(|| serve::run(args, &global)),
        Command::Verify => verify::run(&global),
        Command::Backup(args) => backup::backup(args, &global),
        Command::Restore(args) => backup::restore(args, &global),
        Command::Salvage(args) => backup::salvage(args, &global),
        Command::Status(args) => status::run(args, &global),
        Command::Domain(args) => domain::run(args, &global),
        Command::Grant(args) => grants::grant(args, &global),
        Command::Revoke(args) => grants::revoke(args, &global),
        Command::Grants(args) => grants::list(args, &global),
        Command::Commit(args) => commit::run(*args, &global),
        Command::Get(args) => get::run(args, &global),
        Command::Delete(args) => delete::run(args, &global),
        Command::Checkpoints(args) => checkpoints::run(args, &global),
        Command::Jobs(args) => jobs::run(args, &global),
        Command::Runs(args) => runs::run(args, &global),
        Command::Lead(args) => lead::run(args, &global),
        Command::Log(args) => log::run(args, &global),
        Command::Effects(args) => effects::run(args, &global),
        Command::Deliver(args) => deliver::run(args, &global),
        Command::Once(args) => once::run(args, &global),
        Command::Top(args) => top::run(args, &global),
        Command::Trace(args) => trace::run(args, &global),
        Command::Metrics => metrics::run(&global),
        Command::Call(args) => call::run(args, &global),
        Command::Bench(_) | Command::Model(_) | Command::Simulate(_) => lab::run(),
        Command::GpuHolder { uuid } => doctor::gpu::hold(&global, &uuid),
        Command::CudaWorker { user } => host::buffers::serve_cuda(&user).map_err(Into::into),
        Command::StartFolder(folder) => folder::start(folder),
        Command::ServeFolder { .. } => serve::logged(folder::serve),
        Command::CardChecker => serve::logged(|| Ok(cards::checker::serve()?)),
        Command::DeliverWebhooks => serve::logged(delivery::serve),
        Command::LoadGpuDriver => doctor::gpu::load_driver(),
        Command::Run(args) => run::run(*args, &global),
        Command::Up(args) => up::run(args, &global),
        Command::Keep => kernel_iface::children::keep().map_err(Into::into),
        Command::Flow(args) => flow::run(args, &global),
        Command::Card(args) => card::run(*args, &global),
        Command::Topology(args) => topology::run(args, &global),
        Command::Quota(args) => quota::run(args, &global),
        Command::Config(args) => config::run(args, &global),
        Command::Doctor(args) => doctor::run(args, &global),
        Command::Completions(_) | Command::ManPages(_) => lab::run(),
    };
    exit_code(outcome)
}

/// Says what went wrong, if anything.
pub fn exit_code(outcome: anyhow::Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("smpdc: {error:#}");
            if let Some(advice) = advice::after(&error) {
                eprintln!("smpdc: {advice}");
            }
            ExitCode::FAILURE
        }
    }
}

/// In every profile, a broken invariant on any thread ends the whole process.
pub fn abort_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));
}
