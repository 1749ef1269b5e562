//! The flow table in the daemon: its methods, and a thread that notices when a flow's process ends.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use kernel_iface::process::Peer;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{getsockopt, sockopt};
use topology::Machine;

use super::config::Config;
use super::connection::Caller;
use crate::flows::FlowTable;
use crate::protocol::{Answer, FlowRegister, Status};

#[derive(Clone)]
pub struct Flows(Arc<Mutex<FlowTable>>);

impl Flows {
    pub fn start(data: &Path, machine: Machine, status: &Status) -> anyhow::Result<Self> {
        let table = FlowTable::open(data, machine, status.shards.iter().map(|shard| shard.cpu).collect())?;
        let exits = table.as_fd().try_clone_to_owned()?;
        let flows = Self(Arc::new(Mutex::new(table)));
        let watched = flows.clone();
        thread::Builder::new().name("flows".into()).spawn(move || {
            loop {
                // It fails only when a signal comes, and looking too often does no harm.
                _ = poll(&mut [PollFd::new(exits.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
                drop(watched.table());
            }
        })?;
        Ok(flows)
    }

    /// Without the flows whose processes have ended, so that a name is free as soon as `wait` returns.
    pub fn table(&self) -> MutexGuard<'_, FlowTable> {
        let mut table = self.0.lock().expect("a panic ends the process");
        table.reap();
        table
    }

    /// The NUMA node of the caller's flows, if they are all on one.
    pub fn node_of(&self, caller: &Caller) -> Option<usize> {
        let pid = getsockopt(&*caller.socket, sockopt::PeerCredentials).ok()?.pid();
        self.table().node_of(pid.unsigned_abs())
    }

    pub fn register(&self, caller: &Caller, params: &FlowRegister, config: &Config) -> Answer {
        let peer = Peer::of(caller.socket.as_fd(), caller.accepted);
        Ok(self.table().register(caller.uid, peer, params, &config.allowance_of(caller.uid))?.into())
    }
}
