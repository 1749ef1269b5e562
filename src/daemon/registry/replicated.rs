//! Which replicated domains exist. etcd decides that. The store's catalog remembers it, so that a daemon that starts
//! without etcd finds them unavailable, and does not let local domains take their names.

use std::path::Path;
use std::sync::Arc;

use backup::Sources;
use protocol::ErrorKind::{AlreadyExists, Denied, Invalid, Unavailable};
use protocol::{Created, Durability, Empty, Error, FullName};
use replica::{Cluster, Listing, Standing};
use shard::{Event, name_conflict};
use smpdc_core::DomainSettings;
use tracing::{error, info, warn};
use values::units::User;

use super::replica_files::InStore;
use super::replicas::Replica;
use super::table::Registry;
use crate::config::is_administrator;
use crate::control_events::ControlEvent;
use crate::etcd_log;
use crate::mailbox::Responder;

impl Registry {
    pub fn join_cluster(&mut self, data: &Path) -> anyhow::Result<()> {
        if let Some(config) = &self.shared.config().replication {
            let control = self.shared.control.clone();
            let files = Arc::new(InStore(self.store.replica_files()));
            let (cluster, listing) =
                Cluster::join(config, data, files, self.store.replicated(), move |listing| {
                    _ = control.send(ControlEvent::Listed(listing));
                })?;
            (self.replicas.cluster, self.replicas.listing) = (Some(cluster), listing.unwrap_or_default());
        }
        self.store.replicated().to_vec().into_iter().for_each(|settings| self.admit_replica(settings));
        self.close_unlisted();
        self.open_listed();
        Ok(())
    }

    pub fn backup_sources(&self, only: Option<FullName>) -> Sources {
        let (cluster, known) = (self.replicas.cluster.clone(), self.replicas.known().cloned().collect());
        Sources { cluster, files: self.store.replica_files(), known, only }
    }

    pub fn reconfigure_cluster(&self) {
        if let (Some(cluster), Some(config)) = (&self.replicas.cluster, &self.shared.config().replication)
            && let Err(cause) = cluster.reconfigure(config)
        {
            error!("the way to etcd stays as it was: {cause:#}");
        }
    }

    /// Whether `domain.create` concerns etcd.
    pub fn is_replicated(&self, settings: &DomainSettings) -> bool {
        let name = settings.full_name();
        let is_new =
            settings.durability == Durability::ReplicatedDurable && !self.domains.contains_key(&name);
        is_new || self.replicas.domains.contains_key(&name)
    }

    pub fn close_unlisted(&mut self) {
        let Listing { domains, floors: Some(_) } = &self.replicas.listing else { return };
        // One that is restored from a backup may come back at another place in the catalog.
        let is_unlisted = |known: &&DomainSettings| {
            !domains
                .iter()
                .any(|it| (it.identity, &it.catalog_entry) == (known.identity, &known.catalog_entry))
        };
        for name in
            self.replicas.known().filter(is_unlisted).map(DomainSettings::full_name).collect::<Vec<_>>()
        {
            if self.replicas.hidden.remove(&name).is_some() {
                self.mark_namesake(&name, false);
            }
            self.close_replica(&name);
        }
    }

    pub fn open_listed(&mut self) {
        let hidden = self.replicas.hidden.values().chain(&self.replicas.listing.domains);
        hidden.cloned().collect::<Vec<_>>().into_iter().for_each(|settings| self.admit_replica(settings));
        self.remember_replicas((0, 0));
    }

    fn admit_replica(&mut self, settings: DomainSettings) {
        let name = settings.full_name();
        if !self.domains.contains_key(&name) {
            self.replicas.hidden.remove(&name);
            if !self.replicas.domains.contains_key(&name) {
                self.open_replica(settings);
            }
        } else if self.replicas.hidden.insert(name.clone(), settings).is_none() {
            self.mark_namesake(&name, true);
            error!(domain = %name.name, creator = name.user, "{}", name_conflict(&name).message);
        }
    }

    /// Tells the local domain of that name, if there is one, whether a replicated one has it too.
    fn mark_namesake(&self, name: &FullName, exists: bool) {
        if let Some(local) = self.domains.get(name) {
            let mut loan = self.shared.shards[local.shard].borrow();
            loan.touch(local.number).has_replicated_namesake = exists;
        }
    }

    fn open_replica(&mut self, settings: DomainSettings) {
        // The store counts up.
        let (number, shard) = (u64::MAX - self.replicas.opened, self.emptiest_shard());
        self.replicas.opened += 1;
        let (mailbox, cluster) = (self.shared.shards[shard].clone(), self.replicas.cluster.as_ref());
        let refusal = match cluster {
            Some(_) => etcd_log::refusal(&settings.name, &Standing::default()),
            None => Unavailable.because(format_args!(
                "domain {} lives in etcd, and the daemon's config has no `[replication]`",
                settings.name
            )),
        };
        mailbox.ask(|done| Event::OpenReplicated {
            number,
            settings: Box::new(settings.clone()),
            refusal,
            done,
        });
        let handle = cluster.and_then(|cluster| {
            let (name, host, shards) =
                (settings.name.clone(), cluster.host().clone(), self.shared.shards.clone());
            let handle = cluster.replicate(settings.clone(), move |report| {
                mailbox.send(Event::Replica(number, etcd_log::for_shard(report, &name, &host, &shards)));
            });
            handle
                .inspect_err(|cause| error!(domain = %settings.name, %cause, "cannot start its thread"))
                .ok()
        });
        self.shared.sharded.routes.insert(settings.full_name(), shard);
        self.replicas.domains.insert(settings.full_name(), Replica { number, shard, settings, handle });
    }

