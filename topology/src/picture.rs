//! An SVG picture of a machine that shows which flow holds which core.

use crate::cpu_list::CpuList;
use crate::machine::Machine;
use crate::tree::{Group, Leaf, Node, Package, printable};

const PAD: usize = 10;
const LINE: usize = 18;
const CORE_WIDTH: usize = 44;
const CORE_GAP: usize = 4;
const BAND: usize = 17;
const THREAD_LINE: usize = 12;
const CORES_PER_ROW: usize = 8;
const GROUP_WIDTH: usize = CORES_PER_ROW * (CORE_WIDTH + CORE_GAP) - CORE_GAP + 2 * PAD;
/// Parts sit side by side up to this width, then wrap.
const PAGE_WIDTH: usize = 1800;
/// Light enough for dark text. Numbers tell flows apart where colours repeat or look alike.
const COLOURS: [&str; 10] = [
    "#8ec5f2", "#ffb870", "#93d9a3", "#f59ca9", "#c5aef0", "#f2dc6b", "#7fdbd4", "#d9b99b", "#f2aee0",
    "#c2d96b",
];

/// A flow to show.
#[derive(Clone, Debug)]
pub struct Holder {
    pub name: String,
    pub cpus: Vec<usize>,
    pub exclusive: bool,
}

/// A rectangle of finished SVG, drawn from its own top left corner.
#[derive(Default)]
struct Block {
    width: usize,
    height: usize,
    svg: String,
}

struct Scene<'a> {
    machine: &'a Machine,
    flows: &'a [Holder],
    shard_cpus: &'a [usize],
    threads_per_core: usize,
}

/// Draws `machine`, each core marked with the flows that hold it and with the shard that sits on it.
pub fn picture(machine: &Machine, flows: &[Holder], shard_cpus: &[usize]) -> String {
    let tree = machine.tree();
    let threads_per_core = machine.cores.iter().map(|core| core.cpus.len()).max().unwrap_or(1);
    let scene = Scene { machine, flows, shard_cpus, threads_per_core };
    let width_each = PAGE_WIDTH / tree.packages.len().clamp(1, 2) - 3 * PAD;
    let packages = rows(tree.packages.iter().map(|it| scene.package(it, width_each)), PAGE_WIDTH, PAD);
    let legend = scene.legend(packages.width);
    let page = frame(&tree.summary.to_string(), rows([packages, legend], 0, PAD), "#ffffff", "none");
    let Block { width, height, svg } = page;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
         viewBox=\"0 0 {width} {height}\" font-family=\"DejaVu Sans, Verdana, sans-serif\" font-size=\"12\" \
         fill=\"#1f2933\">\n{svg}</svg>\n"
    )
}

