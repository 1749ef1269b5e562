//! What a replay reads.
//!
//! The command reads one `input` a line, as JSON, and prints one line for each, in order. A line is the output itself,
//! or an object:
//!
//! | Field | Means |
//! |---|---|
//! | `output` | numbers, text and booleans in any nesting, in the baseline's shape; text or a boolean that differs counts as a distance of 1 |
//! | `error` | the case failed |
//! | `latency_ms` | counts towards the p99 |
//! | `prediction`, `confidence` | with the baseline's `label`, give the accuracy and the expected calibration error (ECE), over 15 bins |
//! | `loss` | in place of the mean squared difference |
//!
//! A line may have 64 MiB.

use serde::Deserialize;
use serde_json::{Map, Value};

/// One line of the baseline.
#[derive(Deserialize)]
pub struct Case {
    pub input: Value,
    #[serde(default)]
    pub output: Value,
    #[serde(default)]
    pub label: Value,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

/// One line from the command. Anything but an object is an `output` alone.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Answer {
    pub output: Value,
    pub error: Value,
    pub prediction: Value,
    pub confidence: Option<f64>,
    pub loss: Option<f64>,
    pub latency_ms: Option<f64>,
}
