//! What is wrong with some cards, and where.

use std::fmt;

use serde::Serialize;

const FAULTS_MAX: usize = 1000;
const MESSAGE_BYTES_MAX: usize = 600;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Code {
    #[serde(rename = "E_SCHEMA_MISMATCH")]
    Schema,
    #[serde(rename = "E_PRECISION_LOSS")]
    Precision,
    #[serde(rename = "E_NONDETERMINISM")]
    Nondeterminism,
    #[serde(rename = "E_CALIBRATION_FAIL")]
    Calibration,
}

#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    pub code: Code,
    /// Empty for the file as a whole.
    pub path: String,
    pub message: String,
    pub file: String,
    pub line: usize,
}

/// A ValidateReport.
#[derive(Debug, Serialize)]
pub struct Report {
    pub ok: bool,
    pub errors: Vec<Fault>,
    /// How many more there are.
    pub omitted: usize,
}

/// Gathers faults, so that all are reported at once.
pub struct Faults {
    /// The one that is being read.
    pub(super) file: String,
    found: Vec<Fault>,
    count: usize,
}

impl Faults {
    pub fn new(file: &str) -> Self {
        Self { file: file.into(), found: Vec::new(), count: 0 }
    }

    pub(super) fn has_room(&self) -> bool {
        self.found.len() < FAULTS_MAX
    }

    pub(super) fn push(&mut self, mut fault: Fault) {
        self.count += 1;
        if self.has_room() {
            fault.message.truncate(fault.message.floor_char_boundary(MESSAGE_BYTES_MAX));
            self.found.push(fault);
        }
    }

    pub(super) fn add(&mut self, code: Code, path: &str, line: usize, message: impl ToString) {
        self.push(Fault {
            code,
            path: path.into(),
            message: message.to_string(),
            file: self.file.clone(),
            line,
        });
    }

    /// `sound`, if nothing was found.
    pub fn or<T>(mut self, sound: T) -> Result<T, Report> {
        if self.found.is_empty() {
            return Ok(sound);
        }
        self.found.sort_by(|left, right| (&left.file, left.line).cmp(&(&right.file, right.line)));
        Err(Report { ok: false, omitted: self.count - self.found.len(), errors: self.found })
    }
}

impl Report {
    pub const OK: Self = Self { ok: true, errors: Vec::new(), omitted: 0 };
}

impl fmt::Display for Code {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { code, path, message, file, line } = self;
        let separator = if path.is_empty() { "" } else { ": " };
        formatter.write_str(&printable(&format!("{file}:{line}: {code}: {path}{separator}{message}")))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.errors.len() + self.omitted;
        write!(formatter, "the cards have {count} error{}", if count == 1 { "" } else { "s" })?;
        self.errors.iter().try_for_each(|fault| write!(formatter, "\n{fault}"))
    }
}

impl std::error::Error for Report {}

/// With whatever could steer a terminal escaped.
pub fn printable(text: &str) -> String {
    let is_plain = |letter: char| matches!(letter, '"' | '\'' | '\\');
    text.chars().map(|it| if is_plain(it) { it.to_string() } else { it.escape_debug().to_string() }).collect()
}

/// A hint at the one of `known` that `found` most likely stands for, if any is close.
pub(super) fn did_you_mean<'a>(found: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let found = found.to_lowercase();
    let distances = known.into_iter().map(|name| (strsim::osa_distance(&found, &name.to_lowercase()), name));
    let (_, name) = distances.filter(|(distance, name)| *distance <= name.len().div_ceil(4)).min()?;
    Some(format!("; did you mean `{name}`?"))
}
