//! YAML 1.2, and so JSON, into a tree that knows its lines. Scalars stay text: only the schema can tell whether
//! `1.10` is a version or a number.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

use super::fault::{Code, Faults};
use crate::protocol::limits::CARD_BYTES_MAX;

const DEPTH_MAX: usize = 32;
const PATH_BYTES_MAX: usize = 256;
/// Of a card with its aliases written out: its text, and `NODE_BYTES` for each value.
const EXPANDED_BYTES_MAX: usize = 4 * CARD_BYTES_MAX;
const NODE_BYTES: usize = 16;
const MERGE_KEY: &str = "<<";

/// An alias shares its anchor's content.
#[derive(Clone)]
pub struct Node {
    /// In a mapping, that of its key.
    pub line: usize,
    pub content: Content,
    depth: usize,
}

#[derive(Clone)]
pub enum Content {
    Null,
    Scalar { text: Rc<str>, is_quoted: bool },
    List(Rc<[Node]>),
    Map(Rc<[(Rc<str>, Node)]>),
}

impl Node {
    pub fn new(line: usize, content: Content) -> Self {
        let below = match &content {
            Content::List(items) => items.iter().map(|item| item.depth).max(),
            Content::Map(entries) => entries.iter().map(|(_, node)| node.depth).max(),
            _ => None,
        };
        Self { line, content, depth: below.map_or(0, |depth| depth + 1) }
    }

    pub fn text(&self) -> Option<&str> {
        if let Content::Scalar { text, .. } = &self.content { Some(text) } else { None }
    }

    pub fn entries(&self) -> Option<&[(Rc<str>, Node)]> {
        if let Content::Map(entries) = &self.content { Some(entries) } else { None }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.content, Content::Null)
    }
}

pub fn join(path: &str, key: &str) -> String {
    if path.is_empty() { key.into() } else { format!("{path}.{key}") }
}

/// What ends the reading of a file: its line, and why.
type Fatal = (usize, String);

pub fn parse(bytes: &[u8], faults: &mut Faults) -> Option<Node> {
    let parsed = decode(bytes).and_then(|text| {
        let text = with_surrogates_joined(text);
        let reader =
            Reader { events: Parser::new_from_str(&text), anchors: HashMap::new(), bytes: 0, faults };
        reader.document().map_err(|fatal| explained(fatal, &text))
    });
    parsed.map_err(|(line, message)| faults.add(Code::Schema, "", line, message)).ok()
}

fn explained((line, cause): Fatal, text: &str) -> Fatal {
    // Text that was copied from a web page has these, and no editor shows them.
    let suspect = text.lines().take(line).position(|line| line.contains(":\u{a0}"));
    let hint = suspect.map(|number| format!("; line {} has a no-break space after a colon", number + 1));
    // The parser puts the end of the text on a line of its own.
    (line.min(text.lines().count().max(1)), cause + &hint.unwrap_or_default())
}

