//! Another process, held so that a reused pid is never taken for it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use nix::sys::socket::{getsockopt, sockopt};
use nix::time::{ClockId, clock_gettime};
use procfs::process::{Stat, Status};
use procfs::{FromRead, ProcessCGroups};

/// The unit of start times in `/proc`, on every architecture that Rust supports.
const MILLISECONDS_PER_TICK: u128 = 10;

/// A process or thread. The number alone can be reused; with the start time it is unique until the next boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task {
    pub id: u32,
    pub started: u64,
}

impl Task {
    fn read(id: u32, directory: &str) -> io::Result<Task> {
        Ok(Task { id, started: read::<Stat>(&format!("{directory}/stat"))?.starttime })
    }
}

/// The present moment, in the unit of [`Task::started`].
pub fn ticks_since_boot() -> u64 {
    let uptime = clock_gettime(ClockId::CLOCK_BOOTTIME).map(std::time::Duration::from).unwrap_or_default();
    u64::try_from(uptime.as_millis() / MILLISECONDS_PER_TICK).unwrap_or(u64::MAX)
}

/// Names the boot and the pid namespace in which a [`Task`] has its meaning.
pub fn pid_space() -> io::Result<String> {
    // A `/proc` of an outer namespace lists this process under several numbers, and strangers under ours.
    if status("/proc/self")?.nspid.is_some_and(|numbers| numbers.len() > 1) {
        return Err(io::Error::other("/proc belongs to another pid namespace"));
    }
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    Ok(format!("{} {}", boot.trim(), fs::metadata("/proc/self/ns/pid")?.ino()))
}

/// What the kernel knows of the process that made a connection.
#[derive(Debug)]
pub struct Peer {
    pid: u32,
    uid: u32,
    /// Since Linux 6.5.
    pidfd: Option<OwnedFd>,
    accepted: u64,
}

impl Peer {
    /// `accepted` is [`ticks_since_boot`] as it was when the connection was accepted.
    pub fn of(socket: BorrowedFd, accepted: u64) -> io::Result<Peer> {
        let credentials = getsockopt(&socket, sockopt::PeerCredentials)?;
        let pidfd = match getsockopt(&socket, sockopt::PeerPidfd) {
            Err(nix::Error::ENOPROTOOPT) => None,
            Err(nix::Error::EINVAL | nix::Error::ESRCH) => return Err(gone()),
            other => Some(other?),
        };
        Ok(Peer { pid: credentials.pid().unsigned_abs(), uid: credentials.uid(), pidfd, accepted })
    }

    pub fn process(self) -> io::Result<Process> {
        if self.pid == 0 {
            return Err(io::Error::other("it is outside the daemon's pid namespace"));
        }
        if let Some(pidfd) = self.pidfd {
            return Process::with(self.pid, pidfd);
        }
        // An older kernel gives only a number, which a bystander may have inherited since.
        let process = Process::open(self.pid)?;
        let Status { ruid, euid, suid, fuid, .. } = status(&process.directory())?;
        let could_connect =
            [ruid, euid, suid, fuid].contains(&self.uid) && process.task.started <= self.accepted;
        if could_connect && process.is_alive() { Ok(process) } else { Err(gone()) }
    }
}

/// Its descriptor becomes readable when it ends.
#[derive(Debug)]
pub struct Process {
    task: Task,
    pidfd: OwnedFd,
}

