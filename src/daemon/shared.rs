//! What all of the daemon's threads can reach.

use std::sync::{Arc, RwLock};

use crossbeam::channel::Sender;
use hashbrown::HashMap;

use super::budget::Budget;
use super::config::Config;
use super::mailbox::{ControlMessage, Mailbox};
use crate::buffers::Buffers;
use crate::pool::Pool;
use crate::protocol::{Error, ErrorKind, Status, Text};

pub struct Shared {
    pub config: Config,
    pub status: Status,
    pub shards: Vec<Mailbox>,
    pub control: Sender<ControlMessage>,
    pub routes: Routes,
    pub buffers: Arc<Buffers>,
    /// The footprints of all domains.
    pub memory: Arc<Budget>,
    /// Commits may be waiting for these.
    pub segment_pool: Pool,
    /// Checkpoints, recovery, and freeing what a domain held.
    pub upkeep_pool: Pool,
    /// What clients ask for.
    pub errand_pool: Pool,
}

/// The shard of each domain. Only the control thread changes it.
#[derive(Default)]
pub struct Routes(RwLock<HashMap<Text, usize>>);

impl Routes {
    const UNPOISONED: &str = "a panic ends the process";

    pub fn shard_of(&self, domain: &str) -> Option<usize> {
        self.0.read().expect(Self::UNPOISONED).get(domain).copied()
    }

    pub fn insert(&self, domain: Text, shard: usize) {
        self.0.write().expect(Self::UNPOISONED).insert(domain, shard);
    }

    pub fn remove(&self, domain: &str) {
        self.0.write().expect(Self::UNPOISONED).remove(domain);
    }
}

pub fn no_such_domain(name: &str) -> Error {
    ErrorKind::NotFound.because(format_args!("there is no domain {name:?}; `domain.create` makes one"))
}
