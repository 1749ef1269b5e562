//! A shard's thread: waits for something to happen, gives the shard a turn, and carries out what that asks for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kernel_iface::engine::Completion;
use kernel_iface::polling::poll_for;
use shard::{Action, ENGINE_WORKS, Event, Job, Shard};
use smpdc_core::Now;

use crate::clock::Clock;
use crate::control_events::ControlEvent;
use crate::mailbox::Inbox;
use crate::shared::Shared;

/// How long a shard polls after its last work. Waking from sleep costs about as much as a commit's own work.
const POLLING: Duration = Duration::from_micros(500);
/// With a deadline ahead. The clock forgets a sleep that ends in a stall, so that must be little.
const NAP_MAX: Duration = Duration::from_secs(1);
const SLEEP_MAX: Duration = Duration::from_secs(3600);

pub fn run(number: usize, mut shard: Shard, inbox: &Inbox, shared: &Arc<Shared>) -> ! {
    let (mut clock, started) = (Clock::start(), Instant::now());
    let (mut completions, mut now) = (Vec::new(), Now::default());
    loop {
        let ahead = |deadline_ms: u64| Duration::from_millis(deadline_ms.saturating_sub(now.monotonic_ms));
        let slept = wait(&mut shard, inbox, &mut completions, |deadline_ms| {
            ahead(deadline_ms).saturating_sub(clock.last_read().elapsed())
        });
        now = clock.read(slept);
        inbox.events.try_iter().take(inbox.events.len()).for_each(|event| shard.tell(event));
        for action in shard.turn(&mut completions, now, clock.last_read() - started) {
            match action {
                Action::Tell(shard, event) => shared.shards[shard].send(event),
                Action::Run(job) => start(job, number, shared),
                Action::Control(request) => {
                    let sent = shared.control.send(ControlEvent::Request(request));
                    assert!(sent.is_ok(), "the control thread lasts as long as the process");
                }
            }
        }
    }
}

/// Polls briefly, and then sleeps. Returns the longest that it meant to take.
fn wait(
    shard: &mut Shard,
    inbox: &Inbox,
    completions: &mut Vec<Completion>,
    time_until: impl Fn(u64) -> Duration,
) -> Duration {
    let has_work = shard.has_work();
    let is_ready = || {
        shard.engine().reap(Duration::ZERO, completions).expect(ENGINE_WORKS);
        has_work || !completions.is_empty() || !inbox.events.is_empty()
    };
    if poll_for(POLLING, is_ready) {
        return Duration::ZERO;
    }
    let timeout =
        shard.next_deadline_ms().map_or(SLEEP_MAX, |deadline_ms| time_until(deadline_ms).min(NAP_MAX));
    if inbox.may_sleep() {
        shard.engine().reap(timeout, completions).expect(ENGINE_WORKS);
    }
    inbox.awake();
    // Standing still for a loan is no sleep: if it lasts, it is a stall.
    if shard.is_standing_still() { Duration::ZERO } else { timeout }
}

fn start(job: Job, shard: usize, shared: &Shared) {
    let pool = match job {
        Job::AddSegment { .. } | Job::DropSpares { .. } => &shared.segment_pool,
        Job::Checkpoint { .. } | Job::Recover { .. } | Job::Free(_) => &shared.maintenance_pool,
        Job::Merge { .. } | Job::RemoveRuns { .. } => &shared.merge_pool,
        Job::Fetch { .. } => &shared.fetch_pool,
        Job::ListCommits { .. } | Job::LookUpUsers(..) => &shared.task_pool,
    };
    let (mailbox, sharded) = (shared.shards[shard].clone(), shared.sharded.clone());
    pool.run(move || job.run(&sharded).into_iter().for_each(|result| mailbox.send(Event::Finished(result))));
}