impl Process {
    /// Finds a process again. `None` if it has ended, whoever has its pid now.
    pub fn find(task: Task) -> io::Result<Option<Process>> {
        match Process::open(task.id) {
            Ok(process) => Ok((process.task == task).then_some(process)),
            // EINVAL: the number is a thread's now.
            Err(error) if is_gone(&error) || error.raw_os_error() == Some(libc::EINVAL) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Whichever has that pid just now.
    pub fn open(pid: u32) -> io::Result<Process> {
        Process::with(pid, pidfd_open(pid)?)
    }

    fn with(pid: u32, pidfd: OwnedFd) -> io::Result<Process> {
        let process = Process { task: Task::read(pid, &format!("/proc/{pid}"))?, pidfd };
        // Alive after the read, so the read was about this process.
        if process.is_alive() { Ok(process) } else { Err(gone()) }
    }

    pub fn task(&self) -> Task {
        self.task
    }

    pub fn is_alive(&self) -> bool {
        poll(&mut [PollFd::new(self.pidfd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(0)
    }

    /// The ids of its threads.
    pub fn threads(&self) -> io::Result<Vec<u32>> {
        let entries = fs::read_dir(format!("{}/task", self.directory()))?;
        let ids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
        if self.is_alive() { Ok(ids) } else { Err(gone()) }
    }

    /// The thread that the process itself, in its own pid namespace, knows as `tid`.
    pub fn thread_known_as(&self, tid: u32) -> io::Result<Option<Task>> {
        let answers = |id: &u32| {
            status(&self.thread_directory(*id)).ok().and_then(|it| it.nspid?.pop()) == Some(tid.cast_signed())
        };
        let id = match Some(tid).filter(answers) {
            None => self.threads()?.into_iter().find(answers),
            same_namespace => same_namespace,
        };
        id.map(|id| Task::read(id, &self.thread_directory(id))).transpose()
    }

    pub fn has_thread(&self, thread: Task) -> bool {
        Task::read(thread.id, &self.thread_directory(thread.id)).is_ok_and(|it| it == thread)
            && self.is_alive()
    }

    /// Its own pid, its parent's, and so on upward.
    pub fn lineage(&self) -> impl Iterator<Item = u32> {
        lineage(self.task.id)
    }

    pub fn parent(&self) -> io::Result<Process> {
        let parent_id = || status(&self.directory()).map(|status| status.ppid.cast_unsigned());
        let pid = parent_id()?;
        let parent = Process::open(pid)?;
        // Still its parent, so the number has not passed to another process meanwhile.
        if parent_id()? == pid && self.is_alive() { Ok(parent) } else { Err(gone()) }
    }

    pub fn children(&self) -> impl Iterator<Item = Process> {
        self.children_with(|_| true)
    }

    /// Its children whose real and effective user is `uid`.
    pub fn children_of_user(&self, uid: u32) -> impl Iterator<Item = Process> {
        self.children_with(move |status| (status.ruid, status.euid) == (uid, uid))
    }

    fn children_with(&self, is_wanted: impl Fn(&Status) -> bool) -> impl Iterator<Item = Process> {
        children(self.task.id).filter_map(move |pid| {
            let child = Process::open(pid).ok()?;
            let status = status(&child.directory()).ok()?;
            let is_wanted = status.ppid.cast_unsigned() == self.task.id && is_wanted(&status);
            (is_wanted && child.is_alive() && self.is_alive()).then_some(child)
        })
    }

    /// It does nothing to a process that has ended, or that this one may not signal.
    pub fn signal(&self, signal: Signal) {
        let no_details = std::ptr::null::<libc::siginfo_t>();
        // SAFETY: the descriptor is open, and the only pointer is null, which the call allows.
        unsafe {
            libc::syscall(libc::SYS_pidfd_send_signal, self.pidfd.as_raw_fd(), signal as i32, no_details, 0)
        };
    }

    /// The NUMA nodes that its cpuset allows.
    pub fn allowed_nodes(&self) -> io::Result<Vec<usize>> {
        let ranges = status(&self.directory())?.mems_allowed_list.unwrap_or_default();
        Ok(ranges.into_iter().flat_map(|(first, last)| first as usize..=last as usize).collect())
    }

    /// Its cgroup v2 path, as `/user.slice/…`.
    pub fn cgroup(&self) -> io::Result<String> {
        // Not by `read`: a path that it had altered would name another cgroup.
        let cgroups = fs::read(format!("{}/cgroup", self.directory()))?;
        let cgroups = ProcessCGroups::from_read(&*cgroups).map_err(io::Error::other)?;
        cgroups
            .into_iter()
            .find_map(|it| (it.hierarchy == 0).then_some(it.pathname))
            .ok_or(io::Error::other("it is in no cgroup v2"))
    }

    /// Whether it has another root directory, or pid, cgroup or user namespace, than this process.
    pub fn is_in_container(&self) -> io::Result<bool> {
        let identity = |path: String| fs::metadata(path).map(|file| (file.dev(), file.ino()));
        for part in ["root", "ns/pid", "ns/cgroup", "ns/user"] {
            if identity(format!("{}/{part}", self.directory()))? != identity(format!("/proc/self/{part}"))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn directory(&self) -> String {
        format!("/proc/{}", self.task.id)
    }

    fn thread_directory(&self, id: u32) -> String {
        format!("/proc/{}/task/{id}", self.task.id)
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

/// Whether the process that had `pid` at the moment `seen`, in [`ticks_since_boot`], is known to have ended.
pub fn has_ended(pid: u32, seen: u64) -> bool {
    match pidfd_open(pid) {
        Ok(pidfd) => {
            Task::read(pid, &format!("/proc/{pid}")).is_ok_and(|task| task.started > seen)
                || !Process { task: Task { id: pid, started: seen }, pidfd }.is_alive()
        }
        // EINVAL: the number is a thread's now.
        Err(error) => is_gone(&error) || error.raw_os_error() == Some(libc::EINVAL),
    }
}

/// Whether a failure only says that a process or thread has ended.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ESRCH | libc::ENOENT))
}

fn gone() -> io::Error {
    io::Error::from_raw_os_error(libc::ESRCH)
}

fn pidfd_open(pid: u32) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointer.
    let result = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
    let fd = i32::try_from(result).ok().filter(|&fd| fd >= 0).ok_or_else(io::Error::last_os_error)?;
    // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// A file of `/proc`. A process chooses its own name, which need not be UTF-8.
pub fn read<T: FromRead>(path: &str) -> io::Result<T> {
    T::from_read(String::from_utf8_lossy(&fs::read(path)?).as_bytes()).map_err(io::Error::other)
}

fn status(directory: &str) -> io::Result<Status> {
    read(&format!("{directory}/status"))
}

/// `pid`, its parent's, and so on upward.
pub fn lineage(pid: u32) -> impl Iterator<Item = u32> {
    const DEPTH_MAX: usize = 64;
    let parent =
        |pid: &u32| Some(status(&format!("/proc/{pid}")).ok()?.ppid.cast_unsigned()).filter(|&pid| pid > 0);
    std::iter::successors(Some(pid), parent).take(DEPTH_MAX)
}

/// The children of all its threads. Zombies count.
pub fn children(pid: u32) -> impl Iterator<Item = u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    lists.flat_map(|list| list.split_whitespace().filter_map(|id| id.parse().ok()).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    fn old_kernel_peer(pid: u32, uid: u32, accepted: u64) -> io::Result<Process> {
        Peer { pid, uid, pidfd: None, accepted }.process()
    }

    #[test]
    fn a_reused_pid_is_not_the_process() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let uid = nix::unistd::geteuid().as_raw();
        let process = old_kernel_peer(child.id(), uid, ticks_since_boot()).unwrap();
        let task = process.task();
        assert_eq!(process.lineage().nth(1), Some(std::process::id()));

        assert!(old_kernel_peer(task.id, uid, task.started - 1).is_err(), "it began after the connection");
        assert!(old_kernel_peer(task.id, uid + 1, task.started).is_err(), "it is another user's");
        assert!(old_kernel_peer(0, uid, task.started).is_err());
        assert!(Process::find(Task { started: task.started - 1, ..task }).unwrap().is_none());
        assert!(Process::find(task).unwrap().is_some());

        child.wait().unwrap();
        assert!(!process.is_alive() && Process::find(task).unwrap().is_none());
    }

    #[test]
    fn a_thread_is_found_whatever_it_calls_itself() {
        let own = old_kernel_peer(std::process::id(), nix::unistd::geteuid().as_raw(), u64::MAX).unwrap();
        let tid = nix::unistd::gettid().as_raw().cast_unsigned();
        for name in [c"\xff) 1 (\nUid: x", c""] {
            nix::sys::prctl::set_name(name).unwrap();
            assert_eq!(own.thread_known_as(tid).unwrap().map(|thread| thread.id), Some(tid));
        }
    }
}
