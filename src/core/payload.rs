//! A commit's writes and effects in their one canonical order and spelling, and what they add to the log.

use protocol::ErrorKind::Invalid;
use protocol::limits::{ERROR_BYTES_MAX, NAME_BYTES_MAX};
use protocol::view::{Arena, ArenaVec, List, Sink, View};
use protocol::{
    Blob, BlobDigest, Change, ChangeView, Effect, EffectView, Error, Value, ValueView, Write, WriteView,
};

use crate::digest::{Digest, Transcript};
use crate::format::PayloadView;

pub const PAYLOAD_PURPOSE: u8 = b'P';

/// For what must outlast its request.
#[derive(Clone, Debug, Default, Hash)]
pub struct Payload {
    /// In key order, each key once.
    pub writes: Vec<Write>,
    /// In the order of their names, each name once.
    pub effects: Vec<Effect>,
}

impl Payload {
    pub fn new(mut writes: Vec<Write>, mut effects: Vec<Effect>) -> Result<Self, Error> {
        sort(&mut writes, WriteView::NAMED, |write| &write.key)?;
        sort(&mut effects, EffectView::NAMED, |effect| &effect.name)?;
        Ok(Self { writes, effects })
    }

    pub fn is_empty(&self) -> bool {
        self.writes.is_empty() && self.effects.is_empty()
    }

    pub fn view<'a>(&'a self, arena: &'a Arena) -> PayloadView<'a> {
        canonical(View::of(&self.writes, arena), View::of(&self.effects, arena), arena)
            .expect("no name comes twice")
    }

    pub fn digest(&self) -> Digest {
        payload_digest(&self.view(&Arena::new()))
    }

    pub fn blobs(&self) -> impl Iterator<Item = BlobDigest> {
        let written = self.writes.iter().filter_map(|write| match &write.change {
            Change::Put(value) => Some(value),
            Change::Delete | Change::Add(_) => None,
        });
        let values = written.chain(self.effects.iter().map(|effect| &effect.payload));
        values.filter_map(Value::as_blob).map(|blob| blob.digest)
    }
}

/// Lists that came in their canonical bytes stay where they lie.
#[inline]
pub fn canonical<'a>(
    writes: List<'a, WriteView<'a>>,
    effects: List<'a, EffectView<'a>>,
    arena: &'a Arena,
) -> Result<PayloadView<'a>, Error> {
    Ok(PayloadView { writes: canonical_list(writes, arena)?, effects: canonical_list(effects, arena)? })
}

pub fn payload_digest(PayloadView { writes, effects }: &PayloadView) -> Digest {
    let mut hasher = blake3::Hasher::new();
    hash_list(effects, hash_list(writes, hasher.update(&[PAYLOAD_PURPOSE])));
    Digest(lanes::shorten(hasher.finalize()))
}

/// Whether its digest is that of its own bytes.
#[inline]
pub fn is_digested_as_it_lies(PayloadView { writes, effects }: &PayloadView) -> bool {
    writes.iter().all(Item::is_digested_as_it_lies) && effects.iter().all(Item::is_digested_as_it_lies)
}

fn hash_list<'a, 'h, T: Item<'a>>(
    list: &List<'a, T>,
    hasher: &'h mut blake3::Hasher,
) -> &'h mut blake3::Hasher {
    if list.iter().all(T::is_digested_as_it_lies) {
        return hasher.update(list.compact);
    }
    let mut digested = Vec::with_capacity(list.compact.len() + 3 * list.len());
    list.iter().for_each(|item| item.write_digested(&mut digested));
    hasher.update(&digested)
}

/// The text that stands for a JSON value in a digest, so that neither white space nor the order of members makes another
/// commit of it. It is also the text in which Python stored such a value in format 1.
pub fn json_digested(json: &str) -> String {
    let mut text = b" \t ".to_vec();
    protocol::json::write_sorted(json, &mut text);
    String::from_utf8(text).expect("it is cut only at ASCII")
}

fn with_digested(value: ValueView, write: impl FnOnce(ValueView)) {
    match value {
        ValueView::Json(json) => write(ValueView::Text(&json_digested(json))),
        ValueView::Blob(blob) => write(ValueView::Blob(&blob.digest.into())),
        other => write(other),
    }
}

trait Item<'a>: View<'a> + 'a {
    const NAMED: &'static str;

    fn name(&self) -> &str;
    fn value_mut(&mut self) -> Option<&mut ValueView<'a>>;
    fn log_bytes(&self) -> usize;
    fn is_digested_as_it_lies(&self) -> bool;
    fn write_digested(self, output: &mut Vec<u8>);
}

impl<'a> Item<'a> for WriteView<'a> {
    const NAMED: &'static str = "writes: key";

    fn name(&self) -> &str {
        self.key
    }

    fn value_mut(&mut self) -> Option<&mut ValueView<'a>> {
        if let ChangeView::Put(value) = &mut self.change { Some(value) } else { None }
    }

    fn log_bytes(&self) -> usize {
        self.key.len() + self.value().map_or(0, ValueView::size) + 32
    }

    #[inline]
    fn is_digested_as_it_lies(&self) -> bool {
        !matches!(self.change, ChangeView::Put(ValueView::Json(_)))
    }

    fn write_digested(self, output: &mut Vec<u8>) {
        match self.value() {
            Some(value) => with_digested(value, |it| {
                WriteView { key: self.key, change: ChangeView::Put(it) }.write(output)
            }),
            None => self.write(output),
        }
    }
}

