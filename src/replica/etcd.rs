//! A client of etcd's JSON gateway. A call tries one member after another, so it may take effect more than once,
//! and late: every write must be guarded against that.

use std::fmt::Display;
use std::str::FromStr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::ClientConfig;
use serde::de::{self, DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value as Json, json};
use tracing::info;
use ureq::Agent;

use super::grpc::{self, Entry, Line};
use super::{Config, Error, UNPOISONED};
use crate::http::{self, Settings, parse_url, read_secret};

/// How long a member may be silent before the next is tried. It doubles once all have been.
const TRY_FIRST: Duration = Duration::from_secs(1);
const PAUSE_BETWEEN_ROUNDS: Duration = Duration::from_millis(50);
const ANSWER_BYTES_MAX: u64 = 256 << 20;
const CONNECTIONS_KEPT: usize = 64;
/// After gRPC has failed, so that a cluster which is reached only by its gateway loses little.
const SHORTCUT_PAUSE: Duration = Duration::from_secs(10);

pub struct Gateway {
    agent: Agent,
    endpoints: Vec<String>,
    /// The one that answered last.
    preferred: AtomicUsize,
    /// The body of a request for a token.
    login: Option<Vec<u8>>,
    token: Mutex<Option<String>>,
    timeout: Duration,
    tls: Option<Arc<ClientConfig>>,
    shortcut: Mutex<Shortcut>,
}

#[derive(Default)]
struct Shortcut {
    idle: Vec<Line>,
    failed: Option<Instant>,
}

/// A condition of a transaction.
#[derive(Serialize)]
pub struct Guard(Json);

/// A step of a transaction.
#[derive(Serialize)]
pub struct Step(Json);

/// The keys from the first up to, and not including, the second.
pub struct Span(pub String, pub String);

#[derive(Deserialize)]
pub struct Pair {
    #[serde(deserialize_with = "from_base64")]
    pub key: Vec<u8>,
    #[serde(default, deserialize_with = "from_base64")]
    pub value: Vec<u8>,
}

pub struct Outcome {
    pub succeeded: bool,
    /// What the steps that ran have read.
    pub pairs: Vec<Pair>,
    pub revision: i64,
}

/// The gateway leaves out whatever is false, zero or empty.
#[derive(Deserialize)]
struct Ranged {
    #[serde(default)]
    kvs: Vec<Pair>,
}

enum Setback {
    /// Another member, or a later try, may do better.
    Passing(String),
    Final(String),
}

impl Guard {
    /// That `key` has this value, or for `None` is absent.
    pub fn holds(key: &str, value: Option<&[u8]>) -> Self {
        Self(match value {
            Some(value) => json!({"key": base64(key), "target": "VALUE", "value": base64(value)}),
            None => json!({"key": base64(key), "target": "CREATE", "create_revision": 0}),
        })
    }
}

impl Step {
    pub fn put(key: &str, value: &[u8]) -> Self {
        Self::put_leased(key, value, 0)
    }

    pub fn put_leased(key: &str, value: &[u8], lease: i64) -> Self {
        Self(json!({"request_put": {"key": base64(key), "value": base64(value), "lease": lease.to_string()}}))
    }

    pub fn get(key: &str) -> Self {
        Self(json!({"request_range": {"key": base64(key)}}))
    }

    pub fn delete(span: &Span) -> Self {
        Self(json!({"request_delete_range": span.to_json()}))
    }
}

impl Span {
    /// `directory` ends with a slash.
    pub fn under(directory: &str) -> Self {
        Self(directory.into(), format!("{}0", &directory[..directory.len() - 1]))
    }

    pub fn only(key: &str) -> Self {
        Self(key.into(), format!("{key}\0"))
    }

    pub fn to_json(&self) -> Json {
        json!({"key": base64(&self.0), "range_end": base64(&self.1)})
    }
}

