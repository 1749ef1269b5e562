//! A report as one page that needs no script and no network.

use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde::Serialize;
use serde_json::Value as Json;

use super::chart::{self, Chart};
use super::figures::{CoreMap, Findings, Report, SuiteReport};

const BLUE: u32 = 210;
const ORANGE: u32 = 25;

pub fn page(report: &Report) -> String {
    let (setting, headline) = (report.setting, headline(report, &["16x32", "16x1", "1x1"]));
    let markup = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "smpdc bench, " (setting.time) }
                style { (PreEscaped(chart::STYLE)) (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "smpdc on this machine" }
                p.quiet { (setting.platform.cpu_model) "; " (setting.platform_topology) "; " (setting.time) }
                div.charts { @for chart in &headline { figure { (captioned(chart)) } } }
                p.quiet {
                    @if !headline.is_empty() { (COMMIT) " " }
                    (method(report)) " Each chart has its own scale."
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

/// The page's first charts as an image. `None` if no peer has been measured.
pub fn commits_image(report: &Report) -> Option<String> {
    let charts = headline(report, &["16x32", "1x1"]);
    let caption = [COMMIT.into(), method(report), report.setting.platform.cpu_model.to_string()];
    (!charts.is_empty()).then(|| chart::image(&charts, &caption))
}

const COMMIT: &str = "A commit checks two keys, writes them, and waits for the disk.";

fn method(report: &Report) -> String {
    format!("A bar is the median of {} rounds, and its line spans them all.", report.setting.rounds)
}

fn headline<'a>(report: &'a Report, cases: &[&str]) -> Vec<Chart<'a>> {
    let commit = report.suites.iter().find(|suite| suite.suite == "commit");
    cases.iter().filter_map(|case| Chart::against_peers(commit?, case)).collect()
}

fn captioned(chart: &Chart) -> Markup {
    html! {
        figcaption { h3 { (chart.finding) } p.quiet { (chart.case) } }
        (chart.plot())
    }
}

fn section(suite: &SuiteReport) -> Markup {
    let findings = &suite.findings;
    html! {
        h2 id=(suite.suite) { (suite.suite) }
        p { (suite.about) ". Each turn lasts " (suite.seconds_per_turn) " s." }
        @if !findings.records.is_empty() { (overview(findings)) }
        div.charts {
            @for case in cases(findings) {
                @if let Some(chart) = Chart::of(suite, case) { figure { (captioned(&chart)) (details(findings, case)) } }
            }
        }
        @if let Some(map) = &findings.core_to_core { (core_map(map)) }
        ul.quiet {
            @for gap in findings.gaps() { li { "not measured: " (gap) } }
            @for note in &findings.notes { li { (note) } }
        }
    }
}

fn cases(findings: &Findings) -> impl Iterator<Item = &str> {
    findings.rows.iter().map(|row| &*row.case).chain(findings.missing.iter().map(|row| &*row.case)).unique()
}

fn details(findings: &Findings, case: &str) -> Markup {
    let records: Vec<_> = findings.records.iter().filter(|record| record.workload == case).collect();
    html! {
        details {
            summary { "Latencies and details" }
            @if let Some(record) = records.first() { p { (record.workload_contract) } }
            table {
                tr { th {} th { "ratio" } th { "p50, µs" } th { "p95, µs" } th { "p99, µs" } }
                @for row in findings.rows_of(case) {
                    tr {
                        th { (row.subject) }
                        td { @if let Some(ratio) = row.ratio { (format!("{ratio:.2}")) } }
                        @for latency in [row.p50_us, row.p95_us, row.p99_us] { td { (format!("{latency:.0}")) } }
                    }
                }
            }
            p.quiet { "A ratio is the median, over the rounds, of the rate divided by the first row's." }
            @for record in records { details { summary { (record.configuration) } (fields(record)) } }
        }
    }
}

/// Every configuration's ratio on every workload.
fn overview(findings: &Findings) -> Markup {
    let subjects =
        findings.rows.iter().map(|row| &row.subject).chain(findings.missing.iter().map(|row| &row.subject));
    let subjects: Vec<_> = subjects.unique().collect();
    let ratio = |case, subject| {
        let row = findings.rows_of(case).find(|row| row.subject == subject)?;
        Some(row.per_second / findings.rows_of(case).next()?.per_second)
    };
    html! {
        p.quiet { "Rates as multiples of the serial one. Blue is faster, orange is slower, and a dash was not measured." }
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
                            } @else { td.quiet { "–" } }
                        }
                    }
                }
            }
        }
        details {
            summary { "What each configuration does" }
            dl {
                @for record in findings.records.iter().unique_by(|record| record.configuration) {
                    dt { (record.configuration) } dd { (record.strategy) }
                }
            }
        }
    }
}

fn core_map(CoreMap { cpus, nanoseconds }: &CoreMap) -> Markup {
    let slowest = nanoseconds.iter().flatten().filter_map(|latency| latency.0).fold(0.0, f64::max);
    html! {
        h3 { "Core to core" }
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
