//! `smpdc doctor --gpu`: real kernels on leased buffers, through the running daemon.
//!
//! | Check | Does |
//! |---|---|
//! | `gpu` | loads the kernel |
//! | `host_lease`, `device_lease` | runs a kernel on a 64 MiB lease, waits through the daemon, stores, commits, and compares the bytes |
//! | `late_result` | takes the role over and commits while a kernel runs; the result must be stale |
//! | `killed_holder` | kills a process whose buffer is pending; the lease must end |
//! | `copy_rates` | prints the rates to and from the GPU, for leased and for pageable memory |

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use client::{Client, Completion, Decision, DevicePending, ErrorKind, GpuBuffer, Memory, Owner, Proposal};
use client::{Role, Settings, Value};
use kernel_iface::cuda::{self, Device, Gpu, Probe, probe_word};
use protocol::{BufferState, BufferStatus, Text};

use super::check::{Check, Status};
use crate::global::Global;
use crate::output;

pub const HOLDER_COMMAND: &str = "gpu-holder";
const BYTES: usize = 64 << 20;
/// Far longer than a takeover and a commit take, and shorter than a display driver's watchdog.
const LATE: Duration = Duration::from_millis(1500);
const ADVICE: &str = "the daemon's log may say more; its CUDA process must be able to open /dev/nvidia*";
const PATIENCE: Duration = Duration::from_secs(30);

type Test = fn(&Trial) -> Result<String>;

const TESTS: [(&str, Test); 5] = [
    ("host_lease", |trial| trial.round_trip(Memory::Host)),
    ("device_lease", |trial| trial.round_trip(Memory::Device)),
    ("late_result", |trial| trial.late_result()),
    ("killed_holder", |trial| trial.killed_holder()),
    ("copy_rates", |trial| trial.copy_rates()),
];

/// Of every GPU that this process can see, in a domain that it makes and deletes.
pub(super) fn checks(global: &Global) -> Result<Vec<Check>> {
    let devices = cuda::devices().context("no GPU can be checked")?;
    let (client, domain) = (global.creating_client()?, format!("doctor-gpu-{:016x}", fastrand::u64(..)));
    client.create_domain(&*domain, Settings::new())?;
    let mut checks = Vec::new();
    for Device { uuid, pci, model, .. } in &devices {
        let check = |name, result: Result<String>| match result {
            Ok(detail) => Check::ok(name, format_args!("{pci}: {detail}")),
            Err(cause) => Check::not_ok(name, Status::Failed, format_args!("{pci}: {cause:#}"), ADVICE),
        };
        match Gpu::open(uuid).and_then(|gpu| Probe::load(&gpu)) {
            Ok(probe) => {
                checks.push(check("gpu", Ok(format!("{model}, {uuid}"))));
                let trial = Trial { global, client: &client, domain: &domain, uuid, probe };
                checks.extend(TESTS.map(|(name, test)| check(name, test(&trial))));
            }
            Err(cause) => checks.push(check("gpu", Err(cause.into()))),
        }
    }
    client.delete_domain(&*domain)?;
    Ok(checks)
}

/// For `smpdc-gpu.service`. Most machines have no GPU, so that is no failure.
pub fn load_driver() -> Result<()> {
    match cuda::devices() {
        Ok(devices) => output::print(format_args!("the NVIDIA driver is loaded; GPUs: {}", devices.len())),
        Err(cause) => output::print(format_args!("there will be no GPU buffers: {cause}")),
    }
}

/// The process that `killed_holder` kills. It prints its buffer's id once the GPU is at work.
pub fn hold(global: &Global, uuid: &str) -> Result<()> {
    let buffer = global.client()?.lease_on_gpu(uuid, Memory::Device, BYTES)?;
    let (id, probe) = (buffer.id(), Probe::load(&Gpu::open(uuid)?)?);
    let _pending = fill(&probe, buffer, 0, LATE)?;
    output::print(id)?;
    // Until it is killed, or its parent is.
    Ok(std::io::stdin().read_line(&mut String::new()).map(drop)?)
}

fn fill(probe: &Probe, buffer: GpuBuffer, seed: u32, delay: Duration) -> Result<DevicePending> {
    buffer.launch(|work| {
        let (stream, region) = work.parts();
        Ok(probe.fill(stream, region, work.size(), seed, delay)?)
    })
}

struct Trial<'a> {
    global: &'a Global,
    client: &'a Client,
    domain: &'a str,
    uuid: &'a str,
    probe: Probe,
}

