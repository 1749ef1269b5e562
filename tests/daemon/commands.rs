//! `call`, `status`, `get`, `commit`, `log` and `bench`.

use std::fs::{self, File};
use std::process::Stdio;

use crate::harness::*;

fn cli(daemon: &Daemon, line: &str) -> Ran {
    daemon.cli(&line.split(' ').collect::<Vec<_>>())
}

#[test]
fn a_commit_from_the_shell_happens_once() {
    let daemon = Daemon::start();
    let line = "commit d k --create --put name -x --put-int low -3 --add n 5";
    assert!(cli(&daemon, line).ok().starts_with("committed at index"));
    let again = cli(&daemon, line).ok();
    assert!(again.starts_with("already committed at index") && again.ends_with("\nn = 5\n"), "{again}");
    assert!(cli(&daemon, "commit d k --add n 6").fails(1).contains("conflict_same_key"));
    assert_eq!(cli(&daemon, "get d --raw name low n").ok(), "-x\n-3\n5\n");

    let found = cli(&daemon, "get d n nothing --json").json();
    assert_eq!(found["entries"][1], json!({"key": "nothing", "value": null, "version": 0}));
    let stale = cli(&daemon, "commit d next --read n 0 --json");
    assert_eq!(serde_json::from_str::<Json>(&stale.stdout).unwrap()["retry"], "recompute");
    assert!(stale.fails(1).contains("stale_snapshot"));
    let (version, index) = (&found["entries"][0]["version"], &found["index"]);
    cli(&daemon, &format!("commit d next --read n {version} --range l {index} --after k --delete low")).ok();
    assert!(cli(&daemon, "get d --raw low").fails(1).contains("\"low\" is absent"));
    assert_eq!(
        cli(&daemon, "get d --prefix na").ok(),
        format!("KEY   VERSION  VALUE\nname  {version:>7}  \"-x\"\n", version = version.to_string())
    );
}

#[test]
fn a_commit_takes_a_role_or_a_fence() {
    let daemon = Daemon::start();
    let d = daemon.create("d", json!({"single_owner": true}));
    let fence = d.fence.clone().unwrap();
    assert!(cli(&daemon, "commit d a --create").fails(1).contains("role"));
    assert!(cli(&daemon, "commit d a --role main").fails(1).contains("held"));
    run(smpdc().env("SMPDC_FENCE", &fence).args(["commit", "d", "a", "--socket"]).arg(&daemon.socket)).ok();
    cli(&daemon, "commit d b --role main --takeover").ok();
    assert!(cli(&daemon, &format!("commit d c --fence {fence}")).fails(1).contains("stale_owner"));
}

#[test]
fn a_file_comes_back_byte_for_byte() {
    let daemon = Daemon::start();
    let (path, bytes) = (daemon.home().join("value"), (0..=255).collect::<Vec<u8>>());
    let put = format!("commit d k --create --put-file f {}", path.display());
    assert!(cli(&daemon, &put).fails(1).contains("No such file"));
    fs::write(&path, vec![0; (1 << 20) + 1]).unwrap();
    assert!(cli(&daemon, &put).fails(1).contains("at most 1048576 bytes"));
    fs::write(&path, &bytes).unwrap();
    cli(&daemon, &put).ok();
    let output = smpdc().args(["get", "d", "f", "--raw", "--socket"]).arg(&daemon.socket).output().unwrap();
    assert_eq!(output.stdout, bytes);
}

