//! A daemon's counters and gauges, as text for Prometheus.

use std::fmt;

use client::Client;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use protocol::{
    BufferTotals, BufferUsage, DomainInfo, FlowInfo, FlowList, FlowReport, Flows, Latencies, Supervised, Text,
};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// What every scraper reads, and all that `promtool` and node_exporter do.
    Prometheus,
    OpenMetrics,
}

impl Format {
    /// The one that an `Accept` header prefers.
    pub fn accepted_by(accept: &str) -> Self {
        let weight_of = |wanted: &str| {
            let ranges = accept.split(',').map(|range| range.split(';').map(str::trim));
            let weights = ranges.filter_map(|mut parts| {
                parts.next().filter(|kind| kind.eq_ignore_ascii_case(wanted))?;
                parts.find_map(|part| part.strip_prefix("q=")).map_or(Some(1.0), |weight| weight.parse().ok())
            });
            weights.fold(0.0, f32::max)
        };
        if weight_of("application/openmetrics-text") > weight_of("text/plain") {
            Self::OpenMetrics
        } else {
            Self::Prometheus
        }
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::Prometheus => "text/plain; version=0.0.4; charset=utf-8",
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
        }
    }
}

/// A name, its help, and where its value is.
type Metric<T> = (&'static str, &'static str, fn(&T) -> u64);

const DOMAIN_COUNTERS: &[Metric<DomainInfo>] = &[
    ("commits", "Commits", |it| it.counters.commits),
    ("batches", "Writes to the log", |it| it.counters.batches),
    ("log_bytes", "Records written to the log", |it| it.counters.log_bytes),
    ("checkpoints", "Checkpoints begun", |it| it.counters.checkpoints),
    ("branches_started", "Branches begun", |it| it.counters.branches_started),
    ("branches_verified", "Branches frozen", |it| it.counters.branches_verified),
    ("branches_committed", "Branches committed", |it| it.counters.branches_committed),
    ("branches_wasted", "Branches that ended without their own commit", |it| it.counters.branches_wasted),
    ("rollback_bytes", "Writes and effects of wasted branches", |it| it.counters.rollback_bytes),
    ("messages", "Messages sent", |it| it.counters.messages),
    ("message_bytes", "Bodies of messages", |it| it.counters.message_bytes),
    ("rounds", "Rounds opened", |it| it.counters.rounds),
    ("candidates", "Candidates submitted in time", |it| it.counters.candidates),
];

const DOMAIN_GAUGES: &[Metric<DomainInfo>] = &[
    ("available", "1 while the domain is served", |it| it.available.into()),
    ("index", "The latest index that readers see", |it| it.index),
    ("keys", "Keys", |it| it.usage.keys),
    ("decisions", "Decisions whose epoch is not retired", |it| it.usage.decisions),
    ("outbox_backlog", "Effects that are not acknowledged", |it| it.usage.effects),
    ("open_branches", "Branches that have not ended", |it| it.usage.branches),
    ("memory_bytes", "Memory that counts against the domain's quota", |it| it.usage.memory_bytes),
    ("memory_quota_bytes", "The domain's memory quota", |it| it.usage.memory_bytes_max),
    ("disk_bytes", "The log and its checkpoint", |it| it.usage.disk_bytes),
    ("blob_bytes", "Stored blobs", |it| it.usage.blob_bytes),
];

const FLOW_COUNTERS: &[Metric<FlowReport>] = &[
    ("flow_restarts", "Times that a supervised flow has got a new process", |it| it.restarts),
    ("flow_hangs", "Times that a supervised flow was fenced for making no progress", |it| it.hangs),
];

const FLOW_GAUGES: &[Metric<FlowReport>] = &[
    ("flow_standbys", "Standbys that are ready", |it| it.standbys),
    ("flow_last_progress_timestamp_seconds", "When it last made progress, or 0", |it| {
        it.last_progress_ms.unwrap_or(0) / 1000
    }),
];

const DAEMON_GAUGES: &[Metric<Reading>] = &[
    ("flows", "Registered flows", |it| it.flows.len() as u64),
    ("flow_cores", "Cores granted to flows", |it| it.flows.iter().map(|flow| flow.cores as u64).sum()),
    ("buffer_leases", "Leased buffers", |it| it.buffers.leases),
    ("buffer_host_bytes", "Leased host memory", |it| it.buffers.host_bytes),
    ("buffer_device_bytes", "Leased GPU memory", |it| it.buffers.device_bytes),
];

