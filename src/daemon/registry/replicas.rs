//! The replicated domains that this daemon knows of.

use std::collections::BTreeMap;
use std::sync::Arc;

use protocol::ErrorKind::Invalid;
use protocol::{Error, FullName};
use replica::{Cluster, Handle, Listing};
use smpdc_core::DomainSettings;

#[derive(Default)]
pub struct Replicas {
    /// `None` if the config names none.
    pub cluster: Option<Arc<Cluster>>,
    pub(super) domains: BTreeMap<FullName, Replica>,
    /// These are not followed, because a local domain has the same name.
    pub(super) hidden: BTreeMap<FullName, DomainSettings>,
    /// The latest from etcd.
    pub listing: Listing,
    pub(super) opened: u64,
}

pub(super) struct Replica {
    pub(super) number: u64,
    pub(super) shard: usize,
    pub(super) settings: DomainSettings,
    pub(super) handle: Option<Handle>,
}

impl Replicas {
    pub fn followed(&self) -> impl Iterator<Item = &DomainSettings> {
        self.domains.values().map(|replica| &replica.settings)
    }

    /// The hidden ones too.
    pub(super) fn known(&self) -> impl Iterator<Item = &DomainSettings> {
        self.followed().chain(self.hidden.values())
    }

    pub fn settings_of(&self, name: &FullName) -> Option<&DomainSettings> {
        self.domains.get(name).map(|replica| &replica.settings)
    }

    pub fn is_hidden(&self, name: &FullName) -> bool {
        self.hidden.contains_key(name)
    }

    pub fn shards(&self) -> impl Iterator<Item = usize> {
        self.domains.values().map(|replica| replica.shard)
    }

    pub fn cluster(&self) -> Result<&Cluster, Error> {
        self.cluster.as_deref().ok_or_else(|| {
            Invalid.because(
                "`replicated_durable` needs an etcd cluster, under `[replication]` in the daemon's config; ask root for one, or choose another durability",
            )
        })
    }
}
