use std::sync::Arc;
use std::time::Instant;

use kernel_iface::engine::{Engine, Operation};

use crate::daemon::config::Config;
use crate::daemon::mailbox::{Job, Message};
use crate::daemon::shared::Shared;
use crate::diffusion::Roster;
use crate::domain::Now;
use crate::pool::Pool;

pub const ENGINE_WORKS: &str = "the I/O engine failed";

/// What a shard lends to its domains.
pub struct Env {
    pub engine: Box<dyn Engine>,
    pub shared: Arc<Shared>,
    pub config: Arc<Config>,
    pub roster: Arc<Roster>,
    pub shard: usize,
    /// As of the start of this turn.
    pub now: Now,
    pub turn_started: Instant,
}

impl Env {
    pub fn start(&mut self, token: u64, operation: Operation) {
        self.engine.start(token, operation).expect(ENGINE_WORKS);
    }

    /// Runs `work` elsewhere. Its result comes back to the domain of this `number`.
    pub fn delegate(&self, pool: &Pool, number: u64, work: impl FnOnce() -> Job + Send + 'static) {
        let mailbox = self.shared.shards[self.shard].clone();
        pool.run(move || mailbox.send(Message::Finished { number, job: work() }));
    }

    /// When to stop waiting for the disk to do what it is asked now.
    pub fn disk_deadline_ms(&self) -> u64 {
        self.now.monotonic_ms.saturating_add(self.config.write_timeout_ms.get())
    }
}
