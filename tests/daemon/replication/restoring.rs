//! Backups of replicated domains, and an etcd that goes back in time.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use super::storage::{pairs_under, put};
use super::*;
use crate::backups::path;
use crate::names::sign;

fn backup(daemon: &Daemon) -> PathBuf {
    let file = daemon.home().join("backup");
    daemon.cli(&["backup", path(&file)]).ok();
    file
}

fn restored(file: &Path, config: &str, flags: &[&str]) -> Daemon {
    let mut daemon = Daemon::unstarted();
    daemon.cli(&[&["restore", path(file), "--data", path(&daemon.data)], flags].concat()).ok();
    daemon.config = config.into();
    daemon.restart();
    daemon
}

/// Commits `k` = 1 with an effect that must not be sent twice.
fn begin(daemon: &Daemon) -> Raw {
    let mut d = daemon.create("d", replicated());
    let effects = json!([{"name": "mail", "target": "t", "payload": 1, "policy": "manual"}]);
    d.ok("commit.propose", json!({"op": "early", "writes": puts(json!({"k": 1})), "effects": effects}));
    d
}

/// The history that will be lost: a takeover and a commit. Returns their generation and index.
fn go_on(daemon: &Daemon) -> (u64, u64) {
    let mut d = daemon.raw().within("d");
    let generation = d.acquire(json!({"role": "main", "takeover": true}))["generation"].as_u64().unwrap();
    (generation, d.put("lost", json!({"k": 2})))
}

/// `old` has the fence from `begin`.
#[track_caller]
fn assert_is_successor(daemon: &Daemon, old: &Raw, (generation, index): (u64, u64)) {
    let mut d = daemon.join(old);
    let status = eventually(|| {
        let status = d.call("commit.propose", increment("zombie")).ok()?["status"].take();
        (status != "unknown_decision").then_some(status)
    });
    assert_eq!(status, "stale_owner");
    assert_eq!(d.scan(""), json!({"k": 1}));
    assert_eq!(d.ok("commit.query", json!({"op": "early"}))["status"], "committed");
    assert_eq!(d.ok("effect.claim", json!({"target": "t"}))["effects"], json!([]));
    assert!(d.acquire(json!({"role": "main"}))["generation"].as_u64() > Some(generation));
    assert!(d.put("next", json!({})) > index);
}

#[test]
fn one_replicated_domain_is_backed_up_alone_and_comes_back_as_a_local_one() {
    let Some(etcd) = etcd() else { return };
    let (one, lone) = (host("one", &etcd.endpoints(), STEADY), Daemon::start());
    let (d, file) = (begin(&one), one.home().join("backup"));
    one.create("other", replicated());
    let saved = one.cli(&["backup", path(&file), "--domain", "d", "--json"]).json();
    assert_eq!(saved["domains"].as_array().unwrap().len(), 1);
    let (lost, restore) = (go_on(&one), ["restore", path(&file), "--domain", "d", "--local"]);
    assert!(lone.cli(&restore[..4]).fails(1).contains("--local"));
    lone.cli(&restore).ok();
    assert_is_successor(&lone, &d, lost);
}

#[test]
fn a_followers_backup_brings_the_domain_back_into_a_new_cluster_or_onto_one_host() {
    let Some([old, new]) = etcd().map(|old| [old, etcd().unwrap()]) else { return };
    let [one, two] = ["one", "two"].map(|name| host(name, &old.endpoints(), STEADY));
    let d = begin(&one);
    let (file, lost) = (backup(&two), go_on(&one));
    assert!(two.cli(&["restore", "--check", path(&file)]).ok().contains("d (replicated)"));

    // Until there is a cluster it waits in the store, and is in that one's backups too.
    let waiting = restored(&file, "", &[]);
    await_refusal(&waiting, "no `[replication]`");
    let mut three = restored(&backup(&waiting), &config("three", &new.endpoints(), STEADY), &[]);
    await_lead(&three);
    three.stop();
    assert_is_successor(&host("four", &new.endpoints(), STEADY), &d, lost);
    assert_is_successor(&restored(&file, "", &["--local"]), &d, lost);
}

