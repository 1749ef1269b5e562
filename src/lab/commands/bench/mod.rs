//! `smpdc bench`.

mod compare;
mod text;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use cli::{Global, output};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::bench::report::{self, Report};
use crate::bench::{Plan, QUICK_SUITES, Rig, SUITES, Suite};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// With none, the first four are run
    #[arg(value_parser = PossibleValuesParser::new(SUITES.iter().map(|it| PossibleValue::new(it.name).help(it.about))))]
    suites: Vec<String>,
    /// Run every suite, or those named, with turns four times as long and more rounds
    #[arg(long)]
    full: bool,
    /// Also write report.html, report.json, commits.svg and each workload's history here
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// A directory on the disk to measure. What is written there is removed
    #[arg(long, default_value = "/var/tmp")]
    dir: PathBuf,
    /// How long each subject runs in each round [default: each suite's own]
    #[arg(long, value_parser = cli::seconds)]
    seconds: Option<Duration>,
    /// How many interleaved rounds to take the median of [default: 3, or 5 with --full]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: Option<u32>,
    /// Decides the workloads' inputs
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Make the domains of `keys`, `checkpoint`, `young` and `instructions` this many times smaller
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=256))]
    shrink: u32,
    /// The daemon's configuration
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Set two JSON reports side by side
    Compare { first: PathBuf, second: PathBuf },
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let Args { command, suites, full, out, dir, seconds, rounds, seed, shrink, config } = args;
    if let Some(Command::Compare { first, second }) = command {
        return compare::run(&first, &second, global);
    }
    if let Some(out) = &out {
        fs::create_dir_all(out).with_context(|| format!("cannot make {out:?}"))?;
    }
    let chosen: Vec<&Suite> = match &*suites {
        [] => SUITES.iter().take(if full { SUITES.len() } else { QUICK_SUITES }).collect(),
        names => SUITES.iter().filter(|suite| names.iter().any(|name| name == suite.name)).collect(),
    };
    let rounds = rounds.unwrap_or(if full { 5 } else { 3 });
    let plan = Plan { directory: dir, config, turn: seconds, rounds, is_full: full, seed, shrink };
    let progress = progress_bar(chosen.len());
    let rig = Rig::new(plan, {
        let progress = progress.clone();
        move |case| {
            if progress.is_hidden() {
                eprintln!("{}: {case}", progress.prefix())
            } else {
                progress.set_message(case.to_owned())
            }
        }
    })?;
    let mut report = Report { setting: &rig.setting, suites: Vec::new() };
    for suite in chosen {
        progress.set_prefix(suite.name);
        progress.set_message("starting");
        report.suites.push(suite.run(&rig)?);
        progress.inc(1);
    }
    progress.finish_and_clear();

    let saved =
        out.map_or(Ok(()), |out| save(&report, &out).with_context(|| format!("cannot write in {out:?}")));
    let shown = if global.json { serde_json::to_string(&report)? } else { text::of(&report) };
    let records = report.suites.iter().flat_map(|suite| &suite.findings.records);
    let violations: usize = records.map(|record| record.fatal_safety_violations).sum();
    // A closed pipe ends the process, so the files go first.
    drop(rig);
    output::print(shown.trim_end())?;
    ensure!(violations == 0, "the workloads' checks found {violations} violations");
    saved
}

/// It shows only where standard error is a terminal.
fn progress_bar(suites: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{elapsed} {bar:24} suite {pos} of {len} done; {prefix}: {wide_msg}");
    let bar = ProgressBar::new(suites as u64).with_style(style.expect("it is a template"));
    bar.enable_steady_tick(Duration::from_secs(1));
    bar.with_finish(ProgressFinish::AndClear)
}

fn save(report: &Report, directory: &Path) -> Result<()> {
    fs::write(directory.join("report.json"), serde_json::to_string_pretty(report)?)?;
    fs::write(directory.join("report.html"), report::page(report))?;
    if let Some(image) = report::commits_image(report) {
        fs::write(directory.join("commits.svg"), image)?;
    }
    for record in report.suites.iter().flat_map(|suite| &suite.findings.records) {
        let name = format!("{} {}.csv", record.workload, record.configuration).replace(' ', "-");
        fs::create_dir_all(directory.join("histories"))?;
        fs::write(directory.join("histories").join(name), &record.history)?;
    }
    Ok(())
}
