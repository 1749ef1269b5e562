//! The socket: both encodings, bad input, and clients that take too much or read too little.

use std::io::{BufRead, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::harness::*;

const ENGINES: [&str; 2] = ["", "engine = 'blocking'"];

fn packed(id: u64, method: &str, params: Json) -> Vec<u8> {
    let body =
        rmp_serde::to_vec(&json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params})).unwrap();
    framed(&body)
}

fn framed(body: &[u8]) -> Vec<u8> {
    [&u32::try_from(body.len()).unwrap().to_be_bytes(), body].concat()
}

fn unpack(raw: &mut Raw) -> Json {
    let mut length = [0; 4];
    raw.stream.read_exact(&mut length).unwrap();
    rmp_serde::from_read((&mut raw.stream).take(u32::from_be_bytes(length).into())).unwrap()
}

#[test]
fn both_encodings_give_the_same_digests_however_the_bytes_arrive() {
    let daemon = Daemon::start();
    let mut d = daemon.create("d", json!({}));
    let index = d.put("k", json!({"a": -1, "b": "é"}));
    let proposal =
        json!({"domain": "d", "fence": d.fence, "op": "k", "writes": puts(json!({"a": -1, "b": "é"}))});
    let mut binary = daemon.raw();
    for byte in [&b"SMP1"[..], &packed(7, "commit.propose", proposal)].concat() {
        binary.send_bytes(&[byte]);
        std::thread::yield_now();
    }
    let reply = unpack(&mut binary);
    assert_eq!((&reply["id"], &reply["result"]["status"]), (&json!(7), &json!("already_decided")));
    assert_eq!(reply["result"]["index"], index);
}

#[test]
fn a_bad_request_is_refused_by_name_and_the_connection_goes_on() {
    let daemon = Daemon::start();
    let mut d = daemon.create("d", json!({}));
    let write = |write: Json| json!({"op": "k", "writes": [write]});
    for (kind, cause, params) in [
        ("invalid", "raeds", json!({"op": "k", "raeds": []})),
        ("invalid", "writes[0]", write(json!({"key": "a", "value": 1, "vaule": 2}))),
        ("invalid", "writes[0].value", write(json!({"key": "a", "value": 1.5}))),
        ("invalid", "writes[0].value", write(json!({"key": "a", "value": u64::MAX}))),
        ("invalid", "base64", write(json!({"key": "a", "value": {"base64": "!"}}))),
        ("invalid", "exactly one", write(json!({"key": "a", "value": 1, "add": 1}))),
        ("invalid", "empty", write(json!({"key": "", "value": 1}))),
        ("invalid", "twice", json!({"op": "k", "writes": [{"key": "a", "add": 1}, {"key": "a", "add": 1}]})),
        ("invalid", "op", json!({})),
        ("limit", "1024", write(json!({"key": "k".repeat(1025), "value": 1}))),
        ("limit", "1048576", write(json!({"key": "a", "value": "x".repeat((1 << 20) + 1)}))),
        ("limit", "10000", json!({"op": "k", "reads": vec![json!({"key": "a", "version": 0}); 10_001]})),
        ("not_found", "nowhere", json!({"op": "k", "domain": "nowhere"})),
    ] {
        let refusal = d.refusal("commit.propose", params);
        assert!(refusal.kind == kind && refusal.message.contains(cause), "{cause}: {refusal:?}");
    }
    for line in [
        &b"{nonsense"[..],
        b"[]",
        b"\xff",
        b"{\"jsonrpc\":\"2.0\",\"method\":\"daemon.status\"}",
        &[b'['; 100_000],
    ] {
        d.send_bytes(&[line, b"\n"].concat());
        assert_eq!(d.wait(None).unwrap_err().kind, "invalid");
    }
    d.send_bytes(
        br#"{"jsonrpc":"2.0","id":900,"method":"state.get","params":{"domain":"d","keys":[],"keys":[]}}"#,
    );
    d.send_bytes(b"\n");
    assert!(d.wait(900).unwrap_err().message.contains("duplicate field `keys`"));
    assert_eq!(d.refusal("domain.create", json!({"domain": "../up"})).kind, "invalid");
    assert_eq!(d.refusal("no.such", json!({})).kind, "invalid");
    d.put("k", json!({"a": 1}));
}

#[test]
fn every_mangled_messagepack_request_gets_one_answer() {
    let daemon = Daemon::start();
    let d = daemon.create("d", json!({}));
    let proposal =
        json!({"domain": "d", "fence": d.fence, "op": "k", "writes": puts(json!({"a": 1, "b": "text"}))});
    let good = packed(1, "commit.propose", proposal)[4..].to_vec();
    let (mut binary, mut random) = (daemon.raw(), fastrand::Rng::with_seed(1));
    binary.send_bytes(&[&b"SMP1"[..], &framed(&[&good[..], &[0]].concat())].concat());
    assert!(text(&unpack(&mut binary)["error"]["message"]).contains("trailing"));
    for _ in 0..2000 {
        let mut body = good[..if random.bool() { good.len() } else { random.usize(1..good.len()) }].to_vec();
        let position = random.usize(..body.len());
        body[position] = random.u8(..);
        binary.send_bytes(&framed(&body));
        let reply = unpack(&mut binary);
        assert_ne!(reply.get("result").is_some(), reply.get("error").is_some());
    }
}

