//! A release's deliverables in one folder, which can be checked with no daemon and no network.
//!
//! | Files | Hold |
//! |---|---|
//! | `IPC.yaml`, `PC.yaml`, `EnvLock.yaml`, `Override.yaml` | the cards, byte for byte |
//! | `fingerprint.txt`, `signature.asc`, `signer.pub` | what was signed, the signature, and its key |
//! | `ValidateReport.json`, `ConsistencyReport.json`, `ScoreReport.json` | the findings of `validate` and `replay` |
//! | `DiffReport.json`, `ImpactReport.json`, `CHANGELOG.txt` | the changes since `--previous` |
//! | `SHA256SUMS`, `SHA256SUMS.sig` | the digest of each of those, for `sha256sum -c`; with `--key`, a signature over that |
//!
//! The folder appears whole or not at all, and an existing one is never changed.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use client::paths::{CARD_FILES, SIGNATURE_FILE};
use serde::Serialize;
use serde_json::Value;

use crate::card::Source;
use crate::diff::Diff;
use crate::fault::{Report, printable};
use crate::fingerprint::sha256_of;
use crate::kind::Kind;
use crate::replay::{CONSISTENCY_FILE, SCORE_FILE};
use crate::set::Cards;
use crate::signature;
use crate::trust::{Signer, TrustFiles};

/// As `sha256sum` writes and checks it.
const INDEX_FILE: &str = "SHA256SUMS";
const INDEX_SIGNATURE_FILE: &str = "SHA256SUMS.sig";
const KEY_FILE: &str = "signer.pub";
const FINGERPRINT_FILE: &str = "fingerprint.txt";
const REPORT_FILES: [&str; 5] =
    ["ValidateReport.json", "DiffReport.json", "ImpactReport.json", CONSISTENCY_FILE, SCORE_FILE];

pub struct Contents<'a> {
    pub sources: &'a [Source],
    pub cards: &'a Cards,
    pub previous: Option<&'a Cards>,
    pub signature: &'a str,
    /// Where a replay left its reports.
    pub reports: &'a Path,
    /// Signs the index, and with it the reports.
    pub key: Option<&'a Path>,
}

fn name_of(kind: Kind) -> &'static str {
    CARD_FILES[kind as usize].last().expect("a card has names")
}

pub fn pretty(report: &impl Serialize) -> Vec<u8> {
    format!("{}\n", serde_json::to_string_pretty(report).expect("its keys are text")).into()
}

/// A replay's report, which must be about these cards.
pub fn read_report(path: &Path, fingerprint: &str) -> Result<Vec<u8>> {
    let bytes =
        fs::read(path).with_context(|| format!("cannot read {path:?}, which `smpdc card replay` writes"))?;
    let report: Value = serde_json::from_slice(&bytes).with_context(|| format!("{path:?} is not JSON"))?;
    ensure!(report["fingerprint"] == fingerprint, "{path:?} is about other cards; replay these");
    Ok(bytes)
}

/// The folder appears whole or not at all. Returns the names of its files.
pub fn write(folder: &Path, contents: &Contents) -> Result<Vec<&'static str>> {
    let Contents { sources, cards, previous, signature, reports, key } = *contents;
    ensure!(!folder.exists(), "{folder:?} exists, and an archive is never changed");
    let (fingerprint, diff) = (cards.fingerprint(), Diff::between(previous, cards));
    let message = signature::message(&fingerprint);
    let [validation, changes, impact, consistency, score] = REPORT_FILES;
    let mut files = BTreeMap::from([
        (KEY_FILE, (signature::signer_of(signature, &message)?.to_openssh()? + "\n").into()),
        (FINGERPRINT_FILE, message.into()),
        (SIGNATURE_FILE, signature.into()),
        (validation, pretty(&Report::OK)),
        (changes, pretty(&diff)),
        (impact, pretty(&diff.impact(cards))),
        (consistency, read_report(&reports.join(consistency), &fingerprint)?),
        (score, read_report(&reports.join(score), &fingerprint)?),
        ("CHANGELOG.txt", changelog(cards, previous, &diff).into()),
    ]);
    files.extend(sources.iter().map(|source| (name_of(source.kind), source.bytes.clone())));
    let mut index = String::new();
    for (name, bytes) in &files {
        writeln!(index, "{}  {name}", sha256_of(&**bytes)?)?;
    }
    files.extend(
        key.map(|key| signature::sign(&index, key)).transpose()?.map(|it| (INDEX_SIGNATURE_FILE, it.into())),
    );
    files.insert(INDEX_FILE, index.into());

    let parent =
        std::path::absolute(folder)?.parent().context("an archive needs a folder of its own")?.to_owned();
    fs::create_dir_all(&parent)?;
    let unfinished =
        tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o777)).tempdir_in(&parent)?;
    for (name, bytes) in &files {
        let path = unfinished.path().join(name);
        fs::write(&path, bytes).and_then(|()| File::open(&path)?.sync_all())?;
    }
    File::open(&unfinished)?.sync_all()?;
    fs::rename(&unfinished, folder).with_context(|| format!("cannot create {folder:?}"))?;
    File::open(parent)?.sync_all()?;
    Ok(files.into_keys().collect())
}

