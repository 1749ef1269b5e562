//! How much memory this process can have.

use std::fs;
use std::path::Path;

/// The machine's memory, or the lowest limit of this process's cgroups, of either version.
pub fn usable_bytes() -> u64 {
    let machine = nix::sys::sysinfo::sysinfo().map_or(u64::MAX, |machine| machine.ram_total());
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit(&cgroups, Path::new("/sys/fs/cgroup")).map_or(machine, |limit| limit.min(machine))
}

fn cgroup_limit(cgroups: &str, mount: &Path) -> Option<u64> {
    let limit = |line: &str| {
        let (root, file, path) = match line.split_once(':')?.1.split_once(":/")? {
            ("", path) => (mount.into(), "memory.max", path),
            ("memory", path) => (mount.join("memory"), "memory.limit_in_bytes", path),
            _ => return None,
        };
        let read = |cgroup| fs::read_to_string(root.join(cgroup).join(file)).ok()?.trim().parse().ok();
        Path::new(path).ancestors().filter_map(read).min()
    };
    cgroups.lines().filter_map(limit).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_the_process_counts() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("a/b/memory.max", "max\n"),
            ("a/memory.max", "700\n"),
            ("memory/memory.limit_in_bytes", "900\n"),
        ] {
            let path = mount.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, limit)).unwrap();
        }
        assert_eq!(cgroup_limit("0::/a/b\n", mount.path()), Some(700));
        assert_eq!(cgroup_limit("4:memory:/docker/1\n3:cpu:/a\n", mount.path()), Some(900));
        assert_eq!(cgroup_limit("0::/\n", mount.path()), None);
    }
}
