//! A frame is one write to the log: a header and some of a batch, starting on a fresh block.
//!
//! A segment is written in full before use. The first has 2 MiB, and each is twice the last up to 8 MiB, or 1 MiB where
//! the disk has no more. Up to 32 spent ones are kept to be used again. After its first block it holds **frames**. Each
//! is one write of up to 4 MiB that starts on a fresh 4 KiB block, so acknowledged bytes are never rewritten.
//!
//! | Offset | Bytes | Hold |
//! |---|---|---|
//! | 0 | 8 | the checksum of the next 56 bytes, with the seed |
//! | 8 | 8 | its position, segment × 65,536 + block: frames left in a recycled segment do not pass |
//! | 16 | 8 | the checksum of the previous header |
//! | 24 | 8 | a random number, new at each start: an abandoned tail does not follow what replaced it |
//! | 32 | 8 | the position below which all was durable before this write |
//! | 40 | 8 | the last index of its batch |
//! | 48 | 8 | the checksum of the payload, with the seed |
//! | 56 | 4 | the payload's length |
//! | 60 | 4 | bit 0: it starts a batch; bit 1: it ends one |
//! | 64 | | the payload, then zeros |
//!
//! A batch takes one frame or several, and counts only when whole.

use kernel_iface::aligned::BLOCK_BYTES;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub const HEADER_BYTES: usize = 64;
/// Bounds the buffer of a write, and of a read.
pub const FRAME_BLOCKS_MAX: u16 = 1024;

const STARTS_BATCH: u64 = 1 << 32;
const ENDS_BATCH: u64 = 1 << 33;

pub const fn bytes_in(blocks: u16) -> u64 {
    blocks as u64 * BLOCK_BYTES as u64
}

/// A block of the log. The order is that of writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub segment: u64,
    pub block: u16,
}

impl Position {
    /// Block 0 is the segment's own header.
    pub fn start_of(segment: u64) -> Self {
        Self { segment, block: 1 }
    }

    pub fn offset(self) -> u64 {
        bytes_in(self.block)
    }

    /// `blocks` further on, in a segment of `segment_blocks`.
    pub fn advanced(self, blocks: u16, segment_blocks: u16) -> Self {
        let block = self.block + blocks;
        if block == segment_blocks { Self::start_of(self.segment + 1) } else { Self { block, ..self } }
    }

    fn to_word(self) -> u64 {
        self.segment << 16 | u64::from(self.block)
    }

    fn from_word(word: u64) -> Self {
        Self { segment: word >> 16, block: (word & 0xffff) as u16 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Its own, so that a frame left in a recycled segment is nothing.
    pub position: Position,
    /// The checksum of the header before it.
    pub previous: u64,
    /// New at every start, so that an abandoned frame never follows one that was written in its place.
    pub nonce: u64,
    /// All frames below this were durable before this one was written.
    pub flushed: Position,
    /// Of the whole batch.
    pub last_index: u64,
    pub payload_checksum: u64,
    pub payload_bytes: u32,
    pub starts_batch: bool,
    pub ends_batch: bool,
}

impl Header {
    pub fn frame_blocks(&self) -> u16 {
        let blocks = (HEADER_BYTES + self.payload_bytes as usize).div_ceil(BLOCK_BYTES);
        u16::try_from(blocks).unwrap_or(u16::MAX)
    }

    /// Returns its checksum.
    pub fn encode(&self, seed: u64, output: &mut [u8]) -> u64 {
        let flags = (u64::from(self.starts_batch) * STARTS_BATCH) | (u64::from(self.ends_batch) * ENDS_BATCH);
        let words = [
            self.position.to_word(),
            self.previous,
            self.nonce,
            self.flushed.to_word(),
            self.last_index,
            self.payload_checksum,
            u64::from(self.payload_bytes) | flags,
        ];
        let words = words.map(u64::to_le_bytes);
        let checksum = checksum(words.as_flattened(), seed);
        output[..8].copy_from_slice(&checksum.to_le_bytes());
        output[8..HEADER_BYTES].copy_from_slice(words.as_flattened());
        checksum
    }

    /// The header and its checksum, if this log wrote `block` at `position`.
    pub fn decode(block: &[u8], position: Position, seed: u64) -> Option<(Self, u64)> {
        let bytes = block.first_chunk::<HEADER_BYTES>()?;
        let words: [[u8; 8]; 8] = bytes.as_chunks().0.try_into().ok()?;
        let [stated, own, previous, nonce, flushed, last_index, payload_checksum, rest] =
            words.map(u64::from_le_bytes);
        let header = Self {
            position,
            previous,
            nonce,
            flushed: Position::from_word(flushed),
            last_index,
            payload_checksum,
            payload_bytes: (rest & 0xffff_ffff) as u32,
            starts_batch: rest & STARTS_BATCH != 0,
            ends_batch: rest & ENDS_BATCH != 0,
        };
        (own == position.to_word() && stated == checksum(&bytes[8..], seed)).then_some((header, stated))
    }
}

pub fn checksum(bytes: &[u8], seed: u64) -> u64 {
    xxh3_64_with_seed(bytes, seed)
}
