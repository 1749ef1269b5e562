//! `smpdc runs`.

use std::num::NonZero;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use client::runs::{Head, Recorded, RunStatus};
use client::{Domain, Owner, Text};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::global::Global;
use crate::{arguments, output};

const STATUSES: &[&str] =
    &["pending", "running", "sleeping", "waiting", "stuck", "done", "failed", "cancelled"];

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the runs that are kept, oldest first
    List {
        domain: String,
        /// List only these
        #[arg(long, value_parser = arguments::one_of::<RunStatus>(STATUSES))]
        status: Option<RunStatus>,
        /// List only the runs of this workflow
        #[arg(long, value_name = "NAME")]
        workflow: Option<Text>,
        /// List only this many of the latest
        #[arg(long, value_name = "COUNT")]
        limit: Option<NonZero<usize>>,
    },
    /// Show a run, and each step with its time and its result or error
    Show { domain: String, id: String },
    /// Stop a run and the runs that it has started
    Cancel { domain: String, id: String },
    /// Resume a run that is stuck, failed or cancelled, and run the step that stopped it again
    Retry {
        domain: String,
        id: String,
        /// Count that step as done with this result, and do not run it
        #[arg(long, value_name = "JSON", value_parser = arguments::json, allow_negative_numbers = true)]
        result: Option<Box<RawValue>>,
    },
    /// Free the records of finished runs before their time; their ids stay used
    Delete {
        domain: String,
        #[arg(required_unless_present = "older_than", conflicts_with = "older_than")]
        ids: Vec<Text>,
        /// All that finished at least this long ago, such as 1h
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        older_than: Option<Duration>,
    },
    /// Give a value to the run's next `wait` for a name
    Signal {
        domain: String,
        id: String,
        name: String,
        /// Such as true, or - to read it from standard input
        #[arg(value_name = "JSON", default_value = "null", value_parser = arguments::json, allow_negative_numbers = true)]
        value: Box<RawValue>,
    },
}

#[derive(Serialize)]
struct Listed {
    id: Text,
    workflow: Text,
    status: RunStatus,
    detail: Option<String>,
    parent: Option<Text>,
    created_ms: u64,
    updated_ms: u64,
    expires_ms: Option<u64>,
}

impl From<Head> for Listed {
    fn from(
        Head { id, workflow, status, detail, parent, created_ms, updated_ms, expires_ms, .. }: Head,
    ) -> Self {
        Self { id, workflow, status, detail, parent, created_ms, updated_ms, expires_ms }
    }
}

#[derive(Serialize)]
struct Ending {
    result: Option<Box<RawValue>>,
    error: Option<String>,
    traceback: Option<String>,
}

impl From<Recorded> for Ending {
    fn from(Recorded { value, error, .. }: Recorded) -> Self {
        let (error, traceback) = error.map(|error| (error.summary, error.traceback)).unzip();
        Self { result: value, error, traceback: traceback.flatten() }
    }
}

#[derive(Serialize)]
struct Step {
    step: String,
    kind: Text,
    name: Text,
    status: Text,
    time_ms: u64,
    duration_ms: u64,
    attempts: u32,
    #[serde(flatten)]
    ending: Ending,
}

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    run: Listed,
    input: Option<Box<RawValue>>,
    #[serde(flatten)]
    ending: Ending,
    steps: Vec<Step>,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let (id, done, changed) = match &args.action {
        Action::List { domain, status, workflow, limit } => {
            let mut heads = global.client()?.domain(domain).runs()?;
            heads.retain(|it| {
                status.is_none_or(|one| one == it.status)
                    && workflow.as_ref().is_none_or(|one| *one == it.workflow)
            });
            let skipped = limit.map_or(0, |limit| heads.len().saturating_sub(limit.get()));
            return list(heads.into_iter().skip(skipped).map(Listed::from).collect(), global);
        }
        Action::Show { domain, id } => return show(&global.client()?.domain(domain), id, global),
        Action::Delete { domain, ids, older_than } => {
            return delete(&global.owner(domain)?, ids.clone(), *older_than, global);
        }
        Action::Cancel { domain, id } => (id, "cancelled", global.owner(domain)?.cancel_run(id)),
        Action::Retry { domain, id, result } => {
            (id, "resumed", global.owner(domain)?.retry_run(id, result.as_deref()))
        }
        Action::Signal { domain, id, name, value } => {
            (id, "signalled", global.owner(domain)?.signal_run(id, name, value))
        }
    };
    changed?;
    output::show(global, &serde_json::json!({"id": id, done: true}), || {
        format!("{done} {}\n", output::word(id))
    })
}

