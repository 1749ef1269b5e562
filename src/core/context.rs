//! What every part of a domain is lent while it handles a request, and what it gives back.

use protocol::ErrorKind::{BadState, Invalid};
use protocol::limits::LIST_ITEMS_MAX;
use protocol::view::Arena;
use protocol::{Capability, Counters, Decision, Durability, Effect, Entry, Error, ErrorKind, Page, Reply};
use protocol::{CommitProposeView, DomainRequest, Text, Write};

use crate::call::{Call, ConnectionId};
use crate::commit::{Access, Committer, Fence, Terms};
use crate::digest::Secrets;
use crate::durable::DurableState;
use crate::format::{DomainSettings, Holder, PayloadView, RecordBody};
use crate::payload::{Payload, canonical, record_bytes};
use crate::task::IoTask;
use crate::waits::{Waiting, Waits};

pub enum Step {
    /// To be sent once the index is visible.
    Reply(Reply, u64),
    Wait(Waiting),
    /// A long read goes on as this request, once others have had their turn.
    Yield(DomainRequest),
    IoTask(IoTask),
    /// The call was taken over, and is answered elsewhere.
    Taken,
}

pub type Handled = Result<Step, Error>;

/// For a reply that shows only what is visible, or marks what is not as tentative.
pub fn at_once(reply: impl Into<Reply>) -> Handled {
    Ok(Step::Reply(reply.into(), 0))
}

/// State of one subject that dies with the process.
pub trait Part {
    /// Ends what has run out.
    fn tick(&mut self, cx: &mut Context);

    /// When `tick` next has something to do.
    fn next_deadline_ms(&self) -> Option<u64>;

    fn disconnect(&mut self, _: &mut Context, _: ConnectionId) {}

    /// Frees what processes have held since before the restart, where they have ended.
    fn bury(&mut self, _: &mut Context, _is_dead: &mut dyn FnMut(&Holder) -> bool) {}

    /// Follows what has been decided or become visible. It runs after every change to the domain.
    fn catch_up(&mut self, _: &mut Context) {}

    /// The memory that it needs for as long as a client does.
    fn bytes(&self) -> u64 {
        0
    }

    /// The memory that it would give up sooner than see a request refused.
    fn evictable_bytes(&self) -> u64 {
        0
    }

    /// Forgets the oldest of that. False if nothing can go just now.
    fn evict_oldest(&mut self) -> bool {
        false
    }
}

pub struct Context<'a> {
    pub committer: &'a mut Committer,
    pub waits: &'a mut Waits,
    pub secrets: &'a mut Secrets,
    pub terms: Terms<'a>,
    /// For their parents. They count as waiting calls.
    pub commits_waiting: usize,
}

impl Context<'_> {
    pub fn durable(&self) -> &DurableState {
        self.committer.durable()
    }

    pub fn settings(&self) -> &DomainSettings {
        &self.durable().settings
    }

    /// The latest index that readers see.
    pub fn visible(&self) -> u64 {
        self.committer.journal().visible()
    }

    pub fn decided(&self) -> u64 {
        self.committer.journal().decided()
    }

    pub fn counters(&mut self) -> &mut Counters {
        &mut self.committer.counters.0
    }

    pub fn access(&self, uid: u32) -> Access<'_> {
        Access { durable: self.durable(), uid }
    }

    pub fn require(&self, call: &Call, capability: Capability) -> Result<(), Error> {
        self.access(call.uid).require(capability)
    }

    /// For what is never stored, and so counts against the daemon's memory alone.
    pub fn check_footprint(&self, bytes: u64) -> Result<(), Error> {
        self.terms.check_footprint(self.durable(), bytes)
    }

    pub fn append_control(&mut self, body: RecordBody) -> Result<(), Error> {
        self.committer.append_control(&self.terms, body)
    }

    /// For a reply that may show anything that is decided.
    pub fn once_stored(&self, reply: impl Into<Reply>) -> Handled {
        Ok(Step::Reply(reply.into(), self.committer.journal().decided()))
    }

    pub fn wait(&self, waiting: Waiting) -> Handled {
        self.check_waiter_room().map(|()| Step::Wait(waiting))
    }

    pub fn check_waiter_room(&self) -> Result<(), Error> {
        if self.waits.count() + self.commits_waiting < self.terms.limits.waiters {
            return Ok(());
        }
        Err(ErrorKind::Limit
            .because(format_args!(
                "{} calls already wait in this domain (`waiters` in the config)",
                self.terms.limits.waiters
            ))
            .passing())
    }

    #[inline]
    pub fn decision(&mut self, call: &Call, decision: Decision) -> Handled {
        let after = self.committer.note_decision(&decision);
        Ok(Step::Reply(self.access(call.uid).decision_for(decision).into(), after))
    }

    pub fn payload(&self, writes: Vec<Write>, effects: Vec<Effect>) -> Result<Payload, Error> {
        self.check_effects(effects.len())?;
        self.durable().work.add(writes.len() + effects.len(), record_bytes(&writes, &effects, 0));
        Payload::new(writes, effects)
    }

    #[inline]
    pub fn payload_of<'a>(
        &self,
        params: &CommitProposeView<'a>,
        arena: &'a Arena,
    ) -> Result<PayloadView<'a>, Error> {
        self.check_effects(params.effects.len())?;
        canonical(params.writes, params.effects, arena)
    }

    pub fn check_effects(&self, count: usize) -> Result<(), Error> {
        if count == 0 || self.settings().durability != Durability::Volatile {
            return Ok(());
        }
        Err(Invalid.because("a `volatile` domain takes no effects: they could outlive their commit"))
    }

    pub fn require_fence(&self, call: &Call, fence: &str) -> Result<Fence, Error> {
        self.require(call, Capability::Commit)?;
        self.committer.current_fence(fence).map_err(|generation| match generation {
            Some(generation) => BadState.because(format_args!(
                "the fence is not current: its role was released or acquired again, and is at generation {generation}"
            )),
            None => BadState.because("the fence is not current"),
        })
    }

    pub fn visible_entries(&self, keys: Vec<Text>) -> Result<Vec<Entry>, Error> {
        let (index, mut page) = (self.committer.journal().visible(), Page::new(Some(LIST_ITEMS_MAX)));
        let mut entries = Vec::with_capacity(keys.len());
        for key in keys {
            let (version, value) = self.durable().state.at(&key, index).unzip();
            page.require_entry(&key, value)?;
            entries.push(Entry { key, value: value.cloned(), version: version.unwrap_or(0) });
        }
        Ok(entries)
    }
}
