//! Requests to and from bytes.

use std::fmt;

use serde::de::value::MapDeserializer;
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::{Encoding, Id, JSONRPC_VERSION, plain_commit};
use crate::protocol::ErrorKind::Invalid;
use crate::protocol::{Error, METHOD_NAMES, Request, Text, Validate, params};

pub fn encode_request(
    encoding: Encoding,
    id: u64,
    method: &str,
    params: &impl Serialize,
    output: &mut Vec<u8>,
) {
    #[derive(Serialize)]
    struct Message<'a, P> {
        jsonrpc: &'a str,
        id: u64,
        method: &'a str,
        params: &'a P,
    }
    encoding.write(&Message { jsonrpc: JSONRPC_VERSION, id, method, params }, output);
}

/// Decodes and validates one message. The id comes back whenever it can be read, even from a bad request.
pub fn decode_request(encoding: Encoding, message: &[u8]) -> (Id, Result<Request, Error>) {
    let (id, request) = match plain_commit::read(encoding, message) {
        Some((id, request)) => (id, Ok(request)),
        None => decode_generally(encoding, message),
    };
    (id, request.and_then(|request| request.validate().map(|()| request)))
}

pub(super) fn decode_generally(encoding: Encoding, message: &[u8]) -> (Id, Result<Request, Error>) {
    match encoding.read(message, Envelope { method: None }) {
        Ok((id, request)) => (id, Ok(request)),
        Err(_) => decode_in_two_passes(encoding, message),
    }
}

/// For `params` that come before their `method`, and to say exactly what is wrong with a bad request.
fn decode_in_two_passes(encoding: Encoding, message: &[u8]) -> (Id, Result<Request, Error>) {
    #[derive(Deserialize)]
    struct Head {
        #[serde(default)]
        id: Id,
        method: Option<Method>,
    }
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Method {
        Named(Text),
        Other(IgnoredAny),
    }
    struct HeadSeed;
    impl<'de> DeserializeSeed<'de> for HeadSeed {
        type Value = Head;

        fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Head, D::Error> {
            params::object(input)
        }
    }

    let Head { id, method } = match encoding.read(message, HeadSeed) {
        Ok(head) => head,
        Err(cause) => return (Id::Null, Err(Invalid.because(format_args!("malformed request: {cause}")))),
    };
    let method = match method {
        Some(Method::Named(method)) if METHOD_NAMES.contains(&method.as_str()) => method,
        Some(Method::Named(method)) => {
            return (id, Err(Invalid.because(format_args!("no method {method:?}"))));
        }
        _ => return (id, Err(Invalid.because("a request needs a `method`, as text"))),
    };
    let mut track = serde_path_to_error::Track::new();
    let decoded = encoding.read(message, Tracked(Envelope { method: Some(method) }, &mut track));
    let explain = |cause| match track.path() {
        path if path.iter().len() == 0 => Invalid.because(cause),
        path => Invalid.because(format_args!("{path}: {cause}")),
    };
    (id, decoded.map(|(_, request)| request).map_err(explain))
}

/// Notes the path to the field at which decoding fails.
struct Tracked<'a>(Envelope, &'a mut serde_path_to_error::Track);

impl<'de> DeserializeSeed<'de> for Tracked<'_> {
    type Value = (Id, Request);

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Self::Value, D::Error> {
        // Erased, so that this rare path is compiled once for both encodings.
        let input: &mut dyn erased_serde::Deserializer = &mut <dyn erased_serde::Deserializer>::erase(input);
        self.0.deserialize(serde_path_to_error::Deserializer::new(input, self.1)).map_err(de::Error::custom)
    }
}

/// Reads a request in one pass, provided that its method is known by the time of its `params`.
struct Envelope {
    method: Option<Text>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(field_identifier, rename_all = "lowercase")]
enum Field {
    Jsonrpc,
    Id,
    Method,
    Params,
}

impl<'de> DeserializeSeed<'de> for Envelope {
    type Value = (Id, Request);

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Self::Value, D::Error> {
        input.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Envelope {
    type Value = (Id, Request);

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a request object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self::Value, A::Error> {
        let (mut version, mut id, mut request) = (Text::default(), Id::Null, None);
        let mut seen = [false; 4];
        while let Some(field) = map.next_key::<Field>()? {
            if std::mem::replace(&mut seen[field as usize], true) {
                return Err(de::Error::duplicate_field(
                    ["jsonrpc", "id", "method", "params"][field as usize],
                ));
            }
            match field {
                Field::Jsonrpc => version = map.next_value()?,
                Field::Id => id = map.next_value()?,
                Field::Method => self.method = Some(map.next_value()?),
                Field::Params => request = Some(map.next_value_seed(self.params()?)?),
            }
        }
        if version != JSONRPC_VERSION {
            return Err(de::Error::custom("a request needs `jsonrpc` to be \"2.0\""));
        }
        if id == Id::Null {
            return Err(de::Error::custom("a request needs an `id`"));
        }
        Ok((id, request.map_or_else(|| self.params()?.visit_none(), Ok)?))
    }
}

impl Envelope {
    fn params<E: de::Error>(&self) -> Result<Params<'_>, E> {
        self.method.as_deref().map(Params).ok_or_else(|| E::missing_field("method"))
    }
}

/// The parameters of the named method. None at all count as an empty object.
struct Params<'a>(&'a str);

impl<'de> DeserializeSeed<'de> for Params<'_> {
    type Value = Request;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Request, D::Error> {
        input.deserialize_option(self)
    }
}

impl<'de> Visitor<'de> for Params<'_> {
    type Value = Request;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("named parameters")
    }

    fn visit_none<E: de::Error>(self) -> Result<Request, E> {
        let empty = MapDeserializer::<_, de::value::Error>::new(std::iter::empty::<(&str, &str)>());
        self.visit_some(empty).map_err(E::custom)
    }

    fn visit_some<D: Deserializer<'de>>(self, input: D) -> Result<Request, D::Error> {
        Request::read(self.0, input)?.ok_or_else(|| de::Error::custom("no such method"))
    }
}
