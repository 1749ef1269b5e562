//! Scaling over shards: one domain on each, and a thread of load for each domain.
//!
//! It goes up to half the cores and 8 shards, or 64 in a full run.

use anyhow::{Result, ensure};
use client::Encoding;
use itertools::Itertools;

use super::commit::{PIPELINED, guarded_load};
use super::dialects::Smpdc;
use super::load::Load;
use super::measure::Subject;
use super::report::Findings;
use super::rig::{Rig, on_cpus};
use super::servers::Server;

const SHARDS_MAX: usize = 8;
const SHARDS_MAX_FULL: usize = 64;

struct Sharded {
    loads: Vec<Load<Smpdc>>,
    /// Those with no shard, if there is one for each load.
    load_cpus: Vec<usize>,
    daemon: Server,
}

pub(super) fn run(rig: &Rig) -> Result<Findings> {
    let cores = rig.machine.core_count();
    let most = (cores / 2).clamp(2, if rig.plan.is_full { SHARDS_MAX_FULL } else { SHARDS_MAX });
    let counts = std::iter::successors(Some(1), |count| Some(count * 2)).take_while(|&count| count <= most);
    let mut daemons: Vec<_> = counts.map(|count| Sharded::start(rig, count)).try_collect()?;
    let mut subjects = daemons.iter_mut().map(Sharded::subject);
    let rows = rig.compare(&format!("{PIPELINED} on each"), subjects.next(), subjects)?;
    let mut acknowledged = 0;
    for Sharded { loads, daemon, .. } in &daemons {
        loads.iter().try_for_each(|load| load.verify(&daemon.client()?))?;
        acknowledged += loads.iter().map(|load| load.acknowledged).sum::<u64>();
    }
    let mut notes = vec![format!("all {acknowledged} acknowledged commits are there")];
    notes.extend(
        (cores < 2 * most).then(|| format!("with {cores} cores, two shards share theirs with the load")),
    );
    Ok(Findings::of(rows, notes))
}

impl Sharded {
    fn start(rig: &Rig, count: usize) -> Result<Self> {
        let daemon = rig.daemon_with_shards(count.try_into()?)?;
        let load =
            |number| anyhow::Ok(guarded_load(&daemon, &format!("bench-{number}"), Encoding::Compact)?.1);
        let (loads, client) = ((0..count).map(load).try_collect()?, daemon.client()?);
        ensure!(client.domains()?.iter().map(|info| info.shard).all_unique(), "two domains share a shard");
        let shards = client.status()?.shards;
        let free = rig
            .machine
            .cores
            .iter()
            .filter(|core| shards.iter().all(|shard| !core.cpus.contains(&shard.cpu)));
        let free: Vec<_> = free.map(|core| core.cpus[0]).sorted().collect();
        Ok(Self { loads, load_cpus: if free.len() < count { rig.machine.cpus() } else { free }, daemon })
    }

    fn subject(&mut self) -> Subject<'_> {
        let name =
            if self.loads.len() == 1 { "1 shard".into() } else { format!("{} shards", self.loads.len()) };
        Subject::new(name, |turn| {
            on_cpus(&self.load_cpus, || turn.share(&mut self.loads, |load, turn| load.run(PIPELINED, turn)))
        })
    }
}