fn delete(owner: &Owner, mut ids: Vec<Text>, older_than: Option<Duration>, global: &Global) -> Result<()> {
    if let Some(age) = older_than {
        let latest = UNIX_EPOCH.elapsed()?.saturating_sub(age);
        let is_old =
            |head: &Head| head.expires_ms.is_some() && Duration::from_millis(head.updated_ms) <= latest;
        ids.extend(owner.domain().runs()?.into_iter().filter(is_old).map(|head| head.id));
    }
    output::counter("runs deleted").wrap_iter(ids.iter()).try_for_each(|id| owner.delete_run(id))?;
    output::show(global, &serde_json::json!({"deleted": ids}), || format!("deleted {}\n", ids.len()))
}

fn list(runs: Vec<Listed>, global: &Global) -> Result<()> {
    let row = |Listed { id, workflow, status, detail, created_ms, .. }: &Listed| {
        let detail = output::brief(detail.as_deref().unwrap_or_default());
        [output::word(id), output::word(workflow), status.to_string(), output::time(*created_ms), detail]
    };
    output::show(global, &serde_json::json!({"runs": runs}), || {
        output::aligned(["ID", "WORKFLOW", "STATUS", "STARTED", "DETAIL"], runs.iter().map(row))
    })
}

fn show(domain: &Domain, id: &str, global: &Global) -> Result<()> {
    let (run, [input, outcome]) = (domain.run(id)?.into(), domain.run_input_and_outcome(id)?);
    let step = |(step, it): (String, Recorded)| {
        let (kind, name, status) = (it.kind.clone(), it.name.clone(), it.status.clone());
        Step {
            step,
            kind,
            name,
            status,
            time_ms: it.time_ms,
            duration_ms: it.duration_ms,
            attempts: it.attempts,
            ending: it.into(),
        }
    };
    let steps = domain.run_steps(id)?.into_iter().filter(|(_, it)| it.kind != "map").map(step).collect();
    let shown = Shown {
        run,
        input: input.and_then(|it| it.value),
        ending: outcome.unwrap_or_default().into(),
        steps,
    };
    output::show(global, &shown, || describe(&shown))
}

fn describe(Shown { run, input, ending, steps }: &Shown) -> String {
    let brief = |value: &Option<Box<RawValue>>| value.as_ref().map(|value| output::brief(value.get()));
    let facts = output::facts([
        ("run", Some(output::word(&run.id))),
        ("workflow", Some(output::word(&run.workflow))),
        ("parent", run.parent.as_deref().map(output::word)),
        ("status", Some(run.status.to_string())),
        ("detail", run.detail.as_deref().map(output::line)),
        ("started", Some(output::time(run.created_ms))),
        ("expires", run.expires_ms.map(output::time)),
        ("input", brief(input)),
        ("result", brief(&ending.result)),
    ]);
    let row = |Step { step, kind, name, status, time_ms, duration_ms, ending, .. }: &Step| {
        let outcome =
            ending.error.as_deref().map(output::brief).or_else(|| brief(&ending.result)).unwrap_or_default();
        let [step, kind, name, status] = [step.as_str(), kind, name, status].map(output::line);
        [step, kind, name, status, output::time(*time_ms), duration_ms.to_string(), outcome]
    };
    let table = output::aligned(
        ["STEP", "KIND", "NAME", "STATUS", "TIME", ">MS", "RESULT OR ERROR"],
        steps.iter().map(row),
    );
    let traceback =
        ending.traceback.iter().flat_map(|text| text.lines()).map(|line| format!("\n{}", output::line(line)));
    format!("{facts}\n{table}{}", traceback.collect::<String>()).trim_end().to_owned() + "\n"
}
