//! All that a domain's records build.

mod finished;
mod image;
mod import;
mod outbox;
mod queues;
mod roles;
mod state;
mod successor;
mod ties;

pub use image::Image;
pub use import::Import;
pub use outbox::Outbox;
pub use roles::Roles;
pub use state::DurableState;
pub use successor::Marks;
