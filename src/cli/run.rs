//! `smpdc run`: registers this process as a flow, and becomes the command.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::{env, io, path};

use anyhow::Context;
use kernel_iface::cpu_mask::bind_memory;
use nix::errno::Errno;

use super::Global;
use super::card::files::Files;
use super::card::start::own_libraries;
use super::flow::Whereabouts;
use crate::cards::replay::export;
use crate::cards::{Cards, Kind};
use crate::protocol::{CardTexts, FlowRegister, paths};

/// Numerical libraries that would otherwise prefer their own variable to `OMP_NUM_THREADS`.
const FOLLOWERS_OF_OMP: [&str; 4] =
    ["MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS", "NUMEXPR_NUM_THREADS"];
/// Lists the variables that an outer `run` set, which are therefore not the user's choice.
const SET_BY_RUN: &str = "SMPDC_RUN_VARIABLES";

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
    /// Let memory come from any node
    #[arg(long)]
    no_bind_memory: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD", value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
    #[command(flatten)]
    files: Files,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<()> {
    let Args { exclusive, takeover, whereabouts: Whereabouts { near, gpu, prefer }, .. } = args;
    let (flow, cores, prefer) = (args.flow.as_str().into(), args.cores, prefer.unwrap_or_default());
    let cards =
        (args.files != Files::default()).then(|| texts_of(&args.files, &args.command[0])).transpose()?;
    let is_gpu_chosen = gpu.is_some();
    let request = FlowRegister { flow, cores, exclusive, near, gpu, prefer, tid: None, takeover, cards };
    let flow = global.client()?.call(request)?;
    if flow.shared {
        eprintln!("smpdc: too few cores are free, so flow {} shares some with other flows", flow.flow);
    }
    if !args.no_bind_memory {
        bind(&flow.numa_nodes)?;
    }

    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    command.env("SMPDC_FLOW", flow.flow.as_str()).env("SMPDC_FLOW_GENERATION", flow.generation.to_string());
    command.env(
        paths::SOCKET_VARIABLE,
        path::absolute(global.socket.clone().unwrap_or_else(paths::client_socket))?,
    );
    set_thread_counts(&mut command, flow.cores.to_string().into(), flow.cards.is_some());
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

fn bind(nodes: &[usize]) -> anyhow::Result<()> {
    match bind_memory(nodes) {
        // A kernel without NUMA has one node.
        Err(cause) if cause.raw_os_error() == Some(Errno::ENOSYS as i32) => Ok(()),
        // Docker's default filter. Memory still comes from the node that first touches it.
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            eprintln!("smpdc: memory is not bound, since set_mempolicy is not permitted here");
            Ok(())
        }
        bound => bound.context("cannot bind memory to the flow's nodes; --no-bind-memory runs without"),
    }
}

/// What cards say goes before what the user's environment does.
pub(super) fn set_thread_counts(command: &mut Command, cores: OsString, is_from_cards: bool) {
    let inherited = env::var(SET_BY_RUN).unwrap_or_default();
    let chosen = |name: &str| {
        env::var_os(name)
            .filter(|value| !is_from_cards && !inherited.split(' ').any(|it| *it == *assignment(name, value)))
    };
    let omp = chosen("OMP_NUM_THREADS").unwrap_or_else(|| cores.clone());
    let counts = [("OMP_NUM_THREADS", &cores), ("RAYON_NUM_THREADS", &cores)];
    let counts = counts.into_iter().chain(FOLLOWERS_OF_OMP.map(|name| (name, &omp)));
    let unset: Vec<_> = counts.filter(|(name, _)| chosen(name).is_none()).collect();
    let assignments: Vec<String> = unset.iter().map(|(name, value)| assignment(name, value)).collect();
    command.envs(unset).env(SET_BY_RUN, assignments.join(" "));
}

fn assignment(name: &str, value: &OsString) -> String {
    format!("{name}={}", value.display())
}
