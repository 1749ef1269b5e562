//! The loop of a worker: claim effects, keep their leases while they are handled, and settle them.

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use protocol::client::{Error, Settlement};
use protocol::limits::{DURATION_MS_MAX, LIST_ITEMS_MAX};
use protocol::{Action, Claimed, Claims, EffectClaim, EffectExtend, EffectSettle, ErrorKind, Outcome, Text};

use crate::convert::milliseconds;
use crate::domain::Domain;
use crate::pending::Pending;
use crate::retry::when_available;

const BUSY_POLL: Duration = Duration::from_millis(100);
/// After a claim was refused for a cause that passes: a recovering domain, or a full disk.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(200);
const LEASE_MIN: Duration = Duration::from_millis(10);
const DURATION_MAX: Duration = Duration::from_millis(DURATION_MS_MAX);

/// Delivers the effects of one target. Clones stop together.
///
/// ```no_run
/// use smpdc::client::{Client, Outcome};
///
/// Client::connect()?.domain("shop").worker("mail").concurrency(8).run(|effect| {
///     println!("{}: {:?}", effect.effect_key, effect.payload);
///     Outcome::Acknowledged
/// })?;
/// # Ok::<_, smpdc::client::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Worker {
    domain: Domain,
    target: Text,
    concurrency: usize,
    lease: Duration,
    poll: Duration,
    attempts: Option<u32>,
    is_stopped: Arc<AtomicBool>,
    unsettled: Arc<AtomicUsize>,
}

impl Domain {
    pub fn worker(&self, target: impl Into<Text>) -> Worker {
        Worker {
            domain: self.clone(),
            target: target.into(),
            concurrency: 1,
            lease: Duration::from_secs(30),
            poll: Duration::from_millis(500),
            attempts: None,
            is_stopped: Arc::default(),
            unsettled: Arc::default(),
        }
    }
}

