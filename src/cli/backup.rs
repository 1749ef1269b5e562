//! `smpdc backup`, `restore` and `salvage`.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use backup::{DomainSummary, Salvaged, SalvagedDomain, Summary};
use itertools::Itertools;
use nix::unistd::{geteuid, setgid, setuid};
use protocol::{DaemonBackup, DomainBackup, DomainRestore, Text};

use crate::global::Global;
use crate::output;
use crate::restore_domain::{self, CONSEQUENCES};

/// `--json` lists them all.
const LOST_COMMITS_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Backup {
    /// The new file, or - for standard output
    file: PathBuf,
    /// Save only this domain, which any user may do with their own
    #[arg(long)]
    domain: Option<Text>,
}

#[derive(clap::Args)]
pub struct Restore {
    /// The backup, or - for standard input
    file: PathBuf,
    /// Bring only this domain back, into the running daemon
    #[arg(long, conflicts_with = "check")]
    domain: Option<Text>,
    /// Give that domain another name
    #[arg(long = "as", value_name = "NEW", requires = "domain")]
    new_name: Option<Text>,
    /// Only check the backup, and say what it holds
    #[arg(long)]
    check: bool,
    /// Restore replicated domains as local ones, for a host that has no etcd
    #[arg(long, conflicts_with = "check")]
    local: bool,
}

#[derive(clap::Args)]
pub struct Salvage {
    /// An empty or new directory for the new store
    #[arg(long, value_name = "DIR")]
    into: PathBuf,
    /// Keep a domain's parts of commits whose other parts are lost, and all that follows them
    #[arg(long)]
    keep_parts: bool,
}

pub fn backup(Backup { file, domain }: Backup, global: &Global) -> Result<()> {
    let summary = if file == Path::new("-") {
        ensure!(!io::stdout().is_terminal(), "a backup is not text; name a file, or redirect the output");
        fetch(global, domain, &File::from(io::stdout().as_fd().try_clone_to_owned()?))?
    } else {
        ensure!(!file.exists(), "{file:?} exists, and a backup never replaces a file; name a new one");
        let path = std::path::absolute(&file)?;
        let directory = path.parent().context("name a file")?;
        // Not hidden, since an interrupted backup leaves it behind.
        let draft =
            tempfile::Builder::new().prefix("smpdc-backup-").suffix(".partial").tempfile_in(directory);
        let draft = draft.with_context(|| format!("cannot make a file in {directory:?}"))?;
        let summary = fetch(global, domain, draft.as_file())?;
        let flushing = output::spinner("flushing");
        draft.as_file().sync_all().with_context(|| format!("cannot flush {file:?}"))?;
        draft.persist_noclobber(&path).with_context(|| format!("cannot make {file:?}"))?;
        File::open(directory)?.sync_all()?;
        drop(flushing);
        output::show(global, &summary, || describe(&summary))?;
        summary
    };
    ensure!(
        summary.missing.is_empty(),
        "the backup is written, but lacks {}",
        escaped(&summary.missing.join("; "))
    );
    Ok(())
}

fn fetch(global: &Global, domain: Option<Text>, file: &File) -> Result<Summary> {
    let (_, stream) = match domain {
        Some(domain) => global.client()?.call_for_descriptor(DomainBackup { domain })?,
        None => global.client()?.call_for_descriptor(DaemonBackup {})?,
    };
    let (input, bar) =
        (BufReader::with_capacity(1 << 20, Tee(File::from(stream?), file)), output::progress_bar());
    backup::inspect(bar.wrap_read(input), |bytes| bar.set_length(bytes)).context("the backup failed")
}

/// Writes what it reads.
struct Tee<'a>(File, &'a File);

impl Read for Tee<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(bytes)?;
        let written = self.1.write_all(&bytes[..count]);
        written.map(|()| count).map_err(|cause| io::Error::other(format!("cannot write it: {cause}")))
    }
}

