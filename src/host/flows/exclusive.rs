//! Walling off an exclusive flow's cores with a cpuset partition.
//!
//! A partition takes the process out of its cgroup, and so from under that cgroup's limits. Hence it is only
//! for users whom the administrator lists, and never for a process in a container.

use std::io;

use kernel_iface::partition::{self, Partition};
use kernel_iface::process::Process;
use topology::CpuList;

use super::flow::Grant;

const PREFIX: &str = "smpdc.";
/// Of descendants that follow a flow.
pub const GENERATIONS_MAX: usize = 32;

fn partition_of(grant: &Grant) -> Partition {
    Partition::named(&format!("{PREFIX}{}.{}", grant.flow, grant.process.id))
}

/// The cgroup that the process would leave for a partition, or why it cannot have one.
pub fn home(process: &Process, grant: &Grant, listed: bool, on_shard: bool) -> Result<String, String> {
    if !listed {
        return Err(format!("user {} is not in the daemon's flows.partition_users", grant.uid));
    }
    if grant.thread.is_some() {
        return Err("a partition holds a whole process, not one thread".into());
    }
    partition::permitted().map_err(|cause| format!("the daemon cannot make partitions: {cause}"))?;
    match process.is_in_container() {
        Ok(false) => {}
        Ok(true) => return Err("the process is in a container, and is not moved out of it".into()),
        Err(cause) => return Err(format!("cannot tell whether the process is in a container: {cause}")),
    }
    if on_shard {
        return Err("one of its cores also runs a shard of the daemon".into());
    }
    let home = process.cgroup().map_err(|cause| format!("cannot read the process's cgroup: {cause}"))?;
    if home.trim_start_matches('/').starts_with(PREFIX) {
        return Err("the process is in another flow's partition".into());
    }
    Ok(home)
}

pub fn enter(process: &Process, grant: &Grant) -> io::Result<()> {
    let partition = partition_of(grant);
    partition.reserve(&CpuList(&grant.cpus).to_string())?;
    if !process.is_alive() {
        return Err(nix::Error::ESRCH.into());
    }
    partition.admit(process.task().id)?;
    if grant.kept.is_some() {
        admit_descendants(&partition, process, grant, GENERATIONS_MAX);
    }
    Ok(())
}

/// A standby has children already. Those in another cgroup than it was in stay there.
fn admit_descendants(partition: &Partition, parent: &Process, grant: &Grant, generations: usize) {
    for child in parent.children_of_user(grant.uid).take_while(|_| generations > 0) {
        if child.cgroup().ok() == grant.home_cgroup && child.is_in_container().is_ok_and(|is_in| !is_in) {
            // It may have ended meanwhile.
            _ = partition.admit(child.task().id);
            admit_descendants(partition, &child, grant, generations - 1);
        }
    }
}

pub fn is_in_force(grant: &Grant) -> bool {
    partition_of(grant).is_valid()
}

pub fn leave(grant: &Grant) {
    let Some(home) = &grant.home_cgroup else { return };
    if let Err(error) = partition_of(grant).dissolve(home) {
        tracing::warn!(flow = %grant.flow, %error, "cannot remove the flow's cgroup");
    }
}
