//! The daemon: the threads that drive the shards, the control thread, the config and the metrics.

mod acceptor;
mod administration;
mod backup;
mod blob_files;
mod clock;
mod config;
mod control;
mod control_events;
mod delivery;
mod etcd_log;
mod flows;
mod inside;
mod journal;
mod leases;
mod listener;
mod mailbox;
mod metrics;
mod on_demand;
mod random;
mod registry;
mod restore;
mod serve;
mod shard_thread;
mod shared;
mod startup;
mod supervision;
mod systemd;

pub use config::Config;
pub use journal::Journal;
pub use serve::{Options, serve};
