//! `flow.register`, `flow.move` and `flow.release`.
//!
//! Each decides, saves the decision, and only then acts on it. So a refusal changes nothing, and after a crash
//! no partition exists that the ledger does not know.

use std::io;

use kernel_iface::process::{Peer, Process, is_gone};
use protocol::ErrorKind::{BadState, Denied, Held, Limit, Unavailable};
use protocol::names::{ROOT_UID, no_such_flow};
use protocol::{Error, FlowCards, FlowInfo, FlowMove, FlowRegister, FlowRelease, FullName, Start, Text};
use topology::{CpuList, Machine};

use super::choose::Allowance;
use super::flow::{Flow, Grant, Kept, Thread, Wishes};
use super::table::FlowTable;
use super::{exclusive, pin};

/// Each costs a descriptor.
pub const FLOWS_MAX: usize = 8192;

impl FlowTable {
    pub fn register(
        &mut self,
        uid: u32,
        peer: io::Result<Peer>,
        request: &FlowRegister,
        cards: Option<&FlowCards>,
        allowance: &Allowance,
    ) -> Result<FlowInfo, Error> {
        let name = self.resolve(uid, &request.flow);
        if name.user != uid {
            let kind = if request.takeover { Denied } else { Held };
            return Err(kind.because(format_args!(
                "flow {name} belongs to user {}; for one of your own, name it {}",
                name.user,
                name.of(uid)
            )));
        }
        let (process, mut grant) = self.applicant(&name, peer, request)?;
        grant.cards = cards.map(|cards| FlowCards { settings: Default::default(), ..cards.clone() });
        self.check_one_fingerprint(&grant)?;
        if grant.is_standby() {
            return self.stand_by(process, grant, allowance);
        }
        match self.flows.get(&name).map(|flow| &flow.grant) {
            None => self.check_room()?,
            Some(held) if held.process != grant.process && !request.takeover => {
                let (flow, pid) = (&held.flow, held.process.id);
                return Err(Held
                    .because(format_args!("flow {flow} is held by process {pid}; `takeover` replaces it")));
            }
            Some(held) => {
                // A repeat, after a lost reply say, gets the same answer.
                if held.has_same_holder(&grant)
                    && (&held.wishes, &held.cards) == (&grant.wishes, &grant.cards)
                {
                    let held = self.flows.remove(&name).expect("it was just found");
                    return Ok(self.seated(uid, held));
                }
                if held.has_same_holder(&grant) {
                    (grant.generation, grant.kept) = (held.generation, held.kept);
                }
            }
        }

        let tid = pin::thread_id(&process, grant.thread).map_err(out_of_reach)?;
        let former = self.lift(&name);
        let planned = self.bound(&process, tid, &mut grant, former.as_ref()).and_then(|allowed| {
            let allowed = self.prefer_seat(&grant, None, allowed);
            self.plan(&process, &mut grant, &allowed, None, allowance)
        });
        match (planned, former) {
            (Ok(()), former) => {
                former.inspect(|former| self.unseat(former));
                Ok(self.seated(uid, Flow { process, grant }))
            }
            (Err(refusal), former) => {
                former.into_iter().for_each(|former| self.put_back(former));
                Err(refusal)
            }
        }
    }

    /// `allowance_of` gives the allowance of the flow's user, who need not be the caller.
    pub fn relocate(
        &mut self,
        uid: u32,
        request: &FlowMove,
        allowance_of: impl Fn(u32) -> Allowance,
    ) -> Result<FlowInfo, Error> {
        let request = FlowMove { near: self.neighbour(uid, request.near.as_ref()), ..request.clone() };
        let mut flow = self.lift_own(uid, &self.resolve(uid, &request.flow))?;
        match self.plan_move(&flow, &request, &allowance_of(flow.grant.uid)) {
            Ok(grant) => {
                let former = std::mem::replace(&mut flow.grant, grant);
                self.move_descendants(&flow.process, &former, Some(&flow.grant.cpus));
                Ok(self.seated(uid, flow))
            }
            Err(refusal) => {
                self.put_back(flow);
                Err(refusal)
            }
        }
    }

    pub fn release(&mut self, uid: u32, request: &FlowRelease) -> Result<(), Error> {
        let name = &self.resolve(uid, &request.flow);
        if let (Some(Flow { grant, .. }), Some(meant)) = (self.flows.get(name), request.generation)
            && grant.generation != meant
        {
            let now = grant.generation;
            return Err(BadState.because(format_args!("flow {name} is at generation {now}, not {meant}")));
        }
        let flow = self.lift_own(uid, name)?;
        if let Err(cause) = self.ledger.release(name) {
            self.put_back(flow);
            return Err(unsaved(cause));
        }
        tracing::info!(flow = %name.name, uid = name.user, generation = flow.grant.generation, "flow released");
        self.unseat(&flow);
        Ok(())
    }

