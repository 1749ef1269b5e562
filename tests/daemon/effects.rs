//! `effect.*`: the outbox as any worker sees it.

use std::time::{Duration, Instant};

use crate::harness::*;

/// One effect for target `mail`, with `more` fields.
pub fn effect(payload: &str, more: Json) -> Json {
    let mut effect = json!({"name": "notify", "target": "mail", "payload": payload});
    effect.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    effect
}

impl Raw {
    /// Commits an effect under its payload's name, and returns its key.
    #[track_caller]
    pub fn emit(&mut self, payload: &str, more: Json) -> String {
        let decision = self.ok("commit.propose", json!({"op": payload, "effects": [effect(payload, more)]}));
        assert_eq!(decision["status"], "committed", "{decision}");
        text(&decision["effect_keys"][0])
    }

    /// Of every effect that is not acknowledged.
    pub fn statuses(&mut self) -> Vec<String> {
        list(self.ok("effect.list", json!({}))).iter().map(|effect| text(&effect["status"])).collect()
    }

    #[track_caller]
    pub fn await_statuses(&mut self, expected: &[&str]) {
        eventually(|| (self.statuses() == expected).then_some(()));
    }

    fn due(&mut self) -> Vec<Json> {
        list(self.ok("effect.claim", json!({"target": "mail", "max": 100})))
    }

    #[track_caller]
    fn next(&mut self, lease_ms: u64) -> Json {
        list(self.ok("effect.claim", json!({"target": "mail", "lease_ms": lease_ms, "wait_ms": 20_000})))
            .remove(0)
    }

    fn settle(&mut self, claimed: &Json, outcome: &str) -> Result<Json, Refused> {
        self.call("effect.settle", json!({"claim": claimed["claim"], "outcome": outcome}))
    }
}

const LONG: u64 = 600_000;

fn list(mut result: Json) -> Vec<Json> {
    serde_json::from_value(result["effects"].take()).unwrap()
}

fn payloads(claimed: &[Json]) -> Vec<String> {
    claimed.iter().map(|effect| text(&effect["payload"])).collect()
}

#[test]
fn a_branch_lets_its_effects_out_only_by_its_own_commit() {
    let daemon = Daemon::start();
    let mut d = daemon.create("d", json!({}));
    let mut prepare = |payload, parents: &[&Json]| {
        let branch = d.ok("branch.begin", json!({"parents": parents, "keys": [payload]}))["branch"].take();
        d.ok("branch.prepare", json!({"branch": branch, "effects": [effect(payload, json!({}))]}));
        branch
    };
    let (stale, kept) = (prepare("stale", &[]), prepare("kept", &[]));
    let child = prepare("child", &[&stale]);
    assert!(d.due().is_empty());

    d.put("rival", json!({"stale": 1}));
    let statuses = [("stale", stale), ("child", child), ("kept", kept)]
        .map(|(op, branch)| d.ok("branch.commit", json!({"branch": branch, "op": op}))["status"].take());
    assert_eq!(statuses, ["stale_snapshot", "rejected", "committed"]);
    assert_eq!(payloads(&d.due()), ["kept"]);

    let mut volatile = daemon.create("v", json!({"durability": "volatile"}));
    let refused = volatile.refusal("commit.propose", json!({"op": "a", "effects": [effect("a", json!({}))]}));
    assert_eq!(refused.kind, "invalid");
}

#[test]
fn the_policy_decides_each_kind_of_doubt() {
    let mut daemon = Daemon::start();
    for (policy, action) in
        [("at_least_once", Some("deliver")), ("query_before_retry", Some("query")), ("manual", None)]
    {
        for doubt in ["lease", "restart", "outcome"] {
            let mut d = daemon.create(&format!("{policy}-{doubt}"), json!({}));
            let key = d.emit("a", json!({"policy": policy}));
            let first = d.next(if doubt == "lease" { 1 } else { LONG });
            assert_eq!((&first["action"], &first["attempt"]), (&json!("deliver"), &json!(1)));
            if doubt == "restart" {
                daemon.restart();
                d = daemon.join(&d);
            } else if doubt == "outcome" {
                d.ok("effect.settle", json!({"claim": first["claim"], "outcome": "unknown", "delay_ms": 0}));
            }
            if action.is_none() {
                d.await_statuses(&["unknown"]);
                assert!(d.due().is_empty());
                d.ok("effect.resolve", json!({"effect_key": key, "outcome": "retry"}));
            }
            let second = d.next(LONG);
            let offered = [&second["effect_key"], &second["action"], &second["attempt"]];
            assert_eq!(json!(offered), json!([key, action.unwrap_or("deliver"), 2]), "{policy} {doubt}");
            assert_eq!(d.settle(&first, "acknowledged").unwrap_err().kind, "bad_state");
            d.settle(&second, "acknowledged").unwrap();
            d.settle(&second, "acknowledged").expect("a repeat is answered");
            assert_eq!(d.settle(&first, "acknowledged").unwrap_err().kind, "bad_state");
        }
    }
}

