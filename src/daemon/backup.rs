//! `daemon.backup` and `domain.backup`: stops every shard for an instant to take the cut, and then streams it to the caller.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{io, thread};

use backup::{Audience, Cut, DomainCut, Sources};
use protocol::ErrorKind::{Denied, Limit, Unavailable};
use protocol::{Empty, Error, FullName};
use shard::{Budgets, HostedDomain, Share};
use smpdc_core::{Domain, Marks};
use tracing::{info, warn};

use crate::config::is_administrator;
use crate::flows::Flows;
use crate::registry::Registry;
use crate::shared::Shared;

/// Of an administrator. Other users take one at a time.
const BACKUPS_MAX: u64 = 4;
/// A backup holds old values in memory and old blobs on the disk, so its reader must not pause for ever.
const READER_WAIT: Duration = Duration::from_secs(600);

/// How many each user has under way.
#[derive(Default)]
pub struct Backups(Budgets);

impl Backups {
    /// Returns the stream. Domains and flows are made on this thread, so none comes or goes during the cut.
    pub fn start(
        &self,
        shared: &Arc<Shared>,
        registry: &Registry,
        flows: &Flows,
        uid: u32,
    ) -> Result<(Empty, OwnedFd), Error> {
        if !is_administrator(uid) {
            return Err(Denied.because(
                "only root and the daemon's user may back up every domain; name one of your own with --domain",
            ));
        }
        let seat = self.seat(uid)?;
        let mut cut = cut(shared, |_| true);
        cut.marks.raise(registry.floors());
        cut.marks.raise(Marks { index: 0, generation: flows.table().highest_generation() });
        stream(cut, registry.backup_sources(None), shared.clone(), uid, seat)
    }

    /// As `start`, for one domain.
    pub fn start_domain(
        &self,
        shared: &Arc<Shared>,
        registry: &Registry,
        uid: u32,
        spelling: &str,
    ) -> Result<(Empty, OwnedFd), Error> {
        let name = registry.find(uid, spelling)?;
        if name.user != uid && !is_administrator(uid) {
            return Err(Denied.because(format_args!(
                "domain {name} belongs to user {}, and only they and root may back it up",
                name.user
            )));
        }
        let seat = self.seat(uid)?;
        let mut cut = cut(shared, |hosted| hosted.name() == name);
        if let Some(why) = cut.missing.pop() {
            return Err(Unavailable.because(why));
        }
        cut.audience = Audience::Domain { is_administrator: is_administrator(uid) };
        let mut sources = registry.backup_sources(Some(name));
        // A local domain hides a replicated one of its name.
        sources.known.retain(|_| cut.domains.is_empty());
        stream(cut, sources, shared.clone(), uid, seat)
    }

    fn seat(&self, uid: u32) -> Result<Share, Error> {
        let (seats, max) = (self.0.of(uid), if is_administrator(uid) { BACKUPS_MAX } else { 1 });
        if seats.used() >= max {
            let cause = format_args!(
                "user {uid} has as many backups under way as they may, {max}; wait for one to end"
            );
            return Err(Limit.because(cause).passing());
        }
        Ok(seats.share(1))
    }
}

fn stream(
    cut: Cut,
    sources: Sources,
    shared: Arc<Shared>,
    uid: u32,
    seat: Share,
) -> Result<(Empty, OwnedFd), Error> {
    let start = || {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_write_timeout(Some(READER_WAIT))?;
        thread::Builder::new().name("backup".into()).spawn(move || {
            let domain = sources.only.as_ref().map(FullName::to_string);
            match send(cut, sources, &ours, &shared) {
                Ok(()) => info!(uid, domain, "sent a backup"),
                Err(error) => warn!(uid, domain, %error, "a backup was not taken to its end"),
            }
            // Before the stream closes, so that its reader can start the next one.
            drop(seat);
        })?;
        Ok((Empty {}, theirs.into()))
    };
    start().map_err(|cause: io::Error| Unavailable.because(format_args!("cannot start a backup: {cause}")))
}

fn cut(shared: &Shared, is_wanted: impl Fn(&HostedDomain) -> bool) -> Cut {
    let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let mut cut = Cut { time_ms: since_1970.as_millis().try_into().unwrap_or(u64::MAX), ..Cut::default() };
    let loans: Vec<_> = shared.shards.iter().map(|shard| shard.borrow()).collect();
    let wanted = loans.iter().flat_map(|loan| loan.iter()).filter(|hosted| is_wanted(hosted));
    wanted.for_each(|hosted| add_to(&mut cut, hosted));
    drop(loans);
    cut.domains.sort_by_key(|domain| domain.name());
    cut
}

fn add_to(cut: &mut Cut, hosted: &HostedDomain) {
    match (hosted.domain(), hosted.hold_blobs()) {
        (Ok(domain), Some((directory, hold))) => {
            cut.domains.push(DomainCut::of(domain, directory, hold.clone()));
        }
        (Err(error), _) if !hosted.is_replicated() => cut.missing.push(error.message.clone()),
        // The backup reads it from etcd.
        _ => return,
    }
    let (index, generation) = hosted.high_water_marks();
    cut.marks.raise(Marks { index, generation });
}

fn send(cut: Cut, sources: Sources, output: &UnixStream, shared: &Shared) -> io::Result<()> {
    let names: Vec<_> = cut.domains.iter().map(DomainCut::name).collect();
    let sent = match cut.domains.iter().find(|domain| !gets_stored(domain, shared)) {
        None => cut.write(sources, output),
        Some(domain) => {
            let cause = format!("domain {} failed just then; take it again", domain.name());
            drop(cut);
            Cut::write_failure(output, cause)
        }
    };
    // They may have blobs and runs to remove.
    names.into_iter().for_each(|name| shared.wake(name));
    sent
}

/// Waits until no crash can take back what the cut shows of the domain. False if it is closed first.
fn gets_stored(domain: &DomainCut, shared: &Shared) -> bool {
    loop {
        let Some(shard) = shared.sharded.routes.shard_of(&domain.name()) else { return false };
        let mut loan = shared.shards[shard].borrow();
        let hosted = loan.number_of(&domain.name()).map(|number| &*loan.touch(number));
        // The hold is the same only if it has been in service ever since the cut.
        let same =
            hosted.filter(|it| it.hold_blobs().is_some_and(|(_, hold)| Arc::ptr_eq(hold, &domain.hold)));
        let Some(certain) = same.and_then(|it| it.domain().ok()).map(Domain::certain) else { return false };
        if certain >= domain.index() {
            return true;
        }
        drop(loan);
        thread::sleep(Duration::from_millis(1));
    }
}
