//! One flow's life: starting, replacing and giving up on its instances.

use std::fmt::Display;
use std::time::{Duration, Instant, UNIX_EPOCH};

use humantime::format_duration;
use protocol::{
    FlowFence, FlowPromote, FlowReport, FlowState, HANDOFF_ERROR_BYTES_MAX, Handoff, Observed, Start,
};

use crate::backoff::{Backoff, Run};
use crate::daemon::{Daemon, Failure};
use crate::instance::{Exit, Instance, Launcher};
use crate::output::say;
use crate::plan::{Plan, Restart};

/// How long a successor may take to get ready, where the flow has no `hang_after`.
const READY_WAIT: Duration = Duration::from_secs(600);
/// A program that never speaks to the daemon cannot show that it is ready. It counts as that once it has run this long.
const READY_UNSEEN: Duration = Duration::from_secs(2);

struct Successor {
    ticket: u64,
    plan: Plan,
    instance: Instance,
}

pub struct Flow {
    pub plan: Plan,
    pub report: FlowReport,
    pub last_exit: Option<Exit>,
    holder: Option<Instance>,
    standbys: Vec<Instance>,
    successor: Option<Successor>,
    /// They have no part to play any more, and are ending.
    leavers: Vec<Instance>,
    backoff: Backoff,
    start_due: Instant,
    standby_backoff: Backoff,
    /// `None` once no more are to be started.
    standby_due: Option<Instant>,
    restart_asked: Option<u64>,
}

/// What the supervisor asks of it and tells it.
impl Flow {
    pub fn new(plan: Plan) -> Self {
        Self {
            report: FlowReport { flow: plan.flow.clone(), ..FlowReport::default() },
            plan,
            last_exit: None,
            holder: None,
            standbys: Vec::new(),
            successor: None,
            leavers: Vec::new(),
            backoff: Backoff::default(),
            start_due: Instant::now(),
            standby_backoff: Backoff::default(),
            standby_due: Some(Instant::now()),
            restart_asked: None,
        }
    }

    pub fn state(&self) -> FlowState {
        self.report.state
    }

    pub fn has_cores(&self) -> bool {
        self.holder.as_ref().is_some_and(|holder| holder.generation().is_some())
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.state(), FlowState::Succeeded | FlowState::Failed | FlowState::Stopping)
            && self.instances().all(Instance::is_over)
    }

    /// Whether something is about to happen that only the daemon can tell of.
    pub fn is_changing(&self) -> bool {
        let is_starting = |it: &Instance| it.generation().is_none() && it.exit().is_none();
        self.successor.is_some() || self.instances().any(is_starting)
    }

    pub fn instances(&self) -> impl Iterator<Item = &Instance> {
        let successor = self.successor.iter().map(|it| &it.instance);
        self.holder.iter().chain(&self.standbys).chain(successor).chain(&self.leavers)
    }

    pub fn instances_mut(&mut self) -> impl Iterator<Item = &mut Instance> {
        let successor = self.successor.iter_mut().map(|it| &mut it.instance);
        self.holder.iter_mut().chain(&mut self.standbys).chain(successor).chain(&mut self.leavers)
    }

    pub fn observe(&mut self, observed: &Observed, interval: Duration) {
        let (holder, mut has_progressed) = (self.holder.as_ref().map(Instance::keeper), false);
        for instance in self.instances_mut() {
            if let Some(info) = observed.instances.iter().find(|info| info.keeper == instance.keeper()) {
                has_progressed |= instance.observe(info, interval) && holder == Some(info.keeper);
            } else if instance.info.is_none() {
                instance.silence += interval;
                instance.observed += interval;
            }
        }
        if has_progressed {
            self.report.last_progress_ms =
                UNIX_EPOCH.elapsed().ok().and_then(|it| it.as_millis().try_into().ok());
        }
        self.restart_asked = observed.restart;
    }

    /// Its turn has come.
    pub fn release(&mut self) {
        (self.report.state, self.start_due) = (FlowState::Running, Instant::now());
    }

    pub fn abandon(&mut self, cause: impl Display) {
        self.say(format_args!("is not started, since {cause}"));
        self.conclude(FlowState::Failed);
    }

    /// It was never started, because an earlier flow had failed.
    pub fn is_abandoned(&self) -> bool {
        self.state() == FlowState::Failed && self.last_exit.is_none()
    }

    pub fn stop(&mut self) {
        if !matches!(self.state(), FlowState::Succeeded | FlowState::Failed) {
            self.conclude(FlowState::Stopping);
        }
    }

    /// `reread` gives the flow's plan as it is now.
    pub fn step(
        &mut self,
        daemon: &mut Daemon,
        launcher: &Launcher,
        reread: &dyn Fn(&Plan) -> anyhow::Result<Plan>,
    ) {
        self.leavers.retain(|leaver| !leaver.is_gone());
        self.bury_standbys(daemon);
        self.bury_holder(daemon);
        if !daemon.is_away() {
            self.judge_hang(daemon);
            self.begin_handoff(launcher, reread);
            self.advance_handoff(daemon);
            if self.state().keeps_cores() {
                self.fill_holder(daemon, launcher);
                self.fill_standbys(launcher);
            }
        }
        self.report.standbys = self.standbys.iter().filter(|it| it.is_ready()).count() as u64;
    }
}

