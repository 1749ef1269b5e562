//! `message.*` between real processes.

use std::thread;

use crate::flow_process::{FlowProcess, each};
use crate::harness::*;

const WAIT_MS: u64 = 20_000;

fn open(raw: &mut Raw, params: Json) -> Json {
    raw.ok("message.open", params)["event"].take()
}

fn status(raw: &mut Raw, event: &Json) -> Json {
    raw.ok("message.status", json!({"event": event}))
}

#[test]
fn a_cycle_that_doubles_ends_with_its_budget() {
    let daemon = Daemon::start();
    let mut root = daemon.create("d", json!({}));
    let flows = ["f0", "f1", "f2"].map(|name| FlowProcess::start(&daemon, name));
    let event = open(&mut root, json!({"credits": 500, "reserve": 0}));
    root.ok("message.send", json!({"cause": event, "to": "f0"}));
    root.ok("message.ack", json!({"messages": [event]}));
    let relay = |(number, mut flow): (usize, FlowProcess)| {
        thread::spawn(move || {
            for handled in 0.. {
                let message = flow.receive(json!({"wait_ms": WAIT_MS})).remove(0);
                if message["body"] == "stop" {
                    return handled;
                }
                for step in 1..=2 {
                    let send =
                        json!({"cause": message["message"], "to": format!("f{}", (number + step) % 3)});
                    _ = flow
                        .call("message.send", send)
                        .inspect_err(|refused| assert_eq!(refused.kind, "limit"));
                }
                assert_eq!(status(&mut flow, &message["event"])["quiescent"], false);
                flow.ok("message.ack", json!({"messages": [message["message"]]}));
            }
            unreachable!()
        })
    };
    let relays: Vec<_> = flows.into_iter().enumerate().map(relay).collect();
    let end = root.ok("message.status", json!({"event": event, "wait_ms": WAIT_MS}));
    assert_eq!((&end["quiescent"], &end["done"], &end["credits"]), (&json!(true), &json!(500), &json!(0)));
    assert_eq!(root.refusal("message.send", json!({"cause": event, "to": "f0"})).kind, "bad_state");

    let stop = open(&mut root, json!({}));
    for to in ["f0", "f1", "f2"] {
        root.ok("message.send", json!({"cause": stop, "to": to, "body": "stop"}));
    }
    assert_eq!(relays.into_iter().map(|relay| relay.join().unwrap()).sum::<u32>(), 500);
}

#[test]
fn receivers_wait_on_a_phase_and_control_goes_first() {
    let daemon = Daemon::start();
    let (mut root, mut flow) = (daemon.create("d", json!({})), FlowProcess::start(&daemon, "f"));
    let waiting =
        flow.send("message.receive", json!({"flow": "f", "phases": ["verify"], "wait_ms": WAIT_MS}));
    let event = open(&mut root, json!({"credits": 3, "reserve": 1}));
    for (body, phase) in [(1, "sync"), (2, "ready"), (3, "verify")] {
        root.ok("message.send", json!({"cause": event, "to": "f", "body": body, "phase": phase}));
    }
    assert_eq!(each(flow.wait(waiting).unwrap()["messages"].take(), "body"), json!([3]));
    let control = json!({"cause": event, "to": "f", "body": 4, "control": true});
    assert_eq!(root.refusal("message.send", json!({"cause": event, "to": "f"})).kind, "limit");
    root.ok("message.send", control.clone());
    assert_eq!(root.refusal("message.send", control).kind, "limit");
    assert_eq!(each(flow.receive(json!({"max": 9})), "body"), json!([4, 1, 2]));

    assert_eq!(root.refusal("message.receive", json!({"flow": "f"})).kind, "denied");
    assert_eq!(flow.refusal("message.send", json!({"cause": event, "to": "f"})).kind, "bad_state");
    assert_eq!(root.refusal("message.send", json!({"cause": event, "to": "nobody"})).kind, "not_found");
}

#[test]
fn a_full_mailbox_pushes_back_and_lets_senders_in_by_turns() {
    let daemon = Daemon::start();
    let (mut root, mut flow) = (daemon.create("d", json!({})), FlowProcess::start(&daemon, "f"));
    let event = open(&mut root, json!({"credits": 9999}));
    for _ in 0..4096 / 64 {
        let sends = [(); 64].map(|()| root.send("message.send", json!({"cause": event, "to": "f"})));
        sends.into_iter().for_each(|id| drop(root.wait(id).unwrap()));
    }
    let refused = root.refusal("message.send", json!({"cause": event, "to": "f", "wait_ms": 5}));
    assert!(refused.kind == "limit" && refused.message.contains("full"), "{refused:?}");
    let late = |body| json!({"cause": event, "to": "f", "phase": "sync", "body": body, "wait_ms": WAIT_MS});
    let waiting = [1, 2, 3].map(|body| root.send("message.send", late(body)));
    root.ok("message.send", json!({"cause": event, "to": "f", "control": true}));

    let messages = each(flow.receive(json!({"max": 3})), "message");
    assert_eq!(status(&mut root, &event)["queued"], 4094, "a held message keeps its place");
    flow.ok("message.ack", json!({"messages": messages}));
    waiting[..2].iter().for_each(|&id| drop(root.wait(id).unwrap()));
    assert_eq!(each(flow.receive(json!({"max": 9, "phases": ["sync"]})), "body"), json!([1, 2]));
    assert_eq!(status(&mut root, &event)["credits"], 9999 - 4099);
}

