//! Which replicated domains exist. etcd decides that. The store's catalog remembers it, so that a daemon that starts
//! without etcd finds them unavailable, and does not let local domains take their names.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use tracing::{error, info, warn};

use super::Registry;
use crate::daemon::config::is_administrator;
use crate::daemon::control::Control;
use crate::daemon::loading::random;
use crate::daemon::mailbox::{ControlMessage, Message, Responder};
use crate::daemon::shared::no_such_domain;
use crate::domain::{Charter, Digest};
use crate::protocol::ErrorKind::{AlreadyExists, Denied, Invalid, Unavailable};
use crate::protocol::{Created, DomainCreate, Durability, Empty, Error, Text};
use crate::replica::{Cluster, Handle, Listing};
use crate::units::User;

#[derive(Default)]
pub struct Replicas {
    /// `None` if the config names none.
    pub cluster: Option<Arc<Cluster>>,
    domains: BTreeMap<Text, Replica>,
    /// The latest from etcd.
    listing: Listing,
    opened: u64,
}

struct Replica {
    number: u64,
    shard: usize,
    charter: Charter,
    handle: Option<Handle>,
}

impl Replicas {
    pub fn charters(&self) -> impl Iterator<Item = &Charter> {
        self.domains.values().map(|replica| &replica.charter)
    }

    pub fn charter_of(&self, name: &str) -> Option<&Charter> {
        self.domains.get(name).map(|replica| &replica.charter)
    }

    pub fn shards(&self) -> impl Iterator<Item = usize> {
        self.domains.values().map(|replica| replica.shard)
    }

    fn cluster(&self) -> Result<&Cluster, Error> {
        self.cluster.as_deref().ok_or_else(|| {
            Invalid.because(
                "`replicated_durable` needs an etcd cluster, under `[replication]` in the daemon's config",
            )
        })
    }
}

impl Registry {
    pub fn join_cluster(&mut self, data: &Path) -> anyhow::Result<()> {
        if let Some(config) = &self.shared.config().replication {
            let control = self.shared.control.clone();
            let (cluster, listing) = Cluster::join(config, data, move |listing| {
                _ = control.send(ControlMessage::resume(|control| {
                    control.registry.replicas.listing = listing;
                    control.follow_listing();
                }));
            })?;
            (self.replicas.cluster, self.replicas.listing) = (Some(cluster), listing.unwrap_or_default());
        }
        self.store.replicated().to_vec().into_iter().for_each(|charter| self.open_replica(charter));
        self.close_unlisted();
        self.open_listed();
        Ok(())
    }

    pub fn reconfigure_cluster(&self) {
        if let (Some(cluster), Some(config)) = (&self.replicas.cluster, &self.shared.config().replication)
            && let Err(cause) = cluster.reconfigure(config)
        {
            error!("the way to etcd stays as it was: {cause:#}");
        }
    }

    /// Whether `domain.create` concerns etcd.
    pub fn is_replicated(&self, params: &DomainCreate) -> bool {
        let is_new =
            params.durability == Durability::ReplicatedDurable && !self.domains.contains_key(&params.domain);
        is_new || self.replicas.domains.contains_key(&params.domain)
    }

    fn close_unlisted(&mut self) {
        let Listing { charters, floors: Some(_) } = &self.replicas.listing else { return };
        let unlisted =
            self.replicas.charters().filter(|known| !charters.iter().any(|it| it.identity == known.identity));
        for name in unlisted.map(|charter| charter.name.clone()).collect::<Vec<_>>() {
            self.close_replica(&name);
        }
    }

    fn open_listed(&mut self) {
        for charter in self.replicas.listing.charters.clone() {
            if self.domains.contains_key(&charter.name) {
                warn!(domain = %charter.name, "a local domain has this name, so the replicated one is not followed");
            } else if !self.replicas.domains.contains_key(&charter.name) {
                self.open_replica(charter);
            }
        }
        self.remember_replicas((0, 0));
    }

    fn open_replica(&mut self, charter: Charter) {
        // The store counts up.
        let (number, shard) = (u64::MAX - self.replicas.opened, self.emptiest_shard());
        self.replicas.opened += 1;
        let (mailbox, cluster) = (self.shared.shards[shard].clone(), self.replicas.cluster.as_ref());
        let host = cluster.map(|cluster| cluster.host().clone());
        mailbox.ask(|done| Message::OpenReplicated { number, charter: charter.clone(), host, done });
        let report = move |event| mailbox.send(Message::Replica { number, event });
        let handle = cluster.and_then(|cluster| {
            let handle = cluster.replicate(charter.clone(), report);
            handle.inspect_err(|cause| error!(domain = %charter.name, %cause, "cannot start its thread")).ok()
        });
        self.shared.routes.insert(charter.name.clone(), shard);
        self.replicas.domains.insert(charter.name.clone(), Replica { number, shard, charter, handle });
    }

