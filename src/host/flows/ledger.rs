//! Flows and their generations on disk: one small file a name, replaced whole.
//!
//! The end of a process needs no write, since the next start sees it too. Names that have ended are forgotten
//! in the order of their ends, and a floor keeps their generations from coming back.
//!
//! A file under `flows/` is named `UID:NAME`. One with a bare name is from release `6b5a335`: the daemon raises the
//! floor above its generation, and renames it after its holder or removes it. Each file is `SMPDCFLW`, a 32-bit
//! version, the checksum of the rest, and JSON: `generation`, and the `grant` of a flow that was not released, with the
//! fingerprint and signer of any cards. It is written as `_new`, flushed and renamed. A grant counts only while its
//! boot, pid namespace, pid and start time name a live process.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use protocol::FullName;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::flow::Grant;

const MAGIC_AND_VERSION: &[u8] = b"SMPDCFLW\x01\0\0\0";
/// No flow's name starts with `_`.
const FLOOR_FILE: &str = "_floor";
const UNFINISHED_FILE: &str = "_new";
const ENDED_MAX: usize = 4096;

#[derive(Serialize, Deserialize)]
struct Entry {
    generation: u64,
    grant: Option<Grant>,
}

struct Name {
    generation: u64,
    /// Its key in `Ledger::ended`.
    end: Option<u64>,
}

pub struct Ledger {
    directory: PathBuf,
    names: HashMap<FullName, Name>,
    ended: BTreeMap<u64, FullName>,
    ended_max: usize,
    /// No forgotten name had a higher generation.
    floor: u64,
    /// Files that are named without a user, from before names had one.
    unowned: Vec<(PathBuf, Entry)>,
}

/// Checks the flows of a stopped store, changing nothing.
pub fn verify(data: &Path) -> anyhow::Result<()> {
    Ledger::open(data).map(drop)
}

/// For a new store: every flow's generations start above this one.
pub fn start_above(data: &Path, generation: u64) -> anyhow::Result<()> {
    let written = Ledger::open(data)?.0.write(FLOOR_FILE, &Entry { generation, grant: None });
    written.with_context(|| format!("cannot write the flows of {data:?}"))
}

/// The highest generation that a damaged store still shows. What it cannot read goes into `lost`.
pub fn salvage(data: &Path, lost: &mut Vec<String>) -> u64 {
    let paths = fs::read_dir(data.join("flows")).into_iter().flatten().flatten().map(|file| file.path());
    let generation = |path: PathBuf| {
        let note = |cause: &anyhow::Error| lost.push(format!("a flow's generation: {path:?}: {cause}"));
        read(&path).inspect_err(note).map_or(0, |entry| entry.generation)
    };
    paths.filter(|path| !path.ends_with(UNFINISHED_FILE)).map(generation).max().unwrap_or(0)
}

impl Ledger {
    /// Also returns the grants that were not released.
    pub fn open_for_writing(data: &Path) -> anyhow::Result<(Ledger, Vec<Grant>)> {
        let (ledger, grants) = Self::open(data)?;
        if ledger.unowned.is_empty() {
            return Ok((ledger, grants));
        }
        ledger.migrate().with_context(|| format!("cannot give the flows of {data:?} to their users"))?;
        Self::open(data)
    }

    /// Any user may have held such a name, so the floor takes its generation first.
    fn migrate(&self) -> io::Result<()> {
        let generation = self.unowned.iter().map(|(_, entry)| entry.generation).fold(self.floor, u64::max);
        self.write(FLOOR_FILE, &Entry { generation, grant: None })?;
        for (path, entry) in &self.unowned {
            match &entry.grant {
                Some(grant) => fs::rename(path, self.directory.join(file_name(&grant.full_name())))?,
                None => fs::remove_file(path)?,
            }
        }
        File::open(&self.directory)?.sync_all()
    }

