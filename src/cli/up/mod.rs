//! `smpdc up`: runs the flows of a file, and keeps them running.

mod boot;
mod file;

use std::path::{self, PathBuf};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use nix::unistd::geteuid;
use protocol::FlowList;
use supervisor::{Plan, Supervisor};

use crate::global::Global;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// The flows, in TOML
    #[arg(default_value = "flows.toml")]
    file: PathBuf,
    /// Only check the file, and show what each flow would run
    #[arg(long, conflicts_with_all = ["at_boot", "remove"])]
    check: bool,
    /// Run the flows under your systemd user manager, now and after every boot
    #[arg(long)]
    at_boot: bool,
    /// Stop them there, and undo --at-boot
    #[arg(long)]
    remove: bool,
    /// Wait for a daemon that does not run yet
    #[arg(long)]
    wait: bool,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let path = path::absolute(&args.file).with_context(|| format!("cannot read {:?}", args.file))?;
    if args.remove {
        return boot::remove(&path);
    }
    let daemon_variables = global.child_environment()?;
    let read = || file::read(&path, &daemon_variables);
    let plans = read()?;
    if args.check {
        return plans.iter().try_for_each(|plan| output::print(describe(plan)));
    }
    if args.at_boot {
        let (listed, own) = (global.creating_client()?.call(FlowList {})?, geteuid().as_raw());
        let is_running =
            |plan: &Plan| listed.supervised.iter().any(|it| (it.uid, &it.report.flow) == (own, &plan.flow));
        return boot::install(&path, &daemon_variables, !plans.iter().any(is_running));
    }
    if !args.wait {
        global.creating_client()?;
    }
    let reread = |old: &Plan| {
        let plan = read()?.into_iter().find(|plan| plan.flow == old.flow);
        plan.with_context(|| format!("{path:?} has no flow {} any more", old.flow))
    };
    let outcome =
        Supervisor { plans, daemon: global.client_options()?, prefixes: true, reread: &reread }.run()?;
    if !outcome.failed.is_empty() {
        bail!("these flows have failed: {}", outcome.failed.iter().map(|(flow, _)| flow).join(", "));
    }
    Ok(())
}

fn describe(plan: &Plan) -> String {
    let words = plan.arguments.iter().map(|word| output::word(&word.to_string_lossy())).join(" ");
    let after =
        if plan.after.is_empty() { String::new() } else { format!(", after {}", plan.after.join(", ")) };
    format!("{}{after}: smpdc {words}", plan.flow)
}
