//! One domain, backed up by its creator and restored into a running daemon.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use memchr::memmem;
use protocol::DomainRestore;
use smpdc::client::Client;
use smpdc_core::DomainSettings;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::backups::{put_blob, read_blob, restored};
use crate::harness::*;
use crate::ledger::{OFTEN, count, spill};
use crate::operating::{DAEMON, NOBODY, cli, cli_as, says};

const PREAMBLE_BYTES: usize = 12;

/// The bodies of a backup's items.
fn items(backup: &[u8]) -> Vec<Vec<u8>> {
    let (mut rest, mut items) = (&backup[PREAMBLE_BYTES..], Vec::new());
    while let Some(length) = rest.first_chunk() {
        let (body, after) = rest[12..].split_at(u32::from_le_bytes(*length) as usize);
        items.push(body.to_vec());
        rest = after;
    }
    items
}

/// With checksums that pass, whatever the items say.
fn backup_of(items: &[Vec<u8>]) -> Vec<u8> {
    let (mut backup, mut checksum) = (b"SMPDCbak\x02\0\0\0".to_vec(), 0);
    for body in items {
        checksum = xxh3_64_with_seed(body, checksum);
        backup.extend(
            [&u32::try_from(body.len()).unwrap().to_le_bytes()[..], &checksum.to_le_bytes(), body].concat(),
        );
    }
    backup
}

fn replaced(bytes: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    memmem::find(bytes, old)
        .map_or(bytes.to_vec(), |at| [&bytes[..at], new, &bytes[at + old.len()..]].concat())
}

fn begin(client: &Client, domain: &str) -> UnixStream {
    let request = DomainRestore { domain: domain.into(), from: Some("d".into()), local: false };
    client.call_for_descriptor(request).unwrap().1.unwrap().into()
}

fn finish(mut stream: UnixStream, bytes: &[u8]) -> Json {
    _ = stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write));
    serde_json::from_str(&BufReader::new(stream).lines().next().expect("the daemon lives").unwrap()).unwrap()
}

fn saved(daemon: &Daemon) -> Vec<u8> {
    cli(daemon, "backup saved --domain d").ok();
    fs::read(daemon.home().join("saved")).unwrap()
}

fn directories(daemon: &Daemon) -> usize {
    daemon.data.join("domains").read_dir().unwrap().count()
}

fn share(daemon: &Daemon, file: &str, bytes: &[u8]) {
    fs::write(daemon.home().join(file), bytes).unwrap();
    fs::set_permissions(daemon.home().join(file), Permissions::from_mode(0o644)).unwrap();
}

#[test]
fn a_user_goes_back_to_a_backup_with_dead_fences_and_every_commit_key_still_decided() {
    let mut daemon = Daemon::start_with(OFTEN);
    let Some(mut d) = daemon.raw_as(NOBODY).map(|raw| raw.within("d")) else { return };
    fs::set_permissions(daemon.home(), Permissions::from_mode(0o777)).unwrap();
    let own = |line: &str| cli_as(&daemon, NOBODY, line);
    own("domain create d --invariant few:count:k/:..1").ok();
    d.acquire(json!({"role": "main"}));
    count(&mut d, 0..1500, "committed");
    spill(&mut d);
    count(&mut d, 1500..1600, "committed");
    let mut root = daemon.join(&d).within("65534/d");
    put_blob(&daemon, &mut root, "weights", &[7; 700_000]);
    let job = |op: &str| json!({"op": op, "effects": [{"name": "e", "target": "t", "payload": op}]});
    let early = d.ok("commit.propose", job("early"));
    let version = d.put("version", json!({"k/1": 1}));
    own("grant d daemon work").ok();
    says(own("backup all").fails(1), "--domain");
    says(cli_as(&daemon, DAEMON, "backup theirs --domain nobody/d").fails(1), "only they and root");
    own("backup saved --domain d").ok();
    let late = d.ok("commit.propose", job("late"));
    let claim = d.ok("effect.claim", json!({"target": "t"}))["effects"][0]["claim"].take();

    says(own("restore saved --domain d").fails(1), "--as");
    says(own("restore saved --domain e").fails(1), "it has 65534/d");
    says(own("restore saved --domain d --as daemon/d").fails(1), "only root");
    own("domain delete d --force").ok();
    let ran = own("restore saved --domain d");
    says(ran.stderr.clone(), "These users had one: daemon");
    says(ran.ok(), "Restored domain nobody/d");
    assert_eq!(d.ok("commit.propose", job("late"))["status"], "stale_owner");
    assert_eq!(
        d.refusal("effect.settle", json!({"claim": claim, "outcome": "acknowledged"})).kind,
        "not_found"
    );
    says(cli_as(&daemon, DAEMON, "get nobody/d n").fails(1), "denied");

    daemon.restart();
    let mut d = daemon.raw_as(NOBODY).unwrap().within("d");
    assert!(d.acquire(json!({"role": "main"}))["generation"].as_u64() > Some(1 << 40));
    count(&mut d, 0..1600, "already_decided");
    let (repeat, again) = (d.ok("commit.propose", job("early")), d.ok("commit.propose", job("late")));
    assert_eq!(
        (&repeat["status"], &repeat["effect_keys"]),
        (&json!("already_decided"), &early["effect_keys"])
    );
    assert_eq!((&again["status"], &again["effect_keys"]), (&json!("committed"), &late["effect_keys"]));
    assert!(again["index"].as_u64() > late["index"].as_u64());
    let second =
        json!({"op": "k", "reads": [{"key": "k/1", "version": version}], "writes": puts(json!({"k/2": 1}))});
    assert_eq!(d.ok("commit.propose", second)["reason"], "invariant");
    assert_eq!(read_blob(&daemon, "65534/d", "weights"), Some(vec![7; 700_000]));
    daemon.stop();
    cli(&daemon, "verify --data data").ok();

    // It is a backup like any other, too.
    let whole = restored(&daemon.home().join("saved"));
    count(&mut holder(&whole, "65534/d"), 0..1600, "already_decided");
}

