//! A commit across two domains, each part of which is a whole guarded commit, beside the guarded commit in one.
//!
//! One shard decides both parts, so half the rate is the ceiling, and such commits are not staged in runs. With two
//! shards, one also waits to borrow from the other.

use std::cell::RefCell;

use anyhow::{Context, Result};
use client::{Encoding, Settings, Text};
use protocol::CommitAcross;
use protocol::wire::{self, MESSAGEPACK_GREETING};
use serde::Deserialize;

use super::commit::{PIPELINED, guarded_load};
use super::dialects::{ID, Template, guarded_commit, read_acknowledgement, verify_domain};
use super::load::{Acknowledgement, Dialect, Lane, Load, Shape};
use super::report::Findings;
use super::rig::Rig;
use super::servers::Server;

const ENCODING: Encoding = Encoding::Compact;
const DOMAINS: [&str; 2] = ["first", "second"];

pub(super) fn run(rig: &Rig) -> Result<Findings> {
    let single_daemon = rig.daemon()?;
    let (_owner, mut single) = guarded_load(&single_daemon, "bench", ENCODING)?;
    let mut subjects = Vec::new();
    for (name, shards) in [("two domains, one shard", 1), ("two domains, two shards", 2)] {
        let daemon = rig.daemon_with_shards(shards)?;
        subjects.push((name, Load::new(&daemon.socket, Across::new(&daemon)?, PIPELINED.0)?, daemon));
    }

    let mut findings = Findings::default();
    for shape @ Shape(connections, depth) in [Shape(1, 1), PIPELINED] {
        let baseline = Some(single.subject("one domain", shape));
        let across = subjects.iter_mut().map(|(name, load, _)| load.subject(name, shape));
        findings.rows.extend(rig.compare(&format!("{connections}x{depth}"), baseline, across)?);
    }

    for (name, Load { lanes, acknowledged, dialect, .. }, daemon) in &mut subjects {
        daemon.restart()?;
        verify_domain(&daemon.client()?, DOMAINS[0], *acknowledged, lanes.iter().copied())?;
        let seconds = lanes.iter().map(|lane| dialect.in_second(lane));
        verify_domain(&daemon.client()?, DOMAINS[1], *acknowledged, seconds)?;
        let note = format!("{name}: all {acknowledged} acknowledged commits are in both after SIGKILL");
        findings.notes.push(note);
    }
    Ok(findings)
}

struct Across {
    /// The request up to its second part, and from there on.
    halves: [Template; 2],
    /// By lane. A lane itself has its version in the first domain.
    second_versions: RefCell<Vec<u32>>,
}

impl Across {
    fn new(daemon: &Server) -> Result<Self> {
        let mut request = CommitAcross::default();
        for name in DOMAINS {
            let part =
                guarded_commit(&daemon.client()?.create_domain(name, Settings::new())?.acquire("load")?);
            request.op = part.op.clone();
            request.parts.push(part.into());
        }
        let mut head = Vec::new();
        wire::encode_call(ENCODING, ID.into(), &request, &mut head);
        let second = memchr::memmem::find(&head, DOMAINS[1].as_bytes()).context("it names both domains")?;
        let tail = head.split_off(second);
        let halves = [head, tail].map(|half| Template::of_request(half, ENCODING));
        Ok(Self { halves, second_versions: vec![0; PIPELINED.0 * PIPELINED.1].into() })
    }

    fn in_second(&self, lane: &Lane) -> Lane {
        let mut lane = *lane;
        lane.version = self.second_versions.borrow()[lane.number as usize];
        lane
    }
}

impl Dialect for Across {
    fn greeting(&self) -> &[u8] {
        MESSAGEPACK_GREETING
    }

    fn request(&self, lane: &Lane, output: &mut Vec<u8>) {
        self.halves[0].fill(lane, output);
        self.halves[1].fill(&self.in_second(lane), output);
    }

    fn acknowledgement(&self, input: &[u8]) -> Result<Option<Acknowledgement>> {
        #[derive(Deserialize)]
        struct Committed {
            status: Text,
            parts: Parts,
        }
        #[derive(Deserialize)]
        struct Parts {
            first: Part,
            second: Part,
        }
        #[derive(Deserialize)]
        struct Part {
            index: u32,
        }
        read_acknowledgement(ENCODING, input, |lane, Committed { status, parts }| {
            *self.second_versions.borrow_mut().get_mut(lane as usize)? = parts.second.index;
            (status == "committed").then_some(parts.first.index)
        })
    }
}
