//! How a supervised flow's name and cores pass from one process to the next.
//!
//! A standby is in the table like a flow, under a name of its own. It gets its generation when it starts, because its
//! command is told that then, so a standby can only succeed a holder that started before it.

use kernel_iface::process::Process;
use protocol::ErrorKind::BadState;
use protocol::{Error, FlowInfo, FullName};

use super::choose::Allowance;
use super::flow::{Flow, Grant, Kept, Wishes, standby_name};
use super::pin;
use super::requests::{out_of_reach, unsaved};
use super::table::FlowTable;

impl FlowTable {
    /// Gives a standby the flow's name and cores in one step. A repeat gets the same answer.
    pub fn promote(
        &mut self,
        name: &FullName,
        generation: u64,
        allowance: &Allowance,
    ) -> Result<FlowInfo, Error> {
        if self.flows.get(name).is_some_and(|flow| flow.grant.generation == generation) {
            return Ok(self.describe(name.user, name, &self.floor().occupancy()));
        }
        let waiting = standby_name(name, generation);
        let is_next = generation >= self.ledger.next_generation(name) && !self.is_taken_over(name);
        let Some(standby) = is_next.then(|| self.flows.remove(&waiting)).flatten() else {
            return Err(BadState
                .because(format_args!("flow {name} has no standby that can be generation {generation}")));
        };
        let (former, mut grant) = (self.lift(name), holding(&standby.grant));
        let allowed = pin::within_cpuset(grant.process.id, grant.bounds.as_deref()).map_err(out_of_reach);
        let planned = allowed.and_then(|allowed| {
            let allowed = self.prefer_seat(&grant, former.as_ref().map(|flow| &flow.grant), allowed);
            self.plan(&standby.process, &mut grant, &allowed, None, allowance)
        });
        if let Err(refusal) = planned {
            former.into_iter().chain([standby]).for_each(|flow| self.put_back(flow));
            return Err(refusal);
        }
        self.ledger.discard(&waiting);
        former.inspect(|former| self.unseat(former));
        // While they may still run on those CPUs, which a partition would end.
        self.move_descendants(&standby.process, &standby.grant, Some(&grant.cpus));
        Ok(self.seated(name.user, Flow { process: standby.process, grant }))
    }

    /// Takes the name from a holder whose process may never end, and keeps its cores for the next.
    pub fn depose(&mut self, name: &FullName, generation: u64) -> Result<(), Error> {
        if self.flows.get(name).is_some_and(|flow| flow.grant.generation == generation) {
            self.ledger.release(name).map_err(unsaved)?;
            self.flows.remove(name).inspect(|flow| self.add_tombstone(&flow.grant));
        }
        Ok(())
    }

    /// Frees the cores that were kept for a flow.
    pub fn vacate(&mut self, name: &FullName) {
        self.seats.remove(name);
    }

    pub(super) fn keep_seat(&mut self, grant: &Grant) {
        let supervisor = grant.kept.and_then(|kept| Process::find(kept.supervisor.into()).ok().flatten());
        self.seats.extend(supervisor.map(|supervisor| (grant.full_name(), (grant.clone(), supervisor))));
    }

    pub(super) fn next_generation(&self, name: &FullName) -> u64 {
        let standbys = self.grants().filter(|grant| grant.is_standby() && grant.flow_name() == *name);
        standbys.map(|grant| grant.generation + 1).fold(self.ledger.next_generation(name), u64::max)
    }

    /// Narrows `allowed` to the cores of the last holder, if `grant` wishes for the same and can have them.
    pub(super) fn prefer_seat(
        &self,
        grant: &Grant,
        former: Option<&Grant>,
        allowed: Vec<usize>,
    ) -> Vec<usize> {
        let (name, wishes) = (grant.flow_name(), &grant.wishes);
        let fits = |seat: &&Grant| {
            Wishes { near: wishes.near.clone(), ..seat.wishes.clone() } == *wishes
                && seat.cpus.iter().all(|cpu| allowed.contains(cpu))
                && self.floor_without(&name).choose(wishes, &seat.cpus, None).is_ok()
        };
        let seat = former.or(self.seats.get(&name).map(|(seat, _)| seat)).filter(|_| grant.kept.is_some());
        seat.filter(fits).map(|seat| seat.cpus.clone()).unwrap_or(allowed)
    }

    /// Refuses a standby that could not be promoted as things are, so that no holder is asked to finish for it.
    pub(super) fn stand_by(
        &mut self,
        process: Process,
        mut grant: Grant,
        allowance: &Allowance,
    ) -> Result<FlowInfo, Error> {
        if let Some(earlier) = self.grants().find(|it| it.kept.is_some() && it.has_same_holder(&grant)) {
            return Ok(self.describe(grant.uid, &earlier.full_name(), &self.floor().occupancy()));
        }
        self.check_room()?;
        let allowed = self.bound(&process, process.task().id, &mut grant, None)?;
        let (name, floor) = (grant.flow_name(), self.floor());
        let seat = self.prefer_seat(&grant, self.flows.get(&name).map(|flow| &flow.grant), allowed.clone());
        let later = self.floor_without(&name).choose(&grant.wishes, &seat, None)?;
        self.floor_without(&name).check_quota(&holding(&grant), allowance.most)?;
        floor.check_quota(&grant, allowance.most)?;

        // Its libraries size their pools, and its memory is placed, for the cores that it will have.
        grant.numa_nodes =
            self.machine.nearest_memory(&later.numa_nodes, &process.allowed_nodes().unwrap_or_default());
        grant.cpus = later.cpus;
        let lent = (1..=grant.wishes.cores).rev().find_map(|cores| {
            floor
                .choose(&Wishes { cores, exclusive: false, ..grant.wishes.clone() }, &allowed, Some(&grant))
                .ok()
        });
        grant.cpus = lent.map_or(allowed, |placement| placement.cpus);
        self.ledger.save(&grant).map_err(unsaved)?;
        Ok(self.seated(name.user, Flow { process, grant }))
    }

    fn is_taken_over(&self, name: &FullName) -> bool {
        self.flows.get(name).is_some_and(|flow| flow.grant.kept.is_none())
    }
}

/// A standby's grant as it is once promoted, though not yet with its cores.
fn holding(standby: &Grant) -> Grant {
    Grant { kept: standby.kept.map(|kept| Kept { is_standby: false, ..kept }), ..standby.clone() }
}
