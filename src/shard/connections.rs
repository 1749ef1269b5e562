//! A shard's connections, and the memory that they hold together.

use std::collections::BTreeSet;

use hashbrown::HashMap;
use kernel_iface::engine::Operation;
use protocol::Answer;
use smpdc_core::{Call, ConnectionId};
use tracing::warn;

use crate::connection::Connection;
use crate::env::Env;
use crate::reply_to::ReplyTo;

/// Past this, the connection that holds the most is cut off.
const HELD_BYTES_MAX: usize = 1 << 30;
/// Past this, windows shrink, so that clients which merely pipeline are slowed and never cut off.
const CROWDED_BYTES: usize = HELD_BYTES_MAX / 4;
/// Once a turn has encoded this much of the replies that had to wait, the rest wait for the next.
const TURN_ENCODED_BYTES: usize = 4 << 20;
/// How often a connection that is not being read is checked for a client that has gone.
const HANGUP_CHECK_MS: u64 = 100;

struct Entry {
    connection: Box<Connection>,
    is_active: bool,
    /// As counted in the total.
    held_bytes: usize,
}

#[derive(Default)]
pub struct Connections {
    shard: usize,
    /// For connections that live on other shards.
    pub foreign_answers: Vec<(ReplyTo, Answer)>,
    entries: HashMap<ConnectionId, Entry>,
    /// Those to which something has happened in this turn. It may name some that have gone.
    active: Vec<ConnectionId>,
    unwatched: BTreeSet<ConnectionId>,
    next_check_ms: u64,
    held_bytes: usize,
}

impl Connections {
    pub fn of_shard(shard: usize) -> Self {
        Self { shard, ..Self::default() }
    }

    pub fn insert(&mut self, connection: Box<Connection>) {
        let id = connection.caller.connection;
        self.entries.insert(id, Entry { connection, is_active: true, held_bytes: 0 });
        self.active.push(id);
    }

    pub fn remove(&mut self, id: ConnectionId) -> Option<Box<Connection>> {
        let entry = self.entries.remove(&id)?;
        self.unwatched.remove(&id);
        self.held_bytes -= entry.held_bytes;
        Some(entry.connection)
    }

    /// Gives a connection for changing, and makes it active.
    pub fn touch(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        let entry = self.entries.get_mut(&id)?;
        if !std::mem::replace(&mut entry.is_active, true) {
            self.active.push(id);
        }
        entry.connection.is_crowded = self.held_bytes > CROWDED_BYTES;
        Some(&mut entry.connection)
    }

    /// Lets promoted standbys go on, and has fenced instances cut off.
    pub fn follow_instances(&mut self) {
        let ids: Vec<_> = self.entries.keys().copied().collect();
        self.follow_instances_of(ids);
    }

    fn follow_instances_of(&mut self, ids: Vec<ConnectionId>) {
        for id in ids {
            if self.entries.get_mut(&id).is_some_and(|entry| entry.connection.follow_instance()) {
                self.touch(id);
            }
        }
    }

    pub fn get(&self, id: ConnectionId) -> Option<&Connection> {
        self.entries.get(&id).map(|entry| &*entry.connection)
    }

    pub fn active(&self) -> &[ConnectionId] {
        &self.active
    }

    /// Puts the active one at `from` at the earlier place `to`.
    pub fn move_up(&mut self, from: usize, to: usize) {
        self.active[to..=from].rotate_right(1);
    }

    /// The first `count` of the active ones have had their turn.
    pub fn send_to_back(&mut self, count: usize) {
        self.active.rotate_left(count);
    }

    /// Sends an answer to a connection that lives on shard `home`.
    pub fn deliver(&mut self, home: usize, call: Call, answer: Answer) {
        if home != self.shard {
            self.foreign_answers.push((ReplyTo::new(home, call), answer));
        } else if let Some(connection) = self.touch(call.connection) {
            connection.respond(call, answer.into());
        }
    }

    /// Starts the I/O of the active connections, and returns those that must be closed. With `reads`, one that
    /// has more requests stays active.
    pub fn flush(&mut self, reads: bool, env: &mut Env) -> Vec<ConnectionId> {
        let (mut spent, mut encoded_bytes) = (Vec::new(), 0);
        self.active.retain(|id| {
            let Some(Entry { connection, is_active, held_bytes }) = self.entries.get_mut(id) else {
                return false;
            };
            if encoded_bytes < TURN_ENCODED_BYTES {
                encoded_bytes += connection.encode_backlog();
            }
            if connection.is_overflowing() {
                warn!(uid = connection.caller.uid, "cut off a client that does not read its replies");
            }
            if connection.is_overflowing() || connection.is_finished() {
                spent.push(*id);
                return false;
            }
            connection.operations().for_each(|operation: Operation| env.start(id.0, operation));
            if connection.is_unwatched() {
                self.unwatched.insert(*id);
            }
            self.held_bytes -= std::mem::replace(held_bytes, connection.held_bytes());
            self.held_bytes += *held_bytes;
            *is_active = connection.can_encode_backlog() || (reads && connection.may_have_request());
            *is_active
        });
        spent.extend(self.greediest_if_over_budget());
        if self.next_deadline_ms().is_some_and(|check_ms| check_ms <= env.now.monotonic_ms) {
            self.next_check_ms = env.now.monotonic_ms + HANGUP_CHECK_MS;
            self.unwatched.retain(|id| self.entries[id].connection.is_unwatched());
            spent.extend(self.unwatched.iter().filter(|id| self.entries[*id].connection.is_abandoned()));
            self.follow_instances_of(self.unwatched.iter().copied().collect());
        }
        spent
    }

    pub fn next_deadline_ms(&self) -> Option<u64> {
        (!self.unwatched.is_empty()).then_some(self.next_check_ms)
    }

    pub fn are_answered(&self) -> bool {
        self.entries.values().all(|entry| entry.connection.is_answered())
    }

    fn greediest_if_over_budget(&self) -> Option<ConnectionId> {
        if self.held_bytes <= HELD_BYTES_MAX {
            return None;
        }
        let (id, greediest) = self.entries.iter().max_by_key(|(_, entry)| entry.held_bytes)?;
        let (uid, bytes) = (greediest.connection.caller.uid, greediest.held_bytes);
        warn!(uid, bytes, "connections hold too much memory; cut off the one that holds the most");
        Some(*id)
    }
}