pub fn restore(Restore { file, domain, new_name, check, local }: Restore, global: &Global) -> Result<()> {
    let input = if file == Path::new("-") {
        ensure!(!io::stdin().is_terminal(), "a backup is not typed; name a file, or pipe one in");
        File::from(io::stdin().as_fd().try_clone_to_owned()?)
    } else {
        File::open(&file).with_context(|| format!("cannot open {file:?}"))?
    };
    if let Some(from) = domain {
        let request = DomainRestore { domain: new_name.unwrap_or(from.clone()), from: Some(from), local };
        return restore_domain::run(input, request, global)
            .with_context(|| format!("cannot restore {file:?}"));
    }
    let bar = output::progress_bar();
    let (input, expect) = (bar.wrap_read(BufReader::new(input)), |bytes| bar.set_length(bytes));
    if check {
        let summary = backup::inspect(input, expect).with_context(|| format!("{file:?} is no good"))?;
        bar.finish_and_clear();
        return output::show(global, &summary, || describe(&summary) + "The backup is sound.\n");
    }
    let data = global.store()?;
    become_owner_of(&data)?;
    let summary =
        backup::restore(input, expect, &data, local).with_context(|| format!("cannot restore {file:?}"))?;
    bar.finish_and_clear();
    output::show(global, &summary, || {
        describe(&summary) + &format!("Restored into {data:?}. {CONSEQUENCES}\n")
    })?;
    let replicated = summary.domains.iter().filter(|it| it.replicated).map(|it| &it.domain).join(", ");
    if !replicated.is_empty() && !local {
        eprintln!(
            "smpdc: warning: these domains are replicated: {replicated}. Each is unavailable until a daemon with \
             `[replication]` has put it into etcd; --local restores them without etcd. Where etcd has a domain of that \
             name, that one stays as it is, and the daemon's log says so."
        );
    }
    eprintln!(
        "smpdc: warning: what was committed after {} is lost. Those commit keys can run again, and their effects \
         can be sent again. Grants are as they were then.",
        time_of(&summary)
    );
    Ok(())
}

pub fn salvage(Salvage { into, keep_parts }: Salvage, global: &Global) -> Result<()> {
    become_owner_of(&into)?;
    let spinner = output::spinner("");
    let salvaged = backup::salvage(&global.store()?, &into, keep_parts, |doing| spinner.set_message(doing))?;
    drop(spinner);
    output::show(global, &salvaged, || {
        let Salvaged { domains, replicated, lost } = &salvaged;
        let losses = lost.iter().map(|what| format!("Lost: {}\n", escaped(what)));
        let losses: String = losses.chain(domains.iter().map(describe_losses)).collect();
        let losses = if losses.is_empty() { "Nothing is lost.\n".into() } else { losses };
        let kept = table(domains.iter().map(|domain| &domain.kept), replicated);
        format!("{kept}{losses}Salvaged into {into:?}. {CONSEQUENCES}\n")
    })?;
    if !salvaged.lost.is_empty() || salvaged.domains.iter().any(|domain| !domain.lost.is_empty()) {
        eprintln!(
            "smpdc: warning: the keys of lost commits can run again, and their effects can be sent again"
        );
    }
    Ok(())
}

fn describe_losses(SalvagedDomain { kept, lost, lost_commits }: &SalvagedDomain) -> String {
    let commits = lost_commits.iter().take(LOST_COMMITS_SHOWN).map(|commit| {
        let (op, namespace) = (output::word(&commit.op), output::word(&commit.namespace));
        let epoch = if commit.namespace.is_empty() {
            String::new()
        } else {
            format!(" of {namespace} {}", commit.epoch)
        };
        format!("key {op}{epoch}, {} at index {}", commit.status, commit.index)
    });
    let more = lost_commits.len().checked_sub(LOST_COMMITS_SHOWN).filter(|more| *more > 0);
    let more = more.map(|more| format!("{more} more keys, which --json lists"));
    let lines = lost.iter().map(|what| escaped(what)).chain(commits).chain(more);
    lines.map(|what| format!("Lost from {}: {what}\n", kept.domain)).collect()
}

/// Root would leave files that the daemon's user cannot open.
fn become_owner_of(directory: &Path) -> Result<()> {
    if let Some(found) = directory.metadata().ok().filter(|found| geteuid().is_root() && found.uid() != 0) {
        setgid(found.gid().into()).and_then(|()| setuid(found.uid().into()))?;
    }
    Ok(())
}

fn describe(summary: &Summary) -> String {
    let missing: String =
        summary.missing.iter().map(|what| format!("Missing: {}\n", escaped(what))).collect();
    let (domains, size) = (table(&summary.domains, &summary.replicated), bytesize::ByteSize(summary.bytes));
    format!("{domains}{missing}The backup has {size}, as of {}.\n", time_of(summary))
}

fn table<'a>(domains: impl IntoIterator<Item = &'a DomainSummary>, replicated: &[Text]) -> String {
    let rows = domains.into_iter().map(|summary| {
        let DomainSummary { domain, index, keys, decisions, effects, blobs, replicated } = summary;
        let domain = format!("{domain}{}", if *replicated { " (replicated)" } else { "" });
        [&domain as &dyn ToString, index, keys, decisions, effects, blobs].map(ToString::to_string)
    });
    let table = output::aligned(["DOMAIN", ">INDEX", ">KEYS", ">DECISIONS", ">EFFECTS", ">BLOBS"], rows);
    replicated.iter().fold(table, |text, name| text + &format!("Left out: {name}, which is stored in etcd\n"))
}

fn time_of(summary: &Summary) -> impl std::fmt::Display {
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_millis(summary.time_ms))
}

/// A sentence that may quote a file's name.
fn escaped(text: &str) -> String {
    text.chars().map(|it| if it.is_control() { it.escape_debug().to_string() } else { it.into() }).collect()
}