impl Worker {
    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    /// How many effects are handled at once, each on a thread: 1 (the default) to 10,000.
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency: concurrency.clamp(1, LIST_ITEMS_MAX), ..self }
    }

    /// How long the effects of a worker that has died stay claimed. The default is 30 s. A live worker extends
    /// its leases, however long its handler takes.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease: lease.clamp(LEASE_MIN, DURATION_MAX), ..self }
    }

    /// Has the daemon set an effect aside once it has been started this often, however those attempts ended. There is
    /// no limit by default.
    pub fn attempts(self, attempts: u32) -> Self {
        Self { attempts: Some(attempts.max(1)), ..self }
    }

    /// How long one claim waits for an effect, and so how late an idle worker sees that it is stopped. The
    /// default is 500 ms.
    pub fn poll(self, poll: Duration) -> Self {
        Self { poll: poll.min(DURATION_MAX), ..self }
    }

    /// Hands each effect to `handler`, and settles it with the result, until [`stop`](Self::stop) or an error.
    /// Either way, the handlers that have begun finish first.
    ///
    /// If a handler panics, its effect is settled as unknown, and this call panics in turn.
    pub fn run<S: Into<Settlement>>(&self, handler: impl Fn(&Claimed) -> S + Sync) -> Result<(), Error> {
        self.work(&|effect| handler(effect).into(), false)
    }

    /// As [`run`](Self::run), but also returns once no effect is due.
    pub fn drain<S: Into<Settlement>>(&self, handler: impl Fn(&Claimed) -> S + Sync) -> Result<(), Error> {
        self.work(&|effect| handler(effect).into(), true)
    }

    /// From any thread, and for good. No effect that is claimed after this reaches a handler.
    pub fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
    }

    /// The effects that it has claimed and not yet settled.
    pub fn unsettled(&self) -> usize {
        self.unsettled.load(SeqCst)
    }

    fn work(&self, handler: &Handler, until_idle: bool) -> Result<(), Error> {
        let (crew, (report, handled)) = (Crew::default(), mpsc::channel());
        thread::scope(|scope| {
            let hire = || {
                let (crew, report) = (&crew, report.clone());
                let hand = thread::Builder::new().name("effect".into());
                hand.spawn_scoped(scope, move || self.handle_all(crew, handler, &report)).map(drop)
            };
            hire().map_err(|cause| Error::local("start a thread", cause))?;
            let (leases, claim) = (HashMap::new(), None);
            Dispatcher { worker: self, crew: &crew, handled, until_idle, leases, claim, hands: 1 }
                .run(|| hire().is_ok());
            Ok(())
        })?;
        match crew.lock().failure.take() {
            Some(Failure::Panic(cause)) => panic::resume_unwind(cause),
            Some(Failure::Error(error)) => Err(error),
            None => Ok(()),
        }
    }

    fn handle_all(&self, crew: &Crew, handler: &Handler, report: &Sender<Text>) {
        while let Some(effect) = crew.next() {
            let settlement = if self.is_ending(crew) {
                untouched(&effect)
            } else {
                panic::catch_unwind(AssertUnwindSafe(|| handler(&effect))).unwrap_or_else(|cause| {
                    crew.fail(Failure::Panic(cause));
                    Outcome::Unknown.into()
                })
            };
            // Reported as soon as the settlement is sent, so that the next claim shares its flush.
            self.settle(crew, &effect, settlement, || _ = report.send(effect.claim.clone()));
        }
    }

    fn settle(&self, crew: &Crew, effect: &Claimed, settlement: Settlement, on_sent: impl FnOnce()) {
        let (client, mut on_sent) = (&self.domain.client, Some(on_sent));
        let request = EffectSettle {
            domain: self.domain.name.clone(),
            claim: effect.claim.clone(),
            outcome: settlement.outcome,
            delay_ms: settlement.delay.map(|delay| milliseconds(delay.min(DURATION_MAX))),
            uncounted: settlement.is_uncounted,
        };
        let settled = when_available(client.options().patience, || {
            let sent = client.send(request.clone());
            on_sent.take().into_iter().for_each(|on_sent| on_sent());
            sent?.wait()
        });
        self.unsettled.fetch_sub(1, SeqCst);
        // A claim that was superseded, voided or lost in a restore has nothing more to say.
        let is_moot = |error: &Error| matches!(error.kind(), Some(ErrorKind::BadState | ErrorKind::NotFound));
        if let Some(error) = settled.err().filter(|error| !is_moot(error)) {
            crew.fail(Failure::Error(error));
        }
    }

    fn is_ending(&self, crew: &Crew) -> bool {
        self.is_stopped.load(SeqCst) || crew.lock().failure.is_some()
    }
}

/// Gives an effect back as it was: in doubt only if it came in doubt.
fn untouched(effect: &Claimed) -> Settlement {
    let outcome = if effect.action == Action::Query { Outcome::Unknown } else { Outcome::Retry };
    outcome.after(Duration::ZERO).uncounted()
}

type Handler<'a> = dyn Fn(&Claimed) -> Settlement + Sync + 'a;

enum Failure {
    Error(Error),
    Panic(Box<dyn Any + Send>),
}

/// What the dispatcher and the handlers' threads share.
#[derive(Default)]
struct Crew {
    board: Mutex<Board>,
    changed: Condvar,
}

#[derive(Default)]
struct Board {
    effects: VecDeque<Claimed>,
    is_dismissed: bool,
    failure: Option<Failure>,
}

impl Crew {
    fn lock(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn next(&self) -> Option<Claimed> {
        let board =
            self.changed.wait_while(self.lock(), |board| board.effects.is_empty() && !board.is_dismissed);
        board.unwrap_or_else(PoisonError::into_inner).effects.pop_front()
    }

    fn fail(&self, failure: Failure) {
        self.lock().failure.get_or_insert(failure);
    }
}

/// The calling thread's part: it claims for the free hands, and extends the leases of the busy ones.
struct Dispatcher<'a> {
    worker: &'a Worker,
    crew: &'a Crew,
    handled: Receiver<Text>,
    until_idle: bool,
    /// When each claim in hand is next extended.
    leases: HashMap<Text, Instant>,
    /// With whether nothing was in hand when it was sent.
    claim: Option<(Pending<Claims>, bool)>,
    hands: usize,
}

