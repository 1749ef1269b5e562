//! Properties of placement on seeded, irregular machines, and the cases that they cannot state.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use topology::{Core, Machine, Occupancy, Placement, Preference, Request, Shortage, place};

fn machine(description: &str) -> Machine {
    Machine::synthetic(description).unwrap()
}

fn cores(cores: usize) -> Request<'static> {
    Request { cores, ..Request::default() }
}

/// L3 groups inside nodes, nodes inside an L3 group, or no L3; then unequal caches, kinds and a ragged cpuset.
fn irregular_machine(random: &mut Rng) -> Machine {
    let [packages, outer, inner, cores, threads] = [2, 3, 3, 5, 2].map(|most| random.usize(1..=most));
    let middle = match random.u8(..4) {
        0 => format!("l3:{outer} numa:{inner}"),
        1 => format!("numa:{outer}"),
        _ => format!("numa:{outer} l3:{inner}"),
    };
    let mut machine = machine(&format!("pack:{packages} {middle} core:{cores} pu:{threads}"));
    machine.l3_groups.iter_mut().for_each(|cache| cache.bytes = random.u64(1..3) << 25);
    machine.cores.iter_mut().for_each(|core| core.kind = usize::from(random.u8(..4) == 0));
    let allowed: Vec<usize> =
        machine.cpus().into_iter().filter(|&cpu| cpu == 0 || random.u8(..6) > 0).collect();
    machine.restricted(&allowed)
}

fn group(core: &Core) -> Result<usize, usize> {
    core.l3_group.ok_or(core.node)
}

fn fewest_groups(pool: &[&Core], wanted: usize) -> Option<usize> {
    let mut room = BTreeMap::<_, usize>::new();
    pool.iter().for_each(|core| *room.entry(group(core)).or_default() += 1);
    let mut room: Vec<usize> = room.into_values().collect();
    room.sort_unstable_by(|a, b| b.cmp(a));
    (1..=room.len()).find(|&count| room[..count].iter().sum::<usize>() >= wanted)
}

fn check(machine: &Machine, load: &Occupancy, shard: usize, request: &Request, placement: &Placement) {
    let taken: Vec<&Core> = machine.cores_of(&placement.cpus).collect();
    let whole: BTreeSet<usize> = taken.iter().flat_map(|core| core.cpus.clone()).collect();
    assert_eq!(taken.len(), request.cores);
    assert_eq!(placement.cpus, Vec::from_iter(whole));
    let nodes: BTreeSet<usize> = taken.iter().map(|core| machine.numa_nodes[core.node].number).collect();
    assert_eq!(placement.numa_nodes, Vec::from_iter(nodes));
    assert_eq!(placement.shared, taken.iter().any(|core| load.flows_on(core.cpus[0]) > 0));
    assert!(!(placement.shared && request.exclusive));

    let idle = |core: &&Core| load.flows_on(core.cpus[0]) == 0 && !core.cpus.contains(&shard);
    let free: Vec<&Core> = machine.cores.iter().filter(idle).collect();
    let Some(fewest) = fewest_groups(&free, request.cores) else {
        return assert!(free.iter().all(|core| taken.contains(core)), "a free core was passed over");
    };
    assert!(taken.iter().all(idle));
    assert_eq!(taken.iter().map(|core| group(core)).collect::<BTreeSet<_>>().len(), fewest);
    let one_node_would_do = (0..machine.numa_nodes.len()).any(|node| {
        let local: Vec<&Core> = free.iter().copied().filter(|core| core.node == node).collect();
        fewest_groups(&local, request.cores) == Some(fewest)
    });
    assert!(placement.numa_nodes.len() == 1 || !one_node_would_do || !request.near.is_empty());
}

