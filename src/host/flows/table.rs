//! The table of live flows: finding them again after a restart, and noticing when they end.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use anyhow::Context;
use itertools::Itertools;
use kernel_iface::process::{Process, pid_space};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::unistd::geteuid;
use protocol::names::Scope;
use protocol::{FlowInfo, FullName, Text, Topology};
use smpdc_core::{Member, PidSpace, Roster, Stamp};
use topology::{Machine, Occupancy};
use xxhash_rust::xxh3::xxh3_64;

use super::choose::{Floor, Holdings};
use super::flow::{Flow, Grant};
use super::ledger::Ledger;
use super::{exclusive, pin};

pub struct FlowTable {
    /// Every online CPU: what limits a flow is its own cpuset, not the daemon's.
    pub(super) machine: Machine,
    pub(super) shard_cpus: Vec<usize>,
    pub(super) flows: BTreeMap<FullName, Flow>,
    /// What supervised flows had when their processes ended. Each is kept for as long as its supervisor lives.
    pub(super) seats: BTreeMap<FullName, (Grant, Process)>,
    pub(super) ledger: Ledger,
    /// Or why processes cannot be told apart here.
    pub(super) pid_space: Result<String, String>,
    /// Holds every flow's pidfd.
    exits: Epoll,
}

impl FlowTable {
    /// Of every flow that there ever was.
    pub fn highest_generation(&self) -> u64 {
        self.ledger.highest_generation()
    }

    /// Takes up the flows whose processes still live. They keep their cores, whatever has become of those.
    pub fn open(data: &Path, machine: Machine, shard_cpus: Vec<usize>) -> anyhow::Result<FlowTable> {
        let (ledger, grants) = Ledger::open_for_writing(data)?;
        let mut table = FlowTable {
            machine,
            shard_cpus,
            flows: BTreeMap::new(),
            seats: BTreeMap::new(),
            ledger,
            pid_space: pid_space().map_err(|cause| cause.to_string()),
            exits: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
        };
        let mut ended = Vec::new();
        // Holders come first, so that one that was a standby is known.
        for mut grant in grants.into_iter().sorted_by_key(Grant::is_standby) {
            let is_foreign = table.pid_space.as_ref() != Ok(&grant.pid_space);
            if grant.is_standby() && (is_foreign || table.is_promoted(&grant)) {
                table.ledger.discard(&grant.full_name());
                continue;
            }
            if is_foreign {
                table.ledger.end(&grant.full_name());
                continue;
            }
            let found = Process::find(grant.process.into());
            let Some(process) = found.with_context(|| format!("cannot look for flow {}", grant.flow))? else {
                ended.push(grant);
                continue;
            };
            if grant.home_cgroup.is_some() && !exclusive::is_in_force(&grant) {
                exclusive::leave(&grant);
                (grant.home_cgroup, grant.note) = (None, Some("its partition was lost in a restart".into()));
            }
            table.watch(&process)?;
            table.flows.insert(grant.full_name(), Flow { process, grant });
        }
        ended.iter().for_each(|grant| table.add_tombstone(grant));
        Ok(table)
    }

    /// Ends the flows whose processes have ended, and says whether there were any.
    pub fn reap(&mut self) -> bool {
        let before = self.flows.len();
        let mut events = [EpollEvent::empty(); 64];
        while let Ok(count @ 1..) = self.exits.wait(&mut events, EpollTimeout::ZERO) {
            let pids: BTreeSet<u64> = events[..count].iter().map(EpollEvent::data).collect();
            let ended = |_: &FullName, flow: &mut Flow| {
                pids.contains(&flow.grant.process.id.into()) && !flow.process.is_alive()
            };
            for (_, Flow { grant, .. }) in self.flows.extract_if(.., ended).collect::<Vec<_>>() {
                tracing::info!(flow = %grant.flow, generation = grant.generation, "flow ended with its process");
                self.add_tombstone(&grant);
            }
        }
        self.seats.retain(|_, (_, supervisor)| supervisor.is_alive());
        self.flows.len() < before
    }

