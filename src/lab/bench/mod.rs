//! `smpdc bench`: workloads against a daemon of its own, each beside what it is compared with.
//!
//! A suite is one module with a `run` function, and one line in [`SUITES`].

mod across;
mod blob;
mod chain;
mod checkpoint;
mod commit;
mod dialects;
mod effects;
pub mod etcd;
mod floor;
pub mod http;
mod instructions;
mod keys;
mod load;
mod matrix;
mod measure;
mod measured;
mod message;
mod meter;
mod peers;
mod placement;
mod platform;
mod replicated;
pub mod report;
mod rig;
mod round;
mod servers;
mod shards;
mod young;

use std::time::Duration;

use anyhow::{Context, Result};
use observe::cpu_times::{self, CpuTime};

use report::{Findings, SuiteReport};

pub use rig::{Plan, Rig};
pub(crate) use servers::Server;

/// A full run's turns are this many times as long.
const FULL_FACTOR: u32 = 4;
const STOLEN_SHARE_QUIET: f64 = 0.03;

pub struct Suite {
    pub name: &'static str,
    pub about: &'static str,
    /// What its rows count.
    pub unit: &'static str,
    turn_ms: u64,
    run: fn(&Rig) -> Result<Findings>,
}

/// How many of [`SUITES`] the default run takes.
pub const QUICK_SUITES: usize = 4;

pub const SUITES: &[Suite] = &[
    Suite {
        name: "commit",
        about: "The guarded commit, beside Valkey, PostgreSQL, etcd, SQLite and the bare disk",
        unit: "guarded commits",
        turn_ms: 200,
        run: commit::run,
    },
    Suite {
        name: "workloads",
        about: "Ten workloads, each run serially, in parallel, with speculation and with redundancy",
        unit: "committed steps",
        turn_ms: 35,
        run: matrix::run,
    },
    Suite {
        name: "placement",
        about: "The guarded commit from each kind of neighbouring core, and the latency between cores",
        unit: "guarded commits",
        turn_ms: 60,
        run: placement::run,
    },
    Suite {
        name: "shards",
        about: "The guarded commit on 1, 2, 4 and more shards, each with a domain and a thread of load",
        unit: "guarded commits",
        turn_ms: 120,
        run: shards::run,
    },
    Suite {
        name: "across",
        about: "Commits in two domains at once, beside commits in one",
        unit: "commits",
        turn_ms: 120,
        run: across::run,
    },
    Suite {
        name: "chain",
        about: "Steps that each read the last one's write, with and without speculation",
        unit: "dependent steps",
        turn_ms: 120,
        run: chain::run,
    },
    Suite {
        name: "effects",
        about: "Committing, claiming and settling effects, and their way to a webhook's receiver",
        unit: "commits",
        turn_ms: 120,
        run: effects::run,
    },
    Suite {
        name: "blob",
        about: "Storing 1 GiB, and what that costs the commits of another domain",
        unit: "GiB",
        turn_ms: 120,
        run: blob::run,
    },
    Suite {
        name: "round",
        about: "Races of candidates that take 1 ms, or 20 ms in one run of twenty",
        unit: "reconciled commits",
        turn_ms: 240,
        run: round::run,
    },
    Suite {
        name: "message",
        about: "Messages of 100 bytes, from sending to acknowledgement",
        unit: "messages, or commits",
        turn_ms: 120,
        run: message::run,
    },
    Suite {
        name: "replicated",
        about: "A replicated domain beside plain transactions on the same etcd, and a takeover",
        unit: "guarded commits",
        turn_ms: 120,
        run: replicated::run,
    },
    Suite {
        name: "keys",
        about: "The guarded commit among ten million keys, which takes 6 GB of memory",
        unit: "guarded commits",
        turn_ms: 240,
        run: keys::run,
    },
    Suite {
        name: "checkpoint",
        about: "The guarded commit while the log of a domain of 1 GiB is compacted",
        unit: "guarded commits",
        turn_ms: 240,
        run: checkpoint::run,
    },
    Suite {
        name: "young",
        about: "The first second of a new domain, beside one that has taken two million commits",
        unit: "guarded commits",
        turn_ms: 1000,
        run: young::run,
    },
    Suite {
        name: "instructions",
        about: "The daemon's instructions for one guarded commit, which valgrind counts",
        unit: "guarded commits",
        turn_ms: 100,
        run: instructions::run,
    },
];

impl Suite {
    pub fn run(&self, rig: &Rig) -> Result<SuiteReport> {
        let usual = Duration::from_millis(self.turn_ms) * if rig.plan.is_full { FULL_FACTOR } else { 1 };
        let turn = rig.plan.turn.unwrap_or(usual);
        rig.turn.set(turn);
        let before = cpu_times::read()?;
        let mut findings = (self.run)(rig).with_context(|| format!("suite `{}` failed", self.name))?;
        let stolen = |(cpu, time): (usize, CpuTime)| Some(time.stolen_share_since(before.get(&cpu)?));
        let stolen = cpu_times::read()?.into_iter().filter_map(stolen).fold(0.0, f64::max);
        if stolen > STOLEN_SHARE_QUIET {
            findings.notes.push(format!("noisy: the hypervisor took {:.0}% of a CPU's time", 100.0 * stolen));
        }
        Ok(SuiteReport {
            suite: self.name,
            about: self.about,
            unit: self.unit,
            seconds_per_turn: rig.turn.get().as_secs_f64(),
            findings,
        })
    }
}
