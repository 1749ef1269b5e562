//! The series of checkpoints that Python saves. `python/smpdc/_checkpoints/series.py` describes their keys.

use std::collections::BTreeMap;

use protocol::client::Error;
use protocol::{Blob, ErrorKind, Retry, Text, Value};
use serde::{Deserialize, Serialize};

use crate::builders::{Proposal, Scan};
use crate::domain::Domain;
use crate::owner::Owner;
use crate::reserved::unnamed_key;
use crate::retry::Backoff;
use crate::runs::now_ms;

const SERIES: &str = ".smpdc/checkpoints/";
const BLOBS: &str = ".smpdc/checkpoint-blobs/";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct About {
    /// `None` in format 1.
    pub time_ms: Option<u64>,
    pub metrics: BTreeMap<String, Option<f64>>,
}

#[derive(Clone, Debug, Default)]
pub struct Checkpoint {
    pub series: Text,
    pub step: u64,
    pub about: About,
    /// By part and rank.
    pub files: BTreeMap<Text, BTreeMap<u32, Blob>>,
}

fn refusal(kind: ErrorKind, cause: String) -> Error {
    Error::refused(kind.because(cause))
}

impl Domain {
    /// By series, and then oldest first.
    pub fn checkpoints(&self) -> Result<Vec<Checkpoint>, Error> {
        let mut found = BTreeMap::<(Text, u64), Checkpoint>::new();
        for entry in self.scan(SERIES)?.entries {
            let [series, place, step, ref rest @ ..] =
                entry.key[SERIES.len()..].split('/').collect::<Vec<_>>()[..]
            else {
                continue;
            };
            let (Ok(step), Some(value), "saved" | "about") = (step.parse(), &entry.value, place) else {
                continue;
            };
            let empty = || Checkpoint { series: series.into(), step, ..Checkpoint::default() };
            let checkpoint = found.entry((series.into(), step)).or_insert_with(empty);
            match (rest, value) {
                ([], Value::Json(about)) => {
                    checkpoint.about = serde_json::from_str(about).unwrap_or_default()
                }
                ([rank, part], Value::Blob(file)) => checkpoint
                    .files
                    .entry((*part).into())
                    .or_default()
                    .extend(rank.parse().ok().map(|rank| (rank, **file))),
                _ => {}
            }
        }
        Ok(found.into_values().filter(|checkpoint| !checkpoint.files.is_empty()).collect())
    }
}

impl Owner {
    /// Deleting the latest also ends its run, whose trainers must restore again.
    pub fn delete_checkpoint(&self, series: &str, step: u64) -> Result<(), Error> {
        let (saved, about) = (format!("saved/{step:020}/"), format!("about/{step:020}"));
        self.change_series(series, |keys, proposal| {
            if !keys.iter().any(|key| key.starts_with(&saved)) {
                return Err(refusal(
                    ErrorKind::NotFound,
                    format!("series {series} has no checkpoint of step {step}"),
                ));
            }
            let is_latest =
                keys.iter().rfind(|key| key.starts_with("saved/")).is_some_and(|key| key.starts_with(&saved));
            let doomed = keys
                .iter()
                .filter(|key| key.starts_with(&saved) || **key == about || (is_latest && is_of_run(key)));
            Ok(doomed.fold(proposal, |proposal, key| proposal.delete(format!("{SERIES}{series}/{key}"))))
        })?;
        // Its key `held` stays, so that the next trainer deletes whatever a crash leaves.
        let prefix = format!("{BLOBS}{series}/{step:020}/");
        loop {
            let blobs = self.domain.scan_with(Scan::new(&prefix).keys_only(true).limit(4000))?.entries;
            if blobs.is_empty() {
                return Ok(());
            }
            self.change_series(series, |keys, proposal| {
                let is_in_use = |key: &&str| key.contains(&format!("/{step:020}/"));
                if keys.iter().any(is_in_use)
                    || self
                        .domain
                        .scan(&format!("{SERIES}{series}/storing/"))?
                        .entries
                        .iter()
                        .any(|it| it.value == Some(step.cast_signed().into()))
                {
                    return Err(refusal(
                        ErrorKind::BadState,
                        format!("it is deleted, but step {step} is being saved again"),
                    ));
                }
                Ok(blobs.iter().fold(proposal, |proposal, entry| proposal.delete(entry.key.clone())))
            })?;
        }
    }

    /// Adds a checkpoint of one rank and one part above the latest, and ends the series' run. `file` names the `blobs`.
    pub fn add_checkpoint(
        &self,
        series: &str,
        step: u64,
        part: &str,
        file: Blob,
        blobs: &[Blob],
    ) -> Result<(), Error> {
        let key = |rest: &str| format!("{SERIES}{series}/{rest}");
        let about =
            Value::json(&About { time_ms: Some(now_ms()), ..About::default() }).expect("its keys are text");
        self.change_series(series, |keys, mut proposal| {
            let saved = format!("saved/{step:020}/");
            if keys.iter().any(|it| it.starts_with("saved/") && **it >= *saved) {
                return Err(refusal(
                    ErrorKind::BadState,
                    format!("series {series} has a checkpoint of step {step} or later"),
                ));
            }
            proposal = keys
                .iter()
                .filter(|it| is_of_run(it))
                .fold(proposal, |proposal, it| proposal.delete(key(it)));
            let held =
                blobs.iter().map(|blob| (format!("{BLOBS}{series}/{step:020}/{}", blob.digest), *blob));
            proposal = held
                .collect::<BTreeMap<_, _>>()
                .into_iter()
                .fold(proposal, |proposal, (key, blob)| proposal.put(key, blob));
            proposal = proposal.put(key(&format!("held/{step:020}")), Value::Json("{}".into()));
            Ok(proposal
                .put(key(&format!("{saved}0/{part}")), file)
                .put(key(&format!("about/{step:020}")), about.clone()))
        })
    }

    /// One commit, guarded by all keys of the series. `change` gets those without their prefix.
    fn change_series(
        &self,
        series: &str,
        change: impl Fn(&[&str], Proposal) -> Result<Proposal, Error>,
    ) -> Result<(), Error> {
        let (prefix, mut backoff) = (format!("{SERIES}{series}/"), Backoff::default());
        loop {
            let found = self.domain.scan_with(Scan::new(&prefix).keys_only(true))?;
            let keys: Vec<_> = found.entries.iter().map(|entry| &entry.key[prefix.len()..]).collect();
            let proposal = change(&keys, Proposal::new(unnamed_key()?).range(&prefix, found.index))?;
            let decision = self.send_any_commit(proposal)?.wait()?;
            if decision.retry() != Some(Retry::Recompute)
                || backoff.failures() + 1 >= self.domain.client.options().attempts
            {
                return decision.into_receipt().map(drop);
            }
            backoff.pause();
        }
    }
}

fn is_of_run(key: &str) -> bool {
    matches!(key.split('/').next(), Some("trainer" | "alive" | "verified" | "base" | "staged" | "storing"))
}
