//! Who supervises which flows, and the instances of those flows' commands.
//!
//! The daemon starts and ends no process. It tells a supervisor what each instance does, and promotes and fences them
//! as it is told. None of this is stored: instances are found again from the flows, and supervisors report again.

use std::collections::BTreeMap;
use std::sync::Arc;

use host::flows::{FLOWS_MAX, FlowTable, Grant};
use kernel_iface::process::{Process, Task, has_ended, lineage};
use protocol::ErrorKind::{Denied, Held, Limit, NotFound, Unavailable};
use protocol::names::ROOT_UID;
use protocol::{Error, FlowReport, FlowRestart, FullName, Observed, Restarted, Supervised};
use shard::Instance;

struct Kept {
    uid: u32,
    generation: u64,
    keeper: Process,
    supervisor: Task,
    instance: Arc<Instance>,
}

/// By their keepers' pids. The acceptor has a copy, so that it never waits for the flows' lock.
#[derive(Clone, Default)]
pub struct Instances(BTreeMap<u32, Arc<Kept>>);

impl Instances {
    /// That of the nearest keeper above a process. Only users who have one pay for the walk.
    pub fn of(&self, uid: u32, pid: u32) -> Option<Arc<Instance>> {
        self.0.values().find(|kept| kept.uid == uid)?;
        let is_above = |kept: &&Arc<Kept>| kept.uid == uid && kept.keeper.is_alive();
        lineage(pid).find_map(|pid| self.0.get(&pid).filter(is_above)).map(|kept| kept.instance.clone())
    }
}

struct Entry {
    supervisor: Arc<Process>,
    report: FlowReport,
    /// The ticket of a handoff that is asked for, and not over.
    restart: Option<u64>,
}

#[derive(Default)]
pub struct Supervision {
    instances: BTreeMap<FullName, Vec<Arc<Kept>>>,
    flows: BTreeMap<FullName, Entry>,
}

impl Supervision {
    /// Takes in the supervised flows and standbys that are new in the table.
    pub fn follow(&mut self, table: &FlowTable) -> Instances {
        self.prune();
        table.grants().for_each(|grant| _ = self.adopt(grant));
        Instances(
            self.instances.values().flatten().map(|kept| (kept.keeper.task().id, kept.clone())).collect(),
        )
    }

    fn adopt(&mut self, grant: &Grant) -> Option<()> {
        let (kept, flow) = (grant.kept?, grant.flow_name());
        if self.of_flow(&flow).any(|it| it.keeper.task() == kept.keeper.into()) {
            return None;
        }
        let keeper = Process::find(kept.keeper.into()).ok()??;
        let sibling = self.of_flow(&flow).next().map(|sibling| &*sibling.instance);
        let instance = Arc::new(Instance::new(kept.is_standby, sibling));
        let (generation, supervisor) = (grant.generation, kept.supervisor.into());
        let siblings = self.instances.entry(flow).or_default();
        siblings.push(Arc::new(Kept { uid: grant.uid, generation, keeper, supervisor, instance }));
        Some(())
    }

