//! What effects cost: their whole life beside a plain commit, their way to a receiver, and a long backlog.
//!
//! In the first case every guarded commit carries one effect. One worker on the load's CPU claims and settles them, and
//! a turn lasts until its last settlement is durable. After SIGKILL, no effect may come back. The second case sends one
//! commit at a time through the daemon's own worker, signed and without TLS. That worker and the receiver are not pinned.

use std::io::{BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use client::{Effect, Encoding, Outcome, Proposal, Settings, Text};
use protocol::limits::REPLY_BYTES_MAX;
use protocol::wire::{self, Framer, Id, MESSAGEPACK_GREETING};
use protocol::{CommitPropose, Decision, EffectClaim, EffectSettle, Empty};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::commit::{PIPELINED, guarded_load};
use super::dialects::Smpdc;
use super::http;
use super::load::Load;
use super::measure::{Subject, Turn};
use super::report::{Findings, Row};
use super::rig::Rig;
use super::servers::Server;

const ENCODING: Encoding = Encoding::Compact;
const DOMAIN: &str = "bench";
const TARGET: &str = "receiver";
const PAYLOAD_BYTES: usize = 100;
const CLAIMED_MAX: usize = 4096;
const BACKLOG_COMMITS: usize = 1000;
const EFFECTS_PER_BACKLOG_COMMIT: usize = 1000;
const PATIENCE: Duration = Duration::from_secs(30);
const CLAIM_ID: u64 = 1;
const SETTLE_ID: u64 = 2;
const COMMIT_ID: u64 = 3;

fn effect(name: &str, target: &str) -> Effect {
    Effect::new(name, target, "p".repeat(PAYLOAD_BYTES))
}

pub(super) fn run(rig: &Rig) -> Result<Findings> {
    let mut findings = whole_life(rig)?;
    findings.rows.extend(to_receiver(rig)?);
    findings.rows.extend(beside_backlog(rig)?);
    Ok(findings)
}

fn whole_life(rig: &Rig) -> Result<Findings> {
    let (plain, mut daemons) = (rig.daemon()?, [rig.daemon()?, rig.daemon()?]);
    let mut guarded = guarded_load(&plain, DOMAIN, ENCODING)?.1;
    let (mut each, mut together) = (Cycle::new(&daemons[0], false)?, Cycle::new(&daemons[1], true)?);
    let rows = rig.compare(
        "16x32",
        Some(guarded.subject("guarded commit", PIPELINED)),
        [
            Subject::new("commit, claim, settle each", |turn| each.run(turn)),
            Subject::new("commit, claim, settle together", |turn| together.run(turn)),
        ],
    )?;
    for daemon in &mut daemons {
        daemon.restart()?;
        ensure!(backlog_of(daemon)? == 0, "a settled effect came back");
    }
    each.load.verify(&daemons[0].client()?)?;
    let settled = each.worker.settled + together.worker.settled;
    Ok(Findings::of(rows, vec![format!("all {settled} effects are still settled after SIGKILL")]))
}

fn backlog_of(daemon: &Server) -> Result<u64> {
    Ok(daemon.client()?.domains()?.iter().map(|info| info.usage.effects).sum())
}

/// Guarded commits with one effect each, and one worker that claims and acknowledges them.
struct Cycle {
    load: Load<Smpdc>,
    worker: Worker,
}

struct Worker {
    stream: UnixStream,
    /// With one, all that a claim brought is settled by one commit. Else each effect has its `effect.settle`.
    fence: Option<Text>,
    settled: u64,
    input: Vec<u8>,
}

/// Cheaper to decode than whole claims.
#[derive(Deserialize)]
struct Claims {
    effects: Vec<Claimed>,
}

#[derive(Deserialize)]
struct Claimed {
    claim: Text,
}

impl Cycle {
    fn new(daemon: &Server, settles_together: bool) -> Result<Self> {
        let owner = daemon.client()?.create_domain(DOMAIN, Settings::new())?.acquire("load")?;
        let dialect = Smpdc::with_effects(&owner, ENCODING, vec![effect("notify", TARGET)]);
        let mut stream = UnixStream::connect(&daemon.socket)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(MESSAGEPACK_GREETING)?;
        let fence = settles_together.then(|| owner.fence());
        let worker = Worker { stream, fence, settled: 0, input: vec![0; 8 << 20] };
        Ok(Self { load: Load::new(&daemon.socket, dialect, PIPELINED.0)?, worker })
    }

    /// The turn lasts until the last settlement is answered. The worker shares the load's CPU.
    fn run(&mut self, turn: &mut Turn) -> Result<()> {
        let (Self { load, worker }, goal) = (self, AtomicU64::new(u64::MAX));
        thread::scope(|scope| {
            let worker = scope.spawn(|| worker.settle_all(&goal));
            let loaded = load.run(PIPELINED, turn);
            goal.store(load.acknowledged, SeqCst);
            worker.join().expect("a panic ends the process").and(loaded)
        })
    }
}

impl Worker {
    /// Sends the settlements of one claim along with the next claim, until `goal` effects are settled.
    fn settle_all(&mut self, goal: &AtomicU64) -> Result<()> {
        let (domain, max) = (DOMAIN.into(), Some(CLAIMED_MAX));
        let claim = EffectClaim { domain, target: TARGET.into(), max, wait_ms: 1, ..Default::default() };
        let (mut claims, mut output) = (Vec::new(), Vec::new());
        while self.settled < goal.load(SeqCst) {
            let settlements = self.encode_settlements(claims, &mut output);
            wire::encode_call(ENCODING, CLAIM_ID, &claim, &mut output);
            self.stream.write_all(&output)?;
            output.clear();
            claims = self.receive(settlements + 1)?;
        }
        Ok(())
    }

    /// Returns the number of requests.
    fn encode_settlements(&mut self, claims: Vec<Text>, output: &mut Vec<u8>) -> usize {
        let count = claims.len();
        self.settled += count as u64;
        if let Some(fence) = self.fence.clone().filter(|_| count > 0) {
            let (domain, op) = (DOMAIN.into(), format!("settled-{}", self.settled).into());
            let commit = CommitPropose { domain, fence, op, settles: claims, ..CommitPropose::default() };
            wire::encode_call(ENCODING, COMMIT_ID, &commit, output);
            return 1;
        }
        for claim in claims {
            let settle = EffectSettle {
                domain: DOMAIN.into(),
                claim,
                outcome: Outcome::Acknowledged,
                ..Default::default()
            };
            wire::encode_call(ENCODING, SETTLE_ID, &settle, output);
        }
        count
    }

    /// Returns the claims in the replies.
    fn receive(&mut self, mut unanswered: usize) -> Result<Vec<Text>> {
        let (mut claims, mut start, mut end) = (Vec::new(), 0, 0);
        while unanswered > 0 {
            match Framer::new(ENCODING, REPLY_BYTES_MAX).next(&self.input[start..end]) {
                Ok(Some(frame)) => {
                    match wire::reply_id(ENCODING, frame.message) {
                        Ok(Id::Number(SETTLE_ID)) => _ = decode::<Empty>(frame.message)?,
                        Ok(Id::Number(COMMIT_ID)) => _ = decode::<Decision>(frame.message)?.into_receipt()?,
                        _ => claims
                            .extend(decode::<Claims>(frame.message)?.effects.into_iter().map(|it| it.claim)),
                    }
                    (start, unanswered) = (start + frame.length, unanswered - 1);
                }
                Ok(None) => match self.stream.read(&mut self.input[end..])? {
                    0 => bail!("the daemon hung up"),
                    bytes => end += bytes,
                },
                Err(_) => bail!("a reply is oversized"),
            }
        }
        Ok(claims)
    }
}

fn decode<T: DeserializeOwned + 'static>(reply: &[u8]) -> Result<T> {
    Ok(wire::decode_reply(ENCODING, reply).map_err(anyhow::Error::msg)?.1?)
}

