//! Processes whose keeper was killed before it could end them.

use std::{fs, io, process};

use kernel_iface::children::{is_daemon, signal_tree};
use kernel_iface::process::{Process, children, has_ended, lineage, pid_space};
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::Signal::SIGKILL;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

/// Every process of a flow inherits it, and so shows whose it is when all its elders are gone.
pub const MARK_VARIABLE: &str = "SMPDC_SUPERVISOR";

pub struct Orphans {
    own: Process,
    pid_space: String,
    /// A shell that became this process may have had children.
    stepchildren: Vec<u32>,
}

impl Orphans {
    /// From now on, what a killed keeper leaves becomes this process's.
    pub fn adopt() -> io::Result<Self> {
        set_child_subreaper(true)?;
        let stepchildren = children(process::id()).collect();
        Ok(Self { own: Process::open(process::id())?, pid_space: pid_space()?, stepchildren })
    }

    pub fn mark(&self, flow: &str) -> String {
        format!("{flow} {} {} {}", self.pid_space, self.own.task().id, self.own.task().started)
    }

    /// Kills the adopted ones, and says whether all have ended.
    pub fn kill(&self, is_keeper: impl Fn(u32) -> bool) -> bool {
        let mut has_any = false;
        for pid in
            children(self.own.task().id).filter(|pid| !is_keeper(*pid) && !self.stepchildren.contains(pid))
        {
            match Process::open(pid) {
                Ok(process) if is_daemon(&process) => continue,
                Ok(process) => signal_tree(&process, SIGKILL),
                Err(_) => _ = waitpid(Pid::from_raw(pid.cast_signed()), Some(WaitPidFlag::WNOHANG)),
            }
            has_any = true;
        }
        !has_any
    }

    /// Kills what these flows have left under an earlier supervisor that was killed along with its keepers.
    pub fn kill_leftovers(&self, flows: &[&str]) -> io::Result<()> {
        let is_leftover = |entry: &[u8]| -> Option<bool> {
            let mark = str::from_utf8(entry).ok()?.strip_prefix(MARK_VARIABLE)?.strip_prefix('=')?;
            let (_, rest) = mark.split_once(' ').filter(|(flow, _)| flows.contains(flow))?;
            let (pid, started) = rest.strip_prefix(&self.pid_space)?.trim_start().split_once(' ')?;
            Some(has_ended(pid.parse().ok()?, started.parse().ok()?))
        };
        let elders: Vec<_> = lineage(process::id()).collect();
        for entry in fs::read_dir("/proc")?.flatten() {
            let pid = entry.file_name().to_str().and_then(|name| name.parse().ok());
            let Some(Ok(process)) = pid.filter(|pid| !elders.contains(pid)).map(Process::open) else {
                continue;
            };
            let environment = fs::read(entry.path().join("environ")).unwrap_or_default();
            if environment.split(|&byte| byte == 0).any(|entry| is_leftover(entry) == Some(true)) {
                signal_tree(&process, SIGKILL);
            }
        }
        Ok(())
    }
}
