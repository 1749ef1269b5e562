//! Roles and fences, and the making and deleting of domains.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::harness::*;

fn is_held(d: &mut Raw, role: &str) -> bool {
    let owners = d.ok("owner.list", json!({}));
    owners["owners"].as_array().unwrap().iter().any(|owner| owner["role"] == role && owner["held"] == true)
}

fn is_fenced_out(d: &mut Raw) -> bool {
    d.ok("commit.propose", json!({"op": "probe", "after": [{"op": "never"}]}))["status"] == "stale_owner"
}

#[test]
fn a_takeover_kills_the_old_fence_for_good_and_no_other() {
    let mut daemon = Daemon::start();
    let old = daemon.create("d", json!({}));
    let (mut new, mut beside) = (daemon.join(&old), daemon.join(&old));
    beside.acquire(json!({"role": "beside"}));
    assert_eq!(new.refusal("owner.acquire", json!({"role": "main"})).kind, "held");
    assert_eq!(new.acquire(json!({"role": "main", "takeover": true}))["generation"], 2);
    daemon.restart();
    let [mut old, mut new, mut beside] = [&old, &new, &beside].map(|earlier| daemon.join(earlier));
    let refusal = old.ok("commit.propose", json!({"op": "k"}));
    assert_eq!(refusal, json!({"status": "stale_owner", "generation": 2, "retry": "never"}));
    assert_eq!(old.refusal("owner.renew", json!({})).kind, "bad_state");
    assert_eq!(old.refusal("epoch.retire", json!({"namespace": "n", "through": 1})).kind, "bad_state");
    assert_eq!(old.ok("commit.abort", json!({"op": "k"}))["status"], "stale_owner");
    beside.put("b", json!({}));
    new.put("k", json!({}));
    new.ok("owner.release", json!({}));
    assert!(is_fenced_out(&mut new));
}

#[test]
fn time_and_disconnects_only_permit_a_takeover() {
    let daemon = Daemon::start();
    let first = daemon.create("d", json!({}));
    let mut d = daemon.join(&first);
    drop(first);
    eventually(|| (!is_held(&mut d, "main")).then_some(()));
    d.put("after a disconnect", json!({}));
    d.acquire(json!({"role": "slow", "ttl_ms": 1}));
    eventually(|| (!is_held(&mut d, "slow")).then_some(()));
    d.put("after a timeout", json!({}));
    daemon.join(&d).acquire(json!({"role": "slow"}));
    assert!(is_fenced_out(&mut d));
}

#[test]
fn a_standby_gets_the_role_when_its_holder_goes_even_one_that_waits() {
    let daemon = Daemon::start();
    let mut leader = daemon.create("d", json!({}));
    let mut standby = daemon.join(&leader);
    assert_eq!(standby.refusal("owner.acquire", json!({"role": "main", "wait_ms": 5})).kind, "held");
    let waiting = standby.send("owner.acquire", json!({"role": "main", "wait_ms": 60_000}));
    leader.send("state.watch", json!({"prefix": "x", "after_index": 0, "wait_ms": 60_000}));
    leader.stream.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
    assert!(is_held(&mut standby, "main"));
    drop(leader);
    assert_eq!(standby.wait(waiting).unwrap()["generation"], 2);
}

#[test]
fn a_lease_is_held_once_more_after_a_restart() {
    let mut daemon = Daemon::start();
    let mut d = daemon.create("d", json!({}));
    d.acquire(json!({"role": "leased", "ttl_ms": 600_000}));
    daemon.restart();
    let mut d = daemon.join(&d);
    assert_eq!((is_held(&mut d, "leased"), is_held(&mut d, "main")), (true, false));
}

#[test]
fn the_daemons_own_stall_ends_no_lease() {
    let daemon = Daemon::start();
    let mut leader = daemon.create("d", json!({}));
    let mut standby = daemon.join(&leader);
    leader.acquire(json!({"role": "leased", "ttl_ms": 1500}));
    standby.send("owner.acquire", json!({"role": "leased", "wait_ms": 60_000}));
    assert!(is_held(&mut standby, "leased"));
    daemon.signal(Signal::SIGSTOP);
    let renewal = leader.send("owner.renew", json!({}));
    sleep(Duration::from_millis(1600));
    daemon.signal(Signal::SIGCONT);
    leader.wait(renewal).unwrap();
    leader.put("still the leader", json!({}));
}

#[test]
fn a_fence_without_a_role_dies_with_its_connection() {
    let daemon = Daemon::start();
    let mut worker = daemon.create("d", json!({}));
    assert_eq!(worker.acquire(json!({})).get("generation"), None);
    let mut other = daemon.join(&worker);
    other.put("one", json!({}));
    drop(worker);
    eventually(|| is_fenced_out(&mut other).then_some(()));
}

#[test]
fn a_single_owner_domain_has_one_role() {
    let daemon = Daemon::start();
    let mut d = daemon.create("d", json!({"single_owner": true}));
    let mut other = daemon.join(&d);
    assert_eq!(other.refusal("owner.acquire", json!({})).kind, "invalid");
    assert_eq!(other.refusal("owner.acquire", json!({"role": "other"})).kind, "held");
    other.acquire(json!({"role": "other", "takeover": true}));
    assert!(is_fenced_out(&mut d));
}

#[test]
fn a_domain_is_made_once_with_its_settings() {
    let daemon = Daemon::start_with("domains = 1");
    let mut d = daemon.raw().within("d");
    let made = d.send("domain.create", json!({"isolation": "snapshot"}));
    d.acquire(json!({}));
    assert_eq!(d.wait(made).unwrap()["created"], true);
    assert_eq!(d.ok("domain.create", json!({"isolation": "snapshot"}))["created"], false);
    assert_eq!(d.refusal("domain.create", json!({})).kind, "already_exists");
    assert_eq!(d.refusal("domain.create", json!({"domain": "e"})).kind, "limit");
}

#[test]
fn a_deleted_domains_successor_goes_on_above_it() {
    let mut daemon = Daemon::start();
    let mut old = daemon.create("d", json!({}));
    let index = old.put("k", json!({"a": 1}));
    let watch = old.send("state.watch", json!({"prefix": "", "after_index": index, "wait_ms": 60_000}));
    old.ok("domain.delete", json!({}));
    assert_eq!(old.wait(watch).unwrap_err().kind, "unavailable");
    assert_eq!(old.refusal("state.get", json!({"keys": []})).kind, "not_found");
    assert_eq!(daemon.data.join("domains").read_dir().unwrap().count(), 0);
    daemon.restart();
    let mut new = daemon.create("d", json!({}));
    assert_eq!(new.ok("owner.list", json!({}))["owners"][0]["generation"], 2);
    assert!(is_fenced_out(&mut daemon.join(&old)));
    assert!(new.put("k", json!({"b": 2})) > index);
    assert_eq!(new.scan(""), json!({"b": 2}));
}
