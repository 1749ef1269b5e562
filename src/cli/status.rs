//! `smpdc status`.

use anyhow::Result;
use client::{Counters, DomainInfo, OwnerInfo, Status, Usage};
use serde::Serialize;

use crate::global::Global;
use crate::{domain, output, users};

#[derive(clap::Args)]
pub struct Args {
    domain: Option<String>,
}

#[derive(Serialize)]
struct DaemonReport {
    #[serde(flatten)]
    status: Status,
    domains: Vec<DomainInfo>,
}

#[derive(Serialize)]
struct DomainReport {
    #[serde(flatten)]
    info: DomainInfo,
    owners: Vec<OwnerInfo>,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let client = global.client()?;
    let Some(name) = args.domain else {
        let report = DaemonReport { status: client.status()?, domains: client.domains()? };
        return if global.json { output::json(&report) } else { print_daemon(report) };
    };
    let info = domain::describe(&client, &name)?;
    let owners = if info.available { client.domain(name).owners()? } else { Vec::new() };
    let report = DomainReport { info, owners };
    if global.json { output::json(&report) } else { print_domain(report) }
}

fn print_daemon(DaemonReport { status, domains }: DaemonReport) -> Result<()> {
    let Status { version, protocol, pid, io, shards, paused_targets, .. } = status;
    let cpus: Vec<String> = shards.iter().map(|shard| shard.cpu.to_string()).collect();
    let writes = if io.direct { "direct" } else { "buffered" };
    output::print(format_args!("smpdc {version}, protocol {protocol}, pid {pid}"))?;
    output::print(format_args!("engine {}, {writes} writes, shards on CPU {}\n", io.engine, cpus.join(",")))?;
    paused_targets.iter().try_for_each(|target| output::print(output::paused(target) + "\n"))?;
    output::write(domain::table(&domains).as_bytes())
}

fn print_domain(DomainReport { info, owners }: DomainReport) -> Result<()> {
    let DomainInfo { domain, durability, isolation, shard, index, creator, .. } = &info;
    let Usage { keys, decisions, effects, branches, memory_bytes, memory_bytes_max, disk_bytes, .. } =
        info.usage;
    let Counters { commits, batches, checkpoints, branches_started, branches_verified, .. } = info.counters;
    let Counters { branches_committed, branches_wasted, .. } = info.counters;
    let single_owner = if info.single_owner { ", single owner" } else { "" };
    let standing = domain::standing(&info).map(|it| format!(", {it}")).unwrap_or_default();
    let (memory, quota) = (mebibytes(memory_bytes), mebibytes(memory_bytes_max));
    let mut facts = vec![
        ("domain", format!("{domain}, on shard {shard}{standing}")),
        ("owner", users::name(*creator)),
        ("settings", format!("{durability}, {isolation}{single_owner}")),
        ("index", index.to_string()),
    ];
    let figures = [
        ("holds", format!("{keys} keys, {decisions} decisions, {effects} effects, {branches} open branches")),
        ("uses", format!("{memory} of {quota} in memory, {} on disk", mebibytes(disk_bytes))),
        ("commits", format!("{commits} in {batches} batches, {checkpoints} checkpoints")),
        (
            "branches",
            format!(
                "{branches_started} started, {branches_verified} verified, {branches_committed} committed, \
                 {branches_wasted} wasted"
            ),
        ),
    ];
    facts.extend(figures.into_iter().filter(|_| info.available));
    facts.extend(info.counters.refusals.iter().map(|(cause, count)| ("refused", format!("{count} {cause}"))));
    facts.extend(info.invariants.iter().map(|invariant| {
        let [min, max] =
            [invariant.min, invariant.max].map(|bound| bound.map_or(String::new(), |it| it.to_string()));
        (
            "invariant",
            format!("{}: {} of {:?} in {min}..={max}", invariant.name, invariant.kind, invariant.prefix),
        )
    }));
    facts.extend(owners.iter().map(|OwnerInfo { role, generation, held, uid, .. }| {
        let holder = if *held { format!("held by {}", users::name(*uid)) } else { "free".into() };
        ("role", format!("{role}, generation {generation}, {holder}"))
    }));
    facts.into_iter().try_for_each(|(label, fact)| output::print(format_args!("{label:10} {fact}")))
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
