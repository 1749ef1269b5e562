//! Ten thousand effects, while the daemon and a worker are killed and the receiver misbehaves.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use smpdc::client::{Client, Effect, Error, Policy, Settings};

use crate::effect_workers::Running;
use crate::harness::*;
use crate::receiver::{Receiver, Step, answer};

const COMMITS: usize = 500;
/// Each commit has one effect of each order.
const ORDERS: usize = 20;
/// These go through `smpdc deliver`, and the rest through the daemon's own worker.
const COMMAND_ORDERS: usize = 2;

const POST: &str = r#"read -r body; exec 3<>"/dev/tcp/127.0.0.1/$0" || exit 75
printf 'POST / HTTP/1.1\r\nidempotency-key: "%s"\r\ncontent-length: %d\r\n\r\n%s' "$SMPDC_EFFECT_KEY" ${#body} "$body" >&3
read -r -t 2 _ status _ <&3; [ "$status" = 200 ]"#;

/// Every step is first tried in a branch that is dropped.
fn produce(client: &Client, pause: Duration) {
    let owner = client.create_domain("d", Settings::new()).unwrap().acquire("producer").unwrap();
    for step in 0..COMMITS {
        let doomed = owner.domain().begin().and_then(|mut branch| {
            branch.effect(Effect::new("doomed", "mail", "doomed"));
            branch.prepare(())
        });
        let committed = owner.transact(step.to_string(), |branch| {
            for order in 0..ORDERS {
                let target = if order < COMMAND_ORDERS { "command" } else { "mail" };
                let policy = if order >= ORDERS / 2 { Policy::QueryBeforeRetry } else { Policy::AtLeastOnce };
                let effect = Effect::new(order.to_string(), target, format!("{order} {step}"));
                branch.effect(effect.in_order(order.to_string()).with_policy(policy));
            }
            Ok::<_, Error>(())
        });
        committed.unwrap();
        drop(doomed);
        thread::sleep(pause);
    }
}

#[test]
fn none_is_lost_repeated_reordered_or_uncommitted() {
    let (mut receiver, mut daemon, mut random) =
        (Receiver::start([]), Daemon::unstarted(), fastrand::Rng::with_seed(5));
    daemon.config = receiver.target("mail", daemon.home(), &(receiver.query_url() + "timeout_ms = 1000"));
    daemon.config.insert_str(0, "checkpoint_bytes = 262144\n");
    daemon.restart();
    let (client, socket, port) =
        (daemon.client(), daemon.socket.clone(), receiver.address.port().to_string());
    client.create_domain("d", Settings::new()).unwrap();
    let start_worker = || {
        let mut command = smpdc();
        command
            .env("SMPDC_SOCKET", &socket)
            .args(["deliver", "command", "--jobs", "2", "--lease", "200ms", "--"]);
        Running(command.args(["bash", "-c", POST, &port]).stderr(Stdio::null()).spawn().unwrap())
    };
    let (mut worker, start) = (start_worker(), Instant::now());
    thread::scope(|scope| {
        scope.spawn(|| produce(&client, Duration::from_millis(10)));
        // Faults follow progress and not the clock, so that a slow machine meets as many.
        for fault in 1..=40 {
            let due = fault * COMMITS * ORDERS / 42 + random.usize(..200);
            eventually(|| (receiver.record().applied.len() >= due).then_some(()));
            match fault % 8 {
                0 | 2 | 4 | 6 => daemon.restart(),
                1 | 5 => drop(std::mem::replace(&mut worker, start_worker())),
                3 => {
                    let mut steps = [Step::Stall, Step::DropAcknowledgement, Step::Lose, answer("503 Busy")];
                    random.shuffle(&mut steps);
                    receiver.record().script.extend(steps);
                }
                _ => {
                    receiver.go_down();
                    thread::sleep(Duration::from_millis(random.u64(..50)));
                    receiver.come_up();
                }
            }
        }
    });
    let mut d = daemon.raw().within("d");
    while d.describe()["usage"]["effects"] != 0 {
        assert!(start.elapsed() < 10 * PATIENCE, "effects are left: {:?}", d.statuses());
        thread::sleep(Duration::from_millis(50));
    }

    let (record, mut steps) = (receiver.record(), BTreeMap::<_, Vec<usize>>::new());
    for body in &record.applied {
        let (order, step) = body.split_once(' ').expect("no doomed effect left its branch");
        steps.entry(order).or_default().push(step.parse().unwrap());
    }
    assert_eq!(steps.len(), ORDERS);
    steps.iter().for_each(|(order, steps)| assert_eq!(*steps, Vec::from_iter(0..COMMITS), "order {order}"));
    assert!(record.requests.len() > record.applied.len(), "no fault struck a delivery");
}