    fn close_replica(&mut self, name: &FullName) {
        let Some(Replica { number, shard, .. }) = self.replicas.domains.remove(name) else { return };
        let mailbox = &self.shared.shards[shard];
        let (index, generation) = mailbox.ask(|done| Event::Close { number, done });
        self.shared.sharded.routes.remove(name);
        mailbox.ask(|done| Event::Forget { number, done });
        let (index_floor, generation_floor) = self.replicas.listing.floors.unwrap_or_default();
        self.remember_replicas((index_floor.max(index + 1), generation_floor.max(generation)));
        info!(domain = %name.name, creator = name.user, "deleted");
    }

    fn remember_replicas(&mut self, floors: (u64, u64)) {
        if let Err(error) = self.store.set_replicated(self.replicas.known().cloned().collect(), floors) {
            warn!(%error, "the next start will need etcd to know which replicated domains exist");
        }
    }
}

/// None of these waits for etcd, so that local domains can be created and deleted meanwhile.
impl Registry {
    pub fn create_replicated(&mut self, mut settings: DomainSettings, responder: Responder) {
        (settings.index_floor, settings.generation_floor) = self.store.floors();
        let (name, control) = (settings.full_name(), self.shared.control.clone());
        match self.admit_replicated(&settings) {
            Ok(Some(cluster)) => cluster.create(settings, move |created| {
                _ = control.send(ControlEvent::CreatedInEtcd(name, created, responder));
            }),
            answer => responder.respond(answer.map(|_| Created { created: false }.into())),
        }
    }

    /// `None` if it exists with the same settings.
    fn admit_replicated(&self, settings: &DomainSettings) -> Result<Option<&Cluster>, Error> {
        let (replicas, name, creator) = (&self.replicas, settings.full_name(), &settings.creator);
        match replicas.settings_of(&name) {
            Some(existing) if existing.has_settings_of(settings) => return Ok(None),
            Some(_) => {
                return Err(AlreadyExists.because(format_args!("domain {name} exists with other settings")));
            }
            None => {}
        }
        self.check_unreserved(&name)?;
        let (cluster, config) = (replicas.cluster()?, self.shared.config());
        let creators = config.replication.as_ref().and_then(|replication| replication.creators.as_ref());
        if !is_administrator(*creator) && creators.is_some_and(|creators| !creators.contains(&User(*creator)))
        {
            return Err(Denied.because(format_args!(
                "user {creator} may not create a replicated domain (`replication.creators` in the config)"
            )));
        }
        self.check_room(*creator).map(|()| Some(cluster))
    }

    /// Its creator's daemon takes the lead before it answers.
    pub fn created(&self, name: &FullName, created: Result<bool, Error>, responder: Responder) {
        let handle = self.replicas.domains.get(name).and_then(|replica| replica.handle.as_ref());
        match (created, handle) {
            (Ok(true), Some(handle)) => {
                info!(domain = %name.name, uid = responder.call().uid, "created");
                handle.lead(move |_| responder.respond(Ok(Created { created: true }.into())));
            }
            (Ok(false), Some(_)) => responder.respond(Ok(Created { created: false }.into())),
            (Ok(_), None) => {
                let cause =
                    format_args!("domain {name} is in etcd, and this daemon does not follow it; ask again");
                responder.respond(Err(Unavailable.because(cause)));
            }
            (Err(error), _) => responder.respond(Err(error)),
        }
    }

    pub fn lead(&self, name: FullName, responder: Responder) {
        let replicas = &self.replicas;
        let handle = match replicas.domains.get(&name) {
            Some(replica) if !replica.settings.is_administered_by(responder.call().uid) => {
                Err(Denied.because("only a domain's creator and root may move its lead"))
            }
            Some(replica) => replicas.cluster().and_then(|_| {
                replica.handle.as_ref().ok_or_else(|| Unavailable.because("its thread could not be started"))
            }),
            None => Err(Invalid.because(format_args!(
                "domain {name} is not `replicated_durable`, so it has no other host; use it here"
            ))),
        };
        match handle {
            Ok(handle) => handle.lead(move |led| {
                let refusal = |cause| Unavailable.because(format_args!("cannot lead domain {name}: {cause}"));
                responder.respond(led.map(|()| Empty {}.into()).map_err(refusal));
            }),
            Err(error) => responder.respond(Err(error)),
        }
    }

    /// Takes a domain that etcd no longer has off the listing. True if it was still followed.
    pub fn forget(&mut self, settings: &DomainSettings) -> bool {
        let name = settings.full_name();
        self.replicas.listing.domains.retain(|listed| listed.identity != settings.identity);
        let is_followed = self.replicas.settings_of(&name).is_some_and(|it| it.identity == settings.identity);
        if is_followed {
            self.close_replica(&name);
        }
        is_followed
    }
}