impl Trial<'_> {
    fn take_over(&self) -> Result<Owner> {
        Ok(self.client.domain(self.domain).acquire(Role::new("trainer").takeover(true))?)
    }

    fn lease(&self, memory: Memory) -> Result<GpuBuffer> {
        Ok(self.client.lease_on_gpu(self.uuid, memory, BYTES)?)
    }

    fn propose(owner: &Owner, model: impl Into<Value>) -> Result<Decision> {
        Ok(owner.commit(Proposal::new(format!("{:016x}", fastrand::u64(..))).put("model", model))?)
    }

    fn round_trip(&self, memory: Memory) -> Result<String> {
        let (owner, mut buffer, seed) = (self.take_over()?, self.lease(memory)?, fastrand::u32(..));
        let mut fresh = vec![1; BYTES];
        buffer.read(0, &mut fresh)?;
        ensure!(fresh.iter().all(|&byte| byte == 0), "a new buffer is not zeroed");
        buffer.attach(&owner)?;
        let pending = fill(&self.probe, buffer, seed, LATE / 10)?;
        ensure!(pending.is_ready_within(PATIENCE)?, "the daemon did not see the kernel end");
        let Completion::Ready(buffer) = pending.wait()? else { bail!("a timely result was set aside") };
        Self::propose(&owner, buffer.store(owner.domain())?)?.into_receipt()?;

        let named = owner.domain().get("model")?.value.and_then(|value| value.as_blob());
        let content = owner.domain().read_blob(named.context("the key names no blob")?)?;
        let is_right = |(number, word): (u32, &[u8; 4])| *word == probe_word(number, seed).to_le_bytes();
        let is_whole = content.len() == BYTES && (0..).zip(content.as_chunks().0).all(is_right);
        ensure!(is_whole, "the committed bytes are not what the kernel writes");
        Ok(format!("{} MiB computed, stored, committed and compared", BYTES >> 20))
    }

    fn late_result(&self) -> Result<String> {
        let (old, mut buffer) = (self.take_over()?, self.lease(Memory::Device)?);
        buffer.attach(&old)?;
        let pending = fill(&self.probe, buffer, 0, LATE)?;
        Self::propose(&self.take_over()?, "newer")?.into_receipt()?;
        ensure!(!pending.is_ready_within(Duration::ZERO)?, "the buffer was readable while its kernel ran");
        ensure!(pending.is_ready_within(PATIENCE)?, "the daemon did not see the kernel end");
        ensure!(matches!(pending.wait()?, Completion::Stale(_)), "the late result was not set aside");
        ensure!(
            matches!(Self::propose(&old, "late")?, Decision::StaleOwner { .. }),
            "the old owner committed"
        );
        ensure!(old.domain().get("model")?.value == Some("newer".into()), "the newer value is gone");
        Ok("set aside as stale after a takeover; the newer value stands".into())
    }

    fn killed_holder(&self) -> Result<String> {
        let mut command = Command::new(std::env::current_exe()?);
        command.envs(self.global.child_environment()?);
        command.args([HOLDER_COMMAND, self.uuid]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let (mut holder, mut line) = (command.spawn()?, String::new());
        let announced = BufReader::new(holder.stdout.take().expect("it is piped")).read_line(&mut line);
        let status = || self.client.call(BufferStatus { buffer: Text::from(line.trim()), wait_ms: 0 });
        let before = status();
        holder.kill().and_then(|()| holder.wait())?;
        ensure!(announced? > 0, "the holder could not launch its kernel");
        ensure!(before?.state == BufferState::DevicePending, "the holder's buffer was not pending");

        let start = Instant::now();
        while !status().is_err_and(|error| error.kind() == Some(ErrorKind::NotFound)) {
            ensure!(start.elapsed() < PATIENCE, "the lease outlived its holder");
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(format!("its pending buffer was freed within {} ms", start.elapsed().as_millis() + 1))
    }

    fn copy_rates(&self) -> Result<String> {
        let (mut device, mut leased) = (self.lease(Memory::Device)?, self.lease(Memory::Host)?);
        let mut rates = |host: &mut [u8]| -> Result<String> {
            let up = best_rate(|| device.write(0, host))?;
            Ok(format!("{up:.1} up and {:.1} down", best_rate(|| device.read(0, host))?))
        };
        let pinned = rates(leased.host_mut().expect("it is host memory"))?;
        Ok(format!("GB/s: leased {pinned}; pageable {}", rates(&mut vec![1; BYTES])?))
    }
}

fn best_rate(mut copy: impl FnMut() -> Result<(), client::Error>) -> Result<f64> {
    (0..5).try_fold(0.0, |best: f64, _| {
        let start = Instant::now();
        copy()?;
        Ok(best.max(BYTES as f64 / 1e9 / start.elapsed().as_secs_f64()))
    })
}
