//! Bytes as a domain's log or checkpoint. The files are written here as `src/store` describes them, with good checksums
//! around whatever the input says, so that recovery reads all of it. What recovery accepts must then serve.

use std::path::Path;
use std::sync::Arc;

use lab::check::disk::{ROOT, SimulatedDisk};
use serde::Serialize;
use serde_json::{Value as Json, json};
use smpdc_core::{Coordinator, DomainSettings, DurableState};
use store::{Disk, Store};
use xxhash_rust::xxh3::xxh3_64_with_seed as checksum;

use super::served::{Served, settings};

const BLOCK_BYTES: usize = 4096;
const SEGMENT_BLOCKS: usize = 16;
/// Ends each piece of an input: a frame or a chunk.
const SEPARATOR: &[u8; 4] = b"\xc1END";

/// Each piece is a frame: three bytes that change one byte of its header, and its payload.
pub fn log(input: &[u8]) {
    let mut segments = [1, 2].map(segment);
    let (mut previous, mut place) = (0, 0);
    for (index, piece) in (1..).zip(pieces(input)) {
        let Some((&[offset, bits, is_sealed], payload)) = piece.split_first_chunk() else { continue };
        let (number, block) = (place / (SEGMENT_BLOCKS - 1), place % (SEGMENT_BLOCKS - 1) + 1);
        let position = ((number as u64 + 1) << 16) + block as u64;
        let flags_and_length = 3 << 32 | payload.len() as u64;
        let words = [0, position, previous, 0, position, index, checksum(payload, seed()), flags_and_length];
        let mut frame = words.map(u64::to_le_bytes).concat();
        frame[usize::from(offset) % 64] ^= bits;
        previous = checksum(&frame[8..], seed()) ^ u64::from(is_sealed == 0);
        frame[..8].copy_from_slice(&previous.to_le_bytes());
        frame.extend(payload);
        let room =
            segments.get_mut(number).and_then(|file| file[block * BLOCK_BYTES..].get_mut(..frame.len()));
        let Some(room) = room else { break };
        room.copy_from_slice(&frame);
        place += frame.len().div_ceil(BLOCK_BYTES);
    }
    let [first, second] = segments;
    recover(Json::Null, 0, &[("log-000000000001", first), ("log-000000000002", second)]);
}

/// Each piece is a chunk, after three bytes that may change one byte of the finished file.
pub fn checkpoint(input: &[u8]) {
    let Some((&[low, high, bits], input)) = input.split_first_chunk() else { return };
    let (mut file, last_checksum) = chunked(b"SMPDCckp", seed(), pieces(input));
    let entry = json!({"index": 1, "extent": {"bytes": file.len(), "checksum": last_checksum}});
    if let Some(byte) = file.get_mut(usize::from(u16::from_le_bytes([low, high]))) {
        *byte ^= bits;
    }
    let logs = [("log-000000000001", segment(1)), ("log-000000000002", segment(2))];
    recover(entry, 1000, &[logs.as_slice(), &[("checkpoint-00000000000000000001", file)]].concat());
}

fn recover(checkpoint: Json, log_start_index: u64, files: &[(&str, Vec<u8>)]) {
    #[derive(Serialize)]
    struct Manifest {
        settings: DomainSettings,
        checkpoint: Json,
        log_start: Json,
        last_segment: u64,
        sealed: Json,
    }
    let sealed = json!({"segment": 1, "block": 1});
    let log_start = json!({"position": sealed, "previous": 0, "index": log_start_index});
    let manifest = Manifest { settings: settings(), checkpoint, log_start, last_segment: 2, sealed };
    let listing = json!({"number": 1, "name": "d", "seed": seed()});
    let catalog = json!({"domains": [listing], "last_number": 1, "index_floor": 0, "generation_floor": 0});

    let (disk, root) = (SimulatedDisk::new(0), Path::new(ROOT));
    let (directory, write) = (root.join("domains/1-d"), |path: &Path, bytes: &[u8]| {
        disk.create(path).and_then(|file| file.write_at(bytes, 0)).unwrap();
    });
    disk.create_directory(&root.join("domains")).and_then(|()| disk.create_directory(&directory)).unwrap();
    write(&root.join("catalog"), &document(b"SMPDCcat", 0, &catalog));
    write(&directory.join("manifest"), &document(b"SMPDCman", seed(), &manifest));
    files.iter().for_each(|(name, bytes)| write(&directory.join(name), bytes));

    let locations = Store::open(Arc::new(disk), root).and_then(|store| store.locations()).unwrap();
    let Ok(mut recovered) = locations[0].recover(0) else { return };
    let Ok(()) = Coordinator::check(&[&recovered.durable]) else { return };
    if let Some(first) = Coordinator::recover(&[&recovered.durable]).void_from(settings().identity) {
        let Ok(voided) = locations[0].recover_voiding(0, Some(first)) else { return };
        recovered = voided;
    }
    let mut core = Served::start(recovered.durable);
    let groups = ["owner.acquire", "commit.", "effect.", "state.", "round.evidence", "epoch."];
    core.play(|method| groups.iter().any(|start| method.starts_with(start)), |_, _| {});
    core.wait(100_000);
    let mut restored = DurableState::new(settings());
    core.image(256).iter().for_each(|chunk| restored.restore(chunk).unwrap());
}

fn seed() -> u64 {
    u64::from_le_bytes([7; 8])
}

fn pieces(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let end = input.array_windows().position(|window| window == SEPARATOR)?;
        input.split_off(..end + SEPARATOR.len()).map(|piece| &piece[..end])
    })
}

fn segment(number: u64) -> Vec<u8> {
    let label = document(b"SMPDClog", seed(), &json!({"number": number, "blocks": SEGMENT_BLOCKS}));
    let mut file = vec![0; SEGMENT_BLOCKS * BLOCK_BYTES];
    file[..label.len()].copy_from_slice(&label);
    file
}

fn document(magic: &[u8; 8], seed: u64, document: &impl Serialize) -> Vec<u8> {
    chunked(magic, seed, [rmp_serde::to_vec_named(document).unwrap().as_slice()]).0
}

/// With the last chunk's checksum.
fn chunked<'a>(magic: &[u8; 8], mut seed: u64, chunks: impl IntoIterator<Item = &'a [u8]>) -> (Vec<u8>, u64) {
    let mut file = [&magic[..], &1_u32.to_le_bytes()].concat();
    for chunk in chunks {
        seed = checksum(chunk, seed);
        file.extend(
            [&u32::try_from(chunk.len()).unwrap().to_le_bytes()[..], &seed.to_le_bytes(), chunk].concat(),
        );
    }
    (file, seed)
}

pub fn log_samples() -> Vec<Vec<u8>> {
    let mut core = Served::start(DurableState::new(settings()));
    core.play(|_| true, |_, _| {});
    let frames: Vec<_> =
        core.batches.iter().map(|batch| [&[0, 0, 1], &batch[..], SEPARATOR].concat()).collect();
    (1..=frames.len()).map(|count| frames[..count].concat()).collect()
}

pub fn checkpoint_samples() -> Vec<Vec<u8>> {
    let mut samples = Vec::new();
    let sample = |core: &mut Served, _| {
        let mut copy = Served::start(DurableState::new(settings()));
        copy.domain = core.domain.clone();
        let chunks = copy.image(256).into_iter().flat_map(|chunk| [chunk, SEPARATOR.into()].concat());
        samples.push([0; 3].into_iter().chain(chunks).collect());
    };
    Served::start(DurableState::new(settings())).play(|_| true, sample);
    samples.dedup();
    samples
}
