//! A real file system on a disk that loses power, fails, stalls or fills up.

use std::collections::BTreeSet;
use std::fs::{self, File};

use crate::harness::*;
use crate::powercut::Disk;

fn counted(op: &str, bytes: usize) -> Json {
    let writes = json!([{"key": format!("op/{op}"), "value": 1}, {"key": "n", "add": 1}, {"key": "filler", "value": "x".repeat(bytes)}]);
    json!({"op": op, "writes": writes})
}

/// Sends the same proposal until the domain has recovered and decided it.
fn resolve(d: &mut Raw, proposal: &Json) -> String {
    let status = |decision: Json| Some(text(&decision["status"]));
    eventually(|| {
        d.call("commit.propose", proposal.clone())
            .ok()
            .and_then(status)
            .filter(|status| status != "resource_denied")
    })
}

fn cut_power_under_load(sector: &str, config: &str, cuts: u64) {
    let Some(mut disk) = Disk::mount(&["--sector", sector]) else { return };
    let mut daemon = disk.daemon(&format!("checkpoint_bytes = 1048576\n{config}"));
    let mut d = daemon.create("d", json!({}));
    disk.ask("flush_delay 1");
    let (mut random, mut acknowledged) =
        (fastrand::Rng::with_seed(sector.parse::<u64>().unwrap() + config.len() as u64), BTreeSet::new());
    for life in 0..cuts {
        let ops: Vec<String> = (0..40).map(|n| format!("{life}.{n}")).collect();
        // Enough for new segments and checkpoints to be under way at some of the cuts.
        let ids: Vec<u64> =
            ops.iter().map(|op| d.send("commit.propose", counted(op, random.usize(..60_000)))).collect();
        for (op, id) in ops.iter().zip(ids).take(random.usize(25..=40)) {
            assert_eq!(d.wait(id).unwrap()["status"], "committed");
            acknowledged.insert(op.clone());
        }
        disk.blackout(&mut daemon, life, [0.0, 0.5, 0.9][random.usize(..3)]);
        d = daemon.join(&d);
        let stored: BTreeSet<String> =
            d.scan("op/").as_object().unwrap().keys().map(|key| key[3..].into()).collect();
        assert!(stored.is_superset(&acknowledged), "life {life}");
        assert_eq!(d.get("n"), stored.len());
        for op in &ops {
            assert_eq!(d.ok("commit.query", json!({"op": op}))["status"] == "committed", stored.contains(op));
        }
        acknowledged = stored;
    }
}

#[test]
fn power_cuts_lose_nothing_acknowledged() {
    cut_power_under_load("512", "", 8);
}

#[test]
fn power_cuts_lose_nothing_acknowledged_with_the_blocking_engine_and_large_sectors() {
    cut_power_under_load("4096", "engine = 'blocking'", 8);
}

#[test]
fn power_cuts_lose_nothing_acknowledged_without_direct_io() {
    cut_power_under_load("512", "direct = false", 8);
}

#[test]
#[ignore = "`make evidence` runs it"]
fn fifty_power_cuts_with_io_uring() {
    cut_power_under_load("512", "", 50);
}

#[test]
#[ignore = "`make evidence` runs it"]
fn fifty_power_cuts_with_the_blocking_engine_and_large_sectors() {
    cut_power_under_load("4096", "engine = 'blocking'", 50);
}

#[test]
#[ignore = "`make evidence` runs it"]
fn fifty_power_cuts_without_direct_io() {
    cut_power_under_load("512", "direct = false", 50);
}

#[test]
fn in_every_class_owners_retirements_and_deletions_survive_a_power_cut() {
    let Some(mut disk) = Disk::mount(&[]) else { return };
    let mut daemon = disk.daemon("");
    for durability in ["volatile", "process_recoverable", "crash_durable"] {
        let mut old = daemon.create(durability, json!({"durability": durability}));
        old.put("early", json!({"a": 0}));
        let mut new = daemon.join(&old);
        new.acquire(json!({"role": "main", "takeover": true}));
        new.ok("epoch.retire", json!({"namespace": "feed", "through": 1}));
        let index = (0..20).map(|n| new.put(&n.to_string(), json!({"a": n}))).max().unwrap();
        disk.blackout(&mut daemon, 0, 0.0);
        assert_eq!(daemon.join(&old).ok("commit.propose", json!({"op": "k"}))["status"], "stale_owner");
        let mut new = daemon.join(&new);
        assert_eq!(new.ok("commit.query", json!({"op": "k", "namespace": "feed"}))["status"], "expired");
        assert!(new.put("k", json!({})) > index);
        new.ok("domain.delete", json!({}));
        disk.blackout(&mut daemon, 0, 0.0);
        assert_eq!(daemon.raw().ok("domain.list", json!({}))["domains"], json!([]));
    }
}

