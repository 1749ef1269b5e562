//! cgroup v2 cpuset partitions: CPUs that the scheduler gives to one cgroup's processes and to no others.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, faccessat};

const ROOT: &str = "/sys/fs/cgroup";

/// A cgroup directly under the root, since a partition's parent must be a partition too.
#[derive(Debug)]
pub struct Partition {
    directory: PathBuf,
}

/// Whether this machine can have partitions, or why not.
pub fn supported() -> io::Result<()> {
    match fs::read_to_string(Path::new(ROOT).join("cgroup.controllers")) {
        Err(_) => Err(io::Error::other(format!("{ROOT} is not a cgroup v2 hierarchy"))),
        Ok(list) if list.split_whitespace().any(|controller| controller == "cpuset") => Ok(()),
        Ok(_) => Err(io::Error::other("cgroup v2 has no cpuset controller here")),
    }
}

/// Whether this process can make them, or why not.
pub fn permitted() -> io::Result<()> {
    supported()?;
    faccessat(nix::fcntl::AT_FDCWD, ROOT, AccessFlags::W_OK, nix::fcntl::AtFlags::AT_EACCESS)
        .map_err(|cause| io::Error::other(format!("no permission to write to {ROOT}: {cause}")))
}

impl Partition {
    /// `name` is one path component.
    pub fn named(name: &str) -> Partition {
        assert!(!name.contains('/') && !name.starts_with('.'));
        Partition { directory: Path::new(ROOT).join(name) }
    }

    /// Whether the kernel keeps its CPUs apart right now.
    pub fn is_valid(&self) -> bool {
        self.state().is_ok_and(|state| state == "root")
    }

    /// Makes it, with exactly `cpus`, written as `0-3,8`.
    pub fn reserve(&self, cpus: &str) -> io::Result<()> {
        write(&Path::new(ROOT).join("cgroup.subtree_control"), "+cpuset")?;
        fs::create_dir_all(&self.directory)?;
        // systemd turns off a controller that none of its units needs, unless a child has it turned on.
        self.write("cgroup.subtree_control", "+cpuset")?;
        self.write("cpuset.cpus", cpus)?;
        self.write("cpuset.cpus.partition", "root")?;
        // The write succeeds even where the kernel cannot keep the promise.
        match self.state()?.as_str() {
            "root" => Ok(()),
            state => Err(io::Error::other(format!("the kernel calls the partition {state:?}"))),
        }
    }

    /// Moves a process in, with all of its threads.
    pub fn admit(&self, pid: u32) -> io::Result<()> {
        // 0 would move this process.
        assert!(pid > 0);
        self.write("cgroup.procs", &pid.to_string())
    }

    /// Gives the CPUs back to the machine, and its processes back to the cgroup `home`.
    pub fn dissolve(&self, home: &str) -> io::Result<()> {
        const PASSES_MAX: usize = 16;
        if !self.directory.exists() {
            return Ok(());
        }
        if self.state().is_ok() {
            self.write("cpuset.cpus.partition", "member")?;
        }
        let home = Path::new(ROOT).join(home.trim_start_matches('/'));
        // Members may fork while they are moved.
        for _ in 0..PASSES_MAX {
            let members = fs::read_to_string(self.directory.join("cgroup.procs"))?;
            if members.is_empty() {
                break;
            }
            // systemd removes a scope once it is empty.
            fs::create_dir_all(&home)?;
            for pid in members.lines().filter(|&pid| pid != "0") {
                // One that has ended is no loss, and one that stays makes the removal fail.
                let _ = write(&home.join("cgroup.procs"), pid);
            }
        }
        fs::remove_dir(&self.directory)
    }

    fn state(&self) -> io::Result<String> {
        Ok(fs::read_to_string(self.directory.join("cpuset.cpus.partition"))?.trim().into())
    }

    fn write(&self, file: &str, text: &str) -> io::Result<()> {
        write(&self.directory.join(file), text)
    }
}

fn write(path: &Path, text: &str) -> io::Result<()> {
    let written =
        fs::File::options().write(true).open(path).and_then(|mut file| file.write_all(text.as_bytes()));
    written.map_err(|cause| io::Error::new(cause.kind(), format!("{}: {cause}", path.display())))
}
