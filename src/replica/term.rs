//! What a leader does in etcd. Every write compares the leader's key, so it is the last claim that decides who may
//! write, and never a clock.

use serde::Serialize;

use super::Error;
use super::catalog::Entry;
use super::etcd::{Gateway, Span, Step};
use super::layout::unchanged;
use super::layout::{
    CHARTER, CHECKPOINT, Checkpoint, Document, HEAD, Head, Keys, LEADER, Landmark, Leader, Marks,
};
use super::stream::{Piece, Position};
use crate::domain::Image;

const IMAGE_CHUNK_BYTES: usize = 448 << 10;
/// Of the log that one request deletes. etcd does nothing else meanwhile.
const TRIM_BYTES_MAX: u64 = 4 << 20;

#[derive(Clone)]
pub struct Term {
    pub keys: Keys,
    pub leader: Document<Leader>,
}

impl Term {
    /// Takes the lead from whoever `seen` shows, if anybody. Returns the head that the last leader left, or `None`
    /// if `seen` is out of date.
    pub fn claim(&self, etcd: &Gateway, seen: &Entry, lease: i64) -> Result<Option<Document<Head>>, Error> {
        let [charter, checkpoint, head, leader] =
            [CHARTER, CHECKPOINT, HEAD, LEADER].map(|it| self.keys.document(it));
        let guards = [
            unchanged(&charter, seen.charter.as_ref()),
            unchanged(&checkpoint, seen.checkpoint.as_ref()),
            unchanged(&leader, seen.leader.as_ref()),
        ];
        let drafts = self.keys.images_after(seen.checkpoint.as_ref().map_or(0, |it| it.value.covers));
        let claim =
            [Step::put_leased(&leader, &self.leader.bytes, lease), Step::delete(&drafts), Step::get(&head)];
        let mut outcome = etcd.transact(&guards, &claim, &[Step::get(&head), Step::get(&leader)])?;
        // A try that had no answer may have won it.
        let has_won =
            outcome.succeeded || outcome.pairs.pop().is_some_and(|it| it.value == self.leader.bytes);
        outcome.pairs.pop().filter(|_| has_won).map(Document::read).transpose()
    }

    /// Succeeds only if this term was current at some moment during the call.
    ///
    /// It is a write that changes nothing, and so passes through etcd's log. A transaction with only guards would be
    /// answered from one member's own state, and even linearizable reads have been stale on a member that was paused.
    pub fn confirm(&self, etcd: &Gateway) -> Result<(), Error> {
        let guard = unchanged(&self.keys.document(LEADER), Some(&self.leader));
        let step = Step::delete(&Span::only(&self.keys.document("absent")));
        etcd.transact(&[guard], &[step], &[])?.succeeded.then_some(()).ok_or(Error::Deposed)
    }

    /// Adds a batch to the log, and moves `head` along.
    pub fn append(
        &self,
        etcd: &Gateway,
        head: &mut Document<Head>,
        batch: &[u8],
        marks: Marks,
    ) -> Result<(), Error> {
        for piece in self.keys.log().cut(batch, head.value.end) {
            *head = self.replace(etcd, HEAD, head, Head { end: piece.end, marks }, Some(&piece))?;
        }
        Ok(())
    }

    /// Stores the image of the log's first `covers` bytes, and makes it the checkpoint.
    pub fn store_checkpoint(
        &self,
        etcd: &Gateway,
        previous: &Document<Checkpoint>,
        image: &Image,
        (covers, log_start): (u64, Landmark),
    ) -> Result<Document<Checkpoint>, Error> {
        let (stream, mut image_end) = (self.keys.image(covers), Position::default());
        image.encode(IMAGE_CHUNK_BYTES, |chunk| {
            stream.cut(chunk, image_end).try_for_each(|piece| {
                image_end = piece.end;
                self.put(etcd, None, &[(&piece.key, &piece.value)])
            })
        })?;
        self.replace(etcd, CHECKPOINT, previous, Checkpoint { covers, image_end, log_start }, None)
    }

    /// Deletes what `checkpoint` has made needless, which no later one can need. Returns the revision after that.
    pub fn trim(&self, etcd: &Gateway, previous: &Checkpoint, checkpoint: &Checkpoint) -> Result<i64, Error> {
        let delete = |span: Span| etcd.transact(&[], &[Step::delete(&span)], &[]).map(|it| it.revision);
        let (mut offset, end) = (previous.log_start.position.offset, checkpoint.log_start.position.offset);
        while offset < end {
            offset = end.min(offset + TRIM_BYTES_MAX);
            delete(self.keys.log().below(offset))?;
        }
        delete(self.keys.images_before(checkpoint.covers))
    }

    fn put(&self, etcd: &Gateway, guard: Option<(&str, &[u8])>, puts: &[(&str, &[u8])]) -> Result<(), Error> {
        let leader = self.keys.document(LEADER);
        let guards: Vec<_> = [(&*leader, &*self.leader.bytes)].into_iter().chain(guard).collect();
        etcd.put_if(&guards, puts)?.then_some(()).ok_or(Error::Deposed)
    }

    /// Happens at most once, however many of its tries arrive and whenever.
    fn replace<T: Serialize>(
        &self,
        etcd: &Gateway,
        which: &str,
        old: &Document<T>,
        new: T,
        along: Option<&Piece>,
    ) -> Result<Document<T>, Error> {
        let (key, new) = (self.keys.document(which), Document::new(new));
        let along = along.map(|piece| (&*piece.key, &*piece.value));
        let puts: Vec<_> = along.into_iter().chain([(&*key, &*new.bytes)]).collect();
        self.put(etcd, Some((&key, &old.bytes)), &puts)?;
        Ok(new)
    }
}
