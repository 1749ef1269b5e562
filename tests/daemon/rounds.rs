//! `round.*` and evidence, with real processes as the sources.

use std::thread;

use crate::flow_process::{FlowProcess, each};
use crate::harness::*;
use crate::recovery::has_checkpoint;

pub fn start(settings: Json) -> (Daemon, Raw, [FlowProcess; 3]) {
    let daemon = Daemon::start();
    let (owner, flows) =
        (daemon.create("d", settings), ["a", "b", "c"].map(|name| FlowProcess::start(&daemon, name)));
    (daemon, owner, flows)
}

pub fn open(owner: &mut Raw, op: &str, policy: Json) -> Json {
    owner.ok("round.open", json!({"op": op, "keys": ["config"], "policy": policy}))["round"].take()
}

pub fn outcome(owner: &mut Raw, round: &Json) -> Json {
    owner.ok("round.status", json!({"round": round, "wait_ms": 20_000}))["outcome"].take()
}

/// Returns the decision's status.
pub fn propose(owner: &mut Raw, op: &str, evidence: &Json, values: Json) -> String {
    text(
        &owner.ok("commit.propose", json!({"op": op, "evidence": evidence, "writes": puts(values)}))["status"],
    )
}

#[test]
fn racing_candidates_commit_once() {
    let (_daemon, mut owner, mut flows) = start(json!({}));
    for step in 0..30 {
        let op = format!("step-{step}");
        let round = open(&mut owner, &op, json!({"mode": "race"}));
        let statuses = thread::scope(|scope| {
            let racers = flows.iter_mut().enumerate().map(|(number, flow)| {
                let (op, round, fence) = (&op, &round, owner.fence.clone());
                scope.spawn(move || {
                    flow.fence = fence;
                    assert_eq!(flow.submit(round, json!({"winner": number})), "verified");
                    propose(flow, op, round, json!({"winner": number}))
                })
            });
            racers.collect::<Vec<_>>().into_iter().map(|racer| racer.join().unwrap()).collect::<Vec<_>>()
        });
        let winners: Vec<_> = (0..3).filter(|&number| statuses[number] == "committed").collect();
        assert_eq!(json!(winners), json!([owner.get("winner")]), "{statuses:?}");
        assert_eq!(
            outcome(&mut owner, &round)["candidates"][0]["source"]["flow"],
            ["a", "b", "c"][winners[0]]
        );
    }
}

#[test]
fn a_race_goes_to_the_first_valid_candidate() {
    let invariant = json!({"name": "stock", "kind": "each", "prefix": "n", "min": 0});
    let (_daemon, mut owner, [mut a, mut b, mut c]) = start(json!({"invariants": [invariant]}));
    let round = open(&mut owner, "op", json!({"mode": "race", "sources": ["a", "b", "c", "d"]}));
    assert_eq!(a.submit(&round, json!({"n": -1})), "open");
    assert_eq!(b.try_submit(&round, json!({"failure": "no disk"})).unwrap()["state"], "open");
    assert_eq!(c.submit(&round, json!({"n": 1})), "verified");
    let ended = outcome(&mut owner, &round);
    assert_eq!(each(ended["candidates"].clone(), "status"), json!(["invalid", "failed", "selected"]));
    assert_eq!((&ended["selected"], &ended["outstanding"]), (&json!([2]), &json!(["d"])));

    let single = open(&mut owner, "op", json!({"mode": "single"}));
    assert_eq!(a.submit(&single, json!({"n": -1})), "failed");
    assert_eq!(b.submit(&single, json!({"n": 1})), "failed");
    let cancelled = open(&mut owner, "op", Json::Null);
    owner.ok("round.cancel", json!({"round": cancelled}));
    let expired = owner.ok("round.open", json!({"op": "op", "ttl_ms": 1}))["round"].take();
    for (round, state) in [(single, "failed"), (cancelled, "cancelled"), (expired, "expired")] {
        assert_eq!(outcome(&mut owner, &round)["state"], state);
        assert_eq!(propose(&mut owner, "op", &round, json!({"n": 1})), "invalid_evidence");
    }
}