    pub(super) fn check_room(&self) -> Result<(), Error> {
        if self.flows.len() < FLOWS_MAX {
            return Ok(());
        }
        Err(Limit.because(format_args!("the daemon already has its limit of {FLOWS_MAX} flows")))
    }

    /// Begins to watch an applicant, and gives the CPUs that it may have.
    pub(super) fn bound(
        &self,
        process: &Process,
        tid: u32,
        grant: &mut Grant,
        former: Option<&Flow>,
    ) -> Result<Vec<usize>, Error> {
        let lineage: Vec<u32> = process.lineage().collect();
        let kin =
            former.into_iter().chain(self.flows.values()).filter(|it| lineage.contains(&it.grant.process.id));
        let reach = pin::reach(tid, kin).map_err(out_of_reach)?;
        self.watch(process).map_err(out_of_reach)?;
        grant.bounds = reach.bounds;
        Ok(reach.cpus)
    }

    /// A connection says which process made it, and not which thread.
    fn check_one_fingerprint(&self, grant: &Grant) -> Result<(), Error> {
        let Some(cards) = &grant.cards else { return Ok(()) };
        let differs = |other: &&Grant| {
            (other.process == grant.process && other.flow != grant.flow)
                && other.cards.as_ref().is_some_and(|theirs| theirs.fingerprint != cards.fingerprint)
        };
        self.flows.values().map(|flow| &flow.grant).find(differs).map_or(Ok(()), |other| {
            Err(BadState
                .because(format_args!("this process already runs under other cards, as flow {}", other.flow)))
        })
    }

    /// The caller's process, and its grant as yet without cores.
    fn applicant(
        &self,
        name: &FullName,
        peer: io::Result<Peer>,
        request: &FlowRegister,
    ) -> Result<(Process, Grant), Error> {
        let pid_space = self.pid_space.clone().map_err(|cause| out_of_reach(io::Error::other(cause)))?;
        let process = peer.and_then(Peer::process).map_err(out_of_reach)?;
        let thread = |tid| match process.thread_known_as(tid).map_err(out_of_reach)? {
            Some(task) => Ok(Thread { task: task.into(), known_as: tid }),
            None => Err(Denied.because(format_args!("tid {tid} is not a thread of the calling process"))),
        };
        let kept = |start| -> io::Result<Kept> {
            let keeper = process.parent()?;
            let supervisor = keeper.parent()?.task().into();
            Ok(Kept { keeper: keeper.task().into(), supervisor, is_standby: start == Start::Standby })
        };
        let mut grant = Grant {
            flow: name.name.clone(),
            generation: self.next_generation(name),
            uid: name.user,
            pid_space,
            process: process.task().into(),
            thread: request.tid.map(thread).transpose()?,
            wishes: Wishes { near: self.neighbour(name.user, request.near.as_ref()), ..request.into() },
            bounds: None,
            cpus: Vec::new(),
            numa_nodes: Vec::new(),
            home_cgroup: None,
            note: None,
            cards: None,
            kept: request.supervised.map(kept).transpose().map_err(out_of_reach)?,
        };
        // A flow must be able to come back after its neighbour has finished.
        let has_ended =
            |near: &str| self.ledger.knows(&FullName::parse(near, 0)) && self.floor().cpus_of(near).is_none();
        grant.wishes.near.take_if(|near| grant.kept.is_some() && has_ended(near));
        Ok((process, grant))
    }

    /// Spelt in full, so that it means the same to whoever places the flow.
    fn neighbour(&self, caller: u32, near: Option<&Text>) -> Option<Text> {
        near.map(|near| self.resolve(caller, near).to_text())
    }

    fn plan_move(&mut self, flow: &Flow, request: &FlowMove, allowance: &Allowance) -> Result<Grant, Error> {
        let tid = pin::thread_id(&flow.process, flow.grant.thread).map_err(out_of_reach)?;
        let mut allowed = pin::within_cpuset(tid, flow.grant.bounds.as_deref()).map_err(out_of_reach)?;
        let mut grant = flow.grant.clone();
        if let Some(cpus) = &request.cpus {
            allowed = self.whole_cores(cpus, &allowed)?;
            grant.wishes.cores = self.machine.cores_of(&allowed).count();
        }
        let wishes = &mut grant.wishes;
        wishes.cores = request.cores.unwrap_or(wishes.cores);
        wishes.prefer = request.prefer.unwrap_or(wishes.prefer);
        wishes.gpu = request.gpu.clone().or(wishes.gpu.take().filter(|_| request.near.is_none()));
        wishes.near = request.near.clone();

        // Memory does not move with a flow, so with nowhere else to go it stays close.
        let aimless = request.near.is_none() && request.gpu.is_none() && request.prefer.is_none();
        if aimless && request.cores.is_none() && request.cpus.is_none() {
            allowed.retain(|cpu| !flow.grant.cpus.contains(cpu));
        }
        self.plan(&flow.process, &mut grant, &allowed, aimless.then_some(&flow.grant), allowance)?;
        Ok(grant)
    }