fn decode(bytes: &[u8]) -> Result<&str, Fatal> {
    if bytes.len() > CARD_BYTES_MAX {
        return Err((1, format!("the card is over the limit of {CARD_BYTES_MAX} bytes (1 MiB)")));
    }
    let refusal = |offset: usize, cause| {
        (memchr::memchr_iter(b'\n', &bytes[..offset]).count() + 1, format!("{cause}; save the card as UTF-8"))
    };
    // The parser would take a NUL for the end of the file.
    if let Some(offset) = memchr::memchr(0, bytes) {
        return Err(refusal(offset, "there is a NUL byte, as in UTF-16"));
    }
    let text = str::from_utf8(bytes).map_err(|cause| refusal(cause.valid_up_to(), "this is not UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}'))
}

/// JSON may spell a character as two `\u` escapes, which YAML does not take.
fn with_surrogates_joined(text: &str) -> Cow<'_, str> {
    if serde_json::from_str::<serde::de::IgnoredAny>(text).is_err() {
        return text.into();
    }
    let (mut joined, mut rest) = (String::new(), text);
    while let Some(start) = rest.find('\\') {
        let unit =
            |offset| u16::from_str_radix(rest.get(start + offset..)?.strip_prefix("\\u")?.get(..4)?, 16).ok();
        let letter =
            unit(0).zip(unit(6)).and_then(|(high, low)| char::decode_utf16([high, low]).next()?.ok());
        let letter = letter.filter(|letter| letter.len_utf16() == 2);
        let (kept, skipped) = if letter.is_some() { (start, start + 12) } else { (start + 2, start + 2) };
        joined.push_str(&rest[..kept]);
        joined.extend(letter);
        rest = &rest[skipped..];
    }
    (joined + rest).into()
}

struct Reader<'a> {
    events: Parser<'a, StrInput<'a>>,
    /// With what each adds to `bytes`.
    anchors: HashMap<usize, (Node, usize)>,
    bytes: usize,
    faults: &'a mut Faults,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<(Event<'a>, usize), Fatal> {
        match self.events.next_event() {
            Some(Ok((event, span))) => Ok((event, span.start.line())),
            Some(Err(cause)) => {
                Err((cause.marker().line(), format!("this is not YAML or JSON: {}", cause.info())))
            }
            None => Ok((Event::StreamEnd, 1)),
        }
    }

    fn document(mut self) -> Result<Node, Fatal> {
        let mut root = None;
        loop {
            match self.next()? {
                (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
                (Event::StreamEnd, _) => return root.ok_or((1, "the card is empty".into())),
                (event, line) => {
                    let node = self.node(event, line, "", 0)?;
                    if !node.is_null() && root.replace(node).is_some() {
                        return Err((line, "a second document starts here; a file holds one card".into()));
                    }
                }
            }
        }
    }

    fn node(&mut self, event: Event<'a>, line: usize, path: &str, depth: usize) -> Result<Node, Fatal> {
        let too_deep = || {
            (
                line,
                format!("values nest more than {DEPTH_MAX} deep, or a path is over {PATH_BYTES_MAX} bytes"),
            )
        };
        if depth > DEPTH_MAX || path.len() > PATH_BYTES_MAX {
            return Err(too_deep());
        }
        let before = self.bytes;
        self.bytes += NODE_BYTES;
        let (content, anchor, tag) = match event {
            Event::Alias(anchor) => {
                let (node, bytes) =
                    self.anchors.get(&anchor).ok_or((line, "an alias is inside its own anchor".into()))?;
                self.bytes += bytes;
                (node.content.clone(), 0, None)
            }
            Event::Scalar(text, style, anchor, tag) => {
                self.bytes += text.len();
                let is_quoted = style != ScalarStyle::Plain || tag.is_some();
                let is_null = !is_quoted && matches!(&*text, "" | "~" | "null" | "Null" | "NULL");
                (
                    if is_null { Content::Null } else { Content::Scalar { text: text.into(), is_quoted } },
                    anchor,
                    tag,
                )
            }
            Event::SequenceStart(anchor, tag) => (self.list(path, depth)?, anchor, tag),
            Event::MappingStart(anchor, tag) => (self.map(path, depth)?, anchor, tag),
            _ => return Err((line, "the card ends too early".into())),
        };
        if let Some(tag) =
            tag.filter(|tag| !(tag.is_yaml_core_schema() && matches!(&*tag.suffix, "str" | "seq" | "map")))
        {
            self.faults.add(
                Code::Schema,
                path,
                line,
                format!("a card takes no tag such as `{}`", tag.suffix),
            );
        }
        if self.bytes > EXPANDED_BYTES_MAX {
            return Err((line, "with its aliases written out, the card is over the limit of 4 MiB".into()));
        }
        let node = Node::new(line, content);
        if depth + node.depth > DEPTH_MAX {
            return Err(too_deep());
        }
        if anchor != 0 {
            self.anchors.insert(anchor, (node.clone(), self.bytes - before));
        }
        Ok(node)
    }

    fn list(&mut self, path: &str, depth: usize) -> Result<Content, Fatal> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd, _) => return Ok(Content::List(items.into())),
                (event, line) => {
                    items.push(self.node(event, line, &format!("{path}[{}]", items.len()), depth + 1)?)
                }
            }
        }
    }

    fn map(&mut self, path: &str, depth: usize) -> Result<Content, Fatal> {
        let (mut entries, mut merged, mut lines) = (Vec::new(), Vec::new(), HashMap::new());
        loop {
            let (event, line) = self.next()?;
            if event == Event::MappingEnd {
                break;
            }
            let Content::Scalar { text: key, is_quoted } = self.node(event, line, path, depth + 1)?.content
            else {
                return Err((line, "a key must be text".into()));
            };
            let (inner, (event, _)) = (join(path, &key), self.next()?);
            let node = Node { line, ..self.node(event, line, &inner, depth + 1)? };
            if let Some(first) = lines.get(&key) {
                self.faults.add(Code::Schema, &inner, line, format!("the key is repeated from line {first}"));
                continue;
            }
            lines.insert(key.clone(), line);
            match &node.content {
                _ if is_quoted || *key != *MERGE_KEY => entries.push((key, node)),
                Content::List(sources) => merged.extend(sources.iter().cloned()),
                _ => merged.push(node),
            }
        }
        let mut taken: HashSet<_> = lines.into_keys().collect();
        for source in merged {
            let more = source.entries().ok_or((source.line, "`<<` merges only mappings".into()))?;
            entries.extend(more.iter().filter(|(key, _)| taken.insert(key.clone())).cloned());
        }
        Ok(Content::Map(entries.into()))
    }
}
