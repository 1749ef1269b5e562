//! A disk in memory that does the worst that `docs/guarantees.md` allows a disk to do.

mod calls;
mod nodes;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use fastrand::Rng;
use kernel_iface::aligned::BLOCK_BYTES;
use kernel_iface::engine::Write;
use kernel_iface::log_file::WriteMode;

use nodes::{DirectoryNode, FileNode};

pub const ROOT: &str = "/simulated";

#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<Volume>>);

/// What happens at one of the next calls that change the disk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trap {
    /// It fails.
    Error,
    /// The process dies: it and all later ones fail, and change nothing.
    Death,
}

/// A flipped byte. Flipping it again mends it.
pub struct Rot {
    pub path: PathBuf,
    pub offset: usize,
    file: usize,
    bits: u8,
}

/// A descriptor that the log is written through.
struct LogHandle {
    descriptor: Weak<File>,
    file: usize,
    directory: usize,
    mode: WriteMode,
}

/// Files and directories are numbered alike, and the root is 0.
struct Volume {
    files: BTreeMap<usize, FileNode>,
    directories: BTreeMap<usize, DirectoryNode>,
    handles: Vec<LogHandle>,
    random: Rng,
    /// With the number of calls that succeed first.
    trap: Option<(Trap, u32)>,
    is_dead: bool,
    is_lying: bool,
    errors: u64,
    bytes_max: usize,
    log_writes: u64,
    /// By directory, the serials of the last two log writes that were flushed.
    flushes: BTreeMap<usize, [u64; 2]>,
}

impl SimulatedDisk {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Volume {
            files: BTreeMap::new(),
            directories: [(0, DirectoryNode::default())].into(),
            handles: Vec::new(),
            random: Rng::with_seed(seed),
            trap: None,
            is_dead: false,
            is_lying: false,
            errors: 0,
            bytes_max: usize::MAX,
            log_writes: 0,
            flushes: BTreeMap::new(),
        })))
    }

    /// What faults leave behind follows from the latest seed.
    pub fn reseed(&self, seed: u64) {
        self.volume().random.seed(seed);
    }

    /// A lying disk says that a log's write is flushed, and keeps it in its cache.
    pub fn set_lying(&self, is_lying: bool) {
        self.volume().is_lying = is_lying;
    }

    pub fn set_trap(&self, trap: Option<(Trap, u32)>) {
        self.volume().trap = trap;
    }

    /// Whether a `Trap::Death` has sprung.
    pub fn is_dead(&self) -> bool {
        self.volume().is_dead
    }

    /// How often a `Trap::Error` has sprung.
    pub fn errors(&self) -> u64 {
        self.volume().errors
    }

    /// `None` is room without end.
    pub fn leave_free(&self, bytes: Option<usize>) {
        let mut volume = self.volume();
        volume.bytes_max = bytes.map_or(usize::MAX, |bytes| volume.used_bytes() + bytes);
    }

    /// Does a write that the engine was given.
    pub fn complete(&self, write: &Write) -> io::Result<()> {
        let mut volume = self.volume();
        let (file, directory, mode) = volume.start(write, write.buffer.len());
        let (attempt, serial) = (volume.attempt(), volume.log_writes);
        let Volume { files, random, flushes, is_dead, is_lying, .. } = &mut *volume;
        let (file, first) = (files.entry(file).or_default(), to_usize(write.offset) / BLOCK_BYTES);
        match attempt {
            Err(_) if *is_dead => {}
            Err(_) => file.fail_flush(random),
            Ok(()) if *is_lying => return Ok(()),
            Ok(()) if write.sync => file.flush(),
            Ok(()) if mode == WriteMode::Cached => return Ok(()),
            Ok(()) => file.flush_blocks(first..first + write.buffer.len() / BLOCK_BYTES),
        }
        attempt.inspect(|()| {
            let last_two = flushes.entry(directory).or_default();
            *last_two = [last_two[1], serial];
        })
    }

    /// Does all, some or none of a write whose process has died, and flushes nothing.
    pub fn abandon(&self, write: &Write) {
        let mut volume = self.volume();
        let blocks = write.buffer.len() / BLOCK_BYTES;
        let done = volume.random.usize(..=2 * blocks + 1).min(blocks);
        volume.start(write, done * BLOCK_BYTES);
    }

    /// The process is gone. The page cache is not.
    pub fn lose_process(&self) {
        let mut volume = self.volume();
        (volume.is_dead, volume.trap) = (false, None);
        volume.handles.clear();
    }

    /// Returns how many blocks were not flushed, and how many changes to directories it forgot.
    pub fn lose_power(&self) -> (usize, usize) {
        let Volume { files, directories, random, .. } = &mut *self.volume();
        let blocks = files.values_mut().map(|file| file.lose_power(random)).sum();
        (blocks, directories.values_mut().map(|directory| directory.lose_power(random)).sum())
    }

    /// Flips bits in a byte at rest. Unless the logs are sealed it spares each one's last flush, where
    /// `docs/guarantees.md` admits that damage passes for a torn write.
    pub fn rot(&self, is_sealed: bool) -> Option<Rot> {
        let mut volume = self.volume();
        let files = volume.files_below(0, ROOT.as_ref());
        let (path, directory, file) = volume.random.choice(files)?;
        let proven = volume.flushes.get(&directory).map_or(0, |last_two| last_two[0]);
        let Volume { files, random, .. } = &mut *volume;
        let node = files.get_mut(&file)?;
        let is_proven = |block| node.log_writes.get(&block).is_none_or(|&serial| serial <= proven);
        let spans = node.written_spans().filter(|span| is_sealed || is_proven(span.start / BLOCK_BYTES));
        let span = random.choice(spans.collect::<Vec<_>>())?;
        let (offset, bits) = (random.usize(span), random.u8(1..));
        node.flip(offset, bits);
        Some(Rot { path, offset, file, bits })
    }

    pub fn mend(&self, rot: &Rot) {
        self.volume().files.entry(rot.file).or_default().flip(rot.offset, rot.bits);
    }

    fn volume(&self) -> MutexGuard<'_, Volume> {
        self.0.lock().expect("a panic ends the simulation")
    }
}

