//! How long to pause before the next start, and when to give up.

use std::time::Duration;

const PAUSE_FIRST: Duration = Duration::from_millis(100);
/// A run of this length is no part of a crash loop.
const SETTLED: Duration = Duration::from_secs(60);
/// Failures in a row without progress.
const FRUITLESS_MAX: u32 = 8;
/// Failures in a row of short runs, since a program may commit something at each start and still get nowhere.
const SHORT_MAX: u32 = 50;

pub struct Run {
    pub length: Duration,
    pub has_progressed: bool,
    pub has_hung: bool,
    /// It failed, and not for want of a daemon.
    pub is_at_fault: bool,
}

#[derive(Default)]
pub struct Backoff {
    pauses: u32,
    fruitless: u32,
    short: u32,
}

impl Backoff {
    /// The error is the number of failures after which it gives up.
    pub fn after(&mut self, run: &Run) -> Result<Duration, u32> {
        let is_settled = run.length >= SETTLED && (run.has_progressed || !run.has_hung);
        if is_settled {
            *self = Self::default();
        } else if run.has_progressed {
            (self.pauses, self.fruitless) = (0, 0);
        }
        if run.is_at_fault {
            self.fruitless += u32::from(!run.has_progressed);
            self.short += 1;
        } else {
            (self.fruitless, self.short) = (0, 0);
        }
        if self.fruitless >= FRUITLESS_MAX || self.short >= SHORT_MAX {
            return Err(self.short);
        }
        self.pauses = (self.pauses + 1).min(FRUITLESS_MAX - 1);
        Ok(PAUSE_FIRST * (1 << (self.pauses - 1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CRASH: Run =
        Run { length: Duration::ZERO, has_progressed: false, has_hung: false, is_at_fault: true };

    /// In milliseconds, until it gives up or has paused a hundred times.
    fn pauses(run: Run) -> Vec<u128> {
        let mut backoff = Backoff::default();
        (0..100).map_while(|_| backoff.after(&run).ok()).map(|pause| pause.as_millis()).collect()
    }

    #[test]
    fn only_a_loop_of_faults_is_given_up() {
        assert_eq!(pauses(CRASH), [100, 200, 400, 800, 1600, 3200, 6400]);
        assert_eq!(pauses(Run { length: SETTLED, has_hung: true, ..CRASH }).len(), 7);
        assert_eq!(pauses(Run { has_progressed: true, ..CRASH }), [100; 49]);
        assert_eq!(pauses(Run { length: SETTLED, ..CRASH }), [100; 100]);
        assert_eq!(pauses(Run { is_at_fault: false, ..CRASH })[6..], [6400; 94]);
    }
}