#[test]
fn a_restore_leaves_a_living_domain_alone_and_brings_a_deleted_one_back() {
    let Some(etcd) = etcd() else { return };
    let mut one = host("one", &etcd.endpoints(), STEADY);
    let d = begin(&one);
    let (file, lost) = (backup(&one), go_on(&one));
    one.stop();

    let mut two = restored(&file, &config("two", &etcd.endpoints(), STEADY), &[]);
    await_lead(&two);
    assert_eq!(two.join(&d).get("k"), 2);
    eventually(|| two.log().contains("is not restored from the backup").then_some(()));
    two.join(&d).ok("domain.delete", json!({}));
    two.stop();
    assert_is_successor(&restored(&file, &two.config, &[]), &d, lost);
}

#[test]
fn a_backup_without_etcd_fails_and_names_what_it_lacks() {
    let Some(mut etcd) = etcd() else { return };
    let mut one = host("one", &etcd.endpoints(), STEADY);
    begin(&one);
    etcd.members[0].kill();
    one.config = config("one", &etcd.endpoints(), "timeout_ms = 100");
    one.restart();
    let complaint = one.cli(&["backup", path(&one.home().join("backup"))]).fails(1);
    assert!(complaint.contains("lacks replicated domain d: no quorum"), "{complaint}");
}

#[test]
fn a_local_and_a_replicated_domain_of_one_name_both_come_back() {
    let Some([old, new]) = etcd().map(|old| [old, etcd().unwrap()]) else { return };
    let mut one = Daemon::start();
    one.create("d", json!({})).put("op", json!({"k": "local"}));
    begin(&host("two", &old.endpoints(), STEADY));
    one.config = config("one", &old.endpoints(), STEADY);
    one.restart();
    let file = backup(&one);
    let complaint =
        one.cli(&["restore", path(&file), "--local", "--data", path(&one.home().join("new"))]).fails(1);
    assert!(complaint.contains("without --local"), "{complaint}");

    let three = restored(&file, &config("three", &new.endpoints(), STEADY), &[]);
    assert_eq!(three.raw().within("d").refusal("state.get", json!({"keys": []})).kind, "held");
    assert_eq!(three.raw().within("d@local").get("k"), "local");
    let four = host("four", &new.endpoints(), STEADY);
    await_lead(&four);
    assert_eq!(four.raw().within("d").get("k"), 1);
}

#[test]
fn a_domain_comes_back_beside_another_users_of_its_name() {
    let Some([old, new]) = etcd().map(|old| [old, etcd().unwrap()]) else { return };
    let [one, two] = [("one", &old), ("two", &new)].map(|(name, etcd)| host(name, &etcd.endpoints(), STEADY));
    let Some(mut others) = sign(&two, 60_001, "d", replicated()) else { return };
    let d = begin(&one);
    let (file, lost) = (backup(&one), go_on(&one));

    let three = restored(&file, &config("three", &new.endpoints(), STEADY), &[]);
    eventually(|| three.join(&d).call("domain.lead", json!({})).ok());
    assert_is_successor(&three, &d, lost);
    assert_eq!(others.scan(""), json!({"whose": 60_001}));
}

#[test]
fn no_old_fence_works_after_etcds_files_are_put_back() {
    let Some(mut etcd) = etcd() else { return };
    let (data, copy) = (etcd.members[0].data(), etcd.members[0].data().with_extension("copy"));
    let put_back = |etcd: &mut Cluster| {
        etcd.members[0].kill();
        fs::remove_dir_all(&data).unwrap();
        run(Command::new("cp").arg("-a").args([&copy, &data])).ok();
        etcd.start().unwrap();
    };
    let mut one = host("one", &etcd.endpoints(), STEADY);
    let d = begin(&one);
    etcd.members[0].kill();
    run(Command::new("cp").arg("-a").args([&data, &copy])).ok();
    etcd.start().unwrap();

    let lost = go_on(&one);
    one.kill();
    put_back(&mut etcd);
    one.restart();
    assert_is_successor(&one, &d, lost);

    // Once more, and now under a daemon that runs.
    let lost = go_on(&one);
    put_back(&mut etcd);
    assert_is_successor(&one, &d, lost);
}

#[test]
fn no_old_fence_works_in_a_copy_of_the_keys_even_on_a_host_that_has_seen_nothing() {
    let Some([old, new]) = etcd().map(|old| [old, etcd().unwrap()]) else { return };
    let one = host("one", &old.endpoints(), STEADY);
    let d = begin(&one);
    let pairs = pairs_under(&old, "smpdc/").into_iter().filter(|pair| !pair.key.ends_with(b"/leader"));
    pairs.for_each(|pair| put(&new, &pair.key, &pair.value));
    assert_is_successor(&host("two", &new.endpoints(), STEADY), &d, go_on(&one));
}
