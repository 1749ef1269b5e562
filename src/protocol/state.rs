//! `state.*`.

use crate::error::Error;
use crate::limits::{Validate, check_duration, check_keys, check_page, check_prefix};
use crate::text::Text;
use crate::value::Value;

params! {
    StateGet { domain: Text, keys: Vec<Text> };
    StateScan { domain: Text, prefix: Text } optional {
        after: Option<Text>,
        limit: Option<usize>,
        /// Asks for a `scan`, if there are more pages.
        hold: bool,
        /// Reads at the index of that scan's first page.
        scan: Option<u64>,
        /// Ends the scan if this page reaches its `limit`.
        last: bool,
        /// Goes down from the last key, or from below `after`.
        reverse: bool,
        /// Leaves the values out.
        keys_only: bool,
    };
    StateWatch { domain: Text, prefix: Text, after_index: u64 } optional {
        wait_ms: u64,
        /// The caller goes on working meanwhile, so this wait does not excuse a hang.
        background: bool,
    };
}

results! {
    /// A key with its value and the index of the commit that wrote it. An absent key has version 0.
    Entry { key: Text, value: Option<Value>, version: u64 };
    Entries { index: u64, entries: Vec<Entry> };
    Scanned {
        index: u64,
        entries: Vec<Entry>,
        more: bool,
        /// Names the moment that is held for the next page.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        scan: Option<u64>,
    };
    /// Whole commits in their order, and the index to go on from.
    Changes { index: u64, changes: Vec<Entry> };
}

impl Validate for StateGet {
    fn validate(&self) -> Result<(), Error> {
        check_keys(&self.keys)
    }
}

impl Validate for StateScan {
    fn validate(&self) -> Result<(), Error> {
        check_scan(&self.prefix, self.after.as_deref(), self.limit)
    }
}

impl Validate for StateWatch {
    fn validate(&self) -> Result<(), Error> {
        check_prefix("prefix", &self.prefix)?;
        check_duration("wait_ms", self.wait_ms)
    }
}

pub(crate) fn check_scan(prefix: &str, after: Option<&str>, limit: Option<usize>) -> Result<(), Error> {
    check_prefix("prefix", prefix)?;
    check_prefix("after", after.unwrap_or_default())?;
    check_page("limit", limit)
}