fn changelog(cards: &Cards, previous: Option<&Cards>, diff: &Diff) -> String {
    let mut lines =
        vec![format!("{} {}", cards.text(Kind::Pipeline, "meta.name"), cards.version()), cards.fingerprint()];
    lines.push(previous.map_or("The first release.".into(), |previous| {
        format!("Follows {} ({}), with a bump of {}.", previous.version(), previous.fingerprint(), diff.bump)
    }));
    lines.extend(
        diff.changes.iter().map(|it| format!("- {}: {}: {} -> {}", it.card.name(), it.path, it.from, it.to)),
    );
    lines.extend(
        diff.impact(cards).targets.iter().map(|touched| format!("Touches the target {}.", touched.target)),
    );
    lines.iter().map(|line| printable(line) + "\n").collect()
}

/// Whether the folder is an archive, even one that has lost a file.
pub fn is_at(folder: &Path) -> bool {
    [INDEX_FILE, KEY_FILE, name_of(Kind::Pipeline)].iter().filter(|name| folder.join(name).exists()).count()
        >= 2
}

/// Checks that the folder is whole and about these cards. Returns who signed its index, if anybody did.
pub fn check(folder: &Path, fingerprint: &str, trust: &TrustFiles, at: SystemTime) -> Result<Option<Signer>> {
    let read = |name: &str| {
        fs::read_to_string(folder.join(name)).with_context(|| format!("cannot read {name} in {folder:?}"))
    };
    let index = read(INDEX_FILE)?;
    let listed: BTreeMap<_, _> =
        index.lines().filter_map(|line| line.split_once("  ")).map(|(digest, name)| (name, digest)).collect();
    let present: Vec<_> = fs::read_dir(folder)?
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect::<Result<_>>()?;
    let required = REPORT_FILES.into_iter().chain([FINGERPRINT_FILE, SIGNATURE_FILE]);
    for name in required.chain(listed.keys().copied()) {
        ensure!(present.iter().any(|file| file == name), "the archive lacks {name:?}");
    }
    for name in present.iter().filter(|name| ![INDEX_FILE, INDEX_SIGNATURE_FILE].contains(&name.as_str())) {
        let digest =
            listed.get(name.as_str()).with_context(|| format!("{name:?} was added to the archive"))?;
        ensure!(
            sha256_of(File::open(folder.join(name))?)? == *digest,
            "{name:?} has changed since it was archived"
        );
    }
    ensure!(
        read(FINGERPRINT_FILE)? == signature::message(fingerprint),
        "{FINGERPRINT_FILE} is not that of the cards"
    );
    [CONSISTENCY_FILE, SCORE_FILE]
        .into_iter()
        .try_for_each(|name| read_report(&folder.join(name), fingerprint).map(drop))?;
    let is_signed = folder.join(INDEX_SIGNATURE_FILE).exists();
    is_signed
        .then(|| trust.verify(&read(INDEX_SIGNATURE_FILE)?, &index, at).context(INDEX_SIGNATURE_FILE))
        .transpose()
}
