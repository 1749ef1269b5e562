//! The command line: one file a command, and presentation only.

mod arguments;
mod backup;
mod call;
mod card;
mod checkpoints;
mod commands;
mod commit;
mod config;
mod delete;
mod deliver;
mod doctor;
mod effects;
mod flow;
mod folder;
mod get;
mod global;
mod jobs;
mod lab;
mod lead;
mod log;
mod metrics;
mod once;
pub mod output;
mod quota;
mod run;
mod runs;
mod serve;
mod status;
mod top;
mod topology;
mod trace;
mod users;
mod verify;

pub use commands::{abort_on_panic, definition, exit_code, main};
pub use global::{Global, seconds};
