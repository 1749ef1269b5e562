//! What has become of each commit key. Recent decisions are in memory, and older ones in runs on the disk.

mod decisions;
mod entry;
mod evidence;
mod fetched;
mod filter;
mod merge;
mod run;
mod runs;
mod spill;
mod table;
#[cfg(test)]
mod tests;

pub use decisions::Ledger;
pub use entry::{LedgerEntry, Prior, RunEntry, index_of, key_of, unknown_epoch, unread, unread_error};
pub use evidence::{seal, sealed_bytes};
pub use fetched::{Fetched, Lookup, Reads};
pub use merge::{Merge, MergeInput};
pub use run::{EpochName, HashRange, Run, RunBuilder, RunFile, RunPlan};
pub use spill::Spill;
pub use table::{DECISION_BYTES, LedgerPage, TableImage};
