//! Tests of the real binary, from outside. They are one program, because each would cost a link.

mod blob_lifetimes;
mod blobs;
mod gpu;
pub mod harness;
pub mod powercut;

mod branches;
mod client;
mod client_branches;
mod commands;
mod commits;
mod cutter;
mod faults;
mod hermitage;
mod histories;
mod owners;
mod recovery;
mod starting;
mod wire;
