//! The daemon's life, from its start to its stop.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam::channel::Sender;
use sd_notify::NotifyState;
use shard::Event;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use store::{FileSystem, Lock, Store};
use topology::Machine;
use tracing::{info, warn};

use crate::acceptor::{Acceptor, raise_descriptor_limit};
use crate::backup::Backups;
use crate::config::{Config, Host};
use crate::control::Control;
use crate::control_events::ControlEvent;
use crate::delivery::Delivery;
use crate::flows::Flows;
use crate::listener::SocketFile;
use crate::on_demand::stop_when_unused;
use crate::registry::Registry;
use crate::shared::{DRAIN_WAIT, Shared};
use crate::{administration, listener, metrics, startup, systemd};

/// How long a stop waits for clients to take their replies.
const FLUSH_WAIT: Duration = Duration::from_secs(1);

pub struct Options {
    pub data: PathBuf,
    pub socket: PathBuf,
    pub socket_mode: u32,
    pub config_file: Option<PathBuf>,
    /// The store's lock, if a client has started the daemon. It then also stops when nobody uses it.
    pub on_demand: Option<Lock>,
}

/// Serves until SIGTERM or SIGINT. The process must end when this returns: its threads are still there.
pub fn serve(options: Options) -> anyhow::Result<()> {
    let Options { data, socket, socket_mode, config_file, on_demand } = options;
    let is_on_demand = on_demand.is_some();
    let activated = systemd::activated_socket()?;
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    let config = config_file.as_deref().map(Config::load).transpose()?.unwrap_or_default();
    let connections = raise_descriptor_limit()? / 2;
    let lock = Arc::new(on_demand.map_or_else(|| Lock::exclusive(&data), Ok)?);
    let store = Store::open_or_create(Arc::new(FileSystem), &data)?;
    // Before recovery: clients that come meanwhile wait in the backlog.
    let (listener, socket_file) = match activated {
        Some(listener) => (listener, None),
        None => listener::bind(&socket, socket_mode, &data).map(|(listener, file)| (listener, Some(file)))?,
    };
    Lock::make_private(&data)?;
    let in_store = listener::bind_in_store(&data).unwrap_or_else(|error| {
        warn!(%error, "cannot listen in the store, so clients must name the socket and not the folder");
        None
    });
    let (store_listener, store_socket_file) = in_store.unzip();
    store.settle()?;
    let machine = Machine::discover_whole()?;
    let host = Host { connections, cores: machine.core_count() as u64, disk_bytes: disk_size(&lock)? };
    let (shared, control_events) =
        startup::start_shards(config.clone().for_host(&host), &data, &store, &lock)?;
    let flows = Flows::start(&data, machine, &shared)?;
    let mut registry = Registry::recover(store, shared.clone())?;
    registry.join_cluster(&data)?;
    let cluster = registry.replicas.cluster.clone();

    let (io, address) = (&shared.status.io, listener.local_addr()?);
    let socket = address.as_pathname().unwrap_or(&socket);
    let cpus: Vec<_> = shared.status.shards.iter().map(|shard| shard.cpu).collect();
    info!(?socket, ?data, domains = registry.count(), engine = %io.engine, direct = io.direct, ?cpus, "serving");
    let control = Control {
        shared: shared.clone(),
        registry,
        flows,
        delivery: Delivery::new(shared.clone()),
        backups: Backups::default(),
    };
    let acceptor = Arc::new(Acceptor::new(shared.clone(), connections));
    thread::Builder::new().name("control".into()).spawn(move || control.run(&control_events))?;
    config.metrics_port.into_iter().try_for_each(|port| metrics::start(port, &shared))?;
    for listener in store_listener.into_iter().chain([listener]) {
        let acceptor = acceptor.clone();
        thread::Builder::new().name("acceptor".into()).spawn(move || acceptor.run(&listener))?;
    }
    if let Some(SocketFile(place)) = socket_file.as_ref().filter(|_| is_on_demand) {
        stop_when_unused(shared.clone(), acceptor, place.clone(), signals.handle())?;
    }
    systemd::notify(NotifyState::Ready);
    systemd::start_watchdog(shared.clone())?;

    while signals.forever().next() == Some(SIGHUP) {
        administration::reload(config_file.as_deref(), &config, &host, &shared);
    }
    info!("stopping");
    systemd::notify(NotifyState::Stopping);
    drop((socket_file, store_socket_file));
    stop(&shared);
    cluster.inspect(|cluster| cluster.leave());
    Ok(())
}

/// A file system that does not know its size says 0.
fn disk_size(directory: &Lock) -> nix::Result<u64> {
    let system = nix::sys::statvfs::fstatvfs(directory)?;
    Ok(Some(system.blocks().saturating_mul(system.fragment_size()))
        .filter(|&bytes| bytes > 0)
        .unwrap_or(u64::MAX))
}

/// Stores what is decided, answers everybody, and seals the logs.
fn stop(shared: &Shared) {
    shared.tell_control(ControlEvent::Stop);
    wait_for_shards(shared, Event::Drain, DRAIN_WAIT);
    let log_ends: Vec<_> = shared.shards.iter().flat_map(|shard| shard.ask(Event::Stop)).collect();
    wait_for_shards(shared, Event::Flush, FLUSH_WAIT);
    for (files, end) in log_ends {
        if let Err(error) = files.seal(end) {
            warn!(%error, "a log is not sealed; the next start takes this stop for a crash");
        }
    }
}

fn wait_for_shards(shared: &Shared, question: fn(Sender<bool>) -> Event, patience: Duration) {
    let started = Instant::now();
    // Each round asks every shard, since asking is also what tells it to stop.
    while shared.shards.iter().filter(|shard| !shard.ask(question)).count() > 0
        && started.elapsed() < patience
    {
        thread::sleep(Duration::from_millis(1));
    }
}
