use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::connection::{Connection, Encode, OnLoss};
use super::{Domain, DomainInfo, Error, Options, Pending, Settings, Status, Text};
use crate::protocol::{DaemonStatus, DomainCreate, DomainDelete, DomainList, Method, wire};

/// A connection to the daemon. Clones, and the handles made from it, share the connection, from any thread.
///
/// When the connection is lost, the next call that needs it reconnects and resends what is unanswered, in its
/// first order. A commit keeps its key, so it takes effect once.
#[derive(Clone, Debug)]
pub struct Client {
    pub(super) connection: Arc<Connection>,
}

impl Client {
    /// Connects to the daemon at `SMPDC_SOCKET`, else to this user's, else to the system's.
    pub fn connect() -> Result<Self, Error> {
        Self::connect_with(Options::new())
    }

    pub fn connect_with(options: Options) -> Result<Self, Error> {
        Ok(Self { connection: Arc::new(Connection::open(options)?) })
    }

    pub fn status(&self) -> Result<Status, Error> {
        self.call(DaemonStatus {})
    }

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

    pub fn delete_domain(&self, name: impl Into<Text>) -> Result<(), Error> {
        self.call_once(DomainDelete { domain: name.into() }).map(drop)
    }

    /// The domains on which the caller has a capability.
    pub fn domains(&self) -> Result<Vec<DomainInfo>, Error> {
        let mut domains = Vec::<DomainInfo>::new();
        loop {
            let page = self.call(DomainList { after: domains.last().map(|last| last.domain.clone()) })?;
            domains.extend(page.domains);
            if !page.more {
                return Ok(domains);
            }
        }
    }

    /// Any method, for this package's commands. It is not resent.
    #[doc(hidden)]
    pub fn call_named<T: DeserializeOwned>(
        &self,
        method: &str,
        params: impl Serialize + Send + 'static,
    ) -> Result<T, Error> {
        let method = method.to_owned();
        let encode: Encode =
            Box::new(move |encoding, id, output| wire::encode_request(encoding, id, &method, &params, output));
        Pending::send(&self.connection, encode, OnLoss::Fail)?.wait()
    }

    /// For a request that is safe to repeat.
    pub(super) fn send<M: Method + Send + 'static>(&self, request: M) -> Result<Pending<M::Output>, Error> {
        Pending::send(&self.connection, encoder(request), OnLoss::Resend)
    }

    pub(super) fn call<M: Method + Send + 'static>(&self, request: M) -> Result<M::Output, Error> {
        self.send(request)?.wait()
    }

    /// For a request that must not be repeated.
    pub(super) fn call_once<M: Method + Send + 'static>(&self, request: M) -> Result<M::Output, Error> {
        Pending::send(&self.connection, encoder(request), OnLoss::Fail)?.wait()
    }

    /// For destructors: it neither waits nor reconnects.
    pub(super) fn notify<M: Method + Send + 'static>(&self, request: M) {
        self.connection.notify(encoder(request));
    }

    pub(super) fn options(&self) -> &Options {
        &self.connection.options
    }
}

fn encoder<M: Method + Send + 'static>(request: M) -> Encode {
    Box::new(move |encoding, id, output| wire::encode_request(encoding, id, M::NAME, &request, output))
}
