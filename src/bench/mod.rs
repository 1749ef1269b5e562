//! `smpdc bench`: workloads against a daemon of its own, each beside what it is compared with.
//!
//! A suite is one file with a `run` function, and one line in [`SUITES`].

mod across;
mod blob;
mod chain;
mod commit;
mod dialects;
mod effects;
pub mod etcd;
mod etcd_dialect;
mod floor;
pub mod http;
mod load;
mod measure;
mod message;
mod replicated;
mod rig;
mod round;
mod servers;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;

pub use measure::Row;
pub use rig::Rig;
pub(crate) use servers::Server;

use crate::protocol::IoStatus;

pub struct Suite {
    pub name: &'static str,
    /// What its rows count.
    pub unit: &'static str,
    run: fn(&Rig) -> Result<Findings>,
}

pub const SUITES: &[Suite] = &[
    Suite { name: "commit", unit: "guarded commits", run: commit::run },
    Suite { name: "across", unit: "commits", run: across::run },
    Suite { name: "chain", unit: "dependent steps", run: chain::run },
    Suite { name: "effects", unit: "commits", run: effects::run },
    Suite { name: "blob", unit: "GiB, or commits", run: blob::run },
    Suite { name: "round", unit: "reconciled commits", run: round::run },
    Suite { name: "message", unit: "messages, or commits", run: message::run },
    Suite { name: "replicated", unit: "guarded commits", run: replicated::run },
];

/// What the user chose.
pub struct Plan {
    /// On the disk to measure.
    pub directory: PathBuf,
    /// For the daemon.
    pub config: Option<PathBuf>,
    /// How long each subject runs in one round.
    pub turn: Duration,
    pub rounds: u32,
}

/// Where the figures were taken.
#[derive(Serialize)]
pub struct Setting {
    pub version: String,
    pub topology: topology::Summary,
    pub io: IoStatus,
    /// The shard and every peer run here.
    pub server_cpu: usize,
    pub load_cpu: usize,
    pub directory: String,
    pub rounds: u32,
    pub seconds_per_turn: f64,
}

#[derive(Default, Serialize)]
pub struct Findings {
    pub rows: Vec<Row>,
    /// What was checked, and what was skipped.
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct SuiteReport {
    pub suite: &'static str,
    pub unit: &'static str,
    #[serde(flatten)]
    pub findings: Findings,
}

impl Suite {
    pub fn run(&self, rig: &Rig) -> Result<SuiteReport> {
        let findings = (self.run)(rig).with_context(|| format!("suite `{}` failed", self.name))?;
        Ok(SuiteReport { suite: self.name, unit: self.unit, findings })
    }
}
