use std::time::Duration;

use protocol::client::Error;
use protocol::limits::LIST_ITEMS_MAX;
use protocol::{BranchEvents, BranchInfo, BranchStatus, BranchWatch, Capability, Changes, CommitKey};
use protocol::{
    CommitList, CommitQuery, Commits, DomainCreate, DomainGrant, Entries, Entry, ErrorKind, GrantChange,
};
use protocol::{KeyStatus, OwnerInfo, OwnerList, Scanned, StateGet, StateScan, StateWatch, Text};

use crate::builders::{Scan, Settings};
use crate::convert::{milliseconds, texts};
use crate::daemon::Client;
use crate::pending::Pending;
use crate::retry::Backoff;

/// A versioned key space with one order of decisions. Its reads show only what is committed and durable.
#[derive(Clone, Debug)]
pub struct Domain {
    pub(super) client: Client,
    pub(super) name: Text,
}

impl Client {
    /// A handle on an existing domain. The daemon is not asked until it is used.
    pub fn domain(&self, name: impl Into<Text>) -> Domain {
        Domain { client: self.clone(), name: name.into() }
    }

    /// Creates the domain, unless it exists with the same settings.
    pub fn create_domain(&self, name: impl Into<Text>, settings: Settings) -> Result<Domain, Error> {
        let domain = self.domain(name);
        self.call(DomainCreate { domain: domain.name.clone(), ..settings.0 })?;
        Ok(domain)
    }
}

impl Domain {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn get(&self, key: impl AsRef<str>) -> Result<Entry, Error> {
        only(self.get_many([key])?.entries)
    }

    /// The keys as of one index, in the order asked.
    pub fn get_many(&self, keys: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Entries, Error> {
        self.send_get(keys)?.wait()
    }

    /// As [`get_many`](Self::get_many), without waiting.
    pub fn send_get(
        &self,
        keys: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Pending<Entries>, Error> {
        self.client.send(StateGet { domain: self.name.clone(), keys: texts(keys) })
    }

    /// Every key under `prefix`, in order, as of one index.
    pub fn scan(&self, prefix: &str) -> Result<Scanned, Error> {
        self.scan_with(Scan::new(prefix))
    }

    /// As [`scan`](Self::scan), with a limit, in reverse or without the values.
    pub fn scan_with(&self, scan: Scan) -> Result<Scanned, Error> {
        let mut backoff = Backoff::default();
        loop {
            match self.scan_once(&scan) {
                // The moment went with its connection.
                Err(error)
                    if error.kind() == Some(ErrorKind::Compacted)
                        && backoff.failures() + 1 < self.client.options().attempts =>
                {
                    backoff.pause();
                }
                result => return result,
            }
        }
    }

    fn scan_once(&self, Scan(first): &Scan) -> Result<Scanned, Error> {
        let (domain, wanted) = (self.name.clone(), first.limit.unwrap_or(usize::MAX));
        let request = |found: usize, after, scan| {
            let limit = Some(LIST_ITEMS_MAX.min(wanted - found));
            StateScan {
                domain: domain.clone(),
                limit,
                after,
                scan,
                hold: true,
                last: wanted - found <= LIST_ITEMS_MAX,
                ..first.clone()
            }
        };
        let mut all = self.client.call(request(0, first.after.clone(), None))?;
        while all.more && all.entries.len() < wanted {
            let after = all.entries.last().map(|last| last.key.clone());
            let page = self.client.call(request(all.entries.len(), after, all.scan))?;
            all.entries.extend(page.entries);
            (all.more, all.scan) = (page.more, page.scan);
        }
        Ok(all)
    }

    /// At most `limit` keys under `prefix` that sort above `after`, as of one index.
    pub fn scan_page(&self, prefix: &str, after: Option<&str>, limit: usize) -> Result<Scanned, Error> {
        let (domain, after) = (self.name.clone(), after.map(Text::from));
        self.client.call(StateScan {
            domain,
            prefix: prefix.into(),
            after,
            limit: Some(limit),
            ..StateScan::default()
        })
    }

    /// What was committed under `prefix` after an index, waiting at most `wait` for the first change.
    pub fn watch(&self, prefix: &str, after_index: u64, wait: Duration) -> Result<Changes, Error> {
        let (domain, wait_ms) = (self.name.clone(), milliseconds(wait));
        self.client.call(StateWatch {
            domain,
            prefix: prefix.into(),
            after_index,
            wait_ms,
            background: false,
        })
    }

    /// What has become of a commit key.
    pub fn query(&self, key: impl Into<CommitKey>) -> Result<KeyStatus, Error> {
        self.send_query(key)?.wait()
    }

    /// As [`query`](Self::query), without waiting.
    pub fn send_query(&self, key: impl Into<CommitKey>) -> Result<Pending<KeyStatus>, Error> {
        let CommitKey { op, namespace, schema, epoch } = key.into();
        self.client.send(CommitQuery { domain: self.name.clone(), op, namespace, schema, epoch })
    }

    /// At most `limit` of the decisions after an index that are still in the log.
    pub fn commits(&self, after_index: u64, limit: usize) -> Result<Commits, Error> {
        self.client.call(CommitList {
            domain: self.name.clone(),
            after_index,
            limit: Some(limit),
            grants: false,
        })
    }

    pub fn owners(&self) -> Result<Vec<OwnerInfo>, Error> {
        Ok(self.client.call(OwnerList { domain: self.name.clone() })?.owners)
    }

    /// Replaces what a user may do here. With `targets`, [`Capability::Deliver`] covers only those.
    pub fn grant(
        &self,
        uid: u32,
        capabilities: &[Capability],
        targets: Option<&[&str]>,
    ) -> Result<(), Error> {
        let (domain, capabilities) = (self.name.clone(), capabilities.to_vec());
        self.client
            .call(DomainGrant {
                domain,
                uid,
                capabilities,
                targets: targets.map(texts),
                change: GrantChange::Replace,
            })
            .map(drop)
    }

    /// Where a branch stands, after waiting at most `wait` for its end.
    pub fn branch_status(&self, branch: &str, wait: Duration) -> Result<BranchInfo, Error> {
        let (domain, wait_ms) = (self.name.clone(), milliseconds(wait));
        self.client.call(BranchStatus { domain, branch: branch.into(), wait_ms })
    }

    /// Tentative news of the branches that write under `prefix`. Pass each result's cursor to the next call.
    pub fn watch_branches(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        wait: Duration,
    ) -> Result<BranchEvents, Error> {
        let (domain, cursor) = (self.name.clone(), cursor.map(Text::from));
        self.client.call(BranchWatch { domain, prefix: prefix.into(), cursor, wait_ms: milliseconds(wait) })
    }
}

/// The answer to a read of one key.
pub(super) fn only<T>(mut entries: Vec<T>) -> Result<T, Error> {
    entries.pop().ok_or_else(|| Error::Protocol { cause: "a read came back without its key".into() })
}