#[test]
fn a_late_worker_may_still_extend_and_settle_until_it_is_superseded() {
    let daemon = Daemon::start();
    let mut d = daemon.create("d", json!({}));
    d.emit("a", json!({"policy": "manual"}));
    let late = d.next(1);
    d.await_statuses(&["unknown"]);
    d.ok("effect.extend", json!({"claim": late["claim"], "lease_ms": LONG}));
    assert_eq!(d.statuses(), ["delivering"]);
    d.settle(&late, "acknowledged").unwrap();
    assert_eq!(d.refusal("effect.extend", json!({"claim": late["claim"], "lease_ms": 1})).kind, "bad_state");
    assert_eq!(d.settle(&json!({"claim": "2-0-1-0"}), "acknowledged").unwrap_err().kind, "not_found");
}

#[test]
fn backoff_grows_and_a_delay_outlives_a_restart() {
    let mut daemon = Daemon::start();
    let mut d = daemon.create("d", json!({}));
    d.emit("a", json!({}));
    let mut claimed = d.next(LONG);
    for least_ms in [249, 499] {
        let start = Instant::now();
        d.settle(&claimed, "retry").unwrap();
        claimed = d.next(LONG);
        assert!(start.elapsed() >= Duration::from_millis(least_ms));
    }
    d.ok("effect.settle", json!({"claim": claimed["claim"], "outcome": "retry", "delay_ms": LONG}));
    daemon.restart();
    let mut d = daemon.join(&d);
    assert!(d.due().is_empty());
    assert_eq!(d.statuses(), ["pending"]);
}

#[test]
fn every_state_of_the_outbox_survives_a_checkpoint() {
    let mut daemon = Daemon::start_with("checkpoint_bytes = 4096");
    let mut d = daemon.create("d", json!({}));
    let poison = d.emit("x1", json!({"order": "x"}));
    d.emit("x2", json!({"order": "x"}));
    d.emit("manual", json!({"policy": "manual"}));
    d.emit("done", json!({}));
    d.emit("y1", json!({"order": "y", "compensates": poison}));
    d.emit("y2", json!({"order": "y"}));
    let claimed = d.due();
    assert_eq!(payloads(&claimed), ["x1", "manual", "done", "y1"]);
    d.settle(&claimed[0], "failed").unwrap();
    d.settle(&claimed[2], "acknowledged").unwrap();
    let (enough, mut filler) = (d.describe()["counters"]["checkpoints"].as_u64().unwrap() + 2, 0);
    eventually(|| {
        filler += 1;
        d.put(&filler.to_string(), json!({"filler": "f".repeat(20_000)}));
        (d.describe()["counters"]["checkpoints"].as_u64()? >= enough).then_some(())
    });

    daemon.restart();
    let mut d = daemon.join(&d);
    assert_eq!(d.statuses(), ["failed", "pending", "unknown", "pending", "pending"]);
    let again = d.due();
    assert_eq!(payloads(&again), ["y1"]);
    assert_eq!((&again[0]["attempt"], &again[0]["compensates"]), (&json!(2), &json!(poison)));
    d.settle(&claimed[1], "acknowledged").expect("nothing has superseded it");
    d.settle(&again[0], "acknowledged").unwrap();
    d.ok("effect.resolve", json!({"effect_key": poison, "outcome": "acknowledged"}));
    assert_eq!(payloads(&d.due()), ["x2", "y2"]);
}

