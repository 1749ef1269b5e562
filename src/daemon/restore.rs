//! `domain.restore`: reads a backup from the caller, on a thread of its own and within the creator's quotas.

use std::io::{self, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use backup::{Order, Room};
use crossbeam::channel::bounded;
use protocol::ErrorKind::{Invalid, Limit, Unavailable};
use protocol::{DomainRestore, Empty, Error, FullName, RestoreOutcome, Restored};
use shard::{Event, MemoryShare, Share, Shortage};
use smpdc_core::Footprint;
use store::Draft;
use tracing::{info, warn};

use crate::control_events::ControlEvent;
use crate::registry::Registry;
use crate::shared::Shared;

/// A restore holds a name, memory and disk, so its writer must not pause for ever.
const WRITER_WAIT: Duration = Duration::from_secs(600);
const LOADING_WAIT: Duration = Duration::from_secs(600);
/// For the 1,024 levels of nesting that the decoder follows before it refuses.
const STACK_BYTES: usize = 32 << 20;

/// Returns the stream.
pub fn start(
    shared: &Arc<Shared>,
    registry: &mut Registry,
    uid: u32,
    params: DomainRestore,
) -> Result<(Empty, OwnedFd), Error> {
    let ((order, draft, mark), shared) = (registry.begin_restore(uid, params)?, shared.clone());
    let start = || {
        let (mut ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(WRITER_WAIT))?;
        thread::Builder::new().name("restore".into()).stack_size(STACK_BYTES).spawn(move || {
            let FullName { name, user: creator } = &order.name;
            let outcome = match restore(&ours, &order, draft, &shared) {
                Ok(restored) => {
                    info!(domain = %name, creator, uid, "restored");
                    RestoreOutcome::Result(restored)
                }
                Err(Error { kind, message, .. }) => {
                    warn!(domain = %name, creator, uid, cause = ?message, "a restore failed");
                    RestoreOutcome::Error { kind, message }
                }
            };
            drop(mark);
            // It fits in the socket's buffer, and the caller may have gone.
            _ = ours.write_all(format!("{}\n", serde_json::json!(outcome)).as_bytes());
        })?;
        Ok((Empty {}, theirs.into()))
    };
    start().map_err(|cause: io::Error| Unavailable.because(format_args!("cannot start a restore: {cause}")))
}

fn restore(input: &UnixStream, order: &Order, draft: Draft, shared: &Shared) -> Result<Restored, Error> {
    // It is held until the domain counts for itself.
    let mut room = Shares::of(order.name.user, shared);
    let imported = backup::import(BufReader::with_capacity(1 << 18, input), order, &draft, &mut room);
    let (settings, restored) = imported.map_err(explain)?;
    let (done, is_done) = bounded(1);
    _ = shared.control.send(ControlEvent::Restored(Box::new((draft, settings)), done));
    let (draft, adopted) = is_done.recv().map_err(|_| Unavailable.because("the daemon is stopping"))?;
    drop(draft);
    adopted.and_then(|()| await_service(&order.name, shared)).map(|()| restored)
}

fn explain(error: anyhow::Error) -> Error {
    let is_full = |cause: &(dyn std::error::Error + 'static)| {
        cause.downcast_ref().is_some_and(store::Error::is_disk_full)
            || cause.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::StorageFull)
    };
    match error.downcast::<Error>() {
        Ok(refusal) => refusal,
        Err(error) if error.chain().any(is_full) => {
            Limit.because(format_args!("the disk is full: {error:#}"))
        }
        Err(error) => match error.downcast_ref::<io::Error>() {
            Some(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                Invalid.because(format_args!("no bytes came for {} s", WRITER_WAIT.as_secs()))
            }
            Some(cause) if cause.raw_os_error().is_some() => Unavailable.because(format_args!("{error:#}")),
            _ if matches!(error.downcast_ref(), Some(store::Error::Io { .. })) => {
                Unavailable.because(format_args!("{error:#}"))
            }
            _ => Invalid.because(format_args!("the backup is no good: {error:#}")),
        },
    }
}

fn await_service(name: &FullName, shared: &Shared) -> Result<(), Error> {
    let started = Instant::now();
    while let Some(shard) = shared.sharded.routes.shard_of(name) {
        let loan = shared.shards[shard].borrow();
        let Some(outage) = loan.number_of(name).and_then(|number| loan.get(number).domain().err()) else {
            break;
        };
        if started.elapsed() > LOADING_WAIT {
            return Err(
                Unavailable.because(format_args!("it is restored, but not yet served: {}", outage.message))
            );
        }
        drop(loan);
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

/// What a restore holds of its creator's quotas, and of the daemon's memory.
struct Shares<'a> {
    shared: &'a Shared,
    creator: u32,
    daemons_memory: MemoryShare,
    creators_memory: MemoryShare,
    disk: Share,
}

impl<'a> Shares<'a> {
    fn of(creator: u32, shared: &'a Shared) -> Self {
        let (daemons_memory, users) = (shared.sharded.memory.clone().share(), &shared.sharded.users);
        let (creators_memory, disk) = (users.memory.of(creator).share(), users.disk.of(creator).share(0));
        Self { shared, creator, daemons_memory, creators_memory, disk }
    }
}

impl Room for Shares<'_> {
    fn hold_memory(&mut self, kept_bytes: u64) -> anyhow::Result<u64> {
        let config = self.shared.config();
        let limits = [
            (config.domain.memory_bytes, "domain.memory_bytes"),
            (
                self.creators_memory.kept_bytes_max(config.quota_of(self.creator).memory_bytes),
                "quota.memory_bytes",
            ),
            (self.daemons_memory.kept_bytes_max(config.memory_bytes), "memory_bytes"),
        ];
        let (max, setting) = limits.into_iter().min().expect("there are limits");
        anyhow::ensure!(
            kept_bytes <= max,
            Limit.because(format_args!(
                "the domain needs more than the {max} bytes of memory that are left for it (`{setting}` in the config)"
            ))
        );
        for share in [&mut self.daemons_memory, &mut self.creators_memory] {
            share.update(Footprint { kept_bytes, evictable_bytes: 0 });
        }
        Ok(max)
    }

    fn take_disk(&mut self, bytes: u64) -> anyhow::Result<()> {
        let (uid, wanted) = (self.creator, self.disk.amount() + bytes);
        let max = self.disk.ceiling(self.shared.config().quota_of(uid).disk_bytes);
        if wanted > max {
            self.shared.shards.iter().for_each(|shard| shard.send(Event::Reclaim(Shortage::Disk(uid))));
            anyhow::bail!(Limit.because(format_args!(
                "the domain needs more than the {max} bytes of disk that user {uid} has left (`quota.disk_bytes` in the config)"
            )));
        }
        self.disk.set(wanted);
        Ok(())
    }
}
