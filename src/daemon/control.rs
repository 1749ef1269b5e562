//! The control thread: answers the methods that belong to no domain, one at a time.

use std::sync::Arc;

use crossbeam::channel::Receiver;
use protocol::ErrorKind::Denied;
use protocol::names::LOCAL_SUFFIX;
use protocol::{DaemonRequest, DomainCreate, DomainFound, Empty};
use shard::{Caller, ControlRequest};
use smpdc_core::{Digest, DomainSettings};

use crate::backup::Backups;
use crate::config::is_administrator;
use crate::control_events::ControlEvent;
use crate::delivery::Delivery;
use crate::flows::Flows;
use crate::mailbox::Responder;
use crate::random::random;
use crate::registry::Registry;
use crate::shared::Shared;
use crate::{administration, leases, restore};

pub struct Control {
    pub shared: Arc<Shared>,
    pub registry: Registry,
    pub flows: Flows,
    pub delivery: Delivery,
    pub backups: Backups,
}

impl Control {
    pub fn run(mut self, events: &Receiver<ControlEvent>) {
        self.delivery.configure();
        for event in events {
            match event {
                ControlEvent::Request(ControlRequest::Answer { caller, request, reply_to }) => {
                    self.handle(&caller, request, Responder::new(&self.shared.shards, reply_to));
                }
                ControlEvent::Request(ControlRequest::ExplainAbsence { spelling, reply_to }) => {
                    let refusal = self.registry.absence(reply_to.call.uid, &spelling);
                    Responder::new(&self.shared.shards, reply_to).respond(Err(refusal));
                }
                ControlEvent::Request(ControlRequest::Disconnected(id)) => self.shared.buffers.disconnect(id),
                ControlEvent::Listed(listing) => {
                    self.registry.replicas.listing = listing;
                    self.follow_listing();
                }
                ControlEvent::Refreshed(params, responder) => self.create(*params, responder),
                ControlEvent::CreatedInEtcd(name, created, responder) => {
                    self.registry.created(&name, created, responder)
                }
                ControlEvent::DeletedInEtcd(settings, responder) => self.deleted(&settings, responder),
                ControlEvent::Restored(restored, done) => {
                    let (mut draft, settings) = *restored;
                    let adopted = self.registry.finish_restore(&mut draft, settings);
                    self.delivery.assign();
                    _ = done.send((draft, adopted));
                }
                ControlEvent::Reconfigure(_done) => {
                    self.delivery.configure();
                    self.registry.reconfigure_cluster();
                }
                ControlEvent::Stop(_done) => self.delivery.close(),
                ControlEvent::DeliveryEnded => self.delivery.restart(),
            }
        }
    }

    fn create(&mut self, mut params: DomainCreate, responder: Responder) {
        let name = match self.registry.name_for_creation(responder.call().uid, &params.domain) {
            Ok(name) => name,
            Err(error) => return responder.respond(Err(error)),
        };
        params.domain = name.name;
        let settings = DomainSettings::new(params, Digest(random()), name.user);
        if self.registry.is_replicated(&settings) {
            return self.registry.create_replicated(settings, responder);
        }
        responder.respond(self.registry.create(settings).inspect(|_| self.delivery.assign()));
    }

    fn follow_listing(&mut self) {
        self.registry.close_unlisted();
        // Before another domain can take a name.
        self.delivery.assign();
        self.registry.open_listed();
        self.delivery.assign();
    }

    /// Another host may just have created a domain of that name, so a new name waits for a look at etcd's catalog.
    fn create_afresh(&mut self, params: DomainCreate, responder: Responder) {
        let is_new = self.shared.sharded.routes.resolve(responder.call().uid, &params.domain).1.is_none();
        let Some(cluster) = self.registry.replicas.cluster.as_ref().filter(|_| is_new) else {
            return self.create(params, responder);
        };
        let control = self.shared.control.clone();
        cluster.refresh(move || _ = control.send(ControlEvent::Refreshed(Box::new(params), responder)));
    }

    /// With no cluster in the config, the daemon only forgets it.
    fn delete_replicated(&mut self, settings: DomainSettings, responder: Responder) {
        if !settings.is_administered_by(responder.call().uid) {
            return responder.respond(Err(Denied.because("only a domain's creator and root may delete it")));
        }
        let Some(cluster) = &self.registry.replicas.cluster else {
            return self.deleted(&settings, responder);
        };
        let control = self.shared.control.clone();
        cluster.delete(settings.clone(), move |deleted| match deleted {
            Ok(()) => _ = control.send(ControlEvent::DeletedInEtcd(Box::new(settings), responder)),
            Err(error) => responder.respond(Err(error)),
        });
    }

