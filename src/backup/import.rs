//! Makes one domain out of a backup that anybody may have written, in a store that is being served.
//!
//! The domain gets a new identity, so its files are all written afresh: of the stream's bytes, only blobs reach the disk
//! as they are.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io::{self, Read};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use host::buffers::BlobDirectory;
use protocol::ErrorKind::{Invalid, NotFound};
use protocol::{BlobDigest, Durability, FullName, Restored, Text};
use smpdc_core::{Digest, DomainSettings, Import, Marks};
use store::{Draft, FIRST_SEGMENT_BYTES, RunBlocks};

use crate::archive::{Head, ITEM_BYTES_MAX, Item, Reader, decode_epochs};

/// Decisions go into a run once they take this much memory. Up to that, they count against no quota.
const SPILL_BYTES: u64 = 32 << 20;
const RUN_DECISIONS: u64 = 1 << 21;
/// An item may always be this long, and a 32nd of the memory that is left longer: decoding can take 32 times its size.
const ITEM_BYTES_MIN: u32 = 4 << 20;
const DECODING_FACTOR: u64 = 32;
/// What a file takes beside its content.
const FILE_BYTES: u64 = 4096;
/// A deleted domain's numbers raise those of every later one, so no backup may bring numbers that leave too few.
const MARK_MAX: u64 = 1 << 52;
const NAMES_SHOWN: usize = 20;

pub struct Order {
    pub name: FullName,
    /// In the backup: `NAME`, or `UID/NAME` where several users have one of that name.
    pub from: Text,
    pub makes_local: bool,
    /// Random and new.
    pub identity: Digest,
    /// Of the store's deleted domains.
    pub floors: Marks,
    /// Of all the store's domains.
    pub highest: Marks,
}

/// What the domain's creator has left. Its errors are the protocol's.
pub trait Room {
    /// Holds this much in all, and returns how much could be had in all.
    fn hold_memory(&mut self, bytes: u64) -> Result<u64>;

    /// Holds this much more.
    fn take_disk(&mut self, bytes: u64) -> Result<()>;
}

struct Importer<'a, T> {
    import: Import,
    draft: &'a Draft,
    room: &'a mut T,
    blobs: BlobDirectory,
    /// For `Reader::item_bytes_max`.
    item_bytes_max: u32,
}

/// Reads the backup to its end, and finishes `draft`.
pub fn import(
    input: impl Read,
    order: &Order,
    draft: &Draft,
    room: &mut impl Room,
) -> Result<(DomainSettings, Restored)> {
    let (mut reader, head) = Reader::start(input, ITEM_BYTES_MIN)?;
    let (mut item, mut imported, mut others) = (reader.next()?, None, Vec::new());
    loop {
        item = match item {
            Item::End => break,
            Item::Domain(settings, _) if order.is_for(&settings) => {
                ensure!(
                    imported.is_none(),
                    Invalid.because(format_args!(
                        "the backup has several domains named {}; say whose, as in {}",
                        order.from,
                        settings.full_name()
                    ))
                );
                let mut importer = Importer::begin(*settings, order, draft, room)?;
                importer.read_image(&mut reader)?;
                let (next, blobs) = importer.read_files(&mut reader)?;
                imported = Some((importer.import, blobs));
                next
            }
            other => {
                if let (Item::Domain(settings, _), true) = (other, others.len() < NAMES_SHOWN) {
                    others.push(format!(
                        "{}/{:.128}",
                        settings.creator,
                        settings.name.escape_debug().to_string()
                    ));
                }
                // Nobody asks for it, and it must not grow with the stream.
                (reader.summary.domains, reader.summary.missing) = Default::default();
                reader.next()?
            }
        };
    }
    let (import, (blobs, missing_blobs)) = imported.ok_or_else(|| {
        let others = if others.is_empty() { "none".into() } else { others.join(", ") };
        NotFound.because(format_args!("the backup has no domain {}; it has {others}", order.from))
    })?;
    let (usage, former_grantees) = (import.durable().usage(), import.former_grantees());
    let marks = order.marks_after(&head, import.durable().marks())?;
    let (settings, image) = import.finish(marks);
    let mut bytes = FIRST_SEGMENT_BYTES;
    let Ok(()) = image.encode(1 << 18, |chunk| {
        bytes += chunk.len() as u64;
        Ok::<_, Infallible>(())
    });
    take_disk(room, &BlobDirectory::of(draft.path()), bytes)?;
    draft.finish(settings.clone(), image)?;
    let (domain, time_ms, protocol::Usage { keys, decisions, effects, .. }) =
        (order.name.to_text(), head.time_ms, usage);
    Ok((
        settings,
        Restored { domain, time_ms, keys, decisions, effects, blobs, missing_blobs, former_grantees },
    ))
}

impl Order {
    fn is_for(&self, settings: &DomainSettings) -> bool {
        FullName::parse(&self.from, settings.creator) == settings.full_name()
    }

    /// Above the backup's numbers, and all that a namesake has used here.
    fn marks_after(&self, head: &Head, own: Marks) -> Result<Marks> {
        let (stated, max) =
            (head.marks.max(own), self.highest.max(Marks { index: MARK_MAX, generation: MARK_MAX }));
        ensure!(
            stated.max(max) == max,
            "its indexes or generations are higher than any that a daemon gives out"
        );
        let leapt = stated
            .leap(SystemTime::UNIX_EPOCH.elapsed()?.saturating_sub(Duration::from_millis(head.time_ms)));
        let (index, generation) = (leapt.index.min(max.index + 1), leapt.generation.min(max.generation + 1));
        Ok(self.floors.max(Marks { index, generation }))
    }
}

