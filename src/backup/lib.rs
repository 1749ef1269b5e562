//! Backups, restoring a store or one domain out of one, and salvaging a damaged store. `docs/backups.md` is the manual.

mod archive;
mod cut;
mod import;
mod replicated;
mod restore;
mod salvage;
mod successor;

pub use archive::{DomainSummary, Summary};
pub use cut::{Audience, Cut, DomainCut};
pub use import::{Order, Room, import};
pub use replicated::Sources;
pub use restore::{inspect, restore};
pub use salvage::{Salvaged, SalvagedDomain, salvage};
