//! Taking an image of the durable state, and restoring one.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use imbl::OrdMap;
use protocol::{BlobDigest, Durability, Text};

use super::outbox::Outbox;
use super::roles::Roles;
use super::state::DurableState;
use crate::digest::Digest;
use crate::format::{COUNT_MAX, Grant, ImagePart, Malformed};
use crate::format::{append_item, at_most, check_delay, check_effect, check_limits, check_role, items};
use crate::ledger::{LedgerEntry, LedgerPage, Run, Spill, TableImage, index_of};
use crate::state::{Deletions, NO_BRANCH, Sorted, Span};

/// Shares nearly all its memory with the domain, which goes on changing without disturbing it.
#[derive(Clone)]
pub struct Image {
    pub index: u64,
    roles: Roles,
    grants: BTreeMap<u32, (u64, Grant)>,
    retired: OrdMap<Text, u64>,
    cells: Sorted,
    /// The decisions that `encode` writes.
    tables: Vec<TableImage>,
    /// Those that must be written to new runs. Only the image of `begin_spill` has any.
    pub spill: Option<Spill>,
    /// Those that are on the disk. Their files stay as long as this does.
    pub runs: Vec<Arc<Run>>,
    outbox: Outbox,
    partners: BTreeMap<Digest, u64>,
    deleted: (u64, Deletions),
}

impl Image {
    /// Passes the image to `write` in chunks of whole parts, each a little over `chunk_bytes` but the last.
    pub fn encode<E>(
        &self,
        chunk_bytes: usize,
        mut write: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut chunk = Vec::new();
        for part in self.parts() {
            if chunk.len() >= chunk_bytes {
                write(&chunk)?;
                chunk.clear();
            }
            append_item(&part, &mut chunk);
        }
        write(&chunk)
    }

    /// For a backup that its creator takes: without the identities of other domains, and with no fence.
    pub fn for_creator(mut self) -> Self {
        self.partners.clear();
        self.roles.release_all(self.roles.highest_generation());
        self
    }

    /// The blobs that it names, and about how many bytes it and they have.
    pub fn survey(&self) -> (BTreeSet<BlobDigest>, u64) {
        /// Beside its key and value, or its payload.
        const PART_BYTES: usize = 16;
        let pages = self.tables.iter().flat_map(|table| &table.epochs).flat_map(|(_, _, pages)| pages);
        let decisions: usize = pages.map(|page| page.entries.as_flattened().len()).sum();
        let keys = self.cells.iter().filter_map(|(_, cell)| Some((&cell.key, cell.value.as_ref()?)));
        let effects =
            self.outbox.after(None).map(|(_, effect)| (&effect.intent.name, &effect.intent.payload));
        let (mut blobs, mut bytes) = (BTreeSet::new(), decisions as u64);
        bytes += self.runs.iter().map(|run| run.file.bytes).sum::<u64>();
        for (name, value) in keys.chain(effects) {
            let blob = value.as_blob().filter(|blob| blobs.insert(blob.digest));
            bytes += (PART_BYTES + name.len() + value.size()) as u64
                + blob.and_then(|blob| blob.bytes).unwrap_or(0);
        }
        (blobs, bytes)
    }

    fn parts(&self) -> impl Iterator<Item = ImagePart> {
        let roles = self.roles.iter().map(|(number, role)| ImagePart::Role(number, role.clone()));
        let grants = self.grants.iter().map(|(uid, (_, grant))| ImagePart::Grant(*uid, grant.clone()));
        let retired =
            self.retired.iter().map(|(namespace, through)| ImagePart::Retired(namespace.clone(), *through));
        let cells = self.cells.iter();
        let keys = cells.filter_map(|(_, cell)| {
            Some(ImagePart::Key(cell.key.clone(), cell.touch.index, cell.value.clone()?))
        });
        let decisions =
            self.tables.iter().flat_map(|table| &table.epochs).flat_map(|(namespace, epoch, pages)| {
                let total = pages.iter().map(|page| page.entries.len()).sum();
                pages.iter().map(move |page| ImagePart::Decisions {
                    namespace: namespace.clone(),
                    epoch: *epoch,
                    total,
                    entries: page.entries.as_flattened().to_vec(),
                    sums: page.sums.clone(),
                })
            });
        let effects = self.outbox.after(None).map(|(id, effect)| ImagePart::Effect(id, effect.clone()));
        let contested = self.outbox.contested.iter().map(|(id, winner)| ImagePart::Contested(*id, *winner));
        let evidence = self
            .tables
            .iter()
            .flat_map(|table| &table.evidence)
            .map(|(place, sealed)| ImagePart::Evidence(place.clone(), sealed.clone()));
        let head = [ImagePart::Index(self.index)].into_iter().chain(roles).chain(grants).chain(retired);
        let head =
            head.chain(self.partners.iter().map(|(identity, index)| ImagePart::Partner(*identity, *index)));
        let (above, deleted) = &self.deleted;
        let spans =
            deleted.spans().iter().map(|it| ImagePart::Deleted(it.first.clone(), it.last.clone(), it.index));
        let head = head.chain(spans).chain([ImagePart::DeletedAbove(*above)]);
        let Outbox { finished, queues, .. } = &self.outbox;
        let finished =
            finished.after(Bound::Unbounded).map(|(id, effect)| ImagePart::Finished(id, effect.clone()));
        let limits = queues.limited.iter().map(|(target, it)| {
            ImagePart::Limits(target.clone(), it.limits, it.claim_times.iter().copied().collect())
        });
        let crons = queues
            .crons
            .iter()
            .map(|(name, (cron, fired_ms))| ImagePart::Cron(name.clone(), cron.clone(), *fired_ms));
        head.chain(keys)
            .chain(decisions)
            .chain(effects)
            .chain(contested)
            .chain(evidence)
            .chain(limits)
            .chain(crons)
            .chain(finished)
    }
}

