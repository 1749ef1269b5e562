//! A flow that is a process of its own, for which the test speaks.

use std::io::Read;
use std::ops::{Deref, DerefMut};
use std::process::{Child, Command, Stdio};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use crate::harness::*;

/// The daemon knows a connection by the process that made it. This one connects the socket that it is given.
const CONNECT: &str = "import socket, sys, time
connection = socket.socket(fileno=0)
connection.connect(sys.argv[1])
print(flush=True)
time.sleep(600)";

pub struct FlowProcess {
    name: String,
    raw: Raw,
    process: Child,
}

impl FlowProcess {
    /// In domain `d`. It takes the name over if that is held.
    pub fn start(daemon: &Daemon, name: &str) -> Self {
        let socket = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).unwrap();
        let mut command = Command::new("python3");
        command.args(["-ISc", CONNECT]).arg(&daemon.socket).stdin(socket.try_clone().unwrap());
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        process.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let mut raw = Raw::new(socket.into()).within("d");
        raw.ok("flow.register", json!({"flow": name, "takeover": true}));
        Self { name: name.into(), raw, process }
    }

    /// Its connection stays open, as if a child had inherited it.
    pub fn kill(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }

    pub fn try_submit(&mut self, round: &Json, mut candidate: Json) -> Result<Json, Refused> {
        (candidate["round"], candidate["flow"]) = (round.clone(), json!(self.name));
        self.raw.call("round.submit", candidate)
    }

    /// Brings the candidate that puts `values`, and returns the round's state.
    #[track_caller]
    pub fn submit(&mut self, round: &Json, values: Json) -> String {
        text(&self.try_submit(round, json!({"writes": puts(values)})).unwrap()["state"])
    }

    #[track_caller]
    pub fn receive(&mut self, mut params: Json) -> Vec<Json> {
        params["flow"] = json!(self.name);
        self.raw.ok("message.receive", params)["messages"].as_array().unwrap().clone()
    }
}

impl Deref for FlowProcess {
    type Target = Raw;

    fn deref(&self) -> &Raw {
        &self.raw
    }
}

impl DerefMut for FlowProcess {
    fn deref_mut(&mut self) -> &mut Raw {
        &mut self.raw
    }
}

impl Drop for FlowProcess {
    fn drop(&mut self) {
        self.kill();
    }
}

/// One field of each object in a list.
pub fn each(list: impl Into<Json>, field: &str) -> Json {
    list.into().as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}
