//! The kernel's list notation: `0-3,8`.

use std::fmt;

/// Above any kernel's `NR_CPUS`; keeps a damaged list from filling memory.
pub(crate) const CPUS_MAX: usize = 1 << 16;

/// Prints ascending numbers as `0-3,8`.
#[derive(Clone, Copy, Debug)]
pub struct CpuList<'a>(pub &'a [usize]);

impl fmt::Display for CpuList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.0.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.pad(&runs.collect::<Vec<_>>().join(","))
    }
}

/// Reads `0-3,8` into ascending numbers.
pub fn parse_cpu_list(text: &str) -> Option<Vec<usize>> {
    let mut numbers = Vec::new();
    for run in text.trim().split_terminator(',') {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
        if first > last || last >= CPUS_MAX {
            return None;
        }
        numbers.extend(first..=last);
    }
    Some(ascending(numbers))
}

pub(crate) fn ascending(numbers: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut numbers: Vec<usize> = numbers.into_iter().collect();
    numbers.sort_unstable();
    numbers.dedup();
    numbers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_survive_a_round_trip() {
        for text in ["", "7", "0-1", "0-3,8,10-11"] {
            assert_eq!(CpuList(&parse_cpu_list(text).unwrap()).to_string(), text);
        }
    }

    #[test]
    fn damaged_lists_are_refused() {
        for text in ["a", "3-1", "1,,2", "-1", "0-99999999999"] {
            assert_eq!(parse_cpu_list(text), None, "{text}");
        }
    }
}
