//! Passing on what flows print, each line behind its flow's name.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::Mutex;

/// A longer line goes out in pieces.
const LINE_BYTES_MAX: usize = 64 << 10;
const ERROR_CHARACTERS_MAX: usize = 200;

/// The supervisor's own word. Flows go on even if nobody can hear it.
pub fn say(line: impl Display) {
    _ = io::stderr().write_all(format!("smpdc: {line}\n").as_bytes());
}

/// The latest line of an instance's standard error that has any text.
#[derive(Default)]
pub struct LastLine(Mutex<Vec<u8>>);

impl LastLine {
    pub fn note(&self, line: &[u8]) {
        if !line.trim_ascii().is_empty() {
            line.trim_ascii().clone_into(&mut self.0.lock().expect("a panic ends the process"));
        }
    }

    pub fn text(&self) -> String {
        let line = self.0.lock().expect("a panic ends the process");
        let shown = |it: char| if it.is_control() { char::REPLACEMENT_CHARACTER } else { it };
        String::from_utf8_lossy(&line)
            .trim_start_matches("smpdc: ")
            .chars()
            .take(ERROR_CHARACTERS_MAX)
            .map(shown)
            .collect()
    }
}

/// Until `from` ends. A carriage return ends a line too, so that a progress bar stays behind the name.
pub fn relay(from: impl Read, prefix: &str, mut to: impl Write, mut seen: impl FnMut(&[u8])) {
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
            seen(&line[prefix.len()..]);
            let is_bare = is_empty && (previous == b'\r' || ending == Some(b'\r'));
            previous = ending.unwrap_or(b'\n');
            line.push(previous);
            // A reader that has gone must not stop the flow.
            _ = to.write_all(&line[if is_bare { prefix.len() } else { 0 }..]).and_then(|()| to.flush());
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
            relay(input, "a | ", &mut output, |_| ());
            output
        };
        assert_eq!(relayed(b"x\n\n\xff\r\n\r1%\r2%"), b"a | x\na | \na | \xff\r\n\ra | 1%\ra | 2%\n");
        let long = relayed(&[b'x'; 3 * LINE_BYTES_MAX]);
        assert_eq!(long.len(), 3 * (LINE_BYTES_MAX + "a | \n".len()));
    }
}
