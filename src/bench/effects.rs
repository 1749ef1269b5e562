//! What effects cost: their whole life beside a plain commit, their way to a receiver, and a long backlog.

use std::fs;
use std::io::{BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::commit::{PIPELINED, guarded_load};
use super::dialects::Smpdc;
use super::load::Load;
use super::measure::{Subject, Turn};
use super::servers::Server;
use super::{Findings, Rig, Row, http};
use crate::client::{Effect, Encoding, Outcome, Proposal, Settings, Text};
use crate::protocol::limits::REPLY_BYTES_MAX;
use crate::protocol::wire::{self, Framer, MESSAGEPACK_GREETING};
use crate::protocol::{EffectClaim, EffectSettle, Method};

const ENCODING: Encoding = Encoding::MessagePack;
const DOMAIN: &str = "bench";
const TARGET: &str = "receiver";
const PAYLOAD_BYTES: usize = 100;
const CLAIMED_MAX: usize = 4096;
const BACKLOG_COMMITS: usize = 1000;
const EFFECTS_PER_BACKLOG_COMMIT: usize = 1000;
const PATIENCE: Duration = Duration::from_secs(30);

fn effect(name: &str, target: &str) -> Effect {
    Effect::new(name, target, "p".repeat(PAYLOAD_BYTES))
}

pub(super) fn run(rig: &Rig) -> Result<Findings> {
    let mut findings = Findings::default();
    let (plain, mut cycling) = (rig.daemon()?, rig.daemon()?);
    let (mut guarded, mut cycle) = (guarded_load(&plain, DOMAIN, ENCODING)?.1, Cycle::new(&cycling)?);
    findings.rows.extend(rig.compare(
        "16x32",
        Some(guarded.subject("guarded commit", PIPELINED)),
        [Subject::new("commit, claim and settle", |turn| cycle.run(turn))],
    )?);
    drop(plain);
    cycling.restart()?;
    cycle.load.verify(&cycling.client()?)?;
    ensure!(backlog_of(&cycling)? == 0, "a settled effect came back");
    findings.notes.push(format!("all {} effects are still settled after SIGKILL", cycle.load.acknowledged));
    drop(cycling);

    findings.rows.extend(to_receiver(rig)?);
    findings.rows.extend(beside_backlog(rig)?);
    Ok(findings)
}

fn backlog_of(daemon: &Server) -> Result<u64> {
    Ok(daemon.client()?.domains()?.iter().map(|info| info.usage.effects).sum())
}

/// Guarded commits with one effect each, and one worker that settles each effect with a request of its own.
struct Cycle {
    load: Load<Smpdc>,
    worker: UnixStream,
    settled: u64,
}

impl Cycle {
    fn new(daemon: &Server) -> Result<Self> {
        let owner = daemon.client()?.create_domain(DOMAIN, Settings::new())?.acquire("load")?;
        let dialect = Smpdc::with_effects(&owner, ENCODING, vec![effect("notify", TARGET)]);
        let mut worker = UnixStream::connect(&daemon.socket)?;
        worker.set_read_timeout(Some(PATIENCE))?;
        worker.write_all(MESSAGEPACK_GREETING)?;
        Ok(Self { load: Load::new(&daemon.socket, dialect, PIPELINED.0)?, worker, settled: 0 })
    }

    /// The turn lasts until the last settlement is answered. The worker shares the load's CPU.
    fn run(&mut self, turn: &mut Turn) -> Result<()> {
        let (Self { load, worker, settled }, goal) = (self, AtomicU64::new(u64::MAX));
        thread::scope(|scope| {
            let worker = scope.spawn(|| settle_all(worker, settled, &goal));
            let loaded = load.run(PIPELINED, turn);
            goal.store(load.acknowledged, SeqCst);
            worker.join().expect("a panic ends the process").and(loaded)
        })
    }
}

/// Sends the settlements of one claim together with the next claim, until `goal` effects are settled.
fn settle_all(stream: &mut UnixStream, settled: &mut u64, goal: &AtomicU64) -> Result<()> {
    /// Cheaper to decode than whole claims. A settlement's reply has no fields.
    #[derive(Deserialize)]
    struct Reply {
        #[serde(default)]
        effects: Vec<Claimed>,
    }
    #[derive(Deserialize)]
    struct Claimed {
        claim: Text,
    }
    let (domain, max) = (Text::from(DOMAIN), Some(CLAIMED_MAX));
    let claim =
        EffectClaim { domain: domain.clone(), target: TARGET.into(), max, lease_ms: None, wait_ms: 1 };
    let (mut claims, mut output, mut input) = (Vec::<Claimed>::new(), Vec::new(), vec![0; 8 << 20]);
    while *settled < goal.load(SeqCst) {
        let mut unanswered = claims.len() + 1;
        *settled += claims.len() as u64;
        for Claimed { claim } in claims.drain(..) {
            let settle = EffectSettle {
                domain: domain.clone(),
                claim,
                outcome: Outcome::Acknowledged,
                delay_ms: None,
            };
            wire::encode_request(ENCODING, 1, EffectSettle::NAME, &settle, &mut output);
        }
        wire::encode_request(ENCODING, 2, EffectClaim::NAME, &claim, &mut output);
        stream.write_all(&output)?;
        output.clear();
        let (mut start, mut end) = (0, 0);
        while unanswered > 0 {
            match Framer::new(ENCODING, REPLY_BYTES_MAX).next(&input[start..end]) {
                Ok(Some(frame)) => {
                    let reply =
                        wire::decode_reply::<Reply>(ENCODING, frame.message).map_err(anyhow::Error::msg)?;
                    claims.extend(reply.1?.effects);
                    (start, unanswered) = (start + frame.length, unanswered - 1);
                }
                Ok(None) => match stream.read(&mut input[end..])? {
                    0 => bail!("the daemon hung up"),
                    bytes => end += bytes,
                },
                Err(_) => bail!("a reply is oversized"),
            }
        }
    }
    Ok(())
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
