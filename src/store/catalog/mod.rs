//! The list of domains, and their creation and deletion.
//!
//! Replacing the catalog is what creates or deletes a domain. Meanwhile its directory is in limbo, under another
//! name: after a crash it is moved back if the catalog lists it, and removed if not. So a directory that is
//! missing or unknown is never the work of a crash, and is refused.

pub mod draft;
mod transfer;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use protocol::Text;
use serde::{Deserialize, Serialize};
use smpdc_core::DomainSettings;

use super::directory::{DRAFT_SUFFIX, Directory};
use super::envelope::{Magic, format_version, read_document, write_document};
use super::recovery;
use crate::disk::Disk;
use crate::error::{Error, FORMAT_VERSION};
use crate::files::DomainFiles;
use crate::recovery::Recovered;
use crate::replicas::ReplicaFiles;

const MAGIC: Magic = *b"SMPDCcat";
const CATALOG: &str = "catalog";
/// Those of a daemon that a client starts. A user may write it before there is a store.
pub const SETTINGS_FILE: &str = "smpdc.toml";
const DOMAINS: &str = "domains";
const LIMBO_PREFIX: &str = "limbo-";
/// Given up on a full disk, to make room for the catalog that deletes a domain.
const RESERVE: &str = "reserve";
const RESERVE_MAGIC: Magic = *b"SMPDCres";
const RESERVE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Catalog {
    domains: Vec<Listing>,
    last_number: u64,
    /// Above all that deleted domains have used.
    index_floor: u64,
    generation_floor: u64,
    /// Those that were last seen in etcd, which has all their data.
    #[serde(default)]
    replicated: Vec<DomainSettings>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Listing {
    number: u64,
    name: Text,
    /// Of all checksums in its directory. It comes from the domain's identity.
    seed: u64,
}

impl Listing {
    fn directory_name(&self) -> String {
        format!("{}-{}", self.number, self.name)
    }

    fn limbo_name(&self) -> String {
        format!("{LIMBO_PREFIX}{}", self.number)
    }
}

/// Where one domain is stored.
#[derive(Clone)]
pub struct Location {
    /// Never that of another domain of this store.
    pub number: u64,
    directory: Directory,
    seed: u64,
}

impl Location {
    /// `nonce` must be random, and new each time.
    pub fn recover(&self, nonce: u64) -> Result<Recovered, Error> {
        self.recover_voiding(nonce, None)
    }

    /// As `recover`, but makes the records from `void_from` on void for good. `Coordinator` says which.
    pub fn recover_voiding(&self, nonce: u64, void_from: Option<u64>) -> Result<Recovered, Error> {
        recovery::recover(self.directory.clone(), self.seed, nonce, void_from)
    }
}

/// The caller must hold the directory's [`Lock`](super::Lock).
pub struct Store {
    root: Directory,
    domains: Directory,
    catalog: Catalog,
}

impl Store {
    /// Changes nothing.
    pub fn open(disk: Arc<dyn Disk>, path: &Path) -> Result<Self, Error> {
        let root = Directory::new(disk, path.into());
        let names = root.list()?;
        if !names.iter().any(|name| name == CATALOG) {
            let harmless = ["lost+found", SETTINGS_FILE, &format!("{CATALOG}{DRAFT_SUFFIX}")];
            let is_empty = names.iter().all(|name| harmless.contains(&name.as_str()));
            return Err(if is_empty { Error::NoStore(path.into()) } else { Error::NotEmpty(path.into()) });
        }
        let catalog = read_document(&root.open(CATALOG)?, MAGIC, 0)?;
        Ok(Self { domains: root.child(DOMAINS), root, catalog })
    }

    /// As `open`, but makes an empty directory a store.
    pub fn open_or_create(disk: Arc<dyn Disk>, path: &Path) -> Result<Self, Error> {
        match Self::open(disk.clone(), path) {
            Err(Error::NoStore(_)) => {
                Catalog::default().write(&Directory::new(disk.clone(), path.into()))?;
                Self::open(disk, path)
            }
            opened => opened,
        }
    }

    /// A file that every store has.
    pub fn catalog_path(&self) -> PathBuf {
        self.root.path().join(CATALOG)
    }

    /// Every domain, wherever a crash has left it. Changes nothing.
    pub fn locations(&self) -> Result<Vec<Location>, Error> {
        let has_domains = self.root.list()?.iter().any(|name| name == DOMAINS);
        let mut unclaimed = if has_domains { self.domains.list()? } else { Vec::new() };
        let mut locate = |listing: &Listing| {
            let names = [listing.directory_name(), listing.limbo_name()];
            let found = names.iter().find_map(|name| unclaimed.binary_search(name).ok());
            let found = found.ok_or_else(|| Error::Missing(self.domains.path().join(&names[0])))?;
            Ok(self.location(listing, &unclaimed.remove(found)))
        };
        let locations = self.catalog.domains.iter().map(&mut locate).collect::<Result<_, Error>>()?;
        match unclaimed.iter().find(|name| name.starts_with(|first: char| first.is_ascii_digit())) {
            Some(name) => Err(Error::Foreign(self.domains.path().join(name))),
            None => Ok(locations),
        }
    }

    /// Finishes or undoes each creation and deletion that was cut short. Call it before changing the store.
    pub fn settle(&self) -> Result<(), Error> {
        self.locations()?;
        let names = self.root.list()?;
        if !names.iter().any(|name| name == DOMAINS) {
            self.domains.make()?;
        }
        // Before anything is written that an older smpdc would take for damage. It now refuses the store by its version.
        if format_version(&self.root.open(CATALOG)?)? < FORMAT_VERSION {
            self.catalog.write(&self.root)?;
        }
        // The catalog that was read must be the one that the next crash leaves.
        self.root.sync()?;
        for name in self.domains.list()?.iter().filter(|name| name.starts_with(LIMBO_PREFIX)) {
            match self.catalog.domains.iter().find(|listing| listing.limbo_name() == *name) {
                Some(listing) => self.domains.rename(name, &listing.directory_name())?,
                None => self.domains.child(name).destroy()?,
            }
        }
        if !names.iter().any(|name| name == RESERVE) {
            self.set_reserve_aside();
        }
        self.domains.sync()
    }

    /// After an error the domain may or may not exist at the next start. `settings` gets its floors here.
    pub fn create(&mut self, mut settings: DomainSettings) -> Result<Location, Error> {
        // Spent even if this fails, since the directory may stay behind.
        self.catalog.last_number += 1;
        let Catalog { last_number: number, index_floor, generation_floor, .. } = self.catalog;
        (settings.index_floor, settings.generation_floor) = (index_floor, generation_floor);
        let listing = Listing { number, name: settings.name.clone(), seed: settings.identity.short() };
        let limbo = self.domains.child(&listing.limbo_name());
        limbo.make()?;
        let filled = DomainFiles::initialize(&limbo, settings, None).and_then(|()| self.domains.sync());
        filled.inspect_err(|_| _ = limbo.destroy())?;
        self.list(&listing)
    }

    /// Makes a domain of a directory in limbo that is whole and flushed.
    fn list(&mut self, listing: &Listing) -> Result<Location, Error> {
        self.amend(|catalog| catalog.domains.push(listing.clone()))?;
        // It exists now, and can be served from limbo if it must.
        let is_moved = self.domains.rename(&listing.limbo_name(), &listing.directory_name()).is_ok();
        Ok(self.location(listing, &if is_moved { listing.directory_name() } else { listing.limbo_name() }))
    }

    /// Nothing may be writing to the domain. After an error it must not be served: call this again, or leave it
    /// to the next start, where it may or may not exist.
    ///
    /// What it returns removes the files, on any thread. If it is not called, the next start does that.
    pub fn delete(
        &mut self,
        number: u64,
        last_index: u64,
        last_generation: u64,
    ) -> Result<impl FnOnce() + Send + use<>, Error> {
        let mut limbo = None;
        if let Some(listing) = self.catalog.domains.iter().find(|listing| listing.number == number).cloned() {
            limbo = self.unlist(&listing, last_index, last_generation)?.map(|limbo| (limbo, listing.name));
        }
        let domains = self.domains.clone();
        Ok(move || limbo.iter().for_each(|(limbo, name)| destroy(&domains, limbo, name)))
    }

    /// Returns its directory, unless that had to be removed at once.
    fn unlist(
        &mut self,
        listing: &Listing,
        last_index: u64,
        last_generation: u64,
    ) -> Result<Option<Directory>, Error> {
        if self.domains.list()?.contains(&listing.directory_name()) {
            self.domains.rename(&listing.directory_name(), &listing.limbo_name())?;
        }
        self.domains.sync()?;
        let unlist = |catalog: &mut Catalog| {
            catalog.domains.retain(|other| other.number != listing.number);
            catalog.index_floor = catalog.index_floor.max(last_index + 1);
            catalog.generation_floor = catalog.generation_floor.max(last_generation);
        };
        let spends_reserve = match self.amend(unlist) {
            Err(error) if error.is_disk_full() && self.root.remove(RESERVE).is_ok() => {
                self.root.sync().and_then(|()| self.amend(unlist)).map(|()| true)?
            }
            amended => amended.map(|()| false)?,
        };
        let limbo = self.domains.child(&listing.limbo_name());
        if !spends_reserve {
            return Ok(Some(limbo));
        }
        destroy(&self.domains, &limbo, &listing.name);
        self.set_reserve_aside();
        Ok(None)
    }

    /// The index and generation above which a new domain starts.
    pub fn floors(&self) -> (u64, u64) {
        (self.catalog.index_floor, self.catalog.generation_floor)
    }

    pub fn replicated(&self) -> &[DomainSettings] {
        &self.catalog.replicated
    }

    pub fn replica_files(&self) -> ReplicaFiles {
        ReplicaFiles::of(self.root.path())
    }

    /// Also raises the floors to at least these.
    pub fn set_replicated(
        &mut self,
        replicated: Vec<DomainSettings>,
        (index, generation): (u64, u64),
    ) -> Result<(), Error> {
        let floors = (self.catalog.index_floor.max(index), self.catalog.generation_floor.max(generation));
        if replicated == self.catalog.replicated && floors == self.floors() {
            return Ok(());
        }
        let is_deleted = |old: &&DomainSettings| !replicated.iter().any(|new| new.identity == old.identity);
        let files = self.replica_files();
        self.catalog.replicated.iter().filter(is_deleted).try_for_each(|old| files.unstage(old))?;
        self.amend(|catalog| {
            (catalog.replicated, (catalog.index_floor, catalog.generation_floor)) = (replicated, floors)
        })
    }

    fn set_reserve_aside(&self) {
        let made = self.root.publish(RESERVE, |file| {
            file.write_zeros(RESERVE_BYTES).and_then(|()| write_document(file, RESERVE_MAGIC, 0, &()))
        });
        if let Err(error) = made {
            tracing::warn!(%error, "no space is set aside for deleting a domain on a full disk");
        }
    }

    fn location(&self, listing: &Listing, name: &str) -> Location {
        Location { number: listing.number, directory: self.domains.child(name), seed: listing.seed }
    }

    fn amend(&mut self, change: impl FnOnce(&mut Catalog)) -> Result<(), Error> {
        let mut catalog = self.catalog.clone();
        change(&mut catalog);
        catalog.write(&self.root)?;
        self.catalog = catalog;
        Ok(())
    }
}

impl Catalog {
    fn write(&self, root: &Directory) -> Result<(), Error> {
        root.publish(CATALOG, |file| write_document(file, MAGIC, 0, self))
    }
}

fn destroy(domains: &Directory, limbo: &Directory, name: &str) {
    if let Err(error) = limbo.destroy().and_then(|()| domains.sync()) {
        tracing::warn!(domain = %name, %error, "a deleted domain's files stay until the next start");
    }
}
