//! A backup's bytes: a stream of items with chained checksums, so that it can go through a pipe.
//!
//! A backup is `SMPDCbak`, a 32-bit version, and items. Each is a `u32` length, a checksum that the one before seeds,
//! and MessagePack, as declared here.
//!
//! | Item | Holds |
//! |---|---|
//! | `head`, first | the time, the highest index and generation in the store, and the names of any replicated domains that an earlier release left out |
//! | `domain` | its settings and identity, and whether it is replicated; its image, its runs and its blobs follow |
//! | `image` | a chunk of a checkpoint; an empty one ends the image |
//! | `epochs`, `decisions` | in a backup of one domain, in place of each run and before the image's end: the run's first block, and each block of decisions |
//! | `run`, `content` | what a manifest says of a run, and then its file in chunks, up to an empty one |
//! | `blob`, `content` | a digest, and then the bytes in chunks, up to an empty one |
//! | `missing` | what could not be saved, in words |
//! | `end` or `failed`, last | nothing, or the cause |
//!
//! A backup of one domain has a hash of the identity in its place, and no fences or partners: whoever knows an identity
//! can forge frames of that log. Restoring one domain gives it a new identity and keeps its effect seed. It refuses
//! indexes and generations above both 2^52 and the store's own, and items longer than 4 MiB plus a 32nd of the memory
//! that is left.

use std::io::{self, Cursor, ErrorKind, Read, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};
use protocol::{BlobDigest, Durability, Text};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use smpdc_core::{DomainSettings, DurableState, EpochName, Marks, RunFile};
use xxhash_rust::xxh3::xxh3_64_with_seed;

const MAGIC: [u8; 8] = *b"SMPDCbak";
const VERSION: u32 = 2;
/// Far above a chunk of an image. A damaged length must not take all memory.
pub const ITEM_BYTES_MAX: u32 = 128 << 20;