    /// The allowed CPUs of the cores that `cpus` are on.
    fn whole_cores(&self, cpus: &[usize], allowed: &[usize]) -> Result<Vec<usize>, Error> {
        if let Some(cpu) = cpus.iter().find(|cpu| allowed.binary_search(cpu).is_err()) {
            return Err(
                Limit.because(format_args!("CPU {cpu} is not among the flow's, {}", CpuList(allowed)))
            );
        }
        let mut cpus = cpus.to_vec();
        cpus.sort_unstable();
        let cores = self.machine.cores_of(&cpus).flat_map(|core| &core.cpus);
        let mut whole: Vec<usize> = cores.copied().filter(|cpu| allowed.binary_search(cpu).is_ok()).collect();
        whole.sort_unstable();
        Ok(whole)
    }

    /// Gives `grant` its cores, memory and enforcement, and saves it.
    pub(super) fn plan(
        &mut self,
        process: &Process,
        grant: &mut Grant,
        allowed: &[usize],
        near: Option<&Grant>,
        allowance: &Allowance,
    ) -> Result<(), Error> {
        let known = self.machine.cpus();
        if allowed.iter().any(|cpu| known.binary_search(cpu).is_err()) {
            // A CPU has come online.
            self.machine = Machine::discover_whole().map_err(|cause| Unavailable.because(cause))?;
        }
        let floor = self.floor_without(&grant.full_name());
        let placement = floor.choose(&grant.wishes, allowed, near)?;
        floor.check_quota(grant, allowance.most)?;
        let nodes = process.allowed_nodes().unwrap_or_default();
        grant.numa_nodes = self.machine.nearest_memory(&placement.numa_nodes, &nodes);
        grant.cpus = placement.cpus;
        if grant.wishes.exclusive {
            let on_shard = self.shard_cpus.iter().any(|cpu| grant.cpus.contains(cpu));
            let home = exclusive::home(process, grant, allowance.partitions, on_shard);
            (grant.home_cgroup, grant.note) = (home.clone().ok(), home.err());
        }
        self.ledger.save(grant).map_err(unsaved)?;
        self.seats.remove(&grant.full_name());
        let (flow, cpus) = (&grant.flow, CpuList(&grant.cpus));
        tracing::info!(%flow, generation = grant.generation, uid = grant.uid, pid = grant.process.id, %cpus, "flow placed");
        Ok(())
    }

    /// Takes a flow out of the table and its partition, so that its cores can be given again.
    pub(super) fn lift(&mut self, name: &FullName) -> Option<Flow> {
        self.flows.remove(name).inspect(|flow| self.leave_partition(&flow.grant))
    }

    fn lift_own(&mut self, uid: u32, name: &FullName) -> Result<Flow, Error> {
        self.flows.get(name).map(|flow| check_owner(uid, &flow.grant)).transpose()?;
        self.lift(name).ok_or_else(|| no_such_flow(name, &self.flows))
    }

    pub(super) fn put_back(&mut self, flow: Flow) {
        match flow.grant.home_cgroup {
            Some(_) => self.seat(flow),
            None => drop(self.flows.insert(flow.grant.full_name(), flow)),
        }
    }

    pub(super) fn seated(&mut self, caller: u32, flow: Flow) -> FlowInfo {
        let name = flow.grant.full_name();
        self.seat(flow);
        self.describe(caller, &name, &self.floor().occupancy())
    }
}

fn check_owner(uid: u32, grant: &Grant) -> Result<(), Error> {
    if uid == ROOT_UID || uid == grant.uid {
        return Ok(());
    }
    Err(Denied.because(format_args!("flow {} belongs to user {}", grant.flow, grant.uid)))
}

pub fn out_of_reach(cause: io::Error) -> Error {
    match cause.kind() {
        _ if is_gone(&cause) => {
            BadState.because("the process or thread has ended, or the daemon cannot see it")
        }
        io::ErrorKind::PermissionDenied => {
            Denied.because("the daemon may not pin this process: it needs CAP_SYS_NICE for another user's")
        }
        io::ErrorKind::Other => Denied.because(format_args!("the daemon cannot pin this process: {cause}")),
        _ => Unavailable.because(format_args!("the daemon cannot pin this process: {cause}")),
    }
}

pub(super) fn unsaved(cause: impl std::fmt::Display) -> Error {
    Unavailable.because(format_args!("cannot save the flow: {cause}"))
}
