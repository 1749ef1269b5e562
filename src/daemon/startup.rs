//! Finds out what this host offers, and starts the shards on it.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::{io, thread};

use anyhow::Context;
use crossbeam::channel::{Receiver, Sender, bounded, unbounded};
use host::buffers::Buffers;
use kernel_iface::engine::{Blocking, Engine, Ring, pin_this_thread};
use kernel_iface::log_file::probe_direct;
use kernel_iface::pool::Pool;
use protocol::{IoEngine, IoStatus, PROTOCOL_VERSION, ShardStatus, Status};
use shard::{Routes, Shard};
use store::{Lock, Store};
use topology::Machine;
use tracing::warn;

use crate::blob_files::HostBlobs;
use crate::config::Config;
use crate::control_events::ControlEvent;
use crate::mailbox::{Inbox, Mailbox, mailbox};
use crate::random::random;
use crate::shard_thread;
use crate::shared::{PausedTargets, Shared};

/// The machine belongs to the flows.
const CORES_PER_SHARD: usize = 16;

pub fn start_shards(
    config: Config,
    data: &Path,
    store: &Store,
    lock: &Arc<Lock>,
) -> anyhow::Result<(Arc<Shared>, Receiver<ControlEvent>)> {
    let machine = Machine::discover()?;
    let (cpus, direct) = (choose_cpus(&config, &machine, data)?, config.direct && has_direct_io(store));
    let (shards, inboxes): (_, Vec<_>) = cpus.iter().map(|_| mailbox()).collect::<io::Result<_>>()?;
    let (mut engine, mut starts) = (if direct { config.engine } else { IoEngine::Blocking }, Vec::new());
    for (number, (inbox, &cpu)) in inboxes.into_iter().zip(&cpus).enumerate() {
        let start;
        (engine, start) = prepare_shard(number, cpu, engine, inbox, lock.clone())
            .with_context(|| format!("cannot start shard {number}"))?;
        starts.push(start);
    }
    let io = IoStatus { engine, direct };
    let buffers = Buffers::start(config.buffers.clone(), machine, &io)?;
    let (control, control_events) = unbounded();
    let status = Status {
        protocol: PROTOCOL_VERSION,
        version: env!("CARGO_PKG_VERSION").into(),
        pid: std::process::id(),
        io,
        shards: cpus.iter().map(|&cpu| ShardStatus { cpu }).collect(),
        paused_targets: Vec::new(),
    };
    let threads = cpus.len() + 1;
    let (shards, paused_targets): (Arc<[Mailbox]>, _) = (Vec::into(shards), PausedTargets::default());
    let current_status = {
        let (status, paused_targets) = (status.clone(), paused_targets.clone());
        Box::new(move || Status {
            paused_targets: paused_targets.get().into_iter().collect(),
            ..status.clone()
        })
    };
    let blobs = Box::new(HostBlobs { buffers: buffers.clone(), shards: shards.clone() });
    let routes = Routes::new(nix::unistd::geteuid().as_raw());
    let shared = Arc::new(Shared {
        config: Arc::new(config).into(),
        status,
        paused_targets,
        shards,
        sharded: Arc::new(shard::Shared::new(routes, random(), blobs, direct, current_status)),
        control,
        roster: Default::default(),
        instances: Default::default(),
        buffers,
        segment_pool: Pool::start("segments", threads)?,
        maintenance_pool: Pool::start("maintenance", threads)?,
        merge_pool: Pool::start("merges", threads)?,
        fetch_pool: Pool::start("fetches", threads)?,
        task_pool: Pool::start("tasks", threads)?,
    });
    starts.iter().for_each(|start| start.send(shared.clone()).expect("its shard waits for this"));
    super::leases::start_monitor(shared.clone())?;
    Ok((shared, control_events))
}

fn choose_cpus(config: &Config, machine: &Machine, data: &Path) -> anyhow::Result<Vec<usize>> {
    let (allowed, mut cpus) = (machine.cpus(), config.shard_cpus.clone());
    let count = match config.shards {
        _ if !cpus.is_empty() => cpus.len(),
        Some(shards) => shards.get(),
        None => machine.core_count().div_ceil(CORES_PER_SHARD),
    };
    if let Some(cpu) = cpus.iter().find(|cpu| !allowed.contains(cpu)) {
        warn!(cpu, "`shard_cpus` names a CPU that the daemon may not use, so it chooses its own");
        cpus.clear();
    }
    Ok(if cpus.is_empty() { topology::shard_cpus(machine, count, data) } else { cpus })
}

fn has_direct_io(store: &Store) -> bool {
    let probed = probe_direct(&store.catalog_path());
    probed
        .inspect_err(
            |error| warn!(%error, "the file system has no direct I/O; the `blocking` engine takes over"),
        )
        .is_ok()
}

/// Gives the engine that the shard got, and the channel that starts it.
///
/// Since Linux 6.14 rings count against the user's locked memory, so one ring does not promise the next.
fn prepare_shard(
    number: usize,
    cpu: usize,
    wanted: IoEngine,
    inbox: Inbox,
    lock: Arc<Lock>,
) -> io::Result<(IoEngine, Sender<Arc<Shared>>)> {
    let ((report, outcome), (start, started)) = (bounded(1), bounded::<Arc<Shared>>(1));
    thread::Builder::new().name(format!("shard-{number}")).spawn(move || {
        let prepare = || -> io::Result<(IoEngine, Box<dyn Engine>)> {
            match (wanted == IoEngine::IoUring).then(|| Ring::new(inbox.doorbell.clone(), lock.as_fd())) {
                Some(Ok(ring)) => return Ok((IoEngine::IoUring, Box::new(ring))),
                Some(Err(error)) => {
                    warn!(shard = number, %error, "io_uring is not to be had; the `blocking` engine takes over");
                }
                None => {}
            }
            Ok((IoEngine::Blocking, Box::new(Blocking::new(inbox.doorbell.clone())?)))
        };
        match prepare().and_then(|prepared| pin_this_thread(cpu).map(|()| prepared)) {
            Ok((kind, engine)) => {
                _ = report.send(Ok(kind));
                if let Ok(shared) = started.recv() {
                    let shard = Shard::new(number, cpu, engine, shared.sharded.clone(), Arc::new(shared.config().for_shards()));
shard_thread::run(number, shard, &inbox, &shared)
                }
            }
            Err(error) => _ = report.send(Err(error)),
        }
    })?;
    Ok((outcome.recv().expect("the thread reports once")?, start))
}
