//! The guarded commit as one etcd transaction, over etcd's own gRPC.
//!
//! The load generator needs only enough of HTTP/2 and protobuf to start streams and to read their one message.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value as Json;

use crate::bench::dialects::{check_count, keys_of, value_of};
use crate::bench::load::{Acknowledgement, Dialect, Lane, Load, Outcome};
use crate::replica::etcd::{Gateway, Span, Step};

const FENCE_KEY: &str = "fence";
const FENCE: &str = "0123456789abcdef0123456789abcdef";
const DECISIONS: &str = "op/";

const FRAME_HEADER_BYTES: usize = 9;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RESET: u8 = 3;
const SETTINGS: u8 = 4;
const GO_AWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
/// A flag for compression, and a length.
const GRPC_PREFIX_BYTES: usize = 5;

/// The fields of `etcdserverpb.Compare` that hold each target's value. The target's own number is 4 less.
#[derive(Clone, Copy)]
enum Target {
    CreateRevision = 5,
    ModRevision = 6,
    Value = 7,
}

pub struct Grpc {
    greeting: Vec<u8>,
    headers: Vec<u8>,
    /// By stream, while it has no message.
    lanes: RefCell<HashMap<u32, u32>>,
}

impl Grpc {
    /// The load must be the only one of its kind on the cluster.
    pub fn new(etcd: &Gateway) -> Result<Self> {
        etcd.transact(&[], &[Step::put(FENCE_KEY, FENCE.as_bytes())], &[])?;
        let mut greeting = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
        frame(SETTINGS, 0, 0, &[], &mut greeting);
        frame(SETTINGS, ACK, 0, &[], &mut greeting);
        // Enough for ten million replies on each connection.
        frame(WINDOW_UPDATE, 0, 0, &(1_u32 << 30).to_be_bytes(), &mut greeting);
        // HPACK's static entries for POST and http, and then literals with the names of other entries.
        let mut headers = vec![0x83, 0x86];
        for (name, value) in
            [(&[4][..], "/etcdserverpb.KV/Txn"), (&[1], "etcd"), (&[15, 16], "application/grpc")]
        {
            headers.extend([name, &[value.len().try_into()?], value.as_bytes()].concat());
        }
        Ok(Self { greeting, headers, lanes: RefCell::default() })
    }
}

impl Dialect for Grpc {
    fn greeting(&self) -> &[u8] {
        &self.greeting
    }