    fn of_flow(&self, flow: &FullName) -> impl Iterator<Item = &Kept> + use<'_> {
        self.instances.get(flow).into_iter().flatten().map(|kept| &**kept)
    }

    /// Forgets supervisors that have ended, and what is left of their instances once that has ended too.
    fn prune(&mut self) {
        self.flows.retain(|_, entry| entry.supervisor.is_alive());
        self.instances.retain(|flow, instances| {
            instances.retain(|kept| self.flows.contains_key(flow) || kept.keeper.is_alive());
            !instances.is_empty()
        });
    }

    /// Each instance costs a descriptor, also once its flow has ended. `flows_max` is the user's quota.
    pub fn check_room(&self, uid: u32, flows_max: u64) -> Result<(), Error> {
        let most = 2 * flows_max.min(FLOWS_MAX as u64);
        if self.instances.values().flatten().filter(|kept| kept.uid == uid).count() as u64 >= most {
            return Err(
                Limit.because(format_args!("user {uid} has {most} supervised commands that have not ended"))
            );
        }
        Ok(())
    }

    /// All or none of the names. `flows_max` is the user's quota.
    pub fn supervise(
        &mut self,
        supervisor: Process,
        reports: Vec<(FullName, FlowReport)>,
        flows_max: u64,
    ) -> Result<Vec<Observed>, Error> {
        self.prune();
        reports.iter().try_for_each(|(flow, _)| self.check_free(flow, supervisor.task()))?;
        if let new @ [(first, _), ..] =
            &reports.iter().filter(|it| !self.flows.contains_key(&it.0)).collect::<Vec<_>>()[..]
        {
            let wanted = self.flows.keys().filter(|flow| flow.user == first.user).count() + new.len();
            if wanted as u64 > flows_max || self.flows.len() + new.len() > FLOWS_MAX {
                return Err(Limit.because(format_args!(
                    "user {} would supervise {wanted} flows, past `quota.flows` in the config or the daemon's {FLOWS_MAX}",
                    first.user
                )));
            }
        }
        let supervisor = Arc::new(supervisor);
        let observe = |(flow, report): (FullName, FlowReport)| {
            let is_open = |ticket: &u64| report.handoff.as_ref().is_none_or(|it| it.ticket != *ticket);
            let restart = self.flows.get(&flow).and_then(|entry| entry.restart).filter(is_open);
            let mut instances = Vec::new();
            // One that has ended is shown a last time, since its supervisor asks how far it got.
            self.instances.entry(flow.clone()).or_default().retain(|kept| {
                let is_alive = kept.keeper.is_alive();
                instances.push(kept.instance.describe(kept.keeper.task().id, kept.generation));
                if !is_alive {
                    kept.instance.fence();
                }
                is_alive
            });
            self.flows.insert(flow, Entry { supervisor: supervisor.clone(), report, restart });
            Observed { instances, restart }
        };
        Ok(reports.into_iter().map(observe).collect())
    }

    fn check_free(&self, flow: &FullName, supervisor: Task) -> Result<(), Error> {
        let known = self.flows.get(flow).map(|entry| entry.supervisor.task());
        // After a restart of the daemon, only its instances tell of a supervisor.
        let keeping = self.of_flow(flow).filter(|kept| kept.keeper.is_alive() && !kept.instance.is_fenced());
        match known.into_iter().chain(keeping.map(|kept| kept.supervisor)).find(|&it| it != supervisor) {
            None => Ok(()),
            Some(other) if has_ended(other.id, other.started) => Err(Unavailable.because(format_args!(
                "the processes of flow {}'s last supervisor have not ended yet",
                flow.name
            ))),
            Some(other) => Err(held(flow, other)),
        }
    }

    /// Between two of its processes, a supervised flow's name is not for others to take.
    pub fn check_unsupervised(&self, flow: &FullName, pid: u32) -> Result<(), Error> {
        let supervisor = self.flows.get(flow).map(|entry| &entry.supervisor).filter(|it| it.is_alive());
        match supervisor.map(|it| it.task()) {
            Some(supervisor) if !lineage(pid).any(|above| above == supervisor.id) => {
                Err(held(flow, supervisor))
            }
            _ => Ok(()),
        }
    }

    /// The order matters: at no moment may both of them commit.
    pub fn promote(&self, flow: &FullName, generation: u64) {
        let instances = || self.of_flow(flow);
        instances().filter(|kept| kept.generation < generation).for_each(|kept| kept.instance.fence());
        instances().filter(|kept| kept.generation == generation).for_each(|kept| kept.instance.promote());
    }

    pub fn fence(&self, flow: &FullName, generation: u64) {
        let instances = self.of_flow(flow).filter(|kept| kept.generation == generation);
        instances.for_each(|kept| kept.instance.fence());
    }

    pub fn restart(&mut self, uid: u32, request: &FlowRestart) -> Result<Restarted, Error> {
        self.prune();
        let flow = own(uid, &request.flow)?;
        let entry = self.flows.get_mut(&flow).ok_or_else(|| {
            NotFound.because(format_args!(
                "no supervisor runs flow {}; `smpdc flow list` shows those of `smpdc up` and `smpdc run --restart`",
                request.flow
            ))
        })?;
        if let Some(handoff) = entry.report.handoff.as_ref().filter(|it| it.ticket == request.ticket) {
            return Ok(Restarted { done: true, error: handoff.error.clone() });
        }
        entry.restart.get_or_insert(request.ticket);
        Ok(Restarted { done: false, error: None })
    }

    pub fn list(&mut self, caller: u32, table: &FlowTable) -> Vec<Supervised> {
        self.prune();
        let describe = |(flow, entry): (&FullName, &Entry)| Supervised {
            uid: flow.user,
            supervisor: entry.supervisor.task().id,
            report: FlowReport { flow: table.spell(caller, flow), handoff: None, ..entry.report.clone() },
        };
        self.flows.iter().map(describe).collect()
    }
}

/// The flow that `spelling` names, if it is the user's own or the user is root.
pub fn own(uid: u32, spelling: &str) -> Result<FullName, Error> {
    let flow = FullName::parse(spelling, uid);
    if uid == ROOT_UID || uid == flow.user {
        return Ok(flow);
    }
    Err(Denied.because(format_args!("flow {} belongs to user {}", flow.name, flow.user)))
}

fn held(flow: &FullName, supervisor: Task) -> Error {
    Held.because(format_args!(
        "flow {} already runs under the supervisor with pid {}; stop that one, or use `smpdc flow restart {0}`",
        flow.name, supervisor.id
    ))
}