impl Gateway {
    /// Reads the files that `config` names. It does not call etcd.
    pub fn open(config: &Config) -> anyhow::Result<Self> {
        let (mut endpoints, mut secure) = (Vec::new(), 0);
        for endpoint in &config.endpoints {
            let url = parse_url(endpoint, "`password_file`").context("one of `endpoints`")?;
            ensure!(url.path() == "/" && url.query().is_none(), "one of `endpoints` goes on after its port");
            secure += usize::from(url.scheme_str() == Some("https"));
            endpoints.push(endpoint.trim_end_matches('/').to_owned());
        }
        let identity = match (&config.cert_file, &config.key_file) {
            (Some(cert_file), Some(key_file)) => Some((&**cert_file, &**key_file)),
            (None, None) => None,
            _ => bail!("`cert_file` and `key_file` go together"),
        };
        let needs_tls = secure > 0 || identity.is_some() || config.ca_file.is_some();
        ensure!(
            !needs_tls || secure == endpoints.len(),
            "with TLS, all `endpoints` must start with https://"
        );
        let login = match (&config.user, &config.password_file) {
            (Some(user), Some(file)) => Some(read_secret(file, |password| {
                ensure!(!password.is_empty(), "it is empty");
                Ok(json!({"name": user, "password": password}).to_string().into_bytes())
            })?),
            (None, None) => None,
            _ => bail!("`user` and `password_file` go together"),
        };
        let (ca_file, timeout) = (config.ca_file.as_deref(), Duration::from_millis(config.timeout_ms));
        let settings = Settings { needs_tls, ca_file, identity, timeout, concurrency: CONNECTIONS_KEPT };
        let (agent, tls) = (http::agent(&settings)?, http::tls_for_http2(&settings)?);
        let (preferred, token, shortcut) = Default::default();
        Ok(Self { agent, endpoints, preferred, login, token, timeout, tls, shortcut })
    }

    /// The same client, for when the caller cannot wait long.
    pub fn impatient(&self, timeout: Duration) -> Self {
        Self {
            agent: self.agent.clone(),
            endpoints: self.endpoints.clone(),
            preferred: self.preferred.load(Relaxed).into(),
            login: self.login.clone(),
            token: self.token.lock().expect(UNPOISONED).clone().into(),
            timeout,
            tls: self.tls.clone(),
            shortcut: Mutex::default(),
        }
    }

    /// In key order, as of one revision.
    pub fn range(&self, span: &Span) -> Result<Vec<Pair>, Error> {
        self.call("kv/range", &span.to_json()).map(|Ranged { kvs }| kvs)
    }

