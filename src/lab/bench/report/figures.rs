//! The types whose JSON a report is.

use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;
use protocol::{Durability, IoStatus, Isolation};
use serde::{Deserialize, Serialize};

use crate::bench::measured::{Measured, NOT_MEASURED};
use crate::bench::platform::Platform;

#[derive(Serialize)]
pub struct Report<'a> {
    #[serde(flatten)]
    pub setting: &'a Setting,
    pub suites: Vec<SuiteReport>,
}

/// Where the figures were taken.
#[derive(Serialize)]
pub struct Setting {
    pub run_id: String,
    pub time: String,
    pub runtime_version: String,
    /// Only a release build from git knows it.
    pub implementation_commit_hash: Measured<&'static str>,
    pub compiler_flags: &'static str,
    pub platform_topology: topology::Summary,
    pub platform: Platform,
    pub io: IoStatus,
    /// The first shard runs here, and so does every peer that has one main thread.
    pub server_cpu: usize,
    pub load_cpu: usize,
    pub directory: String,
    pub rounds: u32,
}

#[derive(Serialize)]
pub struct SuiteReport {
    pub suite: &'static str,
    #[serde(skip)]
    pub about: &'static str,
    pub unit: &'static str,
    pub seconds_per_turn: f64,
    #[serde(flatten)]
    pub findings: Findings,
}

impl SuiteReport {
    pub fn unit_of(&self, case: &str) -> &'static str {
        self.findings.other_units.get(case).copied().unwrap_or(self.unit)
    }
}

#[derive(Default, Serialize)]
pub struct Findings {
    pub rows: Vec<Row>,
    /// By case, where the rows count something else than the suite's unit.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub other_units: BTreeMap<&'static str, &'static str>,
    pub missing: Vec<Missing>,
    /// What was checked.
    pub notes: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub records: Vec<Record>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub core_to_core: Option<CoreMap>,
}

impl Findings {
    pub fn of(rows: Vec<Row>, notes: Vec<String>) -> Self {
        Self { rows, notes, ..Self::default() }
    }

    pub fn counting(mut self, case: &'static str, unit: &'static str) -> Self {
        self.other_units.insert(case, unit);
        self
    }

    pub fn rows_of(&self, case: &str) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(move |row| row.case == case)
    }

    /// One line for each reason why rows are missing. A case that has no row at all is named in place of its subjects.
    pub fn gaps(&self) -> impl Iterator<Item = String> {
        self.missing.iter().map(|row| &row.reason).unique().map(|reason| {
            let rows = self.missing.iter().filter(|row| row.reason == *reason);
            let names =
                rows.map(|it| if self.rows_of(&it.case).next().is_some() { &it.subject } else { &it.case });
            format!("{}: {}", names.unique().format(", "), reason.lines().next().unwrap_or_default())
        })
    }

    pub fn miss(&mut self, case: &str, subject: &str, reason: impl fmt::Display) {
        let (case, subject, reason) = (case.into(), subject.into(), reason.to_string());
        self.missing.push(Missing { case, subject, per_second: NOT_MEASURED, reason });
    }
}

/// One subject in one case.
#[derive(Serialize, Deserialize)]
pub struct Row {
    pub case: String,
    pub subject: String,
    /// The median of the rounds, and their extremes.
    pub per_second: f64,
    pub per_second_min: f64,
    pub per_second_max: f64,
    pub p50_us: f64,
    pub p95_us: f64,
    pub p99_us: f64,
    /// The median, over the rounds, of its rate divided by that of `baseline`.
    pub ratio: Option<f64>,
    pub baseline: Option<String>,
}

/// A row that this machine cannot give.
#[derive(Serialize)]
pub struct Missing {
    pub case: String,
    pub subject: String,
    per_second: &'static str,
    pub reason: String,
}

#[derive(Serialize)]
pub struct CoreMap {
    pub cpus: Vec<usize>,
    /// Half of a cache line's round trip, by position in `cpus`.
    pub nanoseconds: Vec<Vec<Measured<f64>>>,
}

/// One configuration on one workload, with the names of the paper's appendix C.3. Counts and totals include the
/// warm-up; rates and percentiles do not.
#[derive(Serialize)]
#[expect(non_snake_case)]
pub struct Record {
    pub workload: &'static str,
    pub configuration: &'static str,
    pub strategy: &'static str,
    pub workload_contract: &'static str,
    pub isolation_level: Isolation,
    pub durability_policy: Durability,
    pub effect_delivery_policy: &'static str,
    pub seed: u64,
    pub lanes: usize,
    /// Runs of a step.
    pub N_submitted: u64,
    /// Runs that gave a result.
    pub N_local_verified: u64,
    pub N_committed: u64,
    /// Runs that were lost.
    pub N_aborted: u64,
    /// Runs that repeat a lost one.
    pub N_retry: u64,
    /// Commits in doubt.
    pub N_unknown: u64,
    /// Candidates that R2 overruled.
    pub N_outvoted: u64,
    /// From a step's first run until its lane sees the answer.
    pub end_to_end_ms: Percentiles,
    /// From a step's result until then.
    pub commit_only_ms: Percentiles,
    pub throughput_committed_per_second: f64,
    /// Cores kept busy by the daemon and the workload together.
    pub CPU_usage: f64,
    /// The share of the time in which a kernel ran.
    pub GPU_usage: Measured<f64>,
    /// Of all packages, from RAPL, which usually takes root.
    pub CPU_energy_joule: Measured<f64>,
    /// The GPU's figures are of the whole device, from NVML. Its sensors need turns of a second or more.
    pub GPU_energy_joule: Measured<f64>,
    /// Resident in the daemon and the workload together.
    pub peak_ram_bytes: u64,
    pub peak_vram_bytes: Measured<u64>,
    pub log_bytes: u64,
    pub message_bytes: u64,
    pub rollback_bytes: u64,
    pub commits_per_flush: f64,
    pub mechanisms: Mechanisms,
    pub fatal_safety_violations: usize,
    /// BLAKE3 of `history`.
    pub reproducible_trace_bundle_digest: String,
    /// The order in which its steps committed. With the seed, that decides every value.
    #[serde(skip)]
    pub history: String,
}

#[derive(Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p95: f64,
    pub p99: f64,
}

/// What a configuration used. All but the last are the daemon's own counts.
#[derive(Debug, Serialize)]
pub struct Mechanisms {
    pub messages: u64,
    pub rounds: u64,
    pub candidates: u64,
    pub branches_committed: u64,
    pub branches_wasted: u64,
    pub gpu_launches: u64,
}

/// With three digits or more.
pub fn rate(per_second: f64) -> String {
    format!("{per_second:.*}", if per_second < 100.0 { 2 } else { 0 })
}
