//! The daemon's instructions for one guarded commit, counted by callgrind. The machine's noise cannot move that.
//!
//! It counts all threads, in the compact encoding. A full run adds MessagePack and JSON.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use client::Encoding;
use nix::sys::signal::Signal;

use super::commit::{ENCODINGS, PIPELINED, guarded_load};
use super::report::Findings;
use super::rig::Rig;
use super::servers::{Server, installed};

/// Enough for a checkpoint, which writes their decisions to the disk.
const COMMITS: u64 = 250_000;
/// Valgrind cannot follow io_uring, and makes the daemon as slow as a disk that hangs.
const CONFIG: &str = "engine = 'blocking'\nwrite_timeout_ms = 600000";

pub(super) fn run(rig: &Rig) -> Result<Findings> {
    let mut findings = Findings::default();
    let Some(valgrind) = installed("valgrind") else {
        findings.miss(&PIPELINED.to_string(), "smpdc", "valgrind is not installed");
        return Ok(findings);
    };
    let (idle, _) = count(rig, &valgrind, Encoding::Compact, 0)?;
    for (name, encoding) in ENCODINGS.into_iter().take(if rig.plan.is_full { ENCODINGS.len() } else { 1 }) {
        rig.announce(name);
        let (instructions, commits) = count(rig, &valgrind, encoding, COMMITS / u64::from(rig.plan.shrink))?;
        let each = instructions.saturating_sub(idle) / commits;
        findings
            .notes
            .push(format!("{name}: {each} instructions a commit, over {commits} commits at {PIPELINED}"));
    }
    Ok(findings)
}

/// The instructions of all threads in a daemon's whole life, and the commits in it.
fn count(rig: &Rig, valgrind: &Path, encoding: Encoding, commits: u64) -> Result<(u64, u64)> {
    let (config, profile) = (rig.directory().join("callgrind.toml"), rig.directory().join("callgrind.out"));
    fs::write(&config, CONFIG)?;
    // Valgrind reads `%` in a name as a pattern.
    let output = format!("--callgrind-out-file={}", profile.to_string_lossy().replace('%', "%%"));
    let wrapper = [valgrind.as_os_str(), "--tool=callgrind".as_ref(), output.as_ref()];
    let mut daemon = Server::smpdc_under(&wrapper, rig.directory(), Some(&config))?;
    let mut load = guarded_load(&daemon, "bench", encoding)?.1;
    load.run_until(commits, PIPELINED, rig)?;
    load.verify(&daemon.client()?)?;
    daemon.wait_for_checkpoints();
    daemon.fatal_signal = Signal::SIGTERM;
    daemon.kill();
    let profile = fs::read_to_string(profile).context("callgrind wrote no profile")?;
    let total =
        profile.lines().find_map(|line| line.strip_prefix("totals: ")).context("the profile has no total")?;
    Ok((total.parse()?, load.acknowledged))
}
