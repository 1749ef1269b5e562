//! `smpdc bench`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use serde::Serialize;

use super::{Global, output};
use crate::bench::{Plan, Rig, Row, SUITES, Setting, SuiteReport};

#[derive(clap::Args)]
pub struct Args {
    /// With none, all are run
    #[arg(value_parser = PossibleValuesParser::new(SUITES.iter().map(|suite| suite.name)))]
    suites: Vec<String>,
    /// A directory on the disk to measure
    #[arg(long, default_value = "/var/tmp")]
    dir: PathBuf,
    /// How long each subject runs in each round
    #[arg(long, default_value = "0.3", value_parser = super::seconds)]
    seconds: Duration,
    /// How many interleaved rounds to take the median of
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// The daemon's configuration
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    setting: &'a Setting,
    suites: Vec<SuiteReport>,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let Args { suites, dir, seconds, rounds, config } = args;
    let rig = Rig::new(Plan { directory: dir, config, turn: seconds, rounds })?;
    let mut text = heading(&rig.setting);
    let mut report = Report { setting: &rig.setting, suites: Vec::new() };
    for suite in
        SUITES.iter().filter(|suite| suites.is_empty() || suites.iter().any(|name| name == suite.name))
    {
        eprintln!("running {}", suite.name);
        let finished = report.suites.push_mut(suite.run(&rig)?);
        text += &section(finished);
    }
    let json = serde_json::to_string(&report)?;
    // A closed pipe ends the process, so the files go first.
    drop(rig);
    output::print(if global.json { &json } else { text.trim_end() })
}

fn heading(setting: &Setting) -> String {
    let Setting { version, topology, io, server_cpu, load_cpu, directory, rounds, seconds_per_turn } =
        setting;
    let writes = if io.direct { "direct" } else { "buffered" };
    format!(
        "smpdc {version}, engine {}, {writes} writes in {}\n{topology}\n\
         servers on CPU {server_cpu}, load on CPU {load_cpu}; medians of {rounds} interleaved rounds of {seconds_per_turn} s\n",
        io.engine,
        output::word(directory)
    )
}

fn section(SuiteReport { suite, unit, findings }: &SuiteReport) -> String {
    let cells = |row: &Row| {
        [
            row.case.clone(),
            row.subject.clone(),
            format!("{:.*}", if row.per_second < 100.0 { 2 } else { 0 }, row.per_second),
            format!("{:.0}", row.p50_us),
            format!("{:.0}", row.p99_us),
            row.ratio.map_or("-".into(), |ratio| format!("{ratio:.2}")),
        ]
    };
    let headings = ["CASE", "SUBJECT", ">PER SECOND", ">P50 µs", ">P99 µs", ">RATIO"];
    let table = output::aligned(headings, findings.rows.iter().map(cells));
    format!("\n{suite}: {unit}\n{table}{}\n", findings.notes.join("\n"))
}
