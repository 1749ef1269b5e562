//! `smpdc doctor`: whether this machine suits the daemon, and what to do where it does not.

mod check;
mod disk;
mod etcd;
pub mod gpu;
mod host;

use anyhow::ensure;

use super::output;
use crate::global::Global;
use check::{Check, Status};

#[derive(clap::Args)]
pub struct Args {
    /// Check the GPUs instead, by running kernels on buffers that the running daemon leases
    #[arg(long)]
    gpu: bool,
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<()> {
    let checks = if args.gpu { gpu::checks(global)? } else { machine_checks(global)? };
    output::show(global, &serde_json::json!({ "checks": checks }), || {
        checks.iter().map(Check::lines).collect()
    })?;
    let failed: Vec<_> = checks.iter().filter(|it| it.status == Status::Failed).map(|it| it.check).collect();
    ensure!(failed.is_empty(), "failed checks: {}", failed.join(", "));
    Ok(())
}

fn machine_checks(global: &Global) -> anyhow::Result<Vec<Check>> {
    let data = global.store()?;
    let global = &global.without_starting();
    let mut checks = vec![host::io_uring()];
    checks.extend(disk::checks(&data));
    checks.extend([host::locked_memory(), host::open_files(), host::cgroups(), host::daemon(global)]);
    checks.extend(etcd::checks(global));
    Ok(checks)
}