#[test]
fn a_commit_settles_all_its_claims_or_none() {
    let mut daemon = Daemon::start();
    let mut d = daemon.create("d", json!({}));
    for (payload, order) in [("a1", "a"), ("a2", "a"), ("b1", "b")] {
        d.emit(payload, json!({"order": order}));
    }
    let [a1, b1] = <[Json; 2]>::try_from(d.due()).unwrap();
    d.ok("effect.settle", json!({"claim": b1["claim"], "outcome": "retry", "delay_ms": LONG}));
    let job = json!({"op": "job", "writes": puts(json!({"out": 1})), "settles": [a1["claim"], b1["claim"]]});
    assert_eq!(d.ok("commit.propose", job)["reason"], "claim");
    assert_eq!((d.get("out"), d.due()), (Json::Null, vec![]));

    let branch = d.ok("branch.begin", json!({}))["branch"].take();
    let job =
        json!({"branch": branch, "op": "job", "writes": puts(json!({"out": 1})), "settles": [a1["claim"]]});
    assert_eq!(d.ok("branch.commit", job)["status"], "committed");
    daemon.restart();
    let mut d = daemon.join(&d);
    assert_eq!((d.get("out"), payloads(&d.due())), (json!(1), vec!["a2".into()]));
}

#[test]
fn a_full_backlog_pushes_back_on_new_effects_alone() {
    let daemon = Daemon::start_with("[domain]\neffects = 2");
    let mut d = daemon.create("d", json!({}));
    let in_epoch = json!({"op": "a", "namespace": "n", "effects": [effect("a", json!({}))]});
    d.ok("commit.propose", in_epoch);
    d.emit("b", json!({}));
    d.ok("epoch.retire", json!({"namespace": "n", "through": 0}));
    let mut third = json!({"op": "c", "effects": [effect("c", json!({}))]});
    let refused = d.ok("commit.propose", third.clone());
    assert_eq!([&refused["status"], &refused["resource"]], ["resource_denied", "effects"]);
    d.put("plain", json!({"k": 1}));
    let retired = d.next(LONG);
    assert_eq!(retired["payload"], "a");
    third["settles"] = json!([retired["claim"]]);
    assert_eq!(d.ok("commit.propose", third)["status"], "committed");
}

#[test]
fn waiting_workers_take_turns_and_none_sleeps_through_an_effect() {
    let daemon = Daemon::start();
    let mut d = daemon.create("d", json!({}));
    let wait = json!({"target": "mail", "wait_ms": LONG});
    d.ok("domain.grant", json!({"uid": 4242, "capabilities": ["deliver"]}));
    let revoked = daemon.raw_as(4242).map(|guest| {
        let mut guest = guest.within("d");
        let id = guest.send("effect.claim", wait.clone());
        guest.statuses();
        (guest, id)
    });
    d.ok("domain.grant", json!({"uid": 4242, "capabilities": []}));
    let waiting = [(); 3].map(|()| d.send("effect.claim", wait.clone()));
    d.emit("first", json!({}));
    assert_eq!(payloads(&list(d.wait(waiting[0]).unwrap())), ["first"]);
    revoked.into_iter().for_each(|(mut guest, id)| assert_eq!(guest.wait(id).unwrap_err().kind, "denied"));
    d.ok(
        "commit.propose",
        json!({"op": "two", "effects": (["a", "b"].map(|name| effect(name, json!({"name": name}))))}),
    );
    assert_eq!([1, 2].map(|at| payloads(&list(d.wait(waiting[at]).unwrap()))), [["a"], ["b"]]);
}

#[test]
fn a_long_backlog_is_searched_in_pieces() {
    let daemon = Daemon::start();
    let mut d = daemon.create("d", json!({}));
    let effects: Vec<_> =
        (0..9000).map(|name| json!({"name": name.to_string(), "target": "down", "payload": 0})).collect();
    for op in ["a", "b"] {
        d.ok("commit.propose", json!({"op": op, "effects": effects}));
    }
    let key = d.emit("last", json!({}));
    let page = d.ok("effect.list", json!({"target": "mail"}));
    assert_eq!((&page["effects"], &page["more"]), (&json!([]), &json!(true)));
    let domain = daemon.client().domain("d");
    assert_eq!(domain.effects_where(None, Some("mail"), 9).unwrap()[0].effect_key, &*key);
    assert_eq!(domain.effects(None).unwrap().len(), 18_001);
    assert_eq!(d.refusal("effect.resolve", json!({"effect_key": key, "outcome": "retry"})).kind, "bad_state");
}
