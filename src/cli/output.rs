//! What commands print. Nothing here panics on a closed pipe, or lets a user's text steer the terminal.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use protocol::Value;
use serde::Serialize;

use crate::global::Global;

pub fn print(line: impl Display) -> Result<()> {
    write(format!("{line}\n").as_bytes())
}

/// Ends the process quietly if its reader has gone, as `head` does.
pub fn write(bytes: &[u8]) -> Result<()> {
    let mut output = io::stdout().lock();
    match output.write_all(bytes).and_then(|()| output.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(0),
        written => Ok(written?),
    }
}

/// On one line.
pub fn json(value: &impl Serialize) -> Result<()> {
    print(serde_json::to_string(value)?)
}

/// As JSON or as `text`, whichever was asked for.
pub fn show(global: &Global, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
    if global.json { json(value) } else { write(text().as_bytes()) }
}

pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    write(aligned(headings, rows).as_bytes())
}

/// Aligns the cells under their headings. A heading that starts with `>` has its column aligned to the right.
pub fn aligned<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    /// One long cell must not pad every other line.
    const WIDTH_MAX: usize = 64;
    let titles = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    let rows: Vec<_> = [titles].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(|column| width(column).min(WIDTH_MAX));
    let mut text = String::new();
    for row in &rows {
        let cells = row.iter().zip(headings).zip(widths).map(|((cell, heading), width)| {
            if heading.starts_with('>') { format!("{cell:>width$}  ") } else { format!("{cell:width$}  ") }
        });
        text += cells.collect::<String>().trim_end();
        text.push('\n');
    }
    text
}

/// Of bytes. Like `counter` and `spinner`, it shows only where standard error is a terminal, and goes once it is dropped.
pub fn progress_bar() -> ProgressBar {
    progress("{spinner} {wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left")
}

/// Of things such as "keys deleted".
pub fn counter(what: &'static str) -> ProgressBar {
    progress("{spinner} {human_pos} {msg} in {elapsed}").with_message(what)
}

/// For work of unknown size. `doing` must be fit to print.
pub fn spinner(doing: impl Into<String>) -> ProgressBar {
    progress("{spinner} {elapsed} {wide_msg}").with_message(doing.into())
}

fn progress(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("it is a template");
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    bar
}

pub fn paused(target: &str) -> String {
    format!(
        "target {target} is paused, since its receiver answered 410; a reload of the daemon's config resumes it"
    )
}

/// A user's text as one word: as it is where that is safe and plain, else quoted.
pub fn word(text: &str) -> String {
    let quoted = format!("{text:?}");
    let is_plain = quoted.len() == text.len() + 2 && !text.is_empty() && !text.contains(' ');
    if is_plain { text.into() } else { quoted }
}

/// Text is always quoted, which tells `"7"` from 7.
pub fn value(value: Option<&Value>) -> String {
    match value {
        None => "(absent)".into(),
        Some(Value::Text(text)) => format!("{text:?}"),
        Some(Value::Json(text)) => line(text),
        Some(other) => serde_json::json!(other).to_string(),
    }
}

/// A user's text on one line, with an escape for each character that a terminal would not just show.
pub fn line(text: &str) -> String {
    let shown = |it: char| if "\"'\\".contains(it) { it.to_string() } else { it.escape_debug().to_string() };
    text.chars().map(shown).collect()
}

/// As `line`, cut to fit a table.
pub fn brief(text: &str) -> String {
    const CHARACTERS_MAX: usize = 100;
    match text.char_indices().nth(CHARACTERS_MAX) {
        Some((end, _)) => line(&text[..end]) + "…",
        None => line(text),
    }
}

pub fn time(unix_ms: u64) -> String {
    /// The end of the year 9999, beyond which RFC 3339 has no spelling.
    const UNIX_MS_MAX: u64 = 253_402_300_799_999;
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(unix_ms.min(UNIX_MS_MAX))).to_string()
}

/// Each name beside its text, leaving out those that have none.
pub fn facts<const N: usize>(facts: [(&str, Option<String>); N]) -> String {
    facts.into_iter().filter_map(|(name, text)| Some(format!("{name:9} {}\n", text?))).collect()
}
