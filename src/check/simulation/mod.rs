//! `smpdc simulate`: the daemon's domains, log, checkpoints and recovery on a simulated disk, clock and sockets.
//!
//! A seed gives a [`Plan`] and a list of steps. Each step has a seed of its own and does nothing where it does
//! not apply, so any part of the list is a run too. That is how a failure is shrunk.

mod clients;
mod ending;
mod faults;
mod judge;
mod network;
mod plan;
mod world;

use std::collections::BTreeMap;

use serde::Serialize;

use plan::{Plan, Step};
use world::World;

/// How many shorter runs are tried.
const SHRINK_RUNS_MAX: usize = 4000;

#[derive(Clone, Debug, Serialize)]
pub struct Violation {
    pub rule: &'static str,
    pub detail: String,
}

#[derive(Debug, Serialize)]
pub struct Run {
    /// Of every answer in its order. A seed always gives the same one.
    pub fingerprint: u64,
    /// How often each fault and each answer came.
    pub counts: BTreeMap<&'static str, u64>,
    pub violation: Option<Violation>,
    /// Empty unless it was asked for, or there is a violation: then it is that of the shrunk run.
    pub trace: Vec<String>,
}

pub fn simulate(seed: u64, steps: usize, is_disk_lying: bool, is_traced: bool) -> Run {
    let (plan, steps) = Plan::draw(seed, steps, is_disk_lying);
    let run = World::run(&plan, &steps, is_traced);
    let Some(Violation { rule, .. }) = run.violation else { return run };
    let fails =
        |steps: &[Step]| World::run(&plan, steps, false).violation.is_some_and(|found| found.rule == rule);
    let Run { violation, trace, .. } = World::run(&plan, &shrink(steps, fails), true);
    Run { violation, trace, ..run }
}

/// Leaves out ever smaller stretches, for as long as the rest still `fails`.
fn shrink<T: Clone>(mut steps: Vec<T>, fails: impl Fn(&[T]) -> bool) -> Vec<T> {
    let (mut stretch, mut runs) = (steps.len().div_ceil(2), 0);
    while stretch > 0 {
        let (before, mut end) = (steps.len(), steps.len());
        while end > 0 && runs < SHRINK_RUNS_MAX {
            let start = end.saturating_sub(stretch);
            let shorter = [&steps[..start], &steps[end..]].concat();
            if fails(&shorter) {
                steps = shorter;
            }
            (end, runs) = (start, runs + 1);
        }
        if stretch > 1 || steps.len() == before {
            stretch /= 2;
        }
    }
    steps
}

#[cfg(test)]
mod tests {
    #[test]
    fn shrinking_keeps_only_what_the_failure_needs() {
        let fails = |steps: &[u32]| [3, 400, 977].iter().all(|step| steps.contains(step));
        assert_eq!(super::shrink((0..1000).collect(), fails), [3, 400, 977]);
    }
}
