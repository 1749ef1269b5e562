//! From a flow's wishes to its cores.

use std::collections::BTreeMap;

use topology::{Core, Machine, Occupancy, Placement, Preference, Request, place};

use super::flow::{Flow, Grant, Wishes};
use crate::protocol::ErrorKind::{Invalid, Limit, NotFound};
use crate::protocol::{Error, Prefer, Text};

/// What one user's flows may hold.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    pub flows: usize,
    pub cores: usize,
    pub exclusive_cores: usize,
    /// Whether their exclusive flows get cpuset partitions.
    pub partitions: bool,
}

/// The machine, and who is on it.
pub struct Floor<'a> {
    pub machine: &'a Machine,
    pub shard_cpus: &'a [usize],
    pub flows: &'a BTreeMap<Text, Flow>,
}

impl Floor<'_> {
    pub fn occupancy(&self) -> Occupancy {
        let mut occupancy = Occupancy::default();
        for Flow { grant, .. } in self.flows.values() {
            occupancy.add_flow(&grant.cpus, grant.wishes.exclusive);
        }
        self.shard_cpus.iter().for_each(|&cpu| occupancy.add_shard(cpu));
        // A cpuset may cut through a core, and whoever is on one half is on the core.
        occupancy.spread_over_siblings(self.machine);
        occupancy
    }

    pub fn check_quota(&self, uid: u32, wishes: &Wishes, allowance: &Allowance) -> Result<(), Error> {
        let held =
            || self.flows.values().map(|flow| &flow.grant).filter(|it| it.uid == uid).map(|it| &it.wishes);
        let check = |quota: &str, max: usize, amount: fn(&Wishes) -> usize| {
            let (held, more) = (held().map(amount).sum::<usize>(), amount(wishes));
            if more == 0 || held.saturating_add(more) <= max {
                return Ok(());
            }
            Err(Limit.because(format_args!(
                "user {uid} has {held} {quota}, and {more} more would pass the quota of {max}"
            )))
        };
        check("flows", allowance.flows, |_| 1)?;
        check("cores", allowance.cores, |wishes| wishes.cores)?;
        check("exclusive cores", allowance.exclusive_cores, |it| if it.exclusive { it.cores } else { 0 })
    }

    /// Places a flow within `allowed`. With `former`, it stays close to those cores whatever it wishes.
    pub fn choose(
        &self,
        wishes: &Wishes,
        allowed: &[usize],
        former: Option<&Grant>,
    ) -> Result<Placement, Error> {
        let request = Request {
            cores: wishes.cores,
            exclusive: wishes.exclusive,
            near: match former {
                Some(grant) => self.machine.cores_of(&grant.cpus).collect(),
                None => self.anchors(wishes)?,
            },
            prefer: match wishes.prefer {
                Prefer::Fast => Preference::Fast,
                Prefer::Efficient => Preference::Efficient,
            },
        };
        place(&self.machine.restricted(allowed), &self.occupancy(), &request).map_err(|it| Limit.because(it))
    }

    fn anchors(&self, wishes: &Wishes) -> Result<Vec<&Core>, Error> {
        let by_gpu = wishes.gpu.as_ref().map(|name| self.near_gpu(name)).transpose()?;
        let Some(name) = &wishes.near else { return Ok(by_gpu.unwrap_or_default()) };
        let flow = self
            .flows
            .get(name)
            .ok_or_else(|| NotFound.because(format_args!("near: no flow is named {name}")))?;
        let by_flow = self.machine.cores_of(&flow.grant.cpus);
        Ok(match by_gpu {
            None => by_flow.collect(),
            // With both, the GPU decides, and the flow narrows the choice if it can.
            Some(by_gpu) => {
                let both: Vec<&Core> = by_flow.filter(|core| by_gpu.contains(core)).collect();
                if both.is_empty() { by_gpu } else { both }
            }
        })
    }

    fn near_gpu(&self, name: &str) -> Result<Vec<&Core>, Error> {
        if let Some(gpu) = self.machine.gpu(name) {
            return Ok(self.machine.cores_of(&gpu.cpus).collect());
        }
        if name.parse::<u8>().is_ok() {
            let why = "an index differs from process to process; give the GPU's UUID or PCI address";
            return Err(Invalid.because(format_args!("gpu {name}: {why}")));
        }
        Err(NotFound.because(format_args!(
            "no GPU has the UUID or PCI address {name:?}; `smpdc topology` lists them"
        )))
    }
}
