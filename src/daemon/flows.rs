//! The flow table in the daemon: its methods, and a thread that notices when a flow's process ends.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use host::flows::{FlowTable, out_of_reach};
use kernel_iface::process::Peer;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use protocol::{
    Answer, Empty, FlowCards, FlowFence, FlowInfo, FlowMove, FlowPromote, FlowRegister, FlowRelease,
};
use protocol::{FlowReport, FlowSupervise, FullName};
use shard::{Caller, Event};
use topology::{Gpu, Machine};

use crate::mailbox::Responder;
use crate::shared::Shared;
use crate::supervision::{Supervision, own};

#[derive(Clone)]
pub struct Flows {
    table: Arc<Mutex<FlowTable>>,
    /// Locked after the table.
    supervision: Arc<Mutex<Supervision>>,
    shared: Arc<Shared>,
    gpus: Arc<[Gpu]>,
}

impl Flows {
    pub fn start(data: &Path, machine: Machine, shared: &Arc<Shared>) -> anyhow::Result<Self> {
        let (status, gpus) = (&shared.status, machine.gpus.as_slice().into());
        let table = FlowTable::open(data, machine, status.shards.iter().map(|shard| shard.cpu).collect())?;
        let exits = table.as_fd().try_clone_to_owned()?;
        let flows = Self {
            table: Arc::new(Mutex::new(table)),
            supervision: Arc::default(),
            shared: shared.clone(),
            gpus,
        };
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

    pub fn supervision(&self) -> MutexGuard<'_, Supervision> {
        self.supervision.lock().expect("a panic ends the process")
    }

    pub fn list(&self, uid: u32) -> protocol::Flows {
        let table = self.table();
        protocol::Flows { flows: table.list(uid), supervised: self.supervision().list(uid, &table) }
    }

    /// The NUMA node of the caller's flows, if they are all on one.
    pub fn node_of(&self, caller: &Caller) -> Option<usize> {
        self.table().node_of(caller.peer.pid)
    }

    /// Cards are checked by another process, and only a thread of a pool waits for that.
    pub fn register(&self, caller: Arc<Caller>, mut params: FlowRegister, responder: Responder) {
        let (flows, has_cards) = (self.clone(), params.cards.is_some());
        let register =
            move || match cards::checker::check(&mut params, &flows.shared.config().cards, &flows.gpus) {
                Ok(cards) => flows.shared.buffers.clone().whole_gpu(params.gpu.take(), move |gpu| {
                    responder.respond(
                        gpu.and_then(|gpu| flows.admit(&caller, FlowRegister { gpu, ..params }, cards)),
                    );
                }),
                Err(refusal) => responder.respond(Err(refusal)),
            };
        if has_cards { self.shared.task_pool.run(register) } else { register() }
    }

    pub fn relocate(&self, uid: u32, mut params: FlowMove, responder: Responder) {
        let flows = self.clone();
        self.shared.buffers.whole_gpu(params.gpu.take(), move |gpu| {
            let allowance_of = |uid| flows.shared.config().allowance_of(uid);
            let moved =
                gpu.and_then(|gpu| flows.table().relocate(uid, &FlowMove { gpu, ..params }, allowance_of));
            responder.respond(moved.map(Into::into));
        });
    }

    fn admit(&self, caller: &Caller, params: FlowRegister, cards: Option<FlowCards>) -> Answer {
        let config = self.shared.config();
        let peer = Peer::of(caller.socket.as_fd(), caller.peer.accepted);
        let mut table = self.table();
        if params.supervised.is_some() {
            self.supervision().check_room(caller.uid, config.allowance_of(caller.uid).most.flows)?;
        }
        if !params.takeover {
            self.supervision()
                .check_unsupervised(&FullName::parse(&params.flow, caller.uid), caller.peer.pid)?;
        }
        let flow =
            table.register(caller.uid, peer, &params, cards.as_ref(), &config.allowance_of(caller.uid))?;
        self.publish(&table);
        Ok(FlowInfo { cards: cards.map(Box::new), ..flow }.into())
    }

    pub fn release(&self, uid: u32, params: &FlowRelease) -> Answer {
        let mut table = self.table();
        table.release(uid, params)?;
        self.publish(&table);
        Ok(Empty {}.into())
    }

    pub fn supervise(&self, caller: &Caller, params: FlowSupervise) -> Answer {
        let process = Peer::of(caller.socket.as_fd(), caller.peer.accepted).and_then(Peer::process);
        let named = |report: FlowReport| own(caller.uid, &report.flow).map(|flow| (flow, report));
        let reports: Vec<_> = params.flows.into_iter().map(named).collect::<Result<_, _>>()?;
        let idle: Vec<_> =
            reports.iter().filter(|it| !it.1.state.keeps_cores()).map(|it| it.0.clone()).collect();
        let (mut table, flows_max) = (self.table(), self.shared.config().allowance_of(caller.uid).most.flows);
        let flows = self.supervision().supervise(process.map_err(out_of_reach)?, reports, flows_max)?;
        idle.iter().for_each(|flow| table.vacate(flow));
        Ok(protocol::Supervision { flows }.into())
    }

    pub fn promote(&self, uid: u32, params: &FlowPromote) -> Answer {
        let (name, mut table) = (own(uid, &params.flow)?, self.table());
        let flow = table.promote(&name, params.generation, &self.shared.config().allowance_of(name.user))?;
        // A mailbox must know its new holder before that can ask for mail.
        self.publish(&table);
        self.supervision().promote(&name, params.generation);
        self.publish(&table);
        Ok(flow.into())
    }

    pub fn fence(&self, uid: u32, params: &FlowFence) -> Answer {
        let (name, mut table) = (own(uid, &params.flow)?, self.table());
        self.supervision().fence(&name, params.generation);
        let deposed = table.depose(&name, params.generation);
        self.publish(&table);
        deposed.map(|()| Empty {}.into())
    }

    /// Under the table's lock and before any answer, so that every shard learns of each change, in order, before
    /// a request that follows from it.
    fn publish(&self, table: &FlowTable) {
        self.shared.set_instances(self.supervision().follow(table));
        let roster = Arc::new(table.roster());
        self.shared.shards.iter().for_each(|shard| shard.send(Event::Roster(roster.clone())));
        self.shared.set_roster(roster);
    }
}