#[test]
fn a_wrong_source_never_commits() {
    let (_daemon, mut owner, mut flows) = start(json!({"evidence_sources": 2}));
    let policy = json!({"mode": "corroborate", "sources": ["a", "b", "c"], "tolerance": {"absolute": 0.01}});
    for wrong in 0..3 {
        let (op, mut values) = (format!("op-{wrong}"), vec!["1.000", "1.005"]);
        values.insert(wrong, "1.5");
        let round = open(&mut owner, &op, policy.clone());
        for (flow, value) in flows.iter_mut().zip(values) {
            flow.submit(&round, json!({"x": value}));
            assert_eq!(propose(&mut owner, &op, &round, json!({"x": "1.5"})), "invalid_evidence");
        }
        let statuses = [
            json!(["disagreed", "selected", "agreed"]),
            json!(["selected", "disagreed", "agreed"]),
            json!(["selected", "agreed"]),
        ];
        assert_eq!(each(outcome(&mut owner, &round)["candidates"].take(), "status"), statuses[wrong]);
        assert_eq!(propose(&mut owner, "another", &round, json!({"x": "1.000"})), "invalid_evidence");
        assert_eq!(propose(&mut owner, &op, &round, json!({"x": "1.000"})), "committed");
    }

    let round = open(&mut owner, "op", policy);
    let states: Vec<_> =
        flows.iter_mut().zip(0..).map(|(flow, value)| flow.submit(&round, json!({"x": value}))).collect();
    assert_eq!(states, ["open", "open", "failed"]);
    assert_eq!(
        outcome(&mut owner, &round)["candidates"][1]["reason"],
        "it differs from candidate 0 in key \"x\""
    );
    let race = open(&mut owner, "op", json!({"mode": "race"}));
    flows[0].submit(&race, json!({"x": 0}));
    for evidence in [round, race, Json::Null, json!("made up")] {
        assert_eq!(propose(&mut owner, "op", &evidence, json!({"x": 0})), "invalid_evidence");
    }
}

#[test]
fn a_source_counts_once_whatever_it_calls_itself() {
    let (daemon, mut owner, [mut a, mut b, _c]) = start(json!({}));
    let (round, writes) = (open(&mut owner, "op", json!({"mode": "corroborate"})), puts(json!({"x": 1})));
    assert_eq!([a.submit(&round, json!({"x": 1})), a.submit(&round, json!({"x": 1}))], ["open"; 2]);
    assert_eq!(a.try_submit(&round, json!({"writes": puts(json!({"x": 2}))})).unwrap_err().kind, "bad_state");
    assert_eq!(
        a.refusal("round.submit", json!({"round": round, "flow": "b", "writes": writes})).kind,
        "denied"
    );
    a.ok("flow.register", json!({"flow": "alias"}));
    let twin = a.ok("round.submit", json!({"round": round, "flow": "alias", "writes": writes}));
    assert_eq!((&twin["state"], &twin["candidate"]["status"]), (&json!("open"), &json!("invalid")));
    assert_eq!(FlowProcess::start(&daemon, "a").submit(&round, json!({"x": 1})), "open");
    assert_eq!(b.submit(&round, json!({"x": 1})), "verified");

    let round = open(&mut owner, "op", json!({"mode": "corroborate", "distinct": "user"}));
    assert_eq!(b.submit(&round, json!({"x": 1})), "open");
    assert_eq!(FlowProcess::start(&daemon, "e").submit(&round, json!({"x": 1})), "open");

    let round = b.ok("round.open", json!({"op": "op", "flow": "b"}))["round"].take();
    assert_eq!(b.submit(&round, json!({"x": 1})), "verified");
    let _successor = FlowProcess::start(&daemon, "b");
    assert_eq!(propose(&mut owner, "op", &round, json!({"x": 1})), "invalid_evidence");
}

