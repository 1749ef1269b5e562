//! The daemon's settings.

use std::fs;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::Path;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::domain::Limits;
use crate::protocol::IoEngine;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// By default one for every 16 cores.
    pub shards: Option<NonZeroUsize>,
    /// One shard on each, in place of `shards`.
    pub shard_cpus: Vec<usize>,
    /// Where io_uring or direct I/O is not to be had, it is `blocking` whatever this says.
    pub engine: IoEngine,
    pub direct: bool,
    pub connections: usize,
    pub domains: usize,
    /// Of all domains together.
    pub memory_bytes: u64,
    /// The log that a domain writes between checkpoints at the least, and keeps behind one for watchers.
    pub checkpoint_bytes: NonZeroU64,
    /// After this long without an answer from the disk, a domain gives up its unflushed decisions.
    pub write_timeout_ms: NonZeroU64,
    pub domain: Limits,
    pub buffers: crate::buffers::Config,
}

impl Default for Config {
    fn default() -> Self {
        let memory = nix::sys::sysinfo::sysinfo().map_or(u64::MAX, |machine| machine.ram_total());
        Self {
            shards: None,
            shard_cpus: Vec::new(),
            engine: IoEngine::IoUring,
            direct: true,
            connections: 16_384,
            domains: 4096,
            memory_bytes: memory / 2,
            checkpoint_bytes: const { NonZeroU64::new(64 << 20).unwrap() },
            write_timeout_ms: const { NonZeroU64::new(30_000).unwrap() },
            domain: Limits::default(),
            buffers: crate::buffers::Config::default(),
        }
    }
}

impl Config {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let text = fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?;
        toml::from_str(&text).with_context(|| format!("{path:?} is not a valid config"))
    }
}
