//! `smpdc checkpoints`.

mod folder;
mod header;
mod tensors;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use client::checkpoints::{About, Checkpoint};
use client::{Begin, Domain, Text};
use itertools::Itertools;
use protocol::limits::check_name;
use serde::Serialize;
use serde_json::json;

use crate::commit::create_if_missing;
use crate::global::Global;
use crate::output;
use tensors::Blobs;

const SERIES_DEFAULT: &str = "main";
const EXPORT_TIME_MAX: Duration = Duration::from_secs(24 * 3600);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// The series [default: the only one, else main]
    #[arg(long, global = true, value_name = "NAME")]
    series: Option<Text>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the checkpoints, oldest first
    List { domain: Text },
    /// Show a checkpoint's tensors
    Show {
        domain: Text,
        /// [default: the latest]
        step: Option<u64>,
    },
    /// Delete checkpoints, and free what no other one needs
    Delete {
        domain: Text,
        #[arg(required = true)]
        steps: Vec<u64>,
    },
    /// Write a part's whole tensors as safetensors files, which `from_pretrained` loads
    Export {
        domain: Text,
        folder: PathBuf,
        /// [default: the latest]
        #[arg(long)]
        step: Option<u64>,
        /// As it was named in `restore`
        #[arg(long, default_value = "model")]
        part: Text,
        /// Take only this rank's tensors, where the ranks have different ones
        #[arg(long)]
        rank: Option<u32>,
        /// Start another file beyond this size
        #[arg(long, value_name = "SIZE", default_value = "5GB")]
        shard_size: ByteSize,
    },
    /// Make a checkpoint of the safetensors files in a folder, or of one file
    Import {
        domain: Text,
        folder: PathBuf,
        /// Training goes on after it [default: 0, or the one after the latest]
        #[arg(long, value_parser = clap::value_parser!(u64).range(..1 << 62))]
        step: Option<u64>,
        /// As it will be named in `restore`
        #[arg(long, default_value = "model")]
        part: Text,
    },
}

#[derive(Serialize)]
struct Listed<'a> {
    series: &'a Text,
    step: u64,
    ranks: usize,
    parts: Vec<&'a Text>,
    #[serde(flatten)]
    about: &'a About,
}

fn listed(Checkpoint { series, step, about, files }: &Checkpoint) -> Listed<'_> {
    let ranks = files.values().flat_map(BTreeMap::keys).unique().count();
    Listed { series, step: *step, ranks, parts: files.keys().collect(), about }
}

fn row(Listed { series, step, ranks, parts, about }: &Listed) -> [String; 6] {
    let metric = |(name, value): (&String, &Option<f64>)| {
        format!("{}={}", output::word(name), value.unwrap_or(f64::NAN))
    };
    let (time, metrics) =
        (about.time_ms.map_or("-".into(), output::time), about.metrics.iter().map(metric).join(" "));
    [
        output::word(series),
        step.to_string(),
        time,
        ranks.to_string(),
        output::line(&parts.iter().join(",")),
        metrics,
    ]
}

const HEADINGS: [&str; 6] = ["SERIES", ">STEP", "TIME", ">RANKS", "PARTS", "METRICS"];

