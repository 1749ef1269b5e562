//! The ten anomalies that Martin Kleppmann's Hermitage tests for, at each isolation level.
//!
//! Each story starts from `{"1": 10, "2": 20}`, and says whether its anomaly was seen.

use crate::harness::*;

type Story = fn(&mut Raw) -> Result<bool, Refused>;

const STORIES: [(&str, Story); 10] = [
    ("G0", dirty_write),
    ("G1a", aborted_read),
    ("G1b", intermediate_read),
    ("G1c", circular_information_flow),
    ("OTV", observed_transaction_vanishes),
    ("PMP", predicate_many_preceders),
    ("P4", lost_update),
    ("G-single", read_skew),
    ("G2-item", write_skew),
    ("G2", predicate_write_skew),
];
const ON_SEVERAL_KEYS: &[&str] = &["G0", "G1c", "OTV", "PMP", "G-single", "G2-item", "G2"];

#[test]
fn serializable_prevents_all() {
    check("serializable", &[], &[]);
}

#[test]
fn snapshot_allows_only_write_skew() {
    check("snapshot", &["G2-item", "G2"], &[]);
}

#[test]
fn per_key_allows_only_write_skew() {
    check("per_key", &["G2-item", "G2"], &[]);
}

#[test]
fn local_atomic_prevents_all_that_one_key_can_show() {
    check("local_atomic", &[], ON_SEVERAL_KEYS);
}

#[test]
fn linearizable_prevents_all_that_one_key_can_show() {
    check("linearizable", &[], ON_SEVERAL_KEYS);
}

fn check(isolation: &str, allowed: &[&str], inexpressible: &[&str]) {
    let daemon = Daemon::start();
    let (mut seen, mut refused) = (Vec::new(), Vec::new());
    for (name, story) in STORIES {
        let mut raw = daemon.create(name, json!({"isolation": isolation}));
        raw.put("seed", json!({"1": 10, "2": 20}));
        match story(&mut raw) {
            Ok(true) => seen.push(name),
            Ok(false) => {}
            Err(refusal) if refusal.kind == "invalid" && refusal.message.contains("one key") => {
                refused.push(name)
            }
            Err(refusal) => panic!("{name}: {refusal:?}"),
        }
    }
    assert_eq!((&seen[..], &refused[..]), (allowed, inexpressible));
}

/// Each write goes to the daemon at once, where a careless one could show it to others.
struct Transaction(String);

fn begin<const N: usize>(raw: &mut Raw) -> [Transaction; N] {
    std::array::from_fn(|_| Transaction(text(&raw.ok("branch.begin", json!({}))["branch"])))
}

impl Transaction {
    fn get(&self, raw: &mut Raw, key: &str) -> Result<Json, Refused> {
        Ok(raw.call("branch.get", json!({"branch": self.0, "keys": [key]}))?["entries"][0]["value"].take())
    }

    fn keys_where(&self, raw: &mut Raw, holds: fn(i64) -> bool) -> Result<Vec<String>, Refused> {
        let all = by_key(&raw.call("branch.scan", json!({"branch": self.0, "prefix": ""}))?["entries"]);
        Ok(all.into_iter().filter(|(_, value)| holds(value.as_i64().unwrap())).map(|(key, _)| key).collect())
    }

    fn set(&self, raw: &mut Raw, values: Json) -> Result<(), Refused> {
        raw.call("branch.write", json!({"branch": self.0, "writes": puts(values)})).map(drop)
    }

    fn commits(&self, raw: &mut Raw) -> Result<bool, Refused> {
        let decision = raw.call("branch.commit", json!({"branch": self.0, "op": self.0}))?;
        assert!(decision["status"] == "committed" || decision["retry"] == "recompute", "{decision}");
        Ok(decision["status"] == "committed")
    }

    /// For the first to commit, which nothing can have disturbed.
    fn commit(&self, raw: &mut Raw) -> Result<(), Refused> {
        assert!(self.commits(raw)?);
        Ok(())
    }
}

