//! What a start makes of a store that was torn, damaged or mixed up, and checkpoints.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::harness::*;

const BLOCK: u64 = 4096;
const FIRST_SEGMENT: &str = "domains/1-d/log-000000000001";
const OFTEN: &str = "checkpoint_bytes = 1048576";

pub fn contents(path: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| contents(&entry.unwrap().path())).collect(),
        Err(_) if !path.is_file() => [].into(),
        Err(_) => [(path.into(), fs::read(path).unwrap())].into(),
    }
}

pub fn file_starting(daemon: &Daemon, prefix: &str) -> PathBuf {
    let paths = daemon.data.join("domains/1-d").read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.file_name().unwrap().to_str().unwrap().starts_with(prefix)).max().unwrap()
}

pub fn flip(path: &Path, offset: u64) {
    let (file, mut byte) = (fs::File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[!byte[0]], offset).unwrap();
}

/// Both `verify` and a start must refuse, name the file, and change nothing. Returns the message.
#[track_caller]
fn refusal_naming(daemon: &mut Daemon, path: &Path) -> String {
    let before = contents(&daemon.data);
    let message = daemon.cli(&["verify", "--data", daemon.data.to_str().unwrap()]).fails(1);
    let start = daemon.try_restart().unwrap_err();
    assert!(message.contains(path.to_str().unwrap()), "{message}");
    assert!(start.code == Some(1) && start.log.contains(&message), "{start:?}");
    assert!(contents(&daemon.data) == before);
    message
}

/// A domain whose role is in block 1 of its log, and whose commit `n` is in block `n + 2`.
fn with_commits(count: u64) -> (Daemon, Raw) {
    let daemon = Daemon::start();
    let mut d = daemon.create("d", json!({}));
    (0..count).for_each(|n| _ = d.put(&n.to_string(), json!({"n": n})));
    (daemon, d)
}

/// Writes more than a segment of the log, in keys that are overwritten.
fn churn(d: &mut Raw, round: u64, mebibytes: u64) {
    let filler = "x".repeat(1 << 18);
    for n in 0..4 * mebibytes {
        let proposal = json!({"op": n.to_string(), "namespace": "churn", "epoch": round, "writes": puts(json!({"filler": filler}))});
        assert_eq!(d.ok("commit.propose", proposal)["status"], "committed");
    }
    d.ok("epoch.retire", json!({"namespace": "churn", "through": round}));
}

#[test]
fn a_torn_tail_is_dropped_and_both_lives_survive_the_next_crash() {
    let (mut daemon, d) = with_commits(5);
    daemon.kill();
    flip(&daemon.data.join(FIRST_SEGMENT), 6 * BLOCK + 100);
    daemon.restart();
    let mut d = daemon.join(&d);
    assert_eq!(
        (d.get("n"), d.ok("commit.query", json!({"op": "4"}))["status"].take()),
        (json!(3), json!("absent"))
    );
    d.put("second life", json!({"m": 1}));
    daemon.restart();
    assert_eq!(daemon.join(&d).scan(""), json!({"n": 3, "m": 1}));
}

#[test]
fn frames_behind_a_torn_one_never_come_back() {
    let mut daemon = Daemon::start();
    let mut d = daemon.create("d", json!({"durability": "process_recoverable"}));
    // The first of them is flushed, and the others could reach the disk in any order.
    (0..4).for_each(|n| _ = d.put(&n.to_string(), json!({n.to_string(): n})));
    daemon.kill();
    let log = fs::read(daemon.data.join(FIRST_SEGMENT)).unwrap();
    let frames = (1..).take_while(|&block| log[block * 4096..][..8] != [0; 8]).count() as u64;
    flip(&daemon.data.join(FIRST_SEGMENT), (frames - 1) * BLOCK + 100);
    daemon.restart();
    daemon.join(&d).acquire(json!({"role": "successor"}));
    daemon.restart();
    assert_eq!(daemon.join(&d).scan(""), json!({"0": 0, "1": 1}));
}

#[test]
fn damage_is_never_taken_for_the_end_of_the_log() {
    for (block, byte, is_clean_stop) in
        [(3, 100, false), (3, 9, false), (5, 100, false), (6, 100, true), (6, 0, true)]
    {
        let (mut daemon, d) = with_commits(5);
        if is_clean_stop {
            daemon.stop();
        }
        daemon.kill();
        let segment = daemon.data.join(FIRST_SEGMENT);
        flip(&segment, block * BLOCK + byte);
        assert!(refusal_naming(&mut daemon, &segment).contains(&format!("offset {}", block * BLOCK)));
        flip(&segment, block * BLOCK + byte);
        daemon.restart();
        assert_eq!(daemon.join(&d).get("n"), 4);
    }
}

#[test]
fn every_file_is_checked_and_none_may_be_missing() {
    let mut daemon = Daemon::start_with(OFTEN);
    let mut d = daemon.create("d", json!({}));
    churn(&mut d, 0, 2);
    eventually(|| has_checkpoint(&daemon.data.join("domains/1-d")).then_some(()));
    daemon.stop();
    daemon.restart();
    daemon.stop();
    let files = ["checkpoint-", "log-", "manifest"].map(|prefix| file_starting(&daemon, prefix));
    for path in files.into_iter().chain([daemon.data.join("catalog")]) {
        let whole = fs::read(&path).unwrap();
        for offset in [0, 8, 30] {
            flip(&path, offset);
            refusal_naming(&mut daemon, &path);
            flip(&path, offset);
        }
        fs::write(&path, &whole[..whole.len() - 1]).unwrap();
        refusal_naming(&mut daemon, &path);
        fs::remove_file(&path).unwrap();
        let named = if path.ends_with("catalog") { daemon.data.clone() } else { path.clone() };
        refusal_naming(&mut daemon, &named);
        fs::write(&path, whole).unwrap();
    }
    let (domain, away) = (daemon.data.join("domains/1-d"), daemon.home().join("away"));
    fs::rename(&domain, &away).unwrap();
    refusal_naming(&mut daemon, &domain);
    fs::rename(&away, &domain).unwrap();
    let report = daemon.cli(&["verify", "--json", "--data", daemon.data.to_str().unwrap()]).json();
    assert_eq!((&report["domains"][0]["domain"], &report["domains"][0]["keys"]), (&json!("d"), &json!(1)));
}

