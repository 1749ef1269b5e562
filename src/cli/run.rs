//! `smpdc run`: registers this process as a flow, and becomes the command. Or it supervises another that does.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::{env, io};

use std::time::Duration;

use anyhow::Context;
use cards::replay::{THREAD_COUNTS, export};
use cards::{Cards, Kind};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use client::openmp;
use kernel_iface::cpu_mask::{bind_memory, prefer_memory};
use nix::errno::Errno;
use protocol::{CardTexts, FlowRegister, Start, Validate};
use supervisor::{Exit, Plan, Policy, Restart, START_VARIABLE, Supervisor};

use crate::card::files::Files;
use crate::card::start::own_libraries;
use crate::flow::Whereabouts;
use crate::global::Global;

#[derive(clap::Args)]
pub struct Args {
    /// The flow's name
    #[arg(long, value_name = "NAME")]
    flow: String,
    /// Physical cores, each with all of its hardware threads [default: 1, or the cards' `num_threads`]
    #[arg(long, value_name = "N")]
    cores: Option<usize>,
    /// Keep every other flow off these cores
    #[arg(long)]
    exclusive: bool,
    #[command(flatten)]
    whereabouts: Whereabouts,
    /// Take the name from another process of yours
    #[arg(long)]
    takeover: bool,
    /// Take memory only from the flow's nodes, even when they are full; by default they are preferred
    #[arg(long, conflicts_with = "no_bind_memory")]
    bind_memory: bool,
    /// Leave the memory policy as it is
    #[arg(long)]
    no_bind_memory: bool,
    #[command(flatten)]
    supervision: Supervision,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD", value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
    #[command(flatten)]
    files: Files,
}

#[derive(clap::Args, Default, PartialEq)]
struct Supervision {
    /// Stay, and start the command again when it ends; the next three options imply on-failure
    #[arg(long, value_name = "WHEN", num_args = 0..=1, default_missing_value = "on-failure")]
    #[arg(value_parser = PossibleValuesParser::new(["on-failure", "always", "never"]).map(restart))]
    restart: Option<Restart>,
    /// Fence and kill the command after this long, such as 10m, with no commit, progress or wait for work
    #[arg(long, value_name = "TIME", value_parser = duration)]
    hang_after: Option<Duration>,
    /// Keep this many more copies started, each waiting to take over
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(0..=64))]
    standby: Option<usize>,
    /// How long the command has from SIGTERM to SIGKILL [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    stop_timeout: Option<Duration>,
}

fn restart(word: String) -> Restart {
    match word.as_str() {
        "always" => Restart::Always,
        "never" => Restart::Never,
        _ => Restart::OnFailure,
    }
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(100)..=Duration::from_hours(24 * 365);
    let duration = humantime::parse_duration(text).ok().filter(|duration| allowed.contains(duration));
    duration.ok_or("expected a time with its unit, such as 30s or 10m, from 100ms to 365d")
}

impl Args {
    /// Without the cards.
    pub fn request(&self) -> FlowRegister {
        let Args {
            cores, exclusive, takeover, whereabouts: Whereabouts { ref near, ref gpu, prefer }, ..
        } = *self;
        let (flow, near, gpu, prefer) =
            (self.flow.as_str().into(), near.clone(), gpu.clone(), prefer.unwrap_or_default());
        FlowRegister { flow, cores, exclusive, near, gpu, prefer, takeover, ..FlowRegister::default() }
    }

