//! From a flow's wishes to its cores.

use protocol::ErrorKind::{Invalid, Limit, NotFound};
use protocol::{Error, FullName, Prefer};
use topology::{Core, Machine, Occupancy, Placement, Preference, Request, place};

use super::flow::{Grant, Wishes};

/// What one user's flows add up to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Holdings {
    pub flows: u64,
    pub cores: u64,
    pub exclusive_cores: u64,
}

impl Holdings {
    fn with(self, grant: &Grant) -> Self {
        let cores = if grant.is_standby() { 0 } else { grant.wishes.cores as u64 };
        let exclusive_cores = self.exclusive_cores + if grant.wishes.exclusive { cores } else { 0 };
        Self { flows: self.flows + 1, cores: self.cores + cores, exclusive_cores }
    }
}

/// What one user's flows may have.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    pub most: Holdings,
    /// Whether their exclusive flows get cpuset partitions.
    pub partitions: bool,
}

/// The machine, and who is on it.
pub struct Floor<'a> {
    pub machine: &'a Machine,
    pub shard_cpus: &'a [usize],
    /// Those of live flows and standbys, and the seats that are kept.
    pub grants: Vec<&'a Grant>,
}

impl Floor<'_> {
    pub fn occupancy(&self) -> Occupancy {
        let mut occupancy = Occupancy::default();
        for grant in self.grants.iter().filter(|grant| !grant.is_standby()) {
            occupancy.add_flow(&grant.cpus, grant.wishes.exclusive);
        }
        self.shard_cpus.iter().for_each(|&cpu| occupancy.add_shard(cpu));
        // A cpuset may cut through a core, and whoever is on one half is on the core.
        occupancy.spread_over_siblings(self.machine);
        occupancy
    }

    pub fn holdings(&self, uid: u32) -> Holdings {
        let grants = self.grants.iter().filter(|grant| grant.uid == uid);
        grants.fold(Holdings::default(), |held, grant| held.with(grant))
    }

    pub fn check_quota(&self, grant: &Grant, most: Holdings) -> Result<(), Error> {
        let (uid, held) = (grant.uid, self.holdings(grant.uid));
        let wanted = held.with(grant);
        let check = |quota: &str, amount: fn(Holdings) -> u64| {
            let [held, wanted, most] = [held, wanted, most].map(amount);
            if wanted <= most.max(held) {
                return Ok(());
            }
            Err(Limit.because(format_args!(
                "user {uid} would hold {wanted} where `quota.{quota}` in the config allows {most}"
            )))
        };
        check("flows", |it| it.flows)?;
        check("cores", |it| it.cores)?;
        check("exclusive_cores", |it| it.exclusive_cores)
    }

    /// The table spells `near` in full.
    pub fn cpus_of(&self, near: &str) -> Option<&[usize]> {
        let near = FullName::parse(near, 0);
        self.grants.iter().find(|grant| grant.full_name() == near).map(|grant| &grant.cpus[..])
    }

    /// Places a flow within `allowed`. With `former`, it stays close to those cores whatever it wishes.
    pub fn choose(
        &self,
        wishes: &Wishes,
        allowed: &[usize],
        former: Option<&Grant>,
    ) -> Result<Placement, Error> {
        let request = match former {
            None => wishes.request(self.machine, |near| self.cpus_of(near))?,
            Some(grant) => wishes.request_near(self.machine.cores_of(&grant.cpus).collect()),
        };
        place(&self.machine.restricted(allowed), &self.occupancy(), &request).map_err(|it| Limit.because(it))
    }
}

impl Wishes {
    /// What to ask of placement. `cpus_of` finds another flow by its name.
    pub fn request<'a>(
        &self,
        machine: &'a Machine,
        cpus_of: impl Fn(&str) -> Option<&'a [usize]>,
    ) -> Result<Request<'a>, Error> {
        let by_gpu = self.gpu.as_ref().map(|name| near_gpu(machine, name)).transpose()?;
        let Some(name) = &self.near else { return Ok(self.request_near(by_gpu.unwrap_or_default())) };
        let cpus =
            cpus_of(name).ok_or_else(|| NotFound.because(format_args!("near: no flow is named {name}")))?;
        // With both, the GPU decides, and the flow narrows the choice if it can.
        let agrees = |core: &&Core| by_gpu.as_ref().is_none_or(|by_gpu| by_gpu.contains(core));
        let near: Vec<&Core> = machine.cores_of(cpus).filter(agrees).collect();
        Ok(self.request_near(if near.is_empty() { by_gpu.unwrap_or_default() } else { near }))
    }

    fn request_near<'a>(&self, near: Vec<&'a Core>) -> Request<'a> {
        let prefer = match self.prefer {
            Prefer::Fast => Preference::Fast,
            Prefer::Efficient => Preference::Efficient,
        };
        Request { cores: self.cores, exclusive: self.exclusive, near, prefer }
    }
}

fn near_gpu<'a>(machine: &'a Machine, name: &str) -> Result<Vec<&'a Core>, Error> {
    if let Some(gpu) = machine.gpu(name) {
        return Ok(machine.cores_of(&gpu.cpus).collect());
    }
    if name.parse::<u8>().is_ok() {
        let why = "an index differs from process to process; give the GPU's UUID or PCI address";
        return Err(Invalid.because(format_args!("gpu {name}: {why}")));
    }
    Err(NotFound
        .because(format_args!("no GPU has the UUID or PCI address {name:?}; `smpdc topology` lists them")))
}