    pub fn transact(&self, guards: &[Guard], then: &[Step], otherwise: &[Step]) -> Result<Outcome, Error> {
        #[derive(Serialize)]
        struct Request<'a> {
            compare: &'a [Guard],
            success: &'a [Step],
            failure: &'a [Step],
        }
        #[derive(Deserialize)]
        struct Answer {
            header: Header,
            #[serde(default)]
            succeeded: bool,
            #[serde(default)]
            responses: Vec<Response>,
        }
        #[derive(Deserialize)]
        struct Header {
            #[serde(deserialize_with = "from_digits")]
            revision: i64,
        }
        #[derive(Deserialize)]
        struct Response {
            response_range: Option<Ranged>,
        }
        let Answer { header, succeeded, responses } =
            self.call("kv/txn", &Request { compare: guards, success: then, failure: otherwise })?;
        let pairs = responses.into_iter().filter_map(|it| it.response_range).flat_map(|it| it.kvs).collect();
        Ok(Outcome { succeeded, pairs, revision: header.revision })
    }

    /// As `transact`, for much data: makes the `puts` if each of the `guards` has its value. The first try goes over
    /// gRPC. True if the last of the `puts` is in place, since a try that had no answer may have made them.
    pub fn put_if(&self, guards: &[Entry], puts: &[Entry]) -> Result<bool, Error> {
        if self.succeeds_over_grpc(guards, puts) {
            return Ok(true);
        }
        let &(key, value) = puts.last().expect("there is something to put");
        let guards: Vec<_> = guards.iter().map(|(key, value)| Guard::holds(key, Some(value))).collect();
        let puts: Vec<_> = puts.iter().map(|(key, value)| Step::put(key, value)).collect();
        let Outcome { succeeded, pairs, .. } = self.transact(&guards, &puts, &[Step::get(key)])?;
        Ok(succeeded || pairs.iter().any(|pair| pair.value == value))
    }

    /// After `false` it may have succeeded too, or may yet.
    fn succeeds_over_grpc(&self, guards: &[Entry], puts: &[Entry]) -> bool {
        let (place, patience) = (self.preferred.load(Relaxed), TRY_FIRST.min(self.timeout));
        let (endpoint, token) =
            (&self.endpoints[place % self.endpoints.len()], self.token.lock().expect(UNPOISONED).clone());
        let mut shortcut = self.shortcut.lock().expect(UNPOISONED);
        let is_paused = shortcut.failed.is_some_and(|failed| failed.elapsed() < SHORTCUT_PAUSE);
        if is_paused || token.is_some() != self.login.is_some() {
            return false;
        }
        let idle = shortcut.idle.pop().filter(|line| line.endpoint == *endpoint);
        drop(shortcut);
        let line = idle.map_or_else(|| Line::open(endpoint, self.tls.as_ref(), patience), Ok);
        let answer = line.and_then(|line| Ok((line.put_if(guards, puts, token.as_deref(), patience)?, line)));
        let mut shortcut = self.shortcut.lock().expect(UNPOISONED);
        match answer {
            Ok((succeeded, line)) => {
                shortcut.idle.truncate(CONNECTIONS_KEPT - 1);
                shortcut.idle.push(line);
                succeeded
            }
            Err(cause) => {
                info!(endpoint, "gRPC failed, so batches go through etcd's gateway for a while: {cause:#}");
                *shortcut = Shortcut { idle: Vec::new(), failed: Some(Instant::now()) };
                self.preferred.store(place + usize::from(grpc::is_silence(&cause)), Relaxed);
                false
            }
        }
    }

    /// Frees what was deleted or overwritten up to `revision`.
    pub fn compact(&self, revision: i64) -> Result<(), Error> {
        match self.call("kv/compaction", &json!({"revision": revision.to_string(), "physical": true})) {
            Err(Error::Refused(cause)) if cause.contains("has been compacted") => Ok(()),
            answer => answer.map(|IgnoredAny| ()),
        }
    }

    pub fn grant_lease(&self, seconds: u64) -> Result<i64, Error> {
        #[derive(Deserialize)]
        struct Granted {
            #[serde(rename = "ID", deserialize_with = "from_digits")]
            id: i64,
        }
        self.call("lease/grant", &json!({"TTL": seconds})).map(|Granted { id }| id)
    }

    /// False if it has expired.
    pub fn renew_lease(&self, id: i64) -> Result<bool, Error> {
        #[derive(Deserialize)]
        struct Streamed {
            result: Renewed,
        }
        #[derive(Deserialize)]
        struct Renewed {
            #[serde(rename = "TTL", default, deserialize_with = "from_digits")]
            seconds: i64,
        }
        self.call("lease/keepalive", &json!({"ID": id.to_string()}))
            .map(|Streamed { result }| result.seconds > 0)
    }

    pub fn revoke_lease(&self, id: i64) -> Result<(), Error> {
        self.call("lease/revoke", &json!({"ID": id.to_string()})).map(|IgnoredAny| ())
    }

    pub fn call<T: DeserializeOwned>(&self, method: &str, request: &impl Serialize) -> Result<T, Error> {
        let body = serde_json::to_vec(request).expect("memory takes any write");
        let (started, first, mut patience) = (Instant::now(), self.preferred.load(Relaxed), TRY_FIRST);
        loop {
            for place in (first..).take(self.endpoints.len()).map(|place| place % self.endpoints.len()) {
                let endpoint = &self.endpoints[place];
                let left = self.timeout.saturating_sub(started.elapsed()).max(PAUSE_BETWEEN_ROUNDS);
                let answer = self.try_member(endpoint, method, &body, patience.min(left));
                self.preferred.store(place + usize::from(answer.is_err()), Relaxed);
                match answer {
                    Ok(answer) => return Ok(answer),
                    Err(Setback::Final(cause)) => return Err(Error::Refused(cause)),
                    Err(Setback::Passing(cause)) if started.elapsed() >= self.timeout => {
                        return Err(Error::Silent(format!("{endpoint}: {cause}")));
                    }
                    Err(Setback::Passing(_)) => {}
                }
            }
            patience = patience.saturating_mul(2).min(started.elapsed().max(TRY_FIRST));
            thread::sleep(PAUSE_BETWEEN_ROUNDS);
        }
    }

    fn try_member<T: DeserializeOwned>(
        &self,
        endpoint: &str,
        method: &str,
        body: &[u8],
        patience: Duration,
    ) -> Result<T, Setback> {
        #[derive(Deserialize)]
        struct Authenticated {
            token: String,
        }
        let mut token = self.token.lock().expect(UNPOISONED).clone();
        if let (None, Some(login)) = (&token, &self.login) {
            // Checking a password takes etcd long on purpose.
            let answer: Authenticated =
                self.post(endpoint, "auth/authenticate", login, None, 2 * patience)?;
            token = Some(answer.token);
            self.token.lock().expect(UNPOISONED).clone_from(&token);
        }
        self.post(endpoint, method, body, token.as_deref(), patience).map_err(|setback| match setback {
            // A token expires, and dies with a change of any user or role.
            Setback::Final(cause) if cause.contains("auth token") || cause.contains("auth store") => {
                self.token.lock().expect(UNPOISONED).take_if(|current| Some(&*current) == token.as_ref());
                Setback::Passing(cause)
            }
            setback => setback,
        })
    }

    fn post<T: DeserializeOwned>(
        &self,
        endpoint: &str,
        method: &str,
        body: &[u8],
        token: Option<&str>,
        patience: Duration,
    ) -> Result<T, Setback> {
        // With this header, a member that is cut off from the others says so at once.
        let request =
            self.agent.post(format!("{endpoint}/v3/{method}")).header("grpc-metadata-hasleader", "true");
        let request = token.iter().fold(request, |request, token| request.header("authorization", *token));
        let passing = |cause: ureq::Error| Setback::Passing(cause.to_string());
        let mut response =
            request.config().timeout_global(Some(patience)).build().send(body).map_err(passing)?;
        let answer =
            response.body_mut().with_config().limit(ANSWER_BYTES_MAX).read_to_vec().map_err(passing)?;
        if response.status().is_success()
            && let Ok(answer) = serde_json::from_slice(&answer)
        {
            return Ok(answer);
        }
        let cause = complaint(&answer).unwrap_or_else(|| response.status().to_string());
        let is_final = matches!(response.status().as_u16(), 400..=404) || cause.contains("space exceeded");
        Err(if is_final { Setback::Final(cause) } else { Setback::Passing(cause) })
    }
}

/// What etcd says is wrong, fit for a log line.
fn complaint(answer: &[u8]) -> Option<String> {
    const CHARACTERS_MAX: usize = 300;
    let json: Json = serde_json::from_slice(answer).unwrap_or_default();
    let text =
        json["message"].as_str().or(json["error"]["message"].as_str()).or(str::from_utf8(answer).ok())?;
    let printable = text.trim().chars().filter(|it| !it.is_control()).take(CHARACTERS_MAX);
    Some(printable.collect::<String>()).filter(|text| !text.is_empty())
}

fn base64(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

fn from_base64<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(input)?).map_err(de::Error::custom)
}

/// The gateway spells 64-bit numbers as text.
fn from_digits<'de, T: FromStr<Err: Display>, D: Deserializer<'de>>(input: D) -> Result<T, D::Error> {
    String::deserialize(input)?.parse().map_err(de::Error::custom)
}