pub fn run(Args { action, series }: Args, global: &Global) -> Result<()> {
    let series = series.as_deref();
    match action {
        Action::List { domain } => {
            let all = global.client()?.domain(domain).checkpoints()?;
            let all = all
                .iter()
                .filter(|it| series.is_none_or(|series| it.series == series))
                .map(listed)
                .collect_vec();
            output::show(global, &json!({"checkpoints": all}), || {
                output::aligned(HEADINGS, all.iter().map(row))
            })
        }
        Action::Show { domain, step } => {
            let domain = global.client()?.domain(domain);
            show(&domain, &find(&domain, series, step)?, global)
        }
        Action::Delete { domain, steps } => {
            let owner = global.owner(&domain)?;
            let doomed: Vec<_> =
                steps.iter().unique().map(|step| find(owner.domain(), series, Some(*step))).try_collect()?;
            output::counter("checkpoints deleted")
                .wrap_iter(doomed.iter())
                .try_for_each(|it| owner.delete_checkpoint(&it.series, it.step))?;
            output::show(global, &json!({"deleted": steps}), || format!("deleted {}\n", doomed.len()))
        }
        Action::Export { domain, folder, step, part, rank, shard_size } => {
            let domain = global.client()?.domain(domain);
            // Its snapshot keeps the blobs, even if the trainer prunes the checkpoint meanwhile.
            let _snapshot = domain.begin_with(Begin::new().ttl(EXPORT_TIME_MAX))?;
            let Checkpoint { step, files, .. } = find(&domain, series, step)?;
            let lacking = || {
                format!(
                    "checkpoint {step} has no part {part:?}; choose one of {:?} with --part",
                    files.keys()
                )
            };
            let chosen = files
                .get(&part)
                .with_context(lacking)?
                .iter()
                .filter(|(it, _)| rank.is_none_or(|rank| rank == **it));
            let mut blobs = Blobs::of(&domain);
            let found = blobs.part(chosen.map(|(_, file)| *file), true)?;
            ensure!(!found.tensors.is_empty(), "there is no tensor to export");
            if let Some(name) = &found.disputed {
                bail!(
                    "the ranks have different values of {name:?}, and do not say that they are shards; choose one with --rank"
                );
            }
            let names = folder::export(&mut blobs, &found, &folder, &part, shard_size.0)
                .with_context(|| format!("cannot export to {folder:?}"))?;
            output::show(global, &json!({"step": step, "files": names}), || {
                format!("exported step {step} as {}\n", names.join(", "))
            })
        }
        Action::Import { domain, folder, step, part } => {
            let series = series.unwrap_or(SERIES_DEFAULT);
            [("--series", series), ("--part", &part)]
                .iter()
                .try_for_each(|(what, name)| check_name(what, name))
                .map_err(client::Error::refused)?;
            create_if_missing(&global.creating_client()?, &domain)?;
            let owner = global.owner(&domain)?;
            let next = owner
                .domain()
                .checkpoints()?
                .iter()
                .rfind(|it| it.series == series)
                .map_or(0, |it| it.step + 1);
            let step = step.unwrap_or(next);
            ensure!(
                step >= next,
                "series {series} has a checkpoint of step {}, so --step must be above that",
                next - 1
            );
            let (file, blobs) = folder::import(owner.domain(), &folder)
                .with_context(|| format!("cannot import {folder:?}"))?;
            owner.add_checkpoint(series, step, &part, file, &blobs)?;
            output::show(global, &json!({"series": series, "step": step}), || {
                format!("imported as step {step} of {series}\n")
            })
        }
    }
}

fn find(domain: &Domain, series: Option<&str>, step: Option<u64>) -> Result<Checkpoint> {
    let all = domain.checkpoints()?;
    let names = all.iter().map(|it| it.series.as_str()).dedup().collect_vec();
    let series = series.unwrap_or(if let [only] = names[..] { only } else { SERIES_DEFAULT });
    let own = all.iter().filter(|it| it.series == series).collect_vec();
    ensure!(!all.is_empty(), "domain {} has no checkpoint", domain.name());
    ensure!(!own.is_empty(), "series {series:?} has no checkpoint; choose one of {names:?} with --series");
    let lacking =
        || format!("series {series} has only the steps {}", own.iter().map(|it| it.step).join(", "));
    own.iter()
        .rfind(|it| step.is_none_or(|step| step == it.step))
        .map(|it| (*it).clone())
        .with_context(lacking)
}

fn show(domain: &Domain, checkpoint: &Checkpoint, global: &Global) -> Result<()> {
    #[derive(Serialize)]
    struct Tensor<'a> {
        part: &'a Text,
        name: String,
        dtype: String,
        shape: Vec<u64>,
        bytes: u64,
    }
    let (mut blobs, mut tensors, listed) = (Blobs::of(domain), Vec::new(), listed(checkpoint));
    for (part, files) in &checkpoint.files {
        for (name, tensors::Tensor { about, .. }) in blobs.part(files.values().copied(), false)?.tensors {
            tensors.push(Tensor { part, name, dtype: about.dtype, shape: about.shape, bytes: about.bytes });
        }
    }
    let mut shown = json!(listed);
    shown["tensors"] = json!(tensors);
    let tensor_row = |Tensor { part, name, dtype, shape, bytes }: &Tensor| {
        [
            output::word(part),
            output::word(name),
            output::word(dtype),
            format!("{shape:?}"),
            ByteSize(*bytes).to_string(),
        ]
    };
    output::show(global, &shown, || {
        let table =
            output::aligned(["PART", "TENSOR", "TYPE", "SHAPE", ">SIZE"], tensors.iter().map(tensor_row));
        format!("{}\n{table}", output::aligned(HEADINGS, [row(&listed)]))
    })
}