    /// `arguments` are those that `self` was parsed from.
    pub fn plan(&self, arguments: Vec<OsString>) -> Plan {
        let Supervision { restart, hang_after, standby, stop_timeout } = self.supervision;
        let policy = Policy {
            restart: restart.unwrap_or(Restart::OnFailure),
            standbys: standby.unwrap_or(0),
            hang_after,
            stop_timeout: stop_timeout.unwrap_or(Duration::from_secs(30)),
        };
        let (flow, near) = (self.flow.as_str().into(), self.whereabouts.near.clone());
        Plan {
            flow,
            arguments,
            environment: Vec::new(),
            directory: ".".into(),
            after: Vec::new(),
            near,
            policy,
        }
    }
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<()> {
    let start = env::var(START_VARIABLE).ok().and_then(|start| serde_json::from_value(start.into()).ok());
    match start {
        None if args.supervision != Supervision::default() => supervise(&args, global),
        None => become_command(args, None, global),
        // The supervisor quotes the last line, so no advice may follow the cause.
        Some(_) => become_command(args, start, global).or_else(|error| {
            eprintln!("smpdc: {error:#}");
            process::exit(1)
        }),
    }
}

/// Ends as the command last did.
fn supervise(args: &Args, global: &Global) -> anyhow::Result<()> {
    args.request().validate().map_err(|error| anyhow::anyhow!(error.message))?;
    global.creating_client()?;
    let (plans, daemon) = (vec![args.plan(env::args_os().skip(1).collect())], global.client_options()?);
    let outcome = Supervisor { plans, daemon, prefixes: false, reread: &|plan| Ok(plan.clone()) }.run()?;
    process::exit(outcome.failed.first().map_or(0, |(_, exit)| exit.map_or(1, Exit::code)))
}

fn become_command(args: Args, supervised: Option<Start>, global: &Global) -> anyhow::Result<()> {
    let cards =
        (args.files != Files::default()).then(|| texts_of(&args.files, &args.command[0])).transpose()?;
    let (request, is_gpu_chosen) =
        (FlowRegister { cards, supervised, ..args.request() }, args.whereabouts.gpu.is_some());
    let flow = global.creating_client()?.call(request).map_err(openmp::explain)?;
    if flow.shared {
        eprintln!("smpdc: too few cores are free, so flow {} shares some with other flows", flow.flow);
    }
    if !args.no_bind_memory {
        place_memory(&flow.numa_nodes, args.bind_memory)?;
    }

    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).env_remove(START_VARIABLE);
    command.env("SMPDC_FLOW", flow.flow.as_str()).env("SMPDC_FLOW_GENERATION", flow.generation.to_string());
    command.envs(global.child_environment()?);
    command.env("SMPDC_FLOW_CORES", flow.cores.to_string());
    drop_foreign_placement(&mut command);
    if let Some(cards) = &flow.cards {
        export(&mut command, &cards.fingerprint, &cards.settings);
        let has_index = cards.settings["device"].as_str().is_some_and(|device| device.starts_with("cuda:"));
        if has_index && !is_gpu_chosen && env::var_os("CUDA_VISIBLE_DEVICES").is_some() {
            eprintln!(
                "smpdc: CUDA_VISIBLE_DEVICES renumbers the GPUs, so give --gpu to be placed near the right one"
            );
        }
    }
    let cause = command.exec();
    eprintln!("smpdc: cannot run {:?}: {cause}", args.command[0]);
    // As shells do.
    process::exit(if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

/// The daemon checks them again, but only here do errors get their files' names, and artifacts their check.
fn texts_of(files: &Files, program: &OsStr) -> anyhow::Result<Box<CardTexts>> {
    let sources = files.sources(Files::WHOLE)?;
    let cards = Cards::read(&sources)?;
    files.check_artifacts(&cards)?;
    let [pipeline, params, env, r#override] = Kind::ALL.map(|kind| {
        sources
            .iter()
            .find(|source| source.kind == kind)
            .map(|source| String::from_utf8_lossy(&source.bytes).into_owned())
    });
    let [pipeline, params, env] = [pipeline, params, env].map(Option::unwrap_or_default);
    let locks_libraries = cards.get(Kind::Env, "runtime_libs")[0].is_string();
    let libraries = if locks_libraries { own_libraries(program) } else { Vec::new() };
    let libraries = libraries.into_iter().map(Into::into).collect();
    Ok(Box::new(CardTexts { pipeline, params, env, r#override, libraries, signature: files.signature()? }))
}

fn place_memory(nodes: &[usize], is_strict: bool) -> anyhow::Result<()> {
    match if is_strict { bind_memory(nodes) } else { prefer_memory(nodes) } {
        // A kernel without NUMA has one node.
        Err(cause) if cause.raw_os_error() == Some(Errno::ENOSYS as i32) => Ok(()),
        // Docker's default filter forbids it. Memory then comes from the node that first touches it, which is near.
        Err(_) if !is_strict => Ok(()),
        placed => placed.context("cannot bind memory to the flow's nodes; run without --bind-memory"),
    }
}

/// Unsets what was meant for other cores than this flow's.
///
/// No thread count is set in its place. Libraries count the CPUs that they may run on, and a launcher such as
/// torchrun divides them among its ranks only if it finds no count.
fn drop_foreign_placement(command: &mut Command) {
    for openmp::Binding { variable, .. } in openmp::bindings().iter().filter(|binding| binding.names_cpus) {
        eprintln!("smpdc: unsetting {variable}, which would move threads off the flow's cores");
        command.env_remove(variable);
    }
    let outer_cards = env::var("SMPDC_SETTINGS").ok().and_then(|it| it.parse::<serde_json::Value>().ok());
    let outer_count = outer_cards.map(|settings| settings["num_threads"].to_string());
    for name in
        THREAD_COUNTS.into_iter().filter(|name| outer_count.is_some() && env::var(name).ok() == outer_count)
    {
        command.env_remove(name);
    }
}
