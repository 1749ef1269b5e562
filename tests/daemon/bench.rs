//! `smpdc bench`, with turns too short to time anything.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::Value as Json;

use crate::harness::*;

const APPENDIX_C3: &str = "workload_contract isolation_level durability_policy effect_delivery_policy seed \
    N_submitted N_local_verified N_committed N_aborted N_retry N_unknown end_to_end_ms commit_only_ms \
    throughput_committed_per_second CPU_usage GPU_usage CPU_energy_joule GPU_energy_joule peak_ram_bytes \
    peak_vram_bytes log_bytes message_bytes rollback_bytes fatal_safety_violations reproducible_trace_bundle_digest";

pub fn measure(arguments: &[&str]) -> Json {
    let directory = tempfile::tempdir().unwrap();
    fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
    let brief = ["--json", "--seconds", "0.004", "--rounds", "1", "--dir"];
    let report = run(smpdc().arg("bench").args(arguments).args(brief).arg(directory.path())).json();
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
    for suite in items(&report["suites"]) {
        assert!(items(&suite["rows"]).iter().all(|row| row["per_second"].as_f64() > Some(0.0)), "{suite}");
        assert!(items(&suite["missing"]).iter().all(|row| row["per_second"] == "NOT_MEASURED"), "{suite}");
    }
    report
}

fn items(list: &Json) -> &[Json] {
    list.as_array().unwrap()
}

#[test]
fn every_peer_does_the_same_commits_and_is_checked() {
    let out = tempfile::tempdir().unwrap();
    let suite = measure(&["commit", "--out", out.path().to_str().unwrap()])["suites"][0].take();
    for file in ["commits.svg", "report.html"] {
        let charts = fs::read_to_string(out.path().join(file)).unwrap();
        assert!(charts.contains("durable commits a second") && charts.contains(">SQLite 3"), "{charts}");
    }
    let rows_of =
        |name| items(&suite["rows"]).iter().filter(|row| text(&row["subject"]).starts_with(name)).count();
    assert_eq!((rows_of("smpdc"), rows_of("SQLite")), (9, 1));
    if let Some(missing) = items(&suite["missing"]).first() {
        let reason = text(&missing["reason"]);
        assert!(reason == "it is not installed" || reason.contains("Permission denied"), "{missing}");
        return skip(&format!("the comparison needs {}: {reason}", missing["subject"]));
    }
    assert_eq!((rows_of("PostgreSQL"), rows_of("etcd"), rows_of("Valkey") + rows_of("Redis")), (3, 3, 3));
    assert!(items(&suite["rows"]).iter().all(|row| row["ratio"].is_f64()), "{suite}");
    assert_eq!(suite["notes"].to_string().matches("acknowledged commits are there").count(), 7);
}

#[test]
fn workloads_use_their_mechanisms_and_are_reported_in_full() {
    let out = tempfile::tempdir().unwrap();
    let report = measure(&["workloads", "--out", out.path().to_str().unwrap()]);
    let suite = &report["suites"][0];
    assert_eq!(items(&suite["rows"]).len() + items(&suite["missing"]).len(), 100);
    assert!(items(&suite["records"]).len() >= 81);
    for name in
        ["run_id", "implementation_commit_hash", "platform_topology", "runtime_version", "compiler_flags"]
    {
        assert!(!report[name].is_null(), "{name}");
    }
    for record in items(&suite["records"]) {
        assert!(APPENDIX_C3.split(' ').all(|name| !record[name].is_null()), "{record}");
        assert_eq!(record["fatal_safety_violations"], 0);
        assert_eq!(
            [&record["isolation_level"], &record["durability_policy"]],
            ["serializable", "crash_durable"]
        );
        let (configuration, used) = (record["configuration"].as_str().unwrap(), &record["mechanisms"]);
        let committed = record["N_committed"].as_u64();
        assert_eq!(used["branches_committed"].as_u64() == committed, configuration >= "B5", "{record}");
        assert_eq!(used["messages"].as_u64() >= committed, configuration >= "B3", "{record}");
        assert_eq!(used["rounds"].as_u64() >= committed, configuration.contains(['R', 'G']), "{record}");
        let name = format!("histories/{} {configuration}.csv", text(&record["workload"])).replace(' ', "-");
        let digest = blake3::hash(&fs::read(out.path().join(name)).unwrap());
        assert_eq!(record["reproducible_trace_bundle_digest"], digest.to_string());
    }
    let page = fs::read_to_string(out.path().join("report.html")).unwrap();
    assert_eq!(page.matches("class=\"bar\"").count(), items(&suite["rows"]).len());
    assert!(!page.contains("<script") && !page.contains("http"));
}

#[test]
fn two_reports_are_compared_row_by_row() {
    let mut report = measure(&["placement", "shards", "chain"]);
    let placement = &report["suites"][0];
    assert_eq!(items(&placement["rows"]).len() + items(&placement["missing"]).len(), 12);
    assert_eq!(
        items(&placement["core_to_core"]["cpus"]).len(),
        items(&placement["core_to_core"]["nanoseconds"]).len()
    );
    assert_eq!(report["suites"][1]["rows"][1]["subject"], "2 shards");

    let directory = tempfile::tempdir().unwrap();
    let [first, second] = ["first", "second"].map(|name| directory.path().join(name));
    fs::write(&first, report.to_string()).unwrap();
    for field in ["per_second", "per_second_min", "per_second_max"] {
        let rate = &mut report["suites"][0]["rows"][0][field];
        *rate = (2.0 * rate.as_f64().unwrap()).into();
    }
    report["suites"][0]["rows"][1]["subject"] = "\u{1b}[2Jrenamed".into();
    fs::write(&second, format!("\u{feff}{report:#}").replace('\n', "\r\n")).unwrap();
    let compare = |more: &[&str]| run(smpdc().args(["bench", "compare"]).args([&first, &second]).args(more));
    let pairs = compare(&["--json"]).json();
    assert_eq!(
        (pairs[0]["ratio"].as_f64().map(f64::round), &pairs[0]["is_beyond_spread"]),
        (Some(2.0), &true.into())
    );
    assert_eq!([&pairs[1]["second"], &items(&pairs).last().unwrap()["first"]], ["NOT_MEASURED"; 2]);
    let table = compare(&[]).stdout;
    assert!(table.contains("2.00  *") && table.contains("renamed") && !table.contains('\u{1b}'), "{table}");

    fs::write(&second, "{}").unwrap();
    assert!(compare(&[]).stderr.contains("missing field"));
}

#[test]
fn large_domains_are_filled_measured_and_checked() {
    let config = tempfile::NamedTempFile::new().unwrap();
    fs::write(&config, "checkpoint_bytes = '4 MiB'").unwrap();
    let report =
        measure(&["keys", "checkpoint", "--shrink", "256", "--config", config.path().to_str().unwrap()]);
    let subjects = |suite: usize| {
        items(&report["suites"][suite]["rows"]).iter().map(|row| text(&row["subject"])).collect::<Vec<_>>()
    };
    assert_eq!(subjects(0), ["1024 keys", "39936 keys"].repeat(3));
    assert_eq!(subjects(1), ["usual", "during compaction"].repeat(3));
}

#[test]
fn a_new_domain_is_set_beside_an_old_one() {
    let rows = measure(&["young", "--shrink", "256"])["suites"][0]["rows"].take();
    let subjects: Vec<_> = items(&rows).iter().map(|row| text(&row["subject"])).collect();
    assert_eq!(subjects, ["an old domain", "a new domain"].repeat(3));
}
