//! The flow table in the daemon: its methods, and a thread that notices when a flow's process ends.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use kernel_iface::process::Peer;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use topology::Machine;

use super::config::Config;
use super::connection::Caller;
use super::mailbox::Message;
use super::shared::Shared;
use crate::flows::FlowTable;
use crate::protocol::{Answer, Empty, FlowRegister, FlowRelease};

#[derive(Clone)]
pub struct Flows {
    table: Arc<Mutex<FlowTable>>,
    shared: Arc<Shared>,
}

impl Flows {
    pub fn start(data: &Path, machine: Machine, shared: &Arc<Shared>) -> anyhow::Result<Self> {
        let status = &shared.status;
        let table = FlowTable::open(data, machine, status.shards.iter().map(|shard| shard.cpu).collect())?;
        let exits = table.as_fd().try_clone_to_owned()?;
        let flows = Self { table: Arc::new(Mutex::new(table)), shared: shared.clone() };
        flows.publish(&flows.table());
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
        let mut table = self.table.lock().expect("a panic ends the process");
        if table.reap() {
            self.publish(&table);
        }
        table
    }

    /// The NUMA node of the caller's flows, if they are all on one.
    pub fn node_of(&self, caller: &Caller) -> Option<usize> {
        self.table().node_of(caller.peer.pid)
    }

    pub fn register(&self, caller: &Caller, params: &FlowRegister, config: &Config) -> Answer {
        let peer = Peer::of(caller.socket.as_fd(), caller.peer.accepted);
        let mut table = self.table();
        let flow = table.register(caller.uid, peer, params, &config.allowance_of(caller.uid))?;
        self.publish(&table);
        Ok(flow.into())
    }

    pub fn release(&self, uid: u32, params: &FlowRelease) -> Answer {
        let mut table = self.table();
        table.release(uid, params)?;
        self.publish(&table);
        Ok(Empty {}.into())
    }

    /// Under the table's lock and before any answer, so that every shard learns of each change, in order, before
    /// a request that follows from it.
    fn publish(&self, table: &FlowTable) {
        let roster = Arc::new(table.roster());
        self.shared.shards.iter().for_each(|shard| shard.send(Message::Roster(roster.clone())));
    }
}