/// The holder and its standbys.
impl Flow {
    fn bury_holder(&mut self, daemon: &Daemon) {
        // An heir is warm and has the daemon to fence the rest, so it need not wait for that to go.
        let has_heir = self.successor.is_some() || !self.standbys.is_empty();
        let Some(holder) = self.holder.take_if(|it| it.is_over() || (it.is_killed() && has_heir)) else {
            return;
        };
        let exit = holder.exit().expect("it has ended or is killed");
        (self.last_exit, self.report.last_exit) = (Some(exit), Some(exit.to_string().into()));
        self.report.hangs += u64::from(exit == Exit::Hang);
        if holder.is_asked && holder.is_killed() {
            self.say("has not finished within its `stop_timeout`, and is killed");
        } else if !holder.is_asked {
            self.after_run(
                exit,
                &holder.epitaph(),
                &holder.run(exit != Exit::SUCCESS && !daemon.was_just_away()),
            );
        }
        self.leavers.push(holder);
    }

    fn after_run(&mut self, exit: Exit, epitaph: &str, run: &Run) {
        let has_heir = self.standbys.iter().any(Instance::can_take_over);
        match (exit, self.plan.policy.restart) {
            (Exit::SUCCESS, Restart::OnFailure | Restart::Never) => {
                return self.conclude(FlowState::Succeeded);
            }
            (_, Restart::Never) if !has_heir => {
                self.say(format_args!("has failed ({epitaph})"));
                return self.conclude(FlowState::Failed);
            }
            _ => {}
        }
        match self.backoff.after(run) {
            Ok(pause) => {
                match !has_heir {
                    true => self.say(format_args!(
                        "has ended ({exit}), and starts again in {}",
                        format_duration(pause)
                    )),
                    false => self.say(format_args!("has ended ({exit}), and a standby takes over")),
                }
                (self.report.state, self.start_due) = (FlowState::Restarting, Instant::now() + pause);
                // A crash loop must not run faster for having standbys.
                self.standby_due =
                    Some(self.start_due).filter(|_| self.plan.policy.restart != Restart::Never);
                self.standby_backoff = Backoff::default();
            }
            Err(failures) => {
                self.say(format_args!("has failed {failures} times in a row, and is given up ({epitaph})"));
                self.conclude(FlowState::Failed);
            }
        }
    }

    fn judge_hang(&mut self, daemon: &mut Daemon) {
        let (Some(limit), Some(holder)) = (self.plan.policy.hang_after, &mut self.holder) else { return };
        let is_working = holder.exit().is_none() && !holder.is_asked;
        if !is_working || holder.silence < limit {
            return;
        }
        let fence =
            holder.generation().map(|generation| FlowFence { flow: self.plan.flow.clone(), generation });
        // A refusal only says that the daemon could not store what it has done.
        if !fence.is_some_and(|fence| matches!(daemon.call(fence), Err(Failure::Away))) {
            holder.has_hung = true;
            holder.kill();
            let hint = if holder.is_seen { "" } else { "; it has never spoken to this supervisor's daemon" };
            self.say(format_args!(
                "has made no progress for {}, and is fenced{hint}",
                format_duration(limit)
            ));
            self.bury_holder(daemon);
        }
    }

