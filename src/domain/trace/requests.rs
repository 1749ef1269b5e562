//! One event for each request, from its arrival to its answer. None holds a value, a fence or a claim.

use super::{Moment, Trace, fence_reference};
use crate::domain::digest::Transcript;
use crate::domain::payload::Payload;
use crate::domain::{Call, ConnectionId, Domain};
use crate::protocol::limits::LABEL_BYTES_MAX;
use crate::protocol::wire::Id;
use crate::protocol::{Answer, DomainRequest, Effect, KeyStatus, Reply, Text, TraceEvent, Write};

/// At least what an unanswered request's event takes.
const UNANSWERED_BYTES: u64 = 4096;

impl Domain {
    pub(in crate::domain) fn trace_request(&mut self, call: &Call, request: &DomainRequest) {
        let Some(event) = self.is_traced().then(|| self.describe_request(request)) else { return };
        let Some(trace) = self.recording() else { return };
        let flow = || trace.flows.get(&call.peer.pid).cloned().flatten();
        let event = TraceEvent {
            local_timestamp: trace.moment.nanoseconds,
            flow_id: event.flow_id.or_else(flow),
            worker_id: Some(call.peer.pid).filter(|&pid| pid > 0),
            delivery_attempt_id: Some(attempt_id(call)),
            bytes_moved: Some(call.request_bytes as u64),
            ..event
        };
        trace.latest_request = None;
        if event.event_name.starts_with("trace.") {
            return;
        }
        if (trace.unanswered.len() as u64) < trace.ring.bytes_max() / 4 / UNANSWERED_BYTES {
            let key = trace.latest_request.insert((call.connection, call.id.clone())).clone();
            // A client may use an id twice.
            trace.unanswered.insert(key, event).into_iter().for_each(|earlier| trace.record(earlier));
        } else {
            trace.record(event);
        }
    }

    /// Says how long the thread worked on the latest request.
    pub fn charge_request(&mut self, cpu_time_ns: u64, moment: Moment) {
        let Some(trace) = self.recording() else { return };
        trace.moment = moment;
        if let Some(event) = trace.latest_request.take().and_then(|key| trace.unanswered.get_mut(&key)) {
            event.cpu_time_ns = Some(cpu_time_ns);
        }
    }

    /// Call it just before the replies and errands leave.
    pub(in crate::domain) fn trace_answers(&mut self) {
        let Some(trace) = self.trace.0.as_deref_mut().filter(|trace| trace.is_recording) else { return };
        self.journal.released().iter().for_each(|(call, answer)| trace.finish(call, Some(answer)));
        self.errands.iter().for_each(|(call, _)| trace.finish(call, None));
    }

    pub(in crate::domain) fn trace_disconnect(&mut self, connection: ConnectionId) {
        let Some(trace) = self.recording() else { return };
        let mut left: Vec<_> = trace.unanswered.extract_if(|key, _| key.0 == connection).collect();
        left.sort_by_key(|(_, event)| event.local_timestamp);
        for (_, event) in left {
            trace.finish_event(TraceEvent { rejection_class: Some("disconnected".into()), ..event });
        }
    }

    fn describe_request(&self, request: &DomainRequest) -> TraceEvent {
        use DomainRequest as R;
        let mut event = TraceEvent::named(request.method());
        let (mut fence, mut branch) = (None, None);
        match request {
            R::CommitPropose(params) => {
                (fence, event.commit_key) = (Some(&params.fence), Some(params.key()));
                event.read_set_digest = digest_of(params.reads.iter().map(|read| &read.key));
                event.predicate_set_digest = digest_of(params.ranges.iter().map(|range| &range.prefix));
                event.correctness_witness_ref = params.evidence.as_ref().and_then(label);
                describe_payload(&mut event, &params.writes, &params.effects);
            }
            R::CommitAbort(params) => (fence, event.commit_key) = (Some(&params.fence), Some(params.key())),
            R::CommitQuery(params) => event.commit_key = Some(params.key()),
            R::StateGet(params) => event.read_set_digest = digest_of(params.keys.iter()),
            R::StateScan(params) => event.predicate_set_digest = digest_of([&params.prefix].into_iter()),
            R::BranchBegin(params) => {
                event.tentative_dependency_ids = params.parents.iter().filter_map(label).collect();
                event.read_set_digest = digest_of(params.keys.iter());
            }
            R::BranchGet(params) => {
                (branch, event.read_set_digest) = (Some(&params.branch), digest_of(params.keys.iter()));
            }
            R::BranchScan(params) => {
                branch = Some(&params.branch);
                event.predicate_set_digest = digest_of([&params.prefix].into_iter());
            }
            R::BranchWrite(params) => branch = Some(&params.branch),
            R::BranchPrepare(params) => branch = Some(&params.branch),
            R::BranchAbort(params) => branch = Some(&params.branch),
            R::BranchCommit(params) => {
                (fence, branch) = (Some(&params.fence), Some(&params.branch));
                event.commit_key = Some(params.key());
                event.correctness_witness_ref = params.evidence.as_ref().and_then(label);
            }
            R::BufferAttach(params) => {
                (fence, branch) = (params.fence.as_ref(), params.branch.as_ref());
                event.buffer_lease_id = label(&params.buffer);
            }
            R::BlobStore(params) => event.buffer_lease_id = label(&params.buffer),
            R::MessageSend(params) => {
                branch = params.branch.as_ref();
                event.buffer_lease_id = params.buffer.as_ref().and_then(label);
            }
            R::MessageReceive(params) => event.flow_id = label(&params.flow),
            R::RoundOpen(params) => {
                (event.commit_key, event.event_epoch) = (Some(params.key()), params.event)
            }
            R::RoundSubmit(params) => {
                (event.result_key, event.flow_id) = (label(&params.round), label(&params.flow));
                describe_payload(&mut event, &params.writes, &params.effects);
            }
            R::RoundCancel(params) => event.result_key = label(&params.round),
            _ => {}
        }
        event.speculative_branch_id = branch.and_then(label);
        (event.owner_fencing_token_ref, event.owner_generation) =
            fence_reference(fence.and_then(|fence| self.owner_of(fence).ok().flatten()));
        event
    }
}

