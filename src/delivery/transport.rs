//! An HTTP client that tells a request that never left from one that may have arrived.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ureq::config::Config;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    self, ConnectionDetails, Connector, DefaultConnector, NextTimeout, Transport,
};
use ureq::{Agent, Error};

use super::Target;

/// Below the 5 s after which common servers close a connection. A request that meets such a close is in doubt.
const IDLE_MAX: Duration = Duration::from_secs(4);

pub fn agent(target: &Target, needs_tls: bool) -> Result<Agent> {
    let roots = if needs_tls { roots(target.ca_file.as_deref())? } else { Vec::new() };
    #[allow(
        deprecated,
        reason = "it has no post-quantum key exchange, but the other provider builds all of AWS-LC"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls =
        TlsConfig::builder().unversioned_rustls_crypto_provider(provider).root_certs(RootCerts::from(roots));
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .timeout_global(Some(Duration::from_millis(target.timeout_ms)))
        .max_idle_age(IDLE_MAX)
        .max_idle_connections(2 * target.concurrency)
        .max_idle_connections_per_host(target.concurrency)
        .user_agent(concat!("smpdc/", env!("CARGO_PKG_VERSION")));
    let (connector, resolver) = (DefaultConnector::new(), DefaultResolver::default());
    Ok(Agent::with_parts(config.build(), BeforeSending(connector), BeforeSending(resolver)))
}

fn roots(ca_file: Option<&Path>) -> Result<Vec<Certificate<'static>>> {
    let mut found = match ca_file {
        Some(path) => rustls_native_certs::load_certs_from_paths(Some(path), None),
        None => rustls_native_certs::load_native_certs(),
    };
    if let Some(error) = found.errors.pop().filter(|_| ca_file.is_some()) {
        return Err(error).context("cannot use `ca_file`");
    }
    ensure!(
        !found.certs.is_empty(),
        "found no certificate authority in `ca_file`, or without one in the system"
    );
    Ok(found.certs.iter().map(|der| Certificate::from_der(der).to_owned()).collect())
}

/// Comes inside `Error::Other`.
#[derive(Debug, thiserror::Error)]
#[error("cannot connect: {0}")]
pub struct NeverSent(Error);

fn never_sent(cause: Error) -> Error {
    Error::Other(Box::new(NeverSent(cause)))
}

/// Marks the errors of a step that ends before a request's first byte.
#[derive(Debug)]
struct BeforeSending<Step>(Step);

impl Connector for BeforeSending<DefaultConnector> {
    type Out = Box<dyn Transport>;

    fn connect(&self, details: &ConnectionDetails, chained: Option<()>) -> Result<Option<Self::Out>, Error> {
        self.0.connect(details, chained).map_err(never_sent)
    }
}

impl Resolver for BeforeSending<DefaultResolver> {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, Error> {
        // A deadline would cost a thread for each request, and the system's resolver has its own.
        let endless = NextTimeout { after: transport::time::Duration::NotHappening, ..timeout };
        self.0.resolve(uri, config, endless).map_err(never_sent)
    }
}
