//! A disk that can be slow, fail or lose power. `tests/powercut/README.md` describes it.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use tempfile::TempDir;

use crate::harness::{Daemon, is_root, skip};

/// Declare it before the daemon that uses it, so that the daemon goes first.
pub struct Disk {
    pub path: PathBuf,
    server: Child,
    answers: BufReader<ChildStdout>,
    _parent: TempDir,
}

impl Disk {
    /// With `options` such as `--size-mb 64`. `None`, with a message, where the machine cannot have one.
    pub fn mount(options: &[&str]) -> Option<Self> {
        if !is_root() {
            return None;
        }
        if !["/dev/fuse", "/dev/loop-control"].iter().all(|device| Path::new(device).exists()) {
            skip("it needs FUSE and loop devices");
            return None;
        }
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("disk");
        let mut command = Command::new("python3");
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/powercut/powercut.py"));
        command.arg("serve").arg(&path).args(options).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut server = command.spawn().unwrap();
        let answers = BufReader::new(server.stdout.take().unwrap());
        let mut disk = Self { path, server, answers, _parent: parent };
        disk.answer();
        Some(disk)
    }

    /// A running daemon whose store is here.
    pub fn daemon(&self, config: &str) -> Daemon {
        let mut daemon = Daemon::unstarted();
        (daemon.data, daemon.config) = (self.path.join("data"), config.into());
        daemon.restart();
        daemon
    }

    /// Runs a command such as `flush_delay 2`, and returns its answer.
    pub fn ask(&mut self, command: &str) -> String {
        writeln!(self.server.stdin.as_ref().unwrap(), "{command}").unwrap();
        self.answer()
    }

    /// Cuts the power, keeping each unflushed sector with probability `keep`, and starts the daemon again.
    pub fn blackout(&mut self, daemon: &mut Daemon, seed: u64, keep: f64) {
        self.ask(&format!("cut {seed} {keep}"));
        daemon.kill();
        self.ask("power_on");
        daemon.restart();
    }

    fn answer(&mut self) -> String {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        line.strip_prefix("ok").unwrap_or_else(|| panic!("the disk says {line:?}")).trim().into()
    }
}

impl Drop for Disk {
    /// Waiting closes the server's input, at which it unmounts the disk.
    fn drop(&mut self) {
        let _ = self.server.wait();
    }
}