/// As much of a daemon as the client's user may see.
#[derive(Clone, Debug, Serialize)]
pub struct Reading {
    pub domains: Vec<DomainInfo>,
    pub flows: Vec<FlowInfo>,
    pub supervised: Vec<Supervised>,
    pub buffers: BufferTotals,
    pub paused_targets: Vec<Text>,
}

impl Reading {
    pub fn take(client: &Client) -> Result<Self, client::Error> {
        let (Flows { flows, supervised }, buffers) =
            (client.call(FlowList {})?, client.call(BufferUsage {})?);
        Ok(Self {
            domains: client.domains()?,
            flows,
            supervised,
            buffers,
            paused_targets: client.status()?.paused_targets,
        })
    }

    pub fn into_text(self, format: Format) -> String {
        let (mut registry, mut output) = (Registry::with_prefix("smpdc"), String::new());
        registry.register_collector(Box::new(self));
        let encoded = match format {
            Format::Prometheus => prometheus_text::encode(&mut output, &registry),
            Format::OpenMetrics => text::encode(&mut output, &registry),
        };
        encoded.expect("memory takes any write");
        output
    }
}

/// Labels are names of domains, flows and targets, states, and causes of refusals. None has a character that needs escaping.
impl Collector for Reading {
    fn encode(&self, mut output: DescriptorEncoder) -> fmt::Result {
        for (name, help, value) in DAEMON_GAUGES {
            output
                .encode_descriptor(name, help, None, MetricType::Gauge)?
                .encode_gauge(&gauge(value(self)))?;
        }
        let help = "1 for a target whose receiver has answered 410";
        let mut family = output.encode_descriptor("target_paused", help, None, MetricType::Gauge)?;
        for target in &self.paused_targets {
            family.encode_family(&[("target", target.as_str())])?.encode_gauge(&gauge(1))?;
        }
        let flows = || self.supervised.iter().map(|it| ([("flow", it.report.flow.as_str())], &it.report));
        encode_each(&mut output, FLOW_GAUGES, FLOW_COUNTERS, flows)?;
        let mut family = output.encode_descriptor(
            "flow_state",
            "1 for a supervised flow's state",
            None,
            MetricType::Gauge,
        )?;
        for ([flow], report) in flows() {
            family.encode_family(&[flow, ("state", &report.state.to_string())])?.encode_gauge(&gauge(1))?;
        }
        let labelled = || self.domains.iter().map(|info| ([("domain", info.domain.as_str())], info));
        encode_each(&mut output, DOMAIN_GAUGES, DOMAIN_COUNTERS, labelled)?;
        let mut family =
            output.encode_descriptor("refusals", "Refused commits", None, MetricType::Counter)?;
        for ([domain], info) in labelled() {
            for (cause, count) in &info.counters.refusals {
                let labels = [domain, ("cause", cause.as_str())];
                family.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(count, None)?;
            }
        }
        let help = "From a commit's decision to its answer";
        let mut family = output.encode_descriptor("commit_seconds", help, None, MetricType::Histogram)?;
        for (labels, info) in labelled() {
            let Latencies { counts, sum_us } = &info.counters.commit_latency;
            let bound =
                |n| if n + 1 < counts.len() { Latencies::bound_us(n) as f64 / 1e6 } else { f64::INFINITY };
            let buckets: Vec<_> = counts.iter().enumerate().map(|(n, &count)| (bound(n), count)).collect();
            let (sum, count) = (*sum_us as f64 / 1e6, counts.iter().sum());
            family.encode_family(&labels)?.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
        }
        Ok(())
    }
}

fn encode_each<'a, T: 'a, I: Iterator<Item = ([(&'a str, &'a str); 1], &'a T)>>(
    output: &mut DescriptorEncoder,
    gauges: &[Metric<T>],
    counters: &[Metric<T>],
    labelled: impl Fn() -> I,
) -> fmt::Result {
    for (name, help, value) in gauges {
        let mut family = output.encode_descriptor(name, help, None, MetricType::Gauge)?;
        for (labels, it) in labelled() {
            family.encode_family(&labels)?.encode_gauge(&gauge(value(it)))?;
        }
    }
    for (name, help, value) in counters {
        let mut family = output.encode_descriptor(name, help, None, MetricType::Counter)?;
        for (labels, it) in labelled() {
            family.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(&value(it), None)?;
        }
    }
    Ok(())
}

fn gauge(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}
