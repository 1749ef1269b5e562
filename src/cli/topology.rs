//! `smpdc topology`: a machine as a tree or a picture, and where flows would go on it.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, ensure};
use client::{Error, Prefer};
use host::flows::Wishes;
use protocol::limits::check_name;
use serde::Serialize;
use topology::{CpuList, Holder, Machine, Occupancy, Placement, Request, picture, place};

use crate::global::Global;
use crate::output;

#[derive(clap::Args)]
#[command(subcommand_precedence_over_arg = true)]
pub struct Args {
    /// Read another machine from its `lstopo --of xml` export
    #[arg(long, global = true, value_name = "FILE")]
    xml: Option<PathBuf>,
    /// Invent a machine, such as "pack:2 numa:1 l3:4 core:8 pu:2"
    #[arg(long, global = true, value_name = "DESCRIPTION", conflicts_with = "xml")]
    synthetic: Option<String>,
    /// Draw which flow holds which core, to FILE or to standard output
    #[arg(long, global = true, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    svg: Option<PathBuf>,
    #[command(subcommand)]
    plan: Option<Plan>,
}

#[derive(clap::Subcommand)]
enum Plan {
    /// Place flows in the order given on an empty machine; needs no daemon
    Plan {
        /// Each may go on with ,exclusive ,efficient ,near=NAME or ,gpu=UUID-OR-ADDRESS
        #[arg(value_name = "NAME=CORES")]
        flows: Vec<Wanted>,
    },
}

#[derive(Clone)]
struct Wanted {
    flow: String,
    wishes: Wishes,
}

impl FromStr for Wanted {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.split(',');
        let (flow, cores) = parts.next().and_then(|it| it.split_once('=')).ok_or("expected NAME=CORES")?;
        check_name("a flow's name", flow).map_err(|refusal| refusal.message.to_string())?;
        let cores = cores.parse().ok().filter(|&it| it > 0).ok_or("CORES must be a number from 1 up")?;
        let mut wishes = Wishes { cores, exclusive: false, near: None, gpu: None, prefer: Prefer::Fast };
        for part in parts {
            match part.split_once('=') {
                None if part == "exclusive" => wishes.exclusive = true,
                None if part == "efficient" => wishes.prefer = Prefer::Efficient,
                Some(("near", flow)) => wishes.near = Some(flow.into()),
                Some(("gpu", gpu)) => wishes.gpu = Some(gpu.into()),
                _ => return Err(format!("{part:?} is not exclusive, efficient, near=NAME or gpu=GPU")),
            }
        }
        Ok(Wanted { flow: flow.into(), wishes })
    }
}

#[derive(Serialize)]
struct Planned {
    flow: String,
    cores: usize,
    exclusive: bool,
    #[serde(flatten)]
    placement: Placement,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<()> {
    let elsewhere = match (&args.xml, &args.synthetic) {
        (Some(file), _) => Some(Machine::from_xml(file)?),
        (_, Some(description)) => Some(Machine::synthetic(description)?),
        _ => None,
    };
    if let (None, None, Some(file)) = (&elsewhere, &args.plan, &args.svg) {
        return save(file, &live_picture(global)?);
    }
    let machine = elsewhere.map_or_else(Machine::discover, Ok)?;
    let planned = args.plan.map(|Plan::Plan { flows }| plan(&machine, flows)).transpose()?;
    match (args.svg, planned) {
        (Some(file), planned) => {
            let holder =
                |it: Planned| Holder { name: it.flow, cpus: it.placement.cpus, exclusive: it.exclusive };
            save(
                &file,
                &picture(&machine, &planned.into_iter().flatten().map(holder).collect::<Vec<_>>(), &[]),
            )
        }
        (None, Some(flows)) => output::show(global, &serde_json::json!({ "flows": flows }), || table(&flows)),
        (None, None) => output::show(global, &machine.tree(), || machine.tree().to_string()),
    }
}

fn plan(machine: &Machine, flows: Vec<Wanted>) -> anyhow::Result<Vec<Planned>> {
    let (mut occupancy, mut planned) = (Occupancy::default(), Vec::<Planned>::new());
    let mut positions = std::collections::HashMap::new();
    for Wanted { flow, wishes } in flows {
        ensure!(!positions.contains_key(&flow), "two flows are named {flow}");
        let cpus_of = |name: &str| positions.get(name).map(|&it: &usize| &planned[it].placement.cpus[..]);
        let request: Request = wishes.request(machine, cpus_of).with_context(|| format!("flow {flow}"))?;
        let placement = place(machine, &occupancy, &request).with_context(|| format!("flow {flow}"))?;
        occupancy.add_flow(&placement.cpus, wishes.exclusive);
        positions.insert(flow.clone(), planned.len());
        planned.push(Planned { flow, cores: wishes.cores, exclusive: wishes.exclusive, placement });
    }
    Ok(planned)
}

/// This machine, with the daemon's flows and shards if one runs.
fn live_picture(global: &Global) -> anyhow::Result<String> {
    let client = match global.client() {
        Err(Error::Unreachable { socket, .. }) if global.named_socket().or(global.named_data()).is_none() => {
            eprintln!("smpdc: no daemon answers at {socket:?}, so the picture shows no flows");
            return Ok(picture(&Machine::discover()?, &[], &[]));
        }
        client => client?,
    };
    let shards: Vec<usize> = client.status()?.shards.iter().map(|shard| shard.cpu).collect();
    let flows = client.flows()?.into_iter();
    let holders: Vec<Holder> = flows
        .map(|it| Holder { name: it.flow.to_string(), cpus: it.cpus, exclusive: it.exclusive })
        .collect();
    // Flows and shards can be on cores that this command may not use.
    let mut shown = Machine::discover()?.cpus();
    shown.extend(holders.iter().flat_map(|flow| &flow.cpus).chain(&shards));
    shown.sort_unstable();
    Ok(picture(&Machine::discover_whole()?.restricted(&shown), &holders, &shards))
}

fn save(file: &Path, svg: &str) -> anyhow::Result<()> {
    if file == "-" {
        return output::write(svg.as_bytes());
    }
    std::fs::write(file, svg).with_context(|| format!("cannot write {file:?}"))
}

fn table(flows: &[Planned]) -> String {
    let row = |Planned { flow, cores, placement, .. }: &Planned| {
        let (cpus, nodes) = (CpuList(&placement.cpus), CpuList(&placement.numa_nodes));
        let shared = if placement.shared { "yes" } else { "no" };
        [flow.clone(), cores.to_string(), cpus.to_string(), nodes.to_string(), shared.into()]
    };
    output::aligned(["FLOW", "CORES", "CPUS", "NODES", "SHARED"], flows.iter().map(row))
}
