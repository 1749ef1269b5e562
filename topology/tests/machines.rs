//! Reading machines, and showing them.

use topology::{Error, Holder, Machine, picture};

/// Three nodes, of which the second has no memory and lies closest to the third. A GPU hangs off the third.
fn export() -> String {
    let node = |n: usize, memory: u64, device: &str| {
        let set = format!("{:#x}", 1 << n);
        let sets =
            format!(r#"cpuset="{set}" complete_cpuset="{set}" nodeset="{set}" complete_nodeset="{set}""#);
        format!(
            r#"<object type="Package" os_index="{n}" {sets}>
            <object type="NUMANode" os_index="{n}" {sets} local_memory="{memory}"/>
            <object type="Core" os_index="{n}" {sets}><object type="PU" os_index="{n}" {sets}/></object>
            {device}</object>"#
        )
    };
    let gpu = r#"<object type="PCIDev" pci_busid="0000:3b:00.0" pci_type="0302 [10de:2335] [10de:18bf] a1">
        <object type="OSDev" name="nvml0" osdev_type="1">
        <info name="GPUModel" value="&lt;script&gt;"/><info name="NVIDIAUUID" value="GPU-46f7-ab"/>
        </object></object>"#;
    let nodes = [node(0, 1 << 33, ""), node(1, 0, ""), node(2, 1 << 33, gpu)].join("\n");
    format!(
        r#"<?xml version="1.0" encoding="UTF-8"?>
<topology version="2.0">
<object type="Machine" os_index="0" cpuset="0x7" complete_cpuset="0x7" allowed_cpuset="0x7"
 nodeset="0x7" complete_nodeset="0x7" allowed_nodeset="0x7">{nodes}</object>
<distances2 type="NUMANode" nbobjs="3" kind="5" indexing="os">
<indexes length="6">0 1 2 </indexes><u64values length="27">10 30 30 30 10 12 30 12 10 </u64values>
</distances2>
</topology>
"#
    )
}

fn load(text: &str) -> Result<Machine, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Machine::from_xml(file.path())
}

#[test]
fn a_cpu_without_memory_uses_the_nearest() {
    let machine = load(&export()).unwrap();
    assert_eq!(machine.cores.iter().map(|core| core.node).collect::<Vec<_>>(), [0, 2, 2]);
    assert_eq!(machine.nearest_memory(&[2], &[0, 1, 2]), [2]);
    assert_eq!(machine.nearest_memory(&[2], &[0, 1]), [0]);
}

#[test]
fn a_gpu_is_found_by_any_spelling() {
    let machine = load(&export()).unwrap();
    for name in ["GPU-46f7-ab", "46F7-AB", "0000:3b:00.0", "00000000:3B:00.0", "3b:00.0"] {
        assert_eq!(machine.gpu(name).expect(name).cpus, [2]);
    }
    for name in ["", "0", "GPU-46f7", "0001:3b:00.0"] {
        assert_eq!(machine.gpu(name), None);
    }
}

#[test]
fn an_export_saved_on_windows_reads_the_same() {
    assert_eq!(
        load(&format!("\u{feff}{}", export().replace('\n', "\r\n"))).unwrap(),
        load(&export()).unwrap()
    );
    for damaged in ["", "not xml", &export()[..400]] {
        assert!(matches!(load(damaged), Err(Error::Xml(_))));
    }
}

#[test]
fn the_summary_counts_what_is_allowed() {
    let machine = Machine::synthetic("pack:2 numa:1 l3:2 core:2 pu:2").unwrap().restricted(&[0, 1, 2, 4]);
    let tree = serde_json::to_value(machine.tree()).unwrap();
    let expected = serde_json::json!({"packages": 1, "numa_nodes": 2, "l3_groups": 2, "cores": 3, "cpus": 4});
    assert_eq!(tree["summary"], expected);
    assert!(machine.tree().to_string().contains("2 cores: [0-1] [2]\n"));
}

#[test]
fn names_stay_text_in_the_picture() {
    let flow = Holder { name: "a</text>&\u{1b}".into(), cpus: vec![0], exclusive: false };
    let svg = picture(&load(&export()).unwrap(), &[flow], &[2]);
    assert!(svg.contains("a&lt;/text&gt;&amp;\u{fffd}") && svg.contains("&lt;script&gt;"));
    assert!(!svg.contains("<script>"));
}

#[test]
fn this_machine_is_part_of_the_whole() {
    let (allowed, whole) = (Machine::discover().unwrap(), Machine::discover_whole().unwrap());
    assert!(allowed.cpus().iter().all(|cpu| whole.cpus().contains(cpu)));
    let shards = topology::shard_cpus(&allowed, allowed.core_count(), "not/there/yet".as_ref());
    assert_eq!(
        allowed.cores_of(&allowed.cpus()).filter(|it| shards.contains(&it.cpus[0])).count(),
        shards.len()
    );
}
