//! Each user has their own names of domains and flows.

use nix::unistd::User;

use crate::flow_process::each;
use crate::harness::*;

const ALICE: u32 = 60_001;
const BOB: u32 = 60_002;

/// Creates or joins `domain` as `uid`, and writes the uid there.
pub fn sign(daemon: &Daemon, uid: u32, domain: &str, settings: Json) -> Option<Raw> {
    let mut raw = daemon.raw_as(uid)?.within(domain);
    raw.ok("domain.create", settings);
    raw.acquire(json!({}));
    raw.put(&format!("sign-{uid}"), json!({"whose": uid}));
    Some(raw)
}

fn whose(daemon: &Daemon, uid: u32, domain: &str) -> Result<Json, Refused> {
    let found =
        daemon.raw_as(uid).unwrap().call("state.get", json!({"domain": domain, "keys": ["whose"]}))?;
    Ok(found["entries"][0]["value"].clone())
}

fn listed(raw: &mut Raw) -> Json {
    each(raw.ok("domain.list", json!({}))["domains"].take(), "domain")
}

#[test]
fn a_bare_name_is_the_callers_own_in_a_store_and_in_its_backup() {
    let mut daemon = Daemon::start_with("shards = 2");
    for uid in [ALICE, BOB, 0] {
        let Some(_) = sign(&daemon, uid, "jobs", json!({})) else { return };
    }
    let backup = daemon.home().join("backup");
    let saved = daemon.cli(&["backup", backup.to_str().unwrap(), "--json"]).json();
    assert_eq!(each(saved["domains"].clone(), "domain"), json!(["jobs", "60001/jobs", "60002/jobs"]));
    daemon.stop();
    daemon.data = daemon.home().join("restored");
    run(smpdc().arg("restore").arg(backup).arg("--data").arg(&daemon.data)).ok();
    daemon.restart();
    for uid in [ALICE, BOB, 0] {
        assert_eq!(whose(&daemon, uid, "jobs").unwrap(), uid);
        assert_eq!(whose(&daemon, 0, &format!("{uid}/jobs")).unwrap(), uid);
    }
    assert_eq!(whose(&daemon, BOB, "60001/jobs").unwrap_err().kind, "denied");
    assert_eq!(listed(&mut daemon.raw()), json!(["60001/jobs", "60002/jobs", "jobs"]));
    assert!(daemon.cli(&["status", "60002/jobs"]).ok().contains("owner      60002"));

    daemon.raw_as(BOB).unwrap().ok("domain.delete", json!({"domain": "jobs"}));
    assert_eq!(listed(&mut daemon.raw()), json!(["60001/jobs", "jobs"]));
}

#[test]
fn root_spells_another_users_domain_and_is_told_so() {
    let daemon = Daemon::start();
    let Some(_) = sign(&daemon, ALICE, "jobs", json!({})) else { return };
    let refusal = whose(&daemon, 0, "jobs").unwrap_err();
    assert_eq!(refusal.kind, "not_found");
    assert!(refusal.message.contains("say 60001/jobs"), "{refusal:?}");
    assert_eq!(daemon.raw().refusal("domain.delete", json!({"domain": "jobs"})).kind, "not_found");
    assert_eq!(daemon.raw().refusal("domain.create", json!({"domain": "60001/other"})).kind, "not_found");
    assert!(!whose(&daemon, BOB, "jobs").unwrap_err().message.contains("60001"), "it is not Bob's business");
}

#[test]
fn an_administrators_domain_answers_to_whoever_has_none_of_that_name() {
    let daemon = Daemon::start();
    let Some(mut root) = sign(&daemon, 0, "app", json!({})) else { return };
    root.ok("domain.grant", json!({"uid": ALICE, "capabilities": ["compute", "commit"]}));
    let mut alice = sign(&daemon, ALICE, "app", json!({})).unwrap();
    assert_eq!((root.get("whose"), listed(&mut alice)), (json!(ALICE), json!(["app"])));

    let refusal = daemon.raw_as(BOB).unwrap().refusal("domain.create", json!({"domain": "app"}));
    assert_eq!(refusal.kind, "denied");
    assert!(
        refusal.message.contains("belongs to user 0") && refusal.message.contains("60002/app"),
        "{refusal:?}"
    );
    let mut bobs = sign(&daemon, BOB, "60002/app", json!({})).unwrap();
    assert_eq!(whose(&daemon, BOB, "app").unwrap(), BOB);

    bobs.ok("domain.grant", json!({"uid": ALICE, "capabilities": ["compute"]}));
    assert_eq!(whose(&daemon, ALICE, "app").unwrap(), ALICE, "Bob's grant does not stop Alice's program");
    assert_eq!(listed(&mut alice), json!(["60002/app", "app"]));
}

#[test]
fn a_granted_namesake_is_neither_joined_nor_doubled() {
    let daemon = Daemon::start();
    let Some(mut alice) = sign(&daemon, ALICE, "jobs", json!({})) else { return };
    alice.ok("domain.grant", json!({"uid": BOB, "capabilities": ["compute", "commit"]}));
    let mut bob = daemon.raw_as(BOB).unwrap();
    for (method, params) in [
        ("domain.create", json!({"domain": "jobs"})),
        ("state.get", json!({"domain": "jobs", "keys": []})),
        ("commit.across", json!({"op": "k", "parts": [{"domain": "jobs", "fence": ""}]})),
    ] {
        let message = bob.refusal(method, params).message;
        assert!(message.contains("60001/jobs") && message.contains("60002/jobs"), "{method}: {message}");
    }
    assert_eq!(bob.ok("domain.create", json!({"domain": "60001/jobs"}))["created"], false);
    sign(&daemon, BOB, "60002/jobs", json!({}));
    assert_eq!((whose(&daemon, BOB, "jobs").unwrap(), alice.get("whose")), (json!(BOB), json!(ALICE)));
}

