//! Finds the replicated domains for a backup: in etcd, or in the store if they are restored and not yet there.

use std::sync::Arc;

use protocol::FullName;
use replica::{Cluster, Error, Export};
use smpdc_core::{DomainSettings, DurableState, Marks};
use store::ReplicaFiles;

pub struct Sources {
    /// `None` if the config names none.
    pub cluster: Option<Arc<Cluster>>,
    pub files: ReplicaFiles,
    /// Those that the daemon knows of.
    pub known: Vec<DomainSettings>,
    /// Leaves out all but this one.
    pub only: Option<FullName>,
}

pub(super) struct ReplicatedCut {
    export: Option<Result<Export, Error>>,
    files: ReplicaFiles,
    /// Those that the daemon knows of, and that `export` lacks. Each with whether it is staged in the store.
    others: Vec<(DomainSettings, bool)>,
    only: Option<FullName>,
}

impl ReplicatedCut {
    pub fn take(Sources { cluster, files, mut known, only }: Sources) -> Self {
        known.retain(|it| only.as_ref().is_none_or(|only| it.full_name() == *only));
        let cluster = cluster.filter(|_| only.is_none() || !known.is_empty());
        // First, so that one which moves into etcd meanwhile is in either.
        let mut others: Vec<_> = known.iter().map(|it| (it.clone(), files.is_staged(it))).collect();
        let export = cluster.map(|cluster| cluster.export());
        if let Some(Ok(export)) = &export {
            others.retain(|(known, is_staged)| {
                let is_deleted = !is_staged && export.is_in_use() && only.is_none();
                !is_deleted && !export.domains().any(|living| living.full_name() == known.full_name())
            });
        }
        Self { export, files, others, only }
    }

    pub fn marks(&self) -> Marks {
        self.exported().map(Export::marks).unwrap_or_default()
    }

    pub fn bytes(&self) -> u64 {
        self.exported().map_or(0, Export::bytes)
    }

    /// One at a time, since each is a whole copy in memory. An error says what is missing, and why.
    pub fn load(&self) -> impl Iterator<Item = Result<DurableState, String>> {
        let absence = match &self.export {
            None => Error::Local("it lives in etcd, and the daemon's config has no `[replication]`".into()),
            Some(export) => export.as_ref().err().cloned().unwrap_or(Error::Gone),
        };
        let is_unlisted = matches!(self.export, Some(Err(_)))
            && self.only.is_none()
            && self.others.iter().all(|(_, is_staged)| *is_staged);
        let unlisted = is_unlisted.then(|| Err(format!("whatever replicated domains etcd has: {absence}")));
        let living = self
            .exported()
            .into_iter()
            .flat_map(|it| it.domains().map(move |settings| (it, settings)))
            .filter(|(_, settings)| self.only.as_ref().is_none_or(|only| settings.full_name() == *only))
            .map(|(it, settings)| (settings, it.load(settings)));
        let others = self.others.iter().map(move |(settings, is_staged)| {
            (
                settings,
                if *is_staged {
                    self.files.read_staged(settings).map_err(Error::local)
                } else {
                    Err(absence.clone())
                },
            )
        });
        let name = |(settings, loaded): (&DomainSettings, Result<_, Error>)| {
            loaded.map_err(|cause| format!("replicated domain {}: {cause}", settings.listed_name()))
        };
        living.chain(others).map(name).chain(unlisted)
    }

    fn exported(&self) -> Option<&Export> {
        self.export.as_ref()?.as_ref().ok()
    }
}
