//! Protocol 1: requests, replies and limits, and their three encodings. `docs/protocol.md` is the reference.

#[macro_use]
mod params;
#[macro_use]
mod viewed;

mod across;
mod blobs;
mod branches;
mod buffers;
pub mod client;
mod commits;
mod decision;
mod domains;
mod effects;
mod error;
mod flows;
mod grants;
pub mod json;
mod latencies;
pub mod limits;
mod messages;
mod methods;
pub mod names;
mod owners;
mod page;
mod queues;
mod releases;
pub mod reserved;
mod rounds;
mod state;
mod supervision;
mod text;
mod traces;
mod value;
pub mod view;
pub mod wire;
mod writes;

pub use across::*;
pub use blobs::*;
pub use branches::*;
pub use buffers::*;
pub use commits::*;
pub use decision::*;
pub use domains::*;
pub use effects::*;
pub use error::{Error, ErrorKind};
pub use flows::*;
pub use grants::*;
pub use latencies::Latencies;
pub use limits::{SOURCES_MAX, Validate};
pub use messages::*;
pub use methods::*;
pub use names::FullName;
pub use owners::*;
pub use page::Page;
pub use params::Empty;
pub use queues::*;
pub use releases::*;
pub use rounds::*;
pub use state::*;
pub use supervision::*;
pub use text::Text;
pub use traces::*;
pub use value::{Value, ValueView};
pub use writes::{Change, ChangeView, Write, WriteView};

pub const PROTOCOL_VERSION: u32 = 1;
