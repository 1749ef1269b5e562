//! A shard serves some connections and some domains, a turn at a time, and takes no lock to decide.
//!
//! It has no thread and no clock. Whoever drives it, the daemon or the simulator, tells it of [`Event`]s, calls
//! [`Shard::turn`], and carries out the [`Action`]s that this returns.

mod across;
mod blob_files;
mod budget;
mod connection;
mod connections;
mod entropy;
mod env;
mod events;
mod hosted;
mod hosted_domains;
mod jobs;
mod loading;
mod memory;
mod replica;
mod reply_to;
mod routes;
mod routing;
mod shard;
mod shared;
mod state;

pub use blob_files::{BlobFiles, BlobOrder};
pub use budget::{Budget, Budgets, Share};
pub use connection::{Caller, Connection, Instance, Response};
pub use env::{ENGINE_WORKS, Shortage};
pub use events::{Action, Borrower, ControlRequest, Event, Loan};
pub use hosted::HostedDomain;
pub use hosted_domains::HostedDomains;
pub use jobs::{Job, list_commits};
pub use loading::{Loaded, recover_all};
pub use memory::MemoryShare;
pub use replica::{ReplicaEvent, ReplicatedLog};
pub use reply_to::ReplyTo;
pub use routes::{Routes, name_conflict, no_such_domain};
pub use shard::Shard;
pub use shared::{Quota, ShardSettings, Shared};
