//! Decisions that have moved into runs on the disk.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

use crate::across::{SHARDS, adding, part, transfer};
use crate::backups::{backup, path, restored};
use crate::flow_process::FlowProcess;
use crate::harness::*;
use crate::powercut::Disk;
use crate::recovery::{file_starting, flip};
use crate::releases::canary;
use crate::salvage::salvaged;

pub const OFTEN: &str = "checkpoint_bytes = 65536";

fn counting(n: u64) -> Json {
    json!({"op": n.to_string(), "writes": [{"key": "n", "add": 1}]})
}

fn pipelined(d: &mut Raw, method: &str, requests: impl Iterator<Item = Json>) -> Vec<Result<Json, Refused>> {
    let requests: Vec<_> = requests.collect();
    let window = |window: &[Json]| {
        let ids: Vec<_> = window.iter().map(|params| d.send(method, params.clone())).collect();
        ids.into_iter().map(|id| d.wait(id)).collect::<Vec<_>>()
    };
    requests.chunks(200).flat_map(window).collect()
}

/// Commit `n` must bring the counter to `n + 1`, whenever it was decided.
#[track_caller]
pub fn count(d: &mut Raw, numbers: Range<u64>, status: &str) {
    for (answer, n) in pipelined(d, "commit.propose", numbers.clone().map(counting)).into_iter().zip(numbers)
    {
        let answer = answer.unwrap();
        assert_eq!((text(&answer["status"]), &answer["sums"]["n"]), (status.into(), &json!(n + 1)));
    }
}

/// Moves all decisions so far into runs.
pub fn spill(d: &mut Raw) {
    let checkpoints = |d: &mut Raw| d.describe()["counters"]["checkpoints"].as_u64().unwrap();
    // The second begins only once the first is stored.
    let enough = checkpoints(d) + 2;
    while checkpoints(d) < enough {
        let op = format!("filler {}", d.describe()["index"]);
        d.put(&op, json!({"filler": "x".repeat(70_000)}));
    }
}

fn runs(daemon: &Daemon) -> Vec<(u64, PathBuf)> {
    let files = daemon.data.join("domains/1-d").read_dir().unwrap().map(Result::unwrap);
    let files = files.filter(|file| file.file_name().to_str().unwrap().starts_with("run-"));
    files.filter_map(|file| Some((file.metadata().ok()?.len(), file.path()))).collect()
}

/// A stopped daemon whose 3,000 decisions are in runs and in no log, and the largest run.
fn with_old_decisions() -> (Daemon, Raw, (u64, PathBuf)) {
    let mut daemon = Daemon::start_with(OFTEN);
    let mut d = daemon.create("d", json!({}));
    count(&mut d, 0..3000, "committed");
    for op in ["first", "second"] {
        d.put(op, json!({"filler": "x".repeat(1 << 20)}));
        spill(&mut d);
    }
    daemon.stop();
    daemon.restart();
    daemon.stop();
    let largest = runs(&daemon).into_iter().max().unwrap();
    (daemon, d, largest)
}

#[test]
fn the_default_namespace_outgrows_the_memory_and_every_repeat_gets_its_first_answer() {
    let mut daemon = Daemon::start_with(&format!("{OFTEN}\n[domain]\nmemory_bytes = 524288"));
    let mut d = daemon.create("d", json!({}));
    for window in 0..20 {
        count(&mut d, window * 1000..(window + 1) * 1000, "committed");
        spill(&mut d);
    }
    let usage = d.describe()["usage"].take();
    assert!(usage["memory_bytes"].as_u64().unwrap() < 70_000 + 4 * 20_000 + 20_000, "{usage}");
    eventually(|| (runs(&daemon).len() < 20).then_some(()));
    daemon.restart();
    assert!(fs::metadata(file_starting(&daemon, "checkpoint-")).unwrap().len() < 80_000);
    let mut d = daemon.join(&d);
    assert_eq!(d.describe()["usage"]["decisions"], usage["decisions"]);
    count(&mut d, 0..20_000, "already_decided");
    // New keys behind old ones keep their order.
    let mixed = (0..500).flat_map(|n| [counting(37 * n), counting(20_000 + n)]);
    pipelined(&mut d, "commit.propose", mixed);
    count(&mut d, 20_000..20_500, "already_decided");
}

#[test]
fn decisions_leave_a_small_memory_long_before_the_log_is_due_for_a_checkpoint() {
    let daemon = Daemon::start_with("[domain]\nmemory_bytes = 262144");
    let mut d = daemon.create("d", json!({}));
    for window in 0..20 {
        count(&mut d, window * 500..(window + 1) * 500, "committed");
        eventually(|| (d.describe()["usage"]["memory_bytes"].as_u64() < Some(200_000)).then_some(()));
    }
    count(&mut d, 0..10, "already_decided");
}

