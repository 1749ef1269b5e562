//! `smpdc domain`: creating, listing and deleting domains.

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use client::{Client, DomainInfo, Durability, Invariant, Isolation, Text, Usage};
use itertools::Itertools;
use nix::unistd::geteuid;
use protocol::names::LOCAL_SUFFIX;
use protocol::{DomainCreate, Empty, FullName, QueueList};

use crate::arguments::one_of;
use crate::global::Global;
use crate::{output, users};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a domain, unless it exists with these settings. They cannot be changed later
    Create(Create),
    /// Show the domains that you may use
    List,
    /// Delete a domain and its blobs, for good
    Delete {
        domain: Text,
        /// Delete it even if it holds data or is in use
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
struct Create {
    domain: Text,
    /// What an answered commit survives
    #[arg(long, value_name = "CLASS", default_value = "crash_durable")]
    #[arg(value_parser = one_of::<Durability>(&["volatile", "process_recoverable", "crash_durable", "replicated_durable"]))]
    durability: Durability,
    /// What a transaction is checked against
    #[arg(long, value_name = "LEVEL", default_value = "serializable")]
    #[arg(value_parser = one_of::<Isolation>(&["serializable", "snapshot", "per_key", "local_atomic", "linearizable"]))]
    isolation: Isolation,
    /// Let only one holder commit at a time, whatever its role
    #[arg(long)]
    single_owner: bool,
    /// A bound on the sum, the count or each of the values under a prefix, such as solvent:each:account/:0..
    #[arg(long = "invariant", value_name = "NAME:KIND:PREFIX:MIN..MAX", value_parser = invariant)]
    invariants: Vec<Invariant>,
    /// Take only commits that a round of so many sources has vouched for
    #[arg(long, value_name = "N", default_value_t = 0)]
    evidence_sources: usize,
}

/// The prefix may have colons of its own.
fn invariant(text: &str) -> Result<Invariant, &'static str> {
    let read = || {
        let (rest, bounds) = text.rsplit_once(':')?;
        let (name, kind, prefix) = rest.splitn(3, ':').collect_tuple()?;
        let (min, max) = bounds.split_once("..")?;
        let bound = |text: &str| if text.is_empty() { Some(None) } else { text.parse().ok().map(Some) };
        let (min, max, kind) = (bound(min)?, bound(max)?, serde_json::from_value(kind.into()).ok()?);
        Some(Invariant { name: name.into(), kind, prefix: prefix.into(), min, max })
    };
    read().ok_or(
        "expected the likes of solvent:each:account/:0.. or few:count:seat/:..100, with sum, count or each",
    )
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    match args.action {
        Action::Create(settings) => create(settings, global),
        Action::List => list(global),
        Action::Delete { domain, force } => delete(&domain, force, global),
    }
}

fn create(settings: Create, global: &Global) -> Result<()> {
    let Create { domain, durability, isolation, single_owner, invariants, evidence_sources } = settings;
    let (client, spelling) = (global.creating_client()?, domain.clone());
    let created = client.call(DomainCreate {
        domain,
        durability,
        isolation,
        single_owner,
        invariants,
        evidence_sources,
    })?;
    let name = users::spell(&FullName::parse(&client.find_domain(spelling)?, 0));
    output::show(global, &created, || {
        if created.created {
            format!("created domain {name}\n")
        } else {
            format!("domain {name} exists already\n")
        }
    })
}

fn list(global: &Global) -> Result<()> {
    let domains = global.client()?.domains()?;
    output::show(global, &serde_json::json!({"domains": domains}), || table(&domains))
}

/// `status` shows it too.
pub fn table(domains: &[DomainInfo]) -> String {
    if domains.is_empty() {
        return "no domains; `smpdc domain create NAME` makes one\n".into();
    }
    let row = |info: &DomainInfo| {
        let if_served = |figure: String| if info.available { figure } else { "-".into() };
        [
            format!("{}{}", info.domain, standing(info).map(|it| format!(" ({it})")).unwrap_or_default()),
            users::name(info.creator),
            info.durability.to_string(),
            info.isolation.to_string(),
            info.index.to_string(),
            if_served(info.usage.keys.to_string()),
            if_served(info.usage.decisions.to_string()),
            if_served(ByteSize(info.usage.memory_bytes).to_string()),
            if_served(ByteSize(info.usage.disk_bytes + info.usage.blob_bytes).to_string()),
        ]
    };
    let headings =
        ["DOMAIN", "OWNER", "DURABILITY", "ISOLATION", ">INDEX", ">KEYS", ">DECISIONS", ">MEMORY", ">DISK"];
    output::aligned(headings, domains.iter().map(row))
}

pub fn standing(info: &DomainInfo) -> Option<String> {
    match (&info.leader, info.available) {
        (Some(_), true) => Some("led here".into()),
        (Some(host), false) => Some(format!("led by {}", output::word(host))),
        (None, true) => None,
        (None, false) => Some("unavailable".into()),
    }
}

/// The domain that `spelling` means, as the list shows it.
pub fn describe(client: &Client, spelling: &str) -> Result<DomainInfo> {
    let found = client.find_domain(spelling)?;
    let (meant, is_local) = (FullName::parse(&found, 0), found.ends_with(LOCAL_SUFFIX));
    let is_meant = |info: &DomainInfo| {
        info.full_name() == meant && !(is_local && info.durability == Durability::ReplicatedDurable)
    };
    client.domains()?.into_iter().find(is_meant).with_context(|| {
        let (name, you) = (users::spell(&meant), users::name(geteuid().as_raw()));
        format!("you have no capability on domain {name}; its creator can give one with `smpdc grant {name} {you} read`")
    })
}

fn delete(spelling: &str, force: bool, global: &Global) -> Result<()> {
    let client = global.client()?;
    // From here on it means this domain, whatever its bare name comes to mean.
    let found = client.find_domain(spelling)?;
    let (full_name, caller) = (FullName::parse(&found, 0), geteuid());
    let name = users::spell(&full_name);
    // The daemon refuses anybody else, and that is what they must hear.
    if !force && (caller.is_root() || caller.as_raw() == full_name.user) {
        let losses = losses(&client, &found)?;
        ensure!(
            losses.is_empty(),
            "domain {name} {losses}, so it stays; save it with `smpdc backup FILE --domain {name}`, and delete it for \
             good with --force"
        );
    }
    let spinner = output::spinner(format!("deleting domain {name}"));
    client.delete_domain(found)?;
    drop(spinner);
    output::show(global, &Empty {}, || format!("deleted domain {name}\n"))
}

/// What speaks against deleting it.
fn losses(client: &Client, domain: &Text) -> Result<String> {
    let info = describe(client, domain)?;
    if !info.available {
        return Ok("is not served here just now, and may hold data".into());
    }
    let Usage { keys, decisions, effects, blobs, branches, .. } = info.usage;
    let roles = client.domain(domain.clone()).owners()?.iter().filter(|role| role.held).count();
    let schedules = client.call(QueueList { domain: domain.clone(), target: None })?.schedules.len();
    let counts = [
        (keys, "keys"),
        (decisions, "decided commit keys"),
        (effects, "unsettled effects"),
        (blobs, "blobs"),
        (schedules as u64, "schedules"),
        (branches, "open branches"),
        (roles as u64, "held roles"),
    ];
    let held = counts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!("{what}: {count}"))
        .join(", ");
    Ok(if held.is_empty() { held } else { format!("is not empty ({held})") })
}