fn holder(daemon: &Daemon, domain: &str) -> Raw {
    let mut d = daemon.raw().within(domain);
    d.acquire(json!({"role": "main"}));
    d
}

#[test]
fn a_copy_out_of_a_whole_backup_is_the_restorers_and_commits_beside_its_original() {
    let mut daemon = Daemon::start_with(OFTEN);
    let (mut d, other) = (daemon.create("d", json!({})), daemon.create("other", json!({})));
    count(&mut d, 0..1500, "committed");
    spill(&mut d);
    let across = |op: &str, parts: [&Raw; 2]| {
        let part =
            |raw: &Raw| json!({"domain": raw.domain, "fence": raw.fence, "writes": puts(json!({op: 1}))});
        json!({"op": op, "parts": parts.map(part)})
    };
    daemon.raw().ok("commit.across", across("shared", [&d, &other]));
    cli(&daemon, "backup whole").ok();
    cli(&daemon, "restore whole --domain d --as copy").ok();
    let mut copy = holder(&daemon, "copy");
    count(&mut copy, 0..1500, "already_decided");
    assert_eq!(
        daemon.raw().ok("commit.across", across("shared", [&copy, &other]))["status"],
        "already_decided"
    );
    assert_eq!(daemon.raw().ok("commit.across", across("both", [&copy, &d]))["status"], "committed");
    daemon.restart();
    assert_eq!(daemon.join(&copy).get("both"), 1);
    if is_root() {
        share(&daemon, "shared", &fs::read(daemon.home().join("whole")).unwrap());
        cli_as(&daemon, NOBODY, "restore shared --domain root/d --as mine").ok();
        let info = cli_as(&daemon, NOBODY, "status mine --json").json();
        assert_eq!((&info["creator"], &info["owners"][0]["uid"]), (&json!(NOBODY), &json!(NOBODY)));
    }
}

#[test]
fn a_domains_backup_has_no_fence_and_no_identity_of_the_stores() {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "snake_case")]
    enum Item {
        Domain(DomainSettings, serde::de::IgnoredAny),
    }
    let daemon = Daemon::start();
    let (d, other) = (daemon.create("d", json!({})), daemon.create("other", json!({})));
    let part = |raw: &Raw| json!({"domain": raw.domain, "fence": raw.fence});
    daemon.raw().ok("commit.across", json!({"op": "k", "parts": [part(&d), part(&other)]}));
    cli(&daemon, "backup whole").ok();
    let (whole, own) = (fs::read(daemon.home().join("whole")).unwrap(), saved(&daemon));
    let identity = |body: &Vec<u8>| rmp_serde::from_slice(body).ok().map(|Item::Domain(it, _)| it.identity);
    let mut secrets: Vec<_> = items(&whole).iter().filter_map(identity).collect();
    secrets.extend(smpdc_core::Digest::from_hex(&d.fence.unwrap()[..32]));
    assert_eq!(secrets.len(), 3);
    for secret in secrets.iter().map(|secret| rmp_serde::to_vec(secret).unwrap()) {
        assert!(memmem::find(&whole, &secret).is_some() && memmem::find(&own, &secret).is_none());
    }
}

