//! `smpdc top`.

use std::collections::{BTreeMap, HashMap};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytesize::ByteSize;
use client::{Client, Counters, DomainInfo, Status, Text};
use console::{Term, truncate_str};
use itertools::Itertools;
use observe::cpu_times::{self, CpuTime};
use observe::metrics::Reading;
use protocol::{BufferTotals, FlowReport, FlowState};
use serde::Serialize;

use crate::global::{Global, seconds};
use crate::{flow, output, users};

const BAR_WIDTH: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// Seconds between updates
    #[arg(long, default_value = "1", value_parser = seconds)]
    interval: Duration,
    /// Stop after this many updates [default: 1 unless the output is a terminal]
    #[arg(long)]
    count: Option<u64>,
}

struct Sample {
    taken: Instant,
    reading: Reading,
    cpus: BTreeMap<usize, CpuTime>,
}

/// What happened between two samples.
#[derive(Serialize)]
struct Frame {
    domains: Vec<DomainRow>,
    cpus: Vec<CpuRow>,
    /// Those that are supervised.
    flows: Vec<FlowReport>,
    buffers: BufferTotals,
}

#[derive(Serialize)]
struct DomainRow {
    domain: Text,
    creator: u32,
    available: bool,
    commits_per_second: f64,
    p50_us: Option<f64>,
    p99_us: Option<f64>,
    refusals_per_second: f64,
    open_branches: u64,
    branches_per_second: f64,
    /// Of the branches that ended.
    wasted_share: Option<f64>,
    outbox_backlog: u64,
    memory_bytes: u64,
}

#[derive(Serialize)]
struct CpuRow {
    cpu: usize,
    busy_share: f64,
    shards: Vec<usize>,
    flows: Vec<Text>,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let (client, terminal) = (global.client()?, Term::buffered_stdout());
    let mut before = Sample::take(&client)?;
    for _ in 0..args.count.unwrap_or(if terminal.is_term() { u64::MAX } else { 1 }) {
        thread::sleep(args.interval);
        let (status, now) = (client.status()?, Sample::take(&client)?);
        let frame = Frame::between(&before, &now, &status);
        if terminal.is_term() && !global.json {
            let (rows, columns) = terminal.size();
            // Two headings, two blank lines, the first line, and the cursor's.
            let text = frame.text(&status, usize::from(rows).saturating_sub(6));
            terminal.clear_screen()?;
            text.lines()
                .try_for_each(|line| terminal.write_line(&truncate_str(line, columns.into(), "…")))?;
            terminal.flush()?;
        } else {
            output::show(global, &frame, || frame.text(&status, usize::MAX))?;
        }
        before = now;
    }
    Ok(())
}

impl Sample {
    fn take(client: &Client) -> Result<Self> {
        Ok(Self { reading: Reading::take(client)?, cpus: cpu_times::read()?, taken: Instant::now() })
    }
}

impl Frame {
    fn between(before: &Sample, now: &Sample, status: &Status) -> Self {
        let seconds = (now.taken - before.taken).as_secs_f64();
        let earlier: HashMap<_, _> =
            before.reading.domains.iter().map(|it| (&it.domain, &it.counters)).collect();
        let fresh = Counters::default();
        let domain =
            |info: &DomainInfo| DomainRow::new(info, earlier.get(&info.domain).unwrap_or(&&fresh), seconds);
        let cpu = |(&cpu, time): (&usize, &CpuTime)| CpuRow {
            cpu,
            busy_share: time.busy_share_since(before.cpus.get(&cpu).unwrap_or(time)),
            shards: status.shards.iter().positions(|shard| shard.cpu == cpu).collect(),
            flows: now
                .reading
                .flows
                .iter()
                .filter(|it| it.cpus.contains(&cpu))
                .map(|it| it.flow.clone())
                .collect(),
        };
        Self {
            domains: now.reading.domains.iter().map(domain).collect(),
            cpus: now.cpus.iter().map(cpu).collect(),
            flows: now.reading.supervised.iter().map(|it| it.report.clone()).collect(),
            buffers: now.reading.buffers.clone(),
        }
    }

