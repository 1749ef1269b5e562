//! Finds out that etcd was taken back in time, and then raises the floor in the lineage: every domain below it must go
//! on as a restored one does.
//!
//! Any one of these signs is enough:
//!
//! - etcd's raft log is too short for its revisions. `etcdutl snapshot restore` keeps the revisions and starts the log
//!   again.
//! - The cluster's ID has changed.
//! - etcd lacks a change that this daemon has seen. Each daemon notes in its own store how far etcd has come.

use std::time::{Duration, SystemTime};

use tracing::warn;

use crate::catalog::Catalog;
use crate::error::Error;
use crate::etcd::{Etcd, Span, Step};
use crate::layout::{Document, Keys, LEADER, Lineage, lineage_key, random, unchanged};
use crate::watermark::Watermark;

/// A restored cluster shows it until it has logged about as many entries that change no key as the lineage's
/// `raft_index`. Logins and leases are such entries, so a young log is padded to this length.
const RAFT_INDEX_MIN: u64 = 256;
/// Of an examination that other daemons' keep overtaking.
const TRIES_MAX: usize = 16;

/// Returns the lineage, once it accounts for all that has happened. `watermark` gives what was seen so far.
pub fn examine(
    etcd: &Etcd,
    prefix: &str,
    watermark: impl Fn() -> Watermark,
) -> Result<Document<Lineage>, Error> {
    for _ in 0..TRIES_MAX {
        let watermark = watermark();
        let catalog = Catalog::read_confirmed(etcd, prefix)?;
        let raft_index = etcd.raft_index()?;
        let (sign, old) = (sign(&catalog, raft_index, &watermark), catalog.lineage.as_ref());
        let (raft_index, now) =
            (raft_index.unwrap_or(0), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let since_ms = now.as_millis().try_into().unwrap_or(u64::MAX);
        let mut lineage =
            old.map_or(Lineage { origin: random(), since_ms, ..Lineage::default() }, |it| it.value);
        if sign.is_some() {
            depose_all(etcd, prefix, &catalog)?;
            let highest = catalog.marks().max(watermark.marks());
            lineage.floor = highest.leap(now.saturating_sub(Duration::from_millis(lineage.since_ms)));
            lineage.since_ms = since_ms;
        } else if let Some(old) = old {
            if (1..RAFT_INDEX_MIN).contains(&raft_index) {
                etcd.pad(RAFT_INDEX_MIN - raft_index)?;
                continue;
            } else if !old.value.is_outgrown_by(raft_index) {
                return Ok(old.clone());
            }
        }
        let (key, cluster_id) = (lineage_key(prefix), catalog.header.cluster_id);
        let put = Step::put(&key, &Document::new(Lineage { cluster_id, raft_index, ..lineage }).bytes);
        let written = etcd.transact(vec![unchanged(&key, old)], vec![put], vec![]);
        // Under an alarm it takes no put, and the old one still holds.
        if let (Err(Error::Refused(_)), Some(old), None) = (&written, old, sign) {
            return Ok(old.clone());
        }
        if written?.succeeded
            && let Some(sign) = sign
        {
            warn!(
                "etcd was restored from an earlier state, since {sign}. What was committed after that is lost. In \
                 every replicated domain the fences die, and unsettled effects count as possibly delivered."
            );
        }
    }
    Err(Error::Local("other daemons keep changing the lineage in etcd".into()))
}

/// A snapshot brings back the leaders of its time, with their leases, and nobody should wait for those.
fn depose_all(etcd: &Etcd, prefix: &str, catalog: &Catalog) -> Result<(), Error> {
    for (settings, entry) in catalog.living() {
        let (key, Some(leader)) = (Keys::new(prefix, settings).document(LEADER), &entry.leader) else {
            continue;
        };
        etcd.transact(vec![unchanged(&key, Some(leader))], vec![Step::delete(Span::only(&key))], vec![])?;
    }
    Ok(())
}

fn sign(catalog: &Catalog, raft_index: Option<u64>, watermark: &Watermark) -> Option<&'static str> {
    if watermark.contradicts(catalog) {
        return Some("it lacks changes that this daemon has seen");
    }
    let Document { value: lineage, revision, .. } = catalog.lineage.as_ref()?;
    if lineage.cluster_id != catalog.header.cluster_id {
        return Some("its cluster ID has changed");
    }
    // Each revision takes an entry of the raft log. A restore keeps the revisions, and starts the log again.
    let revisions = catalog.header.revision.abs_diff(*revision);
    let is_short = raft_index.is_some_and(|index| index <= lineage.raft_index + revisions);
    (is_short && lineage.raft_index > 0).then_some("its raft log has started again")
}
