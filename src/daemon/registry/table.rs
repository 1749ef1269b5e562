//! The domains of this daemon, and the local ones' creation and deletion.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use protocol::ErrorKind::{AlreadyExists, Denied, Held, Limit, Unavailable};
use protocol::limits::{LIST_ITEMS_MAX, wire_size};
use protocol::names::LOCAL_SUFFIX;
use protocol::{Answer, Created, DomainInfo, DomainList, Domains, Error, FullName, Page};
use shard::{Event, Loaded, recover_all};
use smpdc_core::{DomainSettings, Marks};
use store::{FIRST_SEGMENT_BYTES, Location, Store};
use tracing::{error, info};

use super::replicas::Replicas;
use crate::mailbox::Mailbox;
use crate::shared::Shared;

/// Of a domain's settings, usage and counters, and of each invariant beside its prefix.
const DOMAIN_WIRE_BYTES: usize = 4096;
const INVARIANT_WIRE_BYTES: usize = 256;

/// How long a deletion waits for the domain's partners. One that has failed tries to recover each second.
const PARTNERS_WAIT: Duration = Duration::from_secs(5);

pub(super) struct Registered {
    pub(super) number: u64,
    pub(super) shard: usize,
    settings: DomainSettings,
}

pub struct Registry {
    pub(super) store: Store,
    pub(super) domains: BTreeMap<FullName, Registered>,
    pub replicas: Replicas,
    /// The names that restores hold, each for as long as its mark lives.
    pub(super) reserved: BTreeMap<FullName, Weak<()>>,
    pub(super) shared: Arc<Shared>,
}

impl Registry {
    /// Recovers every domain, and hands it to a shard. If one is damaged, no domain's files are changed.
    pub fn recover(store: Store, shared: Arc<Shared>) -> Result<Self, store::Error> {
        let found = recover_all(&store, &shared.sharded, shared.config().memory_bytes)?;
        let (domains, replicas, reserved) = Default::default();
        let mut registry = Self { store, domains, replicas, reserved, shared };
        found.into_iter().for_each(|(location, settings, loaded)| registry.open(location, settings, loaded));
        Ok(registry)
    }

    pub fn count(&self) -> usize {
        self.domains.len() + self.replicas.followed().count()
    }

    /// Of the deleted domains.
    pub fn floors(&self) -> Marks {
        let (index, generation) = self.store.floors();
        Marks { index, generation }
    }

    pub fn creators(&self) -> impl Iterator<Item = u32> {
        self.domains.keys().map(|name| name.user).chain(self.replicas.followed().map(|it| it.creator))
    }

    pub fn count_of(&self, creator: u32) -> u64 {
        let local = self.domains.values().map(|domain| &domain.settings);
        local.chain(self.replicas.followed()).filter(|settings| settings.creator == creator).count() as u64
    }

    pub fn create(&mut self, settings: DomainSettings) -> Answer {
        let (name, uid) = (settings.full_name(), settings.creator);
        match self.domains.get(&name) {
            Some(existing) if existing.settings.has_settings_of(&settings) => {
                return Ok(Created { created: false }.into());
            }
            Some(_) => {
                return Err(AlreadyExists.because(format_args!(
                    "domain {name} exists with other settings; `smpdc status {name}` shows them"
                )));
            }
            None => {}
        }
        self.check_unreserved(&name)?;
        self.check_room(uid)?;
        let location =
            self.store.create(settings.clone()).map_err(|cause| refusal("create", &name, &cause))?;
        let loaded = location
            .recover(self.shared.sharded.entropy.nonce())
            .and_then(|recovered| Loaded::new(recovered, &self.shared.sharded));
        // It exists now. If it could not be loaded, its shard keeps trying, and says why not.
        self.open(location, settings, loaded.ok());
        info!(domain = %name.name, uid, "created");
        Ok(Created { created: true }.into())
    }

    /// The domain is gone once this returns. What it returns removes the files, which can take long.
    pub fn delete(&mut self, uid: u32, name: &FullName) -> Result<impl FnOnce() + Send + use<>, Error> {
        let Registered { number, shard, settings } = &self.domains[name];
        if !settings.is_administered_by(uid) {
            return Err(Denied.because("only a domain's creator and root may delete it"));
        }
        let (number, mailbox) = (*number, &self.shared.shards[*shard]);
        if mailbox.borrow().touch(number).is_held() {
            return Err(
                Held.because(format_args!("a backup is copying domain {name}; ask again once it has"))
            );
        }
        self.untie(number, mailbox, settings)?;
        let (index, generation) = mailbox.ask(|done| Event::Close { number, done });
        let remove_files =
            self.store.delete(number, index, generation).map_err(|cause| refusal("delete", name, &cause))?;
        self.shared.sharded.routes.remove(name);
        self.shared.sharded.coordinator().remove(settings.identity);
        mailbox.ask(|done| Event::Forget { number, done });
        self.domains.remove(name);
        info!(domain = %name.name, creator = name.user, uid, "deleted");
        Ok(remove_files)
    }