/// From just before a commit is sent until the built-in worker's whole request is at a receiver on loopback.
fn to_receiver(rig: &Rig) -> Result<Vec<Row>> {
    let (listener, secret) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, rig.directory().join("secret"));
    fs::write(&secret, format!("whsec_{}", "A".repeat(32)))?;
    let daemon = rig.daemon_with(&format!(
        "[targets.{TARGET}]\nurl = 'http://{}/'\nsecret_file = {}\ndomains = [{{ name = '{DOMAIN}', creator = {} }}]",
        listener.local_addr()?,
        toml::Value::from(std::path::absolute(secret)?.to_string_lossy().into_owned()),
        nix::unistd::geteuid(),
    ))?;
    let (arrived, arrivals) = mpsc::channel();
    thread::Builder::new().spawn(move || receive(&listener, &arrived))?;
    let (owner, mut sent) =
        (daemon.client()?.create_domain(DOMAIN, Settings::new())?.acquire("load")?, 0_u64);
    let one_at_a_time = |turn: &mut Turn| {
        loop {
            sent += 1;
            let start = Instant::now();
            owner.commit(Proposal::new(sent.to_string()).effect(effect("notify", TARGET)))?.into_receipt()?;
            turn.record(arrivals.recv_timeout(PATIENCE).context("an effect never arrived")? - start);
            if turn.is_over() {
                return Ok(());
            }
        }
    };
    rig.compare("1x1", None, [Subject::new("commit to HTTP receiver", one_at_a_time)])
}

fn receive(listener: &TcpListener, arrived: &mpsc::Sender<Instant>) {
    for stream in listener.incoming().map_while(Result::ok) {
        let (mut stream, arrived) = (BufReader::new(stream), arrived.clone());
        thread::spawn(move || -> Result<()> {
            while http::read_request(&mut stream)?.is_some() {
                arrived.send(Instant::now())?;
                stream.get_mut().write_all(b"HTTP/1.1 204 No Content\r\n\r\n")?;
            }
            Ok(())
        });
    }
}

fn beside_backlog(rig: &Rig) -> Result<Vec<Row>> {
    let (empty, full) = (rig.daemon()?, rig.daemon()?);
    let (mut without, (owner, mut with)) =
        (guarded_load(&empty, DOMAIN, ENCODING)?.1, guarded_load(&full, DOMAIN, ENCODING)?);
    let effects: Vec<_> =
        (0..EFFECTS_PER_BACKLOG_COMMIT).map(|name| effect(&name.to_string(), "down")).collect();
    for number in 0..BACKLOG_COMMITS {
        rig.check_interrupt()?;
        let proposal =
            effects.iter().cloned().fold(Proposal::new(format!("backlog-{number}")), Proposal::effect);
        owner.commit(proposal)?.into_receipt()?;
    }
    let name = format!("{} effects waiting", backlog_of(&full)?);
    rig.compare(
        "16x32 beside a backlog",
        Some(without.subject("no effects", PIPELINED)),
        [with.subject(&name, PIPELINED)],
    )
}
