//! The Rust client.
//!
//! A [`Client`] is one connection. A [`Domain`] reads, an [`Owner`] commits, and a [`Branch`] computes on
//! results that are not committed yet. [`Owner::transact`] and [`Owner::chain`] run branches for you.
//!
//! ```no_run
//! use smpdc::client::{Client, Error, Settings};
//!
//! let client = Client::connect()?;
//! let owner = client.create_domain("shop", Settings::new())?.acquire("clerk")?;
//! owner.transact("order-17", |branch| {
//!     let stock = branch.get("stock")?.and_then(|stock| stock.as_integer()).unwrap_or(0);
//!     branch.put("stock", stock - 1);
//!     Ok::<_, Error>(())
//! })?;
//! # Ok::<_, Error>(())
//! ```

mod across;
mod blobs;
mod branch;
mod builders;
mod chain;
pub mod checkpoints;
mod connection;
mod convert;
mod copies;
mod daemon;
mod domain;
mod effects;
mod executor;
mod fence;
mod flows;
#[cfg(feature = "cuda")]
mod gpu;
mod handover;
mod line;
mod link;
mod messages;
pub mod openmp;
mod options;
mod outcome;
mod owner;
pub mod paths;
mod payload;
mod pending;
mod pulse;
mod reconcile;
mod releases;
mod reserved;
mod retry;
mod rounds;
pub mod runs;
mod steps;
mod tentative;
mod transact;
mod verdict;
mod worker;

pub use across::Across;
pub use blobs::{BlobReader, Buffer};
pub use branch::{Begin, Branch};
pub use builders::{Proposal, Role, Scan, Settings};
pub use chain::{Chain, ChainEvent};
pub use daemon::Client;
pub use domain::Domain;
pub use executor::{Executor, FlowWorker, Task};
pub use flows::{Cards, Destination, Flow, PinnedThread};
#[cfg(feature = "cuda")]
pub use gpu::{Completion, DevicePending, DeviceWork, GpuBuffer, StaleBuffer};
pub use line::Line;
pub use messages::{Budget, Cause, Message, Received};
pub use options::{Dialer, Options, Starter};
pub use owner::Owner;
pub use pending::Pending;
pub use protocol::client::{Error, Settlement};
pub use reconcile::{Attempt, Compute, Reconciled};
pub use releases::Report;
pub use retry::is_transient;
pub use rounds::{Candidate, Round};
pub use tentative::{Committed, Tentative};
pub use verdict::{Committing, Verdict};
pub use worker::Worker;

#[doc(inline)]
pub use protocol::{
    Action, Blob, BlobDigest, BranchEvent, BranchEventKind, BranchEvents, BranchInfo, BranchState,
    Capability, Changes, Claimed, CommitInfo, CommitKey, CommitStatus, Commits, ComputeProgress,
    ConflictClass, Counters, Decision, DecisionAcross, DecisionProgress, DomainInfo, Durability, Effect,
    EffectInfo, EffectStatus, EffectsProgress, Enforcement, Entries, Entry, ErrorKind, FlowInfo, Invariant,
    InvariantKind, IoEngine, IoStatus, Isolation, KeyStatus, Latencies, Memory, ObserverProgress, Outcome,
    OwnerInfo, Policy, Prefer, PrepareProgress, Progress, Receipt, RejectReason, Resource, Retry, Scanned,
    ShardStatus, Status, Text, Usage, Value, VerifyProgress, wire::Encoding,
};
#[doc(inline)]
pub use protocol::{
    CandidateInfo, CandidateStatus, Change, Distinct, Elements, EventInfo, Handling, Manifest, Margin,
    MessageInfo, MessageSent, Participant, Phase, Read, RoundInfo, RoundMode, RoundOpened, RoundOutcome,
    RoundPolicy, RoundState, Split, Submitted, Tolerance, Write,
};
#[doc(inline)]
pub use protocol::{Edition, FlowCards, Health, ReleaseInfo};
