//! Clients' connections.

mod client;
mod input;
mod instance;
mod output;
pub mod users;

pub use client::{Caller, Connection};
pub use instance::Instance;
pub use output::Response;
