//! Makes a new store of what a damaged one can still prove, and says what is lost.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use host::buffers::BlobDirectory;
use protocol::{BlobDigest, CommitInfo, Text};
use serde::Serialize;
use smpdc_core::{Coordinator, DurableState, Marks, Torn};
use store::{DamagedDomain, DamagedStore, FileSystem, Lock, Remains, Store};

use crate::archive::DomainSummary;
use crate::successor::Successor;

#[derive(Serialize)]
pub struct Salvaged {
    pub domains: Vec<SalvagedDomain>,
    /// The domains that are stored in etcd, and not here.
    pub replicated: Vec<Text>,
    /// What belongs to none of `domains`.
    pub lost: Vec<String>,
}

#[derive(Serialize)]
pub struct SalvagedDomain {
    /// Its `index` is that of the last record kept.
    #[serde(flatten)]
    pub kept: DomainSummary,
    pub lost: Vec<String>,
    /// The decisions that can still be read and are not kept.
    pub lost_commits: Vec<CommitInfo>,
}

/// Only reads `data`. With `keeps_parts`, no domain goes back for the sake of a partner that has lost a commit.
/// `progress` is told what it starts to do.
pub fn salvage(data: &Path, into: &Path, keeps_parts: bool, progress: impl Fn(String)) -> Result<Salvaged> {
    let _lock = Lock::shared(data)?;
    let DamagedStore { floors: mut marks, damaged_domains, replicated, mut lost } =
        Store::damaged_domains(Arc::new(FileSystem), data)?;
    let source = data.canonicalize()?;
    let existing = std::path::absolute(into)?.ancestors().find_map(|ancestor| ancestor.canonicalize().ok());
    ensure!(
        !existing.is_some_and(|it| it.starts_with(source)),
        "{into:?} is inside the store that is salvaged"
    );

    let each = |doing: &'static str| {
        let (progress, count) = (&progress, damaged_domains.len());
        (1..).zip(&damaged_domains).map(move |(number, damaged)| {
            progress(format!("{doing} domain {number} of {count}"));
            damaged
        })
    };
    let mut remains: Vec<_> = each("searching").map(|damaged| damaged.search(u64::MAX)).collect();
    remains.iter().for_each(|remains| marks.raise(remains.durable.marks()));
    marks.raise(Marks { index: 0, generation: host::flows::salvage(data, &mut lost) });
    if !keeps_parts {
        cut_back(&damaged_domains, &mut remains);
    }
    note_torn(&mut remains);

    let mut successor = Successor::begin(into, marks, Duration::ZERO)?;
    let copy = |(damaged, remains)| copy_domain(damaged, remains, &mut successor);
    let domains = each("copying").zip(remains).map(copy).collect::<Result<_>>()?;
    successor.finish()?;
    Ok(Salvaged { domains, replicated, lost })
}

/// Takes each domain back to before the first commit that it shares with a domain that no longer has it.
fn cut_back(damaged_domains: &[DamagedDomain], remains: &mut [Remains]) {
    // A checkpoint with holes cannot say what it shared.
    let whole: Vec<&DurableState> = remains.iter().filter(|it| !it.has_holes).map(|it| &it.durable).collect();
    let coordinator = Coordinator::recover(&whole);
    for (damaged, remains) in damaged_domains.iter().zip(remains) {
        if let Some(end) = coordinator.void_from(damaged.settings().identity) {
            *remains = damaged.search(end);
            remains.lost.push(format!(
                "every record from index {end} on: they rest on a commit that another domain does not have"
            ));
        }
    }
}

fn note_torn(remains: &mut [Remains]) {
    remains.iter_mut().for_each(|remains| remains.durable.close_ties());
    let torn = Coordinator::torn(&remains.iter().map(|remains| &remains.durable).collect::<Vec<_>>());
    for Torn { lacking, index, holding } in torn {
        for remains in remains.iter_mut().filter(|remains| remains.durable.settings().full_name() == lacking)
        {
            remains.lost.push(format!(
                "its parts of commits whose other parts domain {holding} keeps, up to index {index}"
            ));
        }
    }
}

fn copy_domain(
    damaged: &DamagedDomain,
    remains: Remains,
    successor: &mut Successor,
) -> Result<SalvagedDomain> {
    let Remains { durable, mut lost, lost_commits, .. } = remains;
    let (mut kept, mut wanted) =
        (DomainSummary::of(&durable), durable.named_blobs().collect::<BTreeSet<BlobDigest>>());
    let runs: Vec<_> = durable.ledger().runs().map(|run| run.file).collect();
    let (source, target) = (BlobDirectory::of(damaged.path()), successor.add(durable)?);
    for run in runs {
        successor.add_run(run, damaged.run_files().content(run)?)?;
    }
    for file in source.files() {
        // Checked first, so that an error of the copy is one of the new disk.
        let content = || source.open(file).and_then(|content| source.check(file, &content).map(|()| content));
        if wanted.contains(&file.digest)
            && let Ok(content) = content()
            && target.import(file.digest, content)?
        {
            wanted.remove(&file.digest);
            kept.blobs += 1;
        }
    }
    lost.extend(wanted.iter().map(|digest| format!("blob {digest}: its file is damaged or missing")));
    Ok(SalvagedDomain { kept, lost, lost_commits })
}
