//! Joins the built-in delivery workers to the shards, each as one more connection.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::budget::Budget;
use super::connection::{Caller, Connection};
use super::control::Control;
use super::mailbox::{Mailbox, Message};
use crate::client::{Dialer, Options};
use crate::domain::{ConnectionId, Peer};

/// Counts down, and the acceptor up.
static NEXT_CONNECTION: AtomicU64 = AtomicU64::new(u64::MAX);

impl Control {
    /// After the config has changed.
    pub(super) fn configure_couriers(&mut self) {
        self.couriers.configure(&self.shared.config().targets);
        self.assign_couriers();
    }

    /// After the set of domains has changed.
    pub(super) fn assign_couriers(&mut self) {
        let options_of = |uid| Options::new().dialer(Inside { shard: self.shared.shards[0].clone(), uid });
        self.couriers.assign(|domain| self.registry.creator_of(domain), options_of);
    }
}

/// A connection with the rights of a domain's creator. It moves to that domain's shard with its first claim.
struct Inside {
    shard: Mailbox,
    uid: u32,
}

impl Dialer for Inside {
    fn dial(&self) -> io::Result<UnixStream> {
        let (near, far) = UnixStream::pair()?;
        let caller = Caller {
            connection: ConnectionId(NEXT_CONNECTION.fetch_sub(1, Relaxed)),
            uid: self.uid,
            socket: Arc::new(far),
            peer: Peer::default(),
            // The config bounds these, so that clients cannot crowd them out.
            _seats: std::array::from_fn(|_| Arc::<Budget>::default().share(0)),
        };
        self.shard.send(Message::Adopt(Box::new(Connection::new(caller)), None));
        Ok(near)
    }
}

impl std::fmt::Debug for Inside {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "inside the daemon, as user {}", self.uid)
    }
}
