//! From hwloc to a [`Machine`].

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::{fs, io};

use hwlocality::Topology;
use hwlocality::cpu::binding::CpuBindingFlags;
use hwlocality::cpu::cpuset::CpuSet;
use hwlocality::object::TopologyObject;
use hwlocality::object::attributes::ObjectAttributes;
use hwlocality::object::distance::DistancesKind;
use hwlocality::object::types::{OSDeviceType, ObjectType};
use hwlocality::topology::builder::{BuildFlags, TopologyBuilder, TypeFilter};

use crate::cpu_list::CPUS_MAX;
use crate::machine::{Core, Disk, Gpu, L3Group, Machine, NumaNode};

/// hwloc plugins that start a GPU runtime, which takes seconds. The kernel already tells where GPUs sit.
const SLOW_PLUGINS: [&str; 6] = ["cuda", "nvml", "opencl", "rsmi", "levelzero", "gl"];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("hwloc cannot read this machine's topology: {0}")]
    Discovery(String),
    #[error("cannot read {path:?}: {cause}")]
    File { path: PathBuf, cause: io::Error },
    #[error("{0:?} is not an hwloc export that can be read here; write one with `lstopo --of xml`")]
    Xml(PathBuf),
    #[error("{0:?} is not an hwloc synthetic description, such as \"pack:2 numa:1 l3:4 core:8 pu:2\"")]
    Synthetic(String),
    #[error("the topology has no usable CPU")]
    Empty,
}

fn discovery(cause: impl ToString) -> Error {
    Error::Discovery(cause.to_string())
}

impl Machine {
    /// The part of this machine that the calling thread may run on.
    pub fn discover() -> Result<Machine, Error> {
        let topology = this_machine(BuildFlags::empty())?;
        let machine = convert(&topology)?;
        // HWLOC_XMLFILE and HWLOC_SYNTHETIC put another machine in this one's place.
        if !topology.is_this_system() {
            return Ok(machine);
        }
        let binding = topology.cpu_binding(CpuBindingFlags::THREAD).map_err(discovery)?;
        Some(machine.restricted(&numbers(&binding))).filter(|it| it.core_count() > 0).ok_or(Error::Empty)
    }

    /// Every online CPU of this machine, whatever the caller's own cpuset and affinity.
    pub fn discover_whole() -> Result<Machine, Error> {
        convert(&this_machine(BuildFlags::INCLUDE_DISALLOWED)?)
    }

    /// The allowed part of the machine that `lstopo --of xml` exported.
    pub fn from_xml(path: &Path) -> Result<Machine, Error> {
        let text = fs::read_to_string(path).map_err(|cause| Error::File { path: path.into(), cause })?;
        // hwloc's own parser takes neither a byte order mark nor carriage returns.
        let text = text.trim_start_matches('\u{feff}').trim_start().replace('\r', "");
        let builder = builder()?.from_xml(&text).map_err(|_| Error::Xml(path.into()))?;
        convert(&builder.build().map_err(|_| Error::Xml(path.into()))?)
    }

    /// An invented machine, such as `pack:2 numa:1 l3:4 core:8 pu:2`.
    pub fn synthetic(description: &str) -> Result<Machine, Error> {
        let invalid = || Error::Synthetic(description.into());
        let builder = builder()?.from_synthetic(description).map_err(|_| invalid())?;
        convert(&builder.build().map_err(|_| invalid())?)
    }
}

fn builder() -> Result<TopologyBuilder, Error> {
    Topology::builder().with_io_type_filter(TypeFilter::KeepImportant).map_err(discovery)
}

fn this_machine(flags: BuildFlags) -> Result<Topology, Error> {
    let mut builder = builder()?.with_flags(flags | BuildFlags::DONT_CHANGE_BINDING).map_err(discovery)?;
    for plugin in SLOW_PLUGINS {
        // Naming a plugin that is not installed is an error, which would consume the builder.
        if Topology::builder().without_component(plugin).is_ok() {
            builder = builder.without_component(plugin).map_err(discovery)?;
        }
    }
    builder.build().map_err(discovery)
}

fn convert(topology: &Topology) -> Result<Machine, Error> {
    let nodes: Vec<_> = topology.objects_with_type(ObjectType::NUMANode).collect();
    let mut machine = Machine {
        cores: Vec::new(),
        l3_groups: topology.objects_with_type(ObjectType::L3Cache).map(l3_group).collect(),
        numa_nodes: numa_nodes(topology, &nodes),
        gpus: topology.pci_devices().filter_map(|device| gpu(device, topology.is_this_system())).collect(),
        disks: topology.os_devices().filter_map(disk).collect(),
    };
    // hwloc lists kinds from the most frugal to the fastest, if it can rank them.
    let kinds: Vec<_> = topology.cpu_kinds().into_iter().flatten().rev().collect();
    for thread in topology.objects_with_type(ObjectType::PU) {
        let core = thread.first_ancestor_with_type(ObjectType::Core).unwrap_or(thread);
        let (cpus, Some(cpu)) = (cpus_of(core), thread.os_index()) else { continue };
        if cpus.first() != Some(&cpu) {
            continue;
        }
        let within = |kind| thread.first_ancestor_with_type(kind).map(TopologyObject::logical_index);
        let kind = kinds.iter().position(|kind| kind.efficiency.is_some() && kind.cpuset.is_set(cpu));
        machine.cores.push(Core {
            cpus,
            package: within(ObjectType::Package),
            die: within(ObjectType::Die),
            l3_group: within(ObjectType::L3Cache),
            node: nearest_memory(&machine, &nodes, thread).ok_or(Error::Empty)?,
            kind: kind.unwrap_or(0),
        });
    }
    if machine.cores.is_empty() { Err(Error::Empty) } else { Ok(machine) }
}

