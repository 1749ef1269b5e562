//! Making the kernel agree with the table.

use kernel_iface::cpu_mask::affinity;
use kernel_iface::process::{Process, is_gone};

use super::exclusive::{self, GENERATIONS_MAX};
use super::flow::{Flow, Grant};
use super::pin::{Pins, pin};
use super::table::FlowTable;

impl FlowTable {
    /// Puts a flow that is not in the table on its cores, and in the table.
    pub(super) fn seat(&mut self, mut flow: Flow) {
        self.enter_partition(&mut flow);
        self.pin(&flow, Some(&flow.grant.cpus));
        self.flows.insert(flow.grant.full_name(), flow);
    }

    /// Frees the threads of a flow that has left the table: for their process's other flow, or altogether.
    pub(super) fn unseat(&self, flow: &Flow) {
        let others = || self.flows.values().map(|it| &it.grant).filter(|it| it.process == flow.grant.process);
        let heir =
            others().find(|it| it.has_same_holder(&flow.grant)).or(others().find(|it| it.thread.is_none()));
        let cpus = heir.map_or(flow.grant.bounds.as_deref(), |heir| Some(&heir.cpus));
        self.pin(flow, cpus);
        self.move_descendants(&flow.process, &flow.grant, cpus);
    }

    /// A shell or a launcher does its work in children, which must not stay on cores that it has given up.
    pub(super) fn move_descendants(&self, process: &Process, former: &Grant, cpus: Option<&[usize]>) {
        if former.thread.is_none() {
            self.move_children(process, former, cpus, GENERATIONS_MAX);
        }
    }

    fn move_children(&self, parent: &Process, former: &Grant, cpus: Option<&[usize]>, generations: usize) {
        for child in parent.children_of_user(former.uid).take_while(|_| generations > 0) {
            let is_flow = self.flows.values().any(|flow| flow.process.task() == child.task());
            if !is_flow && affinity(child.task().id).is_ok_and(|current| former.covers(&current)) {
                // It may have ended meanwhile.
                _ = pin(&child, None, cpus, &[]);
                self.move_children(&child, former, cpus, generations - 1);
            }
        }
    }

    /// Where the kernel refuses a partition, the flow keeps its cores by affinity, and says why.
    fn enter_partition(&mut self, Flow { process, grant }: &mut Flow) {
        if grant.home_cgroup.is_none() || exclusive::is_in_force(grant) {
            return;
        }
        let pins = Pins::note(self.flows.values());
        if let Err(cause) = exclusive::enter(process, grant) {
            tracing::warn!(flow = %grant.flow, %cause, "cannot make a partition");
            exclusive::leave(grant);
            (grant.home_cgroup, grant.note) =
                (None, Some(format!("the kernel refused a partition: {cause}")));
            // Unsaved, the next start finds the partition missing and concludes the same.
            let _ = self.ledger.save(grant);
        }
        pins.restore();
    }

    pub(super) fn leave_partition(&self, grant: &Grant) {
        if grant.home_cgroup.is_some() {
            let pins = Pins::note(self.flows.values());
            exclusive::leave(grant);
            pins.restore();
        }
    }

    /// Threads that are flows of their own stay where they are.
    fn pin(&self, Flow { process, grant }: &Flow, cpus: Option<&[usize]>) {
        let siblings = self.flows.values().filter(|flow| flow.grant.process == grant.process);
        let threads = siblings.filter_map(|flow| flow.grant.thread);
        let spared: Vec<u32> =
            threads.filter(|it| process.has_thread(it.task.into())).map(|it| it.task.id).collect();
        match pin(process, grant.thread, cpus, &spared) {
            Err(error) if !is_gone(&error) => {
                tracing::warn!(flow = %grant.flow, %error, "cannot set affinity")
            }
            _ => {}
        }
    }
}