    pub fn roster(&self) -> Roster {
        let member = |grant: &Grant| Member {
            generation: grant.generation,
            uid: grant.uid,
            process: (grant.process.id, grant.process.started),
            thread: grant.thread.map(|thread| (thread.task.id, thread.task.started)),
        };
        let stamp = |Flow { grant, .. }: &Flow| {
            let fingerprint = grant.cards.as_ref()?.fingerprint.clone();
            Some((grant.process.id, Stamp { uid: grant.uid, started: grant.process.started, fingerprint }))
        };
        Roster {
            members: self.holders().map(|grant| (grant.full_name(), member(grant))).collect(),
            stamps: self.flows.values().filter_map(stamp).collect(),
            daemon_user: geteuid().as_raw(),
            pid_space: self.pid_space.as_ref().ok().and_then(|text| {
                let (boot, namespace) = text.split_once(' ')?;
                Some(PidSpace { boot: xxh3_64(boot.as_bytes()), namespace: namespace.parse().ok()? })
            }),
        }
    }

    /// Of flows and standbys.
    pub fn grants(&self) -> impl Iterator<Item = &Grant> {
        self.flows.values().map(|flow| &flow.grant)
    }

    fn holders(&self) -> impl Iterator<Item = &Grant> {
        self.grants().filter(|grant| !grant.is_standby())
    }

    fn is_promoted(&self, standby: &Grant) -> bool {
        self.flows.get(&standby.flow_name()).is_some_and(|flow| flow.grant.has_same_holder(standby))
    }

    pub fn holdings(&self, uid: u32) -> Holdings {
        self.floor().holdings(uid)
    }

    /// The NUMA node of a process's flows, if they are all on one.
    pub fn node_of(&self, pid: u32) -> Option<usize> {
        let grants = self.flows.values().map(|flow| &flow.grant).filter(|grant| grant.process.id == pid);
        grants.flat_map(|grant| &grant.numa_nodes).copied().all_equal_value().ok()
    }

    pub fn list(&self, caller: u32) -> Vec<FlowInfo> {
        let occupancy = self.floor().occupancy();
        self.holders().map(|grant| self.describe(caller, &grant.full_name(), &occupancy)).collect()
    }

    pub(super) fn describe(&self, caller: u32, name: &FullName, occupancy: &Occupancy) -> FlowInfo {
        let grant = &self.flows[name].grant;
        let mut info = grant.info(self.spell(caller, &grant.flow_name()), occupancy);
        info.shared &= !grant.is_standby();
        info
    }

    /// As `caller` would have to, were it registered.
    pub fn spell(&self, caller: u32, flow: &FullName) -> Text {
        scope(caller).spell(flow, |name| name == flow || self.flows.contains_key(name))
    }

    /// The flow that `spelling` means to `caller`, whether or not it is registered.
    pub(super) fn resolve(&self, caller: u32, spelling: &str) -> FullName {
        scope(caller).resolve(spelling, |name| self.flows.contains_key(name))
    }

    /// What the daemon's cpuset allows, with the cores that partitions have taken out of it.
    pub fn topology(&self) -> Topology {
        let this_thread = nix::unistd::gettid().as_raw().unsigned_abs();
        let mut cpus = pin::within_cpuset(this_thread, None).unwrap_or_else(|_| self.machine.cpus());
        cpus.extend(self.flows.values().flat_map(|flow| &flow.grant.cpus));
        cpus.sort_unstable();
        Topology { tree: serde_json::json!(self.machine.restricted(&cpus).tree()) }
    }

    pub(super) fn floor(&self) -> Floor<'_> {
        let grants = self.grants().chain(self.seats.values().map(|(grant, _)| grant)).collect();
        Floor { machine: &self.machine, shard_cpus: &self.shard_cpus, grants }
    }

    /// As it would be once `flow` has given up its cores.
    pub(super) fn floor_without(&self, flow: &FullName) -> Floor<'_> {
        let mut floor = self.floor();
        floor.grants.retain(|grant| grant.full_name() != *flow);
        floor
    }

    /// The watch ends when the process is dropped.
    pub(super) fn watch(&self, process: &Process) -> io::Result<()> {
        let event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, process.task().id.into());
        Ok(self.exits.add(process, event)?)
    }

    pub(super) fn add_tombstone(&mut self, grant: &Grant) {
        if grant.is_standby() {
            return self.ledger.discard(&grant.full_name());
        }
        self.leave_partition(grant);
        self.ledger.end(&grant.full_name());
        self.keep_seat(grant);
    }
}

fn scope(caller: u32) -> Scope {
    Scope { caller, daemon_user: geteuid().as_raw() }
}

/// Readable when there is something to [`FlowTable::reap`].
impl AsFd for FlowTable {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.exits.0.as_fd()
    }
}
