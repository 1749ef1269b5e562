//! The types that are stored. `docs/format.md` gives their bytes.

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
