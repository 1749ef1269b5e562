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
mod faults;
mod flows;
mod golden;
mod hermitage;
mod histories;
mod owners;
mod quotas;
mod receiver;
mod recovery;
mod service;
mod starting;
mod webhooks;
mod wire;
