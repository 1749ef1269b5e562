//! A store of each format version, and what a daemon must find in it. Those of released versions never change.
//!
//! `cargo test --test daemon -- --ignored golden` writes the one of the current version, if it is missing.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::*;

const CURRENT_VERSION: u32 = 1;
const BLOB: &[u8] = b"weights";

fn golden(version: u32, extension: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/golden/format-{version}.{extension}"))
}

/// Later releases may add fields, and change none.
fn is_within(expected: &Json, found: &Json) -> bool {
    match (expected, found) {
        (Json::Object(fields), _) => fields.iter().all(|(name, field)| is_within(field, &found[name])),
        (Json::Array(items), Json::Array(found)) => {
            items.len() == found.len() && items.iter().zip(found).all(|(item, found)| is_within(item, found))
        }
        _ => expected == found,
    }
}

#[test]
fn the_store_of_every_format_version_opens_whole() {
    for version in 1..=CURRENT_VERSION {
        let mut daemon = Daemon::unstarted();
        let mut unpack = Command::new("tar");
        run(unpack
            .arg("--no-same-owner")
            .arg("-xzf")
            .arg(golden(version, "tar.gz"))
            .arg("-C")
            .arg(daemon.home()))
        .ok();
        daemon.cli(&["verify", "--data", daemon.data.to_str().unwrap()]).ok();
        // Root made its domains.
        if !is_root() {
            return;
        }
        daemon.restart();
        let mut raw = daemon.raw();
        for line in fs::read_to_string(golden(version, "jsonl")).unwrap().lines() {
            let (method, params, expected): (String, Json, Json) = serde_json::from_str(line).unwrap();
            let found = raw.ok(&method, params);
            assert!(is_within(&expected, &found), "{line}\nfound {found}");
        }
        let domain = daemon.client().domain("d");
        let blob = domain.get("early/blob").unwrap().value.unwrap().as_blob().unwrap();
        assert_eq!(domain.read_blob(blob).unwrap(), BLOB);
        let mut guest = daemon.raw_as(1001).unwrap().within("d");
        assert_eq!(guest.get("late/n"), 5);
    }
}

/// Writes one record of every kind, and returns the proposal among them.
fn write_every_kind(daemon: &Daemon, d: &mut Raw, era: &str, uid: u32) -> Json {
    let blob = daemon.client().domain("d").store_blob(BLOB).unwrap();
    let key = |name: &str| format!("{era}/{name}");
    let values = json!({key("text"): "é", key("bytes"): {"base64": "AP8="}, key("gone"): 1, key("blob"): smpdc::client::Value::from(blob)});
    d.put(&key("values"), values);
    let effect = |name: &str, policy: &str| json!({"name": name, "target": era, "payload": name, "policy": policy, "order": name});
    let effects = [
        effect("a", "at_least_once"),
        effect("b", "query_before_retry"),
        effect("c", "manual"),
        effect("d", "manual"),
    ];
    let proposal = json!({
        "domain": "d", "fence": d.fence, "op": era, "namespace": "n", "schema": "s", "epoch": 7, "effects": effects,
        "writes": [{"key": key("n"), "add": 5}, {"key": key("gone"), "delete": true}],
    });
    assert_eq!(d.ok("commit.propose", proposal.clone())["status"], "committed");
    let claims = d.ok("effect.claim", json!({"target": era, "max": 4}))["effects"].take();
    d.ok("commit.propose", json!({"op": key("settle"), "settles": [claims[0]["claim"]]}));
    d.ok("effect.settle", json!({"claim": claims[2]["claim"], "outcome": "failed"}));
    d.ok("effect.settle", json!({"claim": claims[3]["claim"], "outcome": "unknown"}));
    d.ok("effect.resolve", json!({"effect_key": claims[3]["effect_key"], "outcome": "retry"}));
    d.ok("commit.abort", json!({"op": key("aborted")}));
    d.ok("epoch.retire", json!({"namespace": era, "through": 3}));
    d.ok("owner.acquire", json!({"role": era}));
    d.ok("domain.grant", json!({"uid": uid, "capabilities": ["compute", "deliver"], "targets": [era]}));
    proposal
}

#[test]
#[ignore = "it writes into the source tree"]
fn write_the_golden_store() {
    assert!(is_root() && !golden(CURRENT_VERSION, "tar.gz").exists());
    let mut daemon = Daemon::start_with("checkpoint_bytes = 65536");
    daemon.create("deleted", json!({})).ok("domain.delete", json!({}));
    let weak = daemon.create("weak", json!({"durability": "volatile", "single_owner": true}));
    let invariants = json!([{"name": "few", "kind": "count", "prefix": "late/", "max": 4}]);
    let mut d = daemon.create("d", json!({"isolation": "snapshot", "invariants": invariants}));
    d.ok("flow.register", json!({"flow": "f", "tid": nix::unistd::gettid().as_raw()}));
    d.ok("flow.release", json!({"flow": "f"}));

    // The early records end up in a checkpoint, and the late ones in the log alone.
    let early = write_every_kind(&daemon, &mut d, "early", 1001);
    (0..16).for_each(|n| _ = d.put(&n.to_string(), json!({})));
    eventually(|| crate::recovery::has_checkpoint(&daemon.data.join("domains/3-d")).then_some(()));
    daemon.stop();
    daemon.config.clear();
    daemon.restart();
    let mut d = daemon.join(&d);
    let late = write_every_kind(&daemon, &mut d, "late", 1002);
    daemon.stop();
    run(Command::new("tar")
        .arg("-czf")
        .arg(golden(CURRENT_VERSION, "tar.gz"))
        .arg("-C")
        .arg(daemon.home())
        .arg("data"))
    .ok();

    daemon.restart();
    let mut calls = vec![("commit.propose", early), ("commit.propose", late)];
    for era in ["early", "late"] {
        calls.push(("commit.query", json!({"domain": "d", "op": format!("{era}/aborted")})));
        calls.push(("commit.query", json!({"domain": "d", "op": "k", "namespace": era, "epoch": 3})));
    }
    calls.extend(["commit.list", "owner.list", "effect.list"].map(|method| (method, json!({"domain": "d"}))));
    calls.extend([
        ("state.scan", json!({"domain": "d", "prefix": ""})),
        (
            "commit.propose",
            json!({"domain": "d", "fence": d.fence, "op": "k", "writes": puts(json!({"late/more": 1}))}),
        ),
        ("commit.propose", json!({"domain": "weak", "fence": weak.fence, "op": "k"})),
        ("domain.create", json!({"domain": "d", "isolation": "snapshot", "invariants": invariants})),
        ("domain.create", json!({"domain": "deleted"})),
        ("owner.acquire", json!({"domain": "deleted", "role": "main"})),
    ]);
    let mut raw = daemon.raw();
    let lines = calls.into_iter().map(|(method, params)| {
        let mut result = raw.ok(method, params.clone());
        // The one is random, and the other is prose.
        result.as_object_mut().unwrap().retain(|field, _| field != "fence" && field != "detail");
        format!("{}\n", json!([method, params, result]))
    });
    fs::write(golden(CURRENT_VERSION, "jsonl"), lines.collect::<String>()).unwrap();
}
