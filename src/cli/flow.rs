//! `smpdc flow`: listing, moving and releasing flows.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use client::{FlowInfo, Prefer, Text};
use protocol::FlowMove;
use topology::{CpuList, parse_cpu_list};

use crate::global::Global;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show every flow and its cores
    List,
    /// Move a running flow: with no option, to other cores nearby
    Move {
        flow: Text,
        /// A new number of physical cores
        #[arg(long, value_name = "N")]
        cores: Option<usize>,
        /// Choose among the cores of these CPUs, such as 0-3,8
        #[arg(long, value_name = "LIST", value_parser = cpu_list)]
        cpus: Option<Box<[usize]>>,
        #[command(flatten)]
        whereabouts: Whereabouts,
    },
    /// Unpin a flow and free its cores; its process runs on
    Release { flow: Text },
}

#[derive(clap::Args)]
pub struct Whereabouts {
    /// Be close to this flow
    #[arg(long, value_name = "FLOW")]
    pub near: Option<Text>,
    /// Be close to the GPU with this UUID or PCI address
    #[arg(long)]
    pub gpu: Option<Text>,
    /// Which cores go first where they differ
    #[arg(long, value_name = "KIND", value_parser = PossibleValuesParser::new(["fast", "efficient"]).map(prefer))]
    pub prefer: Option<Prefer>,
}

fn prefer(word: String) -> Prefer {
    if word == "fast" { Prefer::Fast } else { Prefer::Efficient }
}

fn cpu_list(text: &str) -> Result<Box<[usize]>, &'static str> {
    parse_cpu_list(text).map(Vec::into).ok_or("expected a list such as 0-3,8")
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<()> {
    let client = global.client()?;
    match args.action {
        Action::List => {
            let flows = client.call(protocol::FlowList {})?;
            output::show(global, &flows, || table(&flows.flows))
        }
        Action::Move { flow, cores, cpus, whereabouts: Whereabouts { near, gpu, prefer } } => {
            let request = FlowMove { flow, cores, cpus: cpus.map(Vec::from), near, gpu, prefer };
            let moved = client.call_once(request)?;
            output::show(global, &moved, || table(std::slice::from_ref(&moved)))
        }
        Action::Release { flow } => {
            client.release_flow(flow)?;
            output::show(global, &protocol::Empty {}, String::new)
        }
    }
}

fn table(flows: &[FlowInfo]) -> String {
    let row = |flow: &FlowInfo| {
        let holder = flow.tid.map_or(flow.pid.to_string(), |tid| format!("{}/{tid}", flow.pid));
        let hold = match flow {
            FlowInfo { exclusive: true, enforcement, .. } => format!("exclusive by {enforcement}"),
            FlowInfo { shared: true, .. } => "shared".into(),
            _ => "alone".into(),
        };
        [
            flow.flow.to_string(),
            flow.generation.to_string(),
            flow.uid.to_string(),
            holder,
            flow.cores.to_string(),
            CpuList(&flow.cpus).to_string(),
            CpuList(&flow.numa_nodes).to_string(),
            hold,
            flow.cards.as_ref().map_or("-".into(), |cards| format!("{:.12}", cards.fingerprint)),
        ]
    };
    output::aligned(
        ["FLOW", "GENERATION", "UID", "PID", "CORES", "CPUS", "NODES", "HOLD", "CARDS"],
        flows.iter().map(row),
    )
}
