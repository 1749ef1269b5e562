//! The registered flows, as plain data.

use std::collections::BTreeMap;

use crate::protocol::Text;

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

pub type Roster = BTreeMap<Text, Member>;