#[test]
fn a_file_of_requests_works_as_people_save_it() {
    let daemon = Daemon::start();
    let mut raw = daemon.raw();
    raw.send_bytes("\u{feff}{\"params\": {\"domain\": \"d\"}, \"method\": \"domain.create\", \"id\": 1, \"jsonrpc\": \"2.0\"}\r\n\r\n".as_bytes());
    raw.send_bytes(br#" {"jsonrpc":"2.0","id":2,"method":"owner.acquire","params":{"domain":"d","role":"r","ttl_ms":null}}"#);
    raw.stream.get_ref().shutdown(Shutdown::Write).unwrap();
    assert_eq!(raw.wait(1).unwrap()["created"], true);
    assert_eq!(raw.wait(2).unwrap()["generation"], 1);
    assert!(raw.wait_or_end(None).is_none());
}

#[test]
fn an_oversized_message_ends_the_connection_after_its_answers() {
    for engine in ENGINES {
        let daemon = Daemon::start_with(engine);
        let mut d = daemon.create("d", json!({}));
        let earlier = d.send("commit.propose", json!({"op": "k"}));
        d.send_bytes(&vec![b' '; 20 << 20]);
        assert_eq!(d.wait(None).unwrap_err().kind, "limit");
        assert_eq!(d.wait(earlier).unwrap()["status"], "committed");
        assert!(d.wait_or_end(None).is_none());

        let mut binary = daemon.raw();
        binary.send_bytes(b"SMP1\xff\xff\xff\xff");
        assert_eq!(unpack(&mut binary)["error"]["data"]["kind"], "limit");
    }
}

#[test]
fn a_reader_that_never_reads_costs_bounded_memory_and_stops_no_commit() {
    for engine in ENGINES {
        let daemon = Daemon::start_with(&format!("{engine}\nshards = 2"));
        let mut d = daemon.create("d", json!({}));
        d.put("big", json!({"big": "x".repeat(1 << 20)}));
        // One on the domain's shard, and one that lives on the other.
        let mut readers = [daemon.join(&d), daemon.create("elsewhere", json!({})).within("d")];
        let before = daemon.resident_bytes();
        for reader in &mut readers {
            let request =
                r#"{"jsonrpc":"2.0","id":1,"method":"state.get","params":{"domain":"d","keys":["big"]}}"#;
            let stream = reader.stream.get_mut();
            stream.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
            assert!(stream.write_all(format!("{request}\n").repeat(100_000).as_bytes()).is_err());
        }
        d.put("meanwhile", json!({"a": 1}));
        assert!(daemon.resident_bytes() < before + (96 << 20));
        for reader in &mut readers {
            assert!((0..12).all(|_| reader.stream.skip_until(b'\n').unwrap() > 1 << 20));
        }
    }
}

#[test]
fn clients_cannot_take_the_stores_descriptors() {
    let mut daemon = Daemon::unstarted();
    daemon.wrapper = vec!["prlimit".into(), "--nofile=96".into()];
    daemon.config = "shards = 1\ncheckpoint_bytes = 1048576".into();
    daemon.restart();
    let mut d = daemon.create("d", json!({}));
    let crowd: Vec<_> = (0..200).map(|_| UnixStream::connect(&daemon.socket).unwrap()).collect();
    let refusal = daemon.raw().wait(None).unwrap_err();
    assert!(refusal.kind == "limit" && refusal.message.contains("connections"), "{refusal:?}");
    for n in 0..8 {
        d.put(&n.to_string(), json!({"a": "x".repeat(1 << 20)}));
    }
    d.ok("domain.create", json!({"domain": "another"}));
    drop(crowd);
    eventually(|| smpdc::client::Client::connect_with(daemon.options()).ok());
}

#[test]
fn one_connection_uses_domains_on_four_shards_in_order() {
    for engine in ENGINES {
        let mut daemon = Daemon::start_with(&format!("{engine}\nshards = 4"));
        let names = ["a", "b", "c", "d"];
        let mut raw = daemon.raw();
        let fences = names.map(|domain| {
            raw.ok("domain.create", json!({"domain": domain}));
            raw.ok("owner.acquire", json!({"domain": domain, "role": "main"}))["fence"].take()
        });
        let listed = raw.ok("domain.list", json!({}));
        let shards: Vec<_> =
            listed["domains"].as_array().unwrap().iter().map(|info| info["shard"].clone()).collect();
        assert_eq!(shards, [0, 1, 2, 3]);
        let propose = |n: usize| {
            let (domain, fence) = (names[n % 4], &fences[n % 4]);
            let proposal = json!({"domain": domain, "fence": fence, "op": n.to_string(), "writes": [{"key": "n", "add": 1}]});
            raw.send("commit.propose", proposal)
        };
        let ids: Vec<_> = (0..2000).map(propose).collect();
        raw.stream.get_ref().shutdown(Shutdown::Write).unwrap();
        for (n, id) in ids.into_iter().enumerate() {
            assert_eq!(raw.wait(id).unwrap()["sums"]["n"], n / 4 + 1);
        }
        for domain in names {
            daemon.raw().within(domain).acquire(json!({"role": "main", "wait_ms": 30_000}));
        }
        daemon.config = "shards = 3".into();
        daemon.restart();
        assert_eq!(names.map(|domain| daemon.raw().within(domain).get("n")), [500; 4]);
    }
}

#[test]
fn a_crowd_that_pipelines_to_another_shard_is_slowed_and_not_cut_off() {
    let daemon = Daemon::start_with("shards = 2");
    let _domains = ["near", "far"].map(|domain| daemon.create(domain, json!({})));
    let mut crowd: Vec<_> = (0..200).map(|_| daemon.raw().within("near")).collect();
    crowd.iter_mut().for_each(|raw| _ = raw.get("k"));
    daemon.signal(nix::sys::signal::Signal::SIGSTOP);
    let read =
        json!({"jsonrpc": "2.0", "id": 0, "method": "state.get", "params": {"domain": "far", "keys": []}});
    crowd.iter_mut().for_each(|raw| raw.send_bytes(format!("{read}\n").repeat(64).as_bytes()));
    daemon.signal(nix::sys::signal::Signal::SIGCONT);
    for raw in &mut crowd {
        assert!((0..64).all(|_| raw.wait(0).is_ok()));
    }
}

#[test]
fn errors_have_the_codes_of_json_rpc() {
    let daemon = Daemon::start();
    let mut raw = daemon.raw();
    let call = |rest: &str| format!(r#"{{"jsonrpc":"2.0","id":1,{rest}}}"#);
    for (request, code) in [
        (r#"{"jsonrpc":"2.0","id":1,"#.into(), Some(-32700)),
        ("[]".into(), Some(-32600)),
        (r#"{"jsonrpc":"1.0","id":1,"method":"no.such"}"#.into(), Some(-32600)),
        (call(r#""method":1"#), Some(-32600)),
        (call(r#""method":"daemon.status","extra":1"#), Some(-32600)),
        (call(r#""method":"no.such""#), Some(-32601)),
        (call(r#""method":"state.get""#), Some(-32602)),
        (call(r#""method":"state.get","params":[]"#), Some(-32602)),
        (call(r#""method":"daemon.quota","params":[0]"#), Some(-32602)),
        (call(r#""params":{"domain":"no name"},"method":"domain.create""#), Some(-32602)),
        (call(r#""method":"domain.delete","params":{"domain":"absent"}"#), Some(-32000)),
        (call(r#""method":"daemon.status","params":[]"#), None),
        (call(r#""params":[],"method":"flow.list""#), None),
    ] {
        raw.send_bytes(format!("{request}\n").as_bytes());
        let reply: Json = std::io::BufRead::lines(&mut raw.stream).next().unwrap().unwrap().parse().unwrap();
        assert_eq!(reply["error"]["code"].as_i64(), code, "{request}: {reply}");
    }
}

/// A connection moves to the shard of its first domain. One that moved with a receive under way was never read again.
#[test]
fn a_connection_whose_first_request_had_to_wait_is_still_read() {
    let daemon = Daemon::start_with("shards = 2");
    daemon.create("d", json!({}));
    let user = nix::unistd::User::from_uid(nix::unistd::geteuid()).unwrap().unwrap().name;
    let line =
        |id: u64, method, params| json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
    let get = |domain: &str| line(102, "state.get", json!({"domain": domain, "keys": ["k"]}));
    let parts = ["absent", "lacking"].map(|domain| json!({"domain": domain, "fence": "f"}));
    let refused = line(101, "commit.across", json!({"op": "o", "parts": parts}));
    // It waits for its user to be looked up, or behind a commit across domains.
    for opening in [format!("{}\n", get(&format!("{user}/d"))), format!("{refused}\n{}\n", get("d"))] {
        // Connections are dealt to the shards in turn.
        for _ in 0..2 {
            let mut raw = daemon.raw().within("d");
            raw.send_bytes(opening.as_bytes());
            raw.wait(102).unwrap();
            assert_eq!([raw.get("k"), raw.get("k")], [Json::Null, Json::Null]);
        }
    }
}
