//! `smpdc flow`: listing, restarting, moving and releasing flows.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::bail;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use client::{Client, FlowInfo, Prefer, Text};
use protocol::{ErrorKind, FlowMove, FlowReport, FlowRestart, Restarted, Supervised};
use topology::{CpuList, parse_cpu_list};

use crate::global::Global;
use crate::{output, users};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show every flow, its state and its cores
    List,
    /// Hand a supervised flow to a new process, once that is ready; if it fails to start, the old one goes on
    Restart { flow: Text },
    /// From within a supervised flow, say that it is getting on
    Progress,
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
            output::show(global, &flows, || table(&flows.flows, &flows.supervised))
        }
        Action::Restart { flow } => {
            restart(&client, &flow)?;
            output::show(global, &protocol::Empty {}, || format!("flow {flow} is restarted\n"))
        }
        Action::Progress => Ok(client.progress()?),
        Action::Move { flow, cores, cpus, whereabouts: Whereabouts { near, gpu, prefer } } => {
            let request = FlowMove { flow, cores, cpus: cpus.map(Vec::from), near, gpu, prefer };
            let moved = client.call_once(request)?;
            output::show(global, &moved, || table(std::slice::from_ref(&moved), &[]))
        }
        Action::Release { flow } => {
            client.release_flow(flow)?;
            output::show(global, &protocol::Empty {}, String::new)
        }
    }
}

fn restart(client: &Client, flow: &Text) -> anyhow::Result<()> {
    const PAUSE: Duration = Duration::from_millis(20);
    /// After a restart of the daemon, the supervisor needs a moment to report again.
    const ABSENCES_MAX: u32 = 150;
    let (request, mut absences) =
        (FlowRestart { flow: flow.clone(), ticket: fastrand::u32(..).into() }, None);
    let spinner = indicatif::ProgressBar::new_spinner().with_finish(indicatif::ProgressFinish::AndClear);
    spinner.set_message("waiting for the successor to get ready, and then for the holder to finish");
    loop {
        absences = match (client.call(request.clone()), absences) {
            (Ok(Restarted { done: false, .. }), _) => Some(0),
            (Ok(Restarted { error: None, .. }), _) => return Ok(()),
            (Ok(Restarted { error: Some(error), .. }), _) => {
                bail!("flow {flow} is not restarted: {}", output::line(&error))
            }
            (Err(error), Some(count @ ..ABSENCES_MAX)) if error.kind() == Some(ErrorKind::NotFound) => {
                Some(count + 1)
            }
            (Err(error), _) => return Err(error.into()),
        };
        spinner.tick();
        thread::sleep(PAUSE);
    }
}

/// A row for each flow that has a process, a supervisor or both.
fn table(flows: &[FlowInfo], supervised: &[Supervised]) -> String {
    let mut rows = BTreeMap::<_, (Option<&FlowInfo>, Option<&FlowReport>)>::new();
    flows.iter().for_each(|it| rows.entry((&it.flow, it.uid)).or_default().0 = Some(it));
    supervised.iter().for_each(|it| rows.entry((&it.report.flow, it.uid)).or_default().1 = Some(&it.report));
    let row = |name: &Text, uid, flow: Option<&FlowInfo>, report: Option<&FlowReport>| {
        let held = |cell: fn(&FlowInfo) -> String| flow.map_or("-".into(), cell);
        let reported = |cell: fn(&FlowReport) -> Option<String>| report.and_then(cell).unwrap_or("-".into());
        [
            name.to_string(),
            held(|it| it.generation.to_string()),
            users::name(uid),
            held(|it| it.tid.map_or(it.pid.to_string(), |tid| format!("{}/{tid}", it.pid))),
            held(|it| it.cores.to_string()),
            held(|it| CpuList(&it.cpus).to_string()),
            held(|it| CpuList(&it.numa_nodes).to_string()),
            held(|flow| match flow {
                FlowInfo { exclusive: true, enforcement, .. } => format!("exclusive by {enforcement}"),
                FlowInfo { shared: true, .. } => "shared".into(),
                _ => "alone".into(),
            }),
            held(|it| it.cards.as_ref().map_or("-".into(), |cards| format!("{:.12}", cards.fingerprint))),
            state(report),
            reported(|it| Some(it.restarts.to_string())),
            reported(last_exit),
            reported(last_progress),
        ]
    };
    let headings = [
        "FLOW",
        "GENERATION",
        "USER",
        "PID",
        "CORES",
        "CPUS",
        "NODES",
        "HOLD",
        "CARDS",
        "STATE",
        "RESTARTS",
        "LAST EXIT",
        "LAST PROGRESS",
    ];
    output::aligned(
        headings,
        rows.into_iter().map(|((name, uid), (flow, report))| row(name, uid, flow, report)),
    )
}

/// For `top`, which has little room.
pub fn brief_table<'a>(reports: impl Iterator<Item = &'a FlowReport>) -> String {
    let row = |it: &FlowReport| {
        let [exit, progress] = [last_exit(it), last_progress(it)].map(|cell| cell.unwrap_or("-".into()));
        [it.flow.to_string(), state(Some(it)), it.restarts.to_string(), exit, progress]
    };
    output::aligned(["FLOW", "STATE", ">RESTARTS", "LAST EXIT", "LAST PROGRESS"], reports.map(row))
}

fn state(report: Option<&FlowReport>) -> String {
    match report {
        None => "running".into(),
        Some(FlowReport { state, standbys: 0, .. }) => state.to_string(),
        Some(FlowReport { state, standbys, .. }) => format!("{state} +{standbys} standby"),
    }
}

fn last_exit(report: &FlowReport) -> Option<String> {
    report.last_exit.as_deref().map(output::line)
}

fn last_progress(report: &FlowReport) -> Option<String> {
    let age = UNIX_EPOCH.elapsed().ok()?.saturating_sub(Duration::from_millis(report.last_progress_ms?));
    Some(format!("{} ago", humantime::format_duration(Duration::from_secs(age.as_secs()))))
}
