//! `smpdc verify`.

use std::sync::Arc;

use host::buffers::BlobDirectory;
use indicatif::ProgressBar;
use protocol::Text;
use serde::Serialize;
use smpdc_core::Coordinator;
use store::{FileSystem, Lock, Recovered, Store};

use crate::global::Global;
use crate::output;

#[derive(Serialize)]
struct Checked {
    domain: Text,
    index: u64,
    keys: u64,
    decisions: u64,
    effects: u64,
    disk_bytes: u64,
    blobs: u64,
    blob_bytes: u64,
}

pub fn run(global: &Global) -> anyhow::Result<()> {
    let path = global.store()?;
    let _lock = Lock::shared(&path)?;
    let locations = Store::open(Arc::new(FileSystem), &path)?.locations()?;
    // The recovery that a start would make, of which nothing is kept.
    let replayed = output::counter("domains read").wrap_iter(locations.iter());
    let recovered = replayed.map(|location| location.recover(0)).collect::<Result<Vec<_>, _>>()?;
    Coordinator::check(&recovered.iter().map(|recovered| &recovered.durable).collect::<Vec<_>>())
        .map_err(store::Error::from)?;
    let bar = output::progress_bar();
    bar.set_length(recovered.iter().map(bytes_to_check).sum());
    let domains = recovered.iter().map(|it| check(it, &bar)).collect::<anyhow::Result<Vec<_>>>()?;
    drop(bar);
    host::flows::verify(&path)?;
    if global.json {
        return output::json(&serde_json::json!({"ok": true, "domains": domains}));
    }
    let rows = domains.iter().map(
        |Checked { domain, index, keys, decisions, effects, disk_bytes, blobs, blob_bytes }| {
            [domain as &dyn ToString, index, keys, decisions, effects, disk_bytes, blobs, blob_bytes]
                .map(ToString::to_string)
        },
    );
    output::table(
        ["DOMAIN", ">INDEX", ">KEYS", ">DECISIONS", ">EFFECTS", ">DISK BYTES", ">BLOBS", ">BLOB BYTES"],
        rows,
    )?;
    output::print("The store is sound.")
}

fn bytes_to_check(recovered: &Recovered) -> u64 {
    let blobs = BlobDirectory::of(recovered.files.path()).files().into_iter().map(|file| file.bytes);
    recovered.durable.ledger().runs().map(|run| run.file.bytes).chain(blobs).sum()
}

fn check(recovered: &Recovered, bar: &ProgressBar) -> anyhow::Result<Checked> {
    let (durable, usage) = (&recovered.durable, recovered.durable.usage());
    durable
        .ledger()
        .runs()
        .try_for_each(|run| recovered.files.runs.verify(run.file).map(|()| bar.inc(run.file.bytes)))?;
    let (blobs, blob_bytes) =
        BlobDirectory::of(recovered.files.path()).verify(durable.named_blobs(), |bytes| bar.inc(bytes))?;
    Ok(Checked {
        domain: durable.settings().listed_name(),
        index: durable.index(),
        keys: usage.keys,
        decisions: usage.decisions,
        effects: usage.effects,
        disk_bytes: recovered.files.bytes(),
        blobs,
        blob_bytes,
    })
}
