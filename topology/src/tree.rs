//! A machine as a tree of packages, nodes, L3 groups and cores: the shape of its text, JSON and picture.

use std::fmt;

use serde::Serialize;

use crate::cpu_list::{CpuList, ascending};
use crate::machine::{Core, Disk, Gpu, Machine, NumaNode};

/// How many of each thing are allowed; 0 for what the machine does not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Summary {
    pub packages: usize,
    pub numa_nodes: usize,
    pub l3_groups: usize,
    pub cores: usize,
    pub cpus: usize,
}

/// Serializes as `smpdc topology --json` and displays as `smpdc topology`.
#[derive(Debug, Serialize)]
pub struct Tree<'a> {
    pub summary: Summary,
    pub(crate) packages: Vec<Package>,
    numa_nodes: &'a [NumaNode],
    gpus: &'a [Gpu],
    disks: &'a [Disk],
}

#[derive(Debug, Serialize)]
pub(crate) struct Package {
    package: Option<usize>,
    pub numa_nodes: Vec<Node>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Node {
    numa_node: usize,
    memory_bytes: u64,
    pub l3_groups: Vec<Group>,
}

/// An L3 group that spans nodes appears under each of them.
#[derive(Debug, Serialize)]
pub(crate) struct Group {
    l3_group: Option<usize>,
    bytes: Option<u64>,
    die: Option<usize>,
    pub cores: Vec<Leaf>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Leaf {
    pub cpus: Vec<usize>,
    pub kind: usize,
}

impl Machine {
    pub fn tree(&self) -> Tree<'_> {
        let group = |cores: &[Core]| Group {
            l3_group: cores[0].l3_group,
            bytes: cores[0].l3_group.map(|group| self.l3_groups[group].bytes),
            die: cores[0].die,
            cores: cores.iter().map(|core| Leaf { cpus: core.cpus.clone(), kind: core.kind }).collect(),
        };
        let node = |cores: &[Core]| Node {
            numa_node: self.numa_nodes[cores[0].node].number,
            memory_bytes: self.numa_nodes[cores[0].node].memory_bytes,
            l3_groups: cores.chunk_by(|a, b| (a.die, a.l3_group) == (b.die, b.l3_group)).map(group).collect(),
        };
        let package = |cores: &[Core]| Package {
            package: cores[0].package,
            numa_nodes: cores.chunk_by(|a, b| a.node == b.node).map(node).collect(),
        };
        let distinct = |part: fn(&Core) -> Option<usize>| ascending(self.cores.iter().filter_map(part)).len();
        Tree {
            summary: Summary {
                packages: distinct(|core| core.package),
                numa_nodes: self.numa_nodes.len(),
                l3_groups: distinct(|core| core.l3_group),
                cores: self.core_count(),
                cpus: self.cpus().len(),
            },
            packages: self.cores.chunk_by(|a, b| a.package == b.package).map(package).collect(),
            numa_nodes: &self.numa_nodes,
            gpus: &self.gpus,
            disks: &self.disks,
        }
    }
}

impl Package {
    pub fn title(&self) -> String {
        self.package.map_or("Machine".into(), |number| format!("Package {number}"))
    }
}

impl Node {
    pub fn title(&self) -> String {
        format!("NUMA node {}{}", self.numa_node, size(self.memory_bytes))
    }

    pub fn cpus(&self) -> Vec<usize> {
        ascending(self.l3_groups.iter().flat_map(|group| &group.cores).flat_map(|core| core.cpus.clone()))
    }
}

impl Group {
    pub fn title(&self) -> String {
        let cache = self.l3_group.map_or("No L3".into(), |number| format!("L3 group {number}"));
        let die = self.die.map(|die| format!(", die {die}")).unwrap_or_default();
        format!("{cache}{}{die}", size(self.bytes.unwrap_or(0)))
    }
}

impl Gpu {
    pub(crate) fn title(&self) -> String {
        printable(&format!("GPU {} {}", self.pci, self.model.as_deref().unwrap_or("")))
    }
}

impl Disk {
    pub(crate) fn title(&self) -> String {
        printable(&format!("Disk {} {}", self.name, self.model.as_deref().unwrap_or("")))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            counted(self.packages, "package"),
            counted(self.numa_nodes, "NUMA node"),
            counted(self.l3_groups, "L3 group"),
            counted(self.cores, "core"),
            counted(self.cpus, "CPU"),
        ];
        f.write_str(&parts.join(", "))
    }
}

