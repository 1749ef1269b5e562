//! Reads the one request that a busy daemon spends its time on, in a fraction of the general decoder's time.
//!
//! It takes a `commit.propose` with a numeric id, reads, and puts or adds, and leaves every other message alone, sound
//! or not. So it refuses nothing, and the general decoder remains the definition of both encodings.

use rmp::Marker;

use super::{Encoding, Id, JSONRPC_VERSION};
use crate::protocol::{Change, CommitPropose, Method, Read, Text, Value, Write};

pub fn read(encoding: Encoding, message: &[u8]) -> Option<(Id, CommitPropose)> {
    match encoding {
        Encoding::Json => request(&mut Json::new(message)?),
        Encoding::MessagePack => request(&mut MessagePack(message)),
    }
}

trait Tokens: Sized {
    /// `field` reads the value that follows each name.
    fn object(&mut self, field: impl FnMut(&mut Self, &[u8]) -> Option<()>) -> Option<()>;
    fn list(&mut self, item: impl FnMut(&mut Self) -> Option<()>) -> Option<()>;
    fn text(&mut self) -> Option<&str>;
    fn number(&mut self) -> Option<u64>;
    fn value(&mut self) -> Option<Value>;
    fn is_at_end(&self) -> bool;

    fn integer(&mut self) -> Option<i64> {
        self.number()?.try_into().ok()
    }

    fn owned_text(&mut self) -> Option<Text> {
        self.text().map(Text::from)
    }

    fn expect_text(&mut self, expected: &str) -> Option<()> {
        (self.text()? == expected).then_some(())
    }
}

/// A repeated field is left to the general decoder.
#[inline(always)]
fn once<T>(field: &mut Option<T>, value: Option<T>) -> Option<()> {
    field.is_none().then_some(())?;
    *field = value;
    field.as_ref().map(drop)
}

fn request(input: &mut impl Tokens) -> Option<(Id, CommitPropose)> {
    let (mut version, mut id, mut method, mut params) = (None, None, None, None);
    input.object(|input, name| match name {
        b"jsonrpc" => once(&mut version, input.expect_text(JSONRPC_VERSION)),
        b"id" => once(&mut id, input.number()),
        b"method" => once(&mut method, input.expect_text(CommitPropose::NAME)),
        b"params" => once(&mut params, proposal(input)),
        _ => None,
    })?;
    version.and(method).filter(|()| input.is_at_end())?;
    Some((Id::Number(id?), params?))
}

fn proposal<T: Tokens>(input: &mut T) -> Option<CommitPropose> {
    let (mut domain, mut fence, mut op, mut namespace, mut schema, mut epoch) = Default::default();
    let (mut reads, mut writes) = (None, None);
    input.object(|input, name| match name {
        b"domain" => once(&mut domain, input.owned_text()),
        b"fence" => once(&mut fence, input.owned_text()),
        b"op" => once(&mut op, input.owned_text()),
        b"namespace" => once(&mut namespace, input.owned_text()),
        b"schema" => once(&mut schema, input.owned_text()),
        b"epoch" => once(&mut epoch, input.number()),
        b"reads" => once(&mut reads, list_of(input, guard)),
        b"writes" => once(&mut writes, list_of(input, write)),
        _ => None,
    })?;
    Some(CommitPropose {
        domain: domain?,
        fence: fence?,
        op: op?,
        namespace: namespace.unwrap_or_default(),
        schema: schema.unwrap_or_default(),
        epoch: epoch.unwrap_or_default(),
        reads: reads.unwrap_or_default(),
        writes: writes.unwrap_or_default(),
        ..CommitPropose::default()
    })
}

fn list_of<T: Tokens, I>(input: &mut T, item: impl Fn(&mut T) -> Option<I>) -> Option<Vec<I>> {
    let mut items = Vec::new();
    input.list(|input| item(input).map(|item| items.push(item))).map(|()| items)
}

fn guard(input: &mut impl Tokens) -> Option<Read> {
    let (mut key, mut version) = (None, None);
    input.object(|input, name| match name {
        b"key" => once(&mut key, input.owned_text()),
        b"version" => once(&mut version, input.number()),
        _ => None,
    })?;
    Some(Read { key: key?, version: version? })
}

fn write(input: &mut impl Tokens) -> Option<Write> {
    let (mut key, mut change) = (None, None);
    input.object(|input, name| match name {
        b"key" => once(&mut key, input.owned_text()),
        b"value" => once(&mut change, input.value().map(Change::Put)),
        b"add" => once(&mut change, input.integer().map(Change::Add)),
        _ => None,
    })?;
    Some(Write { key: key?, change: change? })
}

/// The unread part of a line that has no escapes, and no blanks but spaces.
struct Json<'a>(&'a str);

impl<'a> Json<'a> {
    fn new(line: &'a [u8]) -> Option<Self> {
        // With no early exit it is vectorized.
        let is_plain = line.iter().fold(true, |is_plain, &byte| is_plain & (byte >= b' ') & (byte != b'\\'));
        str::from_utf8(line).ok().filter(|_| is_plain).map(Self)
    }

    fn skip_spaces(&mut self) {
        while let Some(rest) = self.0.strip_prefix(' ') {
            self.0 = rest;
        }
    }

    fn take(&mut self, mark: char) -> Option<()> {
        self.skip_spaces();
        self.0.strip_prefix(mark).map(|rest| self.0 = rest)
    }