impl Trace {
    /// An errand has no answer here: the daemon gives it.
    fn finish(&mut self, call: &Call, answer: Option<&Answer>) {
        let Some(mut event) = self.unanswered.remove(&(call.connection, call.id.clone())) else { return };
        match answer {
            Some(Ok(Reply::Mail(mail))) => mail.messages.iter().for_each(|message| {
                self.record(TraceEvent {
                    flow_id: event.flow_id.clone(),
                    event_epoch: Some(message.event),
                    logical_message_id: Some(message.message),
                    delivery_attempt_id: Some(message.attempt.to_string().into()),
                    speculative_branch_id: message.branch.clone(),
                    ..TraceEvent::named(TraceEvent::MESSAGE_DELIVERED)
                });
            }),
            Some(Ok(reply)) => describe_reply(&mut event, reply),
            Some(Err(error)) => event.rejection_class = Some(error.kind.to_string().into()),
            None => {}
        }
        self.finish_event(event);
    }

    fn finish_event(&mut self, event: TraceEvent) {
        let wall_time_ns = Some(self.moment.nanoseconds.saturating_sub(event.local_timestamp));
        self.record(TraceEvent { wall_time_ns, ..event });
    }
}

fn describe_reply(event: &mut TraceEvent, reply: &Reply) {
    match reply {
        Reply::Decision(decision) | Reply::KeyStatus(KeyStatus::Refused(decision)) => {
            event.commit_decision = Some(decision.status().into());
            event.commit_index = decision.receipt().map(|receipt| receipt.index);
            event.rejection_class = decision.cause();
        }
        Reply::Acquired(acquired) => event.owner_generation = acquired.generation,
        Reply::Entries(entries) => event.snapshot_id = Some(entries.index),
        Reply::Begun(begun) => {
            (event.speculative_branch_id, event.snapshot_id) =
                (Some(begun.branch.clone()), Some(begun.snapshot));
        }
        Reply::EventOpened(opened) => event.event_epoch = Some(opened.event),
        Reply::MessageSent(sent) => event.logical_message_id = Some(sent.message),
        Reply::RoundOpened(opened) => {
            (event.result_key, event.snapshot_id) = (Some(opened.round.clone()), Some(opened.snapshot));
        }
        Reply::Submitted(submitted) => match &submitted.candidate {
            Some(candidate) => event.candidate_id = Some(candidate.digest.clone()),
            None => event.rejection_class = Some("late".into()),
        },
        _ => {}
    }
}

fn describe_payload(event: &mut TraceEvent, writes: &[Write], effects: &[Effect]) {
    let payload = Payload::new(writes.into(), effects.into());
    event.proposal_digest = payload.ok().map(|payload| payload.digest().to_text());
    event.write_set_digest = digest_of(writes.iter().map(|write| &write.key));
}

/// Of a set of keys or prefixes, unless it is empty.
pub(super) fn digest_of<'a>(keys: impl Iterator<Item = &'a Text>) -> Option<Text> {
    let mut keys: Vec<_> = keys.collect();
    keys.sort_unstable();
    let mut transcript = Transcript::new(b'S');
    keys.iter().for_each(|key| _ = transcript.text(key));
    (!keys.is_empty()).then(|| transcript.finish().to_text())
}

/// Longer text names nothing, and would break the bound on an event's size.
fn label(text: &Text) -> Option<Text> {
    (text.len() <= LABEL_BYTES_MAX / 2).then(|| text.clone())
}

fn attempt_id(Call { connection: ConnectionId(connection), id, .. }: &Call) -> Text {
    match id {
        Id::Number(number) => format!("{connection}/{number}").into(),
        other => format!("{connection}/{}", serde_json::json!(other)).into(),
    }
}
