//! A command with all that it ever starts, under a process that adopts the orphans and outlives them all.
//!
//! A process group would not do: torchrun's ranks, for one, leave it. The keeper is this very binary under a hidden
//! command. It has its orders from signals, so that the kernel can give the last one when the supervisor is killed.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Child, ChildStderr, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::OnceLock;
use std::{fs, io};

use nix::sys::prctl::{set_child_subreaper, set_name, set_pdeathsig};
use nix::sys::resource::Resource::RLIMIT_NOFILE;
use nix::sys::resource::{getrlimit, rlim_t, setrlimit};
use nix::sys::signal::Signal::{self, SIGCHLD, SIGCONT, SIGKILL, SIGTERM, SIGUSR1};
use serde::{Deserialize, Serialize};
use signal_hook::iterator::Signals;

use super::detached::in_own_session;
use super::helper::Channel;
use crate::process::{Process, children};
use crate::signals::die_with_parent;

pub const KEEPER_COMMAND: &str = "keep";
/// A daemon that a command starts for a folder serves others too, and is no part of its tree.
pub const DAEMON_COMMAND: &str = "serve-folder";
const FINISH: Signal = SIGTERM;
const KILL: Signal = SIGUSR1;

/// What has become of the command's own process.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fate {
    Stopped,
    Continued,
    Exited(i32),
    Killed(i32),
}

/// The supervisor's hold on a keeper.
pub struct Keeper {
    child: Child,
    process: Process,
}

impl Keeper {
    /// What [`spawn`](Self::spawn) takes. The command inherits its environment, directory and output.
    pub fn command() -> Command {
        let mut command = Command::new("/proc/self/exe");
        in_own_session(command.arg0("smpdc").arg(KEEPER_COMMAND));
        command
    }

    /// Runs this very binary with `arguments`, until the calling thread ends at the latest. The channel brings each
    /// [`Fate`], and closes once the whole tree has ended.
    pub fn spawn(
        mut command: Command,
        arguments: &[OsString],
        input: Option<BorrowedFd>,
    ) -> io::Result<(Self, Channel)> {
        // A supervisor needs many descriptors. The command gets the usual limit, on which `select` relies.
        static USUAL_LIMITS: OnceLock<(rlim_t, rlim_t)> = OnceLock::new();
        let current = getrlimit(RLIMIT_NOFILE)?;
        let limits = *USUAL_LIMITS.get_or_init(|| current);
        setrlimit(RLIMIT_NOFILE, limits.1, limits.1)?;
        let (channel, far) = Channel::pair()?;
        let mut child = command.stdin(far).spawn()?;
        drop(command);
        let started = Process::open(child.id())
            .and_then(|process| channel.send(&(process::id(), limits, arguments), input).map(|()| process));
        match started {
            Ok(process) => Ok((Self { child, process }, channel)),
            Err(error) => child.kill().and_then(|()| child.wait()).and(Err(error)),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn take_output(&mut self) -> Option<(ChildStdout, ChildStderr)> {
        self.child.stdout.take().zip(self.child.stderr.take())
    }

    /// Sends SIGTERM to the command, and then to each process that it leaves behind.
    pub fn finish(&self) {
        [FINISH, SIGCONT].into_iter().for_each(|signal| self.process.signal(signal));
    }

    pub fn kill(&self) {
        [KILL, SIGCONT].into_iter().for_each(|signal| self.process.signal(signal));
    }

    /// For one whose channel has closed. False if it was killed, and so may have left its tree to the supervisor.
    pub fn reap(&mut self) -> bool {
        self.child.wait().is_ok_and(|status| status.success())
    }
}

/// The keeper's whole life.
pub fn keep() -> io::Result<()> {
    set_name(c"smpdc-keeper")?;
    let mut signals = Signals::new([SIGCHLD, FINISH, KILL].map(|signal| signal as i32))?;
    set_child_subreaper(true)?;
    set_pdeathsig(KILL)?;
    let (own, channel) =
        (Process::open(process::id())?, Channel::from(io::stdin().as_fd().try_clone_to_owned()?));
    let Some(((supervisor, (soft, hard), arguments), input)) =
        channel.receive::<(u32, _, Vec<OsString>)>()?
    else {
        return Ok(());
    };
    if std::os::unix::process::parent_id() != supervisor {
        return Ok(());
    }
    setrlimit(RLIMIT_NOFILE, soft, hard)?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("smpdc").args(arguments).stdin(input.map_or_else(Stdio::null, Stdio::from));
    // In a group of its own, so that a script's `kill 0` spares its keeper.
    let pid = die_with_parent(command.process_group(0)).spawn()?.id();
    drop(command);

    let (mut is_running, mut is_asked, mut is_doomed, mut told) = (true, false, false, HashSet::new());
    loop {
        for signal in signals.wait() {
            is_asked |= signal == FINISH as i32;
            is_doomed |= signal == KILL as i32;
        }
        while let Some((changed, fate)) = next_change() {
            if is_running && changed == pid {
                // With no supervisor to hear it, `KILL` is on its way.
                _ = channel.send(&fate, None);
                is_running = matches!(fate, Fate::Stopped | Fate::Continued);
                is_doomed |= !is_running && !is_asked && fate != Fate::Exited(0);
            }
        }
        let mut is_any_left = is_running;
        for child in own.children().filter(|child| !is_daemon(child)) {
            is_any_left = true;
            let is_due = !is_running || (is_asked && child.task().id == pid);
            if is_doomed {
                signal_tree(&child, SIGKILL);
            } else if is_due && told.insert(child.task().id) {
                child.signal(SIGTERM);
                signal_tree(&child, SIGCONT);
            }
        }
        // One that has just ended was not listed, and may have left orphans. Its SIGCHLD is still to come.
        if !is_any_left
            && children(own.task().id).all(|pid| Process::open(pid).is_ok_and(|it| is_daemon(&it)))
        {
            return Ok(());
        }
    }
}

fn next_change() -> Option<(u32, Fate)> {
    let mut raw = 0;
    // SAFETY: it writes one integer, which outlives the call. nix's wrapper would lose a death by a real-time signal.
    let pid = unsafe { libc::waitpid(-1, &raw mut raw, libc::WNOHANG | libc::WUNTRACED | libc::WCONTINUED) };
    let status = ExitStatus::from_raw(raw);
    let other = if status.continued() { Fate::Continued } else { Fate::Stopped };
    let fate = status.code().map(Fate::Exited).or(status.signal().map(Fate::Killed)).unwrap_or(other);
    (pid > 0).then_some((pid.cast_unsigned(), fate))
}

/// Parents first, so that none starts a child again.
pub fn signal_tree(root: &Process, signal: Signal) {
    if is_daemon(root) {
        return;
    }
    let children: Vec<_> = root.children().map(|child| child.task()).collect();
    root.signal(signal);
    let found = children.into_iter().filter_map(|task| Process::find(task).ok().flatten());
    found.for_each(|child| signal_tree(&child, signal));
}

pub fn is_daemon(process: &Process) -> bool {
    let arguments = fs::read(format!("/proc/{}/cmdline", process.task().id)).unwrap_or_default();
    arguments.split(|&byte| byte == 0).nth(1) == Some(DAEMON_COMMAND.as_bytes())
}
