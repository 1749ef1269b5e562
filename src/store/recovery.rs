//! Rebuilds a domain from its directory, changing nothing there unless it is told that records are void.
//!
//! Recovery flushes the segments, drops their cache, restores the checkpoint, reads the index of each run, and follows
//! the chain of frames from where the manifest says. At the first place that holds no good frame:
//!
//! | The manifest's seal is further on | The checkpoint covers later records | A later frame says it was durable | Verdict |
//! |---|---|---|---|
//! | yes | | | damaged |
//! | | yes | | damaged |
//! | | | yes | damaged |
//! | no | no | no | the end of the log |
//!
//! A clean stop writes the seal. Every domain is checked before any one's leftovers are removed. Records from a tie
//! that a partner lacks onwards stay in the log, and the manifest lists their indexes as void before the domain is
//! served.

use std::collections::VecDeque;

use smpdc_core::DurableState;

use crate::directory::Directory;
use crate::error::Error;
use crate::files::{DomainFiles, Inventory};
use crate::frame::Position;
use crate::log::Log;
use crate::manifest::Manifest;
use crate::reader::{LogReader, damaged_at};
use crate::runs::RunFiles;
use crate::segment::{SEGMENT_PREFIX, SegmentReader, segment_name};

pub struct Recovered {
    pub files: DomainFiles,
    pub durable: DurableState,
    pub log: Log,
    pub checkpoint_bytes: u64,
    /// The log's length at the last batch that the checkpoint covers.
    pub checkpointed_length: u64,
}

/// What is known about the first place in the log that holds no good frame.
#[derive(Clone, Copy, Debug)]
struct Evidence {
    is_below_seal: bool,
    is_below_checkpoint: bool,
    is_below_a_flush: bool,
}

#[derive(Debug, PartialEq)]
enum Verdict {
    /// Nothing was written there, or a crash tore it before anybody was told.
    EndOfLog,
    Damaged(&'static str),
}

fn judge(evidence: Evidence) -> Verdict {
    match evidence {
        Evidence { is_below_seal: true, .. } => Verdict::Damaged("the log went further at a clean stop"),
        Evidence { is_below_checkpoint: true, .. } => Verdict::Damaged("the checkpoint covers later records"),
        Evidence { is_below_a_flush: true, .. } => {
            Verdict::Damaged("a later frame shows that it was durable")
        }
        Evidence { .. } => Verdict::EndOfLog,
    }
}

/// `nonce` must be random, and new each time. The records from `void_from` on are made void for good.
pub fn recover(
    directory: Directory,
    seed: u64,
    nonce: u64,
    void_from: Option<u64>,
) -> Result<Recovered, Error> {
    let manifest = Manifest::read(&directory, seed)?;
    let Manifest { log_start, last_segment, checkpoint, .. } = manifest;
    check_no_later_frames(&directory, seed, last_segment)?;
    let mut segments = VecDeque::new();
    for number in log_start.position.segment..=last_segment {
        // A killed daemon's writes may still be in a cache, and what is served must outlive a power cut.
        directory.open(&segment_name(number))?.sync()?;
        segments.push_back(SegmentReader::open(&directory, seed, number)?.segment);
    }

    let mut durable = DurableState::new(manifest.settings.clone());
    if let Some(checkpoint) = checkpoint {
        checkpoint.restore(&directory, seed, &mut durable)?;
    }
    let run_files = RunFiles::new(directory.clone(), seed, &[]);
    let runs = manifest.runs.iter().map(|run| run_files.load(*run));
    durable.ledger_mut().restore_runs(runs.collect::<Result<_, _>>()?);
    let checkpoint_index = durable.index();
    durable.log_starts_above(log_start.index);
    durable
        .leave_out(manifest.voids.iter().cloned().chain(void_from.map(|first| first..=u64::MAX)).collect());
    let mut log = Log::new(seed, nonce, log_start, segments.clone());
    let mut checkpointed_length = 0;
    let mut reader = LogReader::new(&directory, seed, log_start, last_segment);
    while let Some(frame) = reader.next()? {
        let replayed = frame.batch.map_or(Ok(()), |batch| durable.replay(batch));
        replayed.map_err(|cause| damaged_at(&directory, frame.header.position, cause))?;
        log.pass(&frame.header, frame.checksum, true);
        if frame.header.last_index <= checkpoint_index {
            checkpointed_length = log.length();
        }
    }

    let end = log.tail();
    let evidence = Evidence {
        is_below_seal: end.position < manifest.sealed,
        is_below_checkpoint: end.index < checkpoint_index,
        is_below_a_flush: is_below_a_flush(&directory, seed, end.position, last_segment)?,
    };
    if let Verdict::Damaged(proof) = judge(evidence) {
        return Err(damaged_at(&directory, end.position, format_args!("the frame here is bad, and {proof}")));
    }
    let checkpoint_bytes = checkpoint.map_or(0, |checkpoint| checkpoint.extent.bytes);
    let files = DomainFiles::new(
        directory,
        seed,
        Inventory { manifest, segments, spares: Vec::new(), doubtful_runs: Vec::new() },
    );
    if let Some(first) = void_from.filter(|first| *first <= durable.index()) {
        files.make_void(first..=durable.index())?;
    }
    Ok(Recovered { files, durable, log, checkpoint_bytes, checkpointed_length })
}

/// Looks at every block from `end` on, since a bad frame hides where the next one starts.
fn is_below_a_flush(
    directory: &Directory,
    seed: u64,
    end: Position,
    last_segment: u64,
) -> Result<bool, Error> {
    for number in end.segment..=last_segment {
        let mut reader = SegmentReader::open(directory, seed, number)?;
        for block in end.max(Position::start_of(number)).block..reader.segment.blocks {
            if reader.header(block)?.is_some_and(|(header, _)| header.flushed > end) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// A segment is named in the manifest before it is used. One that is used and not named shows an old manifest.
fn check_no_later_frames(directory: &Directory, seed: u64, last_segment: u64) -> Result<(), Error> {
    let names = directory.list()?;
    let numbers = names.iter().filter_map(|name| name.strip_prefix(SEGMENT_PREFIX)?.parse::<u64>().ok());
    for number in numbers.filter(|&number| number > last_segment) {
        let mut reader = SegmentReader::open(directory, seed, number)?;
        let first = Position::start_of(number);
        if reader.header(first.block)?.is_some() {
            return Err(damaged_at(
                directory,
                first,
                "it holds records, and the manifest is too old to name it",
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_ends_only_where_nothing_shows_that_it_went_on() {
        for bits in 0..8 {
            let [is_below_seal, is_below_checkpoint, is_below_a_flush] = [1, 2, 4].map(|bit| bits & bit != 0);
            let evidence = Evidence { is_below_seal, is_below_checkpoint, is_below_a_flush };
            assert_eq!(judge(evidence) == Verdict::EndOfLog, bits == 0, "{evidence:?}");
        }
    }
}
