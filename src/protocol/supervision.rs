//! What a supervisor, such as `smpdc up`, and its flows say to the daemon.

use crate::error::Error;
use crate::limits::{Validate, check_count, check_label, check_size};
use crate::names::check_spelling;
use crate::text::Text;

pub const HANDOFF_ERROR_BYTES_MAX: usize = 1024;

words! {
    #[derive(Default)]
    FlowState {
        /// For the flows that it comes after.
        #[default]
        Waiting,
        Running,
        /// It has ended, and starts again after a pause.
        Restarting,
        /// A successor is getting ready, or the holder has been asked to finish for it.
        Handoff,
        Stopping,
        Succeeded,
        Failed,
    };
}

params! {
    /// What a supervisor knows of one flow. Every user sees all but `handoff`.
    FlowReport { flow: Text, state: FlowState } optional {
        restarts: u64,
        hangs: u64,
        /// Those that are ready.
        standbys: u64,
        last_exit: Option<Text>,
        /// On the wall clock.
        last_progress_ms: Option<u64>,
        /// The latest that has ended.
        handoff: Option<Handoff>,
    };
    Handoff { ticket: u64 } optional { error: Option<String> };

    /// Makes the calling process the supervisor of these names, until it ends.
    FlowSupervise { flows: Vec<FlowReport> };
    FlowPromote { flow: Text, generation: u64 };
    FlowFence { flow: Text, generation: u64 };
    /// The caller chooses the ticket, and repeats the request until the handoff is over.
    FlowRestart { flow: Text, ticket: u64 };
    FlowProgress {};
}

results! {
    /// In the order of the reports.
    Supervision { flows: Vec<Observed> };
    Observed {
        instances: Vec<InstanceInfo>,
        /// The ticket of a `flow.restart` that waits.
        restart: Option<u64>,
    };
    /// One start of a flow's command, with all that it has started. The counts begin anew with each daemon.
    InstanceInfo {
        /// The pid of the process above all of it.
        keeper: u32,
        generation: u64,
        /// It is a standby, and the daemon holds one of its requests back.
        ready: bool,
        /// It has sent a request.
        seen: bool,
        /// Commits, settlements and calls of `flow.progress`.
        progress: u64,
        /// Waits for work, and answers that said to come back later.
        waits: u64,
        /// It waits for work just now.
        idle: bool,
        /// It waits for another answer just now.
        blocked: bool,
    };
    Supervised {
        uid: u32,
        /// Its pid.
        supervisor: u32,
        /// `flow` is as the caller would spell it.
        report: FlowReport,
    };
    Restarted {
        done: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        error: Option<String>,
    };
}

impl FlowState {
    /// Whether the flow keeps its cores while it has no process.
    pub fn keeps_cores(self) -> bool {
        matches!(self, Self::Running | Self::Restarting | Self::Handoff)
    }
}

impl Validate for FlowSupervise {
    fn validate(&self) -> Result<(), Error> {
        check_count("flows", self.flows.len())?;
        self.flows.iter().try_for_each(|report| {
            check_spelling("flow", &report.flow)?;
            report.last_exit.iter().try_for_each(|exit| check_label("last_exit", exit))?;
            let error = report.handoff.as_ref().and_then(|handoff| handoff.error.as_ref());
            check_size("a handoff's error", error.map_or(0, String::len), HANDOFF_ERROR_BYTES_MAX, "bytes")
        })
    }
}

impl Validate for FlowPromote {
    fn validate(&self) -> Result<(), Error> {
        check_spelling("flow", &self.flow)
    }
}

impl Validate for FlowFence {
    fn validate(&self) -> Result<(), Error> {
        check_spelling("flow", &self.flow)
    }
}

impl Validate for FlowRestart {
    fn validate(&self) -> Result<(), Error> {
        check_spelling("flow", &self.flow)
    }
}

impl Validate for FlowProgress {}