    fn fill_holder(&mut self, daemon: &mut Daemon, launcher: &Launcher) {
        if self.holder.is_some() {
            return;
        }
        // The oldest that is ready, since a promotion fences all that started earlier.
        let heirs = (0..self.standbys.len()).filter(|&at| self.standbys[at].can_take_over());
        if let Some(at) =
            heirs.min_by_key(|&at| (!self.standbys[at].is_ready(), self.standbys[at].generation()))
        {
            match promote(daemon, &self.plan, &mut self.standbys[at]) {
                Ok(()) => {
                    let standby = self.standbys.remove(at);
                    let earlier =
                        self.standbys.iter_mut().filter(|it| it.generation() < standby.generation());
                    earlier.for_each(Instance::kill);
                    self.seat(standby);
                }
                Err(Failure::Away) => {}
                Err(Failure::Refused(error)) => {
                    self.say(format_args!("cannot pass to its standby: {error}"));
                    self.standbys[at].kill();
                }
            }
            return;
        }
        // They are stopped, or have not even registered.
        self.dismiss_standbys();
        let is_clear = self.successor.is_none() && self.leavers.iter().all(Instance::is_over);
        if is_clear && self.start_due <= Instant::now() {
            match Instance::start(&self.plan, Start::Holder, launcher) {
                Ok(holder) => self.seat(holder),
                Err(error) => {
                    let (exit, cause) = (Exit::Code(126), cannot_start(&self.plan, &error));
                    self.say(&cause);
                    self.last_exit = Some(exit);
                    let run = Run {
                        length: Duration::ZERO,
                        has_progressed: false,
                        has_hung: false,
                        is_at_fault: true,
                    };
                    self.after_run(exit, &cause, &run);
                }
            }
        }
    }

    fn seat(&mut self, holder: Instance) {
        self.report.restarts += u64::from(self.last_exit.is_some());
        self.report.state = if self.successor.is_some() { FlowState::Handoff } else { FlowState::Running };
        self.holder = Some(holder);
    }

    fn fill_standbys(&mut self, launcher: &Launcher) {
        // Only the daemon can hold a standby back, so a program that does not use it would run twice.
        let is_due = self.holder.as_ref().is_some_and(|holder| holder.is_seen)
            && self.successor.is_none()
            && self.standby_due.is_some_and(|due| due <= Instant::now());
        while is_due && self.standbys.len() < self.plan.policy.standbys {
            match Instance::start(&self.plan, Start::Standby, launcher) {
                Ok(standby) => self.standbys.push(standby),
                Err(error) => {
                    self.say(format_args!(
                        "goes on without a standby: it {}",
                        cannot_start(&self.plan, &error)
                    ));
                    return self.standby_due = None;
                }
            }
        }
    }

    fn bury_standbys(&mut self, daemon: &Daemon) {
        let ended: Vec<_> = self.standbys.extract_if(.., |standby| standby.is_over()).collect();
        for standby in ended {
            let pause = self.standby_backoff.after(&standby.run(!daemon.was_just_away()));
            let next = if pause.is_ok() { "" } else { ", and goes on without one" };
            self.say(format_args!("has lost a standby ({}){next}", standby.epitaph()));
            self.standby_due = pause.ok().map(|pause| Instant::now() + pause);
            self.leavers.push(standby);
        }
    }

    fn dismiss_standbys(&mut self) {
        self.standbys.iter_mut().for_each(Instance::kill);
        self.leavers.append(&mut self.standbys);
    }

    fn conclude(&mut self, state: FlowState) {
        self.fail_handoff("the flow has ended");
        self.report.state = state;
        self.leavers.append(&mut self.standbys);
        self.instances_mut().for_each(Instance::finish);
    }

    fn say(&self, what: impl Display) {
        say(format_args!("flow {} {what}", self.plan.flow));
    }
}

