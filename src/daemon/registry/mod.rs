//! Which domains exist, and on which shards: `domain.create`, `domain.list`, `domain.delete` and restores.

mod names;
mod replica_files;
mod replicas;
mod replicated;
mod restores;
mod table;

pub use table::Registry;