    /// The listing has most often shown it already.
    fn deleted(&mut self, settings: &DomainSettings, responder: Responder) {
        if self.registry.forget(settings) {
            self.follow_listing();
        }
        responder.respond(Ok(Empty {}.into()));
    }

    fn handle(&mut self, caller: &Arc<Caller>, request: DaemonRequest, responder: Responder) {
        use DaemonRequest as R;
        let uid = caller.uid;
        let answer = match request {
            R::DaemonStatus(_) => Ok((self.shared.sharded.status)().into()),
            R::DaemonConfig(_) => administration::config(&self.shared, uid),
            R::DaemonQuota(params) => administration::quota(
                &self.shared,
                &self.registry,
                &self.flows,
                uid,
                params.uid.unwrap_or(uid),
            ),
            R::DaemonBackup(_) => {
                return responder.respond_with_descriptor(self.backups.start(
                    &self.shared,
                    &self.registry,
                    &self.flows,
                    uid,
                ));
            }
            R::DomainBackup(params) => {
                let started = self.backups.start_domain(&self.shared, &self.registry, uid, &params.domain);
                return responder.respond_with_descriptor(started);
            }
            R::DomainRestore(params) => {
                let started = restore::start(&self.shared, &mut self.registry, uid, *params);
                return responder.respond_with_descriptor(started);
            }
            R::DaemonQuotas(_) => administration::quotas(&self.shared, &self.registry, &self.flows, uid),
            R::DaemonEtcd(_) => self.registry.replicas.cluster().map(|cluster| cluster.status().into()),
            R::DomainCreate(params) => return self.create_afresh(*params, responder),
            R::DomainFind(params) => self.registry.find(uid, &params.domain).map(|name| {
                let suffix = if params.domain.ends_with(LOCAL_SUFFIX) { LOCAL_SUFFIX } else { "" };
                DomainFound { domain: format!("{name}{suffix}").into() }.into()
            }),
            R::DomainList(params) => self.registry.list(uid, &params),
            R::DomainDelete(params) => match self.registry.find(uid, &params.domain) {
                Ok(name) => match self.registry.replicas.settings_of(&name) {
                    Some(settings) => return self.delete_replicated(settings.clone(), responder),
                    // A replicated domain may have been waiting for the name.
                    None => match self.registry.delete(uid, &name) {
                        Ok(remove_files) => {
                            self.follow_listing();
                            return self.shared.maintenance_pool.run(move || {
                                remove_files();
                                responder.respond(Ok(protocol::Empty {}.into()));
                            });
                        }
                        Err(error) => Err(error),
                    },
                },
                Err(error) => Err(error),
            },
            R::DomainLead(params) => match self.registry.find(uid, &params.domain) {
                Ok(name) => return self.registry.lead(name, responder),
                Err(error) => Err(error),
            },
            R::BufferLease(params) => {
                return leases::lease(&self.shared, *params, self.flows.node_of(caller), responder);
            }
            R::BufferRelease(params) => return leases::release(&self.shared, &params, responder),
            R::BufferLaunch(params) => return leases::launch(&self.shared, &params, responder),
            R::BufferStatus(params) => return leases::status(&self.shared, &params, responder),
            R::FlowRegister(params) => return self.flows.register(caller.clone(), *params, responder),
            R::BufferUsage(_) => {
                Ok(self.shared.buffers.totals(Some(uid).filter(|&uid| !is_administrator(uid))).into())
            }
            R::FlowMove(params) => return self.flows.relocate(uid, *params, responder),
            R::FlowRelease(params) => self.flows.release(uid, &params),
            R::FlowList(_) => Ok(self.flows.list(uid).into()),
            R::FlowSupervise(params) => self.flows.supervise(caller, *params),
            R::FlowPromote(params) => self.flows.promote(uid, &params),
            R::FlowFence(params) => self.flows.fence(uid, &params),
            R::FlowRestart(params) => self.flows.supervision().restart(uid, &params).map(Into::into),
            R::FlowProgress(_) => Ok(Empty {}.into()),
            R::TopologyGet(_) => Ok(self.flows.table().topology().into()),
        };
        responder.respond(answer);
    }
}
