//! The daemon: the only place where sockets, domains and the store meet. `docs/architecture.md` is the map.

mod acceptor;
mod budget;
mod clock;
mod config;
mod connection;
mod control;
mod leases;
mod listener;
mod loading;
mod mailbox;
mod registry;
mod shard;
mod shared;
mod startup;
mod tenant;

use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam::channel::Sender;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::{info, warn};

pub use config::Config;

use crate::store::{FileSystem, Lock, Store};
use acceptor::{Acceptor, raise_descriptor_limit};
use control::Control;
use mailbox::Message;
use registry::Registry;
use shared::Shared;

/// How long a stop waits for the disk, and then for clients to take their replies.
const DRAIN_WAIT: Duration = Duration::from_secs(10);
const FLUSH_WAIT: Duration = Duration::from_secs(1);

pub struct Options {
    pub data: PathBuf,
    pub socket: PathBuf,
    pub socket_mode: u32,
    pub config: Config,
}

/// Serves until SIGTERM or SIGINT. The process must end when this returns: its threads are still there.
pub fn serve(options: Options) -> anyhow::Result<()> {
    let Options { data, socket, socket_mode, config } = options;
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    let descriptors = raise_descriptor_limit()?;
    let lock = Arc::new(Lock::exclusive(&data)?);
    // Before recovery: clients that come meanwhile wait in the backlog.
    let (listener, socket_file) = listener::bind(&socket, socket_mode)?;
    let store = Store::open_or_create(Arc::new(FileSystem), &data)?;
    Lock::make_private(&data)?;
    store.settle()?;
    let (shared, control_messages) = startup::start_shards(config, &data, &store, &lock)?;
    let registry = Registry::recover(store, shared.clone())?;

    let (io, cpus) =
        (&shared.status.io, shared.status.shards.iter().map(|shard| shard.cpu).collect::<Vec<_>>());
    info!(?socket, ?data, domains = registry.count(), engine = %io.engine, direct = io.direct, ?cpus, "serving");
    let (control, acceptor) =
        (Control { shared: shared.clone(), registry }, Acceptor::new(shared.clone(), descriptors));
    thread::Builder::new().name("control".into()).spawn(move || control.run(&control_messages))?;
    thread::Builder::new().name("acceptor".into()).spawn(move || acceptor.run(&listener))?;

    signals.forever().next();
    info!("stopping");
    drop(socket_file);
    stop(&shared);
    Ok(())
}

/// Stores what is decided, answers everybody, and seals the logs.
fn stop(shared: &Shared) {
    wait_for_shards(shared, Message::Drain, DRAIN_WAIT);
    let log_ends: Vec<_> = shared.shards.iter().flat_map(|shard| shard.ask(Message::Stop)).collect();
    wait_for_shards(shared, Message::Flush, FLUSH_WAIT);
    for (files, end) in log_ends {
        if let Err(error) = files.seal(end) {
            warn!(%error, "a log is not sealed; the next start takes this stop for a crash");
        }
    }
}

fn wait_for_shards(shared: &Shared, question: fn(Sender<bool>) -> Message, patience: Duration) {
    let started = Instant::now();
    // Each round asks every shard, since asking is also what tells it to stop.
    while shared.shards.iter().filter(|shard| !shard.ask(question)).count() > 0
        && started.elapsed() < patience
    {
        thread::sleep(Duration::from_millis(1));
    }
}
