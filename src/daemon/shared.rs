//! What all of the daemon's threads can reach.

use std::collections::BTreeSet;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use crossbeam::channel::{Sender, bounded};
use host::buffers::Buffers;
use kernel_iface::pool::Pool;
use protocol::{FullName, Status, Text};
use shard::{Event, Instance};
use smpdc_core::Roster;

use crate::config::Config;
use crate::control_events::ControlEvent;
use crate::mailbox::Mailbox;
use crate::supervision::Instances;

const UNPOISONED: &str = "a panic ends the process";
/// How long a stop waits for the disk.
pub const DRAIN_WAIT: Duration = Duration::from_secs(10);

/// Those whose receivers have answered 410, as the delivery process last reported them.
#[derive(Clone, Default)]
pub struct PausedTargets(Arc<RwLock<BTreeSet<Text>>>);

impl PausedTargets {
    pub fn get(&self) -> BTreeSet<Text> {
        self.0.read().expect(UNPOISONED).clone()
    }

    pub fn set(&self, targets: BTreeSet<Text>) {
        *self.0.write().expect(UNPOISONED) = targets;
    }
}

pub struct Shared {
    pub config: RwLock<Arc<Config>>,
    /// As at the start.
    pub status: Status,
    pub paused_targets: PausedTargets,
    pub shards: Arc<[Mailbox]>,
    /// The part that the shards know.
    pub sharded: Arc<shard::Shared>,
    pub control: Sender<ControlEvent>,
    pub roster: RwLock<Arc<Roster>>,
    pub instances: RwLock<Instances>,
    pub buffers: Arc<Buffers>,
    /// Commits may be waiting for these.
    pub segment_pool: Pool,
    /// Checkpoints, recovery, and freeing what a domain held.
    pub maintenance_pool: Pool,
    /// Merges of runs, behind which no checkpoint should wait.
    pub merge_pool: Pool,
    /// Reads of earlier decisions, for which requests wait.
    pub fetch_pool: Pool,
    /// What clients ask for.
    pub task_pool: Pool,
}

impl Shared {
    /// As last loaded.
    pub fn config(&self) -> Arc<Config> {
        self.config.read().expect(UNPOISONED).clone()
    }

    pub fn set_config(&self, config: Config) {
        *self.config.write().expect(UNPOISONED) = Arc::new(config);
    }

    /// Waits until the control thread has done it, but not for ever: it may itself be waiting for a disk.
    pub fn tell_control(&self, event: fn(Sender<()>) -> ControlEvent) {
        let (done, is_done) = bounded(0);
        _ = self.control.send(event(done));
        _ = is_done.recv_timeout(DRAIN_WAIT);
    }

    pub fn roster(&self) -> Arc<Roster> {
        self.roster.read().expect(UNPOISONED).clone()
    }

    pub fn set_roster(&self, roster: Arc<Roster>) {
        *self.roster.write().expect(UNPOISONED) = roster;
    }

    pub fn instance_of(&self, uid: u32, pid: u32) -> Option<Arc<Instance>> {
        self.instances.read().expect(UNPOISONED).of(uid, pid)
    }

    pub fn set_instances(&self, instances: Instances) {
        *self.instances.write().expect(UNPOISONED) = instances;
    }

    /// Gives a domain a turn.
    pub fn wake(&self, name: FullName) {
        if let Some(shard) = self.sharded.routes.shard_of(&name) {
            self.shards[shard].send(Event::Wake(name));
        }
    }
}
