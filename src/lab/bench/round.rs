//! Races against a tail: each candidate takes a millisecond, or in 5% of runs twenty.
//!
//! An operation is one `Executor::race`, through to its durable commit. A candidate stops as soon as it is cancelled.
//! A waiting one sleeps, and a CPU-bound one uses that much of its thread's CPU time. Work is the time of all candidates,
//! and waste is the losers' part of it.

use std::convert::Infallible;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use client::{Attempt, Candidate, Executor, Owner, Round, Settings};
use nix::time::{ClockId, clock_gettime};

use super::measure::Subject;
use super::report::Findings;
use super::rig::Rig;
use super::servers::Server;

const WORK: Duration = Duration::from_millis(1);
const SLOW_PERCENT: u32 = 5;
const SLOWDOWN: u32 = 20;

/// Works for about this long unless it is cancelled, and returns the time that it took up.
type Work = fn(&Attempt, Duration) -> Duration;

pub(super) fn run(rig: &Rig) -> Result<Findings> {
    let mut findings = Findings::default();
    for (case, work) in [("waiting", wait as Work), ("CPU-bound", compute)] {
        let daemon = rig.daemon()?;
        let mut teams = (1..=3).map(|size| Team::new(&daemon, size, work)).collect::<Result<Vec<_>>>()?;
        let mut subjects = teams.iter_mut().map(Team::subject);
        let rows = rig.compare(case, subjects.next(), subjects)?;
        for (team, row) in teams.into_iter().zip(&rows) {
            let (commits, worked_ms, wasted_ms) = team.finish()?;
            findings.notes.push(format!(
                "{case}, {}: p99 cut {:.1}x; {worked_ms:.2} ms of work a commit, {:.0}% of it wasted; {commits} commits, each once",
                row.subject,
                rows[0].p99_us / row.p99_us,
                100.0 * wasted_ms / worked_ms,
            ));
        }
        findings.rows.extend(rows);
    }
    Ok(findings)
}

/// As for a remote service or a device.
fn wait(attempt: &Attempt, length: Duration) -> Duration {
    let start = Instant::now();
    attempt.is_cancelled_within(length);
    start.elapsed()
}

/// By the thread's own clock, so that flows which share a core slow each other.
fn compute(attempt: &Attempt, length: Duration) -> Duration {
    let clock =
        || Duration::from(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).expect("Linux has this clock"));
    let start = clock();
    while clock() - start < length && !attempt.is_cancelled() {
        (0..10_000_u32).for_each(|number| _ = black_box(number));
    }
    clock() - start
}

struct Team {
    owner: Owner,
    executor: Executor,
    work: Work,
    commits: u64,
    worked_us: Arc<AtomicU64>,
}

impl Team {
    fn new(daemon: &Server, size: usize, work: Work) -> Result<Self> {
        let owner =
            daemon.client()?.create_domain(format!("of-{size}"), Settings::new())?.acquire("racer")?;
        let executor =
            Executor::start(owner.domain(), (0..size).map(|number| format!("racer-{size}-{number}")))?;
        Ok(Self { owner, executor, work, commits: 0, worked_us: Arc::default() })
    }

    fn subject(&mut self) -> Subject<'_> {
        let name = match self.executor.flows().count() {
            1 => "one candidate".into(),
            size => format!("race of {size}"),
        };
        Subject::new(name, |turn| {
            loop {
                let start = Instant::now();
                self.race()?;
                turn.record(start.elapsed());
                if turn.is_over() {
                    return Ok(());
                }
            }
        })
    }

    /// The winner adds its own time to `useful_us`, so the rest of `worked_us` is waste.
    fn race(&mut self) -> Result<()> {
        self.commits += 1;
        let (work, worked_us, step) = (self.work, self.worked_us.clone(), self.commits);
        self.executor.race(&self.owner, Round::new(step.to_string()).inputs(["config"]), move |attempt| {
            let mut random = fastrand::Rng::with_seed(step << 8 | attempt.worker().number() as u64);
            let length = if random.u32(..100) < SLOW_PERCENT { WORK * SLOWDOWN } else { WORK };
            let took_us = u32::try_from(work(attempt, length).as_micros()).unwrap_or(u32::MAX);
            worked_us.fetch_add(took_us.into(), Relaxed);
            Ok::<_, Infallible>(Candidate::new().add("commits", 1).add("useful_us", took_us.into()))
        })?;
        Ok(())
    }

    /// Its commits, and the milliseconds of work and of waste for each.
    fn finish(self) -> Result<(u64, f64, f64)> {
        self.executor.stop()?;
        let stored =
            |key| self.owner.domain().get(key).map(|it| it.value.and_then(|it| it.as_integer()).unwrap_or(0));
        ensure!(stored("commits")?.unsigned_abs() == self.commits, "a race did not commit exactly once");
        let (worked_us, per_commit) = (self.worked_us.load(Relaxed) as f64, 1e-3 / self.commits as f64);
        Ok((self.commits, worked_us * per_commit, (worked_us - stored("useful_us")? as f64) * per_commit))
    }
}
