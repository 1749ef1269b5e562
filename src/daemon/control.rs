//! The control thread: answers the methods that belong to no domain, one at a time.

use std::sync::Arc;

use crossbeam::channel::Receiver;

use super::connection::Caller;
use super::leases;
use super::mailbox::{ControlMessage, Responder};
use super::registry::Registry;
use super::shared::Shared;
use crate::protocol::DaemonRequest;

pub struct Control {
    pub shared: Arc<Shared>,
    pub registry: Registry,
}

impl Control {
    pub fn run(mut self, messages: &Receiver<ControlMessage>) {
        for message in messages {
            match message {
                ControlMessage::Request { caller, request, responder } => {
                    self.handle(&caller, request, responder)
                }
                ControlMessage::Disconnected(connection) => self.shared.buffers.disconnect(connection),
            }
        }
    }

    fn handle(&mut self, caller: &Caller, request: DaemonRequest, responder: Responder) {
        use DaemonRequest as R;
        let answer = match request {
            R::DaemonStatus(_) => Ok(self.shared.status.clone().into()),
            R::DomainCreate(params) => self.registry.create(caller.uid, params),
            R::DomainList(params) => self.registry.list(caller.uid, &params),
            R::DomainDelete(params) => self.registry.delete(caller.uid, &params.domain),
            R::BufferLease(params) => return leases::lease(&self.shared, params, None, responder),
            R::BufferRelease(params) => return leases::release(&self.shared, &params, responder),
            R::BufferLaunch(params) => return leases::launch(&self.shared, params, responder),
            R::BufferStatus(params) => return leases::status(&self.shared, &params, responder),
        };
        responder.respond(answer);
    }
}
