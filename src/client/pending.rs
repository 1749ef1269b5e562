use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::connection::{Connection, Encode, OnLoss};
use super::{CommitKey, Encoding, Error};
use crate::protocol::wire;

/// A request that has been sent. Send any number before waiting, and wait in any order.
///
/// Dropping it does not cancel the request, but it is then not resent after a lost connection.
#[derive(Debug)]
#[must_use = "the request may fail, and only `wait` tells"]
pub struct Pending<T> {
    connection: Arc<Connection>,
    id: u64,
    /// The key that is in doubt if no reply comes.
    commit: Option<CommitKey>,
    decode: fn(Encoding, &[u8]) -> Result<T, Error>,
}

impl<T> Pending<T> {
    pub(super) fn send(connection: &Arc<Connection>, encode: Encode, on_loss: OnLoss) -> Result<Self, Error>
    where
        T: DeserializeOwned,
    {
        let id = connection.send(encode, on_loss)?;
        Ok(Self { connection: Arc::clone(connection), id, commit: None, decode })
    }

    pub(super) fn committing(mut self, key: CommitKey) -> Self {
        self.commit = Some(key);
        self
    }

    /// Blocks until the reply is here.
    pub fn wait(self) -> Result<T, Error> {
        let reply = self.connection.take_reply(self.id);
        let result = reply.and_then(|reply| (self.decode)(self.connection.options.encoding, &reply));
        result.map_err(|error| match (error, &self.commit) {
            (Error::Disconnected { cause } | Error::Protocol { cause }, Some(key)) => {
                Error::in_doubt(key, cause)
            }
            (error, _) => error,
        })
    }

    /// Waits at most `timeout` for the reply, unless it has to reconnect. True if [`wait`](Self::wait) would
    /// now return at once.
    pub fn is_ready_within(&self, timeout: Duration) -> bool {
        self.connection.ends_within(self.id, timeout)
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.connection.forget(self.id);
    }
}

fn decode<T: DeserializeOwned>(encoding: Encoding, reply: &[u8]) -> Result<T, Error> {
    let (_, answer) = wire::decode_reply(encoding, reply).map_err(|cause| Error::Protocol { cause })?;
    answer.map_err(Error::refused)
}
