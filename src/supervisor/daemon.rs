//! The supervisor's line to the daemon, which may be away at any time.

use std::time::{Duration, Instant};

use client::{Client, Error, Options};
use protocol::{ErrorKind, Method};

use crate::output::say;

/// A command that fails this soon after an outage may have failed because of it.
const AFTERMATH: Duration = Duration::from_secs(2);

pub enum Failure {
    /// Ask again later.
    Away,
    Refused(Error),
}

pub struct Daemon {
    options: Options,
    client: Option<Client>,
    is_away: bool,
    last_away: Option<Instant>,
}

impl Daemon {
    pub fn new(options: Options) -> Self {
        // Signals and flows that end must not wait for a daemon.
        Self { options: options.patience(Duration::ZERO), client: None, is_away: false, last_away: None }
    }

    pub fn is_away(&self) -> bool {
        self.is_away
    }

    pub fn was_just_away(&self) -> bool {
        self.last_away.is_some_and(|away| away.elapsed() < AFTERMATH)
    }

    /// For a request that is safe to repeat.
    pub fn call<M: Method + Send + 'static>(&mut self, request: M) -> Result<M::Output, Failure> {
        self.call_patiently(request, |kind| kind == ErrorKind::Unavailable)
    }

    /// As `call`, and a refusal that `may_pass` counts as an outage.
    pub fn call_patiently<M: Method + Send + 'static>(
        &mut self,
        request: M,
        may_pass: impl Fn(ErrorKind) -> bool,
    ) -> Result<M::Output, Failure> {
        let client = self.client.take().map_or_else(|| Client::connect_with(self.options.clone()), Ok);
        match client.and_then(|client| self.client.insert(client).call(request)) {
            Err(error) if error.kind().is_none_or(may_pass) => {
                if !std::mem::replace(&mut self.is_away, true) {
                    say(format_args!("waiting: {error}"));
                }
                (self.client, self.last_away) = (None, Some(Instant::now()));
                Err(Failure::Away)
            }
            answer => {
                if std::mem::take(&mut self.is_away) {
                    say("going on");
                }
                answer.map_err(Failure::Refused)
            }
        }
    }
}