/// The order is a head; for each domain its heading, its image, its runs and its blobs; and the end.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Item {
    Head(Head),
    Domain(Box<DomainSettings>, DomainSummary),
    /// A chunk of a checkpoint. An empty one ends the image.
    Image(ByteBuf),
    /// A backup of one domain has these in place of each run, before the image's end: the run's first block, and then
    /// each of its blocks of decisions.
    Epochs(ByteBuf),
    Decisions(ByteBuf),
    Run(RunFile),
    Blob(BlobDigest),
    /// An empty one ends the run or the blob.
    Content(ByteBuf),
    /// Something that the backup should hold and does not. After a blob, it is about that blob.
    Missing(String),
    End,
    /// Why there is no end.
    Failed(String),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Head {
    /// Of the cut, by the daemon's wall clock.
    pub time_ms: u64,
    pub marks: Marks,
    /// About how long the whole backup is.
    pub bytes: u64,
    /// The replicated domains of a backup that does not hold them. Only earlier releases wrote those.
    pub replicated: Vec<Text>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DomainSummary {
    pub domain: Text,
    pub index: u64,
    pub keys: u64,
    pub decisions: u64,
    pub effects: u64,
    pub blobs: u64,
    #[serde(default)]
    pub replicated: bool,
}

impl DomainSummary {
    pub(super) fn of(durable: &DurableState) -> Self {
        let (domain, usage) = (durable.settings().listed_name(), durable.usage());
        let (keys, decisions, effects) = (usage.keys, usage.decisions, usage.effects);
        let replicated = durable.settings().durability == Durability::ReplicatedDurable;
        Self { domain, index: durable.index(), keys, decisions, effects, blobs: 0, replicated }
    }
}

/// What a backup holds.
#[derive(Default, Serialize)]
pub struct Summary {
    pub time_ms: u64,
    pub bytes: u64,
    pub domains: Vec<DomainSummary>,
    pub replicated: Vec<Text>,
    pub missing: Vec<String>,
}

pub struct Writer<W> {
    output: W,
    checksum: u64,
}

impl<W: Write> Writer<W> {
    pub fn start(mut output: W) -> io::Result<Self> {
        output.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        Ok(Self { output, checksum: 0 })
    }

    pub fn write(&mut self, item: &Item) -> io::Result<()> {
        let body = rmp_serde::to_vec_named(item).expect("memory takes any write");
        let length = u32::try_from(body.len()).expect("an item is a few megabytes");
        self.checksum = xxh3_64_with_seed(&body, self.checksum);
        self.output.write_all(&[&length.to_le_bytes()[..], &self.checksum.to_le_bytes()].concat())?;
        self.output.write_all(&body)
    }
}

pub struct Reader<R> {
    input: R,
    checksum: u64,
    body: Vec<u8>,
    pub item_bytes_max: u32,
    /// Of what has been read.
    pub summary: Summary,
}

impl<R: Read> Reader<R> {
    pub fn start(input: R, item_bytes_max: u32) -> Result<(Self, Head)> {
        let mut reader =
            Self { input, checksum: 0, body: Vec::new(), item_bytes_max, summary: Summary::default() };
        ensure!(reader.take_array()? == MAGIC, "it is no smpdc backup; if it is compressed, pipe it in");
        let version = u32::from_le_bytes(reader.take_array()?);
        ensure!(
            (1..=VERSION).contains(&version),
            "it has format version {version}, and this smpdc reads up to {VERSION}"
        );
        let Item::Head(head) = reader.next()? else { return Err(reader.out_of_order()) };
        (reader.summary.time_ms, reader.summary.replicated) = (head.time_ms, head.replicated.clone());
        Ok((reader, head))
    }

    pub fn next(&mut self) -> Result<Item> {
        let offset = self.summary.bytes;
        let length = u32::from_le_bytes(self.take_array()?);
        let checksum = u64::from_le_bytes(self.take_array()?);
        let max = self.item_bytes_max;
        ensure!(
            length <= max,
            "it is damaged at offset {offset}: the length is {length}, and cannot be over {max}"
        );
        self.take(length as usize)?;
        self.checksum = xxh3_64_with_seed(&self.body, self.checksum);
        ensure!(self.checksum == checksum, "it is damaged at offset {offset}: the checksum is wrong");
        let item = rmp_serde::from_slice(&self.body).with_context(|| format!("at offset {offset}"))?;
        match &item {
            Item::Domain(_, domain) => self.summary.domains.push(domain.clone()),
            Item::Missing(what) => self.summary.missing.push(what.clone()),
            Item::Failed(cause) => bail!("the daemon gave it up: {}", cause.escape_debug()),
            Item::End => {
                let is_all = self.input.read(&mut [0])? == 0;
                ensure!(is_all, "it has more bytes after its end, at offset {}", self.summary.bytes);
            }
            _ => {}
        }
        Ok(item)
    }

    /// The bytes of the run or blob that has just been announced.
    pub fn content(&mut self) -> Content<'_, R> {
        Content { reader: self, chunk: Cursor::default(), has_ended: false }
    }

    pub fn out_of_order(&self) -> anyhow::Error {
        anyhow!("its items are out of order before offset {}", self.summary.bytes)
    }

    fn take(&mut self, bytes: usize) -> Result<()> {
        self.body.resize(bytes, 0);
        match self.input.read_exact(&mut self.body) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                bail!("it is cut short after offset {}", self.summary.bytes)
            }
            read => read?,
        }
        self.summary.bytes += bytes as u64;
        Ok(())
    }

    fn take_array<const BYTES: usize>(&mut self) -> Result<[u8; BYTES]> {
        self.take(BYTES)?;
        Ok(*self.body.first_chunk().expect("that many were taken"))
    }
}

pub struct Content<'a, R> {
    reader: &'a mut Reader<R>,
    chunk: Cursor<Vec<u8>>,
    has_ended: bool,
}

impl<R: Read> Read for Content<'_, R> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        if !self.has_ended && self.chunk.position() == self.chunk.get_ref().len() as u64 {
            let Item::Content(chunk) = self.reader.next().map_err(io::Error::other)? else {
                return Err(io::Error::other(self.reader.out_of_order()));
            };
            (self.has_ended, self.chunk) = (chunk.is_empty(), Cursor::new(chunk.into_vec()));
        }
        self.chunk.read(output)
    }
}

pub fn decode_epochs(block: &[u8]) -> Result<Vec<EpochName>> {
    rmp_serde::from_slice(block).context("a run's epochs are unreadable")
}
