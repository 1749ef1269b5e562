//! The config file: reading it, reloading it, and printing it.

use std::fs;

use nix::sys::signal::Signal;

use crate::harness::{Daemon, Ran, eventually, json, run, smpdc};

fn check(text: &str) -> Ran {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    run(smpdc().args(["config", "--json", "--check"]).arg(file.path()))
}

/// Replaces the daemon's file, and waits until its log has `outcome` once more.
pub fn reload(daemon: &Daemon, text: &str, outcome: &str) {
    let count = || daemon.log().matches(outcome).count();
    let before = count();
    fs::write(daemon.home().join("config.toml"), text).unwrap();
    daemon.signal(Signal::SIGHUP);
    eventually(|| (count() > before).then_some(()));
}

#[test]
fn a_fault_is_refused_with_its_line() {
    for (text, cause) in [
        ("shard = 1", "unknown field `shard`"),
        ("[quotas]", "unknown field `quotas`"),
        ("quota.domain = 1", "unknown field `domain`"),
        ("domain.memory = 1", "unknown field `memory`"),
        ("users.0.core = 1", "unknown field `core`"),
        ("users.no-such-user.cores = 1", "name of a user"),
        ("flows.partition_users = [4294967296]", "a uid"),
        ("memory_bytes = \"4 gigs\"", "\"4 GiB\""),
        ("quota.cores = -1", "whole number"),
        ("checkpoint_bytes = \"0 MiB\"", "cannot be 0"),
        ("domains = 2", "duplicate key"),
    ] {
        let message = check(&format!("# A comment\r\ndomains = 1\r\n{text}\r\n")).fails(1);
        assert!(message.contains("line 3") && message.contains(cause), "{message}");
    }
    let mut daemon = Daemon::unstarted();
    daemon.config = "shards = 257".into();
    assert!(daemon.try_restart().unwrap_err().log.contains("limit of 256") && !daemon.data.exists());
}

#[test]
fn spelling_makes_no_difference() {
    let plain = check("memory_bytes = 1610612736\n[users.0]\ncores = 2\n").json();
    let typed = check("\u{feff}memory_bytes='1.5GiB' # RAM\r\n\r\n\t[ users.root ]\r\ncores=2").json();
    assert_eq!((&plain, &plain["memory_bytes"]), (&typed, &json!("1536 MiB")));
}

#[test]
fn the_shipped_file_is_the_defaults_and_its_examples_are_valid() {
    let shipped = include_str!("../../systemd/smpdc.toml");
    assert_eq!(check(shipped).json(), check("").json());
    let examples = check(&shipped.replace("\n#", "\n").replace("\n ", "\n# ")).json();
    assert_eq!(examples["users"]["1001"]["cores"], 64);
}

#[test]
fn the_settings_in_effect_read_back_the_same() {
    let daemon = Daemon::start_with("users.7.disk_bytes = 'unlimited'\nflows.partition_users = ['root']");
    let settings = daemon.cli(&["config", "--json"]).json();
    assert_eq!(settings["shard_cpus"][0], daemon.client().status().unwrap().shards[0].cpu);
    assert_eq!(settings["quota"]["domains"], 1024);
    assert_eq!(check(&daemon.cli(&["config"]).ok()).json(), settings);
    if let Some(mut stranger) = daemon.raw_as(65534) {
        assert_eq!(stranger.refusal("daemon.config", json!({})).kind, "denied");
    }
}

#[test]
fn a_reload_reaches_running_domains_unless_the_file_has_a_fault() {
    let daemon = Daemon::start_with("shards = 1");
    let mut d = daemon.create("d", json!({}));
    reload(&daemon, "shards = 2\ndomain.memory_bytes = '1 MiB'", "reloaded");
    assert_eq!(d.describe()["usage"]["memory_bytes_max"], 1 << 20);
    assert!(daemon.log().contains("waits for a restart"));
    assert_eq!(daemon.cli(&["config", "--json"]).json()["shards"], 1);

    reload(&daemon, "domain.memory_bytes = '2 MiB'\nbogus = 1", "line 2");
    assert_eq!(d.describe()["usage"]["memory_bytes_max"], 1 << 20);
    d.put("still", json!({"serving": 1}));
}
