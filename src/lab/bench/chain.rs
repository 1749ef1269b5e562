//! Dependent steps from the Rust client. Each reads its predecessor's write.
//!
//! A step also reads a `config` key, which a rival commit changes in some share of the runs. The serial baseline is the
//! same chain with a window of one. Steps must commit in order, and be there after SIGKILL.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use client::Value;
use client::{Begin, Branch, ChainEvent, Committing, Encoding, Error, Owner, Proposal, Settings, Tentative};

use super::commit::{PIPELINED, guarded_load};
use super::measure::{Subject, Turn};
use super::report::{Findings, Row};
use super::rig::Rig;
use super::servers::Server;

const CONFLICT_PERCENTS: [u32; 3] = [0, 1, 20];
const DEPTHS: [usize; 2] = [10, 1000];
const OPEN_BRANCHES: usize = 1000;
/// Decided commits that a line may have in flight, beyond its depth.
const COMMITS_IN_FLIGHT: usize = 256;
const BYSTANDER_CASE: &str = "guarded commit 16x32";

pub(super) fn run(rig: &Rig) -> Result<Findings> {
    let mut daemon = rig.daemon()?;
    let (mut rows, mut counters) = (Vec::new(), Vec::new());
    for percent in CONFLICT_PERCENTS {
        let mut serial = Counter::new(&daemon, &format!("serial-{percent}"))?;
        let mut ahead = Counter::new(&daemon, &format!("ahead-{percent}"))?;
        rows.extend(rig.compare(
            &format!("{percent}% conflicts"),
            Some(Subject::new("serial", |turn| serial.run_chain(Some(1), percent, turn))),
            [Subject::new("speculative", |turn| ahead.run_chain(None, percent, turn))],
        )?);
        counters.extend([serial, ahead]);
    }

    let [shallow, deep] = DEPTHS.map(|depth| Line::new(&daemon, depth));
    let (mut shallow, mut deep) = (shallow?, deep?);
    rows.extend(rig.compare("uncommitted ancestors", Some(shallow.subject()), [deep.subject()])?);
    counters.extend([shallow.counter, deep.counter]);

    daemon.restart()?;
    let client = daemon.client()?;
    for Counter { owner, committed, .. } in &counters {
        let stored = integer(client.domain(owner.domain().name()).get("n")?.value);
        ensure!(stored == *committed, "{committed} steps were acknowledged, and the counter is at {stored}");
    }
    let steps: i64 = counters.iter().map(|counter| counter.committed).sum();
    rows.extend(beside_open_branches(rig)?);
    let note = format!("all {steps} acknowledged steps came in order, and are there after SIGKILL");
    Ok(Findings::of(rows, vec![note]).counting(BYSTANDER_CASE, "guarded commits"))
}

/// A domain in which each step adds one to what it reads in `n`.
struct Counter {
    owner: Owner,
    committed: i64,
    random: fastrand::Rng,
    rivals: u32,
}

impl Counter {
    fn new(daemon: &Server, domain: &str) -> Result<Self> {
        let owner = daemon.client()?.create_domain(domain, Settings::new())?.acquire("chain")?;
        Ok(Self { owner, committed: 0, random: fastrand::Rng::with_seed(1), rivals: 0 })
    }

    /// In `percent` of a step's runs, a rival commit changes `config` between the step's read and its commit.
    fn run_chain(&mut self, ahead: Option<usize>, percent: u32, turn: &mut Turn) -> Result<()> {
        let (Self { owner, committed, random, rivals }, deadline) = (self, turn.deadline);
        let mut chain = owner.chain(format!("from-{committed}"), |number, branch| {
            let start = Instant::now();
            if number > 0 && start >= deadline {
                return Ok::<_, Error>(None);
            }
            let n = step(branch)?;
            if random.u32(..100) < percent {
                *rivals += 1;
                drop(owner.send_commit(Proposal::new(format!("rival-{rivals}")).put("config", *rivals))?);
            }
            Ok(Some((n, start)))
        });
        if let Some(steps) = ahead {
            chain = chain.ahead(steps);
        }
        while let Some(event) = chain.next_event()? {
            if let ChainEvent::Committed { value, .. } = event {
                count(committed, value.0)?;
                turn.record(value.1.elapsed());
            }
        }
        Ok(())
    }
}

