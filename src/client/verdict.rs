//! Committing a branch, and finding out what became of a commit whose branch is gone.

use std::mem;
use std::time::Duration;

use super::connection::OnLoss;
use super::payload::Payload;
use super::retry::when_available;
use super::tentative::Handle;
use super::{CommitKey, Committed, Decision, Domain, Error, ErrorKind, KeyStatus, Owner, Pending, Proposal};
use super::{RejectReason, Tentative, Text};
use crate::protocol::{BranchCommit, CommitPropose};

/// The key is committed, exactly once. This says by which run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict<T> {
    /// By this one.
    Committed(Committed<T>),
    /// By an earlier one, perhaps of another process and with other writes. This run's result is dropped.
    #[non_exhaustive]
    Earlier { index: u64 },
}

impl<T> Verdict<T> {
    pub fn index(&self) -> u64 {
        match self {
            Self::Committed(committed) => committed.index(),
            Self::Earlier { index } => *index,
        }
    }

    pub fn committed(self) -> Option<Committed<T>> {
        if let Self::Committed(committed) = self { Some(committed) } else { None }
    }
}

/// A branch whose commit has been sent. Dropping it does not cancel the commit.
#[derive(Debug)]
#[must_use = "the commit may be refused, and only `wait` tells"]
pub struct Committing<T> {
    tentative: Tentative<T>,
    key: CommitKey,
    decision: Pending<Decision>,
    /// This client made the branch, and so knows its payload and may abort it.
    is_own: bool,
}

impl Owner {
    /// Commits a branch that somebody else prepared. A refusal is [`Error::NotCommitted`].
    ///
    /// If the branch is lost in a restart, nothing tells its commit from another under the same key, and the
    /// verdict on a committed key is [`Verdict::Earlier`].
    pub fn commit_prepared(
        &self,
        branch: impl Into<Text>,
        key: impl Into<CommitKey>,
    ) -> Result<Verdict<()>, Error> {
        let handle = Handle { domain: self.domain.clone(), id: branch.into(), aborts_on_drop: false };
        Committing::send(Tentative::new((), handle, Payload::default()), self, key.into(), false)?.wait()
    }
}

impl<T> Committing<T> {
    pub(super) fn send(
        mut tentative: Tentative<T>,
        owner: &Owner,
        key: CommitKey,
        is_own: bool,
    ) -> Result<Self, Error> {
        let CommitKey { op, namespace, schema, epoch } = key.clone();
        let (writes, effects) = tentative.payload.take_unsent();
        let mut request =
            BranchCommit { op, namespace, schema, epoch, writes, effects, ..BranchCommit::default() };
        request.domain = tentative.handle.domain.name.clone();
        request.branch = tentative.handle.id.clone();
        request.settles = mem::take(&mut tentative.payload.settles);
        request.evidence = tentative.payload.evidence.take();
        let decision =
            owner.send(request, |request| &mut request.fence, OnLoss::Resend)?.committing(key.clone());
        tentative.handle.aborts_on_drop = false;
        Ok(Self { tentative, key, decision, is_own })
    }

    /// The result so far, and the branch to build on.
    pub fn tentative(&self) -> &Tentative<T> {
        &self.tentative
    }

    /// As [`Pending::is_ready_within`].
    pub fn is_ready_within(&self, timeout: Duration) -> bool {
        self.decision.is_ready_within(timeout)
    }

    /// Blocks until the commit is durable. A refusal is [`Error::NotCommitted`], and ends the branch.
    pub fn wait(self) -> Result<Verdict<T>, Error> {
        let Self { mut tentative, key, decision, is_own } = self;
        let decision = match decision.wait() {
            Ok(Decision::UnknownDecision) => None,
            Err(error) if matches!(error.kind(), Some(ErrorKind::NotFound | ErrorKind::Unavailable)) => None,
            Err(error) => {
                tentative.handle.aborts_on_drop = is_own && error.kind().is_some();
                return Err(error);
            }
            Ok(decision) => Some(decision),
        };
        let domain = &tentative.handle.domain;
        let decision = match decision {
            Some(decision) => decision,
            None if is_own => recall(domain, &key, mem::take(&mut tentative.payload))?,
            None => match domain.earlier_commit(&key).map_err(|error| doubtful(&key, error))? {
                Some(index) => return Ok(Verdict::Earlier { index }),
                None => lost(),
            },
        };
        match decision {
            Decision::Committed(receipt) => {
                Ok(Verdict::Committed(tentative.decided(receipt.index, Some(receipt))))
            }
            Decision::AlreadyDecided(receipt) => Ok(Verdict::Earlier { index: receipt.index }),
            Decision::ConflictSameKey { index } => Ok(Verdict::Earlier { index }),
            refusal => {
                use Decision::{InvalidScope, ResourceDenied, StaleOwner};
                let is_alive =
                    matches!(refusal, InvalidScope { .. } | StaleOwner { .. } | ResourceDenied { .. });
                tentative.handle.aborts_on_drop = is_own && is_alive;
                Err(Error::not_committed(refusal))
            }
        }
    }
}

impl Domain {
    /// The index at which `key` was committed, or `None` if it is still open. A closed key is an error.
    pub(super) fn earlier_commit(&self, key: &CommitKey) -> Result<Option<u64>, Error> {
        match when_available(self.client.options().patience, || self.query(key))? {
            KeyStatus::Committed { index } => Ok(Some(index)),
            KeyStatus::Absent => Ok(None),
            KeyStatus::Aborted { index } => Err(Error::not_committed(Decision::Aborted { index })),
            KeyStatus::Expired => Err(Error::not_committed(Decision::Expired)),
            KeyStatus::Refused(decision) => Err(Error::not_committed(decision)),
        }
    }
}

/// The decision on a branch that the daemon has forgotten.
///
/// It proposes the same payload with no fence. That can never commit, but the daemon looks for an earlier
/// decision before it looks at the fence, and unlike a query this tells whose payload was committed.
fn recall(domain: &Domain, key: &CommitKey, payload: Payload) -> Result<Decision, Error> {
    let (writes, effects) = payload.into_whole();
    let probe = CommitPropose { domain: domain.name.clone(), writes, effects, ..Proposal::new(key).0 };
    let answer =
        when_available(domain.client.options().patience, || match domain.client.call(probe.clone())? {
            Decision::UnknownDecision => {
                Err(Error::refused(ErrorKind::Unavailable.because("storage failed")))
            }
            decision => Ok(decision),
        });
    Ok(match answer.map_err(|error| doubtful(key, error))? {
        Decision::AlreadyDecided(receipt) => Decision::Committed(receipt),
        Decision::StaleOwner { .. } => lost(),
        decision => decision,
    })
}

/// A failed inquiry leaves the commit in doubt, unless its domain is gone or its key is closed.
fn doubtful(key: &CommitKey, error: Error) -> Error {
    let is_final = error.kind() == Some(ErrorKind::NotFound) || error.decision().is_some();
    if is_final { error } else { Error::in_doubt(key, error) }
}

fn lost() -> Decision {
    let detail = "the daemon no longer knows the branch, and its key is not committed".into();
    Decision::Rejected { reason: RejectReason::Cancelled, detail }
}
