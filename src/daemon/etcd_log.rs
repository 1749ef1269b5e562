//! Joins a replicated domain's shard to its replica's thread.

use std::sync::Arc;

use crossbeam::channel::Sender;
use protocol::ErrorKind::Unavailable;
use protocol::{Error, Text};
use replica::{Order, Reading, Report, Standing};
use shard::{ReplicaEvent, ReplicatedLog, ReplyTo, list_commits};
use smpdc_core::{Exchange, LogQuery};

use crate::mailbox::{Mailbox, Responder};

struct Orders {
    orders: Sender<Order>,
    shards: Arc<[Mailbox]>,
}

impl ReplicatedLog for Orders {
    fn exchange(&self, exchange: Exchange) {
        _ = self.orders.send(Order::Exchange(exchange));
    }

    fn list_commits(&self, query: LogQuery, reply_to: ReplyTo) {
        let responder = Responder::new(&self.shards, reply_to);
        let list = Reading::new(move |records| {
            responder.respond(list_commits(|visit| records?.read(visit), query));
        });
        _ = self.orders.send(Order::Read(query.after_index, list));
    }
}

/// `host` is this daemon's name in the cluster.
pub fn for_shard(report: Report, domain: &str, host: &Text, shards: &Arc<[Mailbox]>) -> ReplicaEvent {
    match report {
        Report::Follow(standing) => ReplicaEvent::Follow {
            refusal: refusal(domain, &standing),
            index: standing.index,
            grantees: standing.grantees,
        },
        Report::Lead(durable, orders, pressure) => ReplicaEvent::Lead {
            durable,
            log: Box::new(Orders { orders, shards: shards.clone() }),
            pressure,
            host: host.clone(),
        },
        Report::Confirmed(batch) => ReplicaEvent::Confirmed(batch),
        Report::Pressure(pressure) => ReplicaEvent::Pressure(pressure),
    }
}

/// The answer to every request while this daemon does not lead.
pub fn refusal(name: &str, Standing { leader, trouble, .. }: &Standing) -> Error {
    let trouble = trouble.as_ref().filter(|trouble| leader.is_none() || **trouble != replica::Error::Deposed);
    let error = match (leader, trouble) {
        (Some(host), None) => {
            Unavailable.because(format_args!("host {host} leads domain {name}; use it there"))
        }
        (Some(host), Some(trouble)) => Unavailable.because(format_args!(
            "host {host} leads domain {name}, and this daemon cannot follow: {trouble}"
        )),
        (None, Some(trouble)) => {
            Unavailable.because(format_args!("domain {name} has no known leader: {trouble}"))
        }
        (None, None) => Unavailable.because(format_args!("domain {name} has no known leader yet")),
    };
    error.led_by(leader.clone())
}