fn dirty_write(raw: &mut Raw) -> Result<bool, Refused> {
    let [one, two] = begin(raw);
    one.set(raw, json!({"1": 11}))?;
    two.set(raw, json!({"1": 12}))?;
    one.set(raw, json!({"2": 21}))?;
    one.commit(raw)?;
    two.set(raw, json!({"2": 22}))?;
    let whole = if two.commits(raw)? { json!({"1": 12, "2": 22}) } else { json!({"1": 11, "2": 21}) };
    Ok(raw.scan("") != whole)
}

fn aborted_read(raw: &mut Raw) -> Result<bool, Refused> {
    let [one, two] = begin(raw);
    one.set(raw, json!({"1": 101}))?;
    let before = two.get(raw, "1")?;
    raw.call("branch.abort", json!({"branch": one.0}))?;
    let after = two.get(raw, "1")?;
    two.commit(raw)?;
    Ok(before != 10 || after != 10)
}

fn intermediate_read(raw: &mut Raw) -> Result<bool, Refused> {
    let [one, two] = begin(raw);
    one.set(raw, json!({"1": 101}))?;
    let before = two.get(raw, "1")?;
    one.set(raw, json!({"1": 11}))?;
    one.commit(raw)?;
    Ok(before != 10 || two.get(raw, "1")? != 10)
}

fn circular_information_flow(raw: &mut Raw) -> Result<bool, Refused> {
    let [one, two] = begin(raw);
    one.set(raw, json!({"1": 11}))?;
    two.set(raw, json!({"2": 22}))?;
    Ok(one.get(raw, "2")? != 20 || two.get(raw, "1")? != 10)
}

fn observed_transaction_vanishes(raw: &mut Raw) -> Result<bool, Refused> {
    let [one] = begin(raw);
    one.set(raw, json!({"1": 11, "2": 19}))?;
    one.commit(raw)?;
    let [two, three] = begin(raw);
    two.set(raw, json!({"1": 12}))?;
    let first = three.get(raw, "1")?;
    two.set(raw, json!({"2": 18}))?;
    two.commit(raw)?;
    Ok(json!([first, three.get(raw, "2")?, three.get(raw, "1")?]) != json!([11, 19, 11]))
}

fn predicate_many_preceders(raw: &mut Raw) -> Result<bool, Refused> {
    let [reader, deleter, writer] = begin(raw);
    let before = reader.keys_where(raw, |value| value == 30)?;
    assert_eq!(deleter.keys_where(raw, |value| value == 20)?, ["2"]);
    deleter.set(raw, json!({"2": null}))?;
    writer.set(raw, json!({"1": 20, "2": 30, "3": 30}))?;
    writer.commit(raw)?;
    Ok(reader.keys_where(raw, |value| value % 3 == 0)? != before || deleter.commits(raw)?)
}

fn lost_update(raw: &mut Raw) -> Result<bool, Refused> {
    let [one, two] = begin(raw);
    for transaction in [&one, &two] {
        assert_eq!(transaction.get(raw, "1")?, 10);
        transaction.set(raw, json!({"1": 11}))?;
    }
    one.commit(raw)?;
    two.commits(raw)
}

fn read_skew(raw: &mut Raw) -> Result<bool, Refused> {
    let [one, two] = begin(raw);
    assert_eq!(one.get(raw, "1")?, 10);
    two.set(raw, json!({"1": 12, "2": 18}))?;
    two.commit(raw)?;
    let is_skewed = one.get(raw, "2")? != 20;
    one.set(raw, json!({"2": null}))?;
    Ok(is_skewed || one.commits(raw)?)
}

fn write_skew(raw: &mut Raw) -> Result<bool, Refused> {
    let [one, two] = begin(raw);
    for transaction in [&one, &two] {
        assert_eq!([transaction.get(raw, "1")?, transaction.get(raw, "2")?], [10, 20]);
    }
    one.set(raw, json!({"1": 11}))?;
    two.set(raw, json!({"2": 21}))?;
    one.commit(raw)?;
    two.commits(raw)
}

fn predicate_write_skew(raw: &mut Raw) -> Result<bool, Refused> {
    let [one, two] = begin(raw);
    for transaction in [&one, &two] {
        assert!(transaction.keys_where(raw, |value| value % 3 == 0)?.is_empty());
    }
    one.set(raw, json!({"3": 30}))?;
    two.set(raw, json!({"4": 42}))?;
    one.commit(raw)?;
    two.commits(raw)
}
