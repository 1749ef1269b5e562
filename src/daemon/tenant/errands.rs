//! Does the I/O for requests that a domain has allowed and cannot answer by itself.

use std::fmt::Display;

use super::env::Env;
use super::service::Service;
use crate::daemon::mailbox::Responder;
use crate::domain::{Attachment, Errand, Record};
use crate::protocol::limits::{Page, wire_size};
use crate::protocol::{Answer, CommitInfo, Commits, Empty, ErrorKind};

/// Field names, numbers, a role and two digests.
const COMMIT_WIRE_BYTES: usize = 512;

pub fn run(errand: Errand, responder: Responder, service: &Service, env: &Env) {
    let (files, log) = (&service.upkeep.files, &service.writer.log);
    match errand {
        Errand::ListCommits { after_index, through_index, limit } => {
            let (files, span) = (files.clone(), (log.landmark_below(after_index), log.tail().position));
            env.shared.errand_pool.run(move || {
                responder.respond(list_commits(
                    |visit| files.read_records(span, after_index, visit),
                    through_index,
                    limit,
                ));
            });
        }
        Errand::StoreBlob { buffer, length } => {
            let bytes = env.shared.buffers.bytes_to_store(responder.call.uid, &buffer, length);
            match bytes.and_then(|bytes| service.account.admit_blob(bytes, env)) {
                Ok(room) => service.blobs.store(&service.domain, &buffer, room, responder, env),
                Err(refusal) => responder.respond(Err(refusal)),
            }
        }
        Errand::OpenBlob { file, verify } => service.blobs.open(file, verify, responder, env),
        Errand::AttachBuffer { buffer, attachment } => attach(&buffer, attachment, responder, env),
    }
}

pub fn attach(buffer: &str, attachment: Option<Attachment>, responder: Responder, env: &Env) {
    let attached = env.shared.buffers.attach(responder.call.uid, buffer, attachment);
    responder.respond(attached.map(|()| Empty {}.into()));
}

/// `read` gives each record to its argument while that returns true.
pub fn list_commits<E: Display>(
    read: impl FnOnce(&mut dyn FnMut(Record) -> bool) -> Result<(), E>,
    through_index: u64,
    limit: Option<usize>,
) -> Answer {
    let (mut page, mut listed) = (Page::new(limit), Commits { commits: Vec::new(), more: false });
    let read = read(&mut |record| {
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
