//! `smpdc grant`, `revoke` and `grants`.

use anyhow::{Result, ensure};
use itertools::Itertools;
use protocol::Capability::{self, Commit, Compute, Deliver, Inspect, Propose, Reconcile};
use protocol::names::ROOT_UID;
use protocol::{DomainGrant, DomainGrants, FullName, GrantChange, GrantInfo, Text};

use crate::global::Global;
use crate::{output, users};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Word {
    /// Read state, checkpoints, jobs and runs
    Read,
    /// Also commit, hold roles, save checkpoints, put jobs and start runs
    Write,
    /// Also take jobs and run workflows
    Work,
    Compute,
    Inspect,
    Propose,
    Reconcile,
    Commit,
    Deliver,
}

impl Word {
    fn capabilities(self) -> &'static [Capability] {
        match self {
            Self::Read => &[Compute, Inspect],
            Self::Write => &[Compute, Inspect, Propose, Reconcile, Commit],
            Self::Work => &[Compute, Inspect, Propose, Reconcile, Commit, Deliver],
            Self::Compute => &[Compute],
            Self::Inspect => &[Inspect],
            Self::Propose => &[Propose],
            Self::Reconcile => &[Reconcile],
            Self::Commit => &[Commit],
            Self::Deliver => &[Deliver],
        }
    }
}

#[derive(clap::Args)]
pub struct Grant {
    domain: Text,
    /// A name or a uid
    #[arg(value_parser = users::parse)]
    user: u32,
    /// They are added to what the user has
    #[arg(value_name = "CAPABILITY", required = true, value_delimiter = ',', ignore_case = true)]
    words: Vec<Word>,
    /// Let the user take only the jobs and effects of this queue or target
    #[arg(long = "target", value_name = "TARGET")]
    targets: Vec<Text>,
}

#[derive(clap::Args)]
pub struct Revoke {
    domain: Text,
    /// A name or a uid
    #[arg(value_parser = users::parse)]
    user: u32,
    /// A word takes all that it gives [default: everything]
    #[arg(value_name = "CAPABILITY", value_delimiter = ',', ignore_case = true)]
    words: Vec<Word>,
    /// Take away only this queue or target
    #[arg(long = "target", value_name = "TARGET", conflicts_with = "words")]
    targets: Vec<Text>,
}

#[derive(clap::Args)]
pub struct List {
    domain: Text,
}

pub fn grant(Grant { domain, user, words, targets }: Grant, global: &Global) -> Result<()> {
    let may_deliver = words.iter().any(|word| word.capabilities().contains(&Deliver));
    ensure!(
        targets.is_empty() || may_deliver,
        "--target limits only whose jobs a user takes; grant `work` or `deliver` with it"
    );
    let is_unlimited = may_deliver && targets.is_empty();
    let grant = change(&domain, user, &words, targets, GrantChange::Add, global)?;
    if is_unlimited && grant.targets.is_some() {
        eprintln!("smpdc: the earlier targets stay; for every target, revoke `deliver` and grant it again");
    }
    Ok(())
}

pub fn revoke(Revoke { domain, user, mut words, targets }: Revoke, global: &Global) -> Result<()> {
    if words.is_empty() {
        words.push(if targets.is_empty() { Word::Work } else { Word::Deliver });
    }
    change(&domain, user, &words, targets, GrantChange::Remove, global).map(drop)
}

/// The daemon merges it with the earlier grant, so changes that race lose nothing.
fn change(
    domain: &Text,
    uid: u32,
    words: &[Word],
    targets: Vec<Text>,
    change: GrantChange,
    global: &Global,
) -> Result<GrantInfo> {
    let client = global.client()?;
    let domain = client.find_domain(domain.clone())?;
    let (full_name, user) = (FullName::parse(&domain, 0), users::name(uid));
    let name = users::spell(&full_name);
    ensure!(
        uid != full_name.user && uid != ROOT_UID,
        "{user} may always do everything in domain {name}, as its creator and root do; name another user"
    );
    if change == GrantChange::Remove
        && client.call(DomainGrants { domain: domain.clone() })?.grants.iter().all(|it| it.uid != uid)
    {
        eprintln!("smpdc: {user} had no grant; `smpdc grants {name}` shows who has one");
    }
    let capabilities = words.iter().flat_map(|word| word.capabilities()).copied().collect();
    let targets = Some(targets).filter(|targets| !targets.is_empty());
    let grant = client.call(DomainGrant { domain, uid, capabilities, targets, change })?;
    output::show(global, &grant, || format!("{user} now has {} in domain {name}\n", describe(&grant)))?;
    Ok(grant)
}

pub fn list(List { domain }: List, global: &Global) -> Result<()> {
    let listed = global.client()?.call(DomainGrants { domain })?;
    let row = |grant: &GrantInfo| {
        let (by, time) = (grant.by.map(users::name), grant.time_ms.map(output::time));
        [users::name(grant.uid), by.unwrap_or("-".into()), time.unwrap_or("-".into()), describe(grant)]
    };
    output::show(global, &listed, || match listed.grants[..] {
        [] => "no grants; only its creator and root may use the domain\n".into(),
        _ => output::aligned(["USER", "BY", "TIME", "HAS"], listed.grants.iter().map(row)),
    })
}

/// In the fewest words that would grant it.
pub fn describe(GrantInfo { capabilities, targets, .. }: &GrantInfo) -> String {
    let sets = [("work", Word::Work), ("write", Word::Write), ("read", Word::Read)];
    let set =
        sets.into_iter().find(|(_, word)| word.capabilities().iter().all(|it| capabilities.contains(it)));
    let rest = capabilities.iter().filter(|it| set.is_none_or(|(_, word)| !word.capabilities().contains(it)));
    let words =
        set.map(|(name, _)| name.to_owned()).into_iter().chain(rest.map(ToString::to_string)).join(", ");
    match targets {
        _ if words.is_empty() => "nothing".into(),
        Some(targets) => {
            format!("{words} (targets: {})", targets.iter().map(|it| output::word(it)).join(", "))
        }
        None => words,
    }
}