#[test]
fn a_restore_holds_its_name_and_leaves_nothing_after_a_cut_or_a_kill() {
    let mut daemon = Daemon::start();
    let mut d = daemon.create("d", json!({}));
    put_blob(&daemon, &mut d, "weights", &vec![7; 2 << 20]);
    let (backup, client) = (saved(&daemon), daemon.client());
    let (most, last) = backup.split_at(backup.len() - 1);
    let mut stream = begin(&client, "new");
    stream.write_all(most).unwrap();
    says(cli(&daemon, "domain create new").fails(1), "is being restored");
    says(cli(&daemon, "restore saved --domain d --as second").fails(1), "one at a time");
    says(finish(stream, &[]).to_string(), "cut short");
    says(finish(begin(&client, "new"), &[most, last, b"x"].concat()).to_string(), "more bytes after its end");
    assert_eq!(directories(&daemon), 1);

    let mut stream = begin(&client, "new");
    stream.write_all(most).unwrap();
    assert_eq!(directories(&daemon), 2);
    daemon.restart();
    assert_eq!((directories(&daemon), daemon.client().domains().unwrap().len()), (1, 1));
    assert_eq!(finish(begin(&daemon.client(), "new"), &backup)["result"]["blobs"], 1);
    daemon.restart();
    assert_eq!(read_blob(&daemon, "new", "weights").unwrap().len(), 2 << 20);
}

#[test]
fn a_restore_counts_against_the_quotas_and_gives_back_what_it_took() {
    let daemon = Daemon::start_with("[users.1]\nmemory_bytes = 1000000\n[users.65534]\ndisk_bytes = 5000000");
    if !is_root() {
        return;
    }
    let mut d = daemon.create("d", json!({}));
    put_blob(&daemon, &mut d, "weights", &vec![7; 6 << 20]);
    d.put("large", json!({"a": "x".repeat(700_000), "b": "x".repeat(700_000)}));
    share(&daemon, "shared", &saved(&daemon));
    for (uid, quota) in [(DAEMON, "`quota.memory_bytes`"), (NOBODY, "`quota.disk_bytes`")] {
        says(cli_as(&daemon, uid, "restore shared --domain d --as mine").fails(1), quota);
        let used = cli_as(&daemon, uid, "quota --json").json()["quotas"].take();
        assert_eq!([1, 2, 3].map(|row| used[row]["used"].as_u64()), [Some(0); 3]);
    }
    assert_eq!(directories(&daemon), 1);
}

#[test]
fn decisions_that_outgrow_the_memory_go_into_runs_as_they_come_and_copies_count_once() {
    const EPOCHS: u32 = 30_000;
    let mut daemon = Daemon::start_with("[domain]\nmemory_bytes = 4000000");
    count(&mut daemon.create("d", json!({})), 0..1, "committed");
    let mut items = items(&saved(&daemon));
    let item = |name: &str, bytes: &[u8]| {
        let length = u32::try_from(bytes.len()).unwrap().to_be_bytes();
        [&[0x81][..], &rmp_serde::to_vec(name).unwrap(), &[0xc6], &length, bytes].concat()
    };
    // In memory each epoch takes over a kilobyte.
    let epochs: Vec<_> = (0..EPOCHS).map(|epoch| ("n", epoch)).collect();
    let entry = |epoch: u32| {
        let digests = blake3::hash(&epoch.to_le_bytes());
        [&digests.as_bytes()[..], &1_u64.to_le_bytes(), &epoch.to_le_bytes(), &[0; 4]].concat().repeat(2)
    };
    let entries: Vec<_> = (0..EPOCHS).map(entry).collect();
    let blocks = entries.chunks(100).map(|block| item("decisions", &block.concat()));
    items.splice(3..3, [item("epochs", &rmp_serde::to_vec(&epochs).unwrap())].into_iter().chain(blocks));
    assert_eq!(finish(begin(&daemon.client(), "new"), &backup_of(&items))["result"]["decisions"], EPOCHS + 1);
    daemon.restart();
    let mut d = holder(&daemon, "new");
    count(&mut d, 0..1, "already_decided");
    assert_eq!(d.describe()["usage"]["decisions"], EPOCHS + 1);
}

#[test]
fn a_domain_comes_out_of_the_backups_of_earlier_releases() {
    let daemon = Daemon::start();
    for format in [1, 2] {
        let (file, name) = (
            format!("{}/tests/golden/format-{format}.backup", env!("CARGO_MANIFEST_DIR")),
            format!("d{format}"),
        );
        daemon.cli(&["restore", &file, "--domain", "d", "--as", &name]).ok();
        let whole = restored(file.as_ref());
        let original = text(&whole.raw().ok("domain.list", json!({}))["domains"][0]["domain"]);
        let (mut old, mut new) = (whole.raw().within(&original), daemon.raw().within(&name));
        assert_eq!(old.scan(""), new.scan(""));
        assert_eq!(old.ok("effect.list", json!({})), new.ok("effect.list", json!({})));
        assert_eq!(old.describe()["usage"]["decisions"], new.describe()["usage"]["decisions"]);
    }
}

