//! Reads a backup, to check it or to make a store of it.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use protocol::Durability;
use smpdc_core::DurableState;

use crate::archive::{ITEM_BYTES_MAX, Item, Reader, Summary, decode_epochs};
use crate::successor::Successor;

/// Checks that it is whole and unchanged. `expect` is told about how long it is.
pub fn inspect(input: impl Read, expect: impl FnOnce(u64)) -> Result<Summary> {
    let (mut reader, head) = Reader::start(input, ITEM_BYTES_MAX)?;
    expect(head.bytes);
    while !matches!(reader.next()?, Item::End) {}
    Ok(reader.summary)
}

/// As `inspect`, and makes the empty directory `data` a store. After an error it is empty again.
/// With `makes_local`, replicated domains become local ones.
pub fn restore(
    input: impl Read,
    expect: impl FnOnce(u64),
    data: &Path,
    makes_local: bool,
) -> Result<Summary> {
    let (mut reader, head) = Reader::start(input, ITEM_BYTES_MAX)?;
    expect(head.bytes);
    let age = SystemTime::UNIX_EPOCH.elapsed()?.saturating_sub(Duration::from_millis(head.time_ms));
    let (mut successor, mut blobs) = (Successor::begin(data, head.marks, age)?, None);
    let mut names = BTreeSet::new();
    loop {
        match (reader.next()?, &blobs) {
            (Item::Domain(settings, summary), _) if summary.replicated && !makes_local => {
                blobs = None;
                successor.add_replicated(read_image(&mut reader, DurableState::new(*settings))?)?;
            }
            (Item::Domain(mut settings, summary), _) => {
                let name = &summary.domain;
                ensure!(
                    names.insert(name.clone()),
                    "it has both a local and a replicated domain {name}; restore it without --local"
                );
                if summary.replicated {
                    (settings.durability, settings.catalog_entry) = (Durability::CrashDurable, None);
                }
                blobs = Some(successor.add(read_image(&mut reader, DurableState::new(*settings))?)?);
            }
            (Item::Run(run), Some(_)) => {
                successor.add_run(run, reader.content())?;
            }
            (Item::Blob(digest), Some(blobs)) => {
                let content = reader.content();
                let is_sound = blobs.import(digest, content).with_context(|| format!("at blob {digest}"))?;
                if !is_sound && !matches!(reader.next()?, Item::Missing(_)) {
                    bail!("blob {digest} does not match its digest");
                }
            }
            (Item::Missing(_), _) => {}
            (Item::End, _) => return successor.finish().map(|()| reader.summary),
            _ => return Err(reader.out_of_order()),
        }
    }
}

fn read_image(reader: &mut Reader<impl Read>, mut durable: DurableState) -> Result<DurableState> {
    let mut epochs = Vec::new();
    loop {
        match reader.next()? {
            Item::Image(chunk) if chunk.is_empty() => return Ok(durable),
            Item::Image(chunk) => durable.restore(&chunk)?,
            Item::Epochs(block) => epochs = decode_epochs(&block)?,
            Item::Decisions(block) => durable.ledger_mut().salvage(&epochs, &block)?,
            _ => return Err(reader.out_of_order()),
        }
    }
}
