//! Choosing cores that lie close together, out of a pool of equally loaded ones.
//!
//! The search runs over cells, not cores. Each cell is tried as the seed of a span, and the best span wins.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::cpu_list::ascending;
use crate::machine::{Core, Machine};
use crate::place::Preference;

/// Interchangeable cores: of one L3 group, node and kind.
struct Cell<'a> {
    cores: Vec<&'a Core>,
    group: usize,
    node: usize,
    remoteness: u64,
    /// Like `cache_cost`, lower where the request prefers it.
    kind_cost: u64,
    cache_cost: u64,
}

/// Lower is better, field by field.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    remoteness: u64,
    nodes: usize,
    node_distance: u64,
    kind: u64,
    cache: u64,
    cores_left_in_groups: usize,
}

/// Cells, each with how many of its cores are taken.
type Span<'s, 'a> = Vec<(&'s Cell<'a>, usize)>;

struct Search<'a> {
    machine: &'a Machine,
    wanted: usize,
    cells: Vec<Cell<'a>>,
    group_room: Vec<usize>,
    node_room: Vec<usize>,
    /// The fewest groups that hold `wanted` cores, largest first.
    largest_groups: Vec<usize>,
}

/// `wanted` cores of `pool`, which has at least that many, in the fewest L3 groups.
pub(crate) fn tightest_span<'a>(
    machine: &'a Machine,
    pool: &[&'a Core],
    wanted: usize,
    anchors: &[&Core],
    prefer: Preference,
) -> Vec<&'a Core> {
    let mut anchors = anchors.to_vec();
    anchors.dedup_by_key(|core| (core.l3_group, core.node));
    let search = Search::new(machine, cells(machine, pool, &anchors, prefer), wanted);
    let spans = search.cells.iter().map(|seed| search.grow(seed));
    let best = spans.min_by_key(|span| search.cost(span)).unwrap_or_default();
    best.into_iter().flat_map(|(cell, count)| &cell.cores[..count]).copied().collect()
}

fn cells<'a>(machine: &Machine, pool: &[&'a Core], anchors: &[&Core], prefer: Preference) -> Vec<Cell<'a>> {
    let mut alike = BTreeMap::<_, Vec<&Core>>::new();
    for &core in pool {
        // Where there is no L3, each node stands in for one.
        let group = core.l3_group.unwrap_or(machine.l3_groups.len() + core.node);
        alike.entry((group, core.node, core.kind)).or_default().push(core);
    }
    let cell = |((group, node, kind), cores): ((usize, usize, usize), Vec<&'a Core>)| {
        const TOP: u64 = u32::MAX as u64;
        let cache_kib = machine.l3_groups.get(group).map_or(0, |cache| (cache.bytes >> 10).min(TOP));
        let (kind_cost, cache_cost) = match prefer {
            Preference::Fast => (kind as u64, TOP - cache_kib),
            Preference::Efficient => (TOP - kind as u64, cache_kib),
        };
        Cell { remoteness: machine.remoteness(cores[0], anchors), cores, group, node, kind_cost, cache_cost }
    };
    alike.into_iter().map(cell).collect()
}

impl<'a> Search<'a> {
    fn new(machine: &'a Machine, cells: Vec<Cell<'a>>, wanted: usize) -> Self {
        let mut group_room = vec![0; machine.l3_groups.len() + machine.numa_nodes.len()];
        let mut node_room = vec![0; machine.numa_nodes.len()];
        for cell in &cells {
            group_room[cell.group] += cell.cores.len();
            node_room[cell.node] += cell.cores.len();
        }
        let mut largest_groups: Vec<usize> = (0..group_room.len()).collect();
        largest_groups.sort_by_key(|&group| Reverse(group_room[group]));
        let mut room = 0;
        largest_groups.retain(|&group| {
            let needed = room < wanted;
            room += group_room[group];
            needed
        });
        Search { machine, wanted, cells, group_room, node_room, largest_groups }
    }

    /// Takes cells outward from `seed`, a node at a time.
    fn grow<'s>(&'s self, seed: &'s Cell<'a>) -> Span<'s, 'a> {
        // A flow that fits in one group has no need to look beyond the seed's.
        let lone = self.largest_groups.len() == 1 && self.group_room[seed.group] >= self.wanted;
        let mut outward: Vec<&Cell> =
            self.cells.iter().filter(|it| !lone || it.group == seed.group).collect();
        outward.sort_by_cached_key(|cell| {
            let node = (self.machine.distance(seed.node, cell.node), Reverse(self.node_room[cell.node]));
            let worth = (cell.remoteness, cell.kind_cost, cell.cache_cost);
            (node, cell.node, worth, Reverse(self.group_room[cell.group]))
        });
        let chosen = self.fewest_groups([seed].iter().chain(&outward).map(|cell| cell.group));
        let mut missing = self.wanted;
        let take = |cell: &'s Cell<'a>| {
            let count = cell.cores.len().min(missing);
            missing -= count;
            (count > 0).then_some((cell, count))
        };
        outward.into_iter().filter(|cell| chosen[cell.group]).map_while(take).collect()
    }

    /// Marks as few groups as `largest_groups`, each as early in `preferred` as still leaves enough room.
    fn fewest_groups(&self, preferred: impl Iterator<Item = usize>) -> Vec<bool> {
        let mut chosen = vec![false; self.group_room.len()];
        // `chosen` and `fallback` together always hold `wanted + spare` cores.
        let mut fallback = self.largest_groups.clone();
        let mut spare = fallback.iter().map(|&group| self.group_room[group]).sum::<usize>() - self.wanted;
        for group in preferred {
            let Some(last) = fallback.len().checked_sub(1) else { break };
            let replaced = fallback.iter().position(|&it| it == group).unwrap_or(last);
            let left = (spare + self.group_room[group]).checked_sub(self.group_room[fallback[replaced]]);
            if let (false, Some(left)) = (chosen[group], left) {
                spare = left;
                fallback.remove(replaced);
                chosen[group] = true;
            }
        }
        chosen
    }

    fn cost(&self, span: &Span) -> Cost {
        let total =
            |cost: fn(&Cell) -> u64| span.iter().map(|(cell, count)| cost(cell) * *count as u64).sum();
        let nodes = ascending(span.iter().map(|(cell, _)| cell.node));
        let groups = ascending(span.iter().map(|(cell, _)| cell.group));
        Cost {
            remoteness: total(|cell| cell.remoteness),
            nodes: nodes.len(),
            node_distance: nodes.iter().map(|&node| self.machine.distance(nodes[0], node)).sum(),
            kind: total(|cell| cell.kind_cost),
            cache: total(|cell| cell.cache_cost),
            cores_left_in_groups: groups.iter().map(|&it| self.group_room[it]).sum::<usize>() - self.wanted,
        }
    }
}
