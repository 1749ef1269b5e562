//! What a supervisor is asked to do for one flow.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use protocol::Text;

/// Of flows and standbys together. Each takes four of the supervisor's descriptors.
pub const INSTANCES_MAX: usize = 1024;

#[derive(Clone, Debug)]
pub struct Plan {
    pub flow: Text,
    /// Those of the `smpdc run` that registers the flow and becomes its command.
    pub arguments: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub directory: PathBuf,
    /// Flows of the same supervisor that must have succeeded, or, where they never end, be running.
    pub after: Vec<Text>,
    /// A flow that gets its cores first, if it has the same supervisor.
    pub near: Option<Text>,
    pub policy: Policy,
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub restart: Restart,
    pub standbys: usize,
    pub hang_after: Option<Duration>,
    /// From SIGTERM to SIGKILL.
    pub stop_timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Restart {
    OnFailure,
    Always,
    Never,
}
