use std::fmt;
use std::sync::Arc;

use protocol::client::{Error, RESERVED};
use protocol::{CommitAbort, CommitKey, CommitPropose, Decision, EpochRetire, KeyStatus, Method};
use protocol::{OwnerAcquire, OwnerRelease, OwnerRenew, Text, wire};

use crate::builders::{Proposal, Role, Scan};
use crate::connection::{Encode, OnLoss};
use crate::domain::Domain;
use crate::fence::{Fence, Tenure};
use crate::pending::Pending;
use crate::reserved::{check_unreserved, disclaimer, unnamed_key};

/// The right to commit in a domain: a fence.
///
/// Dropping it releases nothing. A role is held until [`release`](Self::release), until its time to live runs
/// out, or until the client's last handle is dropped.
#[derive(Clone)]
pub struct Owner {
    pub(super) domain: Domain,
    pub(super) fence: Arc<Fence>,
    generation: Option<u64>,
}

impl Domain {
    /// Acquires a role, which makes its earlier fence stale. After a lost connection the client renews the
    /// role, but never acquires it again.
    pub fn acquire(&self, role: impl Into<Role>) -> Result<Owner, Error> {
        let acquired = self.client.call(OwnerAcquire { domain: self.name.clone(), ..role.into().0 })?;
        Ok(Owner { generation: acquired.generation, ..self.owner(acquired.fence, Tenure::Holder) })
    }

    /// A fence with no role, for stateless workers: it shuts nobody out. The client replaces it after a lost
    /// connection.
    pub fn acquire_without_role(&self) -> Result<Owner, Error> {
        // It is kept from the start: a reconnection at any moment leaves a newer token than this call's.
        let owner = self.owner(Text::default(), Tenure::Connection);
        let acquired =
            self.client.call(OwnerAcquire { domain: self.name.clone(), ..OwnerAcquire::default() })?;
        owner.fence.update(|token, _| {
            if token.is_empty() {
                *token = acquired.fence;
            }
        });
        Ok(owner)
    }

    /// Commits under a fence that was acquired elsewhere: see [`Owner::fence`].
    pub fn with_fence(&self, fence: impl Into<Text>) -> Owner {
        self.owner(fence.into(), Tenure::Guest)
    }

    fn owner(&self, token: Text, tenure: Tenure) -> Owner {
        let fence = Arc::new(Fence::new(self.name.clone(), token, tenure));
        self.client.connection.keep(&fence);
        Owner { domain: self.clone(), fence, generation: None }
    }
}

impl Owner {
    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    /// The secret that lets another process commit as this owner.
    pub fn fence(&self) -> Text {
        self.fence.token()
    }

    /// The role's generation, if this client acquired one. Outside systems can compare it.
    pub fn generation(&self) -> Option<u64> {
        self.generation
    }

    /// Proposes a commit and waits for the decision, which may be a refusal. If nobody can tell, it is
    /// [`Error::InDoubt`].
    pub fn commit(&self, proposal: Proposal) -> Result<Decision, Error> {
        self.send_commit(proposal)?.wait()
    }

    /// As [`commit`](Self::commit), without waiting. Proposals are judged in the order sent, and share flushes.
    pub fn send_commit(&self, proposal: Proposal) -> Result<Pending<Decision>, Error> {
        self.admit(&proposal)?;
        self.send_any_commit(proposal)
    }

    pub(super) fn send_any_commit(&self, proposal: Proposal) -> Result<Pending<Decision>, Error> {
        let request = CommitPropose { domain: self.domain.name.clone(), ..proposal.0 };
        let key = request.key();
        Ok(self.send(request, |request| &mut request.fence, OnLoss::Resend)?.committing(key))
    }

    /// Deletes the keys under `prefix` and returns their number. Each commit takes up to 4,000, so readers can see a
    /// larger prefix half deleted. It leaves smpdc's own keys.
    pub fn delete_prefix(&self, prefix: &str) -> Result<usize, Error> {
        self.delete_prefix_with(prefix, || {})
    }

    /// As [`delete_prefix`](Self::delete_prefix), and calls `progress` for each key that it is about to delete.
    pub fn delete_prefix_with(&self, prefix: &str, progress: impl Fn()) -> Result<usize, Error> {
        check_unreserved("prefix", prefix)?;
        self.delete_keys(prefix, |key| (!key.starts_with(RESERVED)).then(&progress).is_some())
    }

