//! Does the I/O for requests that a domain has allowed and cannot answer by itself.

use super::env::Env;
use super::service::Service;
use crate::daemon::mailbox::Responder;
use crate::domain::Errand;
use crate::protocol::limits::{Page, wire_size};
use crate::protocol::{Answer, CommitInfo, Commits, Empty, ErrorKind};
use crate::store::{DomainFiles, Landmark, Position};

/// Field names, numbers, a role and two digests.
const COMMIT_WIRE_BYTES: usize = 512;

pub fn run(errand: Errand, responder: Responder, service: &Service, env: &Env) {
    let (files, log) = (&service.upkeep.files, &service.writer.log);
    match errand {
        Errand::ListCommits { after_index, through_index, limit } => {
            let (files, span) = (files.clone(), (log.landmark_below(after_index), log.tail().position));
            let list =
                move || responder.respond(list_commits(&files, span, (after_index, through_index), limit));
            env.shared.errand_pool.run(list);
        }
        Errand::StoreBlob { buffer, length } => {
            let bytes = env.shared.buffers.bytes_to_store(responder.call.uid, &buffer, length);
            match bytes.and_then(|bytes| service.account.admit_blob(bytes, env)) {
                Ok(room) => service.blobs.store(&service.domain, &buffer, room, responder, env),
                Err(refusal) => responder.respond(Err(refusal)),
            }
        }
        Errand::OpenBlob { file, verify } => service.blobs.open(file, verify, responder, env),
        Errand::AttachBuffer { buffer, attachment } => {
            let attached = env.shared.buffers.attach(responder.call.uid, &buffer, attachment);
            responder.respond(attached.map(|()| Empty {}.into()));
        }
    }
}

fn list_commits(
    files: &DomainFiles,
    span: (Landmark, Position),
    (after_index, through_index): (u64, u64),
    limit: Option<usize>,
) -> Answer {
    let (mut page, mut listed) = (Page::new(limit), Commits { commits: Vec::new(), more: false });
    let read = files.read_records(span, after_index, |record| {
        if let Some(commit) = record.into_decision().filter(|commit| commit.index <= through_index) {
            let CommitInfo { op, namespace, schema, .. } = &commit;
            listed.more =
                !page.admit(COMMIT_WIRE_BYTES + wire_size(op) + wire_size(namespace) + wire_size(schema));
            listed.commits.extend((!listed.more).then_some(commit));
        }
        !listed.more
    });
    read.map(|()| listed.into()).map_err(|error| ErrorKind::Unavailable.because(error))
}
