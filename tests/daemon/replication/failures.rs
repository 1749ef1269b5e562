//! Silence, cuts, pauses and deaths.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use smpdc::client::{Client, Decision, Error, ErrorKind, Options, Proposal, Receipt};

use super::proxy::{Cut, Network};
use super::*;

#[test]
fn silence_is_an_unknown_decision_which_reading_back_resolves() {
    let Some(etcd) = etcd() else { return };
    let network = Network::default();
    let mut one = host("one", &network.endpoints(&etcd), STEADY);
    let two = host("two", &etcd.endpoints(), STEADY);
    let (mut d, mut local) = (one.create("d", replicated()), one.create("local", json!({})));
    let index = d.put("first", json!({}));

    // The daemon gives up on one try, and its next finds that the first was stored.
    network.cut(Cut::Replies);
    let id = d.send("commit.propose", increment("slow"));
    await_following(&two, "one", index + 1);
    thread::sleep(Duration::from_millis(1200));
    network.mend();
    assert_eq!(d.wait(id).unwrap()["status"], "committed");

    let impatient = config("one", &network.endpoints(&etcd), "lease_seconds = 600\ntimeout_ms = 2000");
    std::fs::write(one.home().join("config.toml"), impatient).unwrap();
    one.signal(Signal::SIGHUP);
    eventually(|| one.log().contains("reloaded the config").then_some(()));
    for (op, cut) in [("stored", Cut::Replies), ("delayed", Cut::Everything)] {
        network.cut(cut);
        assert_eq!(d.ok("commit.propose", increment(op))["status"], "unknown_decision");
        await_refusal(&one, "no quorum of etcd");
        local.put(op, json!({"k": 1}));
        network.mend();
        await_lead(&one);
        let status = d.ok("commit.propose", increment(op))["status"].take();
        assert!(
            status == "already_decided" || (op, &status) == ("delayed", &json!("committed")),
            "{op}: {status}"
        );
    }
    assert_eq!(d.get("count"), 3);

    // A start without etcd serves the local domains, and keeps the name of the other.
    network.cut(Cut::Everything);
    one.restart();
    assert_eq!(one.join(&local).get("k"), 1);
    await_refusal(&one, "no known leader");
    assert_eq!(one.join(&d).refusal("domain.create", json!({})).kind, "already_exists");
    one.create("another", json!({}));
    network.mend();
    await_lead(&one);
    assert_eq!(one.join(&d).get("count"), 3);
}

/// Commits that each add 1 to a counter, sent to whichever daemon takes them until each is answered.
#[derive(Default)]
struct Load {
    started: AtomicU64,
    unanswered: Mutex<Vec<u64>>,
    /// The index and the sum of each.
    answered: Mutex<BTreeMap<u64, (u64, i64)>>,
    highest_sum: AtomicI64,
    is_over: AtomicBool,
}

impl Load {
    fn proposal(op: u64) -> Proposal {
        Proposal::new(op.to_string()).add("count", 1).put("last", "x".repeat(1000))
    }

    fn note(&self, op: u64, receipt: &Receipt) {
        let outcome = (receipt.index, receipt.sums["count"]);
        assert_eq!(*self.answered.lock().unwrap().entry(op).or_insert(outcome), outcome, "op {op}");
        self.highest_sum.fetch_max(outcome.1, SeqCst);
    }

    /// Repeats `step` on one daemon until the load is over.
    fn drive(&self, options: &Options, step: impl Fn(&Client) -> Result<(), Error>) {
        while !self.is_over.load(SeqCst) {
            let ended = Client::connect_with(options.clone().patience(Duration::ZERO)).and_then(|client| {
                while !self.is_over.load(SeqCst) {
                    step(&client)?;
                    thread::sleep(Duration::from_millis(5));
                }
                Ok(())
            });
            assert!(
                matches!(ended.as_ref().err().and_then(Error::kind), None | Some(ErrorKind::Unavailable)),
                "{ended:?}"
            );
            thread::sleep(Duration::from_millis(20));
        }
    }

    fn write(&self, client: &Client, fence: &str) -> Result<(), Error> {
        let op = self.unanswered.lock().unwrap().pop().unwrap_or_else(|| self.started.fetch_add(1, SeqCst));
        match client.domain("d").with_fence(fence).commit(Self::proposal(op)) {
            Ok(Decision::Committed(receipt) | Decision::AlreadyDecided(receipt)) => self.note(op, &receipt),
            doubt @ (Ok(Decision::UnknownDecision) | Err(_)) => {
                self.unanswered.lock().unwrap().push(op);
                doubt?;
            }
            Ok(refusal) => panic!("{refusal:?}"),
        }
        Ok(())
    }

