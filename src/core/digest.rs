//! BLAKE3 digests cut to 128 bits, and the secrets drawn from a seed.
//!
//! A digest is the first 16 bytes of BLAKE3 over a tag and its parts. Text and bytes have a `u32` length before them,
//! numbers take 8 bytes, and optional text has a byte, 0 or 1, before it.
//!
//! | Digest | Input |
//! |---|---|
//! | commit key | `K`, op, namespace, schema, epoch |
//! | payload | `P`; by key, each write: `p` key value, `d` key, or `a` key amount; by name, each effect: `e` name target value, the policy as a byte (0 `at_least_once`, 1 `query_before_retry`, 2 `manual`), optional order, optional compensates. With a delay or a priority the tag is `f`, and those two and a 0 follow. |
//! | a payload across domains | `X`; by effect seed, each domain's effect seed and its part's payload digest |
//! | a value in those | `i` number, `t` text, `b` bytes, or `o` a blob's digest as bytes. JSON counts as this text: space, tab, space, and then itself with no white space and with members sorted by name. |
//! | a candidate | its payload's; or `S` and each shard as bytes; or `F` for a failure |
//! | effect seed | `G`, the identity that the domain was created with; for a domain whose settings have no `effect_seed`, the identity itself |
//! | effect key | `E`, the domain's effect seed, the commit key's digest, name; or for a schedule `T`, the effect seed, target, name, the tick's time |

use std::fmt;

use protocol::view::{Sink, View};
use protocol::{CommitKeyView, Text};
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Digest(#[serde(with = "serde_bytes")] pub [u8; Digest::BYTES]);

impl Digest {
    pub const BYTES: usize = 16;

    pub fn of_key(key: CommitKeyView) -> Self {
        let mut transcript = Transcript(SmallVec::new());
        key.write(&mut transcript);
        transcript.finish()
    }

    pub fn from_hex(text: &str) -> Option<Self> {
        let mut bytes = [0; Self::BYTES];
        const_hex::decode_to_slice(text, &mut bytes)
            .ok()
            .filter(|()| text.len() == 2 * Self::BYTES)
            .map(|()| Self(bytes))
    }

    pub fn to_text(self) -> Text {
        (&*const_hex::Buffer::<{ Self::BYTES }>::new().format(&self.0)).into()
    }

    pub fn halves(self) -> [u64; 2] {
        let (halves, _) = self.0.as_chunks();
        [u64::from_le_bytes(halves[0]), u64::from_le_bytes(halves[1])]
    }

    pub fn short(self) -> u64 {
        self.halves()[0]
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// The input of a digest. Every part has a fixed or a stated length, so no two inputs read alike.
pub struct Transcript(SmallVec<[u8; 128]>);

impl Transcript {
    /// Each kind of digest has its own `purpose`.
    pub fn new(purpose: u8) -> Self {
        Self(smallvec![purpose])
    }

    pub fn digest(&mut self, digest: Digest) -> &mut Self {
        self.put(&digest.0)
    }

    pub fn finish(&self) -> Digest {
        Digest(lanes::shorten(blake3::hash(&self.0)))
    }
}

impl Sink for Transcript {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }
}

/// Unguessable without the seed, and the same for the same seed.
#[derive(Clone, Hash)]
pub struct Secrets {
    seed: [u8; 32],
    drawn: u64,
}

impl Secrets {
    pub fn new(seed: [u8; 32]) -> Self {
        Self { seed, drawn: 0 }
    }

    pub fn next(&mut self) -> Digest {
        self.drawn += 1;
        Digest(lanes::shorten(blake3::keyed_hash(&self.seed, &self.drawn.to_le_bytes())))
    }
}
