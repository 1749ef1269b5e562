//! Evidence for the guarantees, taken from the code that serves them. `docs/evidence.md` is the guide.

pub mod disk;