pub fn has_checkpoint(domain: &Path) -> bool {
    let manifest = fs::read(domain.join("manifest")).unwrap();
    manifest.windows(6).any(|word| word == b"extent")
}

#[test]
fn foreign_and_outdated_files_are_refused() {
    let ((mut daemon, mut d), (other, _)) = (with_commits(3), with_commits(3));
    let [manifest, catalog, segment] =
        ["domains/1-d/manifest", "catalog", FIRST_SEGMENT].map(|name| daemon.data.join(name));
    let [old_manifest, old_catalog] = [&manifest, &catalog].map(|path| fs::read(path).unwrap());
    churn(&mut d, 0, 3);
    daemon.create("later", json!({}));
    daemon.stop();
    let [second_segment, later] =
        ["domains/1-d/log-000000000002", "domains/2-later"].map(|name| daemon.data.join(name));
    for (path, replacement, named) in [
        (&segment, fs::read(other.data.join(FIRST_SEGMENT)).unwrap(), &segment),
        (&segment, fs::read(&second_segment).unwrap(), &segment),
        (&manifest, old_manifest, &second_segment),
        (&catalog, old_catalog, &later),
    ] {
        let own = fs::read(path).unwrap();
        fs::write(path, replacement).unwrap();
        refusal_naming(&mut daemon, named);
        fs::write(path, own).unwrap();
    }
    daemon.restart();
}

#[test]
fn a_creation_or_deletion_that_was_cut_short_is_finished_or_undone() {
    let (mut daemon, d) = with_commits(1);
    daemon.kill();
    let domains = daemon.data.join("domains");
    fs::rename(domains.join("1-d"), domains.join("limbo-1")).unwrap();
    fs::create_dir(domains.join("limbo-2")).unwrap();
    daemon.cli(&["verify", "--data", daemon.data.to_str().unwrap()]).ok();
    daemon.restart();
    assert_eq!(daemon.join(&d).get("n"), 0);
    assert_eq!(
        domains.read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>(),
        ["1-d"]
    );
}

#[test]
fn recycled_segments_bring_nothing_back_and_the_disk_levels_off() {
    let mut daemon = Daemon::start_with(OFTEN);
    let mut d = daemon.create("d", json!({}));
    let first = d.put("first", json!({"deleted": 1, "kept": 2}));
    d.put("delete", json!({"deleted": null}));
    let add = json!({"op": "add", "writes": [{"key": "n", "add": 7}]});
    d.ok("commit.propose", add.clone());
    d.ok("commit.abort", json!({"op": "aborted"}));
    let mut sizes = Vec::new();
    for round in 0..3 {
        churn(&mut d, round, 12);
        sizes.push(d.describe()["usage"]["disk_bytes"].as_u64().unwrap());
    }
    assert!(sizes[2] < 36 << 20, "{sizes:?}");
    assert!(
        d.ok("commit.list", json!({}))["commits"][0]["index"].as_u64().is_none_or(|oldest| oldest > first)
    );
    daemon.restart();
    let mut d = daemon.join(&d);
    d.put("last", json!({"filler": null}));
    assert_eq!(d.scan(""), json!({"kept": 2, "n": 7}));
    assert_eq!(d.ok("state.get", json!({"keys": ["kept"]}))["entries"][0]["version"], first);
    assert_eq!(d.ok("commit.propose", add)["sums"], json!({"n": 7}));
    assert_eq!(d.ok("commit.query", json!({"op": "aborted"}))["status"], "aborted");
    assert_eq!(d.ok("commit.query", json!({"op": "0", "namespace": "churn"}))["status"], "expired");
    assert_eq!(d.refusal("state.watch", json!({"prefix": "", "after_index": first})).kind, "compacted");
}

#[test]
fn a_commit_larger_than_the_log_waits_for_it_and_keeps_its_place() {
    let mut daemon = Daemon::start();
    let mut d = daemon.create("d", json!({}));
    let values: Json = (0..7).map(|n| (n.to_string(), n.to_string().repeat(1 << 20))).collect();
    let large = d.send("commit.propose", json!({"op": "large", "writes": puts(values.clone())}));
    assert_eq!(
        d.ok("commit.propose", json!({"op": "next", "after": [{"op": "large"}]}))["status"],
        "committed"
    );
    assert_eq!(d.wait(large).unwrap()["status"], "committed");
    daemon.restart();
    assert!(daemon.join(&d).scan("") == values);
}

#[test]
fn each_class_keeps_what_it_promises_when_the_daemon_dies() {
    for (durability, kept) in
        [("volatile", Json::Null), ("process_recoverable", json!(1)), ("crash_durable", json!(1))]
    {
        let mut daemon = Daemon::start();
        let mut d = daemon.create("d", json!({"durability": durability}));
        let index = d.put("k", json!({"a": 1}));
        daemon.restart();
        let mut d = daemon.join(&d);
        assert_eq!(d.get("a"), kept);
        assert!(d.put("next", json!({})) > index);
    }
}
