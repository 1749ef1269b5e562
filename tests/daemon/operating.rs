//! The commands of whoever looks after domains: `domain`, `grant`, `revoke`, `grants` and `quota`.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;

use crate::backups::path;
use crate::harness::*;

/// Debian and most others have these two.
pub const NOBODY: u32 = 65_534;
pub const DAEMON: u32 = 1;

/// Runs a command, whose words have no spaces, as a user who may not be able to reach the checkout.
pub fn cli_as(daemon: &Daemon, uid: u32, line: &str) -> Ran {
    let mut command = Command::new("/proc/self/fd/0");
    command.stdin(File::open(binary()).unwrap()).uid(uid).gid(uid).current_dir(daemon.home());
    run(command.env("SMPDC_SOCKET", &daemon.socket).args(line.split(' ')))
}

pub fn cli(daemon: &Daemon, line: &str) -> Ran {
    run(smpdc().current_dir(daemon.home()).env("SMPDC_SOCKET", &daemon.socket).args(line.split(' ')))
}

#[track_caller]
pub fn says(text: String, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

#[test]
fn a_domain_is_created_with_its_settings_and_deleted_only_once_it_is_empty_or_with_force() {
    let daemon = Daemon::start();
    let create = "domain create bank --durability process_recoverable --isolation snapshot --single-owner \
                  --invariant solvent:each:account:eur/:-5.. --invariant few:count::..3";
    says(cli(&daemon, create).ok(), "created domain");
    says(cli(&daemon, create).ok(), "exists already");
    says(cli(&daemon, "domain create bank").fails(1), "exists with other settings; `smpdc status");
    says(cli(&daemon, "domain create x --invariant solvent").fails(2), "solvent:each:account/:0..");
    let info = cli(&daemon, "domain list --json").json()["domains"][0].take();
    let settings = ["durability", "isolation", "single_owner"].map(|name| info[name].clone());
    assert_eq!(json!(settings), json!(["process_recoverable", "snapshot", true]));
    assert_eq!(
        info["invariants"][1],
        json!({"name": "solvent", "kind": "each", "prefix": "account:eur/", "min": -5})
    );

    let mut d = daemon.raw().within("bank");
    d.acquire(json!({"role": "main"}));
    says(cli(&daemon, "domain delete bank").fails(1), "held roles: 1");
    d.put("k", json!({"a": 1}));
    d.ok("owner.release", json!({}));
    says(cli(&daemon, "domain delete bank").fails(1), "keys: 1, decided commit keys: 1");
    assert_eq!(d.get("a"), 1);
    says(cli(&daemon, "domain delete bnak --force").fails(1), "`smpdc domain list`");
    cli(&daemon, "domain delete bank --force").ok();
    cli(&daemon, "domain create empty").ok();
    cli(&daemon, "domain delete empty").ok();
    says(cli(&daemon, "domain list").ok(), "no domains");
}

#[test]
fn grants_add_up_keep_their_targets_and_are_logged_with_who_gave_them() {
    let mut daemon = Daemon::start();
    if !is_root() {
        return;
    }
    let owner = |line: &str| cli_as(&daemon, DAEMON, line);
    owner("domain create shop").ok();
    says(cli_as(&daemon, NOBODY, "get daemon/shop a").fails(1), "`smpdc grant 1/shop 65534 read`");
    says(
        owner("grant shop nobody deliver --target mail").ok(),
        "nobody now has deliver (targets: mail) in domain daemon/shop",
    );
    says(owner("grant shop 65534 read").ok(), "has read, deliver (targets: mail)");
    says(owner("grant shop nobody work").ok(), "has work (targets: mail)");
    says(owner("grant shop nobody deliver --target sms").ok(), "has work (targets: mail, sms)");
    says(owner("revoke shop nobody --target mail").ok(), "has work (targets: sms)");
    says(cli(&daemon, "revoke daemon/shop nobody --target sms").ok(), "has write in");
    says(owner("grant shop nobody deliver").ok(), "has work in");
    says(owner("grant shop nobody deliver --target mail").fails(1), "may deliver to every target");
    says(owner("revoke shop nobody --target mail").fails(1), "may deliver to every target");
    says(cli_as(&daemon, NOBODY, "grant daemon/shop 7 read").fails(1), "only a domain's creator and root");
    says(owner("grant shop nobdy read").fails(2), "no such user");
    says(owner("grant shop nobody wirte").fails(2), "a similar value exists: 'write'");
    says(owner("grant shop daemon read").fails(1), "may always do everything");
    owner("grant shop 4242 commit").ok();
    let own = cli_as(&daemon, 4242, "grants daemon/shop --json").json()["grants"].take();
    assert_eq!(
        (own.as_array().unwrap().len(), &own[0]["uid"], &own[0]["by"]),
        (1, &json!(4242), &json!(DAEMON))
    );
    says(cli_as(&daemon, 4243, "grants daemon/shop").fails(1), "denied");
    says(owner("revoke shop 4242").ok(), "now has nothing");
    says(daemon.log(), "set a grant domain=shop creator=1 by=0 uid=65534");
    says(daemon.log(), "revoked a grant domain=shop creator=1 by=1 uid=4242");

    daemon.restart();
    let words = |line: &str| {
        line.split_whitespace().filter(|word| !word.ends_with('Z')).collect::<Vec<_>>().join(" ")
    };
    let lines = |line: &str| cli(&daemon, line).ok().lines().skip(1).map(words).collect::<Vec<_>>();
    assert_eq!(lines("grants daemon/shop"), ["nobody daemon work"]);
    cli(&daemon, "commit daemon/shop k --put a 1").ok();
    let log = lines("log daemon/shop");
    assert_eq!(log[5], "6 granted root - - - nobody now has write");
    assert_eq!(log[8..], ["9 revoked daemon - - - 4242 now has nothing", "10 committed root - 1 0 k"]);
    assert_eq!(lines("log daemon/shop --after 5 --limit 2"), log[5..7]);
    let plain = daemon.raw().within("1/shop").ok("commit.list", json!({"limit": 1}));
    assert_eq!((&plain["commits"][0]["op"], &plain["grants"]), (&json!("k"), &Json::Null));
}

#[test]
fn grants_that_race_all_count() {
    let daemon = Daemon::start();
    cli(&daemon, "domain create d").ok();
    let lines = ["compute", "commit", "deliver --target a", "deliver --target b", "propose"];
    let grant = |words| cli(&daemon, &format!("grant d 4242 {words}")).ok();
    thread::scope(|scope| lines.into_iter().for_each(|words| drop(scope.spawn(move || grant(words)))));
    says(cli(&daemon, "grants d").ok(), "compute, propose, commit, deliver (targets: a, b)");
}

#[test]
fn inspect_shows_effects_and_with_commit_manages_them_but_never_takes_one() {
    let daemon = Daemon::start();
    let mut d = daemon.create("d", json!({}));
    let Some(mut guest) = daemon.raw_as(NOBODY).map(|raw| raw.within("d")) else { return };
    let effects = json!([{"name": "e", "target": "t", "payload": 1, "keep_ms": 600_000}]);
    let key = json!({"effect_key": d.ok("commit.propose", json!({"op": "k", "effects": effects}))["effect_keys"][0]});
    let methods = [
        ("effect.get", key.clone()),
        ("effect.list", json!({})),
        ("queue.list", json!({})),
        ("queue.limit", json!({"target": "t", "concurrency": 1})),
        ("queue.schedule", json!({"target": "t", "name": "n", "cron": "0 0 1 1 *", "payload": 1})),
        ("effect.cancel", key.clone()),
        ("effect.resolve", json!({"effect_key": key["effect_key"], "outcome": "retry"})),
        ("effect.claim", json!({"target": "t"})),
    ];
    for (words, allowed) in
        [("read", 3), ("read deliver --target other", 3), ("write", 6), ("deliver --target t", 8)]
    {
        cli(&daemon, &format!("grant d nobody {words}")).ok();
        for (position, (method, params)) in methods.iter().enumerate() {
            let is_denied = guest.call(method, params.clone()).is_err_and(|refused| refused.kind == "denied");
            assert_eq!(is_denied, position >= allowed, "{method} with {words}");
        }
    }
}

#[test]
fn status_names_owners_and_only_an_administrator_sees_everybodys_quotas() {
    let daemon = Daemon::start_with("[users.4242]\ndomains = 7\n[users.nobody]\ndomains = 1");
    if !is_root() {
        return;
    }
    cli_as(&daemon, NOBODY, "domain create d").ok();
    says(cli_as(&daemon, NOBODY, "domain create e").fails(1), "`smpdc quota`");
    says(cli(&daemon, "status").ok(), "65534/d  nobody  crash_durable");
    says(cli(&daemon, "status nobody/d").ok(), "owner      nobody");
    says(cli(&daemon, "top --interval 0.01").ok(), "65534/d  nobody");
    let all = cli(&daemon, "quota --all").ok();
    let row = |user: &str| all.lines().find(|line| line.starts_with(user)).unwrap().to_owned();
    says(row("nobody"), " 1 of 1 ");
    says(row("4242"), " 0 of 7 ");
    assert_eq!(cli(&daemon, "quota nobody --json").json()["uid"], NOBODY);
    says(cli_as(&daemon, NOBODY, "quota --all").fails(1), "`smpdc quota` shows your own");
}

/// What the command shows on a terminal.
fn on_a_terminal(daemon: &Daemon, line: &str) -> String {
    let mut script = Command::new("script");
    script.current_dir(daemon.home()).env("SMPDC_SOCKET", &daemon.socket).env("SMPDC", binary());
    run(script.env("TERM", "xterm").args(["-qec", &format!("\"$SMPDC\" {line}"), "/dev/null"])).ok()
}

#[test]
fn long_commands_show_progress_on_a_terminal_and_nowhere_else() {
    let mut daemon = Daemon::start();
    let mut d = daemon.create("d", json!({}));
    d.put("k", json!({"a/1": 1, "b/1": 1}));
    let check = |daemon: &Daemon, line: &str, shown: &str| {
        says(on_a_terminal(daemon, &line.replace('?', "a")), shown);
        let ran = cli(daemon, &line.replace('?', "b"));
        assert!(ran.code == Some(0) && ran.stderr.lines().all(|line| line.starts_with("smpdc: ")), "{ran:?}");
    };
    check(&daemon, "delete d --prefix ?/", "keys deleted");
    check(&daemon, "backup ?.backup --domain d", " left");
    check(&daemon, "restore a.backup --domain d --as ?", "loading the domain");
    check(&daemon, "domain delete ? --force", "deleting domain");
    daemon.stop();
    check(&daemon, &format!("verify --data {}", path(&daemon.data)), "domains read");
    check(&daemon, &format!("salvage --data {} --into ?.store", path(&daemon.data)), "domain 1 of 1");
}
