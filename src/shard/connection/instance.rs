//! One start of a supervised flow's command, as its connections show it.
//!
//! The daemon knows which processes belong to an instance, so no client has a part in being held back, cut off or
//! watched for progress.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use hashbrown::HashMap;
use protocol::wire::Id;
use protocol::{Answer, DaemonRequest, Decision, DecisionAcross, DomainRequest, ErrorKind, InstanceInfo};
use protocol::{Reply, Request};

/// A standby may set things up before its role. One that commits more than this is at work.
const STANDBY_COMMITS_MAX: u64 = 16;

/// Shared by its connections, on any shard, and by the thread that answers its supervisor.
#[derive(Default)]
pub struct Instance {
    is_standby: AtomicBool,
    is_fenced: AtomicBool,
    /// Whether the flow's holder has taken a role. All its instances share this.
    takes_role: Arc<AtomicBool>,
    is_ready: AtomicBool,
    is_seen: AtomicBool,
    commits: AtomicU64,
    other_progress: AtomicU64,
    waits: AtomicU64,
    /// By `Purpose`.
    unanswered: [AtomicU64; 3],
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// It is answered as soon as the daemon can.
    Prompt,
    Wait,
    /// A wait beside work, which may hang meanwhile.
    Background,
}

impl Instance {
    pub fn new(is_standby: bool, sibling: Option<&Instance>) -> Self {
        let takes_role: Arc<AtomicBool> = sibling.map(|it| it.takes_role.clone()).unwrap_or_default();
        takes_role.fetch_and(is_standby, Relaxed);
        Self { is_standby: is_standby.into(), takes_role, ..Self::default() }
    }

    /// Its connections act on this when their shards next hear that the flows have changed.
    pub fn promote(&self) {
        if self.is_standby.load(SeqCst) {
            self.takes_role.store(false, Relaxed);
            self.is_standby.store(false, SeqCst);
        }
    }

    /// No request of its is started from now on.
    pub fn fence(&self) {
        self.is_fenced.store(true, SeqCst);
    }

    pub fn is_fenced(&self) -> bool {
        self.is_fenced.load(SeqCst)
    }

    pub fn describe(&self, keeper: u32, generation: u64) -> InstanceInfo {
        let awaits = |purpose: Purpose| self.unanswered[purpose as usize].load(Relaxed) > 0;
        InstanceInfo {
            keeper,
            generation,
            ready: self.is_standby.load(SeqCst) && self.is_ready.load(Relaxed),
            seen: self.is_seen.load(Relaxed),
            progress: self.commits.load(Relaxed) + self.other_progress.load(Relaxed),
            waits: self.waits.load(Relaxed),
            idle: awaits(Purpose::Wait),
            blocked: awaits(Purpose::Prompt),
        }
    }
}

/// One connection's part in an instance.
pub struct Membership {
    pub instance: Arc<Instance>,
    /// The unanswered requests that are not `Prompt`.
    waits: HashMap<Id, Purpose>,
    prompt: u64,
}

impl Membership {
    pub fn new(instance: Arc<Instance>) -> Self {
        Self { instance, waits: HashMap::new(), prompt: 0 }
    }

    /// Whether the request must wait until the instance is promoted.
    ///
    /// A standby stops where it would take its role or a job. If the program takes none, nothing says where its work begins,
    /// so it stops before it can read what the holder is still changing.
    pub fn holds_back(&self, request: &Request) -> bool {
        let Instance { takes_role, is_ready, commits, .. } = &*self.instance;
        let is_for_role =
            matches!(request, Request::Domain(DomainRequest::OwnerAcquire(it)) if it.role.is_some());
        if !self.is_standby() {
            takes_role.fetch_or(is_for_role, Relaxed);
            return false;
        }
        let is_held_back = match request {
            Request::Daemon(DaemonRequest::FlowRegister(params)) => params.supervised.is_none(),
            Request::Daemon(DaemonRequest::FlowProgress(_)) => !takes_role.load(Relaxed),
            Request::Daemon(_) => false,
            Request::Domain(DomainRequest::EffectClaim(_)) => true,
            Request::Domain(_) | Request::Across(_) => {
                is_for_role || !takes_role.load(Relaxed) || commits.load(Relaxed) >= STANDBY_COMMITS_MAX
            }
        };
        is_ready.fetch_or(is_held_back, Relaxed);
        is_held_back
    }

