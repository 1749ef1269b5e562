//! The types that are stored, and their bytes. `src/store` puts them into files.
//!
//! A **batch** is a sequence of records, each after its length as a `u32`. A commit's record is made of the pieces of
//! the compact encoding (`docs/compact.md`), in this order:
//!
//! | Piece | Holds |
//! |---|---|
//! | the byte 1, two numbers | the index, and the time in milliseconds |
//! | 16 bytes twice, a `u32` | the digests of the commit key and of the payload, and the user |
//! | a commit key, a word | the key, and the durability |
//! | optional text and number | the role and its generation |
//! | optional text | the fingerprint of any cards |
//! | an optional number, two `u32`, optional bytes | a branch's snapshot, how many reads and ranges were validated, and the evidence |
//! | a list of writes, a list of effects | the payload, in the order of its digest |
//! | numbers, then 16 bytes each | the result of each `add`, the size of each blob, and the key of each effect |
//! | a list of a number and a `u16` | the effects that it settles, each by its commit's index and its place there |
//!
//! Any other record is a MessagePack array of index, time and event. Fields go by position, as declared in `record.rs`.
//!
//! | Event | Holds |
//! |---|---|
//! | `commit` | in version 1 only: the same as above, with each `add` replaced by its result |
//! | `abort` | commit key and its digest, user, role and generation, durability, and the fingerprint of any cards |
//! | `owner`, `grant`, `retire` | the new state of a role and its holder's process, a user's capabilities with who gave them and when, a namespace |
//! | `claim`, `settle`, `resolve` | a step in an effect's delivery; a `settle` may say that its attempt does not count |
//! | `limited_claim`, `tied_claim` | a claim with its `attempts_max`; one whose lease ends with its connection, and its holder's process |
//! | `report`, `cancel` | an attempt's result or error; an effect's end |
//! | `limits`, `cron` | the new state of a target's limits, or of a schedule |
//! | `tick` | a schedule's tick, which adds its effect |
//! | `mark` | nothing: it is there to be flushed |
//! | `tie` | each domain of a commit across domains by its identity, with its index of this record |
//! | `certain` | an index up to which every participant is known to hold its ties |
//!
//! A checkpoint's chunks hold items framed in the same way, as declared in `image.rs`. It holds the decisions that are
//! in no run, in 40 bytes each: two digests, and the index, whose top bit marks an abort. A commit's evidence, there
//! and in the log, is the round's outcome as a MessagePack map inside a `bin`. For each domain that it has shared a
//! commit with, a checkpoint has that one's index of their latest tie. It also has the ranges of keys in which deletes
//! happened, each with its latest index; a checkpoint without them says nothing about deletes. It has the limits, the
//! schedules and the effects that have ended and are kept. A release is ordinary keys.

mod batch;
mod bounds;
mod commit;
mod image;
mod items;
mod record;
mod settings;
mod spelling;

pub use bounds::{COUNT_MAX, GRANTS_MAX, ROLES_MAX};
pub use bounds::{at_most, check_delay, check_effect, check_limits, check_record, check_role};
pub use commit::{Authority, CommitRecord, PayloadView};
pub use image::{EffectPhase, EvidenceKey, ImagePart, Unsettled, unsettled_bytes};
pub use items::{Malformed, append_item, append_with_length, items};
pub use record::{
    Commit, DecisionHeader, EffectId, Grant, Holder, Intent, PidSpace, Record, RecordBody, Role, Sealed, Tie,
    Validation,
};
pub use record::{Cron, CronName, QueueLimits, Report};
pub use settings::{ALL_CAPABILITIES, DomainSettings};