impl DurableState {
    pub fn image(&self) -> Image {
        let is_stored = self.settings.durability != Durability::Volatile;
        // An image is stored only once all in it is certain.
        let mut ties = self.ties.clone();
        ties.close(self.settings.identity, self.index);
        Image {
            partners: ties.partners,
            index: self.index,
            deleted: (self.history.leapt_through.min(self.index), self.history.deleted.clone()),
            roles: self.roles.clone(),
            grants: self.grants.clone(),
            retired: self.ledger.retired.clone(),
            cells: if is_stored { self.state.cells() } else { Sorted::default() },
            tables: if is_stored { self.ledger.table_images() } else { Vec::new() },
            spill: None,
            runs: self.ledger.runs().cloned().collect(),
            outbox: self.outbox.clone(),
        }
    }

    /// An image whose decisions go into runs, unless the domain stores none.
    pub(crate) fn begin_spill(&mut self) -> Image {
        if self.settings.durability == Durability::Volatile {
            return self.image();
        }
        let (spill, rest) = self.ledger.begin_spill();
        Image { tables: vec![rest], spill: Some(spill), ..self.image() }
    }

    /// Takes the chunks of an image in order, before any record.
    pub fn restore(&mut self, chunk: &[u8]) -> Result<(), Malformed> {
        items(chunk).try_for_each(|part| self.restore_part(part?))?;
        self.forget_mentions();
        Ok(())
    }

    pub(super) fn check_part(&self, part: &ImagePart) -> Result<(), Malformed> {
        let covers = |index| at_most("an index in the image", index, self.index);
        match *part {
            ImagePart::Index(index) if index < self.index => Err(Malformed("the image's index falls".into())),
            ImagePart::Index(index) => at_most("an index", index, COUNT_MAX),
            ImagePart::Role(_, ref role) => check_role(role),
            ImagePart::Key(_, index, _)
            | ImagePart::DeletedAbove(index)
            | ImagePart::Deleted(_, _, index) => covers(index),
            ImagePart::Decisions { total, ref entries, .. } => {
                // Each has an index of its own, and room is made for them all at once.
                at_most("the number of decisions", total as u64, self.index)?;
                entries.as_chunks().0.iter().map(index_of).try_for_each(covers)
            }
            ImagePart::Effect(id, ref effect) | ImagePart::Finished(id, ref effect) => {
                covers(id.index).and_then(|()| check_effect(effect))
            }
            ImagePart::Limits(_, ref limits, ref claim_times) => check_limits(limits, claim_times),
            ImagePart::Cron(_, ref cron, _) => check_delay(cron.keep_ms),
            _ => Ok(()),
        }
    }

    pub(super) fn restore_part(&mut self, part: ImagePart) -> Result<(), Malformed> {
        self.check_part(&part)?;
        match part {
            ImagePart::Index(index) => {
                self.index = index;
                self.history.note_leap(index);
            }
            ImagePart::DeletedAbove(index) => {
                (self.history.unknown_through, self.history.leapt_through) = (index, index);
                self.history.forgotten = self.history.deleted.clone();
            }
            ImagePart::Deleted(first, last, index) => {
                if !self.history.deleted.restore(Span { first, last, index }) {
                    return Err(Malformed("the image's deletes are out of order".into()));
                }
            }
            ImagePart::Role(number, role) => self.roles.set(number, role)?,
            ImagePart::Grant(uid, grant) => _ = self.grants.insert(uid, (self.index, grant)),
            ImagePart::Retired(namespace, through) => self.ledger.retire(namespace, through),
            ImagePart::Key(key, _, _) if self.state.latest(&key).is_some() => {
                return Err(Malformed("a key is in the image twice".into()));
            }
            ImagePart::Key(key, version, value) => {
                self.invariants.update(&self.state, &key, Some(value.view()));
                self.state.write(&key, Some(value), version, NO_BRANCH);
            }
            ImagePart::Decisions { namespace, epoch, total, entries, sums } => {
                let (entries, []) = entries.as_chunks::<{ size_of::<LedgerEntry>() }>() else {
                    return Err(Malformed("a page of decisions ends inside one".into()));
                };
                self.ledger.restore(
                    &(namespace, epoch),
                    total,
                    &LedgerPage { entries: entries.to_vec(), sums },
                )?;
            }
            ImagePart::Evidence(place, sealed) => self.ledger.insert_evidence(place, sealed),
            ImagePart::Partner(identity, index) => _ = self.ties.partners.insert(identity, index),
            ImagePart::Effect(id, effect) => self.outbox.insert(id, effect),
            ImagePart::Finished(id, effect) => self.outbox.finished.insert(id, effect),
            ImagePart::Limits(target, limits, claim_times) => {
                self.outbox.queues.limit(target, limits, claim_times)
            }
            ImagePart::Cron(name, cron, fired_ms) => self.outbox.queues.schedule(name, Some(cron), fired_ms),
            ImagePart::Contested(id, winner) => _ = self.outbox.contested.insert(id, winner),
        }
        Ok(())
    }
}