#[test]
fn a_wrong_shard_never_commits() {
    let (_daemon, mut owner, [mut a, mut b, mut c]) = start(json!({}));
    let value = |text: &str| json!({"base64": text.repeat(99)});
    let [good, bad] = ["c21wZGMh0123456789ab", "ZXZpbCEh"]
        .map(|text| owner.ok("round.split", json!({"value": value(text), "needed": 3, "shards": 5})));
    let mut policy = json!({"mode": "recover", "target": "x", "manifest": good["manifest"]});
    let shards = |list: &[&Json]| json!({"shards": list});
    let round = open(&mut owner, "op", policy.clone());
    assert_eq!(a.try_submit(&round, shards(&[&bad["shards"][0]])).unwrap()["candidate"]["status"], "invalid");
    let mixed = shards(&[&good["shards"][4], &bad["shards"][2], &good["shards"][1], &good["shards"][4]]);
    assert_eq!(b.try_submit(&round, mixed).unwrap()["state"], "open");
    assert_eq!(c.try_submit(&round, shards(&[&good["shards"][3]])).unwrap()["state"], "verified");
    assert_eq!(outcome(&mut owner, &round)["valid_shards"], json!([1, 3, 4]));
    assert_eq!(propose(&mut owner, "op", &round, json!({"x": value("ZXZpbCEh")})), "invalid_evidence");
    assert_eq!(propose(&mut owner, "op", &round, json!({"x": value("c21wZGMh0123456789ab")})), "committed");

    // Even a manifest that lists the wrong shards cannot make them the value.
    policy["manifest"]["shards"] = bad["manifest"]["shards"].clone();
    let round = open(&mut owner, "again", policy);
    assert_eq!(a.try_submit(&round, json!({"shards": bad["shards"]})).unwrap()["state"], "failed");
}

#[test]
fn evidence_lasts_as_long_as_its_decision() {
    let mut daemon = Daemon::start_with("checkpoint_bytes = 1048576");
    let (mut owner, mut a) = (daemon.create("d", json!({})), FlowProcess::start(&daemon, "a"));
    let key = json!({"op": "op", "namespace": "n", "epoch": 1});
    let [round, unused] = [(); 2].map(|()| owner.ok("round.open", key.clone())["round"].take());
    assert_eq!([&round, &unused].map(|round| a.submit(round, json!({"x": 1}))), ["verified"; 2]);
    let mut commit = key.clone();
    (commit["evidence"], commit["writes"]) = (round.clone(), puts(json!({"x": 1})));
    assert_eq!(owner.ok("commit.propose", commit.clone())["status"], "committed");
    let ended = outcome(&mut owner, &round);

    for from_checkpoint in [false, true] {
        if from_checkpoint {
            owner.put("filler", json!({"filler": "f".repeat(1 << 20)}));
            eventually(|| has_checkpoint(&daemon.data.join("domains/1-d")).then_some(()));
        }
        daemon.restart();
        owner = daemon.join(&owner);
        assert_eq!(owner.ok("round.evidence", key.clone())["outcome"], ended);
        assert_eq!(owner.ok("commit.propose", commit.clone())["status"], "already_decided");
        assert_eq!(propose(&mut owner, "other", &unused, json!({"x": 1})), "invalid_evidence");
    }
    owner.ok("epoch.retire", json!({"namespace": "n", "through": 1}));
    assert_eq!(owner.ok("round.evidence", key)["outcome"], Json::Null);
}

#[test]
fn bad_policies_and_missing_capabilities_are_refused() {
    let daemon = Daemon::start();
    let mut owner = daemon.create("d", json!({}));
    let policies = [
        (json!({"mode": "corroborate", "needed": 1}), "needed"),
        (json!({"mode": "corroborate", "needed": 3, "sources": ["a", "b"]}), "needed"),
        (json!({"mode": "corroborate", "sources": ["a", "a"]}), "twice"),
        (json!({"mode": "corroborate", "tolerance": {"relative": -1}}), "negative"),
        (json!({"mode": "race", "tolerance": {}}), "corroborate"),
        (json!({"mode": "recover", "target": "x"}), "manifest"),
    ];
    for (policy, cause) in policies {
        let refused = owner.refusal("round.open", json!({"op": "op", "policy": policy}));
        assert!(refused.kind == "invalid" && refused.message.contains(cause), "{refused:?}");
    }
    for needed in [0, 3] {
        let split = json!({"value": {"base64": "AAAA"}, "needed": needed, "shards": 3});
        assert_eq!(owner.refusal("round.split", split).kind, "invalid");
    }

    let Some(mut guest) = daemon.raw_as(4242).map(|raw| raw.within("d")) else { return };
    let round = open(&mut owner, "op", Json::Null);
    assert_eq!(guest.refusal("round.open", json!({"op": "op"})).kind, "denied");
    owner.ok("domain.grant", json!({"uid": 4242, "capabilities": ["reconcile"]}));
    guest.ok("round.open", json!({"op": "op"}));
    assert_eq!(guest.refusal("round.open", json!({"op": "op", "keys": ["config"]})).kind, "denied");
    for method in ["round.status", "round.cancel"] {
        assert_eq!(guest.refusal(method, json!({"round": round})).kind, "denied");
    }
}
