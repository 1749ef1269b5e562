//! Passing on what flows print, each line behind its flow's name.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// A longer line goes out in pieces.
const LINE_BYTES_MAX: usize = 64 << 10;
const ERROR_CHARACTERS_MAX: usize = 200;

/// The supervisor's own word. Flows go on even if nobody can hear it.
pub fn say(line: impl Display) {
    _ = io::stderr().write_all(format!("smpdc: {line}\n").as_bytes());
}

/// One instance's.
#[derive(Default)]
pub struct Output {
    /// The latest line of its standard error that has any text.
    last_error: Mutex<Vec<u8>>,
    writers: AtomicU32,
}

impl Output {
    /// Until `from` ends.
    pub fn relay(&self, from: impl Read, prefix: &str, is_error: bool) {
        let mut to: Box<dyn Write> = if is_error { Box::new(io::stderr()) } else { Box::new(io::stdout()) };
        for_each_line(from, prefix, |line| {
            let text = line.strip_prefix(prefix.as_bytes()).unwrap_or(line).trim_ascii();
            if is_error && !text.is_empty() {
                text.clone_into(&mut self.last_error.lock().expect("a panic ends the process"));
            }
            self.writers.fetch_add(1, Relaxed);
            // A reader that has gone must not stop the flow.
            _ = to.write_all(line).and_then(|()| to.flush());
            self.writers.fetch_sub(1, Relaxed);
        });
    }

    /// Whether it waits for whoever reads this process's output, as under a pager.
    pub fn is_blocked(&self) -> bool {
        self.writers.load(Relaxed) > 0
    }

    pub fn last_error(&self) -> String {
        let line = self.last_error.lock().expect("a panic ends the process");
        let shown = |it: char| if it.is_control() { char::REPLACEMENT_CHARACTER } else { it };
        String::from_utf8_lossy(&line)
            .trim_start_matches("smpdc: ")
            .chars()
            .take(ERROR_CHARACTERS_MAX)
            .map(shown)
            .collect()
    }
}

/// Each with the prefix and its line end. A carriage return ends a line too, so that a progress bar stays behind the name.
fn for_each_line(from: impl Read, prefix: &str, mut take: impl FnMut(&[u8])) {
    let (mut from, mut line, mut previous) = (BufReader::new(from), Vec::from(prefix), b'\n');
    loop {
        let bytes = match from.fill_buf() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            read => read.unwrap_or_default(),
        };
        let (is_over, end) = (bytes.is_empty(), bytes.iter().position(|byte| b"\r\n".contains(byte)));
        let ending = end.map(|end| bytes[end]);
        line.extend(&bytes[..end.unwrap_or(bytes.len())]);
        let taken = end.map_or(bytes.len(), |end| end + 1);
        from.consume(taken);
        let is_empty = line.len() == prefix.len();
        if ending.is_some() || line.len() >= LINE_BYTES_MAX || (is_over && !is_empty) {
            let is_bare = is_empty && (previous == b'\r' || ending == Some(b'\r'));
            previous = ending.unwrap_or(b'\n');
            line.push(previous);
            take(&line[if is_bare { prefix.len() } else { 0 }..]);
            line.truncate(prefix.len());
        }
        if is_over {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_has_the_name_and_none_is_unbounded() {
        let relayed = |input: &[u8]| {
            let mut output = Vec::new();
            for_each_line(input, "a | ", |line| output.extend_from_slice(line));
            output
        };
        assert_eq!(relayed(b"x\n\n\xff\r\n\r1%\r2%"), b"a | x\na | \na | \xff\r\n\ra | 1%\ra | 2%\n");
        let long = relayed(&[b'x'; 3 * LINE_BYTES_MAX]);
        assert_eq!(long.len(), 3 * (LINE_BYTES_MAX + "a | \n".len()));
    }
}
