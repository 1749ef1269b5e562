//! One domain on its shard.

mod absentees;
mod account;
mod domain;
mod etcd_log;
mod file_log;
mod maintenance;
mod merging;
mod parking;
mod prefetch;
mod service;
mod timing;
mod writer;

pub use domain::HostedDomain;