    fn request(&self, lane: &Lane, output: &mut Vec<u8>) {
        let (decision, [a, b], value) =
            (format!("{DECISIONS}{:010}", lane.op), keys_of(lane.number), value_of(lane.op));
        let mut message = vec![0; GRPC_PREFIX_BYTES];
        compare(
            &decision,
            Target::CreateRevision,
            |it| number(Target::CreateRevision as u8, 0, it),
            &mut message,
        );
        compare(
            FENCE_KEY,
            Target::Value,
            |it| bytes(Target::Value as u8, FENCE.as_bytes(), it),
            &mut message,
        );
        for key in [&a, &b] {
            let version = |it: &mut _| number(Target::ModRevision as u8, lane.version.into(), it);
            compare(key, Target::ModRevision, version, &mut message);
        }
        for (key, value) in [(&decision, "1"), (&a, &value), (&b, &value)] {
            let (mut put, mut step) = (Vec::new(), Vec::new());
            bytes(1, key.as_bytes(), &mut put);
            bytes(2, value.as_bytes(), &mut put);
            bytes(2, &put, &mut step);
            bytes(2, &step, &mut message);
        }
        let length = u32::try_from(message.len() - GRPC_PREFIX_BYTES).expect("it is short");
        message[1..GRPC_PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
        // A client's streams are odd, and rise.
        let stream = 2 * lane.op + 1;
        self.lanes.borrow_mut().insert(stream, lane.number);
        frame(HEADERS, END_HEADERS, stream, &self.headers, output);
        frame(DATA, END_STREAM, stream, &message, output);
    }

    fn acknowledgement(&self, input: &[u8]) -> Result<Option<Acknowledgement>> {
        let mut rest = input;
        while let Some((&[l0, l1, l2, kind, flags, stream @ ..], after)) =
            rest.split_first_chunk::<FRAME_HEADER_BYTES>()
            && let Some((payload, after)) =
                after.split_at_checked(u32::from_be_bytes([0, l0, l1, l2]) as usize)
        {
            let (stream, mut lanes) = (u32::from_be_bytes(stream), self.lanes.borrow_mut());
            let ends_stream = kind == RESET || (kind == HEADERS && flags & END_STREAM != 0);
            if kind == GO_AWAY || (ends_stream && lanes.contains_key(&stream)) {
                bail!("etcd failed a transaction: {}", payload.escape_ascii());
            }
            rest = after;
            if kind == DATA {
                let lane = lanes.remove(&stream).context("a reply matches no request")?;
                let revision = payload.get(GRPC_PREFIX_BYTES..).and_then(revision_if_succeeded);
                let revision = revision.context("a commit was refused")?.try_into()?;
                return Ok(Some(Acknowledgement {
                    bytes: input.len() - rest.len(),
                    outcome: Outcome::Committed { lane, version: revision },
                }));
            }
        }
        Ok(None)
    }
}

impl Load<Grpc> {
    /// Checks that etcd has every acknowledged commit, and no other.
    pub fn verify(&self, etcd: &Gateway) -> Result<()> {
        let mut decisions = Span::under(DECISIONS).to_json();
        decisions["count_only"] = true.into();
        let counted: Json = etcd.call("kv/range", &decisions)?;
        check_count(counted["count"].as_str().unwrap_or("0").parse()?, self.acknowledged)?;
        let pairs = etcd.range(&Span("a".into(), "c".into()))?;
        let stored: HashMap<_, _> = pairs.into_iter().map(|pair| (pair.key, pair.value)).collect();
        for lane in &self.lanes {
            for key in keys_of(lane.number) {
                let expected = value_of(lane.op).into_bytes();
                ensure!(stored.get(key.as_bytes()) == Some(&expected), "{key} lost its last commit");
            }
        }
        Ok(())
    }
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8], output: &mut Vec<u8>) {
    output.extend(&u32::try_from(payload.len()).expect("it is short").to_be_bytes()[1..]);
    output.extend([kind, flags]);
    output.extend(stream.to_be_bytes());
    output.extend(payload);
}

/// Adds a comparison for equality to a transaction.
fn compare(key: &str, target: Target, value: impl FnOnce(&mut Vec<u8>), transaction: &mut Vec<u8>) {
    let mut comparison = Vec::new();
    number(2, target as u64 - 4, &mut comparison);
    bytes(3, key.as_bytes(), &mut comparison);
    value(&mut comparison);
    bytes(1, &comparison, transaction);
}

fn number(field: u8, value: u64, output: &mut Vec<u8>) {
    output.push(field << 3);
    write_varint(value, output);
}

fn bytes(field: u8, value: &[u8], output: &mut Vec<u8>) {
    output.push(field << 3 | 2);
    write_varint(value.len() as u64, output);
    output.extend(value);
}

fn write_varint(mut value: u64, output: &mut Vec<u8>) {
    while value >= 0x80 {
        output.push(value.to_le_bytes()[0] | 0x80);
        value >>= 7;
    }
    output.push(value.to_le_bytes()[0]);
}

/// Of a `TxnResponse`: a header that holds only numbers, the third of them the revision, and then `succeeded`.
fn revision_if_succeeded(message: &[u8]) -> Option<u64> {
    let [0x0a, length, rest @ ..] = message else { return None };
    let (header, [0x10, 1, ..]) = rest.split_at_checked((*length).into())? else { return None };
    let varints = header.split_inclusive(|byte| byte & 0x80 == 0);
    let mut numbers =
        varints.map(|varint| varint.iter().rfold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)));
    std::iter::from_fn(|| numbers.next().zip(numbers.next()))
        .find_map(|(tag, value)| (tag == 3 << 3).then_some(value))
}
