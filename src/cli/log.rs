//! `smpdc log`.

use anyhow::Result;
use client::{CommitInfo, Commits, Text};
use itertools::Itertools;
use protocol::limits::LIST_ITEMS_MAX;
use protocol::{CommitList, GrantInfo};

use crate::global::Global;
use crate::{grants, output, users};

#[derive(clap::Args)]
pub struct Args {
    domain: Text,
    /// Start above this index
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    after: u64,
    /// Stop after this many
    #[arg(long, value_name = "COUNT", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let (client, limit) = (global.client()?, args.limit as usize);
    let mut all = Commits { commits: Vec::new(), grants: Vec::new(), more: true };
    let last_index = |all: &Commits| {
        let (commit, grant) = (all.commits.last().map(|it| it.index), all.grants.last().map(|it| it.index));
        commit.max(grant).unwrap_or(args.after)
    };
    let counter = output::counter("records read");
    while let left @ 1.. = limit - all.commits.len() - all.grants.len()
        && all.more
    {
        let (domain, limit) = (args.domain.clone(), Some(LIST_ITEMS_MAX.min(left)));
        let page = client.call(CommitList { domain, after_index: last_index(&all), limit, grants: true })?;
        counter.inc((page.commits.len() + page.grants.len()) as u64);
        all.commits.extend(page.commits);
        all.grants.extend(page.grants);
        all.more = page.more;
    }
    drop(counter);
    if global.json {
        return output::json(&all);
    }
    let headings =
        [">INDEX", "TIME", "STATUS", "USER", "HOLDER", ">WRITES", ">EFFECTS", "COMMIT KEY OR GRANT"];
    let commits = all.commits.iter().map(|it| (it.index, row(it)));
    let rows = commits.merge_by(all.grants.iter().map(|it| (it.index, grant_row(it))), |a, b| a.0 < b.0);
    output::table(headings, rows.map(|(_, row)| row))?;
    if all.more {
        eprintln!("there are more: go on with --after {}", last_index(&all));
    }
    Ok(())
}

fn grant_row(grant: &GrantInfo) -> [String; 8] {
    let none = || "-".to_owned();
    [
        grant.index.to_string(),
        grant.time_ms.map_or_else(none, output::time),
        if grant.capabilities.is_empty() { "revoked" } else { "granted" }.into(),
        grant.by.map_or_else(none, users::name),
        none(),
        none(),
        none(),
        format!("{} now has {}", users::name(grant.uid), grants::describe(grant)),
    ]
}

fn row(commit: &CommitInfo) -> [String; 8] {
    let owner = commit.role.as_ref().zip(commit.generation);
    let mut key = output::word(&commit.op);
    for (part, text) in [("namespace", &commit.namespace), ("schema", &commit.schema)] {
        if !text.is_empty() {
            key += &format!(" {part}={}", output::word(text));
        }
    }
    if commit.epoch > 0 {
        key += &format!(" epoch={}", commit.epoch);
    }
    if let Some(fingerprint) = &commit.fingerprint {
        key += &format!(" cards={fingerprint:.12}");
    }
    [
        commit.index.to_string(),
        output::time(commit.time_ms),
        commit.status.to_string(),
        users::name(commit.uid),
        owner.map_or("-".into(), |(role, generation)| format!("{role}#{generation}")),
        commit.writes.to_string(),
        commit.effects.to_string(),
        key,
    ]
}
