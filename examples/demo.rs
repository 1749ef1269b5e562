//! Workers commit while the daemon is killed under them, and a chain runs ahead of the disk.
//!
//!     cargo run --release --example demo target/release/smpdc

use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use smpdc::client::{ChainEvent, Client, Decision, Error, Options, Proposal, Settings, Value};

const WORKERS: u32 = 4;
const JOBS: u32 = 4000;
const STEPS: u64 = 2000;

fn main() -> Result<()> {
    let program = std::env::args_os().nth(1).context("usage: demo PATH-TO-SMPDC")?;
    let mut daemon =
        Daemon { program: program.into(), home: tempfile::tempdir_in("/var/tmp")?, process: None };
    daemon.restart()?;
    survive_kills(&mut daemon)?;
    run_ahead(&Client::connect_with(daemon.options())?)
}

/// Each job pays 1 into one account. A job that ran twice, or not at all, would show in the total.
fn job(number: u32) -> Proposal {
    Proposal::new(format!("job-{number}")).add("total", 1).put(format!("done/{number}"), number)
}

fn survive_kills(daemon: &mut Daemon) -> Result<()> {
    println!("1. {WORKERS} workers commit {JOBS} jobs, and the daemon is killed under them");
    let (options, acknowledged) = (daemon.options(), AtomicU32::new(0));
    let work = |worker: u32| -> Result<()> {
        let jobs = Client::connect_with(options.clone())?.create_domain("jobs", Settings::new())?;
        let owner = jobs.acquire(format!("worker-{worker}"))?;
        for number in (worker..JOBS).step_by(WORKERS as usize) {
            // If the daemon dies, this reconnects and sends the commit again under the same key.
            owner.commit(job(number))?.into_receipt()?;
            acknowledged.fetch_add(1, Relaxed);
        }
        Ok(())
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..WORKERS).map(|worker| scope.spawn(move || work(worker))).collect();
        for goal in [JOBS / 3, 2 * JOBS / 3] {
            while acknowledged.load(Relaxed) < goal && !workers.iter().all(|worker| worker.is_finished()) {
                thread::sleep(Duration::from_millis(1));
            }
            let (done, start) = (acknowledged.load(Relaxed), Instant::now());
            daemon.restart()?;
            println!("   SIGKILL after {done} commits; serving again {:.0?} later", start.elapsed());
        }
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker does not panic"))
    })?;

    daemon.restart()?;
    let jobs = Client::connect_with(options)?.domain("jobs");
    let (stored, owner) = (jobs.scan("done/")?.entries.len(), jobs.acquire_without_role()?);
    println!("   nothing lost: after one more SIGKILL, {stored} of {JOBS} results are stored");
    let mut repeats = 0;
    for number in 0..JOBS {
        repeats += u32::from(matches!(owner.commit(job(number))?, Decision::AlreadyDecided(_)));
    }
    let total = integer(jobs.get("total")?.value);
    println!(
        "   nothing repeated: sent again, {repeats} jobs are `already_decided`, and the total is {total}"
    );
    ensure!((stored, repeats, total) == (JOBS as usize, JOBS, JOBS.into()), "a job was lost or repeated");
    Ok(())
}

fn run_ahead(client: &Client) -> Result<()> {
    println!("2. a chain of {STEPS} steps, each adding `rate` to its predecessor's uncommitted sum");
    let owner = client.create_domain("chain", Settings::new())?.acquire("main")?;
    owner.commit(Proposal::new("first-rate").put("rate", 1))?.into_receipt()?;
    let mut rival = Some(Proposal::new("second-rate").put("rate", 2));
    let mut chain = owner.chain("sum", |step, branch| {
        if step == STEPS {
            return Ok::<_, Error>(None);
        }
        let sum = branch.get_many(["sum", "rate"])?.into_iter().map(integer).sum::<i64>();
        if let Some(rival) = rival.take_if(|_| step == STEPS / 2) {
            println!("   a rival doubles `rate` just after step {step} has read it");
            owner.commit(rival)?;
        }
        branch.put("sum", sum);
        Ok(Some(sum))
    });

    let (start, mut committed, mut lead_max) = (Instant::now(), 0, 0);
    while let Some(event) = chain.next_event()? {
        match event {
            ChainEvent::Ran { step, .. } => lead_max = lead_max.max(step + 1 - committed),
            ChainEvent::Committed { .. } => committed += 1,
            ChainEvent::Invalidated { step, cause, .. } => {
                let cause = cause.decision().map_or("lost", Decision::status);
                println!("   step {step} is invalidated ({cause}), and the chain recomputes from there");
            }
            _ => {}
        }
    }
    println!("   {committed} steps committed in {:.0?}, up to {lead_max} ahead of the disk", start.elapsed());
    let (sum, expected) = (integer(owner.domain().get("sum")?.value), (STEPS / 2 * 3).cast_signed());
    println!("   the sum is {sum}; one step at a time gives {expected}");
    ensure!(sum == expected, "the chain is not serializable");
    Ok(())
}

fn integer(value: Option<Value>) -> i64 {
    value.and_then(|value| value.as_integer()).unwrap_or(0)
}

struct Daemon {
    program: PathBuf,
    home: tempfile::TempDir,
    process: Option<Child>,
}

impl Daemon {
    fn options(&self) -> Options {
        Options::new().socket(self.home.path().join("socket"))
    }

    fn restart(&mut self) -> Result<()> {
        self.kill();
        let mut command = Command::new(&self.program);
        command.args(["serve", "--data"]).arg(self.home.path().join("data"));
        command.arg("--socket").arg(self.home.path().join("socket"));
        let log_path = self.home.path().join("log");
        command.stderr(std::fs::File::create(&log_path)?);
        let options = self.options();
        let process =
            self.process.insert(command.spawn().with_context(|| format!("cannot run {:?}", self.program))?);
        while Client::connect_with(options.clone()).is_err() {
            ensure!(
                process.try_wait()?.is_none(),
                "the daemon ended: {}",
                std::fs::read_to_string(log_path)?
            );
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
    }
}