    fn string(&mut self, find_end: impl Fn(&[u8]) -> Option<usize>) -> Option<&'a str> {
        self.take('"')?;
        let (text, rest) = self.0.split_at_checked(find_end(self.0.as_bytes())?)?;
        self.0 = rest.get(1..)?;
        Some(text)
    }

    fn between(
        &mut self,
        [open, close]: [char; 2],
        mut item: impl FnMut(&mut Self) -> Option<()>,
    ) -> Option<()> {
        self.take(open)?;
        if self.take(close).is_some() {
            return Some(());
        }
        while item(self).map(|()| self.take(',').is_some())? {}
        self.take(close)
    }
}

impl Tokens for Json<'_> {
    fn object(&mut self, mut field: impl FnMut(&mut Self, &[u8]) -> Option<()>) -> Option<()> {
        self.between(['{', '}'], |input| {
            // A name ends before a vectorized search has started.
            let name = input.string(|rest| rest.iter().position(|&byte| byte == b'"'))?;
            input.take(':')?;
            field(input, name.as_bytes())
        })
    }

    fn list(&mut self, item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.between(['[', ']'], item)
    }

    fn text(&mut self) -> Option<&str> {
        self.string(|rest| memchr::memchr(b'"', rest))
    }

    fn number(&mut self) -> Option<u64> {
        self.skip_spaces();
        let digits;
        (digits, self.0) =
            self.0.split_at_checked(self.0.bytes().position(|byte| !byte.is_ascii_digit())?)?;
        digits.parse().ok().filter(|_| digits.len() == 1 || !digits.starts_with('0'))
    }

    fn value(&mut self) -> Option<Value> {
        self.skip_spaces();
        if self.0.starts_with('"') { self.text().map(Value::from) } else { self.integer().map(Value::from) }
    }

    fn is_at_end(&self) -> bool {
        self.0.is_empty()
    }
}

struct MessagePack<'a>(&'a [u8]);

impl<'a> MessagePack<'a> {
    fn string(&mut self) -> Option<&'a [u8]> {
        let length = match Marker::from_u8(*self.0.first()?) {
            Marker::FixStr(length) => self.0.split_off_first().map(|_| length.into())?,
            _ => rmp::decode::read_str_len(&mut self.0).ok()?,
        };
        self.0.split_off(..length as usize)
    }
}

impl Tokens for MessagePack<'_> {
    fn object(&mut self, mut field: impl FnMut(&mut Self, &[u8]) -> Option<()>) -> Option<()> {
        let Marker::FixMap(count) = Marker::from_u8(*self.0.split_off_first()?) else { return None };
        (0..count).try_for_each(|_| self.string().and_then(|name| field(self, name)))
    }

    fn list(&mut self, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        (0..rmp::decode::read_array_len(&mut self.0).ok()?).try_for_each(|_| item(self))
    }

    fn text(&mut self) -> Option<&str> {
        str::from_utf8(self.string()?).ok()
    }

    fn number(&mut self) -> Option<u64> {
        match Marker::from_u8(*self.0.first()?) {
            Marker::FixPos(_) | Marker::U8 | Marker::U16 | Marker::U32 | Marker::U64 => {
                rmp::decode::read_int(&mut self.0).ok()
            }
            _ => None,
        }
    }

    fn value(&mut self) -> Option<Value> {
        match Marker::from_u8(*self.0.first()?) {
            Marker::FixStr(_) | Marker::Str8 | Marker::Str16 | Marker::Str32 => self.text().map(Value::from),
            Marker::Bin8 | Marker::Bin16 | Marker::Bin32 => {
                let length = rmp::decode::read_bin_len(&mut self.0).ok()?;
                self.0.split_off(..length as usize).map(Value::from)
            }
            _ => self.integer().map(Value::from),
        }
    }

    fn is_at_end(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::super::request::decode_generally;
    use super::super::{Framer, encode_request};
    use super::*;
    use crate::protocol::Request;

    #[test]
    fn whatever_it_takes_the_general_decoder_reads_the_same() {
        let mut random = fastrand::Rng::with_seed(1);
        let proposal = CommitPropose {
            domain: "d".into(),
            op: "é".repeat(20).into(),
            namespace: "n".into(),
            schema: "s".into(),
            epoch: u64::MAX,
            reads: [0, 300].map(|version| Read { key: "k".into(), version }).into(),
            writes: vec![Write::put("a", "x"), Write::put("b", i64::MAX), Write::add("c", 10)],
            ..CommitPropose::default()
        };
        for encoding in [Encoding::Json, Encoding::MessagePack] {
            let (mut proposal, mut framed, mut taken) = (proposal.clone(), Vec::new(), 0);
            proposal.writes.extend((encoding == Encoding::MessagePack).then(|| Write::put("d", vec![0xff])));
            encode_request(encoding, 7, CommitPropose::NAME, &proposal, &mut framed);
            let sound = Framer::new(encoding, framed.len()).next(&framed).unwrap().unwrap().message;
            assert_eq!(read(encoding, sound), Some((Id::Number(7), proposal)));
            for _ in 0..60_000 {
                let mut message = sound.to_vec();
                for _ in 0..random.usize(1..3) {
                    let (at, from) = (random.usize(..message.len()), random.usize(..sound.len()));
                    let replacement = match random.u8(..3) {
                        0 => vec![random.u8(..)],
                        1 => vec![random.choice(*b" \t\\\"{}[],:-+.e019").unwrap()],
                        _ => sound[from..].iter().copied().take(random.usize(..16)).collect(),
                    };
                    message.splice(at..at + random.usize(..2), replacement);
                }
                if let Some((id, proposal)) = read(encoding, &message) {
                    assert_eq!(
                        decode_generally(encoding, &message),
                        (id, Ok(Request::Domain(proposal.into())))
                    );
                    taken += 1;
                }
            }
            assert!(taken > 1000, "{taken}");
        }
    }
}
