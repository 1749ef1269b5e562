//! One start of a flow's command: its keeper, its output, and how long it has gone without progress.

use std::io::Read;
use std::os::fd::AsFd;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use crossbeam::channel::{Receiver, Sender, bounded};
use kernel_iface::children::{Channel, Fate, Keeper};
use nix::sys::signal::Signal;
use protocol::{InstanceInfo, Start};

use crate::backoff::Run;
use crate::orphans::{MARK_VARIABLE, Orphans};
use crate::output::Output;
use crate::plan::Plan;

/// Tells `smpdc run` that a keeper has started it, and as what.
pub const START_VARIABLE: &str = "SMPDC_START";
/// A process that is stuck in a driver may never end, and must not keep its flow from going on.
const KILL_WAIT: Duration = Duration::from_secs(5);
/// For the last of the output, whose pipes a process outside the tree may have been given.
const OUTPUT_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Code(i32),
    Signal(i32),
    Hang,
}

impl Exit {
    pub const SUCCESS: Self = Self::Code(0);

    /// As a shell would give it.
    pub fn code(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal,
            Self::Hang => 128 + Signal::SIGKILL as i32,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(formatter, "exit {code}"),
            Self::Signal(number) => match Signal::try_from(number) {
                Ok(signal) => signal.fmt(formatter),
                Err(_) => write!(formatter, "signal {number}"),
            },
            Self::Hang => formatter.write_str("hang"),
        }
    }
}

/// What all instances are started with.
pub struct Launcher {
    pub orphans: Orphans,
    /// The width of the names before each line. `None` gives the command this process's own input and output.
    pub prefix_width: Option<usize>,
    /// Wakes the supervisor.
    pub wake: Sender<()>,
}

/// What its keeper has said.
#[derive(Clone, Copy, Default)]
struct News {
    is_stopped: bool,
    exit: Option<Exit>,
    is_gone: bool,
}

pub struct Instance {
    keeper: Keeper,
    inbox: Arc<Mutex<News>>,
    /// As of the last `refresh`, so that it stands still while the supervisor decides.
    news: News,
    output: Arc<Output>,
    started: Instant,
    /// `None` until it has registered.
    pub info: Option<InstanceInfo>,
    has_progressed: bool,
    /// Whether it has ever spoken to the daemon.
    pub is_seen: bool,
    pub silence: Duration,
    /// Its age, less the time in which the daemon or the supervisor stood still.
    pub observed: Duration,
    pub is_asked: bool,
    pub has_hung: bool,
    /// When it is killed, if it is ending.
    deadline: Option<Instant>,
    killed: Option<Instant>,
    stop_timeout: Duration,
}

impl Instance {
    pub fn start(plan: &Plan, start: Start, launcher: &Launcher) -> io::Result<Self> {
        let (mut command, stdin) = (Keeper::command(), io::stdin());
        if launcher.prefix_width.is_some() {
            // Python would hold its lines back, since it writes to a pipe.
            command.stdout(Stdio::piped()).stderr(Stdio::piped()).env("PYTHONUNBUFFERED", "1");
        }
        command.current_dir(&plan.directory).envs(plan.environment.iter().cloned());
        command.env(START_VARIABLE, start.to_string()).env(MARK_VARIABLE, launcher.orphans.mark(&plan.flow));
        let input = launcher.prefix_width.is_none().then(|| stdin.as_fd());
        let (mut keeper, channel) = Keeper::spawn(command, &plan.arguments, input)?;

        let (inbox, output) = (Arc::<Mutex<News>>::default(), Arc::<Output>::default());
        let ((is_relaying, relayed), pipes) = (bounded::<()>(0), keeper.take_output());
        let start_threads = || {
            if let Some(((stdout, stderr), width)) = pipes.zip(launcher.prefix_width) {
                let prefix = format!("{:width$} | ", plan.flow.as_str());
                let start = |from: Box<dyn Read + Send>, is_error| {
                    let (is_relaying, prefix, output) = (is_relaying.clone(), prefix.clone(), output.clone());
                    thread::Builder::new().spawn(move || {
                        output.relay(from, &prefix, is_error);
                        drop(is_relaying);
                    })
                };
                start(Box::new(stdout), false).and_then(|_| start(Box::new(stderr), true))?;
            }
            let (inbox, wake) = (inbox.clone(), launcher.wake.clone());
            thread::Builder::new().spawn(move || listen(&channel, &relayed, &inbox, &wake))
        };
        start_threads().inspect_err(|_| keeper.kill())?;
        Ok(Self {
            keeper,
            inbox,
            news: News::default(),
            output,
            started: Instant::now(),
            info: None,
            has_progressed: false,
            is_seen: false,
            silence: Duration::ZERO,
            observed: Duration::ZERO,
            is_asked: false,
            has_hung: false,
            deadline: None,
            killed: None,
            stop_timeout: plan.policy.stop_timeout,
        })
    }