    /// A request that was held back goes on after all.
    pub fn resumed(&self) {
        self.instance.is_ready.store(false, Relaxed);
    }

    pub fn is_standby(&self) -> bool {
        self.instance.is_standby.load(SeqCst)
    }

    pub fn asked(&mut self, id: &Id, request: Option<&Request>) {
        use DomainRequest as R;
        let instance = &self.instance;
        if let Some(Request::Daemon(DaemonRequest::FlowProgress(_)) | Request::Domain(R::EffectSettle(_))) =
            request
        {
            instance.other_progress.fetch_add(1, Relaxed);
        }
        let purpose = request.map_or(Purpose::Prompt, purpose_of);
        if purpose == Purpose::Prompt || self.waits.try_insert(id.clone(), purpose).is_err() {
            return self.asked_promptly(1);
        }
        instance.is_seen.store(true, Relaxed);
        instance.unanswered[purpose as usize].fetch_add(1, Relaxed);
    }

    pub fn asked_promptly(&mut self, count: u64) {
        self.prompt += count;
        self.instance.is_seen.store(true, Relaxed);
        self.instance.unanswered[Purpose::Prompt as usize].fetch_add(count, Relaxed);
    }

    pub fn answered(&mut self, id: &Id, answer: &Answer) {
        let (instance, purpose) = (&self.instance, self.waits.remove(id).unwrap_or(Purpose::Prompt));
        self.prompt -= u64::from(purpose == Purpose::Prompt);
        instance.unanswered[purpose as usize].fetch_sub(1, Relaxed);
        let has_waited = match answer {
            _ if purpose == Purpose::Background => false,
            Ok(Reply::Decision(Decision::UnknownDecision)) => true,
            Err(error) if error.kind == ErrorKind::Unavailable => true,
            _ => purpose == Purpose::Wait,
        };
        if has_waited {
            instance.waits.fetch_add(1, Relaxed);
        }
        if let Ok(
            Reply::Decision(Decision::Committed(_) | Decision::AlreadyDecided(_))
            | Reply::DecisionAcross(DecisionAcross::Committed { .. } | DecisionAcross::AlreadyDecided { .. }),
        ) = answer
        {
            instance.commits.fetch_add(1, Relaxed);
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let unanswered = &self.instance.unanswered;
        unanswered[Purpose::Prompt as usize].fetch_sub(self.prompt, Relaxed);
        self.waits.values().for_each(|&purpose| _ = unanswered[purpose as usize].fetch_sub(1, Relaxed));
    }
}

fn purpose_of(request: &Request) -> Purpose {
    use DomainRequest as R;
    let request = match request {
        Request::Domain(request) => request,
        // A kernel that never ends is a hang.
        Request::Daemon(DaemonRequest::BufferStatus(_)) => return Purpose::Background,
        _ => return Purpose::Prompt,
    };
    let (purpose, wait_ms) = match request {
        R::StateWatch(params) if params.background => (Purpose::Background, params.wait_ms),
        R::EffectClaim(params) if params.background => (Purpose::Background, params.wait_ms),
        R::EffectClaim(params) => (Purpose::Wait, params.wait_ms),
        R::StateWatch(params) => (Purpose::Wait, params.wait_ms),
        R::OwnerAcquire(params) => (Purpose::Wait, params.wait_ms),
        R::BranchStatus(params) => (Purpose::Wait, params.wait_ms),
        R::BranchWatch(params) => (Purpose::Wait, params.wait_ms),
        R::EffectGet(params) => (Purpose::Wait, params.wait_ms),
        R::RoundStatus(params) => (Purpose::Wait, params.wait_ms),
        R::MessageReceive(params) => (Purpose::Wait, params.wait_ms),
        R::MessageSend(params) => (Purpose::Wait, params.wait_ms),
        R::MessageStatus(params) => (Purpose::Wait, params.wait_ms),
        _ => return Purpose::Prompt,
    };
    if wait_ms > 0 { purpose } else { Purpose::Prompt }
}