impl Scene<'_> {
    fn package(&self, package: &Package, width: usize) -> Block {
        let width_each = if package.numa_nodes.len() == 1 { width } else { GROUP_WIDTH };
        let nodes = package.numa_nodes.iter().map(|node| self.node(node, width_each));
        frame(&package.title(), rows(nodes, width, PAD), "#f0f2f5", "#9aa5b1")
    }

    fn node(&self, node: &Node, width: usize) -> Block {
        let cpus = node.cpus();
        // A device that is equally near several nodes is drawn in the first.
        let here = |near: &[usize]| near.iter().any(|cpu| cpus.contains(cpu)) && self.first_of(near, &cpus);
        let gpus = self.machine.gpus.iter().filter(|gpu| here(&gpu.cpus)).map(|gpu| gpu.title());
        let disks = self.machine.disks.iter().filter(|disk| here(&disk.cpus)).map(|disk| disk.title());
        let groups = rows(node.l3_groups.iter().map(|group| self.group(group)), width, PAD);
        let devices = rows(gpus.chain(disks).map(|title| label(&shortened(&title, 52))), 0, 0);
        frame(&node.title(), rows([groups, devices], 0, PAD / 2), "#e1e9f2", "#9fb3c8")
    }

    fn first_of(&self, near: &[usize], cpus: &[usize]) -> bool {
        self.machine.cores_of(near).next().is_some_and(|core| cpus.contains(&core.cpus[0]))
    }

    fn group(&self, group: &Group) -> Block {
        let kinds = group.cores.chunk_by(|a, b| a.kind == b.kind);
        let row =
            |cores: &[Leaf]| rows(cores.iter().map(|it| self.core(it)), GROUP_WIDTH - 2 * PAD, CORE_GAP);
        frame(&group.title(), rows(kinds.map(row), 0, CORE_GAP), "#ffffff", "#bcccdc")
    }

    fn core(&self, core: &Leaf) -> Block {
        let on_core = |cpus: &[usize]| core.cpus.iter().any(|cpu| cpus.contains(cpu));
        let holders: Vec<usize> = (0..self.flows.len()).filter(|&it| on_core(&self.flows[it].cpus)).collect();
        let height = BAND + self.threads_per_core * THREAD_LINE + 4;
        let names: Vec<String> = holders.iter().map(|&flow| escaped(&self.flows[flow].name)).collect();
        let mut svg = format!("<title>CPUs {} {}</title>", CpuList(&core.cpus), names.join(" "));
        svg += &rectangle(0, CORE_WIDTH, height, "#fafbfc", "none");
        let stripes = holders.len().min(CORE_WIDTH / 4);
        for (stripe, flow) in holders.iter().take(stripes).enumerate() {
            let x = stripe * CORE_WIDTH / stripes;
            svg += &rectangle(x, CORE_WIDTH - x, height, COLOURS[flow % COLOURS.len()], "none");
        }
        let mut marks: Vec<String> = holders.iter().map(|flow| (flow + 1).to_string()).collect();
        marks.extend(on_core(self.shard_cpus).then(|| "S".into()));
        let mark = Some(marks.join("+")).filter(|it| it.len() <= 5).unwrap_or(format!("×{}", marks.len()));
        let middle = CORE_WIDTH / 2;
        svg += &format!(
            r#"<g text-anchor="middle"><text x="{middle}" y="13" font-weight="bold" font-size="11">"#
        );
        svg += &format!("{mark}</text>");
        for (line, cpu) in core.cpus.iter().enumerate() {
            let y = BAND + (line + 1) * THREAD_LINE - 2;
            svg += &format!(r#"<text x="{middle}" y="{y}" font-size="10">{cpu}</text>"#);
        }
        let dashes = if core.kind == 0 { "none" } else { "3 2" };
        let outline = rectangle(0, CORE_WIDTH, height, "none", "#616e7c");
        svg += &format!(r#"</g><g stroke-dasharray="{dashes}">{outline}</g>"#);
        Block { width: CORE_WIDTH, height, svg }
    }

    fn legend(&self, width: usize) -> Block {
        let entry = |(number, flow): (usize, &Holder)| {
            let mut svg = rectangle(0, 30, LINE, COLOURS[number % COLOURS.len()], "#616e7c");
            svg += r#"<text x="15" y="13" text-anchor="middle" font-weight="bold" font-size="11">"#;
            svg += &format!("{}</text>", number + 1);
            let exclusive = if flow.exclusive { ", exclusive" } else { "" };
            let cpus = shortened(&CpuList(&flow.cpus).to_string(), 24);
            let text = label(&format!("{}: CPUs {cpus}{exclusive}", shortened(&flow.name, 32)));
            let entry = rows([Block { width: 30, height: LINE, svg }, text], usize::MAX, 6);
            Block { width: entry.width.max(GROUP_WIDTH), ..entry }
        };
        let mut notes = vec!["Each box is a core with its CPUs."];
        notes.extend(self.machine.cores.iter().any(|core| core.kind > 0).then_some("Dashed: a slower core."));
        notes.extend((!self.shard_cpus.is_empty()).then_some("S: a shard of the daemon."));
        let flows = rows(self.flows.iter().enumerate().map(entry), width, CORE_GAP);
        rows([flows, rows(notes.into_iter().map(label), width, 0)], 0, CORE_GAP)
    }
}

/// Lays blocks out left to right, starting a new row where `width` would be passed.
fn rows(blocks: impl IntoIterator<Item = Block>, width: usize, gap: usize) -> Block {
    let mut all = Block::default();
    let (mut x, mut y) = (0, 0);
    for block in blocks.into_iter().filter(|block| block.height > 0) {
        if x > 0 && x + block.width > width {
            (x, y) = (0, all.height + gap);
        }
        all.svg += &format!("<g transform=\"translate({x} {y})\">{}</g>\n", block.svg);
        all.width = all.width.max(x + block.width);
        all.height = all.height.max(y + block.height);
        x += block.width + gap;
    }
    all
}

fn frame(title: &str, content: Block, fill: &str, stroke: &str) -> Block {
    let inside = rows([label(title), content], 0, CORE_GAP);
    let (width, height) = (inside.width + 2 * PAD, inside.height + PAD + PAD / 2);
    let background = rectangle(0, width, height, fill, stroke);
    let svg = format!("{background}<g transform=\"translate({PAD} {})\">{}</g>", PAD / 2, inside.svg);
    Block { width, height, svg }
}

fn rectangle(x: usize, width: usize, height: usize, fill: &str, stroke: &str) -> String {
    format!(r#"<rect x="{x}" width="{width}" height="{height}" rx="3" fill="{fill}" stroke="{stroke}"/>"#)
}

/// The width is an estimate: the viewer chooses the font.
fn label(text: &str) -> Block {
    let width =
        text.chars().map(|c| if c.is_ascii_uppercase() || !c.is_ascii() { 17 } else { 13 }).sum::<usize>()
            / 2;
    Block { width, height: LINE, svg: format!(r#"<text y="13">{}</text>"#, escaped(text)) }
}

fn shortened(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

fn escaped(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