impl Volume {
    /// Comes before each change, and says whether it succeeds.
    fn attempt(&mut self) -> io::Result<()> {
        match &mut self.trap {
            _ if self.is_dead => {}
            None => return Ok(()),
            Some((_, calls @ 1..)) => {
                *calls -= 1;
                return Ok(());
            }
            Some((Trap::Error, _)) => self.errors += 1,
            Some((Trap::Death, _)) => self.is_dead = true,
        }
        self.trap = None;
        Err(io::Error::other("a simulated fault"))
    }

    /// Puts the first `bytes` of a log write into the cache.
    fn start(&mut self, write: &Write, bytes: usize) -> (usize, usize, WriteMode) {
        let handle =
            self.handles.iter().find(|handle| handle.descriptor.as_ptr() == Arc::as_ptr(&write.file));
        let &LogHandle { file, directory, mode, .. } =
            handle.expect("the log is opened before it is written");
        let (node, offset) = (self.files.entry(file).or_default(), to_usize(write.offset));
        assert!(offset + write.buffer.len() <= node.length(), "the log is written only into written space");
        self.log_writes += 1;
        node.write(&write.buffer[..bytes], offset);
        let blocks = offset / BLOCK_BYTES..(offset + bytes) / BLOCK_BYTES;
        node.log_writes.extend(blocks.map(|block| (block, self.log_writes)));
        (file, directory, mode)
    }

    fn find(&self, path: &Path) -> io::Result<usize> {
        let mut names = path.strip_prefix(ROOT).map_err(|_| ErrorKind::NotFound)?.iter();
        let found =
            names.try_fold(0, |node, name| self.directories.get(&node)?.entries.get(name.to_str()?).copied());
        Ok(found.ok_or(ErrorKind::NotFound)?)
    }

    /// Each with its directory.
    fn files_below(&self, directory: usize, path: &Path) -> Vec<(PathBuf, usize, usize)> {
        let below = |(name, &node): (&String, &usize)| match self.directories.contains_key(&node) {
            true => self.files_below(node, &path.join(name)),
            false => vec![(path.join(name), directory, node)],
        };
        self.directories[&directory].entries.iter().flat_map(below).collect()
    }

    fn used_bytes(&self) -> usize {
        self.files_below(0, "".as_ref()).iter().map(|(.., file)| self.files[file].length()).sum()
    }
}

fn to_usize(offset: u64) -> usize {
    offset.try_into().expect("a simulated file fits in memory")
}
