//! Backups, and making a new store out of one or out of a damaged store. `docs/backups.md` is the manual.

mod archive;
mod cut;
mod restore;
mod salvage;
mod successor;

pub use archive::{DomainSummary, Summary};
pub use cut::{Cut, DomainCut};
pub use restore::{inspect, restore};
pub use salvage::{Salvaged, SalvagedDomain, salvage};