#[test]
fn every_placement_keeps_the_rules() {
    for seed in 0..400 {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let machine = irregular_machine(&mut random);
        let any_core = |random: &mut Rng| &machine.cores[random.usize(..machine.core_count())];
        let (mut load, mut walled_off) = (Occupancy::default(), Vec::new());
        let shard = any_core(&mut random).cpus[0];
        load.add_shard(shard);
        for _ in 0..16 {
            let request = Request {
                cores: random.usize(1..=machine.core_count() / 4 + 1),
                exclusive: random.u8(..5) == 0,
                near: Vec::from_iter((random.u8(..4) == 0).then(|| any_core(&mut random))),
                prefer: if random.bool() { Preference::Fast } else { Preference::Efficient },
            };
            let open = machine.cores.iter().filter(|core| !walled_off.contains(&core.cpus[0]));
            let open = open.filter(|core| !request.exclusive || load.flows_on(core.cpus[0]) == 0);
            let outcome = place(&machine, &load, &request);
            assert_eq!(outcome.is_ok(), open.clone().count() >= request.cores);
            assert_eq!(outcome, place(&machine, &load, &request));
            let Ok(placement) = outcome else { continue };
            check(&machine, &load, shard, &request, &placement);
            assert!(placement.cpus.iter().all(|cpu| !walled_off.contains(cpu)));
            let (taken, left): (Vec<_>, Vec<_>) = open.partition(|it| placement.cpus.contains(&it.cpus[0]));
            let flows = |core: &&Core| load.flows_on(core.cpus[0]);
            assert!(left.iter().all(|core| Some(flows(core)) >= taken.iter().map(flows).max()));
            load.add_flow(&placement.cpus, request.exclusive);
            walled_off.extend(placement.cpus.into_iter().filter(|_| request.exclusive));
        }
    }
}

#[test]
fn fast_cores_and_large_caches_go_first_unless_asked_otherwise() {
    let mut machine = machine("pack:1 numa:1 l3:2 core:4 pu:1");
    let cpus = |machine: &Machine, prefer| {
        place(machine, &Occupancy::default(), &Request { prefer, ..cores(2) }).unwrap().cpus
    };
    machine.l3_groups[1].bytes *= 3;
    assert_eq!(cpus(&machine, Preference::Fast), [4, 5]);
    assert_eq!(cpus(&machine, Preference::Efficient), [0, 1]);
    machine.cores[4].kind = 1;
    machine.cores[6].kind = 1;
    assert_eq!(cpus(&machine, Preference::Fast), [5, 7]);
    assert_eq!(cpus(&machine, Preference::Efficient), [4, 6]);
}

#[test]
fn near_means_the_same_cache_then_the_same_node_then_the_closest_node() {
    let mut machine = machine("pack:1 numa:3 l3:2 core:2 pu:1");
    machine.numa_nodes[2].distances = vec![12, 32, 10];
    let mut load = Occupancy::default();
    load.add_flow(&[11], false);
    let request = Request { near: vec![&machine.cores[11]], ..cores(1) };
    for expected in [10, 8, 9, 0] {
        assert_eq!(place(&machine, &load, &request).unwrap().cpus, [expected]);
        load.add_flow(&[expected], false);
    }
}

#[test]
fn small_flows_fill_one_cache_and_leave_the_next_whole() {
    let machine = machine("pack:1 numa:1 l3:2 core:4 pu:1");
    let mut load = Occupancy::default();
    load.add_flow(&[4], false);
    assert_eq!(place(&machine, &load, &cores(2)).unwrap().cpus, [5, 6]);
}

#[test]
fn a_refusal_says_what_is_short() {
    let machine = machine("pack:1 numa:1 core:3 pu:2");
    let mut load = Occupancy::default();
    load.add_flow(&[1], true);
    load.add_flow(&[2, 3], false);
    let refusal = |request| place(&machine, &load, &request).unwrap_err();
    assert_eq!(refusal(cores(4)), Shortage::Machine { wanted: 4, allowed: 3 });
    assert_eq!(refusal(cores(3)), Shortage::Shareable { wanted: 3, left: 2 });
    assert_eq!(refusal(Request { exclusive: true, ..cores(2) }), Shortage::Free { wanted: 2, free: 1 });
}
