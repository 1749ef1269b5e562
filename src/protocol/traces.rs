//! `trace.*`. The fields of an event are those of the paper's appendix C.1.
//!
//! A request is one event, named after its method and stamped when it is answered. The others are `decided`, `stored`
//! (a write of the log), `branch_verified`, `branch_ended`, `effect_changed`, `message_delivered` and
//! `device_completed`. An event leaves out the fields that do not apply.
//!
//! | Fields | Hold |
//! |---|---|
//! | `trace_id`, `monotonic_trace_sequence`, `event_name` | the trace, the event's number from 1, and its kind |
//! | `local_timestamp`, `clock_domain_id` | nanoseconds of this host's `CLOCK_MONOTONIC`, which orders nothing across hosts |
//! | `worker_id`, `flow_id` | the caller's pid; the flow that it names, or its process's only one |
//! | `physical_core`, `topology_generation` | the shard's CPU; a number that rises when flows change |
//! | `owner_generation`, `owner_fencing_token_ref` | of a role's current fence, the latter as `role#generation` |
//! | `delivery_attempt_id` | `connection/id` of a request, or a message's attempt |
//! | `event_epoch`, `logical_message_id` | a message's event and number |
//! | `result_key`, `candidate_id`, `correctness_witness_ref` | a round, a candidate's digest, and the round that a commit gives as evidence |
//! | `speculative_branch_id`, `tentative_dependency_ids`, `snapshot_id` | a branch, its parents and the index that it reads |
//! | `read_set_digest`, `predicate_set_digest`, `write_set_digest` | of the keys read, the prefixes scanned and the keys written |
//! | `commit_domain_id`, `durability_class`, `commit_key`, `proposal_digest`, `commit_decision`, `commit_index` | the commit |
//! | `rejection_class` | a refusal's status or an error's kind; `late` for a candidate, `stale` for a buffer, `disconnected` |
//! | `outbox_id`, `effect_key`, `effect_status` | an effect |
//! | `buffer_lease_id`, `gpu_event_id` | a buffer and its launch. The daemon never sees a stream, so there is no `gpu_stream_id`. |
//! | `wall_time_ns`, `cpu_time_ns` | from arrival to answer, and the shard's work on arrival. Requests for blobs and `commit.list` end when they are allowed. |
//! | `bytes_moved`, `log_bytes`, `rollback_bytes` | the request, the records, and a wasted branch's writes and effects |
//! | `fault_injection_id` | what `trace start --fault NAME` last gave; the daemon itself injects nothing |

use serde::{Deserialize, Serialize};

use crate::commits::CommitKey;
use crate::domains::Durability;
use crate::effects::EffectStatus;
use crate::error::Error;
use crate::error::ErrorKind::Invalid;
use crate::limits::{Validate, check_label, check_size};
use crate::text::Text;

pub const TRACE_BYTES_DEFAULT: u64 = 32 << 20;
const TRACE_BYTES_MIN: u64 = 1 << 20;
const TRACE_BYTES_MAX: u64 = 1 << 30;

params! {
    TraceStart { domain: Text } optional { bytes: Option<u64>, fault_injection_id: Option<Text> };
    TraceStop { domain: Text } optional { discard: bool };
    TraceRead { domain: Text } optional { after: u64 };
}

results! {
    TraceStarted { trace_id: Text };
    /// `last` is the sequence number of the newest event, on this page or not.
    TraceEvents { events: Vec<TraceEvent>, last: u64, recording: bool };
}

macro_rules! trace_event {
    ($($field:ident: $type:ty,)*) => {
        /// What does not apply to an event is left out of it.
        #[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(default)]
        pub struct TraceEvent {
            $(#[serde(skip_serializing_if = "crate::params::is_default")] pub $field: $type,)*
        }
    };
}

trace_event! {
    trace_id: Text,
    monotonic_trace_sequence: u64,
    event_name: Text,
    local_timestamp: u64,
    clock_domain_id: Text,
    event_epoch: Option<u64>,
    topology_generation: u64,
    flow_id: Option<Text>,
    worker_id: Option<u32>,
    physical_core: Option<usize>,
    owner_generation: Option<u64>,
    owner_fencing_token_ref: Option<Text>,
    result_key: Option<Text>,
    candidate_id: Option<Text>,
    logical_message_id: Option<u64>,
    delivery_attempt_id: Option<Text>,
    speculative_branch_id: Option<Text>,
    tentative_dependency_ids: Vec<Text>,
    snapshot_id: Option<u64>,
    read_set_digest: Option<Text>,
    predicate_set_digest: Option<Text>,
    write_set_digest: Option<Text>,
    commit_domain_id: Text,
    commit_key: Option<CommitKey>,
    proposal_digest: Option<Text>,
    commit_decision: Option<Text>,
    commit_index: Option<u64>,
    durability_class: Option<Durability>,
    gpu_event_id: Option<u64>,
    buffer_lease_id: Option<Text>,
    outbox_id: Option<Text>,
    effect_key: Option<Text>,
    effect_status: Option<EffectStatus>,
    cpu_time_ns: Option<u64>,
    wall_time_ns: Option<u64>,
    bytes_moved: Option<u64>,
    log_bytes: Option<u64>,
    rollback_bytes: Option<u64>,
    rejection_class: Option<Text>,
    fault_injection_id: Option<Text>,
    correctness_witness_ref: Option<Text>,
}

/// The events that are not requests. A request's event has the name of its method.
impl TraceEvent {
    pub const DECIDED: &str = "decided";
    pub const STORED: &str = "stored";
    pub const BRANCH_VERIFIED: &str = "branch_verified";
    pub const BRANCH_ENDED: &str = "branch_ended";
    pub const EFFECT_CHANGED: &str = "effect_changed";
    pub const MESSAGE_DELIVERED: &str = "message_delivered";
    pub const DEVICE_COMPLETED: &str = "device_completed";

    pub fn named(name: &str) -> Self {
        Self { event_name: name.into(), ..Self::default() }
    }
}

impl Validate for TraceStart {
    fn validate(&self) -> Result<(), Error> {
        let bytes = self.bytes.unwrap_or(TRACE_BYTES_DEFAULT);
        if bytes < TRACE_BYTES_MIN {
            return Err(Invalid.because(format_args!("bytes must be at least {TRACE_BYTES_MIN}")));
        }
        check_size("bytes", bytes, TRACE_BYTES_MAX, "bytes")?;
        self.fault_injection_id.iter().try_for_each(|id| check_label("fault_injection_id", id))
    }
}

impl Validate for TraceStop {}

impl Validate for TraceRead {}
