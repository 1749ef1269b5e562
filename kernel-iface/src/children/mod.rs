//! Child processes that do not go on unseen after `smpdc` is stopped.
//!
//! A user's command that stands in for `smpdc` at a terminal runs in the [`foreground`]. One that `smpdc` feeds, and
//! may have to give up on, is a [`Group`]. A part of the daemon that runs in a process of its own is a [`Helper`].
//! A supervised flow's whole tree is under a [`Keeper`].
//! Only a daemon that a client starts goes on, [`in_own_session`].

mod detached;
mod foreground;
mod group;
mod helper;
mod keeper;
mod stop;

pub use detached::{disinherit, in_own_session};
pub use foreground::{Ended, foreground};
pub use group::{Group, on_stop_signals, signal_groups};
pub use helper::{Channel, Helper};
pub use keeper::{DAEMON_COMMAND, Fate, KEEPER_COMMAND, Keeper, is_daemon, keep, signal_tree};
