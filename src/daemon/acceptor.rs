//! Accepts connections, as many as leave the store its descriptors, and deals them out to the shards.

use std::io::{self, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use kernel_iface::process::{lineage, ticks_since_boot};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{getsockopt, sockopt};
use protocol::wire::{Encoding, Id, encode_reply};
use protocol::{Error, ErrorKind};
use shard::{Budget, Caller, Connection, Event, Share};
use smpdc_core::{ConnectionId, Peer};
use tracing::warn;

use crate::shared::Shared;

const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);

pub struct Acceptor {
    shared: Arc<Shared>,
    /// Half of the process's descriptors.
    descriptors_max: u64,
    door: Mutex<Door>,
}

/// Nobody is admitted while it is held.
#[derive(Default)]
pub struct Door {
    pub accepted: u64,
    pub is_closed: bool,
    seats: Arc<Budget>,
}

impl Door {
    pub fn is_vacant(&self) -> bool {
        self.seats.used() == 0
    }
}

/// Takes all the descriptors that the process may have, and returns their number.
pub fn raise_descriptor_limit() -> io::Result<u64> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    Ok(hard)
}

impl Acceptor {
    pub fn new(shared: Arc<Shared>, descriptors_max: u64) -> Self {
        Self { shared, descriptors_max, door: Mutex::default() }
    }

    pub fn door(&self) -> MutexGuard<'_, Door> {
        self.door.lock().expect("a panic ends the process")
    }

    pub fn run(&self, listener: &UnixListener) {
        let mut is_failing = false;
        for socket in listener.incoming() {
            let admitted = socket.and_then(|socket| self.admit(socket));
            if let Err(error) = &admitted {
                if !is_failing {
                    warn!(%error, "cannot accept a connection");
                }
                thread::sleep(PAUSE_AFTER_ERROR);
            }
            is_failing = admitted.is_err();
        }
    }

    fn admit(&self, socket: UnixStream) -> io::Result<()> {
        let credentials = getsockopt(&socket, sockopt::PeerCredentials)?;
        let (uid, pid) = (credentials.uid(), credentials.pid().unsigned_abs());
        let peer =
            Peer { pid, accepted: ticks_since_boot(), carded_ancestor: self.carded_ancestor(uid, pid) };
        let instance = self.shared.instance_of(uid, pid);
        if instance.as_ref().is_some_and(|instance| instance.is_fenced()) {
            turn_away(
                &socket,
                ErrorKind::Denied.because("this process is fenced: its flow has passed to another"),
            );
            return Ok(());
        }
        let mut door = self.door();
        if door.is_closed {
            return Ok(());
        }
        let _seats = match self.seats_for(uid, &door.seats) {
            Ok(seats) => seats,
            Err(refusal) => {
                turn_away(&socket, refusal);
                return Ok(());
            }
        };
        door.accepted += 1;
        let (connection, socket) = (ConnectionId(door.accepted), Arc::new(socket));
        let caller = Caller { connection, uid, socket, peer, _seats };
        let shard =
            usize::try_from(door.accepted % self.shared.shards.len() as u64).expect("it is below a length");
        let connection = Connection::new(caller).within(instance);
        self.shared.shards[shard].send(Event::Adopt(Box::new(connection), None));
        Ok(())
    }

    /// Only users who have a flow with cards pay for the walk.
    fn carded_ancestor(&self, uid: u32, pid: u32) -> u32 {
        let stamps = &self.shared.roster().stamps;
        if stamps.contains_key(&pid) || !stamps.values().any(|stamp| stamp.uid == uid) {
            return 0;
        }
        lineage(pid).find(|ancestor| stamps.contains_key(ancestor)).unwrap_or(0)
    }

    fn seats_for(&self, uid: u32, seats: &Arc<Budget>) -> Result<[Share; 2], Error> {
        let (config, own) = (self.shared.config(), self.shared.sharded.users.connections.of(uid));
        let (limit, quota) =
            (self.descriptors_max.min(config.connections as u64), config.quota_of(uid).connections);
        if own.used() >= quota {
            return Err(ErrorKind::Limit.because(format_args!(
                "user {uid} has their {quota} connections (`quota.connections` in the config)"
            )));
        }
        if seats.used() >= limit {
            return Err(ErrorKind::Limit.because(format_args!(
                "the daemon has its {limit} connections (`connections` in the config, and half its limit on open files)"
            )));
        }
        Ok([seats.share(1), own.share(1)])
    }
}

/// In JSON, since the client has not said which encoding it speaks.
fn turn_away(mut socket: &UnixStream, error: Error) {
    let mut line = Vec::new();
    encode_reply(Encoding::Json, &Id::Null, &Err(error), &mut line);
    // A new socket has room for it, and a client that has gone needs no answer.
    _ = socket.write_all(&line);
}