impl Dispatcher<'_> {
    fn run(mut self, hire: impl Fn() -> bool) {
        loop {
            self.handled.try_iter().for_each(|claim| _ = self.leases.remove(&claim));
            let patience = self.extend_leases();
            match self.claim.take_if(|(claim, _)| claim.is_ready_within(patience)) {
                Some((claim, was_idle)) => match claim.wait() {
                    Ok(Claims { effects }) if effects.is_empty() && self.until_idle && was_idle => break,
                    Ok(Claims { effects }) if effects.is_empty() && self.until_idle => {
                        self.rest(patience.min(self.worker.poll));
                    }
                    Ok(Claims { effects }) => {
                        effects.into_iter().for_each(|effect| self.assign(effect, &hire))
                    }
                    Err(error) => self.refused(error, patience),
                },
                None if self.claim.is_some() => {}
                None if self.worker.is_ending(self.crew) && self.leases.is_empty() => break,
                None if self.worker.is_ending(self.crew) || self.leases.len() == self.worker.concurrency => {
                    self.rest(patience);
                }
                None => self.send_claim().unwrap_or_else(|error| self.refused(error, patience)),
            }
        }
        self.crew.lock().is_dismissed = true;
        self.crew.changed.notify_all();
    }

    fn send_claim(&mut self) -> Result<(), Error> {
        let Worker { domain, target, concurrency, lease, poll, attempts, .. } = self.worker;
        // Once the work in hand is done, a wait that says so must soon follow.
        let background = !self.leases.is_empty();
        let poll = if background { BUSY_POLL.min(*poll) } else { *poll };
        let claim = domain.client.send(EffectClaim {
            domain: domain.name.clone(),
            target: target.clone(),
            max: Some(concurrency - self.leases.len()),
            lease_ms: Some(milliseconds(*lease)),
            wait_ms: if self.until_idle { 0 } else { milliseconds(poll).max(1) },
            attempts_max: *attempts,
            tied: true,
            background,
            ..EffectClaim::default()
        })?;
        self.claim = Some((claim, self.leases.is_empty()));
        Ok(())
    }

    fn refused(&mut self, error: Error, patience: Duration) {
        match error.kind() {
            Some(ErrorKind::Unavailable | ErrorKind::Limit) if !self.until_idle => {
                self.rest(patience.min(PAUSE_AFTER_REFUSAL));
            }
            _ => self.crew.fail(Failure::Error(error)),
        }
    }

    fn assign(&mut self, effect: Claimed, hire: impl Fn() -> bool) {
        self.worker.unsettled.fetch_add(1, SeqCst);
        // Where no more threads are to be had, effects wait their turn under a lease.
        if self.hands <= self.leases.len() && hire() {
            self.hands += 1;
        }
        self.leases.insert(effect.claim.clone(), Instant::now() + self.worker.lease / 3);
        self.crew.lock().effects.push_back(effect);
        self.crew.changed.notify_one();
    }

    /// Returns the time until the next extension is due.
    fn extend_leases(&mut self) -> Duration {
        let (Worker { domain, lease, .. }, now) = (self.worker, Instant::now());
        for (claim, due) in self.leases.iter_mut().filter(|(_, due)| **due <= now) {
            let request = EffectExtend {
                domain: domain.name.clone(),
                claim: claim.clone(),
                lease_ms: milliseconds(*lease),
            };
            // Looking for the reply finds a lost connection, and resends. A refusal shows when it is settled.
            let _ = domain.client.send(request).map(|sent| sent.is_ready_within(Duration::ZERO));
            *due = now + *lease / 3;
        }
        self.leases.values().min().map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()))
    }

    /// Until a handler has finished, at most.
    fn rest(&mut self, patience: Duration) {
        if self.leases.is_empty() && self.until_idle {
            return;
        }
        if let Ok(claim) = self.handled.recv_timeout(patience) {
            self.leases.remove(&claim);
        }
    }
}
