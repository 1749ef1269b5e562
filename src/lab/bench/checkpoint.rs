//! The guarded commit while the log of its domain, of 1 GiB, is being compacted.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::Result;
use client::{Encoding, Proposal};

use super::commit::{SHAPES, guarded_load};
use super::dialects::verify_domain;
use super::measure::Subject;
use super::report::Findings;
use super::rig::Rig;

const DOMAIN: &str = "bench";
const KEYS: u32 = 1 << 20;
const VALUE_BYTES: usize = 1024;
const KEYS_PER_FILL: u32 = 4096;
/// How often the load looks whether the checkpoint has ended.
const SLICE: Duration = Duration::from_millis(20);

pub(super) fn run(rig: &Rig) -> Result<Findings> {
    let (daemon, keys) = (rig.daemon_with_room()?, KEYS / rig.plan.shrink);
    let (owner, load) = guarded_load(&daemon, DOMAIN, Encoding::Compact)?;
    let (load, fills) = (RefCell::new(load), Cell::new(0_u32));
    let fill = || {
        rig.check_interrupt()?;
        let (number, mut value) = (fills.replace(fills.get() + 1), vec![0; VALUE_BYTES]);
        let written = (0..KEYS_PER_FILL).map(|offset| (number.wrapping_mul(KEYS_PER_FILL) + offset) % keys);
        fastrand::fill(&mut value);
        let fill = Proposal::new(format!("fill {number}"));
        owner
            .commit(written.fold(fill, |fill, key| fill.put(format!("ballast/{key}"), &*value)))?
            .into_receipt()?;
        anyhow::Ok(())
    };
    rig.announce("filling the domain");
    (0..keys.div_ceil(KEYS_PER_FILL)).try_for_each(|_| fill())?;

    let mut findings = Findings::default();
    for shape in SHAPES {
        let usual = Subject::new("usual", |turn| load.borrow_mut().run(shape, turn)).after(|| {
            daemon.wait_for_checkpoints();
            Ok(())
        });
        let during = Subject::new("during compaction", |turn| {
            loop {
                turn.deadline = Instant::now() + SLICE;
                load.borrow_mut().run(shape, turn)?;
                if !daemon.is_checkpointing() {
                    return Ok(());
                }
            }
        });
        // Only enough log makes a checkpoint due.
        let during = during.after(|| {
            daemon.wait_for_checkpoints();
            while fill().map(|()| !daemon.is_checkpointing())? {}
            Ok(())
        });
        let rows = rig.compare(&shape.to_string(), Some(usual), [during])?;
        findings
            .notes
            .push(format!("{shape}: p99 is {:.1} times the usual", rows[1].p99_us / rows[0].p99_us));
        findings.rows.extend(rows);
    }
    let (load, size) = (load.borrow(), bytesize::ByteSize(u64::from(keys) * VALUE_BYTES as u64));
    verify_domain(
        &daemon.client()?,
        DOMAIN,
        load.acknowledged + u64::from(fills.get()),
        load.lanes.iter().copied(),
    )?;
    findings.notes.push(format!(
        "the domain's values are {size}; all {} acknowledged commits are there",
        load.acknowledged
    ));
    Ok(findings)
}
