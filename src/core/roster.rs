//! The registered flows, as plain data.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

use protocol::ErrorKind::Denied;
use protocol::names::Scope;
use protocol::{Error, FullName, Text};

use crate::call::Call;
use crate::format::{Holder, PidSpace};

/// A process or thread: its number, and when it started, in the kernel's ticks since boot.
pub type Task = (u32, u64);

/// Who holds a flow's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Member {
    pub generation: u64,
    pub uid: u32,
    pub process: Task,
    pub thread: Option<Task>,
}

/// The cards that a process runs under.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stamp {
    pub uid: u32,
    pub started: u64,
    pub fingerprint: Text,
}

/// The flows by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Roster {
    pub members: BTreeMap<FullName, Member>,
    /// By process id.
    pub stamps: BTreeMap<u32, Stamp>,
    pub daemon_user: u32,
    /// The daemon's own, if it can tell processes apart.
    pub pid_space: Option<PidSpace>,
}

impl Roster {
    /// The name only says which of its flows the caller means. A process that began after the connection merely
    /// has the number of the one that made it.
    pub fn own_flow(&self, call: &Call, spelling: &str) -> Result<(FullName, Member), Error> {
        let is_caller = |Member { uid, process: (pid, started), .. }: &Member| {
            (*uid, *pid) == (call.uid, call.peer.pid) && *started <= call.peer.accepted
        };
        let flow = FullName::parse(spelling, call.uid);
        let member = self.get(&flow).copied().filter(is_caller).ok_or_else(|| {
            Denied.because(format_args!(
                "the process that made this connection does not hold flow {spelling:?}"
            ))
        })?;
        Ok((flow, member))
    }

    /// Of the cards that the caller, or else one of its ancestors, registered.
    pub fn fingerprint_of(&self, call: &Call) -> Option<Text> {
        let stamp =
            |pid| self.stamps.get(&pid).filter(|it| it.uid == call.uid && it.started <= call.peer.accepted);
        stamp(call.peer.pid).or_else(|| stamp(call.peer.carded_ancestor)).map(|it| it.fingerprint.clone())
    }

    pub fn holder(&self, call: &Call) -> Option<Holder> {
        self.pid_space.map(|space| Holder { space, pid: call.peer.pid, seen: call.peer.accepted })
    }

    /// The flow that `spelling` means to `caller`.
    pub fn resolve(&self, caller: u32, spelling: &str) -> FullName {
        self.scope(caller).resolve(spelling, |flow| self.contains_key(flow))
    }

    pub fn scope(&self, caller: u32) -> Scope {
        Scope { caller, daemon_user: self.daemon_user }
    }
}

impl FromIterator<(FullName, Member)> for Roster {
    fn from_iter<I: IntoIterator<Item = (FullName, Member)>>(members: I) -> Self {
        Self { members: members.into_iter().collect(), ..Self::default() }
    }
}

impl Deref for Roster {
    type Target = BTreeMap<FullName, Member>;

    fn deref(&self) -> &Self::Target {
        &self.members
    }
}

impl DerefMut for Roster {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.members
    }
}
