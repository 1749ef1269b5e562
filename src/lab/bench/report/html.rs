//! A report as one page that needs no script and no network.

use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde::Serialize;
use serde_json::Value as Json;

use super::figures::{CoreMap, Findings, Report, Row, SuiteReport, rate};
use crate::bench::measured::NOT_MEASURED;

const BLUE: u32 = 210;
const ORANGE: u32 = 25;

pub fn page(report: &Report) -> String {
    let setting = report.setting;
    let markup = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "smpdc bench, " (setting.time) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "smpdc bench" }
                p { (setting.platform.cpu_model) "; " (setting.platform_topology) "; " (setting.time) }
                p.quiet {
                    "A bar is the median of " (setting.rounds) " interleaved rounds, and its whisker spans them all. "
                    "Each case has its own scale. A ratio is to the first row of its case."
                }
                nav {
                    @for suite in &report.suites { a href={ "#" (suite.suite) } { (suite.suite) } }
                    a href="#platform" { "platform" }
                }
                @for suite in &report.suites { (section(suite)) }
                h2 #platform { "platform" }
                (fields(setting))
            }
        }
    };
    markup.into_string()
}

fn section(SuiteReport { suite, unit, seconds_per_turn, findings }: &SuiteReport) -> Markup {
    html! {
        h2 id=(suite) { (suite) " " span.quiet { (unit) " a second, in turns of " (seconds_per_turn) " s" } }
        @if !findings.records.is_empty() { (overview(findings)) }
        @for case in cases(findings) { (plot(case, findings)) }
        @if let Some(map) = &findings.core_to_core { (core_map(map)) }
        ul.quiet { @for note in &findings.notes { li { (note) } } }
    }
}

fn cases(findings: &Findings) -> impl Iterator<Item = &str> {
    findings.rows.iter().map(|row| &*row.case).chain(findings.missing.iter().map(|row| &*row.case)).unique()
}

fn plot(case: &str, findings: &Findings) -> Markup {
    let rows = findings.rows.iter().filter(|row| row.case == case);
    let scale = rows.clone().map(|row| row.per_second_max).fold(0.0, f64::max);
    let records: Vec<_> = findings.records.iter().filter(|record| record.workload == case).collect();
    html! {
        h3 { (case) }
        @if let Some(record) = records.first() { p.quiet { (record.workload_contract) } }
        table.plot {
            tr { th {} th {} th { "a second" } th { "ratio" } th { "p50, µs" } th { "p95, µs" } th { "p99, µs" } }
            @for row in rows {
                tr {
                    th { (row.subject) }
                    td { (bar(row, scale)) }
                    td { (rate(row.per_second)) }
                    td { @if let Some(ratio) = row.ratio { (format!("{ratio:.2}×")) } }
                    @for latency in [row.p50_us, row.p95_us, row.p99_us] { td { (format!("{latency:.0}")) } }
                }
            }
            @for row in findings.missing.iter().filter(|row| row.case == case) {
                tr.quiet { th { (row.subject) } td.text colspan="6" { (NOT_MEASURED) ": " (row.reason) } }
            }
        }
        @for record in records {
            details { summary { (record.configuration) } (fields(record)) }
        }
    }
}

fn bar(row: &Row, scale: f64) -> Markup {
    let at = |per_second: f64| format!("{:.1}%", 100.0 * per_second / scale);
    html! {
        svg role="img" {
            title { (rate(row.per_second_min)) " to " (rate(row.per_second_max)) " a second" }
            rect.own[row.subject.starts_with("smpdc")] width=(at(row.per_second)) height="100%" {}
            line x1=(at(row.per_second_min)) x2=(at(row.per_second_max)) y1="50%" y2="50%" {}
        }
    }
}

/// Every configuration's ratio on every workload.
fn overview(findings: &Findings) -> Markup {
    let subjects =
        findings.rows.iter().map(|row| &row.subject).chain(findings.missing.iter().map(|row| &row.subject));
    let subjects: Vec<_> = subjects.unique().collect();
    let ratio =
        |case, subject| findings.rows.iter().find(|row| row.case == case && row.subject == subject)?.ratio;
    html! {
        p.quiet { "Rates as multiples of the serial one. Blue is faster, and orange slower." }
        div.wide {
            table.map {
                tr { th {} @for subject in &subjects { th { (subject) } } }
                @for case in cases(findings) {
                    tr {
                        th { (case) }
                        @for subject in &subjects {
                            @if let Some(ratio) = ratio(case, subject.as_str()) {
                                td style=(shade(if ratio < 1.0 { ORANGE } else { BLUE }, ratio.log2().abs() / 2.5)) {
                                    (format!("{ratio:.2}"))
                                }
                            } @else { td.absent { (NOT_MEASURED) } }
                        }
                    }
                }
            }
        }
    }
}

fn core_map(CoreMap { cpus, nanoseconds }: &CoreMap) -> Markup {
    let slowest = nanoseconds.iter().flatten().filter_map(|latency| latency.0).fold(0.0, f64::max);
    html! {
        h3 { "core to core" }
        p.quiet { "Nanoseconds for a cache line to pass from one CPU to another." }
        div.wide {
            table.map {
                tr { th { "CPU" } @for cpu in cpus { th { (cpu) } } }
                @for (cpu, row) in cpus.iter().zip(nanoseconds) {
                    tr {
                        th { (cpu) }
                        @for latency in row {
                            @if let Some(latency) = latency.0 {
                                td style=(shade(ORANGE, latency / slowest)) { (format!("{latency:.0}")) }
                            } @else { td {} }
                        }
                    }
                }
            }
        }
    }
}

fn shade(hue: u32, strength: f64) -> String {
    format!("background: hsl({hue} 85% 52% / {:.2})", 0.7 * strength.min(1.0))
}

fn fields(value: &impl Serialize) -> Markup {
    match serde_json::json!(value) {
        Json::Object(object) => {
            html! { dl { @for (name, value) in &object { dt { (name) } dd { (fields(value)) } } } }
        }
        Json::String(text) => html! { (text) },
        Json::Number(number) if number.is_f64() => {
            html! { (format!("{:.3}", number.as_f64().unwrap_or_default())) }
        }
        other => html! { (other) },
    }
}