#[test]
fn no_answer_runs_ahead_of_the_disk() {
    let Some(mut disk) = Disk::mount(&[]) else { return };
    let mut daemon = disk.daemon("");
    let mut d = daemon.create("d", json!({}));
    let probes: [fn(&mut Raw, &str) -> bool; 4] = [
        |d, op| d.ok("commit.propose", counted(op, 0))["status"] == "already_decided",
        |d, op| d.ok("commit.propose", counted(op, 1))["status"] == "conflict_same_key",
        |d, op| d.ok("commit.query", json!({"op": op}))["status"] == "committed",
        |d, op| d.get(&format!("op/{op}")) == 1,
    ];
    for (op, shows_commit) in ["a", "b", "c", "d"].into_iter().zip(probes) {
        disk.ask("flush_delay 200");
        d.send("commit.propose", counted(op, 0));
        eventually(|| shows_commit(&mut d, op).then_some(()));
        disk.ask("cut 0 0");
        daemon.kill();
        disk.ask("flush_delay 0");
        disk.ask("power_on");
        daemon.restart();
        d = daemon.join(&d);
        assert_eq!(d.get(&format!("op/{op}")), 1);
    }
}

#[test]
fn a_failed_flush_is_an_unknown_decision_and_the_domain_recovers_by_itself() {
    let Some(mut disk) = Disk::mount(&[]) else { return };
    let mut daemon = disk.daemon("");
    let mut d = daemon.create("d", json!({}));
    d.put("before", json!({"a": 1}));
    disk.ask("fail_flushes on");
    let proposal = counted("k", 0);
    assert_eq!(
        d.ok("commit.propose", proposal.clone()),
        json!({"status": "unknown_decision", "retry": "same"})
    );
    assert_eq!(d.refusal("state.get", json!({"keys": ["a"]})).kind, "unavailable");
    disk.ask("fail_flushes off");
    assert!(["committed", "already_decided"].contains(&&*resolve(&mut d, &proposal)));
    disk.blackout(&mut daemon, 0, 0.0);
    let mut d = daemon.join(&d);
    assert_eq!((d.get("a"), d.get("n")), (json!(1), json!(1)));
}

#[test]
fn an_unanswered_write_is_an_unknown_decision_and_counts_once_when_it_lands() {
    let Some(mut disk) = Disk::mount(&[]) else { return };
    let daemon = disk.daemon("write_timeout_ms = 1000");
    let mut d = daemon.create("d", json!({}));
    disk.ask("flush_delay 2500");
    let proposal = counted("k", 0);
    assert_eq!(d.ok("commit.propose", proposal.clone())["status"], "unknown_decision");
    assert!(d.refusal("commit.query", json!({"op": "k"})).message.contains("write_timeout_ms"));
    disk.ask("flush_delay 0");
    assert_eq!(resolve(&mut d, &proposal), "already_decided");
    assert_eq!(d.get("n"), 1);
}

#[test]
fn a_full_disk_refuses_commits_and_nothing_else_and_then_resumes() {
    let Some(mut disk) = Disk::mount(&["--size-mb", "64"]) else { return };
    let mut daemon = disk.daemon("");
    let (mut d, mut doomed) = (daemon.create("d", json!({})), daemon.create("doomed", json!({})));
    let ballast = disk.path.join("ballast");
    std::io::copy(&mut std::io::repeat(1), &mut File::create(&ballast).unwrap()).unwrap_err();
    File::open(&ballast).unwrap().sync_all().unwrap();
    let proposal =
        |n: u64| json!({"op": n.to_string(), "writes": puts(json!({n.to_string(): "x".repeat(100_000)}))});
    let mut decisions = (0..500).map(|n| (n, d.ok("commit.propose", proposal(n))));
    let (refused, decision) = decisions.find(|(_, decision)| decision["status"] != "committed").unwrap();
    assert_eq!((&decision["status"], &decision["resource"]), (&json!("resource_denied"), &json!("disk")));

    assert_eq!(d.ok("commit.propose", proposal(0))["status"], "already_decided");
    d.acquire(json!({"role": "main", "takeover": true}));
    d.ok("epoch.retire", json!({"namespace": "feed", "through": 1}));
    assert_eq!(d.refusal("domain.create", json!({"domain": "more"})).kind, "limit");
    daemon.restart();
    (d, doomed) = (daemon.join(&d), daemon.join(&doomed));
    doomed.ok("domain.delete", json!({}));

    fs::remove_file(ballast).unwrap();
    assert_eq!(resolve(&mut d, &proposal(refused)), "committed");
    disk.blackout(&mut daemon, 0, 0.0);
    assert_eq!(daemon.join(&d).scan("").as_object().unwrap().len() as u64, refused + 1);
}
