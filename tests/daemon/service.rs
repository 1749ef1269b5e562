//! What systemd and an administrator rely on. `tests/guest` runs the real systemd.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::harness::{Daemon, PATIENCE, binary, eventually, json, run, smpdc};

fn expect(manager: &UnixDatagram, state: &str) {
    let mut message = [0; 256];
    eventually(|| {
        let length = manager.recv(&mut message).expect(state);
        String::from_utf8_lossy(&message[..length]).lines().any(|line| line == state).then_some(())
    });
}

#[test]
fn it_reports_ready_alive_and_stopping() {
    let mut daemon = Daemon::unstarted();
    let address = daemon.home().join("manager");
    let manager = UnixDatagram::bind(&address).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let script = r#"WATCHDOG_PID=$$ WATCHDOG_USEC=200000 exec "$@""#;
    daemon.wrapper =
        [&format!("NOTIFY_SOCKET={}", address.display()), "sh", "-c", script, "sh"].map(Into::into).into();
    daemon.restart();
    for state in ["READY=1", "WATCHDOG=1", "WATCHDOG=1"] {
        expect(&manager, state);
    }
    daemon.signal(Signal::SIGTERM);
    expect(&manager, "STOPPING=1");
}

#[test]
fn a_passed_socket_keeps_its_clients_waiting_between_daemons() {
    let daemon = Daemon::unstarted();
    let listener = OwnedFd::from(UnixListener::bind(&daemon.socket).unwrap());
    for is_new in [true, false] {
        let mut early = daemon.raw().within("d");
        let request = early.send("domain.create", json!({}));
        let mut serve = Command::new("sh");
        serve.args(["-c", r#"LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0"#, "sh", binary(), "serve"]);
        serve.arg("--data").arg(&daemon.data).arg("--socket").arg(&daemon.socket);
        let mut process =
            serve.stdin(listener.try_clone().unwrap()).stderr(std::process::Stdio::null()).spawn().unwrap();
        let reply = early.wait_or_end(request);
        kill(Pid::from_raw(process.id().cast_signed()), Signal::SIGTERM).unwrap();
        assert!(process.wait().unwrap().success());
        assert_eq!(reply.unwrap().unwrap()["created"], is_new);
    }
}

#[test]
fn doctor_tries_a_store_in_use_and_leaves_it_alone() {
    let mut daemon = Daemon::start();
    let files = || fs::read_dir(&daemon.data).unwrap().count();
    let before = files();
    let report = daemon.cli(&["doctor", "--json", "--data", daemon.data.to_str().unwrap()]);
    let report: serde_json::Value = serde_json::from_str(&report.stdout).unwrap();
    let checks = report["checks"].as_array().unwrap();
    for name in ["io_uring", "O_DIRECT", "flush time", "locked memory", "cgroups", "daemon"] {
        let check = checks.iter().find(|check| check["check"] == name).expect(name);
        assert!(
            check["status"] == "ok" || (check["status"] != "skipped" && check["advice"].is_string()),
            "{check}"
        );
    }
    assert_eq!(files(), before);
    daemon.kill();
    let dead = daemon.cli(&["doctor", "--data", "/dev/null/data"]).fails(1);
    assert!(dead.contains("O_DIRECT") && dead.contains("daemon"), "{dead}");
}

#[test]
fn every_command_has_a_man_page_and_completions() {
    let pages = tempfile::tempdir().unwrap();
    run(smpdc().arg("man-pages").arg(pages.path())).ok();
    assert!(fs::read_to_string(pages.path().join("smpdc-topology-plan.1")).unwrap().contains("CORES"));
    for shell in ["bash", "zsh", "fish"] {
        assert!(run(smpdc().args(["completions", shell])).ok().contains("no-bind-memory"));
    }
}