    pub(super) fn delete_keys(
        &self,
        prefix: &str,
        is_wanted: impl Fn(&Text) -> bool,
    ) -> Result<usize, Error> {
        let (mut scan, mut count) = (Scan::new(prefix).keys_only(true).limit(4000), 0);
        loop {
            let page = self.domain.scan_with(scan.clone())?;
            let Some(last) = page.entries.last() else { return Ok(count) };
            scan = scan.after(last.key.clone());
            let keys = page.entries.into_iter().map(|entry| entry.key).filter(&is_wanted);
            let proposal = keys.fold(Proposal::new(unnamed_key()?), Proposal::delete);
            if !proposal.0.writes.is_empty() {
                count += proposal.0.writes.len();
                self.send_any_commit(proposal)?.wait()?.into_receipt()?;
            }
        }
    }

    /// Closes a key for good unless it is decided, and says what became of it.
    pub fn abort(&self, key: impl Into<CommitKey>) -> Result<KeyStatus, Error> {
        let key = key.into();
        check_unreserved("namespace", &key.namespace)?;
        self.abort_after(key, Vec::new())
    }

    pub(super) fn abort_after(&self, key: CommitKey, after: Vec<CommitKey>) -> Result<KeyStatus, Error> {
        let CommitKey { op, namespace, schema, epoch } = key;
        let (domain, fence) = (self.domain.name.clone(), Text::default());
        let request = CommitAbort { domain, fence, op, namespace, schema, epoch, after };
        let key = request.key();
        self.send(request, |request| &mut request.fence, OnLoss::Resend)?.committing(key).wait()
    }

    /// Frees the decisions of a namespace's epochs up to and including `through`. Their keys never run again.
    pub fn retire(&self, namespace: impl Into<Text>, through: u64) -> Result<(), Error> {
        let namespace = namespace.into();
        check_unreserved("namespace", &namespace)?;
        self.retire_any(namespace, through)
    }

    pub(super) fn retire_any(&self, namespace: Text, through: u64) -> Result<(), Error> {
        let (domain, fence) = (self.domain.name.clone(), Text::default());
        let request = EpochRetire { domain, fence, namespace, through };
        self.send(request, |request| &mut request.fence, OnLoss::Resend)?.wait().map(drop)
    }

    /// Holds the role on this connection, for its time to live once more.
    pub fn renew(&self) -> Result<(), Error> {
        let request = OwnerRenew { domain: self.domain.name.clone(), fence: Text::default() };
        self.send(request, |request| &mut request.fence, OnLoss::Resend)?.wait()?;
        self.fence.update(|_, tenure| {
            if *tenure == Tenure::Guest {
                *tenure = Tenure::Holder;
            }
        });
        Ok(())
    }

    /// Gives the role up, which makes the fence stale.
    pub fn release(self) -> Result<(), Error> {
        let request = OwnerRelease { domain: self.domain.name.clone(), fence: Text::default() };
        let released = self.send(request, |request| &mut request.fence, OnLoss::Fail)?.wait();
        self.fence.update(|_, tenure| *tenure = Tenure::Guest);
        released.map(drop)
    }

    /// Sends `request` with its fence filled in, anew on each link.
    pub(super) fn send<M: Method + Send + 'static>(
        &self,
        mut request: M,
        fence_of: fn(&mut M) -> &mut Text,
        on_loss: OnLoss,
    ) -> Result<Pending<M::Output>, Error> {
        let fence = Arc::clone(&self.fence);
        let encode: Encode = Box::new(move |encoding, id, output| {
            *fence_of(&mut request) = fence.token();
            wire::encode_call(encoding, id, &request, output);
        });
        Pending::send(&self.domain.client.connection, encode, on_loss)
    }

    /// For a key that the program chose, before it is sent.
    pub(super) fn admit_key(&self, key: &CommitKey) -> Result<(), Error> {
        check_unreserved("namespace", &key.namespace)?;
        if &*key.op == "0" && key.epoch == 0 && key.schema.is_empty() && !key.namespace.is_empty() {
            // A refusal is for the commit to report.
            let disclaimed = self.abort_after(disclaimer(&key.namespace), Vec::new());
            return disclaimed.err().filter(|error| error.kind().is_none()).map_or(Ok(()), Err);
        }
        Ok(())
    }

    pub(super) fn admit(&self, Proposal(proposal): &Proposal) -> Result<(), Error> {
        proposal.writes.iter().try_for_each(|write| check_unreserved("key", &write.key))?;
        self.admit_key(&proposal.key())
    }
}

impl fmt::Debug for Owner {
    /// Leaves the fence out: it is a secret.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Owner");
        fields.field("domain", &self.domain).field("generation", &self.generation).finish_non_exhaustive()
    }
}
