//! `smpdc run`: registers this process as a flow, and becomes the command.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::{env, io};

use anyhow::Context;
use cards::replay::{THREAD_COUNTS, export};
use cards::{Cards, Kind};
use client::openmp;
use kernel_iface::cpu_mask::{bind_memory, prefer_memory};
use nix::errno::Errno;
use protocol::{CardTexts, FlowRegister};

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
    let request = FlowRegister { flow, cores, exclusive, near, gpu, prefer, tid: None, takeover, cards, supervised: None };
    let flow = global.creating_client()?.call(request).map_err(openmp::explain)?;
    if flow.shared {
        eprintln!("smpdc: too few cores are free, so flow {} shares some with other flows", flow.flow);
    }
    if !args.no_bind_memory {
        place_memory(&flow.numa_nodes, args.bind_memory)?;
    }

    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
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
