//! A domain's blobs on disk.
//!
//! A file holds the content and nothing else, because clients are handed its descriptor. So its name carries
//! what a header would: `DIGEST.BYTES.COPY.blob1`, the last part being the format. A file gets that name only
//! once it is flushed.

mod pacer;
mod pipeline;

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use kernel_iface::sole_opener::is_sole_opener;
use nix::fcntl::{FallocateFlags, FcntlArg, OFlag, fallocate, fcntl};
use nix::sys::statvfs::statvfs;
use protocol::BlobDigest;
use smpdc_core::BlobFile;

pub use pipeline::{PIECE_BYTES, Pace, Source};

const FORMAT: &str = "blob1";
const PARTIAL: &str = "partial";
const SHRINK_BYTES: u64 = 4 << 20;
const IMPORT_FLUSH_BYTES: u64 = 8 << 20;
const LOG_RESERVE_BYTES_MAX: u64 = 1 << 30;

#[derive(Clone, Debug)]
pub struct BlobDirectory(PathBuf);

impl BlobDirectory {
    /// It is made by the first store.
    pub fn of(domain_directory: &Path) -> Self {
        Self(domain_directory.join("blobs"))
    }

    /// Removes what unfinished stores left, and returns the durable files with their ages, oldest first.
    pub fn recover(&self) -> anyhow::Result<Vec<(BlobFile, Duration)>> {
        let mut files = Vec::new();
        for path in self.paths()? {
            let context = || format!("cannot recover {}", path.display());
            if let Some(file) = parse(&path)? {
                let written = path.metadata().and_then(|found| found.modified()).with_context(context)?;
                files.push((file, written.elapsed().unwrap_or_default()));
            } else {
                fs::remove_file(&path).with_context(context)?;
            }
        }
        if !files.is_empty() {
            // A process that was killed may have named a file and not flushed the name.
            self.flush_names().with_context(|| format!("cannot flush {}", self.0.display()))?;
        }
        files.sort_by_key(|&(_, age)| std::cmp::Reverse(age));
        Ok(files)
    }

    /// Checks every file against its digest, and that each of `named` has one. Returns their number and bytes.
    pub fn verify(
        &self,
        named: impl IntoIterator<Item = BlobDigest>,
        progress: impl Fn(u64),
    ) -> anyhow::Result<(u64, u64)> {
        let (mut digests, mut bytes) = (std::collections::BTreeSet::new(), 0);
        for path in self.paths()? {
            let Some(file) = parse(&path)? else { continue };
            self.open(file).and_then(|content| self.check(file, &content))?;
            digests.insert(file.digest);
            bytes += file.bytes;
            progress(file.bytes);
        }
        for digest in named {
            ensure!(digests.contains(&digest), "{}: the file of blob {digest} is missing", self.0.display());
        }
        Ok((digests.len() as u64, bytes))
    }

    /// Returns once the file and its name would survive a power cut. A failure leaves nothing behind.
    pub fn store(&self, source: Source, bytes: u64, pace: &Pace) -> io::Result<BlobFile> {
        self.make()?;
        self.check_room(bytes)?;
        let copy = getrandom::u64()?;
        let mut path = self.0.join(format!("{copy:016x}.{PARTIAL}"));
        let content = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        let mut store = || {
            if pace.is_direct {
                fcntl(&content, FcntlArg::F_SETFL(OFlag::O_DIRECT))?;
            }
            match fallocate(&content, FallocateFlags::empty(), 0, bytes.max(1).cast_signed()) {
                Ok(()) | Err(nix::Error::EOPNOTSUPP) => {}
                Err(error) => return Err(error.into()),
            }
            let file = BlobFile { digest: pipeline::write(&content, source, bytes, pace)?, bytes, copy };
            content.set_len(bytes)?;
            content.sync_all()?;
            fs::rename(&path, self.path(file))?;
            path = self.path(file);
            self.flush_names().map(|()| file)
        };
        let stored = store().inspect_err(|_| _ = fs::remove_file(&path));
        pace.pacer.rest();
        stored
    }