#[test]
fn every_request_that_names_a_key_finds_it_in_a_run() {
    let daemon = Daemon::start_with(&format!("{OFTEN}\n{SHARDS}"));
    let [mut d, mut e] = ["d", "e"].map(|name| daemon.create(name, json!({})));
    let index = d.put("queried", json!({}));
    for op in ["differs", "closed", "needed", "needed by abort", "needed by child", "needed across", "branch"]
    {
        d.put(op, json!({}));
    }
    d.ok("commit.abort", json!({"op": "aborted"}));
    d.ok("release.canary", canary('a', "1"));
    let across = transfer("across", &d, &e, 5);
    let parts = daemon.raw().ok("commit.across", across.clone())["parts"].take();
    let round = d.ok("round.open", json!({"op": "raced"}))["round"].take();
    FlowProcess::start(&daemon, "a").submit(&round, json!({"x": 1}));
    d.ok("commit.propose", json!({"op": "raced", "evidence": round, "writes": puts(json!({"x": 1}))}));
    let evidence = d.ok("round.evidence", json!({"op": "raced"}));
    assert!(evidence["outcome"].is_object());
    // These wait for their parent while their keys are decided, and move to the disk.
    let parent = d.ok("branch.begin", json!({}))["branch"].take();
    d.ok("branch.prepare", json!({"branch": parent}));
    let children = [("child", "needed by child"), ("taken", "needed")].map(|(op, after)| {
        let child = d.ok("branch.begin", json!({"parents": [parent]}))["branch"].take();
        d.send("branch.commit", json!({"branch": child, "op": op, "after": [{"op": after}]}))
    });
    d.put("taken", json!({"by": "another"}));
    [&mut d, &mut e].into_iter().for_each(spill);

    assert_eq!(
        d.ok("commit.query", json!({"op": "queried"})),
        json!({"status": "committed", "index": index})
    );
    assert_eq!(d.ok("round.evidence", json!({"op": "raced"})), evidence);
    assert_eq!(d.ok("release.canary", canary('a', "1"))["canary"]["fingerprint"], "a".repeat(64));
    assert_eq!(
        daemon.raw().ok("commit.across", across),
        json!({"status": "already_decided", "parts": parts})
    );
    let needing = json!({"op": "k", "parts": [part(&d, json!({"after": [{"op": "needed across"}]})), adding(&e, "n", 1)]});
    let branch = d.ok("branch.begin", json!({}))["branch"].take();
    for (method, params, status) in [
        ("commit.propose", json!({"op": "differs", "writes": puts(json!({"x": 2}))}), "conflict_same_key"),
        ("commit.propose", json!({"op": "aborted"}), "aborted"),
        ("commit.propose", json!({"op": "new", "after": [{"op": "needed"}]}), "committed"),
        ("commit.abort", json!({"op": "closed"}), "committed"),
        ("commit.abort", json!({"op": "unused", "after": [{"op": "needed by abort"}]}), "aborted"),
        ("branch.commit", json!({"branch": branch, "op": "branch"}), "already_decided"),
        ("branch.commit", json!({"branch": parent, "op": "parent"}), "committed"),
    ] {
        assert_eq!(d.ok(method, params.clone())["status"], status, "{params}");
    }
    assert_eq!(children.map(|id| d.wait(id).unwrap()["status"].take()), ["committed", "conflict_same_key"]);
    assert_eq!(daemon.raw().ok("commit.across", needing)["status"], "committed");
}

#[test]
fn retiring_frees_the_disk_and_spares_the_other_epochs() {
    let mut daemon = Daemon::start_with(OFTEN);
    let mut d = daemon.create("d", json!({}));
    count(&mut d, 0..100, "committed");
    let key = |n: u64| json!({"op": n.to_string(), "namespace": "feed", "epoch": n / 1000});
    pipelined(&mut d, "commit.propose", (0..5100).map(key));
    spill(&mut d);
    let bytes = |daemon: &Daemon| runs(daemon).iter().map(|run| run.0).sum::<u64>();
    let decisions = d.describe()["usage"]["decisions"].as_u64().unwrap();
    assert!(bytes(&daemon) > 250_000);
    d.ok("epoch.retire", json!({"namespace": "feed", "through": 4}));
    eventually(|| (bytes(&daemon) < 40_000).then_some(()));
    daemon.restart();
    let mut d = daemon.join(&d);
    assert_eq!(d.describe()["usage"]["decisions"], decisions - 5000);
    assert_eq!([4999, 5000].map(|n| d.ok("commit.query", key(n))["status"].take()), ["expired", "committed"]);
    count(&mut d, 0..100, "already_decided");
}

#[test]
fn a_backup_has_the_runs() {
    let (mut daemon, d, _) = with_old_decisions();
    daemon.restart();
    let new = restored(&backup(&daemon, "backup"));
    count(&mut new.join(&d), 0..3000, "already_decided");
}