/// With every kind of part that an image can have.
fn varied(daemon: &Daemon) -> Vec<Vec<u8>> {
    let mut d =
        daemon.create("d", json!({"invariants": [{"name": "i", "kind": "sum", "prefix": "n", "min": 0}]}));
    count(&mut d, 0..2, "committed");
    d.put("json", json!({"j": {"json": [1, 2, 3]}, "gone": 1}));
    d.put("delete", json!({"gone": null}));
    put_blob(daemon, &mut d, "blob", b"content");
    let effect =
        |name| json!({"name": name, "target": "t", "payload": name, "order": "o", "keep_ms": 600_000});
    d.ok(
        "commit.propose",
        json!({"op": "jobs", "namespace": "n", "epoch": 2, "effects": [effect("a"), effect("b"), effect("c")]}),
    );
    d.ok("queue.limit", json!({"target": "t", "concurrency": 2, "rate": {"count": 9, "per_ms": 10}}));
    let claim = d.ok("effect.claim", json!({"target": "t"}))["effects"][0]["claim"].take();
    d.ok("effect.report", json!({"claim": claim, "result": 1}));
    d.ok("effect.settle", json!({"claim": claim, "outcome": "acknowledged"}));
    d.ok("queue.schedule", json!({"target": "t", "name": "s", "cron": "0 0 1 1 *", "payload": 1}));
    d.ok("epoch.retire", json!({"namespace": "n", "through": 1}));
    d.ok("domain.grant", json!({"uid": 7, "capabilities": ["deliver"], "targets": ["t"]}));
    items(&saved(daemon))
}

#[test]
fn bytes_that_pass_their_checksums_must_still_be_what_a_daemon_could_have_stored() {
    let daemon = Daemon::start();
    let (items, client) = (varied(&daemon), daemon.client());
    let refusal =
        |items: &[Vec<u8>]| text(&finish(begin(&client, "new"), &backup_of(items))["error"]["message"]);
    let with = |old: &[u8], new: &[u8]| items.iter().map(|body| replaced(body, old, new)).collect::<Vec<_>>();
    says(refusal(&with(b"[1,2,3]", b"[1,2,3}")), "JSON");
    says(refusal(&with(b"\xa4main", b"\xa4ma\x1bn")), "a role must be");
    says(
        refusal(&with(b"\xa7content\xc4\x07content", b"\xa7content\xc4\x07c0ntent")),
        "does not match its digest",
    );
    says(refusal(&with(b"\xaageneration\x01", b"\xaageneration\xcf\x3f\0\0\0\0\0\0\0")), "higher than any");
    let deep = [b"\x81\xa4head\x81\xa1x", &[0x91; 100_000][..]].concat();
    says(refusal(&[deep]), "depth");
    let huge = [&backup_of(&[])[..], &(100_u32 << 20).to_le_bytes(), &[0; 8]].concat();
    says(finish(begin(&client, "new"), &huge).to_string(), "cannot be over");
    assert_eq!(directories(&daemon), 1);
}

#[test]
fn a_backup_with_changed_bytes_is_refused_or_gives_a_domain_that_serves_and_recovers() {
    let mut daemon = Daemon::start();
    let (items, client, mut random) = (varied(&daemon), daemon.client(), fastrand::Rng::with_seed(25));
    let (rounds, mut taken) =
        (10 * std::env::var("SMPDC_TEST_SEEDS").map_or(6, |it| it.parse::<u32>().unwrap()), 0);
    for _ in 0..rounds {
        let mut changed = items.clone();
        // Mostly the image.
        let item = &mut changed[if random.u8(..4) > 0 { 2 } else { random.usize(..items.len()) }];
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..item.len());
            item[at] =
                random.choice([0, 1, 0x7f, 0xc0, 0xff, item[at] ^ 1, item[at].wrapping_add(3)]).unwrap();
        }
        if finish(begin(&client, "new"), &backup_of(&changed))["result"].is_null() {
            continue;
        }
        taken += 1;
        let mut d = holder(&daemon, "new");
        d.scan("");
        d.ok("queue.list", json!({}));
        for status in ["pending", "acknowledged"] {
            d.ok("effect.list", json!({"status": status, "values": true}));
        }
        let claims = d.ok("effect.claim", json!({"target": "t", "max": 9}))["effects"].take();
        let settles: Vec<_> = claims.as_array().unwrap().iter().map(|it| &it["claim"]).collect();
        let writes = puts(json!({"blob": null, "j": null}));
        assert_eq!(
            d.ok("commit.propose", json!({"op": "new", "writes": writes, "settles": settles}))["status"],
            "committed"
        );
        d.ok("domain.delete", json!({}));
    }
    assert!(0 < taken && taken < rounds, "{taken}");
    daemon.restart();
    assert_eq!(directories(&daemon), 1);
}
