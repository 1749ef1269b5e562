//! One flow: who holds it, what it asked for, and what it got.

use kernel_iface::process::{Process, Task};
use protocol::{Enforcement, FlowCards, FlowInfo, FlowRegister, FullName, Prefer, Text};
use serde::{Deserialize, Serialize};
use topology::Occupancy;

#[derive(Debug)]
pub struct Flow {
    pub process: Process,
    pub grant: Grant,
}

/// All of a flow that outlives the daemon.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub flow: Text,
    pub generation: u64,
    pub uid: u32,
    /// The boot and pid namespace in which `process` and `thread` have their meaning.
    pub pid_space: String,
    pub process: TaskId,
    pub thread: Option<Thread>,
    pub wishes: Wishes,
    /// The affinity that its holder had by itself; `None` for the whole cpuset.
    pub bounds: Option<Vec<usize>>,
    pub cpus: Vec<usize>,
    pub numa_nodes: Vec<usize>,
    /// While it is in a partition, the cgroup that it came from.
    pub home_cgroup: Option<String>,
    /// Why an exclusive flow has no partition.
    pub note: Option<String>,
    /// Without their settings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cards: Option<FlowCards>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept: Option<Kept>,
}

/// Who is above a supervised flow's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kept {
    /// Its parent, which adopts its orphans, so that all below the keeper is the flow's.
    pub keeper: TaskId,
    pub supervisor: TaskId,
    /// It waits for the name, and its `cpus` are only lent to it.
    pub is_standby: bool,
}

/// A [`Task`] as it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskId {
    pub id: u32,
    pub started: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thread {
    pub task: TaskId,
    /// Its number in its own pid namespace.
    pub known_as: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wishes {
    pub cores: usize,
    pub exclusive: bool,
    pub near: Option<Text>,
    pub gpu: Option<Text>,
    pub prefer: Prefer,
}

pub fn standby_name(flow: &FullName, generation: u64) -> FullName {
    FullName { name: format!("{}~{generation}", flow.name).into(), user: flow.user }
}

impl From<&FlowRegister> for Wishes {
    fn from(request: &FlowRegister) -> Self {
        Wishes {
            cores: request.cores.unwrap_or(1),
            exclusive: request.exclusive,
            near: request.near.clone(),
            gpu: request.gpu.clone(),
            prefer: request.prefer,
        }
    }
}

impl From<Task> for TaskId {
    fn from(Task { id, started }: Task) -> Self {
        TaskId { id, started }
    }
}

impl From<TaskId> for Task {
    fn from(TaskId { id, started }: TaskId) -> Self {
        Task { id, started }
    }
}

impl Grant {
    /// What the table and the ledger know it by. No client can spell a standby's.
    pub fn full_name(&self) -> FullName {
        if self.is_standby() { standby_name(&self.flow_name(), self.generation) } else { self.flow_name() }
    }

    pub fn flow_name(&self) -> FullName {
        FullName { name: self.flow.clone(), user: self.uid }
    }

    pub fn is_standby(&self) -> bool {
        self.kept.is_some_and(|kept| kept.is_standby)
    }

    pub fn covers(&self, cpus: &[usize]) -> bool {
        cpus.iter().all(|cpu| self.cpus.binary_search(cpu).is_ok())
    }

    pub fn has_same_holder(&self, other: &Grant) -> bool {
        (self.process, self.thread) == (other.process, other.thread)
    }

    pub fn info(&self, spelling: Text, occupancy: &Occupancy) -> FlowInfo {
        FlowInfo {
            flow: spelling,
            generation: self.generation,
            uid: self.uid,
            pid: self.process.id,
            tid: self.thread.map(|thread| thread.known_as),
            cores: self.wishes.cores,
            cpus: self.cpus.clone(),
            numa_nodes: self.numa_nodes.clone(),
            exclusive: self.wishes.exclusive,
            shared: self.cpus.iter().any(|&cpu| occupancy.flows_on(cpu) > 1),
            enforcement: match self.home_cgroup {
                Some(_) => Enforcement::Partition,
                None => Enforcement::Affinity,
            },
            note: self.note.clone(),
            cards: self.cards.clone().map(Box::new),
        }
    }
}
