//! One decision: as the ledger tells of it, as a table holds it, and as a run holds it.

use protocol::{Decision, Error, ErrorKind, Resource};

use crate::digest::Digest;
use crate::format::{Malformed, Sealed};

const UNREAD: &str = "an earlier decision has not been read from the disk yet; send the request again";
const ABORTED_BIT: u64 = 1 << 63;
const EPOCH_AT: usize = size_of::<LedgerEntry>();
const LENGTH_AT: usize = EPOCH_AT + size_of::<u32>();
const EXTRAS_AT: usize = LENGTH_AT + size_of::<u32>();

/// What the ledger knows of a commit key.
#[derive(Clone, Debug, PartialEq)]
pub enum Prior {
    Absent,
    Expired,
    Aborted {
        index: u64,
    },
    Committed {
        index: u64,
        payload_digest: Digest,
        sums: Vec<i64>,
    },
    /// A run may hold it, and has not been read. Nothing may be concluded.
    Unread,
}

/// The answer to whatever depends on a key that is `Unread`. It decides nothing, and fails no branch.
pub fn unread() -> Decision {
    Decision::ResourceDenied { resource: Resource::Disk, detail: UNREAD.into() }
}

/// As `unread`, for a request whose answer is no decision.
pub fn unread_error() -> Error {
    ErrorKind::Unavailable.because(UNREAD)
}

/// Clients can compute digests, so their place in a table or a run must depend on a secret.
#[derive(Clone, Copy, Hash)]
pub struct Salt(pub [u64; 2]);

impl Salt {
    pub fn hash(self, key: Digest) -> u64 {
        let [low, high] = key.halves();
        let product = u128::from(low ^ self.0[0]) * u128::from(high ^ self.0[1]);
        let [low, high] = Digest(product.to_le_bytes()).halves();
        low ^ high
    }
}

/// The key's digest, the payload's digest, and the index with `ABORTED_BIT`, little-endian.
pub type LedgerEntry = [u8; 2 * Digest::BYTES + 8];

/// With no `payload_digest` the key is aborted.
pub fn entry_of(key: Digest, index: u64, payload_digest: Option<Digest>) -> LedgerEntry {
    let index = if payload_digest.is_some() { index } else { index | ABORTED_BIT };
    let mut entry: LedgerEntry = [0; _];
    entry[..Digest::BYTES].copy_from_slice(&key.0);
    entry[Digest::BYTES..2 * Digest::BYTES].copy_from_slice(&payload_digest.unwrap_or_default().0);
    entry[2 * Digest::BYTES..].copy_from_slice(&index.to_le_bytes());
    entry
}

pub fn key_of(entry: &LedgerEntry) -> Digest {
    Digest(*entry.first_chunk().expect("an entry starts with a digest"))
}

pub fn index_of(entry: &LedgerEntry) -> u64 {
    u64::from_le_bytes(*entry.last_chunk().expect("an entry ends with an index")) & !ABORTED_BIT
}

pub fn prior_of(entry: &LedgerEntry, sums: Vec<i64>) -> Prior {
    let (digests, flagged) = entry.split_last_chunk().expect("an entry ends with an index");
    let index = index_of(entry);
    if u64::from_le_bytes(*flagged) & ABORTED_BIT != 0 {
        return Prior::Aborted { index };
    }
    let payload_digest = Digest(*digests.last_chunk().expect("the payload's digest is the second"));
    Prior::Committed { index, payload_digest, sums }
}

/// A `LedgerEntry`, the position of its epoch among its run's, and a length. That many bytes hold its sums and evidence.
#[derive(Clone, Copy)]
pub struct RunEntry<'a>(pub(super) &'a [u8]);

impl<'a> RunEntry<'a> {
    /// Takes the entry that `block` starts with.
    pub fn take(block: &mut &'a [u8]) -> Result<Self, Malformed> {
        let length = block.get(LENGTH_AT..).and_then(<[u8]>::first_chunk);
        let entry =
            length.and_then(|length| block.split_off(..EXTRAS_AT + u32::from_le_bytes(*length) as usize));
        entry.map(Self).ok_or_else(|| Malformed("a block of decisions ends inside one".into()))
    }

    pub(super) fn write(
        entry: &LedgerEntry,
        epoch: u32,
        sums: &[i64],
        evidence: Option<&Sealed>,
        output: &mut Vec<u8>,
    ) {
        output.clear();
        output.extend_from_slice(entry);
        output.extend_from_slice(&epoch.to_le_bytes());
        output.resize(EXTRAS_AT, 0);
        if !sums.is_empty() || evidence.is_some() {
            rmp_serde::encode::write(output, &(sums, evidence)).expect("memory takes any write");
            let length = u32::try_from(output.len() - EXTRAS_AT).expect("they fitted in a record");
            output[LENGTH_AT..EXTRAS_AT].copy_from_slice(&length.to_le_bytes());
        }
    }

    /// For a run in which its epoch has another position.
    pub(super) fn rewrite(self, epoch: u32, output: &mut Vec<u8>) {
        output.clear();
        output.extend_from_slice(self.0);
        output[EPOCH_AT..LENGTH_AT].copy_from_slice(&epoch.to_le_bytes());
    }

    pub(crate) fn head(self) -> &'a LedgerEntry {
        self.0.first_chunk().expect("its length was checked")
    }

    pub(super) fn key(self) -> Digest {
        key_of(self.head())
    }

    pub(crate) fn epoch(self) -> usize {
        u32::from_le_bytes(*self.0[EPOCH_AT..].first_chunk().expect("its length was checked")) as usize
    }

    /// Its sums and its evidence.
    pub(crate) fn extras(self) -> Result<(Vec<i64>, Option<Sealed>), Malformed> {
        match &self.0[EXTRAS_AT..] {
            [] => Ok(Default::default()),
            extras => rmp_serde::from_slice(extras)
                .map_err(|error| Malformed(format!("unreadable decision: {error}"))),
        }
    }
}

pub fn unknown_epoch() -> Malformed {
    Malformed("a decision is of an epoch that its run does not list".into())
}