#[test]
fn a_user_can_be_spelt_by_name_in_every_request() {
    let daemon = Daemon::start_with("shards = 2");
    let me = User::from_uid(nix::unistd::geteuid()).unwrap().expect("the tests' user has a name").name;
    let (one, two) = (format!("{me}/one"), format!("{me}/two"));
    let (mut first, mut second) = (daemon.create(&one, json!({})), daemon.create(&two, json!({})));
    let part = |domain: &str, raw: &Raw| json!({"domain": domain, "fence": raw.fence, "writes": puts(json!({"k": 1}))});

    // All at once, so that the look-ups must keep their order.
    let mut raw = daemon.raw();
    let stranger = raw.send("state.get", json!({"domain": "no such user/one", "keys": []}));
    let twice =
        raw.send("commit.across", json!({"op": "a", "parts": [part(&one, &first), part("one", &first)]}));
    let lost = raw.send("commit.across", json!({"op": "a", "parts": [part("no such user/one", &first)]}));
    let both =
        raw.send("commit.across", json!({"op": "a", "parts": [part(&one, &first), part("two", &second)]}));
    let after = raw.send(
        "commit.propose",
        json!({"domain": two, "fence": second.fence, "op": "b", "after": [{"op": "a"}]}),
    );
    for id in [stranger, lost] {
        assert!(raw.wait(id).unwrap_err().message.contains("no user is named \"no such user\""));
    }
    assert!(raw.wait(twice).unwrap_err().message.contains("appears twice"));
    let parts = raw.wait(both).unwrap()["parts"].take();
    assert!(parts[&one].is_object() && parts["two"].is_object(), "{parts}");
    assert_eq!(raw.wait(after).unwrap()["status"], "committed");
    assert_eq!((first.get("k"), second.get("k")), (json!(1), json!(1)));

    for bad in ["/one", "0/", "0/a/b", "0/../x"] {
        assert_eq!(raw.refusal("domain.create", json!({"domain": bad})).kind, "invalid", "{bad}");
    }
}

#[test]
fn each_user_has_their_own_flows_and_mailboxes() {
    let mut daemon = Daemon::start();
    let Some(mut root) = sign(&daemon, 0, "d", json!({})) else { return };
    let [mut alice, mut bob] = [ALICE, BOB].map(|uid| {
        root.ok("domain.grant", json!({"uid": uid, "capabilities": ["compute", "propose"]}));
        let mut raw = daemon.raw_as(uid).unwrap().within("d");
        assert_eq!(raw.ok("flow.register", json!({"flow": "worker"}))["generation"], 1);
        raw
    });
    let cause = root.ok("message.open", json!({}))["event"].take();
    let refusal = root.refusal("message.send", json!({"cause": cause, "to": "worker"}));
    assert!(refusal.message.contains("say 60001/worker or 60002/worker"), "{refusal:?}");
    root.ok("message.send", json!({"cause": cause, "to": "60002/worker", "body": "for Bob"}));
    assert_eq!(alice.ok("message.receive", json!({"flow": "worker"}))["messages"], json!([]));
    assert_eq!(alice.refusal("message.receive", json!({"flow": "60002/worker"})).kind, "denied");
    let got = bob.ok("message.receive", json!({"flow": "worker"}))["messages"][0].take();
    bob.ok("message.send", json!({"cause": got["message"], "to": "60001/worker"}));
    assert_eq!(alice.ok("message.receive", json!({"flow": "worker"}))["messages"][0]["from"], "60002/worker");

    let policy = json!({"mode": "race", "sources": ["60001/worker"]});
    let candidate = json!({"round": root.ok("round.open", json!({"op": "r", "policy": policy}))["round"], "flow": "worker"});
    assert_eq!(bob.refusal("round.submit", candidate.clone()).kind, "denied");
    assert_eq!(alice.ok("round.submit", candidate)["state"], "verified");

    root.ok("flow.register", json!({"flow": "main"}));
    let refusal = bob.refusal("flow.register", json!({"flow": "main"}));
    assert!(
        refusal.message.contains("belongs to user 0") && refusal.message.contains("60002/main"),
        "{refusal:?}"
    );
    bob.ok("flow.register", json!({"flow": "60002/main", "near": "main"}));
    daemon.restart();
    let names = |uid| each(daemon.raw_as(uid).unwrap().ok("flow.list", json!({}))["flows"].take(), "flow");
    assert_eq!(names(BOB), json!(["0/main", "main", "60001/worker", "worker"]));
    assert_eq!(daemon.raw().refusal("flow.release", json!({"flow": "worker"})).kind, "not_found");
    for flow in ["main", "60002/main", "60001/worker", "60002/worker"] {
        daemon.raw().ok("flow.release", json!({"flow": flow}));
    }
    assert_eq!(names(0), json!([]));
}