    fn open(data: &Path) -> anyhow::Result<(Ledger, Vec<Grant>)> {
        let directory = data.join("flows");
        let files = match fs::read_dir(&directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            files => Some(files.with_context(|| format!("cannot read {}", directory.display()))?),
        };
        let (names, ended, unowned) = Default::default();
        let mut ledger = Ledger { directory, names, ended, ended_max: ENDED_MAX, floor: 0, unowned };
        let mut grants = Vec::new();
        for file in files.into_iter().flatten() {
            let (file, path) = file.map(|it| (it.file_name(), it.path()))?;
            if file == UNFINISHED_FILE {
                continue;
            }
            let Entry { generation, grant } = read(&path).with_context(|| path.display().to_string())?;
            if file == FLOOR_FILE {
                ledger.floor = generation;
                continue;
            }
            let Some(flow) = file.to_str().and_then(flow_of) else {
                ledger.unowned.push((path, Entry { generation, grant }));
                continue;
            };
            ledger.names.insert(flow.clone(), Name { generation, end: None });
            match grant {
                Some(grant) => grants.push(grant),
                None => ledger.end(&flow),
            }
        }
        Ok((ledger, grants))
    }

    pub fn highest_generation(&self) -> u64 {
        self.names.values().map(|name| name.generation).fold(self.floor, u64::max)
    }

    pub fn knows(&self, flow: &FullName) -> bool {
        self.names.contains_key(flow)
    }

    pub fn next_generation(&self, flow: &FullName) -> u64 {
        self.names.get(flow).map_or(self.floor, |name| name.generation) + 1
    }

    pub fn save(&mut self, grant: &Grant) -> io::Result<()> {
        if self.ended.len() > self.ended_max {
            self.forget_oldest()?;
        }
        let (flow, generation) = (grant.full_name(), grant.generation);
        self.write(&file_name(&flow), &Entry { generation, grant: Some(grant.clone()) })?;
        if let Some(Name { end: Some(end), .. }) = self.names.insert(flow, Name { generation, end: None }) {
            self.ended.remove(&end);
        }
        Ok(())
    }

    /// Ends a flow whose process lives on.
    pub fn release(&mut self, flow: &FullName) -> io::Result<()> {
        self.write(&file_name(flow), &Entry { generation: self.next_generation(flow) - 1, grant: None })?;
        self.end(flow);
        Ok(())
    }

    /// Forgets a standby. Should its file come back after a crash, its process has ended or its generation is taken.
    pub fn discard(&mut self, standby: &FullName) {
        if self.names.remove(standby).is_some() {
            _ = fs::remove_file(self.directory.join(file_name(standby)));
        }
    }

    pub fn end(&mut self, flow: &FullName) {
        let end = self.ended.last_key_value().map_or(0, |(last, _)| last + 1);
        if let Some(name) = self.names.get_mut(flow).filter(|name| name.end.is_none()) {
            name.end = Some(end);
            self.ended.insert(end, flow.clone());
        }
    }

    /// Many at a time, so that they share one write of the floor.
    fn forget_oldest(&mut self) -> io::Result<()> {
        let count = self.ended.len() - self.ended_max * 7 / 8;
        let oldest = self.ended.values().take(count);
        let floor = oldest.map(|flow| self.names[flow].generation).fold(self.floor, u64::max);
        self.write(FLOOR_FILE, &Entry { generation: floor, grant: None })?;
        self.floor = floor;
        for (_, flow) in (0..count).map_while(|_| self.ended.pop_first()) {
            self.names.remove(&flow);
            fs::remove_file(self.directory.join(file_name(&flow)))?;
        }
        Ok(())
    }

    fn write(&self, name: &str, entry: &Entry) -> io::Result<()> {
        if self.names.is_empty() {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
            File::open(self.directory.join(".."))?.sync_all()?;
        }
        let body = serde_json::to_vec(entry)?;
        let unfinished = self.directory.join(UNFINISHED_FILE);
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&unfinished)?;
        file.write_all(&[MAGIC_AND_VERSION, &xxh3_64(&body).to_le_bytes(), &body].concat())?;
        file.sync_all()?;
        fs::rename(unfinished, self.directory.join(name))?;
        File::open(&self.directory)?.sync_all()
    }
}

