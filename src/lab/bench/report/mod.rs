//! What a run found: as JSON, as a page, and beside an earlier run.

mod chart;
mod comparison;
mod figures;
mod html;

pub use super::measured::{Measured, NOT_MEASURED};
pub use comparison::{Pair, Saved};
pub use figures::{
    CoreMap, Findings, Mechanisms, Missing, Percentiles, Record, Report, Row, Setting, SuiteReport, rate,
};
pub use html::{commits_image, page};
