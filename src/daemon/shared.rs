//! What all of the daemon's threads can reach.

use std::sync::{Arc, Mutex, RwLock};

use crossbeam::channel::{Sender, bounded};
use hashbrown::HashMap;

use super::budget::{Budget, Budgets};
use super::config::Config;
use super::entropy::Entropy;
use super::mailbox::{ControlMessage, Mailbox, Message};
use crate::buffers::Buffers;
use crate::diffusion::Roster;
use crate::domain::Coordinator;
use crate::pool::Pool;
use crate::protocol::{Error, ErrorKind, Status, Text};

const UNPOISONED: &str = "a panic ends the process";

pub struct Shared {
    pub config: RwLock<Arc<Config>>,
    pub status: Status,
    pub shards: Vec<Mailbox>,
    pub control: Sender<ControlMessage>,
    pub routes: Routes,
    pub roster: RwLock<Arc<Roster>>,
    /// Only domains with a commit across domains under way ask it, once a batch.
    pub coordinator: Mutex<Coordinator>,
    pub buffers: Arc<Buffers>,
    /// The footprints of all domains.
    pub memory: Arc<Budget>,
    pub users: Users,
    pub entropy: Entropy,
    /// Commits may be waiting for these.
    pub segment_pool: Pool,
    /// Checkpoints, recovery, and freeing what a domain held.
    pub upkeep_pool: Pool,
    /// What clients ask for.
    pub errand_pool: Pool,
}

impl Shared {
    /// As last loaded. A shard has its own copy, in `Env`.
    pub fn config(&self) -> Arc<Config> {
        self.config.read().expect(UNPOISONED).clone()
    }

    /// Waits until the control thread has done it, but not for ever: it may itself be waiting for a disk.
    pub fn tell_control(&self, message: fn(Sender<()>) -> ControlMessage) {
        let (done, is_done) = bounded(0);
        _ = self.control.send(message(done));
        _ = is_done.recv_timeout(super::DRAIN_WAIT);
    }

    /// A shard has its own copy, in `Env`.
    pub fn roster(&self) -> Arc<Roster> {
        self.roster.read().expect(UNPOISONED).clone()
    }

    pub fn set_roster(&self, roster: Arc<Roster>) {
        *self.roster.write().expect(UNPOISONED) = roster;
    }

    /// Uses the coordinator, and wakes the domains for which it then has news.
    pub fn coordinate<T>(&self, action: impl FnOnce(&mut Coordinator) -> T) -> T {
        let mut coordinator = self.coordinator.lock().expect(UNPOISONED);
        let (result, woken) = (action(&mut coordinator), coordinator.take_woken());
        drop(coordinator);
        woken.into_iter().for_each(|name| self.wake(name));
        result
    }

    /// Gives a domain a turn.
    pub fn wake(&self, name: Text) {
        if let Some(shard) = self.routes.shard_of(&name) {
            self.shards[shard].send(Message::Wake(name));
        }
    }

    pub fn set_config(&self, config: Config) {
        *self.config.write().expect(UNPOISONED) = Arc::new(config);
    }
}

/// What each user holds. A domain counts against its creator.
#[derive(Default)]
pub struct Users {
    pub connections: Budgets,
    pub memory: Budgets,
    pub disk: Budgets,
}

/// The shard of each domain. Only the control thread changes it.
#[derive(Default)]
pub struct Routes(RwLock<HashMap<Text, usize>>);

impl Routes {
    pub fn shard_of(&self, domain: &str) -> Option<usize> {
        self.0.read().expect(UNPOISONED).get(domain).copied()
    }

    pub fn insert(&self, domain: Text, shard: usize) {
        self.0.write().expect(UNPOISONED).insert(domain, shard);
    }

    pub fn remove(&self, domain: &str) {
        self.0.write().expect(UNPOISONED).remove(domain);
    }
}

pub fn no_such_domain(name: &str) -> Error {
    ErrorKind::NotFound.because(format_args!("there is no domain {name:?}; `domain.create` makes one"))
}
