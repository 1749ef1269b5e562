//! What other threads can tell the control thread.

use crossbeam::channel::Sender;
use protocol::{DomainCreate, Error, FullName};
use replica::Listing;
use shard::ControlRequest;
use smpdc_core::DomainSettings;
use store::Draft;

use crate::mailbox::Responder;

pub enum ControlEvent {
    Request(ControlRequest),
    /// Each is done when its sender is dropped.
    Reconfigure(Sender<()>),
    Stop(Sender<()>),
    DeliveryEnded,
    /// etcd's catalog has changed.
    Listed(Listing),
    /// etcd's catalog has been read afresh for this creation, or is out of reach.
    Refreshed(Box<DomainCreate>, Responder),
    CreatedInEtcd(FullName, Result<bool, Error>, Responder),
    DeletedInEtcd(Box<DomainSettings>, Responder),
    /// A restore has written its domain. The draft goes back, since removing a refused one takes long.
    Restored(Box<(Draft, DomainSettings)>, Sender<(Draft, Result<(), Error>)>),
}
