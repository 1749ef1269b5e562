//! Looking at the runs of Python's workflows, and steering them. `python/smpdc/_runs/records.py` has their keys.

mod changes;
mod records;
mod views;

pub use records::{Head, Recorded, RunStatus, TARGET_PREFIX};
pub(crate) use views::now_ms;
