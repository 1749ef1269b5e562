//! The guarded commit: one round trip that looks up a commit key, checks a fence and two versions, writes two
//! values of 100 bytes, and is answered once durable.

use anyhow::Result;

use super::dialects::{Resp, Smpdc};
use super::load::{Dialect, Load, Shape};
use super::measure::Subject;
use super::servers::Server;
use super::{Findings, Rig, floor};
use crate::client::{Encoding, Owner, Settings};

pub(super) const CONNECTIONS_MAX: usize = 16;
pub(super) const PIPELINED: Shape = Shape(CONNECTIONS_MAX, 32);
pub(super) const SHAPES: [Shape; 3] = [Shape(1, 1), Shape(CONNECTIONS_MAX, 1), PIPELINED];

pub(super) fn run(rig: &Rig) -> Result<Findings> {
    // Each encoding has a daemon to itself, so that both domains sit on the first shard, like the peer.
    let mut daemons = Vec::new();
    for (name, encoding) in [("smpdc JSON", Encoding::Json), ("smpdc MessagePack", Encoding::MessagePack)] {
        let daemon = rig.daemon()?;
        daemons.push((name, guarded_load(&daemon, "bench", encoding)?.1, daemon));
    }
    let mut peer = match rig.peer()? {
        Some(peer) => Some((Load::new(&peer.socket, Resp::new(&peer.socket)?, CONNECTIONS_MAX)?, peer)),
        None => None,
    };

    let mut findings = Findings::default();
    for shape @ Shape(connections, depth) in SHAPES {
        let baseline = peer.as_mut().map(|(load, peer)| load.subject(&peer.name, shape));
        let floor = (connections * depth == 1).then(|| floor::subject(rig)).transpose()?;
        let subjects = daemons.iter_mut().map(|(name, load, _)| load.subject(name, shape)).chain(floor);
        findings.rows.extend(rig.compare(&format!("{connections}x{depth}"), baseline, subjects)?);
    }

    let stored =
        |name: &str, count| format!("{name}: all {count} acknowledged commits are there after SIGKILL");
    for (name, load, daemon) in &mut daemons {
        daemon.restart()?;
        load.verify(&daemon.client()?)?;
        findings.notes.push(stored(name, load.acknowledged));
    }
    findings.notes.push(match &mut peer {
        Some((load, peer)) => {
            peer.restart()?;
            load.verify(&peer.socket)?;
            stored(&peer.name, load.acknowledged)
        }
        None => "peer skipped: neither valkey-server nor redis-server is on PATH".into(),
    });
    Ok(findings)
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
}
