//! Schedules. One record both moves a schedule past a tick and adds that tick's effect, so each fires once.

use std::collections::{BTreeMap, BTreeSet};

use protocol::ErrorKind::{Denied, Invalid, NotFound};
use protocol::limits::check_size;
use protocol::{Empty, QUEUES_MAX, QueueSchedule, QueueUnschedule, Scheduled};

use super::calendar::Calendar;
use super::limits::check_growth;
use crate::call::Call;
use crate::commit::{OutboxChange, check_unvouched};
use crate::context::{Context, Handled, Part};
use crate::durable::Outbox;
use crate::format::{Cron, CronName, EffectId, RecordBody};

const CATCH_UP_DEFAULT: usize = 1000;
/// When a tick that found no room is tried again.
const PAUSE_MS: u64 = 250;
/// About what it takes to find a tick, in units of work.
const SEARCH_UNITS: usize = 16;

/// The next tick of each schedule, on the wall clock.
#[derive(Clone, Default, Hash)]
pub struct Crons {
    next: BTreeMap<CronName, u64>,
    by_tick: BTreeSet<(u64, CronName)>,
    /// Those whose overdue ticks have been cut down to their `catch_up`, with the time as of which.
    catching_up: BTreeMap<CronName, u64>,
    deadline_ms: Option<u64>,
}

impl Crons {
    pub fn start(outbox: &Outbox) -> Self {
        let mut crons = Self::default();
        for (name, (cron, fired_ms)) in &outbox.queues.crons {
            crons.set(name, Calendar::of(cron).ok().and_then(|calendar| calendar.after(*fired_ms)));
        }
        crons
    }

    pub fn next_ms(&self, name: &CronName) -> Option<u64> {
        self.next.get(name).copied()
    }

    fn set(&mut self, name: &CronName, tick_ms: Option<u64>) {
        if let Some(earlier_ms) = self.next.remove(name) {
            self.by_tick.remove(&(earlier_ms, name.clone()));
        }
        self.catching_up
            .extract_if(name..=name, |_, as_of_ms| tick_ms.is_none_or(|it| it > *as_of_ms))
            .count();
        if let Some(tick_ms) = tick_ms {
            self.next.insert(name.clone(), tick_ms);
            self.by_tick.insert((tick_ms, name.clone()));
            self.deadline_ms = Some(0);
        }
    }

    fn fire(&mut self, cx: &mut Context, name: &CronName, mut tick_ms: u64) -> Option<()> {
        let (cron, now_ms) = (cx.durable().outbox.queues.crons[name].0.clone(), cx.terms.now.unix_ms);
        check_growth(cx, cron.bytes(), 0).ok()?;
        cx.terms.check_backlog(cx.durable(), 1, 0).ok()?;
        let calendar = Calendar::of(&cron).expect("a schedule that has a next tick has been read");
        if !self.catching_up.contains_key(name) {
            let overdue = calendar
                .back_from(now_ms)
                .take_while(|&earlier_ms| earlier_ms >= tick_ms)
                .take(cron.catch_up);
            tick_ms = overdue.inspect(|_| cx.durable().work.add(SEARCH_UNITS, 0)).last().unwrap_or(tick_ms);
            self.catching_up.insert(name.clone(), now_ms);
        }
        cx.append_control(RecordBody::Tick(name.clone(), tick_ms)).ok()?;
        cx.durable().work.add(SEARCH_UNITS, 0);
        let id = EffectId { index: cx.decided(), position: 0 };
        cx.committer.outbox_changes.push_back(OutboxChange::Added(id));
        self.set(name, calendar.after(tick_ms));
        Some(())
    }
}

impl Part for Crons {
    fn tick(&mut self, cx: &mut Context) {
        let now = cx.terms.now;
        while let Some((tick_ms, name)) = self.by_tick.first().filter(|first| first.0 <= now.unix_ms).cloned()
            && !cx.durable().work.is_slice_spent()
        {
            if self.fire(cx, &name, tick_ms).is_none() {
                self.deadline_ms = Some(now.after(PAUSE_MS));
                return;
            }
        }
        self.deadline_ms = self.by_tick.first().map(|(tick_ms, _)| now.towards(*tick_ms));
    }

    fn next_deadline_ms(&self) -> Option<u64> {
        self.deadline_ms
    }
}

pub fn schedule_cron(crons: &mut Crons, cx: &mut Context, call: &Call, params: QueueSchedule) -> Handled {
    let QueueSchedule {
        target,
        name,
        cron: pattern,
        payload,
        time_zone,
        policy,
        priority,
        keep_ms,
        catch_up,
        ..
    } = params;
    cx.access(call.uid).require_manager(&target)?;
    cx.check_effects(1)?;
    check_unvouched(cx.settings())
        .map_err(|_| Denied.because("the domain takes only effects that have `evidence`"))?;
    let (time_zone, catch_up) =
        (time_zone.unwrap_or_else(|| "UTC".into()), catch_up.unwrap_or(CATCH_UP_DEFAULT));
    let (name, cron) =
        ((target, name), Cron { pattern, time_zone, catch_up, payload, policy, priority, keep_ms });
    let calendar = Calendar::of(&cron)?;
    let never = || Invalid.because(format_args!("cron {:?} names no time to come", cron.pattern));
    let next_ms = calendar.after(cx.terms.now.unix_ms).ok_or_else(never)?;
    let all = &cx.durable().outbox.queues.crons;
    let earlier = all.get(&name).map(|(earlier, _)| &**earlier);
    if earlier != Some(&cron) {
        check_size(
            "a domain's schedules",
            all.len() + usize::from(earlier.is_none()),
            QUEUES_MAX,
            "schedules",
        )?;
        check_growth(cx, cron.bytes(), earlier.map_or(0, Cron::bytes))?;
        cx.append_control(RecordBody::Cron(name.clone(), Some(cron.into())))?;
        crons.set(&name, None);
        crons.set(&name, calendar.after(cx.durable().outbox.queues.crons[&name].1));
    }
    cx.once_stored(Scheduled { next_ms })
}

pub fn unschedule_cron(crons: &mut Crons, cx: &mut Context, call: &Call, params: QueueUnschedule) -> Handled {
    let name = (params.target, params.name);
    cx.access(call.uid).require_manager(&name.0)?;
    if !cx.durable().outbox.queues.crons.contains_key(&name) {
        return Err(NotFound.because(format_args!("queue {} has no schedule named {}", name.0, name.1)));
    }
    cx.append_control(RecordBody::Cron(name.clone(), None))?;
    crons.set(&name, None);
    cx.once_stored(Empty {})
}
