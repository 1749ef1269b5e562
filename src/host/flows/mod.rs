//! Flows: named processes or threads that hold cores, for as long as they live.

mod choose;
mod enforce;
mod exclusive;
mod flow;
mod ledger;
mod pin;
mod requests;
mod succession;
mod table;

pub use choose::{Allowance, Holdings};
pub use flow::{Grant, Wishes};
pub use ledger::{salvage, start_above, verify};
pub use requests::{FLOWS_MAX, out_of_reach};
pub use table::FlowTable;
