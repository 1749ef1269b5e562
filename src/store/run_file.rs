//! The bytes of a run: after the preamble, a block that lists its epochs, blocks of decisions, and its index.
//!
//! A block's checksum depends on its place and on no other block, so each can be read alone.
//!
//! A checkpoint writes the decisions since the last one to a run, and one new manifest names both. A run never changes.
//! Its chunks are called **blocks**. Each one's checksum is seeded by the XXH3 of the run's number and the block's
//! offset, with the domain's seed, so that it can be read alone.
//!
//! | Block | Holds |
//! |---|---|
//! | the first | the run's epochs, as a sorted MessagePack array of namespaces and numbers |
//! | each of about 4 KiB | decisions, in the order of their hashes; equal hashes share a block |
//! | the last, or **index** | a MessagePack array: the range of hashes, the epochs again, the number of decisions in each, each block's first hash and offset, and the filter |
//!
//! | A decision's bytes | Hold |
//! |---|---|
//! | 40 | the same as in a checkpoint |
//! | 4 | the position of its epoch among the run's |
//! | 4, … | a length, and its sums and evidence as a MessagePack array; nothing if it has neither |
//!
//! For a key's **hash**, each half of its digest is XORed with that half of the domain's identity. The two are
//! multiplied, and the halves of the product XORed. A run's range is the hashes that start with some bits. The
//! **filter** is a Bloom filter of 20 bits a key, in lines of eight 64-bit words. The rest of the hash, as a fraction,
//! picks the line, and each of the digest's first eight bytes picks a bit in one word, modulo 64.
//!
//! Four runs of one range and of like size are merged. A result of over 2²¹ decisions is cut into quarters of the
//! range, so no merge is large. A merge drops the decisions that the checkpoint has as retired. The manifest holds each
//! run's length, and the offset and checksum of its index.

use std::io::{self, Read};
use std::ops::Range;

use smpdc_core::{EpochName, HashRange, Run, RunBuilder, RunFile, RunPlan};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::directory::File;
use crate::envelope::{CHUNK_HEADER_BYTES, ChunkReader, ChunkWriter, Magic, PREAMBLE_BYTES};
use crate::error::Error;

const MAGIC: Magic = *b"SMPDCrun";
/// Of one read or write of many blocks.
pub const PIECE_BYTES: usize = 256 << 10;

fn checksum(contents: &[u8], seed: u64, number: u64, offset: u64) -> u64 {
    let place = [number.to_le_bytes(), offset.to_le_bytes()];
    xxh3_64_with_seed(contents, xxh3_64_with_seed(place.as_flattened(), seed))
}

pub struct RunWriter<'a> {
    file: &'a File,
    seed: u64,
    number: u64,
    written: u64,
    unwritten: Vec<u8>,
}

impl<'a> RunWriter<'a> {
    pub fn start(file: &'a File, seed: u64, number: u64) -> Result<Self, Error> {
        let written = ChunkWriter::start(file, MAGIC, seed)?.extent.bytes;
        Ok(Self { file, seed, number, written, unwritten: Vec::new() })
    }

    /// Writes the entries of `range`, from the one that `entries` is at.
    pub fn write(
        mut self,
        plan: &RunPlan,
        range: HashRange,
        entries: &mut Entries<impl FnMut(&mut Vec<u8>) -> Result<Option<u64>, Error>>,
    ) -> Result<Run, Error> {
        self.add(&rmp_serde::to_vec(&plan.epochs).expect("memory takes any write"))?;
        let mut builder = RunBuilder::new(plan, range);
        while let Some(hash) = entries.hash.filter(|hash| range.contains(*hash)) {
            if builder.is_block_full_before(hash) {
                self.add(&builder.end_block(self.end()))?;
            }
            builder.push(hash, &entries.entry);
            entries.advance()?;
        }
        self.add(&builder.end_block(self.end()))?;
        let (index_offset, index) = (self.end(), builder.into_index());
        let index_checksum = self.add(&index)?;
        self.write_out()?;
        let file = RunFile { number: self.number, bytes: self.written, index_offset, index_checksum };
        Run::decode(file, &index).map_err(|cause| Error::damaged(&self.file.path, index_offset, cause))
    }

    fn end(&self) -> u64 {
        self.written + self.unwritten.len() as u64
    }

    /// Returns the block's checksum.
    fn add(&mut self, contents: &[u8]) -> Result<u64, Error> {
        let length = u32::try_from(contents.len()).expect("a block is a few megabytes at most");
        let checksum = checksum(contents, self.seed, self.number, self.end());
        for part in [&length.to_le_bytes()[..], &checksum.to_le_bytes(), contents] {
            self.unwritten.extend_from_slice(part);
        }
        if self.unwritten.len() >= PIECE_BYTES {
            self.write_out()?;
            self.file.pace()?;
        }
        Ok(checksum)
    }

    fn write_out(&mut self) -> Result<(), Error> {
        self.file.write_at(&self.unwritten, self.written)?;
        self.written = self.end();
        self.unwritten.clear();
        Ok(())
    }
}

/// Entries in the order of their hashes. `next` puts one into its argument, and returns its hash.
pub struct Entries<F> {
    next: F,
    /// Of `entry`. `None` after the last.
    pub hash: Option<u64>,
    pub entry: Vec<u8>,
}

