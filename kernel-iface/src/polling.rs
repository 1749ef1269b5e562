//! Polling before a sleep, for threads whose next event usually comes sooner than the kernel could wake them.
//!
//! A poller yields, because two on one core would starve each other. But a yield to a thread that computes gives away
//! a whole time slice, while one that sleeps is woken at once. So a thread stops polling while its core is busy.

use std::cell::RefCell;
use std::thread;
use std::time::{Duration, Instant};

/// A yield that takes this long has lost a time slice.
const SLOW_YIELD: Duration = Duration::from_millis(1);
/// Slow yields that are further apart than this many quick ones are accidents, such as a hypervisor's pauses.
const QUICK_YIELDS_OF_A_FREE_CORE: u32 = 256;
/// Finding out whether the core is still busy costs a time slice, so it must be rare.
const BUSY_FOR: Duration = Duration::from_millis(250);

/// What a thread has seen of its core.
#[derive(Default)]
struct Core {
    /// The quick yields that must still come before the last slow one is forgotten.
    suspicion: u32,
    busy_until: Option<Instant>,
}

impl Core {
    fn is_busy(&self, now: Instant) -> bool {
        self.busy_until.is_some_and(|until| now < until)
    }

    fn note_yield(&mut self, start: Instant, end: Instant) {
        if end - start < SLOW_YIELD {
            self.suspicion = self.suspicion.saturating_sub(1);
        } else if std::mem::replace(&mut self.suspicion, QUICK_YIELDS_OF_A_FREE_CORE) > 0 {
            self.busy_until = Some(end + BUSY_FOR);
        }
    }
}

thread_local!(static CORE: RefCell<Core> = RefCell::default());

/// Asks `is_ready` at least once, and for up to `limit`. On false, the caller should sleep.
pub fn poll_for(limit: Duration, mut is_ready: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !is_ready() {
        let now = Instant::now();
        if now - start >= limit || CORE.with_borrow(|core| core.is_busy(now)) {
            return false;
        }
        thread::yield_now();
        CORE.with_borrow_mut(|core| core.note_yield(now, Instant::now()));
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_repeated_slow_yields_make_a_core_busy_and_only_for_a_while() {
        let (mut core, start) = (Core::default(), Instant::now());
        let end = start + SLOW_YIELD;
        core.note_yield(start, end);
        (0..QUICK_YIELDS_OF_A_FREE_CORE).for_each(|_| core.note_yield(start, start));
        core.note_yield(start, end);
        assert!(!core.is_busy(end));
        core.note_yield(start, end);
        assert!(core.is_busy(end) && !core.is_busy(end + BUSY_FOR));
    }
}