/// A planned handoff. The holder is touched only once its successor is ready.
impl Flow {
    fn begin_handoff(&mut self, launcher: &Launcher, reread: &dyn Fn(&Plan) -> anyhow::Result<Plan>) {
        let is_idle = self.holder.is_none() && self.standbys.is_empty();
        let can_begin = self.successor.is_none() && (self.has_cores() || is_idle);
        let Some(ticket) = self.restart_asked.take().filter(|_| can_begin) else { return };
        let error = match reread(&self.plan) {
            _ if self.state() == FlowState::Stopping => Some("its supervisor is stopping".into()),
            Err(error) => Some(format!("{error:#}")),
            Ok(plan) if is_idle => {
                (self.report.state, self.backoff) = (FlowState::Waiting, Backoff::default());
                self.adopt(plan);
                None
            }
            Ok(plan) => match Instance::start(&plan, Start::Standby, launcher) {
                Ok(instance) => {
                    (self.successor, self.report.state) =
                        (Some(Successor { ticket, plan, instance }), FlowState::Handoff);
                    return;
                }
                Err(error) => Some(format!("its successor {}", cannot_start(&plan, &error))),
            },
        };
        self.answer(ticket, error);
    }

    fn advance_handoff(&mut self, daemon: &mut Daemon) {
        let Some(Successor { plan, instance, .. }) = &mut self.successor else { return };
        let is_unseen = !instance.is_seen && self.holder.as_ref().is_none_or(|holder| !holder.is_seen);
        let has_run =
            instance.generation().is_some() && instance.exit().is_none() && instance.age() >= READY_UNSEEN;
        let (is_ready, limit) =
            (instance.is_ready() || (is_unseen && has_run), plan.policy.hang_after.unwrap_or(READY_WAIT));
        if instance.is_over() {
            let cause = format!("its successor ended before it took over ({})", instance.epitaph());
            return self.fail_handoff(&cause);
        }
        match &mut self.holder {
            Some(holder) if is_ready || holder.is_asked => holder.finish(),
            None if instance.generation().is_some()
                && instance.exit().is_none()
                && (is_ready || self.standbys.is_empty()) =>
            {
                match promote(daemon, plan, instance) {
                    Ok(()) => self.complete_handoff(),
                    Err(Failure::Away) => {}
                    Err(Failure::Refused(error)) => self.fail_handoff(&error.to_string()),
                }
            }
            _ if instance.observed >= limit.max(2 * READY_UNSEEN) => {
                self.fail_handoff(&format!("its successor was not ready after {}", format_duration(limit)));
            }
            _ => {}
        }
    }

    fn complete_handoff(&mut self) {
        let Successor { ticket, plan, instance } = self.successor.take().expect("it has just been promoted");
        self.say(format_args!("has passed to generation {}", instance.generation().unwrap_or_default()));
        // They run the old code.
        self.dismiss_standbys();
        self.adopt(plan);
        self.seat(instance);
        self.answer(ticket, None);
    }

    fn fail_handoff(&mut self, cause: &str) {
        let Some(Successor { ticket, mut instance, .. }) = self.successor.take() else { return };
        instance.kill();
        self.leavers.push(instance);
        // One that was asked to finish in vain is started again once it has.
        self.report.state = if self.holder.is_some() { FlowState::Running } else { FlowState::Restarting };
        self.answer(ticket, Some(cause.into()));
    }

    fn adopt(&mut self, plan: Plan) {
        (self.plan, self.standby_backoff, self.standby_due) =
            (plan, Backoff::default(), Some(Instant::now()));
    }

    fn answer(&mut self, ticket: u64, mut error: Option<String>) {
        if let Some(error) = &mut error {
            self.say(format_args!("is not restarted: {error}"));
            error.truncate(error.floor_char_boundary(HANDOFF_ERROR_BYTES_MAX));
        }
        (self.report.handoff, self.restart_asked) = (Some(Handoff { ticket, error }), None);
    }
}

fn promote(daemon: &mut Daemon, plan: &Plan, standby: &mut Instance) -> Result<(), Failure> {
    let generation = standby.generation().expect("it has registered");
    daemon.call(FlowPromote { flow: plan.flow.clone(), generation }).map(|_| standby.promoted())
}

fn cannot_start(plan: &Plan, error: &std::io::Error) -> String {
    format!("cannot start in {:?}: {error}", plan.directory)
}