impl<F: FnMut(&mut Vec<u8>) -> Result<Option<u64>, Error>> Entries<F> {
    pub fn start(next: F) -> Result<Self, Error> {
        let mut entries = Self { next, hash: None, entry: Vec::new() };
        entries.advance().map(|()| entries)
    }

    pub fn advance(&mut self) -> Result<(), Error> {
        self.hash = (self.next)(&mut self.entry)?;
        Ok(())
    }
}

pub struct RunReader {
    pub file: File,
    seed: u64,
    name: RunFile,
    length: u64,
    /// Bytes of the file from `buffer_offset` on.
    buffer: Vec<u8>,
    buffer_offset: u64,
}

impl RunReader {
    pub fn new(file: File, seed: u64, name: RunFile) -> Result<Self, Error> {
        Ok(Self { length: file.length()?, file, seed, name, buffer: Vec::new(), buffer_offset: 0 })
    }

    /// Checks that the file is the one that is named, and reads no decision.
    pub fn index(&mut self) -> Result<Run, Error> {
        let name @ RunFile { bytes, index_offset, index_checksum, .. } = self.name;
        let (path, seed) = (self.file.path.clone(), self.seed);
        ChunkReader::start(&self.file, MAGIC, seed)?;
        let has_its_length = self.length == bytes;
        let (index, end) = self.block(index_offset, 0)?;
        if !has_its_length
            || end != bytes
            || checksum(index, seed, name.number, index_offset) != index_checksum
        {
            return Err(Error::damaged(&path, index_offset, "it is not the run that the manifest names"));
        }
        Run::decode(name, index).map_err(|cause| Error::damaged(&path, index_offset, cause))
    }

    /// With the offset of the first block of decisions.
    pub fn epochs(&mut self) -> Result<(Vec<EpochName>, u64), Error> {
        let offset = PREAMBLE_BYTES as u64;
        let (epochs, end) = self.block(offset, 0)?;
        let epochs = rmp_serde::from_slice(epochs);
        Ok((epochs.map_err(|cause| Error::damaged(&self.file.path, offset, cause))?, end))
    }

    /// The contents of the block at `offset`, and its end. If it must read, it reads `ahead` bytes or more.
    pub fn block(&mut self, offset: u64, ahead: usize) -> Result<(&[u8], u64), Error> {
        let start = offset.saturating_add(CHUNK_HEADER_BYTES as u64);
        let header = self.load(offset..start, ahead)?;
        let (length, stated) =
            self.buffer[header].split_first_chunk().expect("a header starts with a length");
        let stated = u64::from_le_bytes(stated.try_into().expect("a header ends with a checksum"));
        let end = start + u64::from(u32::from_le_bytes(*length));
        let contents = self.load(start..end, ahead)?;
        let contents = &self.buffer[contents];
        if checksum(contents, self.seed, self.name.number, offset) != stated {
            let cause = "the checksum is wrong: the file was changed, or is from another store";
            return Err(Error::damaged(&self.file.path, offset, cause));
        }
        Ok((contents, end))
    }

    /// Bytes of the file as they are. They are not read again if they were part of the last block.
    pub fn bytes(&mut self, range: Range<u64>) -> Result<&[u8], Error> {
        self.load(range, 0).map(|range| &self.buffer[range])
    }

    /// Returns where in the buffer they are.
    fn load(&mut self, Range { start, end }: Range<u64>, ahead: usize) -> Result<Range<usize>, Error> {
        let narrow = |bytes| usize::try_from(bytes).expect("a length has 32 bits");
        if end > self.length {
            return Err(Error::damaged(&self.file.path, start, "the file ends too early"));
        }
        if start < self.buffer_offset || end > self.buffer_offset + self.buffer.len() as u64 {
            // With the header before it, for whoever copies the block.
            self.buffer_offset = start.saturating_sub(CHUNK_HEADER_BYTES as u64);
            self.buffer
                .resize(narrow(end.max(start + ahead as u64).min(self.length) - self.buffer_offset), 0);
            self.file.read_at(&mut self.buffer, self.buffer_offset).inspect_err(|_| self.buffer.clear())?;
        }
        Ok(narrow(start - self.buffer_offset)..narrow(end - self.buffer_offset))
    }
}

/// The blocks in a stream of a run's bytes, up to its index: first its epochs, then its decisions. It leaves the
/// checksums to the stream.
pub struct RunBlocks<R> {
    content: R,
    offset: u64,
    end: u64,
}

impl<R: Read> RunBlocks<R> {
    pub fn start(run: RunFile, mut content: R) -> io::Result<Self> {
        content.read_exact(&mut [0; PREAMBLE_BYTES])?;
        Ok(Self { content, offset: PREAMBLE_BYTES as u64, end: run.index_offset })
    }

    /// After `None`, the stream has been read to its end.
    pub fn next(&mut self, bytes_max: u32) -> io::Result<Option<Vec<u8>>> {
        if self.offset >= self.end {
            return io::copy(&mut self.content, &mut io::sink()).map(|_| None);
        }
        let mut header = [0; CHUNK_HEADER_BYTES];
        self.content.read_exact(&mut header)?;
        let length = u32::from_le_bytes(*header.first_chunk().expect("a header starts with a length"));
        if length > bytes_max {
            return Err(io::Error::other(format!(
                "a block of {length} bytes is over the limit of {bytes_max}"
            )));
        }
        let mut block = vec![0; length as usize];
        self.content.read_exact(&mut block)?;
        self.offset += CHUNK_HEADER_BYTES as u64 + u64::from(length);
        Ok(Some(block))
    }
}
