//! Writes a backup of the domains as they were at one instant.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use host::buffers::BlobDirectory;
use protocol::{BlobDigest, FullName};
use serde_bytes::ByteBuf;
use smpdc_core::{BlobFile, Domain, DomainSettings, Image, Marks, RunFile};
use store::{FileSystem, RunBlocks, RunFiles};

use crate::archive::{DomainSummary, Head, Item, Writer};
use crate::replicated::{ReplicatedCut, Sources};

const CHUNK_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Cut {
    pub time_ms: u64,
    /// Of everything in the store, flows and deleted domains included.
    pub marks: Marks,
    pub domains: Vec<DomainCut>,
    pub missing: Vec<String>,
    pub audience: Audience,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Audience {
    /// The backup is of the whole store, as it is.
    #[default]
    Store,
    /// It is of one domain, and holds no secret of the daemon's.
    Domain { is_administrator: bool },
}

impl Audience {
    fn show(self, settings: DomainSettings, image: Image) -> (DomainSettings, Image) {
        match self {
            Self::Store => (settings, image),
            Self::Domain { is_administrator } => {
                (settings.for_creator(is_administrator), image.for_creator())
            }
        }
    }
}

pub struct DomainCut {
    settings: DomainSettings,
    summary: DomainSummary,
    image: Image,
    files: Vec<BlobFile>,
    directory: BlobDirectory,
    runs: RunFiles,
    /// The domain removes no blob's file while this has a second owner.
    pub hold: Arc<()>,
}

impl DomainCut {
    /// It copies little: an image shares its memory with the domain.
    pub fn of(domain: &Domain, directory: &Path, hold: Arc<()>) -> Self {
        let (settings, summary) = (domain.settings().clone(), DomainSummary::of(domain.durable()));
        let (runs, directory) =
            (RunFiles::of(Arc::new(FileSystem), directory, &settings), BlobDirectory::of(directory));
        Self { settings, summary, image: domain.image(), files: domain.blob_files(), directory, runs, hold }
    }

    pub fn name(&self) -> FullName {
        self.settings.full_name()
    }

    pub fn index(&self) -> u64 {
        self.image.index
    }

    fn write(
        self,
        named: BTreeSet<BlobDigest>,
        audience: Audience,
        output: &mut Writer<impl Write>,
    ) -> io::Result<()> {
        let Self { settings, summary, image, files, directory, runs, hold } = self;
        let _hold = (!named.is_empty() || !image.runs.is_empty()).then_some(hold);
        let name = settings.full_name();
        let held = image.runs.clone();
        write_image(
            audience.show(settings, image),
            DomainSummary { blobs: named.len() as u64, ..summary },
            output,
        )?;
        if audience == Audience::Store {
            output.write(&Item::Image(ByteBuf::new()))?;
        }
        for run in held {
            let copied = match audience {
                Audience::Store => copy_run(&runs, run.file, output)?.map_err(Into::into),
                // A run's checksums come from the domain's identity.
                Audience::Domain { .. } => copy_decisions(&runs, run.file, output)?,
            };
            // Without it, a restored domain would take decided keys for new ones.
            if let Err(cause) = copied {
                let cause = format!("the decisions of domain {name} cannot be read: {cause}");
                output.write(&Item::Failed(cause.clone()))?;
                return Err(io::Error::other(cause));
            }
        }
        if audience != Audience::Store {
            output.write(&Item::Image(ByteBuf::new()))?;
        }
        let files: BTreeMap<_, _> = files.into_iter().map(|file| (file.digest, file)).collect();
        for digest in named {
            output.write(&Item::Blob(digest))?;
            let copied = match files.get(&digest).context("its file is lost") {
                Ok(file) => copy_blob(&directory, *file, output)?,
                Err(cause) => Err(cause),
            };
            output.write(&Item::Content(ByteBuf::new()))?;
            if let Err(cause) = copied {
                output.write(&Item::Missing(format!("blob {digest} of domain {name}: {cause:#}")))?;
            }
        }
        Ok(())
    }
}

impl Cut {
    pub fn write(self, sources: Sources, output: impl Write) -> io::Result<()> {
        let Self { time_ms, marks, domains, missing, audience } = self;
        let replicated = ReplicatedCut::take(sources);
        let (named, sizes): (Vec<_>, Vec<_>) = domains.iter().map(|domain| domain.image.survey()).unzip();
        let mut output = Writer::start(output)?;
        let (marks, bytes) = (marks.max(replicated.marks()), sizes.iter().sum::<u64>() + replicated.bytes());
        output.write(&Item::Head(Head { time_ms, marks, bytes, replicated: Vec::new() }))?;
        missing.into_iter().try_for_each(|what| output.write(&Item::Missing(what)))?;
        // These first, while etcd still has their logs as of the cut.
        for durable in replicated.load() {
            match durable {
                Ok(it) => {
                    write_image(
                        audience.show(it.settings().clone(), it.image()),
                        DomainSummary::of(&it),
                        &mut output,
                    )?;
                    output.write(&Item::Image(ByteBuf::new()))?;
                }
                Err(what) if audience != Audience::Store => return output.write(&Item::Failed(what)),
                Err(what) => output.write(&Item::Missing(what))?,
            }
        }
        domains
            .into_iter()
            .zip(named)
            .try_for_each(|(domain, named)| domain.write(named, audience, &mut output))?;
        output.write(&Item::End)
    }

    /// In place of a backup.
    pub fn write_failure(output: impl Write, cause: String) -> io::Result<()> {
        Writer::start(output)?.write(&Item::Failed(cause))
    }
}

/// Without the item that ends it.
fn write_image(
    (settings, image): (DomainSettings, Image),
    summary: DomainSummary,
    output: &mut Writer<impl Write>,
) -> io::Result<()> {
    output.write(&Item::Domain(settings.into(), summary))?;
    image.encode(CHUNK_BYTES, |chunk| output.write(&Item::Image(ByteBuf::from(chunk))))
}

/// The inner error is the run's.
fn copy_decisions(
    runs: &RunFiles,
    run: RunFile,
    output: &mut Writer<impl Write>,
) -> io::Result<anyhow::Result<()>> {
    let start = || anyhow::Ok(RunBlocks::start(run, runs.content(run)?)?);
    let (mut blocks, mut item): (_, fn(ByteBuf) -> Item) = match start() {
        Ok(blocks) => (blocks, Item::Epochs),
        Err(cause) => return Ok(Err(cause)),
    };
    loop {
        match blocks.next(u32::MAX) {
            Ok(Some(block)) => output.write(&item(block.into()))?,
            end => return Ok(end.map(drop).map_err(Into::into)),
        }
        item = Item::Decisions;
    }
}

/// The inner error is the run's.
fn copy_run(
    runs: &RunFiles,
    run: RunFile,
    output: &mut Writer<impl Write>,
) -> io::Result<Result<(), store::Error>> {
    let mut content = match runs.content(run) {
        Ok(content) => content,
        Err(cause) => return Ok(Err(cause)),
    };
    output.write(&Item::Run(run))?;
    loop {
        let mut piece = Vec::new();
        let has_piece = match content.next_piece(&mut piece) {
            Ok(has_piece) => has_piece,
            Err(cause) => return Ok(Err(cause)),
        };
        output.write(&Item::Content(piece.into()))?;
        if !has_piece {
            return Ok(Ok(()));
        }
    }
}

/// The inner error is the blob's, and the backup goes on without it.
fn copy_blob(
    directory: &BlobDirectory,
    file: BlobFile,
    output: &mut Writer<impl Write>,
) -> io::Result<anyhow::Result<()>> {
    let (content, mut hasher) = match directory.open(file) {
        Ok(content) => (content, blake3::Hasher::new()),
        Err(cause) => return Ok(Err(cause)),
    };
    loop {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        match (&content).take(CHUNK_BYTES as u64).read_to_end(&mut chunk) {
            Ok(0) => break,
            Ok(_) => _ = hasher.update(&chunk),
            Err(cause) => return Ok(Err(cause.into())),
        }
        output.write(&Item::Content(chunk.into()))?;
    }
    Ok((hasher.finalize() == *file.digest.as_bytes()).then_some(()).context("its file is damaged"))
}