fn step(branch: &mut Branch) -> Result<i64, Error> {
    let n = integer(branch.get_many(["n", "config"])?.swap_remove(0)) + 1;
    branch.put("n", n);
    Ok(n)
}

fn count(committed: &mut i64, n: i64) -> Result<()> {
    *committed += 1;
    ensure!(n == *committed, "step {committed} committed the value {n}");
    Ok(())
}

fn integer(value: Option<Value>) -> i64 {
    value.and_then(|value| value.as_integer()).unwrap_or(0)
}

/// Prepared steps, always `depth` of them: as one joins, the oldest is committed.
struct Line {
    counter: Counter,
    depth: usize,
    prepared: VecDeque<Tentative<i64>>,
    committing: VecDeque<Committing<i64>>,
}

impl Line {
    fn new(daemon: &Server, depth: usize) -> Result<Self> {
        let counter = Counter::new(daemon, &format!("depth-{depth}"))?;
        let mut line = Self { counter, depth, prepared: VecDeque::new(), committing: VecDeque::new() };
        (1..depth).try_for_each(|_| line.extend())?;
        Ok(line)
    }

    fn subject(&mut self) -> Subject<'_> {
        Subject::new(format!("depth {}", self.depth), |turn| {
            loop {
                let start = Instant::now();
                self.extend()?;
                let oldest = self.prepared.pop_front().expect("one has just joined");
                let op = oldest.peek().to_string();
                self.committing.push_back(oldest.send_commit(&self.counter.owner, op)?);
                let is_over = turn.is_over();
                self.settle(if is_over { 0 } else { COMMITS_IN_FLIGHT })?;
                turn.record(start.elapsed());
                if is_over {
                    return Ok(());
                }
            }
        })
    }

    /// Each step also writes a key that no ancestor does, so that what it inherits grows with its depth.
    fn extend(&mut self) -> Result<()> {
        let begin = Begin::new().tentative(true);
        let begin = self.prepared.back().into_iter().fold(begin, |begin, tip| begin.parent(tip.branch()));
        let mut branch = self.counter.owner.domain().begin_with(begin)?;
        let n = step(&mut branch)?;
        branch.put(format!("out/{}", n % 4096), n);
        self.prepared.push_back(branch.prepare(n)?);
        Ok(())
    }

    fn settle(&mut self, in_flight_max: usize) -> Result<()> {
        loop {
            let is_full = self.committing.len() > in_flight_max;
            let is_due = |oldest: &mut Committing<i64>| is_full || oldest.is_ready_within(Duration::ZERO);
            let Some(oldest) = self.committing.pop_front_if(is_due) else { return Ok(()) };
            let n = oldest.wait()?.committed().context("a step was committed twice")?;
            count(&mut self.counter.committed, *n)?;
        }
    }
}

/// What speculation costs those who do not use it: open branches keep old versions of the load's keys alive.
fn beside_open_branches(rig: &Rig) -> Result<Vec<Row>> {
    let (quiet, busy) = (rig.daemon()?, rig.daemon()?);
    let (_, mut alone) = guarded_load(&quiet, "bench", Encoding::Compact)?;
    let (owner, mut beside) = guarded_load(&busy, "bench", Encoding::Compact)?;
    let mut open = VecDeque::new();
    let with_branches = Subject::new(format!("{OPEN_BRANCHES} open branches"), |turn| {
        // One is new in each turn, so that every key has an old version to keep.
        open.pop_front();
        while open.len() < OPEN_BRANCHES {
            let mut branch = owner.domain().begin()?;
            step(&mut branch)?;
            open.push_back(branch);
        }
        beside.run(PIPELINED, turn)
    });
    let rows = rig.compare(BYSTANDER_CASE, Some(alone.subject("no branches", PIPELINED)), [with_branches])?;
    alone.verify(&quiet.client()?)?;
    beside.verify(&busy.client()?)?;
    Ok(rows)
}
