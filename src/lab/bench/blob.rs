//! Storing a large blob, beside the disk's and the processor's limits, and what that costs another domain.
//!
//! A store is timed until its answer. The baseline allocates a new file, writes it with `O_DIRECT` and 32 MiB in
//! flight, and flushes it. Files are freed between turns, off the clock.

use std::cell::RefCell;
use std::fs::File;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use client::{Blob, Buffer, Domain, Owner, Proposal, Settings};
use kernel_iface::bulk_writer::BulkWriter;
use nix::fcntl::{FallocateFlags, FcntlArg, OFlag, fallocate, fcntl};

use super::measure::{Subject, Turn, median};
use super::meter::memory_kib;
use super::report::{Findings, Row};
use super::rig::{Rig, on_cpu};

const BLOB_BYTES: usize = 1 << 30;
/// More in flight than a store keeps, so that the baseline is the disk's limit and not this program's.
const RAW_PIECE_BYTES: usize = 4 << 20;
const RAW_DEPTH: u8 = 8;
const BYSTANDER_CASE: &str = "another domain's commits";

pub(super) fn run(rig: &Rig) -> Result<Findings> {
    let mut daemon = rig.daemon()?;
    let client = daemon.client()?;
    let (domain, pid) = (client.create_domain("blobs", Settings::new())?, client.status()?.pid);
    let mut buffer = client.lease(BLOB_BYTES)?;
    fastrand::Rng::with_seed(1).fill(&mut buffer);
    let (mut content, resident_kib) = (buffer.to_vec(), memory_kib(pid, |it| it.vmrss)?);

    // Freeing a file can take as long as writing it, and must not fall in the next subject's turn.
    let files = RefCell::new(Vec::new());
    let disk = Subject::new(
        "direct writes",
        repeat(|| write_raw(rig, &content).map(|it| files.borrow_mut().push(it))),
    );
    let disk = disk.then(|| {
        files.take();
        Ok(File::open(rig.directory())?.sync_all()?)
    });
    let store = Subject::new("blob.store", repeat(|| store_anew(&mut buffer, &domain).map(drop)));
    let hash = Subject::new("hashing on two cores", repeat(|| hash_on_two_cores(rig, &content)));
    let mut rows = rig.compare("1 GiB", Some(disk), [store.then(|| empty(&domain)), hash])?;
    let extra_mib = memory_kib(pid, |it| it.vmhwm)?.saturating_sub(resident_kib).div_ceil(1024);

    let bystander = daemon.client()?.create_domain("bystander", Settings::new())?.acquire("clerk")?;
    let (commits, paced_rate) = beside_stores(rig, &bystander, &domain, &mut buffer)?;
    let paced_share = paced_rate / rows[1].per_second;
    rows.extend(commits);

    let blob = store_anew(&mut buffer, &domain)?;
    content.copy_from_slice(&buffer);
    domain.acquire("trainer")?.commit(Proposal::new("step").put("model", blob))?.into_receipt()?;
    daemon.restart()?;
    let stored = daemon.client()?.domain("blobs").read_blob(blob)?;
    ensure!(stored == content, "the blob is not what was stored");
    let notes = vec![
        format!(
            "beside those commits, stores ran at {paced_rate:.2} GiB a second, or {paced_share:.2} of their rate alone"
        ),
        format!("the daemon's memory peaked {extra_mib} MiB above what it was with the buffer leased"),
        "the blob reads back whole after SIGKILL".into(),
    ];
    Ok(Findings::of(rows, notes).counting(BYSTANDER_CASE, "commits"))
}

/// With new content, so that no earlier file is replaced and freed.
fn store_anew(buffer: &mut Buffer, domain: &Domain) -> Result<Blob> {
    fastrand::fill(&mut buffer[..16]);
    Ok(buffer.store(domain)?)
}

fn empty(domain: &Domain) -> Result<()> {
    domain.client().delete_domain(domain.name())?;
    Ok(domain.client().create_domain(domain.name(), Settings::new()).map(drop)?)
}

fn repeat(mut operation: impl FnMut() -> Result<()>) -> impl FnMut(&mut Turn) -> Result<()> {
    move |turn| loop {
        let start = Instant::now();
        operation()?;
        turn.record(start.elapsed());
        if turn.is_over() {
            return Ok(());
        }
    }
}

/// A new file, allocated, written and flushed, with nothing copied or hashed once the staging is full.
fn write_raw(rig: &Rig, content: &[u8]) -> Result<File> {
    let file = tempfile::tempfile_in(rig.directory())?;
    if rig.setting.io.direct {
        fcntl(&file, FcntlArg::F_SETFL(OFlag::O_DIRECT))?;
    }
    let _ = fallocate(&file, FallocateFlags::empty(), 0, content.len().try_into()?);
    let mut writer = BulkWriter::new(&file, RAW_PIECE_BYTES, RAW_DEPTH)?;
    for (number, piece) in (0..).zip(content.chunks(RAW_PIECE_BYTES)) {
        writer.write(number * RAW_PIECE_BYTES as u64, piece.len(), |staging| {
            if number < RAW_DEPTH.into() {
                staging.copy_from_slice(piece);
            }
            Ok(())
        })?;
    }
    writer.finish()?;
    file.sync_all()?;
    Ok(file)
}

fn hash_on_two_cores(rig: &Rig, content: &[u8]) -> Result<()> {
    let (left, right) = content.split_at(content.len() / 2);
    thread::scope(|scope| {
        let cpu = rig.setting.server_cpu;
        let other = scope.spawn(move || on_cpu(cpu, || Ok(blake3::hash(left))));
        std::hint::black_box((blake3::hash(right), other.join().expect("hashing does not panic")?));
        Ok(())
    })
}

/// One commit at a time, in a domain that stores nothing. It returns the stores' rate meanwhile too.
fn beside_stores(
    rig: &Rig,
    bystander: &Owner,
    domain: &Domain,
    buffer: &mut Buffer,
) -> Result<(Vec<Row>, f64)> {
    let commit = |turn: &mut Turn| -> Result<()> {
        let (start, op) = (Instant::now(), format!("{:032x}", fastrand::u128(..)));
        bystander.commit(Proposal::new(op).add("n", 1))?.into_receipt()?;
        turn.record(start.elapsed());
        Ok(())
    };
    let alone = Subject::new("alone", |turn| {
        while commit(turn).map(|()| !turn.is_over())? {}
        Ok(())
    });
    let mut store_rates = Vec::new();
    let beside = Subject::new("during stores", |turn| {
        let deadline = turn.deadline;
        thread::scope(|scope| {
            let storer = scope.spawn(|| {
                loop {
                    let start = Instant::now();
                    store_anew(buffer, domain)?;
                    store_rates.push(start.elapsed().as_secs_f64().recip());
                    if Instant::now() >= deadline {
                        return Ok(());
                    }
                }
            });
            while commit(turn).map(|()| !storer.is_finished())? {}
            storer.join().expect("storing does not panic")
        })
    });
    let rows = rig.compare(BYSTANDER_CASE, Some(alone), [beside.then(|| empty(domain))])?;
    Ok((rows, median(store_rates.into_iter())))
}
