//! Pipelined messages from the Rust client, and what rounds and messages cost a commit that uses neither.
//!
//! One thread sends them on one connection, and receives and acknowledges them in batches on another.

use std::cell::Cell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use client::{Domain, Encoding, Executor, Handling, Message, Round, Settings};

use super::commit::{PIPELINED, guarded_load};
use super::measure::{Subject, Turn};
use super::report::{Findings, Row};
use super::rig::Rig;

const BODY: [u8; 100] = [7; _];
const BATCH: usize = 256;
const FLOW: &str = "receiver";
/// Of open rounds, and of queued messages.
const STANDING: u64 = 1000;
const LONG: Duration = Duration::from_secs(24 * 3600);
const BYSTANDER_CASE: &str = "guarded commit 16x32";

pub(super) fn run(rig: &Rig) -> Result<Findings> {
    let daemon = rig.daemon()?;
    let (_, mut load) = guarded_load(&daemon, "bench", Encoding::Compact)?;
    let messenger = rig.daemon()?;
    let sender = messenger.client()?.create_domain("bench", Settings::new())?;
    let receiver = messenger.client()?.domain("bench");
    let (sender, receiver, delivered) = (&sender, &receiver, &Cell::new(0));
    let messages = [1, 32].map(|per_write| {
        Subject::new(format!("messages, {per_write} a write"), move |turn| {
            pass(sender, receiver, per_write, turn).map(|count| delivered.update(|sum| sum + count))
        })
    });
    // A flow of another thread, which leaves this one's CPU to the rig.
    let flow = Executor::start(receiver, [FLOW])?;
    let mut rows =
        rig.compare("pipelined", Some(load.subject("guarded commits 16x32", PIPELINED)), messages)?;
    flow.stop()?;
    let delivered = delivered.get();
    rows.extend(beside_rounds_and_messages(rig)?);
    let note = format!("all {delivered} messages came in order, and each event was quiescent");
    Ok(Findings::of(rows, vec![note]).counting(BYSTANDER_CASE, "guarded commits"))
}

/// A message counts once it is sent, received and acknowledged. Each is a request of its own.
fn pass(sender: &Domain, receiver: &Domain, per_write: usize, turn: &mut Turn) -> Result<u64> {
    let (root, mut in_flight, mut count) = (sender.open_event(u64::MAX)?, VecDeque::new(), 0);
    while count == 0 || !turn.is_over() {
        let start = Instant::now();
        for _ in 0..BATCH / per_write {
            in_flight.extend(root.post_all(vec![Message::to(FLOW).body(&BODY[..]); per_write])?);
        }
        while !in_flight.is_empty() {
            let batch = receiver.receive(FLOW, &[], BATCH, Duration::from_secs(30))?;
            ensure!(!batch.is_empty(), "a message was lost");
            for received in &batch {
                let sent = in_flight.pop_front().map(|sent| sent.wait()).transpose()?;
                ensure!(
                    sent.is_some_and(|sent| sent.message == received.message.message),
                    "a message is out of order"
                );
            }
            receiver.ack(batch.into_iter().map(|received| received.cause), Handling::Done)?;
        }
        let latency = start.elapsed();
        (0..BATCH).for_each(|_| turn.record(latency));
        count += BATCH as u64;
    }
    let event = root.finish(Duration::ZERO)?;
    ensure!(event.quiescent && event.done == count, "{count} messages ended as {event:?}");
    Ok(count)
}

fn beside_rounds_and_messages(rig: &Rig) -> Result<Vec<Row>> {
    let (quiet, busy) = (rig.daemon()?, rig.daemon()?);
    let (_, mut alone) = guarded_load(&quiet, "bench", Encoding::Compact)?;
    let (owner, mut beside) = guarded_load(&busy, "bench", Encoding::Compact)?;
    let (_flow, root) = (Executor::start(owner.domain(), [FLOW])?, owner.domain().open_event(STANDING)?);
    for number in 0..STANDING {
        owner.domain().open_round(Round::new(format!("round-{number}")).race().ttl(LONG))?;
        root.send(Message::to(FLOW).body(&BODY[..]).ttl(LONG))?;
    }
    let beside = beside.subject(&format!("{STANDING} rounds and messages"), PIPELINED);
    rig.compare(BYSTANDER_CASE, Some(alone.subject("none", PIPELINED)), [beside])
}
