//! The paper's configurations B0 to B7 on its ten workloads, all serializable and crash-durable.
//!
//! A workload is a few lanes of dependent steps. A configuration decides which thread runs a step, whether it waits
//! for the commit of the one before, and how many sources compute it.
//!
//! Afterwards each history is replayed in commit order: every step must have read the state just before it, written what
//! one thread computes from that, and committed once. The daemon's counters must also show messages, rounds and branches
//! exactly where a configuration names them. B7's kernel is light, so it measures copies and waits more than arithmetic.

mod batch;
mod configurations;
mod crew;
mod history;
mod lane;
mod trial;
mod workloads;

use std::cell::RefCell;

use anyhow::Result;
use itertools::Itertools;

use self::configurations::{CONFIGURATIONS, Configuration};
use self::crew::Crew;
use self::trial::Trial;
use self::workloads::{WORKLOADS, Workload};
use super::measure::Subject;
use super::report::{Findings, Row};
use super::rig::Rig;

const LANES_MAX: usize = 8;

pub(super) fn run(rig: &Rig) -> Result<Findings> {
    let (daemon, mut findings) = (rig.daemon()?, Findings::default());
    let crew = Crew::hire(&daemon, rig.machine.core_count().clamp(2, LANES_MAX))?;
    for workload in &WORKLOADS {
        let mut trials = Vec::new();
        for configuration in &CONFIGURATIONS {
            match obstacle(&crew, workload, configuration) {
                Some(reason) => findings.miss(workload.name, configuration.name, reason),
                None => trials.push(RefCell::new(Trial::new(&crew, workload, configuration, rig.plan.seed)?)),
            }
        }
        if trials.is_empty() {
            continue;
        }
        let mut subjects = trials.iter().map(subject);
        let rows = rig.compare(workload.name, subjects.next(), subjects)?;
        for (trial, row) in trials.into_iter().zip(&rows) {
            let (record, violations) = trial.into_inner().conclude(row)?;
            findings.notes.extend(
                violations.first().map(|it| format!("VIOLATION in {}, {}: {it}", row.case, row.subject)),
            );
            findings.records.push(record);
        }
        findings.notes.push(verdict(workload, &rows));
        findings.rows.extend(rows);
    }
    let steps: u64 = findings.records.iter().map(|record| record.N_committed).sum();
    let violations: usize = findings.records.iter().map(|record| record.fatal_safety_violations).sum();
    findings.notes.push(format!(
        "{} lanes; {steps} steps were replayed in commit order, with {violations} violations",
        crew.lanes
    ));
    Ok(findings)
}

fn obstacle(crew: &Crew, workload: &Workload, configuration: &Configuration) -> Option<String> {
    match &crew.gpu {
        Err(cause) if workload.needs_gpu || configuration.uses_gpu => Some(cause.clone()),
        _ if configuration.uses_gpu && workload.batch_words == 0 => Some("it has no batch for a GPU".into()),
        _ => None,
    }
}

fn subject<'a>(trial: &'a RefCell<Trial<'_>>) -> Subject<'a> {
    Subject::new(trial.borrow().name(), |turn| trial.borrow_mut().take_turn(turn))
        .after(|| trial.borrow_mut().start_meter())
        .then(|| trial.borrow_mut().stop_meter())
}

/// What each mechanism adds to the configuration that lacks only that.
fn verdict(workload: &Workload, rows: &[Row]) -> String {
    let rate = |name| rows.iter().find(|row| row.subject == name).map(|row| row.per_second);
    let gains = CONFIGURATIONS.iter().filter_map(|it| {
        let (mechanism, without) = it.adds?;
        Some(format!("{mechanism} {:.2}x", rate(it.name)? / rate(CONFIGURATIONS[without].name)?))
    });
    format!("{}: {}", workload.name, gains.format(", "))
}
