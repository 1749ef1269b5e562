//! The Rust executor and its one-call forms.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::mpsc::channel;
use std::time::Duration;

use kernel_iface::cpu_mask::affinity;
use smpdc::client::*;

use crate::harness::{Daemon, PATIENCE, eventually};

fn start() -> (Daemon, Owner, Executor) {
    let daemon = Daemon::start();
    let owner = daemon.owner(Settings::new());
    let executor = Executor::start(owner.domain(), ["a", "b", "c"]).unwrap();
    (daemon, owner, executor)
}

fn stored(owner: &Owner, key: &str) -> Option<Value> {
    owner.domain().get(key).unwrap().value
}

#[test]
fn a_race_cancels_its_losers_and_runs_again_on_a_changed_input() {
    let (_daemon, owner, executor) = start();
    let (rival, runs) = (owner.clone(), Arc::new(AtomicU32::new(0)));
    let counted = runs.clone();
    let compute = move |attempt: &Attempt| {
        if attempt.worker().flow() != "b" {
            attempt.is_cancelled_within(Duration::MAX);
            return Ok(Candidate::new().put("x", "late"));
        }
        counted.fetch_add(1, SeqCst);
        rival.commit(Proposal::new("rival").put("config", 7))?;
        Ok::<_, Error>(Candidate::new().put("x", attempt.input("config").cloned().unwrap_or_default()))
    };
    let first = executor.race(&owner, Round::new("op").inputs(["config"]), compute.clone()).unwrap();
    let again = executor.race(&owner, Round::new("op").inputs(["config"]), compute).unwrap();
    assert_eq!((stored(&owner, "x"), runs.load(SeqCst)), (Some(7.into()), 2));
    assert_eq!((again.index, again.round), (first.index, None));
    assert_eq!(owner.domain().evidence("op").unwrap().map(Box::new), first.round.unwrap().outcome);
    executor.stop().unwrap();
}

#[test]
fn agreement_outvotes_a_wrong_flow_and_explains_its_absence() {
    let (_daemon, owner, executor) = start();
    let floats = |number: f32| [number, 2.0].map(f32::to_le_bytes).concat();
    let round = Round::new("op").tolerance(0.0, 1e-3, Some(Elements::F32));
    let compute = move |attempt: &Attempt| {
        Ok::<_, Error>(Candidate::new().put("x", floats([9.0, 1.0, 1.0001][attempt.worker().number()])))
    };
    executor.agree(&owner, 2, round, compute).unwrap();
    assert!([1.0, 1.0001].map(|number| Some(floats(number).into())).contains(&stored(&owner, "x")));

    let failure = executor.agree(&owner, 2, Round::new("other"), |attempt| match attempt.worker().number() {
        0 => Ok(Candidate::new().put("y", 1)),
        1 => Err("out of paper"),
        _ => panic!("on purpose"),
    });
    let message = failure.unwrap_err().to_string();
    assert!(
        ["invalid_evidence", "out of paper", "panicked"].iter().all(|part| message.contains(part)),
        "{message}"
    );
    assert_eq!(stored(&owner, "y"), None);
}

#[test]
fn shards_rebuild_a_value_through_a_restart_of_the_daemon() {
    let (daemon, owner, executor) = start();
    let value: Vec<u8> = (0..=250).cycle().take(100_000).collect();
    let Split { manifest, shards, .. } = owner.domain().split(&value, 2, 3).unwrap();
    let (daemon, runs) = (Arc::new(std::sync::Mutex::new(daemon)), AtomicU32::new(0));
    let restarted = daemon.clone();
    let recovered = executor.reconcile(&owner, Round::new("op").recover("x", *manifest), move |attempt| {
        let number = attempt.worker().number();
        if number == 2 && runs.fetch_add(1, SeqCst) == 0 {
            restarted.lock().unwrap().restart();
        }
        Ok::<_, Error>(Candidate::new().shard(if number == 0 {
            vec![0; 64].into()
        } else {
            shards[number].clone()
        }))
    });
    assert_eq!(recovered.unwrap().round.unwrap().outcome.unwrap().valid_shards, [1, 2]);
    assert_eq!(stored(&owner, "x"), Some(value.into()));
}

#[test]
fn a_flow_keeps_its_mailbox_when_moved_and_restarted() {
    let (daemon, owner, executor) = start();
    let cpus = |executor: &Executor| {
        let own_cpus = |_: &FlowWorker| affinity(nix::unistd::gettid().as_raw().unsigned_abs()).unwrap();
        executor.spawn("a", own_cpus).unwrap().wait().unwrap()
    };
    let (client, root) = (daemon.client(), owner.domain().open_event(10).unwrap());
    assert_eq!(cpus(&executor), client.flows().unwrap()[0].cpus);
    root.send(Message::to("a").body(1)).unwrap();
    let elsewhere = Destination::new().cpus(client.flows().unwrap().remove(1).cpus);
    assert_eq!(client.move_flow("a", elsewhere).unwrap().cpus, cpus(&executor));
    assert!(executor.spawn("a", |_| panic!("on purpose")).unwrap().wait().is_err());
    executor.stop().unwrap();
    assert_eq!(client.flows().unwrap(), []);
    for sent in root.post_all(vec![Message::to("a").body("no number"), Message::to("a").body(2)]).unwrap() {
        sent.wait().unwrap();
    }

    let (executor, fence) = (Executor::start(owner.domain(), ["a"]).unwrap(), owner.fence());
    let add = move |worker: &FlowWorker, received: &Received| {
        let amount = received.message.body.as_ref().and_then(Value::as_integer).ok_or("not a number")?;
        let added = worker.domain().with_fence(&fence).transact(format!("add-{amount}"), |branch| {
            branch.add("sum", amount);
            Ok::<_, Error>(())
        });
        added.map(drop).map_err(|_| "not committed")
    };
    executor.serve(add).unwrap();
    let event = root.finish(PATIENCE).unwrap();
    assert_eq!(
        (event.quiescent, event.done, event.failed, stored(&owner, "sum")),
        (true, 2, 1, Some(3.into()))
    );
    assert!(executor.stop().unwrap_err().to_string().contains("not a number"));
}

#[test]
fn an_executor_serves_again_after_a_restart_of_the_daemon() {
    let (mut daemon, owner, executor) = start();
    let (handled, bodies) = channel();
    executor.serve(move |_, received| handled.send(received.message.body.clone())).unwrap();
    daemon.restart();
    let root = eventually(|| owner.domain().open_event(1).ok());
    root.send(Message::to("c").body("hello")).unwrap();
    assert_eq!(bodies.recv_timeout(PATIENCE).unwrap(), Some("hello".into()));
    assert!(root.finish(PATIENCE).unwrap().quiescent);
}