fn file_name(flow: &FullName) -> String {
    format!("{}:{}", flow.user, flow.name)
}

fn flow_of(file_name: &str) -> Option<FullName> {
    let (user, name) = file_name.split_once(':')?;
    Some(FullName { name: name.into(), user: user.parse().ok()? })
}

fn read(path: &Path) -> anyhow::Result<Entry> {
    let bytes = fs::read(path)?;
    let sealed = bytes.strip_prefix(MAGIC_AND_VERSION).and_then(<[u8]>::split_first_chunk);
    let (checksum, body) = sealed.context("not a flow file of format 1")?;
    ensure!(*checksum == xxh3_64(body).to_le_bytes(), "damaged: its checksum does not match");
    Ok(serde_json::from_slice(body)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A grant as format 1 stores it, which must stay readable.
    fn grant(flow: &str, generation: u64) -> Grant {
        let stored = serde_json::json!({
            "flow": flow, "generation": generation, "uid": 0, "pid_space": "", "process": {"id": 1, "started": 2},
            "thread": {"task": {"id": 3, "started": 4}, "known_as": 5},
            "wishes": {"cores": 1, "exclusive": false, "near": null, "gpu": null, "prefer": "fast"},
            "bounds": null, "cpus": [0], "numa_nodes": [0], "home_cgroup": null, "note": null,
        });
        serde_json::from_value(stored).unwrap()
    }

    #[test]
    fn generations_never_repeat_although_names_are_forgotten() {
        let data = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let mut highest = HashMap::<String, u64>::new();
        for _restart in 0..4 {
            let (mut ledger, grants) = Ledger::open(data.path()).unwrap();
            ledger.ended_max = 4;
            grants.iter().for_each(|grant| ledger.end(&grant.full_name()));
            for _ in 0..20 {
                let flow = FullName::parse(&format!("f{}", random.u8(..12)), 0);
                let grant = grant(&flow.name, ledger.next_generation(&flow));
                assert!(highest.insert(flow.to_string(), grant.generation) < Some(grant.generation));
                ledger.save(&grant).unwrap();
                if random.bool() { ledger.release(&flow).unwrap() } else { ledger.end(&flow) }
            }
            assert!(fs::read_dir(&ledger.directory).unwrap().count() <= 6);
        }
    }

    #[test]
    fn files_without_a_user_keep_their_grants_and_no_generation_comes_back() {
        let data = tempfile::tempdir().unwrap();
        let (old, live) = (Ledger::open(data.path()).unwrap().0, Grant { uid: 7, ..grant("live", 3) });
        old.write("live", &Entry { generation: 3, grant: Some(live.clone()) }).unwrap();
        old.write("released", &Entry { generation: 9, grant: None }).unwrap();
        for _start in 0..2 {
            let (ledger, grants) = Ledger::open_for_writing(data.path()).unwrap();
            assert_eq!(grants, std::slice::from_ref(&live));
            let next =
                ["7/live", "8/live", "8/released"].map(|it| ledger.next_generation(&FullName::parse(it, 0)));
            assert_eq!(next, [4, 10, 10]);
        }
    }

    #[test]
    fn damage_is_refused_by_name() {
        let data = tempfile::tempdir().unwrap();
        Ledger::open(data.path()).unwrap().0.save(&grant("trainer", 7)).unwrap();
        assert_eq!(Ledger::open(data.path()).unwrap().1, [grant("trainer", 7)]);
        let path = data.path().join("flows/0:trainer");
        let mut bytes = fs::read(&path).unwrap();
        bytes[40] ^= 1;
        fs::write(&path, bytes).unwrap();
        assert!(format!("{:#}", verify(data.path()).unwrap_err()).contains("flows/0:trainer: damaged"));
    }
}