impl<'a, T: Room> Importer<'a, T> {
    fn begin(mut settings: DomainSettings, order: &Order, draft: &'a Draft, room: &'a mut T) -> Result<Self> {
        if settings.durability == Durability::ReplicatedDurable {
            ensure!(
                order.makes_local,
                Invalid.because("the domain was replicated, and can come back only as a local one; ask for that with --local")
            );
            settings.durability = Durability::CrashDurable;
        }
        let import = Import::begin(settings, order.name.clone(), order.identity)?;
        Ok(Self {
            import,
            draft,
            room,
            blobs: BlobDirectory::of(draft.path()),
            item_bytes_max: ITEM_BYTES_MIN,
        })
    }

    fn read_image(&mut self, reader: &mut Reader<impl Read>) -> Result<()> {
        let mut epochs = Vec::new();
        loop {
            self.account()?;
            reader.item_bytes_max = self.item_bytes_max;
            match reader.next()? {
                Item::Image(chunk) if chunk.is_empty() => return Ok(()),
                Item::Image(chunk) => self.import.add_chunk(&chunk)?,
                Item::Epochs(block) => epochs = decode_epochs(&block)?,
                Item::Decisions(block) => {
                    self.import.add_block(&epochs, &block)?;
                    self.spill_above(SPILL_BYTES)?;
                }
                _ => return Err(reader.out_of_order()),
            }
        }
    }

    /// Returns the item after the domain's, and how many of the blobs that it names came and did not.
    fn read_files(&mut self, reader: &mut Reader<impl Read>) -> Result<(Item, (u64, u64))> {
        let mut wanted: BTreeSet<BlobDigest> = self.import.durable().named_blobs().collect();
        let (named, mut blobs) = (wanted.len() as u64, 0);
        loop {
            reader.summary.missing.clear();
            match reader.next()? {
                Item::Run(run) => self.read_run(RunBlocks::start(run, reader.content())?)?,
                Item::Blob(digest) => {
                    ensure!(
                        wanted.remove(&digest),
                        "it has blob {digest} twice, or with no value that names it"
                    );
                    take_disk(self.room, &self.blobs, FILE_BYTES)?;
                    let content = Metered {
                        content: reader.content(),
                        room: self.room,
                        blobs: &self.blobs,
                        refusal: None,
                    };
                    if content.store(digest)? {
                        blobs += 1;
                    } else if !matches!(reader.next()?, Item::Missing(_)) {
                        bail!("blob {digest} does not match its digest");
                    }
                }
                Item::Missing(_) => {}
                next @ (Item::Domain(..) | Item::End) => {
                    self.spill_above(0)?;
                    return self.account().map(|()| (next, (blobs, named - blobs)));
                }
                _ => return Err(reader.out_of_order()),
            }
        }
    }

    fn read_run(&mut self, mut blocks: RunBlocks<impl Read>) -> Result<()> {
        let epochs = decode_epochs(&blocks.next(self.item_bytes_max)?.context("a run has no epochs")?)?;
        while let Some(block) = blocks.next(self.item_bytes_max)? {
            self.import.add_block(&epochs, &block)?;
            self.spill_above(SPILL_BYTES)?;
            self.account()?;
        }
        Ok(())
    }

    fn spill_above(&mut self, bytes: u64) -> Result<()> {
        let table_bytes = self.import.durable().ledger().table_bytes();
        if table_bytes <= bytes {
            return Ok(());
        }
        self.blobs.check_room(table_bytes)?;
        self.import.spill(|spill| {
            let runs = self.draft.write_runs(spill, RUN_DECISIONS)?;
            self.room.take_disk(runs.iter().map(|run| run.file.bytes).sum()).map(|()| runs)
        })
    }

    fn account(&mut self) -> Result<()> {
        let kept = self.import.memory_bytes() - self.import.durable().ledger().table_bytes().min(SPILL_BYTES);
        let left = self.room.hold_memory(kept)?.saturating_sub(kept);
        // A served domain, too, keeps ended jobs only in the memory that is left.
        self.import.evict_down_to(left.max(kept / 8));
        let more = u32::try_from(left / DECODING_FACTOR).unwrap_or(u32::MAX);
        self.item_bytes_max = ITEM_BYTES_MIN.saturating_add(more).min(ITEM_BYTES_MAX);
        Ok(())
    }
}

fn take_disk(room: &mut impl Room, blobs: &BlobDirectory, bytes: u64) -> Result<()> {
    room.take_disk(bytes)?;
    Ok(blobs.check_room(bytes)?)
}

/// A blob's content, which takes its room before it is written.
struct Metered<'a, R, T> {
    content: R,
    room: &'a mut T,
    blobs: &'a BlobDirectory,
    refusal: Option<anyhow::Error>,
}

impl<R: Read, T: Room> Metered<'_, R, T> {
    /// False if the digest is another's.
    fn store(mut self, digest: BlobDigest) -> Result<bool> {
        let stored = self.blobs.import(digest, &mut self);
        self.refusal.map_or_else(|| stored.with_context(|| format!("at blob {digest}")), Err)
    }
}

impl<R: Read, T: Room> Read for Metered<'_, R, T> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        let count = self.content.read(output)?;
        self.refusal = take_disk(self.room, self.blobs, count as u64).err();
        if self.refusal.is_some() { Err(io::ErrorKind::QuotaExceeded.into()) } else { Ok(count) }
    }
}