    pub fn keeper(&self) -> u32 {
        self.keeper.id()
    }

    /// Takes in its keeper's news, and kills it if it is overdue. True if the keeper has just left orphans.
    pub fn refresh(&mut self) -> bool {
        let earlier =
            std::mem::replace(&mut self.news, *self.inbox.lock().expect("a panic ends the process"));
        match self.news.exit {
            Some(Exit::SUCCESS) => {
                _ = self.deadline.get_or_insert_with(|| Instant::now() + self.stop_timeout)
            }
            Some(_) if !self.is_asked => self.kill(),
            _ => {}
        }
        if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            self.kill();
        }
        self.news.is_gone && !earlier.is_gone && !self.keeper.reap()
    }

    /// Takes in what the daemon has seen in the last `interval`, and says whether that was progress.
    pub fn observe(&mut self, info: &InstanceInfo, interval: Duration) -> bool {
        let (progress, waits) = self.info.replace(info.clone()).map_or((0, 0), |it| (it.progress, it.waits));
        let has_progressed = info.progress != progress && info.progress > 0;
        // A stopped process leaves its requests open.
        let is_running = !self.news.is_stopped;
        if has_progressed || (is_running && (info.idle || info.waits != waits)) {
            self.silence = Duration::ZERO;
        } else if !(is_running && (info.blocked || self.output.is_blocked())) {
            self.silence += interval;
        }
        self.observed += interval;
        self.is_seen |= info.seen;
        self.has_progressed |= has_progressed;
        has_progressed
    }

    /// Its time as a standby says nothing about its work.
    pub fn promoted(&mut self) {
        (self.started, self.silence, self.has_progressed) = (Instant::now(), Duration::ZERO, false);
    }

    pub fn generation(&self) -> Option<u64> {
        self.info.as_ref().map(|info| info.generation)
    }

    pub fn can_take_over(&self) -> bool {
        self.info.is_some() && self.exit().is_none() && !self.news.is_stopped
    }

    pub fn is_ready(&self) -> bool {
        self.info.as_ref().is_some_and(|info| info.ready) && self.can_take_over()
    }

    pub fn age(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn finish(&mut self) {
        if !std::mem::replace(&mut self.is_asked, true) {
            self.deadline.get_or_insert_with(|| Instant::now() + self.stop_timeout);
            self.keeper.finish();
        }
    }

    pub fn kill(&mut self) {
        if self.killed.is_none() {
            self.killed = Some(Instant::now());
            self.keeper.kill();
        }
    }

    /// No more of its code runs, though its processes may take a while to go.
    pub fn is_killed(&self) -> bool {
        self.killed.is_some()
    }

    pub fn is_gone(&self) -> bool {
        self.news.is_gone
    }

    /// Whether there is no more use in waiting for its processes to go.
    pub fn is_over(&self) -> bool {
        self.is_gone() || self.killed.is_some_and(|killed| killed.elapsed() >= KILL_WAIT)
    }

    /// That of the command's own process.
    pub fn exit(&self) -> Option<Exit> {
        let killed = (self.is_gone() || self.is_killed()).then_some(Exit::Signal(Signal::SIGKILL as i32));
        self.has_hung.then_some(Exit::Hang).or(self.news.exit).or(killed)
    }

    /// Its exit, and the last line of its standard error.
    pub fn epitaph(&self) -> String {
        let exit = self.exit().map(|exit| exit.to_string()).unwrap_or_default();
        match self.output.last_error() {
            line if line.is_empty() => exit,
            line => format!("{exit}: {line}"),
        }
    }

    pub fn run(&self, is_at_fault: bool) -> Run {
        Run { length: self.age(), has_progressed: self.has_progressed, has_hung: self.has_hung, is_at_fault }
    }
}

fn listen(channel: &Channel, relayed: &Receiver<()>, inbox: &Mutex<News>, wake: &Sender<()>) {
    let tell = |change: &dyn Fn(&mut News)| {
        change(&mut inbox.lock().expect("a panic ends the process"));
        _ = wake.try_send(());
    };
    while let Ok(Some((fate, _))) = channel.receive::<Fate>() {
        tell(&|news| match fate {
            Fate::Stopped | Fate::Continued => news.is_stopped = fate == Fate::Stopped,
            Fate::Exited(code) => news.exit = Some(Exit::Code(code)),
            Fate::Killed(signal) => news.exit = Some(Exit::Signal(signal)),
        });
    }
    _ = relayed.recv_timeout(OUTPUT_WAIT);
    tell(&|news| news.is_gone = true);
}