    /// With at most `rows` in all tables together: the flows that are not well, the busiest domains, and the CPUs that
    /// are held or busiest.
    fn text(&self, status: &Status, rows: usize) -> String {
        let flows = self
            .flows
            .iter()
            .sorted_by_key(|it| matches!(it.state, FlowState::Running | FlowState::Succeeded));
        let flows = if self.flows.is_empty() {
            String::new()
        } else {
            flow::brief_table(flows.take(rows / 3)) + "\n"
        };
        let rows = rows.saturating_sub(flows.lines().count());
        let domain_rows = self.domains.len().min((rows / 2).max(rows.saturating_sub(self.cpus.len())));
        let domains =
            self.domains.iter().sorted_by(|a, b| b.commits_per_second.total_cmp(&a.commits_per_second));
        let interest =
            |it: &CpuRow| it.busy_share + if it.shards.is_empty() && it.flows.is_empty() { 0.0 } else { 1.0 };
        let cpus =
            self.cpus.iter().sorted_by(|a, b| interest(b).total_cmp(&interest(a))).take(rows - domain_rows);
        let headings = [
            "DOMAIN",
            "OWNER",
            ">COMMITS/S",
            ">P50 µs",
            ">P99 µs",
            ">REFUSED/S",
            ">BRANCHES/S",
            ">OPEN",
            ">WASTED",
            ">OUTBOX",
            ">MEMORY",
        ];
        let BufferTotals { leases, host_bytes, device_bytes } = self.buffers;
        format!(
            "smpdc {}, pid {}; {leases} buffers, {} on the host and {} on GPUs\n\n{flows}{}\n{}",
            status.version,
            status.pid,
            ByteSize(host_bytes),
            ByteSize(device_bytes),
            output::aligned(headings, domains.take(domain_rows).map(DomainRow::cells)),
            output::aligned(
                [">CPU", ">BUSY", "", "HELD BY"],
                cpus.sorted_by_key(|it| it.cpu).map(CpuRow::cells)
            ),
        )
    }
}

impl DomainRow {
    fn new(info: &DomainInfo, earlier: &Counters, seconds: f64) -> Self {
        // Counters start again when a domain recovers.
        let gain =
            |counter: fn(&Counters) -> u64| counter(&info.counters).saturating_sub(counter(earlier)) as f64;
        let quantile = |share| info.counters.commit_latency.quantile_us_since(&earlier.commit_latency, share);
        let (wasted, committed) = (gain(|it| it.branches_wasted), gain(|it| it.branches_committed));
        Self {
            domain: info.domain.clone(),
            creator: info.creator,
            available: info.available,
            commits_per_second: gain(|it| it.commits) / seconds,
            p50_us: quantile(0.5),
            p99_us: quantile(0.99),
            refusals_per_second: gain(|it| it.refusals.values().sum()) / seconds,
            open_branches: info.usage.branches,
            branches_per_second: gain(|it| it.branches_started) / seconds,
            wasted_share: (wasted + committed > 0.0).then(|| wasted / (wasted + committed)),
            outbox_backlog: info.usage.effects,
            memory_bytes: info.usage.memory_bytes,
        }
    }

    fn cells(&self) -> [String; 11] {
        let whole = |number: Option<f64>| number.map_or("-".into(), |number| format!("{number:.0}"));
        [
            format!("{}{}", self.domain, if self.available { "" } else { " (unavailable)" }),
            users::name(self.creator),
            whole(Some(self.commits_per_second)),
            whole(self.p50_us),
            whole(self.p99_us),
            whole(Some(self.refusals_per_second)),
            whole(Some(self.branches_per_second)),
            self.open_branches.to_string(),
            self.wasted_share.map_or("-".into(), |share| format!("{:.0}%", 100.0 * share)),
            self.outbox_backlog.to_string(),
            ByteSize(self.memory_bytes).to_string(),
        ]
    }
}

impl CpuRow {
    fn cells(&self) -> [String; 4] {
        let is_lit = |step: usize| (step as f64 + 0.5) / (BAR_WIDTH as f64) < self.busy_share;
        let shards = self.shards.iter().map(|shard| format!("shard {shard}"));
        [
            self.cpu.to_string(),
            format!("{:.0}%", 100.0 * self.busy_share),
            (0..BAR_WIDTH).map(|step| if is_lit(step) { '█' } else { '·' }).collect(),
            shards.chain(self.flows.iter().map(Text::to_string)).join(", "),
        ]
    }
}
