//! The guarded commit: one round trip that looks up a commit key, checks a fence and two versions, writes two
//! values of 100 bytes, and is answered once durable.
//!
//! A case is connections × commits in flight on each. One thread generates the load for every server, over a Unix
//! socket, on the core nearest to the daemon's first shard. Other suites make this commit in the compact encoding.

use anyhow::{Context, Result};
use client::{Encoding, Owner, Settings};

use super::dialects::{Resp, Smpdc};
use super::etcd::Cluster;
use super::floor;
use super::load::{Dialect, Load, Shape};
use super::measure::Subject;
use super::peers::Transactions;
use super::peers::postgres::{Postgres, Wire};
use super::peers::sqlite::Sqlite;
use super::report::Findings;
use super::rig::Rig;
use super::servers::Server;

pub(super) const CONNECTIONS_MAX: usize = 16;
pub(super) const SERIAL: Shape = Shape(1, 1);
pub(super) const PIPELINED: Shape = Shape(CONNECTIONS_MAX, 32);
pub(super) const SHAPES: [Shape; 3] = [SERIAL, Shape(CONNECTIONS_MAX, 1), PIPELINED];
pub(super) const ENCODINGS: [(&str, Encoding); 3] = [
    ("smpdc compact", Encoding::Compact),
    ("smpdc MessagePack", Encoding::MessagePack),
    ("smpdc JSON", Encoding::Json),
];

pub(super) fn run(rig: &Rig) -> Result<Findings> {
    // Each encoding has a daemon to itself, so that every domain sits on the first shard, like the peer.
    let mut daemons = Vec::new();
    for (name, encoding) in ENCODINGS {
        let daemon = rig.daemon()?;
        daemons.push((name, guarded_load(&daemon, "bench", encoding)?.1, daemon));
    }
    let mut findings = Findings::default();
    let mut valkey = findings.peer("Valkey", || {
        let Some(server) = rig.peer()? else { return Ok(None) };
        Ok(Some((Load::new(&server.socket, Resp::new(&server.socket)?, CONNECTIONS_MAX)?, server)))
    });
    let mut postgres = findings.peer("PostgreSQL", || {
        let Some(peer) = Postgres::start(rig.directory())? else { return Ok(None) };
        Ok(Some((Load::new(&peer.server.socket, Wire::new(), CONNECTIONS_MAX)?, peer)))
    });
    let mut etcd = findings.peer("etcd", || {
        let Some(mut cluster) = Cluster::new(rig.directory(), 1)? else { return Ok(None) };
        cluster.start()?;
        Ok(Some((Transactions::new(&cluster, 0, CONNECTIONS_MAX)?, cluster)))
    });
    let mut sqlite = Sqlite::create(rig.directory())?;

    // The fastest goes first: it ages each log, so that the others measure a server that has been running.
    for shape in SHAPES.into_iter().rev() {
        let baseline = valkey.as_mut().map(|(load, server)| load.subject(&server.name, shape));
        let mut subjects: Vec<_> =
            daemons.iter_mut().map(|(name, load, _)| load.subject(name, shape)).collect();
        subjects.extend(postgres.as_mut().map(|(load, peer)| load.subject(&peer.server.name, shape)));
        subjects.extend(etcd.as_mut().map(|(load, cluster)| load.subject(&cluster.name, shape)));
        if shape == SERIAL {
            subjects.extend([sqlite.subject(rig.setting.server_cpu), floor::subject(rig)?]);
        }
        findings.rows.splice(..0, rig.compare(&shape.to_string(), baseline, subjects)?);
    }

    let mut note = |name: &str, count: u64, more: &str| {
        findings.notes.push(format!("{name}: all {count} acknowledged commits are there{more}"));
    };
    for (name, load, daemon) in &mut daemons {
        let checkpoints: u64 = daemon.client()?.domains()?.iter().map(|info| info.counters.checkpoints).sum();
        daemon.restart()?;
        load.verify(&daemon.client()?)?;
        note(name, load.acknowledged, &format!(" after SIGKILL; compactions during the run: {checkpoints}"));
    }
    if let Some((load, server)) = &mut valkey {
        server.restart()?;
        load.verify(&server.socket)?;
        note(&server.name, load.acknowledged, " after SIGKILL");
    }
    if let Some((load, peer)) = &postgres {
        load.verify(peer)?;
        note(
            &peer.server.name,
            load.acknowledged,
            &format!("; serialization failures retried: {}", load.resent),
        );
    }
    if let Some((load, cluster)) = &etcd {
        load.verify()?;
        note(&cluster.name, load.acknowledged, "");
    }
    sqlite.verify()?;
    note(&sqlite.name, sqlite.acknowledged.into(), "");
    Ok(findings)
}

impl Findings {
    /// A peer that is absent, or will not start, leaves the others to be measured.
    fn peer<T>(&mut self, name: &str, start: impl FnOnce() -> Result<Option<T>>) -> Option<T> {
        let started = start().and_then(|peer| peer.context("it is not installed"));
        started
            .inspect_err(|cause| {
                SHAPES.iter().for_each(|it| self.miss(&it.to_string(), name, format_args!("{cause:#}")))
            })
            .ok()
    }
}

/// Creates a domain, and connects a load of guarded commits to it.
pub(super) fn guarded_load(
    daemon: &Server,
    domain: &str,
    encoding: Encoding,
) -> Result<(Owner, Load<Smpdc>)> {
    let owner = daemon.client()?.create_domain(domain, Settings::new())?.acquire("load")?;
    let load = Load::new(&daemon.socket, Smpdc::new(&owner, encoding), CONNECTIONS_MAX)?;
    Ok((owner, load))
}

impl<D: Dialect> Load<D> {
    pub(super) fn subject(&mut self, name: &str, shape: Shape) -> Subject<'_> {
        Subject::new(name, move |turn| self.run(shape, turn))
    }

    /// Off the clock, until at least so many commits are acknowledged.
    pub(super) fn run_until(&mut self, commits: u64, shape: Shape, rig: &Rig) -> Result<()> {
        while self.acknowledged < commits {
            rig.check_interrupt()?;
            self.subject("", shape).take_turn(rig.turn.get(), true)?;
        }
        Ok(())
    }
}
