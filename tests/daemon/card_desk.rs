//! Signed starter cards, a key, and a daemon that trusts it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::harness::*;

pub struct Desk {
    pub daemon: Daemon,
}

impl Desk {
    /// With the cards in `v1`, and the key in `key`.
    pub fn new() -> Self {
        Self::with_config("")
    }

    pub fn with_config(config: &str) -> Self {
        let mut desk = Self { daemon: Daemon::unstarted() };
        desk.write("signers", &format!("ops {}", desk.make_key("key")));
        desk.write("revoked", "");
        let (signers, revoked) = (desk.path("signers"), desk.path("revoked"));
        desk.daemon.config =
            format!("{config}\n[cards]\nallowed_signers = {signers:?}\nrevoked_keys = {revoked:?}");
        desk.daemon.restart();
        desk.cli("card init v1 --python /nowhere/python").ok();
        desk.write("v1/baseline.jsonl", "{\"input\": [3, 4], \"output\": [3, 4]}\n");
        desk.sign("v1");
        desk
    }

    /// Returns the public half.
    pub fn make_key(&self, name: &str) -> String {
        run(Command::new("ssh-keygen").args(["-qt", "ed25519", "-N", "", "-f"]).arg(self.path(name))).ok();
        self.read(&format!("{name}.pub"))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.daemon.home().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    pub fn edit(&self, name: &str, old: &str, new: &str) {
        assert!(self.read(name).contains(old));
        self.write(name, &self.read(name).replacen(old, new, 1));
    }

    /// Runs a line of shell, in which `smpdc` is the binary under test.
    pub fn shell(&self, line: &str) -> Ran {
        let directory = PathBuf::from(binary()).with_file_name("");
        let path = format!("{}:{}", directory.display(), std::env::var("PATH").unwrap());
        let mut command = Command::new("sh");
        command.args(["-c", line]).current_dir(self.daemon.home()).env("PATH", path);
        run(command.env("SMPDC_SOCKET", &self.daemon.socket))
    }

    pub fn cli(&self, arguments: &str) -> Ran {
        self.shell(&format!("smpdc {arguments}"))
    }

    /// Returns their fingerprint.
    pub fn sign(&self, cards: &str) -> String {
        text(&self.cli(&format!("card sign --cards {cards} --key key --json")).json()["fingerprint"])
    }

    /// The `cards` of `flow.register`.
    pub fn texts(&self, cards: &str) -> Json {
        let read = |name| self.read(&format!("{cards}/{name}"));
        json!({"pipeline": read("pipeline.yaml"), "params": read("params.yaml"), "env": read("env.yaml"), "signature": read("signature.asc")})
    }
}