impl fmt::Display for Tree<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.summary)?;
        let hybrid = self.is_hybrid();
        for package in &self.packages {
            writeln!(f, "\n{}", package.title())?;
            for node in &package.numa_nodes {
                writeln!(f, "  {}", node.title())?;
                for group in &node.l3_groups {
                    writeln!(f, "    {}", group.title())?;
                    for cores in group.cores.chunk_by(|a, b| a.kind == b.kind) {
                        write_cores(f, cores, hybrid)?;
                    }
                }
            }
        }
        self.write_distances(f)?;
        if !(self.gpus.is_empty() && self.disks.is_empty()) {
            writeln!(f)?;
        }
        for gpu in self.gpus {
            let uuid = gpu.uuid.as_deref().map(|uuid| format!(" ({})", printable(uuid))).unwrap_or_default();
            writeln!(f, "{}{uuid}, near CPUs {}", gpu.title(), CpuList(&gpu.cpus))?;
        }
        self.disks.iter().try_for_each(|it| writeln!(f, "{}, near CPUs {}", it.title(), CpuList(&it.cpus)))
    }
}

impl Tree<'_> {
    fn is_hybrid(&self) -> bool {
        let groups = self.packages.iter().flat_map(|it| &it.numa_nodes).flat_map(|node| &node.l3_groups);
        groups.flat_map(|group| &group.cores).any(|core| core.kind > 0)
    }

    fn write_distances(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.numa_nodes.len() < 2 {
            return Ok(());
        }
        let columns = self.numa_nodes.iter().filter(|node| !node.distances.is_empty());
        match columns.map(|node| format!("{:>4}", node.number)).collect::<String>() {
            heads if heads.is_empty() => writeln!(f, "\nMemory")?,
            heads => writeln!(f, "\n{:<26}{heads}", "Memory and distances")?,
        }
        for node in self.numa_nodes {
            let title = format!("NUMA node {}{}", node.number, size(node.memory_bytes));
            let row: String = node.distances.iter().map(|distance| format!("{distance:>4}")).collect();
            writeln!(f, "  {}", format!("{title:<24}{row}").trim_end())?;
        }
        Ok(())
    }
}

/// Each core as its hardware threads, eight cores to a line.
fn write_cores(f: &mut fmt::Formatter<'_>, cores: &[Leaf], hybrid: bool) -> fmt::Result {
    let noun = match cores[0].kind {
        _ if !hybrid => "core",
        0 => "fast core",
        _ => "slower core",
    };
    let mut label = format!("{}:", counted(cores.len(), noun));
    for line in cores.chunks(8) {
        let threads: Vec<String> = line.iter().map(|core| format!("[{}]", CpuList(&core.cpus))).collect();
        writeln!(f, "      {label} {}", threads.join(" "))?;
        label = " ".repeat(label.len());
    }
    Ok(())
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// As a suffix to a title; nothing where the size is unknown.
fn size(bytes: u64) -> String {
    let (shift, unit) = match bytes {
        0 => return String::new(),
        1..0x10_0000 => (10, "KiB"),
        0x10_0000..0x1_0000_0000 => (20, "MiB"),
        _ => (30, "GiB"),
    };
    format!(", {} {unit}", ((bytes >> (shift - 1)) + 1) >> 1)
}

/// Names come from firmware and from files, and must not steer a terminal.
pub(crate) fn printable(text: &str) -> String {
    text.trim().replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}
