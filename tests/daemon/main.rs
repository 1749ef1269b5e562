//! Tests of the real binary, from outside. They are one program, because each would cost a link.

mod blob_lifetimes;
mod blobs;
mod gpu;
pub mod harness;
pub mod powercut;

mod access;
mod branches;
mod client;
mod client_branches;
mod commands;
mod commits;
mod config;
mod cutter;
mod effect_crashes;
mod effect_workers;
mod effects;
mod executor;
mod faults;
mod flow_process;
mod flows;
mod fuzzing;
mod golden;
mod hermitage;
mod histories;
mod messages;
mod owners;
mod quotas;
mod receiver;
mod recovery;
mod rounds;
mod service;
mod starting;
mod webhooks;
mod wire;
