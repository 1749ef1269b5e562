//! What distance costs: the guarded commit from each kind of neighbour of the shard, and a map of the cores.
//!
//! The load runs on the shard's own core, its SMT sibling, the same L3, another L3, another node, and unpinned.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use client::Encoding;
use crossbeam::utils::CachePadded;
use itertools::Itertools;
use topology::Machine;

use super::commit::{PIPELINED, SERIAL, guarded_load};
use super::measure::{Subject, median};
use super::report::{CoreMap, Findings, Measured};
use super::rig::{Rig, on_cpu, on_cpus};

/// The pairs grow with the square, so a larger machine is sampled evenly.
const MAPPED_CPUS_MAX: usize = 16;
const MAPPED_CPUS_MAX_FULL: usize = 64;
const SAMPLES: u32 = 9;
const ROUND_TRIPS: u32 = 500;

pub(super) fn run(rig: &Rig) -> Result<Findings> {
    let (daemon, mut findings) = (rig.daemon()?, Findings::default());
    let load = RefCell::new(guarded_load(&daemon, "bench", Encoding::Compact)?.1);
    let places = places(&rig.machine, rig.setting.server_cpu)
        .context("the shard is on a CPU that this process lacks")?;
    for shape in [SERIAL, PIPELINED] {
        let (case, load, mut subjects) = (shape.to_string(), &load, Vec::new());
        for (name, cpus) in &places {
            match cpus {
                Some(cpus) => subjects.push(Subject::new(*name, move |turn| {
                    on_cpus(cpus, || load.borrow_mut().run(shape, turn))
                })),
                None => findings.miss(&case, name, "this machine has no such CPU"),
            }
        }
        let mut subjects = subjects.into_iter();
        findings.rows.extend(rig.compare(&case, subjects.next(), subjects)?);
    }
    load.borrow().verify(&daemon.client()?)?;
    findings.notes.push(format!("the load moves, and the shard stays on CPU {}", rig.setting.server_cpu));
    findings.core_to_core = Some(map_cores(rig)?);
    Ok(findings)
}

/// A distance, and its CPUs if the machine has any.
type Place = (&'static str, Option<Vec<usize>>);

fn places(machine: &Machine, cpu: usize) -> Option<[Place; 6]> {
    let own = machine.cores.iter().find(|core| core.cpus.contains(&cpu))?;
    let core = |is_same_node: bool, is_same_l3: Option<bool>| {
        let others =
            machine.cores.iter().filter(|core| *core != own && (core.node == own.node) == is_same_node);
        let others =
            others.filter(|core| is_same_l3.is_none_or(|is_same| (core.l3_group == own.l3_group) == is_same));
        others.min_by_key(|core| core.kind).map(|core| vec![core.cpus[0]])
    };
    Some([
        ("unpinned", Some(machine.cpus())),
        ("same core", Some(vec![cpu])),
        ("SMT sibling", own.cpus.iter().find(|&&other| other != cpu).map(|&sibling| vec![sibling])),
        ("same L3", core(true, Some(true))),
        ("other L3", core(true, Some(false))),
        ("other node", core(false, None)),
    ])
}

fn map_cores(rig: &Rig) -> Result<CoreMap> {
    rig.announce("core to core");
    let all: Vec<_> = rig.machine.cores.iter().map(|core| core.cpus[0]).collect();
    let most = if rig.plan.is_full { MAPPED_CPUS_MAX_FULL } else { MAPPED_CPUS_MAX };
    let mut cpus: Vec<_> = all.iter().copied().step_by(all.len().div_ceil(most)).collect();
    // One sibling stands for all.
    cpus.splice(1..1, rig.machine.cores[0].cpus.get(1).copied());
    let mut nanoseconds = vec![vec![Measured(None); cpus.len()]; cpus.len()];
    for (from, to) in (0..cpus.len()).tuple_combinations() {
        rig.check_interrupt()?;
        nanoseconds[from][to] = Measured(Some(one_way_ns(cpus[from], cpus[to])?));
        nanoseconds[to][from] = nanoseconds[from][to];
    }
    Ok(CoreMap { cpus, nanoseconds })
}

/// Two threads take turns to raise one number.
fn one_way_ns(from: usize, to: usize) -> Result<f64> {
    const ABANDONED: u32 = u32::MAX;
    let ball = CachePadded::new(AtomicU32::new(0));
    let play = |cpu, parity| {
        let sample = |sample| {
            let start = Instant::now();
            for trip in sample * ROUND_TRIPS..(sample + 1) * ROUND_TRIPS {
                while ball.load(Ordering::Acquire) < 2 * trip + parity {}
                ball.fetch_max(2 * trip + parity + 1, Ordering::Release);
            }
            start.elapsed().as_secs_f64() * 1e9 / f64::from(2 * ROUND_TRIPS)
        };
        on_cpu(cpu, || Ok(median((0..SAMPLES).map(sample))))
            .inspect_err(|_| ball.store(ABANDONED, Ordering::Release))
    };
    thread::scope(|scope| {
        let other = scope.spawn(|| play(to, 1));
        let own = play(from, 0);
        other.join().expect("playing does not panic").and(own)
    })
}

#[cfg(test)]
mod tests {
    use topology::Core;

    use super::*;

    #[test]
    fn each_distance_is_found_where_the_machine_has_it() {
        let core = |n: usize| Core {
            cpus: vec![n, n + 8],
            package: None,
            die: None,
            l3_group: Some(n / 2),
            node: n / 4,
            kind: 0,
        };
        let cores = (0..8).map(core).collect();
        let machine = Machine { cores, l3_groups: vec![], numa_nodes: vec![], gpus: vec![], disks: vec![] };
        let firsts =
            |machine: &Machine| places(machine, 5).unwrap().map(|(_, cpus)| cpus.map(|cpus| cpus[0]));
        assert_eq!(firsts(&machine), [0, 5, 13, 4, 6, 0].map(Some));
        assert_eq!(firsts(&machine.restricted(&[4, 5])), [Some(4), Some(5), None, Some(4), None, None]);
    }
}
