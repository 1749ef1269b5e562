//! The supervisor behind `smpdc up` and `smpdc run --restart`. It runs as the user, and is an ordinary client.
//!
//! Each start of a flow's command is an *instance*: a keeper process, and the tree of processes below it. One instance
//! is the flow's holder, and the others stand by. The supervisor starts and ends instances. The daemon says what they
//! do, and moves the flow from one to the next.

mod backoff;
mod daemon;
mod flow;
mod instance;
mod orphans;
mod output;
mod plan;
mod supervise;

pub use instance::{Exit, START_VARIABLE};
pub use plan::{INSTANCES_MAX, Plan, Policy, Restart};
pub use supervise::{Outcome, Supervisor};