#[test]
fn a_damaged_block_is_reported_and_costs_only_its_own_decisions() {
    let (mut daemon, d, (_, run)) = with_old_decisions();
    flip(&run, 1000);
    assert!(daemon.cli(&["verify", "--data", path(&daemon.data)]).fails(1).contains(path(&run)));
    daemon.restart();
    let answers = pipelined(&mut daemon.join(&d), "commit.propose", (0..3000).map(counting));
    let (repeats, refusals): (Vec<_>, Vec<_>) = answers.into_iter().partition(Result::is_ok);
    assert!(repeats.into_iter().all(|answer| answer.unwrap()["status"] == "already_decided"));
    let refusals: Vec<_> = refusals.into_iter().filter_map(Result::err).collect();
    assert!((1..100).contains(&refusals.len()));
    assert!(refusals.iter().all(|it| it.kind == "unavailable" && it.message.contains(path(&run))));
    assert!(daemon.cli(&["backup", path(&daemon.home().join("backup"))]).fails(1).contains("cannot be read"));
    daemon.stop();

    let (new, report) = salvaged(&daemon, &[]);
    assert!(text(&report["domains"][0]["lost"][0]).contains("can run again"), "{report}");
    let answers =
        pipelined(&mut new.join(&d), "commit.query", (0..3000).map(|n| json!({"op": n.to_string()})));
    let lost = answers.into_iter().filter(|answer| answer.as_ref().unwrap()["status"] == "absent").count();
    assert!((1..=refusals.len()).contains(&lost));
}

#[test]
fn a_damaged_filter_or_a_missing_run_stops_the_start_and_the_filter_is_salvaged_whole() {
    let (mut daemon, d, (bytes, run)) = with_old_decisions();
    let aside = daemon.home().join("aside");
    fs::rename(&run, &aside).unwrap();
    assert!(daemon.try_restart().unwrap_err().log.contains(path(&run)));
    fs::rename(&aside, &run).unwrap();
    flip(&run, bytes - 10);
    assert!(daemon.try_restart().unwrap_err().log.contains(path(&run)));
    let (new, _) = salvaged(&daemon, &[]);
    count(&mut new.join(&d), 0..3000, "already_decided");
}

#[test]
fn power_cuts_during_checkpoints_and_merges_repeat_no_commit() {
    let Some(mut disk) = Disk::mount(&[]) else { return };
    let mut daemon = disk.daemon("checkpoint_bytes = 8192");
    let mut d = daemon.create("d", json!({}));
    let mut end = 0;
    for life in 0..8 {
        for _ in 0..6 + life {
            count(&mut d, end..end + 20, "committed");
            end += 20;
        }
        disk.blackout(&mut daemon, life, [0.0, 0.5, 0.9][usize::try_from(life).unwrap() % 3]);
        d = daemon.join(&d);
        count(&mut d, 0..end, "already_decided");
        assert_eq!(d.describe()["usage"]["decisions"], end);
    }
    assert!(!runs(&daemon).is_empty());
}

#[test]
fn the_decisions_of_a_format_1_store_move_into_runs_through_power_cuts() {
    let Some(mut disk) = Disk::mount(&[]) else { return };
    let mut daemon = disk.daemon("checkpoint_bytes = 1");
    daemon.stop();
    fs::remove_dir_all(&daemon.data).unwrap();
    fs::create_dir(&daemon.data).unwrap();
    let golden = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/format-1.tar.gz");
    let unpack = ["--no-same-owner", "--strip-components=1", "-xzf", golden, "-C", path(&daemon.data)];
    run(Command::new("tar").args(unpack)).ok();
    run(Command::new("sync").args(["-f", path(&daemon.data)])).ok();
    let verified = daemon.cli(&["verify", "--json", "--data", path(&daemon.data)]).json();
    let before = verified["domains"].as_array().unwrap().iter().find(|it| it["domain"] == "d").unwrap();
    daemon.restart();
    let has_runs = |daemon: &Daemon| {
        let mut files = daemon.data.join("domains/3-d").read_dir().unwrap();
        files.any(|file| file.unwrap().file_name().to_str().unwrap().starts_with("run-"))
    };
    for life in 0..6 {
        if life == 5 {
            eventually(|| has_runs(&daemon).then_some(()));
        }
        disk.blackout(&mut daemon, life, 0.5);
        let mut d = daemon.raw().within("d");
        assert_eq!(d.describe()["usage"]["decisions"], before["decisions"]);
        assert_eq!(d.ok("commit.query", json!({"op": "early/aborted"}))["status"], "aborted");
        assert!(d.ok("round.evidence", json!({"op": "early/raced"}))["outcome"].is_object());
    }
}