#[test]
fn call_sends_its_parameters_as_they_are_spelt() {
    let daemon = Daemon::start();
    let fence = daemon.create("d", json!({})).fence.unwrap();
    assert_eq!(cli(&daemon, "call daemon.status").json()["protocol"], 1);
    let twice = r#"{"domain": "d", "keys": ["a"], "keys": []}"#;
    assert!(daemon.cli(&["call", "state.get", twice]).fails(1).contains("duplicate field `keys`"));
    assert!(cli(&daemon, "call no.such").fails(1).contains("no.such"));
    assert!(cli(&daemon, "call state.get {").fails(2).contains("not JSON"));
    let stale = json!({"domain": "d", "fence": fence, "op": "k", "reads": [{"key": "a", "version": 9}]});
    assert!(daemon.cli(&["call", "commit.propose", &stale.to_string()]).fails(1).contains("stale_snapshot"));

    let path = daemon.home().join("params.json");
    fs::write(&path, "\u{feff}{\r\n  \"keys\": [\"a\"],\r\n  \"domain\": \"d\"\r\n}\r\n").unwrap();
    let mut command = smpdc();
    command.args(["call", "state.get", "-", "--socket"]).arg(&daemon.socket).stdin(File::open(path).unwrap());
    assert_eq!(run(&mut command).json()["entries"][0]["key"], "a");
}

#[test]
fn the_log_comes_in_pages() {
    let daemon = Daemon::start();
    let mut d = daemon.create("d", json!({}));
    let indexes = ["a", "b", "c"].map(|op| d.put(op, json!({"k": 1})));
    let page = cli(&daemon, "log d --limit 2");
    assert!(page.stderr.contains(&format!("--after {}", indexes[1])), "{page:?}");
    assert_eq!(
        page.ok().lines().filter(|line| line.contains("committed") && line.contains("main#1")).count(),
        2
    );
    let rest = cli(&daemon, &format!("log d --json --after {}", indexes[1])).json();
    assert_eq!(
        json!([rest["commits"][0]["op"], rest["commits"][1], rest["more"]]),
        json!(["c", null, false])
    );
}

#[test]
fn status_shows_domains_owners_and_counters() {
    let daemon = Daemon::start();
    assert!(cli(&daemon, "status").ok().contains("no domains"));
    let mut d = daemon.create("jobs", json!({"isolation": "snapshot"}));
    d.put("k", json!({"a": 1}));
    d.ok("commit.propose", json!({"op": "k"}));
    let table = cli(&daemon, "status").ok();
    assert!(
        table.lines().any(|row| row.starts_with("jobs ") && row.contains("  crash_durable  snapshot")),
        "{table}"
    );
    let whole = cli(&daemon, "status --json").json();
    assert_eq!(json!([whole["pid"], whole["domains"][0]["usage"]["keys"]]), json!([daemon.pid(), 1]));
    let one = cli(&daemon, "status jobs").ok();
    assert!(one.contains("1 conflict_same_key") && one.contains("main, generation 1, held"), "{one}");
    assert!(!(one + &cli(&daemon, "status jobs --json").ok()).contains(&d.fence.unwrap()));
    assert!(cli(&daemon, "status other").fails(1).contains("\"other\""));
}

#[test]
fn a_users_text_cannot_steer_the_terminal() {
    let daemon = Daemon::start();
    let wild = "\u{1b}[2J\u{9b}\u{202e}\nforged";
    let said = daemon.cli(&[
        "commit",
        "d",
        wild,
        "--create",
        "--namespace",
        wild,
        "--add",
        wild,
        "1",
        "--put",
        "v",
        wild,
    ]);
    let refused = daemon.cli(&["commit", "d", "k", "--read", wild, "0"]).fails(1);
    for shown in [said.ok(), refused, cli(&daemon, "get d").ok(), cli(&daemon, "log d").ok()] {
        assert!(shown.contains("forged") && !shown.contains("\nforged"), "{shown:?}");
        assert!(!shown.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{shown:?}");
    }
}

#[test]
fn usage_errors_an_absent_daemon_and_a_closed_pipe_are_told_apart() {
    let mut daemon = Daemon::start();
    assert!(cli(&daemon, "commit d k --add n one").fails(2).contains("\"one\""));
    cli(&daemon, "commit d k --put lonely").fails(2);
    cli(&daemon, "bench nothing").fails(2);
    cli(&daemon, "bench --seconds 0").fails(2);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let unread = run(smpdc().args(["status", "--socket"]).arg(&daemon.socket).stdout(Stdio::from(writer)));
    assert_eq!((unread.code, &*unread.stderr), (Some(0), ""));
    daemon.kill();
    assert!(cli(&daemon, "status").fails(1).contains("smpdc serve"));
}