    /// Waits until no other domain needs this one's log to tell what became of a commit that they share.
    fn untie(&self, number: u64, mailbox: &Mailbox, settings: &DomainSettings) -> Result<(), Error> {
        let set_leaving = |is_leaving| mailbox.borrow().touch(number).is_leaving = is_leaving;
        set_leaving(true);
        let started = Instant::now();
        let dependant = || self.shared.sharded.coordinator().dependant_of(settings.identity).cloned();
        while let Some(partner) = dependant() {
            if started.elapsed() > PARTNERS_WAIT {
                set_leaving(false);
                return Err(Unavailable.because(format_args!(
                    "domain {} shares an unfinished commit with domain {partner}; ask again once that has recovered",
                    settings.name
                )));
            }
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    pub fn list(&self, uid: u32, params: &DomainList) -> Answer {
        let described =
            self.shared.shards.iter().flat_map(|shard| shard.ask(|done| Event::Describe { uid, done }));
        let respell = |info: DomainInfo| {
            let name = info.full_name();
            let suffix = if self.replicas.is_hidden(&name) { LOCAL_SUFFIX } else { "" };
            DomainInfo {
                domain: format!("{}{suffix}", self.shared.sharded.routes.spell(uid, &name)).into(),
                ..info
            }
        };
        let mut domains: Vec<DomainInfo> =
            described.map(respell).filter(|info| Some(&info.domain) > params.after.as_ref()).collect();
        domains.sort_unstable_by(|left, right| left.domain.cmp(&right.domain));
        let mut page = Page::new(Some(LIST_ITEMS_MAX));
        let fits = |info: &&DomainInfo| {
            let invariants =
                info.invariants.iter().map(|invariant| INVARIANT_WIRE_BYTES + wire_size(&invariant.prefix));
            page.admit(DOMAIN_WIRE_BYTES + invariants.sum::<usize>())
        };
        let count = domains.iter().take_while(fits).count();
        let more = !domains.split_off(count).is_empty();
        Ok(Domains { domains, more }.into())
    }

    /// A job that starts meanwhile must not get an empty domain in the place of the one that is restored.
    pub(super) fn check_unreserved(&self, name: &FullName) -> Result<(), Error> {
        if self.reserved.get(name).is_some_and(|mark| mark.strong_count() > 0) {
            return Err(Held.because(format_args!("domain {name} is being restored; ask again once it is")));
        }
        Ok(())
    }

    pub(super) fn check_count(&self, uid: u32) -> Result<(), Error> {
        let config = self.shared.config();
        let (limit, quota) = (config.domains, config.quota_of(uid).domains);
        if self.count() >= limit {
            return Err(
                Limit.because(format_args!("the daemon has its {limit} domains (`domains` in the config)"))
            );
        }
        if self.count_of(uid) >= quota {
            return Err(Limit.because(format_args!(
                "user {uid} has their {quota} domains (`quota.domains` in the config)"
            )));
        }
        Ok(())
    }

    pub(super) fn check_room(&self, uid: u32) -> Result<(), Error> {
        self.check_count(uid)?;
        let disk_bytes = self.shared.config().quota_of(uid).disk_bytes;
        let used = self.shared.sharded.users.disk.of(uid).used();
        if used + FIRST_SEGMENT_BYTES > disk_bytes {
            self.shared
                .shards
                .iter()
                .for_each(|shard| shard.send(Event::Reclaim(shard::Shortage::Disk(uid))));
            return Err(Limit.because(format_args!(
                "user {uid}'s domains take {used} of their {disk_bytes} bytes of disk, which leaves no room for \
                 another (`quota.disk_bytes` in the config)"
            )));
        }
        Ok(())
    }

    pub(super) fn emptiest_shard(&self) -> usize {
        let mut loads = vec![0_usize; self.shared.shards.len()];
        self.domains
            .values()
            .map(|domain| domain.shard)
            .chain(self.replicas.shards())
            .for_each(|shard| loads[shard] += 1);
        (0..loads.len()).min_by_key(|&shard| loads[shard]).expect("there is a shard")
    }

    pub(super) fn open(&mut self, location: Location, settings: DomainSettings, loaded: Option<Loaded>) {
        let shard = self.emptiest_shard();
        let (name, number, loaded) = (settings.full_name(), location.number, loaded.map(Box::new));
        self.shared.shards[shard].ask(|done| Event::Open {
            location,
            settings: Box::new(settings.clone()),
            loaded,
            done,
        });
        self.shared.sharded.routes.insert(name.clone(), shard);
        self.domains.insert(name, Registered { number, shard, settings });
    }
}

pub(super) fn refusal(action: &str, name: &FullName, cause: &store::Error) -> Error {
    error!(domain = %name.name, creator = name.user, %cause, "cannot {action} a domain");
    let kind = if cause.is_disk_full() { Limit } else { Unavailable };
    kind.because(format_args!("cannot {action} domain {name}; ask again once this is put right: {cause}"))
}
