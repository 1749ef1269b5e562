//! A report for the terminal.

use cli::output;
use itertools::Itertools;

use crate::bench::report::{CoreMap, NOT_MEASURED, Report, Row, Setting, SuiteReport, rate};

pub fn of(report: &Report) -> String {
    heading(report.setting) + &report.suites.iter().map(section).join("")
}

fn heading(setting: &Setting) -> String {
    let Setting {
        runtime_version,
        platform,
        platform_topology,
        io,
        server_cpu,
        load_cpu,
        directory,
        rounds,
        ..
    } = setting;
    let writes = if io.direct { "direct" } else { "buffered" };
    format!(
        "smpdc {runtime_version}, engine {}, {writes} writes in {}\n{}: {platform_topology}\n\
         servers on CPU {server_cpu}, load on CPU {load_cpu}; medians of {rounds} interleaved rounds\n",
        io.engine,
        output::word(directory),
        platform.cpu_model,
    )
}

fn section(SuiteReport { suite, unit, seconds_per_turn, findings, .. }: &SuiteReport) -> String {
    let cells = |row: &Row| {
        [
            row.case.clone(),
            row.subject.clone(),
            rate(row.per_second),
            format!("{}..{}", rate(row.per_second_min), rate(row.per_second_max)),
            format!("{:.0}", row.p50_us),
            format!("{:.0}", row.p99_us),
            row.ratio.map_or("-".into(), |ratio| format!("{ratio:.2}")),
        ]
    };
    let headings = ["CASE", "SUBJECT", ">PER SECOND", ">SPREAD", ">P50 µs", ">P99 µs", ">RATIO"];
    let table = output::aligned(headings, findings.rows.iter().map(cells));
    let map = findings.core_to_core.as_ref().map(core_map).unwrap_or_default();
    let gaps = findings.gaps().map(|gap| format!("{NOT_MEASURED}: {gap}"));
    let notes: String = gaps.chain(findings.notes.iter().cloned()).map(|line| line + "\n").collect();
    let others = findings.other_units.iter().map(|(case, unit)| format!(", or {unit} in `{case}`")).join("");
    format!("\n{suite}: {unit}{others}, in turns of {seconds_per_turn} s\n{table}{notes}{map}")
}

fn core_map(CoreMap { cpus, nanoseconds }: &CoreMap) -> String {
    let mut text =
        format!("\ncore to core, ns\n CPU{}\n", cpus.iter().map(|cpu| format!("{cpu:5}")).join(""));
    for (cpu, row) in cpus.iter().zip(nanoseconds) {
        let cells =
            row.iter().map(|latency| latency.0.map_or("    -".into(), |latency| format!("{latency:5.0}")));
        text += &format!("{cpu:4}{}\n", cells.format(""));
    }
    text
}
