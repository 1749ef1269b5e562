//! What passes between a shard and the replica that keeps a domain in etcd.

use protocol::{Error, Text};
use smpdc_core::{Batch, DurableState, Exchange, LogQuery, Pressure};

use crate::reply_to::ReplyTo;

/// The log in etcd, for as long as one lead lasts. Nothing here blocks. Once the lead has ended, word of that is on its
/// way, and what is asked is dropped or refused.
pub trait ReplicatedLog: Send {
    /// One at a time: the next waits for `Confirmed`.
    fn exchange(&self, exchange: Exchange);

    fn list_commits(&self, query: LogQuery, reply_to: ReplyTo);
}

pub enum ReplicaEvent {
    /// This daemon does not lead. If it did, its last exchange may or may not be stored.
    Follow {
        /// The answer to every request meanwhile.
        refusal: Error,
        /// How far it has followed.
        index: u64,
        /// The users who have a grant, once it has read the log.
        grantees: Option<Vec<u32>>,
    },
    /// It leads from this state on, until the next `Follow`.
    Lead {
        durable: Box<DurableState>,
        log: Box<dyn ReplicatedLog>,
        pressure: Pressure,
        host: Text,
    },
    /// It still led at some moment after the exchange began, and the exchange's batch is stored.
    Confirmed(Option<Batch>),
    Pressure(Pressure),
}
