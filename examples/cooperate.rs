//! Three pinned flows race, vote, and pass messages around. It needs a running daemon.
//!
//!     cargo run --example cooperate

use std::time::Duration;

use smpdc::client::{
    Candidate, Client, Error, ErrorKind, Executor, Message, Owner, Proposal, Round, Settings, Value,
};

const FLOWS: [&str; 3] = ["example-a", "example-b", "example-c"];

fn main() -> Result<(), Error> {
    let (client, name) = (Client::connect()?, format!("cooperate-{}", std::process::id()));
    let owner = client.create_domain(&name, Settings::new())?.acquire("main")?;
    owner.commit(Proposal::new("setup").put("n", 100_000))?.into_receipt()?;
    let executor = Executor::start(owner.domain(), FLOWS)?;
    race(&executor, &owner)?;
    agree(&executor, &owner)?;
    diffuse(&executor, &owner)?;
    executor.stop()?;
    client.delete_domain(name)
}

/// Race these three: the first answer commits, and the others are cancelled.
fn race(executor: &Executor, owner: &Owner) -> Result<(), Error> {
    executor.race(owner, Round::new("fetch"), |attempt| {
        let delay_ms = [5000, 10, 3000][attempt.worker().number()];
        if attempt.is_cancelled_within(Duration::from_millis(delay_ms)) {
            return Err("cancelled");
        }
        Ok(Candidate::new().put("winner", attempt.worker().flow()))
    })?;
    println!("race: the winner is {:?}", owner.domain().get("winner")?.value);
    Ok(())
}

/// Accept when two agree: three ways to add up 1/k² for k up to n, of which the first has a bug.
fn agree(executor: &Executor, owner: &Owner) -> Result<(), Error> {
    let round = Round::new("sum").inputs(["n"]).tolerance(1e-9, 0.0, None);
    executor.agree(owner, 2, round, |attempt| {
        let n = attempt.input("n").and_then(Value::as_integer).ok_or("n is not an integer")?;
        let term = |k: i64| (k as f64).powi(-2);
        let sum: f64 = match attempt.worker().number() {
            0 => (2..=n).map(term).sum(),
            1 => (1..=n).map(term).sum(),
            _ => (1..=n).rev().map(term).sum(),
        };
        Ok::<_, &str>(Candidate::new().put("sum", sum.to_string()))
    })?;
    println!("agree: the sum is {:?}", owner.domain().get("sum")?.value);
    for candidate in owner.domain().evidence("sum")?.into_iter().flat_map(|outcome| outcome.candidates) {
        println!("  {}: {}", candidate.source.flow.unwrap_or_default(), candidate.status);
    }
    Ok(())
}

/// Each flow answers every message with one to each of the others. Only the budget ends that.
fn diffuse(executor: &Executor, owner: &Owner) -> Result<(), Error> {
    executor.serve(|worker, received| {
        for other in FLOWS.into_iter().filter(|&other| other != worker.flow()) {
            match received.cause.send(Message::to(other).body("pass it on")) {
                Err(error) if error.kind() != Some(ErrorKind::Limit) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    })?;
    let root = owner.domain().open_event(1000)?;
    root.send(Message::to(FLOWS[0]).body("pass it on"))?;
    let event = root.finish(Duration::from_secs(10))?;
    println!("diffuse: {} messages handled, quiescent: {}", event.done, event.quiescent);
    Ok(())
}