fn l3_group(cache: &TopologyObject) -> L3Group {
    match cache.attributes() {
        Some(ObjectAttributes::Cache(cache)) => L3Group { bytes: cache.size().map_or(0, u64::from) },
        _ => L3Group { bytes: 0 },
    }
}

fn numa_nodes(topology: &Topology, nodes: &[&TopologyObject]) -> Vec<NumaNode> {
    let tables = topology.distances_with_type(None, ObjectType::NUMANode).unwrap_or_default();
    let table = tables.iter().find(|table| table.kind().contains(DistancesKind::MEANS_LATENCY));
    let row = |from: &TopologyObject| -> Option<Vec<u64>> {
        let table = table?;
        let start = table.object_idx(from)? * table.num_objects();
        nodes.iter().map(|to| Some(table.distances()[start + table.object_idx(to)?])).collect()
    };
    let node = |node: &&TopologyObject| NumaNode {
        number: node.os_index().unwrap_or(0),
        memory_bytes: node.total_memory(),
        distances: row(node).unwrap_or_default(),
    };
    nodes.iter().map(node).collect()
}

/// A CPU's own node may have no memory, be outside the cpuset, or have a twin of special-purpose memory.
fn nearest_memory(machine: &Machine, nodes: &[&TopologyObject], thread: &TopologyObject) -> Option<usize> {
    let local = |node: usize| thread.cpuset().is_some_and(|cpus| nodes[node].covers_cpuset(cpus));
    let own = (0..nodes.len()).filter(|&node| local(node)).min_by_key(|&node| {
        (nodes[node].subtype().is_some(), nodes[node].cpuset().and_then(|cpus| cpus.weight()))
    });
    if let Some(own) = own.filter(|&own| machine.numa_nodes[own].memory_bytes > 0) {
        return Some(own);
    }
    (0..nodes.len()).min_by_key(|&node| {
        let shared_levels = thread.ancestors().filter(|level| nodes[node].is_in_subtree(level)).count();
        let listed = own.and_then(|own| machine.numa_nodes[own].distances.get(node));
        (machine.numa_nodes[node].memory_bytes == 0, listed, Reverse(shared_levels))
    })
}

fn gpu(device: &TopologyObject, on_this_machine: bool) -> Option<Gpu> {
    const NVIDIA_AMD_INTEL: [u16; 3] = [0x10de, 0x1002, 0x8086];
    let Some(ObjectAttributes::PCIDevice(pci)) = device.attributes() else { return None };
    // Display controllers and accelerators; the vendor rules out a server's management console.
    if !matches!(pci.class_id() >> 8, 0x03 | 0x12) || !NVIDIA_AMD_INTEL.contains(&pci.vendor_id()) {
        return None;
    }
    let address =
        format!("{:04x}:{:02x}:{:02x}.{:x}", pci.domain(), pci.bus_id(), pci.bus_device(), pci.function());
    let driver_file = format!("/proc/driver/nvidia/gpus/{address}/information");
    let driver = on_this_machine.then(|| fs::read_to_string(driver_file).ok()).flatten().unwrap_or_default();
    let from_driver = |label| driver.lines().find_map(|line| Some(line.strip_prefix(label)?.trim().into()));
    let from_hwloc = |key| device.io_children().find_map(|child| info(child, key));
    Some(Gpu {
        pci: address,
        uuid: from_driver("GPU UUID:").or_else(|| from_hwloc("NVIDIAUUID")).or_else(|| from_hwloc("AMDUUID")),
        model: from_driver("Model:").or_else(|| from_hwloc("GPUModel")).or_else(|| info(device, "PCIDevice")),
        cpus: cpus_of(device.first_non_io_ancestor()?),
    })
}

fn disk(device: &TopologyObject) -> Option<Disk> {
    let Some(ObjectAttributes::OSDevice(attributes)) = device.attributes() else { return None };
    if attributes.device_type() != OSDeviceType::Storage {
        return None;
    }
    Some(Disk {
        name: device.name()?.to_string_lossy().into_owned(),
        model: info(device, "Model"),
        cpus: cpus_of(device.first_non_io_ancestor()?),
    })
}

fn info(object: &TopologyObject, key: &str) -> Option<String> {
    Some(object.info(key)?.to_string_lossy().into_owned())
}

fn cpus_of(object: &TopologyObject) -> Vec<usize> {
    object.cpuset().map(|cpus| numbers(&cpus)).unwrap_or_default()
}

/// An hwloc set can be infinite.
fn numbers(cpus: &CpuSet) -> Vec<usize> {
    cpus.iter_set().map(usize::from).take_while(|&cpu| cpu < CPUS_MAX).collect()
}
