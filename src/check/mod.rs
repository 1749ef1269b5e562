//! Evidence for the guarantees, taken from the code that serves them. `docs/evidence.md` is the guide.

pub mod disk;
pub mod model;
pub mod simulation;

use serde::Serialize;
use serde_json::Value as Json;

use crate::domain::{Call, ConnectionId, Peer, ROOT_UID};
use crate::protocol::wire::Id;

fn call(connection: u64, id: u64) -> Call {
    let (connection, id) = (ConnectionId(connection), Id::Number(id));
    Call { connection, uid: ROOT_UID, peer: Peer::default(), id, request_bytes: 0 }
}

/// As JSON for a trace, with long texts cut short.
fn brief(message: &impl Serialize) -> String {
    fn shorten(json: &mut Json) {
        const KEPT: usize = 8;
        match json {
            Json::String(text) if text.len() > 3 * KEPT && !text.contains(' ') => {
                *text = format!("{}…", &text[..text.floor_char_boundary(KEPT)]);
            }
            Json::Array(items) => items.iter_mut().for_each(shorten),
            Json::Object(fields) => fields.values_mut().for_each(shorten),
            _ => {}
        }
    }
    let mut json = serde_json::json!(message);
    shorten(&mut json);
    json.to_string()
}
