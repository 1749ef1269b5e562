//! How the protocol's words and values are spelt on the disk, for `#[serde(with)]`. The wire has a spelling of its own, so
//! a change to that never changes a stored byte.

use std::fmt;

use protocol::Value;
use protocol::{Blob, Capability, Durability, Invariant, InvariantKind, Isolation, Outcome, Policy, Text};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub trait Spelt: Sized {
    fn store<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error>;
    fn load<'de, D: Deserializer<'de>>(input: D) -> Result<Self, D::Error>;
}

pub fn serialize<S: Serializer>(value: &impl Spelt, output: S) -> Result<S::Ok, S::Error> {
    value.store(output)
}

pub fn deserialize<'de, T: Spelt, D: Deserializer<'de>>(input: D) -> Result<T, D::Error> {
    T::load(input)
}

struct Stored<'a, T>(&'a T);

impl<T: Spelt> Serialize for Stored<'_, T> {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        self.0.store(output)
    }
}

#[derive(Deserialize)]
#[serde(transparent, bound = "")]
struct Loaded<T: Spelt>(#[serde(deserialize_with = "T::load")] T);

macro_rules! spelt_as {
    ($type:ty, $spelling:ty) => {
        impl Spelt for $type {
            fn store<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
                <$spelling>::serialize(self, output)
            }

            fn load<'de, D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                <$spelling>::deserialize(input)
            }
        }
    };
}

macro_rules! words {
    ($($type:ident { $($word:ident),* })*) => {$(
        const _: () = {
            type Word = $type;

            #[derive(Serialize, Deserialize)]
            #[serde(remote = "Word", rename_all = "snake_case")]
            enum Spelling { $($word,)* }

            spelt_as!($type, Spelling);
        };
    )*};
}

words! {
    Capability { Compute, Reconcile, Propose, Commit, Deliver, Inspect }
    Durability { Volatile, ProcessRecoverable, CrashDurable, ReplicatedDurable }
    InvariantKind { Sum, Count, Each }
    Isolation { Serializable, Snapshot, PerKey, LocalAtomic, Linearizable }
    Outcome { Acknowledged, Retry, Failed, Unknown }
    Policy { AtLeastOnce, QueryBeforeRetry, Manual }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Invariant")]
struct StoredInvariant {
    name: Text,
    #[serde(with = "self")]
    kind: InvariantKind,
    prefix: Text,
    #[serde(skip_serializing_if = "Option::is_none")]
    min: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max: Option<i64>,
}

spelt_as!(Invariant, StoredInvariant);

impl<T: Spelt> Spelt for Vec<T> {
    fn store<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_seq(self.iter().map(Stored))
    }

    fn load<'de, D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Ok(Vec::deserialize(input)?.into_iter().map(|Loaded(item)| item).collect())
    }
}

impl<T: Spelt> Spelt for Option<T> {
    fn store<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        self.as_ref().map(Stored).serialize(output)
    }

    fn load<'de, D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Ok(Option::deserialize(input)?.map(|Loaded(item)| item))
    }
}

/// A write.
impl Spelt for (Text, Option<Value>) {
    fn store<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        (&self.0, self.1.as_ref().map(Stored)).serialize(output)
    }

    fn load<'de, D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let (key, value): (_, Option<_>) = Deserialize::deserialize(input)?;
        Ok((key, value.map(|Loaded(value)| value)))
    }
}

/// MessagePack's own integer, text or bytes. A blob is a map of its digest in hexadecimal, and its size. JSON is a map
/// of its text.
impl Spelt for Value {
    fn store<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Integer(integer) => output.serialize_i64(*integer),
            Self::Text(text) => output.serialize_str(text),
            Self::Bytes(bytes) => output.serialize_bytes(bytes),
            Self::Json(text) => output.collect_map([("json", text)]),
            Self::Blob(blob) => output.collect_map([
                ("blob", serde_json::json!(blob.digest.to_string())),
                ("bytes", blob.bytes.into()),
            ]),
        }
    }

    fn load<'de, D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a stored value")
    }

    fn visit_i64<E: de::Error>(self, integer: i64) -> Result<Value, E> {
        Ok(integer.into())
    }

    fn visit_u64<E: de::Error>(self, integer: u64) -> Result<Value, E> {
        i64::try_from(integer).map(Value::Integer).map_err(E::custom)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        Ok(text.into())
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Value, E> {
        Ok(bytes.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Value, A::Error> {
        #[derive(Deserialize)]
        struct Tagged {
            blob: Option<String>,
            bytes: Option<u64>,
            json: Option<String>,
        }
        let Tagged { blob, bytes, json } = Tagged::deserialize(MapAccessDeserializer::new(map))?;
        if let Some(text) = json {
            return Ok(Value::Json(text.into()));
        }
        Ok(Blob { digest: blob.unwrap_or_default().parse().map_err(de::Error::custom)?, bytes }.into())
    }
}
