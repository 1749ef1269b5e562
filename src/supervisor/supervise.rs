//! The supervisor's loop: hear the keepers, report to the daemon, and let each flow take a step.

use std::process;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use client::Options;
use crossbeam::channel::{Sender, bounded};
use kernel_iface::children::on_stop_signals;
use nix::sys::signal::Signal;
use protocol::{ErrorKind, FlowState, FlowSupervise, Text};
use signal_hook::low_level::emulate_default_handler;

use crate::daemon::{Daemon, Failure};
use crate::flow::Flow;
use crate::instance::{Exit, Launcher};
use crate::orphans::Orphans;
use crate::output::say;
use crate::plan::{Plan, Restart};

const TICK: Duration = Duration::from_millis(100);
const QUICK_TICK: Duration = Duration::from_millis(10);
/// Time in which the daemon or the supervisor stood still is no flow's silence.
const INTERVAL_MAX: Duration = Duration::from_millis(250);

pub struct Supervisor<'a> {
    pub plans: Vec<Plan>,
    pub daemon: Options,
    /// Whether flows' lines go out behind their names. If not, they have this process's own input and output.
    pub prefixes: bool,
    /// Gives a flow's plan as it is now, for a handoff.
    pub reread: &'a dyn Fn(&Plan) -> Result<Plan>,
}

pub struct Outcome {
    /// With their last exits, if they ever started.
    pub failed: Vec<(Text, Option<Exit>)>,
}

impl Supervisor<'_> {
    /// Until all flows have ended. After a signal to stop, it ends them, and then this process by that signal.
    /// Call it on the main thread: flows are killed when the calling thread ends.
    pub fn run(self) -> Result<Outcome> {
        let ((wake, woken), orphans) = (bounded(1), Orphans::adopt()?);
        let stop = heed_signals(wake.clone())?;
        orphans.kill_leftovers(&self.plans.iter().map(|plan| plan.flow.as_str()).collect::<Vec<_>>())?;
        let prefix_width = self.plans.iter().map(|plan| plan.flow.len()).max().filter(|_| self.prefixes);
        let launcher = Launcher { orphans, prefix_width, wake };
        let (mut daemon, mut flows) =
            (Daemon::new(self.daemon), Vec::from_iter(self.plans.into_iter().map(Flow::new)));
        let (mut reported, mut has_orphans, mut refusal) = (Instant::now(), false, None);
        loop {
            flows
                .iter_mut()
                .flat_map(Flow::instances_mut)
                .for_each(|instance| has_orphans |= instance.refresh());
            // A folder's daemon that this process started is its child too, and must be reaped.
            if has_orphans || daemon.was_just_away() {
                let is_keeper = |pid| flows.iter().flat_map(Flow::instances).any(|it| it.keeper() == pid);
                has_orphans = !launcher.orphans.kill(is_keeper);
            }
            let interval = std::mem::replace(&mut reported, Instant::now()).elapsed().min(INTERVAL_MAX);
            // Flows that run are ended only for another supervisor.
            let has_begun = flows.iter().any(|flow| flow.state() != FlowState::Waiting);
            let may_pass = |kind| kind == ErrorKind::Unavailable || (has_begun && kind != ErrorKind::Held);
            let before: Vec<_> = flows.iter().map(|flow| flow.report.clone()).collect();
            match daemon.call_patiently(FlowSupervise { flows: before.clone() }, may_pass) {
                Ok(seen) => {
                    flows.iter_mut().zip(&seen.flows).for_each(|(flow, it)| flow.observe(it, interval))
                }
                Err(Failure::Away) => {
                    flows.iter_mut().flat_map(Flow::instances_mut).for_each(|it| it.silence = Duration::ZERO)
                }
                Err(Failure::Refused(error)) => refusal = refusal.or(Some(error)),
            }
            if stop.get().is_some() || refusal.is_some() {
                flows.iter_mut().for_each(Flow::stop);
            } else if !daemon.is_away() {
                release_due(&mut flows);
            }
            flows.iter_mut().for_each(|flow| flow.step(&mut daemon, &launcher, self.reread));
            if flows.iter().all(Flow::has_ended) {
                break;
            }
            // A change of state is reported, and acted on by the flows that wait for it, at once.
            if flows.iter().map(Flow::state).eq(before.iter().map(|report| report.state)) {
                let is_quick = !daemon.is_away() && (has_orphans || flows.iter().any(Flow::is_changing));
                _ = woken.recv_timeout(if is_quick { QUICK_TICK } else { TICK });
            }
        }
        if let Some(&signal) = stop.get() {
            die_of(signal);
        }
        let failed = flows.into_iter().filter(|flow| flow.state() == FlowState::Failed);
        let failed = failed.map(|flow| (flow.plan.flow, flow.last_exit)).collect();
        refusal.map_or(Ok(Outcome { failed }), |error| Err(error.into()))
    }
}

/// Lets the flows start that wait for no other any more.
fn release_due(flows: &mut [Flow]) {
    for at in 0..flows.len() {
        let is_abandoned = flows[at].is_abandoned();
        if flows[at].state() != FlowState::Waiting && !is_abandoned {
            continue;
        }
        let named = |name: &Text| flows.iter().find(|flow| flow.plan.flow == *name);
        let (plan, mut is_due, mut failed) = (&flows[at].plan, true, None);
        for earlier in plan.after.iter().filter_map(named) {
            let is_service = earlier.plan.policy.restart == Restart::Always;
            is_due &= earlier.state() == FlowState::Succeeded || (is_service && earlier.has_cores());
            failed = failed.or((earlier.state() == FlowState::Failed).then(|| earlier.plan.flow.clone()));
        }
        is_due &= plan
            .near
            .iter()
            .filter_map(named)
            .all(|near| near.has_cores() || near.last_exit.is_some() || near.has_ended());
        match failed {
            Some(_) if is_abandoned => {}
            None if is_abandoned => flows[at].report.state = FlowState::Waiting,
            Some(earlier) => flows[at].abandon(format_args!("{earlier} has failed")),
            None if is_due => flows[at].release(),
            None => {}
        }
    }
}

/// Gives the first signal to stop. A second ends this process, and with it every flow.
fn heed_signals(wake: Sender<()>) -> Result<Arc<OnceLock<Signal>>> {
    let stop = Arc::new(OnceLock::new());
    let first = stop.clone();
    on_stop_signals(move |signal| match first.set(signal) {
        Ok(()) => {
            _ = wake.try_send(());
            say("stopping; Ctrl-C now kills what is left");
        }
        // `timeout` and a closing terminal send theirs twice.
        Err(_) if signal != Signal::SIGINT => {}
        Err(_) => die_of(signal),
    })?;
    Ok(stop)
}

fn die_of(signal: Signal) -> ! {
    _ = emulate_default_handler(signal as i32);
    process::exit(128 + signal as i32)
}