    fn close_replica(&mut self, name: &Text) {
        let Some(Replica { number, shard, .. }) = self.replicas.domains.remove(name) else { return };
        let mailbox = &self.shared.shards[shard];
        let (index, generation) = mailbox.ask(|done| Message::Close { number, done });
        self.shared.routes.remove(name);
        mailbox.ask(|done| Message::Forget { number, done });
        let (index_floor, generation_floor) = self.replicas.listing.floors.unwrap_or_default();
        self.remember_replicas((index_floor.max(index + 1), generation_floor.max(generation)));
        info!(domain = %name, "deleted");
    }

    fn remember_replicas(&mut self, floors: (u64, u64)) {
        if let Err(error) = self.store.set_replicated(self.replicas.charters().cloned().collect(), floors) {
            warn!(%error, "the next start will need etcd to know which replicated domains exist");
        }
    }
}

/// None of these waits for etcd, so that local domains can be created and deleted meanwhile.
impl Control {
    pub(in crate::daemon) fn follow_listing(&mut self) {
        self.registry.close_unlisted();
        // Before another domain can take a name.
        self.assign_couriers();
        self.registry.open_listed();
        self.assign_couriers();
    }

    pub(in crate::daemon) fn create_replicated(
        &mut self,
        uid: u32,
        params: DomainCreate,
        responder: Responder,
    ) {
        let mut charter = Charter::new(params, Digest(random()), uid);
        (charter.index_floor, charter.generation_floor) = self.registry.store.floors();
        let (name, control) = (charter.name.clone(), self.shared.control.clone());
        match self.admit_replicated(&charter) {
            Ok(Some(cluster)) => cluster.create(charter, move |created| {
                _ = control
                    .send(ControlMessage::resume(move |control| control.created(&name, created, responder)));
            }),
            answer => responder.respond(answer.map(|_| Created { created: false }.into())),
        }
    }

    /// `None` if it exists with the same settings.
    fn admit_replicated(&self, charter: &Charter) -> Result<Option<&Cluster>, Error> {
        let (replicas, Charter { name, creator, .. }) = (&self.registry.replicas, charter);
        match replicas.charter_of(name) {
            Some(existing) if existing.has_settings_of(charter) => return Ok(None),
            Some(_) => {
                return Err(AlreadyExists.because(format_args!("domain {name} exists with other settings")));
            }
            None => {}
        }
        let (cluster, config) = (replicas.cluster()?, self.shared.config());
        let creators = config.replication.as_ref().and_then(|replication| replication.creators.as_ref());
        if !is_administrator(*creator) && creators.is_some_and(|creators| !creators.contains(&User(*creator)))
        {
            return Err(Denied.because(format_args!(
                "user {creator} may not create a replicated domain (`replication.creators` in the config)"
            )));
        }
        self.registry.check_room(*creator).map(|()| Some(cluster))
    }

    /// Its creator's daemon takes the lead before it answers.
    fn created(&self, name: &Text, created: Result<bool, Error>, responder: Responder) {
        let handle = self.registry.replicas.domains.get(name).and_then(|replica| replica.handle.as_ref());
        match (created, handle) {
            (Ok(true), Some(handle)) => {
                info!(domain = %name, uid = responder.call.uid, "created");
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

    /// With no cluster in the config, the daemon only forgets it.
    pub(in crate::daemon) fn delete_replicated(&mut self, charter: Charter, responder: Responder) {
        if !charter.is_administered_by(responder.call.uid) {
            return responder.respond(Err(Denied.because("only a domain's creator and root may delete it")));
        }
        let Some(cluster) = &self.registry.replicas.cluster else { return self.deleted(&charter, responder) };
        let control = self.shared.control.clone();
        cluster.delete(charter.clone(), move |deleted| match deleted {
            Ok(()) => {
                _ = control.send(ControlMessage::resume(move |control| control.deleted(&charter, responder)))
            }
            Err(error) => responder.respond(Err(error)),
        });
    }

    /// The listing has most often shown it already.
    fn deleted(&mut self, charter: &Charter, responder: Responder) {
        let replicas = &mut self.registry.replicas;
        replicas.listing.charters.retain(|listed| listed.identity != charter.identity);
        if replicas.charter_of(&charter.name).is_some_and(|known| known.identity == charter.identity) {
            self.registry.close_replica(&charter.name);
            self.follow_listing();
        }
        responder.respond(Ok(Empty {}.into()));
    }

    pub(in crate::daemon) fn lead(&self, name: Text, responder: Responder) {
        let replicas = &self.registry.replicas;
        let handle = match replicas.domains.get(&name) {
            Some(replica) if !replica.charter.is_administered_by(responder.call.uid) => {
                Err(Denied.because("only a domain's creator and root may move its lead"))
            }
            Some(replica) => replicas.cluster().and_then(|_| {
                replica.handle.as_ref().ok_or_else(|| Unavailable.because("its thread could not be started"))
            }),
            None if self.registry.domains.contains_key(&name) => Err(Invalid
                .because(format_args!("domain {name} is not `replicated_durable`, so it has no other host"))),
            None => Err(no_such_domain(&name)),
        };
        match handle {
            Ok(handle) => handle.lead(move |led| {
                let refusal = |cause| Unavailable.because(format_args!("cannot lead domain {name}: {cause}"));
                responder.respond(led.map(|()| Empty {}.into()).map_err(refusal));
            }),
            Err(error) => responder.respond(Err(error)),
        }
    }
}
