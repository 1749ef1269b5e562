//! An HTTP client that tells a request that never left from one that may have arrived.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, crypto::CryptoProvider, sign::CertifiedKey};
use ureq::config::Config;
use ureq::http::Uri;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    self, ConnectionDetails, Connector, DefaultConnector, NextTimeout, Transport,
};
use ureq::{Agent, Error};

/// Below the 5 s after which common servers close a connection. A request that meets such a close is in doubt.
const IDLE_MAX: Duration = Duration::from_secs(4);

pub struct Settings<'a> {
    pub needs_tls: bool,
    pub ca_file: Option<&'a Path>,
    /// The files of a client certificate and of its key.
    pub identity: Option<(&'a Path, &'a Path)>,
    pub timeout: Duration,
    pub concurrency: usize,
}

pub fn agent(&Settings { needs_tls, ca_file, identity, timeout, concurrency }: &Settings) -> Result<Agent> {
    let roots = if needs_tls { roots(ca_file)? } else { Vec::new() };
    let provider = provider();
    let identity = identity.map(|files| client_certificate(files, &provider)).transpose()?;
    let tls =
        TlsConfig::builder().unversioned_rustls_crypto_provider(provider).root_certs(RootCerts::from(roots));
    let config = Agent::config_builder()
        .tls_config(tls.client_cert(identity).build())
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .timeout_global(Some(timeout))
        .max_idle_age(IDLE_MAX)
        .max_idle_connections(2 * concurrency)
        .max_idle_connections_per_host(concurrency)
        .user_agent(concat!("smpdc/", env!("CARGO_PKG_VERSION")));
    let (connector, resolver) = (DefaultConnector::new(), DefaultResolver::default());
    Ok(Agent::with_parts(config.build(), BeforeSending(connector), BeforeSending(resolver)))
}

/// The same trust and identity for a client of HTTP/2. `None` without TLS.
pub fn tls_for_http2(
    &Settings { needs_tls, ca_file, identity, .. }: &Settings,
) -> Result<Option<Arc<ClientConfig>>> {
    if !needs_tls {
        return Ok(None);
    }
    let der = |certificate: &Certificate| CertificateDer::from(certificate.der().to_vec());
    let (mut trusted, provider) = (RootCertStore::empty(), provider());
    trusted.add_parsable_certificates(roots(ca_file)?.iter().map(der));
    let identity = identity.map(|files| client_certificate(files, &provider)).transpose()?;
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let builder = builder.with_root_certificates(trusted);
    let mut config = match identity {
        Some(identity) => {
            let key =
                PrivateKeyDer::try_from(identity.private_key().der().to_vec()).map_err(anyhow::Error::msg)?;
            builder.with_client_auth_cert(identity.certs().iter().map(der).collect(), key)?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".into()];
    Ok(Some(config.into()))
}

#[allow(
    deprecated,
    reason = "it has no post-quantum key exchange, but the other provider builds all of AWS-LC"
)]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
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

fn client_certificate(
    (cert_file, key_file): (&Path, &Path),
    provider: &CryptoProvider,
) -> Result<ClientCert> {
    let chain: Vec<_> = read_secret(cert_file, |pem| {
        Ok(CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>()?)
    })?;
    ensure!(!chain.is_empty(), "{cert_file:?} holds no certificate");
    let certificates: Vec<_> = chain.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    read_secret(key_file, |pem| {
        // ureq would panic on a key that does not fit.
        let key = PrivateKeyDer::from_pem_slice(pem.as_bytes()).context("it holds no private key")?;
        CertifiedKey::from_der(chain, key, provider).context("it is not the key of `cert_file`")?;
        Ok(ClientCert::new_with_certs(&certificates, PrivateKey::from_pem(pem.as_bytes())?))
    })
}

/// `secret_setting` is where a password belongs instead.
pub fn parse_url(text: &str, secret_setting: &str) -> Result<Uri> {
    let url: Uri = text.parse()?;
    let authority = url.authority().filter(|_| matches!(url.scheme_str(), Some("http" | "https")));
    let authority =
        authority.filter(|it| !it.host().is_empty()).context("it must be http://HOST or https://HOST")?;
    ensure!(!authority.as_str().contains('@'), "it must hold no password; use {secret_setting}");
    ensure!(authority.as_str() == authority.host() || authority.port_u16().is_some(), "its port is invalid");
    Ok(url)
}

pub fn read_secret<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?;
    parse(text.trim_start_matches('\u{feff}').trim()).with_context(|| format!("cannot use {path:?}"))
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
