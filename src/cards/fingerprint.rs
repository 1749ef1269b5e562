//! The fingerprint: SHA-256 of the normalized cards as canonical JSON (RFC 8785).
//!
//! It is taken of `{pipeline, params, env, override?}`.
//!
//! | Changes nothing | Changes it |
//! |---|---|
//! | YAML or JSON, key order, comments, line ends, a BOM, aliases | any other value, `meta.version` included |
//! | equal quantities: `1` and `1.0`, `1s` and `1000ms`, `2MB` and `2000kB`, `99.9%` and `0.999` | the order of tensors, artifacts and mappings |
//! | a field's other spelling; `description` and `notes` | an override that is not empty |
//! | the order of operators, libraries, metrics and constraints | the last digit of a 64-bit seed |
//!
//! RFC 8785 rounds integers from 2^53 on, so those are written as `{"$int": "digits"}`, and a key of yours that starts
//! with `$` gets a second one. Later releases give the same cards the same fingerprint.

use std::io::{self, Read};

use ring::digest::{Context, SHA256};
use serde_json::{Value, json};

use crate::kind::Kind;
use crate::scalars::EXACT_MAX;
use crate::set::Cards;

impl Cards {
    pub fn canonical(&self) -> Vec<u8> {
        let cards = self.cards.iter().filter(|card| card.kind != Kind::Override || card.value != json!({}));
        canonical(&cards.map(|card| (card.kind.name(), lossless(&card.value))).collect())
    }

    pub fn fingerprint(&self) -> String {
        sha256_of(&*self.canonical()).expect("memory can be read")
    }
}

pub fn canonical(value: &Value) -> Vec<u8> {
    serde_json_canonicalizer::to_vec(value).expect("its numbers are finite")
}

/// RFC 8785 would round a large integer, so that becomes `{"$int": "digits"}`. A user's key that starts with `$`
/// gets another, and so cannot pass for one.
fn lossless(value: &Value) -> Value {
    match value {
        Value::Number(number) if number.as_i128().is_some_and(|it| it.unsigned_abs() >= EXACT_MAX.into()) => {
            json!({"$int": number.to_string()})
        }
        Value::Array(items) => items.iter().map(lossless).collect(),
        Value::Object(entries) => {
            let escaped = |key: &String| if key.starts_with('$') { format!("${key}") } else { key.clone() };
            entries.iter().map(|(key, value)| (escaped(key), lossless(value))).collect()
        }
        other => other.clone(),
    }
}

/// In hex.
pub fn sha256_of(mut content: impl Read) -> io::Result<String> {
    let (mut context, mut chunk) = (Context::new(&SHA256), vec![0; 64 << 10]);
    loop {
        match content.read(&mut chunk)? {
            0 => return Ok(hex::encode(context.finish())),
            length => context.update(&chunk[..length]),
        }
    }
}