impl<'a> Item<'a> for EffectView<'a> {
    const NAMED: &'static str = "effects: name";

    fn name(&self) -> &str {
        self.name
    }

    fn value_mut(&mut self) -> Option<&mut ValueView<'a>> {
        Some(&mut self.payload)
    }

    fn log_bytes(&self) -> usize {
        self.name.len() + self.target.len() + self.payload.size() + self.order.map_or(0, str::len) + 128
    }

    #[inline]
    fn is_digested_as_it_lies(&self) -> bool {
        self.keep_ms == 0 && !matches!(self.payload, ValueView::Json(_))
    }

    /// How long its result is kept does not make it another effect.
    fn write_digested(self, output: &mut Vec<u8>) {
        with_digested(self.payload, |payload| EffectView { payload, keep_ms: 0, ..self }.write(output));
    }
}

#[inline(always)]
fn canonical_list<'a, T: Item<'a>>(list: List<'a, T>, arena: &'a Arena) -> Result<List<'a, T>, Error> {
    let is_sorted = list.is_sorted_by(|left, right| left.name() < right.name());
    let states_a_size =
        |mut item: T| matches!(item.value_mut(), Some(ValueView::Blob(Blob { bytes: Some(_), .. })));
    if list.is_empty() || (is_sorted && !list.compact.is_empty() && !list.iter().copied().any(states_a_size))
    {
        return Ok(list);
    }
    let mut items = list.items;
    if !is_sorted {
        let copy = arena.alloc_slice_copy(items);
        sort(copy, T::NAMED, T::name)?;
        items = copy;
    }
    let mut compact = ArenaVec::with_capacity_in(items.iter().map(T::log_bytes).sum(), arena);
    for mut item in items.iter().copied() {
        // A blob's size follows from its digest, and a resend may leave it out.
        if let Some(ValueView::Blob(blob)) = item.value_mut() {
            *blob = arena.alloc(blob.digest.into());
        }
        item.write(&mut compact);
    }
    Ok(List { items, compact: compact.into_bump_slice() })
}

fn sort<T>(items: &mut [T], named: &str, name: impl Fn(&T) -> &str) -> Result<(), Error> {
    items.sort_unstable_by(|left, right| name(left).cmp(name(right)));
    match items.array_windows().find(|[left, right]| name(left) == name(right)) {
        Some([twice, _]) => Err(Invalid.because(format_args!("{named} {:?} appears twice", name(twice)))),
        None => Ok(()),
    }
}

/// The result of an `add`, or why there is none.
pub fn add_to(key: &str, current: Option<&Value>, amount: i128) -> Result<i64, String> {
    let current = current.map_or(Some(0), Value::as_integer);
    let current = current.ok_or_else(|| format!("cannot add to {key:?}: it is not an integer"))?;
    i64::try_from(i128::from(current) + amount)
        .map_err(|_| format!("adding {amount} to {key:?} overflows 64 bits"))
}

pub fn effect_key(seed: Digest, commit_key: Digest, name: &str) -> Digest {
    Transcript::new(b'E').digest(seed).digest(commit_key).text(name).finish()
}

/// At least the bytes that a write adds to a record.
pub fn write_bytes(key: &str, change: &Change) -> u64 {
    WriteView { key, change: change.view() }.log_bytes() as u64
}

/// At least the bytes that an effect adds to a record.
pub fn effect_bytes(effect: &Effect) -> u64 {
    EffectView::of(effect, &Arena::new()).log_bytes() as u64
}

/// At least the bytes of a commit's record.
pub fn record_bytes(writes: &[Write], effects: &[Effect], settles: usize) -> u64 {
    let writes: u64 = writes.iter().map(|write| write_bytes(&write.key, &write.change)).sum();
    CONTROL_RECORD_BYTES + writes + effects.iter().map(effect_bytes).sum::<u64>() + 16 * settles as u64
}

/// As `record_bytes`.
pub fn record_bytes_of(PayloadView { writes, effects }: &PayloadView, settles: usize) -> u64 {
    let items = writes.iter().map(Item::log_bytes).chain(effects.iter().map(Item::log_bytes));
    CONTROL_RECORD_BYTES + (items.sum::<usize>() + 16 * settles) as u64
}

/// At least the bytes of a record without its lists: three labels, a role, two digests, a fingerprint and some numbers.
pub const CONTROL_RECORD_BYTES: u64 = 1280;

/// At least the bytes of a report's record without its result.
pub const REPORT_RECORD_BYTES: u64 = CONTROL_RECORD_BYTES + ERROR_BYTES_MAX as u64 + 128;

/// At least the bytes of a claim's record.
pub fn claim_bytes(effects: usize) -> u64 {
    CONTROL_RECORD_BYTES + 16 * effects as u64
}

pub fn grant_bytes<T>(targets: Option<&[T]>) -> u64 {
    CONTROL_RECORD_BYTES + (targets.map_or(0, <[T]>::len) * (NAME_BYTES_MAX + 2)) as u64
}