    /// As `store`, for a domain that is not served yet. False, with nothing stored, if the digest is another's.
    pub fn import(&self, digest: BlobDigest, mut content: impl Read) -> io::Result<bool> {
        self.make()?;
        let (mut draft, mut hasher) = (tempfile::NamedTempFile::new_in(&self.0)?, blake3::Hasher::new());
        let mut piece = vec![0; 256 << 10];
        while let count @ 1.. = content.read(&mut piece)? {
            hasher.update(&piece[..count]);
            draft.write_all(&piece[..count])?;
            // The commits of other domains wait for all that one flush writes.
            if hasher.count() % IMPORT_FLUSH_BYTES < count as u64 {
                draft.as_file().sync_data()?;
            }
        }
        if hasher.finalize() != *digest.as_bytes() {
            return Ok(false);
        }
        draft.as_file().sync_all()?;
        draft.persist(self.path(BlobFile { digest, bytes: hasher.count(), copy: 0 }))?;
        self.flush_names().map(|()| true)
    }

    /// Those whose names can be read, whatever else is there.
    pub fn files(&self) -> Vec<BlobFile> {
        self.paths().unwrap_or_default().iter().filter_map(|path| parse(path).ok()?).collect()
    }

    /// Read-only, and of the right size.
    pub fn open(&self, file: BlobFile) -> anyhow::Result<File> {
        let path = self.path(file);
        let content = File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
        let bytes = content.metadata()?.len();
        ensure!(
            bytes == file.bytes,
            "{} is damaged: it has {bytes} bytes, not {}",
            path.display(),
            file.bytes
        );
        Ok(content)
    }

    /// Reads an opened file to its end, and rewinds it.
    pub fn check(&self, file: BlobFile, mut content: &File) -> anyhow::Result<()> {
        let (path, mut hasher) = (self.path(file), blake3::Hasher::new());
        hasher.update_reader(content).with_context(|| format!("cannot read {}", path.display()))?;
        let is_sound = hasher.finalize() == *file.digest.as_bytes();
        ensure!(is_sound, "{} is damaged: its content does not match its digest", path.display());
        Ok(io::Seek::rewind(&mut content)?)
    }

    /// Needs no flush: a file that comes back is named by nothing, and is freed again.
    pub fn remove(&self, file: BlobFile) -> io::Result<()> {
        let path = self.path(file);
        let content = File::options().write(true).open(&path);
        fs::remove_file(&path)?;
        let content = content?;
        // Freeing gigabytes at once can stall every log on the disk. A reader or another link needs it whole.
        if file.bytes > SHRINK_BYTES && content.metadata()?.nlink() == 0 && is_sole_opener(&content) {
            (0..file.bytes / SHRINK_BYTES)
                .rev()
                .try_for_each(|steps| content.set_len(steps * SHRINK_BYTES))?;
        }
        Ok(())
    }

    fn make(&self) -> io::Result<()> {
        match DirBuilder::new().mode(0o700).create(&self.0) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => Ok(()),
        }
    }

    /// Blobs leave the end of the disk to the logs, so that the commits which would free them go on.
    pub fn check_room(&self, bytes: u64) -> io::Result<()> {
        let disk = statvfs(self.0.parent().expect("it is in a domain's directory"))?;
        let [total, free] =
            [disk.blocks(), disk.blocks_available()].map(|blocks| blocks * disk.fragment_size());
        let reserve = (total / 16).min(LOG_RESERVE_BYTES_MAX);
        if total == 0 || bytes + reserve <= free {
            return Ok(());
        }
        let cause = format!("the disk has {free} bytes free, of which {reserve} are kept for the logs");
        Err(io::Error::new(ErrorKind::StorageFull, cause))
    }

    fn path(&self, BlobFile { digest, bytes, copy }: BlobFile) -> PathBuf {
        self.0.join(format!("{digest}.{bytes}.{copy:016x}.{FORMAT}"))
    }

    fn paths(&self) -> anyhow::Result<Vec<PathBuf>> {
        let listed = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()),
        };
        listed.with_context(|| format!("cannot list {}", self.0.display()))
    }

    /// The directory's own name too: whichever store made it may not have got this far.
    fn flush_names(&self) -> io::Result<()> {
        self.0.ancestors().take(2).try_for_each(|directory| File::open(directory)?.sync_all())
    }
}

/// `None` for what an unfinished store left.
fn parse(path: &Path) -> anyhow::Result<Option<BlobFile>> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let file = |digest: &str, bytes: &str, copy| {
        let copy = u64::from_str_radix(copy, 16).ok()?;
        Some(BlobFile { digest: digest.parse().ok()?, bytes: bytes.parse().ok()?, copy })
    };
    let parsed = match name.split('.').collect::<Vec<_>>()[..] {
        [_, PARTIAL] => return Ok(None),
        [digest, bytes, copy, FORMAT] => file(digest, bytes, copy),
        _ => None,
    };
    parsed.map(Some).with_context(|| format!("{} is not a blob that this version knows", path.display()))
}
