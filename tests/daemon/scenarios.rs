//! The three traces in appendix B of "Speculative Execution and Deterministic Commit", under their event numbers.

use smpdc::client::Value;

use crate::effects::effect;
use crate::flow_process::each;
use crate::harness::*;
use crate::powercut::Disk;
use crate::receiver::{Receiver, Step};
use crate::rounds::{open, outcome, propose, start};

#[test]
fn b1_a_candidate_that_wins_its_race_is_stale_all_the_same() {
    let (_daemon, mut owner, [mut a, ..]) = start(json!({}));
    let (op, result) = ("analyze/frame-007", json!({"analysis/frame-007": "for v3"}));

    // t0, t1: A computes its result from version 3 of the configuration.
    owner.put("v3", json!({"config": 3}));
    let round = open(&mut owner, op, json!({"mode": "race"}));

    // t3: version 4 is committed.
    let v4 = owner.put("v4", json!({"config": 4}));

    // t2, t4: the candidate arrives twice, counts once, and is verified.
    assert_eq!([a.submit(&round, result.clone()), a.submit(&round, result.clone())], ["verified"; 2]);
    assert_eq!(each(outcome(&mut owner, &round)["candidates"].take(), "status"), json!(["selected"]));

    // t5, t6: its commit is refused. Nor can it pass for a result of version 4.
    assert_eq!(propose(&mut owner, op, &round, result.clone()), "stale_snapshot");
    let mut relabelled = json!({"op": op, "evidence": round, "writes": puts(result)});
    let branch = owner.ok("branch.begin", json!({"keys": ["config"]}))["branch"].take();
    let mut in_branch = relabelled.clone();
    (in_branch["branch"], relabelled["reads"]) = (branch, json!([{"key": "config", "version": v4}]));
    assert_eq!(owner.ok("commit.propose", relabelled)["status"], "invalid_evidence");
    assert_eq!(owner.ok("branch.commit", in_branch)["status"], "invalid_evidence");
    assert_eq!(owner.get("analysis/frame-007"), Json::Null);

    // t7: a new candidate from version 4 commits, under the same key.
    let retry = open(&mut owner, op, json!({"mode": "race"}));
    let result = json!({"analysis/frame-007": "for v4"});
    a.submit(&retry, result.clone());
    let branch = owner.ok("branch.begin", json!({"keys": ["config"]}))["branch"].take();
    let commit = json!({"branch": branch, "op": op, "evidence": retry, "writes": puts(result)});
    assert_eq!(owner.ok("branch.commit", commit)["status"], "committed");
    assert_eq!(owner.ok("round.evidence", json!({"op": op}))["outcome"]["reads"][0]["version"], v4);
}

#[test]
fn b2_an_old_owner_wakes_up_and_decides_nothing() {
    let daemon = Daemon::start();
    let proposal = |op: &str, value: &str| json!({"op": op, "writes": puts(json!({"result": value}))});

    // A owns the domain, prepares P for key K, and is descheduled. B takes over.
    let (mut a, p) = (daemon.create("d", json!({})), proposal("K", "P"));
    let mut b = daemon.join(&a);
    assert_eq!(b.acquire(json!({"role": "main", "takeover": true}))["generation"], 2);

    // If A wakes up now, its fence is refused, and K stays open.
    assert_eq!(a.ok("commit.propose", p.clone())["status"], "stale_owner");
    assert_eq!(b.ok("commit.query", json!({"op": "K"}))["status"], "absent");

    // B commits Q under K.
    let index = b.put("K", json!({"result": "Q"}));

    // If A wakes up now, it is told of that decision. A new key does not help it.
    let refusal = a.ok("commit.propose", p);
    assert_eq!((&refusal["status"], &refusal["index"]), (&json!("conflict_same_key"), &json!(index)));
    assert_eq!(a.ok("commit.propose", proposal("K", "Q"))["status"], "already_decided");
    assert_eq!(a.ok("commit.propose", proposal("K2", "P"))["status"], "stale_owner");

    // There is one decision, and it is B's.
    let decisions = b.ok("commit.list", json!({}))["commits"].take();
    assert_eq!((each(decisions, "generation"), b.get("result")), (json!([2]), json!("Q")));
}

#[test]
fn b3_a_training_step_crosses_both_crash_windows() {
    let mut disk = Disk::mount(&[]);
    let mut daemon = disk.as_ref().map_or_else(Daemon::start, |disk| disk.daemon(""));
    let (receiver, mut b) = (Receiver::start([Step::DropAcknowledgement]), daemon.create("d", json!({})));
    let mut a = daemon.join(&b);
    b.put("run42/step7", json!({"model": 7, "optimizer": 7}));

    // 1, 2: A computes a tentative gradient, and freezes it once its bytes are complete.
    let branch = a.ok("branch.begin", json!({"keys": ["model", "optimizer"]}))["branch"].take();
    let gradient = daemon.client().domain("d").store_blob(b"gradient").unwrap();
    let writes = json!([{"key": "model", "add": 1}, {"key": "gradient", "value": Value::from(gradient)}]);
    let effects = json!([effect("step 8", json!({}))]);
    a.ok("branch.prepare", json!({"branch": branch, "writes": writes, "effects": effects}));
    assert!(a.statuses().is_empty());

    // 3, 4, 5: B has the reads validated and the commit made durable, and never reads the reply.
    b.send("branch.commit", json!({"branch": branch, "op": "run42/step8"}));
    eventually(|| (a.get("model") == 8).then_some(()));

    // 6, 7: the machine crashes, and recovery rebuilds the step once.
    daemon.config = receiver.target("mail", daemon.home(), "");
    let paused = receiver.record();
    match &mut disk {
        Some(disk) => disk.blackout(&mut daemon, 1, 0.0),
        None => daemon.restart(),
    }
    let mut b = daemon.join(&b);
    assert_eq!(b.get("model"), 8);

    // 8: the caller asks under the same key.
    let repeat = b.ok("commit.propose", json!({"op": "run42/step8", "writes": writes, "effects": effects}));
    assert_eq!((&repeat["status"], b.get("model")), (&json!("already_decided"), json!(8)));

    // 9, 10: the worker sends the effect, the receiver applies it, and the acknowledgement is lost.
    b.await_statuses(&["delivering"]);
    drop(paused);
    receiver.await_requests(1);
    assert_eq!(receiver.record().applied, ["step 8"]);

    // 11, 12: the worker retries under the same key, the receiver deduplicates, and the effect is acknowledged.
    b.await_statuses(&[]);
    let record = receiver.record();
    let keys: Vec<_> = record.requests.iter().map(|(_, request)| &request.headers()["webhook-id"]).collect();
    assert_eq!(keys, [&text(&repeat["effect_keys"][0]); 2]);
    assert_eq!(record.applied, ["step 8"]);
}