#[test]
fn a_dead_flow_keeps_its_mailbox_and_does_not_hold_up_quiescence() {
    let daemon = Daemon::start();
    let (mut root, mut first) = (daemon.create("d", json!({})), FlowProcess::start(&daemon, "f"));
    let event = open(&mut root, json!({}));
    root.ok("message.send", json!({"cause": event, "to": "f", "body": 1}));
    assert_eq!(first.receive(json!({})).len(), 1);
    first.kill();
    eventually(|| (status(&mut root, &event)["queued"] == 1).then_some(()));
    root.ok("message.send", json!({"cause": event, "to": "f", "body": 2}));

    let mut second = FlowProcess::start(&daemon, "f");
    let messages = second.receive(json!({"max": 9}));
    assert_eq!((each(&*messages, "body"), each(&*messages, "attempt")), (json!([1, 2]), json!([2, 1])));
    second.ok("message.ack", json!({"messages": each(messages, "message")}));
    second.kill();
    root.ok("message.send", json!({"cause": event, "to": "f", "ttl_ms": 50}));
    // Its connection holds the root.
    drop(root);
    let end = daemon.raw().within("d").ok("message.status", json!({"event": event, "wait_ms": WAIT_MS}));
    assert_eq!((&end["quiescent"], &end["done"], &end["expired"]), (&json!(true), &json!(2), &json!(1)));
}

#[test]
fn what_a_failed_branch_caused_is_withdrawn() {
    let daemon = Daemon::start();
    let (mut root, mut flow) = (daemon.create("d", json!({})), FlowProcess::start(&daemon, "f"));
    let parent = root.ok("branch.begin", json!({}))["branch"].take();
    root.ok("branch.prepare", json!({"branch": parent}));
    let child = root.ok("branch.begin", json!({"parents": [parent]}))["branch"].take();
    let event = open(&mut root, json!({}));
    root.ok("message.send", json!({"cause": event, "to": "f", "branch": child}));
    let held = flow.receive(json!({})).remove(0);
    assert_eq!((&held["branch"], &held["tentative"]), (&child, &json!(true)));
    let answer = json!({"cause": held["message"], "to": "f"});
    flow.ok("message.send", answer.clone());

    root.ok("branch.abort", json!({"branch": parent}));
    assert_eq!(
        root.refusal("message.send", json!({"cause": event, "to": "f", "branch": child})).kind,
        "bad_state"
    );
    root.ok("message.ack", json!({"messages": [event]}));
    assert!(flow.receive(json!({})).is_empty());
    assert_eq!(flow.refusal("message.send", answer).kind, "bad_state");
    assert_eq!(status(&mut root, &event)["quiescent"], false, "its receiver is still at work");
    flow.ok("message.ack", json!({"messages": [held["message"]]}));
    let end = status(&mut root, &event);
    assert_eq!(
        (&end["quiescent"], &end["withdrawn"], &end["credits"]),
        (&json!(true), &json!(2), &json!(1022))
    );
}

#[test]
fn what_a_superseded_flow_sent_is_withdrawn() {
    let daemon = Daemon::start();
    let mut observer = daemon.create("d", json!({}));
    let [mut old, mut done, mut receiver] =
        ["old", "done", "f"].map(|name| FlowProcess::start(&daemon, name));
    let [event, _] = [(&mut old, "old"), (&mut done, "done")].map(|(sender, name)| {
        let event = open(sender, json!({"flow": name}));
        sender.ok("message.send", json!({"cause": event, "to": "f"}));
        event
    });
    let waiting = old.send("message.receive", json!({"flow": "old", "wait_ms": WAIT_MS}));
    done.kill();
    let _successors = ["old", "done"].map(|name| FlowProcess::start(&daemon, name));
    assert_eq!(old.wait(waiting).unwrap_err().kind, "denied");
    assert_eq!(each(receiver.receive(json!({"max": 9})), "from"), json!(["done"]));
    let end = status(&mut observer, &event);
    assert_eq!((&end["quiescent"], &end["withdrawn"]), (&json!(true), &json!(1)));
}