    fn read(&self, client: &Client) -> Result<(), Error> {
        let acknowledged = self.highest_sum.load(SeqCst);
        let found = client.domain("d").get("count")?.value.map_or(0, |it| it.as_integer().unwrap());
        assert!(found >= acknowledged, "read {found} after {acknowledged} was acknowledged");
        Ok(())
    }

    #[track_caller]
    fn await_progress(&self) {
        let before = self.highest_sum.load(SeqCst);
        eventually(|| (self.highest_sum.load(SeqCst) > before + 30).then_some(()));
    }
}

/// Ends the load even if the test fails.
struct Ending<'a>(&'a Load);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
    }
}

fn leader_of(daemons: &[Daemon; 2]) -> usize {
    eventually(|| daemons.iter().position(|daemon| await_listed(daemon, |_| true)["available"] == true))
}

#[test]
fn under_load_no_death_pause_or_cut_loses_a_commit_or_decides_a_key_twice() {
    let Some(mut etcd) = unstarted_etcd(3) else { return };
    let (between_members, networks) = (Network::default(), [Network::default(), Network::default()]);
    etcd.members.iter_mut().for_each(|member| member.advertised = between_members.route_to(member.peer));
    etcd.start().unwrap();
    // With this quota there is a checkpoint every thousand commits, and room for 30,000.
    let more = "lease_seconds = 2\ntimeout_ms = 3000\nquota_bytes = \"12 MiB\"";
    let mut daemons =
        [0, 1].map(|number| host(&format!("host{number}"), &networks[number].endpoints(&etcd), more));
    let mut d = daemons[0].raw().within("d");
    eventually(|| d.call("domain.create", replicated()).ok());
    daemons.iter().for_each(|daemon| _ = await_listed(daemon, |_| true));
    let acquire = |daemon: &Daemon| {
        daemon.raw().within("d").call("owner.acquire", json!({"role": "main", "takeover": true}))
    };
    let fence = &text(&eventually(|| acquire(&daemons[leader_of(&daemons)]).ok())["fence"]);
    let (load, options) = (&Load::default(), daemons.each_ref().map(Daemon::options));

    thread::scope(|scope| {
        let _ending = Ending(load);
        for options in &options {
            scope.spawn(|| load.drive(options, |client| load.read(client)));
            (0..3).for_each(|_| _ = scope.spawn(|| load.drive(options, |client| load.write(client, fence))));
        }
        load.await_progress();

        let leader = leader_of(&daemons);
        daemons[leader].kill();
        load.await_progress();
        daemons[leader].restart();

        let leader = leader_of(&daemons);
        daemons[leader].signal(Signal::SIGSTOP);
        load.await_progress();
        daemons[leader].signal(Signal::SIGCONT);
        load.await_progress();

        let leader = leader_of(&daemons);
        networks[leader].cut(Cut::Everything);
        load.await_progress();
        networks[leader].mend();

        // It still answers the daemons, and at first believes that it leads etcd.
        let member = etcd.leader().unwrap();
        between_members.cut(Cut::Naming(etcd.members[member].advertised.to_string()));
        load.await_progress();
        between_members.mend();

        let member = etcd.leader().unwrap();
        etcd.members[member].kill();
        load.await_progress();

        etcd.members[(member + 1) % 3].kill();
        daemons.iter().for_each(|daemon| await_refusal(daemon, "no quorum of etcd"));
        etcd.start().unwrap();
        load.await_progress();
    });

    // A third daemon has only what etcd has.
    daemons.iter_mut().for_each(|daemon| _ = daemon.stop());
    let heir = host("heir", &etcd.endpoints(), STEADY);
    await_lead(&heir);
    let (owner, ops) = (heir.client().domain("d").with_fence(&**fence), load.started.load(SeqCst));
    let repeats: Vec<_> = (0..ops).map(|op| owner.send_commit(Load::proposal(op)).unwrap()).collect();
    for (op, repeat) in (0..).zip(repeats) {
        let decision = repeat.wait().unwrap();
        let was_answered = load.answered.lock().unwrap().contains_key(&op);
        assert!(!was_answered || matches!(decision, Decision::AlreadyDecided(_)), "op {op}: {decision:?}");
        load.note(op, &decision.into_receipt().unwrap());
    }
    let sums: BTreeSet<_> = load.answered.lock().unwrap().values().map(|(_, sum)| *sum).collect();
    assert!(sums.into_iter().eq(1..=ops.cast_signed()));
    assert_eq!(heir.raw().within("d").get("count"), ops);
}
